"""What a fit hands to ArviZ, and the diagnostics of its chains."""

import numpy as np
import pyro.distributions as dist
import pytest
from scipy import stats
from support import wave

import gpframe as gp
from gpframe.inference.nuts import chains

X, Y = wave(20, noise=0.3)
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)")


def test_drifting_chains_get_the_effective_sizes_that_arviz_gives():
    """The figures are those of ArviZ 0.23.4."""
    draws = np.random.default_rng(0).normal(size=(4, 500, 1)) + np.linspace(0, 1, 500)[:, None]
    found = chains.effective_size(draws), chains.tail_effective_size(draws), chains.r_hat(draws)
    assert np.ravel(found) == pytest.approx([131.9042, 972.1527, 1.0323], rel=1e-3)


def test_the_surrogate_does_not_hide_divergences():
    """With so little noise and such wide priors, the length scale's posterior ends in a cliff.

    A low acceptance rate makes the steps long enough to run over it often.
    """
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 30))[::3]
    y = np.sin(x) + 0.01 * rng.normal(size=30)[::3]
    priors = {"log_noise_var": dist.Normal(-6.0, 5.0), "log_length_scale": dist.Normal(0.0, 3.0)}
    for method in (gp.NUTS(100, 30, target_accept=0.4, surrogate=False), gp.NUTS(250, 50, target_accept=0.4)):
        with pytest.warns(gp.GPFrameWarning, match="draws diverged"):
            model = gp.GPRegressor(gp.RBF(), inference=method, priors=priors, random_state=1).fit(x[:, None], y)
        assert model.to_arviz(pointwise=False)["sample_stats"]["diverging"].sum() >= 5


def test_the_energy_of_a_nearly_normal_posterior_is_that_of_theory_also_after_saving(tmp_path):
    """With p parameters it is a constant plus a gamma variable of shape p, and its BFMI is about 1."""
    priors = {f"log_{name}": dist.Normal(-1.0, 0.1) for name in ("length_scale", "signal_var", "noise_var")}
    gp.GPRegressor(gp.RBF(), inference=gp.NUTS(200, 30), priors=priors).fit(X, Y).save(tmp_path / "model")
    statistics = gp.load(tmp_path / "model").to_arviz(pointwise=False)["sample_stats"]
    energy = statistics["energy"].to_numpy()
    assert energy.var() == pytest.approx(3, rel=0.25)
    assert stats.skew(energy, None) > 0.6
    assert 0.8 < np.mean(np.diff(energy) ** 2) / energy.var() < 2
    assert not statistics["diverging"].any()


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "poisson"])
def test_replicates_follow_the_predictive_distribution(likelihood):
    y = np.random.default_rng(0).poisson(np.exp(1 + Y)) if likelihood == "poisson" else Y
    model = gp.GPRegressor(gp.RBF(), likelihood=likelihood, inference=gp.LaplaceApproximation(40)).fit(X, y)
    replicates = model.to_arviz()["posterior_predictive"]["y"]
    assert replicates.dims == ("chain", "draw", "row")
    mean, std = model.predict(X, return_std=True)
    z = (replicates.to_numpy() - mean) / std
    assert z.mean() == pytest.approx(0, abs=0.15)
    assert z.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("classes", [2, 3])
def test_replicated_classes_are_mostly_the_observed_ones(classes):
    x = np.linspace(0, 1, 30, endpoint=False)
    model = gp.GPClassifier(inference=gp.LaplaceApproximation(8)).fit(x[:, None], (x * classes).astype(int))
    tree = model.to_arviz()
    assert 1 / classes + 0.2 < (tree["posterior_predictive"]["y"] == tree["observed_data"]["y"]).mean() < 1


def test_a_fit_without_draws_is_refused_with_the_way_out():
    model = gp.GPRegressor().fit(X, Y)
    with pytest.raises(gp.InputError, match=r"needs posterior draws.*loo\(\)"):
        model.to_arviz()
    assert model.to_arviz(pointwise=False)["posterior"]["noise_var"] == model.hyperparameters_["noise_var"]
