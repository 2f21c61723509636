"""The Gaussian likelihood."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe import moments
from gpframe.likelihoods.base import Likelihood, _with_noise
from gpframe.moments import Moments
from gpframe.parameters.hyperparameters import Hyper


class Gaussian(Likelihood):
    """y ~ Normal(f, noise_var)."""

    noise_var = Hyper(1.0, "noise")
    conjugate = True

    @classmethod
    def registry_name(cls) -> str:
        return "gaussian" if cls is Gaussian else cls.__name__

    def log_prob(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor:
        return -0.5 * ((y - f) ** 2 / noise + torch.log(2 * math.pi * noise))

    def draw(self, f: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(f[0], np.sqrt(noise))

    def observe(self, latent: Moments, noise: Tensor) -> Moments:
        return _with_noise(latent, noise)

    def quantile(self, latent: Moments, noise: Tensor, level: float) -> Tensor:
        return moments.normal_quantile(_with_noise(latent, noise), level)

    def log_predictive(self, y: Tensor, latent: Moments, noise: Tensor) -> Tensor:
        return self.log_prob(y, latent.mean, latent.variance + noise)
