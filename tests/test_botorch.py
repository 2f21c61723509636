"""A fit as a BoTorch model: its posterior, its conditioning, and BoTorch's acquisition functions on it."""

import copy
import functools
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelList, ModelListGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from torch.testing import assert_close

import gpframe as gp

pytestmark = pytest.mark.filterwarnings("ignore::gpframe.errors.GPFrameWarning", "ignore:Optimization failed")

BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def points(*shape, seed=1):
    return torch.rand(*shape, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def hill(X):
    return torch.sin(5 * X[..., 0]) - 3 * (X[..., 1] - 0.6) ** 2


def noisy(X, std=0.1):
    return hill(X) + std * torch.randn(len(X), dtype=torch.float64, generator=torch.Generator().manual_seed(2))


class Decay(gp.Mean):
    rate = gp.Hyper(1.0)

    def basis(self, X):
        return (-self.rate * X[..., :1]).exp()


X, MANY = points(25, seed=0), points(120, seed=0)
SKEWED = gp.Unskewed(gp.RBF(ard=True) + gp.Trend(), width=(0.3, 0.0))
FITS = {
    "default": lambda: gp.GPRegressor().fit(X, noisy(X)),
    "noise-free": lambda: gp.GPRegressor().fit(X, hill(X)),
    "log": lambda: gp.GPRegressor(likelihood=gp.Flexible("log")).fit(X, noisy(X).exp()),
    "varying noise": lambda: gp.GPRegressor(gp.Matern(), likelihood=gp.Flexible("log", varying_noise=True)).fit(
        MANY, noisy(MANY, 0.02 + 0.4 * MANY[:, 0]).exp()
    ),
    "slopes": lambda: gp.GPRegressor().fit(X[:8], noisy(X[:8]), dy=torch.func.grad(lambda X: hill(X).sum())(X[:8])),
    "known noise": lambda: gp.GPRegressor(gp.Matern(0.5)).fit(X, noisy(X), y_var=0.02 * X[:, 0]),
    "parts": lambda: gp.GPRegressor(SKEWED * gp.Matern(columns=[1]), mean="linear").fit(X, noisy(X)),
    "learnt mean": lambda: gp.GPRegressor(gp.RationalQuadratic(), mean=Decay()).fit(X, noisy(X)),
    "laplace": lambda: gp.GPRegressor(gp.RBF(), inference="laplace", mean="zero").fit(X, noisy(X)),
    "student_t": lambda: gp.GPRegressor(gp.RBF(), likelihood="student_t", inference="map").fit(X, noisy(X)),
    "state_space": lambda: gp.GPRegressor(gp.Matern(columns=[0]), solver="state_space").fit(X, noisy(X)),
    **{
        solver: lambda solver=solver: gp.GPRegressor(gp.Matern(), solver=solver, inference="map").fit(MANY, noisy(MANY))
        for solver in ("sparse", "features", "neighbors")
    },
}


@functools.cache
def fitted(name):
    return FITS[name]()


def draws(posterior, count=4096):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)(posterior)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 4), st.integers(0, 3), st.floats(0.1, 1.0))
def test_the_posterior_is_that_of_ordinary_kriging_on_all_that_was_seen(batch, q, more, length):
    y, Q, n = noisy(X), points(*batch, q), len(X) - more
    model = gp.GPRegressor(gp.RBF(length_scale=length), noise_var=0.01, inference=None).fit(X[:n], y[:n]).to_botorch()
    posterior = model.condition_on_observations(X[n:], y[n:, None]).posterior(Q)
    assert isinstance(model, Model)
    assert posterior.mean.shape == posterior.variance.shape == (*batch, q, 1)

    def kernel(A, B):
        return torch.exp(-0.5 * (A[..., None, :] - B[..., None, :, :]).square().sum(-1) / length**2)

    system = torch.nn.functional.pad(kernel(X, X) + 0.01 * torch.eye(len(X)).double(), (0, 1, 0, 1), value=1.0)
    system[-1, -1] = 0
    cross = torch.nn.functional.pad(kernel(Q, X), (0, 1), value=1.0)
    weights = cross @ system.inverse()
    assert_close(posterior.mean[..., 0], weights[..., :-1] @ y, rtol=0, atol=1e-6)
    assert_close(posterior.distribution.covariance_matrix, kernel(Q, Q) - weights @ cross.mT, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", FITS)
def test_each_set_of_a_batch_is_predicted_as_the_estimator_predicts_it(name):
    estimator, Q = fitted(name), points(3, 4).requires_grad_()
    model = estimator.to_botorch()
    for noise in [False] if name == "student_t" else [False, True]:
        posterior = model.posterior(Q, observation_noise=noise)
        each = [estimator.predict(own, return_cov=True, latent=not noise) for own in Q]
        mean, covariance = map(torch.stack, zip(*each, strict=True))
        variance, unit = covariance.diagonal(0, 1, 2), float(covariance.detach().max())
        assert_close(posterior.mean[..., 0], mean, rtol=1e-4, atol=1e-6)
        assert_close(posterior.variance[..., 0], variance, rtol=1e-3, atol=1e-4 * unit)
        assert_close(posterior.distribution.covariance_matrix, covariance, rtol=1e-3, atol=1e-4 * unit)
        found, wanted = (
            torch.autograd.grad(a.sum() + b.sum() / unit**0.5, Q)[0]
            for a, b in [(posterior.mean, posterior.variance), (mean, variance)]
        )
        assert_close(found, wanted, rtol=1e-3, atol=1e-3)
        gaps = draws(posterior).detach()[..., 0].movedim(0, -1) - mean.detach()[..., None]
        assert gaps.mean(-1).abs().max() < 0.05 * unit**0.5
        assert_close(gaps @ gaps.mT / gaps.shape[-1], covariance.detach(), rtol=0, atol=0.1 * unit)


def test_samples_have_the_skew_of_the_transform_and_the_tails_of_the_mixture():
    estimator, far, levels = fitted("log"), points(3) + 0.7, [0.02, 0.5, 0.98]
    found = draws(estimator.to_botorch().posterior(far), 2**14)[..., 0].quantile(far.new_tensor(levels), 0).mT
    assert_close(found, estimator.predict_quantiles(far, levels, latent=True), rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["default", "log", "neighbors", "slopes"])
def test_a_baseline_that_the_batch_shares_changes_no_draw_and_no_gradient(name):
    model, baseline, new = fitted(name).to_botorch(), X[:5], points(3, 2).requires_grad_()
    joined = torch.cat([baseline.expand(3, -1, -1), new], 1)
    whole = joined.detach().requires_grad_()  # Here the baseline is a variable too.
    quick, plain = (draws(model.posterior(rows), 32) for rows in (joined, whole))
    assert_close(quick, plain)
    assert model._groups[0].latest, "the baseline was factorised once"
    wanted = torch.autograd.grad(plain.square().sum(), whole)[0]
    assert_close(torch.autograd.grad(quick.square().sum(), new)[0], wanted[:, 5:])
    assert (wanted[:, :5] != 0).all()


@pytest.mark.parametrize("name", ["default", "log", "known noise", "slopes"])
def test_conditioning_agrees_with_an_update_and_neither_changes_the_model(name):
    estimator, Q, new = FITS[name](), points(6), points(3, seed=5)
    model, y = estimator.to_botorch(), hill(new).exp()
    before, after = model.posterior(Q).mean, model.condition_on_observations(new, y[:, None]).posterior(Q)
    mean, std = estimator.update(new, y).predict(Q, return_std=True, latent=True)
    assert_close(after.mean[:, 0], mean, rtol=1e-4, atol=1e-6)
    assert_close(after.variance[:, 0], std**2, rtol=1e-3, atol=0)
    estimator.fit(new, y)
    assert torch.equal(model.posterior(Q).mean, before)
    assert torch.equal(copy.deepcopy(model).posterior(Q).mean, before)


def test_given_noise_takes_the_place_of_the_learnt_noise():
    model, Q = fitted("default").to_botorch(), points(2, 3)
    noise = torch.tensor([[0.5], [1.0], [2.0]], dtype=torch.float64)
    assert_close(model.posterior(Q, observation_noise=noise).variance, model.posterior(Q).variance + noise)
    pinned = model.condition_on_observations(Q[0], noise, noise=0 * noise).posterior(Q[0])
    assert_close(pinned.mean, noise)
    assert pinned.variance.max() < 1e-10


@pytest.mark.parametrize("solver", ["exact", "sparse"])
def test_fantasies_keep_the_mean_and_split_the_variance(solver):
    estimator = gp.GPRegressor(gp.Matern(), inference="map", solver=solver, likelihood=gp.Flexible("log"))
    model, pending, Q = estimator.fit(X, noisy(X).exp()).to_botorch(), points(2, 3), points(2, 3) + 0.05
    fantasies = model.fantasize(pending, SobolQMCNormalSampler(torch.Size([512]), seed=0))
    before, after = model.posterior(Q), fantasies.posterior(Q)
    assert fantasies.batch_shape == (512, 2)
    assert (after.variance.mean(0) < 0.95 * before.variance).all()
    assert_close(after.mean.mean(0), before.mean, rtol=0.005, atol=0)
    assert_close(after.variance.mean(0) + after.mean.var(0), before.variance, rtol=0.05, atol=0)


def test_the_knowledge_gradient_has_the_right_derivatives():
    function = acquisition.qKnowledgeGradient(fitted("log").to_botorch(), 2)
    assert torch.autograd.gradcheck(function, points(2, 3).requires_grad_())


def hypervolume(model, X):
    return qLogNoisyExpectedHypervolumeImprovement(model, [-2.0, 0.0], X)


ACQUISITIONS = {
    "LogEI": (lambda model, X: acquisition.LogExpectedImprovement(model, hill(X).max()), 1),
    "UCB": (lambda model, X: acquisition.UpperConfidenceBound(model, 1.0), 1),
    "qLogEI": (lambda model, X: acquisition.qLogExpectedImprovement(model, hill(X).max()), 2),
    "qLogNEI": (acquisition.qLogNoisyExpectedImprovement, 2),
    "qKG": (lambda model, X: acquisition.qKnowledgeGradient(model, 4), 1),
    "qLogNEHVI": (lambda model, X: hypervolume(ModelList(model, fitted("log").to_botorch()), X), 2),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", ACQUISITIONS)
def test_acquisition_functions_find_the_top_of_the_hill(name, dtype):
    torch.manual_seed(0)
    build, q = ACQUISITIONS[name]
    function = build(fitted("default").to_botorch(), X.to(dtype))
    sequential = name == "qLogNEHVI"  # This puts each point that is found among the pending ones.
    found, value = optimize_acqf(function, BOUNDS.to(dtype), q, 3, 32, options={"maxiter": 30}, sequential=sequential)
    assert found.dtype == value.dtype == dtype
    assert value.isfinite().all()
    assert hill(found).max() > 0.7


def test_a_pending_point_is_not_worth_proposing_again():
    model, best = fitted("default").to_botorch(), torch.tensor([[0.31, 0.6]], dtype=torch.float64)
    free, pending = (acquisition.qLogNoisyExpectedImprovement(model, X, X_pending=own) for own in (None, best))
    assert pending(best) < free(best) - 5


@pytest.mark.parametrize("kind", [ModelList, ModelListGP])
def test_separate_models_are_independent_and_can_be_scalarised(kind):
    models, Q, weights = [fitted(name).to_botorch() for name in ("default", "laplace")], points(4, 1), points(1)[0]
    found = kind(*models).posterior(Q, posterior_transform=ScalarizedPosteriorTransform(weights))
    for moment, power in [("mean", 1), ("variance", 2)]:
        each = torch.cat([getattr(model.posterior(Q), moment) for model in models], -1)
        assert_close(getattr(found, moment)[..., 0], each @ weights**power)


def test_a_few_draws_of_many_points_are_those_of_the_whole_mixture(monkeypatch):
    posterior = fitted("log").to_botorch().posterior(MANY)
    by_their_own_members = draws(posterior, 3)
    monkeypatch.setattr("gpframe.posterior.batched.groups._MANY_ROWS", 1000)
    assert_close(by_their_own_members, draws(posterior, 3))


def test_counts_are_predicted_as_their_mean_and_cannot_be_fantasised(rng):
    estimator = gp.GPRegressor(gp.RBF(), likelihood="poisson").fit(X, rng.poisson((2 + hill(X)).exp()))
    model, Q = estimator.to_botorch(), points(5)
    mean, std = estimator.predict(Q, return_std=True)
    assert_close(model.posterior(Q).mean[:, 0], mean, rtol=1e-5, atol=0)
    assert_close(model.posterior(Q).variance[:, 0], std**2 - mean, rtol=1e-5, atol=0)
    assert_close(model.posterior(Q, observation_noise=True).variance[:, 0], std**2)
    assert_close(draws(model.posterior(Q)).mean(0)[:, 0], mean, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match="X_pending"):
        model.fantasize(Q, SobolQMCNormalSampler(torch.Size([2])))


def test_categories_are_given_as_indicators():
    table = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0.5, "b", "a")})
    estimator = gp.GPRegressor().fit(table, noisy(X))
    model = estimator.to_botorch()
    assert model.train_inputs[0][0].tolist() == [X[0, 0], X[0, 1] <= 0.5, X[0, 1] > 0.5, 0]
    np.testing.assert_allclose(model.posterior(model.train_inputs[0]).mean[:, 0], estimator.predict(table))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.posterior(points(2)[:, :1]), "number of columns"),
        (lambda model: model.posterior(points(1)[0]), "shaped"),
        (lambda model: model.posterior(points(2).numpy()), "floating-point tensor"),
        (lambda model: model.posterior(points(2) * np.nan), "NaN in row 0"),
        (lambda model: model.posterior(points(2), output_indices=[1]), "from 0 to 0"),
        (lambda model: model.posterior(points(2), observation_noise=-torch.ones(2, 1)), "observation_noise has -1"),
        (lambda model: model.posterior(points(2), observation_noise=torch.ones(3, 1)), "observation_noise must be"),
        (lambda model: model.condition_on_observations(points(2), torch.ones(2)), "Y must be"),
        (lambda model: model.condition_on_observations(points(2), -torch.ones(2, 1)), "rules out"),
        (lambda model: model.condition_on_observations(points(3, 2), torch.ones(4, 2, 1)), "broadcast"),
        (lambda model: model.posterior(points(30_000)).rsample(), "30,000 rows jointly"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted("log").to_botorch())


def test_it_needs_a_fit_and_the_extra(monkeypatch):
    with pytest.raises(NotFittedError):
        gp.GPRegressor().to_botorch()
    monkeypatch.setitem(sys.modules, "botorch", None)
    with pytest.raises(ImportError, match="pip install botorch"):
        fitted("default").to_botorch()
