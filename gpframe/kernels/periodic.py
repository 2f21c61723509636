"""Functions that repeat."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.spectra import Spectrum, normal_draws
from gpframe.parameters.hyperparameters import Hyper


class Periodic(Kernel):
    """k = σ² exp(-2 Σₖ sin²(π (xₖ - x'ₖ) / period) / ℓ²): functions that repeat exactly.

    The length scale is a pure number: the smaller it is, the more detail each cycle has. The sum over
    columns keeps the kernel positive semi-definite, which the Euclidean distance would not.
    """

    length_scale = Hyper(1.0, per_column=True)
    period = Hyper(1.0, "period")
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        # 2 sin²(δ/2) = 1 - cos δ, and cos δ is a dot product of points on a circle: n + m sines, not n·m.
        circle = self._on_circle(torch.cat([X1, X2], -2) - X2.detach()[..., :1, :])
        a, b = circle.split([X1.shape[-2], X2.shape[-2]], -2)
        # One more column carries the exponent's constant terms, so one product gives all of it.
        constant = self.signal_var.log() - (self.length_scale**-2).expand(X1.shape[-1]).sum()
        a = torch.cat([a, constant.expand_as(a[..., :1])], -1) / math.log(2)
        return (a @ torch.nn.functional.pad(b, (0, 1), value=1.0).mT).exp2_()

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        # On the circle it is an RBF.
        frequencies = normal_draws(rng, count, 2 * d).to(self.signal_var)
        return Spectrum(frequencies, self.signal_var, self._on_circle, shift_invariant=True)

    def _on_circle(self, X: Tensor) -> Tensor:
        angle = X * (2 * math.pi / self.period)
        return torch.cat([angle.cos() / self.length_scale, angle.sin() / self.length_scale], -1)
