"""Counts."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpframe.errors import InputError
from gpframe.likelihoods.base import SAFE_LOG_VARIANCE, Expansion, Likelihood
from gpframe.moments import Moments


class Poisson(Likelihood):
    """y ~ Poisson(exp f): counts, with f the log of their rate."""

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
        if (bad := (y < 0) | (y != y.round())).any():
            row = int(bad.nonzero()[0])
            raise InputError(
                f"y has {y[row]:g} in row {row}, but Poisson counts must be whole numbers, neither negative nor "
                "fractional. For other values use likelihood='gaussian'"
            )

    def proxy(self, y: Tensor) -> Tensor:
        return torch.log(y + 0.5)

    def observe(self, latent: Moments) -> Moments:
        joint = latent.variance.ndim > latent.mean.ndim
        rate = torch.exp(latent.mean + (latent.variance.diagonal() if joint else latent.variance) / 2)
        spread = latent.variance.expm1() * (torch.outer(rate, rate) if joint else rate * rate)
        return Moments(rate, spread).plus_variance(rate)

    def cdf(self, f: Tensor) -> Callable[[Tensor], Tensor]:
        rate = f.clamp(-700, 700).exp()  # Beyond these the rate would round to zero or to infinity.
        return lambda y: torch.special.gammaincc((y.floor() + 1).clamp_min(0), rate)
