import io
import shlex
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from support import ROOT

import gpframe as gp
from gpframe.cli.main import main
from gpframe.data.layout import Layout
from gpframe.data.timeline import Timeline
from gpframe.estimators.regressor import GPRegressor

RNG = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "date": pd.date_range("2019-01-31", periods=54, freq="ME"),
        "price": RNG.uniform(2, 4, 54).round(2),
        "promo": RNG.choice(["no", "=yes"], 54),
    }
)
SALES["sales"] = (
    100 + 10 * np.sin(np.arange(54) * np.pi / 6) - 5 * SALES.price + 8 * (SALES.promo == "=yes") + RNG.normal(0, 1, 54)
).round(2)
PAST, AHEAD, INPUTS = SALES[:48], SALES[48:], ["date", "price", "promo"]
KERNEL = "Matern(ard=True)"


def fitted(columns=("date",), rows=PAST, **options):
    return gp.GPRegressor(**{"kernel_choice": KERNEL} | options).fit(rows[list(columns)], rows.sales)


def following(times, count):
    return Timeline.read(*Layout.parse(pd.DataFrame({"t": times}), allow_nan=True)).following(count)


MONTHLY = ["MS", "ME", "QS", "QE", "QS-NOV", "YS", "YE-JUN", "2MS", "BMS", "BME", "WOM-3FRI"]
OTHERS = ["W-WED", "4W", "30D", "D", "2D", "B", "bh", "6h", "h", "30min", "250ms"]


@pytest.mark.parametrize("frequency", MONTHLY + OTHERS)
@settings(max_examples=15)
@given(
    start=st.dates(pd.Timestamp("1960").date(), pd.Timestamp("2030").date()),
    zone=st.sampled_from([None, "America/New_York", "Australia/Sydney"]),
    gaps=st.sets(st.integers(0, 43), max_size=5),
)
def test_the_next_times_are_those_of_pandas_despite_gaps_repeats_and_any_order(frequency, start, zone, gaps):
    times = pd.date_range(start, periods=60, freq=frequency, tz=zone)
    rows = np.random.default_rng(0).permutation([*set(range(45)) - gaps, 44, 44])
    assert list(following(times[rows], 15)) == list(times[45:])


def dates(*texts, zone=None):
    return pd.DatetimeIndex(texts, tz=zone)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.date_range("2020", periods=13, freq="MS") + pd.Timedelta(days=14), dates("2021-02-15", "2021-03-15")),
        (dates("2020-10-30", "2020-11-30", "2020-12-30", "2021-01-30"), dates("2021-02-28", "2021-03-30")),
        (dates("2020-01-01", None, "2020-02-01"), dates("2020-03-01", "2020-04-01")),
        (
            pd.date_range("2021-03-26", "2021-03-28 00:00", freq="h", tz="Europe/Paris"),
            dates("2021-03-28 01:00", "2021-03-28 03:00", zone="Europe/Paris"),
        ),
        (
            pd.date_range("2021-10-20", "2021-10-30", tz="Europe/Paris"),
            dates("2021-10-31", "2021-11-01", zone="Europe/Paris"),
        ),
        (
            pd.date_range("2020", "2021-05", freq="MS", tz="Europe/Paris").astype(str),
            dates("2021-06-01", "2021-07-01", zone="Europe/Paris"),
        ),
        (pd.bdate_range("2021-01-04", "2021-02-06", freq="C", weekmask="1111110"), dates("2021-02-08", "2021-02-09")),
        (dates("2020-01-01", "2020-01-08", "2020-01-19", "2020-02-05"), dates("2020-02-16", "2020-02-27")),
        (pd.period_range("2010Q1", "2012Q4", freq="Q-MAR"), pd.period_range("2013Q1", "2013Q2", freq="Q-MAR")),
        (pd.to_timedelta([0, 1, 2, 5], "h"), pd.to_timedelta([6, 7], "h")),
        ((2000 + (np.arange(36) + 0.5) / 12).round(4), [2003.0417, 2003.125]),
        (np.arange(0, 1, 0.1), [1.0, 1.1]),
        ([1990, 1995, 2000, 2010], [2015, 2020]),
    ],
)
def test_each_kind_of_time_column_continues_in_its_own_kind(times, expected):
    assert list(following(times, 2)) == list(expected)


