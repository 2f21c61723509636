"""Tables from pandas, Arrow and polars, and scikit-learn's conventions for parameters and feature names."""

import datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_transformer_get_feature_names_out_pandas
from support import table

import gpframe as gp
from gpframe.data.layout import Layout

CLOCK = pd.Series(pd.date_range("2021-03-13", periods=24, freq="2h"))
NEW_YORK = pd.Series(pd.date_range("2021-03-13", periods=24, freq="2h", tz="America/New_York"))


def column(values):
    return pd.DataFrame({"c": values})


def encoded(trained, asked=None):
    layout, rows = Layout.parse(trained)
    return (rows if asked is None else layout.read(asked, "X", "the model")).numpy()


@pytest.mark.parametrize("spell", [column, lambda times: column(times.astype(str)), lambda t: column(t.astype(object))])
def test_times_with_a_zone_and_without_are_never_compared(spell):
    for trained, asked in [(NEW_YORK, CLOCK), (CLOCK, NEW_YORK)]:
        with pytest.raises(gp.InputError, match="'c'.*time zone"):
            encoded(spell(trained), spell(asked))
    with pytest.raises(gp.InputError, match="'c'.*time zone in row 24"):
        encoded(spell(pd.concat([NEW_YORK.astype(object), CLOCK[:1].astype(object)])))
    days = [time.timestamp() / 86400 for time in NEW_YORK]
    np.testing.assert_allclose(encoded(spell(NEW_YORK), spell(NEW_YORK.dt.tz_convert("Asia/Tokyo")))[:, 0], days, 1e-14)


def test_a_saved_model_knows_that_its_times_had_a_zone(tmp_path):
    gp.GPRegressor().fit(column(NEW_YORK), np.sin(np.arange(24) / 3)).save(tmp_path / "model.gpf")
    with pytest.raises(gp.InputError, match="'c'.*no time zone"):
        gp.load(tmp_path / "model.gpf").predict(column(CLOCK))


@pytest.mark.parametrize(("frequency", "months"), [("Q", [1, 4, 7]), ("M", [1, 2, 3])])
def test_a_period_is_the_date_on_which_it_starts(frequency, months):
    periods = pd.period_range("2010-01", periods=3, freq=frequency)
    days = [[(datetime.date(2010, month, 1) - datetime.date(1970, 1, 1)).days] for month in months]
    for spelling in (periods, periods.astype(object), periods.astype(str), periods.to_timestamp()):
        assert encoded(column(spelling)).tolist() == encoded(column(periods), column(spelling)).tolist() == days
    assert encoded(pd.Series(periods)).tolist() == encoded(periods).tolist() == days


# Sorted, the three categories are indicators 1, 0 and 2, and the last indicator is for new ones.
INDICATORS = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize(
    "cells",
    [
        ["<25", "25-34", ">=35"],
        ["5 to 9", "10 to 14", "65+"],
        ["1-2", "0", "3+"],
        ["$10k–$20k", "$0–$10k", "<$5"],
        ["(10, 20]", "(0, 10]", "(20, 30]"],
    ],
)
def test_bands_are_categories(cells):
    assert encoded(column(cells)).tolist() == encoded(pd.Series(cells)).tolist() == INDICATORS


def test_a_detection_limit_among_measurements_is_not_a_band():
    with pytest.raises(gp.InputError, match="'<0.5'"):
        encoded(column(["<0.5", "<0.5", "<0.5", "0.7", "1.2", "3"]))
    assert encoded(column(["1e-5", "2e-5"])).tolist() == [[1e-5], [2e-5]]


