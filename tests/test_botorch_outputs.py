"""A fit of several outputs as a BoTorch model."""

import copy
import functools

import numpy as np
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

import gpframe as gp

pytestmark = pytest.mark.filterwarnings("ignore::gpframe.errors.GPFrameWarning", "ignore:Optimization failed")

RNG = np.random.default_rng(0)
X, Q, NEW = (torch.tensor(RNG.uniform(size=shape)) for shape in [(40, 2), (2, 3, 2), (3, 2)])
NOISE = torch.tensor(RNG.normal(size=(40, 3)))


def outputs(X, noise=0.0):
    """The first and the last are related, with scales 1,000-fold apart. The middle one is not."""
    hill, noise = torch.sin(5 * X[..., 0]) - 3 * (X[..., 1] - 0.6) ** 2, noise * torch.ones(3)
    each = hill, torch.cos(9 * X[..., 1] + 4 * X[..., 0]), -hill + 0.2 * X[..., 1]
    return (torch.stack(each, -1) + 0.1 * noise) * torch.tensor([1.0, 1.0, 1000.0])


FULL = outputs(X, NOISE)
GAPS = FULL.index_put((torch.arange(15), torch.tensor(2)), X.new_tensor(np.nan))
FITS = {
    "complete": lambda: gp.GPRegressor().fit(X, FULL),
    "gaps": lambda: gp.GPRegressor().fit(X, GAPS),
    "shared noise": lambda: gp.GPRegressor().fit(X, outputs(X, 2 * NOISE[:, [0, 1, 0]] + 0.5 * NOISE)),
    "log, complete": lambda: gp.GPRegressor(likelihood=gp.Flexible("log")).fit(X, (FULL / FULL.std(0)).exp()),
    # Here the first output is predicted by a fit of its own, and only helps the last.
    "log": lambda: gp.GPRegressor(gp.Matern(), likelihood=gp.Flexible("log")).fit(X, (GAPS / GAPS[20:].std(0)).exp()),
}


@functools.cache
def fitted(name):
    estimator = FITS[name]()
    assert abs(estimator.output_correlation_[0, 2]) > 0.5
    return estimator


@pytest.mark.parametrize("name", FITS)
def test_outputs_are_predicted_and_drawn_as_the_estimator_does(name):
    estimator = fitted(name)
    for noise in (True, False):
        posterior = estimator.to_botorch().posterior(Q, observation_noise=noise)
        mean, std = estimator.predict(Q.flatten(0, 1), return_std=True, latent=not noise)
        assert_close(posterior.mean.flatten(0, 1), mean, rtol=1e-4, atol=0)
        assert_close(posterior.variance.flatten(0, 1), std**2, rtol=1e-3, atol=0)
        covariance = posterior.distribution.covariance_matrix[0]
        units = torch.outer(*[covariance.diagonal().sqrt()] * 2)
        own = SobolQMCNormalSampler(torch.Size([8192]), seed=0)(posterior)[:, 0].flatten(1)
        assert_close(own.mT.cov() / units, covariance / units, rtol=0, atol=0.05)
    assert_close(estimator.sample(Q[0], 20_000).flatten(1).mT.cov() / units, covariance / units, rtol=0, atol=0.05)
    assert name == "log" or (covariance / units)[0, 2].abs() > 0.3


@pytest.mark.parametrize("name", FITS)
def test_conditioning_on_all_outputs_or_on_one_agrees_with_an_update(name):
    model = fitted(name).to_botorch()
    Y = 1.1 * model.posterior(NEW).mean
    for seen in ([0, 1, 2], [2, 0]):
        found = model.subset_output(seen).condition_on_observations(NEW, Y[:, seen]).posterior(Q[0])
        given = torch.full_like(Y, np.nan).index_copy(1, torch.tensor(seen), Y[:, seen])
        mean, std = copy.deepcopy(fitted(name)).update(NEW, given).predict(Q[0], return_std=True, latent=True)
        assert_close(found.mean, mean[:, seen], rtol=1e-4, atol=0)
        assert_close(found.variance, std[:, seen] ** 2, rtol=1e-3, atol=0)


def test_outputs_can_be_picked_and_summed():
    estimator, weights = fitted("gaps"), torch.tensor([1.0, 0.0, 0.001], dtype=torch.float64)
    whole = (model := estimator.to_botorch()).posterior(Q)
    assert_close(model.posterior(Q, output_indices=[2, 1]).variance, whole.variance[..., [2, 1]])
    assert_close(estimator.outputs_[2].to_botorch().posterior(Q).mean, whole.mean[..., 2:])
    summed = model.posterior(Q, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert_close(summed.variance[0, :, 0], (estimator.sample(Q[0], 20_000) @ weights).var(0), rtol=0.1, atol=0)
    function = qKnowledgeGradient(model, 2, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert torch.autograd.gradcheck(function, Q[:1].clone().requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_hypervolume_of_coupled_outputs_is_optimised(dtype):
    torch.manual_seed(0)
    model, bounds = fitted("complete").to_botorch().subset_output([0, 2]), torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    function = qLogNoisyExpectedHypervolumeImprovement(model, [-3.0, -2000.0], X.to(dtype))
    found, value = optimize_acqf(function, bounds.to(dtype), 1, 3, 32, options={"maxiter": 20})
    assert value.isfinite()
    assert function(found) > function(X[:10, None].to(dtype)).max()
