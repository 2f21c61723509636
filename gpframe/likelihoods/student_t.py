"""The StudentT likelihood."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gpframe import moments
from gpframe.likelihoods.base import Likelihood, _with_noise
from gpframe.moments import Moments
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class StudentT(Likelihood):
    """y = f + √noise_var · t, for Student's t. Its heavy tails let the fit ignore outliers.

    Args:
        df: The degrees of freedom. They must exceed 2, for an observation to have a variance.
    """

    noise_var = Hyper(1.0, "noise")
    positional = ("df",)

    class Settings(hyperparameters.Settings):
        df: float = Field(4.0, gt=2)

    @property
    def df(self) -> float:
        return self.settings.df

    @classmethod
    def registry_name(cls) -> str:
        return "student_t" if cls is StudentT else cls.__name__

    def log_prob(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor:
        width = self.df * noise
        constant = math.lgamma((self.df + 1) / 2) - math.lgamma(self.df / 2) - 0.5 * torch.log(math.pi * width)
        return constant - (self.df + 1) / 2 * torch.log1p((y - f) ** 2 / width)

    def precision(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor:
        """The true curvature, bent smoothly away from zero where an outlier would make it negative."""
        weight = 1 / (self.df * noise + (y - f) ** 2)
        sign = 2 * self.df * noise * weight - 1
        return (self.df + 1) * weight * ((sign + (sign * sign + 0.02).sqrt()) / 2 + 0.025 * (1 - sign))

    def proxy(self, y: Tensor) -> Tensor:
        low, high = y.kthvalue(1 + len(y) // 10).values, y.kthvalue(len(y) - len(y) // 10).values
        return y.clamp(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low) if high > low else y

    def draw(self, f: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return f[0] + np.sqrt(noise) * rng.standard_t(self.df, f[0].shape)

    def observe(self, latent: Moments, noise: Tensor) -> Moments:
        return _with_noise(latent, noise * self.df / (self.df - 2))

    def quantile(self, latent: Moments, noise: Tensor, level: float) -> Tensor:
        from scipy.special import gammaincinv

        # Student's t is itself a mixture of normals, over a gamma-distributed precision.
        levels = moments.even_levels(len(noise), noise).cpu().numpy()
        variances = latent.variance + noise * noise.new_tensor(self.df / 2 / gammaincinv(self.df / 2, levels))
        return moments.normal_quantile(
            Moments(latent.mean.expand_as(variances).flatten(0, 1), variances.flatten(0, 1)), level
        )
