"""Hand-written Pyro models: tensors as arguments, latent values, other constraints, and prediction from draws."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats
from support import BASES, build, kriging, rmse, table
from torch.distributions import constraints

import gpframe as gp

X, Y = table(12, 2)
NEW = table(3, 2, seed=1)[0]


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


def train(model, guide, steps):
    optimizer = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.05 ** (1 / steps), "betas": (0.8, 0.95)})
    engine = SVI(model, guide, optimizer, Trace_ELBO())
    for _ in range(steps):
        engine.step()
    return guide


def script(new=None, solver="exact"):
    length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
    lengths = pyro.sample("lengths", dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
    kernel = gp.Matern(length_scale=length) + pyro.sample("size", dist.HalfNormal(1.0)) * gp.RBF(lengths)
    marginal = gp.Marginal(kernel, X, pyro.sample("noise", dist.LogNormal(-2.0, 1.0)), solver=solver)
    pyro.sample("y", marginal, obs=torch.tensor(Y))
    if new is not None:
        pyro.deterministic("mean", marginal.condition(Y).predict(new)[0], event_dim=1)


def kriged(draws, i):
    length, lengths, size, noise = (
        draws[n][i].double().squeeze().numpy() for n in ("length", "lengths", "size", "noise")
    )
    return kriging(gp.Matern(2.5, length) + float(size) * gp.RBF(lengths), X, Y, noise, NEW, BASES["zero"])


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("solver", ["exact", gp.Neighbors(10)], ids=str)
def test_predictive_runs_each_draw_through_a_kernel_of_tensors(solver, parallel):
    guide = autoguide.AutoNormal(script, init_scale=1.0)
    sites = ["length", "lengths", "size", "noise", "mean"]
    draws = Predictive(script, guide=guide, num_samples=4, parallel=parallel, return_sites=sites)(NEW, solver)
    np.testing.assert_allclose(draws["mean"].reshape(4, 3), [kriged(draws, i)[0] for i in range(4)], atol=1e-6)


def test_prediction_from_draws_is_the_mixture_of_their_conditionals():
    mcmc = MCMC(NUTS(script, max_tree_depth=2), 6, 6, disable_progbar=True)
    mcmc.run()
    means, covariances = map(np.array, zip(*(kriged(mcmc.get_samples(), i) for i in range(6)), strict=True))
    std = np.sqrt(means.var(0) + covariances.diagonal(0, 1, 2).mean(0))
    assert means.var(0).min() > 0
    np.testing.assert_allclose(gp.predict_from_draws(script, mcmc.get_samples(), NEW), [means.mean(0), std], atol=1e-6)
    with pytest.raises(gp.InputError, match=r"no draws of the sites \['noise'\]"):
        gp.predict_from_draws(script, {k: v for k, v in mcmc.get_samples().items() if k != "noise"}, NEW)
    with pytest.raises(gp.InputError, match="Unknown site"):
        gp.predict_from_draws(script, mcmc.get_samples(), NEW, site="f")


def test_vectorised_particles_are_not_taken_for_columns():
    def model(**options):
        with pyro.plate("particles", 2):
            return gp.Marginal(gp.RBF(torch.tensor([1.0, 3.0]), **options), X, 0.1).log_prob(Y)

    def expected(length):
        return stats.multivariate_normal.logpdf(Y, cov=gp.RBF(length).compute(X) + 0.1 * np.eye(12))

    np.testing.assert_allclose(model(ard=False), [expected(1.0), expected(3.0)])
    np.testing.assert_allclose(model(ard=True), expected([1.0, 3.0]))
    with pytest.raises(gp.InputError, match="ard=True or ard=False"):
        model()
    # Predictive pads each draw with an axis of size 1 for each plate of the model.
    padded = gp.RBF(torch.tensor([[1.0, 3.0]]), torch.ones(1))
    np.testing.assert_allclose(gp.Marginal(padded, X, 0.1).log_prob(Y), expected([1.0, 3.0]))
    with pytest.raises(gp.InputError, match="single number"):
        gp.RBF(signal_var=torch.ones(2))


@pytest.mark.parametrize("solver", ["exact", gp.Neighbors(4), gp.Sparse(5), gp.Features(16)], ids=str)
@pytest.mark.parametrize("logs", [[800, 0, 0], [-800, 0, 0], [0, 800, 0], [0, 0, 800], [np.nan, 0, 0], [0, 709.7, 0]])
def test_an_overflow_is_a_divergence(solver, logs):
    def potential(z):
        length, signal, noise = z["logs"].exp()
        return -gp.Marginal(2.0 * gp.Matern(2.5, length, signal), X, noise, solver=solver).log_prob(Y)

    assert pyro.ops.integrator.potential_grad(potential, {"logs": torch.tensor(logs, dtype=torch.float64)})[1].isnan()


def test_a_mistake_is_not_a_divergence():
    for length, y, message in [(-1.0, Y, "length_scale must be positive"), (1.0, Y * np.nan, "y has NaN in row 0")]:
        with pytest.raises(gp.InputError, match=message):
            pyro.ops.integrator.potential_grad(
                lambda z, y=y: gp.Marginal(gp.RBF(z["length"]), X, 0.1).log_prob(y), {"length": torch.tensor(length)}
            )


def test_latent_values_have_the_kernel_as_their_covariance_and_true_gradients():
    kernel, x = gp.RBF(2.0, 3.0), [0.0, 0.0, 1.0, 5.0]
    draws = Predictive(lambda: gp.sample_latent("f", kernel, x), num_samples=20_000, parallel=True)()
    np.testing.assert_allclose(np.cov(draws["f"].T), kernel.compute(x), atol=0.1)
    np.testing.assert_allclose(np.cov(draws["f_white"].T), np.eye(4), atol=0.04)
    fixed = poutine.condition(
        lambda length: gp.sample_latent("f", gp.Matern(2.5, length), X), {"f_white": torch.tensor(Y)}
    )
    assert torch.autograd.gradcheck(fixed, torch.tensor(1.3, dtype=torch.float64, requires_grad=True))


def test_latent_values_fit_counts_and_predict_at_new_rows():
    x = np.linspace(-3, 3, 30)
    counts = torch.tensor(np.random.default_rng(0).poisson(30 * np.exp(np.sin(x))))

    def model():
        f = gp.sample_latent("f", gp.RBF(pyro.sample("length", dist.LogNormal(0.3, 0.3))), x)
        pyro.sample("counts", dist.Poisson(30 * f.exp()).to_event(1), obs=counts)

    guide = train(model, autoguide.AutoDelta(model), 150)
    mean, std = gp.predict_from_draws(model, guide, [*(x[:-1] + 0.1), 50.0], num_samples=1)
    assert rmse(mean[:-1], np.sin(x[:-1] + 0.1)) < 0.12
    assert std[:-1].max() < 0.01
    assert std[-1].item() == pytest.approx(1)


def test_conditioning_on_latent_values_interpolates_them():
    centre, covariance = kriging(gp.Matern(), X, Y, 0.0, NEW, BASES["zero"])
    found = gp.condition_latent(gp.Matern(), X, Y).predict(NEW)
    np.testing.assert_allclose(found, [centre, np.sqrt(covariance.diagonal())], atol=1e-5)


def test_the_pyro_model_draws_new_values_and_observations():
    fitted = gp.GPRegressor(gp.RBF(), inference="map").fit(X, Y)
    samples = {f"log_{name}": torch.tensor(np.log(v)).expand(300) for name, v in fitted.hyperparameters_.items()}
    draws = Predictive(gp.pyro_model(gp.RBF(), X, Y), samples, parallel=True)(NEW)
    mean, std = fitted.predict(NEW, return_std=True)
    np.testing.assert_allclose((draws["y_new"].mean(0).numpy() - mean) / std, 0, atol=0.2)
    np.testing.assert_allclose(draws["y_new"].std(0), std, rtol=0.15)
    noise = (draws["y_new"] - draws["f_new"]).var().item()
    assert noise == pytest.approx(fitted.hyperparameters_["noise_var"], rel=0.15)


class Mixed(gp.Kernel):
    """It has a hyperparameter of every constraint."""

    location = gp.Hyper(0.0, "location")
    share = gp.Hyper(0.3, constraint=constraints.unit_interval)
    weights = gp.Hyper([[1.0, 0.2], [0.5, -1.0]], constraint=constraints.real)
    signal_var = gp.Hyper(1.0, "variance")

    def covariance(self, X1, X2):
        a, b = ((X - self.location) @ self.weights / 1000 for X in (X1, X2))
        return self.signal_var * (self.share + a @ b.mT)


FAR = 1e6 + 1000 * X


@pytest.mark.parametrize("priors", [{}, {"share": dist.Beta(2.0, 3.0), "location": dist.Uniform(9e5, 11e5)}])
def test_other_hyperparameters_are_sampled_in_the_users_units(priors):
    trace = poutine.trace(gp.pyro_model(Mixed(), FAR, Y, priors)).get_trace()
    assert trace.stochastic_nodes == ["location", "share", "weights", "log_signal_var", "log_noise_var"]
    location, share, weights, *logs = (trace.nodes[name]["value"].numpy() for name in trace.stochastic_nodes)
    centre, scale = FAR[:, 0].mean(), FAR[:, 0].std()
    x = np.hstack([(location - centre) / scale, np.log(share / (1 - share)), weights.ravel(), *logs])
    expected = build(Mixed(), FAR, Y, priors=priors).at(x).value - np.log(scale * share * (1 - share))
    assert trace.log_prob_sum().item() == pytest.approx(expected, abs=1e-6)


def test_a_location_has_its_columns_scale_and_guides_start_there():
    def model():
        kernel = gp.sample_kernel(Mixed(), FAR, Y, prefix="k.")
        pyro.sample("y", gp.Marginal(kernel, FAR, 0.1), obs=torch.tensor(Y))
        return kernel

    with pyro.plate("particles", 2):
        trace = poutine.trace(model).get_trace()
    site, column = trace.nodes["k.location"], FAR[:, 0]
    np.testing.assert_allclose(
        site["fn"].log_prob(site["value"]), stats.norm.logpdf(site["value"], column.mean(), column.std())
    )
    torch.testing.assert_close(trace.nodes["_RETURN"]["value"]["weights"], trace.nodes["k.weights"]["value"])
    for guide in (autoguide.AutoNormal(model, init_loc_fn=autoguide.init_to_feasible), autoguide.AutoDelta(model)):
        moved = abs(train(model, guide, 5).median()["k.location"] - column.mean())
        assert 1 < moved < 3 * column.std()


def test_length_scales_that_the_regressor_ties_are_tied_in_the_pyro_model():
    rows = table(15, 10)[0]
    rows /= rows.std(0)
    y = np.sin(rows.sum(1) / 3)
    fitted = gp.GPRegressor(gp.RBF(ard=True), inference="map").fit(rows, y)
    logs = {f"log_{name}": torch.tensor(np.log(v), requires_grad=True) for name, v in fitted.hyperparameters_.items()}
    assert logs["log_length_scale"].std() < 0.1
    poutine.trace(
        poutine.condition(gp.pyro_model(gp.RBF(ard=True), rows, y), logs)
    ).get_trace().log_prob_sum().backward()
    assert max(value.grad.abs().max() for value in logs.values()) < 0.2


def test_a_tensor_that_sample_kernel_would_drop_is_refused():
    length = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(gp.InputError, match="List them in fixed"):
        gp.sample_kernel(gp.RBF(length), X)
    (gradient,) = torch.autograd.grad(
        gp.sample_kernel(gp.RBF(length), X, fixed=["length_scale"])["length_scale"], length
    )
    assert gradient.item() == pytest.approx(1)


class Decay(gp.Mean):
    rate = gp.Hyper(1.0)

    def basis(self, X):
        return (-self.rate * X[..., :1]).exp()


class Gamma(gp.Likelihood):
    concentration = gp.Hyper(2.0)

    def distribution(self, f):
        return dist.Gamma(self.concentration, self.concentration / f.exp())


@pytest.mark.parametrize("solver", [gp.Exact(), gp.Neighbors(4), gp.Sparse(6), gp.Features(16)], ids=str)
def test_a_plugin_mean_takes_tensors_and_has_true_gradients(solver):
    def marginal(rate, length):
        return gp.Marginal(gp.Matern(2.5, length), X, 0.1, mean=Decay(rate), solver=solver)

    inputs = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (0.7, 1.3)]
    assert torch.autograd.gradcheck(lambda *v: marginal(*v).log_prob(Y), inputs)
    if solver == "exact":
        assert torch.autograd.gradgradcheck(lambda *v: marginal(*v).log_prob(Y), inputs)
        assert torch.autograd.gradcheck(lambda *v: marginal(*v).condition(Y).predict(NEW), inputs)
        centre, _ = kriging(gp.Matern(2.5, 1.3), X, Y, 0.1, NEW, lambda X: np.exp(X[:, :1] * [0, -0.7]))
        np.testing.assert_allclose(marginal(*inputs).condition(Y).predict(NEW)[0].detach(), centre)


def test_the_pyro_model_with_a_plugin_mean_is_the_log_joint():
    with pyro.plate("particles", 2):
        trace = poutine.trace(gp.pyro_model(gp.RBF(), X, Y, mean=Decay())).get_trace()
    trace.compute_log_prob()
    assert trace.stochastic_nodes == ["log_length_scale", "log_signal_var", "log_rate", "log_noise_var"]
    points = np.array([trace.nodes[name]["value"] for name in trace.stochastic_nodes]).T
    found = sum(trace.nodes[name]["log_prob"] for name in [*trace.stochastic_nodes, "y"])
    np.testing.assert_allclose(found, [build(gp.RBF(), X, Y, mean=Decay()).at(x).value for x in points])


def test_the_pyro_model_with_a_plugin_likelihood_has_the_regressors_posterior():
    x = np.linspace(0, 4, 25)[:, None]
    y = np.random.default_rng(0).gamma(30, np.exp(2 * np.exp(-x[:, 0]) + 0.3 * np.sin(3 * x[:, 0])) / 30)
    options = {"mean": Decay(), "likelihood": Gamma()}
    fitted = gp.GPRegressor(gp.RBF(), inference="map", **options).fit(x, y)
    values = {f"log_{name}": torch.tensor(np.log(v)) for name, v in fitted.hyperparameters_.items()}
    model = gp.pyro_model(gp.RBF(), x, y, **options)
    assert set(poutine.trace(model).get_trace().stochastic_nodes) == {*values, "f_white"}

    def log_joint(z):
        return poutine.trace(poutine.condition(model, {**values, "f_white": z})).get_trace().log_prob_sum()

    # The mode of the latent values is found by a stock optimiser.
    optimizer = torch.optim.LBFGS(
        [z := torch.zeros(25, dtype=torch.float64, requires_grad=True)], max_iter=100, line_search_fn="strong_wolfe"
    )
    optimizer.step(lambda: (optimizer.zero_grad(), (loss := -log_joint(z)).backward(), loss)[-1])
    samples = {name: value.detach().expand(200, *value.shape) for name, value in {**values, "f_white": z}.items()}
    mean, _ = gp.predict_from_draws(model, samples, x[::4] + 0.05, num_samples=1)
    np.testing.assert_allclose(mean.exp(), fitted.predict(x[::4] + 0.05), rtol=0.03)
    np.testing.assert_allclose(
        Predictive(model, samples, parallel=True)(x[::4] + 0.05)["y_new"].mean(0), mean.exp(), rtol=0.06
    )
    with pytest.raises(gp.InputError, match="neighbors solver cannot be used"):
        gp.pyro_model(gp.RBF(), x, y, likelihood=Gamma(), solver="neighbors")
