"""How observations scatter around the latent function f."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gpframe.moments import Moments
from gpframe.parameters.component import Component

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
