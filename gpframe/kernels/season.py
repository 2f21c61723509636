"""A season as a sum of harmonics."""

import math

import torch
from pydantic import Field
from torch import Tensor

from gpframe.kernels.walks import OfTime
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class Season(OfTime):
    """k = σ² Σⱼ wⱼ cos(2πj (t - t') / period), with weights wⱼ ∝ j^-decay that add to 1: a pattern that repeats.

    It is a few Fourier columns. Multiplied by ``Matern(0.5)``, the pattern drifts.
    """

    period = Hyper(1.0, "period")
    signal_var = Hyper(1.0, "variance")

    class Settings(hyperparameters.Settings):
        harmonics: int = Field(default=6, ge=1, le=1000, description="Half the rows in a period allow any pattern.")
        decay: float = Field(default=2.0, ge=0, le=20, description="The higher it is, the smoother the pattern.")

    def features(self, X: Tensor) -> Tensor:
        orders = torch.arange(1, self.settings.harmonics + 1, dtype=X.dtype, device=X.device)
        weights, angles = orders**-self.settings.decay, X * (orders * (2 * math.pi / self.period))
        amplitudes = (self.signal_var * weights / weights.sum()).sqrt()
        return torch.cat([amplitudes * angles.cos(), amplitudes * angles.sin()], -1)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.features(X1) @ self.features(X2).mT

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def example_inputs(self, X: Tensor) -> Tensor:
        return X[..., :1]
