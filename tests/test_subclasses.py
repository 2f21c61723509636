"""A subclass that changes any part of a formula must behave as that formula written out on gp.Kernel does."""

import abc

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from support import SOLVERS, Quadratic, differences

import gpframe as gp
from gpframe.data.layout import Layout
from gpframe.kernels.distances import Pairs

RNG = np.random.default_rng(0)
X = np.exp(RNG.uniform(-3, 3, (80, 1)))
Y = np.sin(2 * np.log(X[:, 0])) + 0.05 * RNG.normal(size=80)


class OnLogs:
    def covariance(self, X1, X2):
        return super().covariance(X1.log(), X2.log())

    def example_inputs(self, X):
        return (3 * X.tanh()).exp()


class LogRBF(OnLogs, gp.RBF):
    pass


class LogMatern(OnLogs, gp.Matern):
    pass


class LogLaplace(OnLogs, gp.Laplace):
    pass


class LogRBFLinear(OnLogs, gp.RBFLinear):
    pass


class WarpedLogRBF(LogRBF):
    """It writes shortcuts of its own for the new formula."""

    def spectrum(self, rng, count, d):
        plain = gp.RBF.spectrum(self, rng, count, d)
        return gp.Spectrum(plain.frequencies, plain.variance, torch.log)

    def coordinates(self, X):
        return X.log() / self.length_scale


class SquaredLinear(gp.Linear):
    def covariance(self, X1, X2):
        return super().covariance(X1, X2) ** 2

    def diagonal(self, X):
        return super().diagonal(X) ** 2


class Quartic(Quadratic):
    """Its parent has no diagonal of its own."""

    def covariance(self, X1, X2):
        return super().covariance(X1, X2) ** 2

    def diagonal(self, X):
        return super().diagonal(X) ** 2


class TanhLinear(gp.Linear):
    """Only a helper changes."""

    def shifted(self, X):
        return super().shifted(X).tanh()


class SquaredSum(gp.SumKernel):
    def covariance(self, X1, X2):
        return super().covariance(X1, X2) ** 2


class RaisedScale(gp.Scale):
    def covariance(self, X1, X2):
        return super().covariance(X1, X2) + self.scale**2


class HeavyMatern(gp.Matern):
    def profile(self, r2):
        return 2 / (1 + r2)


class Tapered(gp.Radial):
    """Its profile reads the length scale."""

    def profile(self, r2):
        return torch.exp(-r2 * self.length_scale**2 / 8) / (1 + r2)


class Tail:
    tail = gp.Hyper(0.7)


class TailFirst(gp.Radial, Tail):
    """A mixin puts its hyperparameter ahead of the length scale."""

    def profile(self, r2):
        return (1 + r2) ** -self.tail


def _log_gap(a, b):
    return np.abs(np.log(a / b))


#: Each kernel with its formula, for a column a and a row b.
FORMULAS = [
    (LogRBF(0.7), lambda a, b: np.exp(-((_log_gap(a, b) / 0.7) ** 2) / 2)),
    (WarpedLogRBF(0.7), lambda a, b: np.exp(-((_log_gap(a, b) / 0.7) ** 2) / 2)),
    (LogMatern(1.5), lambda a, b: (1 + 3**0.5 * _log_gap(a, b)) * np.exp(-(3**0.5) * _log_gap(a, b))),
    (LogLaplace(), lambda a, b: np.exp(-_log_gap(a, b))),
    (LogRBFLinear(), lambda a, b: np.exp(-(_log_gap(a, b) ** 2) / 2) + np.log(a) * np.log(b)),
    (SquaredLinear(0.01), lambda a, b: (0.01 * a * b) ** 2),
    (Quartic(1e-4), lambda a, b: 1e-8 * (1 + a * b) ** 4),
    (TanhLinear(), lambda a, b: np.tanh(a) * np.tanh(b)),
    (SquaredSum(gp.RBF(), gp.Linear(0.01)), lambda a, b: (np.exp(-((a - b) ** 2) / 2) + 0.01 * a * b) ** 2),
    (RaisedScale(gp.RBF(), 2.0), lambda a, b: 2 * np.exp(-((a - b) ** 2) / 2) + 4),
    (HeavyMatern(), lambda a, b: 2 / (1 + (a - b) ** 2)),
    (Tapered(2.0), lambda a, b: np.exp(-((a - b) ** 2) / 8) / (1 + (a - b) ** 2 / 4)),
    (TailFirst(), lambda a, b: (1 + (a - b) ** 2) ** -0.7),
]
KERNELS = [kernel for kernel, _ in FORMULAS]


def _name(value):
    return type(value).__name__


