import functools
import io

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import BASES, GRID, METHODS, SOLVERS, any_kernel, kriging, rmse, table, wave

import gpframe as gp
from gpframe.fitting import newton
from gpframe.model.joint import Model

X, Y = table(100, 2)
XQ = 0.7 * table(6, 2, seed=1)[0]
KERNEL = gp.RBF(columns=0, label="bend") + 2 * gp.Linear(columns=1)
every_fit = pytest.mark.parametrize("method", range(4), ids=["map", "laplace", "svi", "nuts"])
every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")


@functools.cache
def fitted(solver, method):
    return gp.GPRegressor(KERNEL, solver=solver, inference=METHODS[method]).fit(X, Y)


def fixed(kernel, solver="exact", **options):
    return gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=0.1, **options)


@every_fit
@every_solver
def test_components_add_up_and_recover_their_effects(solver, method):
    parts = fitted(solver, method).components(XQ)
    assert list(parts) == ["bend", "linear", "mean"]
    np.testing.assert_allclose(sum(mean for mean, _ in parts.values()), fitted(solver, method).predict(XQ), atol=1e-9)
    assert rmse(parts["bend"][0], np.sin(XQ[:, 0]) - np.sin(X[:, 0]).mean()) < 0.1
    assert max(std.max() for _, std in parts.values()) < 0.2


def test_a_components_band_is_that_of_the_centred_summand():
    a, b = gp.RBF(columns=0), gp.Matern(columns=1)
    rows = np.vstack([XQ, X])
    centre = np.hstack([np.eye(6), np.full((6, 100), -0.01)])
    cross = centre @ a.compute(rows, X)
    covariance = centre @ a.compute(rows) @ centre.T - cross @ np.linalg.solve(
        (a + b).compute(X) + 0.1 * np.eye(100), cross.T
    )
    np.testing.assert_allclose(fixed(a + b, mean="zero").fit(X, Y).components(XQ)["rbf"][1] ** 2, covariance.diagonal())


@given(any_kernel)
def test_every_summand_of_any_kernel_gets_its_own_label(kernel):
    model = fixed(kernel).fit(X[:15], Y[:15])
    parts = model.components(XQ)
    assert len(parts) == len(kernel.summands()) + 1
    np.testing.assert_allclose(sum(mean for mean, _ in parts.values()), model.predict(XQ), atol=1e-7)


@every_fit
@every_solver
def test_draws_have_the_predicted_mean_and_covariance(solver, method):
    model = fitted(solver, method)
    (mean, covariance), draws = model.predict(XQ, return_cov=True, latent=True), model.sample(XQ, 4000)
    np.testing.assert_allclose(covariance.diagonal(), model.predict(XQ, True, latent=True)[1] ** 2, rtol=1e-6)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(6), atol=0.12)


@pytest.mark.parametrize("method", [0, 2])
@every_solver
def test_predictions_are_differentiable_in_x(solver, method):
    model = fitted(solver, method)
    both = lambda rows: (*model.predict(rows, return_std=True), model.predict_interval(rows)[1])  # noqa: E731
    assert torch.autograd.gradcheck(both, torch.tensor(XQ[:2], requires_grad=True), fast_mode=True)


@pytest.mark.parametrize("mean", BASES)
def test_leave_one_out_equals_refitting(mean):
    rows, y, known = X[:25], Y[:25], np.linspace(0, 0.2, 25)
    found = fixed(gp.Matern(), mean=mean).fit(rows, y, known).loo()
    others = [np.arange(25) != i for i in range(25)]
    refits = [kriging(gp.Matern(), rows[k], y[k], 0.1 + known[k], rows[~k], BASES[mean]) for k in others]
    means, stds = np.array([m[0] for m, _ in refits]), np.sqrt([c[0, 0] for _, c in refits] + known + 0.1)
    np.testing.assert_allclose([found.mean, found.std], [means, stds], atol=1e-9)
    expected = rmse(means, y), -stats.norm.logpdf(y, means, stds).mean(), np.mean(np.abs(y - means) < 1.96 * stds)
    assert (found.rmse, found.nlpd, found.coverage) == pytest.approx(expected)


