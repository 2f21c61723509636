import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from support import GRID, table, wave

import gpframe as gp
from gpframe.inference.normals import Normal
from gpframe.inference.nuts import chains
from gpframe.inference.nuts.network import Examples, Network
from gpframe.inference.target import Target
from gpframe.inference.whitening import Whitening
from gpframe.posterior import ensemble

X, Y = wave(14, noise=0.3)
QUERIES = np.array([-2.0, 0.3, 3.6])
PRIORS = {
    "length_scale": dist.Uniform(0.25, 1.25),
    "signal_var": dist.Gamma(3.0, 3.0),
    "log_noise_var": dist.Normal(-2.5, 0.75),
}
METHODS = {
    "laplace": gp.LaplaceApproximation(),
    "svi": gp.SVI(),
    "nuts": gp.NUTS(draws=300, warmup=50),
    "plain nuts": gp.NUTS(draws=250, warmup=40, surrogate=False),
}


@functools.cache
def fitted(method):
    return gp.GPRegressor(gp.RBF(), inference=METHODS[method], priors=PRIORS, mean="zero").fit(X, Y)


@functools.cache
def quadrature():
    """The posterior on a grid: weights, logs, and each point's predictive means and variances."""
    axes = np.linspace(0.25, 1.25, 41)[:-1] + 1 / 80, np.geomspace(0.03, 10, 40), np.geomspace(0.003, 2, 40)
    length, signal, noise = (a.ravel()[:, None, None] for a in np.meshgrid(*axes))
    K = signal * np.exp(-0.5 * (X - X.T) ** 2 / length**2) + noise * np.eye(len(X))
    cross = signal * np.exp(-0.5 * (X - QUERIES) ** 2 / length**2)
    inverse, logs = np.linalg.inv(K), np.log(np.hstack([length, signal, noise]))[..., 0]
    density = -0.5 * (inverse @ Y @ Y + np.linalg.slogdet(K)[1])
    density += (
        stats.gamma.logpdf(signal.ravel(), 3, scale=1 / 3) + logs[:, 1] + stats.norm.logpdf(logs[:, 2], -2.5, 0.75)
    )
    weights = np.exp(density - density.max())
    solved = inverse @ cross
    return weights / weights.sum(), logs, Y @ solved, (signal + noise)[:, 0] - (cross * solved).sum(1)


