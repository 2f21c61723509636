"""From each member's latent function to y, in y's own units. The shapes are those of :mod:`.process`."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.likelihoods import distributions, predictive
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import Noise
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Ensemble

# The mean of y given f is an average over the noise, by the first of these Gauss-Hermite rules that is close enough.
_NODE_COUNTS = (2, 3, 5, 9, 20)
# It must come within this share of y's standard deviation of the likelihood's own average.
_CLOSE_ENOUGH = 1e-4
# That is checked at this many values of f, across the range of the data.
_PROBES = 64
# A covariance's series has this many terms, which is as many as the largest rule resolves.
_SERIES_TERMS = 12

_hermite_rule = functools.cache(np.polynomial.hermite_e.hermegauss)


def normal_rule(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and weights for the average over a standard normal."""
    nodes, weights = _hermite_rule(count)
    return like.new_tensor(nodes), like.new_tensor(weights / weights.sum())


class Response:
    """The members' likelihoods, with the members along the second last axis of every value.

    Attributes:
        is_linear: Whether the mean of y is the latent function itself.
        margin: A factor on the variance of a new observation.
    """

    def __init__(self, ensemble: Ensemble, row: Tensor) -> None:
        """``row`` is any row of the output that it is to describe."""
        self.members, data = ensemble.likelihoods, ensemble.model.data
        self.first = first = self.members[0]
        self.transform, self.shape = (first.transform, first.noise) if isinstance(first, Flexible) else (None, Noise())
        self.is_linear, self.margin = first.additive and not first.transforms_y, self.shape.margin
        self.known = data.usual_y_var
        if first.conjugate:
            # Each member's noise variance, before any curves multiply it.
            f = row.new_zeros(1)
            each = [member.at_rows(row, f).noise_var.reshape(1) for member in self.members]
            self.levels = torch.stack(each) / (self.margin * self.shape.scale(row, f))
        if self.transform:
            self._settle_rule(row, data.y, float(data.given_y.std()))

    def _settle_rule(self, row: Tensor, z: Tensor, spread: float) -> None:
        """Every draw needs the average over the noise, and little noise needs few nodes."""
        f = torch.linspace(float(z.min()), float(z.max()), _PROBES, dtype=z.dtype, device=z.device)
        X, noisiest = row.expand(_PROBES, -1), int(self.levels.argmax())
        wanted, every = self.members[noisiest].at_rows(X, f).curve(f), f.expand(len(self.members), -1)
        weights, means, variances = self.shape.normals(z.new_ones(1))
        for count in _NODE_COUNTS:
            nodes, masses = normal_rule(count, z)
            self.steps, self.masses = (means + nodes * variances.sqrt()).flatten(), (weights * masses).flatten()
            self.steps = self.steps.clamp(*self.shape.reach) if self.shape.reach else self.steps
            if (self.curve(X, every, every)[noisiest] - wanted).abs().max() <= _CLOSE_ENOUGH * spread:
                return

    def _learnt_noise(self, X: Tensor, mean: Tensor) -> Tensor:
        if not self.shape.curves:
            return self.levels * self.shape.level
        mean = mean.expand(torch.broadcast_shapes(mean.shape, X[..., None, :, 0].shape))
        rows = X.unsqueeze(-3).expand(*mean.shape, -1).flatten(0, -2)
        return self.levels * self.shape.scale(rows, mean.flatten()).reshape(mean.shape)

    def curve(self, X: Tensor, mean: Tensor, f: Tensor) -> Tensor:
        """The mean of y given f, at rows whose latent function has this mean."""
        if self.transform:
            std = (self._learnt_noise(X, mean) * self.margin).sqrt()
            steps = self.steps.reshape(-1, *[1] * max(f.ndim, std.ndim))
            return torch.tensordot(self.masses, self.transform.inverse(f + steps * std), 1)
        if self.is_linear:
            return f
        pairs = zip(self.members, f.unbind(-2), strict=True)
        return torch.stack([distributions.moments_of(member.at(own), own)[0] for member, own in pairs], -2)

    def noise(self, X: Tensor, mean: Tensor, given: Tensor | None = None) -> Tensor:
        """The variance of an observation's noise, on the latent scale. ``given`` is one in y's units to use instead."""
        if not self.first.conjugate:
            raise InputError(
                f"Under the {self.first.name()} likelihood, observations cannot be drawn or conditioned on in batches. "
                "Pass pending points to the acquisition function as X_pending, and real observations to update()"
            )
        if given is None:
            return self._learnt_noise(X, mean) + self.known
        return self.first.on_latent_scale(given.unsqueeze(-2), mean)

    def to_latent(self, y: Tensor) -> Tensor:
        if not self.transform:
            return y
        self.transform.check(y.detach().flatten())
        return self.transform(y)

    def from_latent(self, z: Tensor) -> Tensor:
        """The observations for these latent values, to which the noise has been added."""
        return self.transform.inverse(z) if self.transform else z

    def moments(self, X: Tensor, latent: Moments, noise: bool | Tensor) -> Moments:
        """Those of :meth:`curve` or, with noise, of a new observation. A tensor is the noise's variance."""
        if isinstance(noise, Tensor):
            noisy = Moments(latent.mean, latent.variance + self.noise(X, latent.mean, noise))
            return noisy if self.is_linear else _integrated(self.from_latent, noisy)[0]
        if not noise:
            return latent if self.is_linear else self._integrated_curve(X, latent)[0]
        mean, variance = torch.broadcast_tensors(latent.mean, latent.variance + self.known)
        rows, each = X.expand(*mean.shape[:-2], -1, -1).flatten(0, -2), []
        for member, centre, spread in zip(self.members, mean.unbind(-2), variance.unbind(-2), strict=True):
            found = member.at_rows(rows, centre.flatten()).observe(Moments(centre.flatten(), spread.flatten()))
            each.append(torch.stack([found.mean, found.variance]).reshape(2, *centre.shape))
        return Moments(*torch.stack(each, -2))

    def series(self, X: Tensor, latent: Moments) -> Tensor:
        """The curve's Hermite coefficients, from the first degree on, along a new first axis."""
        if self.is_linear:
            return torch.stack([latent.std, *[torch.zeros_like(latent.std)] * (_SERIES_TERMS - 1)])
        nodes, masses = normal_rule(_NODE_COUNTS[-1], X)
        polynomials = predictive.hermite(nodes[:, None])[:, :_SERIES_TERMS]
        return torch.tensordot(polynomials.mT * masses, self._integrated_curve(X, latent)[1], 1)

    def _integrated_curve(self, X: Tensor, latent: Moments) -> tuple[Moments, Tensor]:
        return _integrated(lambda f: self.curve(X, latent.mean, f), latent)


def _integrated(function: Callable[[Tensor], Tensor], latent: Moments) -> tuple[Moments, Tensor]:
    """The moments of a function of a normal value, and its departure from that mean at each node."""
    mean, std = torch.broadcast_tensors(latent.mean, latent.std)
    nodes, masses = normal_rule(_NODE_COUNTS[-1], mean)
    values = function(mean + nodes.reshape(-1, *[1] * mean.ndim) * std)
    gaps = values - (average := torch.tensordot(masses, values, 1))
    return Moments(average, torch.tensordot(masses, gaps * gaps, 1)), gaps
