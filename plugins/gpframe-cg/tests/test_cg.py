"""Small blocks and few features make a few hundred rows as hard for the solver as many thousands are by default."""

import ast
from pathlib import Path

import gpframe_cg
import numpy as np
import pytest
import torch
from gpframe_cg import CG, ConvergenceError, solver
from gpframe_cg.products import Product, QuickProduct
from hypothesis import given, settings
from hypothesis import strategies as st

import gpframe as gp
from gpframe.cli.main import main

SMALL = {"num_neighbors": 60, "rank": 16}

# As many probes as rows make the traces exact, so that the gradient can be held to finite differences.
test_conformance = gp.testing.solver_tests(
    CG(), CG(tolerance=1e-9, num_neighbors=25, rank=6, num_probes=60), tolerance=0.01
)


def table(rows, columns=3, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows + 50, columns))
    y = np.sin(3 * X[:, 0]) + X[:, -1] ** 2 + noise * rng.normal(size=len(X))
    return X[:rows], y[:rows], np.vstack([X[rows:], X[:5], 1.3 * X[:5]])


def both(kernel, X, y, own, **options):
    return [gp.GPRegressor(kernel, solver=s, **{"inference": None} | options).fit(X, y) for s in (own, "exact")]


def assert_agree(own, exact, queries, mean=0.05, stds=(0.97, 1.15)):
    (found, std), (true, spread) = (model.predict(queries, return_std=True, latent=True) for model in (own, exact))
    assert np.abs((found - true) / spread).max() < mean
    assert stds[0] < (std / spread).min() <= (std / spread).max() < stds[1]


def bound(kernel, X):
    """As a solver gets it."""

    class Spy(CG):
        def prepare(self, problem, state=None):
            seen.append(problem.bound_kernel())
            return super().prepare(problem, state)

    seen = []
    gp.GPRegressor(kernel, solver=Spy(), inference=None).fit(X[:9], np.arange(9.0))
    return seen[-1]


@pytest.mark.parametrize(
    ("kernel", "columns", "noise_var", "mean"),
    [
        (gp.Matern(2.5, 1.0), 6, 1e-2, "linear"),
        (gp.Matern(2.5, 2.0), 3, 1e-14, "constant"),
        (gp.Matern(0.5, 0.3), 2, 1e-6, "zero"),
        (gp.RBF(0.5), 1, 0.1, "constant"),
        (gp.RBF(0.01) + 1e4 * gp.Linear(), 1, 1e-2, "constant"),
        (gp.Periodic(1.0, 0.13) * gp.RBF(0.5) + gp.RBF(0.3), 1, 1e-2, "constant"),
    ],
)
def test_it_predicts_what_the_exact_solver_does(kernel, columns, noise_var, mean):
    X, y, queries = table(600, columns, noise_var**0.5)
    own = CG(num_neighbors=100, rank=48, num_predict=300)
    own, exact = both(kernel, X, y, own, noise_var=noise_var, mean=mean)
    assert_agree(own, exact, queries)
    assert own.log_marginal_likelihood() == pytest.approx(exact.log_marginal_likelihood(), abs=6)
    np.testing.assert_allclose(own.loo().std, exact.loo().std, rtol=0.1)
    found, expected = (model.predict(queries[:8], return_cov=True, latent=True)[1] for model in (own, exact))
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.max())


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.floats(0.1, 3), st.floats(-6, 0), st.floats(-3, -1), st.floats(-15, 15))
def test_the_tolerance_bounds_the_error_of_the_means_in_any_units(columns, length, noise, tolerance, unit):
    noise, tolerance, unit = 10**noise, 10**tolerance, 10**unit
    X, y, _ = table(250, columns, noise**0.5)
    kernel, own = gp.Matern(1.5, length, unit**2), CG(tolerance, **SMALL)
    own, exact = both(kernel, X, unit * y, own, noise_var=noise * unit**2, mean="zero")
    mean, std = exact.predict(X, return_std=True, latent=True)
    assert np.linalg.norm(own.predict(X) - mean) <= tolerance * np.linalg.norm(std)


def test_it_raises_rather_than_stop_short():
    X, y, _ = table(400)
    with pytest.raises(ConvergenceError, match="did not converge in 2 iterations.*times its tolerance"):
        both(gp.Matern(), X, y, CG(max_iterations=2, **SMALL), noise_var=1e-4)


