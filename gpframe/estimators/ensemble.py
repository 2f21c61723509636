"""Predictions averaged over settings of the hyperparameters. A MAP fit is an ensemble of one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.errors import FactorizationError
from gpframe.inference.base import Result, Tick
from gpframe.model import Model
from gpframe.solvers.base import Moments, Posterior, Spread

# Query rows go through in chunks of about this many numbers, but never so few that products run slowly.
_CHUNK_NUMBERS, _FEWEST_ROWS = 2**21, 256
# The more rows, the less the draws' predictions differ and the more each one costs.
_MEMBERS_BY_ROWS = ((300, 128), (1000, 64), (2000, 32), (10_000, 16), (math.inf, 8))
# Posteriors beyond this many bytes are not kept, but conditioned again when they are needed.
_CACHE_BYTES = 2**29


@dataclass(frozen=True)
class Member:
    posterior: Posterior
    noise_var: float

    def moments(self, X: Tensor, spread: Spread, noisy: bool) -> Moments:
        """On X's device, whichever the model is on."""
        device, noise = self.posterior.problem.X.device, self.noise_var * noisy
        if spread is Spread.COVARIANCE:
            size = 8 * len(X) * (5 * len(X) + 2 * self.posterior.row_cost())
            devices.require_memory(size, device, f"The covariance of {len(X):,} rows", "Ask for fewer rows at once")
            found = self.posterior.moments(X.to(device), spread)
            assert found.spread is not None
            covariance = (found.spread + found.spread.mT) / 2
            covariance.diagonal().add_(noise - covariance.diagonal().detach().clamp_max(0))
            return Moments(found.mean.to(X.device), covariance.to(X.device))
        mean, variance = X.new_empty(len(X)), X.new_empty(len(X))
        for rows in linalg.spans(len(X), max(_FEWEST_ROWS, _CHUNK_NUMBERS // self.posterior.row_cost())):
            found = self.posterior.moments(X[rows].to(device), spread)
            mean[rows] = found.mean
            if found.spread is not None:
                variance[rows] = found.spread.clamp_min(0) + noise
        return Moments(mean, None if spread is Spread.NONE else variance)


@dataclass(frozen=True)
class Ensemble:
    """``points`` holds each member's free logs, and ``kept`` the posteriors of the first few."""

    model: Model
    points: np.ndarray
    kept: Sequence[Posterior]

    @classmethod
    def of(cls, model: Model, result: Result, tick: Tick) -> "Ensemble":
        count = next(count for rows, count in _MEMBERS_BY_ROWS if len(model.data) <= rows)
        points, kept, failure = [], list[Posterior](), None
        for x in result.representatives(count):
            tick("conditioning")
            try:
                posterior = (result.point or model.at(x)).posterior()
            except FactorizationError as error:  # Such a draw has no posterior weight.
                failure = error
                continue
            points.append(x)
            if not kept or len(points) * posterior.nbytes() <= _CACHE_BYTES:
                kept.append(posterior)
            del posterior
        if failure and not points:
            raise failure
        return cls(model, np.array(points), kept)

    def __len__(self) -> int:
        return len(self.points)

    def __iter__(self) -> Iterator[Member]:
        for index, x in enumerate(self.points):
            with torch.inference_mode(False):
                posterior = self.kept[index] if index < len(self.kept) else self.model.at(x).posterior()
            yield Member(posterior, math.exp(self.model.space.full(x)[-1]))

    def moments(self, X: Tensor, spread: Spread, noisy: bool) -> Moments:
        return mix(member.moments(X, spread, noisy) for member in self)

    def quantiles(self, X: Tensor, levels: Sequence[float], noisy: bool) -> Tensor:
        """The mixture's quantiles, one row for each level."""
        found = X.new_empty(len(levels), len(X))
        for rows in linalg.spans(len(X), _CHUNK_NUMBERS // len(self)):
            parts = [member.moments(X[rows], Spread.VARIANCE, noisy) for member in self]
            means = torch.stack([part.mean for part in parts])
            stds = torch.stack([part.std for part in parts])
            for index, level in enumerate(levels):
                found[index, rows] = _mixture_quantile(means, stds, level)
        return found


def mix(parts: Iterator[Moments]) -> Moments:
    """The moments of an equal mixture, by Welford's update, so that only one part is held at a time."""
    first = next(parts)
    mean, spread = first.mean, first.spread
    for count, part in enumerate(parts, 2):
        gap = part.mean - mean
        mean = mean + gap / count
        if spread is not None and part.spread is not None:
            between = torch.outer(gap, gap) if spread.ndim > mean.ndim else gap * gap
            spread = spread + (part.spread - spread) / count + between * ((count - 1) / count**2)
    return Moments(mean, spread)


def _mixture_quantile(means: Tensor, stds: Tensor, level: float) -> Tensor:
    own = means + stds * torch.special.ndtri(means.new_tensor(level))
    if len(own) == 1:
        return own[0]
    stds = stds.clamp_min(1e-150)
    low, high = own.detach().aminmax(dim=0)
    with torch.no_grad():
        for _ in range(30):
            middle = (low + high) / 2
            under = torch.special.ndtr((middle - means) / stds).mean(0) < level
            low, high = torch.where(under, middle, low), torch.where(under, high, middle)
    # A last Newton step polishes the root, and carries its derivative.
    z = (low - means) / stds
    density = (torch.exp(-0.5 * z * z) / stds).mean(0).detach() / math.sqrt(2 * math.pi)
    step = (level - torch.special.ndtr(z).mean(0)) / density.clamp_min(1e-150)
    return low + step.detach().clamp(low - low, high - low) + (step - step.detach())
