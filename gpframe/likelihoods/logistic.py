"""Class labels."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution
from torch.nn.functional import logsigmoid

from gpframe.likelihoods.base import Expansion, Likelihood
from gpframe.parameters import hyperparameters


class Logistic(Likelihood):
    """Classes numbered from 0. Two share one latent log-odds; more have one each, against the rest."""

    positional = ("classes",)

    class Settings(hyperparameters.Settings):
        classes: int = 2

    @classmethod
    def registry_name(cls) -> str:
        return "logistic" if cls is Logistic else cls.__name__

    def distribution(self, f: Tensor) -> Distribution:
        return Bernoulli(logits=f)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return logsigmoid((2 * y - 1) * f)

    def expansion(self, y: Tensor, f: Tensor, variance: Tensor | None = None) -> Expansion:
        sign = 2 * y - 1
        if variance is None:
            log_prob = logsigmoid(margin := sign * f)
            wrong = torch.sigmoid(-margin)
            curvature = wrong * log_prob.exp()
            return Expansion(log_prob, sign * wrong, curvature, curvature)
        # Quadrature would miss the bend at zero once the variance is large. But the logistic distribution is a
        # mixture of normals, and for each of those the average has a closed form.
        squares, weights = map(f.new_tensor, _logistic_mixture())
        std = (variance + squares[:, None]).sqrt()
        z = -sign * f / std
        wrong, density = torch.special.ndtr(z), torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        curvature = weights @ (density / std)
        return Expansion(-weights @ (std * (z * wrong + density)), sign * (weights @ wrong), curvature, curvature)

    def safe_variance(self, y: Tensor) -> float:
        return math.inf

    def check_targets(self, y: Tensor) -> None:
        if self.settings.classes == 2:  # Only a classifier has more, and it numbers them itself.
            super().check_targets(y)

    def proxy(self, y: Tensor) -> Tensor:
        return 2 * y - 1 if self.settings.classes == 2 else torch.zeros_like(y)

    def draw(self, f: Tensor, seed: int) -> Tensor:
        log_chances = logsigmoid(torch.cat([-f, f]) if self.settings.classes == 2 else f)
        gumbel = f.new_tensor(np.random.default_rng(seed).gumbel(size=log_chances.shape))
        return (log_chances + gumbel).argmax(0)  # The Gumbel-max trick.

    def outputs(self, y: Tensor) -> list[Tensor]:
        return [y] if self.settings.classes == 2 else [(y == c).to(y.dtype) for c in range(self.settings.classes)]


@functools.cache
def _logistic_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Variances and weights of normals whose mixture is within 1e-4 of the logistic distribution function.

    A logistic variable is a standard normal times 2k, where k has Kolmogorov's distribution (Andrews and Mallows,
    1974). This is the trapezoid rule in log k.
    """
    k, j = np.geomspace(0.42, 2.2, 7), np.arange(1, 20)[:, None]
    weights = k * k * ((-1.0) ** (j - 1) * j * j * np.exp(-2 * (j * k) ** 2)).sum(0)
    return 4 * k * k, weights / weights.sum()