@pytest.mark.parametrize("method", METHODS)
def test_the_posterior_matches_quadrature(method):
    weights, logs, _, _ = quadrature()
    mean = weights @ logs
    std = np.sqrt(weights @ (logs - mean) ** 2)
    draws = np.log([values.ravel() for values in fitted(method).samples_.values()])
    assert np.abs((draws.mean(1) - mean) / std).max() < (0.15 if "nuts" in method else 0.25)
    np.testing.assert_allclose(draws.std(1), std, rtol=0.15 if "nuts" in method else 0.3)
    np.testing.assert_allclose(np.log(list(fitted(method).hyperparameters_.values())), np.median(draws, 1), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_predictions_average_over_the_posterior(method):
    weights, _, means, variances = quadrature()
    mean, std = fitted(method).predict(QUERIES, return_std=True)
    np.testing.assert_allclose(mean, weights @ means, atol=0.05)
    np.testing.assert_allclose(std**2, weights @ (variances + means**2) - (weights @ means) ** 2, rtol=0.15)
    np.testing.assert_array_equal(mean, fitted(method).predict(QUERIES))
    np.testing.assert_allclose(fitted(method).predict(QUERIES, return_cov=True)[1].diagonal(), std**2)


def test_intervals_are_quantiles_of_the_mixture():
    model = gp.GPRegressor(gp.RBF(), inference=gp.SVI(draws=20)).fit(X, Y)
    parts = [
        gp.GPRegressor(gp.RBF(length, signal), noise_var=noise, inference=None).fit(X, Y).predict(QUERIES, True)
        for length, signal, noise in zip(*(draws[0] for draws in model.samples_.values()), strict=True)
    ]
    for end, level in zip(model.predict_interval(QUERIES, 0.99), (0.005, 0.995), strict=True):
        np.testing.assert_allclose(np.mean([stats.norm.cdf(end, *part) for part in parts], 0), level, atol=1e-9)


def test_draws_beyond_the_cache_give_the_same_prediction(monkeypatch):
    monkeypatch.setattr(ensemble, "_CACHE_BYTES", 0)
    model = gp.GPRegressor(gp.RBF(), inference="laplace", priors=PRIORS, mean="zero").fit(X, Y)
    assert len([member for member in model._fit.ensemble.members if member.posteriors]) == 1
    np.testing.assert_array_equal(model.predict(GRID, True), fitted("laplace").predict(GRID, True))


def test_samples_and_arviz_data_have_chain_and_draw_axes():
    model = gp.GPRegressor(inference=gp.NUTS(draws=8, warmup=8, chains=2), fixed=["signal_var"])
    with pytest.warns(gp.GPFrameWarning, match="mixed poorly.*Try more warmup"):
        model.fit(*table(20, 3))
    assert {name: draws.shape for name, draws in model.samples_.items()} == {
        "length_scale": (2, 8, 3),
        "noise_var": (2, 8),
    }
    tree = model.to_arviz()
    assert tree["posterior"]["length_scale"].dims[:2] == tree["sample_stats"]["diverging"].dims == ("chain", "draw")
    np.testing.assert_array_equal(tree["posterior"]["noise_var"], model.samples_["noise_var"])


def test_the_summary_has_intervals_and_chain_diagnostics():
    text = fitted("nuts").summary()
    assert all(word in text for word in ("R-hat", "ESS", "divergences"))
    low, high = map(float, next(line for line in text.splitlines() if line.startswith("noise_var")).split()[2:4])
    assert [low, high] == pytest.approx(np.quantile(fitted("nuts").samples_["noise_var"], [0.025, 0.975]), rel=2e-3)


def test_chain_diagnostics_match_theory_for_an_autoregression(rng):
    draws = rng.normal(size=(4, 4000, 1))
    for step in range(1, 4000):
        draws[:, step] += 0.6 * draws[:, step - 1]
    assert chains.effective_size(draws) == pytest.approx(16000 * 0.4 / 1.6, rel=0.15)
    assert chains.r_hat(draws) < 1.01
    assert chains.r_hat(draws + np.arange(4)[:, None, None]) > 1.2
    assert chains.r_hat(draws * np.array([1, 1, 1, 5])[:, None, None]) > 1.1


def test_a_mean_field_guide_is_uncorrelated_and_warns_where_that_is_wrong():
    model = gp.GPRegressor(gp.Scale(gp.RBF()), inference=gp.SVI("mean_field"))
    with pytest.warns(gp.GPFrameWarning, match="full-rank"):
        model.fit(*wave(60))
    logs = np.log([draws.ravel() for draws in model.samples_.values()])
    np.testing.assert_allclose(np.corrcoef(logs), np.eye(4), atol=0.05)
    assert model.elbo_ < gp.GPRegressor(gp.Scale(gp.RBF()), inference="svi").fit(*wave(60)).elbo_ - 0.5


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
@pytest.mark.parametrize("method", ["svi", gp.NUTS(draws=4, warmup=4, chains=1)], ids=["svi", "nuts"])
def test_a_fit_inside_a_pyro_model_leaks_no_sites(method):
    def outer():
        pyro.sample("own", dist.Normal(torch.zeros(()), 1))
        gp.GPRegressor(inference=method).fit(X, Y)

    assert pyro.poutine.trace(outer).get_trace().nodes.keys() == {"_INPUT", "own", "_RETURN"}


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("method", [gp.SVI(draws=8), gp.NUTS(draws=4, warmup=4, chains=1)], ids=["svi", "nuts"])
def test_other_threads_see_no_setting_change_during_a_fit(method, validate, monkeypatch):
    def settings():
        pyro_state = pyro.distributions.is_validation_enabled(), len(pyro.poutine.runtime._PYRO_STACK)
        return torch.distributions.Distribution._validate_args, pyro_state, list(warnings.filters)

    def watched(*args, **kwargs):
        seen.append(other_thread.submit(settings).result())
        return evaluate(*args, **kwargs)

    gp.GPRegressor(inference=method).fit(X, Y)  # Imports may add warning filters of their own.
    seen, evaluate = [], Target.at
    monkeypatch.setattr(Target, "at", watched)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validate)
    with ThreadPoolExecutor(1) as other_thread:
        before = settings()
        gp.GPRegressor(inference=method).fit(X, Y)
    assert seen
    assert all(found == before for found in [*seen, settings()])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: gp.NUTS(draws=0),
        lambda: gp.NUTS(target_accept=1),
        lambda: gp.SVI("flow"),
        lambda: gp.SVI(draws=2.5),
    ],
)
def test_a_bad_inference_option_is_named(mistake):
    with pytest.raises(gp.InputError, match="draws|target_accept|guide"):
        mistake()


