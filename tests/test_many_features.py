"""The features solver on over 4,000 rows: sums in float32, outlying rows, and the sketch of the variance."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import any_kernel, differences, rmse, table

import gpframe as gp
from gpframe.solvers.base import Uncertainty
from gpframe.solvers.fourier import Fourier
from gpframe.solvers.single import lower_gram


def posterior_of(model):
    return model._fit.ensemble.members[0].posteriors[0]


def gram_of(Phi, C, count=4):
    return lower_gram(zip(Phi.float().chunk(count), C.chunk(count), strict=True), count)


@pytest.mark.parametrize(("length", "noise"), [(1.0, 0.1), (50.0, 1e-4)], ids=["plain", "stiff"])
def test_sums_in_float32_give_the_ridge_solution(length, noise):
    X, y = table(2000, 5)
    Phi = torch.tensor(gp.RandomFeatures(gp.RBF(length), 300).fit_transform(X)).float().double() / noise
    target = torch.tensor(y)[:, None] / noise
    gram = gram_of(Phi, target).tril().numpy()
    found = np.linalg.solve(gram[:-1, :-1] + np.tril(gram[:-1, :-1], -1).T + np.eye(300), gram[-1, :-1])
    expected = np.linalg.lstsq(np.vstack([Phi, np.eye(300)]), np.append(target, np.zeros(300)))[0]
    assert rmse(noise * Phi.numpy() @ found, noise * Phi.numpy() @ expected) < 1e-4


def test_sums_that_float32_would_swamp_are_refused(rng):
    Phi = torch.tensor(rng.normal(size=(2000, 150)) @ rng.normal(size=(150, 300)))
    assert gram_of(1e-2 * Phi, Phi[:, :1]) is not None
    assert gram_of(1e2 * Phi, Phi[:, :1]) is None


@pytest.mark.parametrize(("noise", "scale", "single"), [(0.1, 1, True), (1e-6, 1, False), (0.1, 1e30, False)])
def test_a_fit_takes_float32_only_where_it_changes_nothing(noise, scale, single, rng):
    X = rng.uniform(-2, 2, (4500, 2))
    y = scale * (np.sin(X).prod(1) + noise * rng.normal(size=len(X)))
    options = {"inference": None, "noise_var": (scale * noise) ** 2}
    exact, quick = (
        gp.GPRegressor(gp.RBF(1.5, scale**2), solver=solver, **options).fit(X, y)
        for solver in (gp.Features(512), gp.Features(512).for_values())
    )
    assert (posterior_of(exact).inner.sums.single, posterior_of(quick).inner.sums.single) == (False, single)
    np.testing.assert_allclose(quick.predict(X[:200]), exact.predict(X[:200]), atol=1e-3 * scale * noise)
    assert quick.log_marginal_likelihood() == pytest.approx(exact.log_marginal_likelihood(), abs=0.05)


@given(any_kernel, st.sampled_from([99, 100]), st.sampled_from([(), (3,)]))
def test_a_product_with_weights_equals_that_of_the_features(kernel, count, columns):
    X = torch.tensor(table(20, 2)[0])
    kernel = gp.RandomFeatures(kernel, 4 * count + count % 2).fit(X)._basis.kernel
    basis = Fourier(kernel, X[:1], 4 * count + count % 2, 0)
    weights = torch.tensor(np.random.default_rng(0).normal(size=(basis.size, *columns)))
    torch.testing.assert_close(basis.times(weights)(X), basis(X) @ weights)


def test_rare_rows_that_a_sample_misses_are_still_predicted(rng):
    """A hundred far places hold four rows each, so most are in no sample of a few hundred."""
    places, levels = rng.normal(0, 8, (100, 6)), rng.normal(size=100)
    common = rng.normal(0, 0.3, (20_000, 6))
    X, y = np.vstack([common, places.repeat(4, 0)]), np.append(common[:, 0], levels.repeat(4))
    model = gp.GPRegressor(gp.RBF(2), solver=gp.Features(1024).for_values(), inference=None, noise_var=0.01)
    mean, std = model.fit(X, y + 0.1 * rng.normal(size=len(y))).predict(places, return_std=True, latent=True)
    assert rmse(mean, levels) < 0.07  # The mean of four rows is off by 0.05.
    assert np.mean(np.abs(mean - levels) < 2 * std) > 0.88
    far = model.predict(places + 100, return_std=True, latent=True)
    assert np.ptp(far[0]) < 1e-6
    assert (far[1] >= 1).all()


@pytest.fixture(scope="module")
def fitted():
    X, y = table(5000, 5)
    y = y + 0.2 * np.random.default_rng(1).normal(size=len(y))
    return gp.GPRegressor(2 * gp.Matern() + gp.Linear(), solver=gp.Features(640), inference="map").fit(X, y)


@pytest.fixture(scope="module")
def queries():
    """From the middle of the data to far outside it."""
    return table(400, 5, seed=1)[0] * np.linspace(0.2, 1.6, 400)[:, None] ** 3


def test_every_way_of_asking_gives_one_answer(fitted, queries):
    mean, covariance = fitted.predict(queries, return_cov=True, latent=True)
    np.testing.assert_allclose(fitted.predict(queries), mean, atol=1e-9)
    np.testing.assert_allclose(fitted.predict(queries, True, latent=True), [mean, covariance.diagonal() ** 0.5], 1e-7)
    np.testing.assert_allclose([fitted.predict(row[None])[0] for row in queries[::20]], mean[::20], atol=1e-9)
    np.testing.assert_allclose(sum(part for part, _ in fitted.components(queries).values()), mean, atol=1e-7)


def test_the_sketch_is_close_to_the_variance_of_an_observation(fitted, queries):
    posterior, noise = posterior_of(fitted), fitted.hyperparameters_["noise_var"]
    rows = torch.tensor(np.vstack([table(400, 5, seed=2)[0], queries]))
    exact, rough = (one.predict(rows, Uncertainty.VARIANCE) for one in (posterior, posterior.beside_noise()))
    errors = ((rough.variance + noise) / (exact.variance + noise)).sqrt().numpy() - 1
    torch.testing.assert_close(rough.mean, exact.mean)
    assert 1e-4 < rmse(errors[:400], 0) < 0.012
    assert np.abs(errors).max() < 0.15


def test_the_mean_is_differentiable_in_and_beyond_the_data(fitted, queries):
    rows = torch.tensor(queries[::40], requires_grad=True)
    fitted.predict(rows).sum().backward()
    expected = differences(lambda flat: fitted.predict(flat.reshape(-1, 5)).sum(), queries[::40].ravel(), 1e-6)
    np.testing.assert_allclose(rows.grad.ravel(), expected, atol=1e-5)


def test_copies_predict_the_same(fitted, queries, tmp_path):
    expected = fitted.predict(queries, return_std=True)
    fitted.save(tmp_path / "model.gpf")
    for copy in (gp.load(tmp_path / "model.gpf"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_allclose(copy.predict(queries, return_std=True), expected, atol=1e-9)
