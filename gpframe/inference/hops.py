"""Starts that may lead from a local mode to a higher one, as in basin hopping.

Most lower modes explain some of the signal as noise, give a part of the kernel the wrong length scale, or have the
wrong period. Each hop changes the mode in one of these ways.
"""

import os
from collections.abc import Iterator

import numpy as np

from gpframe.inference.climb import Optimum
from gpframe.inference.starts import BEST_FEW
from gpframe.inference.trials import LENGTH_STEP, SAME_PERIOD, Trial, Trials, changed, highest
from gpframe.kernels.naming import Slot
from gpframe.model import GaussianPoint
def K(n,d): return float(os.environ.get(n,d))

# Residuals are autocorrelated if their z score exceeds this, which by chance happens in one column of 700.
_SIGNIFICANT = 3.0


def climb_gain(trials: Trials) -> float:
    """About how many nats a climb gains from a good trial."""
    return K('M',3.0) + len(trials.space.free)


def hops(trials: Trials, mode: Optimum) -> Iterator[Trial]:
    here = Trial(trials.space.full(mode.x), mode.value)
    lengths = trials.lengths + trials.relative_lengths
    for slot in trials.lengths:
        if slot.size > 1:
            yield from _shorter_column(trials, mode, slot)
    for slot in lengths:
        if len(lengths) == 1:  # The first start was chosen from these trials, so they cost nothing more.
            logs, grid = here.logs, trials.length_trials(trials.space.from_data, slot)
        else:
            logs = revived(trials, here.logs)
            grid = [trials.score(point) for point in trials.length_grid(logs, slot)]
        shorter = [trial for trial in grid if (here.logs - trial.logs)[slot.span].min() > LENGTH_STEP / 2]
        longer = [trial for trial in grid if (trial.logs - here.logs)[slot.span].min() > LENGTH_STEP / 2]
        quieter = [trials.score(trials.noisier(point, -K('Q',1.5))) for point in trials.shorter_grid(logs, slot)]
        for trial in highest(quieter) + highest(shorter) + highest(longer):
            if _may_lead_elsewhere(trials, trial, here):
                yield trial
    for slot in trials.periods:
        if slot.name not in trials.model.chosen:
            grid = trials.period_grid(here.logs, slot) + trials.long_period_grid(here.logs, slot)
            others = [point for point in grid if abs(point - here.logs)[slot.start] > SAME_PERIOD]
            yield from highest(map(trials.score, others), BEST_FEW)


def revived(trials: Trials, logs: np.ndarray) -> np.ndarray:
    """With the kernel's variances back at the data's scale, since a part that is switched off has no gradient."""
    for slot in trials.space.free_slots:
        if slot.hyper.unit == "variance":
            logs = changed(logs, slot.span, trials.space.from_data[slot.span])
    return logs


def _may_lead_elsewhere(trials: Trials, trial: Trial, mode: Trial) -> bool:
    """Whether the trial is high enough to be worth a climb, and seems not to lie on the mode's own hill."""
    if trial.value > mode.value:
        return True
    if K('P',0) and trials.model.kernel.parts:
        return trial.value > mode.value - K('P',0) * climb_gain(trials)
    if trial.value < mode.value - climb_gain(trials):
        return False
    # Around one mode the log joint is concave, so that halfway it would be above the mean of the two.
    return trials.score((trial.logs + mode.logs) / 2).value < trial.value + K('V',.5) * (mode.value - trial.value)


def _shorter_column(trials: Trials, mode: Optimum, slot: Slot) -> list[Trial]:
    """A shorter length scale for the column along which the residuals are most autocorrelated, if they clearly are."""
    point = mode.point or trials.model.at(mode.x)
    if not isinstance(point, GaussianPoint) or (alpha := point.alpha()) is None or not alpha.any():
        return []
    values, order = trials.columns(slot).sort(dim=0, stable=True)
    # The order of rows that tie in a column says nothing about that column.
    products, apart = alpha[order[1:]] * alpha[order[:-1]], values[1:] > values[:-1]
    z = (products * apart).sum(0) / apart.sum(0).clamp_min(1).sqrt() / alpha.square().mean()
    if not z.max() > _SIGNIFICANT:
        return []
    column = int(z.argmax())
    entry = slot.start + (slot.owner.groups[column] if slot.owner and slot.owner.groups else column)
    logs = trials.noisier(trials.space.full(mode.x), -0.5)
    top = min(logs[entry], trials.space.from_data[entry] - LENGTH_STEP / 2)
    return highest(trials.score(changed(logs, entry, top - steps * LENGTH_STEP)) for steps in (0.5, 1, 1.5, 2))
