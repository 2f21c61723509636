"""The state-space solver against the exact one, and against mpmath where the exact one runs out of digits."""

import functools
import operator
import pickle

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import gammainc
from support import build

import gpframe as gp
from gpframe.solvers.auto import Auto
from gpframe.solvers.state_space import kalman, system

test_conformance = gp.testing.solver_tests(gp.StateSpace())

KERNELS = {
    "Matern12": gp.Matern(0.5),
    "Matern32": gp.Matern(1.5, ard=True),
    "Matern52": gp.Matern(2.5, 2.0),
    "oscillator": gp.Oscillator(3.0, 2.0),
    "no state": gp.Linear() + gp.Constant(),
    "season": gp.Periodic(0.7, 3.0) + gp.Laplace() + gp.White(0.1),
    "products": 2.0 * (gp.Matern(1.5) + gp.Constant()) * gp.Oscillator(3.0, 2.0) + gp.Trend() * gp.Matern(0.5),
    "drifting season": gp.Matern(0.5, 5.0) * gp.Periodic(4.0, 2.0),
    "warped": gp.Unskewed(gp.Matern() + gp.Trend(), origin=[0.0], width=[3.0], centre=[5.0]),
}
QUERIES = np.append(np.random.default_rng(1).uniform(-3, 23, 30), [4.0, 4.0, 4.01, -1.0, -1.0])[:, None]


