import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from support import GRID, SOLVERS, Gneiting, Quadratic, any_kernel, build, differences, rmse, run_python, table, wave

import gpframe as gp
from gpframe.data import dataset as data
from gpframe.solvers import auto, features, nearest, searches
from gpframe.solvers.base import Need

SIZES = {"features": (gp.Features, 16, 8192), "sparse": (gp.Sparse, 3, 80), "neighbors": (gp.Neighbors, 2, 78)}


def sized(kind, size):
    return kind(size, size + 2) if kind is gp.Neighbors else kind(size)


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
@pytest.mark.parametrize("inference", ["map", gp.SVI(draws=8)], ids=["map", "svi"])
@pytest.mark.parametrize("d", [1, 2, 5, 50])
@pytest.mark.parametrize("name", SIZES)
def test_each_approximation_converges_to_the_exact_solver(name, d, inference):
    (X, y), Xq = table(80, d), 0.7 * table(30, d, seed=1)[0]
    y = y + 0.3 * np.random.default_rng(5).normal(size=80)
    exact = gp.GPRegressor(gp.RBF(), inference=inference).fit(X, y)
    mean, std = exact.predict(Xq, return_std=True)

    def errors(size):
        model = gp.GPRegressor(gp.RBF(), solver=sized(SIZES[name][0], size), inference=inference).fit(X, y)
        found = model.predict(Xq, return_std=True)
        gap = abs(model.log_marginal_likelihood() - exact.log_marginal_likelihood())
        return np.array([gap, rmse(found[0], mean) / std.mean(), rmse(found[1], std) / std.mean()])

    small, large = errors(SIZES[name][1]), errors(SIZES[name][2])
    assert (large < [0.5, 0.06, 0.03]).all()
    assert large.sum() < small.sum() / 2


@pytest.mark.parametrize("solver", [*SOLVERS[1:], gp.Features(300)], ids=repr)
@pytest.mark.parametrize(
    "kernel",
    [gp.MiniARD([1]), gp.RationalQuadratic(), 2 * gp.RBFLinear(), gp.Periodic(period=3) * gp.Linear() + gp.Laplace(2)],
    ids=repr,
)
def test_gradients_match_finite_differences(solver, kernel):
    model = build(kernel, *table(90, 2), solver, np.linspace(0, 0.1, 90), mean="linear", noise_var=0.2)
    expected = differences(lambda x: model.at(x).value, model.space.given, 1e-6)
    for need in Need:
        np.testing.assert_allclose(model.at(model.space.given, need).slope().gradient, expected, rtol=1e-4, atol=1e-4)


@given(any_kernel, st.integers(1, 25))
def test_the_sparse_value_is_a_lower_bound(kernel, size):
    sparse, exact = (
        gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=0.1).fit(*table(30, 2))
        for solver in (gp.Sparse(size), "exact")
    )
    assert sparse.log_marginal_likelihood() <= exact.log_marginal_likelihood() + 1e-7


@given(any_kernel)
def test_the_features_of_any_kernel_approach_it(kernel):
    X = table(8, 2)[0]
    Phi, K = gp.RandomFeatures(kernel, 60_001).fit_transform(X), kernel.compute(X)
    assert np.abs(Phi @ Phi.T - K).max() < 0.08 * K.max()


def test_linear_features_are_exact_bayesian_regression():
    (X, y), Xq = table(50), 10 * table(5, seed=1)[0]
    model = gp.GPRegressor(gp.Linear(2.0), solver="features", inference=None, noise_var=0.5).fit(X, y)
    np.testing.assert_allclose(model.predict(Xq), Ridge(0.25).fit(X, y).predict(Xq), atol=1e-9)


def test_rbf_linear_spends_one_feature_on_each_column():
    X = table(10)[0]
    Phi = gp.RandomFeatures("RBFLinear", 16).fit_transform(X)
    assert Phi.shape == (10, 16)
    np.testing.assert_allclose(Phi[:, 11:], X)


@pytest.mark.parametrize("rank", [1, 20, 100])
def test_a_cap_on_the_variance_rank_never_narrows_an_interval(rank):
    (X, y), Xq = table(400), table(100, seed=1)[0]
    full, capped = (
        gp.GPRegressor(gp.RBF(2), solver=gp.Features(128, cap), inference=None).fit(X, y).predict(Xq, True)
        for cap in (None, rank)
    )
    np.testing.assert_array_equal(capped[0], full[0])
    assert (capped[1] >= full[1] - 1e-12).all()
    assert capped[1].mean() > full[1].mean()


def test_features_return_to_the_prior_however_many_rows_pinned_them():
    model = gp.GPRegressor(gp.RBF(), solver=gp.Features(32), mean="zero").fit(*wave(3000))
    mean, std = model.predict(np.linspace(20, 500, 50), return_std=True, latent=True)
    np.testing.assert_allclose([mean, std**2 - model.kernel_.signal_var], 0, atol=1e-6)


