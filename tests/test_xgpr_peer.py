"""Against results recorded from runs of xGPR 0.4.8.5 on these rows.

The two libraries draw different random features. Where those are used, the tolerances allow for how much xGPR's own
results change with its seed. Its features need 16 columns to converge.
"""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import log_loss
from support import rmse, table

import gpframe as gp

(X, Y), (XQ, YQ) = ((x, 10 + 3 * y) for x, y in (table(500, 16), table(300, 16, seed=1)))
LABELS, LABELS_Q = (np.digitize(y, [9, 12.5]) for y in (Y, YQ))
CLASSES = gp.build_classification_dataset(X, LABELS)


@pytest.mark.parametrize(
    ("intercept", "normalize_y", "score", "slope", "means", "tolerance"),
    [
        # xGPR shrinks its intercept, which shows in the predictions.
        (True, True, 193.180561, 6.745004, [11.616146, 8.438921, 8.655036], 1e-3),
        (True, False, 798.324737, 221.190954, [11.564764, 8.369479, 8.575501], 0.1),
        (False, True, 191.321866, 7.637927, [11.575473, 8.383953, 8.592079], 1e-5),
        (False, False, 1893.420430, -15.665173, [2.48238, -3.905344, -5.483225], 1e-5),
    ],
)
def test_the_linear_kernel_gives_xgprs_numbers(intercept, normalize_y, score, slope, means, tolerance):
    dataset = gp.build_regression_dataset(X, Y, normalize_y=normalize_y)
    model = gp.xGPRegression(256, 8, "Linear", kernel_settings={"intercept": intercept})
    found, gradient = model.exact_nmll_gradient(np.array([0.5]), dataset)
    assert [found, *gradient] == pytest.approx([score, slope], abs=1e-4)
    model.fit(dataset)
    assert model.predict(XQ[:3]) == pytest.approx(means, abs=tolerance)


def test_the_quick_starts_calls_give_xgprs_results():
    dataset = gp.build_regression_dataset(X, Y, sequence_lengths=None, chunk_size=2000)
    model = gp.xGPRegression(num_rffs=2048, variance_rffs=512, random_seed=123, kernel_choice="RBF", kernel_settings={})
    model.set_hyperparams(values := np.array([-3.1, -2.25]), dataset)
    model.num_rffs = 2000
    model.fit(dataset, mode="cg", tol=1e-6)
    model.device = "cpu"
    mean = model.predict(XQ, sequence_lengths=None, chunk_size=2000)
    assert mean[:5] == pytest.approx([11.94, 8.79, 8.85, 9.28, 9.58], abs=0.2)
    assert rmse(mean, YQ) == pytest.approx(0.84, abs=0.05)
    again, variance = model.predict(XQ, sequence_lengths=None, get_var=True)
    np.testing.assert_allclose(again, mean)
    assert 0.9 < np.mean(np.abs(YQ - mean) < 1.96 * variance**0.5) < 0.99
    assert model.exact_nmll(values, dataset) == pytest.approx(267, abs=20)

    model.num_rffs, model.num_threads = 1024, 4
    model.tune_hyperparams_crude(dataset, bounds=None, max_bayes_iter=30, subsample=1)
    rough = model.get_hyperparams()
    options = {"max_iter": 50, "tuning_method": "L-BFGS-B", "n_restarts": 1, "nmll_method": "exact"}
    values, _, score = model.tune_hyperparams(dataset, starting_hyperparams=rough, **options)
    assert values == pytest.approx([-2.63, -3.02], abs=0.2)
    assert score == pytest.approx(190.9, abs=6)
    model.fit(dataset)
    assert rmse(model.predict(XQ), YQ) == pytest.approx(0.775, abs=0.01)


@pytest.mark.parametrize(
    ("choice", "sigmas", "formula"),
    [
        ("RBF", [0.2], lambda A: np.exp(-0.5 * cdist(A, A, "sqeuclidean") * 0.2**2)),
        ("MiniARD", [0.1, 0.3], lambda A: np.exp(-0.5 * cdist(A, A, "sqeuclidean", w=[0.01] * 6 + [0.09] * 10))),
        ("RBFLinear", [0.2], lambda A: np.exp(-0.5 * cdist(A, A, "sqeuclidean") * 0.2**2) + A @ A.T),
        ("Linear", [], lambda A: A @ A.T),
    ],
)
def test_generated_features_give_the_kernel_whatever_rows_come_with_them(choice, sigmas, formula):
    settings = {"intercept": True, "split_points": [6]}
    first, second = (gp.KernelFGen(4096, np.log(sigmas), 16, choice, kernel_settings=settings) for _ in range(2))
    features = np.vstack([first.predict(X[:10], None, 2000), second.predict(X[10:20])])
    assert features.shape == (20, 16 if choice == "Linear" else 4096)
    np.testing.assert_allclose(features @ features.T, formula(X[:20]), atol=0.05)


@pytest.mark.parametrize(
    ("uniform", "accuracy", "loss", "rarest"), [(False, 0.717, 0.708, 0.155), (True, 0.817, 0.743, 0.288)]
)
def test_the_classifier_is_held_back_as_much_as_xgprs(uniform, accuracy, loss, rarest, tmp_path):
    model = gp.xGPDiscriminant(256, uniform_priors=uniform)
    model.set_hyperparams(np.array([-2.0, -2.0]), CLASSES)
    assert model.fit(CLASSES, mode="exact", run_diagnostics=True) == (1, [])
    found = model.predict(XQ)
    assert np.mean(found.argmax(1) == LABELS_Q) == pytest.approx(accuracy, abs=0.07)
    assert log_loss(LABELS_Q, found) == pytest.approx(loss, abs=0.1)
    assert found[:, 2].mean() == pytest.approx(rarest, abs=0.11)
    model.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(XQ), found)


def test_a_tuned_classifier_is_as_good_as_xgprs_and_its_values_can_be_set_again():
    held_out = gp.build_classification_dataset(XQ, LABELS_Q)
    model, loss, values = gp.tune_classifier_powell(CLASSES, held_out, gp.xGPDiscriminant(256))
    found = model.predict(XQ)
    assert loss == pytest.approx(log_loss(LABELS_Q, found))
    assert loss == pytest.approx(0.354, abs=0.02)
    model.set_hyperparams(values, CLASSES)
    model.fit(CLASSES)
    np.testing.assert_allclose(model.predict(XQ), found, atol=1e-3)


def test_the_classifiers_tuning_keeps_to_its_bounds_and_its_columns_to_the_labels():
    bounds, labels = [[-2, -1], [-1, 0]], 2 * (Y > 10)
    model, accuracy, values = gp.cv_tune_classifier_optuna(
        X, labels, gp.xGPDiscriminant(64), bounds=bounds, eval_metric="accuracy"
    )
    assert values == pytest.approx([-2, -1], abs=0.1)
    found = model.predict(XQ)
    assert not found[:, 1].any()
    assert accuracy == pytest.approx(np.mean(found.argmax(1) == 2 * (YQ > 10)), abs=0.07)
