"""The distribution of a new observation: the likelihood averaged over a normal latent value, by quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.likelihoods import distributions, panels
from gpframe.moments import Moments

if TYPE_CHECKING:
    from gpframe.likelihoods.base import Likelihood

# The trapezoid rule over a standard normal is very accurate for smooth integrands. It has this many nodes.
_NODES = 201
# They reach this many standard deviations, which is enough for the variance of exp(f) while f's own is under 4.
_REACH = 8.0
# Moments are found for this many rows at once, so that numerical integrals at each node fit in memory.
_MOMENT_ROWS = 64
# A covariance is a power series in the latent correlation. Even a steep sigmoid needs only this many terms.
_SERIES_TERMS = 40
# A quantile's nodes reach this many standard deviations, which leaves out a probability of 6e-7.
_QUANTILE_REACH = 5.0
# A mixture's members share at most this many nodes, so a quantile is at worst 0.01 latent standard deviations off.
_MOST_NODES = 512
# Each member has at least this many. The members' nodes are staggered, so their errors cancel.
_FEWEST_NODES = 6
# Quantiles are found for this many nodes times rows at once, each of which may need a table.
_QUANTILE_NUMBERS = 2**23 // distributions.TABLE_POINTS


def nodes(like: Tensor) -> tuple[Tensor, Tensor]:
    """A column of standard normal nodes, and the logs of their weights."""
    z = torch.linspace(-_REACH, _REACH, _NODES, dtype=like.dtype, device=like.device)[:, None]
    return z, (-0.5 * z * z).log_softmax(0)


def moments(likelihood: Likelihood, latent: Moments) -> Moments:
    """By the laws of total expectation and total variance."""
    joint = latent.variance.ndim > latent.mean.ndim
    std = Moments(latent.mean, latent.variance.diagonal() if joint else latent.variance).std
    z, log_weights = nodes(std)
    weights, means, variances, series = log_weights.exp(), [], [], []
    for rows in linalg.spans(max(len(std), 1), _MOMENT_ROWS):
        f = latent.mean[rows] + z * std[rows]
        mean, variance = distributions.moments_of(likelihood.at(f), f)
        means.append((weights * mean).sum(0))
        variances.append((weights * (variance + (mean - means[-1]) ** 2)).sum(0))
        if joint:
            series.append((hermite(z) * weights).mT @ (mean - means[-1]))
    if not joint:
        return Moments(torch.cat(means), torch.cat(variances))
    covariance = covariance_from_series(latent.variance, torch.cat(series, 1))
    return Moments(torch.cat(means), covariance.diagonal_scatter(torch.cat(variances)))


def covariance_from_series(latent: Tensor, series: Tensor) -> Tensor:
    """Mehler's formula: the covariance is Σ aₖ bₖ ρᵏ, where a and b are two rows' Hermite coefficients."""
    std = Moments(latent[0], latent.diagonal()).std
    correlation = (latent / std / std[:, None]).clamp(-1, 1)
    covariance = torch.zeros_like(correlation)
    for coefficients in series.flip(0):
        covariance = (covariance + torch.outer(coefficients, coefficients)) * correlation
    return covariance


def hermite(z: Tensor) -> Tensor:
    """The orthonormal Hermite polynomials from the first degree on, one in each column."""
    found = [torch.ones_like(z), z]
    for k in range(1, _SERIES_TERMS):
        found.append((z * found[-1] - math.sqrt(k) * found[-2]) / math.sqrt(k + 1))
    return torch.cat(found[1:], 1)


def quantiles(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float]) -> Tensor:
    """The quantiles of an equal mixture, one row for each level. Members lie along the first axis of ``latent``."""
    if torch.is_grad_enabled() and (latent.mean.requires_grad or latent.variance.requires_grad):
        return _by_bisection(members, latent, levels)
    found = panels.quantiles(members, latent, levels)
    if (left := found[0].isnan()).any():
        found[:, left] = _by_bisection(members, Moments(latent.mean[:, left], latent.variance[:, left]), levels)
    return found


def _by_bisection(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float]) -> Tensor:
    """The same from each row's own distribution functions. It is slower, but differentiable, and allows for jumps."""
    with torch.no_grad():
        needed = _nodes_needed(members[0], latent.mean[0], latent.std[0])
    counts = needed.clamp_max(max(_MOST_NODES // len(members), _FEWEST_NODES))
    found = latent.mean.new_empty(len(levels), len(counts))
    # Rows whose counts are within a factor of two are worked on together.
    for size in (sizes := counts.log2().ceil()).unique():
        alike = (sizes == size).nonzero()[:, 0]
        count = int(counts[alike].max())
        for rows in alike.split(max(_QUANTILE_NUMBERS // (count * len(members)), 1)):
            found[:, rows] = _quantiles(members, Moments(latent.mean[:, rows], latent.variance[:, rows]), levels, count)
    return found


def _nodes_needed(likelihood: Likelihood, mean: Tensor, std: Tensor) -> Tensor:
    """Nodes must lie closer together than both the latent standard deviation and the likelihood's width in f."""
    y, step = distributions.draw(likelihood.at(mean), (8,), 0, mean), 1 / 8
    low, middle, high = (likelihood.log_prob(y, mean + side * step * std) for side in (-1, 0, 1))
    squared_ratio = ((2 * middle - low - high).abs().mean(0) / step**2).nan_to_num(math.inf)
    return (3 * _QUANTILE_REACH * (1 + squared_ratio).sqrt()).ceil()


def _quantiles(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float], count: int) -> Tensor:
    total, std = count * len(members), latent.std
    z = (torch.arange(total, dtype=std.dtype, device=std.device) + 0.5) / total
    z = (_QUANTILE_REACH * (2 * z - 1)).reshape(count, -1, 1)
    weights = (-0.5 * z * z).flatten().softmax(0).reshape(z.shape)
    f, wanted = (latent.mean + z * std).detach(), std.new_tensor(levels)[:, None]
    with torch.no_grad():
        functions = [member.cdf(f[:, index]) for index, member in enumerate(members)]

        def each(y: Tensor) -> Tensor:
            return torch.stack([cdf(y[:, None]) for cdf in functions], 2)

        discrete = members[0].is_discrete(f)
        y = _bisect(lambda y: (weights * each(y)).sum((1, 2)) < wanted, wanted.expand(-1, std.shape[1]), discrete)
    if discrete or not (latent.mean.requires_grad or std.requires_grad):
        return y
    # The implicit derivative. With the nodes held still, only their weights depend on the latent moments.
    log_weights = -0.5 * ((f - latent.mean) / std) ** 2 - std.log()
    change = (weights * (log_weights - log_weights.detach()) * (each(y) - wanted[..., None, None])).sum((1, 2))
    density = torch.stack([member.log_prob(y[:, None], f[:, i]).exp() for i, member in enumerate(members)], 2)
    return y - change / (weights * density.nan_to_num()).sum((1, 2)).clamp_min(1e-150)


def _bisect(is_under: Callable[[Tensor], Tensor], like: Tensor, discrete: bool) -> Tensor:
    """The least y that is not under the root.

    Doubles are ordered as their bits are. Halving the range of those needs no bracket, and takes 63 steps at any scale.
    """

    def number(bits: Tensor) -> Tensor:
        y = bits.abs().view(torch.float64) * bits.sign()
        return y.floor() if discrete else y

    high = torch.full_like(like, 1e150).view(torch.int64)
    low = -high
    for _ in range(63):
        middle = low // 2 + (high + 1) // 2  # Their sum could overflow.
        under = is_under(number(middle))
        low, high = torch.where(under, middle, low), torch.where(under, high, middle)
        if discrete and (number(high) - number(low) <= 1).all():
            break
    return number(high)
