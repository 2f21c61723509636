"""Newton's method on the latent values, which Laplace's approximation and the variational fit share.

As in Rasmussen and Williams, f holds the latent values, a is K⁻¹ times f less its prior mean, g is the log
likelihood's slope and W is its curvature. A Newton step is a Gaussian regression on z = f + g/W with noise 1/W.
"""

import math

import torch
from torch import Tensor

from gpframe.likelihoods.base import Expansion, Likelihood
from gpframe.solvers.base import Need, Plan, Targets
from gpframe.solvers.factorization import Factorization

# A row's precision is at least this over the prior variance of the mean: far too little to matter.
_LEAST_PRECISION = 1e-7
# A step that promises less than this many nats stays where the objective is nearly quadratic.
_SMALL_GAIN = 0.01
# A step is halved at most this many times.
_MOST_HALVINGS = 60


class Ascent:
    """Climbs the log posterior of one latent function, from the posterior mean that ``targets`` give.

    Attributes:
        gaussian: The regression on ``targets``. Its factorisation serves for several steps.
        variance: If it is set, the log likelihood is averaged over normals of these variances around f.
        local: The likelihood's expansion at f.
    """

    def __init__(
        self,
        plan: Plan,
        likelihood: Likelihood,
        logs: Tensor,
        y: Tensor,
        targets: Targets,
        log_exposure: Tensor | None = None,
    ) -> None:
        self.plan, self.likelihood, self.logs, self.y = plan, likelihood, logs, y
        self._log_exposure = log_exposure
        mean = plan.problem.mean
        self.least_precision = _LEAST_PRECISION / mean.variance
        self._offset = mean.offset(plan.problem.X).repeat(len(y) // len(plan.problem.X))
        # Large counts make the objective a small difference of terms of about this size.
        self._magnitude = float(y.abs() @ y.abs().log1p()) if likelihood.is_discrete(y) else 0.0
        self.factorize(targets)
        self.f, self.a = self._start(targets)
        self.average_over(None)

    def _start(self, targets: Targets) -> tuple[Tensor, Tensor]:
        a = self.gaussian.alpha
        return targets.y - targets.known * a, a

    def variances(self) -> Tensor:
        return self.gaussian.variances()

    def unexplained(self) -> Tensor | float:
        return self.gaussian.unexplained()

    def average_over(self, variance: Tensor | None) -> None:
        self.variance = variance
        self.local, self._height = self._at(self.f, self.a)

    def factorize(self, targets: Targets, need: Need = Need.VALUE) -> None:
        vars(self).pop("gaussian", None)  # So that only one factor is held at a time.
        evaluation = self.plan.at(self.logs, targets, need)
        if not isinstance(evaluation, Factorization):
            reason = f"{type(evaluation).__name__} is not a gp.Factorization, with a solve method"
            raise self.plan.refusal(f"fit the {self.likelihood.name()} likelihood", reason)
        self.gaussian, self.targets = evaluation, targets

    def exposed(self, f: Tensor) -> Tensor:
        """What the likelihood sees: f, plus the log of each row's exposure if there is one."""
        return f if self._log_exposure is None else f + self._log_exposure

    def _at(self, f: Tensor, a: Tensor) -> tuple[Expansion, float]:
        local = self.likelihood.expansion(self.y, self.exposed(f), self.variance)
        return local, float(local.log_prob.sum() - 0.5 * a @ (f - self._offset))

    def solve(self, force: Tensor) -> tuple[Tensor, Tensor]:
        """x = (K⁻¹ + D⁻¹)⁻¹ force and K⁻¹x, where D is the noise of the targets."""
        D = self.targets.known
        u = self.gaussian.precision_times(D * force)
        return D * (force - u), u

    def solve_with(self, force: Tensor, W: Tensor, accuracy: float, most: int = 50) -> tuple[Tensor, Tensor]:
        """x = (K⁻¹ + W)⁻¹ force and K⁻¹x, by conjugate gradients. If W is 1/D, the first step is the answer."""
        x, u, along_x, along_u = (torch.zeros_like(force) for _ in range(4))
        residual, before, first = force, math.inf, None
        for _ in range(most):
            dx, du = self.solve(residual)
            size = float(residual @ dx)
            if size <= accuracy * (first := first or size):
                break
            along_x, along_u, before = dx + size / before * along_x, du + size / before * along_u, size
            pushed = along_u + W * along_x
            if (curvature := float(along_x @ pushed)) <= 0:
                break
            x, u, residual = (v + size / curvature * d for v, d in ((x, along_x), (u, along_u), (residual, -pushed)))
        return x, u

    @property
    def gradient(self) -> Tensor:
        return self.local.slope - self.a

    @property
    def rounding(self) -> float:
        """Gains of less than this many nats are lost in the objective's rounding."""
        return 1e-14 * (abs(self._height) + self._magnitude)

    def step(self, df: Tensor, da: Tensor, tolerance: float) -> bool:
        """Move by df, halved until it climbs. False if it promises less than ``tolerance`` nats, or never climbs."""
        promised, rounding = float(df @ self.gradient), self.rounding
        if promised < tolerance + rounding:
            return False
        for halvings in range(_MOST_HALVINGS):
            f, a = self.f.add(df, alpha=0.5**halvings), self.a.add(da, alpha=0.5**halvings)
            local, height = self._at(f, a)
            climbs = height - self._height > 0.2 * promised / 2**halvings - rounding
            # A density's large constants can drown a small gain. The slope, which has none, then shows it.
            if climbs or (promised < _SMALL_GAIN and abs(float(df @ (local.slope - a))) < 0.6 * promised):
                self.f, self.a, self.local, self._height = f, a, local, height
                return True
        return False
