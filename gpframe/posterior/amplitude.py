"""The one factor on signal and noise together that the data favour, and the log marginal likelihood at that factor.

Multiplying the covariance by s adds n(m - m/s - log s)/2 to the log likelihood, where m is the mean square of the
whitened residuals. That is greatest at s = m. The fit must be of the features or the sparse solver, at given values.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Need

# A y that the mean fits exactly would give a factor of zero, which has no log.
_LEAST_FACTOR = 1e-12


def best_factor(fit: Fitted) -> float:
    posterior: Any = fit.ensemble.members[0].posteriors[0]
    return max(posterior.misfit(), _LEAST_FACTOR)


def profile_likelihood(fit: Fitted, intercept: tuple[float, float] | None = None) -> float:
    """The mean must be zero, or else a constant, for which ``intercept`` is the mean and variance of a normal prior."""
    model, value = fit.model, fit.log_marginal_likelihood
    squares = best_factor(fit) * (model.data.rows - model.mean.size)
    if intercept:
        # The fit's prior is flat. The normal one multiplies the evidence by its average over the fit's posterior.
        posterior: Any = fit.ensemble.members[0].posteriors[0]
        regression = getattr(posterior, "inner", posterior).regression
        spread = intercept[1] + regression.transform[0, 0].item() ** 2
        distance = (regression.coefficients.item() - intercept[0]) ** 2 / spread
        value, squares = value - 0.5 * (distance + math.log(spread / model.mean.variance)), squares + distance
    factor = max(squares / model.data.rows, _LEAST_FACTOR)
    return value + 0.5 * model.data.rows * (factor - 1 - math.log(factor))


def is_recentred(fit: Fitted) -> bool:
    """Whether a linear term's origin was moved, which changes what the intercept stands for."""
    pairs = zip(fit.model.kernel.walk(), fit.model.problem.kernel.walk(), strict=True)
    return any(given.settings != used.settings for given, used in pairs)


def profile_gradient(fit: Fitted) -> tuple[np.ndarray, float]:
    """In the kernel's flat vector, and in the log of the noise variance. The mean must be zero.

    The factor is at its best, so its own change adds nothing. Dividing y by its root has the same effect as it has.
    """
    model, x = fit.model, fit.result.x
    targets = model.targets(x)
    targets = replace(targets, y=targets.y / math.sqrt(best_factor(fit)))
    found = model.plan.at(model.kernel_logs(x), targets, Need.GRADIENT).gradient()
    return found.kernel.cpu().numpy(), targets.noise_var * found.noise.sum().item()
