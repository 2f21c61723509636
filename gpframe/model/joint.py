"""A GP with priors on its log-hyperparameters, and its log joint without Pyro's handlers."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.imputation import check_filled
from gpframe.errors import InputError, PluginError
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import roughly
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.grouped import GroupedGaussian
from gpframe.means import Mean, MeanBasis
from gpframe.model import defaults, exposure, mean_fit, scales
from gpframe.model.points import GaussianPoint, LatentPoint, Point
from gpframe.parameters.component import DECLARE_WEIGHTS, Component
from gpframe.parameters.space import Space
from gpframe.plugins.expressions import resolve
from gpframe.solvers.base import ROUNDING_MARGIN, Need, Plan, Problem, Solver, Targets
from gpframe.solvers.exact import Exact

C = TypeVar("C", bound=Component)

# Single precision holds variances between the squares of these, with room for their inverses.
_FLOAT32_SPREADS = (1e-12, 1e12)
_WITHOUT_OTHER_WEIGHTS: set[type] = set()


@dataclass(frozen=True)
class Model:
    """Everything that defines the posterior, and the solver that evaluates it.

    Attributes:
        likelihood: The likelihood as it was given. :meth:`likelihood_at` binds it.
        mean: The mean function where the fit starts. :meth:`with_mean_at` moves it.
        chosen: The hyperparameters that the user gave values.
        anchor: The kernel's logs at which the solver is prepared.
        state: An earlier plan's choices, to be kept.
    """

    kernel: Kernel
    mean_function: Mean
    likelihood: Likelihood
    mean: MeanBasis
    data: Data
    space: Space
    solver: Solver
    anchor: np.ndarray
    chosen: frozenset[str] = frozenset()
    dtype: torch.dtype = torch.float64
    seed: int = 0
    state: Mapping[str, Tensor] | None = field(default=None, repr=False)
    rounding_margin: float = ROUNDING_MARGIN

    @classmethod
    def build(
        cls,
        kernel: Kernel,
        data: Data,
        solver: Solver,
        *,
        likelihood: Likelihood | None = None,
        mean: str | Mean = "constant",
        priors: Any = None,
        fixed: Any = (),
        noise_var: float | None = None,
        learn: bool = True,
        dtype: torch.dtype = torch.float64,
        seed: int = 0,
    ) -> "Model":
        kernel = _prepared(kernel, data)
        function, likelihood = _prepared(resolve("mean", mean), data), _prepared(likelihood or Gaussian(), data)
        _require_no_other_weights(roughly(kernel), lambda bound: bound(data.X[:1], data.X[:1]), data.X)
        _require_no_other_weights(function, lambda bound: bound.evaluate(data.X[:1]), data.X)
        if not likelihood.conjugate:
            dtype = torch.float64  # Its rows' precisions span more than single precision can.
            likelihood.check_formula(data.y)
            _require_no_other_weights(likelihood, lambda bound: bound.log_prob(data.y[:1] * 0, data.y[:1] * 0), data.X)
        _check_observations(likelihood, data, noise_var)
        found = defaults.read(kernel, function, likelihood, data, priors, fixed, noise_var, learn)
        if (
            dtype == torch.float32
            and not _FLOAT32_SPREADS[0] < (spread := found.mean.variance**0.5) < _FLOAT32_SPREADS[1]
        ):
            raise InputError(f"y's spread, {spread:.2g}, is out of float32's reach; use dtype='float64'")
        anchor = found.space.typical[: kernel.num_params()]
        model = cls(
            kernel, function, likelihood, found.mean, data, found.space, solver, anchor, found.chosen, dtype, seed
        )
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
            problem,
            dtype=self.dtype,
            seed=self.seed,
            stream=self.data.stream,
            latent=not self.likelihood.conjugate,
            rounding_margin=self.rounding_margin,
        )

    @functools.cached_property
    def plan(self) -> Plan:
        return self.solver.plan(self.problem, self.state)

    @property
    def trial_solver(self) -> Solver:
        return self.solver.for_trials(self.problem) or Exact()

    def _with_solver(self, solver: Solver) -> "Model":
        twin = replace(self, solver=solver)
        vars(twin)["problem"] = self.problem
        return twin

    @property
    def signal_variance(self) -> float:
        """The variance of the latent function that the data suggest."""
        return mean_fit.signal_variance(self.mean)

    @property
    def components(self) -> tuple[Kernel, Mean, Likelihood]:
        """In the order of the flat vector."""
        return self.kernel, self.mean_function, self.likelihood

    @functools.cached_property
    def mean_span(self) -> slice:
        return slice(len(self.anchor), len(self.anchor) + self.mean_function.num_params())

    @property
    def likelihood_span(self) -> slice:
        return slice(self.mean_span.stop, None)

    @functools.cached_property
    def learns_mean(self) -> bool:
        return any(slot.owner.kind == "mean" for slot in self.space.free_slots)

    @functools.cached_property
    def guess(self) -> Tensor:
        """A crude guess at the latent function in each row."""
        return exposure.latent_guess(self.likelihood, self.data)

    @functools.cached_property
    def residual(self) -> Tensor:
        """That guess less the mean function's least-squares fit."""
        return self.guess - self.mean.offset(self.data.X)

    def with_mean_at(self, x: np.ndarray) -> "Model":
        """With the mean function's hyperparameters taken from x, and with the same plan's choices."""
        if not self.learns_mean:
            return self
        with torch.inference_mode(False):
            params = self.data.X.new_tensor(self.space.full(x)[self.mean_span])
            mean = mean_fit.moved(self.mean, params, self.data.X, self.guess)
        return replace(self, mean=mean, state=self.plan.state() or None)

    def likelihood_at(self, x: np.ndarray) -> Likelihood:
        with torch.inference_mode(False):
            return self.likelihood.bind(self.data.y.new_tensor(self.space.full(x)[self.likelihood_span]))

    def _mean_on(self, data: Data) -> MeanBasis:
        guess = exposure.latent_guess(self.likelihood, data)
        return mean_fit.fit(self.mean.function, data.X, guess, self.mean.intercept, self.likelihood)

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
        mean = self._mean_on(data)
        return replace(self, data=data, mean=mean, solver=solver or self.trial_solver, anchor=anchor, state=None)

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
            return self.noise_var(x) + float(self.data.known_noise.median())
        y = self.likelihood.outputs(self.data.y)[0]
        return 1 / float(self.likelihood_at(x).expansion(y, self.data.exposed(self.guess)).precision.mean())

    def joined(self, more: Data) -> "Model":
        self.kernel.check(more.X)
        self.mean_function.check(more.X)
        _check_observations(self.likelihood, more, None)
        data, mean = self.data.joined(more), self.mean
        complete = mean.directions.shape[1] == mean.function.evaluate(more.X[:1]).shape[1]
        if not (data.stream or (self.plan.keeps_mean and complete)):  # Their sums are in the old basis.
            mean = self._mean_on(data)
        return replace(self, data=data, mean=mean, state=None)

    def noise_var(self, x: np.ndarray) -> float:
        return math.exp(self.space.full(x)[-1]) if self.likelihood.has_noise else 0.0

    def kernel_logs(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(self.kernel_part(x)).to(self.space.device)

    def targets(self, x: np.ndarray, data: Data | None = None) -> Targets:
        """What the solver is given for the model's rows, or for these others."""
        data = self.data if data is None else data
        known, scale = data.known_noise if data.site_var is None else data.known_noise + data.site_var, data.noise_scale
        if isinstance(self.likelihood, GroupedGaussian):
            shared = self.noise_var(x) or 1.0  # One group may be free of noise where the others are not.
            factors = (
                cast(GroupedGaussian, self.likelihood_at(x)).variances()[self.likelihood.groups_of(data.X)] / shared
            )
            return Targets(data.y, known, shared, factors if scale is None else factors * scale)
        return Targets(data.y, known, self.noise_var(x), scale)

    @functools.cached_property
    def latest_targets(self) -> dict[tuple[int, int], Targets]:
        """Laplace's pseudo-observations by group of rows and latent function. The next search starts from them."""
        return {}

    @functools.cached_property
    def spare_points(self) -> dict[bytes, "Point"]:
        """Evaluations that inference is done with, and that conditioning would otherwise repeat."""
        return {}

    def at(self, x: np.ndarray, need: Need = Need.VALUE) -> "Point":
        """Evaluate at these free logs, or raise FactorizationError."""
        return (GaussianPoint if self.likelihood.conjugate else LatentPoint)(self, x, need)


def _prepared(component: C, data: Data) -> C:
    component = component.resolved(data.layout)
    if data.missing is None:
        component.check(data.X)
    else:
        check_filled(component.check, data.X)
    return scales.standardized(component, data.X)


def _require_no_other_weights(component: C, formula: Callable[[C], Tensor], like: Tensor) -> None:
    """A formula may reach weights through a global name. Trying it shows that, and once is enough for its classes."""
    if (classes := {type(node) for node in component.walk()}) <= _WITHOUT_OTHER_WEIGHTS:
        return
    with torch.enable_grad():
        if formula(component.bind(like.new_tensor(component.get_params()))).requires_grad:
            raise PluginError(f"The formula of {component.name()} uses trainable torch weights. {DECLARE_WEIGHTS}")
    _WITHOUT_OTHER_WEIGHTS.update(classes)


def _check_observations(likelihood: Likelihood, data: Data, noise_var: float | None) -> None:
    likelihood.check_targets(data.y)
    if likelihood.conjugate:
        return
    subject = f"The {likelihood.name()} likelihood"
    if data.stream:
        raise InputError(f"{subject} passes over the rows many times, so they must be in memory on one machine")
    if data.y_var.any():
        raise InputError(f"{subject} takes no y_var. Known noise needs likelihood='gaussian'")
    if noise_var is not None and not likelihood.has_noise:
        raise InputError(f"{subject} has no noise_var")
