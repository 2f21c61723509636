"""Padded sequences through xGPR's calls. The recorded figures are from runs of xGPR 0.4.8.5 on these rows."""

import numpy as np
import pytest
from support import rmse

import gpframe as gp

pytest.importorskip("gpframe_sequences")

_rng = np.random.default_rng(0)
LENGTHS, CODES, _EFFECTS = _rng.integers(6, 21, 600), _rng.integers(8, size=(600, 20)), _rng.normal(size=(8, 8))
# Each pair of neighbours has an effect. The padding is not zero, so that only the lengths can mask it.
Y = np.array([_EFFECTS[row[: n - 1], row[1:n]].sum() for row, n in zip(CODES, LENGTHS, strict=True)])
Y += 0.3 * _rng.normal(size=600)
PADDED = np.where((np.arange(20) < LENGTHS[:, None])[..., None], np.eye(8)[CODES], 5.0)
TRAIN, TEST = slice(400), slice(400, None)
SETTINGS = {"conv_width": 2, "averaging": "none", "matern_nu": 2.5, "intercept": True}


def regression():
    return gp.xGPRegression(512, kernel_choice="Conv1dRBF", kernel_settings=SETTINGS, verbose=False)


def test_tuning_fitting_and_saving_give_xgprs_error(tmp_path):
    dataset, model = gp.build_regression_dataset(PADDED[TRAIN], Y[TRAIN], LENGTHS[TRAIN]), regression()
    assert dataset.get_xdim() == (400, 20, 8)
    values, _, score = model.tune_hyperparams_crude(dataset)
    assert score == pytest.approx(model.exact_nmll(values, dataset))
    assert score < -216.9 + 5
    model.fit(dataset)
    model.save(tmp_path / "model.gpf")
    mean, variance = gp.load(tmp_path / "model.gpf").predict(PADDED[TEST], LENGTHS[TEST], get_var=True)
    assert rmse(mean, Y[TEST]) == pytest.approx(0.351, abs=0.01)
    assert 0.92 < np.mean(np.abs(Y[TEST] - mean) < 1.96 * variance**0.5) < 0.98


def test_files_and_strings_stand_for_padded_arrays(tmp_path):
    paths = [[tmp_path / f"{name}{index}.npy" for index in range(2)] for name in "xyn"]
    for files, values in zip(paths, (PADDED.astype(np.uint8), Y, LENGTHS), strict=True):
        for path, piece in zip(files, np.split(values[TRAIN], [150]), strict=True):
            np.save(path, piece)
    text = ["".join("ABCDEFGH"[code] for code in row[:n]) for row, n in zip(CODES, LENGTHS, strict=True)]
    found, model = [], regression()
    for training, queries in [
        ((PADDED[TRAIN], Y[TRAIN], LENGTHS[TRAIN]), (PADDED[TEST], LENGTHS[TEST])),
        (paths, (PADDED[TEST], LENGTHS[TEST])),
        ((text[TRAIN], Y[TRAIN]), (text[TEST],)),
    ]:
        model.set_hyperparams([-1.3, 0.9], xdim=PADDED.shape)
        model.fit(gp.build_regression_dataset(*training))
        found.append(model.predict(*queries))
    np.testing.assert_allclose(found[1], found[0])
    assert rmse(found[2], found[0]) < 0.03  # Text has other draws.


def test_the_classifier_takes_sequences():
    labels = np.median(Y) < Y
    datasets = (gp.build_classification_dataset(PADDED[rows], labels[rows], LENGTHS[rows]) for rows in (TRAIN, TEST))
    model = gp.xGPDiscriminant(256, "Conv1dRBF", kernel_settings=SETTINGS)
    accuracy = gp.tune_classifier_powell(*datasets, model, eval_metric="accuracy")[1]
    assert accuracy == np.mean(model.predict(PADDED[TEST], LENGTHS[TEST]).argmax(1) == labels[TEST]) > 0.85


@pytest.mark.parametrize(
    ("choice", "settings", "products"),
    [
        ("Conv1dRBF", SETTINGS, [162.07, 126.11, 107.23]),
        ("Conv1dMatern", {"conv_width": 3, "averaging": "sqrt", "matern_nu": 1.5}, [5.739, 4.557, 4.110]),
        ("Conv1dCauchy", {"conv_width": 3, "averaging": "full"}, [0.5474, 0.5195, 0.5118]),
        ("GraphRBF", SETTINGS, [241.32, 196.06, 170.04]),
    ],
)
def test_generated_features_have_the_dot_products_of_xgprs(choice, settings, products):
    features = gp.KernelFGen(8192, [-0.5], 8, choice, kernel_settings=settings).predict(PADDED[:3], LENGTHS[:3])
    assert features @ features[0] == pytest.approx(products, rel=0.03)


def test_pooled_filters_have_the_dot_products_of_xgprs():
    features, others = (gp.FastConv1d(8, "cpu", seed, 3, 4096).predict(PADDED[:3], LENGTHS[:3]) for seed in (1, 2))
    assert (features.shape, features.dtype, features.min() >= 0) == ((3, 4096), np.float32, True)
    assert features @ features[0] / 4096 == pytest.approx([8.760, 7.695, 7.686], rel=0.05)
    assert not np.allclose(features, others)
