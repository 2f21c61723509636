import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import gpframe as gp
from gpframe.cli.main import main

NEW = np.linspace(0.3, 9.7, 150)[:, None]


def truth(X, sign=-1.5):
    """A wiggly output, one that follows it in other units, and an unrelated one."""
    x = np.asarray(X)[:, 0]
    first = np.sin(2 * x) + 0.5 * np.sin(5 * x)
    return np.column_stack([first, 1000 * (sign * first + 0.2 * np.sin(0.5 * x)) + 50, np.cos(0.7 * x)])


def followed(seed=0, sign=-1.5, rows=120):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (rows, 1))
    Y = truth(X, sign) + rng.normal(size=(rows, 3)) * [0.1, 50, 0.1]
    Y[20:, 1] = np.nan
    return X, pd.DataFrame(Y, columns=["cheap", "dear", "other"])


def mixed(rows, outputs, seed=0, shared_noise=0.0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(rows + 200, 2))
    F = np.sin(X @ [[5, -2], [1, 4]] + [0, 1]) @ rng.normal(size=(2, outputs)) * 10.0 ** rng.integers(-2, 3, outputs)
    noise = np.sqrt(1 - shared_noise) * rng.normal(size=F.shape) + np.sqrt(shared_noise) * rng.normal(size=(len(X), 1))
    Y = F + 0.2 * F.std(0) * noise
    return X[:rows], Y[:rows], X[rows:], F[rows:], Y[rows:]


def rmse(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2, 0))


@pytest.fixture(scope="module")
def model():
    return gp.GPRegressor().fit(*followed())


@pytest.fixture(scope="module")
def many():
    return gp.GPRegressor().fit(*mixed(90, 6)[:2])


@pytest.mark.parametrize("sign", [-1.5, 2.0])
def test_twenty_rows_learn_from_a_well_measured_output_and_an_unrelated_one_is_left_alone(sign):
    X, Y = followed(1, sign)
    model = gp.GPRegressor().fit(X, Y)
    found, alone = model.predict(NEW), gp.GPRegressor().fit(X[:20], Y.dear[:20]).predict(NEW)
    assert rmse(found, truth(NEW, sign))[1] < 0.3 * rmse(alone, truth(NEW, sign)[:, 1])
    np.testing.assert_allclose(found[:, 2], gp.GPRegressor().fit(X, Y.other).predict(NEW), atol=1e-9)
    assert np.sign(sign) * model.output_correlation_[0, 1] > 0.95
    np.testing.assert_allclose(model.output_correlation_[2], [0, 0, 1], atol=0.1)


def test_predictions_equal_the_dense_formula_at_the_reported_hyperparameters():
    X, Y = followed()
    Y = Y.to_numpy()[:, :2]
    model = gp.GPRegressor(gp.RBF(), inference="map").fit(X, Y)
    values, (rows, outputs) = model.hyperparameters_, np.nonzero(~np.isnan(Y))
    B = model.output_correlation_ * np.sqrt(np.outer(values["signal_var"], values["signal_var"]))

    def kernel(a, i, b, j):
        return np.exp(-0.5 * (a - b.T) ** 2 / values["length_scale"][0] ** 2) * B[np.ix_(i, j)]

    inverse = np.linalg.inv(kernel(X[rows], outputs, X[rows], outputs) + np.diag(values["noise_var"][outputs]))
    H, y = np.eye(2)[outputs], Y[rows, outputs]
    A = np.linalg.inv(H.T @ inverse @ H)
    beta = A @ H.T @ inverse @ y
    queries, which = np.tile(NEW[::30], (2, 1)), np.repeat([0, 1], 5)
    cross = kernel(queries, which, X[rows], outputs)
    rest = np.eye(2)[which] - cross @ inverse @ H
    mean = beta[which] + cross @ inverse @ (y - H @ beta)
    covariance = kernel(queries, which, queries, which) - cross @ inverse @ cross.T + rest @ A @ rest.T
    found, std = model.predict(NEW[::30], return_std=True)
    np.testing.assert_allclose(found.T.ravel(), mean, rtol=1e-6)
    np.testing.assert_allclose(std.T.ravel() ** 2, covariance.diagonal() + values["noise_var"][which], rtol=1e-5)
    own = model.predict(NEW[::30], return_cov=True, latent=True)[1]
    np.testing.assert_allclose(own[..., 1], covariance[5:, 5:], rtol=1e-4, atol=1e-3)
    draws = model.sample(NEW[::30], 20_000).transpose(0, 2, 1).reshape(20_000, -1)
    expected = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    np.testing.assert_allclose(np.corrcoef(draws.T), expected, atol=0.04)
    # The dear output is left out one value at a time.
    precision = inverse - inverse @ H @ A @ H.T @ inverse
    left_out = y - precision @ y / precision.diagonal()
    np.testing.assert_allclose(model.loo().mean[:20, 1], left_out[outputs == 1], rtol=1e-6)


