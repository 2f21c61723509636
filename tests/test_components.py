"""Signed, bounded and matrix hyperparameters, kernels with parts, and input warps."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import METHODS, SOLVERS, build, differences, rmse, table, wave
from torch.distributions import constraints

import gpframe as gp
from gpframe.solvers.base import Need

pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")


@gp.register
class Switch(gp.Kernel):
    before = gp.Part()
    after = gp.Part()
    location = gp.Hyper(0.0, "location", constraint=constraints.real)
    width = gp.Hyper(1.0, "length")

    def covariance(self, X1, X2):
        a, b = (torch.sigmoid((X[..., :1] - self.location) / self.width) for X in (X1, X2))
        return (1 - a) * self.before.covariance(X1, X2) * (1 - b).mT + a * self.after.covariance(X1, X2) * b.mT


@gp.register
class Blend(gp.Kernel):
    a = gp.Part()
    b = gp.Part()
    share = gp.Hyper(0.5, constraint=constraints.unit_interval)

    def covariance(self, X1, X2):
        return self.share * self.a.covariance(X1, X2) + (1 - self.share) * self.b.covariance(X1, X2)


@gp.register
class Projected(gp.InputWarp):
    weights = gp.Hyper([[1.0], [0.5]], constraint=constraints.real)

    def transform(self, X):
        return X @ self.weights


class InLogs(gp.InputWarp):
    def transform(self, X):
        return X.log()


class Network(gp.InputWarp):
    first = gp.Hyper(np.random.default_rng(0).normal(size=(5, 32)) / 5**0.5, constraint=constraints.real)
    bias = gp.Hyper(np.zeros(32), constraint=constraints.real)
    second = gp.Hyper(np.random.default_rng(1).normal(size=(32, 2)) / 32**0.5, constraint=constraints.real)

    def transform(self, X):
        return torch.tanh(X @ self.first + self.bias) @ self.second


def regimes(seed=0, n=150):
    """Slow before -3, and quick after it."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-10, 2, n)
    return x[:, None], np.where(x < -3, np.sin(x / 2), 1 + np.sin(5 * x)) + 0.05 * rng.normal(size=n)


def ridge(n, seed=0):
    X = np.random.default_rng(seed).normal(size=(n, 2))
    return X, np.sin(2 * X[:, 0] - 3 * X[:, 1]) + 0.05 * np.random.default_rng(1).normal(size=n)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (-1.7e9, 1e5), (0, 1e-4)])
def test_a_negative_changepoint_is_found_in_any_units(origin, unit, tmp_path):
    x, y = regimes()
    model = gp.GPRegressor(kernel_choice="Switch(RBF, RBF)").fit(origin + unit * x, y)
    assert (model.kernel_.location - origin) / unit == pytest.approx(-3, abs=0.2)
    assert model.hyperparameters_["switch.location"] == model.kernel_.location == model.kernel_.get_params()[0]
    model.save(tmp_path / "model")
    rows = origin + unit * x[:9]
    np.testing.assert_array_equal(gp.load(tmp_path / "model").predict(rows, True), model.predict(rows, True))


@pytest.mark.parametrize(
    "options", [*({"solver": s} for s in SOLVERS), *({"inference": m} for m in METHODS[1:])], ids=str
)
def test_a_projection_is_learnt_under_every_solver_and_method(options):
    # The weights' size and the length scale trade off along a curved ridge, which a handful of draws cannot follow.
    fixed = ["rbf.length_scale"] * ("inference" in options)
    model, (X, y) = gp.GPRegressor(Projected(gp.RBF()), fixed=fixed, **options).fit(*ridge(120)), ridge(100, 2)
    (a,), (b,) = model.kernel_.weights
    assert b / a == pytest.approx(-1.5, rel=0.03)
    assert np.median(np.abs(model.predict(X) - y)) < 0.06
    assert "weights[1, 0]" in model.summary()


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_a_fixed_warp_equals_the_base_on_transformed_inputs(solver):
    x, y = wave()
    warped, plain = (gp.GPRegressor(k, solver=solver).fit(X, y) for k, X in [(InLogs(gp.RBF()), np.exp(x)), ("RBF", x)])
    np.testing.assert_allclose(warped.predict(np.exp(x), True), plain.predict(x, True), atol=5e-3)
    with pytest.raises(gp.InputError, match="row 1 of X is not finite"):
        warped.predict([[1.0], [-1.0]])


def test_a_network_of_hundreds_of_weights_learns_what_a_stationary_kernel_cannot():
    X, _ = table(1600)
    y = np.sign(X[:, 0] - X[:, 1] + X[:, 2]) + 0.1 * np.random.default_rng(1).normal(size=1600)
    deep, plain = (gp.GPRegressor(kernel).fit(X[:1000], y[:1000]) for kernel in (Network(gp.RBF()), None))
    assert deep.kernel_.num_params() == 258
    assert "5 × 32 values" in deep.summary()
    mean, std = deep.predict(X[1000:], True)
    assert rmse(mean, y[1000:]) < 0.8 * rmse(plain.predict(X[1000:]), y[1000:])
    assert np.mean(np.abs(mean - y[1000:]) < 1.96 * std) > 0.9


