"""Where to start climbing: the user's values, and the best of a few that the data suggests."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.inference import newton
from gpframe.inference.periodogram import find_periods
from gpframe.kernels.naming import Slot
from gpframe.model import Model
from gpframe.solvers.base import Need

# Trial length scales are this factor apart, and at most this many.
_LENGTH_STEP, _MOST_LENGTHS = 3.0, 7
# Trial noise levels, as multiples of the typical one.
_NOISE_FACTORS = (1.0, 12.0)
_LOG_LEFTOVER = math.log(0.03)
# Peaks of the periodogram to try, and how many periods are then climbed from.
_PEAKS, _PERIODS_CLIMBED = 4, 3
# A peak within this share of a given period is that period.
_NEAR = 0.02
# By how many nats a start without the user's period must beat those with it.
_CLEARLY_BETTER = 10.0
# Within this many nats the user's start wins, so that like summands keep the roles they were given.
_A_TIE = 0.5


@dataclass(frozen=True)
class Start:
    """Free logs, and the nats that a climb from them must concede."""

    x: np.ndarray
    handicap: float = 0.0


class Search:
    """Scores trial values on a small model by the log joint alone. Vectors here hold all the logs."""

    def __init__(self, model: Model, whole: Model) -> None:
        self.model, self.space, self.whole = model, model.space, whole
        self.free = self.space.free_slots
        self.lengths = [slot for slot in self.free if slot.hyper.unit == "length"]
        self.periods = [slot for slot in self.free if slot.hyper.unit == "period" and not slot.shape]
        self._box = self.space.box()
        self._scores: dict[bytes, float] = {}
        self._depths = {slot.name: self._depth(slot) for slot in self.lengths}

    def starts(self) -> list[Start]:
        chosen = [slot for slot in self.free if slot.name in self.model.chosen]
        given_periods = [slot for slot in self.periods if slot in chosen]
        typical = self.space.typical.copy()
        found = []
        if chosen:
            seed = self._with_given(typical, chosen)
            found += [self._start(logs) for logs in self._explore(seed, kept=chosen)]
        if set(chosen) - set(given_periods) or not chosen:
            seed = self._with_given(typical, given_periods)
            handicap = _A_TIE if found else 0.0
            found += [self._start(logs, handicap) for logs in self._explore(seed, kept=given_periods)]
        if given_periods:
            best = next(self._explore(typical, kept=[]))
            if any(abs(best[slot.start] - self.space.given[slot.start]) > 1e-3 for slot in given_periods):
                found.append(self._start(best, _CLEARLY_BETTER))
        return list({start.x.tobytes(): start for start in reversed(found)}.values())[::-1]

    def regimes(self) -> list[np.ndarray]:
        """Free logs for every trial length scale with little noise and with much."""
        seed = self.space.full(self.starts()[0].x)
        trials = [trial for slot in self.lengths for trial in self._length_trials(self._without_fit(seed, slot), slot)]
        return [self._start(logs).x for logs in trials]

    def finer(self, logs: np.ndarray) -> np.ndarray | None:
        """The best trial with a length scale well short of its value in ``logs``."""
        trials = []
        for slot in self.lengths:
            # What the fit calls noise is all that is left to explain, so trial noise is a share of that.
            for trial in self._length_trials(self._without_fit(logs, slot), slot, noise=logs[-1] + _LOG_LEFTOVER):
                if (trial[slot.span] - logs[slot.span]).min() < -math.log(2 * _LENGTH_STEP):
                    trials.append(trial)
        return self._best(trials) if trials else None

    def score(self, logs: np.ndarray) -> float:
        if (key := logs.tobytes()) not in self._scores:
            point = newton.attempt(self.model.at, self._start(logs).x, Need.VALUE)
            self._scores[key] = -math.inf if point is None else point.value
        return self._scores[key]

    def _best(self, trials: Sequence[np.ndarray]) -> np.ndarray:
        return trials[0] if len(trials) == 1 else max(trials, key=self.score)

    def _start(self, logs: np.ndarray, handicap: float = 0.0) -> Start:
        return Start(np.clip(logs[self.space.free], *self._box), handicap)

    def _with_given(self, logs: np.ndarray, slots: Sequence[Slot]) -> np.ndarray:
        logs = logs.copy()
        for slot in slots:
            logs[slot.span] = self.space.given[slot.span]
        return logs

    def _without_fit(self, logs: np.ndarray, slot: Slot) -> np.ndarray:
        """Forget what was learnt about one part of the kernel, which may have collapsed."""
        logs = logs.copy()
        for other in self.free:
            if other.hyper.unit == "variance" or other is slot:
                logs[other.span] = self.space.typical[other.span]
        return logs

    def _explore(self, logs: np.ndarray, kept: Sequence[Slot]) -> Iterator[np.ndarray]:
        """Greedy choices of periods, kernels' own suggestions and length scales, leaving ``kept`` alone."""
        seeds = [logs]
        for slot in self.periods:
            if slot not in kept:
                trials = [trial for seed in seeds for trial in self._period_trials(seed, slot)]
                seeds = sorted(trials, key=self.score, reverse=True)[:_PERIODS_CLIMBED]
        for seed in [trial for one in seeds for trial in self._suggested(one, kept)]:
            open_ = [s for s in self.lengths if s not in kept and (seed == self.space.typical)[s.span].all()]
            greedy = seed
            for slot in reversed(open_):
                greedy = self._best(self._length_trials(greedy, slot, kept))
            if len(open_) < 2 or any((greedy != seed)[slot.span].any() for slot in open_):
                yield greedy
            if len(open_) > 1:
                # Like summands that start alike stay alike. Spread them out, the slowest first.
                staggered = seed.copy()
                for slot, share in zip(open_, np.linspace(0, 0.7, len(open_)), strict=True):
                    staggered[slot.span] -= share * max(self._depths[slot.name], 2)
                yield staggered

    def _depth(self, slot: Slot) -> float:
        """The log of the typical length over the spacing of the rows."""
        X = self._columns(self.model, slot)
        scale = np.exp(self.space.typical[slot.span])
        if slot.hyper.per_column and slot.owner and slot.owner.groups:
            scale = scale[list(slot.owner.groups)]
        Z = (X - X[0]) / X.new_tensor(scale if slot.hyper.per_column else scale.max())
        gaps = torch.cdist(Z[:: math.ceil(len(Z) / 32)], Z, compute_mode="donot_use_mm_for_euclid_dist")
        return -math.log(min(float(gaps.masked_fill(gaps == 0, math.inf).amin(1).median()), 1.0))

    def _length_trials(
        self, logs: np.ndarray, slot: Slot, kept: Sequence[Slot] = (), noise: float | None = None
    ) -> list[np.ndarray]:
        """From the typical length down to the spacing of the rows, each with little noise and with much."""
        count = 1 + math.floor(self._depths[slot.name] / math.log(_LENGTH_STEP))
        learnt = [other for other in self.free if other.name == "noise_var" and other not in kept]
        trials = []
        for shrink in np.linspace(0, (count - 1) * math.log(_LENGTH_STEP), min(count, _MOST_LENGTHS)):
            for factor in _NOISE_FACTORS if learnt else (1.0,):
                trial = logs.copy()
                trial[slot.span] -= shrink
                for other in learnt:
                    trial[other.span] = (self.space.typical[-1] if noise is None else noise) + math.log(factor)
                trials.append(trial)
        return trials

    def _period_trials(self, logs: np.ndarray, slot: Slot) -> list[np.ndarray]:
        X, y = self._signal(slot)
        candidates = []
        for column in X.T:
            # The strongest peak may be a harmonic of the period.
            peaks = find_periods(column, y, _PEAKS)
            candidates += peaks + [multiple * peak for peak in peaks[:1] for multiple in (2, 3)]
        if slot.name in self.model.chosen:
            # If the data shows the user's period, only refine it. A far one could win by aliasing a trend.
            given = math.exp(self.space.given[slot.start])
            candidates = [period for period in candidates if abs(period / given - 1) < _NEAR] or candidates
        trials = []
        for period in candidates:
            trials.append(logs.copy())
            trials[-1][slot.start] = math.log(period)
        return trials or [logs]

    def _suggested(self, logs: np.ndarray, kept: Sequence[Slot]) -> list[np.ndarray]:
        """Each kernel's own starting values. The last such kernel's best few all go on."""
        seeds = [logs]
        for owner in dict.fromkeys(slot.owner for slot in self.free if slot.owner and slot.owner.suggests_starts()):
            slots = [slot for slot in self.free if slot.owner is owner]
            trials = []
            for values in owner.starts(*self._signal(slots[0])):
                trials.append(seeds[0].copy())
                for slot in slots:
                    if slot not in kept and slot.hyper.name in values:
                        trials[-1][slot.span] = np.log(values[slot.hyper.name])
            seeds = sorted(trials, key=self.score, reverse=True)[:_PERIODS_CLIMBED] or seeds
        return seeds

    @staticmethod
    def _columns(model: Model, slot: Slot) -> torch.Tensor:
        return next(X for node, X in model.kernel.visit(model.data.X) if node is slot.owner)

    def _signal(self, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """All the rows of the slot's columns, and y less its mean function."""
        data = self.whole.data
        residual = self.whole.likelihood.proxy(data.y) - self.whole.mean.offset(data.X)
        return self._columns(self.whole, slot).cpu().numpy().copy(), residual.cpu().numpy()
