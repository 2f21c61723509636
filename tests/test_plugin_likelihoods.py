"""Likelihoods that write only their distribution, against SciPy and against MCMC."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.base import clone
from support import METHODS, SOLVERS, build, differences, manual_plugin, predicted_elsewhere
from test_latent import DENSITIES, latent_draws
from torch.distributions import constraints

import gpframe as gp
from gpframe.likelihoods.logistic import Logistic
from gpframe.plugins.registry import registry
from gpframe.solvers.base import Need

pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")
SOURCE, Gamma = manual_plugin("plugin-likelihoods-and-means", "Gamma")


class Polya(gp.Likelihood):
    size = gp.Hyper(3.0)

    def distribution(self, f):
        return dist.NegativeBinomial(self.size, logits=f - self.size.log())


class Beta(gp.Likelihood):
    precision = gp.Hyper(12.0)

    def distribution(self, f):
        return dist.Beta(self.precision * f.sigmoid(), self.precision * (-f).sigmoid())


class Contaminated(gp.Likelihood):
    """Not log-concave, and with a bounded and a signed hyperparameter."""

    share = gp.Hyper(0.1, constraint=constraints.unit_interval)
    shift = gp.Hyper(1.0, constraint=constraints.real)

    def distribution(self, f):
        members = dist.Normal(torch.stack([f, f + self.shift], -1), f.new_tensor([0.3, 3.0]))
        chances = torch.stack([1 - self.share, self.share]).expand(*f.shape, 2)
        return torch.distributions.MixtureSameFamily(dist.Categorical(chances), members)


class ContaminatedPeer:
    def __init__(self, f):
        self.f, self.parts = f, [(0.9, stats.norm(f, 0.3)), (0.1, stats.norm(f + 1, 3))]

    def cdf(self, y):
        return sum(share * part.cdf(y) for share, part in self.parts)

    def logpdf(self, y):
        return np.log(sum(share * part.pdf(y) for share, part in self.parts))

    def stats(self):
        return self.f + 0.1, 0.9 * 0.09 + 0.1 * 10 - 0.01 + 0 * self.f

    def rvs(self, random_state):
        near, far = (part.rvs(random_state=random_state) for _, part in self.parts)
        return np.where(random_state.random(self.f.shape) < 0.1, far, near)


#: SciPy's distribution of y at f, for each class's default hyperparameters.
PEERS = {
    Gamma: lambda f: stats.gamma(2, scale=np.exp(f) / 2),
    Polya: lambda f: stats.nbinom(3, 3 / (3 + np.exp(f))),
    Beta: lambda f: stats.beta(12 * special.expit(f), 12 * special.expit(-f)),
    Contaminated: ContaminatedPeer,
}
X = np.linspace(-3, 3, 40)[:, None]
OBSERVED = {
    cls: peer(0.5 + np.sin(X[:, 0])).rvs(random_state=np.random.default_rng(1)).astype(float)
    for cls, peer in PEERS.items()
}
Z = np.linspace(-7, 7, 561)[:, None]
WEIGHTS = special.softmax(-0.5 * Z**2)
each_family = pytest.mark.parametrize("cls", PEERS, ids=lambda cls: cls.__name__)

test_conformance = gp.testing.plugin_tests(*PEERS, gp.Gaussian, gp.StudentT, gp.Poisson, Logistic)


def log_density(peer, y):
    return peer.logpmf(y) if hasattr(peer, "logpmf") else peer.logpdf(y)


def bound(likelihood):
    return likelihood.bind(likelihood.flat_params())


def test_the_manuals_gamma_is_short_and_reloads_in_a_new_process(tmp_path):
    assert len(SOURCE.splitlines()) <= 15
    with registry.knowing([Gamma]):
        model = gp.GPRegressor(likelihood="GAMMA").fit(X, OBSERVED[Gamma])
        np.testing.assert_allclose(predicted_elsewhere(model, SOURCE, X, tmp_path), model.predict(X, True), rtol=1e-9)
    assert model.likelihood_.concentration == pytest.approx(model.hyperparameters_["concentration"])
    assert "concentration" in model.summary()


@each_family
def test_moments_quantiles_and_densities_match_scipy(cls):
    model = gp.GPRegressor(gp.RBF(), likelihood=cls(), inference=None).fit(X, OBSERVED[cls])
    rows = np.array([[-1.0], [3.5], [4.0]])
    mean, covariance = model.predict(rows, return_cov=True, latent=True)
    peer = PEERS[cls](mean + Z * np.sqrt(covariance.diagonal()))
    means, variances = peer.stats()
    expected = (WEIGHTS * means).sum(0)
    std = np.sqrt((WEIGHTS * (variances + (means - expected) ** 2)).sum(0))
    np.testing.assert_allclose(model.predict(rows, True), [expected, std], rtol=1e-6)
    for level, end in zip((0.05, 0.95), model.predict_interval(rows, 0.9), strict=True):
        below, up_to = ((WEIGHTS * peer.cdf(y)).sum(0) for y in (end - (cls is Polya), end))
        assert (below - 2e-4 < level).all()
        assert (level < up_to + 2e-4).all()
    root = np.linalg.cholesky(covariance[1:, 1:])
    pair = [PEERS[cls](mean[1 + i] + root[i, 0] * Z + root[i, 1] * Z.T).stats()[0] - expected[1 + i] for i in (0, 1)]
    found = model.predict(rows, return_cov=True)[1]
    np.testing.assert_allclose(
        [found[1, 2], found[0, 0]], [(WEIGHTS * WEIGHTS.T * pair[0] * pair[1]).sum(), std[0] ** 2], rtol=1e-5
    )
    y, latent = OBSERVED[cls][:3], gp.Moments(torch.tensor(mean), torch.tensor(covariance.diagonal()))
    expected = special.logsumexp(log_density(peer, y), 0, WEIGHTS)
    np.testing.assert_allclose(bound(cls()).log_predictive(torch.tensor(y), latent), expected, rtol=1e-5)


@settings(max_examples=15)
@given(st.floats(0.2, 300), st.floats(-3, 14), st.floats(0.01, 1.5), st.floats(0.01, 0.99))
def test_a_mixtures_count_quantile_matches_scipy_at_any_scale(size, f, std, level):
    sizes, means = [size, 2 * size], [f, f + 0.5]
    latent = gp.Moments(torch.tensor(means).double()[:, None], torch.full((2, 1), std**2).double())
    end = float(Polya.quantiles([bound(Polya(one)) for one in sizes], latent, [level]))
    peer = stats.nbinom(sizes, sizes / (sizes + np.exp(means + std * Z)))
    assert (WEIGHTS * peer.cdf(end - 1)).sum() / 2 - 3e-3 < level < (WEIGHTS * peer.cdf(end)).sum() / 2 + 3e-3


@each_family
def test_the_latent_posterior_agrees_with_mcmc(cls, monkeypatch):
    def density(y, f):
        low, middle, high = (log_density(PEERS[cls](f + step), y) for step in (-1e-5, 0, 1e-5))
        return middle, (high - low) / 2e-5

    monkeypatch.setitem(DENSITIES, "plugin", density)
    kernel, rows, y = gp.RBF(1.5), X[::2], OBSERVED[cls][::2]
    model = gp.GPRegressor(kernel, likelihood=cls(), mean="zero", inference=None).fit(rows, y)
    mean, std = model.predict(rows, True, latent=True)
    draws = latent_draws("plugin", kernel.compute(rows), y, chains=100, steps=35, guess=mean)
    assert np.abs((mean - draws.mean(0)) / draws.std(0)).max() < 0.25
    np.testing.assert_allclose(std, draws.std(0), rtol=0.25)


@pytest.mark.parametrize(("cls", "solver"), [*((cls, SOLVERS[0]) for cls in PEERS), *((Beta, s) for s in SOLVERS[1:])])
def test_gradients_match_finite_differences(cls, solver):
    model = build(gp.Matern(), X, OBSERVED[cls], solver, likelihood=cls())
    expected = differences(lambda x: model.at(x).value, x := model.space.typical + 0.1, 1e-3)
    np.testing.assert_allclose(model.at(x, Need.CURVATURE).slope().gradient, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [*({"solver": s} for s in SOLVERS), *({"inference": m} for m in METHODS[1:])], ids=str
)
def test_every_solver_and_method_learns_a_far_concentration_in_any_units(options, rng):
    rows = rng.uniform(-3, 3, (100, 1))
    y = 1e6 * rng.gamma(200, np.exp(np.sin(rows[:, 0])) / 200)
    model = gp.GPRegressor(likelihood=Gamma(), **options).fit(rows, y)
    assert 120 < model.hyperparameters_["concentration"] < 300
    assert 0.88 < model.loo().coverage <= 1


@pytest.mark.parametrize("unit", [1e-7, 1e7])
def test_a_scale_is_found_in_any_units(unit, rng):
    class Logistic(gp.Likelihood):
        scale = gp.Hyper(1.0)

        def distribution(self, f):
            return dist.Logistic(f, self.scale)

    model = gp.GPRegressor(likelihood=Logistic()).fit(X, unit * rng.logistic(np.sin(X[:, 0]), 0.1))
    assert model.likelihood_.scale == pytest.approx(0.1 * unit, rel=0.3)


def test_data_without_noise_is_fitted():
    model = gp.GPRegressor(likelihood=Gamma()).fit(X, y := np.exp(np.sin(X[:, 0])))
    np.testing.assert_allclose(model.predict(X), y, rtol=1e-3)
    assert np.isfinite(model.log_marginal_likelihood())


def test_intervals_and_replicates_mix_over_the_draws(rng):
    model = gp.GPRegressor(likelihood=Gamma(), inference=gp.LaplaceApproximation(12)).fit(X[::4], OBSERVED[Gamma][::4])
    ensemble, rows = model._fit.ensemble, torch.tensor(X[:4:2] - 1)
    ends, total = np.array(model.predict_interval(rows.numpy(), 0.9)), 0
    for member, likelihood in zip(ensemble, ensemble.likelihoods, strict=True):
        f, shape = member.posteriors[0].predict(rows, gp.Uncertainty.VARIANCE), float(likelihood.concentration)
        total += (
            WEIGHTS * stats.gamma.cdf(ends[:, None], shape, scale=np.exp(f.mean.numpy() + Z * f.std.numpy()) / shape)
        ).sum(1)
    np.testing.assert_allclose(total / len(ensemble), [[0.05, 0.05], [0.95, 0.95]], atol=5e-4)
    state = torch.get_rng_state()
    replicates = model.to_arviz().posterior_predictive["y"].values
    assert torch.equal(state, torch.get_rng_state())
    assert replicates.min() > 0
    assert np.median(replicates) == pytest.approx(np.median(OBSERVED[Gamma][::4]), rel=0.5)
    assert all(model.plot(kind).axes for kind in ("fit", "calibration"))


def test_an_interval_is_differentiable_in_the_rows():
    model = gp.GPRegressor(gp.RBF(), likelihood=Gamma(), inference=None).fit(X, OBSERVED[Gamma])
    model.predict_interval(rows := torch.tensor([[3.2]], dtype=torch.float64, requires_grad=True))[1].backward()
    expected = differences(lambda x: model.predict_interval(x[None])[1][0], np.array([3.2]))
    assert float(rows.grad) == pytest.approx(expected[0], abs=1e-3)  # The quadrature leaves out the far tails.


def test_a_distribution_without_moments_has_them_integrated():
    class Ordinal(gp.Likelihood):
        def distribution(self, f):
            return dist.OrderedLogistic(f, f.new_tensor([0.0, 1.0]))

    class Exponentiated(gp.Likelihood):
        def distribution(self, f):
            return dist.TransformedDistribution(dist.Normal(f, 0.5), dist.transforms.ExpTransform())

    class Cauchy(gp.Likelihood):
        def distribution(self, f):
            return dist.Cauchy(f, 0.5)

    latent = gp.Moments(torch.tensor([0.3]).double(), torch.tensor([0.04]).double())
    found = [cls().observe(latent) for cls in (Ordinal, Exponentiated, Cauchy)]
    assert float(found[0].mean) == pytest.approx((WEIGHTS * special.expit(0.3 + 0.2 * Z - [0, 1])).sum(), rel=1e-6)
    expected = stats.lognorm(0.29**0.5, scale=np.exp(0.3)).stats()
    np.testing.assert_allclose([float(found[1].mean), float(found[1].variance)], expected, rtol=1e-5)
    assert (float(found[2].mean), float(found[2].variance)) == (pytest.approx(0.3, abs=1e-3), np.inf)


def test_a_subclass_with_a_new_distribution_inherits_no_closed_form():
    class LogNormal(gp.Gaussian):
        def distribution(self, f):
            return dist.LogNormal(f, self.noise_var.sqrt())

    options, y = {"noise_var": 0.3, "inference": None, "mean": "zero"}, OBSERVED[Gamma]
    model = gp.GPRegressor(gp.RBF(), likelihood=LogNormal(), **options).fit(X, y)
    mean, std = gp.GPRegressor(gp.RBF(), **options).fit(X, np.log(y)).predict(X, True)
    np.testing.assert_allclose(model.predict(X), np.exp(mean + std**2 / 2), rtol=1e-4)


def test_priors_fixed_values_and_nested_parameters_reach_the_likelihood():
    model = gp.GPRegressor(likelihood=Contaminated(), fixed=["shift"], priors={"share": dist.Beta(400.0, 600.0)})
    model = clone(model.set_params(likelihood__shift=-2.0)).fit(X, OBSERVED[Contaminated])
    assert (model.likelihood_.shift, model.likelihood_.share) == (-2, pytest.approx(0.4, abs=0.03))
    fitted = gp.GPRegressor(likelihood=gp.StudentT(5, noise_var=0.25), fixed="noise_var").fit(X, OBSERVED[Gamma])
    assert (fitted.likelihood_.df, fitted.hyperparameters_["noise_var"]) == (5, 0.25)


@pytest.mark.parametrize(("cls", "value"), [(Gamma, -1), (Gamma, 0), (Polya, 0.5), (Beta, 1.5)])
def test_an_impossible_observation_is_named(cls, value):
    with pytest.raises(gp.InputError, match=f"{value} in row 7"):
        gp.GPRegressor(likelihood=cls()).fit(X, np.where(np.arange(40) == 7, value, OBSERVED[cls]))
    assert torch.distributions.Distribution._validate_args


class Unnormalised(dist.Normal):
    def log_prob(self, y):
        return -0.5 * (y - self.loc) ** 2


class Misdrawn(dist.Normal):
    def sample(self, shape=()):
        return super().sample(shape) + 0.5


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"distribution": lambda self, f: dist.Normal(f, f * self.size)}, "any real f"),
        ({"distribution": lambda self, f: dist.Normal(f, self.size).to_event(1)}, "one number for each entry"),
        ({"distribution": lambda self, f: dist.Laplace(f, self.size)}, "no curvature"),
        ({"distribution": lambda self, f: dist.Normal(f - f.mean() / 2, self.size)}, "other rows"),
        ({"distribution": lambda self, f: dist.Normal(f, self.size * torch.ones(f.shape))}, "device"),
        ({"distribution": lambda self, f: dist.Normal(f, self.size.item())}, "finite differences"),
        ({"distribution": lambda self, f: dist.Normal(f, 1.0)}, "size has no effect"),
        ({"distribution": lambda self, f: Unnormalised(f, self.size)}, "integrates to 2.5"),
        ({"distribution": lambda self, f: Misdrawn(f, self.size)}, "do not follow"),
        ({"observe": lambda self, latent: gp.Moments(latent.mean.exp(), latent.variance)}, "observe disagrees"),
        ({"additive": True}, "mean is not f"),
    ],
)
def test_the_kit_names_a_mistake(members, message):
    with pytest.raises(AssertionError, match=message):
        gp.testing.check_likelihood(type("Faulty", (Polya,), members))


@settings(max_examples=20, derandomize=True)
@given(st.sampled_from(list(PEERS)), st.integers(0, 2**31), st.floats(0.002, 0.998))
def test_rows_that_share_a_table_each_get_their_own_quantile(cls, seed, level):
    rng, discrete = np.random.default_rng(seed), cls is Polya
    means, stds = rng.uniform(-1.5, 11 if discrete else 1.5, 12), 0.5 * 0.01 ** rng.random(12)
    latent = gp.Moments(torch.tensor(means)[None], torch.tensor(stds**2)[None])
    ends, peer = cls.quantiles([bound(cls())], latent, [level])[0].numpy(), PEERS[cls](means + stds * Z)
    assert ((WEIGHTS * peer.cdf(ends - discrete)).sum(0) < level + 3e-6).all()
    assert ((WEIGHTS * peer.cdf(ends)).sum(0) > level - 3e-6).all()


def test_a_quantile_stays_within_a_bounded_count():
    class Trials(gp.Likelihood):
        def distribution(self, f):
            return dist.Binomial(45, logits=f)

    means = np.linspace(-8, 8, 33)
    latent = gp.Moments(torch.tensor(means)[None], torch.full((1, 33), 0.09).double())
    below = (WEIGHTS * stats.binom.cdf(np.arange(46)[:, None, None], 45, special.expit(means + 0.3 * Z))).sum(1)
    found = Trials.quantiles([Trials()], latent, [0.05, 0.95])
    np.testing.assert_array_equal(found, [(below < level).sum(0) for level in (0.05, 0.95)])
