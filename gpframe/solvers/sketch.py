"""Quick predictions from many random features: the mean without forming Φ, and a random sketch of the variance."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.moments import Moments
from gpframe.solvers.basis import BasisPosterior
from gpframe.solvers.contributions import WHOLE

# The sketch's rank keeps the error of an observation's standard deviation to this share, in root mean square. That
# adds about its square to the NLPD.
_TOLERANCE = 0.01
# With this rank the error is 6% where the noise is negligible, which lowers the coverage of 95% intervals by 0.002.
_LEAST_RANK = 128
# The rank is a multiple of this, on which products run at full rate.
_RANK_STEP = 64
# A sketch whose rank is a larger share of the features would gain too little on the exact variance.
_WIDEST = 0.25
# The rank is chosen, and float32 is checked, on this many training rows.
_CHECKED_ROWS = 256

Product = Callable[[Tensor], Tensor]


class Sketch:
    """A variance φᵀA⁻¹φ is the mean of (φᵀs)² over s ~ N(0, A⁻¹), at any query. k such draws cost mk, and not m².

    Their error is √(2/k) of the latent variance. With many rows, that variance is a small share of an observation's.
    """

    def __init__(self, posterior: BasisPosterior, most_rank: int | None) -> None:
        self.posterior, self.most_rank = posterior, most_rank

    def __reduce__(self) -> tuple[Any, ...]:
        return Sketch, (self.posterior, self.most_rank)  # For joblib, since the products are closures.

    def mean(self, X: Tensor) -> Tensor:
        """The posterior mean, which is exact."""
        fit = self.posterior
        return torch.addmv(self._kriged(X), fit.problem.mean.basis(X), fit.regression.coefficients)

    def moments(self, X: Tensor) -> Moments | None:
        """The exact mean and the sketched variance, or None if no sketch of a useful rank is close enough."""
        return None if self._draws is None else self._moments(X, self._draws)

    def _moments(self, X: Tensor, draws: Product) -> Moments:
        found, size = draws(X).nan_to_num(), self.posterior.problem.mean.size  # A huge x overflows float32.
        of_mean, of_weights = found.split([size, found.shape[1] - size], 1)
        kriged = torch.column_stack([of_mean, self._kriged(X)])
        return self.posterior.with_mean(X, WHOLE, kriged, linalg.outer(of_weights))

    @functools.cached_property
    def _kriged(self) -> Product:
        with torch.inference_mode(False), torch.no_grad():
            return self.posterior.basis.times(self.posterior.solved[:, -1])

    @functools.cached_property
    def _draws(self) -> Product | None:
        fit, rng = self.posterior, np.random.default_rng(self.posterior.problem.seed)
        X, size = fit.problem.X, fit.problem.mean.size
        with torch.inference_mode(False), torch.no_grad():
            rows = torch.as_tensor(rng.permutation(len(X))[:_CHECKED_ROWS], device=X.device)
            variance, noise = fit.held_out(rows).variance, fit.plan.floored(fit.targets.noise[rows])
            needed = float((variance / (variance + noise)).square().mean()) / (2 * _TOLERANCE**2)
            rank = min(max(_LEAST_RANK, _RANK_STEP * math.ceil(needed / _RANK_STEP)), self.most_rank or len(fit.L))
            if not _LEAST_RANK <= rank <= _WIDEST * len(fit.L):
                return None
            signs = X.new_tensor(rng.choice([-1.0, 1.0], (len(fit.L), rank))) / math.sqrt(rank)
            weights = torch.cat([fit.solved[:, :size], torch.linalg.solve_triangular(fit.L.mT, signs, upper=True)], 1)
            single, double = fit.basis.times(weights.float()), fit.basis.times(weights)
            rounded, exact = (self._moments(X[rows], draws).variance + noise for draws in (single, double))
            return single if (rounded / exact - 1).abs().max() < _TOLERANCE else double
