"""Noise with heavy tails."""

import functools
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

# Quantiles treat the noise as a mixture of normals, evenly spaced in their log precision. This spacing, in standard
# deviations of that log, gives a probability to about 1e-6.
_SPACING = 0.65
# The spacing is at most this, since the log's distribution is skewed when the degrees of freedom are few.
_WIDEST_SPACING = 0.5
# The normals that are left out weigh about this share of the smallest tail that is asked for.
_LEFT_OUT = 1e-5
# Quantiles are found for this many normals times rows at once, which stay in the processor's cache.
_NUMBERS = 2**16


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
        factors, weights = map(latent.mean.new_tensor, _normals(members[0].df, min(*levels, 1 - max(levels))))
        noise = factors[:, None, None] * torch.stack([member.noise_var for member in members])[:, None]
        weights = (weights / len(members)).repeat_interleave(len(members))[:, None, None]
        wanted, found = weights.new_tensor(levels)[:, None], weights.new_empty(len(levels), latent.mean.shape[1])
        for rows in linalg.spans(found.shape[1], max(_NUMBERS // (len(weights) * len(levels)), 1)):
            means, variances = latent.mean[:, rows].repeat(len(factors), 1), latent.variance[:, rows] + noise
            found[:, rows] = normal_quantile(Moments(means[:, None], variances.flatten(0, 1)[:, None]), wanted, weights)
        return found


@functools.lru_cache
def _normals(df: float, tail: float) -> tuple[np.ndarray, np.ndarray]:
    """Variances and weights of normals that mix to Student's t: the trapezoid rule in u, the log of their precision."""
    shape, depth = df / 2, -math.log(_LEFT_OUT * tail)
    step, reach = min(_SPACING / math.sqrt(shape), _WIDEST_SPACING), depth / shape + math.sqrt(2 * depth / shape)
    u = step * np.arange(-math.ceil(reach / step), math.ceil(reach / step) + 1)
    logs = shape * (u - np.expm1(u))
    weights = np.exp(logs[kept := logs > -depth])
    return np.exp(-u[kept]), weights / weights.sum()
