"""Inputs that are not vectors, through a kernel such as a third party would write."""

import gc
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score

import gpframe as gp
from gpframe.cli.main import main
from gpframe.data import sequences
from gpframe.plugins.registry import registry


def totals(sequence):
    """How often each of three letters occurs, or each channel's sum."""
    return [Counter(sequence)[letter] for letter in "ABC"] if isinstance(sequence, str) else sequence.sum(0).tolist()


class Bag(gp.SequenceKernel):
    """An RBF on those totals."""

    length_scale = gp.Hyper(2.0, "length")
    signal_var = gp.Hyper(1.0, "variance")

    def points(self, A):
        return self.length_scale.new_tensor(A.cached(totals, lambda new: map(totals, new))) / self.length_scale

    def compare(self, A, B):
        return self.signal_var * (-(self.points(A)[:, None] - self.points(B)).square().sum(-1) / 2).exp()

    def random_features(self, A, rng, count):
        phase = self.points(A) @ self.length_scale.new_tensor(rng.normal(size=(3, count)))
        return (2 * self.signal_var).sqrt() * (phase + np.pi / 4).cos()


@pytest.fixture(autouse=True)
def registered():
    with registry.knowing([Bag]):
        yield


RNG = np.random.default_rng(0)
TEXTS = ["".join(RNG.choice(list("ABC"), length)) for length in RNG.integers(0, 12, 90)]
TOTALS = np.array([totals(text) for text in TEXTS], float)
ARRAYS = [np.eye(3)[["ABC".index(letter) for letter in text]] for text in TEXTS]
PADDED = np.stack([np.pad(array, ((0, 12 - len(array)), (0, 0))) for array in ARRAYS])
HEAT = RNG.uniform(0, 5, 90)
Y = np.sin(TOTALS[:, 0] / 2) + TOTALS[:, 1] / 3 + 0.1 * RNG.normal(size=90)
FRAME = pd.DataFrame({"heat": HEAT, "text": TEXTS})
MIXED = "Bag(columns=['text']) * RBF(columns=['heat'])"
FORMS = {
    "list": TEXTS,
    "text array": np.array(TEXTS),
    "column": np.array(TEXTS, object)[:, None],
    "series": pd.Series(TEXTS),
    "categories": pd.Series(TEXTS, dtype="category"),
    "frame": FRAME[["text"]],
    "arrays": ARRAYS,
    "object array": np.fromiter(ARRAYS, object),
    "padded": PADDED,
    "padded tensor": torch.tensor(PADDED),
}


def forget():
    """So that only a model's own sequences are left in the index."""
    Bag().compute_diag(["A"])
    Bag().compute(["A"], ["A"])
    gc.collect()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_gp_of_the_same_kernel_on_numbers(form):
    X, options = FORMS[form], {"inference": None, "noise_var": 0.1}
    np.testing.assert_allclose(Bag().compute(X[:5], X), gp.RBF(2.0).compute(TOTALS[:5], TOTALS), atol=1e-12)
    model = gp.GPRegressor(Bag(), **options).fit(X[:60], Y[:60]).update(X[60:70], Y[60:70])
    expected = gp.GPRegressor(gp.RBF(2.0), **options).fit(TOTALS[:70], Y[:70]).predict(TOTALS[70:], return_std=True)
    np.testing.assert_allclose(model.predict(X[70:], return_std=True), expected, atol=1e-8)