def test_a_forecast_is_the_prediction_at_the_next_times():
    model = fitted()
    table, (mean, std) = model.forecast(6, level=0.8), model.predict(AHEAD[["date"]], return_std=True)
    assert list(table.columns) == ["mean", "std", "lower", "upper"]
    assert (table.index.name, list(table.index)) == ("date", list(AHEAD.date))
    np.testing.assert_allclose(table.T, [mean, std, *model.predict_interval(AHEAD[["date"]], 0.8)])


@pytest.mark.parametrize(
    "times", [pd.date_range("2021-03-01", periods=30, tz="Europe/Paris"), pd.period_range("2010", periods=30, freq="M")]
)
def test_a_forecast_follows_an_update_and_survives_a_file(times, tmp_path, rng):
    X, y = pd.DataFrame({"t": times}), rng.normal(size=30)
    model = gp.GPRegressor(gp.Matern()).fit(X[:20], y[:20]).update(X[20:25], y[20:25])
    model.save(tmp_path / "m.gpf")
    table = gp.load(tmp_path / "m.gpf").forecast(5)
    pd.testing.assert_frame_equal(table, model.forecast(5))
    assert list(table.index.astype(str)) == list(times[25:].astype(str))


def test_future_values_may_come_with_or_without_their_times():
    model = fitted(["price", "date", "promo"])
    expected, others = model.predict(AHEAD), AHEAD[["promo", "price"]]
    for X in (AHEAD, others, others.set_index(AHEAD.date), others.to_dict("list"), others.to_numpy()[:, ::-1]):
        table = model.forecast(6, X=X)
        np.testing.assert_allclose(table["mean"], expected)
        assert list(table.index) == list(AHEAD.date)
    same = AHEAD.assign(price=3, promo="no")
    np.testing.assert_allclose(model.forecast(6, X={"price": 3, "promo": "no"})["mean"], model.predict(same))


def test_what_cannot_be_forecast_is_refused_with_the_way_out():
    model, numbers = fitted(INPUTS), fitted(["step", "price"], PAST.assign(step=range(48)))
    digits = fitted(rows=PAST.assign(date=PAST.date.dt.strftime("%Y%m").astype(int)))
    for call, message in [
        (lambda: model.forecast(6), r"also uses the columns \['price', 'promo'\].*X="),
        (lambda: model.forecast(5, X=AHEAD), "6 rows but steps is 5"),
        (lambda: model.forecast(X=AHEAD[["price"]]), "lacks the columns.*promo"),
        (lambda: model.forecast(X=AHEAD.assign(price=np.nan)), "'price' has no value"),
        (lambda: model.forecast(X=PAST.set_index("date")), "not after the training times"),
        (lambda: model.forecast(AHEAD), "as X="),
        (lambda: model.forecast(0), "steps must be a whole number"),
        (lambda: model.forecast(X=AHEAD, level=95), "level must lie"),
        (lambda: model.backtest(45), "at most 42"),
        (lambda: numbers.forecast(3), "no time column.*time="),
        (lambda: numbers.backtest(3), "no time column"),
        (lambda: digits.forecast(3), "look like dates"),
    ]:
        with pytest.raises(gp.InputError, match=message):
            call()
    assert list(numbers.forecast(X=[2.0, 3.0], time="step").index) == [48, 49]


def test_a_time_series_kernel_names_the_time_column_and_the_naive_season():
    kernel = gp.Linear(columns="price") + gp.TimeSeries(periods=[24], columns="t")
    model = gp.GPRegressor(kernel).fit(PAST[["price"]].assign(t=2 * np.arange(48)), PAST.sales)
    assert list(model.forecast(2, X={"price": 3}, check=False).index) == [96, 98]
    np.testing.assert_allclose(model.backtest(2, origins=1).forecasts.naive, PAST.sales[34:36])


def test_counts_are_forecast_for_their_exposure(rng):
    exposure = rng.uniform(1, 9, 48)
    counts = rng.poisson(20 * exposure)
    model = gp.GPRegressor(gp.Matern(), likelihood="poisson").fit(PAST[["date"]], counts, exposure=exposure)
    with pytest.raises(gp.InputError, match="exposure="):
        model.forecast(2)
    np.testing.assert_allclose(model.forecast(2, exposure=[1, 10])["mean"], [20, 200], rtol=0.1)
    rows = model.backtest(2, origins=1).forecasts
    np.testing.assert_allclose(rows.naive, (counts / exposure)[34:36] * exposure[46:])
    np.testing.assert_allclose(rows["mean"], 20 * exposure[46:], rtol=0.1)


