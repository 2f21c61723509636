"""Non-Gaussian likelihoods against Hamiltonian Monte Carlo on the latent values, and across the change of solver."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from support import METHODS, SOLVERS, rmse

import gpframe as gp
from gpframe.likelihoods.logistic import Logistic

pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")

#: The log likelihood and its slope in f, written apart from the package's.
DENSITIES = {
    "poisson": lambda y, f: (y * f - np.exp(f), y - np.exp(f)),
    "logistic": lambda y, f: (y * f - np.logaddexp(0, f), y - special.expit(f)),
    "student_t": lambda y, f: (-2.5 * np.log(0.64 + (y - f) ** 2), 5 * (y - f) / (0.64 + (y - f) ** 2)),
}
OUTBREAK = np.arange(30.0)[:, None], np.r_[1, 10, 50, 100, 50, 10, 1, np.zeros(23)]


def latent_draws(name, K, y, centre=0.0, chains=200, steps=150, guess=None):
    """Draws of f ~ N(centre, K) given y. The chains' own spread sets the mass matrix while they warm up."""
    rng, n = np.random.default_rng(0), len(y)
    root = np.linalg.cholesky(K + 1e-8 * np.eye(n))
    guess, weight = (np.log(y + 0.1), y + 0.1) if name == "poisson" else (y if guess is None else guess, np.ones(n))
    covariance = np.linalg.inv(np.eye(n) + root.T * weight @ root)
    mass = np.linalg.cholesky(covariance)
    z = covariance @ root.T @ (weight * (guess - centre)) + 0.3 * rng.normal(size=(chains, n)) @ mass.T

    def posterior(z):
        value, slope = DENSITIES[name](y, centre + z @ root.T)
        return value.sum(1) - 0.5 * (z * z).sum(1), (slope @ root - z) @ mass

    size, draws = 0.1, []
    with np.errstate(all="ignore"):
        for step in range(2 * steps):
            if 0 < step < steps and step % 30 == 0:
                mass = np.linalg.cholesky(np.cov(np.concatenate(draws[-20:]).T))
            momentum, moved, (value, slope) = rng.normal(size=z.shape), z, posterior(z)
            start, length = value - 0.5 * (momentum**2).sum(1), size * rng.uniform(0.3, 1, (chains, 1))
            for _ in range(12):
                moved = moved + length * (momentum := momentum + length / 2 * slope) @ mass.T
                value, slope = posterior(moved)
                momentum = momentum + length / 2 * slope
            accepted = np.log(rng.uniform(size=chains)) < value - 0.5 * (momentum**2).sum(1) - start
            z = np.where(accepted[:, None], moved, z)
            size *= np.exp(0.3 * (accepted.mean() - 0.8) * (step < steps))
            draws.append(z)
    return centre + np.concatenate(draws[steps:]) @ root.T


def mean_counts(model, X, y):
    mean = model._fit.model.mean  # The constant's normal prior is part of the model.
    draws = latent_draws("poisson", model.kernel_.compute(X) + mean.variance, y, float(mean.coefficients[0]))
    return np.exp(draws).mean(0)


def half_zeros(seed):
    rng = np.random.default_rng(seed)
    X = np.sort(rng.uniform(0, 10, (60, 1)), 0)
    return X, rng.poisson(np.exp(4 * np.sin(X[:, 0] + seed) - 0.5)).astype(float)


@pytest.mark.parametrize("data", [OUTBREAK, half_zeros(2), half_zeros(3)], ids=["outbreak", "waves", "other waves"])
@pytest.mark.parametrize("solver", ["exact", "sparse", gp.Neighbors(20)], ids=str)
def test_mean_counts_among_zeros_agree_with_mcmc(data, solver):
    assert np.mean(data[1] == 0) > 0.4
    model = gp.GPRegressor(likelihood="poisson", solver=solver).fit(*data)
    np.testing.assert_allclose(model.predict(data[0]), mean_counts(model, *data), atol=0.05, rtol=0.1)


@pytest.mark.parametrize(
    "options", [*({"solver": s} for s in SOLVERS[1:]), *({"inference": m} for m in METHODS[1:])], ids=str
)
def test_a_long_run_of_zeros_means_a_low_rate_under_every_solver_and_method(options):
    found = gp.GPRegressor(likelihood="poisson", **options).fit(*OUTBREAK).predict(OUTBREAK[0])
    assert found[10:].max() < 0.2  # By MCMC at the mode, they are under 0.03.
    np.testing.assert_allclose(found[1:6], OUTBREAK[1][1:6], rtol=0.2)


