"""Work with any torch distribution, including one that has no ``cdf``, ``mean`` or ``variance``."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

#: A table has at most about this many points for each distribution.
TABLE_POINTS = 400
# A table's points are sinh(t) spreads from the median, for t up to this. That leaves out 3e-5 of a Cauchy's tail.
_REACH = 10.0
# The step in t. Quantiles are then within about 0.001 standard deviations.
_STEP = 0.1
# This many draws place a table. Its accuracy hardly depends on them.
_DRAWS = 33
# Whole numbers may pile up at a bound, so a table also has this many points that spread out from there.
_POINTS_AT_BOUND = 100
# torch keeps its validation switch and its random state in globals, which threads must take turns to change.
_GLOBALS = threading.RLock()


@contextlib.contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """With validation off, a trial value that overflows gives NaN and not an exception."""
    with _GLOBALS:
        before, Distribution._validate_args = Distribution._validate_args, enabled
        try:
            yield
        finally:
            Distribution._validate_args = before


def draw(distribution: Distribution, shape: tuple[int, ...], seed: int, like: Tensor) -> Tensor:
    """Seeded draws, which leave the caller's random state as it was."""
    generator = torch.cuda.default_generators[like.get_device()] if like.is_cuda else torch.default_generator
    with validation(False):
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            return distribution.sample(shape).to(like.dtype)
        finally:
            generator.set_state(state)


def support(distribution: Distribution) -> Any:
    found: Any = distribution.support
    return getattr(found, "base_constraint", found)  # A mixture wraps the support of its members.


def is_binary(distribution: Distribution) -> bool:
    return isinstance(support(distribution), type(torch.distributions.constraints.boolean))


