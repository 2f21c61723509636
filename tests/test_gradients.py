"""Fits to values and slopes together."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import METHODS, rmse
from test_derivative_kernel import RootMatern
from test_predict_gradient import slopes_of

import gpframe as gp
from gpframe.cli.main import main


def hill(X):
    return np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + 0.3 * X[:, 1] ** 2


def borehole(X):
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.T
    log = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


BOREHOLE = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]


def runs(function=hill, count=12, limits=([-2, -2], [2, 2]), seed=0):
    """Points, values, and slopes by complex steps."""
    X = stats.qmc.scale(stats.qmc.LatinHypercube(len(limits[0]), seed=seed).random(count), *limits)
    return X, function(X), np.column_stack([function(X + 1e-30j * e).imag * 1e30 for e in np.eye(X.shape[1])])


X, Y, G = runs()
QUERIES, TRUTH, TRUE_SLOPES = runs(count=200, seed=1)


@pytest.fixture(scope="module")
def model():
    return gp.GPRegressor().fit(X, Y, dy=G)


def textbook_rbf(A, B, length, variance):
    """Solak and others' covariances of (f, ∇f) at each point."""
    gaps = (A[:, None] - B) / length**2
    k, u = variance * np.exp(-0.5 * (gaps * (A[:, None] - B)).sum(-1)), np.insert(gaps, 0, 1, -1)
    blocks = (u * [1, -1, -1])[..., :, None] * u[..., None, :] + np.diag([0, *length**-2.0])
    return (k[..., None, None] * blocks).transpose(0, 2, 1, 3).reshape(3 * len(A), 3 * len(B))


@settings(max_examples=12)
@given(seed=st.integers(0, 999), mean=st.sampled_from(["zero", "constant", "linear"]))
def test_predictions_and_evidence_follow_the_dense_formula_whatever_is_missing(seed, mean):
    rng, length, noise = np.random.default_rng(seed), np.array([0.9, 1.7]), np.array([0.01, 0.02, 0.005])
    table, Q = np.column_stack([Y, G]), QUERIES[:5]
    seen = rng.random(table.shape) < 0.6
    seen[:3, 0] = True
    seen[:, 1] |= ~seen.any(1)
    table[~seen] = np.nan
    likelihood = gp.SlopeNoise(slope_noise_var=noise[1:], noise_var=noise[0])
    model = gp.GPRegressor(gp.RBF(length, 1.3), inference=None, likelihood=likelihood, mean=mean)
    model.fit(X, table[:, 0], dy=table[:, 1:])

    def basis(points):
        whole = np.vstack([np.vstack([[1, *x], np.eye(3)[1:]]) for x in points])
        return whole[:, : {"zero": 0, "constant": 1, "linear": 3}[mean]]

    keep, H = seen.ravel(), basis(X)[seen.ravel()]
    K = (textbook_rbf(X, X, length, 1.3) + np.diag(np.tile(noise, len(X))))[keep][:, keep]
    right = np.vstack([textbook_rbf(X, Q, length, 1.3)[keep], basis(Q).T])
    weights = np.linalg.solve(np.block([[K, H], [H.T, np.zeros(2 * H.shape[1:])]]), right)
    expected = weights[: len(K)].T @ table[seen], np.diag(textbook_rbf(Q, Q, length, 1.3) - weights.T @ right) ** 0.5
    found = zip(model.predict(Q, True, latent=True), model.predict_gradient(Q, True), strict=True)
    np.testing.assert_allclose([np.column_stack(pair).ravel() for pair in found], expected, atol=1e-8)
    if mean == "zero":
        assert model.log_marginal_likelihood() == pytest.approx(stats.multivariate_normal(cov=K).logpdf(table[seen]))


def test_borehole_from_forty_runs():
    (X, y, G), (Q, truth, slopes) = runs(borehole, 40, BOREHOLE), runs(borehole, 300, BOREHOLE, 1)
    model = gp.GPRegressor().fit(X, y, dy=G)
    (mean, std), (found, spread) = model.predict(Q, True), model.predict_gradient(Q, True)
    assert rmse(mean, truth) < 0.004 * truth.std()
    assert np.mean(np.abs(mean - truth) < 1.96 * std) > 0.88
    assert np.mean(np.abs(found - slopes) < 1.96 * spread) > 0.88


