"""Marginal under every solver: its density, its gradients, what it remembers, and its predictions."""

from collections import OrderedDict

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from support import BASES, differences, kriging, table, wave

import gpframe as gp
from gpframe.plugins.registry import registry
from gpframe.scripting import anchors
from gpframe.solvers.base import Plan, Solver
from gpframe.solvers.factorization import Factorization

X, Y = table(60, 2)
NEW = table(5, 2, seed=1)[0]


class Dense(Solver):
    """A plugin that writes only what the protocol requires."""

    def prepare(self, problem, state=None):
        return DensePlan(problem)


class DensePlan(Plan):
    def evaluate(self, kernel, y, noise, need):
        return DenseFactor(self, kernel, y, noise)


class DenseFactor(Factorization):
    def __init__(self, plan, kernel, y, noise):
        super().__init__(plan, kernel, y, noise)
        self.L = torch.linalg.cholesky(kernel(plan.problem.X, plan.problem.X) + torch.diag(noise))

    def solve(self, B):
        return torch.cholesky_solve(B, self.L)

    def log_det(self):
        return 2 * self.L.diagonal().log().sum()


APPROXIMATE = [gp.Neighbors(8, 30, num_conditionals=10), gp.Sparse(15), gp.Features(64)]
#: Each has enough neighbours or points to be exact on these rows.
COMPLETE = [gp.Exact(), "auto", Dense(), gp.Neighbors(58, num_conditionals=1), gp.Sparse(60)]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(anchors, "_remembered", OrderedDict())


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def density(v, solver, mean="zero", rows=X):
    """Every input of the density depends on an entry of v."""
    v, rows_ = torch.as_tensor(v), torch.tensor(X)
    kernel = gp.Matern(length_scale=v[:2].exp(), signal_var=v[2].exp())
    options = {"y_var": (v[4] + rows_[:, 0]).exp() / 50, "loc": v[5] * rows_[:, 1] ** 2, "mean": mean}
    marginal = gp.Marginal(kernel, rows, v[3].exp(), solver=solver, **options)
    return marginal.log_prob(torch.tensor(Y) + v[6] * rows_[:, 0].cos())


V = np.array([0.2, 0.7, -0.1, -2.5, 0.1, 0.1, 0.2])


@pytest.mark.parametrize("solver", COMPLETE, ids=str)
def test_a_solver_that_leaves_nothing_out_gives_the_normal_density(solver):
    K = gp.Matern(2.5, np.exp(V[:2]), np.exp(V[2])).compute(X) + np.diag(np.exp(V[3]) + np.exp(V[4] + X[:, 0]) / 50)
    expected = stats.multivariate_normal.logpdf(Y + V[6] * np.cos(X[:, 0]), V[5] * X[:, 1] ** 2, K)
    assert density(V, solver).item() == pytest.approx(expected, abs=1e-3)
    assert density(V, solver, "linear").item() == pytest.approx(density(V, "exact", "linear").item(), abs=1e-3)


def test_the_neighbours_density_counts_every_row():
    few, every = (density(V, gp.Neighbors(8, num_conditionals=count)).item() for count in (5, 60))
    assert few == every


@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("solver", [gp.Exact(), Dense(), *APPROXIMATE], ids=str)
def test_gradients_match_differences(solver, mean):
    (gradient,) = torch.autograd.grad(density(v := leaf(V), solver, mean), v)
    np.testing.assert_allclose(gradient, differences(lambda v: density(v, solver, mean).item(), V), rtol=1e-5)


@pytest.mark.parametrize("solver", [Dense(), *APPROXIMATE], ids=str)
def test_derivatives_that_a_solver_lacks_are_refused(solver):
    with pytest.raises(gp.InputError, match=f"{solver} solver cannot give second derivatives"):
        torch.autograd.functional.hessian(lambda v: density(v, solver), leaf(V))
    with pytest.raises(gp.InputError, match="gradient in X"):
        density(V, solver, rows=leaf(X)).backward()
    conditional = gp.Marginal(gp.RBF(leaf(1.0)), X, 0.1, solver=solver).condition(Y)
    with pytest.raises(gp.InputError, match="gradient of a prediction"):
        conditional.predict(NEW)[0].sum().backward()


def test_a_registered_solver_is_found_by_name(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {key: dict(offers) for key, offers in registry._entries.items()})
    gp.register(Dense)
    assert density(V, "dense").item() == pytest.approx(density(V, "exact").item())


@pytest.mark.parametrize("solver", APPROXIMATE, ids=str)
def test_the_density_does_not_depend_on_what_came_before(solver):
    first = density(V, solver).item()
    anchors._remembered.clear()
    density(V + np.array([4, -3, 2, 1, 0, 0, 0]), solver)
    assert density(V, solver).item() == first


def test_neighbours_are_searched_for_once_and_again_when_the_rows_change(monkeypatch):
    from gpframe.solvers.nearest import NeighborIndex

    searches, search = [], NeighborIndex.earlier
    monkeypatch.setattr(NeighborIndex, "earlier", lambda *args: searches.append(1) or search(*args))
    rows, solver = X.copy(), gp.Neighbors(5)
    for step in range(3):
        density(V + step, solver, rows=rows.copy())
    assert len(searches) == 1
    density(V, solver, rows=rows)
    rows[:] = rows[::-1].copy()
    changed = density(V, solver, rows=rows).item()
    anchors._remembered.clear()
    assert changed == density(V, solver, rows=rows).item()


