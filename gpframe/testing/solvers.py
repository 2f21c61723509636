"""Check a solver against the exact one, and its gradient against finite differences."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.estimators.loading import load
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.base import Kernel
from gpframe.kernels.matern import Matern
from gpframe.solvers.base import Need, Solver, Targets

# Enough rows for a default neighbours solver to approximate, and few enough for every check to be quick.
_ROWS = 60
# How far a solver may be from the exact one if its quality is "exact": a little above rounding.
_EXACT_TOLERANCE = 1e-6
# The same for any other quality. The default 2,048 random features err by about 5%.
_APPROXIMATE_TOLERANCE = 0.08
# The step of a central difference, whose error is then far below any tolerance.
_STEP = 1e-5


@dataclass(frozen=True)
class _Case:
    """Unsorted rows, of which two are equal, each with noise of its own."""

    solver: Solver
    kernel: Kernel
    columns: int
    mean: str
    tolerance: float
    gradient_tolerance: float

    @functools.cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        X = rng.uniform(-2, 2, (_ROWS, self.columns))
        X[1] = X[0]
        return X, 1 + np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=_ROWS), rng.uniform(0, 0.1, _ROWS)

    @property
    def queries(self) -> np.ndarray:
        return np.vstack([self.data[0][:2], np.random.default_rng(1).uniform(-2, 2, (10, self.columns))])

    def fit(self, solver: Solver | str, rows: slice = slice(None)) -> GPRegressor:
        X, y, known = (values[rows] for values in self.data)
        model = GPRegressor(self.kernel, solver=solver, mean=self.mean, inference=None, noise_var=0.1)
        return model.fit(X, y, y_var=known)

    @functools.cached_property
    def own(self) -> GPRegressor:
        return self.fit(self.solver)

    @functools.cached_property
    def exact(self) -> GPRegressor:
        return self.fit("exact")

    def compare(self, what: str, found: Any, expected: Any, tolerance: float | None = None, scale: Any = None) -> None:
        """By default the error is measured against the largest expected value."""
        found, expected, most = np.asarray(found), np.asarray(expected), tolerance or self.tolerance
        if found.shape != expected.shape:
            raise AssertionError(f"{what} has shape {found.shape}, where {expected.shape} is expected")
        if found.size and not (error := np.abs(found - expected).max() / (scale or np.abs(expected).max())) <= most:
            raise AssertionError(
                f"{what} has a relative error of {error:.2g}, over {most:.2g}, with a {self.mean} mean"
            )


def _value(case: _Case) -> None:
    found, expected = case.own.log_marginal_likelihood(), case.exact.log_marginal_likelihood()
    # An error in the log likelihood grows with the rows, whatever its own size. Half a nat a row is its usual unit.
    case.compare("its log marginal likelihood", found, expected, scale=_ROWS / 2)
    if case.solver.quality == "lower bound" and found > expected + _EXACT_TOLERANCE:
        raise AssertionError("its log marginal likelihood is above the exact one, so it is no lower bound")


def _gradient(case: _Case) -> None:
    model = case.own._fitted.model
    plan, targets = model.plan, model.targets(np.empty(0))
    # A plan must work away from the hyperparameters that it was prepared at.
    point = {"kernel": model.kernel_logs(np.empty(0)) + 0.1, "y": targets.y, "noise": targets.noise}
    before = [tensor.clone() for tensor in point.values()]

    def value(name: str, direction: Tensor) -> float:
        moved = point | {name: point[name] + _STEP * direction}
        return plan.at(moved["kernel"], Targets(moved["y"], moved["noise"])).value

    gradients = [plan.at(point["kernel"], Targets(point["y"], point["noise"]), need).gradient() for need in Need]
    if not all(map(torch.equal, point.values(), before)):
        raise AssertionError("it changes its arguments in place")
    for name, tensor in point.items():
        directions = torch.from_numpy(np.random.default_rng(0).normal(size=(4, len(tensor))))
        expected = [(value(name, d) - value(name, -d)) / (2 * _STEP) for d in directions]
        for gradient in gradients:
            if (found := getattr(gradient, name)).shape != tensor.shape:
                raise AssertionError(f"its gradient in {name} has shape {tuple(found.shape)}, not ({len(tensor)},)")
            if len(tensor):
                case.compare(f"its gradient in {name}", directions @ found, expected, case.gradient_tolerance)


def _predictions(case: _Case) -> None:
    mean, covariance = case.exact.predict(case.queries, return_cov=True, latent=True)
    case.compare("its predicted mean", case.own.predict(case.queries), mean)
    found_mean, std = case.own.predict(case.queries, return_std=True, latent=True)
    case.compare("its predicted mean beside a variance", found_mean, mean)
    case.compare("its predicted variance", std**2, covariance.diagonal())
    found_mean, found_covariance = case.own.predict(case.queries, return_cov=True, latent=True)
    case.compare("its predicted mean beside a covariance", found_mean, mean)
    case.compare("its predicted covariance", found_covariance, covariance)


def _components(case: _Case) -> None:
    found, expected = (model.components(case.queries) for model in (case.own, case.exact))
    total = sum(mean for mean, _ in found.values())
    case.compare("the sum of its components", total, case.own.predict(case.queries))
    if case.mean == "linear" and case.solver.quality != "exact":
        return  # A slope is hard to tell from a long length scale, which magnifies any approximation's error.
    for name, part in expected.items():
        case.compare(f"its component {name!r}", found[name], part, scale=np.abs(case.data[1]).max())


def _leave_one_out(case: _Case) -> None:
    found, expected = case.own.loo(), case.exact.loo()
    case.compare("its leave-one-out mean", found.mean, expected.mean)
    case.compare("its leave-one-out standard deviation", found.std, expected.std)


def _update(case: _Case) -> None:
    model = case.fit(case.solver, slice(-5))
    X, y, known = (values[-5:] for values in case.data)
    found = model.update(X, y, y_var=known).predict(case.queries, return_std=True)
    case.compare("its prediction after an update", found, case.exact.predict(case.queries, return_std=True))


def _saving(case: _Case) -> None:
    if type(case.solver)(**case.solver.options()) != case.solver:
        raise AssertionError("its options do not rebuild it")
    with tempfile.TemporaryDirectory() as folder:
        case.own.save(path := Path(folder, "model.gpf"))
        found = load(path).predict(case.queries, return_std=True)
    expected = case.own.predict(case.queries, return_std=True)
    case.compare("its prediction after saving and loading", found, expected, _EXACT_TOLERANCE)


def _learning(case: _Case) -> None:
    """With the Gaussian likelihood, and with one that needs latent values unless the solver refuses those."""
    X, y, _ = case.data
    for likelihood in ("gaussian", "student_t") if case.mean == "constant" else ():
        build = functools.partial(GPRegressor, case.kernel, likelihood=likelihood, inference="map")
        try:
            found = build(solver=case.solver).fit(X, y).predict(case.queries)
        except InputError:
            if likelihood == "gaussian":
                raise
            continue
        expected = build(solver="exact").fit(X, y).predict(case.queries)
        # Two climbs end near the same mode, but not on it.
        tolerance = max(case.tolerance, _APPROXIMATE_TOLERANCE)
        case.compare(f"its prediction after a {likelihood} fit", found, expected, tolerance)


def _on_cases(
    check: Callable[[_Case], None],
    solver: Solver,
    *,
    kernel: Kernel | None = None,
    columns: int = 1,
    tolerance: float | None = None,
    gradient_tolerance: float = 1e-4,
) -> None:
    """``check_solver`` describes the options."""
    kernel = kernel or Matern(2.5, 1.0, 0.7) + Matern(1.5, 3.0, 0.3)
    tolerance = tolerance or (_EXACT_TOLERANCE if solver.quality == "exact" else _APPROXIMATE_TOLERANCE)
    for mean in ("zero", "constant", "linear"):
        check(_Case(solver, kernel, columns, mean, tolerance, gradient_tolerance))


CHECKS: dict[str, Callable[..., None]] = {
    "value": functools.partial(_on_cases, _value),
    "gradient": functools.partial(_on_cases, _gradient),
    "predictions": functools.partial(_on_cases, _predictions),
    "components": functools.partial(_on_cases, _components),
    "leave-one-out": functools.partial(_on_cases, _leave_one_out),
    "update": functools.partial(_on_cases, _update),
    "saving": functools.partial(_on_cases, _saving),
    "learning": functools.partial(_on_cases, _learning),
}
