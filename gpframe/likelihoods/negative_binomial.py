"""Counts that vary more than a Poisson's."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from gpframe.likelihoods import counts
from gpframe.likelihoods.base import SAFE_LOG_VARIANCE, Expansion, Likelihood
from gpframe.moments import Moments
from gpframe.parameters.hyperparameters import Hyper

# Beyond this shape, log Γ(y + r) - log Γ(r) loses more digits by cancellation than Stirling's series does.
_LARGE_SHAPE = 1e3


class NegativeBinomial(Likelihood):
    """y has mean μ = exp f and variance μ + dispersion · μ²: counts that vary more than a Poisson's.

    Each row's rate is μ times a gamma variable of mean 1, whose variance is the dispersion. That is statsmodels' alpha,
    and one over R's theta. As it nears zero the counts become Poisson.
    """

    # It acts as a noise variance on the scale of f, and so takes that unit's prior.
    dispersion = Hyper(1.0, "noise")
    positional = ("dispersion",)
    log_link = True

    @classmethod
    def registry_name(cls) -> str:
        return "negative_binomial" if cls is NegativeBinomial else cls.__name__

    def distribution(self, f: Tensor) -> Distribution:
        return torch.distributions.NegativeBinomial(1 / self.dispersion, logits=f + self.dispersion.log())

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        r = 1 / self._like(f).dispersion
        logits = f - r.log()
        return _log_rising(r, y) - torch.lgamma(y + 1) + y * logsigmoid(logits) + r * logsigmoid(-logits)

    def expansion(self, y: Tensor, f: Tensor, variance: Tensor | None = None) -> Expansion:
        if variance is not None:  # The average has no closed form.
            return super().expansion(y, f, variance)
        r = 1 / self._like(f).dispersion
        p, q = torch.sigmoid(f - r.log()), torch.sigmoid(r.log() - f)
        curvature = (y + r) * p * q
        return Expansion(self.log_prob(y, f), y * q - r * p, curvature, curvature)

    def safe_variance(self, y: Tensor) -> float:
        return SAFE_LOG_VARIANCE

    def check_targets(self, y: Tensor) -> None:
        counts.check(y, "negative binomial")

    def proxy(self, y: Tensor) -> Tensor:
        return torch.log(y + 0.5)

    def observe(self, latent: Moments) -> Moments:
        return counts.moments(latent, self.dispersion)

    def cdf(self, f: Tensor) -> Callable[[Tensor], Tensor]:
        dispersion, std = self._like(f).dispersion.detach(), torch.zeros_like(f)
        return lambda y: counts.probabilities(dispersion, y.floor().clamp(0, 1e300), f.detach(), std)[0] * (y >= 0)

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        dispersions = torch.stack([member._like(latent.mean).dispersion for member in members])
        return counts.quantiles(dispersions, latent, levels)

    def log_predictive(self, y: Tensor, latent: Moments) -> Tensor:
        return counts.log_predictive(self, y, latent)


def _log_rising(r: Tensor, y: Tensor) -> Tensor:
    """log Γ(y + r) - log Γ(r)."""
    stirling = (y + r - 0.5) * torch.log1p(y / r) + y * (r.log() - 1) - y / (12 * r * (y + r))
    return torch.where(r > _LARGE_SHAPE, stirling, torch.lgamma(y + r) - torch.lgamma(r))