def series(n, seed=0):
    """Unsorted times on a grid, so that many repeat, each with noise of its own."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 20, (n, 1)).round(1)
    return X, np.sin(X[:, 0]) + 0.3 * rng.normal(size=n), rng.uniform(0, 0.1, n)


def autoregression(n, length, noise, seed=0):
    """A draw from a Matérn 1/2 of unit variance at the times 0, 1, 2, ..."""
    rng, kept = np.random.default_rng(seed), np.exp(-1 / length)
    f = lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=n))
    return np.arange(n, dtype=float)[:, None], f + noise * rng.normal(size=n)


def conditioned(kernel, solver, X, y, y_var=None, noise_var=0.1, **options):
    return gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=noise_var, **options).fit(X, y, y_var=y_var)


def evaluation(model):
    inner, nothing = model._fitted.model, np.empty(0)
    return inner.plan.at(inner.kernel_logs(nothing), inner.targets(nothing), gp.Need.CURVATURE)


def answers(model, queries):
    gradient, shift = evaluation(model).gradient(), evaluation(model).y.cos()
    return {
        "value": model.log_marginal_likelihood(),
        "gradient": gradient.kernel,
        "gradient in the noise": gradient.noise,
        "gradient in y": gradient.y,
        "information": gradient.information,
        "shifted gradient": evaluation(model).shifted_gradient(shift).kernel,
        "variances": evaluation(model).variances(),
        "prediction": model.predict(queries, return_std=True, latent=True),
        "covariance": model.predict(queries, return_cov=True, latent=True)[1],
        "components": [*model.components(queries).values()],
        "leave-one-out": (model.loo().mean, model.loo().std),
    }


def assert_exact(kernel, X, y, y_var=None, queries=QUERIES, **options):
    found, expected = (
        answers(conditioned(kernel, s, X, y, y_var, **options), queries) for s in ("state_space", "exact")
    )
    for name, values in expected.items():
        # The exact solver's information comes from finite differences.
        tolerance = (1e-3 if name == "information" else 1e-7) * np.abs(np.asarray(values)).max()
        np.testing.assert_allclose(
            np.asarray(found[name]), np.asarray(values), rtol=0, atol=tolerance + 1e-11, err_msg=name
        )


@pytest.mark.parametrize("name", KERNELS)
def test_it_equals_the_exact_solver(name):
    assert_exact(KERNELS[name], *series(75), mean="linear")


@pytest.mark.parametrize("name", ["Matern52", "products"])
def test_long_stacks_give_the_same(name):
    assert_exact(KERNELS[name], *series(1101))


@pytest.mark.parametrize("kept", [0, 2**25])
def test_segments_give_the_same_whether_kept_or_not(monkeypatch, kept):
    monkeypatch.setattr(system, "_SEGMENT_NUMBERS", 1)
    monkeypatch.setattr(system, "_FEWEST_ROWS", 16)
    monkeypatch.setattr(kalman, "_KEPT_NUMBERS", kept)
    assert_exact(gp.Matern(1.5) + gp.Matern(0.5, 30.0) + gp.Linear(), *series(49))


LEAVES = st.one_of(
    st.builds(gp.Matern, st.sampled_from([0.5, 1.5, 2.5]), st.floats(0.05, 50), st.floats(0.1, 3)),
    st.builds(gp.Oscillator, st.floats(0.1, 100), st.floats(0.3, 100)),
    st.builds(gp.White, st.floats(0.1, 3)),
    st.builds(gp.Constant, st.floats(0.1, 3)),
)


@settings(max_examples=25)
@given(
    st.lists(st.lists(LEAVES, min_size=1, max_size=2), min_size=1, max_size=2),
    st.lists(st.integers(0, 12).map(float) | st.floats(0, 20), min_size=3, max_size=20),
    st.sampled_from(["zero", "constant"]),
)
def test_any_sum_of_products_at_any_times_is_exact(terms, times, mean):
    kernel, rng = sum(functools.reduce(operator.mul, factors) for factors in terms), np.random.default_rng(len(times))
    assert_exact(kernel, np.array(times)[:, None], rng.normal(size=len(times)), mean=mean)


def test_further_columns_can_be_regressors_whose_effects_drift(rng):
    times, y, _ = series(60)
    X, queries = (np.column_stack([rng.normal(size=len(t)), t, rng.normal(size=len(t))]) for t in (times, QUERIES))
    kernel = gp.Matern(columns=[1]) + gp.Linear(columns=[0, 2], ard=True)
    assert_exact(kernel + gp.Linear(columns=[2]) * gp.Matern(0.5, columns=[1]), X, y, queries=queries)


def test_raw_timestamps_lose_no_digits():
    X, y, _ = series(60)
    kernel = gp.Matern(2.5, 7200.0) + gp.Periodic(1.0, 9000.0) + gp.Oscillator(2e4, 1e4) + gp.Linear(1e-9)
    assert_exact(kernel, 1.7e9 + (3600 * X).round(), y, queries=1.7e9 + (3600 * QUERIES).round())


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        (gp.Matern(2.5, 1e4), lambda t: (1 + (r := 5**0.5 * t / 1e4) + r * r / 3) * mpmath.exp(-r)),
        (gp.Matern(1.5, 1e6), lambda t: (1 + (r := 3**0.5 * t / 1e6)) * mpmath.exp(-r)),
        (
            gp.Oscillator(1e5, 2e4 * np.pi),
            lambda t: mpmath.exp(-t / 1e5) * (mpmath.cos(t / 1e4) + mpmath.sin(t / 1e4) / 10),
        ),
    ],
)
def test_tiny_noise_and_long_length_scales_keep_their_digits(kernel, formula, rng):
    """The matrix's condition number is 1e11, so the exact solver is right to only about five digits."""
    times, noise = rng.uniform(0, 100, 30).round(), 3e-10
    y = 0.7 + 2e-6 * times + noise**0.5 * rng.normal(size=30)
    model = conditioned(kernel, "state_space", times[:, None], y, noise_var=noise, mean="zero")
    with mpmath.workdps(40):
        cross = mpmath.matrix([[formula(abs(mpmath.mpf(a) - b)) for b in times] for a in [*times, 50.5]])
        K = cross[:30, :] + (noise + evaluation(model).posterior().jitter) * mpmath.eye(30)
        inverse, y, k = K**-1, mpmath.matrix(y), cross[30, :]
        value = -((y.T * inverse * y)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * K))) / 2
        expected = [float((k * inverse * y)[0]), float(mpmath.sqrt(1 - (k * inverse * k.T)[0]))]
    assert model.log_marginal_likelihood() == pytest.approx(float(value), abs=1e-8)
    np.testing.assert_allclose(np.ravel(model.predict([[50.5]], return_std=True, latent=True)), expected, rtol=1e-8)