@pytest.mark.parametrize("shared_noise", [0.0, 0.7])
def test_the_kronecker_solver_equals_the_dense_one(shared_noise):
    from dataclasses import replace

    from gpframe.solvers.base import Need, Uncertainty

    group = gp.GPRegressor(inference="map").fit(*mixed(80, 5, 1, shared_noise)[:2])._several.fit.groups[0]
    own, x = group.fit.model, group.fit.result.x + 0.05
    assert (own.solver, group.shares_noise) == ("kronecker", shared_noise > 0)
    dense, rows = replace(own, solver=gp.Exact()), own.data.X[::37] * torch.tensor([0.9, 0.9, 0, 1])
    found, expected = ((m.at(x).value, m.at(x, Need.CURVATURE).slope(), m.at(x).posteriors()[0]) for m in (own, dense))
    assert found[0] == pytest.approx(expected[0], abs=1e-6)
    np.testing.assert_allclose(found[1].gradient, expected[1].gradient, atol=1e-5)
    np.testing.assert_allclose(found[1].information, expected[1].information, rtol=1e-5, atol=1e-3)
    for job in (lambda p: p.predict(rows, Uncertainty.COVARIANCE), lambda p: p.leave_sets_out(group.grid)):
        torch.testing.assert_close(vars(job(found[2])), vars(job(expected[2])))


def test_the_gradient_in_every_hyperparameter_equals_differences(model):
    joint = model._several.fit.groups[0].fit
    x = joint.result.x + 0.1
    steps = 1e-5 * np.eye(len(x))
    expected = [(joint.model.at(x + step).value - joint.model.at(x - step).value) / 2e-5 for step in steps]
    np.testing.assert_allclose(joint.model.at(x).slope().gradient, expected, rtol=1e-4, atol=1e-4)


def test_many_complete_outputs_share_their_rows_and_beat_separate_fits(many):
    X, Y, new, F, observed = mixed(90, 6)
    alone = np.column_stack([gp.GPRegressor().fit(X, y).predict(new) for y in Y.T[:3]])
    assert np.mean(rmse(many.predict(new), F)[:3] / rmse(alone, F[:, :3])) < 0.9
    low, high = many.predict_interval(new)
    assert 0.92 < np.mean((low < observed) & (observed < high)) < 0.98
    mean, std = many.predict(new[:4], return_std=True, latent=True)
    draws = many.sample(new[:4], 8000)
    np.testing.assert_allclose((draws.mean(0) - mean) / std, 0, atol=0.06)
    np.testing.assert_allclose(draws.std(0), std, rtol=0.05)
    np.testing.assert_allclose(sum(part[0] for part in many.components(new[:4]).values()), mean, rtol=1e-6)


def test_outputs_beyond_one_joint_model_are_taken_in_batches_and_keep_their_correlations(monkeypatch):
    monkeypatch.setattr("gpframe.choice.outputs.procedure._MOST_TOGETHER", 6)
    X, Y, new, F, _ = mixed(120, 12)
    model = gp.GPRegressor("RBF(ard=True)", inference="map").fit(X, Y)
    assert "in 2 batches" in model.summary()
    assert (rmse(model.predict(new), F) < 0.15 * F.std(0)).all()
    close = np.abs(expected := np.corrcoef(F.T)) > 0.95
    assert close.sum() > 24
    np.testing.assert_allclose(model.output_correlation_[close], expected[close], atol=0.15)


