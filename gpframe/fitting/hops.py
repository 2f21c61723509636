"""Starts that may lead from a local mode to a higher one, as in basin hopping.

Most lower modes take some of the signal for noise, and a few cheap trials show whether that is so. A kernel with
several parts or a period, or a prior that disagrees with the data, has other modes too. Random hops look for those.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from gpframe.fitting.climb import Optimum
from gpframe.fitting.trials import (
    FINE_STEP,
    LENGTH_STEP,
    REACH,
    SEARCH_ROWS,
    Trial,
    Trials,
    changed,
    highest,
    is_rugged,
)
from gpframe.model.points import GaussianPoint, Point
from gpframe.parameters.naming import Slot

# A z score of the residuals' autocorrelation that is worth a climb. Chance gives it in one column of 40.
_SUGGESTIVE = 2.0
# Each cause of further modes earns up to this many random hops. Many rows cost more, and so get fewer.
_HOPS = 16
# With one cause, they stop once fewer than this share of starts are expected to lead to a new mode.
_UNSEEN = 0.2
# Climbs whose ends are within this many nats are taken to have found the same mode.
_SAME_HEIGHT = 1.0
# A period, a location or a signed weight counts as this many causes.
_RUGGED = 3
# A random hop climbs from the best of this many draws. More would favour the modes that are already known.
_DRAWS = 12


def climb_gain(trials: Trials) -> float:
    """About how many nats a climb gains from a good trial."""
    return 3.0 + len(trials.space.free)


def random_hops(trials: Trials, mode: Optimum, rng: np.random.Generator, heights: list[float]) -> Iterator[Trial]:
    """In turn, draws of every hyperparameter, and of one of the mode's together with the variances.

    The caller adds to ``heights`` the value at which each climb ends. The hops stop early if those keep repeating.
    """
    first, causes = len(heights), _causes(trials)
    space, model = trials.space, trials.model
    periods = [slot for slot in trials.shapes if slot.hyper.unit == "period" and slot.name in model.chosen]
    shapes = [slot for slot in trials.shapes if slot not in periods]
    variances = [slot for slot in space.free_slots if slot not in trials.shapes]
    choices = itertools.cycle([slots for slot in shapes for slots in (shapes, [slot])] or [[]])
    most = round(_HOPS * causes * SEARCH_ROWS / (SEARCH_ROWS + len(model.data)))
    for slots in itertools.islice(choices, most):
        if _unseen_share([mode.value, *heights[first:]]) <= _UNSEEN / causes:
            return
        yield from highest(trials.drawn(space.full(mode.x), slots + variances, rng) for _ in range(_DRAWS))


def _unseen_share(heights: list[float]) -> float:
    """The expected share of starts that would lead to a mode not yet seen, by Boender and Rinnooy Kan's rule."""
    climbs, modes = len(heights), 1 + int((np.diff(np.sort(heights)) > _SAME_HEIGHT).sum())
    return modes * (modes + 1) / (climbs * (climbs - 1)) if climbs > 1 else math.inf


def _causes(trials: Trials) -> int:
    """How many reasons there are to expect further modes. One length scale under its default prior has none."""
    model = trials.model
    unknown = [slot for slot in trials.shapes if slot.name not in model.chosen]
    lengths = sum(slot in trials.lengths or slot.hyper.per_column for slot in unknown)
    summands = len(model.kernel.summands()) if any(slot in trials.lengths for slot in unknown) else 1
    return max(lengths, 1) - 1 + summands - 1 + _RUGGED * sum(map(is_rugged, unknown)) + bool(model.space.own_priors)


def length_hops(trials: Trials, mode: Optimum) -> Iterator[Trial]:
    """For each length scale: a shorter one with less noise, and the best earlier trial on either side of the mode."""
    here, earlier = Trial(trials.space.full(mode.x), mode.value), list(trials.scored.values())
    if len(trials.lengths) > 1:
        # The slowest part may do better as a trend, whose length scale is well beyond the data's.
        slowest = max(trials.lengths, key=lambda slot: (here.logs - trials.space.from_data)[slot.span].min())
        trend = trials.space.from_data[slowest.span] + LENGTH_STEP + FINE_STEP
        if (trend - here.logs[slowest.span]).min() > LENGTH_STEP:
            yield trials.score(changed(here.logs, slowest.span, trend))
    for slot in trials.lengths:
        if slot.size > 1:
            yield from _shorter_column(trials, mode, slot)
        seed = trials.revived(here.logs) if len(trials.lengths) > 1 else here.logs
        # Where the likelihood has no noise to learn, no mode can take detail for noise by raising it.
        found = highest(_finer(trials, seed, slot)) if trials.model.likelihood.hypers else []
        for side in (-1, 1):
            found += highest(
                t for t in earlier if (side * (t.logs[slot.span] - here.logs[slot.span])).min() > FINE_STEP
            )
        yield from (trial for trial in found if _may_lead_elsewhere(trials, trial, here))


def patterned_column(point: Point, X: Tensor, least_z: float) -> int | None:
    """The column along which the residuals are most autocorrelated, if that is significant, as in Durbin and Watson."""
    if not isinstance(point, GaussianPoint) or (alpha := point.alpha()) is None:
        return None
    values, order = X.sort(dim=0, stable=True)
    # The order of rows that tie in a column says nothing about that column.
    products, apart = alpha[order[1:]] * alpha[order[:-1]], values[1:] > values[:-1]
    z = (products * apart).sum(0) / apart.sum(0).clamp_min(1).sqrt()
    return int(z.argmax()) if z.max() > least_z * alpha.square().mean() else None


def _finer(trials: Trials, logs: np.ndarray, slot: Slot) -> list[Trial]:
    """Less noise, and one length scale at half steps down to the rows' spacing. Its columns keep their ratios."""
    stretch = (logs[slot.span] - trials.space.from_data[slot.span]).min()
    top, room = logs[slot.span] - max(stretch, 0), trials.depths[slot.name] + min(stretch, 0)
    shrinkages = FINE_STEP * np.arange(1, int(room / FINE_STEP) + 1)
    return [trials.score(trials.noisier(changed(logs, slot.span, top - less), -1)) for less in shrinkages]


def _may_lead_elsewhere(trials: Trials, trial: Trial, mode: Trial) -> bool:
    """Whether the trial is high enough to be worth a climb, and seems not to lie on the mode's own hill."""
    shortfall = mode.value - trial.value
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
    logs = trials.noisier(trials.space.full(mode.x), -1)
    # The column may have been switched off, so its trials begin no higher than the data's scale.
    top = min(logs[entry], trials.space.from_data[entry] - FINE_STEP)
    shrinkages = np.arange(REACH * LENGTH_STEP, 0, -FINE_STEP)
    return highest(trials.score(changed(logs, entry, top - less)) for less in shrinkages)
