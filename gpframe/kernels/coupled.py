"""The kernel of outputs that are fitted together.

Their measurements are stacked. Each has the user's columns, then the number of the user's row that it comes from,
counted from 1, and last the number of its output. The kernel is a sum of :class:`Coupled` terms.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gpframe.data.columns import Column
from gpframe.data.layout import Layout
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel
from gpframe.kernels.coregion import Coregion
from gpframe.parameters.component import Component

C = TypeVar("C", bound=Component)

#: The row number of a query for the latent function, which no noise is shared with.
NO_ROW = 0.0


def stacked_layout(layout: Layout) -> Layout:
    return Layout((*layout.columns, Column(), Column()))


def stacked(X: Tensor, output: int, numbers: Tensor | None = None) -> Tensor:
    """Rows of the user's columns, as queries of one output. They may have leading axes."""
    blank = X.new_full((*X.shape[:-1], 1), NO_ROW)
    return torch.cat([X, blank if numbers is None else numbers.to(X)[..., None], blank + output], -1)


def on_inputs(component: C, layout: Layout) -> C:
    """A copy that sees the user's columns alone, and whose hyperparameters keep their names inside a larger one."""
    twin, count = component.copy(), len(layout.columns)
    twin.columns = tuple(c % count if isinstance(c, int) else c for c in twin.columns or range(count))
    twin.label = "" if twin.label is None and not twin.parts else twin.label
    return twin


class Coupled(ProductKernel):
    """k = a(x, x') · B[i, j]. Each summand of ``a`` is a summand of the whole."""

    __repr__ = Kernel.__repr__

    def summands(self) -> list[Kernel]:
        found: list[Kernel] = []
        for summand in self.parts[0].summands():
            found.append(self._shallow())
            found[-1].parts = summand, self.parts[1]
        return found

    def recentre(self, X: Tensor) -> None:
        """Each output has a constant of its own to make up the difference."""
        self.shape.recentre(self.shape.select(X))

    @property
    def shape(self) -> Kernel:
        return self.parts[0]

    @property
    def coupling(self) -> Coregion:
        assert isinstance(self.parts[1], Coregion)
        return self.parts[1]

    @property
    def is_noise(self) -> bool:
        return isinstance(self.shape, SameRow)


class SameRow(Kernel):
    """k = 1 for measurements from the same row of the user's table, and otherwise 0. It couples their noise."""

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return ((X2.mT == X1) & (X1 != NO_ROW)).to(X1.dtype)

    def diagonal(self, X: Tensor) -> Tensor:
        return (X[..., 0] != NO_ROW).to(X.dtype)


def terms_of(kernel: Kernel) -> Sequence[Coupled]:
    """In the order of the flat vector. Any term of noise comes last."""
    return [node for node in kernel.walk() if isinstance(node, Coupled)]
