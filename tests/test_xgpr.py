import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import differences, rmse, table

import gpframe as gp

(X, Y), (XQ, YQ) = table(500), table(300, seed=1)
DATASET = gp.build_regression_dataset(X, Y, chunk_size=200)


def test_the_specifications_constructor_call_works_as_written():
    model = gp.xGPRegression(
        num_rffs=2048,
        variance_rffs=512,
        kernel_choice="MiniARD",
        device="cuda",
        kernel_settings={"split_points": [21, 36]},
    )
    assert model.get_hyperparams() is None


@pytest.mark.parametrize(
    ("choice", "options", "count"),
    [
        ("RBF", {"matern_nu": 2.5, "intercept": True}, 2),
        ("Matern", {"matern_nu": 1.5}, 2),
        ("Cauchy", {}, 2),
        ("RBFLinear", {}, 2),
        ("Linear", {}, 1),
        ("MiniARD", {"split_points": [1, 4]}, 4),
    ],
)
def test_tuned_values_can_be_set_on_a_new_model(choice, options, count):
    tuned, fresh = (gp.xGPRegression(256, kernel_choice=choice, kernel_settings=options) for _ in range(2))
    values, _, score = tuned.tune_hyperparams_crude(DATASET, max_bayes_iter=5)
    tuned.fit(DATASET, mode="exact")
    mean, variance = tuned.predict(XQ, get_var=True)
    assert values.shape == (count,)
    assert score == pytest.approx(fresh.exact_nmll(values, DATASET))
    assert 0.9 < np.mean(np.abs(YQ - mean) < 1.96 * variance**0.5) < 0.99
    fresh.set_hyperparams(values, DATASET)
    fresh.fit(DATASET)
    np.testing.assert_allclose(fresh.get_hyperparams(), values)
    assert rmse(fresh.predict(XQ), mean) < 0.03
    assert np.median(fresh.predict(XQ, get_var=True)[1] / variance) == pytest.approx(1, abs=0.1)


def test_the_values_are_the_logs_of_a_noise_ratio_and_of_inverse_lengths():
    model = gp.xGPRegression(64, kernel_choice="MiniARD", kernel_settings={"split_points": [2]})
    model.set_hyperparams(np.log([0.1, 0.5, 0.25]), DATASET)
    model.fit(DATASET)
    values = model.model_.hyperparameters_
    assert [*values["length_scale"], values["noise_var"] / values["signal_var"]] == pytest.approx([2, 4, 0.01])


def test_rbf_linear_keeps_its_curve_when_the_columns_are_in_large_units():
    model = gp.xGPRegression(256, kernel_choice="RBFLinear")
    model.tune_hyperparams(gp.build_regression_dataset(1e3 * X, Y))
    assert rmse(model.predict(1e3 * XQ), YQ) < 0.15  # A plane gives 0.32.


def test_tuning_keeps_to_its_bounds():
    values = gp.xGPRegression(64).tune_hyperparams(DATASET, bounds=np.array([[1, 2], [0, 1]]))[0]
    assert values == pytest.approx([1, 0], abs=1e-3)


def test_the_other_values_are_tuned_again_once_the_ratio_meets_its_bound():
    model, dataset = gp.xGPRegression(64), gp.build_regression_dataset(X, Y + 2, normalize_y=False)
    values, _, score = model.tune_hyperparams(dataset, [[-1, 1], [-5, 1]])
    assert [values[0], score] == pytest.approx([-1, model.exact_nmll(values, dataset)])
    assert all(score < model.exact_nmll(values + np.array([0, step]), dataset) for step in (-0.05, 0.05))


@pytest.mark.parametrize("options", [{}, {"intercept": False}])
def test_ys_units_change_nothing_but_the_predictions(options):
    found = []
    for factor, shift in [(1, 0), (1000, 1e5)]:
        dataset = gp.build_regression_dataset(X, factor * Y + shift)
        model = gp.xGPRegression(64, kernel_settings=options)
        values, _, score = model.tune_hyperparams(dataset, starting_hyperparams=[-1, -1])
        mean, variance = model.predict(XQ, None, True)
        assert score == pytest.approx(model.exact_nmll(values, dataset))
        found.append([*values, score, *(mean - shift) / factor, *variance / factor**2])
    np.testing.assert_allclose(*found, atol=1e-5)


