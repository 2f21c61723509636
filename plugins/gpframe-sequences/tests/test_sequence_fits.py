import numpy as np
import pytest
from gpframe_sequences import Conv1dRBF, convolution

import gpframe as gp

RNG = np.random.default_rng(0)
TEXTS = ["".join(RNG.choice(list("ACGT"), length)) for length in RNG.integers(10, 40, 200)]
MOTIFS = np.array([text.count("ACG") - text.count("TTA") for text in TEXTS])
Y = MOTIFS + 0.1 * RNG.normal(size=200)


@pytest.mark.parametrize("solver", ["exact", gp.Features(128)], ids=str)
def test_motifs_are_learnt_and_the_model_survives_an_update_and_a_file(solver, tmp_path):
    model = gp.GPRegressor(kernel_choice="Conv1dRBF", kernel_settings={"conv_width": 3}, solver=solver)
    model.fit(TEXTS[:140], Y[:140]).update(["NNNN" * size for size in range(1, 60)], np.zeros(59))
    mean, std = model.predict(TEXTS[140:], return_std=True)
    assert np.std(mean - Y[140:]) < 0.2
    assert 0.7 < np.std((mean - Y[140:]) / std) < 1.4
    model.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(TEXTS[140:]), mean, atol=1e-7)


@pytest.mark.parametrize(("kernel", "solver"), [("Conv1dTwoLayer", "exact"), ("Conv1dCauchy", gp.Features(256))])
def test_classes_are_told_by_a_motif(kernel, solver):
    texts = [text[:5] + "GNG" * (row % 2) + text[5:] for row, text in enumerate(TEXTS[:120])]
    labels = np.arange(120) % 2
    assert gp.GPClassifier(kernel, solver=solver).fit(texts[:80], labels[:80]).score(texts[80:], labels[80:]) > 0.9


def test_a_graphs_nodes_may_come_in_any_order():
    graphs = [RNG.normal(size=(nodes, 2)) for nodes in RNG.integers(2, 9, 100)]
    y = np.array([np.sin(graph[:, 0]).sum() for graph in graphs])
    model = gp.GPRegressor("GraphRBF").fit(graphs[:80], y[:80] + 0.05 * RNG.normal(size=80))
    np.testing.assert_allclose(model.predict([graph[::-1] for graph in graphs[80:]]), y[80:], atol=0.25)


def test_long_sequences_get_features_by_default_and_no_matrix_of_their_windows(monkeypatch, tmp_path):
    monkeypatch.setattr(convolution, "_MOST_PAIRS", 0)  # Any use of the formula now fails.
    signals = list(RNG.normal(size=(60, 400, 1)) * RNG.uniform(0.5, 2, (60, 1, 1)))
    y = np.array([signal.std() for signal in signals]) + 0.01 * RNG.normal(size=60)
    kernel = Conv1dRBF(conv_width=2, averaging="full")
    assert gp.GPRegressor(kernel, inference=None).fit(signals, y).solver_ == "features"
    model = gp.GPRegressor(kernel, solver=gp.Features(64), likelihood="auto").fit(signals[:50], y[:50])
    assert "could not be checked" not in str(model.summary())
    model.save(tmp_path / "model.gpf")
    assert gp.load(tmp_path / "model.gpf").score(signals[50:], y[50:]) > 0.95