@pytest.mark.parametrize("solver", [gp.Exact(), gp.Sparse(80), gp.Neighbors(10, 80)], ids=str)
@pytest.mark.parametrize(("kernel", "formula"), FORMULAS, ids=_name)
def test_predictions_follow_the_new_formula(kernel, formula, solver):
    """The constant mean is what invites a linear kernel to move its origin."""
    model = gp.GPRegressor(kernel, solver=solver, inference=None, noise_var=0.1).fit(X, Y)
    mean, std = model.predict(X[:9], return_std=True, latent=True)
    K, ones = formula(X, X.T), np.ones((80, 1))
    right = np.vstack([K[:, :9], ones[:9].T])
    weights = np.linalg.solve(np.block([[K + 0.1 * np.eye(80), ones], [ones.T, np.zeros((1, 1))]]), right)
    # The neighbours solver estimates the constant from short conditionals.
    np.testing.assert_allclose(mean, Y @ weights[:80], atol=0.05 if solver == "neighbors" else 1e-5)
    np.testing.assert_allclose(std**2, K.diagonal()[:9] - (weights * right).sum(0), atol=1e-3)


@pytest.mark.parametrize("kernel", KERNELS, ids=_name)
def test_a_fit_follows_the_new_formulas_derivatives(kernel):
    kernel, rows, v = kernel.resolved(Layout.parse(X)[0]), torch.tensor(X), torch.tensor(Y[:, None])
    logs = np.array(kernel.get_params())
    expected = differences(lambda t: kernel.bind(torch.tensor(t))(rows, rows).numpy() @ Y, logs)
    linear = kernel.bind(torch.tensor(logs)).linearize(Pairs(rows, rows))
    np.testing.assert_allclose(torch.cat([t.apply(v) for t in linear.tangents()], 1).mT, expected, atol=1e-3, rtol=1e-4)
    np.testing.assert_allclose(linear.pull(v @ v.mT), expected @ Y, atol=1e-6, rtol=1e-6)


def test_an_rbf_on_logs_reaches_the_optimum_of_an_rbf_given_logs():
    model = gp.GPRegressor(LogRBF(), mean="zero").fit(X, Y)
    plain = gp.GPRegressor(gp.RBF(), mean="zero").fit(np.log(X), Y)
    assert model.log_marginal_likelihood() == pytest.approx(plain.log_marginal_likelihood(), abs=0.2)
    found = model.hyperparameters_
    K = found["signal_var"] * np.exp(-((_log_gap(X, X.T) / found["length_scale"]) ** 2) / 2)
    dense = multivariate_normal(cov=K + found["noise_var"] * np.eye(80)).logpdf(Y)
    assert model.log_marginal_likelihood() == pytest.approx(dense, abs=1e-6)


def test_a_squared_linear_kernel_fits_a_parabola():
    x = np.linspace(0, 4, 21)[:, None]
    model = gp.GPRegressor(SquaredLinear()).fit(x, x[:, 0] ** 2)
    np.testing.assert_allclose(model.predict([[0.0], [2.0], [4.0]]), [0, 4, 16], atol=1e-3)


def test_neighbours_are_the_rows_that_the_new_formula_correlates():
    class Folded(gp.RBF):
        def covariance(self, X1, X2):
            return super().covariance(X1.abs(), X2.abs())

    # Only the mirror images of the queries are in the data.
    x = np.concatenate([np.linspace(-6, -3, 60), np.linspace(0, 1, 40)])[:, None]
    model = gp.GPRegressor(Folded(), solver=gp.Neighbors(10, 20), inference=None, noise_var=1e-4)
    queries = np.array([[4.0], [5.0]])
    np.testing.assert_allclose(model.fit(x, np.cos(x[:, 0])).predict(queries), np.cos([4, 5]), atol=0.01)


@pytest.mark.parametrize("kernel", [k for k in KERNELS if not isinstance(k, WarpedLogRBF)], ids=_name)
def test_inherited_features_are_refused(kernel):
    with pytest.raises(gp.InputError, match="no random features"):
        gp.GPRegressor(kernel, solver="features").fit(X, Y)


def test_new_features_are_not_added_to_an_inherited_spectrum():
    class Both(LogRBF):
        def features(self, X):
            return X

    assert not Both.has_features()


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_shortcuts_written_for_the_new_formula_are_used(solver):
    model = gp.GPRegressor(WarpedLogRBF(0.7), solver=solver, inference=None, noise_var=0.0025).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), np.sin(2 * np.log(X[:, 0])), atol=0.12)


def test_a_subclass_that_keeps_the_formula_keeps_the_shortcuts():
    class Renamed(gp.Matern, abc.ABC):
        length_scale = gp.Hyper(2.0, "length", per_column=True)

        def name(self):
            return self.describe()

        def describe(self):
            return "mine"

    assert Renamed.has_features()
    assert Renamed._trusted == gp.Matern._trusted >= {"_linearize", "coordinates", "diagonal", "profile_and_slope"}


@pytest.mark.parametrize("kernel", [LogRBF, WarpedLogRBF, SquaredLinear, Tapered], ids=lambda cls: cls.__name__)
def test_the_kit_passes_them(kernel):
    gp.testing.check_kernel(kernel, ["diagonal", "fast paths", "spectrum"])
