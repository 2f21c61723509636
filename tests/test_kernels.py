import copy

import lightgp
import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk
from support import Gneiting, Quadratic, any_kernel, kernels, table

import gpframe as gp
from gpframe.data.layout import Layout
from gpframe.kernels.distances import Pairs

X, _ = table(12)
X[7] = X[2]
OTHER, _ = table(9, seed=1)
LENGTHS = np.array([0.8, 1.3, 2.0, 0.9, 3.0])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gp.RBF(1.3, 0.7), 0.7 * sk.RBF(1.3)),
        (gp.RBF(LENGTHS), sk.RBF(LENGTHS)),
        *((gp.Matern(nu, LENGTHS, 2.0), 2.0 * sk.Matern(LENGTHS, nu=nu)) for nu in (0.5, 0.7, 1.5, 2, 2.5, 7.3)),
        (gp.RationalQuadratic(1.2, alpha=0.6), sk.RationalQuadratic(1.2, 0.6)),
        (gp.Cauchy(1.2), sk.RationalQuadratic(1.2, 1.0)),
        (gp.MiniARD([2, 3], [1.0, 2.0, 3.0]), sk.RBF([1, 1, 2, 3, 3])),
        (gp.Linear(0.4), 0.4 * sk.DotProduct(0)),
        (gp.RBFLinear(1.5, 0.7, 0.2), 0.7 * sk.RBF(1.5) + 0.2 * sk.DotProduct(0)),
        (gp.Constant(0.5), sk.ConstantKernel(0.5)),
        (3 * gp.RBF() + gp.Matern() * gp.Linear(), 3 * sk.RBF() + sk.Matern(nu=2.5) * sk.DotProduct(0)),
    ],
    ids=str,
)
def test_values_agree_with_scikit_learn(ours, theirs):
    np.testing.assert_allclose(ours.compute(X), theirs(X), atol=1e-11, rtol=0)
    np.testing.assert_allclose(ours.compute(X, OTHER), theirs(X, OTHER), atol=1e-11, rtol=0)
    np.testing.assert_allclose(ours.compute_diag(X), theirs.diag(X), atol=1e-11, rtol=0)


def test_periodic_is_a_product_over_columns():
    one = sk.ExpSineSquared(0.8, 2.3)
    np.testing.assert_allclose(gp.Periodic(0.8, 2.3).compute(X[:, :2]), one(X[:, :1]) * one(X[:, 1:2]), atol=1e-12)


def test_laplace_uses_manhattan_distance():
    expected = 2 * np.exp(-cdist(X / LENGTHS, OTHER / LENGTHS, "cityblock"))
    np.testing.assert_allclose(gp.Laplace(LENGTHS, 2.0).compute(X, OTHER), expected, atol=1e-12)


def test_linear_subtracts_its_offset():
    np.testing.assert_allclose(gp.Linear(2.0, 5, LENGTHS).compute(X), 2 * (X - LENGTHS) @ (X - LENGTHS).T)


@pytest.mark.parametrize("nu", [0.51, 1.0, 3.5, 40.0, 150.0])
def test_matern_of_any_order_agrees_with_mpmath(nu):
    r = np.geomspace(1e-9, 30, 25)
    z = [mpmath.sqrt(2 * nu) * value for value in r]
    expected = [float(2 ** mpmath.mpf(1 - nu) / mpmath.gamma(nu) * t**nu * mpmath.besselk(nu, t)) for t in z]
    np.testing.assert_allclose(gp.Matern(nu).compute([0.0], r)[0], expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("power", [0.01, 0.5, 1.5])
def test_a_rough_plugin_is_exact_on_repeated_rows(power):
    expected = (1 + cdist(X, X) ** power) ** -0.7
    np.testing.assert_allclose(Gneiting(tail=0.7, power=power).compute(X), expected, atol=1e-12)


def test_a_column_that_spans_many_length_scales_keeps_its_precision():
    wide = X.copy()
    wide[::2, 0] += 1.7e9
    np.testing.assert_allclose(gp.Matern(0.5).compute(wide), np.exp(-cdist(wide, wide)), atol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: m.RBF(2.0, 3.0),
        *(lambda m, nu=nu: m.Matern(nu, 2.0, 3.0) for nu in (0.5, 1.5, 2.5)),
        lambda m: m.Periodic(1.5, 2.0, 3.0),
        lambda m: m.Linear(2.0, 2, 0.5),
        lambda m: m.Scale(m.RBF(2.0), 4.0) * m.Linear() + m.Periodic(period=7.0),
        lambda m: m.Scale(m.RBF(length_scale=10.0)) + m.Scale(m.Periodic()) + m.Scale(m.RBF(length_scale=0.5)),
    ],
)
def test_names_and_parameters_agree_with_lightgp(build):
    ours, theirs = build(gp), build(lightgp)
    assert (ours.name(), ours.num_params()) == (theirs.name(), theirs.num_params())
    np.testing.assert_allclose(ours.get_params(), theirs.get_params(), atol=1e-6)  # lightgp is float32.