def test_an_output_with_other_length_scales_among_many_gets_its_own_fit():
    X, Y, new, *_ = mixed(120, 6)
    odd = np.sin(25 * X[:, 0]) + 0.05 * np.random.default_rng(1).normal(size=120)
    found = gp.GPRegressor().fit(X, np.column_stack([Y, odd])).predict(new)[:, -1]
    np.testing.assert_allclose(found, gp.GPRegressor().fit(X, odd).predict(new), atol=1e-9)


def test_correlated_noise_fills_a_gap_from_the_rest_of_its_row_with_honest_intervals():
    X, Y, *_ = mixed(300, 2, 3, shared_noise=0.9)
    gaps = Y.copy()
    gaps[150:, 1] = np.nan
    model = gp.GPRegressor().fit(X, gaps)
    mean, std = (values[:, 1] for values in model.predict(X[150:], return_std=True))
    elsewhere = model.predict(X[150:] + 1e-9)[:, 1]
    # Noise with a correlation of 0.9 leaves √(1 - 0.81) = 0.44 of its spread.
    assert rmse(mean, Y[150:, 1]) < 0.6 * rmse(elsewhere, Y[150:, 1])
    assert 0.9 < np.mean(np.abs(mean - Y[150:, 1]) < 1.96 * std) < 0.99
    np.testing.assert_allclose(model.predict(X[150:], latent=True)[:, 1], elsewhere, rtol=1e-5, atol=1e-6)