@every_fit
@every_solver
def test_leave_one_out_is_near_the_exact_solvers_under_every_fit(solver, method):
    model, expected = fitted(solver, method), fitted(SOLVERS[0], 0).loo()
    assert model.loo().nlpd == pytest.approx(expected.nlpd, abs=0.06)
    if model.samples_ is None:
        return
    pointwise = model.to_arviz()["log_likelihood"]["y"]
    assert pointwise.dims == ("chain", "draw", "row")
    assert -float(pointwise.mean()) == pytest.approx(expected.nlpd, abs=0.08)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=7), st.sampled_from(list(BASES)))
def test_any_run_of_updates_equals_conditioning_from_scratch(sizes, mean):
    kernel, seen = gp.RBF() + gp.Linear(), sizes[0]
    model = fixed(kernel, mean=mean).fit(X[:seen], Y[:seen])
    for size in sizes:
        model.update(X[seen : seen + size], Y[seen : seen + size])
        seen += size
    scratch = fixed(kernel, mean=mean).fit(X[:seen], Y[:seen])
    np.testing.assert_allclose(model.predict(XQ, True), scratch.predict(XQ, True), atol=1e-7, rtol=1e-7)
    assert model.log_marginal_likelihood() == pytest.approx(scratch.log_marginal_likelihood(), abs=1e-7)


@every_fit
@every_solver
def test_an_update_learns_a_new_region_and_keeps_the_hyperparameters(solver, method):
    x, y = wave(140)
    old = x[:, 0] < 0.5
    model = gp.GPRegressor(gp.RBF(), solver=solver, inference=METHODS[method]).fit(x[old], y[old])
    before = dict(model.hyperparameters_)
    with pytest.raises(gp.InputError, match="NaN"):
        model.update([[1.0]], [np.nan])
    assert rmse(model.update(x[~old], y[~old]).predict(GRID), np.sin(2 * GRID)) < 0.06
    assert (model.hyperparameters_, len(model.loo().mean)) == (before, 140)


def test_compare_ranks_the_right_kernel_first():
    ranking = gp.compare(["Linear", gp.Matern(0.5), "RBF"], *wave())
    assert list(ranking.index) == ["RBF", "Matern(nu=0.5)", "Linear"]
    assert ranking.loc["Linear", "behind"] > 5 * ranking.loc["Linear", "behind_se"]


def test_importance_finds_the_columns_that_matter_whatever_their_units():
    rows, y = table(200, 4)
    model = gp.GPRegressor().fit(rows * [1e3, 1, 1, 1e-3], y)
    np.testing.assert_allclose(model.feature_importances_, [0.63, 0, 0, 0.37], atol=0.08)


@pytest.mark.parametrize(
    ("options", "y", "note"),
    [
        ({}, np.random.default_rng(3).normal(size=100), "all noise"),
        ({"kernel": gp.RBF(columns=0) + gp.Linear(columns=1)}, Y - 0.5 * X[:, 1], "'linear' has collapsed"),
        ({"priors": {"signal_var": dist.Uniform(1e-3, 1e-2)}}, Y, "signal_var is at its upper bound"),
        ({"kernel": gp.RBF(5), "inference": None, "noise_var": 0.0}, Y, "Jitter"),
    ],
)
def test_the_summary_raises_each_doubt_only_where_it_is_due(options, y, note):
    assert note in gp.GPRegressor(**options).fit(X, y).summary()
    assert "\n- " not in fitted(SOLVERS[0], 0).summary()


def test_an_unfinished_fit_is_reported(monkeypatch):
    monkeypatch.setattr(newton, "maximize", functools.partial(newton.maximize, max_steps=1))
    with pytest.warns(gp.GPFrameWarning, match="not converged"):
        assert "not converged" in gp.GPRegressor().fit(X, Y).summary()


def test_a_warm_start_reaches_the_same_fit_in_fewer_steps(monkeypatch):
    steps = []
    monkeypatch.setattr(Model, "at", lambda *args, at=Model.at: steps.append(1) or at(*args))
    cold = gp.GPRegressor().fit(X, Y)
    cold_steps = len(steps)
    warm = gp.GPRegressor(warm_start=True).fit(X[:99], Y[:99])
    steps.clear()
    np.testing.assert_allclose(warm.fit(X, Y).predict(XQ), cold.predict(XQ), atol=1e-3)
    assert len(steps) < cold_steps / 2


