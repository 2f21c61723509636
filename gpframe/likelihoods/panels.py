"""A prediction's quantiles from the log density alone, which is tabulated once for many rows.

The table is over an even grid of f and over panels of y. A row's predictive density is then a matrix product with its
normal weights. Within a panel its distribution function is the polynomial whose slopes, or whose steps between whole
numbers, are that density at a few nodes. A row counts as solved only if those polynomials have converged and its
probabilities add to 1.

Edges and nodes are in y itself if it is discrete, and otherwise in its support mapped onto the real line.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from gpframe.likelihoods import distributions
from gpframe.moments import Moments

if TYPE_CHECKING:
    from gpframe.likelihoods.base import Likelihood

# The error that is allowed in a probability.
_TOLERANCE = 2e-6
# It is also at most this share of the smallest tail that is asked for.
_TAIL_TOLERANCE = 1e-3
# A polynomial's last coefficient can understate its error. It is held to this share of the tolerance in a row whose
# probabilities do not add up.
_STRICTER = 0.01
# A panel has this many nodes, which meet the tolerance on two standard deviations of a normal.
_NODES = 10
# They lie at Chebyshev's points, as shares of the panel.
_PLACES = (1 - np.cos(np.pi * (np.arange(_NODES) + 0.5) / _NODES)) / 2
# A quantile is bracketed by one of this many steps through its panel, and then through that step, and is interpolated.
_STEPS, _ZOOMS = 16, 2
# A slope is a central difference over this share of a panel, where rounding and curvature err alike.
_DIFFERENCE = 1e-5
# The grid reaches this many latent standard deviations from each mean, which leaves out 4e-8.
_REACH = 5.5
# Its spacing, in widths of the narrowest integrand. The trapezoid rule then errs by far less than the tolerance.
_SPACING = 0.9
# Draws at this many values of f show the likelihood's width, and where the panels are needed.
_PROBES = 96
# Those values lie within this many latent standard deviations of a mean.
_PROBE_REACH = 4.0
# Rows are split into groups whose grids have at most this many points, since each row pays for all of them.
_SHARED_GRID = 200
# Rows that splitting would not help may have this many.
_LARGEST_GRID = 4096
# A group has at most this many rows, so that its densities stay in the processor's cache.
_GROUP_ROWS = 1024
# Beyond the draws lie panels that end this many widths of the outermost ones away.
_TAILS = np.array([1.0, 3.0, 8.0, 24.0])
# Panels are split and tails are lengthened at most this many times.
_MOST_ROUNDS = 8


def quantiles(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float]) -> Tensor:
    """Of an equal mixture, one row for each level. They are NaN where the density is too rough or too narrow."""
    means, stds = latent.mean.detach(), latent.std.detach()
    found = means.new_full((len(levels), means.shape[1]), math.nan)
    waiting = list(means[0].argsort().split(_GROUP_ROWS)) if means.numel() else []
    with distributions.validation(False), torch.inference_mode():
        while waiting:
            rows = waiting.pop()
            mean, std = means[:, rows], stds[:, rows]
            if (survey := _Survey.of(members, mean, std)) is None:
                continue
            if max(survey.counts) > _SHARED_GRID and (halves := _halves(mean[0], std[0])):
                waiting += [rows[half] for half in halves]
            elif max(survey.counts) <= _LARGEST_GRID:
                found[:, rows] = _solve(members, mean, std, survey, levels)
    return found


def _halves(mean: Tensor, std: Tensor) -> list[Tensor]:
    """Two sets of rows that each need a smaller grid, or none if the rows are alike."""
    (least, most), (low, high) = std.aminmax(), mean.aminmax()
    by_mean, by_std = 1 + (high - low) / (2 * _REACH * most), most / least
    if max(by_mean, by_std) < 2:
        return []
    lower = mean <= (low + high) / 2 if by_mean > by_std else std <= least * by_std.sqrt()
    return [lower, ~lower] if not lower.all() else []


@dataclass(frozen=True)
class _Axis:
    """The support of y. ``transform`` maps the real line onto it, and is None for whole numbers."""

    low: float
    high: float
    transform: Transform | None

    @classmethod
    def of(cls, distribution: Distribution, like: Tensor) -> _Axis | None:
        """None if the support moves with f."""
        ends = torch.stack(torch.broadcast_tensors(*distributions.bounds(distribution, like))).reshape(2, -1)
        if ends.shape[1] > 1 and (ends != ends[:, :1]).any():
            return None
        (low, high), support = ends[:, 0].tolist(), distributions.support(distribution)
        if support.is_discrete:
            return cls(low, high, None)
        if math.isfinite(high):  # Its own bounds may have the batch's shape.
            bounded = torch.distributions.constraints
            support = bounded.interval(low, high) if math.isfinite(low) else bounded.less_than(high)
        elif math.isfinite(low):
            support = torch.distributions.constraints.greater_than(low)
        return cls(low, high, biject_to(support))

    def tidy(self, edges: np.ndarray) -> np.ndarray:
        """In order. A panel of whole numbers starts at its edge, and holds the nodes' number times a power of 2.

        Few sizes then occur, and the rule of each is worked out once.
        """
        if self.transform is not None:
            return np.unique(edges)
        first, *others, last = np.sort(edges).clip(self.low, self.high + 1).tolist()
        found = [float(math.floor(first))]
        for edge in (*others, last):
            if edge > found[-1]:
                power = math.log2((edge - found[-1]) / _NODES)
                found.append(found[-1] + _NODES * 2.0 ** max(math.ceil(power) if edge == last else round(power), 0))
        return np.array(found)

    def nodes(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each panel's nodes, and the matrix that turns their densities into its polynomial's coefficients."""
        widths = np.diff(edges)[:, None]
        if self.transform is not None:
            return edges[:-1, None] + _PLACES * widths, _rule(None)[1] * widths[..., None]
        offsets, matrices = map(np.array, zip(*map(_rule, widths[:, 0].tolist()), strict=True))
        return edges[:-1, None] + offsets, matrices * widths[..., None]

    def densities(self, member: Likelihood, nodes: Tensor, f: Tensor) -> Tensor:
        """With a row for each f."""
        if self.transform is None:
            logs = member.log_prob(nodes.clamp_max(self.high), f[:, None]).masked_fill(nodes > self.high, -math.inf)
        else:
            y = self.transform(nodes)
            logs = member.log_prob(y, f[:, None]) + self.transform.log_abs_det_jacobian(nodes, y)
        return _exp(logs.nan_to_num(-math.inf, -math.inf))


