"""From a model to what was learnt, and the model that is to be conditioned on all the rows."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.errors import TooLargeError
from gpframe.fitting.climb import Climber, Tick
from gpframe.fitting.modes import find_modes
from gpframe.fitting.search import ModeFinder
from gpframe.fitting.tuning import ModelTuner, Tuned
from gpframe.fitting.wide import MOST_DENSE
from gpframe.inference.base import Inference, Mode, Result
from gpframe.model import scales
from gpframe.model.joint import Model

# A calibration lowers a variance by at most this factor. On noise-free data it may be measuring only rounding.
_LEAST_FACTOR = 0.1


@dataclass(frozen=True)
class Learnt:
    model: Model
    result: Result


def learn(
    model: Model,
    method: Inference | None,
    rng: np.random.Generator,
    tick: Tick,
    start: np.ndarray | None = None,
    seen_rows: int | None = None,
) -> Learnt:
    if method is None or not len(model.space.free):
        return Learnt(model.settled(np.empty(0)), Result(np.empty(0)))
    if method.seeks_modes and (size := len(model.space.free)) > MOST_DENSE:
        raise TooLargeError(
            f"inference={method.name!r} handles at most {MOST_DENSE:,} hyperparameters, and this model has {size:,}. "
            "Use inference='auto' or 'map', or a kernel with ard=False"
        )
    finder = ModeFinder(model, climber := Climber(model, rng, tick))
    whole, found = model, Tuned(finder.top, finder.find(start, seen_rows))
    if finder.is_pilot:
        found = (tuner := ModelTuner(model, climber)).run(found)
        whole = tuner.whole
    tuned, best, stream = found.model, found.best, whole.data.stream
    complete = tuned.solver == whole.solver and len(tuned.data) == whole.data.rows
    if best.point and not method.seeks_modes:
        best.point.spare()
    best.point = finder.best.point = None
    tuned, optima = find_modes(finder, tuned, best, climber) if method.seeks_modes else (tuned, [best])
    highest, *others = (Mode(tuned, end.x, end.information, end.converged, whole.data.rows) for end in optima)
    result = method.run(replace(highest, others=tuple(others)), rng, tick)
    if complete and not stream:
        return _calibrated(tuned, _shifted(whole, result, found.shift), True, tick)
    tuned.spare_points.clear()
    result = _shifted(whole, result, found.shift)
    if stream:
        draws = None if result.draws is None else stream.agreed(result.draws)
        modes = None if result.modes is None else stream.agreed(result.modes)
        result = replace(result, x=stream.agreed(result.x), draws=draws, modes=modes)
        if draws is None:  # One rank may have chosen to average where another has not.
            members = stream.agreed_rows(torch.from_numpy(result.representatives(1))).cpu().numpy()
            result = replace(result, members=members if len(members) > 1 else None)
    model = replace(tuned, data=whole.data, state=tuned.plan.state()) if complete else whole.settled(result.x)
    if stream:
        choices = model.solver.plan(model.problem, model.state).state()
        model = replace(model, state={name: stream.agreed_rows(rows) for name, rows in choices.items()})
    return _calibrated(model, result, complete, tick)


def _shifted(model: Model, result: Result, shift: np.ndarray | None) -> Result:
    if shift is None:
        return result
    x = np.clip(result.x + shift, *model.space.box())
    draws, members = (
        None if points is None else np.clip(points - result.x + x, *model.space.box())
        for points in (result.draws, result.members)
    )
    return replace(result, x=x, draws=draws, members=members)


def _calibrated(model: Model, result: Result, tuned_here: bool, tick: Tick) -> Learnt:
    """With the plan's last correction of the variances, where the user has left the noise wholly to the data."""
    space, learnt = model.space, Learnt(model, result)
    given = (
        model.data.site_var is not None
        or "noise_var" in {*space.fixed, *space.own_priors}
        or model.data.known_noise.any()
    )
    if not model.likelihood.conjugate or given:
        return learnt
    tick(f"{model.solver} on {model.data.rows:,} rows")
    plan = model.with_mean_at(result.x).plan
    if (factors := plan.calibration(model.kernel_logs(result.x), model.targets(result.x), tuned_here)) is None:
        return learnt
    amplitudes = [] if factors.signal == 1 else scales.amplitude_entries(model.kernel, space.free_slots)
    if amplitudes is None:
        return learnt
    shift = np.zeros(len(space.given))
    shift[amplitudes] = math.log(max(factors.signal, _LEAST_FACTOR))
    noise = next(slot for slot in space.slots if slot.name == "noise_var")
    shift[noise.span] = math.log(max(factors.noise, _LEAST_FACTOR))
    return Learnt(model, _shifted(model, result, shift[space.free]))