def test_the_elbo_is_just_under_the_evidence():
    def evidence(noise):
        return stats.multivariate_normal(cov=np.exp(-0.5 * (X - X.T) ** 2) + noise * np.eye(len(X))).pdf(Y)

    logs = np.linspace(-7, 2, 400)
    expected = np.log(sum(evidence(np.exp(t)) * stats.norm.pdf(t, -2.5, 0.75) for t in logs) * (logs[1] - logs[0]))
    priors, fixed = {"log_noise_var": PRIORS["log_noise_var"]}, ["length_scale", "signal_var"]
    model = gp.GPRegressor(gp.RBF(1.0, 1.0), inference="svi", priors=priors, fixed=fixed, mean="zero").fit(X, Y)
    assert expected - 0.03 < model.elbo_ < expected + 0.01


@pytest.mark.filterwarnings("ignore:The chains mixed poorly|.* draws diverged")
def test_nuts_crosses_the_corner_that_a_repeated_column_makes():
    """Either copy can carry the signal, so the posterior is an L, and by symmetry each arm has half the mass."""
    x, y = wave(40)
    lengths = gp.GPRegressor(inference="nuts").fit(np.hstack([x, x]), y).samples_["length_scale"]
    assert np.mean(lengths[..., 0] < lengths[..., 1], 1) == pytest.approx([0.5] * 4, abs=0.15)
    assert np.mean(np.abs(np.log(lengths[..., 0] / lengths[..., 1])) > 1.5) > 0.1


def test_the_surrogates_training_gradient_matches_differences(rng):
    n, p = 20, 3
    parts = (rng.normal(size=shape) for shape in [(n, p), n, (n, p), (n, p, p)])
    seen, network = Examples(*parts, rng.dirichlet(np.ones(n))), Network.random(p, rng)
    along = 1e-6 * rng.normal(size=network.parameters.shape)
    ahead, behind = (Network(p, network.parameters + side * along).loss(seen)[0] for side in (1, -1))
    assert network.loss(seen)[1] @ along == pytest.approx((ahead - behind) / 2, rel=1e-5)


def test_the_surrogate_learns_a_quadratic_and_keeps_double_precision(rng):
    z = rng.normal(size=(200, 2))
    seen = Examples(z, -0.5 * (z**2).sum(1), -z, np.tile(np.eye(2), (200, 1, 1)), np.full(200, 1 / 200))
    network = Network.random(2, rng).trained(seen, 300)
    assert network.parameters.dtype == np.float64
    assert np.abs(network.at(z)[1] + z).mean() < 0.2


@given(st.integers(0, 99), st.integers(1, 4))
def test_a_whitening_carries_a_density_with_its_jacobian(seed, p):
    rng = np.random.default_rng(seed)
    draws, z = rng.gamma(2, size=(80, p)) @ rng.normal(size=(p, p)), rng.normal(size=p)
    whitening = Whitening.of(Normal(draws.mean(0), np.diag(draws.std(0))), draws)

    def density(z):
        return whitening.density(lambda u: (-np.cos(u).sum(), np.sin(u)), z)

    value, gradient, (u, own) = density(z)
    np.testing.assert_allclose(whitening.standardize(u), z, atol=1e-8)
    jacobian = optimize.approx_fprime(z, lambda z: density(z)[2][0]).reshape(p, p)
    # The constant part of the Jacobian is left out.
    expected = np.linalg.slogdet(jacobian)[1] - np.linalg.slogdet(whitening.normal().root)[1]
    assert value - own == pytest.approx(expected, abs=1e-4)
    assert whitening.log_jacobian(z) == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)
    np.testing.assert_allclose(whitening.unstandardize(z), u)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(z, lambda z: density(z)[0]), atol=1e-4)
