"""The likelihood and its gradient. The symbols are those of preconditioner.py and iteration.py.

log |K| is the preconditioner's log determinant plus tr log A. Random probes estimate only that last, small term.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.covariance import Covariance
from gpframe_cg.iteration import Columns, ConvergenceError, Solution, System
from gpframe_cg.posterior import CGPosterior

if TYPE_CHECKING:
    from gpframe_cg.solver import CGPlan

# If a solve takes more iterations than this, a preconditioner of higher rank would cost less than going on.
_PATIENCE = 60
# The gradient's weights are built for this many rows at once.
_GRADIENT_ROWS = 256


class CGEvaluation(gp.Factorization):
    """One batch of solves serves the mean, the log determinant and the check on the variances.

    Attributes:
        known: What that batch gave. A model file holds it.
    """

    plan: "CGPlan"

    def __init__(
        self, plan: "CGPlan", kernel: gp.Kernel, y: Tensor, noise: Tensor, known: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__(plan, kernel, y, noise)
        self.K = Covariance(kernel, self.problem.X, self.stable_noise, known["landmarks"] if known else plan.landmarks)
        self._most = plan.options.max_iterations
        self.known = dict(known) if known else self._solve_at_some_rank()
        self.solved_sides = self.known["solved"]

    @property
    def system(self) -> System:
        return self.plan.system(self.K)

    def _solve_at_some_rank(self) -> dict[str, Tensor]:
        plan, rng = self.plan, np.random.default_rng(self.problem.seed + 1)  # The plan's draws are from the seed.
        while rank := plan.next_rank(len(self.K.landmarks)):
            with contextlib.suppress(ConvergenceError):
                if not self.K.gains_from(rank, rng):
                    return self._solve_first_batch(min(_PATIENCE, self._most))
            plan.clear_cache()
            self.K = self.K.with_rank(rank, rng)
            plan.landmarks = self.K.landmarks  # The next evaluation will need as many.
        return self._solve_first_batch(self._most)

    def _solve_first_batch(self, most: int) -> dict[str, Tensor]:
        plan, system, sides, tolerance = self.plan, self.system, self.right_sides, self.plan.options.tolerance
        goal = self._goal(sides)
        # If the hyperparameters do not suit y, it is larger than a draw, and so are the mean's coefficients.
        goal /= (goal[-1] / (tolerance * math.sqrt(system.T.dof))).clamp_min(1)
        probes, units = plan.probes, self._units(plan.checked_rows)
        random = Columns.of(torch.zeros_like(probes), tolerance * probes.norm(dim=0), False, probes)
        found = system.solve(Columns.joined(random, Columns.of(sides, goal, True), units), most)
        self._solved_probes, solved, checked = found.x.split([probes.shape[1], len(goal), len(units.goal)], 1)
        correction = len(self.y) * sum(map(found.mean_log, range(probes.shape[1]))) / probes.shape[1]
        return {
            "landmarks": self.K.landmarks.clone(),
            "solved": solved.contiguous(),
            "log_det": self.y.new_tensor([system.T.log_det + correction]),
            "weight_root": system.T.weight_root.contiguous(),
            "checked_precisions": checked[plan.checked_rows].diagonal().contiguous(),
        }

    def _goal(self, B: Tensor) -> Tensor:
        """Each column is measured as if it were scaled like a draw of y, whose whitened size is the root of n."""
        T = self.system.T
        return self.plan.options.tolerance * math.sqrt(T.dof / len(B)) * T.times(B).norm(dim=0)

    def _units(self, rows: Tensor) -> Columns:
        B = (torch.arange(len(self.y), device=rows.device)[:, None] == rows).to(self.y)
        return Columns.of(B, self.plan.options.tolerance * self.system.T.times(B).norm(dim=0), False)

    def solve(self, B: Tensor) -> Tensor:
        return self.system.solve(Columns.of(B, self._goal(B), True), self._most).x

    def solve_for_variance(self, cross: Tensor) -> Solution:
        """The weights of some predictions. Their error adds |Tr|² to a variance, which is measured against the least
        variance that n rows can leave: that of their weighted mean.
        """
        least = self.K.noise.reciprocal().sum().rsqrt()
        goal = (self.plan.options.tolerance * least).expand(cross.shape[1])
        return self.system.solve_precisely(Columns.of(cross, goal, False), self._most)

    def precisions(self, rows: Tensor) -> Tensor:
        """The diagonal of K⁻¹ at a few rows."""
        return self.system.solve(self._units(rows), self._most).x[rows].diagonal()

    def log_det(self) -> float:
        return float(self.known["log_det"])

    def gradient(self) -> gp.Gradient:
        """K⁻¹ is the mean of xvᵀ over the probes, for v = Tᵀε and x = K⁻¹T⁻¹ε."""
        U, probes = self.U, self.plan.probes
        left = torch.cat([U, -self._solved_probes / probes.shape[1]], 1) / 2
        right = torch.cat([U, self.system.T.transposed_times(probes)], 1)
        spans = (slice(start, start + _GRADIENT_ROWS) for start in range(0, len(U), _GRADIENT_ROWS))
        by_kernel = torch.stack([self.kernel_gradient(left[rows] @ right.mT, rows) for rows in spans]).sum(0)
        return gp.Gradient(by_kernel, (left * right).sum(1) * self.noise / self.K.noise, U)

    def variances(self) -> Tensor:
        held_out = self.posterior().leave_one_out().variance
        return held_out * self.K.noise / (held_out + self.K.noise)

    def posterior(self) -> CGPosterior:
        return CGPosterior(self)
