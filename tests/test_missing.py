"""Missing cells in X."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from support import SOLVERS, rmse

import gpframe as gp
from gpframe.cli.main import main
from gpframe.data.imputation import Imputer
from gpframe.data.layout import Layout

NAN = np.nan


def with_gaps(X, share=0.2, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, NAN, X)


def plane(n, seed=0):
    """y = 2a + b, where a and b have a correlation of 0.6 and a third column plays no part."""
    rng = np.random.default_rng(seed)
    X = rng.multivariate_normal(np.zeros(3), [[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]], n)
    X -= X.mean(0)
    return X, X @ [2, 1, 0] + 0.2 * rng.normal(size=n)


def shops(n=90):
    rng = np.random.default_rng(0)
    days = pd.Series(pd.date_range("2021-01-01", periods=n, tz="UTC"))
    frame = pd.DataFrame({"day": days, "shop": rng.choice(["a", "b", "c"], n), "price": rng.uniform(1, 3, n).round(2)})
    y = np.sin(np.arange(n) / 15) + 2 * (frame["shop"] == "b") - frame["price"] + 0.1 * rng.normal(size=n)
    return frame.mask(rng.random(frame.shape) < 0.15), y.round(3)


X, Y = plane(120)
GAPPY = with_gaps(X)
QUERIES = np.array([[0.3, 0.5, 0], [NAN, 0.5, 0], [0.3, NAN, 0], [0.3, 0.5, NAN], [NAN, NAN, NAN]])
# By the conditional moments of a bivariate normal.
MEANS = [1.1, 1.1, 0.78, 1.1, 0]
STDS = np.sqrt(np.array([0, 4 * 0.64, 0.64, 0, 7.4]) + 0.04)


@pytest.fixture(scope="module")
def model():
    return gp.GPRegressor(gp.RBF(ard=True), inference="map").fit(GAPPY, Y)


@pytest.mark.parametrize("share", [0, 0.2])
def test_an_interval_widens_by_as_much_as_the_cell_matters(share):
    X, y = plane(500)
    model = gp.GPRegressor(gp.Linear(), inference="map").fit(with_gaps(X, share), y)
    mean, std = model.predict(QUERIES, return_std=True)
    np.testing.assert_allclose(mean, MEANS, atol=0.2)
    np.testing.assert_allclose(std, STDS, rtol=0.12)
    low, high = model.predict_interval(QUERIES, 0.8)
    np.testing.assert_allclose(high - low, 2 * 1.2816 * STDS, rtol=0.15)
    density = model.log_predictive_density(QUERIES, MEANS)
    np.testing.assert_allclose(density, stats.norm.logpdf(0, scale=STDS), atol=0.35)


def test_the_default_beats_boosting_and_covers_complete_and_incomplete_rows():
    X = np.random.default_rng(1).uniform(-2, 2, (1200, 4))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.2 * np.random.default_rng(2).normal(size=1200)
    gappy = with_gaps(X)
    ours, peer = (m.fit(gappy[:250], y[:250]) for m in (gp.GPRegressor(), HistGradientBoostingRegressor()))
    assert rmse(ours.predict(gappy[250:]), y[250:]) < rmse(peer.predict(gappy[250:]), y[250:])
    low, high = ours.predict_interval(gappy[250:])
    inside, incomplete = (low < y[250:]) & (y[250:] < high), np.isnan(gappy[250:]).any(1)
    assert 0.92 < inside[incomplete].mean() < 0.98
    assert 0.92 < inside[~incomplete].mean() < 0.98
    assert 0.9 < ours.loo().coverage < 0.99


def test_a_missing_category_gives_an_interval_with_the_mixtures_own_ends():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": np.tile(["a", "b"], 50), "x": rng.normal(size=100)})
    model = gp.GPRegressor(gp.RBF(ard=True)).fit(frame, 10.0 * (frame["site"] == "b") + 0.1 * rng.normal(size=100))
    asked = pd.DataFrame({"site": [None], "x": [0.0]})
    np.testing.assert_allclose(model.predict_quantiles(asked, [0.025, 0.3, 0.7, 0.975]), [[0, 0, 10, 10]], atol=0.3)


def test_a_missing_category_is_told_from_the_other_cells_even_if_it_is_the_middle_one():
    codes = np.arange(300) % 3
    frame = pd.DataFrame({"c": np.array(["p", "q", "r"])[codes], "x": 4 * codes + np.sin(np.arange(300.0))})
    layout, rows = Layout.parse(frame)
    asked = layout.read(pd.DataFrame({"c": None, "x": [0, 4, 8]}), "X", "the model", allow_nan=True)
    assert (Imputer(rows, layout).expected(asked).diagonal() > 0.8).all()


def test_a_wide_table_finds_the_column_that_tells_of_the_missing_one():
    X = np.random.default_rng(0).normal(size=(300, 100))
    X[:, 90] = X[:, 0]
    layout, rows = Layout.parse(gappy := with_gaps(X, 0.05), allow_nan=True)
    told = np.isnan(gappy[:, 0]) & ~np.isnan(gappy[:, 90])
    assert np.corrcoef(Imputer(rows, layout).expected(rows)[told, 0], X[told, 0])[0, 1] > 0.9


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 6), st.integers(0, 99))
def test_fillings_keep_the_present_cells_and_stay_in_range(n, d, distinct, seed):
    X = np.random.default_rng(seed).integers(distinct, size=(n, d)).astype(float)
    layout, rows = Layout.parse(np.vstack([X[:1], with_gaps(X, 0.5, seed)]), allow_nan=True)
    filled, given = Imputer(rows, layout).fillings(rows).numpy(), rows.numpy()
    assert ((filled == given) | np.isnan(given)).all()
    assert ((np.nanmin(given, 0) <= filled) & (filled <= np.nanmax(given, 0))).all()


def test_a_rows_prediction_depends_on_nothing_but_the_row(model):
    for method in (lambda X: model.predict(X, True), model.predict_interval):
        alone = np.hstack([method(row[None]) for row in QUERIES])
        np.testing.assert_allclose(method(QUERIES), alone, atol=1e-7)


def test_units_do_not_matter(model):
    scale, shift = np.array([1e4, 1e-3, 1]), np.array([-5e5, 0, 7])
    other = gp.GPRegressor(gp.RBF(ard=True), inference="map").fit(GAPPY * scale + shift, 100 * Y)
    found = np.array(other.predict(QUERIES * scale + shift, True)) / 100
    np.testing.assert_allclose(found, model.predict(QUERIES, True), atol=1e-3)


def test_gradients_in_the_present_cells_match_finite_differences(model):
    def predict(present):
        row = torch.stack([present[0] * 0 + NAN, *present])[None]
        return torch.cat([*model.predict(row, True), *model.predict_interval(row)])

    present = torch.tensor([0.41, -0.23], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(predict, present, eps=1e-5, atol=2e-3)
    (rows := torch.tensor(QUERIES, requires_grad=True)).retain_grad()
    model.predict(rows).sum().backward()
    assert rows.grad.isfinite().all()
    assert not rows.grad[rows.isnan()].any()


def test_covariances_samples_and_components_agree_with_the_prediction(model):
    twice = np.vstack([QUERIES, QUERIES[1:2]])
    mean, std = model.predict(twice, True, latent=True)
    same, covariance = model.predict(twice, return_cov=True, latent=True)
    np.testing.assert_allclose([same, np.sqrt(covariance.diagonal())], [mean, std], atol=1e-6)
    assert np.linalg.eigvalsh(covariance).min() > -1e-9
    draws = model.sample(twice, 2000)
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [mean, std], atol=0.15)
    # Two rows that lack the same cell need not have had the same value in it.
    assert abs(covariance[1, 5]) < 0.05 * covariance[1, 1]
    assert abs(np.corrcoef(draws.T)[1, 5]) < 0.35
    np.testing.assert_allclose(sum(part for part, _ in model.components(twice).values()), mean, atol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_each_solver_fits_updates_and_reopens(solver, tmp_path):
    model = gp.GPRegressor(gp.RBF(ard=True), solver=solver, inference="map").fit(GAPPY[:90], Y[:90])
    found = model.update(GAPPY[90:], Y[90:]).predict(QUERIES, True)
    np.testing.assert_allclose(found, [MEANS, STDS], atol=0.45)
    assert found[1][0] < 0.35  # The incomplete rows' noise is not that of a complete row.
    model.save(tmp_path / "m.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "m.gpf").predict(QUERIES, True), found, atol=1e-6)


def test_an_incomplete_row_moves_the_model_less_than_a_complete_one():
    def moved(row):
        model = gp.GPRegressor(gp.RBF(ard=True), inference="map").fit(X[:30], Y[:30])
        before = model.predict(QUERIES[:1])
        return abs(model.update(row[None], [4.0]).predict(QUERIES[:1]) - before)

    assert moved(QUERIES[1]) < 0.1 * moved(QUERIES[0])


@pytest.mark.parametrize("options", [{"inference": "laplace"}, {"inference": None}, {"likelihood": "student_t"}])
def test_other_methods_and_likelihoods_widen_too(options):
    mean, std = gp.GPRegressor(gp.Linear(), **options).fit(GAPPY, Y).predict(QUERIES, True)
    np.testing.assert_allclose(mean, MEANS, atol=0.45)
    assert std[4] > std[1] > std[2] > std[0]


def test_a_classifier_is_less_sure_without_the_cell_that_decides():
    model = gp.GPClassifier(inference="map").fit(GAPPY, X[:, 2] > 0)
    sure, still, unsure = model.predict_proba([[0, 0, 1.5], [NAN, 0, 1.5], [0, 0, NAN]])[:, 1]
    assert min(sure, still) > 0.9
    assert 0.3 < unsure < 0.7


def test_the_default_learns_what_being_missing_says(tmp_path):
    absent = np.random.default_rng(3).random(120) < 0.3
    gappy = np.column_stack([X[:, :2], np.where(absent, NAN, X[:, 2])])
    model = gp.GPRegressor().fit(gappy, Y + 3 * absent)
    np.testing.assert_allclose(model.predict(QUERIES[[0, 3]]), [1.1, 4.1], atol=0.3)
    assert (model.n_features_in_, model.hyperparameters_["length_scale"].shape) == (3, (3,))
    assert "being missing" in model.summary()
    model.update(QUERIES[[0, 3]], [1.1, 4.1]).save(tmp_path / "m.gpf")
    found = gp.load(tmp_path / "m.gpf").predict(torch.tensor(QUERIES))
    np.testing.assert_allclose(found, model.predict(QUERIES), atol=1e-6)


def test_every_spelling_of_missing_reads_alike():
    frame = shops()[0]
    layout, expected = Layout.parse(frame, allow_nan=True)
    np.testing.assert_array_equal(expected.isnan(), frame.isna().to_numpy()[:, layout.sources])
    spellings = [frame.astype(object).where(frame.notna(), word) for word in (None, pd.NA, pd.NaT)]
    for table in [*spellings, frame.convert_dtypes(), frame.astype({"shop": "category"})]:
        np.testing.assert_array_equal(Layout.parse(table, allow_nan=True)[1], expected)
    for cells in ([[1, None]], [[1, pd.NA]], np.ma.masked_equal([[1, 2]], 2), pd.DataFrame([[1, None]], dtype="Int64")):
        np.testing.assert_array_equal(Layout.parse(cells, allow_nan=True)[1], [[1, NAN]])
    assert layout.read(pd.DataFrame(NAN, [0], frame.columns), "X", "the model", allow_nan=True).isnan().all()


def test_polars_nulls_are_missing():
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"n": [1, None], "s": [None, "a"], "b": [True, None]})
    np.testing.assert_array_equal(Layout.parse(table, allow_nan=True)[1], [[1, NAN, NAN, 1], [NAN, 1, 0, NAN]])


def test_plots_draw_only_the_cells_that_were_there():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    frame, y = shops()
    model = gp.GPRegressor(inference="map").fit(frame[:70], y[:70])
    dots = model.plot("fit", frame[70:], y[70:], column="price").axes[0].collections[-2].get_offsets()
    np.testing.assert_array_equal(np.ma.compress_rows(np.ma.masked_invalid(dots))[:, 0], frame["price"][:70].dropna())
    shares = model.plot("calibration", frame[70:], y[70:]).axes[0].lines[-1].get_ydata()
    low, high = model.predict_interval(frame[70:])
    assert shares[-1] == pytest.approx(np.mean((low <= y[70:]) & (y[70:] <= high)))
    pyplot.close("all")


class Whole(gp.RBF):
    def check_inputs(self, X):
        if (X.round() != X).any():
            raise ValueError("Whole takes whole numbers")


def test_what_cannot_work_is_refused_with_the_cause(model, tmp_path):
    np.save(tmp_path / "X.npy", GAPPY)
    counts = np.arange(10.0)[:, None]
    for job, message in [
        (lambda: model.predict([[0, NAN, 0], [0, np.inf, 0]]), "inf in row 1, column 1"),
        (lambda: gp.GPRegressor().fit(GAPPY, GAPPY[:, 0]), "y has NaN in row"),
        (lambda: gp.GPRegressor().fit(pd.DataFrame({"a": Y, "b": None}), Y), "'b' of X has no value"),
        (lambda: gp.GPRegressor().fit(tmp_path / "X.npy", Y), "NaN in row 0.*np.load"),
        (lambda: gp.GPRegressor(Whole()).fit([*counts, [NAN]], Y[:11]), "whole numbers.*missing cells"),
        (lambda: gp.GPRegressor(Whole()).fit(counts, Y[:10]).predict([[NAN]]), "whole numbers.*missing cells"),
    ]:
        with pytest.raises(gp.InputError, match=message):
            job()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, text):
        (tmp_path / "d.csv").write_text(text)
        return main(command.split()), *capsys.readouterr()

    return run


FIT = "fit d.csv --target y --out m.gpf --kernel Matern(ard=True) --inference map"


@pytest.mark.parametrize("word", ["", "NA"])
def test_the_command_line_reads_missing_cells(run, word):
    frame, y = shops()
    text = frame.assign(y=y).to_csv(index=False, na_rep=word)
    assert run(FIT, text)[0] == 0
    found = pd.read_csv(io.StringIO(run("predict m.gpf d.csv", text)[1]))
    expected = gp.GPRegressor(gp.Matern(ard=True), inference="map").fit(frame, y).predict(frame, True)
    np.testing.assert_allclose(found[["mean", "std"]].T, expected, atol=1e-6)


def test_the_command_line_keeps_a_declared_na_and_refuses_a_short_line_or_a_missing_target(run):
    text = "y,country\n" + "1.0,ZA\n1.1,ZA\n5.0,NA\n5.1,NA\n4.9,NA\n0.9,ZA\n"
    assert run(f"{FIT} --categories country", text)[0] == 0
    found = pd.read_csv(io.StringIO(run("predict m.gpf d.csv", "id,country\n1,NA\n2,\n")[1]))
    np.testing.assert_allclose(found["mean"], [5, 3], atol=0.2)
    assert "'NA' is read as missing" in run(FIT, text)[2]
    assert "line 8, column 'country': '' is beyond the end" in run(FIT, text + "2.0\n")[2]
    assert "line 8, column 'y': 'NA' is missing" in run(FIT, text + "NA,ZA\n")[2]


def test_a_transformed_y_keeps_honest_intervals_through_an_update_and_a_file(tmp_path):
    X, logs = plane(900, seed=1)
    gappy, y = with_gaps(X), np.exp(logs / 2)
    model = gp.GPRegressor().fit(gappy[:150], y[:150]).update(gappy[150:200], y[150:200])
    model.save(tmp_path / "m.gpf")
    low, high = gp.load(tmp_path / "m.gpf").predict_interval(gappy[200:])
    np.testing.assert_allclose(model.predict_interval(gappy[200:]), [low, high], rtol=1e-6)
    assert low.min() > 0
    assert 0.92 < np.mean((low < y[200:]) & (y[200:] < high)) < 0.98


def test_a_kernel_that_asks_for_codes_gets_only_real_ones():
    class Ordinal(gp.RBF):
        category_codes = True

        def check_inputs(self, X):
            assert set(X[:, 1].tolist()) <= {0, 1, 2}

    frame, y = shops()
    asked = frame.dropna()[:1]
    model = gp.GPRegressor(Ordinal(ard=True), inference="map").fit(frame, y)
    assert model.predict(asked.assign(shop=None), True)[1] > 3 * model.predict(asked, True)[1]
