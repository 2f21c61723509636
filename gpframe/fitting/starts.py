"""Where the first climbs start: at the user's values, and at the data's best trials."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpframe.fitting.newton import ROUGH_GAIN
from gpframe.fitting.trials import Trials, changed, highest, is_rugged
from gpframe.parameters.naming import Slot

# How many of the best periods, places or suggestions of a kernel's own are climbed from. The best may be a harmonic.
_BEST_FEW = 4
#: A mode this many nats below another has under 1% of the mass, even if it is 200 times as wide.
DECISIVE = 10.0


@dataclass(frozen=True)
class Start:
    """All the logs, and by how many nats a climb from them must beat the others.

    By default that is a rough climb's precision. So ties go to the earlier start, and like summands keep the roles
    that the user gave them.
    """

    logs: np.ndarray
    handicap: float = ROUGH_GAIN


def first_starts(trials: Trials) -> list[Start]:
    """With all the values that the user gave, then with only the periods among them, and then with other periods."""
    space = trials.space
    chosen = [slot for slot in space.free_slots if slot.name in trials.model.chosen]
    periods = [slot for slot in chosen if slot.hyper.unit == "period"]
    starts = [Start(logs, 0.0) for logs in _explore(trials, chosen)]
    if chosen != periods:
        starts += [Start(logs) for logs in _explore(trials, periods)]
    for slot in periods:
        starts += [Start(trial.logs, DECISIVE) for trial in highest(trials.scan(starts[-1].logs, slot))]
    return starts


def _explore(trials: Trials, kept: Sequence[Slot]) -> Iterator[np.ndarray]:
    """A beam search, one hyperparameter at a time, that leaves ``kept`` at the user's values."""
    space, seeds = trials.space, [trials.space.from_data]
    for slot in kept:
        seeds = [changed(seeds[0], slot.span, space.given[slot.span])]
    shapes = [slot for slot in reversed(trials.shapes) if slot not in kept]
    for slot in filter(is_rugged, shapes):
        found = highest((trial for seed in seeds for trial in trials.scan(seed, slot)), _BEST_FEW)
        seeds = [trial.logs for trial in found] or seeds
    for seed in _suggested(trials, seeds, kept):
        for slot in shapes:
            if not is_rugged(slot) and (seed == space.from_data)[slot.span].all():
                seed = highest(trials.scan(seed, slot))[0].logs
        yield seed


def _suggested(trials: Trials, seeds: list[np.ndarray], kept: Sequence[Slot]) -> list[np.ndarray]:
    """The best few seeds with each component's own starting values."""
    free = trials.space.free_slots
    for owner in dict.fromkeys(slot.owner for slot in free if slot.owner.suggests_starts()):
        slots, grid = [slot for slot in free if slot.owner is owner], []
        for values in owner.starts(*trials.signal(slots[0])):
            grid.append(seeds[0].copy())
            for slot in slots:
                if slot not in kept and slot.hyper.name in values:
                    grid[-1][slot.span] = np.ravel(slot.hyper.unconstrain(np.array(values[slot.hyper.name], float)))
        seeds = [trial.logs for trial in highest(map(trials.score, grid), _BEST_FEW)] or seeds
    return seeds