def test_it_warns_if_its_variances_fail_their_check():
    X, y, queries = table(400, 6)
    model = gp.GPRegressor(gp.Matern(), solver=CG(num_predict=8, **SMALL), inference=None, noise_var=1e-3).fit(X, y)
    with pytest.warns(gp.GPFrameWarning, match="standard deviations are off by"):
        model.predict(queries, return_std=True)


def test_a_smooth_function_without_noise_gets_more_features(monkeypatch):
    monkeypatch.setattr(solver, "_RANKS", (16, 300))
    X, y, queries = table(500, 3, 0)
    with pytest.raises(ConvergenceError):
        both(gp.RBF(0.9), X, y, CG(max_iterations=40, **SMALL), noise_var=1e-10)
    assert_agree(*both(gp.RBF(0.9), X, y, CG(max_iterations=40, num_neighbors=60), noise_var=1e-10), queries)


def test_a_variance_does_not_depend_on_the_other_queries_or_on_saving(tmp_path):
    X, y, queries = table(400)
    model = gp.GPRegressor(gp.Matern(), solver=CG(num_predict=150, **SMALL), inference=None, noise_var=0.01).fit(X, y)
    model.save(tmp_path / "model.gpf")
    alone = [gp.load(tmp_path / "model.gpf").predict(row[None], return_std=True) for row in queries[:3]]
    np.testing.assert_allclose(np.hstack(alone), np.array(model.predict(queries, return_std=True))[:, :3], rtol=1e-9)


def test_an_update_goes_from_the_direct_solve_to_iterations():
    X, y, queries = table(400)
    own, exact = both(gp.Matern(), X[:100], y[:100], CG(**SMALL), noise_var=0.01)
    assert_agree(own.update(X[100:], y[100:]), exact.update(X[100:], y[100:]), queries)
    stopped = gp.GPRegressor(gp.Matern(), solver=CG(max_iterations=2, **SMALL), inference=None, noise_var=1e-4)
    with pytest.raises(ConvergenceError):
        stopped.fit(X[:100], y[:100]).update(X[100:], y[100:])


class Lopsided(gp.RBF):
    """It has coordinates and a profile, but is not the profile of their distance."""

    def covariance(self, X1, X2):
        return super().covariance(X1, X2) * (1 + X1[..., :1] * X2[..., :1].mT)

    def coordinates(self, X):
        return X


@pytest.mark.parametrize(
    ("kernel", "quick"),
    [(2 * gp.Matern(2.5, 3.0) + gp.Constant(), True), (Lopsided(), False), (gp.Periodic(), False)],
)
def test_products_equal_the_dense_matrix_or_know_that_they_do_not(kernel, quick):
    X = 1e6 + torch.linspace(0, 100, 900, dtype=torch.float64)[:, None]
    kernel, V = bound(kernel, X), torch.from_numpy(np.random.default_rng(0).normal(size=(900, 2)))
    expected, order = kernel.matrix(X, X) @ V, torch.arange(900).roll(300)
    assert (Product(kernel, X, order)(V) - expected).norm() < 1e-12 * expected.norm()
    product = QuickProduct(kernel, X, order)
    assert (product.error < 1e-4) == quick
    if quick:
        assert (product(V) - expected).square().mean().sqrt() < 3 * product.error * 900**0.5


@pytest.mark.parametrize("likelihood", ["poisson", "student_t"])
def test_other_likelihoods_match_the_exact_solver(likelihood):
    X, y, queries = table(200, 2)
    y = np.random.default_rng(0).poisson(np.exp(y)) if likelihood == "poisson" else y + 3 * (np.arange(200) % 40 == 0)
    assert_agree(*both(gp.Matern(), X, y, CG(**SMALL), likelihood=likelihood), queries)


@pytest.mark.parametrize(
    "inference", ["map", gp.LaplaceApproximation(draws=4), gp.SVI(draws=4), gp.NUTS(draws=8, warmup=20, chains=1)]
)
@pytest.mark.filterwarnings("ignore::gpframe.errors.GPFrameWarning")
def test_it_climbs_on_all_the_rows_under_each_inference_method(inference, monkeypatch):
    monkeypatch.setattr(solver, "_EXACT_ROWS", 150)
    X, y, queries = table(300, 2)
    own = gp.GPRegressor(gp.RBF(), solver=CG(num_neighbors=100), inference=inference).fit(X, y)
    exact = gp.GPRegressor(gp.RBF(), solver="exact", inference="map").fit(X, y)
    assert_agree(own, exact, queries[:50], *((0.1,) if inference == "map" else (1.0, (0.8, 1.4))))


