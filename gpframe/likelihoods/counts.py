"""What the Poisson and the negative binomial share: both are Poisson counts at a rate proportional to exp(f).

For any such count, P(y ≤ k | f) falls with f at the rate (k + 1) P(y = k + 1 | f). So its average over a normal f of
mean m and standard deviation s is, by parts, ∫ (k + 1) P(k + 1 | u) Φ((u - m) / s) du. That needs no incomplete gamma
or beta function, and takes the same few nodes for counts of any size.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import InputError
from gpframe.likelihoods.base import Likelihood
from gpframe.moments import Moments

# An integral has this many nodes, which give a probability to about 1e-6.
_NODES = 48
# A mixture's members share this many. Their nodes are staggered, so their errors cancel.
_SHARED_NODES = 512
# Each member has at least this many, which alone give a probability to about 1e-3.
_FEWEST_NODES = 14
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
# A search takes this many secant steps, of which three to six are usual. After that it bisects.
_SECANT_STEPS = 12
# A search ends when its bracket is one count wide, or this share of the count.
_RELATIVE_WIDTH = 1e-10
# Quantiles are found for this many nodes times rows at once, which stay in the processor's cache.
_NUMBERS = 2**18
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


def _nodes(below: Tensor, above: Tensor, scale: Tensor, count: int, stagger: float = 0.5) -> tuple[Tensor, Tensor]:
    """The trapezoid rule from -below to above, on a new first axis. Nodes are densest within ``scale`` of zero."""
    first = -(below / scale).asinh()
    step = ((above / scale).asinh() - first) / count
    places = torch.arange(count, dtype=step.dtype, device=step.device) + stagger
    growth = (first + step * places.reshape(-1, *[1] * step.ndim)).exp()
    shrinkage = 1 / growth
    return scale / 2 * (growth - shrinkage), scale * step / 2 * (growth + shrinkage)


def cdf(likelihood: Likelihood, k: Tensor, latent: Moments, count: int = _NODES, stagger: float = 0.5) -> Tensor:
    """P(y ≤ k) for whole k ≥ 0, averaged over a normal f."""
    following = (k + 1).clamp_max(_LARGEST_COUNT)
    peak = following.log()  # Of P(k + 1 | u), whose width in u follows from its curvature there.
    width = likelihood.expansion(following, peak).curvature.rsqrt()
    gap, std = latent.mean - (k + 1).log(), latent.std.maximum(_LEAST_SPREAD * width.clamp_max(1))
    # Of the probability and its complement, the one that is integrated lies on the far side of m from the peak. Its
    # integrand is then a single bump, near the precision-weighted mean of the two.
    side, share = torch.where(gap > 0, 1.0, -1.0), std**2 / (std**2 + width**2)
    outward = _TAIL * width * width.clamp_min(1)  # A wide peak has a tail whose decay length is its width squared.
    inward = (_NORMAL_TAIL * std).minimum(outward)
    away, weights = _nodes(inward, outward, (share.sqrt() * width).clamp_max(1), count, stagger)
    density = likelihood.log_prob(following, peak + (1 - share) * gap + side * away).exp()
    tail = following * (weights * density * torch.special.ndtr((away - share * gap.abs()) / std)).sum(0)
    return torch.where(gap > 0, tail, 1 - tail)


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


@torch.no_grad()
def quantiles(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float]) -> Tensor:
    """The quantiles of an equal mixture, one row for each level. Members lie along the first axis of ``latent``."""
    count = min(max(_SHARED_NODES // len(members), _FEWEST_NODES), _NODES)
    found = latent.mean.new_empty(len(levels), latent.mean.shape[1])
    for rows in linalg.spans(found.shape[1], max(_NUMBERS // (count * len(levels)), 1)):
        found[:, rows] = _quantiles(members, Moments(latent.mean[:, rows], latent.variance[:, rows]), levels, count)
    return found.abs()  # Rounding up can give a negative zero.


def _quantiles(members: Sequence[Likelihood], latent: Moments, levels: Sequence[float], count: int) -> Tensor:
    wanted = latent.mean.new_tensor(levels).repeat_interleave(latent.mean.shape[1])
    means, variances = latent.mean.repeat(1, len(levels)), latent.variance.repeat(1, len(levels))

    def mixture(k: Tensor, rows: Tensor) -> Tensor:
        total = torch.zeros_like(k)
        for index, member in enumerate(members):
            own = Moments(means[index, rows], variances[index, rows])
            total += cdf(member, k, own, count, (index + 0.5) / len(members))
        return total / len(members)

    # The first guess treats log(y + 1) as normal.
    centre = means.mean(0).clamp_max(_LARGEST_LOG)
    typical = centre.exp().clamp_max(_LARGEST_COUNT) + 1
    spread = variances.mean(0) + means.var(0, correction=0) + 1 / members[0].expansion(typical, typical.log()).curvature
    return _search(mixture, wanted, centre, spread.sqrt()).reshape(len(levels), -1)


def _search(below: Callable[[Tensor, Tensor], Tensor], wanted: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    """The least whole k ≥ 0 whose probability ``below(k, rows)`` reaches the wanted one.

    The normal quantile of that probability is nearly straight in x = log(k + 1), so secant steps soon find it.
    """
    found, rows = torch.empty_like(wanted), torch.arange(len(wanted), device=wanted.device)
    low, high = torch.full_like(wanted, -1), torch.full_like(wanted, math.exp(_LARGEST_LOG))
    x, error, steps = centre, -torch.special.ndtri(wanted), 0
    while len(rows):
        middle = ((low + 1.5).log() + (high + 0.5).log()) / 2
        aim = (x - error * spread).clamp_max(_LARGEST_LOG).nan_to_num(0) if steps < _SECANT_STEPS else middle
        margin = (_RELATIVE_WIDTH / 2 * aim.exp()).floor().clamp_min(1)
        k = aim.expm1().ceil().clamp(low + margin, (high - margin).maximum(low + 1))
        probability = below(k, rows)
        reached = probability >= wanted[rows]
        low, high = torch.where(reached, low, k), torch.where(reached, k, high)
        new_error = torch.special.ndtri(probability.clamp(1e-15, 1 - 1e-15)) - torch.special.ndtri(wanted[rows])
        if steps:
            secant = (k.log1p() - x) / (new_error - error)
            spread = torch.where((secant > 0) & secant.isfinite(), secant, 2 * spread)
        found[rows], steps = high, steps + 1
        open_ = (high - low > (_RELATIVE_WIDTH * high).clamp_min(1)).nonzero()[:, 0]
        rows, low, high, x, error, spread = (v[open_] for v in (rows, low, high, k.log1p(), new_error, spread))
    return found
