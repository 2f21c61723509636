"""Which rows the neighbours solver conditions on: for sums of kernels, in gaps, and in its sample of conditionals."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BASES, any_kernel, build, differences, kriging, rmse, table

import gpframe as gp
from gpframe.data.layout import Layout
from gpframe.solvers import searches
from gpframe.solvers.base import Need
from gpframe.solvers.nearest import NeighborIndex

TWO_SCALES = gp.Matern(2.5, 0.03, 1.0) + gp.Matern(0.5, 2.0, 20.0)


def index(kernel, X):
    layout, X = Layout.parse(X)
    kernel = kernel.resolved(layout)
    return NeighborIndex(kernel.bind(X.new_tensor(kernel.get_params())), X)


def square(n, d=2, seed=0):
    return np.random.default_rng(seed).random((n, d))


@pytest.mark.parametrize(
    "kernel",
    [
        TWO_SCALES,
        gp.Matern(2.5, [0.01, 0.05]) + 5.0 * gp.Matern(0.5, [1.0, 0.2]),
        gp.Matern(1.5, 0.02, columns=[0]) + gp.Matern(1.5, 0.2, columns=[1]),
    ],
    ids=["one shape", "two shapes", "separate columns"],
)
def test_a_sum_finds_its_most_correlated_rows_without_a_scan(kernel, monkeypatch):
    monkeypatch.delattr(searches.Search, "_scan")
    X, queries = square(3000), square(40, seed=1)
    found = index(kernel, X).nearest(torch.tensor(queries), 30).tolist()
    best = np.argsort(-kernel.compute(queries, X))[:, :30]
    assert np.mean([np.isin(ours, theirs) for ours, theirs in zip(found, best, strict=True)]) > 0.9


def test_a_trend_has_no_say_in_who_the_neighbours_are():
    X, queries = square(500, 6), torch.tensor(square(20, 6, seed=1))
    found = index(gp.Matern(1.5, 0.3) + gp.Linear(100.0) + gp.Constant(50.0), X).nearest(queries, 10)
    assert torch.equal(found, torch.cdist(queries, torch.tensor(X)).argsort(1)[:, :10])


def test_a_season_finds_the_same_day_in_other_years_beside_a_trend():
    days = np.arange(3650.0)[:, None]
    kernel = gp.Periodic(0.05, 365.0) + gp.Matern(1.5, 5000.0, 0.1) + gp.Linear()
    found = index(kernel, days).nearest(torch.tensor([[3700.0]]).double(), 5)
    assert found.tolist() == [[3700 - 365 * years for years in range(1, 6)]]


@given(any_kernel, st.integers(1, 3), st.integers(0, 100))
def test_any_kernel_gets_distinct_neighbours_even_among_repeats_and_far_away(kernel, d, seed):
    X = square(400, d, seed).round(2)
    finder, rows = index(kernel, X), np.arange(12, 400, 31)
    earlier = finder.earlier(rows, 12)
    assert (earlier.numpy() < rows[:, None]).all()
    for found in (earlier, finder.around(torch.tensor(square(9, d) * [[10.0**power] for power in range(9)]), 12)):
        assert all(len(set(neighbours)) == 12 for neighbours in found.tolist())


@pytest.fixture(scope="module")
def cloud():
    """A field of two scales with a round gap, and points inside the gap."""
    X = square(2200)
    X, queries = X[np.linalg.norm(X - 0.5, axis=1) > 0.27], 0.5 + 0.3 * (square(60, seed=1) - 0.5)
    root = np.linalg.cholesky(TWO_SCALES.compute(X) + 0.01 * np.eye(len(X)))
    return X, root @ np.random.default_rng(2).normal(size=len(X)), queries


def conditioned(X, y):
    return gp.GPRegressor(TWO_SCALES, noise_var=0.01, inference=None, solver=gp.Neighbors(10, 40)).fit(X, y)


def test_predictions_in_a_gap_are_nearer_the_exact_ones_than_the_nearest_rows_give(cloud):
    X, y, queries = cloud
    exact, covariance = kriging(TWO_SCALES, X, y, 0.01, queries, BASES["constant"])
    lists = np.argsort(np.linalg.norm(queries[:, None] - X, axis=2))[:, :40]
    local = [
        kriging(TWO_SCALES, X[near], y[near], 0.01, query[None], BASES["constant"])[0][0]
        for query, near in zip(queries, lists, strict=True)
    ]
    mean, std = conditioned(X, y).predict(queries, return_std=True)
    assert rmse(mean, exact) < 0.6 * rmse(local, exact)
    # Fewer rows can only leave more doubt than all of them do.
    assert std / np.sqrt(covariance.diagonal() + 0.01) == pytest.approx(1.025, abs=0.025)


def test_a_prediction_in_a_gap_is_the_same_alone_and_from_a_file(cloud, tmp_path):
    X, y, queries = cloud
    model = conditioned(X, y)
    model.save(tmp_path / "model.gpf")
    together = model.predict(np.vstack([X[:5], queries]))[5:]
    assert model.predict(queries[7:8]) == pytest.approx(together[7:8], rel=1e-9)
    assert gp.load(tmp_path / "model.gpf").predict(queries) == pytest.approx(together, rel=1e-9)


def test_a_sample_of_conditionals_estimates_its_share_of_the_whole_likelihood():
    X, y = table(1000, 2)
    models = [
        build(gp.Matern(), X, y, gp.Neighbors(4, None, count), mean="zero", seed=seed)
        for seed in range(30)
        for count in (100, 1000)
    ]
    x = np.log([0.5, 1.0, 0.02])
    values = np.reshape([m.plan.at(m.kernel_logs(x), m.targets(x)).value for m in models], (-1, 2))
    errors = values[:, 0] - values[:, 1] * 100 / 995
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(len(errors))


def test_the_gradient_of_a_sample_of_conditionals_matches_differences():
    model = build(gp.Matern(ard=True) + gp.RBF(), *table(400, 2), gp.Neighbors(6, None, 60), mean="linear")
    x = model.space.centre
    expected = differences(lambda x: model.at(x).value, x)
    assert model.at(x, Need.CURVATURE).slope().gradient == pytest.approx(expected, rel=1e-5, abs=1e-6)
