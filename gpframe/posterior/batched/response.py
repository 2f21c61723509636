"""From each member's latent function to y, in y's own units. The shapes are those of :mod:`.process`."""

import copy
import functools
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.likelihoods import distributions, predictive
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import Noise
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Ensemble

# An average over a normal latent value takes this many Gauss-Hermite nodes.
_NODES = 20
#: A covariance's series has this many terms, which is as many as those nodes resolve.
SERIES_TERMS = 12
# The mean of y given f is an average over the noise, with the first of these numbers of nodes that is close enough.
_NOISE_NODES = (2, 3, 5, 9, _NODES)
# It must come within this share of y's standard deviation of the likelihood's own average.
_CLOSE_ENOUGH = 1e-4
# That is checked at this many values of f, across the range of the data.
_PROBES = 64

_hermite_rule = functools.cache(np.polynomial.hermite_e.hermegauss)


class Response:
    """One output's likelihood under each member.

    Args:
        ensemble: The fit of that output.
        unit: The factor from the values of the process that predicts it to its own latent function.

    Attributes:
        is_linear: Whether the mean of y is the latent function itself.
        margin: A factor on the variance of a new observation.
    """

    def __init__(self, ensemble: Ensemble, unit: float = 1.0) -> None:
        self.members, self.unit, data = ensemble.likelihoods, unit, ensemble.model.data
        self.first = first = self.members[0]
        self.transform, self.shape = (first.transform, first.noise) if isinstance(first, Flexible) else (None, Noise())
        self.is_linear, self.margin = first.additive and not first.transforms_y, self.shape.margin
        self.known = data.usual_y_var
        #: Each member's noise variance, before any curves multiply it.
        self.levels = data.y.new_tensor([[ensemble.model.noise_var(member.x)] for member in ensemble.members])
        if self.transform:
            self._settle_rule(data.X[:1], data.y, float(data.given_y.std()))

    def _settle_rule(self, row: Tensor, z: Tensor, spread: float) -> None:
        """Every draw needs the average over the noise, and little noise needs few nodes."""
        f = torch.linspace(float(z.min()), float(z.max()), _PROBES, dtype=z.dtype, device=z.device)
        X, noisiest = row.expand(_PROBES, -1), int(self.levels.argmax())
        wanted, every = self.members[noisiest].at_rows(X, f).curve(f), f.expand(len(self.members), -1) / self.unit
        weights, means, variances = self.shape.normals(z.new_ones(1))
        for count in _NOISE_NODES:
            nodes, masses = _normal_rule(count, z)
            self.steps, self.masses = (means + nodes * variances.sqrt()).flatten(), (weights * masses).flatten()
            # A wide normal for a few low outliers must not invent high ones, which would dominate the mean.
            self.steps = self.steps.clamp(*self.shape.reach) if self.shape.reach else self.steps
            if (self.curve(X, every, every)[noisiest] - wanted).abs().max() <= _CLOSE_ENOUGH * spread:
                return

    def of_members(self, chosen: list[int]) -> Self:
        twin = copy.copy(self)
        twin.members, twin.levels = [self.members[index] for index in chosen], self.levels[chosen]
        return twin

    def _own(self, f: Tensor) -> Tensor:
        return f if self.unit == 1 else f * self.unit

    def _learnt_noise(self, X: Tensor, mean: Tensor) -> Tensor:
        if not self.shape.curves:
            return self.levels * self.shape.level
        rows = X.unsqueeze(-3).expand(*mean.shape, -1).flatten(0, -2)
        return self.levels * self.shape.scale(rows, self._own(mean).flatten()).reshape(mean.shape)

    def curve(self, X: Tensor, mean: Tensor, f: Tensor) -> Tensor:
        """The mean of y given the process's value f, at rows where the process has this mean."""
        f = self._own(f)
        if self.transform:
            std = (self._learnt_noise(X, mean) * self.margin).sqrt()
            steps = self.steps.reshape(-1, *[1] * f.ndim)
            return torch.tensordot(self.masses, self.transform.inverse(f + steps * std), 1)
        if self.is_linear:
            return f
        pairs = zip(self.members, f.unbind(-2), strict=True)
        return torch.stack([distributions.moments_of(member.at(own), own)[0] for member, own in pairs], -2)

    def noise(self, X: Tensor, mean: Tensor, given: Tensor | None = None) -> Tensor:
        """An observation's noise variance, for the process. ``given`` is one in y's units to use for the learnt one."""
        if not self.first.conjugate:
            raise InputError(
                f"Under the {self.first.name()} likelihood, observations cannot be drawn or conditioned on in batches. "
                "Pass pending points to the acquisition function as X_pending, and real observations to update()"
            )
        if given is None:
            found = self._learnt_noise(X, mean) + self.known
        else:
            found = self.first.on_latent_scale(given.unsqueeze(-2), self._own(mean))
        return found.expand(*found.shape[:-1], X.shape[-2]) / self.unit**2

    def to_latent(self, y: Tensor) -> Tensor:
        if self.transform:
            self.transform.check(y.detach().flatten())
        return (self.transform(y) if self.transform else y) / self.unit

    def from_latent(self, z: Tensor) -> Tensor:
        """The observations for these values of the process, to which the noise has been added."""
        return self.transform.inverse(self._own(z)) if self.transform else self._own(z)

    def moments(self, X: Tensor, latent: Moments, noise: bool | Tensor) -> Moments:
        """Those of :meth:`curve` or, with noise, of a new observation. A tensor is the noise's variance."""
        if isinstance(noise, Tensor):
            noisy = Moments(latent.mean, latent.variance + self.noise(X, latent.mean, noise))
            return self._through(self.from_latent, noisy)
        if not noise:
            return self._through(functools.partial(self.curve, X, latent.mean), latent)
        mean, variance = torch.broadcast_tensors(self._own(latent.mean), latent.variance * self.unit**2 + self.known)
        rows, each = X.expand(*mean.shape[:-2], -1, -1).flatten(0, -2), []
        for member, centre, spread in zip(self.members, mean.unbind(-2), variance.unbind(-2), strict=True):
            found = member.at_rows(rows, centre.flatten()).observe(Moments(centre.flatten(), spread.flatten()))
            each.append(torch.stack([found.mean, found.variance]).reshape(2, *centre.shape))
        return Moments(*torch.stack(each, -2))

    def _through(self, function: Callable[[Tensor], Tensor], latent: Moments) -> Moments:
        if self.is_linear:
            return Moments(self._own(latent.mean), latent.variance * self.unit**2)
        values, masses = _at_nodes(function, latent), _normal_rule(_NODES, latent.mean)[1]
        mean = torch.tensordot(masses, values, 1)
        return Moments(mean, torch.tensordot(masses, (values - mean).square(), 1))

    def series(self, X: Tensor, latent: Moments, terms: int) -> Tensor:
        """The curve's first Hermite coefficients, from the first degree on, along a new first axis."""
        if self.is_linear:
            std = self._own(latent.std)
            return torch.stack([std, *[torch.zeros_like(std)] * (terms - 1)])
        nodes, masses = _normal_rule(_NODES, X)
        values = _at_nodes(functools.partial(self.curve, X, latent.mean), latent)
        polynomials = predictive.hermite(nodes[:, None])[:, :terms]
        return torch.tensordot(polynomials.mT * masses, values - torch.tensordot(masses, values, 1), 1)


def _normal_rule(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and weights for the average over a standard normal."""
    nodes, weights = _hermite_rule(count)
    return like.new_tensor(nodes), like.new_tensor(weights / weights.sum())


def _at_nodes(function: Callable[[Tensor], Tensor], latent: Moments) -> Tensor:
    mean, std = torch.broadcast_tensors(latent.mean, latent.std)
    return function(mean + _normal_rule(_NODES, mean)[0].reshape(-1, *[1] * mean.ndim) * std)
