"""K, the kernel's matrix plus the noise, which is never stored.

It is split as ΦΦᵀ + R. Φ holds Nyström features, which carry the long range, and the remainder R is nearly local.
"""

import math

import numpy as np
import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.products import tile_size

# The landmarks' variances are raised by this share, so that their matrix has a factor even if some are equal.
_JITTER = 1e-12
# A round adds this share of landmarks. Larger rounds would draw many from the same unexplained corner.
_GROWTH = 0.5
# More landmarks are worth their cost if they divide the unexplained variance by this. Rough kernels stay below it.
_STEEP = 50.0
# That variance is averaged over this many rows.
_SAMPLE = 32


def indefinite() -> gp.FactorizationError:
    return gp.FactorizationError(
        "The cg solver found that the covariance matrix is not finite and positive definite. "
        "Check the kernel's formula and its hyperparameters, or raise noise_var"
    )


class Covariance:
    def __init__(self, kernel: gp.Kernel, X: Tensor, noise: Tensor, landmarks: Tensor) -> None:
        self.kernel, self.X, self.noise, self.variance = kernel, X, noise, kernel.diag(X)
        self.tile = tile_size(X)
        self.landmarks, self._landmarks = landmarks, X[landmarks]
        jitter = _JITTER * (self.variance + noise)[landmarks]
        self._root = torch.linalg.cholesky(kernel.matrix(self._landmarks, self._landmarks) + jitter.diag())

    def features(self, X: Tensor) -> Tensor:
        """Φ at any rows."""
        return torch.linalg.solve_triangular(self._root, self.kernel.matrix(X, self._landmarks).mT, upper=False).mT

    def gains_from(self, rank: int, rng: np.random.Generator) -> bool:
        """Whether so many landmarks would leave far less unexplained, as for a smooth function with little noise."""
        rows = torch.as_tensor(rng.choice(len(self.X), rank, replace=False), device=self.X.device)
        rows = rows[~torch.isin(rows, self.landmarks)][: rank - len(self.landmarks)]
        left = 2 * self.factor(rows, self.features(self.X[rows])).diagonal().log()
        return bool(left[:_SAMPLE].mean() - left[-_SAMPLE:].mean() > math.log(_STEEP))

    def with_rank(self, rank: int, rng: np.random.Generator) -> "Covariance":
        """With more landmarks, which are drawn in rounds from where the features so far explain least."""
        if (count := min(rank - len(self.landmarks), math.ceil(_GROWTH * len(self.landmarks)))) <= 0:
            return self
        explained = torch.cat([self.features(rows).square().sum(1) for rows in self.X.split(8 * self.tile)])
        chances = ((self.variance - explained).relu() / self.noise).index_fill(0, self.landmarks, -1)
        drawn = (chances / self.X.new_tensor(rng.exponential(size=len(chances)))).topk(count).indices
        return Covariance(self.kernel, self.X, self.noise, torch.cat([self.landmarks, drawn])).with_rank(rank, rng)

    def factor(self, rows: Tensor, features: Tensor) -> Tensor:
        """The lower Cholesky factor of R on these rows, in the precision of their features. A failure leaves NaN.

        It goes by panels of columns, so that only the kernel's lower triangle is computed, and nearly all the
        arithmetic is in large matrix products.
        """
        X, noise, (size, rank) = self.X[rows], self.noise[rows], features.shape
        both = torch.cat([features, features.new_zeros(size, size)], 1)
        L = both[:, rank:]
        for start in range(0, size, self.tile):
            own = slice(start, start + self.tile)
            panel = self.kernel.matrix(X[start:], X[own]).to(both.dtype, copy=True)
            panel.addmm_(both[start:, : rank + start], both[own, : rank + start].mT, alpha=-1)
            corner, failed = torch.linalg.cholesky_ex(panel[: self.tile] + noise[own].to(both.dtype).diag())
            L[own, own] = corner = corner.masked_fill(failed != 0, torch.nan)
            L[own.stop :, own] = torch.linalg.solve_triangular(corner.mT, panel[self.tile :], upper=True, left=False)
        return L
