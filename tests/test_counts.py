"""The negative binomial, exposure, and the warning that Poisson counts are overdispersed."""

import io
import warnings

import mpmath
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import gpframe as gp
from gpframe.cli.main import main

test_conformance = gp.testing.plugin_tests(gp.NegativeBinomial)


def draw(rows, level, dispersion, seed=0, exposure=1.0, amplitude=1.0):
    """X, counts and the true log rate."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 6, (rows, 1))
    f = np.log(level) + amplitude * np.sin(2 * X[:, 0])
    factor = rng.gamma(1 / dispersion, dispersion, rows) if dispersion else 1
    return X, rng.poisson(exposure * np.exp(f) * factor).astype(float), f


def counts_model(likelihood="negative_binomial", **options):
    return gp.GPRegressor(gp.Matern(), likelihood=likelihood, **{"inference": "map", **options})


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def bound(dispersion):
    return gp.NegativeBinomial().bind(tensor([dispersion]).log()) if dispersion else gp.Poisson()


def peer(dispersion, f):
    return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * np.exp(f))) if dispersion else stats.poisson(np.exp(f))


def averaged(function, mean, std, y):
    """Over a normal f, by scipy's adaptive rule, with breaks at every scale around the likelihood's peak."""
    breaks = (np.log(y + 0.5) - mean + np.outer([-1, 1], 3.0 ** np.arange(-8, 2)).ravel()) / std
    points = np.append(breaks[np.abs(breaks) < 8], 0)
    return integrate.quad_vec(
        lambda z: function(mean + std * z) * np.exp(-z * z / 2), -8, 8, 1e-14, 1e-6, points=points
    )[0] / np.sqrt(2 * np.pi)


YEARS = np.exp(np.random.default_rng(1).uniform(-2, 4, 150))
X, CLAIMS, LOG_RATE = draw(150, 2.0, 0.2, exposure=YEARS)


@pytest.fixture(scope="module")
def model():
    return counts_model().fit(X, CLAIMS, exposure=YEARS)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.floats(-30, 5), st.floats(-5, 18), st.floats(-1, 1))
def test_the_density_and_its_gradient_match_mpmath_from_poisson_to_very_overdispersed(log_dispersion, f, miss):
    y = round(np.exp(f + miss))

    def exact(log_dispersion):
        r, mean = mpmath.exp(-log_dispersion), mpmath.exp(f)
        return mpmath.log(mpmath.binomial(y + r - 1, y) * (mean / (mean + r)) ** y * (r / (mean + r)) ** r)

    params = tensor([log_dispersion]).requires_grad_()
    found = gp.NegativeBinomial().bind(params).log_prob(tensor(y), tensor(f))
    with mpmath.workdps(50):
        expected = [float(exact(mpmath.mpf(log_dispersion))), float(mpmath.diff(exact, log_dispersion))]
    np.testing.assert_allclose([found.item(), torch.autograd.grad(found, params)[0].item()], expected, 1e-8, 1e-5)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([0, 1e-5, 0.05, 1, 20]), st.floats(-4, 15), st.floats(0.01, 2), st.floats(0.005, 0.995))
def test_a_predicted_quantile_and_its_probability_match_scipy(dispersion, mean, std, level):
    likelihood, latent = bound(dispersion), gp.Moments(tensor([mean]), tensor([std**2]))
    y = likelihood.quantiles([likelihood], gp.Moments(latent.mean[None], latent.variance[None]), [level]).item()

    def both(f):
        return np.array([(one := peer(dispersion, f)).cdf(y), one.pmf(y)])

    up_to, at = averaged(both, mean, std, y)
    assert up_to - at - 2e-5 < level < up_to + 2e-5
    assert likelihood.log_predictive(tensor([y]), latent).item() == pytest.approx(np.log(at), abs=1e-4)


def test_a_mixtures_quantiles_match_scipy():
    rng, (z, weights) = np.random.default_rng(0), special.roots_hermitenorm(60)
    dispersions, means, levels = rng.lognormal(-1, 1, 64), rng.normal(8, 0.5, 64), [0.025, 0.5, 0.975]
    latent = gp.Moments(tensor(means)[:, None], torch.full((64, 1), 0.01).double())
    found = gp.NegativeBinomial.quantiles([bound(one) for one in dispersions], latent, levels)
    members = stats.nbinom(1 / dispersions, 1 / (1 + dispersions * np.exp(means + 0.1 * z[:, None])))
    reached = [weights @ members.cdf(y.item()).mean(1) / weights.sum() for y in found]
    np.testing.assert_allclose(reached, levels, atol=1e-3)


@pytest.mark.parametrize("dispersion", [0, 0.5])
def test_far_out_predictions_are_finite_and_ordered(dispersion):
    latent = gp.Moments(tensor([[-800, -40, 0, 0, 60, 800]]), tensor([[1, 0, 0, 900, 4, 1]]))
    found = bound(dispersion).quantiles([bound(dispersion)], latent, [1e-6, 0.5, 0.975])
    assert found.isfinite().all()
    assert (found.diff(dim=0) >= 0).all()
    assert not found[:, :2].any()
    assert found[2, 3].log().item() == pytest.approx(30 * 1.96, rel=0.01)


@pytest.mark.parametrize(("level", "dispersion"), [(1, 2), (5, 0.3), (30, 10), (1e7, 1e-4), (1e7, 1)])
def test_the_dispersion_is_learnt_and_the_intervals_are_honest(level, dispersion):
    X, y, _ = draw(2300, level, dispersion)
    fitted = counts_model().fit(X[:300], y[:300])
    assert fitted.likelihood_.dispersion == pytest.approx(dispersion, rel=0.35)
    low, high = fitted.predict_interval(X[300:])
    assert 0.93 < np.mean((low <= y[300:]) & (y[300:] <= high)) < 0.99


@pytest.mark.parametrize("level", [3, 1e7])
def test_on_poisson_counts_little_is_lost(level):
    X, y, _ = draw(700, level, 0)
    ours, poisson = (
        counts_model(name).fit(X[:200], y[:200]).log_predictive_density(X[200:], y[200:]).mean()
        for name in ("negative_binomial", "poisson")
    )
    assert ours > poisson - 0.02


def test_a_short_length_scale_does_not_stand_in_for_the_dispersion():
    assert min(counts_model().fit(*draw(30, 50, 1, seed)[:2]).likelihood_.dispersion for seed in range(6)) > 0.3


def test_with_a_constant_kernel_the_rate_is_the_total_count_over_the_total_exposure():
    fitted = gp.GPRegressor(gp.Constant(), likelihood="poisson", inference=None).fit(X, CLAIMS, exposure=YEARS)
    assert fitted.predict(X[:1])[0] == pytest.approx(CLAIMS.sum() / YEARS.sum(), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [{"solver": name} for name in ("exact", "sparse", "features", "neighbors")] + [{"inference": "auto"}],
    ids=str,
)
def test_the_rate_is_recovered_from_uneven_exposure(options):
    fitted = counts_model(**options).fit(X, CLAIMS, exposure=YEARS)
    assert np.std(errors := fitted.predict(X, latent=True) - LOG_RATE) < 0.2
    assert abs(errors.mean()) < 0.12
    assert 0.92 < fitted.loo().coverage < 0.995


@pytest.mark.parametrize("unit", [1e-9, 365.25])
def test_the_unit_of_exposure_does_not_matter(model, unit):
    other = counts_model().fit(X, CLAIMS, exposure=unit * YEARS)
    assert other.hyperparameters_ == pytest.approx(model.hyperparameters_, rel=1e-5)
    np.testing.assert_allclose(
        other.predict(X, True, exposure=unit * YEARS), model.predict(X, True, exposure=YEARS), 1e-5
    )


def test_predictions_at_an_exposure_match_scipy(model):
    (mean,), (std,) = model.predict(X[:1], True, latent=True)
    z, weights = special.roots_hermitenorm(40)
    counts, weights = peer(model.likelihood_.dispersion, np.log(30) + mean + std * z), weights / weights.sum()
    expected = weights @ counts.mean()
    spread = np.sqrt(weights @ counts.moment(2) - expected**2)
    np.testing.assert_allclose(model.predict(X[:1], True, exposure=30), [[expected], [spread]])
    assert model.predict(X[:1])[0] == pytest.approx(expected / 30)
    assert model.predict(X[:1], latent=True, exposure=30)[0] == pytest.approx(mean + np.log(30))
    assert model.log_predictive_density(X[:1], [40], exposure=30)[0] == pytest.approx(np.log(weights @ counts.pmf(40)))
    below = counts.cdf(np.arange(2000)[:, None]) @ weights
    np.testing.assert_array_equal(
        np.ravel(model.predict_interval(X[:1], exposure=30)), below.searchsorted([0.025, 0.975])
    )
    errors = CLAIMS - YEARS * model.predict(X)
    assert model.score(X, CLAIMS, exposure=YEARS) == pytest.approx(1 - np.mean(errors**2) / CLAIMS.var())


def test_a_row_with_a_missing_cell_keeps_its_exposure():
    table = np.column_stack([X, X + np.random.default_rng(0).normal(size=X.shape)])
    table[::7, 0] = np.nan
    fitted = gp.GPRegressor(gp.Matern(ard=True), likelihood="negative_binomial", inference="map")
    fitted.fit(table, CLAIMS, exposure=YEARS)
    rows, years = table[:9], YEARS[:9]
    np.testing.assert_allclose(fitted.predict(rows, exposure=years), years * fitted.predict(rows))
    together = fitted.predict_quantiles(rows, [0.9], exposure=years)
    alone = [fitted.predict_quantiles(rows[[i]], [0.9], exposure=years[i])[0] for i in range(9)]
    np.testing.assert_allclose(together, alone, 0.1, 1)


def test_update_and_leave_one_out_agree_with_fresh_fits(model):
    def conditioned(rows):
        fresh = gp.GPRegressor(model.kernel_, likelihood=model.likelihood_, inference=None)
        return fresh.fit(X[rows], CLAIMS[rows], exposure=YEARS[rows])

    grown = conditioned(slice(100)).update(X[100:], CLAIMS[100:], exposure=YEARS[100:])
    np.testing.assert_allclose(grown.predict(X), model.predict(X), rtol=0.01)
    others, left_out = conditioned(slice(1, None)), model.loo()
    assert left_out.mean[0] == pytest.approx(others.predict(X[:1], exposure=YEARS[:1])[0], rel=0.02)
    density = others.log_predictive_density(X[:1], CLAIMS[:1], exposure=YEARS[:1])
    assert left_out.log_density[0] == pytest.approx(density[0], abs=0.02)


def test_rows_fitted_without_exposure_had_one_unit_each():
    plain, ones = (counts_model().fit(X[:50], CLAIMS[:50], exposure=exposure) for exposure in (None, 1))
    for fitted in (plain, ones):
        fitted.update(X[50:], CLAIMS[50:], exposure=YEARS[50:])
    np.testing.assert_allclose(plain.predict(X), ones.predict(X), rtol=1e-6)


def test_a_file_keeps_the_exposure(model, tmp_path):
    model.save(tmp_path / "model.gpf")
    loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_allclose(loaded.loo().log_density, model.loo().log_density, rtol=1e-6)
    np.testing.assert_allclose(loaded.predict(X, exposure=YEARS), model.predict(X, exposure=YEARS))


def test_arviz_replicates_follow_the_exposure():
    fitted = counts_model(inference=gp.LaplaceApproximation(draws=20)).fit(X[:40], CLAIMS[:40], exposure=YEARS[:40])
    tree = fitted.to_arviz()
    np.testing.assert_allclose(tree["constant_data"]["exposure"], YEARS[:40])
    assert tree["posterior_predictive"]["y"].sum("row").mean() == pytest.approx(CLAIMS[:40].sum(), rel=0.3)


def test_plots_show_rates_and_judge_counts_at_their_exposure(model):
    axes = model.plot("fit", X[:9], CLAIMS[:9], exposure=YEARS[:9]).axes[0]
    assert "per unit of exposure" in axes.get_ylabel()
    for dots, rows in zip(axes.collections[-2:], (slice(None), slice(9)), strict=True):
        np.testing.assert_allclose(dots.get_offsets()[:, 1], (CLAIMS / YEARS)[rows])
    curve = model.plot("calibration", X, CLAIMS, exposure=YEARS).axes[0].lines[-1]
    assert 0.92 < curve.get_ydata()[-1] < 0.995


def test_the_pyro_model_observes_counts_at_their_exposure():
    pyro.set_rng_seed(0)
    program = gp.pyro_model(gp.RBF(), X[:20], CLAIMS[:20], likelihood="poisson", exposure=YEARS[:20])
    trace = pyro.poutine.trace(program).get_trace(X[:20], 1e6)
    expected = stats.poisson.logpmf(CLAIMS[:20], YEARS[:20] * trace.nodes["f"]["value"].exp().numpy()).sum()
    assert trace.nodes["y"]["fn"].log_prob(tensor(CLAIMS[:20])).item() == pytest.approx(expected)
    np.testing.assert_allclose(trace.nodes["y_new"]["value"], 1e6 * trace.nodes["f_new"]["value"].exp(), 0.05, 100)


def test_the_command_line_reads_exposure_from_a_column(model, tmp_path, capsys):
    data, new, out = (str(tmp_path / name) for name in ("claims.csv", "new.csv", "model.gpf"))
    frame = pd.DataFrame({"x": X[:, 0], "years": YEARS, "claims": CLAIMS})
    frame.to_csv(data, index=False)
    frame[["x"]].to_csv(new, index=False)
    fit = ["fit", data, "--target", "claims", "--out", out, "--exposure", "years", "--kernel", "Matern"]
    assert main([*fit, "--likelihood", "negative_binomial", "--inference", "map"]) == 0
    for path, exposure in ((data, YEARS), (new, None)):
        capsys.readouterr()
        assert main(["predict", out, path]) == 0
        printed = capsys.readouterr()
        means = pd.read_csv(io.StringIO(printed.out))["mean"]
        np.testing.assert_allclose(means, model.predict(X, exposure=exposure), rtol=1e-4)
        assert ("per unit of exposure" in printed.err) == (exposure is None)
    frame.assign(years=np.where(np.arange(150) == 3, 0, YEARS)).to_csv(data, index=False)
    assert main([*fit, "--likelihood", "poisson"]) == 1
    assert "line 5, column 'years'" in capsys.readouterr().err


class Amounts(gp.Likelihood):
    concentration = gp.Hyper(2.0)
    log_link = True

    def distribution(self, f):
        return torch.distributions.Gamma(self.concentration, self.concentration / f.exp())


def test_a_plugin_opts_in_to_exposure():
    amounts = np.random.default_rng(0).gamma(20, YEARS * np.exp(LOG_RATE) / 20)
    fitted = counts_model(Amounts()).fit(X, amounts, exposure=YEARS)
    assert np.abs(fitted.predict(X, latent=True) - LOG_RATE).mean() < 0.08


def test_the_kit_catches_a_false_claim_of_a_log_link():
    class Softplus(Amounts):
        log_link = True

        def distribution(self, f):
            return super().distribution(f.exp().log1p().log())

    with pytest.raises(AssertionError, match="log link"):
        gp.testing.check_likelihood(Softplus)


@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf])
def test_a_bad_exposure_is_named(model, bad):
    exposure = np.where(np.arange(150) == 7, bad, YEARS)
    for call in (counts_model().fit, model.update, model.log_predictive_density):
        with pytest.raises(gp.InputError, match=r"exposure has .* in row 7"):
            call(X, CLAIMS, exposure=exposure)
    with pytest.raises(gp.InputError, match=r"exposure has .* in row 7"):
        model.predict(X, exposure=exposure)


def test_exposure_is_refused_where_it_has_no_meaning_and_required_with_counts(model):
    with pytest.raises(gp.InputError, match="150 rows but exposure has 149"):
        counts_model().fit(X, CLAIMS, exposure=YEARS[1:])
    for estimator in (gp.GPRegressor(), counts_model("student_t")):
        with pytest.raises(gp.InputError, match="takes no exposure.*negative_binomial"):
            estimator.fit(X, CLAIMS, exposure=YEARS)
    for call in (model.update, model.score, model.log_predictive_density, lambda X, y: model.plot("fit", X, y)):
        with pytest.raises(gp.InputError, match="fitted with exposure"):
            call(X, CLAIMS)


@pytest.mark.parametrize(
    ("rows", "level", "dispersion", "amplitude"),
    [(200, 10, 0.1, 1), (200, 1, 1, 1), (60, 1000, 0.1, 1), (60, 1000, 0.5, 0)],
    ids=["in the residuals", "small counts", "in the length scale", "no signal"],
)
def test_poisson_warns_of_overdispersion(rows, level, dispersion, amplitude):
    with pytest.warns(gp.GPFrameWarning, match="overdispersed.*negative_binomial"):
        fitted = counts_model("poisson").fit(*draw(rows, level, dispersion, amplitude=amplitude)[:2])
    assert "negative_binomial" in str(fitted.summary())


def test_poisson_warns_where_evenly_spaced_rows_let_the_kernel_imitate_noise_exactly():
    with pytest.warns(gp.GPFrameWarning, match="overdispersed"):
        counts_model("poisson").fit(np.arange(40.0)[:, None], np.random.default_rng(0).lognormal(6, 0.5, 40).round())


@pytest.mark.parametrize("level", [0.3, 10, 1e5])
def test_poisson_does_not_warn_of_poisson_counts(level):
    with warnings.catch_warnings(action="error"):
        for seed, rows in enumerate([12, 30, 80, 150]):
            X, y, _ = draw(rows, level, 0, seed, YEARS[:rows])
            counts_model("poisson").fit(X, y, exposure=YEARS[:rows])


@pytest.mark.parametrize("dispersion", [0, 0.3])
def test_count_quantiles_under_draws_are_exact(dispersion, rng):
    (z, weights), levels = special.roots_hermitenorm(80), [0.025, 0.5, 0.975]
    means = np.linspace(-3, 5, 30) + 0.1 * rng.normal(size=(16, 1))
    latent = gp.Moments(tensor(means), torch.full((16, 30), 0.01).double())
    found = bound(dispersion).quantiles([bound(dispersion)] * 16, latent, levels).numpy()
    members = peer(dispersion, means + 0.1 * z[:, None, None])
    for level, ends in zip(levels, found, strict=True):
        below, up_to = (weights @ members.cdf(y).mean(1) / weights.sum() for y in (ends - 1, ends))
        assert ((below < level) & (level <= up_to)).all()