def test_a_wrapper_honours_the_columns_of_its_parts():
    X, a, b = table(8)[0], gp.RBF(columns=[1]), gp.Matern(columns=[0, 3])
    np.testing.assert_allclose(Blend(a, b, 0.3).compute(X), 0.3 * a.compute(X) + 0.7 * b.compute(X))


@pytest.mark.parametrize("rows", [40, 300])
@pytest.mark.parametrize("kernel", [Switch(gp.RBF(), gp.Matern()), Blend(gp.RBF(), Projected(gp.Matern())) + gp.RBF()])
def test_gradients_match_finite_differences(kernel, rows):
    model = build(kernel, *ridge(rows))
    x = model.space.centre + 0.1
    found = model.at(x, Need.CURVATURE).slope().gradient
    np.testing.assert_allclose(found, differences(lambda x: model.at(x).value, x), rtol=1e-4, atol=1e-4)


def test_a_warps_curvature_is_that_of_its_formula():
    class Formula(Projected):
        def covariance(self, X1, X2):
            return super().covariance(X1, X2)

    models = [build(kind(gp.RBF(), [[1.0, 0.3], [0.5, -1.0]]), *ridge(300)) for kind in (Projected, Formula)]
    quick, plain = (model.at(models[0].space.centre, Need.CURVATURE).slope().information for model in models)
    np.testing.assert_allclose(quick, plain, atol=1e-3 * np.abs(plain).max())


def test_own_priors_hold_on_each_scale():
    priors = {"switch.location": dist.Normal(-4.0, 2.0), "blend.share": dist.Beta(2.0, 5.0)}
    space = build(Switch(gp.RBF(), Blend(gp.RBF(), gp.RBF())), *regimes(), priors=priors).space
    for name, expected in [("switch.location", stats.norm(-4, 2)), ("blend.share", stats.beta(2, 5))]:
        slot = next(slot for slot in space.slots if slot.name == name)
        points = np.tile(space.centre, (2001, 1))
        points[:, slot.start] += np.linspace(-12, 12, 2001)
        weights = np.exp([space.log_prior(x) for x in points])
        assert np.average(slot.value(points), weights=weights) == pytest.approx(expected.mean(), rel=1e-3)
    with pytest.raises(gp.InputError, match="strictly between 0 and 1"):
        build(Blend(gp.RBF(), gp.RBF()), *regimes(), priors={"blend.share": dist.Normal(0.0, 1.0)})


def test_bounds_of_a_prior_on_a_location_hold():
    priors = {"switch.location": dist.Uniform(-8.0, -5.0)}
    model = gp.GPRegressor(Switch(gp.RBF(), gp.RBF()), priors=priors, inference=METHODS[1]).fit(*regimes(n=60))
    assert -8 <= model.samples_["switch.location"].min() <= model.samples_["switch.location"].max() <= -5
    model.plot("hyperparameters")


@given(
    st.sampled_from([constraints.real, constraints.positive, constraints.interval(-2, 5), constraints.less_than(3)]),
    st.lists(st.floats(-5, 5), min_size=6, max_size=6),
)
def test_the_flat_vector_round_trips_under_any_constraint(constraint, flat):
    class Table(gp.Kernel):
        values = gp.Hyper(np.ones((2, 3)), constraint=constraint)

        def covariance(self, X1, X2):
            return X1 @ self.values @ self.values.mT @ X2.mT

    (kernel := Table()).set_params(flat)
    assert constraint.check(torch.tensor(kernel.values)).all()
    np.testing.assert_allclose(kernel.get_params(), flat, atol=1e-9)
    np.testing.assert_allclose(kernel.bind(torch.tensor(flat, dtype=torch.float64)).values, kernel.values)


def test_tensors_as_arguments_keep_their_gradient():
    length = torch.tensor(2.0, requires_grad=True)
    (3 * gp.RBF(length)).compute([0.0], [1.0]).sum().backward()
    assert length.grad == pytest.approx(3 * np.exp(-1 / 8) / 8)


LAYER = torch.nn.Linear(1, 1, dtype=torch.float64)


class Holding(gp.RBF):
    def __init__(self, thing):
        super().__init__()
        self.thing = thing


class Calling(gp.InputWarp):
    def transform(self, X):
        return LAYER(X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: gp.GPRegressor(Holding(LAYER)).fit(*wave()), "gp.InputWarp"),
        (lambda: gp.GPRegressor(Calling(gp.RBF())).fit(*wave()), "gp.InputWarp"),
        (lambda: gp.GPRegressor(Holding(gp.RBF())).fit(*wave()), "thing = gp.Part"),
        (lambda: gp.GPRegressor(Projected(gp.RBF())).fit(*table(20)), "rows of 5 columns"),
        (lambda: Blend(gp.RBF()), "its b is None"),
        (lambda: Blend(gp.RBF(), gp.RBF(), 1.0), "strictly between 0 and 1"),
        (lambda: Projected(gp.RBF(), [1.0, 2.0]), "2 axes"),
        (lambda: gp.Hyper([0.5, 0.5], constraint=constraints.simplex), "transform them in the formula"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(gp.GPFrameError, match=message):
        attempt()
