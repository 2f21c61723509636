"""The state-space solver, and how it meets the solver protocol."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Problem, Solver
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.state_space import derivatives
from gpframe.solvers.state_space.factors import Factors, require_memory
from gpframe.solvers.state_space.ordering import Ordering
from gpframe.solvers.state_space.posterior import StateSpacePosterior
from gpframe.solvers.state_space.system import System, terms_of, time_column
from gpframe.solvers.tuning import Fit, Tuner

# A kernel of one part needs only this many rows in its pilot, since the climbs that follow see far more for less.
_PILOT_ROWS = 300
# Modes and kernels are compared on about this many rows. Fewer would hardly be quicker.
_SCORE_ROWS = 4096
# Each climb has this many times the rows of the one before, which then adds little to its time.
_GROWTH = 8


@dataclass(frozen=True, eq=False, repr=False)
class StateSpace(Solver):
    """Exact inference on one column of times, in O(n d³) time for a state of d numbers.

    It takes kernels that have a :meth:`Kernel.state_space` method or a few features, with their sums and products.
    The features may be of other columns. It always works in float64.
    """

    name = "state_space"
    quality = "exact"

    @torch.no_grad()
    def check(self, problem: Problem) -> None:
        require_memory(problem, System(problem.bound_kernel(), problem.X[:1]))

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        return torch.float64

    def pilot_rows(self, problem: Problem) -> int:
        usual = super().pilot_rows(problem)
        return usual if problem.kernel.parts else min(usual, _PILOT_ROWS)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        """A pilot's mode is judged as it is. A kernel that has no value yet has not been fitted, so it climbs first."""
        n, attempt = tuner.problem.rows, tuner.evaluate if math.isfinite(start.value) else tuner.climb
        return attempt(self, stretches(_time_order(tuner.problem), _SCORE_ROWS) if n > 2 * _SCORE_ROWS else n, start)

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        """Climb on more and longer stretches of rows, so that all the rows need only a step or two."""
        n, order = tuner.problem.rows, _time_order(tuner.problem)
        for size in (n // _GROWTH**level for level in range(n.bit_length(), 0, -1)):
            if size >= _SCORE_ROWS / 2:
                start = tuner.climb(self, stretches(order, size), start)
        return tuner.look_closer(tuner.climb(self, n, start), order)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        return StateSpacePlan(problem)


def _ordering(problem: Problem) -> Ordering:
    return Ordering(problem.X[:, time_column(terms_of(problem.bound_kernel()))])


def _time_order(problem: Problem) -> Tensor:
    return _ordering(problem).sorted(torch.arange(len(problem.X), device=problem.X.device))


def stretches(order: Tensor, count: int) -> Tensor:
    """About ``count`` of these rows, in √count runs of √count neighbours, which show both fine and long scales.

    The golden ratio shifts each run within its share of the rows, so that no period can hide between them.
    """
    side = math.isqrt(count)
    steps, share = torch.arange(side, device=order.device), len(order) // side
    shifts = (steps * (math.sqrt(5) - 1) / 2).frac() * (share - side)
    return order[((steps * share + shifts.long())[:, None] + steps).flatten()]


class StateSpacePlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.order = _ordering(problem)
        self.X = self.order.sorted(problem.X.detach())

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "StateSpaceEvaluation":
        return StateSpaceEvaluation(self, kernel, y, noise, need)


class StateSpaceEvaluation(Factorization):
    """It gives and takes rows in the problem's order."""

    def __init__(self, plan: StateSpacePlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        self.need, self.order = need, plan.order
        with torch.inference_mode(False), torch.no_grad():
            system = System(kernel, plan.X[:1])
            self.factors = Factors(self.problem, system, plan.X, *map(self.order.sorted, (y, noise)))
        self.value, self.regression = self.factors.value, self.factors.regression

    def solve(self, B: Tensor) -> Tensor:
        return self.order.unsorted(self.factors.solve(self.order.sorted(B.double())))

    @functools.cached_property
    def U(self) -> Tensor:
        return self.order.unsorted(self.factors.filter.unwhiten(self.factors.whitened_U()[0]))

    def variances(self) -> Tensor:
        total = self.factors.total
        return self.order.unsorted(total * (1 - total * self.factors.precisions()[0]))

    def shifted_gradient(self, shift: Tensor) -> Gradient:
        return self.gradient(self.order.sorted(shift))

    def gradient(self, shift: Tensor | None = None) -> Gradient:
        with torch.inference_mode(False), torch.no_grad():
            found = derivatives.gradient(self.factors, self.need is Need.CURVATURE, self.problem.X.requires_grad, shift)
        back = self.order.unsorted
        return replace(found, noise=back(found.noise), U=back(found.U), X=None if found.X is None else back(found.X))

    def posterior(self) -> Posterior:
        return StateSpacePosterior(self.factors, self.order)
