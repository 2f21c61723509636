"""Second derivatives in the inputs, above all where two rows are equal."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SOLVERS, Gneiting, table
from torch.autograd.functional import hessian

import gpframe as gp
from gpframe.data.layout import Layout


class PlainMatern32(gp.Radial):
    """Near r = 0, autograd's slope of it is a difference of huge terms."""

    def profile(self, r2):
        return (1 + (3 * r2).sqrt()) * torch.exp(-(3 * r2).sqrt())


class PlainMatern52(gp.Radial):
    def profile(self, r2):
        r = r2.clamp_min(1e-30).sqrt()
        return (1 + 5**0.5 * r + 5 / 3 * r2) * torch.exp(-(5**0.5) * r)


class Sinc(gp.Radial):
    def profile(self, r2):
        return r2.sqrt().sin() / r2.sqrt()


#: Kernels of unit variance, each with its ∂²k/∂x∂x' at x = x', from its Taylor series.
CURVATURES = [
    (gp.RBF(), 1),
    *((gp.Matern(nu), nu / (nu - 1)) for nu in (1.25, 1.5, 2, 2.5, 7)),
    (gp.Cauchy(), 1),
    (gp.RationalQuadratic(alpha=0.3), 1),
    (gp.Periodic(0.8, 2.0), (2 * math.pi / (0.8 * 2.0)) ** 2),
    (gp.RBFLinear(linear_var=0.5), 1.5),
    (gp.RBF(0.5) * gp.Matern(1.5) + 2 * gp.Matern(2.5), 4 + 3 + 2 * 5 / 3),
    (Gneiting(tail=0.7, power=2), 1.4),
    (PlainMatern32(), 3),
    (PlainMatern52(), 5 / 3),
    (Sinc(), 1 / 3),
]


@pytest.mark.parametrize(("kernel", "expected"), CURVATURES, ids=str)
@given(gap=st.sampled_from([0, 2e-16, 1e-13, 1e-8]), rows=st.sampled_from([1, 100]), wide=st.booleans())
def test_the_mixed_derivative_at_zero_distance_follows_the_taylor_series(kernel, expected, gap, rows, wide):
    """Many rows, and a column that spans many length scales, each take another route to the distances."""
    X = torch.tensor(table(rows)[0])
    X[1:, 0] *= 1000 if wide else 1
    along = torch.eye(5, dtype=torch.float64)[1]

    def covariance(shifts):
        return kernel.compute(X + shifts[0] * along, X + shifts[1] * along)[0, 0]

    assert hessian(covariance, X.new_tensor([0, gap]))[0, 1].item() == pytest.approx(
        expected, rel=1e-3 if gap else 1e-5
    )


@pytest.mark.parametrize("kernel", [gp.Matern(0.5), gp.Matern(0.9), Gneiting(power=0.1), Sinc(), gp.Matern()], ids=str)
def test_asking_for_derivatives_leaves_the_values_alone(kernel):
    X = torch.tensor(table(10)[0])
    X[1], X[2] = X[0], X[0] + 1e-6
    torch.testing.assert_close(kernel.compute(X.clone().requires_grad_()), kernel.compute(X), atol=1e-14, rtol=0)


X = np.arange(-3.0, 4)[:, None]


def test_the_hessian_of_a_prediction_at_a_training_row_agrees_with_mpmath():
    model = gp.GPRegressor(gp.RBF(1.0), inference=None, noise_var=0.01, mean="zero").fit(X, np.sin(X[:, 0]))
    alpha = np.linalg.solve(np.exp(-((X - X.T) ** 2) / 2) + 0.01 * np.eye(7), np.sin(X[:, 0]))
    expected = mpmath.diff(
        lambda x: sum(a * mpmath.exp(-((x - z) ** 2) / 2) for a, (z,) in zip(alpha, X, strict=True)), 1, 2
    )
    found = hessian(lambda x: model.predict(x).sum(), torch.ones(1, 1, dtype=torch.float64))
    assert found.item() == pytest.approx(float(expected), rel=1e-9)


@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_give_the_same(inner):
    kernel = gp.RationalQuadratic(0.5).resolved(Layout.parse(X)[0])
    bound, at = kernel.bind(torch.tensor(kernel.get_params(), dtype=torch.float64)), torch.tensor(X[:1])
    assert torch.func.jacfwd(inner(lambda x: bound(x, at).sum()))(at).item() == pytest.approx(-1 / 0.5**2)


@pytest.mark.parametrize("solver", [*SOLVERS[:3], gp.Neighbors(3, 7)], ids=str)
@pytest.mark.parametrize("kernel", [gp.Matern(2.5), gp.RBF(2.0) * gp.Periodic(period=5) + gp.Cauchy()], ids=str)
def test_hessians_of_the_mean_and_variance_match_finite_differences(kernel, solver):
    model = gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=0.01).fit(X, np.sin(X[:, 0]))
    at, step = torch.ones(1, 1, dtype=torch.float64), 1e-4
    for moment in (model.predict, lambda x: model.predict(x, return_std=True)[1] ** 2):
        expected = (moment(at + step) - 2 * moment(at) + moment(at - step)) / step**2
        assert hessian(lambda x: moment(x).sum(), at).item() == pytest.approx(expected.item(), rel=1e-3)  # noqa: B023
