"""Posteriors with several modes."""

import functools

import numpy as np
import pyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import gpframe as gp
from gpframe.inference.base import Result
from gpframe.inference.normals import Mixture, Normal

# A length scale under VALLEY follows the ripple, and a longer one takes it for noise.
_rng = np.random.default_rng(2)
X = np.sort(_rng.uniform(0, 10, 45))[:, None]
Y = np.sin(X[:, 0] / 2) + 0.4 * np.sin(5 * X[:, 0]) + 0.184 * _rng.normal(size=45)
VALLEY, QUERIES = 0.9, np.array([[1.6], [4.7], [8.5]])
PRIORS = {"length_scale": (1.0, 1.5), "signal_var": (-0.5, 2.0), "noise_var": (-4.0, 2.5)}
METHODS = {"laplace": "laplace", "svi": "svi", "nuts": gp.NUTS(draws=250, warmup=50)}
pytestmark = pytest.mark.filterwarnings("ignore:The chains mixed poorly")  # They are short.


@functools.cache
def fitted(method):
    priors = {f"log_{name}": dist.Normal(*moments) for name, moments in PRIORS.items()}
    return gp.GPRegressor(gp.RBF(), inference=METHODS[method], priors=priors, mean="zero").fit(X, Y)


@functools.cache
def quadrature():
    """Length scales, their posterior probabilities, and the predictive means."""
    logs = np.linspace(-2.5, 4, 100), np.linspace(-6, 5, 45)[:, None, None], np.linspace(-6, 0, 49)[:, None]
    priors = [stats.norm.logpdf(axis, *moments) for axis, moments in zip(logs, PRIORS.values(), strict=True)]
    lengths, signal, noise = map(np.exp, logs)
    masses, totals = [], 0
    for length, prior in zip(lengths, priors[0], strict=True):
        eigenvalues, vectors = np.linalg.eigh(np.exp(-0.5 * (X - X.T) ** 2 / length**2))
        variances, y = signal * eigenvalues + noise, Y @ vectors
        log_likelihood = -0.5 * (y**2 / variances + np.log(variances)).sum(-1, keepdims=True)
        weights = np.exp(log_likelihood + prior + priors[1] + priors[2])
        cross = vectors.T @ np.exp(-0.5 * (X - QUERIES.T) ** 2 / length**2)
        masses.append(weights.sum())
        totals += (weights * signal * y / variances).sum((0, 1)) @ cross
    return lengths, np.divide(masses, sum(masses)), totals / sum(masses)


@pytest.mark.parametrize("method", METHODS)
def test_each_mode_gets_its_share_of_the_draws_and_the_predictions(method):
    lengths, masses, means = quadrature()
    share = masses[lengths < VALLEY].sum()
    assert 0.2 < share < 0.8
    assert np.mean(fitted(method).samples_["length_scale"] < VALLEY) == pytest.approx(share, abs=0.06)
    np.testing.assert_allclose(fitted(method).predict(QUERIES), means, atol=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_the_summary_lists_the_modes_also_after_saving(method, tmp_path):
    lengths, masses, _ = quadrature()
    sides = sorted([lengths < VALLEY, lengths >= VALLEY], key=lambda side: -masses[side].sum())
    medians = [np.interp(masses[side].sum() / 2, masses[side].cumsum(), lengths[side]) for side in sides]
    model = fitted(method)
    assert "The posterior has 2 modes" in model.summary()
    rows = {name: cells for name, *cells in map(str.split, filter(None, model.summary().splitlines()))}
    shares = [float(cell.removesuffix("%")) / 100 for cell in rows["Probability"]]
    assert shares == pytest.approx([masses[side].sum() for side in sides], abs=0.06)
    assert list(map(float, rows["length_scale"])) == pytest.approx(medians, rel=0.15)
    assert model.hyperparameters_["length_scale"] == pytest.approx(medians[0], rel=0.15)

    model.save(tmp_path / "model")
    loaded = gp.load(tmp_path / "model")
    assert loaded.summary() == model.summary()
    np.testing.assert_allclose(loaded.predict(QUERIES), model.predict(QUERIES))


def test_the_summary_of_one_mode_does_not_speak_of_modes():
    model = gp.GPRegressor(gp.RBF(), inference="laplace").fit(X, Y - 0.4 * np.sin(5 * X[:, 0]))
    assert "modes" not in model.summary()


@given(st.integers(0, 99), st.integers(2, 4), st.integers(1, 3))
def test_a_mixture_splits_the_posterior_into_parts_that_add_up(seed, count, p):
    rng = np.random.default_rng(seed)
    normals = [Normal(rng.normal(size=p), np.eye(p) + 0.2 * rng.normal(size=(p, p))) for _ in range(count)]
    mixture, u = Mixture(tuple(normals), rng.dirichlet(np.full(count, 3))), rng.normal(size=p)
    terms = mixture.weights * [stats.multivariate_normal(n.loc, n.root @ n.root.T).pdf(u) for n in normals]
    assert np.exp(mixture.log_density(u)) == pytest.approx(terms.sum())
    np.testing.assert_allclose(np.exp(mixture.log_responsibilities(u)), terms / terms.sum())
    expected = optimize.approx_fprime(u, lambda u: mixture.log_responsibility(0, u)[0])
    np.testing.assert_allclose(mixture.log_responsibility(0, u)[1], expected, atol=1e-4)
    shares = np.bincount(mixture.turns(500)[:32], minlength=count) / 32
    np.testing.assert_allclose(shares, mixture.weights, atol=1.5 / 32)


@given(st.integers(0, 99), st.integers(2, 64))
def test_a_few_of_a_chains_draws_hold_each_mode_in_its_share(seed, count):
    rng = np.random.default_rng(seed)
    labels = (rng.random((2, 100)) < rng.uniform(0.1, 0.9)).astype(int)
    result = Result.of_draws(labels[..., None].astype(float), labels, diverging=np.zeros(labels.shape, bool))
    assert result.representatives(count).mean() == pytest.approx(labels.mean(), abs=1 / count)
