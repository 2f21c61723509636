"""The flexible likelihood's arithmetic, against SciPy's distributions and plain simulation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import gpframe as gp
from gpframe.likelihoods.noise import Noise, normal_terms
from gpframe.likelihoods.transforms import Transform

TRANSFORMS = [
    Transform(power=0.0, low=0.0, straight_from=0.8),
    Transform(power=0.25, origin=-0.1, low=0.0),
    Transform(family="logit", low=0.0, high=1.0),
    Transform(family="logit", unit=1.2, straight_from=0.5),
    Transform(family="yeo_johnson", power=0.0, origin=0.4, unit=0.2, straight_from=2.0),
    Transform(family="yeo_johnson", power=0.5, origin=0.4, unit=-0.2),
]
MIXTURE = Noise(weights=(0.8, 0.2), means=(-0.1, 0.4), variances=(0.45, 3.0))


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def likelihood(transform, noise=Noise(), noise_var=0.09):  # noqa: B008
    return gp.Flexible().decided(transform, noise).bind(tensor(np.log(noise_var)))


@given(st.sampled_from(TRANSFORMS), st.floats(0.01, 0.99))
def test_a_transform_rises_with_its_stated_slope_and_inverts(transform, value):
    y = tensor(value).requires_grad_()
    (slope,) = torch.autograd.grad(transform(y).sum(), y)
    assert transform.inverse(transform(y)).item() == pytest.approx(value)
    if value != transform.origin:
        assert slope.log().item() == pytest.approx(transform.log_slope(y).item(), abs=1e-9)


@pytest.mark.parametrize("power", [0.0, 0.5])
def test_yeo_johnson_is_scipys(power):
    y = np.linspace(-3, 3, 13)
    np.testing.assert_allclose(Transform(family="yeo_johnson", power=power)(tensor(*y)), stats.yeojohnson(y, power))


def test_a_log_gives_the_log_normal():
    model, latent = likelihood(Transform(low=0.0)), gp.Moments(tensor(0.3, -1.0), tensor(0.2, 0.7))
    truth, found = stats.lognorm(np.sqrt([0.29, 0.79]), scale=np.exp([0.3, -1.0])), model.observe(latent)
    np.testing.assert_allclose([found.mean, found.variance], truth.stats(), rtol=1e-6)
    np.testing.assert_allclose(model.log_predictive(tensor(2.0, 0.1), latent), truth.logpdf([2.0, 0.1]))
    ends = model.quantiles([model], gp.Moments(latent.mean[None], latent.variance[None]), [0.05, 0.9])
    np.testing.assert_allclose(ends, truth.ppf([[0.05], [0.9]]))
    assert model.log_predictive(tensor(-1.0, 0.0), latent).tolist() == [-np.inf] * 2
    joint = model.observe(gp.Moments(latent.mean, torch.stack([tensor(0.2, 0.3), tensor(0.3, 0.7)])))
    assert joint.variance[0, 1].item() == pytest.approx(truth.mean().prod() * np.expm1(0.3), rel=1e-6)


@pytest.mark.parametrize("transform", [None, *TRANSFORMS[:1], *TRANSFORMS[2:]])
def test_the_density_the_quantiles_and_the_moments_describe_one_distribution(transform):
    model, latent = likelihood(transform, MIXTURE), gp.Moments(tensor(-0.4), tensor(0.05))
    y = model.quantiles([model], gp.Moments(latent.mean[None], latent.variance[None]), [1e-7, 0.3, 1 - 1e-7])[:, 0]
    grid = torch.linspace(y[0], y[2], 20_001, dtype=torch.float64)
    density = model.log_predictive(grid, latent).exp().numpy()
    assert np.interp(y[1], grid, integrate.cumulative_trapezoid(density, grid, initial=0)) == pytest.approx(
        0.3, abs=1e-4
    )
    found, grid = model.observe(latent), grid.numpy()
    assert found.mean.item() == pytest.approx(integrate.trapezoid(grid * density, grid), abs=2e-3)
    draws = model.draw(-0.4 + 0.05**0.5 * tensor(*np.random.default_rng(1).normal(size=100_000))[None], 0)
    assert found.std.item() == pytest.approx(draws.std().item(), rel=0.02)


@given(st.floats(-30, 30), st.floats(0.1, 10), st.sampled_from([-1.0, 0.0, 1.0]))
def test_a_censored_rows_terms_are_those_of_a_tail_probability(gap, variance, side):
    def expected(mean):
        normal = stats.norm(mean, variance**0.5)
        return {-1: normal.logcdf, 0: normal.logpdf, 1: normal.logsf}[side](gap)

    value, slope, curvature = (term.item() for term in normal_terms(tensor(gap), tensor(variance), tensor(side)))
    low, middle, high = map(expected, (-1e-3, 0, 1e-3))
    assert value == pytest.approx(middle, abs=1e-12)
    assert slope == pytest.approx((high - low) / 2e-3, rel=1e-4, abs=1e-6)
    assert curvature == pytest.approx((2 * middle - low - high) / 1e-6, rel=1e-3, abs=1e-5)


def test_a_named_log_is_the_gaussian_fit_of_the_logs(rng):
    X = rng.uniform(0, 6, (60, 1))
    z = np.sin(X[:, 0]) + 0.2 * rng.normal(size=60)
    named = gp.Flexible("log", varying_noise=False, heavy_tails=False)
    model = gp.GPRegressor(gp.RBF(), likelihood=named, inference="map").fit(X, np.exp(z))
    by_hand = gp.GPRegressor(model.kernel_, noise_var=model.hyperparameters_["noise_var"], inference=None).fit(X, z)
    assert by_hand.log_marginal_likelihood() > gp.GPRegressor(gp.RBF()).fit(X, z).log_marginal_likelihood() - 0.1
    mean, std = by_hand.predict(X, return_std=True)
    np.testing.assert_allclose(model.predict(X), np.exp(mean + std**2 / 2), rtol=1e-6)
    np.testing.assert_allclose(model.predict_interval(X), np.exp(by_hand.predict_interval(X)), rtol=1e-6)
    assert model.log_marginal_likelihood() == pytest.approx(by_hand.log_marginal_likelihood() - z.sum(), abs=1e-6)
    assert model.loo().nlpd == pytest.approx(by_hand.loo().nlpd + z.mean(), abs=1e-6)
    with pytest.raises(gp.InputError, match=r"-1 in row 0.*the log of y"):
        model.update(X[:1], [-1.0])
    with pytest.raises(gp.InputError, match="never negative"):
        model.fit(X, z)
    with pytest.raises(gp.InputError, match="y_var needs likelihood='gaussian'"):
        model.fit(X, np.exp(z), y_var=0.1)
    with pytest.raises(gp.InputError, match="no sites in a Pyro model"):
        gp.pyro_model(gp.RBF(), X, z, likelihood="auto")


def test_quantiles_and_densities_of_a_plain_fit_are_the_normals(rng):
    X, y = rng.uniform(0, 6, (30, 1)), rng.normal(size=30)
    model = gp.GPRegressor(gp.RBF(), inference="map").fit(X, y)
    normal = stats.norm(*model.predict(X, return_std=True))
    np.testing.assert_allclose(model.predict_quantiles(X, [0.1, 0.5]), normal.ppf([[0.1], [0.5]]).T)
    np.testing.assert_allclose(model.log_predictive_density(X, y), normal.logpdf(y))
    for levels in ([], [0.5, 1.0], ["median"]):
        with pytest.raises(gp.InputError, match="quantiles"):
            model.predict_quantiles(X, levels)
