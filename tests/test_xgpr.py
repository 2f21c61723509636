import numpy as np
import pytest
from support import rmse, table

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
    ("choice", "settings", "count"),
    [
        ("RBF", {"matern_nu": 2.5, "intercept": True}, 2),
        ("Matern", {"matern_nu": 1.5}, 2),
        ("Cauchy", {}, 2),
        ("RBFLinear", {}, 2),
        ("Linear", {}, 1),
        ("MiniARD", {"split_points": [1, 4]}, 4),
    ],
)
def test_tuned_values_can_be_set_on_a_new_model(choice, settings, count):
    tuned, fresh = (gp.xGPRegression(256, kernel_choice=choice, kernel_settings=settings) for _ in range(2))
    values, _, score = tuned.tune_hyperparams_crude(DATASET, max_bayes_iter=5)
    tuned.fit(DATASET, mode="exact")
    mean, variance = tuned.predict(XQ, get_var=True)
    assert values.shape == (count,)
    assert score == -tuned.model_.log_marginal_likelihood()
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


def test_tuning_keeps_to_its_bounds():
    values = gp.xGPRegression(64).tune_hyperparams(DATASET, bounds=np.array([[1, 2], [0, 1]]))[0]
    assert values == pytest.approx([1, 0], abs=1e-3)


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
        (lambda: gp.xGPRegression(num_rffs=0), "num_rffs"),
        (lambda: gp.build_regression_dataset(X, Y[:9]), "lengths must match"),
        (lambda: gp.build_regression_dataset("nowhere.npy", "nor.npy"), "nowhere.npy"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(gp.InputError, match=message):
        mistake()
