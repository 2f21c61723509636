"""What the Poisson and the negative binomial share: both are Poisson counts at a rate proportional to exp(f).

For any such count, P(y ≤ k | f) falls with f at the rate (k + 1) P(y = k + 1 | f). So its average over a normal f of
mean m and standard deviation s is, by parts, ∫ (k + 1) P(k + 1 | u) Φ((u - m) / s) du. That needs no incomplete gamma
or beta function, and takes the same few nodes for counts of any size. The same nodes give P(y = k + 1), which is the
slope that a search for a quantile needs.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from gpframe import linalg
from gpframe.errors import InputError
from gpframe.likelihoods.base import Likelihood
from gpframe.moments import Moments

# An integral has this many nodes, which give a probability to about 1e-6.
_NODES = 48
# Integrals reach this many decay lengths into an exponential tail, which leaves out 1e-7 of it.
_TAIL = 16.0
# They reach this many standard deviations into a normal tail, which leaves out 1e-9.
_NORMAL_TAIL = 6.0
# A latent standard deviation is at least this share of the likelihood's width. The error is the square of that.
_LEAST_SPREAD = 1e-4
# Beyond this count the log density loses its digits. Poisson noise is negligible there, so only k / exp(f) matters.
_LARGEST_COUNT = 1e9
# No quantile is above the exponential of this, which is 1e150.
_LARGEST_LOG = 345.0
# The Poisson distribution is treated as a negative binomial of this dispersion, which no such count can tell from zero.
_LEAST_DISPERSION = 1e-17
# Beyond this argument log Γ is Stirling's formula to within 1e-7, and their difference would be mostly rounding.
_STIRLING_FROM = 1e6
# A search takes this many Newton steps, of which one or two are usual. After that it bisects.
_NEWTON_STEPS = 8
# A Newton step of under this many standard deviations is the last. Its error is the square of that, and so is less
# than the integral's.
_LAST_STEP = 1e-3
# No step changes the log of a count by more than this.
_LONGEST_STEP = 5.0
# A bisection ends when its bracket is one count wide, or this share of the count.
_RELATIVE_WIDTH = 1e-10
# Quantiles are found for this many nodes times rows at once, which stay in the processor's cache.
_NUMBERS = 2**16
# A log density is raised to this, since exp is slow where it underflows.
_LEAST_LOG = -300.0
# Newton's method takes at most this many steps to the peak of an integrand. Under ten are usual.
_PEAK_STEPS = 60


def check(y: Tensor, name: str) -> None:
    if (bad := (y < 0) | (y != y.round())).any():
        row = int(bad.nonzero()[0])
        raise InputError(
            f"y has {y[row]:g} in row {row}, but {name} counts must be whole numbers, neither negative nor "
            "fractional. For rates, pass the counts as y and their denominators as exposure. For other values use "
            "likelihood='gaussian'"
        )


def moments(latent: Moments, dispersion: Tensor | float) -> Moments:
    """Of a count whose variance, given its mean μ = exp(f), is μ + dispersion · μ²."""
    joint = latent.variance.ndim > latent.mean.ndim
    variance = latent.variance.diagonal() if joint else latent.variance
    rate = torch.exp(latent.mean + variance / 2)
    spread = latent.variance.expm1() * (torch.outer(rate, rate) if joint else rate * rate)
    extra = dispersion * rate * rate * variance.exp() if dispersion else 0.0
    return Moments(rate, spread).plus_variance(rate + extra)


def _nodes(below: Tensor, above: Tensor, scale: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The trapezoid rule from -below to above, on a new first axis. Nodes are densest within ``scale`` of zero."""
    first = (below / scale).asinh()
    step = ((above / scale).asinh() + first) / count
    places = torch.arange(0.5, count, dtype=step.dtype, device=step.device).view(-1, *[1] * step.ndim)
    growth = (places * step).sub_(first).exp_().mul_(scale / 2)
    shrinkage = (scale * scale / 4) / growth
    return growth - shrinkage, growth.add_(shrinkage).mul_(step)