def _exp(logs: Tensor) -> Tensor:
    """In place, and clear of subnormal numbers and their products, which are slow."""
    return logs.clamp_min_(-300).exp_()


@functools.lru_cache(1024)
def _rule(count: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of a panel of this many whole numbers, or of a real one, and the inverse of the basis's slopes there.

    The basis is Chebyshev's polynomials from the first degree on, over a panel of width 1.
    """
    nodes, centres, step = _PLACES, _PLACES, _DIFFERENCE
    if count is not None:
        nodes = np.arange(_NODES) + np.round(_PLACES * (count - _NODES))
        centres, step = (nodes + 0.5) / count, max(1 / count, _DIFFERENCE)
    angles = np.arccos(np.clip([2 * centres - 1 + step, 2 * centres - 1 - step], -1, 1))
    after, before = np.cos(angles[..., None] * np.arange(1, _NODES + 1))
    return nodes, np.linalg.inv((after - before) / step)


@dataclass(frozen=True)
class _Survey:
    """For a group of rows: the ends and the number of points of each member's grid, and the first edges."""

    axis: _Axis
    ends: list[list[float]]
    counts: list[float]
    edges: np.ndarray

    @classmethod
    def of(cls, members: Sequence[Likelihood], mean: Tensor, std: Tensor) -> _Survey | None:
        reaches = mean.new_tensor([[-_REACH, -_PROBE_REACH], [_REACH, _PROBE_REACH]])
        lows, highs = torch.addcmul(mean, reaches[..., None, None], std)
        (low, first), (high, last), least = (t.cpu().numpy() for t in (lows.amin(2), highs.amax(2), std.amin(1)))
        if not (np.isfinite(span := last.max() - first.min()) and span > 0):
            return None
        f = torch.linspace(first.min(), last.max(), _PROBES, dtype=mean.dtype, device=mean.device)
        if (axis := _Axis.of(distribution := members[0].at(f), f)) is None:
            return None
        try:
            y, step = distributions.draw(distribution, (), 0, f), 1e-3 * span
        except RuntimeError:  # A sampler may refuse a rate that has overflowed.
            return None
        around = f + f.new_tensor([[-step], [0.0], [step]])
        logs = torch.stack([member.log_prob(y, around) for member in members])
        curvature = logs.diff(2, 1).abs().amax((1, 2)).cpu().numpy() / step**2
        draws = np.sort((y if axis.transform is None else axis.transform.inv(y)).cpu().numpy())
        if not (np.isfinite(curvature).all() and np.isfinite(draws).all()):
            return None
        counts = np.ceil((high - low) * np.sqrt(least**-2.0 + curvature) / _SPACING) + 1
        # The narrowest prediction has about this standard deviation in f, and the draws span a few more of them.
        width = math.sqrt(least.min() ** 2 + 1 / max(curvature.max(), 1e-300))
        panels = min(math.ceil(span / width / 2) + 3, _PROBES)
        inner = np.interp(np.linspace(0, _PROBES - 1, panels + 1), np.arange(_PROBES), draws)
        outermost = inner[2] - inner[0], inner[-1] - inner[-3]
        below, above = ((gap / 2 + (axis.transform is None)) * _TAILS for gap in outermost)
        edges = np.concatenate([inner[0] - below, inner, inner[-1] + above])
        return cls(axis, np.column_stack([low, high]).tolist(), counts.tolist(), axis.tidy(edges))


def _solve(
    members: Sequence[Likelihood], mean: Tensor, std: Tensor, survey: _Survey, levels: Sequence[float]
) -> Tensor:
    axis, edges = survey.axis, survey.edges
    tolerance = min(_TOLERANCE, _TAIL_TOLERANCE * min(*levels, *(1 - level for level in levels)))
    for rounds_left in reversed(range(_MOST_ROUNDS if len(edges) > 1 else 0)):
        nodes, to_coefficients = map(mean.new_tensor, axis.nodes(edges))
        density = mean.new_zeros(mean.shape[1], nodes.numel())
        for member, centre, spread, ends, count in zip(members, mean, std, survey.ends, survey.counts, strict=True):
            f = torch.linspace(ends[0], ends[1], int(count), dtype=mean.dtype, device=mean.device)
            weights = _exp((f - centre[:, None]).div_(spread[:, None]).square_().mul_(-0.5))
            weights /= weights.sum(1, keepdim=True)
            density.addmm_(weights, axis.densities(member, nodes.flatten(), f), alpha=1 / len(members))
        coefficients = density.view(-1, *nodes.shape).transpose(0, 1) @ to_coefficients.mT
        masses = 2 * coefficients[..., ::2].sum(2)  # The odd degrees rise by 2 across a panel, and the even by 0.
        short = ~((masses.sum(0) - 1).abs() <= tolerance)
        rough = coefficients[..., -1].abs() > torch.where(short, _STRICTER * tolerance, tolerance)
        if axis.transform is None:  # Where every whole number is a node, nothing is interpolated.
            rough &= torch.as_tensor(edges[1:, None] - edges[:-1, None] > _NODES, device=mean.device)
        unsolved = rough.any(0) | short
        if not unsolved.any():
            return _invert(axis, edges, coefficients, masses, levels)
        if not rounds_left:
            return _invert(axis, edges, coefficients, masses, levels).masked_fill(unsolved, math.nan)
        middles = ((edges[1:] + edges[:-1]) / 2)[rough.any(1).cpu().numpy()]
        longer = [edges[0] - (edges[1] - edges[0]) * _TAILS, edges[-1] + (edges[-1] - edges[-2]) * _TAILS]
        edges = axis.tidy(np.concatenate([edges, middles, *(longer if short.any() else [])]))
    return mean.new_full((len(levels), mean.shape[1]), math.nan)


def _invert(axis: _Axis, edges: np.ndarray, coefficients: Tensor, masses: Tensor, levels: Sequence[float]) -> Tensor:
    """The quantiles, one row for each level. ``coefficients`` and ``masses`` are by panel and then by row."""
    wanted, up_to = masses.new_tensor(levels)[:, None, None], masses.cumsum(0)
    panel = (up_to[:-1] < wanted).sum(1)
    rows, places = torch.arange(masses.shape[1], device=masses.device), masses.new_tensor(edges)
    own, start, end = coefficients[panel, rows, :, None], places[panel, None], places[panel + 1, None]
    level = up_to[panel, rows, None] - own.sum(2)  # Every polynomial of the basis is 1 at the panel's end.
    degrees, steps = masses.new_tensor(np.arange(1, _NODES + 1)), masses.new_tensor(np.arange(_STEPS + 1) / _STEPS)
    left, right, half = start, end, (end - start) / 2
    for _ in range(_ZOOMS):
        points = left.lerp(right, steps).round() if axis.transform is None else left.lerp(right, steps)
        angles = ((points - start) / half - 1).clamp_(-1, 1).acos_()
        below = level + ((angles[..., None] * degrees).cos_() @ own)[..., 0]
        step = (below[..., 1:-1] < wanted).sum(2, keepdim=True)
        left, right = points.gather(2, step := torch.cat([step, step + 1], 2)).chunk(2, 2)
    # The normal quantile of a distribution function is nearly straight, and so is the better one to interpolate.
    first, last = torch.special.ndtri(below.gather(2, step).clamp(1e-15, 1 - 1e-15)).chunk(2, 2)
    y = left.lerp(right, ((torch.special.ndtri(wanted) - first) / (last - first)).nan_to_num(1).clamp(0, 1))
    if axis.transform is None:
        return (y.ceil() - 1).maximum(left).clamp(axis.low, axis.high)[..., 0]
    return axis.transform(y[..., 0])
