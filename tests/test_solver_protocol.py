"""Solvers that are written from the manual alone, and the kit that checks them."""

import re
import textwrap
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from support import GRID, METHODS, ROOT, SOLVERS, build, differences, rmse, table, wave

import gpframe as gp
from gpframe.solvers import exact
from gpframe.solvers.factorization import Kriging

EXAMPLE = textwrap.dedent(
    re.search(r"testcode::\n((?:\n|   .*\n)+)", (ROOT / "docs/solvers.rst").read_text("utf-8"))[1]
)
exec(EXAMPLE, manual := {"__name__": __name__})
Dense, Cholesky = manual["Dense"], manual["Cholesky"]


def solver_with(evaluation):
    class Plan(gp.Plan):
        def evaluate(self, kernel, y, noise, need):
            return evaluation(self, kernel, y, noise)

    class Trial(gp.Solver):
        def prepare(self, problem, state=None):
            return Plan(problem)

    return Trial()


class ByAutograd(Cholesky):
    gradient = gp.Factorization.gradient


@pytest.mark.parametrize("solver", [Dense, "exact", "sparse", "neighbors", "features", "auto"], ids=str)
def test_the_manuals_solver_and_the_built_ins_pass_the_kit(solver):
    gp.testing.check_solver(solver)


def test_the_manuals_solver_is_short():
    assert len(EXAMPLE.strip().splitlines()) <= 60


def test_autograd_stands_in_for_a_missing_gradient():
    gp.testing.check_solver(solver_with(ByAutograd), ["gradient", "leave-one-out", "learning"], tolerance=1e-6)


def wrong_gradient(name):
    class Wrong(Cholesky):
        def gradient(self):
            found = super().gradient()
            return replace(found, **{name: 1.01 * getattr(found, name)})

    return Wrong


class WrongDeterminant(Cholesky):
    def log_det(self):
        return super().log_det() / 2


class Overconfident(gp.Posterior):
    def predict(self, X, uncertainty, part):
        found = gp.Factorization.posterior(self.evaluation).predict(X, uncertainty, part)
        return gp.Moments(found.mean, None if found.spread is None else 0.9 * found.spread)


class WrongVariance(Cholesky):
    def posterior(self):
        return Overconfident(self)


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        (wrong_gradient("kernel"), "gradient in kernel"),
        (wrong_gradient("noise"), "gradient in noise"),
        (wrong_gradient("U"), "gradient in y"),
        (WrongDeterminant, "log marginal likelihood"),
        (WrongVariance, "predicted variance"),
    ],
)
def test_the_kit_catches_a_wrong_solver(evaluation, message):
    with pytest.raises(AssertionError, match=message):
        gp.testing.check_solver(solver_with(evaluation))


class Detached(ByAutograd):
    def log_det(self):
        return float(super().log_det().detach())


class Unsolving(gp.Evaluation):
    value = 0.0
    gradient = posterior = None


@pytest.mark.parametrize(
    ("evaluation", "likelihood", "message"),
    [
        (Detached, "gaussian", "trial solver cannot give a gradient.*Detached has no gradient method"),
        (Unsolving, "student_t", "trial solver cannot fit the student_t likelihood.*solve method"),
    ],
)
def test_a_missing_method_is_named_with_its_solver(evaluation, likelihood, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor(gp.RBF(), solver=solver_with(evaluation), likelihood=likelihood).fit(*wave(30))


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
@pytest.mark.parametrize("inference", METHODS, ids=lambda method: type(method).__name__)
def test_a_minimal_solver_serves_the_whole_workflow(inference, tmp_path):
    X, y = wave(60)
    model = gp.GPRegressor(gp.RBF(), solver="dense", inference=inference).fit(X[:50], y[:50]).update(X[50:], y[50:])
    assert rmse(model.predict(GRID), np.sin(2 * GRID)) < 0.1
    assert rmse(model.sample(GRID[::20], 50).mean(0), np.sin(2 * GRID[::20])) < 0.15
    assert "dense" in model.summary()
    model.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(GRID), model.predict(GRID))


def test_a_minimal_solver_has_the_exact_gradient_under_another_likelihood():
    X, y = wave(40)
    models = [build(gp.RBF(), X, np.round(np.exp(y)), solver, likelihood=gp.Poisson()) for solver in (Dense(), None)]
    found, expected = (model.at(model.space.given).slope().gradient for model in models)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_default_tuning_keeps_the_exact_solver_to_the_pilot(monkeypatch):
    monkeypatch.setattr("gpframe.solvers.base._PILOT_ROWS", 100)
    X, y = wave(900)
    expected = gp.GPRegressor(gp.RBF(), solver="exact", inference="map").fit(X, y).hyperparameters_
    sizes, prepare = [], exact.Exact.prepare
    monkeypatch.setattr(exact.Exact, "prepare", lambda *args: sizes.append(len(args[1].X)) or prepare(*args))
    found = gp.GPRegressor(gp.RBF(), solver=Dense(), inference="map").fit(X, y).hyperparameters_
    assert found == pytest.approx(expected, rel=0.1)
    assert 0 < max(sizes) <= 250  # The checks of the data use that many.


class Annotated(Dense):
    steps: int = 3


class Constructed(Dense):
    def __init__(self, steps=3):
        self.steps = steps


@dataclass(frozen=True)
class Decorated(Dense):
    steps: int = 3