def test_streamed_rows_are_forecast_only_at_given_times(tmp_path):
    x = np.arange(100_100.0)
    np.save(tmp_path / "X.npy", x[:, None])
    model = gp.GPRegressor(gp.RBF(3e4), solver=gp.Sparse(num_inducing=8), inference=None, noise_var=0.01)
    model.fit(tmp_path / "X.npy", np.cos(x / 1e5))
    with pytest.raises(gp.InputError, match="streamed"):
        model.forecast(2)
    assert model.forecast(X=[100_100.0])["mean"][100_100] == pytest.approx(np.cos(1.001), abs=0.02)


@pytest.mark.parametrize("options", [{"kernel_choice": None}, {"likelihood": "auto", "warm_start": True}])
def test_a_backtest_equals_new_fits_that_never_saw_the_later_rows(options):
    rows = PAST.assign(sales=np.exp(PAST.sales / 8), price=PAST.price.mask(np.arange(48) % 9 == 4))
    rows = rows.sample(frac=1, random_state=0)
    found = fitted(INPUTS, rows, **options).backtest(6, level=0.8, origins=2)
    assert list(found.origins.index) == list(PAST.date[[35, 41]])
    for origin, own in found.forecasts.groupby("origin"):
        model, ahead = fitted(INPUTS, rows[rows.date <= origin], **options), rows.set_index("date").loc[own.time]
        X = ahead.reset_index(names="date")
        expected = [model.predict(X), *model.predict_interval(X, 0.8), model.log_predictive_density(X, X.sales)]
        np.testing.assert_allclose(own[["mean", "lower", "upper", "log_density"]].T, expected, rtol=1e-5)
        assert list(own.step) == [1, 2, 3, 4, 5, 6]


def test_a_backtest_scores_its_rows_beside_last_years_values():
    y = PAST.sales.to_numpy()
    found = fitted(rows=PAST.drop(index=22), inference="map").backtest(14, origins=1)
    rows, naive = found.forecasts, y[[10, *range(23, 34), 10, 23]]  # Row 22 is a gap, so the year before stands in.
    np.testing.assert_allclose(rows[["y", "naive"]].T, [y[34:], naive])
    assert found.naive_mae == pytest.approx(np.abs(y[34:] - naive).mean())
    assert found.rmse == pytest.approx(np.sqrt(np.mean((y[34:] - rows["mean"]) ** 2)))
    assert found.nlpd == pytest.approx(-norm.logpdf(y[34:], rows["mean"], rows["std"]).mean())
    assert found.coverage == np.mean(np.abs(y[34:] - rows["mean"]) < 1.96 * rows["std"])
    assert f"2021-10-31  14    {found.rmse:.2f}" in repr(found)


def test_the_naive_forecast_follows_each_series_of_a_panel():
    both = pd.concat([PAST.assign(shop="a"), PAST.assign(shop="b", sales=PAST.sales + 50)], ignore_index=True)
    rows = fitted(["date", "shop"], both, inference="map").backtest(1, origins=1, season=1).forecasts
    np.testing.assert_allclose(rows.naive, PAST.sales[46] + np.array([0, 50]))


@pytest.fixture
def fits(monkeypatch):
    """The number of rows in each fit."""
    sizes, learn = [], GPRegressor._learn

    def counted(self, data, *args, **keywords):
        sizes.append(len(data))
        return learn(self, data, *args, **keywords)

    monkeypatch.setattr(GPRegressor, "_learn", counted)
    return sizes


def test_a_kernel_that_covers_badly_warns_and_is_checked_once(fits):
    co2 = pd.read_csv(ROOT / "examples/data/mauna_loa.csv")[:240]
    model = gp.GPRegressor(gp.RBF()).fit(co2[["year"]][:-1], co2.co2[:-1])
    model.forecast(48, check=False)
    assert len(fits) == 1
    coverage = model.backtest(48).coverage
    with pytest.warns(gp.GPFrameWarning, match=f"too narrow.*covered {coverage:.0%}"):
        model.forecast(48)
    fits.clear()
    with pytest.warns(gp.GPFrameWarning, match="too narrow"):
        model.update(co2[["year"]][-1:], co2.co2[-1:]).forecast(48)
    assert not fits
    model.fit(co2[["year"]], np.random.default_rng(0).normal(size=240)).forecast(48)
    assert len(fits) == 3  # The new fit, and two origins that give no cause for more.