@pytest.mark.parametrize("function", [hill, lambda X: np.exp(3 * hill(X)), lambda X: -np.exp(3 * hill(X))])
def test_slopes_cut_the_error_fourfold_even_where_y_needs_a_transform(function):
    (X, y, G), truth = runs(function, 20), function(QUERIES)
    model = gp.GPRegressor().fit(X, y, dy=G)
    assert 4 * rmse(model.predict(QUERIES), truth) < rmse(gp.GPRegressor().fit(X, y).predict(QUERIES), truth)
    np.testing.assert_allclose(model.predict_gradient(X), G, rtol=0.02, atol=0.01)


def test_a_column_whose_slopes_fall_like_one_over_x_gets_a_log_scale():
    limits = [0.01, -2], [5, 2]
    (X, y, G), (Q, truth, _) = (runs(lambda X: np.log(X[:, 0]) + np.sin(X[:, 1]), 15, limits, seed) for seed in (0, 1))
    model = gp.GPRegressor().fit(X, y, dy=G)
    assert "on a log scale (column 0)" in model.summary()
    assert rmse(model.predict(Q), truth) < 0.01


def test_each_columns_noise_is_learnt_in_its_own_units():
    (X, y, G), rng, units = runs(count=80), np.random.default_rng(0), np.array([1e-4, 1e3])
    model = gp.GPRegressor().fit(
        X * units, y + 0.1 * rng.normal(size=80), dy=(G + [0.3, 0.02] * rng.normal(size=G.shape)) / units
    )
    found = model.hyperparameters_
    np.testing.assert_allclose(
        [found["noise_var"] ** 0.5, *found["slope_noise_var"] ** 0.5 * units], [0.1, 0.3, 0.02], 0.3
    )
    slopes, std = model.predict_gradient(QUERIES * units, True)
    assert np.mean(np.abs(slopes - TRUE_SLOPES / units) < 1.96 * std) > 0.88


def test_the_answer_does_not_depend_on_units_or_origins(model):
    moved = gp.GPRegressor().fit(1e9 + X * [1e3, 1e6], Y * 1e-8, dy=G * 1e-8 / [1e3, 1e6])
    np.testing.assert_allclose(moved.predict(1e9 + QUERIES * [1e3, 1e6]) * 1e8, model.predict(QUERIES), atol=1e-4)


def test_one_value_and_many_slopes_give_the_function():
    X, y, G = runs(count=40)
    y[1:] = np.nan
    assert rmse(gp.GPRegressor().fit(X, y, dy=G).predict(QUERIES), TRUTH) < 0.01


@pytest.mark.parametrize("bend", [0, 1])
def test_a_steep_trend_does_not_hide_the_curve_around_it(bend):
    X, y, G = runs(lambda X: np.sin(3 * X[:, 0]) + 10 * X[:, 1] + bend * np.sin(X[:, 1]), 15)
    np.testing.assert_allclose(gp.GPRegressor().fit(X, y, dy=G).predict_gradient([[0, 0]]), [[3, 10 + bend]], rtol=0.05)


def test_copies_of_noisy_runs_are_counted_once():
    noisy, twice = G + 0.3 * np.random.default_rng(0).normal(size=G.shape), np.r_[0:12, 11:-1:-1]
    once, copied = (gp.GPRegressor().fit(X[rows], Y[rows], dy=noisy[rows]) for rows in (slice(None), twice))
    np.testing.assert_allclose(copied.predict(QUERIES, True), once.predict(QUERIES, True))
    np.testing.assert_allclose(copied.loo().mean, once.loo().mean[twice])


@pytest.mark.parametrize("kernel", [RootMatern(ard=True), "2 * RationalQuadratic(ard=True) + Linear(columns=[1])"])
def test_any_smooth_kernel_is_learnt_under_its_own_names(kernel):
    with_slopes, without = (gp.GPRegressor(kernel).fit(X, Y, dy=dy) for dy in (G, None))
    assert {*with_slopes.hyperparameters_} == {*without.hyperparameters_, "slope_noise_var"}
    assert with_slopes.kernel_.name() == without.kernel_.name()
    assert 1.5 * rmse(with_slopes.predict(QUERIES), TRUTH) < rmse(without.predict(QUERIES), TRUTH)


def test_a_means_hyperparameter_is_learnt_from_the_slopes():
    class Decay(gp.Mean):
        rate = gp.Hyper(1.0)

        def basis(self, X):
            return (-self.rate * X[..., :1]).exp()

    X, y, G = runs(lambda X: 5 + 3 * np.exp(-1.7 * X[:, 0]) + 0.01 * np.sin(X[:, 1]))
    assert gp.GPRegressor(gp.RBF(), mean=Decay()).fit(X, y, dy=G).hyperparameters_["rate"] == pytest.approx(1.7, 0.01)


