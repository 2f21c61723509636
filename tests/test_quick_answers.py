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
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

import gpframe as gp
from gpframe import linalg
from gpframe.data import layout
from gpframe.estimators.loading import load_to_predict
from gpframe.files import storage
from gpframe.posterior import ensemble
from gpframe.solvers import triangle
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


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 400) | st.just(1030))
def test_the_inverse_in_place_is_numpy_s(n):
    root = np.random.default_rng(n).normal(size=(n, 20))
    K = root @ root.T + np.eye(n)
    np.testing.assert_allclose(linalg.invert_(torch.from_numpy(np.linalg.cholesky(K))), np.linalg.inv(K), atol=1e-11)


@pytest.mark.parametrize(("noise", "dtype", "error"), [(1e-11, "float64", 1e-13), (0.1, "float32", 1e-5)])
@pytest.mark.parametrize(("n", "added"), [(1024, 0), (800, 3)])
def test_cores_that_share_a_factor_give_the_textbook_variance(monkeypatch, n, added, noise, dtype, error):
    monkeypatch.setattr(triangle, "_FEWEST_ROWS_SHARED", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    (X, y), queries = rows(n + added), rows(3, 1)[0] / 2
    model = gp.GPRegressor(gp.RBF(), inference=None, noise_var=noise, mean="zero", dtype=dtype).fit(X[:n], y[:n])
    model.predict(queries[:1], return_std=True)
    if added:
        model.update(X[n:], y[n:])
    posterior = model._fit.ensemble.members[0].posteriors[0]
    assert posterior.factors.L._panels
    K, cross = (np.exp(-0.5 * cdist(A, X, "sqeuclidean")) for A in (X, queries))
    whitened = solve_triangular(np.linalg.cholesky(K + np.diag(posterior.noise)), cross.T, lower=True)
    for count in (1, 3):
        found = model.predict(queries[:count], return_std=True, latent=True)[1]
        np.testing.assert_allclose(found**2, 1 - (whitened**2).sum(0)[:count], atol=error, rtol=0)
    model.predict(tracked := torch.tensor(queries, requires_grad=True), True)[1].sum().backward()
    assert tracked.grad.any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": gp.Matern(ard=True), "mean": "linear"},
        {"kernel": gp.RBF(columns=[0]) * gp.Periodic(columns=[1]) + gp.Linear(), "mean": "zero"},
        {"kernel": gp.RBF(), "likelihood": gp.Flexible("log", varying_noise=True)},
    ],
    ids=["default", "linear mean", "composite", "transformed"],
)
def test_members_predict_together_as_they_do_in_turn(monkeypatch, device, options):
    (X, y), queries = rows(30), rows(4, 1)[0]
    model = gp.GPRegressor(**options, device=device).fit(X, np.exp(y / 2))
    queries[0] = X[0]

    def answers():
        choices = {}, {"latent": True}, {"y_var": np.linspace(0, 1, 4)}
        return [
            model.predict(queries[:1]),
            *(part for more in choices for part in model.predict(queries, True, **more)),
        ]

    together = answers()
    assert vars(model._fit.ensemble)["_stack"]
    monkeypatch.setattr(ensemble, "_STACKED_NUMBERS", 0)
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(answers()), rtol=1e-7)


def test_loo_gives_each_caller_its_own_arrays_and_follows_the_level_and_the_rows():
    model = conditioned(40)
    first = model.loo()
    expected, first.mean[:] = first.mean.copy(), 0
    np.testing.assert_array_equal(model.loo().mean, expected)
    assert model.loo(0.1).coverage < model.loo().coverage == first.coverage
    assert len(model.update(*rows(2, 1)).loo().mean) == 42


def test_a_few_hundred_rows_keep_their_factor_unless_there_are_many_draws(tmp_path, factorisations):
    conditioned(250).save(file := tmp_path / "model.gpf")
    factorisations.clear()
    gp.load(file).predict(rows(2, 1)[0], return_std=True)
    assert not factorisations
    gp.GPRegressor(gp.RBF(), inference=gp.LaplaceApproximation(8)).fit(*rows(250)).save(file)
    assert file.stat().st_size < 4 * 250**2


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