@settings(max_examples=4)
@given(st.floats(1e-6, 1e6), st.floats(-1e3, 1e3), st.booleans(), st.permutations(range(3)))
def test_units_signs_and_the_order_of_the_outputs_change_nothing(scale, shift, negative, order):
    X, Y = followed(rows=70)
    Y, factor = Y.to_numpy(), np.array([1, -scale if negative else scale, 1])
    before = gp.GPRegressor("Matern", inference="map").fit(X, Y).predict(NEW, return_std=True)
    moved = ((Y + shift) * factor)[:, order]
    mean, std = gp.GPRegressor("Matern", inference="map").fit(X, moved).predict(NEW, return_std=True)
    back = np.argsort(order)
    np.testing.assert_allclose((mean[:, back] / factor - shift - before[0]) / before[1], 0, atol=0.02)
    np.testing.assert_allclose(std[:, back] / np.abs(factor), before[1], rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        *({"solver": solver} for solver in ("exact", gp.Sparse(120), gp.Neighbors(), gp.Features(2000), "state_space")),
        *(
            {"inference": method}
            for method in (
                "laplace",
                gp.SVI(),
                gp.NUTS(draws=20, warmup=20, chains=1, max_tree_depth=3, surrogate=False),
            )
        ),
        {"likelihood": "student_t"},
        {"mean": "linear", "dtype": "float32"},
        {"priors": {"length_scale": dist.LogNormal(0.0, 1.0), "noise_var": dist.LogNormal(0.0, 10.0)}},
        {"kernel": gp.Matern(2.5, 0.8), "fixed": ["length_scale"]},
        {"kernel": "Matern + Linear"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(R-hat|effective|diverg)")
def test_every_option_couples_and_survives_a_file(options, tmp_path):
    X, Y = followed(3, rows=80)
    model = gp.GPRegressor(**{"kernel": "Matern"} | options).fit(X, Y.iloc[:, :2])
    mean, std = model.predict(NEW, return_std=True)
    assert rmse(mean, truth(NEW)[:, :2])[1] < 300  # Its spread is 1,200, and a separate fit errs by 700.
    assert "dear: 20 rows, fitted with others" in model.summary()
    model.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(NEW, return_std=True), (mean, std), rtol=1e-4)
    if model.samples_ is not None:
        posterior = model.to_arviz().posterior
        assert posterior.noise_var.dims == ("chain", "draw", "output")
        assert 15**2 < np.median(model.samples_["noise_var"][..., 1]) < 200**2
        assert posterior.output_correlation.sel(output="cheap", other_output="dear").mean() < -0.9


def test_counts_are_coupled_on_the_log_scale_with_their_exposure():
    rng = np.random.default_rng(0)
    X, years = rng.uniform(0, 10, (120, 1)), rng.uniform(1, 3, 120)
    Y = rng.poisson(years[:, None] * np.exp(np.sin(2 * X) * [1, -1] + [3, 4])).astype(float)
    Y[15:, 1] = np.nan
    model = gp.GPRegressor("RBF", likelihood="poisson").fit(X, Y, exposure=years)
    np.testing.assert_allclose(model.predict(NEW, exposure=2)[:, 1], 2 * np.exp(4 - np.sin(2 * NEW[:, 0])), rtol=0.3)
    Y[7, 1] = 0.5
    with pytest.raises(gp.InputError, match="Output 1.*row 7"):
        model.fit(X, Y)


def test_known_and_fixed_noise_are_in_each_output_s_own_units():
    X, Y = followed()
    known = gp.GPRegressor("Matern").fit(X, Y, y_var=[0.01, 2500, 0.01])
    assert (known.hyperparameters_["noise_var"] < [0.005, 1500, 0.005]).all()
    both = (known.predict(NEW, return_std=True, **given)[1] ** 2 for given in ({}, {"y_var": 0}))
    np.testing.assert_allclose(np.subtract(*both).mean(0), [0.01, 2500, 0.01])
    fixed = gp.GPRegressor(noise_var=0.02, fixed=["noise_var"]).fit(X, Y / [1, 300, 1])
    np.testing.assert_allclose(fixed.hyperparameters_["noise_var"], 0.02)
    assert fixed.output_correlation_[0, 1] < -0.9


def test_given_hyperparameters_make_independent_outputs():
    X, Y = followed()
    model = gp.GPRegressor(gp.RBF(0.5), noise_var=0.01, inference=None)
    np.testing.assert_allclose(model.fit(X, Y).predict(NEW)[:, 0], model.fit(X, Y.cheap).predict(NEW))
    assert not hasattr(model, "output_correlation_")


@pytest.mark.parametrize("gap", [False, True])
def test_an_update_equals_conditioning_on_all_the_rows(many, gap, tmp_path):
    *_, new, _, observed = mixed(90, 6)
    observed[3, 2] = np.nan if gap else observed[3, 2]
    many.save(tmp_path / "model.gpf")
    at_once = gp.load(tmp_path / "model.gpf").update(new[:10], observed[:10])
    in_steps = gp.load(tmp_path / "model.gpf").update(new[:2], observed[:2]).update(new[2:10], observed[2:10])
    np.testing.assert_allclose(*(m.predict(new, return_std=True) for m in (at_once, in_steps)), rtol=1e-6)
    before, after = (m.predict(new[:10], return_std=True, latent=True)[1] for m in (many, at_once))
    assert (after.mean(0) < before.mean(0)).all()
    assert np.isnan(at_once.loo().mean).sum() == gap


def test_an_update_of_one_output_informs_the_other_and_matches_columns_by_name(model, tmp_path):
    model.save(tmp_path / "model.gpf")
    beyond = np.linspace(10, 12, 30)[:, None]
    more = pd.DataFrame({"other": np.nan, "dear": np.nan, "cheap": truth(beyond)[:, 0]})
    updated = gp.load(tmp_path / "model.gpf").update(beyond, more)
    errors = [rmse(m.predict(beyond), truth(beyond))[1] for m in (updated, model)]
    assert errors[0] < 0.3 * errors[1]


def test_tables_with_dates_categories_gaps_and_copies():
    X, Y = followed()
    frame = pd.DataFrame({"x": X[:, 0], "site": list("ab") * 60, "z": np.random.default_rng(0).normal(size=120)})
    frame.loc[::7, "z"] = np.nan
    model = gp.GPRegressor().fit(pd.concat([frame, frame]), pd.concat([Y, Y]))
    assert rmse(model.predict(frame[["z", "site", "x"]]), truth(X))[1] < 200
    found = model.loo().mean
    np.testing.assert_array_equal(found[:120], found[120:])
    assert model.sample(frame[:8], 3).shape == (3, 8, 3)
    assert model.update(frame[:8], Y[:8]).importance()["x"] > 0.9
    months = pd.DataFrame({"month": pd.date_range("2020-01-01", periods=48, freq="MS")})
    season = np.sin(np.arange(54) * np.pi / 6)[:, None] * [1, -40] + [5, 100]
    noisy = season[:48] + np.random.default_rng(0).normal(size=(48, 2)) * [0.05, 2]
    ahead = gp.GPRegressor().fit(months, pd.DataFrame(noisy, columns=["a", "b"])).forecast(6)
    assert ahead.index[0] == pd.Timestamp("2024-01-01")
    np.testing.assert_allclose(ahead["b", "mean"], season[48:, 1], atol=6)


def test_scores_and_densities_skip_what_was_not_measured(model):
    X, Y = followed(5)
    mean, std = model.predict(X, return_std=True)
    density = model.log_predictive_density(X, Y)
    np.testing.assert_array_equal(np.isnan(density), Y.isna())
    np.testing.assert_allclose(density[:, 2], stats.norm.logpdf(Y.other, mean[:, 2], std[:, 2]), atol=0.05)
    assert model.score(X, Y) == pytest.approx(np.mean(1 - np.nanmean((Y - mean) ** 2, 0) / np.nanvar(Y, 0)))


def test_predictions_are_differentiable_and_each_output_has_its_own_regressor(model, many, device):
    for own, rows in [(model, torch.tensor(NEW[::50])), (many, torch.tensor([[0.3, 0.4]], dtype=torch.float64))]:
        assert torch.autograd.gradcheck(
            lambda X, own=own: own.predict(X, True), rows.to(device).requires_grad_(), atol=1e-2
        )
    dear = model.outputs_["dear"]
    np.testing.assert_allclose(dear.predict(NEW), model.predict(NEW)[:, 1])
    with pytest.raises(gp.InputError, match="whole model"):
        dear.update(NEW, NEW[:, 0])


@pytest.mark.parametrize("kind", [None, "components", "calibration", "importance", "correlation"])
def test_plots_name_each_output(model, kind):
    from matplotlib import pyplot, text

    figure = model.plot(kind, *followed(5)) if kind in (None, "calibration") else model.plot(kind)
    assert {"cheap", "dear", "other"} <= {label.get_text() for label in figure.findobj(text.Text)}
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda Y: Y.assign(dear=np.nan), "'dear' of y is missing in every row"),
        (lambda Y: Y.replace(Y.other[4], np.inf), "inf in row 4, column 'other'"),
        (lambda Y: Y[:50], "each of X's 120 rows"),
        (lambda Y: Y.set_axis(list("aab"), axis=1), "more than one column named 'a'"),
        (lambda Y: np.zeros((120, 501)), "the limit is 500"),
    ],
)
def test_bad_outputs_are_named_and_the_earlier_fit_is_kept(model, change, message):
    X, Y = followed()
    before = model.predict(NEW)
    with pytest.raises(gp.InputError, match=message):
        model.fit(X, change(Y))
    np.testing.assert_array_equal(model.predict(NEW), before)