def test_arrow_columns_are_read_as_pandas_own(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = pd.DataFrame({"text": ["b", "a", "c"], "code": pd.Categorical(["2", "1", "3"]), "time": NEW_YORK[:3]})
    rows = rows.assign(day=CLOCK[:3].dt.date, span=CLOCK[:3] - CLOCK[0], number=[1.5, 2, 3])
    rows.to_parquet(path := tmp_path / "rows.parquet")
    for arrow in (pd.read_parquet(path, dtype_backend="pyarrow"), parquet.read_table(path)):
        assert Layout.parse(arrow)[0] == Layout.parse(rows)[0]
        assert encoded(arrow)[:, :4].tolist() == encoded(arrow)[:, 4:8].tolist() == INDICATORS
        np.testing.assert_array_equal(encoded(rows, arrow), encoded(rows))


def test_polars_columns_keep_their_categories_and_zones():
    pl = pytest.importorskip("polars")
    for dtype in (pl.Categorical, pl.Enum(["1", "2", "3"])):
        codes = pl.Series("c", ["2", "1", "3"], dtype)
        assert encoded(codes.to_frame()).tolist() == encoded(codes).tolist() == INDICATORS
    times = pl.DataFrame({"c": CLOCK[:3].to_numpy()})
    zoned = times.with_columns(pl.col("c").dt.replace_time_zone("America/New_York"))
    np.testing.assert_array_equal(encoded(column(NEW_YORK), zoned), encoded(column(NEW_YORK[:3])))
    with pytest.raises(gp.InputError, match="time zone"):
        encoded(zoned, times)


@pytest.mark.parametrize("trained", [[2, 1, 3], [2.0, 1.0, 3.0], ["02", "01", "03"]])
def test_a_whole_number_matches_its_category_in_any_type(trained):
    for asked in (column([2, 1, 3]), column([2.0, 1.0, 3.0]), column(["2.0", "1", "3"]), np.array([[2.0], [1], [3]])):
        assert encoded(column(pd.Categorical(trained)), asked).tolist() == INDICATORS


def test_categories_that_differ_only_in_spelling_stay_apart():
    assert encoded(column(pd.Categorical(["1", "01", "1.0"]))).tolist() == INDICATORS
    with pytest.warns(gp.GPFrameWarning, match="'1.10'"):
        encoded(column(pd.Categorical(["1.1", "2"])), column(["1.10"]))


X, Y = table(30, 2)


@pytest.mark.parametrize(
    ("arguments", "changes", "expected"),
    [
        ({"kernel": gp.RBF()}, {"kernel__length_scale": 2}, {"kernel": gp.RBF(2)}),
        ({"kernel_choice": "RBF"}, {"kernel__length_scale": 1.0}, {"kernel": gp.RBF(1)}),
        ({}, {"kernel__nu": 0.5}, {"kernel": gp.Matern(0.5, ard=True)}),
        ({}, {"kernel": gp.RBF(3), "kernel__ard": True}, {"kernel": gp.RBF(3, ard=True)}),
        (
            {"kernel": gp.Scale(gp.RBF()) + gp.Periodic(columns=0, label="week")},
            {"kernel__rbf.scale": 3, "kernel__week__period": 7},
            {"kernel": gp.Scale(gp.RBF(), 3) + gp.Periodic(period=7, columns=0, label="week")},
        ),
        ({"inference": "nuts"}, {"inference__draws": 7}, {"inference": gp.NUTS(draws=7)}),
    ],
)
def test_nested_parameters_are_set_as_by_the_constructor(arguments, changes, expected):
    before = repr(arguments)
    model = clone(gp.GPRegressor(**arguments).set_params(**changes))
    assert repr(model.get_params()) == repr(gp.GPRegressor(**expected).get_params())
    assert repr(arguments) == before


def test_nested_parameters_are_listed_searched_and_checked():
    model = gp.GPRegressor(gp.RBF(), inference=None, noise_var=0.01)
    assert model.get_params()["kernel__length_scale"] == 1
    assert repr(model.set_params(**model.get_params()).kernel) == "RBF()"
    search = GridSearchCV(make_pipeline(model), {"gpregressor__kernel__length_scale": [1e-3, 1.5]}, cv=2).fit(X, Y)
    assert search.best_estimator_[0].hyperparameters_["length_scale"] == pytest.approx(1.5)
    with pytest.raises(ValueError, match="Did you mean 'length_scale'"):
        model.set_params(kernel__lengthscale=2)
    with pytest.raises(ValueError, match="positive"):
        model.set_params(kernel__length_scale=-2)
    with pytest.raises(ValueError, match="needs a single one"):
        gp.GPRegressor(gp.RBF([1, 2])).set_params(kernel__ard=False)


def test_random_features_follow_the_same_conventions():
    features = gp.RandomFeatures(num_rffs=8).set_params(kernel__length_scale=2)
    np.testing.assert_array_equal(features.fit_transform(X), gp.RandomFeatures(gp.RBF(2), 8).fit_transform(X))
    assert list(features.fit(pd.DataFrame(X, columns=["a", "b"])).feature_names_in_) == ["a", "b"]
    assert not hasattr(features.fit(X), "feature_names_in_")
    check_transformer_get_feature_names_out_pandas("RandomFeatures", features)
