import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from support import BASES, any_kernel, differences, kernels, kriging, run_python, table

import gpframe as gp
from gpframe import linalg
from gpframe.data.dataset import Data
from gpframe.model.joint import Model
from gpframe.solvers.base import Need

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("ours", "theirs", "d"),
    [
        (gp.RBF(1.3, 0.7), 0.7 * sk.RBF(1.3), 5),
        *((gp.Matern(nu, [1, 2, 3, 2, 1]), sk.Matern([1, 2, 3, 2, 1], nu=nu), 5) for nu in (0.5, 1.2, 1.5, 2.5)),
        (gp.RationalQuadratic(1.2, alpha=0.6), sk.RationalQuadratic(1.2, 0.6), 2),
        (
            gp.Periodic(0.8, 2.3) * gp.RBF(4) + gp.Linear(),
            sk.ExpSineSquared(0.8, 2.3) * sk.RBF(4) + sk.DotProduct(0, "fixed"),
            1,
        ),
    ],
    ids=str,
)
def test_likelihood_and_predictions_agree_with_scikit_learn(ours, theirs, d, device):
    (X, y), Xq = table(300, d), table(20, d, seed=1)[0]
    X[5] = X[200]
    model = gp.GPRegressor(ours, inference=None, mean="zero", noise_var=0.02, device=device).fit(X, y)
    peer = GaussianProcessRegressor(theirs, alpha=0.02, optimizer=None).fit(X, y)
    assert model.log_marginal_likelihood() == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-8, rel=0)
    for option in ({"return_std": True}, {"return_cov": True}):
        for found, expected in zip(model.predict(Xq, latent=True, **option), peer.predict(Xq, **option), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-8, rtol=0)


@given(any_kernel, st.sampled_from(list(BASES)), st.integers(0, 99))
def test_any_kernel_and_mean_predict_as_universal_kriging_does(kernel, mean, seed):
    (X, y), Xq = table(25, 2, seed), table(6, 2, seed + 1)[0]
    known = np.linspace(0, 0.3, 25)
    model = gp.GPRegressor(kernel, inference=None, mean=mean, noise_var=0.1).fit(X, y + 5, y_var=known)
    expected_mean, expected_cov = kriging(kernel, X, y + 5, 0.1 + known, Xq, BASES[mean])
    found_mean, found_cov = model.predict(Xq, return_cov=True)
    np.testing.assert_allclose(found_mean, expected_mean, atol=1e-6)
    np.testing.assert_allclose(found_cov, expected_cov + (0.1 + known.mean()) * np.eye(6), atol=1e-6, rtol=1e-6)


def test_a_constant_mean_is_the_limit_of_a_wide_constant_kernel():
    X, y = table(40)
    wide = GaussianProcessRegressor(sk.RBF() + sk.ConstantKernel(1e6), alpha=0.1, optimizer=None).fit(X, y)
    model = gp.GPRegressor(gp.RBF(), inference=None, noise_var=0.1).fit(X, y)
    expected = wide.log_marginal_likelihood_value_ + 0.5 * np.log(1e6 / y.var())
    assert model.log_marginal_likelihood() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kernel", kernels(), ids=repr)
def test_every_route_to_the_gradient_matches_finite_differences(kernel, monkeypatch):
    monkeypatch.setattr(linalg, "_TILE_ROWS", 16)
    monkeypatch.setattr(linalg, "_TILE_COLUMNS", 32)
    monkeypatch.setattr(linalg, "_PANEL", 20)
    X, y = table(50)
    X[40] = X[3]
    model = Model.build(kernel, Data.read(X, y, np.linspace(0, 0.1, 50), CPU), gp.Exact(), mean="linear")
    x = model.space.given
    expected = differences(lambda x: model.at(x).value, x)
    for slope in (
        model.at(x).slope(),
        model.at(x, Need.GRADIENT).slope(),
        model.at(x, Need.CURVATURE).slope(),
    ):
        np.testing.assert_allclose(slope.gradient, expected, rtol=1e-5, atol=1e-5)


def test_curvature_is_the_average_information():
    X, y = table(600)
    peer = 0.7 * sk.Matern([1, 2, 3, 2, 1], nu=2.5) + sk.WhiteKernel(0.1)
    K, dK = peer(X, eval_gradient=True)
    moved = np.einsum("ijk,j->ik", dK[..., [1, 2, 3, 4, 5, 0, 6]], np.linalg.solve(K, y))
    kernel, data = gp.Matern(2.5, [1, 2, 3, 2, 1], 0.7), Data.read(X, y, None, CPU)
    model = Model.build(kernel, data, gp.Exact(), mean="zero", noise_var=0.1)
    found = model.at(x := model.space.given, Need.CURVATURE).slope().information - model.space.prior_precision(x)
    np.testing.assert_allclose(found, 0.5 * moved.T @ np.linalg.solve(K, moved), rtol=1e-7, atol=1e-7)


def test_a_fit_too_large_for_memory_is_refused_with_the_way_out():
    x = np.linspace(0, 1, 2_000_000)
    with pytest.raises(gp.TooLargeError, match=r"2,000,000 rows needs [\d,.]+ GiB.*solver='auto'"):
        gp.GPRegressor(solver="exact").fit(x[:, None], x)


PEAK = """
import resource, sys, numpy as np, gpframe as gp
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
rng = np.random.default_rng(0)
X = rng.normal(size=(1_000_000, 2)); y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=len(X))
model = gp.GPRegressor().fit(X[:300], y[:300]); model.predict(X[:50_000], return_std=True)
before = peak(); model.predict(X, return_std=True); print(peak() - before)
X = rng.normal(size=(4000, 40)); y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=4000)
gp.GPRegressor(gp.RBF(), solver="exact").fit(X, y); print(peak() - before)
"""


def test_memory_is_flat_in_queries_and_one_matrix_in_a_fit():
    predicting, fitting = map(int, run_python(PEAK).split())
    assert predicting < 100e6  # The cross-covariance would be 2,400 MB.
    assert fitting < 2.5 * 8 * 4000**2