def probabilities(dispersion: Tensor, k: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """P(y ≤ k) and P(y = k + 1) for whole k ≥ 0, averaged over a normal f. The dispersion must be positive."""
    following = k + 1
    n, r = following.clamp_max(_LARGEST_COUNT), dispersion.reciprocal()
    # n P(n | u) is a density in v = u - log n, which peaks at v = 0 with a curvature of one over width².
    squared_width, odds, total = n.reciprocal() + dispersion, n * dispersion, n + r
    width, gap = squared_width.sqrt(), mean - following.log()
    std = std.maximum(_LEAST_SPREAD * width.clamp_max(1))
    # Of the probability and its complement, the one that is integrated lies on the far side of m from the peak. Its
    # integrand is then a single bump, near the precision-weighted mean of the two.
    side, share = width.new_ones(()).copysign(gap), (std / std.hypot(width)).square()
    outward = _TAIL * squared_width.maximum(width)  # A wide peak has a tail whose decay length is its width squared.
    away, weights = _nodes((_NORMAL_TAIL * std).minimum(outward), outward, (share.sqrt() * width).clamp_max(1), _NODES)
    centre = share * gap
    v = torch.addcmul(gap - centre, side, away)
    of_total, of_n, of_r = _beyond_stirling(torch.stack(torch.broadcast_tensors(total, n, r)))
    height = torch.addcmul(of_total - of_n - of_r - width.log(), total, odds.log1p())
    logs = torch.addcmul(height, n, v).addcmul_(total, softplus(v + odds.log(), threshold=40), value=-1)
    weights *= logs.clamp_min_(_LEAST_LOG).exp_()
    z = away.sub_(centre.abs()).div_(-math.sqrt(2) * std)
    tail = z.erfc().mul_(weights).sum(0) / 2
    slope = z.mul_(-z).clamp_min_(_LEAST_LOG).exp_().mul_(weights).sum(0) / (math.sqrt(2 * math.pi) * std * following)
    return torch.where(side > 0, tail, 1 - tail), slope


def _beyond_stirling(x: Tensor) -> Tensor:
    """log Γ(x) less (x - ½) log x - x, which tends to ½ log 2π."""
    x = x.clamp_max(_STIRLING_FROM)
    return x.lgamma() - (x - 0.5).xlogy(x) + x


def log_predictive(likelihood: Likelihood, y: Tensor, latent: Moments) -> Tensor:
    """The log probability of y, averaged over a normal f by nodes around the integrand's own peak."""
    with torch.no_grad():
        mean, variance = latent.mean, latent.std**2
        # The integrand is log-concave, and peaks between the normal's mean and the likelihood's own peak.
        f = torch.where(y > 0, y.log(), mean.clamp_max(0))
        for _ in range(_PEAK_STEPS):
            local = likelihood.expansion(y, f)
            shrinkage = 1 / (1 + variance * local.curvature)
            step = (variance * local.slope + mean - f) * shrinkage
            f = f + step.sign() * step.abs().log1p()  # A whole step could overshoot far up the exponential.
            if (step**2 <= 1e-4 * variance * shrinkage + 1e-24).all():
                break
        std, reach = latent.std, torch.full_like(f, _NORMAL_TAIL + 1)
        z, weights = _nodes(reach, reach, shrinkage.sqrt().minimum(1 / std), 2 * _NODES)
        z = z + ((f - mean) / std).masked_fill(variance < 1e-20, 0)
    each = likelihood.log_prob(y, latent.mean + z * latent.std) + weights.log() - 0.5 * z * z
    return each.logsumexp(0) - 0.5 * math.log(2 * math.pi)


def quantiles(dispersions: Tensor, latent: Moments, levels: Sequence[float]) -> Tensor:
    """The quantiles of an equal mixture, one row for each level. Members lie along the first axis of each tensor."""
    found = latent.mean.new_empty(len(levels), latent.mean.shape[1])
    with torch.inference_mode():  # On a few rows, autograd's records would take a fifth of the time.
        dispersions, stds = dispersions.clamp_min(_LEAST_DISPERSION)[:, None], latent.std
        for rows in linalg.spans(found.shape[1], max(_NUMBERS // (_NODES * len(levels) * len(stds)), 1)):
            wanted = stds.new_tensor(levels).repeat_interleave(rows.stop - rows.start)
            mean, std = (torch.cat([values[:, rows]] * len(levels), 1) for values in (latent.mean, stds))
            found[:, rows] = _search(dispersions, mean, std, wanted).view(len(levels), -1)
    return found.abs_()  # Rounding up can give a negative zero.


def _guess(dispersions: Tensor, mean: Tensor, std: Tensor, z: Tensor) -> Tensor:
    """Of log(k + 1) at the normal quantile z, by Cornish and Fisher's expansion for the log of a gamma variable."""
    counted = mean.sigmoid()  # The mean count over one more than itself.
    relative = (counted * (1 - counted * (1 - dispersions))).clamp_max(1)  # The relative variance of y + 1 given f.
    squared = relative * relative
    variance = (counted * std).square() + relative + squared / 2 + 1e-300
    each = softplus(mean) - relative / 2 + z * variance.sqrt() - squared / variance * ((z * z - 1) / 6)
    return each.mean(0)


def _search(dispersions: Tensor, mean: Tensor, std: Tensor, wanted: Tensor) -> Tensor:
    """For each column, the least whole k ≥ 0 whose probability reaches the wanted one.

    The normal quantile of that probability is nearly straight in log(k + 1), so Newton's method soon finds it.
    """
    found, rows = torch.empty_like(wanted), torch.arange(len(wanted), device=wanted.device)
    low, high = torch.full_like(wanted, -1), torch.full_like(wanted, math.exp(_LARGEST_LOG))
    z = torch.special.ndtri(wanted)
    aim = _guess(dispersions, mean, std, z).expm1() - 0.5
    for steps in itertools.count():
        k = aim.nan_to_num(0).floor().minimum(high - 2).maximum(low + 1)
        up_to, following = (part.mean(0) for part in probabilities(dispersions, k, mean, std))
        reached = up_to >= wanted
        next_reached = up_to + following >= wanted
        low, high = torch.where(reached, low, k + ~next_reached), torch.where(next_reached, k + ~reached, high)
        at = torch.special.ndtri(up_to.add(following, alpha=0.5).clamp(1e-15, 1 - 1e-15))
        error, middle = z - at, k + 1.5
        move = error * (-0.5 * at * at).exp() / (math.sqrt(2 * math.pi) * middle * following)
        aim = middle * move.clamp(-_LONGEST_STEP, _LONGEST_STEP).exp() - 1
        # Where the probabilities are level, a small error does not make a small step.
        close = error.abs().maximum(move.abs()) < _LAST_STEP
        found[rows] = torch.where(close, aim.ceil().maximum(low + 1).minimum(high), high)
        open_ = (~close & (high - low > (_RELATIVE_WIDTH * high).clamp_min(1))).nonzero()[:, 0]
        if not len(open_):
            break
        if steps >= _NEWTON_STEPS:
            aim = ((low + 2) * high).sqrt() - 1
        if len(open_) < len(rows):
            rows, low, high, aim, wanted, z = (v[open_] for v in (rows, low, high, aim, wanted, z))
            mean, std = mean[:, open_], std[:, open_]
    return found