@pytest.mark.parametrize("kernel", kernels(), ids=repr)
def test_first_and_second_derivatives_are_right_with_repeated_rows(kernel):
    kernel, rows = kernel.resolved(Layout.parse(X)[0]), torch.tensor(X[[0, 2, 7, 9]])
    logs = torch.tensor(kernel.get_params(), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: kernel.bind(t).compute(rows), logs)
    assert torch.autograd.gradgradcheck(lambda t: kernel.bind(t).compute(rows), logs, fast_mode=True)
    moving = rows.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda A: kernel.compute(A, torch.tensor(OTHER[:3])), moving)
    assert torch.autograd.grad(kernel.compute(moving).sum() + moving.sum(), moving)[0].isfinite().all()


@pytest.mark.parametrize("kernel", kernels(), ids=repr)
@pytest.mark.parametrize("copies", [1, 30])
def test_tangents_and_gradients_match_autograd(kernel, copies):
    """Many rows take another route to their distances than few."""
    A = torch.tensor(np.concatenate([X + 0.01 * i for i in range(copies)]))
    kernel, B = kernel.resolved(Layout.parse(X)[0]), A[: 8 * copies]
    logs, rng = torch.tensor(kernel.get_params(), dtype=torch.float64), np.random.default_rng(0)
    v, W = torch.tensor(rng.normal(size=(len(B), 1))), torch.tensor(rng.normal(size=(len(A), len(B))))
    linear = kernel.bind(logs).linearize(Pairs(A, B))
    torch.testing.assert_close(linear.value, kernel.bind(logs)(A, B))
    expected = torch.autograd.functional.jacobian(lambda t: (kernel.bind(t)(A, B) * W).sum(), logs)
    torch.testing.assert_close(linear.pull(W), expected)
    moved = torch.cat([t.apply(v) for t in linear.tangents()], 1)
    for column, along in zip(moved.mT, torch.eye(len(logs), dtype=torch.float64), strict=True):
        expected = torch.autograd.functional.jvp(lambda t: (kernel.bind(t)(A, B) @ v)[:, 0], logs, along)[1]
        torch.testing.assert_close(column, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("nu", [0.5, 2.5])
def test_the_gradient_keeps_its_digits_beside_a_column_of_timestamps(nu):
    rng = np.random.default_rng(0)
    A = np.column_stack([1.7e9 + 1e7 * rng.integers(0, 5, 150) + rng.normal(size=150), rng.normal(size=(150, 4))])
    kernel, W = gp.Matern(nu, ard=True).resolved(Layout.parse(A)[0]), rng.normal(size=(150, 150))
    squares = (A[:, None] - A) ** 2
    r = np.sqrt(2 * nu * squares.sum(-1))
    rate = np.exp(-r) * (5 / 3 * (1 + r) if nu == 2.5 else np.divide(1, r, out=0 * r, where=r > 0))
    linear = kernel.bind(torch.zeros(6, dtype=torch.float64)).linearize(Pairs(torch.tensor(A), torch.tensor(A)))
    np.testing.assert_allclose(linear.pull(torch.tensor(W))[:5], np.einsum("ij,ijk->k", W * rate, squares), rtol=1e-9)


@given(any_kernel, st.integers(1, 6), st.integers(0, 99))
def test_any_kernel_is_symmetric_and_positive_semidefinite(kernel, d, seed):
    rows = table(15, d, seed)[0][[*range(15), 3]]
    K = kernel.compute(rows)
    np.testing.assert_allclose(K, K.T, atol=1e-12 * K.max())
    np.testing.assert_allclose(kernel.compute_diag(rows), K.diagonal(), rtol=1e-11)
    assert np.linalg.eigvalsh(K)[0] > -1e-10 * K.max()


@given(any_kernel, st.integers(0, 99))
def test_parameters_and_text_round_trip(kernel, seed):
    logs = np.random.default_rng(seed).normal(size=kernel.num_params())
    kernel.set_params(logs)
    np.testing.assert_allclose(kernel.get_params(), logs, atol=1e-14)
    assert len(set(kernel.param_names())) == len(logs)
    again = gp.get_kernel(repr(kernel))
    assert (again.param_names(), again.get_params()) == (kernel.param_names(), kernel.get_params())
    np.testing.assert_array_equal(again.compute(X), kernel.compute(X))


def test_large_matrices_are_tiled_without_seams():
    A, B = table(700)[0], table(1100, seed=1)[0]
    np.testing.assert_allclose(gp.RBF(2.0).compute(A, B), sk.RBF(2.0)(A, B), atol=1e-12)
    np.testing.assert_allclose(Quadratic().compute_diag(A), (1 + (A**2).sum(1)) ** 2)


def test_tensors_keep_their_dtype_and_device(device):
    K = gp.Matern(0.8).compute(torch.tensor(X, dtype=torch.float32, device=device))
    assert (K.dtype, K.device.type) == (torch.float32, device)


def test_parameters_take_their_leaf_label():
    assert gp.Periodic().param_names() == ["length_scale", "period", "signal_var"]
    assert gp.RBF([1, 2]).param_names() == ["length_scale[0]", "length_scale[1]", "signal_var"]
    kernel = gp.Scale(gp.RBF()) + gp.Linear(label="site") + gp.RBF() * gp.Scale(gp.Constant(), label="level")
    assert kernel.param_names() == [
        *("rbf.scale", "rbf.length_scale", "rbf.signal_var", "site.signal_var"),
        *("rbf_2.length_scale", "rbf_2.signal_var", "level.scale", "level.signal_var"),
    ]


def test_operands_and_copies_are_independent():
    a = gp.RBF()
    both = a + a
    twin = copy.deepcopy(both)
    both.set_params([1, 2, 3, 4])
    assert both.get_params() == pytest.approx([1, 2, 3, 4])
    assert (a.get_params(), twin.get_params()) == ([0, 0], [0, 0, 0, 0])


def test_numbers_scale_and_sum_adds():
    assert (np.float64(2) * gp.RBF()).get_params() == (gp.RBF() * 2).get_params() == [np.log(2), 0, 0]
    assert sum([gp.RBF(), gp.Linear()]).name() == "(RBF + Linear)"


def test_columns_are_chosen_by_index_or_name():
    frame = pd.DataFrame(X, columns=list("abcde"))
    expected = sk.RBF([1, 2])(X[:, [4, 1]])
    np.testing.assert_allclose(gp.RBF([1, 2], columns=[-1, 1]).compute(X), expected, atol=1e-12)
    np.testing.assert_allclose(gp.RBF([1, 2], columns=["e", "b"]).compute(frame, frame.iloc[:, ::-1]), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gp.RBF(-1), "length_scale must be positive"),
        (lambda: gp.RBF(signal_var=np.nan), "signal_var must be positive"),
        (lambda: gp.RBF(signal_var=[1, 2]), "signal_var must be a single number"),
        (lambda: gp.RBF(1, 2, 3), "by position"),
        (lambda: gp.RBF(lenght_scale=1), "'lenght_scale'. Did you mean 'length_scale'.*signal_var"),
        (lambda: gp.Matern(nu=0), "nu=0.*0.5"),
        (lambda: gp.Matern(nu=1.5, matern_nu=2.5), "two spellings"),
        (lambda: gp.Constant(ard=True), "'ard'"),
        (lambda: gp.RBF().set_params([0]), "needs 2 numbers.*length_scale"),
        (lambda: gp.RBF().set_params([0, np.inf]), "signal_var"),
        (lambda: gp.MiniARD(), "needs the setting split_points"),
        (lambda: gp.MiniARD([3, 1]), "split_points.*sorted"),
        (lambda: gp.MiniARD([2, 2]), "split_points.*no repeats"),
        (lambda: gp.MiniARD([5]).compute(X), "split_points.*1 to 4"),
        (lambda: gp.RBF([1, 2]).compute(X), "length_scale has 2 values.*5"),
        (lambda: gp.RBF(columns=[5]).compute(X), "columns has 5.*0 to 4"),
        (lambda: gp.RBF(columns=["a"]).compute(X), "no column names"),
        (lambda: gp.RBF(columns=[1, 1]), "distinct"),
        (lambda: gp.Linear(input_dim=2).compute(X), "input_dim=2"),
        (lambda: gp.Linear(offset=[1, 2]).compute(X), "offset has 2"),
        (lambda: gp.RBF().compute(X, X[:, :2]), "X2 has 2"),
        (lambda: -2 * gp.RBF(), "scale must be positive"),
        (lambda: gp.Scale(gp.RBF), "takes kernels"),
        (lambda: sum(gp.RBF() for _ in range(500)), "at most 200 parts"),
        (lambda: gp.Radial(), "must define profile"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(gp.InputError, match=message):
        mistake()
