"""Kernels for a series in one column, with vector hyperparameters and starting values of their own."""

import math
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import gpframe as gp


class _OneColumn(gp.Kernel):
    class Settings(gp.Settings):
        rough: bool = Field(
            default=False, description="Decay as exp(-|τ|/ℓ), not exp(-τ²/2ℓ²). It allows solver='state_space'."
        )

    def _decay(self, lag: Tensor, length_scale: Tensor) -> Tensor:
        return torch.exp(lag.abs() / -length_scale if self.settings.rough else lag * lag * (-0.5 / length_scale**2))

    def check_inputs(self, X: Tensor) -> None:
        if X.shape[-1] != 1:
            raise gp.InputError(f"{self.name()} takes one column, not {X.shape[-1]}. Choose it with columns=[...]")


class SpectralMixture(_OneColumn):
    """k = Σ weight · exp(-τ²/2ℓ²) cos(2πτ / period), for the lag τ: cycles that the fit finds for itself.

    Wilson and Adams (2013). A component whose period is longer than the data is a trend.
    """

    weight = gp.Hyper(1.0, "variance", size="components")
    period = gp.Hyper(1.0, "period", size="components")
    length_scale = gp.Hyper(1.0, "length", size="components")

    class Settings(_OneColumn.Settings):
        components: int = Field(default=4, ge=1, le=50)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        lag = X1 - X2.mT
        parts = zip(self.weight, self.period, self.length_scale, strict=True)
        return torch.stack([w * self._decay(lag, s) * torch.cos(lag * (2 * math.pi / p)) for w, p, s in parts]).sum(0)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.weight.sum().expand(X.shape[:-1])

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> gp.Spectrum:
        owner = np.arange(count) % self.settings.components
        share = self.weight.new_tensor(count / np.bincount(owner)[owner])
        draws = rng.standard_cauchy(count) if self.settings.rough else rng.standard_normal(count)
        offsets, index = self.weight.new_tensor(draws), owner.tolist()
        signs = self.weight.new_tensor(rng.choice([-1.0, 1.0], count))
        frequencies = signs * 2 * math.pi / self.period[index] + offsets / self.length_scale[index]
        return gp.Spectrum(frequencies[:, None], self.weight[index] * share)

    def state_space(self, time: Tensor, step: Tensor) -> gp.StateSpaceForm | None:
        """Each component is a point in the plane that turns and fades, and f adds up their first coordinates."""
        if not self.settings.rough:
            return None
        fading, angle = step[:, None] / self.length_scale, step[:, None] * (2 * math.pi / self.period)
        cos, sin = (torch.diag_embed(torch.exp(-fading) * part) for part in (angle.cos(), angle.sin()))
        return gp.StateSpaceForm(
            readout=torch.cat([torch.ones_like(self.weight), torch.zeros_like(self.weight)]),
            covariance=torch.diag(self.weight.repeat(2)),
            transition=torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1),
            noise=torch.diag_embed((self.weight * -torch.expm1(-2 * fading)).repeat(1, 2)),
        )

    def starts(self, X: np.ndarray, y: np.ndarray) -> list[dict[str, Any]]:
        """The periodogram's peaks, with a trend and without, each as a steady cycle and as a passing one."""
        x, count = X[:, 0], self.settings.components
        span, variance = np.ptp(x) or 1.0, y.var() or 1.0
        peaks = gp.find_periods(x, y, count)
        peaks += [span / 2**i for i in range(count - len(peaks))]
        detrended = y - np.polynomial.Polynomial.fit(x, y, 2)(x) if len(np.unique(x)) > 3 else y
        powers = [2 * abs(np.mean(detrended * np.exp(2j * np.pi * x / p))) ** 2 + 1e-6 * variance for p in peaks]
        return [
            {
                "weight": weights,
                "period": periods,
                "length_scale": np.minimum(cycles * np.array(periods), span),
            }
            for weights, periods in [(powers, peaks), ([variance, *powers[:-1]], [8 * span, *peaks[:-1]])]
            for cycles in (30, 2)
        ]


class ChangePoint(_OneColumn):
    """k = Σᵢ sᵢ(x) sᵢ(x') σᵢ² exp(-τ²/2ℓᵢ²): one RBF before a point in time, and another after it.

    s₂ is the logistic function of (x - start - delay) / width, and s₁ = 1 - s₂. The change is learnt as a
    positive delay after the setting ``start``.
    """

    length_scale = gp.Hyper([1.0, 1.0], "length")
    signal_var = gp.Hyper([1.0, 1.0], "variance")
    delay = gp.Hyper(1.0, "length")
    width = gp.Hyper(1.0, "length")

    class Settings(_OneColumn.Settings):
        start: float = Field(default=0.0, description="A time before the change, such as the first in the data.")

    def _gates(self, X: Tensor) -> tuple[Tensor, Tensor]:
        after = (X - self.settings.start - self.delay) / self.width
        return torch.sigmoid(-after), torch.sigmoid(after)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        lag = X1 - X2.mT
        parts = zip(self._gates(X1), self._gates(X2), self.signal_var, self.length_scale, strict=True)
        before, after = (v * a * b.mT * self._decay(lag, s) for a, b, v, s in parts)
        return before + after

    def state_space(self, time: Tensor, step: Tensor) -> gp.StateSpaceForm | None:
        """Both regimes run all the time, and the gates choose which is read."""
        if not self.settings.rough:
            return None
        fading = step[:, None] / self.length_scale
        return gp.StateSpaceForm(
            readout=self._gates(time),
            covariance=torch.diag(self.signal_var),
            transition=torch.diag_embed(torch.exp(-fading)),
            noise=torch.diag_embed(self.signal_var * -torch.expm1(-2 * fading)),
        )

    def starts(self, X: np.ndarray, y: np.ndarray) -> list[dict[str, Any]]:
        """A change at each tenth of the data, from a slow regime to a quick one and the reverse."""
        span, delays = np.ptp(X) or 1.0, np.quantile(X, np.linspace(0.1, 0.9, 9)) - self.settings.start
        if delays[-1] <= 0:
            raise gp.InputError(f"ChangePoint's start must lie before the change. Give it start={X.min():g}")
        return [
            {
                "delay": delay,
                "width": span / 200,
                "length_scale": span / np.array(paces),
                "signal_var": y.var() or 1.0,
            }
            for delay in delays[delays > 0]
            for paces in ([8, 60], [60, 8])
        ]


@gp.hookimpl
def gpframe_kernels() -> list[type[gp.Kernel]]:
    return [SpectralMixture, ChangePoint]
