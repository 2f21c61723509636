import numpy as np
import pytest
import torch
from gpframe_sequences import Conv1dCauchy, Conv1dMatern, Conv1dRBF, Conv1dTwoLayer, GraphMatern, windows
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import gamma, kv

import gpframe as gp

test_conformance = gp.testing.kernel_tests(
    Conv1dRBF, GraphMatern, Conv1dTwoLayer(init_rffs=16), Conv1dCauchy(columns=[0]) * gp.RBF(columns=[1])
)

ALPHABET = "ACGT"
RNG = np.random.default_rng(0)
TEXTS = ["", "A", "ACGTAC", "GGGGGGG", "TTACGGTACA", "ACGTAC"]
REALS = [RNG.normal(size=(length, 3)) for length in (1, 2, 5, 9)]


def matern(r, nu):
    z = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / gamma(nu) * z**nu * kv(nu, z) if r else 1.0


PROFILES = {
    "RBF": lambda r, nu: np.exp(-(r**2) / 2),
    "Cauchy": lambda r, nu: 1 / (1 + r**2 / 2),
    "Matern": matern,
}


def one_hot(text, alphabet=ALPHABET):
    return np.array([[letter == known for known in alphabet] for letter in text], float).reshape(-1, len(alphabet))


def windows_of(array, width):
    array = np.pad(array, ((0, max(width - len(array), 0)), (0, 0)))
    return [array[start : start + width].ravel() for start in range(len(array) - width + 1)]


def double_loop(first, second, family, width, length_scale, averaging="none", nu=None):
    a, b = windows_of(first, width), windows_of(second, width)
    total = sum(PROFILES[family](np.linalg.norm(u - v) / length_scale, nu) for u in a for v in b)
    return total / {"none": 1, "sqrt": np.sqrt(len(a) * len(b)), "full": len(a) * len(b)}[averaging]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text(ALPHABET, max_size=9), min_size=2, max_size=5),
    family=st.sampled_from(list(PROFILES)),
    width=st.integers(0, 5),
    averaging=st.sampled_from(["none", "sqrt", "full"]),
    nu=st.sampled_from([0.5, 1.2, 2.5]),
    form=st.sampled_from(["text", "one-hot", "embedded", "real", "both"]),
)
def test_each_kernel_equals_a_double_loop_over_windows(texts, family, width, averaging, nu, form):
    options = {"length_scale": 1.3, "signal_var": 0.7, "averaging": averaging}
    options |= ({"conv_width": width} if width else {}) | ({"matern_nu": nu} if family == "Matern" else {})
    kernel, rng = gp.get_kernel(("Conv1d" if width else "Graph") + family, options), np.random.default_rng(1)
    arrays = [one_hot(text) for text in texts]
    if form == "embedded":
        embedding = rng.normal(size=(4, 3))
        arrays = [array @ embedding for array in arrays]
    elif form != "text" and form != "one-hot":
        arrays = [rng.normal(size=a.shape) if form == "real" or not i else a for i, a in enumerate(arrays)]
    rows = texts if form == "text" else arrays
    expected = 0.7 * np.array(
        [[double_loop(a, b, family, width or 1, 1.3, averaging, nu) for b in arrays] for a in arrays]
    )
    np.testing.assert_allclose(kernel.compute(rows), expected, 1e-9)
    np.testing.assert_allclose(kernel.compute(rows[:1], rows[1:]), expected[:1, 1:], 1e-9)
    np.testing.assert_allclose(kernel.compute_diag(rows), expected.diagonal(), 1e-9)


def test_wide_windows_of_many_letters_and_several_blocks_are_told_apart(monkeypatch):
    monkeypatch.setattr(windows, "_BLOCK", 7)
    alphabet = [chr(0x4E00 + place) for place in range(30)]
    stem = "".join(RNG.choice(alphabet, 40))
    texts = [stem, stem[1:], alphabet[0] + stem[1:30], stem[::-1]]
    arrays = [one_hot(text, alphabet) for text in texts]
    expected = [[double_loop(a, b, "RBF", 25, 2.0) for b in arrays] for a in arrays]
    np.testing.assert_allclose(Conv1dRBF(2.0, conv_width=25).compute(texts), expected, 1e-10)


