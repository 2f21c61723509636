import numpy as np
import pyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from support import GRID, SOLVERS, rmse, table, wave

import gpframe as gp
from gpframe.inference.normals import sigma_points
from gpframe.model.joint import Model
from gpframe.solvers.base import Need

X, Y = wave(12, noise=0.3)
# The mean and standard deviation of each hyperparameter's log.
LOGS = {"length_scale": (0.0, 1.0), "signal_var": (0.0, 1.5), "noise_var": (-2.5, 1.5)}
PRIORS = {f"log_{name}": dist.Normal(*both) for name, both in LOGS.items()}


def both(*args, **options):
    return (gp.GPRegressor(*args, inference=method, **options) for method in ("map", "auto"))


def exact_cdf(queries, values):
    """The posterior predictive distribution function, by importance sampling from the prior."""
    normal = special.ndtri(stats.qmc.Sobol(3, seed=0).random(4096))
    length, signal, noise = np.exp(np.array([*LOGS.values()]).T[0] + normal * np.array([*LOGS.values()]).T[1]).T
    length, signal, noise = (v[:, None, None] for v in (length, signal, noise))
    K = signal * np.exp(-0.5 * ((X - X.T) / length) ** 2) + noise * np.eye(len(X))
    cross, inverse = signal * np.exp(-0.5 * ((queries[:, None] - X.T) / length) ** 2), np.linalg.inv(K)
    weights = special.softmax(-0.5 * (inverse @ Y @ Y + np.linalg.slogdet(K)[1]))
    variance = (signal + noise)[:, 0] - (cross @ inverse * cross).sum(-1)
    return weights @ special.ndtr((values - cross @ inverse @ Y) / np.sqrt(variance))


def test_intervals_hold_their_share_of_the_exact_posterior_predictive():
    queries, held = GRID[::10], []
    for model in both(gp.RBF(), priors=PRIORS, mean="zero"):
        low, high = model.fit(X, Y).predict_interval(queries)
        held.append(np.mean(exact_cdf(queries, high) - exact_cdf(queries, low)))
    assert held[0] < 0.93
    assert held[1] == pytest.approx(0.95, abs=0.015)


def test_intervals_from_eight_rows_cover_new_ones():
    covered = []
    for seed in range(40):
        rows, y = wave(108, noise=(0.1, 0.4)[seed % 2], frequency=1 + seed % 3, seed=seed)
        ends = (model.fit(rows[:8], y[:8]).predict_interval(rows[8:]) for model in both(gp.RBF()))
        covered.append([np.mean((low <= y[8:]) & (y[8:] <= high)) for low, high in ends])
    point, averaged = np.mean(covered, 0)
    assert point < 0.9
    assert 0.92 < averaged < 0.98


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "negative_binomial"])
def test_the_mode_is_reported_and_only_predictions_change(solver, likelihood, tmp_path):
    y = np.round(np.exp(1.5 + Y)) if likelihood == "negative_binomial" else Y
    point, averaged = (model.fit(X, y) for model in both(gp.RBF(), solver=solver, likelihood=likelihood))
    assert (averaged.hyperparameters_, repr(averaged.kernel_)) == (point.hyperparameters_, repr(point.kernel_))
    assert averaged.log_marginal_likelihood() == pytest.approx(point.log_marginal_likelihood(), abs=1e-9)
    assert averaged.samples_ is None
    assert 1.02 < averaged.predict(GRID, True)[1].mean() / point.predict(GRID, True)[1].mean() < 2
    averaged.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(GRID, True), averaged.predict(GRID, True), 1e-6)
    assert "are averaged over" in averaged.summary()


def test_many_rows_get_the_point_estimate_at_no_cost(monkeypatch):
    calls, found = [], []
    monkeypatch.setattr(Model, "at", lambda *args, at=Model.at: calls.append(1) or at(*args))
    for model in both(gp.RBF()):
        calls.clear()
        found.append((model.fit(*wave(300)).predict(GRID, True), len(calls)))
    np.testing.assert_equal(*found)
    assert "not averaged" in model.summary()


