"""Far more hyperparameters than rows: the factored curvature against dense formulas, and the limits."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

import gpframe as gp
from gpframe.errors import TooLargeError
from gpframe.fitting import wide
from gpframe.inference.auto import effective_number
from gpframe.inference.base import Mode
from gpframe.parameters import matrices
from gpframe.solvers.base import Need


def table(rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, np.sin(X[:, 0]) + 0.1 * rng.normal(size=rows)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(1, 15), st.integers(0, 1000))
def test_a_factored_matrix_behaves_as_its_dense_form(size, rank, seed):
    rng = np.random.default_rng(seed)
    base, vectors, v = rng.uniform(0.1, 3, size), rng.normal(size=(rank, size)), rng.normal(size=size)
    factored, whole = matrices.LowRank.of(base).plus(vectors, 0.7), np.diag(base) + 0.7 * vectors.T @ vectors
    assert matrices.dense(factored @ (factored * 2)) == pytest.approx(2 * whole @ whole)
    assert factored @ v == pytest.approx(whole @ v)
    assert matrices.solve(factored, v) == pytest.approx(np.linalg.solve(whole, v))
    at_centre = stats.multivariate_normal(cov=np.linalg.inv(whole)).logpdf(np.zeros(size))
    assert matrices.log_normalizer(factored) == pytest.approx(at_centre)
    found = factored.spectrum(np.ones(size, bool))
    assert np.sort([*found.values, *[found.rest] * (size - len(found.values))]) == pytest.approx(linalg.eigvalsh(whole))


def test_the_factored_information_is_the_solvers_own():
    fit = gp.GPRegressor(gp.Matern(ard=True), inference="map").fit(*table(30, 300))._fit
    model, x = fit.model, fit.result.x
    with torch.no_grad():
        whole = model.at(x, Need.CURVATURE).slope().information
        factored = wide.WidePoint(model, x, Need.CURVATURE).slope(False).information
    assert matrices.dense(factored) == pytest.approx(whole, abs=1e-7)
    numbers = [effective_number(Mode(model, x, B, True, 30), np.arange(len(x)) != 300) for B in (factored, whole)]
    assert numbers[0] == pytest.approx(numbers[1])


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_it_climbs_as_high_as_with_a_dense_matrix(likelihood, monkeypatch):
    X, y = table(60, 280)
    y = y if likelihood == "gaussian" else np.random.default_rng(0).poisson(np.exp(1 + y))

    def height():
        fit = gp.GPRegressor(gp.Matern(ard=True), likelihood=likelihood, inference="map").fit(X, y)._fit
        with torch.no_grad():
            return fit.model.at(fit.result.x).value

    factored = height()
    monkeypatch.setattr(wide, "is_wide", lambda model: False)
    assert factored > height() - 1


def test_the_default_fit_makes_no_square_matrix_over_the_columns():
    X, y = table(12, 2500)
    tracemalloc.start()
    try:
        std = gp.GPRegressor(gp.Matern(ard=True)).fit(X, y).predict(X[:2] + 1, return_std=True)[1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.isfinite(std).all()
    assert peak < 8 * 2500**2 / 2


@pytest.mark.parametrize("inference", ["laplace", "svi", "nuts"])
def test_methods_that_need_the_dense_matrix_refuse_too_many_hyperparameters(inference):
    with pytest.raises(TooLargeError, match="at most 4,000 hyperparameters"):
        gp.GPRegressor(gp.Matern(ard=True), inference=inference).fit(*table(6, 4100))


def test_too_many_hyperparameters_are_refused(monkeypatch):
    monkeypatch.setattr(wide, "MOST_HYPERPARAMETERS", 300)
    with pytest.raises(TooLargeError, match=r"past the limit of 300.*ard=False"):
        gp.GPRegressor(gp.Matern(ard=True)).fit(*table(6, 400))
