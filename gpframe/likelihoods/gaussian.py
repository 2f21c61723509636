"""Normal noise, under which the latent values are integrated out exactly."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from gpframe.likelihoods.base import Likelihood
from gpframe.moments import Moments, normal_quantile
from gpframe.parameters.hyperparameters import Hyper


class Gaussian(Likelihood):
    """y ~ Normal(f, noise_var)."""

    noise_var = Hyper(1.0, "noise")
    conjugate = additive = True

    @classmethod
    def registry_name(cls) -> str:
        return "gaussian" if cls is Gaussian else cls.__name__

    def distribution(self, f: Tensor) -> Distribution:
        return Normal(f, self.noise_var**0.5)

    def check_targets(self, y: Tensor) -> None:
        """Any number can be observed."""

    def proxy(self, y: Tensor) -> Tensor:
        return y

    def observe(self, latent: Moments) -> Moments:
        return latent.plus_variance(self.noise_var)

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        noise = torch.stack([member.noise_var.expand_as(latent.mean[0]) for member in members])
        return torch.stack([normal_quantile(Moments(latent.mean, latent.variance + noise), level) for level in levels])

    def log_predictive(self, y: Tensor, latent: Moments) -> Tensor:
        variance = latent.variance + self.noise_var
        return -0.5 * ((y - latent.mean) ** 2 / variance + torch.log(2 * math.pi * variance))
