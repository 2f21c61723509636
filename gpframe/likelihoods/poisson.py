"""The Poisson likelihood."""

import numpy as np
import torch
from torch import Tensor

from gpframe import moments
from gpframe.errors import InputError
from gpframe.likelihoods.base import Expansion, Likelihood, _with_noise
from gpframe.moments import Moments


class Poisson(Likelihood):
    """y ~ Poisson(exp f): counts, with f the log of their rate."""

    least_variance = 0.1
    safe_variance = 6.0  # The average rate holds exp(variance / 2), which Laplace's variances can overflow.

    @classmethod
    def registry_name(cls) -> str:
        return "poisson" if cls is Poisson else cls.__name__

    def log_prob(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor:
        return y * f - f.exp() - torch.lgamma(y + 1)

    def expansion(self, y: Tensor, f: Tensor, noise: Tensor, variance: Tensor | None = None) -> Expansion:
        rate = (f if variance is None else f + variance / 2).exp()
        return Expansion(y * f - rate - torch.lgamma(y + 1), y - rate, rate, rate)

    def check_targets(self, y: Tensor) -> None:
        if (bad := (y < 0) | (y != y.round())).any():
            row = int(bad.nonzero()[0])
            raise InputError(
                f"y has {y[row]:g} in row {row}, but Poisson counts must be whole numbers, neither negative nor "
                "fractional. For other values use likelihood='gaussian'"
            )

    def proxy(self, y: Tensor) -> Tensor:
        return torch.log(y + 0.5)

    def draw(self, f: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(np.exp(f[0].clip(max=34)))  # numpy refuses rates that could overflow an integer.

    def observe(self, latent: Moments, noise: Tensor) -> Moments:
        joint = latent.variance.ndim > latent.mean.ndim
        rate = torch.exp(latent.mean + (latent.variance.diagonal() if joint else latent.variance) / 2)
        spread = latent.variance.expm1() * (torch.outer(rate, rate) if joint else rate * rate)
        return _with_noise(Moments(rate, spread), rate)

    @torch.no_grad()
    def quantile(self, latent: Moments, noise: Tensor, level: float) -> Tensor:
        z = torch.special.ndtri(moments.even_levels(len(latent.mean), latent.mean))
        rates = (latent.mean + z * latent.std).clamp_max(34).exp().flatten(0, 1)
        low, high = torch.full_like(rates[0], -1), (2 * rates.amax(0) + 50).ceil()
        while (high - low > 1).any():
            middle = ((low + high) / 2).ceil()
            under = torch.special.gammaincc(middle + 1, rates).mean(0) < level
            low, high = torch.where(under, middle, low), torch.where(under, high, middle)
        return high
