"""A GP with priors on its log-hyperparameters, and its log joint without Pyro's handlers."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import means
from gpframe.data.dataset import Data
from gpframe.errors import InputError, PluginError
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.logistic import Logistic
from gpframe.means import MeanBasis
from gpframe.model import scales
from gpframe.model.points import GaussianPoint, LatentPoint, Point
from gpframe.parameters.component import DECLARE_WEIGHTS
from gpframe.parameters.hyperparameters import Hyper
from gpframe.parameters.naming import Slot, joint_slots
from gpframe.parameters.priors import DEFAULT_WIDTHS, read_priors
from gpframe.parameters.space import Space, read_fixed
from gpframe.solvers.base import Need, Plan, Problem, Solver, Targets
from gpframe.solvers.exact import Exact

# The default prior's median noise, as a share of y's variance.
TYPICAL_NOISE = 0.03
# Separable classes or all-zero counts would send a flat prior's coefficients to infinity. So for other
# likelihoods than the Gaussian it is normal, with this many times the signal's variance.
_WIDE_MEAN = 25.0
# Single precision holds variances between the squares of these, with room for their inverses.
_FLOAT32_SPREADS = (1e-12, 1e12)


@dataclass(frozen=True)
class Model:
    """Everything that defines the posterior, and the solver that evaluates it.

    Attributes:
        chosen: The hyperparameters that the user gave values.
        anchor: The kernel's logs at which the solver is prepared.
        state: An earlier plan's choices, to be kept.
    """

    kernel: Kernel
    likelihood: Likelihood
    mean_kind: str
    mean: MeanBasis
    data: Data
    space: Space
    solver: Solver
    anchor: np.ndarray
    chosen: frozenset[str] = frozenset()
    dtype: torch.dtype = torch.float64
    seed: int = 0
    state: Mapping[str, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def build(
        cls,
        kernel: Kernel,
        data: Data,
        solver: Solver,
        *,
        likelihood: Likelihood | None = None,
        mean: str = "constant",
        priors: Any = None,
        fixed: Any = (),
        noise_var: float | None = None,
        learn: bool = True,
        dtype: torch.dtype = torch.float64,
        seed: int = 0,
    ) -> "Model":
        kind, likelihood = means.read_kind(mean), likelihood or Gaussian()
        kernel = kernel.resolved(data.layout)
        kernel.check(data.X)
        kernel = scales.standardized(kernel, data.X)
        _require_no_other_weights(kernel, data.X)
        likelihood.check_targets(data.y)
        _check_combination(likelihood, data, noise_var)
        slots = joint_slots([kernel, likelihood])
        own = read_priors(priors, slots, data.X.device)
        fixed = read_fixed(fixed, slots, own) if learn else frozenset(slot.name for slot in slots)
        fitted = _fit_mean(kernel, likelihood, kind, data)
        variance = fitted.variance if fitted.flat else fitted.variance / _WIDE_MEAN
        if not likelihood.conjugate:
            dtype = torch.float64  # Its rows' precisions span more than single precision can.
        if dtype == torch.float32 and not _FLOAT32_SPREADS[0] < math.sqrt(variance) < _FLOAT32_SPREADS[1]:
            raise InputError(f"y's spread, {math.sqrt(variance):.2g}, is out of float32's reach; use dtype='float64'")

        noise = math.log(TYPICAL_NOISE * min(variance, float(likelihood.proxy(data.y).var(correction=0)) or variance))
        given = np.array(kernel.get_params())
        if likelihood.has_noise:
            given = np.append(given, _given_noise(noise_var, noise, "noise_var" in fixed, learn, data, likelihood))
        held = {slot.name: given[slot.span] for slot in slots if slot.name in fixed}
        pinned = {name: prior.mode_near() for name, prior in own.items()} | held
        typical = from_data = given
        if learn:
            centred = Problem.centred(kernel, data.X, fitted).kernel
            logs = scales.typical_logs(centred, data.X, variance, pinned)
            typical = np.append(logs, pinned.get("noise_var", noise))[: len(given)]
            logs = scales.typical_logs(centred, data.X, variance, held) if own else logs
            from_data = np.append(logs, held.get("noise_var", noise))[: len(given)]
        widths = {slot.name: _widths(slot, likelihood) for slot in slots}
        space = Space(slots, given, typical, widths, own, fixed, data.X.device, from_data)
        chosen = frozenset(
            s.name for s in slots if s.hyper.name in s.owner.given or (s.name == "noise_var" and noise_var is not None)
        )
        anchor = typical[: len(given) - likelihood.has_noise]
        model = cls(kernel, likelihood, kind, fitted, data, space, solver, anchor, chosen, dtype, seed)
        if (choice := solver.choose(model.problem, None)) is not solver:
            model = model._with_solver(choice)
        choice.check(model.problem)
        return model

    @functools.cached_property
    def problem(self) -> Problem:
        kernel = self.kernel.copy()
        kernel.set_params(self.anchor)
        problem = Problem.centred(kernel, self.data.X, self.mean)
        return replace(
            problem, dtype=self.dtype, seed=self.seed, stream=self.data.stream, latent=not self.likelihood.conjugate
        )

    @functools.cached_property
    def plan(self) -> Plan:
        return self.solver.plan(self.problem, self.state)

    def _with_solver(self, solver: Solver) -> "Model":
        twin = replace(self, solver=solver)
        vars(twin)["problem"] = self.problem
        return twin

    @property
    def signal_variance(self) -> float:
        """The variance of the latent function that the data suggest."""
        return self.mean.variance if self.mean.flat else self.mean.variance / _WIDE_MEAN

    def fresh(self) -> "Model":
        """A copy with the same plan's choices, whose evaluations leave this model's caches and warm starts alone."""
        return replace(self, state=self.plan.state() or None)

    def kernel_part(self, x: np.ndarray) -> np.ndarray:
        """All the kernel's logs, fixed ones included, from the free logs."""
        return self.space.full(x)[: len(self.anchor)]

    def on(self, rows: Any, solver: Solver | None = None, x: np.ndarray | None = None) -> "Model":
        """The same priors on some of the rows, solved exactly or else by a solver prepared at x."""
        data = self.data.take(rows)
        anchor = self.anchor if x is None else self.kernel_part(x)
        mean = _fit_mean(self.kernel, self.likelihood, self.mean_kind, data)
        return replace(self, data=data, mean=mean, solver=solver or Exact(), anchor=anchor, state=None)

    def settled(self, x: np.ndarray) -> "Model":
        """Prepared at x, with any choice of solver now made."""
        anchor = self.kernel_part(x)
        model = self if np.array_equal(anchor, self.anchor) else replace(self, anchor=anchor)
        choice = model.solver.choose(model.problem, noise := self._typical_noise(x))
        if (dtype := choice.dtype(model.problem, noise)) != model.dtype:
            model = replace(model, dtype=dtype)
        return model if choice is model.solver else model._with_solver(choice)

    def _typical_noise(self, x: np.ndarray) -> float:
        """The variance of a row's noise or, for other likelihoods, of a normal noise that would say as much."""
        if self.likelihood.conjugate:
            return self.noise_var(x) + float(self.data.y_var.median())
        y = self.likelihood.outputs(self.data.y)[0]
        local = self.likelihood.expansion(y, self.likelihood.proxy(y), y.new_tensor(self.noise_var(x)))
        return 1 / float(local.precision.mean())

    def joined(self, more: Data) -> "Model":
        self.kernel.check(more.X)
        self.likelihood.check_targets(more.y)
        _check_combination(self.likelihood, more, None)
        data, mean = self.data.joined(more), self.mean
        complete = self.mean_kind != "linear" or mean.directions.shape[1] == len(mean.centre)
        if not (data.stream or (self.plan.keeps_mean and complete)):  # Their sums are in the old basis.
            mean = _fit_mean(self.kernel, self.likelihood, self.mean_kind, data)
        return replace(self, data=data, mean=mean, state=None)

    def noise_var(self, x: np.ndarray) -> float:
        return math.exp(self.space.full(x)[-1]) if self.likelihood.has_noise else 0.0

    def kernel_logs(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(self.kernel_part(x)).to(self.space.device)

    def targets(self, x: np.ndarray) -> Targets:
        return Targets(self.data.y, self.data.y_var, self.noise_var(x))

    @functools.cached_property
    def latest_targets(self) -> dict[tuple[Plan, int], Targets]:
        """Laplace's pseudo-observations by plan and latent function, from which the next search for a mode starts."""
        return {}

    @functools.cached_property
    def spare_points(self) -> dict[bytes, "Point"]:
        """Evaluations that inference is done with, and that conditioning would otherwise repeat."""
        return {}

    def at(self, x: np.ndarray, need: Need = Need.VALUE) -> "Point":
        """Evaluate at these free logs, or raise FactorizationError."""
        return (GaussianPoint if self.likelihood.conjugate else LatentPoint)(self, x, need)


def _require_no_other_weights(kernel: Kernel, X: Tensor) -> None:
    with torch.enable_grad():
        if kernel.bind(X.new_tensor(kernel.get_params()))(X[:1], X[:1]).requires_grad:
            raise PluginError(f"The formula of {kernel.name()} uses trainable torch weights. {DECLARE_WEIGHTS}")


def _widths(slot: Slot, likelihood: Likelihood) -> tuple[float, float]:
    usual = DEFAULT_WIDTHS[slot.hyper.unit]
    if isinstance(likelihood, Logistic) and slot.hyper.per_column and slot.size > 2:
        # A label says too little to set many length scales apart, so they move mostly together.
        return max(2 / math.sqrt(slot.size), 0.35), usual
    return usual, 0.0


def _fit_mean(kernel: Kernel, likelihood: Likelihood, kind: str, data: Data) -> MeanBasis:
    intercept, proxy = all(node.settings.intercept for node in kernel.walk()), likelihood.proxy(data.y)
    mean = MeanBasis.of(kind, data.X, intercept).fitted(data.X, proxy)
    variance = max(scales.signal_variance(data.X, proxy, mean), likelihood.least_variance)
    return replace(mean, variance=variance * (1 if likelihood.conjugate else _WIDE_MEAN), flat=likelihood.conjugate)


def _check_combination(likelihood: Likelihood, data: Data, noise_var: float | None) -> None:
    if likelihood.conjugate:
        return
    subject = f"The {likelihood.name()} likelihood"
    if data.stream:
        raise InputError(f"{subject} passes over the rows many times, so they must be in memory on one machine")
    if data.y_var.any():
        raise InputError(f"{subject} takes no y_var. Known noise needs likelihood='gaussian'")
    if noise_var is not None and not likelihood.has_noise:
        raise InputError(f"{subject} has no noise_var")


def _given_noise(
    noise_var: float | None, typical: float, fixed: bool, learn: bool, data: Data, likelihood: Likelihood
) -> float:
    if noise_var is None:
        if fixed and data.y_var.any():
            return -math.inf
        if fixed and learn:
            raise InputError("noise_var is fixed but has no value; pass noise_var=..., or y_var to fit")
        return typical
    if np.ndim(noise_var):
        raise InputError("noise_var must be one number; pass each row's own noise to fit as y_var")
    exact_zero = noise_var == 0 and fixed and likelihood.conjugate
    return -math.inf if exact_zero else math.log(Hyper().checked(noise_var, "noise_var"))
