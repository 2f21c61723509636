"""The slopes of a prediction and their uncertainty, for models that saw no slopes."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import BASES, METHODS, SOLVERS, kriging, table, wave
from test_derivative_kernel import Bent, RootMatern

import gpframe as gp

X, Y = table(60, 2)
QUERIES = np.vstack([table(4, 2, seed=1)[0], X[:1]])


def slopes_of(predict, X, step=1e-5):
    return np.stack([(predict(X + step * e) - predict(X - step * e)) / (2 * step) for e in np.eye(X.shape[1])], -1)


def differenced_std(covariance, X, step=1e-3):
    """From the joint covariance at points on either side of each row."""
    found = []
    for e in np.eye(X.shape[1]):
        C, D = covariance(np.vstack([X - step * e, X + step * e])), np.kron([-1, 1], np.eye(len(X))) / (2 * step)
        found.append(np.diag(D @ C @ D.T) ** 0.5)
    return np.stack(found, 1)


@pytest.mark.parametrize("mean", BASES)
@pytest.mark.parametrize("kernel", [gp.Matern(2.5, [1.0, 2.0]), RootMatern(), Bent(gp.RBF(2.0)) + gp.Linear()], ids=str)
def test_slopes_agree_with_differences_of_dense_kriging(kernel, mean):
    model = gp.GPRegressor(kernel, inference=None, noise_var=0.01, mean=mean).fit(X, Y)
    slopes, std = model.predict_gradient(QUERIES, return_std=True)

    def dense(rows):
        return kriging(kernel, X, Y, 0.01, rows, BASES[mean])

    np.testing.assert_allclose(slopes, slopes_of(lambda rows: dense(rows)[0], QUERIES), atol=1e-6)
    np.testing.assert_allclose(std, differenced_std(lambda rows: dense(rows)[1], QUERIES), rtol=1e-3)


@pytest.mark.parametrize("solver", [*SOLVERS, gp.StateSpace()], ids=str)
@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_each_solver_gives_the_slopes_of_its_own_posterior(solver, nu):
    (x, y), queries = wave(80), np.array([[-2.0], [0.31], [3.5]])
    model = gp.GPRegressor(gp.Matern(nu), solver=solver, inference=None, noise_var=0.01, mean="linear").fit(x, y)
    slopes, std = model.predict_gradient(queries, return_std=True)
    np.testing.assert_allclose(slopes, slopes_of(model.predict, queries), atol=1e-5)
    expected = differenced_std(lambda rows: model.predict(rows, return_cov=True, latent=True)[1], queries, 2e-4)
    np.testing.assert_allclose(std, expected, rtol=0.01)


@pytest.mark.filterwarnings("ignore:The chains mixed poorly")
@pytest.mark.parametrize("inference", ["auto", *METHODS[1:]], ids=str)
def test_slopes_are_averaged_over_the_posterior_draws(inference):
    model = gp.GPRegressor(gp.RBF(), inference=inference).fit(X[:15], Y[:15])
    slopes, std = model.predict_gradient(QUERIES, return_std=True)
    np.testing.assert_allclose(slopes, slopes_of(model.predict, QUERIES), atol=1e-6)
    expected = differenced_std(lambda rows: model.predict(rows, return_cov=True, latent=True)[1], QUERIES)
    np.testing.assert_allclose(std, expected, rtol=1e-3)


@pytest.mark.parametrize("likelihood", ["poisson", gp.Flexible("log", varying_noise=False, heavy_tails=False)], ids=str)
def test_slopes_pass_through_a_link(likelihood):
    counts = 1.0 + np.random.default_rng(0).poisson(np.exp(1 + Y))
    model = gp.GPRegressor(gp.RBF(), likelihood=likelihood, inference="map").fit(X[:30], counts[:30])
    slopes, std = model.predict_gradient(QUERIES, return_std=True)
    np.testing.assert_allclose(slopes, slopes_of(model.predict, QUERIES), rtol=1e-5, atol=1e-6)
    step = [1e-3, 0]
    draws = model.sample(np.vstack([QUERIES - step, QUERIES + step]), 40_000)
    low, high = np.split(np.exp(draws) if likelihood == "poisson" else draws, 2, 1)
    np.testing.assert_allclose(std[:, 0], (high - low).std(0) / 2e-3, rtol=0.05)


def test_an_exposure_multiplies_the_slopes():
    model = gp.GPRegressor(gp.RBF(), likelihood="poisson", inference=None).fit(X, np.round(np.exp(Y)))
    plain, tripled = (model.predict_gradient(QUERIES, return_std=True, exposure=size) for size in (1, 3))
    np.testing.assert_allclose(tripled, 3 * np.array(plain))


def test_dates_have_slopes_per_day_and_categories_and_missing_cells_have_none():
    days, x = np.arange(40.0), np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame(
        {"kind": ["a", "b"] * 20, "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), "x": x}
    )
    model = gp.GPRegressor(gp.RBF(ard=True)).fit(frame, 0.5 * days + 3 * x + (days % 2))
    frame.loc[21, "x"] = np.nan
    for found in (both := model.predict_gradient(frame[20:22], return_std=True)):
        assert np.isnan(found).tolist() == [[True, False, False], [True, False, True]]
    np.testing.assert_allclose(both[0][0, 1:], [0.5, 3], rtol=0.01)
    with pytest.raises(ValueError, match="all of X's are categories"):
        gp.GPRegressor(gp.RBF()).fit(frame[["kind"]], x).predict_gradient(frame[["kind"]])


def test_a_rough_kernel_has_a_slope_of_its_mean_but_no_uncertainty():
    model = gp.GPRegressor(gp.Matern(0.5), inference=None, noise_var=0.01).fit(X, Y)
    np.testing.assert_allclose(model.predict_gradient(QUERIES), slopes_of(model.predict, QUERIES), atol=1e-4)
    with pytest.raises(ValueError, match=r"Matern12 is too rough.*Without return_std"):
        model.predict_gradient(QUERIES, return_std=True)


def test_where_the_default_chose_a_rough_kernel_the_std_is_infinite():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 150))[:, None]
    model = gp.GPRegressor().fit(x, np.cumsum(rng.normal(size=150) * np.diff(x[:, 0], prepend=0) ** 0.5))
    with pytest.warns(gp.GPFrameWarning, match="The data look rough"):
        slopes, std = model.predict_gradient([[3.3]], return_std=True)
    assert np.isposinf(std).all()
    np.testing.assert_allclose(slopes, slopes_of(model.predict, np.array([[3.3]])), rtol=1e-4)


@pytest.mark.parametrize("kernel", [gp.RBF(), gp.Periodic(period=7.0)], ids=str)
def test_tensors_give_slopes_that_are_differentiable(kernel):
    model = gp.GPRegressor(kernel, inference=None, noise_var=0.01).fit(X, Y)
    rows = torch.tensor(QUERIES, requires_grad=True)
    found = torch.autograd.grad(sum(model.predict_gradient(rows, return_std=True)).sum(), rows)[0]
    expected = slopes_of(lambda rows: sum(model.predict_gradient(rows, return_std=True)).sum(1), QUERIES)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_default_models_intervals_cover_the_true_slopes():
    covered = []
    for seed in range(6):
        x, y = wave(60, seed=seed)
        slopes, std = gp.GPRegressor().fit(x, y).predict_gradient(x, return_std=True)
        covered.append(np.abs(slopes - 2 * np.cos(2 * x)) < 1.96 * std)
    assert np.mean(covered) > 0.9


@pytest.mark.parametrize("gaps", [0, 20], ids=["shared rows", "co-kriging"])
def test_several_outputs_each_have_slopes(gaps):
    table = np.column_stack([Y, 1000 * (X[:, 1] ** 2 / 5 - np.sin(X[:, 0])) + 20 * np.cos(40 * Y)])
    table[:gaps, 1] = np.nan
    model = gp.GPRegressor(gp.Matern(2.5, ard=True), inference="map").fit(X, table)
    slopes, std = model.predict_gradient(QUERIES, return_std=True)
    np.testing.assert_allclose(slopes, slopes_of(model.predict, QUERIES).swapaxes(1, 2), rtol=1e-4)
    expected = differenced_std(lambda rows: model.predict(rows, return_cov=True, latent=True)[1][..., 1], QUERIES)
    np.testing.assert_allclose(std[..., 1], expected, rtol=0.01)
