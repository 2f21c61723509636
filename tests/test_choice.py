"""What the default chooses, on data whose truth is known."""

import functools

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import METHODS, rmse

import gpframe as gp
from gpframe.choice import procedure
from gpframe.data import dataset

pytestmark = pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")


def problem(kind, n, seed=0):
    """Two columns, y, and the mean of y."""
    rng = np.random.default_rng(seed)
    X, e = rng.uniform(0, 10, (n, 2)), rng.normal(size=n)
    f = np.sin(X[:, 0]) + 0.3 * np.cos(X[:, 1] / 2)
    outliers = 5.0 * (rng.uniform(size=n) < 0.05) * rng.choice([-1, 1], n)
    nodes = stats.norm.ppf((np.arange(200)[:, None] + 0.5) / 200)
    y, mean = {
        "positive": (np.exp(f + 0.5 * e), np.exp(f + 0.125)),
        "shares": (stats.logistic.cdf(3 * f + 0.6 * e), stats.logistic.cdf(3 * f + 0.6 * nodes).mean(0)),
        "cut off": (np.maximum(f + 0.3 * e, 0), np.maximum(f + 0.3 * nodes, 0).mean(0)),
        "uneven": (f + (0.03 + 0.07 * X[:, 1]) * e, f),
        "outliers": (f + 0.1 * e + outliers, f),
        "all three": (np.exp(f + (0.03 + 0.05 * X[:, 1]) * rng.standard_t(3, n).clip(-12, 12)), np.nan),
    }[kind]
    return X, y, mean


@functools.cache
def fitted(kind):
    return gp.GPRegressor().fit(*problem(kind, 300)[:2])


def plain():
    return gp.GPRegressor(gp.Matern(ard=True), inference="map")


def inside(model, X, y):
    low, high = model.predict_interval(X)
    return (low <= y) & (y <= high)


def test_plain_data_seldom_get_an_extra(rng):
    X = rng.uniform(0, 10, (80, 2))
    truth = stats.multivariate_normal(cov=gp.Matern(2.5, length_scale=3.0).compute(X) + 0.04 * np.eye(80), seed=rng)
    models = [gp.GPRegressor().fit(X, y) for y in truth.rvs(40)]
    assert sum(type(model.likelihood_) is gp.Gaussian and not model.kernel_.parts for model in models) >= 36
    assert "no clear support for a transform of y or noise that varies or heavy tails" in models[0].summary()


@pytest.mark.parametrize(
    ("kind", "words", "nats"),
    [
        ("positive", "models the log of y", 0.25),
        ("shares", "models the logit of y, between 0 and 1", 0.3),
        ("cut off", "are at 0, the least value", None),
        ("uneven", "size varies with column 1", 0.15),
        ("outliers", "heavy or uneven tails", 1.5),
    ],
)
def test_each_extra_is_found_explained_and_pays(kind, words, nats):
    model, rival, (X, y, mean) = fitted(kind), plain().fit(*problem(kind, 300)[:2]), problem(kind, 2000, 1)
    assert words in model.summary()
    assert 0.92 < inside(model, X, y).mean() < 0.98
    assert rmse(model.predict(X), mean) < rmse(rival.predict(X), mean)
    if nats:
        assert np.mean(model.log_predictive_density(X, y) - rival.log_predictive_density(X, y)) > nats
    if kind in ("positive", "shares", "cut off"):
        assert model.predict_interval(X)[0].min() >= 0 > rival.predict_interval(X)[0].min()


def test_varying_noise_has_the_true_size():
    _, std = fitted("uneven").predict([[5.0, 2.0], [5.0, 5.0], [5.0, 9.0]], return_std=True)
    np.testing.assert_allclose(std, [0.17, 0.38, 0.66], rtol=0.3)


@pytest.mark.parametrize("effect", [0.0, 5.0])
def test_a_row_left_out_does_not_give_away_its_own_residual(effect, rng):
    X = rng.integers(0, 3, (1200, 1)).astype(float)
    y = effect * X[:, 0] + rng.normal(size=1200)
    model = gp.GPRegressor().fit(X[:200], y[:200])
    assert type(model.likelihood_) is gp.Gaussian
    assert 0.92 < inside(model, X[200:], y[200:]).mean() < 0.98


