import numpy as np
import pytest
import torch
from support import Gneiting, Quadratic
from torch.distributions import constraints

import gpframe as gp
from gpframe.plugins.builtin import gpframe_kernels

test_built_ins = gp.testing.kernel_tests(
    *(kernel for kernel in gpframe_kernels() if not kernel.part_names),
    gp.Matern(0.5, ard=True),
    gp.Matern(0.8),
    2 * gp.RBF() * gp.Periodic() + gp.Linear(),
    Gneiting,
    Quadratic,
)


class Indefinite(gp.Radial):
    def profile(self, r2):
        return torch.exp(-(r2**2))


class RingOnly(gp.Radial):
    """Valid on a line, but not in two columns."""

    def profile(self, r2):
        return torch.cos(3 * r2.sqrt())


class WrongDiagonal(Quadratic):
    def diagonal(self, X):
        return self.signal_var.expand(X.shape[:-1])


class NakedRoot(gp.Kernel):
    length_scale = gp.Hyper(1.0, "length")

    def covariance(self, X1, X2):
        return torch.exp(-(((X1[..., :, None, :] - X2[..., None, :, :]) / self.length_scale) ** 2).sum(-1).sqrt())


class WrongSpectrum(gp.Cauchy):
    def scale_mixture(self, rng, count):
        return np.ones(count)


class FrozenSpectrum(gp.RationalQuadratic):
    def scale_mixture(self, rng, count):
        alpha = self.alpha.item()
        return np.sqrt(rng.gamma(alpha, 1 / alpha, count))


class Unbatched(Quadratic):
    def covariance(self, X1, X2):
        return self.signal_var * (self.bias + X1 @ X2.t()) ** 2


class Stray(Quadratic):
    def covariance(self, X1, X2):
        return super().covariance(X1, X2) * torch.ones(X2.shape[-2])


class Triangle(gp.Radial):
    """Valid only on a line."""

    def profile(self, r2):
        return (1 - r2.sqrt()).clamp_min(0)


class Spherical(gp.Radial):
    """Valid in up to three dimensions."""

    def profile(self, r2):
        r = r2.sqrt().clamp_max(1)
        return 1 - 1.5 * r + 0.5 * r**3


class SphericalInSpace(Spherical):
    def check_inputs(self, X):
        if X.shape[-1] > 3:
            raise ValueError("at most three columns")


class GreatCircle(gp.Kernel):
    """Of degrees and kilometres. A Matérn of this distance is valid only for ν ≤ 1/2."""

    length_scale = gp.Hyper(500.0, "length")

    def check_inputs(self, X):
        if X.shape[-1] != 2:
            raise ValueError("latitude and longitude")

    def covariance(self, X1, X2):
        a, b = X1.deg2rad()[..., :, None, :], X2.deg2rad()[..., None, :, :]
        half = ((a - b) / 2).sin() ** 2
        haversine = half[..., 0] + a[..., 0].cos() * b[..., 0].cos() * half[..., 1]
        return self.decay(2 * 6371 * haversine.clamp(1e-40, 1).sqrt().asin() / self.length_scale)

    def decay(self, r):
        return torch.exp(-r)


class GreatCircleMatern(GreatCircle):
    def decay(self, r):
        return (1 + r + r**2 / 3) * torch.exp(-r)


class WrongSlope(gp.RBF):
    def profile_and_slope(self, r2):
        return self.profile(r2), self.profile(r2), -1.0


class WrongValue(gp.RBF):
    """Its values are a little off, which a check of gradients cannot see."""

    def profile_and_slope(self, r2):
        return self.profile(r2) + 1e-5 * (r2 > 1), self.profile(r2), -0.5


class WrongCoordinates(gp.Periodic):
    def coordinates(self, X):
        return X


class WrongFeatures(gp.Linear):
    def features(self, X):
        return 1.005 * super().features(X)


class WrongOrigin(gp.Linear):
    recentre = gp.Linear.recentre

    def covariance(self, X1, X2):
        return super().covariance(X1, X2) ** 2


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Indefinite, "not positive semi-definite"),
        (RingOnly, "not positive semi-definite in 2 columns"),
        (Triangle, "not positive semi-definite in 2 columns"),
        (Spherical, "not positive semi-definite in 5 columns"),
        (GreatCircleMatern, "not positive semi-definite in 2 columns"),
        (WrongSlope, "gradient disagrees"),
        (WrongValue, "fit uses differ from its formula"),
        (WrongCoordinates, "coordinates"),
        (WrongFeatures, "features do not match"),
        (WrongOrigin, "recentre changes"),
        (WrongDiagonal, "diagonal"),
        (NakedRoot, "gradient is NaN.*zero distance"),
        (WrongSpectrum, "spectrum does not match"),
        (FrozenSpectrum, "spectrum's gradient"),
        (Unbatched, "batch axis"),
        (Stray, "device"),
    ],
)
def test_a_faulty_kernel_is_rejected_for_the_right_reason(kernel, message):
    with pytest.raises(AssertionError, match=f"{kernel.__name__}.*{message}"):
        gp.testing.check_kernel(kernel())


