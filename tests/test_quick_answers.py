"""What keeps a saved model quick to answer: few imports, a stored factor, and queries that are encoded in chunks."""

import json
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpframe as gp
from gpframe import linalg
from gpframe.data import layout
from gpframe.estimators.loading import load_to_predict
from gpframe.files import storage
from gpframe.solvers.exact import ExactPlan


def rows(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, np.sin(X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=n)


def conditioned(n, **options):
    return gp.GPRegressor(gp.RBF(), inference=None, noise_var=0.1, **options).fit(*rows(n))


@pytest.fixture
def factorisations(monkeypatch):
    calls, evaluate = [], ExactPlan.evaluate
    monkeypatch.setattr(ExactPlan, "evaluate", lambda *args: calls.append(1) or evaluate(*args))
    return calls


def test_the_predict_command_imports_nothing_heavy(tmp_path):
    X, y = rows(30)
    frame = pd.DataFrame(X, columns=["a", "b"])
    frame.to_csv(table := tmp_path / "new.csv", index=False)
    gp.GPRegressor().fit(frame, y).save(file := tmp_path / "model.gpf")
    script = "import sys; from gpframe.cli.main import main; assert not main(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "predict", file, table], capture_output=True, check=True)
    imported = set(done.stdout.decode().splitlines()[-1].split())
    assert "torch" in imported
    assert not imported & {"sklearn", "scipy", "arviz_stats", "xarray", "matplotlib", "sympy", "gpframe.choice"}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("added", [0, 3])
def test_a_loaded_model_predicts_identically_without_factorising(tmp_path, factorisations, dtype, added):
    model, queries = conditioned(530, dtype=dtype), rows(7, 1)[0]
    if added:
        model.update(*rows(added, 2))
    model.save(file := tmp_path / "model.gpf")
    factorisations.clear()
    loaded = gp.load(file)
    file.write_bytes(bytes(file.stat().st_size))  # Nothing may still look at the file.
    np.testing.assert_array_equal(loaded.predict(queries, return_std=True), model.predict(queries, return_std=True))
    np.testing.assert_array_equal(loaded.loo().std, model.loo().std)
    assert loaded.log_marginal_likelihood() == model.log_marginal_likelihood()
    assert not factorisations


@pytest.mark.parametrize("too_large", [False, True])
def test_a_file_without_the_factor_is_small_and_factorises_once_for_variances(
    tmp_path, factorisations, monkeypatch, too_large
):
    model, queries = conditioned(530), rows(7, 1)[0]
    if too_large:
        monkeypatch.setattr(storage, "_ONE_FACTOR_BYTES", 1000)
    model.save(file := tmp_path / "model.gpf", compact=not too_large)
    assert file.stat().st_size < 100 * 530
    factorisations.clear()
    joblib.dump(gp.load(file), carried := tmp_path / "model.joblib")
    loaded = joblib.load(carried)
    np.testing.assert_allclose(loaded.predict(queries), model.predict(queries), rtol=1e-12)
    assert not factorisations
    np.testing.assert_allclose(loaded.predict(queries, True), model.predict(queries, True), rtol=1e-12)
    loaded.predict(tracked := torch.tensor(queries, requires_grad=True), True)[1].sum().backward()
    assert tracked.grad.any()
    assert len(factorisations) == 1


def test_the_mean_over_many_draws_needs_no_factorisation(tmp_path, factorisations):
    model, queries = gp.GPRegressor(gp.RBF(), inference="laplace").fit(*rows(40)), rows(7, 1)[0]
    model.save(file := tmp_path / "model.gpf")
    factorisations.clear()
    np.testing.assert_array_equal(gp.load(file).predict(queries), model.predict(queries))
    assert not factorisations


def test_damage_to_the_factor_is_found(tmp_path):
    conditioned(530).save(file := tmp_path / "model.gpf")
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    pieces = [entry["data_offsets"] for name, entry in json.loads(content[8:start]).items() if "/factor/" in name]
    assert pieces
    for first, _ in pieces:
        a, b = start + first, start + first + 8
        flipped = content[:a] + bytes([content[a] ^ 1]) + content[a + 1 :]
        swapped = content[:a] + content[b : b + 8] + content[a:b] + content[b + 8 :]
        for damaged in (flipped, swapped, content[:a]):
            file.write_bytes(damaged)
            with pytest.raises(gp.ModelFileError, match="damaged"):
                gp.load(file)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 700))
def test_the_inverse_s_diagonal_is_numpy_s(n):
    root = np.random.default_rng(n).normal(size=(n, 20))
    K = root @ root.T + np.eye(n)
    found = linalg.inverse_diagonal(torch.from_numpy(np.linalg.cholesky(K)))
    np.testing.assert_allclose(found, np.linalg.inv(K).diagonal(), rtol=1e-9)


def test_categories_are_encoded_in_chunks_with_the_same_results(monkeypatch):
    X, y = rows(60)
    frame = pd.DataFrame({"x": X[:, 0], "shop": [f"shop {letter}" for letter in "abcdef" * 10]})
    model, noise = gp.GPRegressor(gp.RBF(), inference=None, noise_var=0.1).fit(frame, y), np.linspace(0, 1, 60)

    def answers():
        return [
            *model.predict(frame, return_std=True, y_var=noise),
            *model.predict_interval(frame, y_var=noise),
            model.log_predictive_density(frame, y, y_var=noise),
        ]

    whole, heights, expanded = answers(), [], layout.Layout._expanded
    monkeypatch.setattr(layout, "_CHUNK_NUMBERS", 16 * 8)
    monkeypatch.setattr(layout.Layout, "_expanded", lambda *args: heights.append(len(X := expanded(*args))) or X)
    np.testing.assert_allclose(answers(), whole, rtol=1e-9)
    assert max(heights) == 16
    frame.loc[50, "x"] = np.inf
    with pytest.raises(gp.InputError, match="row 50"):
        model.predict(frame)


def test_an_update_that_moves_a_linear_term_s_origin_survives_saving(tmp_path):
    model, (X, y) = gp.GPRegressor(gp.RBF() + gp.Linear(), inference=None).fit(*rows(40)), rows(9, 1)
    model.update(X + 3, y).save(file := tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(file).predict(X, True), model.predict(X, True), atol=1e-9)


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("stored/*-exact.gpf")), ids=lambda file: file.stem)
def test_the_command_line_s_predictor_answers_as_the_regressor_does_from_older_files(file):
    predictor, model = load_to_predict(file, "cpu"), gp.load(file)
    X = model._fitted.model.data.X[:3]
    assert not isinstance(predictor, gp.GPRegressor)
    assert predictor.predict(X).equal(model.predict(X))
    assert predictor.predict_gradient(X).nan_to_num().equal(model.predict_gradient(X).nan_to_num())
