import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats
from support import table, wave

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.model.joint import Model

X, Y = wave(25)


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture(scope="module")
def laplace():
    """The mean and standard deviation of each site, by the estimator's own route."""
    samples = gp.GPRegressor(gp.RBF(), inference="laplace").fit(X, Y).samples_
    return {f"log_{name}": (np.log(draws).mean(), np.log(draws).std()) for name, draws in samples.items()}


def train(model, guide, steps=250, loss=None):
    optimizer = pyro.optim.ClippedAdam({"lr": 0.15, "lrd": 0.03 ** (1 / steps), "betas": (0.8, 0.95)})
    engine = SVI(model, guide, optimizer, loss or Trace_ELBO())
    for _ in range(steps):
        engine.step()
    return guide


@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
def test_the_pyro_model_and_the_log_joint_agree(mean):
    rows, y = table(20, 2)
    kernel = gp.Scale(gp.RBF(ard=True)) + gp.Linear(label="type")
    options = {"priors": {"rbf.length_scale": dist.Gamma(2.0, 1.0), "log_noise_var": dist.Normal(-2.0, 1.0)}}
    options |= {"mean": mean, "fixed": ["rbf.scale"]}
    trace = poutine.trace(gp.pyro_model(kernel, rows, y, **options)).get_trace()
    assert trace.stochastic_nodes == [
        "log_rbf.length_scale",
        "log_rbf.signal_var",
        "log_type.signal_var",
        "log_noise_var",
    ]
    x = np.hstack([trace.nodes[name]["value"].detach() for name in trace.stochastic_nodes])
    model = Model.build(kernel, Data.read(rows, y, None, torch.device("cpu")), gp.Exact(), **options)
    assert trace.log_prob_sum().item() == pytest.approx(model.at(x).value, abs=1e-9)


def test_the_marginal_is_a_multivariate_normal_with_two_true_derivatives():
    rows, y = (torch.tensor(a, requires_grad=True) for a in table(6, 2))
    kernel = gp.sample_kernel(gp.Matern(ard=True), rows.detach()).kernel
    logs, known = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in ([0.1, 0.5, -0.2], [0.1] * 6))

    def density(logs, rows, y, known):
        # The noise depends on a kernel parameter, which must not be counted twice.
        return gp.Marginal(gp.SampledKernel(kernel, logs), rows, logs[2].exp(), y_var=known, loc=0.5).log_prob(y)

    K = gp.Matern(2.5, np.exp([0.1, 0.5]), np.exp(-0.2)).compute(rows.detach().numpy()) + (0.1 + np.exp(-0.2)) * np.eye(
        6
    )
    assert density(logs, rows, y, known).item() == pytest.approx(
        stats.multivariate_normal.logpdf(y.detach() - 0.5, cov=K)
    )
    assert torch.autograd.gradcheck(density, (logs, rows, y, known))
    assert torch.autograd.gradgradcheck(density, (logs, rows, y, known), fast_mode=True)
    plain, graphed = (torch.autograd.grad(density(logs, rows, y, known), logs, create_graph=g) for g in (False, True))
    torch.testing.assert_close(plain, graphed)


def test_stock_map_and_laplace_guides_agree_with_ours(laplace):
    model = gp.pyro_model(gp.RBF(), X, Y)
    point = train(model, autoguide.AutoDelta(model)).median()
    normal = train(model, autoguide.AutoLaplaceApproximation(model)).laplace_approximation().get_posterior()
    means, stds = np.array(list(laplace.values())).T
    np.testing.assert_allclose([point[name].item() for name in laplace], means, atol=0.03)
    np.testing.assert_allclose(normal.stddev.detach(), stds, rtol=0.05)


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_stock_variational_guides_find_the_posterior(kind, laplace):
    model = gp.pyro_model(gp.RBF(), X, Y)
    draws = Predictive(model, guide=train(model, kind(model)), num_samples=50, parallel=True)()
    for name, (mean, std) in laplace.items():
        assert draws[name].mean().item() == pytest.approx(mean, abs=std)


def test_stock_mcmc_finds_the_posterior(laplace):
    mcmc = MCMC(NUTS(gp.pyro_model(gp.RBF(), X, Y), max_tree_depth=4), 80, 50, disable_progbar=True)
    mcmc.run()
    for name, (mean, std) in laplace.items():
        assert mcmc.get_samples()[name].mean().item() == pytest.approx(mean, abs=std)


