"""How observations scatter around the latent function f."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from gpframe import moments
from gpframe.errors import InputError
from gpframe.moments import Moments
from gpframe.parameters import hyperparameters
from gpframe.parameters.component import Component
from gpframe.parameters.hyperparameters import Hyper

# The trapezoid rule over a standard normal, which is very accurate for smooth integrands.
_NODES, _REACH = 201, 8.0
# Gauss-Hermite nodes for a log likelihood's average over a posterior, which is narrow where the likelihood is.
_HERMITE = np.polynomial.hermite_e.hermegauss(16)
# An averaged curvature that is negative, or nearly so, is raised to this share of its averaged stand-in.
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Expansion:
    """Each row's log likelihood, its slope in f, minus its second derivative, and a positive stand-in for that."""

    log_prob: Tensor
    slope: Tensor
    curvature: Tensor
    precision: Tensor


class Likelihood(Component, ABC):
    """A subclass writes :meth:`log_prob`. ``noise`` is the noise variance, for those that have one."""

    kind = "likelihood"
    _options = ()
    conjugate: ClassVar[bool] = False
    #: The least prior variance to expect of f, where y's own spread says too little.
    least_variance: ClassVar[float] = 0.0
    #: The log likelihood is at first averaged over normals of at most this variance, which then widen by steps.
    safe_variance: ClassVar[float] = math.inf

    @property
    def has_noise(self) -> bool:
        return "noise_var" in self.hypers

    @abstractmethod
    def log_prob(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor: ...

    def precision(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor | None:
        """A positive stand-in for minus the second derivative in f, if that can be negative."""
        return None

    def expansion(self, y: Tensor, f: Tensor, noise: Tensor, variance: Tensor | None = None) -> Expansion:
        """The log likelihood around f or, given a ``variance``, its average over a normal around f.

        It is differentiable if f is. Override it where there are closed forms, which are quicker.
        """
        if variance is not None:
            nodes, weights = map(f.new_tensor, _HERMITE)
            each = self.expansion(y, f + nodes[:, None] * variance.sqrt(), noise)
            log_prob, slope, curvature, precision = (weights @ part / weights.sum() for part in vars(each).values())
            return Expansion(log_prob, slope, curvature, curvature.maximum(_LEAST_SHARE * precision))
        with torch.enable_grad():
            at = f if f.requires_grad else f.detach().requires_grad_()
            log_prob = self.log_prob(y, at, noise)
            (slope,) = torch.autograd.grad(log_prob.sum(), at, create_graph=True)
            (curvature,) = torch.autograd.grad(-slope.sum(), at, create_graph=f.requires_grad)
        precision = self.precision(y, f, noise)
        parts = log_prob, slope, curvature, curvature if precision is None else precision
        return Expansion(*(part if f.requires_grad else part.detach() for part in parts))

    def check_targets(self, y: Tensor) -> None:
        """Raise for values that cannot be observed."""

    def proxy(self, y: Tensor) -> Tensor:
        """A crude guess at f, from which the priors take their scale."""
        return y

    def outputs(self, y: Tensor) -> list[Tensor]:
        """The observations of each latent function."""
        return [y]

    def draw(self, f: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Random observations. The latent functions lie along f's first axis."""
        raise NotImplementedError

    def observe(self, latent: Moments, noise: Tensor) -> Moments:
        """The moments of a new observation."""
        raise NotImplementedError

    def quantile(self, latent: Moments, noise: Tensor, level: float) -> Tensor:
        """A new observation's quantile, under a mixture whose members lie along the first axis."""
        raise NotImplementedError

    def log_predictive(self, y: Tensor, latent: Moments, noise: Tensor) -> Tensor:
        z = torch.linspace(-_REACH, _REACH, _NODES, dtype=y.dtype, device=y.device)[:, None]
        return (self.log_prob(y, latent.mean + z * latent.std, noise) + (-0.5 * z * z).log_softmax(0)).logsumexp(0)


def _with_noise(latent: Moments, noise: Tensor) -> Moments:
    if latent.spread is None:
        return latent
    joint = latent.spread.ndim > latent.mean.ndim
    return Moments(latent.mean, latent.spread + (torch.diag(noise.expand_as(latent.mean)) if joint else noise))


class Gaussian(Likelihood):
    """y ~ Normal(f, noise_var)."""

    noise_var = Hyper(1.0, "noise")
    conjugate = True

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


class Poisson(Likelihood):
    """y ~ Poisson(exp f): counts, with f the log of their rate."""

    least_variance = 0.1
    safe_variance = 6.0  # The average rate holds exp(variance / 2), which Laplace's variances can overflow.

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


class Logistic(Likelihood):
    """Classes numbered from 0. Two share one latent log-odds; more have one each, against the rest."""

    least_variance = 16.0
    positional = ("classes",)

    class Settings(hyperparameters.Settings):
        classes: int = 2

    def log_prob(self, y: Tensor, f: Tensor, noise: Tensor) -> Tensor:
        return logsigmoid((2 * y - 1) * f)

    def expansion(self, y: Tensor, f: Tensor, noise: Tensor, variance: Tensor | None = None) -> Expansion:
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

    def proxy(self, y: Tensor) -> Tensor:
        return 2 * y - 1 if self.settings.classes == 2 else torch.zeros_like(y)

    def draw(self, f: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        log_chances = -np.logaddexp(0, -(np.concatenate([-f, f]) if self.settings.classes == 2 else f))
        return (log_chances + rng.gumbel(size=log_chances.shape)).argmax(0)  # The Gumbel-max trick.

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