def bounds(distribution: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    ends = (0, 1) if is_binary(distribution) else (-math.inf, math.inf)
    low, high = (getattr(support(distribution), *end) for end in zip(("lower_bound", "upper_bound"), ends, strict=True))
    return like.new_zeros(()) + low, like.new_zeros(()) + high


def cdf_of(distribution: Distribution, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The distribution function on the whole real line: the distribution's own if it has one, or else a table's."""
    low, high = bounds(distribution, like)

    def own(y: Tensor) -> Tensor:
        with validation(False):
            inside = distribution.cdf(y)
        return torch.where(y < low, 0.0, torch.where(y >= high, 1.0, inside))

    try:
        own(like)
    except NotImplementedError:
        return Table(distribution, like).cdf
    return own


def moments_of(distribution: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance. Where there is no mean, as for a Cauchy distribution, the median stands in."""
    try:
        with validation(False):
            mean, variance = distribution.mean, distribution.variance
    except NotImplementedError:
        return Table(distribution, like).moments()
    if (undefined := mean.isnan()).any():
        if support(distribution).is_discrete:  # torch gives a categorical distribution no moments.
            return Table(distribution, like).moments()
        mean = torch.where(undefined, Table(distribution, like).median(), mean)
        variance = variance.masked_fill(undefined, math.inf)
    return mean.expand_as(like), variance.expand_as(like)


class Table:
    """A batch of distributions, each integrated numerically on points of its own. ``like`` has the batch's shape.

    Attributes:
        points: Rising values of y, along the first axis.
        mass: The quadrature weight of each point.
        below: The probability up to and including each point.
    """

    def __init__(self, distribution: Distribution, like: Tensor) -> None:
        draws = draw(distribution, (_DRAWS,), 0, like).sort(0).values
        t = torch.arange(-_REACH, _REACH + _STEP / 2, _STEP, dtype=like.dtype, device=like.device)
        with validation(False):
            integrate = self._sum if support(distribution).is_discrete else self._integrate
            points, self.mass, self.below = integrate(distribution, draws, t.reshape(-1, *[1] * like.ndim))
        self.points = points.expand_as(self.mass)
        # The normal quantile of a distribution function is nearly straight, and so is the better one to interpolate.
        probits = torch.special.ndtri(self.below.detach().clamp(1e-15, 1 - 1e-15))
        self._points, self._probits = (values.movedim(0, -1).contiguous() for values in (self.points, probits))

    @staticmethod
    def _integrate(distribution: Distribution, draws: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The trapezoid rule in t, after the support has been mapped onto the real line."""
        transform = biject_to(support(distribution))
        centre, spread = _centre_and_spread(transform.inv(draws).nan_to_num(0, 700, -700))
        spread = torch.where(spread > 0, spread, 1.0)
        free = centre + spread * t.sinh()
        y = transform(free).detach().nan_to_num()
        log_density = distribution.log_prob(y) + transform.log_abs_det_jacobian(free, y)
        mass = log_density.nan_to_num(-1e3, -1e3, -1e3).exp() * spread * t.cosh() * _STEP
        below = mass.cumsum(0) - mass / 2 - torch.gradient(mass, dim=0)[0] / 12  # With Euler and Maclaurin's term.
        # What the integral misses lies at the ends, as when draws round to a bound or a hurdle puts some there.
        missing, at_low, at_high = 1 - mass.sum(0), (draws <= y[0]).sum(0) + 1e-6, (draws >= y[-1]).sum(0) + 1e-6
        first = missing.clamp_min(0) * at_low / (at_low + at_high)
        return y, mass, (below + first) / (1 - missing).clamp_min(1)

    @staticmethod
    def _sum(distribution: Distribution, draws: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sum over whole numbers. It is exact where the points are consecutive, and interpolates elsewhere."""
        low, high = bounds(distribution, draws)
        # Tails fall off well within three times the greatest draw, plus a few for a distribution that is nearly all 0.
        if (count := float((3 * (draws - low) + 20).minimum(high - low + 1).max())) <= TABLE_POINTS:
            y = low + torch.arange(count, dtype=t.dtype, device=t.device).reshape(-1, *t.shape[1:])
        else:
            centre, spread = _centre_and_spread(draws)
            steps = (t[-_POINTS_AT_BOUND:] - _STEP) / _STEP
            steps = steps.maximum((steps * _STEP).exp()) - 1
            parts = [centre + (spread + 1) * t.sinh()]
            parts += [(end + sign * steps) for end, sign in ((low, 1), (high, -1)) if end.isfinite().all()]
            y = torch.cat([part.expand(-1, *centre.shape) for part in parts]).round().sort(0).values
        y = y.clamp(low, high)
        p = distribution.log_prob(y).nan_to_num(-1e3, -1e3, -1e3).exp()
        gaps = y.diff(dim=0, prepend=y[:1] - 1)
        before = torch.cat([p[:1], p[:-1]])
        # The sum over the numbers after one point and up to the next, if the probabilities lie on a line between them.
        added = torch.where(gaps > 0, p * (gaps + 1) / 2 + before * (gaps - 1) / 2, 0.0)
        mass = p * (gaps + y.diff(dim=0, append=y[-1:] + 1)) / 2
        return y, mass, added.cumsum(0) / added.sum(0)

    def cdf(self, y: Tensor) -> Tensor:
        """y has one leading axis, and then broadcasts with the batch."""
        y = y.expand(-1, *self.points.shape[1:]).movedim(0, -1).contiguous()
        found = torch.special.ndtr(_interpolate(y, self._points, self._probits))
        return torch.where(y < self._points[..., :1], 0.0, found.masked_fill(y >= self._points[..., -1:], 1)).movedim(
            -1, 0
        )

    def median(self) -> Tensor:
        rising = self._probits.cummax(-1).values
        return _interpolate(torch.zeros_like(rising[..., :1]), rising, self._points)[..., 0]

    def moments(self) -> tuple[Tensor, Tensor]:
        weights, y = self.mass / self.mass.sum(0), self.points.masked_fill(self.mass == 0, 0)
        mean = (weights * y).sum(0)
        return mean, (weights * (y - mean) ** 2).sum(0)


def _centre_and_spread(ordered: Tensor) -> tuple[Tensor, Tensor]:
    """The median of sorted draws, and half of their interquartile range."""
    return ordered[_DRAWS // 2], (ordered[3 * _DRAWS // 4] - ordered[_DRAWS // 4]) / 2


def _interpolate(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Linearly, along the last axis."""
    right = torch.searchsorted(known_x, x, right=True).clamp(1, known_x.shape[-1] - 1)
    (x0, x1), (y0, y1) = ([known.gather(-1, index) for index in (right - 1, right)] for known in (known_x, known_y))
    return torch.lerp(y0, y1, ((x - x0) / (x1 - x0)).nan_to_num(1).clamp(0, 1))