class Reshaped(gp.RBF):
    def profile(self, r2):
        return 1 / (1 + r2)


@pytest.mark.parametrize(
    ("kernel", "solver", "message"),
    [
        (Gneiting(), "features", "Gneiting gives no spectrum.*'sparse'"),
        (gp.RBF() + Quadratic(), "features", "Quadratic gives no spectrum"),
        (Reshaped(), "features", "Reshaped gives no spectrum"),
        (gp.RBFLinear(), gp.Features(5), "num_rffs=7 or more"),
    ],
)
def test_a_solver_that_cannot_take_a_kernel_says_what_would(kernel, solver, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor(kernel, solver=solver).fit(*table(20))


@pytest.mark.parametrize("rows_per_corner", [1, 10**9])
def test_the_tree_and_the_scan_find_the_nearest_rows(rows_per_corner, monkeypatch):
    monkeypatch.setattr(searches, "_ROWS_PER_CORNER", rows_per_corner)
    X, queries = torch.tensor(table(2003, 2)[0]), torch.tensor(table(20, 2, seed=1)[0])
    lengths = torch.tensor([0.5, 3.0]).double()
    finder = nearest.NeighborIndex(gp.RBF([1, 1]).bind(torch.tensor([0.5, 3, 1]).double().log()), X)
    assert torch.equal(finder.nearest(queries, 7), torch.cdist(queries / lengths, X / lengths).argsort(1)[:, :7])
    rows = np.arange(7, 2003, 5)
    assert (finder.earlier(rows, 7).numpy() < rows[:, None]).all()


@pytest.mark.parametrize(
    ("kernel", "frequency", "expected"),
    [(gp.Matern(3.0), 2, "sparse"), (gp.Matern(3.0), 400, "neighbors"), (None, 400, "state_space")],
)
def test_auto_suits_the_detail_in_the_data(kernel, frequency, expected):
    model = gp.GPRegressor(kernel).fit(*wave(12_000, frequency=frequency))
    assert model.solver_ == expected
    assert expected in model.summary()
    assert rmse(model.predict(GRID), np.sin(frequency * GRID)) < 0.06


@pytest.mark.parametrize("limits", [["ALWAYS_EXACT_ROWS"], ["ALWAYS_EXACT_ROWS", "CONDITIONED_ROWS"]])
def test_auto_has_no_step_at_its_switches(limits, monkeypatch):
    for limit in limits:
        monkeypatch.setattr(auto, limit, 900)
    X = table(1400, 4)[0]
    y = np.sin(2 * X[:, 0]) * np.cos(X[:, 1] * X[:, 2]) + 0.05 * X[:, 3]
    below, above, again = (gp.GPRegressor(gp.Matern(ard=True)).fit(X[:n], y[:n]) for n in (900, 901, 901))
    assert below.solver_ == gp.Exact()
    assert repr(above.solver_) != repr(below.solver_)
    assert rmse(above.predict(X[901:]), y[901:]) < 1.05 * rmse(below.predict(X[901:]), y[901:])
    np.testing.assert_array_equal(above.predict(X), again.predict(X))


@pytest.mark.parametrize("solver", ["auto", "neighbors"])
def test_a_long_series_forecasts_its_season(solver, rng):
    t = np.arange(12_200.0)
    truth = 3e-4 * t + np.sin(2 * np.pi * t / 167.3) + 0.5 * np.cos(4 * np.pi * t / 167.3)
    model = gp.GPRegressor(gp.RBF() + gp.Periodic(), solver=solver)
    model.fit(t[:12_000, None], truth[:12_000] + 0.2 * rng.normal(size=12_000))
    assert rmse(model.predict(t[12_000:]), truth[12_000:]) < 0.1


@pytest.mark.parametrize("solver", SOLVERS[1:3], ids=str)
def test_streamed_files_give_the_answer_of_memory(solver, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SAMPLE_ROWS", 300)
    X, y = table(1000, 2)
    X = X.astype(np.float32)
    for name, array in {"X": X, "y": y, "X1": X[:77], "y1": y[:77], "X2": X[77:], "y2": y[77:]}.items():
        np.save(tmp_path / name, array)
    model = gp.GPRegressor(gp.RBF(2), solver=solver, inference=None, noise_var=0.01)
    expected = model.fit(X, y).predict(X[:20], return_std=True)
    streamed = model.fit(tmp_path / "X.npy", tmp_path / "y.npy").predict(X[:20], return_std=True)
    np.testing.assert_allclose(streamed, expected, atol=1e-3)  # Inducing points come from a sample.
    pieces = gp.build_regression_dataset(*([tmp_path / f"{name}{i}.npy" for i in (1, 2)] for name in "Xy"), None, 50)
    np.testing.assert_allclose(model.fit(pieces).predict(X[:20], return_std=True), streamed, atol=1e-9)
    X[900, 1] = np.nan
    np.save(tmp_path / "X2", X[77:])
    with pytest.raises(gp.InputError, match="NaN in row 900"):
        model.fit(pieces)


STREAM = """
import resource, sys, numpy as np, gpframe as gp
def fit(name):
    gp.GPRegressor(gp.Linear(), solver="features").fit(f"{sys.argv[1]}/X{name}.npy", f"{sys.argv[1]}/y{name}.npy")
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
fit("small"); fit("large")
"""


def test_features_that_suffice_keep_the_length_scale_and_too_few_shorten_it(monkeypatch):
    """Tuning uses half the features here. The reference is the same fit with the shortening switched off."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1500, 4))
    smooth, detailed = (np.sin(rate * X).prod(1) + np.sin(X[:, 0]) + 0.1 * rng.normal(size=1500) for rate in (0, 2))

    def length(rows, y):
        return gp.GPRegressor(gp.RBF(), solver=gp.Features(256)).fit(rows, y).hyperparameters_["length_scale"]

    monkeypatch.setattr(features, "_TUNING_WORK", 1e6)
    monkeypatch.setattr(features, "_TUNING_FEATURES", 128)
    kept, shortened = length(X[:, :1], smooth), length(X, detailed)
    monkeypatch.setattr(features, "_LIMITING_SHARE", 2)
    assert kept == length(X[:, :1], smooth)
    assert shortened < 0.9 * length(X, detailed)


@pytest.mark.skipif("sys.platform != 'linux'")
def test_streaming_ten_times_the_rows_takes_no_more_memory(tmp_path, rng):
    for name, n in {"small": 200_000, "large": 2_000_000}.items():
        np.save(tmp_path / f"X{name}", X := rng.random((n, 20)))
        np.save(tmp_path / f"y{name}", X[:, 0] + rng.random(n))
    small, large = map(int, run_python(STREAM, tmp_path).split())
    assert large - small < 100_000  # In KiB. The larger file has 312,500.


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_no_tensor_strays_from_the_models_device(solver, dtype, device):
    """Anything made without naming a device lands on the default one, where it holds no values."""
    X, y = table(150, 2)
    with torch.device("meta"):
        model = gp.GPRegressor(gp.Matern(ard=True) + gp.Linear(), solver=solver, device=device, dtype=dtype).fit(
            X[:140], y[:140]
        )
        assert rmse(model.update(X[140:], y[140:]).predict(X, return_cov=True)[0], y) < 0.15
        assert model.loo().rmse < 0.2
        assert model.sample(X[:3], 2).shape == (2, 3)
        assert set(model.components(X[:3])) == {"matern", "linear", "mean"}
        assert "Matern52" in model.summary()


@pytest.mark.parametrize("solver", [gp.Sparse(64), gp.Features(256)], ids=str)
def test_a_streamed_model_learns_from_updates_beyond_its_rows(solver, tmp_path, rng):
    def rows(count, low, high):
        x = rng.uniform(low, high, (count, 1))
        return x, np.sin(x[:, 0]) + 0.1 * rng.normal(size=count)

    for name, values in zip("Xy", rows(100_001, 0, 10), strict=True):
        np.save(tmp_path / name, values)
    model = gp.GPRegressor(solver=solver).fit(tmp_path / "X.npy", tmp_path / "y.npy")
    model.update(*rows(20_000, 10, 20)).update(*rows(200, 30, 40)).save(tmp_path / "model.gpf")
    for start, error in [(0, 0.004), (10, 0.006), (30, 0.04)]:
        x = np.linspace(start, start + 10, 100)
        assert rmse(gp.load(tmp_path / "model.gpf").predict(x), np.sin(x)) < error


@pytest.mark.parametrize("solver", ["sparse", gp.Features(256)], ids=str)
@pytest.mark.parametrize("rows", [300, 3000])
def test_float32_covers_noise_free_data(solver, rows, rng):
    x = rng.uniform(-3, 3, (rows, 1))
    model = gp.GPRegressor(solver=solver, dtype="float32").fit(x, np.sin(2 * x[:, 0]))
    low, high = model.predict_interval(GRID)
    assert np.mean((low < np.sin(2 * GRID)) & (np.sin(2 * GRID) < high)) > 0.9


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_autocast_and_tensors_that_numpy_cannot_read_change_nothing(solver, device):
    X, y = (torch.tensor(values, device=device, requires_grad=True) for values in table(100, 2))
    model = gp.GPRegressor(solver=solver, dtype="float32", device=device)
    mean, std = model.fit(X, y).predict(X, True)
    with torch.autocast(device):
        torch.testing.assert_close(model.fit(X, y).predict(X, True), (mean, std))
        assert model.score(X, y) == pytest.approx(1 - ((y - mean).square().mean() / y.var(correction=0)).item())
        assert gp.find_periods(x := 10 * X[:, 0], torch.sin(x))[0] == pytest.approx(2 * np.pi, rel=0.02)
