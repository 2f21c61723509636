"""A matrix T for which TKTᵀ is nearly the identity.

Vecchia's approximation, by blocks, gives a sparse B with BRBᵀ ≈ I. Then BKBᵀ ≈ I + WWᵀ for W = BΦ, and T is
(I + WWᵀ)^(-1/2) B. With many columns a row needs over a thousand neighbours, which only a whole block can afford.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe_cg.covariance import Covariance, indefinite


@dataclass(frozen=True)
class Block:
    """The indices of some rows, and of the rows in earlier blocks on which they are conditioned."""

    own: Tensor
    neighbors: Tensor

    @property
    def rows(self) -> Tensor:
        return torch.cat([self.neighbors, self.own])


class Preconditioner:
    """If it may be ``rough``, B is held in single precision for as long as the noise allows it.

    Attributes:
        precision: The mean of the diagonal of BᵀB.
        dof: A low estimate of the fit's effective degrees of freedom: those of R or of Φ, whichever has more.
        log_det: The log determinant of (TᵀT)⁻¹, which approximates K.
        weight_root: A root of the posterior covariance of the features' weights, which is (I + WᵀW)⁻¹.
    """

    def __init__(self, K: Covariance, blocks: Sequence[Block], rough: bool) -> None:
        features, dtype = K.features(K.X), torch.float32 if rough else torch.float64
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        W, log_det = torch.empty_like(features), features.new_zeros(())
        # All of B is in one allocation. Parts that lay among the freed factors would keep twice their size in use.
        sizes = [len(block.own) * len(block.rows) for block in blocks]
        room = features.new_empty(sum(sizes), dtype=dtype)
        for index, block in enumerate(blocks):
            rows, count = block.rows, len(block.own)
            L = K.factor(rows, features[rows].to(dtype))
            if dtype == torch.float32 and not _is_above_rounding(L, K.variance[rows]):
                dtype, room = torch.float64, features.new_empty(sum(sizes[index:]))
                L = K.factor(rows, features[rows])
            B, room = room[: sizes[index]].view(count, -1).copy_(_last_rows_of_inverse(L, count)), room[sizes[index] :]
            self._parts.append((block.own, rows, B))
            W[block.own] = (B @ features[rows].to(dtype)).double()
            log_det -= 2 * B[:, -count:].diagonal().double().log().sum()
        if not (log_det + W.sum()).isfinite():
            raise indefinite()
        del features
        self._basis, singular, axes = torch.linalg.svd(W, full_matrices=False)
        self._shrink = (1 + singular**2).rsqrt()
        self.log_det = float(log_det - 2 * self._shrink.log().sum())
        self.weight_root = axes.mT * self._shrink
        diagonal = torch.zeros_like(K.noise)
        for _, rows, B in self._parts:
            diagonal[rows] += B.square().sum(0)
        self.precision = float(diagonal.mean())
        self.dof = max(float((1 - K.noise * diagonal).sum()), float((1 - self._shrink**2).sum()), 1.0)

    def times(self, V: Tensor) -> Tensor:
        """TV."""
        total = torch.empty_like(V)
        for own, rows, B in self._parts:
            total[own] = (V[rows].mT.to(B.dtype) @ B.mT).mT.double()
        return self._shrunk(total)

    def transposed_times(self, V: Tensor) -> Tensor:
        """TᵀV."""
        V, total = self._shrunk(V), torch.zeros_like(V)
        for own, rows, B in self._parts:
            total[rows] += (V[own].mT.to(B.dtype) @ B).mT
        return total

    def _shrunk(self, V: Tensor) -> Tensor:
        return V - self._basis @ ((1 - self._shrink[:, None]) * (self._basis.mT @ V))


def _is_above_rounding(L: Tensor, variance: Tensor) -> bool:
    """Whether each conditional variance is above the error that a factorisation in L's precision leaves in it."""
    limits = torch.finfo(L.dtype)
    pivots = L.diagonal().square()
    return bool(((pivots > 2 * math.sqrt(len(L)) * limits.eps * variance + limits.tiny**0.5) & pivots.isfinite()).all())


def _last_rows_of_inverse(L: Tensor, count: int) -> Tensor:
    picks = L.new_zeros(count, len(L))
    picks[:, -count:].diagonal().fill_(1)
    return torch.linalg.solve_triangular(L, picks, upper=False, left=False)