def test_the_default_model_is_chosen_and_tuned_by_neighbours_on_many_rows(monkeypatch):
    monkeypatch.setattr(solver, "_CLIMBED_ROWS", 500)
    X, y, _ = table(1300, 2)
    model = gp.GPRegressor(solver=CG(num_neighbors=200)).fit(X[:1100], np.exp(y[:1100]))
    low, high = model.predict_interval(X[1100:], 0.9)
    assert model.solver_ == "cg"
    assert 0.84 < np.mean((low < np.exp(y[1100:])) & (np.exp(y[1100:]) < high)) < 0.96
    assert model.sample(X[:5], 3).size == 15
    assert "cg" in str(model.summary())


def test_a_marginal_has_the_exact_density_and_gradient_to_within_the_probes_error():
    X, y, queries = (torch.from_numpy(values) for values in table(400))
    found = []
    for name in (CG(num_probes=64, **SMALL), "exact"):
        values = torch.tensor([0.4, 2.0, 0.05], dtype=torch.float64, requires_grad=True)
        marginal = gp.Marginal(gp.Matern(2.5, *values[:2]), X, values[2], solver=name)
        density = marginal.log_prob(y)
        with torch.no_grad():
            found.append((density, marginal.condition(y).predict(queries)))
        found[-1] += torch.autograd.grad(density, values)
    (density, (mean, std), gradient), (true_density, (true_mean, true_std), true_gradient) = found
    assert abs(density - true_density) < 2
    torch.testing.assert_close(gradient, true_gradient, rtol=0.03, atol=0)
    assert ((mean - true_mean) / true_std).abs().max() < 0.05
    torch.testing.assert_close(std, true_std, rtol=0.03, atol=0)


def test_predictions_are_differentiable_in_the_queries():
    X, y, queries = table(300)
    slopes = []
    for model in both(gp.Matern(), X, y, CG(num_predict=250, **SMALL), noise_var=0.01):
        rows = torch.tensor(queries[:10], requires_grad=True)
        moments = (*model.predict(rows, return_std=True), model.predict(rows, return_cov=True)[1])
        slopes.append([torch.autograd.grad(part.sum(), rows, retain_graph=True)[0] for part in moments])
    for found, expected in zip(*slopes, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    "options", [{"tolerance": 0}, {"tolerance": float("nan")}, {"rank": 1.5}, {"num_probes": None}, {"rank": True}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(gp.InputError, match=next(iter(options))):
        CG(**options)


def test_too_large_a_preconditioner_is_refused_before_any_fitting():
    X = np.arange(400_000.0)[:, None]
    with pytest.raises(gp.TooLargeError, match="A cg fit of 400,000 rows"):
        gp.GPRegressor(gp.RBF(), solver=CG(num_neighbors=150_000)).fit(X, np.sin(X[:, 0]))


def test_the_command_line_takes_it_with_options(tmp_path, monkeypatch):
    X, y, _ = table(200, 2)
    np.savetxt(tmp_path / "data.csv", np.column_stack([X, y]), delimiter=",", header="a,b,y", comments="")
    words = [
        "fit",
        "data.csv",
        "--target",
        "y",
        "--kernel",
        "RBF",
        "--solver",
        "cg(num_neighbors=60)",
        "--out",
        "m.gpf",
    ]
    monkeypatch.chdir(tmp_path)
    assert main(words) == 0
    assert gp.load(tmp_path / "m.gpf").solver_ == CG(num_neighbors=60)


def test_it_uses_only_what_gpframe_exports():
    for path in Path(gpframe_cg.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.module.split(".")[0] != "gpframe"
            elif isinstance(node, ast.Import):
                assert not any(name.name.startswith("gpframe.") for name in node.names)
            elif isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") or ast.unparse(node.value) in ("self", "super()")
                assert ast.unparse(node.value) != "gp" or node.attr in gp.__all__