@pytest.mark.parametrize("solver", ["exact", gp.Features(600), gp.Sparse(60), gp.Neighbors(10)], ids=str)
def test_a_text_column_beside_numbers_is_learnt_updated_and_saved(solver, tmp_path):
    y, frame = Y + np.cos(HEAT), FRAME.assign(text=[f"{text}-{solver}{row}" for row, text in enumerate(TEXTS)])
    model = gp.GPRegressor(MIXED, solver=solver, inference="map").fit(frame[:60], y[:60]).update(frame[60:75], y[60:75])
    forget()
    expected = model.predict(frame[75:][["text", "heat"]], return_std=True)
    assert np.std(expected[0] - y[75:]) < 0.5 * y.std()
    model.save(tmp_path / "model.gpf")
    copy = pickle.dumps(model)
    del model
    for load in (lambda: gp.load(tmp_path / "model.gpf"), lambda: pickle.loads(copy)):
        forget()
        np.testing.assert_allclose(load().predict(frame[75:], return_std=True), expected, atol=1e-8)


@given(
    st.lists(st.text(st.characters(), max_size=5), min_size=1)
    | st.lists(st.lists(st.sampled_from([0.0, -0.0, 1.0, 0.1]), max_size=4).map(lambda v: np.c_[v, v]), min_size=1)
)
def test_any_sequences_keep_their_keys_through_a_file(values):
    entries = frozenset(map(sequences.entry_of, values))
    assert sequences.unpacked(*sequences.packed(entries)) == entries


def test_predicting_leaves_nothing_behind_and_threads_agree():
    model = gp.GPRegressor(Bag(), inference="map").fit(TEXTS, Y)
    queries = [[f"{text}{job}" for text in TEXTS] for job in range(24)]
    expected = model.predict(TEXTS)
    forget()
    before = len(sequences._index), len(pickle.dumps(model))
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(model.predict, queries)), [expected] * 24, atol=1e-9)
    forget()
    assert (len(sequences._index), len(pickle.dumps(model))) == before


def test_a_model_keeps_its_own_copy_of_the_arrays():
    arrays = [array + 0.25 for array in ARRAYS]
    model = gp.GPRegressor(Bag(), inference=None).fit(arrays, Y)
    expected = model.predict(ARRAYS[:3])
    for array in arrays:
        array[:] = 0
    for entry in model._fit.model.data.layout.columns[0].entries:
        entry.derived.clear()
    np.testing.assert_array_equal(model.predict(ARRAYS[:3]), expected)


def test_cross_validation_classes_and_features_take_strings():
    assert cross_val_score(gp.GPRegressor(Bag(), inference="map"), TEXTS, Y, cv=2).min() > 0.8
    labels = np.where(TOTALS[:, 0] > TOTALS[:, 1], "A", "B")
    assert gp.GPClassifier(Bag()).fit(TEXTS[:70], labels[:70]).score(TEXTS[70:], labels[70:]) > 0.8
    Phi = gp.RandomFeatures(MIXED, 20_000).fit(FRAME[:5]).transform(FRAME)
    np.testing.assert_allclose(Phi @ Phi.T, gp.RBF([2.0, 2.0, 2.0, 1.0]).compute(np.c_[TOTALS, HEAT]), atol=0.05)


def test_a_marginal_has_the_density_and_gradients_of_the_kernel_on_numbers():
    def results(kernel, X, queries):
        length = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
        marginal = gp.Marginal(kernel(length), X, 0.1)
        total = marginal.log_prob(Y) + sum(marginal.condition(Y).predict([query])[0].sum() for query in queries)
        forget()
        return total.item(), torch.autograd.grad(total, length)[0].item()

    queries = ["AAB!", "CC!"]
    assert results(Bag, TEXTS, queries) == pytest.approx(results(gp.RBF, TOTALS, map(totals, queries)))


def test_missing_numbers_beside_sequences_are_filled_in():
    frame, y = FRAME.assign(heat=np.where(np.arange(90) % 6, HEAT, np.nan)), Y + HEAT
    model = gp.GPRegressor("Bag(columns=['text']) + RBF(columns=['heat'])", inference="map").fit(frame, y)
    std = model.predict(pd.DataFrame({"heat": [2.0, np.nan], "text": "ABC"}), return_std=True)[1]
    assert std[1] > 3 * std[0]


