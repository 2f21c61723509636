"""The covariances of values and slopes, for kernels whose authors wrote no derivative."""

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Gneiting, Quadratic, differences
from test_input_derivatives import CURVATURES, PlainMatern32, PlainMatern52

import gpframe as gp
from gpframe.data.layout import Layout
from gpframe.kernels.derivatives import WithDerivatives
from gpframe.kernels.distances import Pairs


class RootMatern(gp.Kernel):
    """Matérn 5/2 as it is usually written, so that autograd goes wrong at zero distance."""

    length_scale = gp.Hyper(1.0, "length", per_column=True)
    signal_var = gp.Hyper(1.0, "variance")

    def distance(self, X1, X2):
        return torch.cdist(X1 / self.length_scale, X2 / self.length_scale)

    def covariance(self, X1, X2):
        r = 5**0.5 * self.distance(X1, X2)
        return self.signal_var * (1 + r + r * r / 3) * torch.exp(-r)


class ClampedMatern(RootMatern):
    def distance(self, X1, X2):
        gaps = (X1[..., :, None, :] - X2[..., None, :, :]) / self.length_scale
        return gaps.square().sum(-1).clamp_min(1e-9).sqrt()


class ClampedProfile(gp.Radial):
    def profile(self, r2):
        r = (5 * r2.clamp_min(1e-7)).sqrt()
        return (1 + r + r * r / 3) * torch.exp(-r)


class SoftenedExponential(gp.Kernel):
    """Smooth only within a millionth of a length scale."""

    def covariance(self, X1, X2):
        return torch.exp(-((X1[..., :, None, :] - X2[..., None, :, :]).square().sum(-1) + 1e-12).sqrt())


class Bent(gp.InputWarp):
    rate = gp.Hyper(0.7)

    def transform(self, X):
        return torch.cat([(self.rate * X).sinh(), X[..., :1] * X[..., -1:]], -1)


class Damped(gp.Kernel):
    base = gp.Part()
    signal_var = gp.Hyper(0.3)

    def covariance(self, X1, X2):
        return (-self.signal_var * (X1[..., :1] + X2[..., :1].mT)).exp() * self.base.covariance(X1, X2)


LENGTHS = [0.8, 1.3, 2.0]
SMOOTH = [
    gp.RBF(LENGTHS, 0.7),
    gp.Matern(2.5, 1.4),
    gp.Matern(1.5, LENGTHS),
    gp.Matern(4.0, LENGTHS),
    gp.MiniARD([2], [0.9, 1.5]),
    gp.RationalQuadratic(LENGTHS, alpha=0.6),
    gp.Periodic(1.7, 2.3),
    gp.RBFLinear(1.5, 0.7, 0.2),
    2.0 * gp.RBF(columns=[0, 2]) + gp.Periodic(2.0, 3.0, columns=1) * gp.Matern(2.5, LENGTHS) + gp.Constant(),
    gp.Unskewed(gp.RBF(LENGTHS) + gp.Linear(0.3)),
    gp.Sphere(gp.Matern(2.5, 200.0), columns=[2, 0]),
    Bent(gp.Cauchy(1.2)),
    Damped(gp.RBF(columns=[1, 2])),
    Quadratic(0.1),
    PlainMatern52(LENGTHS),
    RootMatern(LENGTHS),
]


def rows_of(points):
    """Each point's value, and then its slope along each column."""
    count = points.shape[1] + 1
    return np.column_stack([points.repeat(count, 0), np.tile(np.arange(count), len(points))])


def bound(kernel, rows):
    kernel = WithDerivatives(kernel).resolved(Layout.parse(rows)[0])
    kernel.check(torch.as_tensor(rows))
    return kernel.bind(kernel.flat_params())