def test_the_command_line_takes_several_targets(tmp_path, capsys, model):
    X, Y = followed()
    data, saved, plot = (str(tmp_path / name) for name in ("data.csv", "model.gpf", "fit.png"))
    Y.assign(x=X[:, 0]).to_csv(data, index=False)
    targets = ["--target", "cheap", "--target", "DEAR", "--target", "other"]
    assert main(["fit", data, *targets, "--out", saved, "--plot", plot]) == 0
    assert "Correlation" in capsys.readouterr().out
    assert main(["predict", saved, data]) == 0
    (tmp_path / "out.csv").write_text(capsys.readouterr().out)
    found = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(found[["cheap_mean", "dear_mean", "other_mean"]], model.predict(X), rtol=1e-4)
    assert main(["forecast", data, *targets, "--steps", "3"]) == 1
    assert "one --target" in capsys.readouterr().err


def test_coregion_pairs_with_any_kernel_on_a_category_column():
    X, Y = followed()
    long = pd.DataFrame({"x": [*X[:, 0], *X[:20, 0]], "output": ["a"] * 120 + ["b"] * 20})
    kernel = gp.Matern(columns=["x"]) * gp.Coregion(2, columns=["output"])
    model = gp.GPRegressor(kernel).fit(long, [*Y.cheap, *Y.dear[:20] / 1000])
    found = model.predict(pd.DataFrame({"x": NEW[:, 0], "output": "b"}))
    assert rmse(found, truth(NEW)[:, 1] / 1000) < 0.25
    with pytest.raises(gp.InputError, match="count=2"):
        gp.Coregion().compute([0, 2])
