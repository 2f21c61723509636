"""Noise with heavy tails."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.distributions import Distribution

from gpframe import linalg
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.guesses import without_outliers
from gpframe.moments import Moments, normal_quantile
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper

# Quantiles treat the noise as a mixture of about this many normals, which the draws of the hyperparameters share.
_NORMALS = 512
# They are found for this many rows at once, to bound the memory.
_QUANTILE_ROWS = 4096


class StudentT(Likelihood):
    """y = f + √noise_var · t, for Student's t. Its heavy tails let the fit ignore outliers.

    Args:
        df: The degrees of freedom. They must exceed 2, for an observation to have a variance.
    """

    noise_var = Hyper(1.0, "noise")
    positional = ("df",)
    additive = True

    class Settings(hyperparameters.Settings):
        df: float = Field(4.0, gt=2)

    @property
    def df(self) -> float:
        return self.settings.df

    @classmethod
    def registry_name(cls) -> str:
        return "student_t" if cls is StudentT else cls.__name__

    def distribution(self, f: Tensor) -> Distribution:
        return torch.distributions.StudentT(self.df, f, self.noise_var**0.5)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        width = self.df * self.noise_var
        constant = math.lgamma((self.df + 1) / 2) - math.lgamma(self.df / 2) - 0.5 * torch.log(math.pi * width)
        return constant - (self.df + 1) / 2 * torch.log1p((y - f) ** 2 / width)

    def positive_curvature(self, y: Tensor, f: Tensor, curvature: Tensor) -> Tensor:
        """The true curvature, bent smoothly away from zero where an outlier would make it negative."""
        weight = 1 / (self.df * self.noise_var + (y - f) ** 2)
        sign = 2 * self.df * self.noise_var * weight - 1
        return (self.df + 1) * weight * ((sign + (sign * sign + 0.02).sqrt()) / 2 + 0.025 * (1 - sign))

    def safe_variance(self, y: Tensor) -> float:
        return math.inf

    def check_targets(self, y: Tensor) -> None:
        """Any number can be observed."""

    def proxy(self, y: Tensor) -> Tensor:
        return without_outliers(y)

    def observe(self, latent: Moments) -> Moments:
        return latent.plus_variance(self.noise_var * self.df / (self.df - 2))

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        """Student's t is itself a mixture of normals, over a gamma-distributed precision."""
        from scipy.special import gammaincinv

        df, count = members[0].df, max(_NORMALS // len(members), 4) * len(members)
        factors = latent.mean.new_tensor(df / 2 / gammaincinv(df / 2, (np.arange(count) + 0.5) / count))
        noise = factors.reshape(-1, len(members), 1) * torch.stack([member.noise_var for member in members])[:, None]
        found = latent.mean.new_empty(len(levels), latent.mean.shape[1])
        for rows in linalg.spans(found.shape[1], _QUANTILE_ROWS):
            variances = latent.variance[:, rows] + noise
            normals = Moments(latent.mean[:, rows].expand_as(variances).flatten(0, 1), variances.flatten(0, 1))
            found[:, rows] = torch.stack([normal_quantile(normals, level) for level in levels])
        return found