def test_two_outputs_share_what_either_has_measured():
    targets = np.c_[Y, np.where(np.arange(90) % 6, np.nan, 1 - 2 * Y)]
    model = gp.GPRegressor(Bag()).fit(TEXTS, targets)
    assert np.std(model.predict(TEXTS)[:, 1] - (1 - 2 * Y)) < 0.3 * np.std(2 * Y)


def test_reports_work_or_refuse_clearly():
    model = gp.GPRegressor(MIXED, inference="map").fit(FRAME, Y)
    assert "bag.length_scale" in str(model.summary())
    assert model.importance()["text"] > 0.9
    assert model.plot("fit").axes[0].get_xlabel().startswith("heat")
    model.plot()
    plt.close("all")
    with pytest.raises(gp.InputError, match="'text' is a sequence"):
        model.plot("map")


def test_the_command_line_reads_any_text_as_a_sequence(tmp_path, capsys):
    frame = FRAME.assign(text=[text or "NA" for text in TEXTS[:-1]] + ["007"], y=Y)
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    assert not main(["fit", str(data), "--target", "y", "--kernel", MIXED, "--out", str(tmp_path / "m.gpf")])
    capsys.readouterr()
    assert not main(["predict", str(tmp_path / "m.gpf"), str(data)])
    means = [float(line.split(",")[3]) for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose(means, gp.GPRegressor(MIXED).fit(frame[["heat", "text"]], Y).predict(frame), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, pd.Series(ARRAYS), "Matern52 takes numbers, but X holds strings or arrays"),
        ({"kernel": "Bag(columns=['text']) + RBF"}, FRAME, r"RBF takes numbers.*columns=\['heat'\]"),
        ({"kernel": "Bag", "mean": "linear"}, TEXTS, "mean linear takes numbers"),
        ({"kernel": "Unskewed(Bag)"}, TEXTS, "takes numbers"),
        ({"kernel": "Bag"}, FRAME, r"Bag\(columns=\['text'\]\)"),
        ({"kernel": "Bag"}, TOTALS, "sees only numbers"),
        ({"kernel": "Bag"}, [*TEXTS[:7], None, *TEXTS[8:]], "row 7, is missing"),
        ({"kernel": "Bag"}, [*TEXTS[:7], *ARRAYS[7:]], "in row 7, where strings are expected"),
        ({"kernel": "Bag"}, [*ARRAYS[:7], np.ones((2, 4)), *ARRAYS[8:]], r"row 7, where arrays shaped \(length, 3\)"),
        ({"kernel": "Bag"}, [*ARRAYS[:7], np.full((2, 3), np.inf), *ARRAYS[8:]], "row 7, has NaN, infinity"),
        ({"kernel": "Bag"}, "ABC", "one string"),
        ({"kernel": "Bag"}, torch.tensor(PADDED, requires_grad=True), "requires a gradient"),
        ({"kernel": "Bag", "solver": "state_space"}, TEXTS, "no state-space form"),
    ],
)
def test_misuse_is_named(options, X, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor(**options).fit(X, Y)


class Lopsided(Bag):
    def compare(self, A, B):
        return super().compare(A, B) * self.signal_var.new_tensor([1.0 + len(text) for text in A])[:, None]


class Biased(Bag):
    def random_features(self, A, rng, count):
        return 0.9 * super().random_features(A, rng, count)


class Drifting(Bag):
    def random_features(self, A, rng, count):
        rng.normal(size=len(A))
        return super().random_features(A, rng, count)


def test_the_kit_passes_a_sound_kernel_and_finds_each_fault():
    gp.testing.check_kernel(Bag)
    assert not Lopsided.has_features()
    for kernel, check, message in [
        (Lopsided, "symmetry", "not symmetric"),
        (Biased, "spectrum", "do not match"),
        (Drifting, "spectrum", "depend on which other sequences"),
    ]:
        with pytest.raises(AssertionError, match=message):
            gp.testing.check_kernel(kernel, [check])
