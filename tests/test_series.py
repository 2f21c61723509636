"""The default model of a time series, and its kernels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

import gpframe as gp
from gpframe.choice.series.periods import clear_periods
from gpframe.choice.series.toeplitz import Toeplitz
from gpframe.choice.series.variances import Dense

SEEDED = settings(max_examples=15, deadline=None, derandomize=True)


def dates(count, step="MS", start="2010-01-01", **options):
    return pd.DataFrame({"date": pd.date_range(start, periods=count, freq=step, **options)})


def curve(t):
    return 20 + 0.05 * t + 2 * np.sin(t * np.pi / 6) + np.cos(t * np.pi / 3)


def monthly(count=120, seed=0):
    return curve(np.arange(count)) + 0.3 * np.random.default_rng(seed).normal(size=count)


def error(model, X, truth):
    return np.sqrt(np.mean((model.predict(X) - truth) ** 2))


def is_series(model):
    return any(isinstance(part, gp.TimeSeries) for part in model.kernel_.walk())


AHEAD = curve(np.arange(96, 120))


@pytest.fixture(scope="module")
def model():
    return gp.GPRegressor().fit(dates(96), monthly(96))


# The kernels.


def test_a_damped_trend_is_the_double_integral_of_its_slopes_covariance():
    def slope(s, t):
        return 0.7 / 2.0**2 * np.exp(-abs(s - t) / 2.0)

    expected = integrate.quad(lambda t: integrate.quad(slope, 0, 3.0, args=(t,), points=[t])[0], 0, 1.5)[0]
    assert gp.DampedTrend(2.0, 0.7, origin=-1.0).compute([0.5], [2.0]).item() == pytest.approx(expected)


def test_a_season_is_a_weighted_sum_of_cosines():
    lags, weights = np.linspace(0, 9, 7), np.array([1, 1 / 4, 1 / 9])
    expected = 2 * np.cos(2 * np.pi * lags[:, None] * [1, 2, 3] / 5) @ weights / weights.sum()
    np.testing.assert_allclose(gp.Season(5.0, 2.0, harmonics=3).compute([0.0], lags)[0], expected, atol=1e-12)


@SEEDED
@given(st.integers(0, 10**6))
def test_the_table_of_lags_agrees_with_the_formula(seed):
    rng = np.random.default_rng(seed)
    kernel = gp.TimeSeries([7.0, 30.0], step=0.5, time_scale=6.0, origin=-3.0)
    kernel.set_params(rng.normal(size=kernel.num_params()))
    t = 0.5 * rng.integers(0, 200, 12)
    # One time off the grid sends them all through the formula.
    np.testing.assert_allclose(kernel.compute(t), kernel.compute(np.append(t, 0.123))[:-1, :-1], rtol=1e-9)
    np.testing.assert_allclose(kernel.compute_diag(t), kernel.compute(t).diagonal(), rtol=1e-9)


@pytest.mark.parametrize("kernel", [gp.RandomWalk(0.1), gp.DampedTrend(3.0), gp.TimeSeries([12])])
def test_the_state_space_forms_agree_with_the_formulas(kernel):
    t, new = np.random.default_rng(0).uniform(0, 40, 30), [-90.0, -5.0, 20.0, 55.0]
    exact, filtered = (
        gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=0.1).fit(t[:, None], curve(t))
        for solver in ("exact", "state_space")
    )
    assert filtered.log_marginal_likelihood() == pytest.approx(exact.log_marginal_likelihood(), abs=1e-6)
    np.testing.assert_allclose(*(m.predict(np.c_[new], return_std=True) for m in (exact, filtered)), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"periods": [12, 12]}, "must differ"),
        ({"periods": [12], "harmonics": [1, 2]}, "each period"),
        ({"periods": [0]}, "periods"),
    ],
)
def test_bad_seasons_are_refused(options, words):
    with pytest.raises(gp.InputError, match=words):
        gp.TimeSeries(**options)


def test_a_named_series_needs_one_column():
    with pytest.raises(gp.InputError, match=r"columns=\["):
        gp.GPRegressor(gp.TimeSeries([12])).fit(np.random.default_rng(0).normal(size=(20, 2)), monthly(20))


# The quick fits.


@SEEDED
@given(st.integers(0, 10**6))
def test_the_quick_fits_agree_with_the_density_of_contrasts(seed):
    rng = np.random.default_rng(seed)
    places = rng.permutation(np.r_[0, 1 + rng.choice(38, 30, replace=False), 39])
    kernel = gp.TimeSeries([6.0], step=1.0, time_scale=12.0, origin=-40.0)
    A, n = kernel.matrices(torch.tensor(places[:, None]).double()).numpy(), len(places)
    y, regressor, settings = rng.normal(size=n), rng.normal(size=(n, 1)), np.exp(rng.normal(-2, 1, (2, len(A) + 1)))
    for terms, free in [
        (Dense(A, np.ones(n), np.zeros(n)), np.ones((n, 1))),
        (Toeplitz(kernel.by_lag(40).numpy(), places, regressor), np.c_[np.ones(n), regressor]),
    ]:
        Q, every = linalg.null_space(free.T), np.concatenate([A, np.eye(n)[None]])
        covariances = [Q.T @ np.tensordot(variances, every, 1) @ Q for variances in settings]
        expected = [stats.multivariate_normal(cov=C).logpdf(Q.T @ y) for C in covariances]
        found = [terms.log_likelihood(variances, y) for variances in settings]
        assert found[1] - found[0] == pytest.approx(expected[1] - expected[0], abs=1e-5)
        P, precision = Q @ np.linalg.solve(covariances[0], Q.T), terms.precision(settings[0])
        np.testing.assert_allclose(precision.times(y), P @ y, atol=1e-6)
        np.testing.assert_allclose(precision.diagonal(), P.diagonal(), rtol=1e-6)
        np.testing.assert_allclose(precision.traces(), (every * P).sum((1, 2)), rtol=1e-5)
        np.testing.assert_allclose(terms.times(P @ y) @ Q, every @ P @ y @ Q, atol=1e-6)


@pytest.mark.parametrize("count", [96, 450])
def test_the_quick_fit_ends_at_the_models_own_mode(count):
    fit = gp.GPRegressor(inference="map").fit(dates(count), monthly(count))._fit
    slope = fit.model.at(fit.result.x, gp.Need.CURVATURE).slope()
    assert 0.5 * slope.gradient @ np.linalg.solve(slope.information, slope.gradient) < 0.1


# Dates.


def test_dates_get_a_trend_and_a_yearly_season(model):
    assert error(model, dates(120)[96:], AHEAD) < 0.3
    parts = model.components(dates(96))
    assert list(parts) == ["trend", "short-term memory", "yearly season", "mean"]
    t = np.arange(96)
    assert np.abs(parts["yearly season"][0] - (curve(t) - 20 - 0.05 * t)).max() < 0.5
    assert np.polyfit(t, parts["trend"][0], 1)[0] == pytest.approx(0.05, rel=0.1)


def test_the_summary_says_what_was_chosen_and_gives_no_advice_that_cannot_be_followed(model):
    assert "months as equal steps" in (text := model.summary())
    assert "yearly season" in text
    assert "Consider dropping" not in text


@pytest.mark.parametrize(
    "X", [dates(120, "ME"), dates(120) + pd.Timedelta(days=14), dates(120, start="1850"), dates(120, tz="Asia/Tokyo")]
)
def test_months_are_equal_steps_on_any_day(model, X):
    expected = model.predict(dates(120)[96:], return_std=True)
    np.testing.assert_allclose(gp.GPRegressor().fit(X[:96], monthly(96)).predict(X[96:], True), expected, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_choice_does_not_depend_on_units_or_on_the_order_of_the_rows(model, unit):
    order = np.random.default_rng(0).permutation(96)
    other = gp.GPRegressor().fit(dates(96).iloc[order], unit * monthly(96)[order])
    np.testing.assert_allclose(
        other.predict_interval(dates(120)), unit * np.array(model.predict_interval(dates(120))), 1e-5
    )


def test_what_was_chosen_can_be_fitted_again_and_saved(model, tmp_path):
    expected = model.predict(dates(120), return_std=True)
    again = gp.GPRegressor(model.kernel_, likelihood=model.likelihood_).fit(dates(96), monthly(96))
    np.testing.assert_allclose(again.predict(dates(120), return_std=True), expected, rtol=0.1)
    assert again.kernel_.settings == model.kernel_.settings
    model.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(dates(120), return_std=True), expected)


def test_predictions_are_differentiable_in_time(model):
    day = torch.tensor([[17000.3]], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(model.predict(day).sum(), day)
    assert slope.item() == pytest.approx(
        (model.predict(day + 1e-3) - model.predict(day - 1e-3)).item() / 2e-3, rel=1e-4
    )


def test_seasons_that_the_rows_lack_are_dropped():
    t, rng = np.arange(800), np.random.default_rng(0)
    fitted = gp.GPRegressor().fit(dates(800, "D"), 3 * np.sin(2 * np.pi * t / 365.25) + rng.normal(size=800))
    assert fitted.kernel_.settings.periods == pytest.approx([365.2425])


def test_hours_get_a_daily_and_a_weekly_season_in_spite_of_gaps():
    t, rng = np.arange(1008), np.random.default_rng(0)
    truth, kept = 3 * np.sin(np.pi * t / 12) + 2 * (t % 168 >= 120), (t < 840) & (rng.random(1008) > 0.05)
    fitted = gp.GPRegressor().fit(dates(1008, "h")[kept], (truth + 0.5 * rng.normal(size=1008))[kept])
    assert {"daily season", "weekly season"} < set(fitted.components(dates(2, "h")))
    assert error(fitted, dates(1008, "h")[840:], truth[840:]) < 0.35


def test_irregular_times_are_forecast():
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 1800, 200))
    X, truth = (
        pd.DataFrame({"date": pd.Timestamp("2015") + pd.to_timedelta(days, "D")}),
        np.sin(days / 58.13) + days / 500,
    )
    fitted = gp.GPRegressor().fit(X[:160], truth[:160] + 0.2 * rng.normal(size=160))
    assert error(fitted, X[160:], truth[160:]) < 0.2


def test_swings_that_grow_with_the_level_get_a_transform():
    fitted = gp.GPRegressor().fit(dates(96), np.exp(monthly(96) / 2))
    assert fitted.likelihood_.transform.power <= 0.125


def test_gross_outliers_do_not_spoil_the_forecast():
    y = monthly(96)
    y[[20, 61, 93]] += 12
    robust, plain = (gp.GPRegressor(likelihood=name).fit(dates(96), y) for name in ("auto", "gaussian"))
    assert error(robust, dates(120)[96:], AHEAD) < error(plain, dates(120)[96:], AHEAD) / 2


def test_copied_rows_are_counted_once(model):
    twice = gp.GPRegressor().fit(pd.concat([dates(96)] * 2), np.tile(monthly(96), 2))
    np.testing.assert_allclose(twice.predict(dates(120), True), model.predict(dates(120), True), rtol=1e-6)


def test_intervals_cover_the_future_of_random_walks():
    covered = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = rng.normal(0.2, 1, 48).cumsum() + np.tile([2, 0, -1, -1], 12) + 0.5 * rng.normal(size=48)
        low, high = gp.GPRegressor().fit(dates(40, "QS"), y[:40]).predict_interval(dates(48, "QS")[40:])
        covered.append((low < y[40:]) & (y[40:] < high))
    assert 0.9 < np.mean(covered) < 0.995


def test_counts_follow_their_season():
    rate = np.exp(curve(np.arange(120)) / 3 - 4)
    fitted = gp.GPRegressor(likelihood="negative_binomial").fit(dates(96), np.random.default_rng(0).poisson(rate[:96]))
    assert np.abs(np.log(fitted.predict(dates(120)[96:]) / rate[96:])).mean() < 0.15


@pytest.mark.parametrize("y", [np.ones(30), np.arange(30.0), np.tile([1.0, 5, 2, 7, 3, 3], 5)])
def test_a_series_without_noise_is_continued(y):
    np.testing.assert_allclose(gp.GPRegressor().fit(dates(27), y[:27]).predict(dates(30)[27:]), y[27:], atol=0.05)


def test_mauna_loa_is_covered_ten_years_ahead():
    table = pd.read_csv(Path(__file__).parents[1] / "examples" / "data" / "mauna_loa.csv")
    past, ahead = table[table.year < 1975], table[table.year.between(1975, 1985)]
    fitted = gp.GPRegressor().fit(past[["year"]], past.co2)
    low, high = fitted.predict_interval(ahead[["year"]])
    assert np.mean((low < ahead.co2) & (ahead.co2 < high)) >= 0.9
    assert -fitted.log_predictive_density(ahead[["year"]], ahead.co2).mean() < 1.8


def test_a_solver_that_cannot_take_the_model_says_so():
    fitted = gp.GPRegressor(solver=gp.Features(64), inference="map").fit(dates(30), monthly(30))
    assert "cannot take the time-series model" in fitted.summary()


# Other columns.


@pytest.mark.parametrize("power", [1, 2])
def test_regressors_have_effects_of_their_own(power):
    rng = np.random.default_rng(1)
    X = dates(120).assign(price=rng.uniform(-2, 2, 120), offer=rng.choice(["no", "yes"], 120))
    effect = (X.price**power + 2 * (X.offer == "yes")).to_numpy()
    fitted = gp.GPRegressor().fit(X[:96], (monthly() + effect)[:96])
    assert error(fitted, X[96:], AHEAD + effect[96:]) < 0.5
    assert {"effect of price", "effect of offer", "yearly season"} < set(parts := fitted.components(X))
    assert ("curved effects" in parts) == (power == 2)
    again = gp.GPRegressor(fitted.kernel_, likelihood=fitted.likelihood_).fit(X[:96], (monthly() + effect)[:96])
    assert error(again, X[96:], fitted.predict(X[96:])) < 0.2


def test_records_with_many_rows_a_date_stay_a_table():
    rng = np.random.default_rng(0)
    X = dates(30, "D").sample(150, replace=True, random_state=0).assign(size=rng.uniform(0, 3, 150))
    days = (X.date - X.date.min()).dt.days
    y = np.sin(2 * X["size"] + days / 5) + 0.05 * rng.normal(size=150)
    assert not is_series(gp.GPRegressor().fit(X, y))


# Numbers.


def test_a_count_of_rows_gets_the_season_that_it_shows():
    fitted = gp.GPRegressor().fit(np.arange(96)[:, None], monthly(96))
    assert fitted.kernel_.settings.periods == (12,)
    assert error(fitted, np.arange(96, 120)[:, None], AHEAD) < 0.3


@SEEDED
@given(st.integers(3, 30), st.integers(0, 10**6))
def test_a_whole_period_is_found_on_a_random_walk_and_none_without(period, seed):
    rng, t = np.random.default_rng(seed), np.arange(400)
    walk, pattern = rng.normal(size=400).cumsum(), rng.normal(size=period)
    assert clear_periods(t, walk) == []
    found = clear_periods(t, walk + 3 * (pattern / pattern.std())[t % period] + 3 * np.sin(2 * np.pi * t / period))
    assert max(found) == period


@pytest.mark.parametrize(("x", "noise"), [(np.linspace(0, 6, 60), 0.1), (np.arange(60) / 2, 0.0), (np.arange(60), 0.0)])
def test_ordinary_curves_are_not_taken_for_series(x, noise):
    y = np.sin(x) + noise * np.random.default_rng(0).normal(size=60)
    assert not is_series(gp.GPRegressor().fit(x[:, None], y))


def test_the_structure_is_available_by_name_with_what_the_user_fixes():
    t = np.arange(120)[:, None] / 10
    fitted = gp.GPRegressor("TimeSeries(periods=[1.2], level_var=0.01)", fixed=["level_var"]).fit(t[:96], monthly(96))
    assert fitted.hyperparameters_["level_var"] == 0.01
    assert error(fitted, t[96:], AHEAD) < 0.3
    assert "season of 1.2" in fitted.components(t)


def test_a_cycle_outside_the_calendar_is_carried_on(rng):
    t = np.arange(115)
    y = np.exp(np.sin(2 * np.pi * t / 9.6) + 0.2 * rng.normal(size=115))
    model = gp.GPRegressor().fit(dates(100, "YS", "1900"), y[:100])
    assert "cycle of about 9.6" in model.summary()
    assert np.corrcoef(model.forecast(15)["mean"], y[100:])[0, 1] > 0.8


def test_under_a_transform_the_season_grows_and_the_trend_stays_smooth(rng):
    t = np.arange(120)
    y = np.exp(0.015 * t + 0.3 * np.sin(t * np.pi / 6) + 0.01 * rng.normal(size=120))
    parts = gp.GPRegressor().fit(dates(120), y).components(dates(120))
    assert np.diff(parts["trend"][0][::3]).min() > 0
    assert parts["yearly season"][0][-24:].std() > 3 * parts["yearly season"][0][:24].std()


def test_a_few_rising_months_go_on_rising():
    forecast = gp.GPRegressor().fit(dates(6), [10.1, 11.0, 11.8, 13.1, 14.0, 14.9]).forecast(3)
    np.testing.assert_allclose(forecast["mean"], [16, 17, 18], atol=1)