@settings(max_examples=10)
@given(st.sampled_from(["RBF", "Matern", "RBFLinear", "MiniARD"]), st.floats(-3, 1), st.floats(-2, 0), st.booleans())
def test_the_gradient_is_that_of_the_score(choice, log_ratio, log_sigma, intercept):
    shared = {"matern_nu": 1.5, "split_points": [2], "conv_width": 9, "intercept": intercept}
    model = gp.xGPRegression(32, kernel_choice=choice, kernel_settings=shared)
    values = np.array([log_ratio, log_sigma, -1][: 3 if choice == "MiniARD" else 2])
    score, gradient = model.exact_nmll_gradient(values, DATASET)
    assert score == pytest.approx(model.approximate_nmll(values, DATASET))
    expected = differences(lambda x: model.exact_nmll(x, DATASET), values)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-3)


def fitted(**arguments):
    model = gp.xGPRegression(64, **arguments)
    model.set_hyperparams([-2, -1], xdim=(500, 5))
    model.fit(DATASET)
    return model


@pytest.mark.parametrize(
    ("name", "value", "keeps_values"),
    [
        ("random_seed", 5, True),
        ("variance_rffs", 8, True),
        ("kernel_choice", "Cauchy", False),
        ("kernel_spec_parms", {"intercept": False}, False),
    ],
)
def test_a_changed_attribute_discards_the_fit_and_takes_effect(name, value, keeps_values):
    model = fitted()
    before = model.predict(XQ, get_var=True)
    setattr(model, name, value)
    with pytest.raises(RuntimeError, match="not fitted"):
        model.predict(XQ)
    assert (model.get_hyperparams() is not None) == keeps_values
    model.set_hyperparams([-2, -1], DATASET)
    model.fit(DATASET)
    expected = fitted(**{name.replace("spec_parms", "settings"): value}).predict(XQ, get_var=True)
    np.testing.assert_allclose(model.predict(XQ, get_var=True), expected)
    assert not np.allclose(before, expected)


def test_a_fit_takes_a_preconditioner_and_reports_its_one_pass():
    model = gp.xGPRegression(64)
    model.set_hyperparams(dataset=DATASET)
    assert model.get_hyperparams().tolist() == [0, 0]
    assert model.kernel.get_bounds().shape == (2, 2)
    preconditioner, _ = model.build_preconditioner(DATASET, max_rank=32, method="srht_2")
    assert model.fit(DATASET, preconditioner, 1e-6, run_diagnostics=True) == (1, [])
    assert model.fit(DATASET) is None


def test_a_fit_without_values_says_that_it_tunes(capsys):
    (model := gp.xGPRegression(64)).fit(DATASET)
    assert "tuned first" in capsys.readouterr().out
    assert rmse(model.predict(XQ), YQ) < 0.2


class Chunks(gp.DatasetBaseclass):
    """It fills one buffer again for each chunk, as a reader of a database might."""

    def get_chunked_data(self):
        buffer = np.empty((100, 5))
        for start in range(0, 500, 100):
            buffer[:] = X[start : start + 100]
            yield buffer, (Y[start : start + 100] - self.get_ymean()) / self.get_ystd(), None

    def get_chunked_x_data(self):
        return ((x, None) for x, _, _ in self.get_chunked_data())


