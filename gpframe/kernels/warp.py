"""A kernel on transformed inputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import InputError, InputTypeError
from gpframe.kernels import tangents
from gpframe.kernels.compose import Composite
from gpframe.kernels.distances import Pairs
from gpframe.kernels.spectra import Select, Term
from gpframe.kernels.tangents import Linearization, Tangent
from gpframe.parameters.hyperparameters import Part


class InputWarp(Composite):
    """k = base(transform(x), transform(x')). A subclass writes :meth:`transform`, which may have hyperparameters.

    The base's default priors, starting values and fast paths all follow the transformed inputs.
    """

    base = Part()
    _left_open = ("transform",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).transform is InputWarp.transform:
            raise InputTypeError(f"{type(self).__name__} has no formula: an InputWarp must define transform(X)")
        super().__init__(*args, **kwargs)

    def transform(self, X: Tensor) -> Tensor:
        """From rows shaped (..., n, d) to rows shaped (..., n, any), each row on its own."""
        raise NotImplementedError

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.base(self.transform(X1), self.transform(X2))

    def diagonal(self, X: Tensor) -> Tensor:
        return self.base.diag(self.transform(X))

    def coordinates(self, X: Tensor) -> Tensor | None:
        return self.base.coordinates(self.base.select(self.transform(X)))

    def recentre(self, X: Tensor) -> None:
        if not self.hypers:  # Otherwise the centre would move as they are learnt.
            super().recentre(self.transform(X))

    def _terms(self, seen: Select) -> list[Term]:
        return self.base.terms(lambda X: self.transform(seen(X)))

    def inputs_of_parts(self, X: Tensor) -> Tensor:
        if self._bound is not None:
            return self.transform(X)
        alone = self._without_base()
        return alone.bind(X.new_tensor(alone.get_params())).transform(X)

    def _without_base(self) -> "InputWarp":
        alone = self._shallow()
        alone.parts = ()
        return alone

    def _layout_of_parts(self) -> Layout:
        count = self.layout.count
        try:
            warped = self.inputs_of_parts(torch.ones(3, count, dtype=torch.float64, device="cpu"))
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{self.name()} cannot transform rows of {count} columns: {error}") from error
        if warped.ndim != 2 or len(warped) != 3:
            raise InputError(
                f"{self.name()}: transform must give (n, any) for (n, d), not {tuple(warped.shape)} for n = 3"
            )
        return self.layout if warped.shape[1] == count else Layout.parse(torch.ones_like(warped))[0]

    def check_inputs(self, X: Tensor) -> None:
        if not (finite := self.inputs_of_parts(X.detach()).isfinite().all(-1)).all():
            raise InputError(f"{self.name()}: the transform of row {int((~finite).nonzero()[0])} of X is not finite")

    def example_inputs(self, X: Tensor) -> Tensor:
        """Normal draws or, if the transform is not finite on those, positive ones or ones between 0 and 1."""
        X = super().example_inputs(X)
        return next(
            (rows for rows in (X, X.abs() + 0.1, X.sigmoid()) if self.inputs_of_parts(rows).isfinite().all()), X
        )

    def linearization_cost(self) -> int:
        return self.base.linearization_cost() + bool(self.hypers)

    def _linearize(self, pairs: Pairs) -> Linearization:
        if not self.hypers:
            return self.base.linearize(Pairs(self.transform(pairs.X1), self.transform(pairs.X2)))
        whole = tangents.by_autograd(self, pairs)

        def both() -> list[Tangent]:
            Z = Pairs(self.transform(pairs.X1), self.transform(pairs.X2))
            return [self._tangent(pairs, Z, whole.value), *self.base.linearize(Z).tangents()]

        return replace(whole, tangents=both)

    def _tangent(self, pairs: Pairs, Z: Pairs, K: Tensor) -> Tangent:
        """By the chain rule, so that hundreds of weights cost a few covariances and not hundreds."""
        alone, rows = self._without_base(), torch.cat([pairs.X1, pairs.X2], -2)
        params, warped = self.bound_params()[: alone.num_params()], torch.cat([Z.X1, Z.X2], -2)
        steps = tangents.DIFFERENCE_STEP * torch.eye(len(params), dtype=K.dtype, device=K.device)
        moves = torch.stack([alone.bind(params + step).transform(rows) for step in steps], -1) - warped[..., None]
        first, second = (moves / tangents.DIFFERENCE_STEP).split([Z.X1.shape[-2], Z.X2.shape[-2]], -3)
        by_first, by_second = [], []
        sizes = tangents.DIFFERENCE_STEP * (warped - warped[..., :1, :]).abs().flatten(0, -2).amax(0).clamp_min(1e-100)
        for size, step in zip(sizes, torch.diag(sizes), strict=True):
            by_first.append((self.base(Z.X1 + step, Z.X2) - self.base(Z.X1 - step, Z.X2)) / (2 * size))
            by_second.append((self.base(Z.X1, Z.X2 + step) - self.base(Z.X1, Z.X2 - step)) / (2 * size))
        return _WarpTangent(torch.stack([torch.stack(by_first), torch.stack(by_second)]), first=first, second=second)


@dataclass(frozen=True, kw_only=True)
class _WarpTangent(Tangent):
    """``matrix`` holds K's derivatives in each warped column of its first argument, and then of its second.

    ``first`` and ``second`` hold those columns' derivatives in the weights, shaped (..., rows, columns, weights).
    """

    first: Tensor
    second: Tensor

    def transposed(self, count: int) -> Tangent:
        return _WarpTangent(self.matrix[..., :count].mT.flip(0), first=self.second[:count], second=self.first)

    def apply(self, v: Tensor) -> Tensor:
        by_first, by_second = self.matrix
        through_first = (by_first @ v) * self.first.movedim(-2, 0)
        return (through_first + by_second @ (v * self.second.movedim(-2, 0))).sum(0)