def test_the_right_kernel_seldom_warns_though_its_errors_are_correlated(rng):
    X, warned = np.arange(120.0)[:, None], 0
    root = np.linalg.cholesky(gp.Matern(1.5, 30).compute(X) + 0.01 * np.eye(120))
    for _ in range(30):
        model = gp.GPRegressor(gp.Matern(1.5)).fit(X, root @ rng.normal(size=120))
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.forecast(24)
        warned += len(caught)
    assert warned <= 1


def test_a_plot_shows_the_forecast_and_the_held_out_rows():
    model = fitted()
    for figure in (model.plot(steps=6), model.plot("forecast", AHEAD, AHEAD.sales)):
        history, mean = figure.axes[0].lines
        np.testing.assert_allclose(history.get_ydata(), PAST.sales)
        np.testing.assert_allclose(mean.get_ydata(), model.predict(AHEAD))
        assert list(mean.get_xdata()) == list(AHEAD.date)
    np.testing.assert_allclose(figure.axes[0].collections[-1].get_offsets()[:, 1], AHEAD.sales)
    plt.close("all")


FILE = SALES.assign(sales=SALES.sales.where((SALES.index < 48) & (SALES.index != 7)))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(rows, options="", **spelling):
        rows.to_csv("d.csv", index=False, **spelling)
        status = main(shlex.split(f"forecast d.csv --target sales --kernel {KERNEL} {options}"))
        out, err = capsys.readouterr()
        return None if status else pd.read_csv(io.StringIO(out), index_col=0), err

    return run


@pytest.mark.parametrize(
    ("rows", "options", "spelling"),
    [
        (FILE, "", {}),
        (FILE[::-1], "", {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "na_rep": "NA"}),
        (FILE.assign(date=FILE.date[:48], unit="kg"), "--steps 6", {}),
    ],
)
def test_the_command_forecasts_the_blank_rows_with_their_regressors(run, rows, options, spelling):
    table, err = run(rows, f"--level 0.9 {options}", **spelling)
    np.testing.assert_allclose(table, fitted(INPUTS, PAST.drop(index=7)).forecast(6, 0.9, X=AHEAD), rtol=1e-4)
    assert list(table.index) == list(AHEAD.date.astype(str))
    assert "blank in 1 earlier row," in err


@pytest.mark.parametrize("rows", [PAST, SALES.assign(sales=PAST.sales)[:50], SALES.assign(sales=PAST.sales)])
def test_the_command_takes_as_many_steps_as_it_is_asked_for(run, rows, tmp_path):
    table, err = run(rows[["date", "sales"]], "--steps 4 --plot f.svg --backtest")
    np.testing.assert_allclose(table, fitted().forecast(4))
    assert list(table.index) == list(AHEAD.date[:4].astype(str))
    assert repr(fitted().backtest(4)) in err
    assert "Forecast" in (tmp_path / "f.svg").read_text()
    plt.close("all")


def test_the_command_points_out_a_spreadsheets_day_numbers(run):
    table, err = run(PAST[["sales"]].assign(day=range(44_000, 44_048)), "--steps 1")
    assert list(table.index) == [44_048]
    assert "a spreadsheet's dates" in err


def test_the_command_names_rows_that_share_a_time_and_keeps_text_as_text(run):
    table, _ = run(pd.concat([FILE.assign(promo="=a"), FILE.assign(promo="b", sales=FILE.sales + 9)]), "--steps 1")
    assert list(table.promo) == ["'=a", "b"]
    assert table["mean"].diff().iloc[1] == pytest.approx(9, abs=2)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PAST[["date", "sales"]], "", "--steps"),
        (FILE, "--steps 7", "values of 'price', 'promo' in each of its 7 steps"),
        (FILE.assign(price=FILE.price[:48]), "", "line 50: column 'price' is blank"),
        (FILE.assign(date=FILE.date[1:]), "", "line 2: column 'date' has no time"),
        (FILE.drop(columns="date"), "", "no time column"),
        (FILE, "--likelihood classes", "Classes cannot"),
        (FILE, "--plot d.csv", "different files"),
    ],
)
def test_the_command_says_what_a_file_lacks(run, rows, options, message):
    table, err = run(rows, options)
    assert table is None
    assert message in err