def test_priors_and_fixed_values_are_kept():
    prior, noisy = torch.distributions.LogNormal(np.log(0.7), 1e-3), G + np.random.default_rng(0).normal(size=G.shape)
    model = gp.GPRegressor(gp.RBF(), priors={"length_scale": prior}).fit(X, Y, dy=noisy)
    assert model.hyperparameters_["length_scale"] == pytest.approx(0.7, 0.01)
    model = gp.GPRegressor(gp.RBF(), noise_var=0.0, fixed=["noise_var"]).fit(X, Y, dy=noisy)
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-6)
    assert model.hyperparameters_["slope_noise_var"].min() > 0.3
    model = gp.GPRegressor(likelihood="auto", noise_var=1e-4, fixed=["noise_var"])
    y = np.exp(3 * Y)
    assert model.fit(X, y, dy=3 * y[:, None] * G).likelihood_.transform is None


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
@pytest.mark.parametrize(
    "options",
    [
        *({"inference": one} for one in METHODS),
        *({"solver": one, "inference": "map"} for one in (gp.Sparse(40), gp.Neighbors(20))),
    ],
    ids=str,
)
def test_every_method_and_solver_fits_updates_and_saves(options, tmp_path):
    (X, y, G), rng = runs(count=24), np.random.default_rng(0)
    model = gp.GPRegressor(**options).fit(X[:18], y[:18], dy=G[:18] + 0.01 * rng.normal(size=(18, 2)))
    before = rmse(model.predict(QUERIES), TRUTH)
    model.update(X[18:], y[18:], dy=G[18:]).save(tmp_path / "model.gpf")
    assert rmse(model.predict(QUERIES), TRUTH) < min(before, 0.05)
    loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_allclose(loaded.predict_gradient(X, True), model.predict_gradient(X, True), atol=1e-5)
    np.testing.assert_allclose(loaded.predict_gradient(QUERIES[:9]), slopes_of(loaded.predict, QUERIES[:9]), atol=1e-4)
    assert "24 rows and 2 columns, with 48 slopes" in loaded.summary()
    assert "could not be checked" not in loaded.summary()


FIXED = {"kernel": gp.Matern(2.5, [1.0, 2.0]), "inference": None, "noise_var": 1e-4}


def test_an_update_equals_a_fit_of_all_the_runs():
    slopes = G.copy()
    slopes[10:] = np.nan
    options = FIXED | {"likelihood": gp.SlopeNoise(slope_noise_var=0.01)}
    model = gp.GPRegressor(**options).fit(X[:6], Y[:6], dy=G[:6]).update(X[6:10], Y[6:10], dy=G[6:10])
    expected = gp.GPRegressor(**options).fit(X, Y, dy=slopes).predict(QUERIES, True)
    np.testing.assert_allclose(model.update(X[10:], Y[10:]).predict(QUERIES, True), expected, atol=1e-8)


def test_updates_that_the_model_cannot_take_fit_it_again():
    with pytest.warns(gp.GPFrameWarning, match="first slopes"):
        model = gp.GPRegressor().fit(X[:6], Y[:6]).update(X[6:], Y[6:], dy=G[6:])
    np.testing.assert_allclose(model.predict_gradient(X[6:]), G[6:], atol=0.05)
    model = gp.GPRegressor().fit(X, y := np.exp(3 * Y), dy=3 * y[:, None] * G)
    with pytest.warns(gp.GPFrameWarning, match="rule out the log of y"):
        model.update([[5.0, 5.0]], [-1.0], dy=[[0.0, 0.0]])
    assert "13 rows and 2 columns, with 26 slopes" in model.summary()


@pytest.mark.parametrize("solver", ["exact", gp.Sparse(27)], ids=["closed form", "again"])
def test_loo_leaves_a_runs_slopes_out_with_its_value(solver):
    (X, y, G), options = runs(count=9), FIXED | {"likelihood": gp.SlopeNoise(slope_noise_var=0.01)}
    G[::2, 0] = y[8] = np.nan
    found = gp.GPRegressor(**options, solver=solver).fit(X, y, dy=G).loo()
    for run, others in enumerate(~np.eye(9, dtype=bool)[:8]):
        expected = gp.GPRegressor(**options).fit(X[others], y[others], dy=G[others]).predict(X[[run]], True)
        # The sparse solver's points are the other runs' own rows, so it is all but exact too.
        np.testing.assert_allclose([[found.mean[run]], [found.std[run]]], expected, atol=1e-4)


