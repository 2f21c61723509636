"""Laplace's approximation to the log marginal likelihood, and its gradient in the hyperparameters.

Where a likelihood is not log-concave, a positive stand-in takes the curvature's place in the pseudo-observations.
The mode is still the true one, and its movement with the hyperparameters is found with the true curvature.
"""

import math

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.model.latent.ascent import Ascent
from gpframe.solvers.base import Gradient, Need, Targets

# The mode is found when a Newton step promises less than this many nats a row. The log determinant
# moves with the root of that.
_TOLERANCE = 1e-13
# An optimiser that asks for curvature is still under way, and needs only two decimals of the value.
_LOOSE_TOLERANCE = 1e-7
# A mode that this many factorisations do not find is taken to be out of reach.
_MOST_FACTORIZATIONS = 100
# A factorisation costs as much as dozens of solves, so each one serves for this many steps.
_STEPS_PER_FACTORIZATION = 4


def evidence(ascent: Ascent, need: Need) -> float:
    """Move to the mode, and give the approximate log marginal likelihood."""
    tolerance = len(ascent.y) * (_LOOSE_TOLERANCE if need is Need.CURVATURE else _TOLERANCE)
    for _ in range(_MOST_FACTORIZATIONS):
        for _ in range(_STEPS_PER_FACTORIZATION):
            if not ascent.step(*ascent.solve(ascent.gradient), tolerance):
                break
        local = ascent.local
        precision = local.precision + ascent.least_precision
        ascent.factorize(Targets(ascent.f + local.slope / precision, 1 / precision), need)
        if float(ascent.solve(ascent.gradient)[0] @ ascent.gradient) < 100 * (tolerance + ascent.rounding):
            pseudo = 0.5 * (local.slope**2 / precision + torch.log(2 * math.pi / precision))
            return ascent.gaussian.value + float((local.log_prob + pseudo).sum())
    raise FactorizationError("The latent function's mode was not found at these hyperparameters")


def derivatives(ascent: Ascent, given_noise: Tensor) -> Gradient:
    """At the mode. ``noise`` is here a single number: the derivative in the likelihood's own noise variance."""
    variances = ascent.gaussian.variances()
    f, noise = ascent.f.detach().requires_grad_(), ascent.noise.detach().requires_grad_()
    with torch.enable_grad():
        local = ascent.likelihood.expansion(ascent.y, f, noise)
    # The log determinant depends on the mode, which itself moves with the hyperparameters.
    by_mode, by_noise = linalg.pullback(local.precision, -0.5 * variances, [f, noise])
    x, u = ascent.solve_with(by_mode, local.curvature.detach(), 1e-12)
    found, floor_derivative = ascent.gaussian.shifted_gradient(u), given_noise / ascent.noise
    if (information := found.information) is not None:
        information[-1], information[:, -1] = 0, 0  # The pseudo-observations' noise is not the likelihood's.
    if ascent.likelihood.has_noise:
        by_noise = by_noise + linalg.pullback(local.slope, x, [noise])[0]
        by_noise = by_noise + linalg.pullback(local.log_prob, torch.ones_like(x), [noise])[0]
        if information is not None:
            information[-1, -1] = 0.3 * len(x) * (floor_derivative / ascent.noise) ** 2  # About a normal's.
    return Gradient(found.kernel, (by_noise * floor_derivative)[None], found.U, information)
