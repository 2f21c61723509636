"""A prediction's moments, and the moments and quantiles of mixtures, whose members lie along the first axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A quantile has been found once a Newton step is under this many standard deviations. Two more square that twice.
_CLOSE = 1e-4
# Similar members need two or three Newton steps. After this many, bisection takes over.
_NEWTON_STEPS = 7
# These narrow the range of the members' own quantiles to a billionth.
_BISECTIONS = 30
# Below this log a density is raised to it, since exp is slow where it underflows.
_LEAST_LOG = -400.0


@dataclass(frozen=True)
class Moments:
    """The latent function's mean, and its variance or covariance if one was asked for."""

    mean: Tensor
    spread: Tensor | None = None

    @property
    def variance(self) -> Tensor:
        assert self.spread is not None, "no variance was asked for"
        return self.spread

    @property
    def std(self) -> Tensor:
        return self.variance.clamp_min(1e-300).sqrt()  # At zero itself the root has no derivative.

    def to(self, device: torch.device) -> "Moments":
        if self.mean.device == device:
            return self
        return Moments(self.mean.to(device), None if self.spread is None else self.spread.to(device))

    def shifted(self, offset: Tensor | None) -> "Moments":
        """With any offset added to the mean."""
        return self if offset is None else Moments(self.mean + offset.to(self.mean.device), self.spread)

    def plus_variance(self, variance: Tensor | float) -> "Moments":
        """With independent noise of this variance added to each row."""
        if (spread := self.variance).ndim > self.mean.ndim:
            variance = torch.diag(torch.zeros_like(self.mean) + variance)
        return Moments(self.mean, spread + variance)


def concatenated(parts: Sequence[Moments]) -> Moments:
    """The means and any variances of several sets of rows, end to end."""
    if len(parts) == 1:
        return parts[0]
    spread = None if parts[0].spread is None else torch.cat([part.variance for part in parts])
    return Moments(torch.cat([part.mean for part in parts]), spread)


def mix(parts: Iterator[Moments]) -> Moments:
    """By Welford's update, so that only one part is held at a time."""
    first = next(parts)
    mean, spread = first.mean, first.spread
    for count, part in enumerate(parts, 2):
        gap = part.mean - mean
        mean = mean + gap / count
        if spread is not None:
            between = torch.outer(gap, gap) if spread.ndim > mean.ndim else gap * gap
            spread = (spread + between / count) * ((count - 1) / count) + part.variance / count
    return Moments(mean, spread)


def mix_stacked(parts: Moments) -> Moments:
    """The same for means and variances that are all at hand."""
    mean = parts.mean.mean(0)
    if parts.spread is None:
        return Moments(mean)
    gaps = parts.mean - mean
    return Moments(mean, torch.addcmul(parts.spread, gaps, gaps).mean(0))


def normal_quantile(parts: Moments, level: float | Tensor, weights: Tensor | None = None) -> Tensor:
    """Of a mixture of normals. ``weights`` is a column of their probabilities, which by default are equal.

    A tensor of levels broadcasts with one member's moments.
    """

    def average(values: Tensor) -> Tensor:
        return values.mean(0) if weights is None else (weights * values).sum(0)

    means, stds = parts.mean, parts.std
    own = means + stds * torch.special.ndtri(torch.as_tensor(level, dtype=means.dtype, device=means.device))
    if len(own) == 1:
        return own[0]
    low, high = own.detach().aminmax(dim=0)

    def newton_step(at: Tensor) -> Tensor:
        z = (at - means) / stds
        density = average((-0.5 * z * z).clamp_min(_LEAST_LOG).exp() / stds).detach() / math.sqrt(2 * math.pi)
        return (level - average(torch.special.ndtr(z))) / density.clamp_min(1e-150)

    with torch.no_grad():
        root, close = average(own), _CLOSE * stds.amin(0)
        for _ in range(_NEWTON_STEPS):
            root = (root + (step := newton_step(root))).clamp(low, high)
            if (settled := step.abs() <= close).all():
                break
        else:  # Newton's method can leap to and fro between members that are far apart.
            below, above = low, high
            for _ in range(_BISECTIONS):
                middle = (below + above) / 2
                under = average(torch.special.ndtr((middle - means) / stds)) < level
                below, above = torch.where(under, middle, below), torch.where(under, above, middle)
            root, low, high = (new.where(~settled, old) for new, old in [(below, root), (below, low), (above, high)])
    # A last Newton step polishes the root, and carries its derivative.
    step = newton_step(root)
    return root + step.detach().clamp(low - root, high - root) + (step - step.detach())
