"""Laplace's approximation over the latent values, for any likelihood, by way of the Gaussian solvers.

At the mode f, with g the likelihood's slope and W its curvature, the approximation is the Gaussian
posterior for the observations z = f + g/W with noise 1/W. As in Rasmussen and Williams, a is K⁻¹f.

Where a likelihood is not log-concave, a positive stand-in W̃ takes W's place in the noise. The mode is
still the true one, and its movement with the hyperparameters is found with the true curvature.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.likelihoods import Likelihood
from gpframe.solvers.base import Derivatives, Linked, Need, Plan, Targets

# The mode is found when a Newton step promises less than this many nats a row. The log determinant
# moves with the root of that.
_TOLERANCE = 1e-13
# An optimiser that asks for curvature is still under way, and needs only two decimals of the value.
_LOOSE_TOLERANCE = 1e-7
_MOST_FACTORIZATIONS, _STEPS_PER_FACTORIZATION = 100, 4
# A row's precision is at least this over the prior variance of the mean: far too little to matter.
_LEAST_PRECISION = 1e-7
# The likelihood's noise stays above this share of that variance, and so clear of the solvers' own floor.
_LEAST_NOISE = 1e-10


@dataclass(frozen=True)
class _Local:
    """The likelihood around f."""

    log_prob: Tensor
    slope: Tensor
    curvature: Tensor
    precision: Tensor


class LatentFit:
    """One latent function's approximate log marginal likelihood. ``start`` is an earlier fit's targets."""

    def __init__(
        self,
        plan: Plan,
        likelihood: Likelihood,
        logs: Tensor,
        y: Tensor,
        noise: Tensor,
        need: Need,
        start: Targets,
    ) -> None:
        self.likelihood, self.y, self.targets = likelihood, y, start
        self.noise = torch.hypot(noise, noise.new_tensor(_LEAST_NOISE * plan.problem.mean.variance))
        self._felt = noise / self.noise
        self._tolerance = len(y) * (_LOOSE_TOLERANCE if need is Need.CURVATURE else _TOLERANCE)
        self._least = _LEAST_PRECISION / plan.problem.mean.variance
        self._offset = plan.problem.mean.offset(plan.problem.X)
        self.gaussian = self._factorize(plan, logs, Need.VALUE)
        self.a = self.gaussian.solve()
        self.f = start.y - start.known * self.a
        self._height = self._objective(self.f, self.a)
        # Large counts make the objective a small difference of terms of about this size.
        self._magnitude = 0.0 if likelihood.has_noise else float(y @ likelihood.proxy(y).abs())
        for _ in range(_MOST_FACTORIZATIONS):
            # A factorisation costs as much as dozens of solves, so a stale one takes several steps first.
            for _ in range(_STEPS_PER_FACTORIZATION):
                if self._step(self._slope()):
                    break
            local = self._local(self.f)
            self.targets = Targets(self.f + local.slope / local.precision, 1 / local.precision)
            del self.gaussian
            self.gaussian = self._factorize(plan, logs, need)
            if self._step(local.slope, move=False):
                break
        else:
            raise FactorizationError("The latent function's mode was not found at these hyperparameters")
        pseudo = 0.5 * (local.slope**2 / local.precision + torch.log(2 * math.pi / local.precision))
        self.value = self.gaussian.value + float((local.log_prob + pseudo).sum())

    def _factorize(self, plan: Plan, logs: Tensor, need: Need) -> Linked:
        evaluation = plan.evaluate(logs, self.targets, need)
        assert isinstance(evaluation, Linked)
        return evaluation

    @torch.enable_grad()
    def _slope(self) -> Tensor:
        f = self.f.detach().requires_grad_()
        return torch.autograd.grad(self.likelihood.log_prob(self.y, f, self.noise).sum(), f)[0]

    def _local(self, f: Tensor, noise: Tensor | None = None) -> _Local:
        """With ``noise``, the results stay differentiable in it and in f."""
        with torch.enable_grad():
            at = f if f.requires_grad else f.detach().requires_grad_()
            arguments = self.y, at, self.noise if noise is None else noise
            log_prob = self.likelihood.log_prob(*arguments)
            (slope,) = torch.autograd.grad(log_prob.sum(), at, create_graph=True)
            (curvature,) = torch.autograd.grad(-slope.sum(), at, create_graph=noise is not None)
            precision = self.likelihood.precision(*arguments)
            parts = log_prob, slope, curvature, (curvature if precision is None else precision) + self._least
        return _Local(*(part.detach() if noise is None else part for part in parts))

    def _spread(self, force: Tensor) -> tuple[Tensor, Tensor]:
        """x = (K⁻¹ + W̃)⁻¹ force, and K⁻¹x."""
        D = self.targets.known
        u = self.gaussian.solve(D * force)
        return D * (force - u), u

    def _objective(self, f: Tensor, a: Tensor) -> float:
        return float(self.likelihood.log_prob(self.y, f, self.noise).sum() - 0.5 * a @ (f - self._offset))

    def _step(self, slope: Tensor, move: bool = True) -> bool:
        """One step towards the mode, halved until it climbs. True if there is nothing left to gain."""
        force = slope - self.a
        df, da = self._spread(force)
        promised, rounding = float(df @ force), 1e-14 * (abs(self._height) + self._magnitude)
        if promised < (self._tolerance + rounding) * (1 if move else 100):
            return True
        for halvings in range(40 * move):
            f, a = self.f.add(df, alpha=0.5**halvings), self.a.add(da, alpha=0.5**halvings)
            if (height := self._objective(f, a)) - self._height > 0.2 * promised / 2**halvings - rounding:
                self.f, self.a, self._height = f, a, height
                return False
        return move

    def derivatives(self) -> Derivatives:
        """``noise`` is here a single number: the derivative in the likelihood's own noise variance."""
        variances = self.gaussian.variances()
        f, noise = self.f.detach().requires_grad_(), self.noise.detach().requires_grad_()
        local = self._local(f, noise)
        # The log determinant depends on the mode, which itself moves with the hyperparameters.
        pull, by_noise = linalg.pullback(local.precision, -0.5 * variances, [f, noise])
        x, u = self._solve_exactly(pull, local.curvature.detach())
        by_noise = by_noise + linalg.pullback(local.slope, x, [noise])[0]
        by_noise = by_noise + linalg.pullback(local.log_prob, torch.ones_like(x), [noise])[0]
        found = self.gaussian.derivatives(shift=u)
        information = found.information
        if information is not None:
            # The pseudo-observations' noise is not the likelihood's, whose curvature is about a normal's.
            information[-1], information[:, -1] = 0, 0
            information[-1, -1] = 0.3 * len(x) * (self._felt / self.noise) ** 2 if self.likelihood.has_noise else 0
        return Derivatives(found.kernel, (by_noise * self._felt)[None], information)

    def _solve_exactly(self, force: Tensor, W: Tensor) -> tuple[Tensor, Tensor]:
        """x = (K⁻¹ + W)⁻¹ force and K⁻¹x, by conjugate gradients. If W̃ is W, the first step is the answer."""
        x, u, along_x, along_u = (torch.zeros_like(force) for _ in range(4))
        residual, before, first = force, math.inf, None
        for _ in range(50):
            dx, du = self._spread(residual)
            size = float(residual @ dx)
            if size <= 1e-12 * (first := first or size):
                break
            along_x, along_u, before = dx + size / before * along_x, du + size / before * along_u, size
            pushed = along_u + W * along_x
            if (curvature := float(along_x @ pushed)) <= 0:
                break
            x, u, residual = (v + size / curvature * d for v, d in ((x, along_x), (u, along_u), (residual, -pushed)))
        return x, u
