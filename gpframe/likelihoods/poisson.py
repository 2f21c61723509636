"""Counts whose variance equals their mean."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpframe.likelihoods import counts
from gpframe.likelihoods.base import SAFE_LOG_VARIANCE, Expansion, Likelihood
from gpframe.moments import Moments


class Poisson(Likelihood):
    """y ~ Poisson(exp f): counts, with f the log of their rate."""

    log_link = True

    @classmethod
    def registry_name(cls) -> str:
        return "poisson" if cls is Poisson else cls.__name__

    def distribution(self, f: Tensor) -> Distribution:
        return torch.distributions.Poisson(f.exp())

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return y * f - f.exp() - torch.lgamma(y + 1)

    def expansion(self, y: Tensor, f: Tensor, variance: Tensor | None = None) -> Expansion:
        rate = (f if variance is None else f + variance / 2).exp()
        return Expansion(y * f - rate - torch.lgamma(y + 1), y - rate, rate, rate)

    def safe_variance(self, y: Tensor) -> float:
        return SAFE_LOG_VARIANCE

    def check_targets(self, y: Tensor) -> None:
        counts.check(y, "Poisson")

    def proxy(self, y: Tensor) -> Tensor:
        return torch.log(y + 0.5)

    def observe(self, latent: Moments) -> Moments:
        return counts.moments(latent, 0.0)

    def cdf(self, f: Tensor) -> Callable[[Tensor], Tensor]:
        rate = f.clamp(-700, 700).exp()  # Beyond these the rate would round to zero or to infinity.
        return lambda y: torch.special.gammaincc((y.floor() + 1).clamp_min(0), rate)

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        return counts.quantiles(latent.mean.new_zeros(len(members)), latent, levels)

    def log_predictive(self, y: Tensor, latent: Moments) -> Tensor:
        return counts.log_predictive(self, y, latent)
