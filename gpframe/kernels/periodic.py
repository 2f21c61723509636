"""Functions that repeat."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import FactorizationError
from gpframe.kernels.base import Kernel
from gpframe.kernels.markov import StateSpaceForm
from gpframe.kernels.spectra import Spectrum, normal_draws
from gpframe.parameters.hyperparameters import Hyper

# Harmonics with less than this share of the variance are lost in the formula's own rounding.
_NEGLIGIBLE = 1e-16
# A shorter length scale has more than 170 harmonics that count, and O(n) is then no longer quick.
_SHORTEST = 0.05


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
        angle = self._angle(torch.cat([X1, X2], -2) - X2.detach()[..., :1, :])
        # One more column carries the exponent's constant terms, so one product gives all of it.
        circle = torch.cat([angle.cos(), angle.sin(), angle.new_ones(*angle.shape[:-1], 1)], -1)
        a, b = circle.split_with_sizes([X1.shape[-2], X2.shape[-2]], -2)
        each = self.length_scale.pow(-2).expand(X1.shape[-1])
        weights = torch.cat([each, each, self.signal_var.log() - each.sum(0, keepdim=True)]) / math.log(2)
        return ((a * weights) @ b.mT).exp2_()

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        # On the circle it is an RBF.
        frequencies = normal_draws(rng, count, 2 * d).to(self.signal_var)
        return Spectrum(frequencies, self.signal_var, self._on_circle, shift_invariant=True)

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        """Its Fourier series, to double precision: 15 harmonics at ℓ = 1, and about 9/ℓ at short length scales."""
        if not (length := self.length_scale.reshape(())) >= _SHORTEST:
            raise FactorizationError(
                f"Periodic has too many harmonics for the state_space solver at a length_scale below {_SHORTEST}. "
                "Use solver='exact' or 'neighbors'"
            )
        roots = (0.5 * (_log_harmonics(length**-2) + self.signal_var.log())).exp()
        # The remainder is exact, so a raw timestamp keeps its digits.
        turns = time.remainder(self.period) / self.period
        angles = 2 * math.pi * turns[:, None] * torch.arange(len(roots), dtype=time.dtype, device=time.device)
        return StateSpaceForm(torch.cat([roots * angles.cos(), (roots * angles.sin())[:, 1:]], 1))

    def _angle(self, X: Tensor) -> Tensor:
        return X * (self.period.reciprocal() * (2 * math.pi))

    def _on_circle(self, X: Tensor) -> Tensor:
        angle = self._angle(X)
        return torch.cat([angle.cos() / self.length_scale, angle.sin() / self.length_scale], -1)


def _log_harmonics(z: Tensor) -> Tensor:
    """The logs of the coefficients of cos jδ in exp(z (cos δ - 1)): 2 Iⱼ(z) exp(-z), and half that at j = 0."""
    # Both the harmonics and the terms of each Bessel function's series fall off like a normal of variance z or less.
    reach = 9 * math.sqrt(size := float(z.detach())) + 12
    j, k = (torch.arange(int(count), dtype=z.dtype, device=z.device) for count in (reach, size / 2 + reach))
    terms = (2 * k + j[:, None]) * (z / 2).log() - torch.lgamma(k + 1) - torch.lgamma(k + j[:, None] + 1)
    logs = terms.logsumexp(1) - z + math.log(2) * j.clamp_max(1)
    return logs[logs > math.log(_NEGLIGIBLE)]
