"""Means that write only their basis, against dense formulas."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import METHODS, SOLVERS, build, differences, manual_plugin, predicted_elsewhere
from torch.distributions import constraints

import gpframe as gp
from gpframe.plugins.registry import registry
from gpframe.solvers.base import Need

pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")
SOURCE, Decay = manual_plugin("plugin-likelihoods-and-means", "Decay")


class Step(gp.Mean):
    at = gp.Hyper(0.0, "location")
    length_scale = gp.Hyper(1.0, "length")

    def basis(self, X):
        return ((X[..., :1] - self.at) / self.length_scale).sigmoid()


class Power(gp.Mean):
    intercept = False
    exponent = gp.Hyper(0.5, constraint=constraints.real)

    def basis(self, X):
        return torch.cat([X[..., :1].abs() ** self.exponent, X[..., :1]], -1)


RNG = np.random.default_rng(0)
X = RNG.uniform(0, 6, (100, 1))
Y = 3 + 10 * np.exp(-0.8 * X[:, 0]) + 0.2 * np.sin(5 * X[:, 0]) + RNG.normal(0, 0.1, 100)
COUNTS = RNG.poisson(np.exp(Y / 3)).astype(float)

test_conformance = gp.testing.plugin_tests(Decay, Step, Power, gp.ZeroMean, gp.ConstantMean, gp.LinearMean)


def test_the_manuals_decay_is_short_and_reloads_in_a_new_process(tmp_path):
    assert len(SOURCE.splitlines()) <= 15
    with registry.knowing([Decay]):
        model = gp.GPRegressor(mean="decay", inference=METHODS[1]).fit(X, Y)
        np.testing.assert_allclose(predicted_elsewhere(model, SOURCE, X, tmp_path), model.predict(X, True), rtol=1e-9)
    assert model.mean_.rate == pytest.approx(model.hyperparameters_["rate"])
    assert model.samples_["rate"].std() > 0
    assert "Decay" in model.summary()


@settings(max_examples=10)
@given(st.floats(0.05, 5), st.booleans())
def test_predictions_match_universal_kriging(rate, intercept):
    kernel, rows = gp.RBF(0.5), np.array([[-1.0], [2.0], [9.0]])
    model = gp.GPRegressor(kernel, mean=Decay(rate, intercept=intercept), noise_var=0.1, inference=None).fit(X, Y)
    H, h = (np.hstack([np.exp(-rate * x), x**0][: 1 + intercept]) for x in (X, rows))
    system = np.block([[kernel.compute(X) + 0.1 * np.eye(100), H], [H.T, np.zeros((H.shape[1],) * 2)]])
    weights = np.linalg.solve(system, right := np.vstack([kernel.compute(X, rows), h.T]))
    expected = Y @ weights[:100], np.sqrt(1 - (weights * right).sum(0))
    np.testing.assert_allclose(model.predict(rows, True, latent=True), expected, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("counts", [False, True], ids=["gaussian", "poisson"])
@pytest.mark.parametrize("mean", [Step(), Power()], ids=repr)
def test_gradients_match_finite_differences(mean, counts, solver):
    model = build(
        gp.Matern(), X, COUNTS if counts else Y, solver, mean=mean, likelihood=gp.Poisson() if counts else None
    )
    expected = differences(lambda x: model.at(x).value, x := model.space.typical + 0.2, 1e-3)
    np.testing.assert_allclose(model.at(x, Need.CURVATURE).slope().gradient, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [*({"solver": s} for s in SOLVERS), *({"inference": m} for m in METHODS[1:])], ids=str
)
def test_every_solver_and_method_finds_a_rate_far_below_its_default(options):
    model = gp.GPRegressor(mean=Decay(), **options).fit(1000 * X, Y)
    assert model.hyperparameters_["rate"] == pytest.approx(0.8e-3, rel=0.15)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-3), (2000, 10), (-5000, 100)])
def test_the_rate_is_found_where_the_default_is_flat_underflows_or_overflows(origin, unit):
    assert gp.GPRegressor(mean=Decay()).fit(origin + unit * X, Y).mean_.rate == pytest.approx(0.8 / unit, rel=0.15)


def test_the_size_of_a_column_does_not_move_the_likelihood():
    class Shrinking(Decay):
        def basis(self, X):
            return super().basis(X) / self.rate**20

    plain, shrinking = (build(gp.RBF(), X, Y, mean=cls(0.5)) for cls in (Decay, Shrinking))
    assert shrinking.at(x := plain.space.typical + 1).value == pytest.approx(plain.at(x).value, rel=1e-9)


def test_a_mean_takes_columns_locations_and_a_name_that_the_kernel_has(tmp_path):
    rows = np.column_stack([X[::-1, 0], 1e9 - 100 * X[:, 0]])
    y = 4 * np.tanh(2 * (X[:, 0] - 2)) + np.sin(rows[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 100)
    model = gp.GPRegressor(gp.RBF(columns=[0]), mean=Step(columns=[1])).fit(rows, y)
    assert model.hyperparameters_["at"] == pytest.approx(1e9 - 200, abs=3)
    assert model.hyperparameters_["mean.length_scale"] == pytest.approx(25, rel=0.1)
    parts = model.components(rows)
    np.testing.assert_allclose(sum(mean for mean, _ in parts.values()), model.predict(rows), atol=1e-8)
    assert np.std(parts["mean"][0] - 4 * np.tanh(2 * (X[:, 0] - 2))) < 0.05
    with registry.knowing([Step]):
        model.save(tmp_path / "step.gpf")
        np.testing.assert_allclose(gp.load(tmp_path / "step.gpf").predict(rows), model.predict(rows))


@pytest.mark.parametrize("solver", ["exact", "sparse"])
def test_an_update_keeps_the_learnt_rate(solver):
    model = gp.GPRegressor(gp.RBF(), mean=Decay(), solver=solver, inference="map")
    model.fit(X[:50], Y[:50]).update(X[50:], Y[50:])
    again = gp.GPRegressor(model.kernel_, mean=model.mean_, likelihood=model.likelihood_, inference=None).fit(X, Y)
    np.testing.assert_allclose(model.predict(X - 1, True), again.predict(X - 1, True), rtol=1e-3)


def test_priors_fixed_values_and_nested_parameters_reach_the_mean():
    model = gp.GPRegressor(mean=Decay(), fixed="rate").set_params(mean__rate=0.3)
    assert model.fit(X, Y).hyperparameters_["rate"] == 0.3
    model = gp.GPRegressor(mean=Decay(), priors={"log_rate": dist.Normal(0.0, 1e-3)})
    assert model.fit(X, Y).mean_.rate == pytest.approx(1, abs=0.01)


def test_a_stream_needs_the_rate_fixed(tmp_path, monkeypatch):
    monkeypatch.setattr("gpframe.data.dataset._SAMPLE_ROWS", 60)
    np.save(path := tmp_path / "X.npy", X)
    options = {"mean": Decay(0.8), "solver": gp.Sparse(40)}
    with pytest.raises(gp.InputError, match="cannot be learnt from streamed rows"):
        gp.GPRegressor(**options).fit(path, Y)
    assert gp.GPRegressor(fixed="rate", **options).fit(path, Y).score(X, Y) > 0.99


def test_a_basis_that_overflows_at_given_values_is_refused():
    with pytest.raises(gp.InputError, match="Decay mean is not finite"):
        gp.GPRegressor(mean=Decay(), inference=None).fit(X - 1000, Y)


def test_a_changed_formula_is_noticed_on_loading(tmp_path, monkeypatch):
    with registry.knowing([Decay]):
        gp.GPRegressor(mean=Decay(), inference=None).fit(X, Y).save(tmp_path / "decay.gpf")
        monkeypatch.setattr(Decay, "basis", lambda self, X: (self.rate * X).exp())
        with pytest.raises(gp.ModelFileError, match="Decay no longer gives"):
            gp.load(tmp_path / "decay.gpf")


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (lambda self, X: (-self.rate * X[..., 0]).exp(), "keep an axis"),
        (lambda self, X: X**self.rate, "not finite"),
        (lambda self, X: (-self.rate * (X - X.min())).exp(), "other rows"),
        (lambda self, X: (-self.rate * X).exp() * torch.ones(X.shape), "device"),
        (lambda self, X: (-self.rate.item() * X).exp(), "finite differences"),
        (lambda self, X: self.rate * X.exp(), "rate cannot be learnt"),
    ],
)
def test_the_kit_names_a_mistake(basis, message):
    with pytest.raises(AssertionError, match=message):
        gp.testing.check_mean(type("Faulty", (Decay,), {"basis": basis}))
