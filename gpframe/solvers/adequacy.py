"""What an approximation would lose, judged by the variance that the kernel itself expects to be left.

None of this looks at y, so it has no sampling noise, and it takes about a tenth of a second.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.solvers.base import Problem
from gpframe.solvers.nearest import NeighborIndex
from gpframe.solvers.numerics import rounding_floor
from gpframe.solvers.sparse import pivots

# The variance that inducing points leave is measured at these numbers of them, and follows a power law in between.
_COUNTS = (40, 80, 160, 320, 640)
# With fewer rows than this for each point, the rows would be explained far better than new ones.
_ROWS_A_POINT = 3
# Noise leaves an error variance of about m/n times its own in a fit of m coefficients. More points change nothing once
# the unexplained variance is under the first of these shares of that, or under the second share of the noise.
_NEGLIGIBLE = (0.03, 0.001)
# Under either of these shares, the function's error is within about 2% of the exact solver's.
_TOLERABLE = (0.4, 0.02)
# Neighbours are tried around this many rows.
_PROBES = 24
# This many neighbours are compared with four times as many.
_FEW, _MANY = 100, 400
# The few screen off the rest if all the rows would lower the log of the variance by at most this. Twice as many
# neighbours then have about 2% more error than the exact solver.
_SCREENED = 0.15
# In a gap as wide as the few themselves, the many may lower it by this.
_SCREENED_IN_A_GAP = 0.3
# A smaller fall than this in the log of the variance is as good as none.
_NO_GAIN = 0.002


@dataclass(frozen=True)
class Spectrum:
    """The unexplained variance near ``count`` inducing points, as a share of the noise, and how quickly it falls."""

    rows: int
    count: int
    unexplained: float
    power: float

    @classmethod
    def of(cls, problem: Problem, noise_var: float) -> "Spectrum":
        """Points are doubled until they leave a negligible variance, or until more would be slow to try."""
        before = math.inf
        for count in _COUNTS:
            left = max(pivots(problem, count).unexplained / noise_var, math.ulp(1.0))
            # A smooth kernel's variance falls ever more quickly, so the last doubling's rate errs on the safe side.
            found = cls(problem.rows, count, left, math.log2(before / left) if left < before < math.inf else 0.0)
            if found.is_negligible(count) or 2 * count * _ROWS_A_POINT > len(problem.X):
                break
            before = left
        return found

    def at(self, count: int) -> float:
        return self.unexplained * (self.count / count) ** self.power

    def _is_under(self, count: int, shares: tuple[float, float]) -> bool:
        return self.at(count) <= max(shares[0] * count / self.rows, shares[1])

    def is_negligible(self, count: int) -> bool:
        return self._is_under(count, _NEGLIGIBLE)

    def is_tolerable(self, count: int) -> bool:
        return self._is_under(count, _TOLERABLE)

    def enough(self, most: int) -> int | None:
        """The fewest points, up to ``most``, that leave a negligible variance."""
        return next((count for count in range(self.count // 2, most + 1) if self.is_negligible(count)), None)

    def error(self, count: int) -> float:
        """The function's error variance over the noise. The rows determine about half of the coefficients."""
        return self.at(count) + 0.5 * count / self.rows


class Screening:
    """The function's mean error variance at some of the rows, over the noise, given their nearest others."""

    def __init__(self, problem: Problem, noise_var: float) -> None:
        self._kernel, self._X, self._noise_var, n = problem.bound_kernel(), problem.X, noise_var, len(problem.X)
        self._probes = problem.X[torch.arange(_PROBES, device=problem.X.device) * n // _PROBES]
        # A probe's nearest row is itself.
        self._ranked = NeighborIndex(self._kernel, self._X).nearest(self._probes, min(1 + _FEW + _MANY, n))[:, 1:]
        self._errors = self._errors_given(self._ranked[:, :_MANY])

    @torch.no_grad()
    def _errors_given(self, near: Tensor) -> Tensor:
        """For each probe, given the first 1, 2, ... of its list. One factor holds the factors of all those."""
        kernel, errors = self._kernel, []
        for probe, rows in zip(self._probes.split(1), self._X[near], strict=True):
            K = kernel.matrix(rows, rows)
            floor = rounding_floor(len(K), K.dtype) * K.diagonal()
            L = linalg.cholesky(K + torch.diag(floor.clamp_min(self._noise_var)))
            whitened = torch.linalg.solve_triangular(L, kernel.matrix(rows, probe), upper=False)[:, 0]
            errors.append((kernel.diag(probe) - whitened.square().cumsum(0)).maximum(floor))
        return torch.stack(errors) / self._noise_var

    def error(self, count: int) -> float:
        return float(self._errors[:, :count][:, -1].mean())

    def is_complete(self) -> bool:
        """Whether a hundred neighbours say nearly all that the rows can, even where the very nearest are missing."""
        if self._ranked.shape[1] < _FEW + _MANY:
            return False
        # Where the signal is weak, each fourfold step gains little, but no less than the one before.
        before, last = (_gain(self._errors, count) for count in (_FEW, _MANY))
        rate, steps = last / max(before, _NO_GAIN), math.ceil(math.log(len(self._X) / _FEW, _MANY / _FEW))
        if not last * sum(min(rate, _MANY / _FEW) ** step for step in range(steps)) <= _SCREENED:
            return False
        return _gain(self._errors_given(self._ranked[:, _FEW:]), _MANY) <= _SCREENED_IN_A_GAP


def _gain(errors: Tensor, count: int) -> float:
    """By how much the log of the variance falls from a quarter of these neighbours to all of them.

    Each probe counts alike. An outlying one, of which no rows say much, would otherwise outweigh the rest.
    """
    return float((errors[:, count * _FEW // _MANY - 1] / errors[:, count - 1]).log().mean())
