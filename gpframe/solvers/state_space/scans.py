"""Recurrences over n rows in O(log n) steps of whole-array operations.

Each merges neighbouring rows into one, solves that recurrence of half the length, and fills in the rows between.
Each returns all n + 1 states. Merging the filter's rows follows Särkkä and García-Fernández (2021).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpframe.solvers.state_space.stacks import halves, interleaved, inverse_root, joined_roots, times


def predicted_covariances(Z: Tensor, A: Tensor, Q: Tensor, start: Tensor) -> Tensor:
    """The Riccati recurrence: each row observes Zx with unit noise, and then moves x to Ax + Normal(0, Q).

    Neither the covariances nor Q are ever inverted, so repeated times and singular states need no special care.
    """
    (Z1, Z2), (A1, A2), (Q1, Q2) = halves(Z), halves(A), halves(Q)
    even = start
    if pairs := A2.shape[0]:
        merged, K, root = advance(Q1[:pairs], Z2, A2, Q2)
        seen = times(Z2, A1[:pairs])
        both = joined_roots(Z1[:pairs], times(root, seen))
        even = predicted_covariances(both, times(K, -seen, times(A2, A1[:pairs])), merged, start)
    return interleaved(even, advance(even[: A1.shape[0]], Z1, A1, Q1)[0])


def advance(P: Tensor, Z: Tensor, A: Tensor, Q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One row's next covariance, its gain K, and L⁻¹ for the Cholesky factor L of its innovations' covariance.

    It is Joseph's form, (A - KZ) P (A - KZ)ᵀ + KKᵀ + Q, which an error in K changes only to second order. That keeps
    the tiny variances that tiny noise leaves. A - KZ is never formed, since in a sum of smooth terms it can be huge.
    """
    ZP = times(Z, P)
    root = inverse_root(times(ZP, Z.mT))
    K = times(times(A, times(root, ZP).mT), root)
    moved = times(K, -ZP, times(A, P))
    found = times(times(moved, -Z.mT, K), K.mT, times(moved, A.mT, Q))
    return torch.lerp(found, found.mT, 0.5), K, root


def _transposed_times(F: Tensor, r: Tensor, plus: Tensor) -> Tensor:
    return times(F.mT, r, plus)


def _sandwich(F: Tensor, N: Tensor, plus: Tensor) -> Tensor:
    return times(times(F.mT, N), F, plus)


class Chain:
    """Linear recurrences in a stack of matrices F, whose products over pairs, pairs of pairs and so on are kept."""

    def __init__(self, F: Tensor) -> None:
        self.even, self.odd = halves(F)
        self.pairs = self.odd.shape[0]
        self.merged = Chain(times(self.odd, self.even[: self.pairs])) if self.pairs else None

    def forward(self, b: Tensor, start: Tensor) -> Tensor:
        """x[k + 1] = F[k] x[k] + b[k], from x[0]."""
        first, second = halves(b)
        even = self.merged.forward(times(self.odd, first[: self.pairs], second), start) if self.merged else start
        return interleaved(even, times(self.even, even[: first.shape[0]], first))

    def backward(self, b: Tensor, end: Tensor) -> Tensor:
        """r[k] = F[k]ᵀ r[k + 1] + b[k], from r[n]."""
        return self._backward(b, end, _transposed_times)

    def backward_squares(self, B: Tensor, end: Tensor) -> Tensor:
        """N[k] = F[k]ᵀ N[k + 1] F[k] + B[k], from N[n]."""
        return self._backward(B, end, _sandwich)

    def _backward(self, b: Tensor, end: Tensor, step: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        (first, second), pairs = halves(b), self.pairs
        unpaired = first.shape[0] > pairs
        even = step(self.even[pairs:], end, first[pairs:]) if unpaired else end
        if not self.merged:
            return torch.cat([even, end])
        even = self.merged._backward(step(self.even[:pairs], second, first[:pairs]), even, step)
        return interleaved(even, step(self.odd, even[1:], second), end if unpaired else None)