def test_samples_components_and_plots_describe_the_function(model):
    mean, std = model.predict(QUERIES[:8], True, latent=True)
    draws = model.sample(QUERIES[:8], 2000)
    np.testing.assert_allclose([(draws.mean(0) - mean) / std, draws.std(0) / std - 1], 0, atol=0.1)
    np.testing.assert_allclose(sum(part[0] for part in model.components(QUERIES[:8]).values()), mean, atol=1e-8)
    np.testing.assert_allclose(copy.deepcopy(model).predict(QUERIES[:8]), mean)
    assert model.n_features_in_ == len(model.importance()) == 2
    pyplot = pytest.importorskip("matplotlib.pyplot")
    np.testing.assert_allclose(model.plot("fit", column=0).axes[0].collections[-1].get_offsets(), np.c_[X[:, 0], Y])
    pyplot.close("all")


def test_what_was_learnt_fits_the_same_structure_again(model):
    again = gp.GPRegressor(model.kernel_, likelihood=model.likelihood_, inference=None).fit(X, Y, dy=G)
    np.testing.assert_allclose(again.predict(QUERIES), model.predict(QUERIES), atol=0.05)
    warm = gp.GPRegressor(warm_start=True).fit(X[:10], Y[:10], dy=G[:10]).fit(X, Y, dy=G)
    assert "warm start" in warm.summary()
    np.testing.assert_allclose(warm.predict(QUERIES), model.predict(QUERIES), atol=0.05)


def frame_of(X):
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(X[:, 1], "D")
    return pd.DataFrame({"kind": np.resize(["a", "b"], len(X)), "x": X[:, 0], "when": when})


def test_a_frame_of_slopes_is_matched_by_name():
    X, y, G = runs(count=30)
    slopes = pd.DataFrame({"when": G[:, 1], "x": G[:, 0]})
    model = gp.GPRegressor().fit(frame_of(X), y + np.arange(30) % 2, dy=slopes)
    found = model.predict_gradient(frame_of(QUERIES))
    assert np.isnan(found[:, 0]).all()
    assert rmse(found[:, 1:], TRUE_SLOPES) < 0.05
    assert "slope_noise_var[when]" in model.summary()


def test_the_command_line_fits_and_predicts_slopes(tmp_path, capsys):
    data, path = str(tmp_path / "runs.csv"), str(tmp_path / "model.gpf")
    table = pd.DataFrame(np.c_[X, Y, G], columns=["a", "b", "y", "dy/da", "dy/db"])
    table.loc[3, "y"] = table.loc[5, "dy/db"] = np.nan
    table.to_csv(data, index=False)
    assert main(["fit", data, "--target", "y", "--gradients", "b=dy/db", "a=dy/da", "--out", path]) == 0
    assert "11 rows and 2 columns, with 23 slopes" in capsys.readouterr().out
    assert main(["predict", path, data, "--gradients"]) == 0
    (tmp_path / "found.csv").write_text(capsys.readouterr().out)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "found.csv")[["slope(a)", "slope(b)"]], G, atol=0.2)
    assert main(["fit", data, "--target", "y", "--gradients", "dy/da", "--out", path]) == 1
    assert "pairs such as x=dy_dx" in capsys.readouterr().err


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"kernel": gp.Matern(0.5)}, {}, "Matern12 is too rough"),
        ({"kernel": gp.RBF() + gp.White()}, {}, "White is too rough"),
        ({"solver": "features"}, {}, "no random features"),
        ({"solver": "state_space"}, {}, "takes no slopes"),
        ({"likelihood": "student_t"}, {}, "normal noise"),
        ({}, {"dy": G[:, :1]}, "each of X's 2 columns"),
        ({}, {"dy": G[:5]}, "12 rows but dy has 5"),
        ({}, {"dy": changed(G, (4, 1), np.inf)}, "dy has inf in row 4"),
        ({}, {"X": changed(X, (7, 0), np.nan)}, "missing cell in row 7"),
        ({}, {"y": Y * np.nan}, "at least one value"),
        ({}, {"y": changed(Y, 2, np.nan), "dy": changed(G, 2, np.nan)}, "NaN throughout row 2"),
        ({}, {"y": X}, "one output"),
        ({}, {"exposure": 2.0}, "no slopes"),
        ({}, {"X": frame_of(X), "dy": np.c_[Y, G]}, "'kind', which is a category"),
        ({}, {"X": frame_of(X), "dy": pd.DataFrame({"z": Y})}, "Unknown column of dy 'z'"),
    ],
)
def test_bad_input_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        gp.GPRegressor(**options).fit(**{"X": X, "y": Y, "dy": G} | arguments)
