"""What solver="auto" chooses, and how little that loses beside the exact solver."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import rmse

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.fitting.climb import Climber, Optimum
from gpframe.fitting.tuning import ModelTuner, Tuned
from gpframe.model.joint import Model
from gpframe.solvers import adequacy, auto


def problem_of(kernel, X):
    data = Data.read(X, X[:, 0], None, torch.device("cpu"))
    return Model.build(kernel, data, gp.Neighbors(), noise_var=1.0, learn=False).problem


def waves(rows, columns, rough, seed):
    """Rows, and a sum of random waves at them. Cauchy frequencies make it rough."""
    rng = np.random.default_rng(seed)
    X, frequencies = rng.normal(size=(rows, columns)), 1.5 * rng.normal(size=(columns, 100)) / columns**0.5
    frequencies /= np.abs(rng.normal(size=100)) if rough else 1
    return X, np.cos(X @ frequencies + rng.uniform(0, 7, 100)).sum(1) / 7


@pytest.mark.parametrize("count", [1, 30, 400])
def test_the_error_of_neighbours_is_the_textbook_variance(count):
    X, noise = np.random.default_rng(0).normal(size=(600, 3)), 0.05
    variances = []
    for probe in X[np.arange(24) * 600 // 24]:
        near = X[np.argsort(cdist([probe], X)[0])[1 : count + 1]]
        K, k = np.exp(-cdist(near, near) / 2), np.exp(-cdist(near, [probe])[:, 0] / 2)
        variances.append(1 - k @ np.linalg.solve(K + noise * np.eye(count), k))
    found = adequacy.Screening(problem_of(gp.Matern(0.5, 2.0, 1.0), X), noise)
    assert found.error(count) == pytest.approx(np.mean(variances) / noise, rel=1e-6)


def test_a_markov_process_is_screened_and_a_noisy_smooth_one_is_not():
    X = np.random.default_rng(0).uniform(size=(3000, 1))
    assert adequacy.Screening(problem_of(gp.Matern(0.5, 0.1, 1.0), X), 1e-3).is_complete()
    assert not adequacy.Screening(problem_of(gp.RBF(0.3, 1.0), X), 1.0).is_complete()


def test_the_points_that_are_enough_leave_no_less_than_the_best_basis_and_no_more_than_is_negligible():
    X, noise = np.random.default_rng(0).uniform(size=(1500, 2)), 0.01
    spectrum = adequacy.Spectrum.of(problem_of(gp.RBF(0.15, 1.0), X), noise)
    count = spectrum.enough(1000)
    eigenvalues = np.linalg.eigvalsh(np.exp(-cdist(X, X, "sqeuclidean") / (2 * 0.15**2)))[::-1] / 1500
    assert eigenvalues[count:].sum() / noise < spectrum.at(count) <= 0.03 * count / 1500
    assert eigenvalues[count // 2 :].sum() / noise > 0.03 * count / 1500


@given(st.floats(1e-6, 1e3), st.floats(0, 8), st.integers(3001, 10**7))
def test_more_rows_never_need_fewer_points(unexplained, power, rows):
    few, many = (adequacy.Spectrum(n, 640, unexplained, power).enough(2048) or 2049 for n in (rows, 3 * rows))
    assert few <= many


@pytest.mark.parametrize(
    ("columns", "rough", "noise", "expected"),
    [(2, False, 0.3, "sparse"), (2, True, 0.05, "neighbors"), (6, False, 0.05, "exact")],
)
def test_auto_is_about_as_accurate_as_the_exact_solver(columns, rough, noise, expected, monkeypatch):
    monkeypatch.setattr(auto, "ALWAYS_EXACT_ROWS", 2000)
    X, f = waves(3200, columns, rough, seed=columns)
    y = f[:2600] + noise * np.random.default_rng(1).normal(size=2600)
    chosen, exact = (gp.GPRegressor(gp.Matern(), solver=name).fit(X[:2600], y) for name in ("auto", "exact"))
    assert chosen.solver_ == expected
    (mean, std), (best, its_std) = (model.predict(X[2600:], return_std=True) for model in (chosen, exact))
    assert rmse(mean, f[2600:]) < 1.03 * rmse(best, f[2600:])
    assert std.mean() == pytest.approx(its_std.mean(), rel=0.1)


def test_many_smooth_rows_go_to_the_solver_that_predicts_better(monkeypatch):
    monkeypatch.setattr(auto, "CONDITIONED_ROWS", 3000)
    X, f = waves(5500, 6, False, seed=0)
    y = f[:5000] + 0.5 * np.random.default_rng(1).normal(size=5000)
    chosen = gp.GPRegressor(gp.Matern()).fit(X[:5000], y)
    given = {"noise_var": chosen.hyperparameters_["noise_var"], "inference": None}
    local = gp.GPRegressor(chosen.kernel_, solver=gp.Neighbors(num_predict=150), **given).fit(X[:5000], y)
    assert chosen.solver_ == "sparse"
    assert rmse(chosen.predict(X[5000:]), f[5000:]) < rmse(local.predict(X[5000:]), f[5000:])


@pytest.mark.parametrize(
    ("other", "expected"),
    [(gp.Matern(0.5, 1e3, columns=[0]), "neighbors"), (gp.Periodic(period=50.0, columns=[0]), "exact")],
)
def test_neighbours_replace_the_exact_solver_only_under_a_kernel_of_distance(other, expected):
    X = np.random.default_rng(0).uniform(size=(3100, 2))
    assert auto.Auto().choose(problem_of(gp.Matern(0.5, 0.1, 1.0) * other, X), 1e-3) == expected


def test_several_outputs_stay_exact_while_that_is_affordable():
    X = np.column_stack([np.random.default_rng(0).uniform(size=(3100, 2)), np.arange(3100) < 20])
    kernel = gp.Matern(0.5, 0.1, 1.0, columns=[0, 1]) * gp.Coregion(count=2, columns=[2])
    assert auto.Auto().choose(problem_of(kernel, X), 1e-3) == "exact"


def test_a_rival_with_the_same_errors_but_far_too_small_variances_is_not_kept():
    X, f = waves(1000, 4, False, seed=0)
    data = Data.read(X, f + 0.1 * np.random.default_rng(0).normal(size=1000), None, torch.device("cpu"))
    model = Model.build(gp.Matern(), data, solver := gp.Neighbors(10, 50))
    tuner = ModelTuner(model, Climber(model, np.random.default_rng(0), lambda _: None))
    own = tuner.climb(solver, 1000, Tuned(model, Optimum(model.space.from_data, 0.0, False, np.eye(3))))
    alike, overconfident = (replace(own, best=replace(own.best, x=own.best.x - [0, by, by])) for by in (0.1, 3.0))
    assert solver.better_of(tuner, alike, own, 0.97) is alike
    assert solver.better_of(tuner, overconfident, own, 0.97) is own
