"""One kernel at many settings of its hyperparameters, evaluated at once.

On few rows, a kernel's cost is that of its calls to torch. The usual kernels therefore make those calls once for all
the settings. Any other is evaluated at each setting in turn.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel, SumKernel
from gpframe.kernels.coregion import Coregion
from gpframe.kernels.radial import Radial
from gpframe.kernels.warp import InputWarp

#: From rows shaped (..., n, d) and (..., m, d), whose leading axes broadcast, to (..., settings, n, m).
Stack = Callable[[Tensor, Tensor], Tensor]


def stacked(kernels: Sequence[Kernel]) -> Stack:
    """The covariances of these bound copies of one kernel, from all the columns."""
    first, formula = kernels[0], type(kernels[0]).covariance
    if len(kernels) == 1 or not first.num_params():
        return functools.partial(_in_turn, kernels[:1])
    if formula in (SumKernel.covariance, ProductKernel.covariance) or (
        formula is InputWarp.covariance and not first.hypers and len(first.parts) == 1
    ):
        return _Parts(kernels)
    if formula is Coregion.covariance:
        return _Couplings(cast(Sequence[Coregion], kernels))
    if formula is Radial.covariance and isinstance(first, Radial) and first._separable and not first._other_indices():
        return _Radials(cast(Sequence[Radial], kernels))
    return functools.partial(_in_turn, kernels)


def _in_turn(kernels: Sequence[Kernel], X1: Tensor, X2: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(X1.shape[:-2], X2.shape[:-2])
    X1, X2 = (X.expand(*batch, *X.shape[-2:]) for X in (X1, X2))
    return torch.stack([kernel(X1, X2) for kernel in kernels], -3)


class _Radials:
    """Radial kernels that share their profile, and so need the differences between rows only once."""

    def __init__(self, kernels: Sequence[Radial]) -> None:
        self.first = kernels[0]
        self.weights = torch.stack([kernel.length_scale.reshape(-1) for kernel in kernels]).pow(-2)
        self.variances = torch.stack([kernel.signal_var for kernel in kernels]).reshape(-1, 1, 1)

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        gaps = self.first.select(X1).unsqueeze(-2) - self.first.select(X2).unsqueeze(-3)
        r2 = self.weights.expand(-1, gaps.shape[-1]) @ (gaps * gaps).flatten(-3, -2).mT
        return self.variances * self.first._correlation(r2.unflatten(-1, gaps.shape[-3:-1]))


class _Couplings:
    """Covariances between outputs, which are looked up."""

    def __init__(self, kernels: Sequence[Coregion]) -> None:
        self.first, self.tables = kernels[0], torch.stack([kernel.between() for kernel in kernels])

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        down, across = (self.first.select(X).detach().long() for X in (X1, X2))
        return self.tables[:, down, across.mT].movedim(0, -3)


class _Parts:
    """A sum, a product or a fixed transform of the inputs, whose hyperparameters are all in its parts."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.first = kernels[0]
        self.parts = [stacked(copies) for copies in zip(*(kernel.parts for kernel in kernels), strict=True)]

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        X1, X2 = (self.first.inputs_of_parts(self.first.select(X)) for X in (X1, X2))
        combine = operator.mul if self.first.multiplies else operator.add
        return functools.reduce(combine, (part(X1, X2) for part in self.parts))
