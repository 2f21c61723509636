"""Carry an exact pilot fit through an approximate solver's stages."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.fitting import newton
from gpframe.fitting.climb import PRECISE_ROWS, Climber, Optimum
from gpframe.model import scales
from gpframe.model.joint import Model
from gpframe.solvers.base import Need, Stage

# A solver is not prepared again for length scales that have moved by less than this, in logs.
_SETTLED = 0.2
# Features are too few once the data has pinned this share of them. Length scales are then tried this much
# shorter, in logs, and fall as this power of the features' number, which is as if the data had four dimensions.
_CROWDED, _HOPS, _SHORTENING = 0.25, (0.2, 0.4), 1 / 4
# The signal's variance is shared among the features, and grows as this power of their number.
_GROWTH = 1 / 2
# The ripples' height, in nats a row. A climb ends on a crest, so a shorter trial may be this much lower and win.
_RIPPLE = 0.002


@dataclass(frozen=True)
class Tuned:
    """The last stage's model and its mode, and how much further that is expected to move for the whole solver."""

    model: Model
    best: Optimum
    drift: np.ndarray | None = None


def tune(whole: Model, pilot: Optimum, pilot_rows: int, climber: Climber) -> Tuned:
    solver, problem = whole.solver, whole.problem
    tuned = _run_stages(whole, solver.stages(problem), pilot, pilot_rows, climber)
    if headroom := solver.headroom(tuned.model.solver):
        tuned = _shortened(tuned, pilot.information, headroom)
    if tuned.model.dtype != whole.dtype:  # A Hessian by differences needs every digit.
        tuned = replace(tuned, model=replace(tuned.model.fresh(), dtype=whole.dtype))
    if (rivals := solver.rival_stages(problem)) and (errors := tuned.model.held_out(tuned.best.x)) is not None:
        rival = _run_stages(whole, rivals, pilot, pilot_rows, climber)
        rival_errors = whole.settled(rival.best.x).held_out(rival.best.x)
        if rival_errors is not None and rival_errors.mean.norm() < errors.mean.norm():
            return rival
    return tuned


def _run_stages(whole: Model, stages: list[Stage], best: Optimum, pilot_rows: int, climber: Climber) -> Tuned:
    shapes = [slot.span for slot in whole.space.slots if slot.hyper.unit not in ("variance", "noise")]
    model, previous = whole, None
    information = best.information * min(stages[0].rows, len(whole.data)) / pilot_rows
    for stage in stages:
        if stage == previous:
            moved = whole.kernel_part(best.x) - model.anchor
            if all(np.abs(moved[span]).max() < _SETTLED for span in shapes):
                break
        model, previous = climber.staged(whole, stage, best.x), stage
        if whole.solver.headroom(stage.solver) and _is_noisy(model, best.x):
            model = replace(model, dtype=torch.float32)
        # An optimum on a sample is itself some nats off, so its last digits would be wasted.
        complete = stage == stages[-1] and whole.data.rows <= min(stage.rows, PRECISE_ROWS)
        best = climber.climb(model, best.x, complete, information)
        information = best.information
    return Tuned(model, best)


def _shortened(tuned: Tuned, information: np.ndarray, headroom: float) -> Tuned:
    """Features that are too few for the data's detail hold the length scales up, in two ways.

    Their likelihood has ripples, which stop a climb from the pilot's long ones. And more features
    than were tuned can afford shorter ones still.
    """
    model, best = tuned.model, tuned.best
    lengths = np.array(model.space.free_units()) == "length"
    if not lengths.any() or model.plan.crowding(model.kernel_logs(best.x), model.targets(best.x)) < _CROWDED:
        return tuned
    hops = np.clip(best.x + np.outer(_HOPS, _shortening(lengths, information)), *model.space.box())
    values = [point.value if (point := newton.attempt(model.at, x, Need.VALUE)) else -math.inf for x in hops]
    if max(values) > best.value - _RIPPLE * len(model.data):
        best = replace(best, x=hops[np.argmax(values)], value=max(values), point=None)
    drift = np.zeros_like(model.space.full(best.x))
    drift[scales.amplitude_entries(model.kernel, model.space.free_slots) or []] = _GROWTH
    return Tuned(model, best, headroom * (drift[model.space.free] - _SHORTENING * lengths))


def _is_noisy(model: Model, x: np.ndarray) -> bool:
    """Whether float32, at twice the speed, would round the log likelihood by less than a nat."""
    if not model.likelihood.conjugate:
        return False
    signal = max(float(model.problem.bound_kernel().diag(model.data.X).mean()), model.mean.variance)
    return torch.finfo(torch.float32).eps * len(model.data) * signal < model.noise_var(x)


def _shortening(lengths: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Every length scale's log falls by one, and the other logs follow as they best can."""
    direction, rest = -1.0 * lengths, ~lengths
    direction[rest] = np.linalg.lstsq(information[rest][:, rest], information[rest] @ lengths, rcond=None)[0]
    return direction