def test_a_sum_of_nearly_constant_terms_with_tiny_noise_is_the_same_backwards(rng):
    X = rng.integers(0, 10_000, (10_000, 1)).astype(float)
    y, kernel = 1e-7 * X[:, 0] + 1e-4 * rng.normal(size=len(X)), gp.Matern(2.5, 1e7) + gp.Matern(1.5, 1e9)
    forwards, backwards = (conditioned(kernel, "state_space", sign * X, y, noise_var=1e-8) for sign in (1, -1))
    assert forwards.log_marginal_likelihood() == pytest.approx(backwards.log_marginal_likelihood(), abs=1e-3)


@given(st.integers(1, 5), st.floats(-30, 8))
def test_the_poisson_tail_is_the_incomplete_gamma_function(count, log_x):
    x = torch.tensor([np.exp(log_x)], dtype=torch.float64)
    assert gp.poisson_tail(count, x).item() == pytest.approx(gammainc(count, x.item()), rel=1e-11, abs=0)


def test_predictions_are_differentiable_in_the_queries():
    X, y, _ = series(40)
    slopes = []
    for solver in ("state_space", "exact"):
        queries = torch.tensor(QUERIES, requires_grad=True)
        model = conditioned(gp.Matern() + gp.Periodic(1.0, 3.0), solver, X, y)
        mean, std = model.predict(queries, return_std=True)
        covariance = model.predict(queries, return_cov=True)[1]
        slopes.append([torch.autograd.grad(v.sum(), queries, retain_graph=True)[0] for v in (mean, std, covariance)])
    np.testing.assert_allclose(*slopes, atol=1e-8)


def test_a_fitted_model_can_be_sent_to_another_process():
    model = conditioned(KERNELS["warped"] + KERNELS["products"], "state_space", *series(30))
    expected = model.predict(QUERIES, return_std=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(QUERIES, return_std=True), expected)


def test_the_marginal_has_the_exact_gradients():
    found = []
    for solver in ("state_space", "exact"):
        X, y, noise, length = leaves = [torch.tensor(v, requires_grad=True) for v in (*series(40), np.array(2.0))]
        value = gp.Marginal(gp.Matern(1.5, length), X, noise_var=0.01, y_var=noise, solver=solver).log_prob(y)
        found.append(torch.cat([value.detach()[None], *map(torch.flatten, torch.autograd.grad(value, leaves))]))
    np.testing.assert_allclose(*found, atol=1e-8)


@pytest.mark.parametrize(
    "inference", ["auto", "laplace", gp.SVI(draws=20), gp.NUTS(draws=20, warmup=20, chains=1)], ids=str
)
@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
def test_inference_methods_agree_with_the_exact_solver(inference):
    X, y, _ = series(50)
    found, expected = (
        gp.GPRegressor(gp.Matern(1.5), solver=solver, inference=inference).fit(X, y).predict(X, return_std=True)
        for solver in ("state_space", "exact")
    )
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_counts_have_the_exact_evidence(rng):
    X, y, _ = series(80)
    counts = rng.poisson(np.exp(1 + y))
    found, expected = (
        gp.GPRegressor(gp.Matern(1.5) + gp.Linear(), likelihood="poisson", solver=solver, inference="map").fit(
            X, counts
        )
        for solver in ("state_space", "exact")
    )
    assert found.log_marginal_likelihood() == pytest.approx(expected.log_marginal_likelihood(), abs=0.02)
    np.testing.assert_allclose(found.predict(X), expected.predict(X), rtol=0.01)


@pytest.mark.parametrize(("length", "noise"), [(3, 0.1), (300, 0.3), (10, 5.0)])
def test_a_long_series_shows_its_length_scale_however_fine_or_weak(length, noise):
    X, y = autoregression(30_000, length, noise)
    model = gp.GPRegressor(gp.Matern(0.5), inference="map").fit(X, y)
    truth = conditioned(gp.Matern(0.5, length), "state_space", X, y, noise_var=noise**2)
    assert model.solver_ == "state_space"
    assert model.log_marginal_likelihood() > truth.log_marginal_likelihood() - 1
    assert model.kernel_.length_scale == pytest.approx(length, rel=0.5)


