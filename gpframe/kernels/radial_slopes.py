"""The covariances of a radial kernel's values and slopes, from the derivatives of its profile alone.

With Δ = x - x', weights w = 1/ℓ² and the profile φ of r² = Σ w Δ², the covariance of two directed rows is

    σ² (φ ωω' + 2φ' (uω' - ωu' - c) - 4φ'' uu'),   for u = Σ w Δ v,  u' = Σ w Δ v'  and  c = Σ w v v'.

The profile is evaluated once for each pair of points, however many slopes they have.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe.kernels.directions import DirectedPairs
from gpframe.kernels.radial import Radial
from gpframe.kernels.tangents import Tangent, by_group, contract


class RadialSlopes:
    """A bound radial kernel on some directed pairs. ``linearized`` prepares for derivatives in the length scales."""

    def __init__(self, kernel: Radial, pairs: DirectedPairs, linearized: bool = False) -> None:
        self.kernel, self.pairs, left, right = kernel, pairs, pairs.left, pairs.right
        weights, (X1, X2) = kernel._weights, pairs.centred
        derivatives = kernel.profile_derivatives(pairs.points.squared_distance(weights), pairs.order + linearized)
        #: σ² times the profile and its derivatives, for each pair of points.
        self._by_points = [kernel.signal_var * derivative for derivative in derivatives]
        T1, T2, ones = 2 * weights * left.V, 2 * weights * right.V, torch.ones_like
        own1, own2 = (X1 * T1).sum(-1, keepdim=True), (X2 * T2).sum(-1, keepdim=True)
        # Each of these is linear in the rows on both sides, so it takes one thin matrix product.
        first = _product(
            [own1, -T1, -left.is_value * X1 - left.V, left.is_value], [right.is_value, right.is_value * X2, T2, own2]
        )
        #: What multiplies φ, φ' and φ''.
        self._factors = [left.is_value * right.is_value.mT, first]
        if pairs.order == 2:
            #: 2u and -2u'.
            self._u = _product([own1, -T1], [ones(own2), X2]), _product([ones(own1), -X1], [own2, T2])
            self._factors.append(self._u[0] * self._u[1])
        self._spread = [pairs.spread(derivative) for derivative in self._by_points[: len(self._factors)]]
        self.value = self._combined(self._spread)

    def _combined(self, derivatives: Sequence[Tensor]) -> Tensor:
        total = derivatives[0] * self._factors[0]
        for derivative, factor in zip(derivatives[1:], self._factors[1:], strict=True):
            total.addcmul_(derivative, factor)
        return total

    @functools.cached_property
    def _by_lengths(self) -> "_LengthTangent":
        pairs, kernel, slope = self.pairs, self.kernel, self._spread[1]
        left, right = slope * pairs.right.is_value.mT, slope * pairs.left.is_value
        if pairs.order == 2:
            left, right = left.addcmul_(self._spread[2], self._u[1]), right.addcmul_(self._spread[2], self._u[0])
        return _LengthTangent(
            self._combined([*self._spread[1:], pairs.spread(self._by_points[-1])]),
            factors=-2 * kernel._weights,
            groups=kernel.groups,
            terms=(left, right, slope),
            rows=pairs.centred,
            directions=(pairs.left.V, pairs.right.V),
        )

    def pull(self, W: Tensor) -> Tensor:
        """The gradient of Σ W ∘ K in the log length scales and the log variance."""
        by_rows = self._by_lengths.times(W).apply(torch.ones_like(self.pairs.right.is_value))
        return torch.cat([by_rows.flatten(0, -2).sum(0), contract(W, self.value)])

    def tangents(self) -> list[Tangent]:
        return [self._by_lengths, Tangent(self.value)]


def _product(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(left), -1) @ torch.cat(list(right), -1).mT


@dataclass(frozen=True, kw_only=True)
class _LengthTangent(Tangent):
    """∂K/∂wₖ = Δₖ² ``matrix`` + 2 (Δₖ vₖ L - Δₖ v'ₖ R - vₖ v'ₖ F), for ``terms`` L, R and F. It is never formed."""

    factors: Tensor
    terms: tuple[Tensor, ...]
    rows: tuple[Tensor, Tensor]
    directions: tuple[Tensor, Tensor]

    def times(self, factor: Tensor) -> "_LengthTangent":
        return replace(self, matrix=self.matrix * factor, terms=tuple(term * factor for term in self.terms))

    def transposed(self, count: int) -> "_LengthTangent":
        S, L, R, F = (matrix[:, :count].mT for matrix in (self.matrix, *self.terms))
        rows, directions = ((right[:count], left) for left, right in (self.rows, self.directions))
        return replace(self, matrix=S, terms=(R, L, F), rows=rows, directions=directions)

    def apply(self, v: Tensor) -> Tensor:
        (X1, X2), (V1, V2), (L, R, F), d = self.rows, self.directions, self.terms, self.rows[0].shape[-1]

        def times(matrix: Tensor, *columns: Tensor) -> Sequence[Tensor]:
            return (torch.cat(columns, -1).mT @ matrix.mT).mT.split([column.shape[-1] for column in columns], -1)

        vX, vV = v * X2, v * V2
        S1, Sx, Sxx = times(self.matrix, v, vX, vX * X2)
        (L1, Lx), (Rv, Rvx) = times(L, v, vX), times(R, vV, vV * X2)
        slopes = V1 * (X1 * L1 - Lx - F @ vV) - X1 * (Rv + Sx) + Rvx
        by_column = (X1 * X1 * S1 + Sxx + 2 * slopes) * self.factors.expand(d)
        return by_group(by_column, self.groups) if self.factors.ndim else by_column.sum(-1, keepdim=True)
