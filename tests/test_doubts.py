import re

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from support import SOLVERS, table, wave

import gpframe as gp
from gpframe.report import validation
from gpframe.solvers.exact import ExactPosterior

X, Y = wave(300)


class Gamma(gp.Likelihood):
    concentration = gp.Hyper(2.0)

    def distribution(self, f):
        return dist.Gamma(self.concentration, self.concentration / f.exp())


def given_noise(noise_var, **options):
    return gp.GPRegressor(gp.RBF(), inference=None, noise_var=noise_var, **options).fit(X, Y)


@pytest.mark.parametrize(("noise_var", "verdict"), [(0.004, "too narrow"), (0.04, "wider than they need be")])
def test_a_wrong_coverage_is_reported_as_loo_gives_it(noise_var, verdict):
    model = given_noise(noise_var)
    assert f"cover {model.loo().coverage:.1%} of the rows, so they are {verdict}" in model.summary()


def test_a_right_model_is_seldom_doubted():
    texts = [gp.GPRegressor(gp.RBF()).fit(*wave(n, seed=seed)).summary() for n in (20, 150) for seed in range(15)]
    assert sum("Leave-one-out" in text or "beat a constant" in text for text in texts) <= 1


def test_intervals_that_fail_in_one_range_are_reported(rng):
    x = rng.uniform(0, 1, 500)
    model = gp.GPRegressor(gp.RBF()).fit(x[:, None], 20 * x + np.where(x > 0.8, 1.0, 0.4) * rng.normal(size=500))
    assert 0.92 < model.loo().coverage < 0.98
    low, high = map(float, re.search(r"predicted between ([\d.]+) and (\d+\.?\d*)", model.summary()).groups())
    assert (low, high) == pytest.approx((16, 20), abs=1)


def test_small_counts_are_allowed_to_overcover(rng):
    rows = wave(600)[0]
    model = gp.GPRegressor(gp.RBF(), likelihood="poisson").fit(rows, rng.poisson(np.exp(np.sin(2 * rows[:, 0]) - 1)))
    assert model.loo().coverage > 0.985
    assert "Leave-one-out" not in model.summary()


def test_overdispersed_counts_are_doubted(rng):
    counts = rng.poisson(np.exp(3 + np.sin(2 * X[:, 0])) * rng.gamma(3, 1 / 3, len(X)))
    with pytest.warns(gp.GPFrameWarning, match="overdispersed"):
        model = gp.GPRegressor(gp.RBF(), likelihood="poisson", fixed="length_scale").fit(X, counts)
    assert "too narrow. Try likelihood='negative_binomial'" in model.summary()


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_only_a_model_of_noise_fails_to_beat_a_constant(classes, rng):
    rows, y = table(150, 2)
    y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y
    build = gp.GPClassifier if classes else gp.GPRegressor
    assert "beat a constant" not in build(gp.RBF()).fit(rows, y).summary()
    assert "beat a constant" in build(gp.RBF()).fit(rows, rng.permutation(y)).summary()


def test_an_exposure_alone_does_not_beat_a_constant(rng):
    years = rng.uniform(1, 50, len(X))
    model = gp.GPRegressor(gp.RBF(), likelihood="poisson").fit(X, rng.poisson(0.4 * years), exposure=years)
    assert "that of the overall rate" in model.summary()


def test_outliers_do_not_hide_a_robust_models_gain():
    y = Y[:120] + np.where(np.arange(120) % 40, 0, 60.0)
    assert "beat a constant" not in gp.GPRegressor(gp.RBF(), likelihood="student_t").fit(X[:120], y).summary()


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_many_rows_are_judged_on_a_sample(solver, monkeypatch):
    model, rows = given_noise(0.002, solver=solver), torch.arange(3, 300, 7)
    posterior = model._fit.ensemble.members[0].posteriors[0]
    whole, some = posterior.leave_one_out(), posterior.held_out(rows)
    torch.testing.assert_close((some.mean, some.variance), (whole.mean[rows], whole.variance[rows]))
    monkeypatch.setattr(validation, "_ALL_ROWS", 200)
    monkeypatch.setattr(validation, "_SAMPLE_ROWS", 100)
    monkeypatch.setattr(type(posterior), "leave_one_out", lambda _: pytest.fail("every row was left out"))
    assert "too narrow" in model.summary()


@pytest.mark.parametrize("inference", ["map", "auto"])
def test_a_constant_y_has_a_summary_under_any_likelihood(inference):
    model = gp.GPRegressor(gp.Matern(ard=True), likelihood=Gamma(), inference=inference)
    assert "same y" in model.fit(np.random.default_rng(0).uniform(size=(30, 2)), np.full(30, 3.0)).summary()


def test_a_check_that_fails_becomes_a_doubt(monkeypatch):
    def fail(_):
        raise MemoryError("no room")

    monkeypatch.setattr(ExactPosterior, "leave_one_out", fail)
    assert "could not be checked: no room." in given_noise(0.01).summary()