@pytest.mark.parametrize(
    ("kernel", "rows", "expected"),
    [
        (gp.Matern(), 500, "exact"),
        (gp.Matern(), 1500, "state_space"),
        (gp.Matern() + gp.Periodic(), 5000, "state_space"),
        (gp.Matern() * gp.Periodic(), 3000, "exact"),
        (gp.Matern() + gp.Periodic(0.01), 3000, "exact"),
        (gp.RBF(), 1500, "exact"),
        (gp.Linear(), 1500, "exact"),
    ],
)
def test_auto_takes_it_where_it_applies_and_is_quicker(kernel, rows, expected):
    model = build(kernel, *series(rows)[:2], solver=gp.Neighbors(), learn=False)
    assert Auto().choose(model.problem, 0.1) == expected


def test_the_default_model_chooses_among_the_kernels_that_it_takes():
    X = np.linspace(0, 6, 60)[:, None]
    model = gp.GPRegressor(solver="state_space").fit(X, np.sin(X[:, 0]))
    assert "RBF" in gp.GPRegressor().fit(X, np.sin(X[:, 0])).kernel_.name()
    np.testing.assert_allclose(model.predict(X[:-1] + 0.05), np.sin(X[:-1, 0] + 0.05), atol=1e-3)


class Squared(gp.Matern):
    def profile(self, r2):
        return super().profile(r2) ** 2


class Folded(gp.Unskewed):
    def transform(self, X):
        return X.abs()


@pytest.mark.parametrize(
    ("kernel", "columns", "message"),
    [
        (gp.RBF() + gp.Matern(), 1, "RBF has no state-space form"),
        (gp.Matern(3.0), 1, r"Matern\(nu=3\) has no state-space form"),
        (gp.RBFLinear(), 1, "RBFLinear has no state-space form"),
        (Squared(1.5), 1, "has no state-space form"),
        (Folded(gp.Matern()), 1, "in time order"),
        (gp.Matern(), 2, r"sees 2 columns. Choose the column with columns=\["),
        (gp.Matern(columns=[0]) * gp.Laplace(columns=[1]), 2, "Matern52 and Laplace see different columns"),
    ],
)
def test_what_it_cannot_take_is_refused_with_the_way_out(kernel, columns, message, rng):
    with pytest.raises(gp.InputError, match=f"{message}.*solver='auto'"):
        gp.GPRegressor(kernel, solver="state_space").fit(rng.normal(size=(10, columns)), rng.normal(size=10))


class Exponential(gp.Kernel):
    length_scale = gp.Hyper(1.0, "length")

    class Settings(gp.Settings):
        fault: str = ""

    def covariance(self, X1, X2):
        return torch.exp(-(X1[..., :1] - X2[..., :1].mT).abs() / self.length_scale)

    def state_space(self, time, step):
        fault = self.settings.fault
        length = self.length_scale.detach() if fault == "gradient" else self.length_scale
        kept = torch.exp(-step / length * (2 if fault == "does not match" else 1))
        noise = 1 - kept if fault == "noise" else 1 - kept**2
        return gp.StateSpaceForm([1.0] * (1 + (fault == "shaped")), [[1.0]], [[kept]], [[noise]])


@pytest.mark.parametrize("fault", ["does not match", "noise", "gradient", "shaped"])
def test_the_kit_names_a_fault_in_a_form(fault):
    gp.testing.check_kernel(Exponential(), "state space")
    with pytest.raises(AssertionError, match=f"state_space.*{fault}"):
        gp.testing.check_kernel(Exponential(fault=fault), "state space")


def test_it_runs_on_the_device(device):
    X, y, _ = series(600)
    found = gp.GPRegressor(KERNELS["season"], solver="state_space", device=device, inference=None).fit(X, y)
    expected = gp.GPRegressor(KERNELS["season"], solver="exact", inference=None).fit(X, y)
    np.testing.assert_allclose(*(model.predict(QUERIES, return_cov=True)[1] for model in (found, expected)), atol=1e-8)
