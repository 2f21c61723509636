"""Starts that may lead from a local mode to a higher one, as in basin hopping.

Most lower modes explain some of the signal as noise, give a part of the kernel the wrong length scale, or have the
wrong period. Each hop changes the mode in one of these ways.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from gpframe.fitting.climb import Optimum
from gpframe.fitting.trials import LENGTH_STEP, SAME_PERIOD, Trial, Trials, changed, highest
from gpframe.model.points import GaussianPoint, Point
from gpframe.parameters.naming import Slot

#: A trial of finer structure has this many steps less noise than the mode, since it explains most of that noise.
QUIETER = 1.5
# A z score of the residuals' autocorrelation that is worth a climb on a few rows. Chance gives it in one column of 40.
_SUGGESTIVE = 2.0
# One that is worth a new search on many rows. Chance gives it in one column of 30,000.
_SIGNIFICANT = 4.0
# A trial sets only a length scale and two variances. Where a kernel has more, a climb gains up to this much more.
_ROUGHER = 10
# A location is tried at this many places along its column.
_PLACES = 24
# How many other periods, or other places, are climbed from at each mode.
_OTHERS = 3


def climb_gain(trials: Trials) -> float:
    """About how many nats a climb gains from a good trial."""
    return 3.0 + len(trials.space.free)


def hops(trials: Trials, mode: Optimum) -> Iterator[Trial]:
    here = Trial(trials.space.full(mode.x), mode.value)
    for slot in trials.lengths:
        if slot.size > 1:
            yield from _shorter_column(trials, mode, slot)
    for slot in trials.lengths + trials.relative_lengths:
        yield from (trial for trial in _other_lengths(trials, here, slot) if _may_lead_elsewhere(trials, trial, here))
    for slot in trials.locations:
        yield from highest(map(trials.score, trials.location_grid(here.logs, slot, _PLACES)), _OTHERS)
    for slot in trials.periods:
        if slot.name not in trials.model.chosen:
            sources = trials.period_trials, trials.long_period_peaks, trials.prior_period_peaks
            found = [trial for source in sources for trial in source(here.logs, slot)]
            others = [trial for trial in found if abs(trial.logs - here.logs)[slot.start] > SAME_PERIOD]
            yield from highest(others, _OTHERS)


def revived(trials: Trials, logs: np.ndarray) -> np.ndarray:
    """With the kernel's variances back at the data's scale, since a part that is switched off has no gradient."""
    for slot in trials.space.free_slots:
        if slot.hyper.unit == "variance":
            logs = changed(logs, slot.span, trials.space.from_data[slot.span])
    return logs


def patterned_column(point: Point, X: Tensor, least_z: float = _SIGNIFICANT) -> int | None:
    """The column along which the residuals are most autocorrelated, if that is significant, as in Durbin and Watson."""
    if not isinstance(point, GaussianPoint) or (alpha := point.alpha()) is None:
        return None
    values, order = X.sort(dim=0, stable=True)
    # The order of rows that tie in a column says nothing about that column.
    products, apart = alpha[order[1:]] * alpha[order[:-1]], values[1:] > values[:-1]
    z = (products * apart).sum(0) / apart.sum(0).clamp_min(1).sqrt()
    return int(z.argmax()) if z.max() > least_z * alpha.square().mean() else None


def _other_lengths(trials: Trials, mode: Trial, slot: Slot) -> list[Trial]:
    """The best trial with a shorter length scale and much less noise, the best shorter one, and the best longer one."""
    if len(trials.lengths + trials.relative_lengths) == 1:
        # The first start was chosen from these trials, so they cost nothing more.
        logs, grid = mode.logs, trials.length_trials(trials.space.from_data, slot)
    else:
        logs = revived(trials, mode.logs)
        trend = changed(logs, slot.span, trials.space.from_data[slot.span] + 1.5 * LENGTH_STEP)
        grid = [trials.score(point) for point in [trend, *trials.length_grid(logs, slot)]]
    quieter = [trials.score(trials.noisier(point, -QUIETER)) for point in trials.shorter_grid(logs, slot)]
    shorter = [trial for trial in grid if (mode.logs - trial.logs)[slot.span].min() > LENGTH_STEP / 2]
    longer = [trial for trial in grid if (trial.logs - mode.logs)[slot.span].min() > LENGTH_STEP / 2]
    return highest(quieter) + highest(shorter) + highest(longer)


def _may_lead_elsewhere(trials: Trials, trial: Trial, mode: Trial) -> bool:
    """Whether the trial is high enough to be worth a climb, and seems not to lie on the mode's own hill."""
    shortfall = mode.value - trial.value
    if len(trials.space.free_slots) > 3 and not trials.model.chosen:
        # With no values from the user to go by, the trial's score says little, and so does the path to it.
        return shortfall < _ROUGHER * climb_gain(trials)
    if not 0 < shortfall < climb_gain(trials):
        return shortfall <= 0
    # Around one mode the log joint is concave, so halfway to the trial it would have fallen by less than half.
    return mode.value - trials.score((trial.logs + mode.logs) / 2).value > shortfall / 2


def _shorter_column(trials: Trials, mode: Optimum, slot: Slot) -> list[Trial]:
    """A shorter length scale for the one column whose detail the mode takes for noise, if there is one."""
    column = patterned_column(mode.point or trials.model.at(mode.x), trials.columns(slot), _SUGGESTIVE)
    if column is None:
        return []
    entry = slot.start + (slot.owner.groups[column] if slot.owner.groups else column)
    logs = trials.noisier(trials.space.full(mode.x), -0.5)
    # The column may have been switched off, so its trials begin no higher than the data's scale.
    top = min(logs[entry], trials.space.from_data[entry] - LENGTH_STEP / 2)
    return highest(trials.score(changed(logs, entry, top - halves * LENGTH_STEP / 2)) for halves in range(1, 7))
