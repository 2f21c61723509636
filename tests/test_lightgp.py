"""The same calls are made of LightGP itself, which computes in float32."""

import lightgp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rmse, table, wave

import gpframe as gp
import gpframe.lightgp as swapped

X, Y = (values.astype(np.float32) for values in wave(50, frequency=1))
QUERIES = np.linspace(-4, 4, 40, dtype=np.float32)[:, None]
MEANS = [lambda lib: None, lambda lib: lib.ConstantMean(1.5), lambda lib: lib.LinearMean(input_dim=1)]
KERNELS = [
    lambda lib: lib.RBF(0.7, 2.0),
    lambda lib: lib.Matern(1.5) * lib.Linear(0.5, 1, -4.0),
    lambda lib: lib.Scale(lib.Matern(nu=0.5)) + lib.Scale(lib.Periodic(period=2.0), 0.3),
]


def assert_alike(ours, theirs, tolerance):
    found, expected = ours.predict(QUERIES), theirs.predict(QUERIES)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=tolerance, rtol=tolerance, strict=True)
    assert ours.log_marginal_likelihood() == pytest.approx(theirs.log_marginal_likelihood(), abs=10 * tolerance)


def test_the_module_has_every_name_of_lightgps():
    assert sorted(swapped.__all__) == sorted(lightgp.__all__)
    for name in lightgp.__all__:
        public = {member for member in dir(getattr(lightgp, name)) if member[0] != "_"} - {"name", "value"}
        assert public <= set(dir(getattr(swapped, name))), name
    for name in ("Solver", "Backend"):
        ours, theirs = (getattr(lib, name).__members__.values() for lib in (swapped, lightgp))
        assert [(str(choice), int(choice)) for choice in ours] == [(str(choice), int(choice)) for choice in theirs]
    for mean in [*MEANS[1:], lambda lib: lib.ZeroMean(), lambda lib: lib.LinearMean(3)]:
        ours, theirs = mean(swapped), mean(lightgp)
        assert (ours.name(), ours.num_params()) == (theirs.name(), theirs.num_params())


@pytest.mark.parametrize("library", [gp, swapped])
def test_the_quick_start_gives_lightgps_results(library):
    ours, theirs = (lib.GPExact(lib.RBF(), noise_var=0.01) for lib in (library, lightgp))
    for model in (ours, theirs):
        assert model.fit(X, Y) is True
        assert model.optimize(steps=100) is True
    assert_alike(ours, theirs, 0.02)


@settings(max_examples=15)
@given(st.sampled_from(KERNELS), st.sampled_from(MEANS), st.floats(0.05, 1), st.integers(0, 8), st.floats(0.01, 0.1))
def test_fits_and_steps_of_adam_follow_lightgps(kernel, mean, noise_var, steps, lr):
    kernels = kernel(swapped), kernel(lightgp)
    ours, theirs = (lib.GPExact(k, mean(lib), noise_var) for lib, k in zip((swapped, lightgp), kernels, strict=True))
    for model in (ours, theirs):
        model.fit(X, Y + 3 + X[:, 0])
    assert_alike(ours, theirs, 2e-3)
    for model in (ours, theirs):
        model.optimize(steps, lr)
    assert kernels[0].get_params() == pytest.approx(kernels[1].get_params(), abs=0.02)
    assert_alike(ours, theirs, 0.03)


@pytest.mark.parametrize(("name", "arguments"), [("ZeroMean", ()), ("ConstantMean", (1.5,)), ("LinearMean", (1,))])
def test_gpframes_own_means_stand_for_lightgps(name, arguments):
    ours, theirs = (lib.GPExact(lib.RBF(), getattr(lib, name)(*arguments)) for lib in (gp, lightgp))
    for model in (ours, theirs):
        model.fit(X, Y + 3)
        model.optimize(5)
    assert_alike(ours, theirs, 2e-3)


@pytest.mark.parametrize("solver", [swapped.Solver.CG, swapped.Solver.SKI, "sparse"])
def test_other_solvers_agree_with_cholesky(solver):
    ours, theirs = swapped.GPExact(swapped.RBF(), solver=solver), lightgp.GPExact(lightgp.RBF())
    for model in (ours, theirs):
        model.fit(X, Y)
        model.optimize(12)
    assert_alike(ours, theirs, 0.02)