def test_remembered_choices_stay_within_their_memory(monkeypatch):
    monkeypatch.setattr(anchors, "_MOST_BYTES", 200_000)
    for shift in range(12):
        density(V, gp.Neighbors(5), rows=X + shift)
    assert 1 < len(anchors._remembered) <= 7


@pytest.mark.parametrize("kernel", [gp.RBF(0.1), gp.Periodic(0.5, 0.7)], ids=lambda kernel: kernel.name())
@pytest.mark.parametrize("unit", [1.0, 1e-8])
def test_inducing_points_suffice_for_fine_detail_in_any_units(kernel, unit):
    x = wave(400)[0]
    y = unit * np.random.default_rng(0).multivariate_normal(np.zeros(400), kernel.compute(x) + 0.01 * np.eye(400))
    sparse, exact = (
        gp.Marginal(unit**2 * kernel, x, 0.01 * unit**2, solver=solver).log_prob(y)
        for solver in (gp.Sparse(200), "exact")
    )
    assert sparse.item() == pytest.approx(exact.item(), abs=0.1)


def test_an_anchor_finds_better_neighbours_where_few_columns_matter():
    rows = table(300, 6)[0]
    y, kernel = np.sin(3 * rows[:, 0]), gp.Matern(length_scale=[0.7] + [50.0] * 5)
    exact = gp.Marginal(kernel, rows, 0.01).log_prob(y)
    blind, told = (gp.Marginal(kernel, rows, 0.01, solver="neighbors", anchor=a).log_prob(y) for a in (None, kernel))
    assert abs(told - exact) < abs(blind - exact) / 5
    for wrong in (gp.Matern(), "Matern", gp.Matern(length_scale=leaf([1.0] * 6))):
        with pytest.raises(gp.InputError, match="anchor must"):
            gp.Marginal(kernel, rows, 0.01, solver="neighbors", anchor=wrong)


@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("solver", COMPLETE, ids=str)
def test_conditioning_is_kriging_without_loc_or_noise(solver, mean):
    kernel, known, loc = gp.Matern(2.5, [1.2, 2.0], 0.9), np.linspace(0, 0.1, 60), X[:, 0] ** 2
    marginal = gp.Marginal(kernel, X, 0.05, y_var=known, loc=loc, mean=mean, solver=solver)
    centre, covariance = kriging(kernel, X, Y, 0.05 + known, NEW, BASES[mean])
    found = marginal.condition(Y + loc)
    np.testing.assert_allclose(found.predict(NEW), [centre, np.sqrt(covariance.diagonal())], atol=1e-4)
    np.testing.assert_allclose(found.predict(NEW, return_cov=True)[1], covariance, atol=1e-4)


def test_joint_draws_have_the_conditional_covariance_even_at_repeated_rows():
    pyro.set_rng_seed(0)
    new = np.vstack([NEW, NEW[:1]])
    centre, covariance = kriging(gp.RBF(), X[:9], Y[:9], 0.05, new, BASES["zero"])
    draws = gp.Marginal(gp.RBF(), X[:9], 0.05).condition(Y[:9]).sample(new, 20_000)
    np.testing.assert_allclose(draws.mean(0), centre, atol=0.02)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.03)


@pytest.mark.parametrize(("mean", "joint"), [("zero", False), ("constant", True)])
def test_exact_predictions_are_differentiable_in_everything(mean, joint):
    def predict(length, noise, y, rows, new):
        return gp.Marginal(gp.Matern(2.5, length), rows, noise, mean=mean).condition(y).predict(new, joint)

    assert torch.autograd.gradcheck(predict, [leaf(v) for v in (1.3, 0.1, Y[:4], X[:4], NEW[:2])])


@pytest.mark.parametrize("solver", APPROXIMATE, ids=str)
def test_any_prediction_is_differentiable_in_the_new_rows(solver):
    conditional = gp.Marginal(gp.Matern(2.5, leaf(1.3)), X, 0.1, solver=solver).condition(Y)
    assert torch.autograd.gradcheck(conditional.predict, [leaf(0.3 * NEW[:2])], fast_mode=True)


def test_the_pyro_model_under_a_solver_is_the_regressor_under_it():
    x, y = wave(150)
    solver = gp.Neighbors(6)
    fitted = gp.GPRegressor(gp.Matern(), solver=solver, random_state=0, inference="map").fit(x, y)
    values = {f"log_{name}": torch.tensor(np.log(value)) for name, value in fitted.hyperparameters_.items()}
    model = gp.pyro_model(gp.Matern(), x, y, solver=solver)
    site = pyro.poutine.trace(pyro.poutine.condition(model, values)).get_trace().nodes["y"]
    exact = pyro.poutine.trace(pyro.poutine.condition(gp.pyro_model(gp.Matern(), x, y), values)).get_trace().nodes["y"]
    found = site["fn"].log_prob(y).item()
    assert found != exact["fn"].log_prob(y).item()
    assert found == pytest.approx(fitted.log_marginal_likelihood(), abs=8)
    mean, _ = gp.predict_from_draws(model, {name: value[None] for name, value in values.items()}, x[:5])
    np.testing.assert_allclose(mean, fitted.predict(x[:5]), atol=1e-3)
