"""A cycle that forgets its phase."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.markov import StateSpaceForm, poisson_tail
from gpframe.kernels.spectra import Spectrum, strata
from gpframe.kernels.walks import OfTime
from gpframe.parameters.hyperparameters import Hyper

# Below this, 1 - sin(x)/x cancels, and its series is used.
_SERIES_BELOW = 0.5
# There, this many terms of the series reach double precision.
_SERIES_TERMS = 7


class Oscillator(OfTime):
    """k = σ² exp(-τ/ℓ) (cos ωτ + sin(ωτ) / ωℓ), for the lag τ = |x - x'| and ω = 2π / period, on one column.

    It is a damped oscillator that noise keeps in motion, such as a business cycle or the sunspots. The length scale is
    how long it remembers its phase. As the period grows it becomes a Matérn 3/2. In celerite's terms it is an SHO with
    ω₀² = ω² + 1/ℓ² and the quality factor ω₀ℓ/2.

    >>> Oscillator(length_scale=10.0, period=4.0).compute([0.0], [0.0, 2.0, 4.0]).round(3)
    array([[ 1.   , -0.819,  0.67 ]])
    """

    length_scale = Hyper(1.0, "length")
    period = Hyper(1.0, "period")
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        lag, omega = X1 - X2.mT, 2 * math.pi / self.period
        # Unlike abs, this has a slope of 1 at zero, so that the second derivative there is right.
        lag = torch.where(lag < 0, -lag, lag)
        wave = torch.cos(omega * lag) + torch.sin(omega * lag) / (omega * self.length_scale)
        return self.signal_var * torch.exp(-lag / self.length_scale) * wave

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        """The state is f and its slope over ω₀, which are independent and have equal variances."""
        variance, omega, damping = self.signal_var, 2 * math.pi / self.period, 1 / self.length_scale
        u, angle, natural = damping * step, omega * step, torch.hypot(omega, damping)
        fall, cos, sin = torch.exp(-u), angle.cos(), angle.sin() / omega
        damped, square = damping * sin, variance * fall * fall
        # The noise is σ²(I - AAᵀ), with its first entry as a sum of positive terms.
        lost = _one_less_sinc(angle)
        level = variance * poisson_tail(3, 2 * u) + 2 * square * u * (_one_less_sinc(2 * angle) + u * lost * (2 - lost))
        slope = variance * poisson_tail(1, 2 * u) + 2 * square * damped * (cos - damped)
        shared, turn = 2 * square * natural * damped * sin, fall * natural * sin
        return StateSpaceForm(
            readout=[1.0, 0.0],
            covariance=[[variance, 0.0], [0.0, variance]],
            transition=[[fall * (cos + damped), turn], [-turn, fall * (cos - damped)]],
            noise=[[level, shared], [shared, slope]],
        )

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        # The density is proportional to the product of two Cauchy densities, at ±ω. Draws from one are weighted.
        omega, damping = 2 * math.pi / self.period, 1 / self.length_scale
        frequencies = omega + damping * omega.new_tensor(np.tan(np.pi * (strata(rng, count) - 0.5)))
        natural = omega**2 + damping**2
        return Spectrum(frequencies[:, None], self.signal_var * 2 * natural / (frequencies**2 + natural))


def _one_less_sinc(x: Tensor) -> Tensor:
    """1 - sin(x)/x for x ≥ 0."""
    square, series, large = x.clamp_max(_SERIES_BELOW).square(), torch.zeros_like(x), x.clamp_min(_SERIES_BELOW)
    for k in range(_SERIES_TERMS, 0, -1):
        series = square * (1 / math.factorial(2 * k + 1) - series)
    return torch.where(x < _SERIES_BELOW, series, 1 - large.sin() / large)