@pytest.mark.parametrize("kind", [Annotated, Constructed, Decorated])
def test_options_are_set_and_saved_however_they_are_declared(kind, tmp_path):
    gp.register(kind)
    model = clone(gp.GPRegressor(gp.RBF(), solver=kind(), inference=None)).set_params(solver__steps=5).fit(*wave(20))
    model.save(tmp_path / "model.gpf")
    solver = gp.load(tmp_path / "model.gpf").solver_
    assert (type(solver), solver.name, solver.options()) == (kind, kind.__name__.lower(), {"steps": 5})


def test_an_unknown_option_is_refused():
    with pytest.raises(gp.InputError, match="Annotated option 'step'.*'steps'"):
        Annotated(step=1)


@pytest.mark.parametrize("solver", [Dense(), *SOLVERS, gp.Neighbors(10, num_conditionals=20)], ids=repr)
def test_gradients_in_the_targets_the_noise_and_the_means_basis_match_finite_differences(solver, monkeypatch):
    X, y = table(50, 2)
    model = build(gp.Matern(), X, y, solver, mean="linear")
    params, mean = model.kernel_logs(model.space.given), type(model.problem.mean)
    rng, basis = np.random.default_rng(0), mean.basis
    along = [torch.tensor(rng.normal(size=shape)) for shape in (50, 50, (2, 3))]

    def evaluate(step):
        monkeypatch.setattr(mean, "basis", lambda self, rows: basis(self, rows) + step[2] * rows.sin() @ along[2])
        plan = solver.plan(model.problem, model.plan.state() or None)
        return plan.at(params, gp.Targets(model.data.y + step[0] * along[0], 0.3 + step[1] * along[1]))

    expected, evaluation = differences(lambda step: evaluate(step).value, np.zeros(3)), evaluate(np.zeros(3))
    gradient = evaluation.gradient()
    by_basis = (evaluation.basis_gradient(gradient) * (model.data.X.sin() @ along[2])).sum()
    np.testing.assert_allclose([gradient.y @ along[0], gradient.noise @ along[1], by_basis], expected, rtol=1e-5)


def test_neighbours_on_all_rows_give_the_whole_likelihood():
    X, y = table(80, 2)
    model = build(gp.Matern(), X, y, sampled := gp.Neighbors(60, num_conditionals=5), noise_var=0.1)
    x, plan = model.space.given, sampled.on_all_rows(model.problem).plan(model.problem)
    whole = build(gp.Matern(), X, y, noise_var=0.1).at(x).log_marginal_likelihood
    assert plan.at(model.kernel_logs(x), model.targets(x)).value == pytest.approx(whole, abs=0.05)
    assert abs(model.at(x).log_marginal_likelihood - whole) > 1


def test_a_basis_estimates_its_noise_again_from_all_the_rows():
    """The 30 tuning rows misjudge the features' own error. The result is the optimum of all the rows' likelihood."""
    X, y = wave(4000, noise=0.01, frequency=12)
    model = gp.GPRegressor(gp.RBF(0.1), solver=gp.Features(32, tuning_rows=30), fixed="length_scale").fit(X, y)
    noise = model.hyperparameters_["noise_var"]
    others = (
        gp.GPRegressor(model.kernel_, solver=model.solver_, inference=None, noise_var=factor * noise).fit(X, y)
        for factor in (0.95, 1.05)
    )
    assert model.log_marginal_likelihood() > max(other.log_marginal_likelihood() for other in others)


def test_neighbours_scale_their_variances_to_held_out_errors(monkeypatch):
    X = table(1200, 4)[0]
    y = np.sin(X[:, 0] + X[:, 1]) * np.cos(X[:, 2]) + 0.3 * X[:, 3]
    monkeypatch.setattr("gpframe.solvers.neighbors.Neighbors.better_of", lambda self, tuner, other, own: own)

    def squared_z():
        model = gp.GPRegressor(gp.Matern(1.5), solver=gp.Neighbors(5, 60)).fit(X[:800], y[:800])
        mean, std = model.predict(X[800:], return_std=True)
        return np.mean(((y[800:] - mean) / std) ** 2)

    calibrated = squared_z()
    monkeypatch.setattr("gpframe.solvers.neighbors.NeighborsPlan.calibration", gp.Plan.calibration)
    assert abs(np.log(calibrated)) < abs(np.log(squared_z())) / 2


def test_a_posterior_of_its_own_needs_only_predict():
    class Own(gp.Posterior):
        def predict(self, X, uncertainty, part):
            return gp.Factorization.posterior(self.evaluation).predict(X, uncertainty, part)

    class WithOwn(Cholesky):
        def posterior(self):
            assert torch.allclose(self.solve(self.KU), self.U)
            return Own(self)

    gp.testing.check_solver(solver_with(WithOwn), ["predictions", "components", "leave-one-out"], tolerance=1e-6)


def test_a_plugin_s_posterior_may_leave_a_value_and_its_slope_out_together():
    class Own(Kriging):
        def leave_sets_out(self, sets):
            own = self.evaluation
            dense = gp.Exact().plan(self.problem).evaluate(own.kernel, own.y, own.noise, gp.Need.VALUE)
            return dense.posterior().leave_sets_out(sets)

    class WithOwn(Cholesky):
        def posterior(self):
            return Own(self)

    X = np.linspace(0, 9, 40)[:, None]
    found, folds, expected = (
        gp.GPRegressor(gp.RBF(), solver=solver, inference=None, noise_var=0.01).fit(X, np.sin(X[:, 0]), dy=np.cos(X))
        for solver in (solver_with(WithOwn), Dense(), "exact")
    )
    np.testing.assert_allclose(found.loo().std, expected.loo().std, rtol=1e-6)
    assert not np.allclose(folds.loo().std, expected.loo().std, rtol=1e-6)