def test_ski_takes_more_rows_than_an_exact_solver_could():
    model = swapped.GPExact(swapped.RBF(), solver=swapped.Solver.SKI, noise_var=0.01)
    model.fit(*wave(60_000, frequency=1))
    assert rmse(model.predict(X)["mean"], np.sin(X[:, 0])) < 0.005


def test_the_sparse_model_agrees_once_the_points_suffice():
    ours, theirs = (lib.GPSparse(1.5, 2.0, noise_var=0.05) for lib in (gp, lightgp))
    for model in (ours, theirs):
        assert model.fit(X, Y, num_inducing=12)
    for name in ("mean", "var"):
        np.testing.assert_allclose(ours.predict(X)[name], theirs.predict(X)[name], atol=0.03)
    # LightGP's own bound falls as points are added, so its exact model is the reference.
    (exact := lightgp.GPExact(lightgp.RBF(1.5, 2.0), noise_var=0.05)).fit(X, Y)
    assert_alike(ours, exact, 0.01)
    ours.fit(X, Y, 2)
    assert ours.log_marginal_likelihood() < exact.log_marginal_likelihood() - 10


def test_an_unfitted_model_answers_as_lightgps_does():
    model = gp.GPExact(gp.RBF())
    assert (model.fitted(), model.optimize(), np.isnan(model.log_marginal_likelihood())) == (False, False, True)
    with pytest.raises(RuntimeError, match="call fit"):
        model.predict(QUERIES)


def test_a_shared_kernel_and_mean_change_another_model_only_at_its_next_fit():
    kernel, mean = gp.RBF(), swapped.ConstantMean()
    first, second = gp.GPExact(kernel, mean), gp.GPExact(kernel, mean)
    for model in (first, second):
        model.fit(X[:, 0], Y + 3)
    before = second.predict(QUERIES)["mean"]
    first.optimize(5)
    np.testing.assert_array_equal(second.predict(QUERIES)["mean"], before)
    second.fit(X, Y + 3)
    assert second.predict([[99.0]])["mean"] == pytest.approx(mean.get_params())
    assert mean.get_params()[0] > 0.2


def test_an_ard_kernel_gets_a_length_for_each_column():
    model = gp.GPExact(gp.RBF(ard=True))
    model.fit(*table(60, 3))
    model.optimize(30, lr=0.1)
    assert model.kernel.length_scale.argmax() == 1


def test_a_missing_backend_gives_the_cpu_and_a_warning():
    with pytest.warns(gp.GPFrameWarning, match="Metal is not available"):
        model = gp.GPExact(gp.RBF(), backend=gp.Backend.Metal)
    assert model.fit(X, Y)


def test_the_models_are_saved_whole(tmp_path):
    sparse, exact = gp.GPSparse(0.8), gp.GPExact(2.0 * gp.Matern(), gp.LinearMean())
    for model in (sparse, exact):
        model.fit(X, Y + 3)
    exact.optimize(3)
    for model in (sparse, exact):
        model.save(tmp_path / "model.gpf")
        loaded = gp.load(tmp_path / "model.gpf")
        assert type(loaded) is type(model)
        assert_alike(loaded, model, 1e-6)
    for model in (loaded, exact):
        model.optimize(3)
    assert_alike(loaded, exact, 1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gp.GPExact(gp.RBF()).fit(np.where(np.arange(50) == 7, np.nan, X[:, 0]), Y), "NaN in row 7"),
        (lambda: gp.GPExact(gp.RBF(), swapped.LinearMean(2)).fit(X, Y), "input_dim=2"),
        (lambda: gp.GPExact(gp.RBF(), 0.1), "mean must be"),
        (lambda: gp.GPExact(gp.RBF(), noise_var=-1), "noise_var"),
        (lambda: gp.GPExact(gp.RBF(), backend="cuda"), "Backend.CUDA"),
        (lambda: gp.GPExact(gp.RBF()).optimize(lr=np.nan), "lr"),
        (lambda: gp.GPSparse().fit(X, Y, 0), "num_inducing"),
        (lambda: swapped.ConstantMean(np.inf), "c has inf"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(gp.InputError, match=message):
        mistake()
