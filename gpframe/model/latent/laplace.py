"""Laplace's approximation to the log marginal likelihood, and its gradient in the hyperparameters.

Where a likelihood is not log-concave, a positive stand-in takes the curvature's place in the pseudo-observations.
The mode is still the true one, and its movement with the hyperparameters is found with the true curvature.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.likelihoods.base import Likelihood
from gpframe.model.latent.ascent import Ascent
from gpframe.solvers.base import Need, Targets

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


class Sensitivity:
    """How the evidence at a mode depends on the likelihood and on the mean function.

    Its log determinant depends on the mode, which itself moves with the hyperparameters. ``bind`` gives the likelihood
    at its flat ``params``.

    Attributes:
        u: That part of the gradient, in the prior mean at each row. In K it is uαᵀ.
    """

    def __init__(self, ascent: Ascent, bind: Callable[[Tensor], Likelihood], params: Tensor) -> None:
        self.ascent, self._weights = ascent, -0.5 * ascent.gaussian.variances()
        f, self._params = ascent.f.detach().requires_grad_(), params.detach().requires_grad_()
        with torch.enable_grad():
            self._local = bind(self._params).expansion(ascent.y, ascent.exposed(f))
        (by_mode,) = linalg.pullback(self._local.precision, self._weights, [f])
        self._x, self.u = ascent.solve_with(by_mode, self._local.curvature.detach(), 1e-12)

    def likelihood_gradient(self) -> Tensor:
        if not len(self._params):
            return self._params.detach()
        with torch.enable_grad():
            rows = self._local.log_prob + self._weights * self._local.precision + self._x * self._local.slope
        return linalg.pullback(rows, torch.ones_like(rows), [self._params])[0]

    def likelihood_information(self) -> np.ndarray:
        """Minus the log likelihood's Hessian in its own parameters with f held still, made positive."""
        if not (count := len(self._params)):
            return np.zeros((0, 0))
        with torch.enable_grad():
            total = self._local.log_prob.sum()
            (slope,) = torch.autograd.grad(total, self._params, create_graph=True, materialize_grads=True)
        rows = [linalg.pullback(slope, slope.new_tensor(one), [self._params])[0].tolist() for one in np.eye(count)]
        sizes, axes = np.linalg.eigh(np.nan_to_num(rows))
        return axes * np.abs(sizes) @ axes.T

    def mean_gradients(self) -> tuple[Tensor, Tensor]:
        """In the basis H and in the prior mean. The coefficients' prior adds its variance times HHᵀ to K."""
        gaussian, mean = self.ascent.gaussian, self.ascent.plan.problem.mean
        H, alpha = mean.basis(gaussian.problem.X), gaussian.alpha
        by_basis = torch.outer(alpha + self.u, alpha @ H) + torch.outer(alpha, self.u @ H)
        for index, column in enumerate(H.mT):
            by_basis[:, index] -= gaussian.precision_times(column)
        return mean.variance * by_basis, alpha + self.u