def test_a_wrong_slope_is_also_found_in_what_a_fit_uses():
    with pytest.raises(AssertionError, match="derivatives that a fit uses differ"):
        gp.testing.check_kernel(WrongSlope, ["fast paths"])


@pytest.mark.parametrize("kernel", [Triangle(columns=[0]), SphericalInSpace(), GreatCircle()], ids=str)
def test_a_kernel_is_passed_where_it_is_valid(kernel):
    gp.testing.check_kernel(kernel, ["positive semi-definiteness"])


def test_a_kernel_may_refuse_the_rows_that_are_spread_out():
    class Bounded(gp.RBF):
        def check_inputs(self, X):
            if X.abs().max() > 1:
                raise ValueError("rows must lie in the unit box")

    gp.testing.check_kernel(Bounded)


def test_a_sharply_varying_kernel_is_not_taken_for_a_wrong_fast_path():
    gp.testing.check_kernel(gp.Periodic(0.2, 0.05), ["fast paths"])


def test_a_masked_root_that_hides_the_second_derivative_is_pointed_out():
    class Masked(gp.Kernel):
        def covariance(self, X1, X2):
            r = ((X1[..., :, None, :] - X2[..., None, :, :]) ** 2).sum(-1).clamp_min(1e-30).sqrt()
            return (1 + r) * torch.exp(-r)

    with pytest.warns(gp.GPFrameWarning, match="autograd gives -?0 for"):
        gp.testing.check_kernel(Masked, ["second derivative"])


class Damped(gp.Kernel):
    base = gp.Part()
    rate = gp.Hyper(1.0)

    def covariance(self, X1, X2):
        return (-self.rate * X1[..., :1]).exp() * self.base.covariance(X1, X2) * (-self.rate * X2[..., :1].mT).exp()


class ShiftedLog(gp.InputWarp):
    shift = gp.Hyper(0.0, constraint=constraints.real)

    def transform(self, X):
        return (X + self.shift).log()


class Rectified(gp.InputWarp):
    weights = gp.Hyper(np.random.default_rng(0).normal(size=(70, 3)) / 8, constraint=constraints.real)

    def transform(self, X):
        return (X @ self.weights).relu()


class LowRank(gp.Kernel):
    factor = gp.Hyper([[1.0, 0.0], [-2.0, 1.0], [0.5, 3.0]], constraint=constraints.real)

    def covariance(self, X1, X2):
        return X1 @ self.factor @ self.factor.mT @ X2.mT


class Autoregressive(gp.Kernel):
    category_codes = True
    rho = gp.Hyper(-0.5, constraint=constraints.interval(-1, 1))

    def covariance(self, X1, X2):
        return self.rho ** (X1[..., :1] - X2[..., :1].mT).abs()


@pytest.mark.parametrize(
    "kernel",
    [
        Damped(gp.RBF(), 100.0),
        Damped(ShiftedLog(gp.RBF(), columns=[1])),
        Rectified(gp.RBF()),
        LowRank(),
        Autoregressive(),
        gp.RBF(columns=["a"]) * gp.Periodic(0.01, 0.01, columns=["b", "a"]),
    ],
    ids=lambda kernel: kernel.name(),
)
def test_a_correct_kernel_passes_with_any_parts_constraints_and_columns(kernel):
    gp.testing.check(kernel)


def test_a_spectrum_with_heavy_tails_passes():
    gp.testing.check(gp.Laplace(0.01), ["spectrum"])


class Subtracting(gp.Kernel):
    a, b = gp.Part(), gp.Part()

    def covariance(self, X1, X2):
        return self.a.covariance(X1, X2) - self.b.covariance(X1, X2)


class Centring(gp.InputWarp):
    def transform(self, X):
        return X / X.std(-2, keepdim=True)


class Detached(Rectified):
    def transform(self, X):
        return X @ torch.cat([self.weights[:-1], self.weights[-1:].detach()])


class FarAndDetached(gp.Kernel):
    """At its own location its fault has no effect on the test rows."""

    location = gp.Hyper(1990.0, "location")

    def covariance(self, X1, X2):
        a, b = (1 + torch.sigmoid(X[..., :1] - self.location.detach()) for X in (X1, X2))
        return a * b.mT


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Subtracting, "not positive semi-definite"),
        (Damped(Indefinite()), "not positive semi-definite"),
        (Centring, "depends on which other rows"),
        (Detached, "gradient disagrees"),
        (FarAndDetached, "gradient disagrees"),
    ],
)
def test_a_faulty_wrapper_or_signed_hyperparameter_is_rejected(kernel, message):
    with pytest.raises(AssertionError, match=message):
        gp.testing.check(kernel)