def stencil(rows, step):
    """Points and a matrix that takes the function's values there to these rows, by central differences."""
    shifts = step * np.eye(rows.shape[1])[rows[:, -1].astype(int), 1:]
    weights = np.where(rows[:, -1] > 0, 0.5 / step, 0.5), np.where(rows[:, -1] > 0, -0.5 / step, 0.5)
    return np.vstack([rows[:, :-1] + shifts, rows[:, :-1] - shifts]), np.hstack([np.diag(w) for w in weights])


@pytest.mark.parametrize("kernel", SMOOTH, ids=lambda kernel: kernel.name())
def test_covariances_are_the_differences_of_the_plain_formula(kernel):
    """The points share coordinates, so that parts of a product are at zero distance where the whole is not."""
    rows = rows_of(np.array([[0.3, -0.2, 1.0], [0.3, 0.9, 1.0], [-0.5, -0.2, 0.1]]))
    points, D = stencil(rows, 1e-4)
    found, expected = WithDerivatives(kernel).compute(rows), D @ kernel.compute(points) @ D.T
    np.testing.assert_allclose(found, expected, atol=2e-3 if "32" in kernel.name() else 2e-6)
    np.testing.assert_allclose(WithDerivatives(kernel).compute_diag(rows), found.diagonal(), atol=1e-8)
    np.testing.assert_allclose(WithDerivatives(kernel).compute(rows[::4], rows), found[::4], atol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [*CURVATURES, (RootMatern(), 5 / 3), (ClampedMatern(), 5 / 3), (ClampedProfile(), 5 / 3)],
    ids=str,
)
def test_a_slope_has_the_variance_that_the_taylor_series_gives(kernel, expected):
    found = WithDerivatives(kernel).compute([[0.4, 1.0, 2]], [[0.4, 1.0, 2], [0.4, 1.0 + 1e-13, 2], [0.4, 1.0, 0]])
    assert found[0, :2] == pytest.approx(expected, rel=1e-5)


def test_the_matern_covariances_agree_with_mpmath_to_rounding():
    def k(a, b):
        r = mpmath.sqrt(5) * abs(a - b) / 0.7
        return (1 + r + r * r / 3) * mpmath.exp(-r)

    expected = [[float(mpmath.diff(k, (0.2, 0.9), (i, j))) for j in (0, 1)] for i in (0, 1)]
    found = WithDerivatives(gp.Matern(2.5, 0.7)).compute([[0.2, 0], [0.2, 1]], [[0.9, 0], [0.9, 1]])
    np.testing.assert_allclose(found, expected, rtol=1e-13)


@pytest.mark.parametrize("kernel", SMOOTH, ids=lambda kernel: kernel.name())
def test_derivatives_in_the_hyperparameters_match_differences(kernel):
    rng = np.random.default_rng(0)
    rows = torch.tensor(rows_of(rng.normal(size=(4, 3))))[1:]
    whole = bound(kernel, rows)
    left, W, v = rows[6:], torch.tensor(rng.normal(size=(9, 15))), torch.tensor(rng.normal(size=(15, 1)))
    params = whole.bound_params()
    slopes = differences(lambda x: whole.bind(torch.tensor(x))(left, rows).numpy(), params.numpy(), 1e-4)
    linear = whole.linearize(Pairs(left, rows))
    each = linear.tangents()
    np.testing.assert_allclose(torch.cat([t.apply(v) for t in each], 1), (slopes @ v.numpy())[..., 0].T, atol=2e-3)
    mirrored = torch.cat([t.transposed(6).apply(v[6:]) for t in each], 1)
    np.testing.assert_allclose(mirrored, (v[6:].numpy().T @ slopes[..., :6])[:, 0].T, atol=2e-3)
    np.testing.assert_allclose(linear.pull(W), (slopes * W.numpy()).sum((1, 2)), atol=2e-5)


