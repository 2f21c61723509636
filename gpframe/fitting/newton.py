"""A bounded, damped Newton method that needs few evaluations and says whether it converged."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.model.points import Slope
from gpframe.solvers.base import Need

# The trust region's first radius: the largest change of any one log in a step. It spans the gap between trials.
_FIRST_RADIUS = 1.5
# The widest radius, which takes the noise of noise-free data to its floor in a few steps.
_WIDEST = 6.0
# A climb ends when the radius has shrunk to this, since such steps change nothing but the rounding.
_NARROWEST = 1e-9
# A step this short that loses several times what it promised has met rounding, as on noise-free data.
_TINY = 1e-3
# How many recent steps correct a fresh curvature estimate.
_SECANTS = 2
#: With less than this many nats left to gain, only an exact gradient can find them.
ROUGH_GAIN = 0.5
# A climb is given up if this many more steps, each as good as its last or its next, would not beat its rival.
_PATIENCE = 10
# No curvature exceeds this in a step's own units, which leaves half of float64's digits for the smallest.
_STIFFEST = 1e8
# Levenberg's dampings, from none to enough for the stiffest problem.
_DAMPINGS = np.append(0, np.geomspace(1e-3, 1e21, 120))[:, None]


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
    information: np.ndarray
    point: P | None = None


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
    information: np.ndarray | None = None,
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
    B = np.eye(len(x)) if information is None else information
    value, gain, radius, rough, jagged = point.value, math.inf, _FIRST_RADIUS, True, False
    secants: list[tuple[np.ndarray, np.ndarray]] = []
    before: tuple[np.ndarray, Slope] | None = None
    for count in range(1, max_steps + 1):
        slope = point.slope(rough)
        point = None  # Frees its n×n buffer before the next one is made.
        g = slope.gradient
        if not np.isfinite(g).all():
            raise FactorizationError("The kernel's gradient is not finite. Check its formula at zero distance")
        # A rough gradient's error changes slowly, so it cancels from a difference of two, but not of one.
        latest = [(x - before[0], before[1].gradient - g)] if before and before[1].rough == slope.rough else []
        secants = [*secants, *latest][-_SECANTS:]
        if slope.information is not None and np.isfinite(slope.information).all():
            B, latest = slope.information, secants
        for s, change in latest:
            B = _bfgs(B, s, change)
        before = x, slope

        # A log stays on its bound if the gradient, or else the step of all the others, would take it outside.
        moving = ~((x <= low) & (g < 0) | (x >= high) & (g > 0))
        steps = _damped_steps(B, g, moving, units)
        if (blocked := (x <= low) & (steps[0] < 0) | (x >= high) & (steps[0] > 0)).any():
            steps = _damped_steps(B, g, moving & ~blocked, units)
        sizes, remaining = np.abs(steps / units).max(1, initial=0), 0.5 * g @ steps[0]
        if value + _PATIENCE * max(remaining, gain) < to_beat:
            return Optimum(x, value, False, B)
        last = remaining < tolerance and (not slope.rough or tolerance >= ROUGH_GAIN)
        rough = rough and (remaining > ROUGH_GAIN or tolerance >= ROUGH_GAIN)
        need = Need.VALUE if last else Need.GRADIENT if count % refresh else Need.CURVATURE
        step, failed = steps[np.argmax(sizes <= radius)], False
        while point is None:
            trial = np.clip(x + step, low, high)
            s = trial - x
            promised, size = g @ s - 0.5 * s @ B @ s, np.abs(s / units).max(initial=0)
            point = attempt(evaluate, trial, need)
            gain = -math.inf if point is None else point.value - value
            if slope.rough and promised < ROUGH_GAIN and gain > -ROUGH_GAIN:
                # As near as a rough gradient can bring us, so the gain says nothing of the step.
                rough, radius = rough and gain > 0, min(max(radius, 2 * size), _WIDEST)
            elif gain <= 0:
                point, radius = None, min(size, radius) / 4
                # Damping shortens the flattest directions first. If that fails too, a stiff one may be overshooting,
                # so backtrack along the whole step.
                step = s / 4 if failed and g @ s > 0 else steps[np.argmax(sizes <= radius)]
                failed = True
                jagged = jagged or (size < _TINY and abs(gain) > 3 * promised)
                if last or radius < _NARROWEST or 0 <= promised < 0.01 * tolerance:
                    # What is left to gain is lost in rounding.
                    return Optimum(x, value, jagged or remaining < max(1.0, tolerance), B)
            elif gain < 0.25 * promised:
                radius = size / 2
            elif gain > 0.7 * promised:
                radius = min(max(radius, 2 * size), _WIDEST)
        x, value = trial, point.value
        if last and gain < 2 * tolerance:
            return Optimum(x, value, True, B, point)
    return Optimum(x, value, False, B, point)


def _bfgs(B: np.ndarray, s: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Make B agree with one step's change of gradient, with Powell's damping to keep it positive."""
    Bs = B @ s
    expected, seen = s @ Bs, s @ change
    if not expected > 0:
        return B
    if seen < 0.2 * expected:
        weight = 0.8 * expected / (expected - seen)
        change = weight * change + (1 - weight) * Bs
    return B - np.outer(Bs, Bs) / expected + np.outer(change, change) / (s @ change)


def _damped_steps(B: np.ndarray, g: np.ndarray, moving: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Levenberg's steps, one a row, from Newton's own down to a vanishing one."""
    # Smaller units for the stiffest logs, such as a noise-free period, or eigh would lose the others in rounding.
    units = np.minimum(units, np.sqrt(_STIFFEST / (np.abs(B.diagonal()) + 1)))
    B, g = B * units * units[:, None], g * units
    curvatures, axes = np.linalg.eigh(B[moving][:, moving])
    steps = np.zeros((len(_DAMPINGS), len(g)))
    steps[:, moving] = (g[moving] @ axes / (np.maximum(np.abs(curvatures), 1e-3) + _DAMPINGS)) @ axes.T
    return steps * units
