"""A bounded, damped Newton method that needs few evaluations and says whether it converged."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from gpframe.errors import FactorizationError
from gpframe.parameters.matrices import LowRank, Matrix, identity, is_finite, log_normalizer
from gpframe.solvers.base import Need

# The trust region's first radius: the largest change of any one log in a step. It spans the gap between trials.
_FIRST_RADIUS = 1.5
# The radius grows by this factor after a good step and shrinks by it after a poor one, and twice after a loss.
_RESIZE = 2.0
# A step is good if it gains this share of what it promised.
_GOOD = 0.5
# A step this short that loses more than it promised has met rounding, as on noise-free data.
_TINY = 1e-3
# A climb ends when a step fails that promised only this share of the tolerance, since that is lost in rounding.
_LOST = 0.01
#: With less than this many nats left to gain, only an exact gradient can find them.
ROUGH_GAIN = 0.5
# A climb is given up if this many more steps, each as good as its last or its next, would not beat its rival.
_PATIENCE = 10
# Powell's rule: one BFGS update leaves at least this share of the curvature along its step.
_POWELL = 0.2
# No curvature exceeds this in a step's own units, which leaves half of float64's digits for the smallest.
_STIFFEST = 1e8
# No curvature is taken to be less than this, so that a flat direction's step is finite.
_FLATTEST = 1e-3
# Levenberg's dampings as shares of the largest: none, and then one for each of float64's binary digits.
_DAMPINGS = np.append(0, np.ldexp(1.0, np.arange(np.finfo(float).machep, 1)))[:, None]


class Slope(Protocol):
    @property
    def gradient(self) -> np.ndarray: ...

    @property
    def information(self) -> Matrix | None: ...

    @property
    def rough(self) -> bool: ...


class Evaluated(Protocol):
    @property
    def value(self) -> float: ...

    def slope(self, rough: bool) -> Slope: ...


P = TypeVar("P", bound=Evaluated)


@dataclass
class Optimum(Generic[P]):
    """Where a climb ended. ``point`` is there if its derivatives have not been taken."""

    x: np.ndarray
    value: float
    converged: bool
    information: Matrix
    point: P | None = None


def log_evidence(value: float, information: Matrix) -> float:
    """Laplace's approximation to the log of a density's integral, from its log and its curvature at the mode."""
    return value - log_normalizer(information)


def attempt(evaluate: Callable[[np.ndarray, Need], P], x: np.ndarray, need: Need) -> P | None:
    """The evaluation at x, or None where it fails."""
    try:
        point = evaluate(x, need)
    except FactorizationError:
        return None
    return point if math.isfinite(point.value) else None


def maximize(
    evaluate: Callable[[np.ndarray, Need], P],
    x: np.ndarray,
    box: tuple[np.ndarray, np.ndarray],
    tolerance: float,
    information: Matrix | None = None,
    refresh: int = 1,
    units: np.ndarray | None = None,
    max_steps: int = 200,
    to_beat: float = -math.inf,
) -> Optimum[P]:
    """Climb from x until a Newton step promises less than ``tolerance``, and take that step too.

    Curvature is asked for at every ``refresh``-th step and corrected by BFGS updates. Where none is
    offered, this is BFGS from the given ``information``. Far from the top, rough gradients will do.
    Steps are limited in ``units``, which are 1 by default. A climb that falls hopelessly short of ``to_beat``
    ends early, unconverged.
    """
    low, high = box
    units = np.ones(len(x)) if units is None else units
    x = np.clip(x, low, high)
    point: P | None = evaluate(x, Need.CURVATURE)
    assert point is not None
    B = identity(len(x)) if information is None else information
    value, gain, radius, rough, jagged = point.value, math.inf, _FIRST_RADIUS, True, False
    before: tuple[np.ndarray, Slope] | None = None
    secant: tuple[np.ndarray, np.ndarray] | None = None
    for count in range(1, max_steps + 1):
        slope = point.slope(rough)
        point = None  # Frees its n×n buffer before the next one is made.
        g = slope.gradient
        if not np.isfinite(g).all():
            raise FactorizationError("The kernel's gradient is not finite. Check its formula at zero distance")
        # A rough gradient's error changes slowly, so it cancels from a difference of two, but not of one.
        latest = (x - before[0], before[1].gradient - g) if before and before[1].rough == slope.rough else None
        # A fresh curvature has forgotten the steps so far, so it learns from the one before the latest too.
        fresh = bfgs(slope.information, *secant) if secant and slope.information is not None else slope.information
        B, secant = _curvature(B, fresh, latest), latest or secant
        before = x, slope

        # A log stays on its bound if the gradient, or else the step of all the others, would take it outside.
        moving = ~((x <= low) & (g < 0) | (x >= high) & (g > 0))
        within = _damped_steps(B, g, moving, units)
        whole = within(math.inf)
        if (blocked := (x <= low) & (whole < 0) | (x >= high) & (whole > 0)).any():
            within = _damped_steps(B, g, moving & ~blocked, units)
            whole = within(math.inf)
        remaining = 0.5 * g @ whole
        if value + _PATIENCE * max(remaining, gain) < to_beat:
            return Optimum(x, value, False, B)
        last = remaining < tolerance and (not slope.rough or tolerance >= ROUGH_GAIN)
        rough = rough and (remaining > ROUGH_GAIN or tolerance >= ROUGH_GAIN)
        need = Need.VALUE if last else Need.GRADIENT if count % refresh else Need.CURVATURE
        step, failed = within(radius), False
        while point is None:
            trial = np.clip(x + step, low, high)
            s = trial - x
            promised, size = g @ s - 0.5 * s @ B @ s, np.abs(s / units).max(initial=0)
            point = attempt(evaluate, trial, need)
            gain = -math.inf if point is None else point.value - value
            wider = max(radius, _RESIZE * size)
            if slope.rough and promised < ROUGH_GAIN and gain > -ROUGH_GAIN:
                # As near as a rough gradient can bring us, so the gain says nothing of the step.
                rough, radius = rough and gain > 0, wider
            elif gain > 0:
                radius = wider if gain > _GOOD * promised else size / _RESIZE
            else:
                point, radius = None, min(size, radius) / _RESIZE**2
                jagged = jagged or (size < _TINY and -gain > promised)
                if last or 0 <= promised < _LOST * tolerance:
                    return Optimum(x, value, jagged or remaining < max(1.0, tolerance), B)
                # Damping shortens the flattest directions first. If that fails too, a stiff one may be overshooting,
                # so backtrack along the whole step.
                step, failed = s / _RESIZE**2 if failed and g @ s > 0 else within(radius), True
        x, value = trial, point.value
        if last and gain < 2 * tolerance:
            return Optimum(x, value, True, B, point)
    return Optimum(x, value, False, B, point)


def _curvature(B: Matrix, offered: Matrix | None, secant: tuple[np.ndarray, np.ndarray] | None) -> Matrix:
    """The offered curvature, or else the old one, corrected by the last step and its change of gradient."""
    if offered is None or not is_finite(offered):
        offered = B
    if secant is None:
        return offered
    s, change = secant
    # On noise-free data, rounding can make the offered curvature far too high, and the climb would crawl.
    too_stiff = 0 < s @ change < _POWELL * s @ offered @ s and s @ B @ s < s @ offered @ s
    return bfgs(B if too_stiff else offered, s, change)


def bfgs(B: Matrix, s: np.ndarray, change: np.ndarray) -> Matrix:
    """Make B agree with one step's change of gradient, with Powell's damping to keep it positive."""
    Bs = B @ s
    expected, seen = s @ Bs, s @ change
    if not expected > 0:
        return B
    if seen < _POWELL * expected:
        weight = (1 - _POWELL) * expected / (expected - seen)
        change = weight * change + (1 - weight) * Bs
    if isinstance(B, LowRank):
        return B.plus(np.stack([Bs, change]), [-1 / expected, 1 / (s @ change)])
    return B - np.outer(Bs, Bs) / expected + np.outer(change, change) / (s @ change)


def _axes(B: Matrix, g: np.ndarray, moving: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Curvatures, conjugate directions that hold every step, and the scales in which those are unit vectors."""
    if isinstance(B, LowRank):
        found = B.spectrum(moving)
        # The curvature is the same in all other directions, so only the gradient's own part in them is needed.
        rest = g * found.scale - found.axes @ (g * found.scale) @ found.axes
        rest /= max(float(np.linalg.norm(rest)), _FLATTEST)
        return np.append(found.values, found.rest), np.vstack([found.axes, rest]) * found.scale, found.scale
    # Smaller units for the stiffest logs, such as a noise-free period, or eigh would lose the others in rounding.
    scale = np.minimum(units, np.sqrt(_STIFFEST / (np.abs(B.diagonal()) + 1)))
    # numpy's own eigh would wake its threads, which then spin and slow torch's down.
    scaled = torch.from_numpy((B * scale * scale[:, None])[moving][:, moving])
    curvatures, axes = (part.numpy() for part in torch.linalg.eigh(scaled))
    directions = np.zeros((len(axes), len(g)))
    directions[:, moving] = axes.T * scale[moving]
    return curvatures, directions, scale


def _damped_steps(B: Matrix, g: np.ndarray, moving: np.ndarray, units: np.ndarray) -> Callable[[float], np.ndarray]:
    """A function that gives Levenberg's step within a radius, which is Newton's own if that is short enough."""
    curvatures, directions, scale = _axes(B, g, moving, units)
    slopes, curvatures = directions @ g, np.maximum(np.abs(curvatures), _FLATTEST)
    whole = (slopes / curvatures) @ directions

    def within(radius: float) -> np.ndarray:
        if (np.abs(whole) <= radius * units).all():
            return whole
        # With this damping, the step is sure to be short enough.
        largest = np.linalg.norm(slopes) / radius * (scale / units).max(initial=1.0)
        steps = (slopes / (curvatures + _DAMPINGS * largest)) @ directions
        return steps[np.argmax(np.append((np.abs(steps[:-1]) <= radius * units).all(1), True))]

    return within