def test_files_and_a_class_of_ones_own_give_the_results_of_arrays(tmp_path):
    paths = [[tmp_path / f"{name}{index}.npy" for index in range(2)] for name in "xy"]
    for files, values in zip(paths, (X, Y), strict=True):
        for path, piece in zip(files, np.split(values, [200]), strict=True):
            np.save(path, piece)
    model, found = gp.xGPRegression(64), []
    for dataset in (DATASET, gp.build_regression_dataset(*paths, None, 150), Chunks(X.shape, 100, Y.mean(), Y.std())):
        assert (dataset.get_xdim(), dataset.get_ystd()) == ((500, 5), pytest.approx(Y.std()))
        normalized = np.concatenate([y for _, y, _ in dataset.get_chunked_data()])
        np.testing.assert_allclose(normalized, (Y - Y.mean()) / Y.std())
        score, gradient = model.exact_nmll_gradient([-2, -1], dataset)
        model.fit(dataset)
        found.append([score, *gradient, *model.predict(XQ)])
    np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-6)


def test_a_subsample_is_tuned_on_and_all_the_rows_are_fitted():
    model = gp.xGPRegression(64)
    values, _, score = model.tune_hyperparams_crude(DATASET, subsample=0.25)
    model.fit(DATASET)
    assert len(model.model_.loo().mean) == 500
    assert score == pytest.approx(model.exact_nmll_gradient(values, DATASET, 0.25)[0])
    assert score != pytest.approx(model.exact_nmll(values, DATASET), abs=10)


@pytest.mark.parametrize("choice", ["RBFLinear", "RBF(ard=True) + Linear"])
def test_a_saved_model_predicts_and_fits_as_before(choice, tmp_path):
    dataset = gp.build_regression_dataset(X, Y + 50)
    model = gp.xGPRegression(64, 8, choice, kernel_settings={"intercept": False}, random_seed=1)
    model.tune_hyperparams(dataset)
    model.save(tmp_path / "model.gpf")
    loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_allclose(loaded.predict(XQ, None, True), model.predict(XQ, None, True))
    assert rmse(loaded.predict(XQ), YQ + 50) < 0.2
    for one in (model, loaded):
        one.num_rffs = 80
        one.fit(dataset)
    np.testing.assert_allclose(loaded.predict(XQ), model.predict(XQ))


def test_group_importance_is_reported():
    model = gp.GPRegressor(gp.MiniARD([1, 4]), solver=gp.Features(256)).fit(X, Y)
    # The variances of sin x and of x/2 for a standard normal x.
    assert model.importance() == pytest.approx({"0": 0.63, "1 to 3": 0, "4": 0.37}, abs=0.06)
    assert "1 to 3" in model.summary()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gp.xGPRegression().fit(X), "build_regression_dataset"),
        (lambda: gp.xGPRegression().fit(DATASET, mdoe="cg"), "Did you mean 'mode'"),
        (lambda: gp.xGPRegression().set_hyperparams([0.0], DATASET), r"shaped \(2,\)"),
        (lambda: gp.xGPRegression().fit(DATASET, mode="sgd"), "Unknown mode"),
        (lambda: gp.xGPRegression().tune_hyperparams(DATASET, [[0, 1], [1, 0]]), "row 1"),
        (lambda: gp.xGPRegression(kernel_settings={"matern_mu": 1.5}), "matern_mu"),
        (lambda: fitted().predict(XQ, True), "get_var"),
        (lambda: gp.build_regression_dataset(np.ones((2, 4, 3)), Y[:2]), "needs sequence_lengths"),
        (lambda: gp.build_regression_dataset(np.ones((2, 4, 3)), Y[:2], [4, 5]), "5 in row 1"),
        (lambda: gp.build_regression_dataset(["a.npy", "b.npy"], Y), "ydata must list as many"),
        (lambda: gp.build_classification_dataset(X[:3], [0, 1, 1.5]), "1.5 in row 2"),
        (lambda: gp.xGPDiscriminant().fit(DATASET), "build_classification_dataset"),
        (lambda: gp.KernelFGen(64, [-1, -2], 5), r"shaped \(1,\)"),
        (lambda: gp.xGPRegression(num_rffs=0), "num_rffs"),
        (lambda: gp.build_regression_dataset(X, Y[:9]), "lengths must match"),
        (lambda: gp.build_regression_dataset("nowhere.npy", "nor.npy"), "nowhere.npy"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(gp.InputError, match=message):
        mistake()
