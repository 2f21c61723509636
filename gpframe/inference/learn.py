"""From a model to what was learnt, and the model that is to be conditioned on all the rows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpframe.fitting.climb import Climber, Tick
from gpframe.fitting.modes import find_modes
from gpframe.fitting.search import ModeFinder
from gpframe.fitting.tuning import Tuned, tune
from gpframe.inference.base import Inference, Mode, Result
from gpframe.model import scales
from gpframe.model.joint import Model

# In the log of the noise: the difference step, and the move below which the search ends.
_STEP, _ENOUGH = 0.05, 0.05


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
) -> Learnt:
    if method is None or not len(model.space.free):
        return Learnt(model.settled(np.empty(0)), Result(np.empty(0)))
    finder = ModeFinder(model, climber := Climber(model, rng, tick))
    whole, found = model, Tuned(model, finder.find(start))
    if finder.stages:
        found = tune(whole := model.settled(found.best.x), found.best, finder.rows, climber)
    tuned, best, stream = found.model, found.best, whole.data.stream
    complete = tuned.solver == whole.solver and len(tuned.data) == whole.data.rows
    if best.point and method.name == "map":
        best.point.spare()
    best.point = finder.best.point = None
    tuned, optima = (tuned, [best]) if method.name == "map" else find_modes(finder, tuned, best, climber)
    highest, *others = (Mode(tuned, optimum.x, optimum.information, optimum.converged) for optimum in optima)
    result = method.run(replace(highest, others=tuple(others)), rng, tick)
    if complete and not stream:
        return _retune_amplitude(Learnt(tuned, result))
    tuned.spare_points.clear()
    if found.drift is not None:
        result = _moved(whole, result, np.clip(result.x + found.drift, *whole.space.box()))
    if stream:
        draws = None if result.draws is None else stream.agreed(result.draws)
        modes = None if result.modes is None else stream.agreed(result.modes)
        result = replace(result, x=stream.agreed(result.x), draws=draws, modes=modes)
    model = replace(tuned, data=whole.data, state=tuned.plan.state()) if complete else whole.settled(result.x)
    if stream:
        choices = model.solver.prepare(model.problem, model.state).state()
        model = replace(model, state={name: stream.agreed_rows(rows) for name, rows in choices.items()})
    if complete:
        return Learnt(model, result)
    return _retune_noise(model, result, tick) if model.solver.streams else _retune_amplitude(Learnt(model, result))


def _moved(model: Model, result: Result, x: np.ndarray) -> Result:
    draws = None if result.draws is None else np.clip(result.draws + x - result.x, *model.space.box())
    return replace(result, x=x, draws=draws)


def _retune_amplitude(learnt: Learnt) -> Learnt:
    """Scale signal and noise together, if the solver's predictions call for other variances than its likelihood."""
    model, x = learnt.model, learnt.result.x
    space = model.space
    if "noise_var" in space.fixed or model.data.y_var.any() or (errors := model.held_out(x)) is None:
        return learnt
    squares = errors.mean**2 / errors.variance
    factor, amplitudes = max(float(squares.mean()), 0.1), scales.amplitude_entries(model.kernel, space.free_slots)
    if amplitudes is None or not abs(factor - 1) > 3 * float(squares.std()) / math.sqrt(len(squares)):
        return learnt
    logs = space.full(x)
    logs[[*amplitudes, -1]] += math.log(factor)
    return Learnt(model, _moved(model, learnt.result, np.clip(logs[space.free], *space.box())))


def _retune_noise(model: Model, result: Result, tick: Tick) -> Learnt:
    """A basis's own error counts as noise, and it differs between the one that was tuned and the full one.

    With no noise known row by row, the sums over the rows only rescale, so this needs no further pass.
    """
    if not model.likelihood.conjugate or "noise_var" in model.space.fixed or model.data.y_var.any():
        return Learnt(model, result)
    along, (low, high) = np.eye(len(result.x))[-1], model.space.box()
    x = result.x
    tick(f"{model.solver} on {model.data.rows:,} rows")
    point = model.at(x)
    for _ in range(6):
        if not low[-1] + _STEP < x[-1] < high[-1] - _STEP:
            break
        # In t = log noise the log joint is nearly -a t - b exp(-t), whose peak three values give.
        below, above = (model.at(x + side * _STEP * along).value for side in (-1, 1))
        slope, curvature = (above - below) / (2 * _STEP), (2 * point.value - above - below) / _STEP**2
        move = -math.log(np.clip(1 - slope / max(curvature, 1e-9), 0.1, 10))
        trial = model.at(np.clip(x + move * along, low, high))
        if trial.value > point.value:
            x, point = trial.x, trial
        if abs(move) < _ENOUGH or point is not trial:
            break
    point.spare()
    return Learnt(model, _moved(model, result, x))