def test_the_two_layer_kernel_is_an_rbf_on_the_maxima_of_rectified_filters():
    kernel = Conv1dTwoLayer(4.0, 0.5, conv_width=2, init_rffs=12)
    seed = kernel.settings.filter_seed
    filters = np.stack([np.random.default_rng([seed, channel]).standard_normal((2, 12)) for channel in range(3)], 1)
    pooled = [np.maximum([window @ filters.reshape(6, 12) for window in windows_of(a, 2)], 0).max(0) for a in REALS]
    expected = [[0.5 * np.exp(-np.sum((p - q) ** 2) / 32) for q in pooled] for p in pooled]
    np.testing.assert_allclose(kernel.compute(REALS), expected, 1e-10)


@pytest.mark.parametrize("rows", [TEXTS, REALS], ids=["text", "real"])
@pytest.mark.parametrize(
    "name",
    [
        "Conv1dRBF(1.5)",
        "Conv1dMatern(1.5, matern_nu=0.5, averaging='sqrt')",
        "Conv1dCauchy(1.5, conv_width=2, averaging='full')",
        "GraphRBF",
        "GraphMatern",
        "GraphCauchy",
        "Conv1dTwoLayer(5.0, init_rffs=20)",
    ],
)
def test_the_features_converge_to_the_kernel(name, rows):
    K = gp.get_kernel(name).compute(rows)

    def error(count, seed):
        Phi = gp.RandomFeatures(name, count, random_state=seed).fit(rows[:1]).transform(rows)  # No landmarks.
        return np.sqrt(np.mean((Phi @ Phi.T - K) ** 2 / np.outer(K.diagonal(), K.diagonal())))

    few, many = (np.mean([error(count, seed) for seed in range(3)]) for count in (101, 10_000))
    assert many < 0.02
    assert many < few / 4


def test_shared_windows_become_exact_features_and_the_rest_stay_unbiased():
    texts = ["".join(RNG.choice(list(ALPHABET), 12)) for _ in range(40)]
    kernel, new = Conv1dRBF(1.2, averaging="sqrt"), ["ACGXYZ", "ZYXXYZA"]
    Phi = gp.RandomFeatures(kernel, 200).fit_transform(texts + [text + "A" for text in texts])[:40]
    np.testing.assert_allclose(Phi @ Phi.T, kernel.compute(texts), atol=1e-4)
    Phi = gp.RandomFeatures(kernel, 20_000).fit(texts).transform(new)
    np.testing.assert_allclose(Phi @ Phi.T, kernel.compute(new), atol=0.04)


def test_a_sequences_features_do_not_depend_on_the_other_rows_or_their_letters():
    features = gp.RandomFeatures("Conv1dRBF", 4000).fit(["ACCA"])
    together = features.transform(["ACCAC", "XYZCA"])
    np.testing.assert_allclose(together, np.vstack([features.transform([text]) for text in ("ACCAC", "XYZCA")]), 1e-9)
    arrays = [one_hot(text, "ACXYZ") for text in ("ACCAC", "XYZCA")]
    expected = [[double_loop(a, b, "RBF", 3, 1.0) for b in arrays] for a in arrays]
    np.testing.assert_allclose(together @ together.T, expected, atol=0.2)


def test_one_hot_rows_get_the_same_features_beside_real_ones():
    arrays = [one_hot(text) for text in TEXTS]
    features = gp.RandomFeatures("Conv1dRBF", 64).fit(arrays)
    beside = features.transform([*arrays, RNG.normal(size=(5, 4))])
    np.testing.assert_allclose(beside[:-1], features.transform(arrays), atol=1e-12)


def test_second_derivatives_of_the_exact_kernel_are_right():
    def matrix(logs):
        return Conv1dMatern(logs[0].exp(), logs[1].exp()).compute(TEXTS[2:5])

    assert torch.autograd.gradgradcheck(matrix, torch.tensor([0.3, -0.2], dtype=torch.float64, requires_grad=True))


def test_too_many_windows_for_the_exact_kernel_are_refused_at_once():
    with pytest.raises(gp.TooLargeError, match="solver='features'"):
        Conv1dRBF().compute([RNG.normal(size=(200_000, 1))])


@pytest.mark.parametrize(
    ("name", "options"),
    [("Conv1dRBF", {"conv_width": 0}), ("GraphRBF", {"conv_width": 2}), ("Conv1dRBF", {"averaging": "mean"})],
)
def test_bad_settings_are_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gp.get_kernel(name, options)
