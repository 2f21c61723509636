"""A transform of y, noise that varies, and heavy tails, around a GP that is still solved as a Gaussian one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gpframe import linalg
from gpframe.data.dataset import Data
from gpframe.likelihoods import predictive
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.noise import Noise, normal_terms
from gpframe.likelihoods.transforms import Transform
from gpframe.moments import Moments, normal_quantile
from gpframe.parameters import hyperparameters

# Gauss-Hermite nodes and weights. They give a log-normal's variance to five digits while its log's is under 3.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
# A covariance's series has this many terms, which is as many as those nodes resolve.
_SERIES_TERMS = 12
# The noise's reach is extended by this many latent standard deviations, beyond which there is no mass to speak of.
_LATENT_REACH = 5.0
# Averages over the nodes are taken for this many values at once, which stay in cache.
_VALUES_AT_ONCE = 2048
# A row that may or may not be an outlier has a negative curvature, which no normal has. It keeps this share of the
# curvature that it would have if that were settled.
_LEAST_CURVATURE = 0.6
# A row that is censored far beyond its bound says nothing. It keeps this share of an ordinary row's precision.
_WEAKEST_SITE = 1e-4
# At least this share of a row's noise moves with noise_var.
_LEAST_BALANCE = 0.1


class Flexible(Gaussian):
    """g(y) = f + noise, for a transform g. The noise's size may vary with X, and its tails may be heavy.

    Each of the three is kept only where the data clearly support it, unless it is set. They are learnt first, and are
    then held fixed while the inference method runs. ``likelihood="auto"`` is ``Flexible()``.
    """

    positional = ("transform",)
    #: The noise's learnt shape, which a new fit learns again.
    noise = Noise()

    class Settings(hyperparameters.Settings):
        transform: Literal["auto", "none", "log", "sqrt", "logit"] | Transform = Field(
            default="auto", description="The transform of y: a name, or the values that a fit chose."
        )
        varying_noise: Literal["auto"] | bool = Field(default="auto", description="Whether the noise's size varies.")
        heavy_tails: Literal["auto"] | bool = Field(default="auto", description="Whether the noise has heavy tails.")

    @classmethod
    def registry_name(cls) -> str:
        return "flexible" if cls is Flexible else cls.__name__

    def with_settings(self, **changes: object) -> Self:
        """A copy in which these settings are decided."""
        twin = self.copy()
        twin.settings = self.settings.model_copy(update=changes)
        return twin

    def decided(self, transform: Transform | None, noise: Noise) -> Self:
        """A copy with every setting decided."""
        twin = self.with_settings(
            transform=transform or "none", varying_noise=bool(noise.curves), heavy_tails=not noise.is_normal
        )
        twin.noise = noise
        return twin

    @property
    def transform(self) -> Transform | None:
        return given if isinstance(given := self.settings.transform, Transform) else None

    @property
    def transforms_y(self) -> bool:
        return self.transform is not None

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than the Gaussian likelihood."""
        return self.transform is None and self.noise == Noise()

    # Fitting.

    def sides(self, y: Tensor) -> Tensor | None:
        """Which rows are censored and on which side, if any may be."""
        return self.transform.sides(y) if self.transform and any(self.transform.censored) else None

    def normalized(self, data: Data, held_out: Moments | None) -> Data:
        """The rows as the Gaussian solver is to see them.

        Given each row's prediction from the other rows, it also gets its own noise. An outlier or a censored row
        becomes the normal observation that would move that prediction just as it does: expectation propagation's site.
        """
        y = z = data.given_y
        log_jacobian, stream, known = torch.zeros_like(y), data.stream, data.y_var
        if transform := self.transform:
            transform.check(y)
            z, log_jacobian = transform(y), transform.log_jacobian(y)
            known = known * (2 * transform.log_slope(y)).exp() if data.observed is None else known
        stream = stream and replace(stream, transform=transform)
        data = replace(data, y=z, y_var=known, observed=y, log_jacobian=log_jacobian, stream=stream)
        if held_out is None:
            return replace(data, noise_scale=None, site_var=None)
        scale, sides = self.noise.scale(data.X, held_out.mean), self.sides(y)
        if self.noise.is_normal and sides is None:
            return replace(data, noise_scale=scale, site_var=None)
        weights, means, noises = self.noise.normals(self.noise_var * scale)
        spread = held_out.variance.relu() + data.known_noise
        log_densities, slopes, curvatures = normal_terms(z - held_out.mean - means, spread + noises, sides)
        shares = (joint := weights.log() + log_densities).softmax(0)
        slope, within = (shares * slopes).sum(0), (shares * curvatures).sum(0)
        curvature = (within - (shares * (slopes - slope) ** 2).sum(0)).maximum(_LEAST_CURVATURE * within)
        total = 1 / curvature.maximum(_WEAKEST_SITE / (spread + noises.amax(0)))
        # The evidence is corrected by what the normal observation's density misses of the true one.
        log_jacobian = log_jacobian + joint.logsumexp(0) - normal_terms(slope * total, total, None)[0]
        site = (total - spread).maximum(least := noises.amin(0))
        scaled = _balanced(least, slope**2 - 1 / total)
        data = replace(data, noise_scale=scaled / self.noise_var, site_var=site - scaled)
        return replace(data, y=held_out.mean + slope * total, log_jacobian=log_jacobian)

    # Prediction.

    def at_rows(self, X: Tensor, mean: Tensor) -> Self:
        twin = self._shallow()
        twin._values = {"noise_var": self.noise_var * self.noise.margin * self.noise.scale(X, mean)}
        return twin

    def on_latent_scale(self, y_var: Tensor, f: Tensor) -> Tensor:
        if not (transform := self.transform):
            return y_var
        return y_var * (2 * transform.log_slope(transform.inverse(f))).exp().nan_to_num(posinf=0.0)

    def _moments(self, mean: Tensor, variance: Tensor) -> Moments:
        """Of y, for a normal f. The last axis is that of the rows."""
        transform, parts = self.transform, []
        assert transform is not None
        nodes, masses = (mean.new_tensor(values)[:, None, None] for values in (_NODES, _WEIGHTS))
        columns = (
            values.expand_as(mean).flatten().split(_VALUES_AT_ONCE) for values in (mean, variance, self.noise_var)
        )
        for centre, spread, noise in zip(*columns, strict=True):
            weights, means, noises = self.noise.normals(noise)
            step = means + nodes * (spread + noises).sqrt()
            if self.noise.reach:
                # A wide normal for a few low outliers must not invent high ones, which would dominate the mean.
                margin, (low, high) = _LATENT_REACH * Moments(centre, spread).std, self.noise.reach
                step = step.clamp(low * noise.sqrt() - margin, high * noise.sqrt() + margin)
            y = transform.inverse(centre + step)
            average = (masses * weights * y).sum((0, 1))
            parts.append(torch.stack([average, (masses * weights * (y - average) ** 2).sum((0, 1))]))
        return Moments(*torch.cat(parts, 1).reshape(2, *mean.shape))

    def curve(self, f: Tensor) -> Tensor:
        """The mean of y at each f."""
        return self._moments(f, torch.zeros_like(f)).mean if self.transform else f

    def curve_moments(self, latent: Moments) -> Moments:
        if not self.transform:
            return latent
        joint = latent.variance.ndim > latent.mean.ndim
        std = Moments(latent.mean, latent.variance.diagonal() if joint else latent.variance).std
        nodes, masses = (std.new_tensor(values)[:, None] for values in (_NODES, _WEIGHTS))
        values = self.curve(latent.mean + nodes * std)
        mean = (masses * values).sum(0)
        variance = (masses * (values - mean) ** 2).sum(0)
        if not joint:
            return Moments(mean, variance)
        series = (predictive.hermite(nodes)[:, :_SERIES_TERMS] * masses).mT @ (values - mean)
        return Moments(mean, predictive.covariance_from_series(latent.variance, series).diagonal_scatter(variance))

    def observe(self, latent: Moments) -> Moments:
        latent = Moments(latent.mean, latent.variance * self.noise.margin)
        if not self.transform:
            return latent.plus_variance(self.noise_var)
        if latent.variance.ndim == latent.mean.ndim:
            return self._moments(latent.mean, latent.variance)
        alone, joint = self._moments(latent.mean, latent.variance.diagonal()), self.curve_moments(latent).variance
        return Moments(alone.mean, joint.diagonal_scatter(alone.variance.maximum(joint.diagonal())))

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        first, found = members[0], latent.mean.new_empty(len(levels), latent.mean.shape[1])
        noise = torch.stack([member.noise_var.expand_as(latent.mean[0]) for member in members])
        for rows in linalg.spans(found.shape[1], _VALUES_AT_ONCE):
            weights, means, noises = first.noise.normals(noise[:, rows])
            parts = (
                (latent.mean[:, rows] + means).flatten(0, 1),
                (latent.variance[:, rows] * first.noise.margin + noises).flatten(0, 1),
            )
            shares = (weights / len(members)).expand(-1, len(members), 1).flatten(0, 1)
            found[:, rows] = torch.stack([normal_quantile(Moments(*parts), level, shares) for level in levels])
        return first.transform.inverse(found) if first.transform else found

    def log_predictive(self, y: Tensor, latent: Moments) -> Tensor:
        weights, means, noises = self.noise.normals(self.noise_var.expand_as(y))
        z = self.transform(y) if self.transform else y
        each = normal_terms(z - latent.mean - means, latent.variance * self.noise.margin + noises, self.sides(y))[0]
        found = (weights.log() + each).logsumexp(0)
        if not self.transform:
            return found
        return (found + self.transform.log_jacobian(y)).masked_fill(~self.transform.allows(y), -math.inf)

    def draw(self, f: Tensor, seed: int) -> Tensor:
        rng, noise = np.random.default_rng(seed), self.noise
        which = rng.choice(len(noise.weights), f.shape[1:], p=noise.weights)
        standard = f.new_tensor(rng.normal(np.take(noise.means, which), np.sqrt(np.take(noise.variances, which))))
        z = f[0] + standard * self.noise_var**0.5
        return self.transform.inverse(z) if self.transform else z


def _balanced(noise: Tensor, slopes: Tensor) -> Tensor:
    """How much of each row's noise is to move with noise_var, so that the solver finds no reason to change it.

    The mixture has set noise_var already, and the normal sites would pull it off. ``slopes`` are those of the rows' log
    densities in their variances. The rows on the side that pulls harder get less, until the two sides balance.
    """
    up, down = noise @ slopes.relu(), noise @ (-slopes).relu()
    return noise * torch.where(slopes > 0, down / up, up / down).nan_to_num(1.0).clamp(_LEAST_BALANCE, 1)
