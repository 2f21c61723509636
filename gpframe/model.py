"""A GP with priors on its log-hyperparameters, and its log joint without Pyro's handlers."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpframe import means, scales
from gpframe.data import Data
from gpframe.errors import InputError
from gpframe.hyperparameters import Hyper, positive
from gpframe.kernels.base import Kernel
from gpframe.kernels.naming import Slot
from gpframe.means import Mean
from gpframe.priors import DEFAULT_WIDTHS, read_priors
from gpframe.solvers.base import Evaluation, Need, Plan, Posterior, Problem, Solver
from gpframe.solvers.exact import Exact
from gpframe.space import Space, read_fixed

# The default prior's median noise, as a share of y's variance.
_TYPICAL_NOISE = 0.03


@dataclass(frozen=True)
class Slope:
    """The log joint's gradient, and perhaps a positive estimate of minus its Hessian."""

    gradient: np.ndarray
    information: np.ndarray | None = None
    rough: bool = False


@dataclass(frozen=True)
class Model:
    """Everything that defines the posterior, and the plan that evaluates it."""

    kernel: Kernel
    mean_kind: str
    data: Data
    space: Space
    plan: Plan
    chosen: frozenset[str]

    @classmethod
    def build(
        cls,
        kernel: Kernel,
        data: Data,
        solver: Solver,
        *,
        mean: str = "constant",
        priors: Any = None,
        fixed: Any = (),
        noise_var: float | None = None,
        learn: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> "Model":
        mean = means.read_kind(mean)
        kernel = kernel.resolved(data.layout)
        kernel.check(data.X)
        slots = kernel.slots()
        chosen = {slot.name for slot in slots if slot.owner and slot.hyper.name in slot.owner.given}
        slots.append(Slot("noise_var", Hyper(), kernel.num_params(), ()))
        own = read_priors(priors, slots, data.X.device)
        fixed = read_fixed(fixed, slots, own) if learn else frozenset(slot.name for slot in slots)
        if "noise_var" not in fixed:
            data = data.without_copies()
        problem = _problem(kernel, data, mean, dtype)
        plan = solver.prepare(problem)
        variance = problem.mean.variance
        noise = math.log(_TYPICAL_NOISE * min(variance, float(data.y.var(correction=0)) or variance))
        given = np.array([*kernel.get_params(), noise])
        if noise_var is not None:
            if np.ndim(noise_var):
                raise InputError("noise_var must be one number; pass each row's own noise to fit as y_var")
            chosen.add("noise_var")
            exact_zero = noise_var == 0 and "noise_var" in fixed
            given[-1] = -math.inf if exact_zero else math.log(positive(noise_var, "noise_var"))
        elif "noise_var" in fixed and data.y_var.any():
            given[-1] = -math.inf
        elif "noise_var" in fixed and learn:
            raise InputError("noise_var is fixed but has no value; pass noise_var=..., or y_var to fit")

        pinned = {name: prior.mode_near() for name, prior in own.items()}
        pinned |= {slot.name: given[slot.span] for slot in slots if slot.name in fixed}
        typical = given
        if learn:
            logs = scales.typical_logs(problem.kernel, data.X, variance, pinned)
            typical = np.append(logs, pinned.get("noise_var", noise))
            scales.warn_of_uneven_columns(kernel, data.X)
        widths = {slot.name: DEFAULT_WIDTHS[slot.hyper.unit] for slot in slots} | {
            "noise_var": DEFAULT_WIDTHS["noise"]
        }
        space = Space(slots, given, typical, widths, own, fixed, data.X.device)
        return cls(kernel, mean, data, space, plan, frozenset(chosen))

    def on(self, rows: Any) -> "Model":
        """The same priors on some of the rows, solved exactly."""
        data = self.data.take(rows)
        problem = _problem(self.kernel, data, self.mean_kind, self.plan.problem.dtype)
        return replace(self, data=data, plan=Exact().prepare(problem))

    def at(self, x: np.ndarray, need: Need = Need.VALUE) -> "Point":
        """Evaluate at these free logs, or raise FactorizationError."""
        logs = self.space.full(x)
        noise = self.data.y_var + math.exp(logs[-1])
        return Point(self.space, x, self.plan.evaluate(noise.new_tensor(logs[:-1]), self.data.y, noise, need))


class Point:
    """The log joint at one point. Ask for its slope or its posterior, not both."""

    def __init__(self, space: Space, x: np.ndarray, evaluation: Evaluation) -> None:
        self.space, self.x, self.evaluation = space, x, evaluation
        self.value = evaluation.value + space.log_prior(x)

    def slope(self, rough: bool = False) -> Slope:
        space, found = self.space, self.evaluation.derivatives(rough)
        chain = np.append(np.ones(len(found.kernel)), math.exp(space.full(self.x)[-1]))
        gradient = torch.cat([found.kernel, found.noise.sum()[None]]).cpu().numpy() * chain
        information = None
        if found.information is not None:
            information = (found.information.cpu().numpy() * chain * chain[:, None])[
                np.ix_(space.free, space.free)
            ]
            information += np.diag(space.prior_precision(self.x))
        return Slope(gradient[space.free] + space.prior_gradient(self.x), information, found.rough)

    def posterior(self) -> Posterior:
        return self.evaluation.posterior()


def _problem(kernel: Kernel, data: Data, kind: str, dtype: torch.dtype) -> Problem:
    intercept = all(node.settings.intercept for node in kernel.walk())
    mean = Mean.of(kind, data.X, intercept).fitted(data.X, data.y)
    mean = replace(mean, variance=scales.signal_variance(data.X, data.y, mean))
    return Problem.centred(kernel, data.X, mean, dtype)
