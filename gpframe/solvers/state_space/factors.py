"""The whole covariance K = C + ΦΦᵀ. The filter factorises C, and Φ holds the features of the terms that do not move.

The features' weights are integrated out as the mean's coefficients are. That costs O(m²) a row for m features, where a
place in the state would cost O(m³). The other symbols are those of :mod:`gpframe.solvers.base`.
"""

import functools
import math

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.means import Regression
from gpframe.solvers.base import Problem
from gpframe.solvers.numerics import rounding_floor
from gpframe.solvers.state_space.kalman import Filter
from gpframe.solvers.state_space.system import System

# The noise has the exact solver's floor. The filter's rounding stops growing with the rows, and so does the floor here.
_FLOOR_ROWS = 10_000
# Each column of features or of the mean is held this many times at the peak: as it is, whitened, mixed and solved.
_COPIES = 4


def require_memory(problem: Problem, system: System) -> None:
    n, m = len(problem.X), system.feature_count
    job, way_out = f"A state-space fit of {n:,} rows with {m} features", "Use fewer rows, or solver='auto'"
    devices.require_memory(8 * _COPIES * n * (m + problem.mean.size + 1), problem.X.device, job, way_out)


class Factors:
    """Everything here is in time order, and has no graph.

    Attributes:
        total: The noise with its floor.
        root: R, the upper triangle with RᵀR = I + ΦᵀC⁻¹Φ.
    """

    def __init__(self, problem: Problem, system: System, X: Tensor, y: Tensor, noise: Tensor) -> None:
        self.problem, self.system, self.X, self.y, self.noise = problem, system, X, y, noise
        n, m = len(X), system.feature_count
        self.floor = rounding_floor(min(n, _FLOOR_ROWS), torch.float64, problem.rounding_margin)
        require_memory(problem, system)
        self.total = torch.hypot(noise, self.floor * system.kernel.diag(X))
        self.filter = Filter(system, X, self.total)
        whitened = self.filter.whiten(self.columns())
        self.whitened_features, self._starts = whitened.values[:, :m], whitened.starts
        # The QR factorisation keeps the digits that ΦᵀC⁻¹Φ would lose where the noise is tiny.
        self.root = torch.eye(m, dtype=X.dtype, device=X.device)
        for rows in linalg.spans(n, linalg.chunk_rows(m, X.device)) if m else ():
            self.root = torch.linalg.qr(torch.cat([self.root, self.whitened_features[rows]]), mode="r").R
        self._residuals, self._weights = self.project(whitened.values[:, m:])
        self.regression = Regression(problem.mean, self.gram(self._residuals, self._weights))
        half_log_det = float(self.filter.log_det / 2 + self.root.diagonal().abs().log().sum())
        self.value = float(self.regression.value) - half_log_det - 0.5 * n * math.log(2 * math.pi)

    def columns(self) -> Tensor:
        """[Φ H r]."""
        columns = self.problem.mean.columns(self.X, self.y)
        return torch.cat([self.system.features(self.X), columns], 1) if self.system.weights else columns

    def project(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Whitened columns less their ridge regression on the whitened features, and that regression's weights."""
        if not self.system.weights:
            return whitened, whitened[:0]
        weights = torch.cholesky_solve(self.whitened_features.mT @ whitened, self.root, upper=True)
        residuals = torch.addmm(whitened, self.whitened_features, weights, alpha=-1)
        # One step of refinement makes these seminormal equations as accurate as the QR factorisation.
        change = torch.cholesky_solve(self.whitened_features.mT @ residuals - weights, self.root, upper=True)
        return residuals.addmm_(self.whitened_features, change, alpha=-1), weights + change

    @staticmethod
    def gram(residuals: Tensor, weights: Tensor) -> Tensor:
        """BᵀK⁻¹B, from the projection of B."""
        return torch.addmm(weights.mT @ weights, residuals.mT, residuals)

    def solve(self, B: Tensor) -> Tensor:
        return self.filter.unwhiten(self.project(self.filter.whiten(B).values)[0])

    def whitened_U(self) -> tuple[Tensor, Tensor]:
        """The projection of KU."""
        return self._residuals @ self.regression.transform, self._weights @ self.regression.transform

    @functools.cached_property
    def mixing(self) -> Tensor:
        """T such that C⁻¹[Φ H r]T = [V U], where K⁻¹ = C⁻¹ - VVᵀ."""
        m, T = len(self.root), self.regression.transform
        with torch.inference_mode(False):
            identity = torch.eye(m, dtype=T.dtype, device=T.device)
            mixing = torch.block_diag(torch.linalg.solve_triangular(self.root, identity, upper=True), T)
            mixing[:m, m:] = -self._weights @ T
        return mixing

    def mixed(self) -> tuple[Tensor, Tensor]:
        """C[V U], and the filter's mean of those columns at the start of each segment."""
        return self.columns() @ self.mixing, self._starts @ self.mixing

    def precisions(self) -> tuple[Tensor, Tensor]:
        """The diagonal of P, and α."""
        diagonal, alpha = torch.empty_like(self.y), torch.empty_like(self.y)
        for smoothed in self.filter.smooth(*self.mixed()):
            rows, solved = smoothed.segment.rows, smoothed.solved[:, 0]
            diagonal[rows], alpha[rows] = smoothed.precisions() - linalg.outer(solved[:, :-1]), solved[:, -1]
        return diagonal, alpha
