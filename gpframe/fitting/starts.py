"""Where the first climbs start: at the user's values, at the user's priors, and at the data's best trials."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpframe.fitting.trials import LENGTH_STEP, Trial, Trials, changed, highest
from gpframe.parameters.naming import Slot

# How many of the best periods, or of a kernel's own suggestions, are climbed from. The top score is often a harmonic.
_BEST_FEW = 5
# A location starts at this many places along its column. Several locations make at most the second number of starts.
_FIRST_PLACES, _MOST_SEEDS = 3, 9
# By how many nats a start without the user's period must beat those with it.
_CLEARLY_BETTER = 10.0
#: Within this many nats the earlier mode wins, so that like summands keep the roles that the user gave them.
A_TIE = 0.5


@dataclass(frozen=True)
class Start:
    """Free logs, and by how many nats a climb from them must beat the others."""

    x: np.ndarray
    handicap: float = 0.0


def first_starts(trials: Trials) -> list[Start]:
    space = trials.space
    chosen = [slot for slot in space.free_slots if slot.name in trials.model.chosen]
    given_periods = [slot for slot in trials.periods if slot in chosen]

    def with_given(logs: np.ndarray, slots: Sequence[Slot]) -> np.ndarray:
        for slot in slots:
            logs = changed(logs, slot.span, space.given[slot.span])
        return logs

    found = [(logs, 0.0) for logs in _explore(trials, with_given(space.from_data, chosen), chosen)]
    handicap = A_TIE if chosen else 0.0
    if set(chosen) - set(given_periods):
        seed = with_given(space.from_data, given_periods)
        found += [(logs, handicap) for logs in _explore(trials, seed, given_periods)]
    if space.own_priors:
        found.append((with_given(space.typical, given_periods), handicap))
    if "noise_var" in space.own_priors:
        # If that prior allows too little noise, a length scale below the rows' spacing can stand in for the rest.
        for slot in trials.lengths:
            seed = changed(with_given(space.from_data, given_periods), -1, space.typical[-1])
            seed[slot.span] -= trials.depths[slot.name] + LENGTH_STEP
            found.append((seed, handicap))
    if given_periods:
        best = next(_explore(trials, space.from_data, []))
        if not all(np.isclose(best[slot.start], space.given[slot.start]) for slot in given_periods):
            found.append((best, _CLEARLY_BETTER))
    distinct: dict[bytes, Start] = {}
    for logs, nats in found:
        distinct.setdefault(logs.tobytes(), Start(trials.free_logs(logs), nats))
    return list(distinct.values())


def _explore(trials: Trials, logs: np.ndarray, kept: Sequence[Slot]) -> Iterator[np.ndarray]:
    """Greedy choices of periods, kernels' own suggestions and length scales, leaving ``kept`` alone."""
    seeds = [logs]
    for slot in trials.periods:
        if slot not in kept:
            seeds = [trial.logs for trial in _period_starts(trials, seeds, slot)] or seeds
    if signed := [slot for slot in trials.signed if slot not in kept]:
        seeds += [trial.logs for trial in highest(trials.random_trials(seeds[0], signed), _BEST_FEW)]
    for slot in trials.locations:
        if slot not in kept:
            seeds = [point for seed in seeds for point in trials.location_grid(seed, slot, _FIRST_PLACES)][:_MOST_SEEDS]
    for seed in [point for one in seeds for point in _suggested(trials, one, kept)]:
        open_ = [s for s in trials.lengths if s not in kept and (seed == trials.space.from_data)[s.span].all()]
        greedy = seed
        for slot in reversed(open_):
            greedy = highest(trials.length_trials(greedy, slot))[0].logs
        yield greedy
        if len(open_) > 1:
            # Like summands that start alike stay alike, so spread them out. The user's priors may tell them apart.
            for order in [open_, open_[::-1]] if trials.space.own_priors else [open_]:
                staggered = seed.copy()
                for slot, share in zip(order, np.linspace(0, 0.7, len(order)), strict=True):
                    staggered[slot.span] -= share * max(trials.depths[slot.name], 2)
                yield staggered


def _period_starts(trials: Trials, seeds: Sequence[np.ndarray], slot: Slot) -> list[Trial]:
    """The best periods of the periodogram and near the user's prior, and those that best pass for a trend."""
    cycles = highest((trial for seed in seeds for trial in trials.period_trials(seed, slot)), _BEST_FEW)
    grid = [trials.noisier(seeds[0], 1)]
    for length in trials.relative_lengths:
        if length.owner is slot.owner:
            grid = [point for one in grid for point in trials.length_grid(one, length)]
    # Among several parts, another one usually carries the trend.
    count = 1 if trials.model.kernel.parts else _BEST_FEW
    trend = highest((trial for point in grid for trial in trials.long_period_peaks(point, slot)), count)
    return cycles + trend + highest(trials.prior_period_peaks(seeds[0], slot), _BEST_FEW)


def _suggested(trials: Trials, logs: np.ndarray, kept: Sequence[Slot]) -> list[np.ndarray]:
    """Each kernel's own starting values. The last such kernel's best few all go on."""
    seeds, free = [logs], trials.space.free_slots
    for owner in dict.fromkeys(slot.owner for slot in free if slot.owner.suggests_starts()):
        slots = [slot for slot in free if slot.owner is owner]
        grid = []
        for values in owner.starts(*trials.signal(slots[0])):
            grid.append(seeds[0].copy())
            for slot in slots:
                if slot not in kept and slot.hyper.name in values:
                    grid[-1][slot.span] = np.ravel(slot.hyper.unconstrain(np.array(values[slot.hyper.name], float)))
        seeds = [trial.logs for trial in highest(map(trials.score, grid), _BEST_FEW)] or seeds
    return seeds
