import numpy as np
import pytest
import torch
from support import Gneiting, Quadratic

import gpframe as gp
from gpframe.builtin import gpframe_kernels

test_built_ins = gp.testing.kernel_tests(
    *gpframe_kernels(),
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
    """Valid on a line, but not in five columns."""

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


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Indefinite, "not positive semi-definite"),
        (RingOnly, "not positive semi-definite in 5 columns"),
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