@settings(max_examples=25)
@given(kernel=st.sampled_from([*SMOOTH, PlainMatern32()]), seed=st.integers(0, 99))
def test_any_rows_in_any_order_give_a_valid_covariance(kernel, seed):
    rng = np.random.default_rng(seed)
    rows = rows_of(rng.integers(-2, 3, (6, 3)) / 2)
    whole, order = bound(kernel, rows), rng.permutation(len(rows))[:18]
    K, some = whole(*[torch.tensor(rows)] * 2).numpy(), torch.tensor(rows[order]).reshape(2, 9, 4)
    assert np.linalg.eigvalsh(K)[0] > -1e-8 * K.max()
    np.testing.assert_allclose(whole(some, some)[1], K[np.ix_(order[9:], order[9:])], atol=1e-8 * K.max())


ROUGH = [
    gp.Matern(0.5),
    gp.Matern(1.0),
    gp.Laplace(),
    gp.White(),
    gp.RBF() + 1e-6 * gp.Matern(0.5),
    gp.RBF() * gp.Laplace(columns=[1]),
    Bent(gp.Matern(0.5)),
    gp.RandomWalk(columns=[1]),
    Gneiting(power=1.8),
    SoftenedExponential(),
]


@pytest.mark.parametrize("kernel", ROUGH, ids=lambda kernel: kernel.name())
@pytest.mark.parametrize("unit", [1.0, 1e12])
def test_a_rough_kernel_is_refused(kernel, unit):
    rows = rows_of(np.array([[0.3, 0.5], [0.6, 1.5]]))
    rows[:, 1] *= 1 if isinstance(kernel, Bent) else unit
    with pytest.raises(ValueError, match="is too rough: its functions have no slope along column"):
        WithDerivatives(kernel).compute(rows)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.parametrize("kernel", [gp.Matern(1.5), gp.Periodic(), gp.Linear(), RootMatern()], ids=str)
def test_a_smooth_kernel_is_accepted_in_any_units(kernel, unit):
    assert bound(kernel, rows_of(unit * np.array([[0.3, 0.5], [0.6, 1.5]]))).name().startswith("WithDerivatives")


class Rooted(gp.InputWarp):
    def transform(self, X):
        return X.sqrt()


class Uncentred(gp.Kernel):
    """Far from the origin, its distances are mostly rounding."""

    def covariance(self, X1, X2):
        return (X1 @ X2.mT - X1.square().sum(-1)[..., None] / 2 - X2.square().sum(-1)[..., None, :] / 2).exp()


@settings(max_examples=40)
@given(size=st.floats(-6, 6), length=st.floats(-3, 8), which=st.integers(0, 2))
def test_a_bend_or_rounding_in_a_smooth_formula_is_not_taken_for_roughness(size, length, which):
    base = gp.RBF(10**length)
    kernel = [Rooted(base), gp.Unskewed(base, width=[0.1 * 10**size]), Uncentred()][which]
    assert bound(kernel, rows_of(10**size * np.array([[0.3, 0.5], [0.6, 1.5]]))).name().startswith("WithDerivatives")


def test_a_kernel_may_be_rough_along_columns_without_slopes():
    rows = np.array([[0.0, 0.0, 1], [0.0, 1.0, 1]])
    found = WithDerivatives(gp.RBF(0.5, columns=[0]) * gp.Matern(0.5, columns=[1]) + gp.White(columns=[1])).compute(
        rows
    )
    np.testing.assert_allclose(found, 4 * np.exp(-np.array([[0, 1], [1, 0]])))


@pytest.mark.parametrize("kernel", [*SMOOTH[-8:], gp.RBF(label="a"), 2 * (gp.RBF() + gp.RBF())], ids=lambda k: k.name())
def test_the_base_keeps_its_names(kernel):
    assert WithDerivatives(kernel).param_names() == kernel.param_names()


@pytest.mark.parametrize("index", [-1, 0.5, 2])
def test_an_index_that_names_no_column_is_refused(index):
    with pytest.raises(ValueError, match="row 1 of X ends with"):
        WithDerivatives(gp.RBF()).compute([[0.0, 1], [0.0, index]])