def test_the_smoothness_follows_the_function(rng):
    X = rng.uniform(0, 10, (200, 2))
    K = np.exp(-np.linalg.norm(X[:, None] - X, axis=-1) / 5)
    assert gp.GPRegressor().fit(X, np.linalg.cholesky(K) @ rng.normal(size=200)).kernel_.name() == "Matern12"
    assert gp.GPRegressor().fit(X, np.sin(X[:, 0]) * X[:, 1] + 0.05 * rng.normal(size=200)).kernel_.name() == "RBF"


def test_a_simulator_is_interpolated_to_many_digits():
    X, new = (stats.qmc.LatinHypercube(2, seed=seed).random(50) * 15 - [5, 0] for seed in (0, 1))

    def branin(a, b):
        return (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10

    model = gp.GPRegressor().fit(X, branin(*X.T))
    assert rmse(model.predict(new), branin(*new.T)) < 2e-4 * branin(*new.T).std()
    assert rmse(model.update(new, branin(*new.T)).predict(X), branin(*X.T)) < 0.01


def test_a_trend_carries_on_beyond_the_data_and_takes_a_prefix(rng):
    X = pd.DataFrame(rng.normal(size=(150, 4)) * [1, 100, 1, 0.01], columns=[*"abcd"])
    model = gp.GPRegressor().fit(X, X @ [3, 0.02, -2, 100] + np.sin(3 * X["a"]) + 0.1 * rng.normal(size=150))
    assert {*model.hyperparameters_} == {"length_scale", "signal_var", "trend.signal_var", "noise_var"}
    assert model.predict(pd.DataFrame([[20.0, 0, 0, 0]], columns=X.columns))[0] == pytest.approx(60, abs=6)
    assert "linear trend" in model.summary()


def test_a_second_scale_is_found(rng):
    X = rng.uniform(0, 10, (400, 2))
    K = gp.RBF([0.15, 50.0], 0.25).compute(X) + gp.RBF([5.0, 1.0], 4.0).compute(X) + 0.0025 * np.eye(400)
    y = np.linalg.cholesky(K) @ rng.normal(size=400)
    model = gp.GPRegressor().fit(X, y)
    assert "second.length_scale" in model.hyperparameters_
    assert model.loo().rmse < 0.8 * plain().fit(X, y).loo().rmse


def test_a_skewed_column_is_seen_on_a_log_scale(rng):
    X = np.column_stack([rng.lognormal(0, 2, 150), rng.normal(size=150)])
    model = gp.GPRegressor().fit(X, np.sin(np.log(X[:, 0])) + np.tanh(X[:, 1]) + 0.1 * rng.normal(size=150))
    assert isinstance(model.kernel_, gp.Unskewed)
    assert "log scale (column 0)" in model.summary()
    assert model.loo().rmse < 0.2


@settings(max_examples=6)
@given(st.sampled_from(["positive", "uneven", "outliers", "cut off"]), st.floats(-6, 6), st.floats(-6, 6))
def test_the_choice_does_not_depend_on_units(kind, x_power, y_power):
    (X, y, _), factors, unit = problem(kind, 300), np.array([10**x_power, 1]), 10**y_power
    found = gp.GPRegressor().fit((X + 100) * factors, y * unit).predict_quantiles((X + 100) * factors, [0.1, 0.9])
    np.testing.assert_allclose(found / unit, fitted(kind).predict_quantiles(X, [0.1, 0.9]), atol=0.02 * y.std())


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "Matern(ard=True)"},
        {"noise_var": 0.1},
        {"fixed": "signal_var"},
        {"inference": None},
        {"kernel_settings": {"nu": 2.5}},
    ],
    ids=str,
)
def test_what_the_user_names_is_kept(options):
    model = gp.GPRegressor(**options).fit(*problem("positive", 100)[:2])
    assert (model.kernel_.name(), type(model.likelihood_)) == ("Matern52", gp.Gaussian)
    assert "Chosen" not in model.summary()


def test_the_kernel_and_the_likelihood_are_chosen_each_without_the_other():
    X, y, _ = problem("positive", 150)
    model = gp.GPRegressor(gp.Matern(0.5), likelihood="auto").fit(X, y)
    assert (model.kernel_.name(), model.likelihood_.transform.describe()) == ("Matern12", "the log of y")
    assert type(gp.GPRegressor(likelihood="gaussian").fit(X, y).likelihood_) is gp.Gaussian
    assert type(gp.GPRegressor().fit(X, y, y_var=0.01).likelihood_) is gp.Gaussian
    assert (
        gp.GPRegressor(noise_var=0.5, fixed="noise_var", likelihood="auto").fit(X, y).hyperparameters_["noise_var"]
        == 0.5
    )