def test_a_failed_factorisation_is_a_divergence_to_stock_samplers():
    def potential(z):
        kernel = gp.SampledKernel(gp.sample_kernel(gp.RBF(), X).kernel, z["logs"])
        return -gp.Marginal(kernel, X, 0.1).log_prob(Y)

    _, energy = pyro.ops.integrator.potential_grad(potential, {"logs": torch.tensor([0, 800.0], dtype=torch.float64)})
    assert energy.isnan()


def test_stock_nuts_goes_on_after_a_factorisation_fails_inside_a_site():
    resolved = gp.sample_kernel(gp.RBF(), X).kernel

    def model():
        logs = pyro.sample("logs", dist.Normal(torch.zeros(2, dtype=torch.float64), 1.0).to_event(1))
        kernel = gp.SampledKernel(resolved, logs)
        pyro.sample("y", gp.Marginal(kernel, X, 0.1), obs=torch.as_tensor(Y))

    # A step this long overflows the covariance every time.
    sampler = NUTS(model, step_size=1e3, adapt_step_size=False, adapt_mass_matrix=False)
    mcmc = MCMC(sampler, 4, 0, initial_params={"logs": torch.tensor([0, -3.0]).double()}, disable_progbar=True)
    mcmc.run()
    assert mcmc.get_samples()["logs"].tolist() == [[0, -3]] * 4


@pytest.mark.parametrize("particles", [2, 3])
def test_vectorised_particles_each_get_their_own_density(particles):
    model = gp.pyro_model(gp.RBF(ard=True), *table(10, 2))
    with pyro.plate("particles", particles):
        together = poutine.trace(model).get_trace()
    together.compute_log_prob()
    for i in range(particles):
        values = {name: together.nodes[name]["value"][i] for name in together.stochastic_nodes}
        alone = poutine.trace(poutine.condition(model, values)).get_trace().log_prob_sum()
        torch.testing.assert_close(sum(together.nodes[name]["log_prob"][i] for name in [*values, "y"]), alone)


def test_prior_predictive_draws_have_the_kernel_as_their_covariance():
    kernel, x = gp.RBF(2.0, 3.0), [0.0, 1.0, 5.0]
    model = gp.pyro_model(
        kernel, x, [0, 1, 2], mean="zero", fixed=["length_scale", "signal_var", "noise_var"], noise_var=0.5
    )
    draws = Predictive(poutine.uncondition(model), num_samples=1500, parallel=True)()["y"]
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 3).T), kernel.compute(x) + 0.5 * np.eye(3), atol=0.35)


def test_series_in_a_plate_share_a_learnt_prior():
    ys = torch.tensor(np.stack([Y, -2 * Y]))

    def model():
        centre = pyro.sample("centre", dist.Normal(torch.zeros((), dtype=torch.float64), 2))
        with pyro.plate("series", 2):
            kernel = gp.sample_kernel("RBF", X, priors={"log_length_scale": dist.Normal(centre, 0.5)}, prefix="own.")
            pyro.sample("y", gp.Marginal(kernel, X, 0.01), obs=ys)
        return kernel

    found = train(model, autoguide.AutoDelta(model), 150).median()
    assert found["centre"].item() == pytest.approx(found["log_own.length_scale"].sum().item() * 4 / 8.25, abs=0.02)
    assert found["log_own.signal_var"][1] > found["log_own.signal_var"][0] + 0.5
    kernel = poutine.condition(model, found)()
    torch.testing.assert_close(kernel.compute(X)[:, 0, 0], kernel["signal_var"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gp.Marginal(gp.RBF(), X, torch.ones(25)), "y_var"),
        (lambda: gp.Marginal(gp.RBF(), X, 0.1).log_prob(torch.ones(25, 1)), "last axis"),
        (lambda: gp.Marginal(gp.RBF(), X, 0.1, mean="constant").sample(), "flat prior"),
        (lambda: gp.sample_kernel(gp.RBF(), torch.ones(3, requires_grad=True)), "must be data"),
        (lambda: gp.pyro_model(gp.RBF(), X, Y, {"period": dist.Gamma(1.0, 1.0)}), "'period'.*length_scale"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(mistake, message):
    with pytest.raises(gp.InputError, match=message):
        mistake()