def frame(n, seed):
    rng = np.random.default_rng(seed)
    days, shop = rng.uniform(0, 70, n), rng.choice(["east", "north", "$x^{$"], n)
    rows = pd.DataFrame(
        {
            "when": pd.Timestamp("2021-03-01") + pd.to_timedelta(days, "D"),
            "shop": shop,
            "_$ per $_{": rng.normal(size=n),
        }
    )
    return rows, np.sin(2 * np.pi * days / 7) + (shop == "east") + 0.05 * rng.normal(size=n)


def test_dates_count_in_days_and_a_category_has_one_length_scale():
    (rows, y), (new, truth) = frame(150, 0), frame(30, 1)
    model = gp.GPRegressor(gp.Periodic(columns="when") + gp.RBF(ard=True, columns=[1, 2])).fit(rows, y)
    assert model.hyperparameters_["periodic.period"] == pytest.approx(7, rel=0.01)
    assert model.hyperparameters_["rbf.length_scale"].shape == (2,)
    assert list(model.feature_names_in_) == list(rows)
    mean = model.predict(new)
    assert rmse(mean, truth) < 0.1
    with pytest.raises(gp.InputError, match="'when'.*time zone"):
        model.predict(new.assign(when=new["when"].dt.tz_localize("Asia/Tokyo")))
    for spelling in (new.astype(str), new.astype({"shop": "category"}), new.to_numpy()):
        np.testing.assert_allclose(model.predict(spelling), mean, atol=1e-8)
    with pytest.warns(gp.GPFrameWarning, match="'west'"):
        assert model.predict(new.assign(shop="west"), True)[1].min() > 2 * model.predict(new, True)[1].max()
    with pytest.raises(gp.InputError, match="must hold dates"):
        model.predict(new.assign(when=2021.5))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,5", "2,5", "3"], "'1,5'.*neither a plain number"),
        (["12 kg", "3.5kg", "7 kg"], "'12 kg'"),
        (["01/02/2020", "03/02/2020", "04/02/2020"], "nor a date"),
        (["2020-01-02", "soon", "2020-01-04"], "'soon' in row 1"),
    ],
)
def test_text_that_is_not_a_category_is_refused(cells, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor().fit(pd.DataFrame({"c": cells}), [1, 2, 3])


@pytest.mark.parametrize("kind", ["fit", "components", "calibration", "hyperparameters", "importance"])
def test_each_plot_draws_and_keeps_names_as_text(kind):
    figure = gp.GPRegressor(inference=gp.LaplaceApproximation(8)).fit(*frame(40, 0)).plot(kind, column=2)
    figure.savefig(io.BytesIO(), format="png")  # A name that was parsed as mathematics would raise.
    assert all(axes.has_data() for axes in figure.axes)
    plt.close(figure)


def test_the_fit_plot_shows_the_prediction():
    model = gp.GPRegressor().fit(*wave())
    x, y = (figure := model.plot("fit", [[5.0]])).axes[0].lines[0].get_data()
    assert x[-1] == 5
    np.testing.assert_allclose(y, model.predict(x))
    plt.close(figure)


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        gp.GPRegressor(),
        gp.GPRegressor(gp.Scale(gp.RBF()) + gp.Linear()),
        gp.GPClassifier(),
        gp.RandomFeatures(num_rffs=16),
    ],
    ids=str,
)
def test_scikit_learns_own_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: repr(r["exception"])[:300] for r in results if r["status"] == "failed"} == {}


def test_a_grid_search_chooses_a_kernel_inside_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), gp.GPRegressor())
    search = GridSearchCV(pipeline, {"gpregressor__kernel_choice": ["Linear", "RBF"]}, cv=3).fit(*wave())
    assert search.best_params_ == {"gpregressor__kernel_choice": "RBF"}


@every_solver
def test_joblib_can_carry_a_fitted_model(solver):
    joblib.dump(fitted(solver, 2), buffer := io.BytesIO())
    np.testing.assert_allclose(joblib.load(io.BytesIO(buffer.getvalue())).predict(XQ), fitted(solver, 2).predict(XQ))