@pytest.mark.parametrize("kind", ["all three", "cut off"])
def test_everything_works_with_the_chosen_model(kind, tmp_path):
    model, (X, y, _) = fitted(kind), problem(kind, 40, 1)
    mean, std = model.predict(X, return_std=True)
    latent, latent_std = model.predict(X, return_std=True, latent=True)
    np.testing.assert_allclose(latent, mean, atol=0.02 * y.std())
    np.testing.assert_allclose(sum(part for part, _ in model.components(X).values()), latent)
    np.testing.assert_allclose(np.diag(model.predict(X, return_cov=True)[1]) ** 0.5, std, rtol=1e-6)
    draws = model.sample(X, 2000)
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [latent, latent_std], atol=0.15 * latent_std.max())
    assert torch.autograd.gradcheck(
        lambda rows: model.predict(rows, return_std=True), torch.tensor(X[:2], requires_grad=True), atol=1e-4
    )
    assert 0.92 < model.loo().coverage < 0.99
    for plot in ("fit", "map", "components", "calibration", "importance"):
        assert model.plot(plot).axes

    again = gp.GPRegressor(model.kernel_, likelihood=model.likelihood_).fit(*problem(kind, 300)[:2])
    assert again.likelihood_.settings == model.likelihood_.settings
    assert rmse(again.predict(X), mean) < 0.15 * y.std()

    model.save(tmp_path / "model.gpf")
    joblib.dump(model, tmp_path / "model.joblib")
    loaded = gp.load(tmp_path / "model.gpf")
    assert loaded.summary() == model.summary()
    np.testing.assert_allclose(loaded.predict_interval(X), model.predict_interval(X), rtol=1e-9)
    assert loaded.update(X, y).predict(X, True, latent=True)[1].mean() < latent_std.mean()


def test_an_outlier_in_an_update_hardly_moves_the_fit(tmp_path):
    fitted("outliers").save(tmp_path / "model.gpf")
    model, at = gp.load(tmp_path / "model.gpf"), [[5.0, 5.0]]
    before = model.predict(at)
    assert abs(model.update(at, before + 5).predict(at) - before) < 0.01
    assert model.update(at * 30, np.repeat(before + 0.1, 30)).predict(at) - before > 0.04


def test_an_update_that_breaks_the_transform_fits_again():
    X, y, _ = problem("positive", 100)
    model = gp.GPRegressor().fit(X, y)
    with pytest.warns(gp.GPFrameWarning, match="fitted again"):
        model.update(X[:2] + 0.1, [-1.0, -2.0])
    assert len(model.loo().mean) == 102
    assert np.isfinite(model.log_predictive_density(X[:1], [-1.0])).all()


@pytest.mark.parametrize(
    "options",
    [
        *({"solver": solver} for solver in ("exact", gp.Sparse(80), gp.Features(256), gp.Neighbors(15, 50))),
        *({"inference": method} for method in METHODS[1:]),
    ],
    ids=str,
)
def test_the_choice_holds_beyond_the_sample_under_every_solver_and_method(options, monkeypatch):
    monkeypatch.setattr(procedure, "_SAMPLE_ROWS", 200)
    model, (X, y, _) = gp.GPRegressor(**options).fit(*problem("all three", 500)[:2]), problem("all three", 2000, 1)
    assert model.likelihood_.transforms_y
    for half in (X[:, 1] < 5, X[:, 1] > 5):
        assert 0.89 < inside(model, X[half], y[half]).mean() < 0.99


def test_streamed_rows_are_transformed_within_the_bounds_of_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_SAMPLE_ROWS", 400)
    X, y, mean = problem("positive", 3000)

    def fit(y):
        np.save(tmp_path / "X", X)
        np.save(tmp_path / "y", y)
        return gp.GPRegressor(solver=gp.Sparse(60)).fit(tmp_path / "X.npy", tmp_path / "y.npy")

    model = fit(y)
    assert model._fit.model.data.stream
    assert model.likelihood_.transform.describe() == "the log of y"
    assert rmse(model.predict(X), mean) < 0.15 * mean.std()
    assert np.isfinite(fit(np.append(y[:-1], -0.1)).log_predictive_density(X[:1], [-0.1])).all()
