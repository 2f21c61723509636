"""The state-space solver, and how it meets the solver protocol."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Problem, Solver
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.state_space import derivatives
from gpframe.solvers.state_space.factors import Factors
from gpframe.solvers.state_space.ordering import Ordering
from gpframe.solvers.state_space.posterior import StateSpacePosterior
from gpframe.solvers.state_space.system import System, terms_of, time_column


@dataclass(frozen=True, eq=False, repr=False)
class StateSpace(Solver):
    """Exact inference on one column of times, in O(n d³) time for a state of d numbers.

    It takes kernels that have a :meth:`Kernel.state_space` method or a few features, with their sums and products.
    The features may be of other columns. It always works in float64.
    """

    name = "state_space"
    quality = "exact"

    def check(self, problem: Problem) -> None:
        system_of(problem)

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        return torch.float64

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        return StateSpacePlan(problem)


@torch.no_grad()
def system_of(problem: Problem) -> System:
    """At the best hyperparameters known so far. An InputError says why the kernel has no such form."""
    return System(problem.bound_kernel(), problem.X[:1])


class StateSpacePlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.order = Ordering(problem.X[:, time_column(terms_of(problem.bound_kernel()))])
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
