"""Radial kernels whose roughness is a setting. Copy this package to start a plugin of your own."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import gpframe as gp


class Roughness(gp.Settings):
    power: float = Field(default=1.5, gt=0, le=2, description="From very rough, near 0, to smooth, at 2.")


class PoweredExponential(gp.Radial):
    """k = σ² exp(-r^power): every roughness between white noise and the RBF."""

    Settings = Roughness

    def profile(self, r2: Tensor) -> Tensor:
        return torch.exp(-(r2 ** (self.settings.power / 2)))

    def scale_mixture(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return _stable_scales(rng, self.settings.power, count)


class Gneiting(gp.Radial):
    """k = σ² (1 + r^power)^-tail: the generalised Cauchy family, with roughness and long memory set apart."""

    tail = gp.Hyper(1.0)
    Settings = Roughness

    def profile(self, r2: Tensor) -> Tensor:
        return (1 + r2 ** (self.settings.power / 2)) ** -self.tail

    def scale_mixture(self, rng: np.random.Generator, count: int) -> Tensor:
        # It is the mean of exp(-g r^power) over g ~ Gamma(tail).
        g = gp.gamma_draws(rng, self.tail, count)
        return g ** (1 / self.settings.power) * g.new_tensor(_stable_scales(rng, self.settings.power, count))


def _stable_scales(rng: np.random.Generator, power: float, count: int) -> np.ndarray:
    """Draws s for which the mean of exp(-s² r²/2) is exp(-r^power), by Kanter's formula for a stable law."""
    a, angle, exponential = power / 2, rng.uniform(1e-9, np.pi, count), rng.exponential(size=count)
    if a == 1:
        return np.full(count, np.sqrt(2))
    log_stable = np.log(np.sin(a * angle)) - np.log(np.sin(angle)) / a
    log_stable += (1 - a) / a * np.log(np.sin((1 - a) * angle) / exponential)
    return np.sqrt(2) * np.exp(np.minimum(log_stable / 2, 30))


@gp.hookimpl
def gpframe_kernels() -> list[type[gp.Kernel]]:
    return [Gneiting, PoweredExponential]