def test_averaged_predictions_depend_on_neither_units_nor_the_seed():
    rows, y = table(20, 3)
    units = np.array([1e-4, 1, 1e5])
    plain = gp.GPRegressor(gp.Matern(ard=True)).fit(rows, y).predict(rows + 0.3, True)
    model = gp.GPRegressor(gp.Matern(ard=True), random_state=5).fit(rows * units + 7, 1e6 * y - 3)
    mean, std = model.predict((rows + 0.3) * units + 7, True)
    np.testing.assert_allclose([(mean + 3) / 1e6, std / 1e6], plain, atol=1e-4)


def test_averaging_keeps_noise_free_fits_precise():
    errors = []
    for rng in map(np.random.default_rng, range(8)):
        rows = rng.uniform(size=(240, 2))
        y = np.sin(3 * rows[:, 0]) * np.exp(rows[:, 1])
        errors.append([rmse(m.fit(rows[:40], y[:40]).predict(rows[40:]), y[40:]) for m in both(gp.RBF(ard=True))])
    point, averaged = stats.gmean(errors)
    assert averaged < 1.05 * point


def test_a_log_link_does_not_inflate_the_mean():
    for rng in map(np.random.default_rng, range(6)):
        rows = rng.uniform(size=(60, 2))
        counts = rng.poisson(np.exp(1 + np.sin(5 * rows[:10, 0]) + rows[:10, 1]) * rng.gamma(3, 1 / 3, 10))
        models = both(gp.Matern(ard=True), likelihood="negative_binomial")
        point, averaged = (model.fit(rows[:10], counts).predict(rows[10:]).mean() for model in models)
        assert averaged < 1.5 * point


def test_members_stay_within_a_priors_bounds():
    model = gp.GPRegressor(gp.RBF(), priors={"length_scale": dist.Uniform(1.0, 1.5)}).fit(X, Y)
    lengths = np.exp([member.x[0] for member in model._fit.ensemble.members])
    assert 1.0 <= lengths.min() < lengths.max() - 0.05
    assert lengths.max() <= 1.5


def test_a_warm_start_reuses_the_members_until_the_mode_moves(monkeypatch, tmp_path):
    needs, (rows, y) = [], wave(30)
    monkeypatch.setattr(Model, "at", lambda m, x, need=Need.VALUE, at=Model.at: needs.append(need) or at(m, x, need))
    warm = gp.GPRegressor(gp.RBF(), warm_start=True).fit(rows[:29], y[:29])
    for target, reused in [(y, True), (y + 0.5 * np.cos(50 * rows[:, 0]), False)]:
        cold = gp.GPRegressor(gp.RBF()).fit(rows, target)
        needs.clear()
        warm.fit(rows, target)
        assert (Need.GRADIENT not in needs) == reused
        np.testing.assert_allclose(warm.predict(GRID, True), cold.predict(GRID, True), atol=0.02)
    warm.save(tmp_path / "warm.gpf")
    assert gp.load(tmp_path / "warm.gpf").summary() == warm.summary()


def test_a_streamed_fit_is_averaged_like_one_in_memory(tmp_path, monkeypatch):
    rows, y = wave(40)
    held = gp.GPRegressor(gp.RBF(), solver=gp.Sparse(30)).fit(rows, y)
    monkeypatch.setattr("gpframe.data.dataset._SAMPLE_ROWS", 38)
    np.save(path := tmp_path / "X.npy", rows)
    streamed = gp.GPRegressor(gp.RBF(), solver=gp.Sparse(30)).fit(path, y)
    assert streamed._fit.model.data.stream
    assert len(streamed._fit.ensemble) == len(held._fit.ensemble) > 1
    np.testing.assert_allclose(streamed.predict(GRID, True), held.predict(GRID, True), atol=0.02)


def test_the_classifier_averages_if_asked():
    point, averaged = (gp.GPClassifier(inference=name).fit(X, Y > 0).predict_proba(GRID) for name in ("map", "auto"))
    assert 1e-3 < np.abs(averaged - point).max() < 0.3


@given(st.integers(2, 6), st.integers(1, 40))
def test_sigma_points_have_a_standard_normals_moments(pairs, p):
    points = sigma_points(pairs, p)
    np.testing.assert_allclose(points.mean(0), 0, atol=1e-12)
    np.testing.assert_allclose(points.var(0), 1, atol=0.2)
    if pairs >= p:
        np.testing.assert_allclose(points.T @ points / len(points), np.eye(p), atol=1e-12)
