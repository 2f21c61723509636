"""One kernel at S settings of its hyperparameters, evaluated at once.

On few rows, a kernel's cost is that of its calls to torch. The usual kernels therefore make those calls once for all
the settings. Any other is evaluated at each setting in turn.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel, SumKernel
from gpframe.kernels.coregion import Coregion
from gpframe.kernels.derivatives import WithDerivatives
from gpframe.kernels.radial import Radial
from gpframe.kernels.warp import InputWarp

K = TypeVar("K", bound=Kernel)


class Stack(Generic[K]):
    """Bound copies of one kernel. Rows have all the columns, and leading axes that broadcast."""

    def __init__(self, kernels: Sequence[K]) -> None:
        self.kernels, self.first = kernels, kernels[0]

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        """From rows shaped (..., n, d) and (..., m, d) to (..., S, n, m)."""
        if X1.shape[:-2] != X2.shape[:-2]:
            batch = torch.broadcast_shapes(X1.shape[:-2], X2.shape[:-2])
            X1, X2 = (X.expand(*batch, *X.shape[-2:]) for X in (X1, X2))
        return torch.stack([kernel(X1, X2) for kernel in self.kernels], -3)

    def matrix(self, X1: Tensor, X2: Tensor) -> Tensor:
        """The same, under the name that a kernel has for it."""
        return self(X1, X2)

    def diag(self, X: Tensor) -> Tensor:
        """The variances, which broadcast to (..., S, n)."""
        return torch.stack([kernel.diag(X) for kernel in self.kernels], -2)


def stack_of(kernels: Sequence[Kernel]) -> Stack:
    first, formula = kernels[0], type(kernels[0]).covariance
    if len(kernels) == 1 or not first.num_params():
        return Stack(kernels[:1])
    if formula in (SumKernel.covariance, ProductKernel.covariance) or (
        formula is InputWarp.covariance and not first.hypers and len(first.parts) == 1
    ):
        return _Parts(kernels)
    if formula is WithDerivatives.covariance:
        return _WithSlopes(kernels)
    if formula is Coregion.covariance:
        return _Couplings(cast(Sequence[Coregion], kernels))
    if formula is Radial.covariance and isinstance(first, Radial) and first._separable and not first._other_indices():
        return _Radials(cast(Sequence[Radial], kernels))
    return Stack(kernels)


class _Radials(Stack[Radial]):
    """Radial kernels that share their profile, and so need the differences between rows only once."""

    def __init__(self, kernels: Sequence[Radial]) -> None:
        super().__init__(kernels)
        self.weights = torch.stack([kernel._weights.expand(kernel.layout.count) for kernel in kernels])
        self.variances = torch.stack([kernel.signal_var for kernel in kernels]).reshape(-1, 1, 1)
        self.peaks = torch.stack([kernel.diagonal(self.weights[:1]) for kernel in kernels])

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        gaps = self.first.select(X1).unsqueeze(-2) - self.first.select(X2).unsqueeze(-3)
        r2 = self.weights @ (gaps * gaps).flatten(-3, -2).mT
        return self.variances * self.first._correlation(r2.view(*r2.shape[:-1], *gaps.shape[-3:-1]))

    def diag(self, X: Tensor) -> Tensor:
        return self.peaks


class _Couplings(Stack[Coregion]):
    """Covariances between outputs, which are looked up."""

    def __init__(self, kernels: Sequence[Coregion]) -> None:
        super().__init__(kernels)
        self.tables = torch.stack([kernel.between() for kernel in kernels])

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        down, across = (self.first.select(X).detach().long() for X in (X1, X2))
        return self.tables[:, down, across.mT].movedim(0, -3)

    def diag(self, X: Tensor) -> Tensor:
        codes = self.first.select(X).detach().long().squeeze(-1)
        return self.tables[:, codes, codes].movedim(0, -2)


class _Parts(Stack[Kernel]):
    """A sum, a product or a fixed transform of the inputs, whose hyperparameters are all in its parts."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        super().__init__(kernels)
        self.parts = [stack_of(copies) for copies in zip(*(kernel.parts for kernel in kernels), strict=True)]
        self.combine = operator.mul if self.first.multiplies else operator.add

    def _inputs(self, X: Tensor) -> Tensor:
        return self.first.inputs_of_parts(self.first.select(X))

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        X1, X2 = self._inputs(X1), self._inputs(X2)
        return functools.reduce(self.combine, (part(X1, X2) for part in self.parts))

    def diag(self, X: Tensor) -> Tensor:
        X = self._inputs(X)
        return functools.reduce(self.combine, (part.diag(X) for part in self.parts))


class _WithSlopes(_Parts):
    """Between values, it is its base. Rows with slopes take each setting in turn."""

    def _has_slopes(self, *inputs: Tensor) -> bool:
        return any(self.first.select(X)[..., -1].any() for X in inputs)

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        return Stack.__call__(self, X1, X2) if self._has_slopes(X1, X2) else super().__call__(X1, X2)

    def diag(self, X: Tensor) -> Tensor:
        return Stack.diag(self, X) if self._has_slopes(X) else super().diag(X)