@pytest.mark.parametrize("solver", ["exact", "sparse", gp.Neighbors(20)], ids=str)
def test_separable_classes_agree_with_mcmc(solver):
    X, kernel = np.linspace(-3, 3, 30)[:, None], gp.RBF(2.0, 50.0)
    model = gp.GPClassifier(kernel, mean="zero", inference=None, solver=solver).fit(X, X[:, 0] > 0)
    expected = special.expit(latent_draws("logistic", kernel.compute(X), 1.0 * (X[:, 0] > 0))).mean(0)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], expected, atol=0.02)


def test_student_t_agrees_with_mcmc(rng):
    X, kernel = np.linspace(-3, 3, 30)[:, None], gp.RBF(1.0)
    y = np.sin(X[:, 0]) + 0.4 * rng.normal(size=30) + 4 * (np.arange(30) % 11 == 0)
    model = gp.GPRegressor(kernel, likelihood="student_t", mean="zero", noise_var=0.16, inference=None).fit(X, y)
    draws, (mean, std) = latent_draws("student_t", kernel.compute(X), y), model.predict(X, True, latent=True)
    assert np.abs((mean - draws.mean(0)) / draws.std(0)).max() < 0.2
    np.testing.assert_allclose(std, draws.std(0), rtol=0.2)


@given(st.floats(-20, 20), st.floats(0.01, 400))
def test_the_averaged_logistic_slope_matches_quadrature(f, variance):
    points = [torch.tensor([value]).double() for value in (1.0, f, variance)]
    std = variance**0.5
    expected = integrate.quad(lambda z: special.expit(-f - std * z) * stats.norm.pdf(z), -9, 9, limit=200)[0]
    assert float(Logistic().expansion(*points).slope) == pytest.approx(expected, abs=1e-4)


# A Matérn 5/2 has a state-space form on one column, and one that is a little smoother has none.
PAST_EXACT = pytest.mark.parametrize(
    ("kernel", "solver"), [(gp.Matern(), "state_space"), (gp.Matern(2.6), "neighbors")]
)


@PAST_EXACT
@pytest.mark.parametrize("name", ["poisson", "student_t"])
def test_fine_detail_survives_past_the_exact_solver(name, kernel, solver, rng):
    x = np.arange(2001.0)[:, None]
    f = 3 + np.sin(2 * np.pi * x[:, 0] / 7) + np.sin(2 * np.pi * x[:, 0] / 365) / 2
    y = rng.poisson(np.exp(f)) if name == "poisson" else f + 0.1 * rng.standard_t(4, 2001)
    large, exact = (gp.GPRegressor(kernel, likelihood=name).fit(x[:rows], y[:rows]) for rows in (2001, 730))
    assert (large.solver_, exact.solver_) == (solver, "exact")
    assert rmse(large.predict(x[:730], latent=True), f[:730]) < 1.05 * rmse(
        exact.predict(x[:730], latent=True), f[:730]
    )


@PAST_EXACT
def test_classes_with_fine_detail_survive_too(kernel, solver, rng):
    x = np.arange(4500.0)[:, None]
    truth = special.expit(5 * np.sin(x[:, 0] / 3))
    model = gp.GPClassifier(kernel).fit(x, rng.uniform(size=4500) < truth)
    assert model.solver_ == solver
    assert np.abs(model.predict_proba(x[::10])[:, 1] - truth[::10]).mean() < 0.15  # A constant's error is 0.41.


def test_neighbours_find_a_season_in_counts_from_whole_periods_away(rng):
    x = np.arange(900.0)[:, None]
    f = np.sin(2 * np.pi * x[:, 0] / 150)
    solver = gp.Neighbors(num_predict=60, num_conditionals=400)
    model = gp.GPRegressor(gp.Periodic(period=148.0), likelihood="poisson", solver=solver)
    assert rmse(model.fit(x, rng.poisson(np.exp(2 + f))).predict(x + 300, latent=True), 2 + f) < 0.1


@given(st.sampled_from(list(DENSITIES)), st.floats(0, 3), st.floats(0, 9))
def test_the_posterior_is_found_under_extreme_priors(name, log_length, log_variance):
    (X, y), kernel = OUTBREAK, gp.Matern(2.5, np.exp(log_length), np.exp(log_variance))
    if name == "logistic":
        assert gp.GPClassifier(kernel, inference=None).fit(X, y > 0).predict_proba(X)[15:, 1].max() < 0.3
    else:
        options = {"noise_var": 0.1} if name == "student_t" else {}
        assert (
            np.abs(gp.GPRegressor(kernel, likelihood=name, inference=None, **options).fit(X, y).predict(X)[15:]).max()
            < 1
        )
