"""Trial values of the hyperparameters at the data's own scales, scored by the log joint without any climb.

Vectors here hold all the logs, the fixed ones included. The noise variance, if there is one, is the last.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.fitting import newton
from gpframe.fitting.periodogram import find_periods
from gpframe.model import scales
from gpframe.model.joint import Model
from gpframe.model.points import GaussianPoint
from gpframe.parameters.naming import Slot
from gpframe.solvers.base import Need

#: Trial length scales are a factor of 3 apart, which a climb crosses in one step.
LENGTH_STEP = math.log(3)
#: Trial noise variances are a factor of 12 apart. The data's scale is 3% of y's variance, so the next is a third of it.
NOISE_STEP = math.log(12)
# A grid of length scales is spread out rather than given more points than this, so that its cost is bounded.
_MOST_LENGTHS = 7
# Signed hyperparameters have no scale to lay a grid on, so they get this many random trials.
_RANDOM_TRIALS = 64
#: Two periods whose logs are this close are taken to be the same period.
SAME_PERIOD = 0.02
# A period about as long as the data can pass for a trend, and the periodogram does not show it. These are the numbers
# of cycles across the data to try. They are dense near 1, where the likelihood peaks wherever y's two ends match.
_FEW_CYCLES = np.append(np.linspace(1.15, 0.65, 11), [0.5, 0.25, 0.125])
# Numbers of cycles to try on either side of the user's prior on a period. The likelihood's peaks are a cycle apart.
_AROUND_PRIOR = np.arange(-8, 8, 0.25)


@dataclass(frozen=True)
class Trial:
    """All the logs, and the log joint there."""

    logs: np.ndarray
    value: float


def highest(trials: Iterable[Trial], count: int = 1) -> list[Trial]:
    return sorted(trials, key=lambda trial: -trial.value)[:count]


def changed(logs: np.ndarray, where: slice | int, values: np.ndarray | float) -> np.ndarray:
    logs = logs.copy()
    logs[where] = values
    return logs


class Trials:
    """Proposes and scores trials on ``model``, which is exact and small. Periodograms use all the rows of ``whole``."""

    def __init__(self, model: Model, whole: Model) -> None:
        self.model, self.space, self.whole = model, model.space, whole
        free = self.space.free_slots
        self.periods = [slot for slot in free if slot.hyper.unit == "period" and not slot.shape]
        self.lengths = [slot for slot in free if slot.hyper.unit == "length"]
        self.locations = [slot for slot in free if slot.hyper.unit == "location" and not slot.hyper.per_column]
        self.signed = [slot for slot in free if slot.hyper.unit is None and slot.hyper.is_real]
        #: Length scales that are pure numbers, as the periodic kernel's is.
        self.relative_lengths = [
            slot for slot in free if slot.hyper.unit is None and slot.hyper.per_column and slot.hyper.is_positive
        ]
        #: For each length scale, the log of the data's scale over the shortest value that is worth a trial.
        self.depths = {slot.name: self._depth(slot) for slot in self.lengths}
        self.depths |= {slot.name: 2 * LENGTH_STEP for slot in self.relative_lengths}
        self._learns_noise = any(slot.name == "noise_var" for slot in free)
        amplitudes = scales.amplitude_entries(model.kernel, free)
        self._variances = [*amplitudes, -1] if amplitudes and self._learns_noise and not model.data.y_var.any() else []
        self._box = self.space.box()
        self._scored: dict[bytes, Trial] = {}
        self._periods: dict[str, list[float]] = {}

    def free_logs(self, logs: np.ndarray) -> np.ndarray:
        return np.clip(logs[self.space.free], *self._box)

    def score(self, logs: np.ndarray) -> Trial:
        """The trial at these logs, with its signal and noise variances scaled together if that fits y better."""
        if (key := logs.tobytes()) not in self._scored:
            self._scored[key] = self._score(self.free_logs(logs))
        return self._scored[key]

    def _score(self, x: np.ndarray) -> Trial:
        logs, point = self.space.full(x), newton.attempt(self.model.at, x, Need.VALUE)
        trial = Trial(logs, -math.inf if point is None else point.value)
        if not (self._variances and isinstance(point, GaussianPoint)) or (alpha := point.alpha()) is None:
            return trial
        # The profile likelihood: with q = yᵀK⁻¹y and n degrees of freedom, the best multiple of K is q/n.
        q, n = float(alpha @ point.local.residual), len(alpha) - self.model.mean.size
        if not (q > 0 and n > 0):
            return trial
        scaled = logs.copy()
        scaled[self._variances] += math.log(q / n)
        value = point.log_marginal_likelihood + (q - n - n * math.log(q / n)) / 2
        return highest([trial, Trial(scaled, value + self.space.log_prior(scaled[self.space.free]))])[0]

    def noisier(self, logs: np.ndarray, steps: float) -> np.ndarray:
        """With the noise this many steps higher, if it is learnt."""
        return changed(logs, -1, logs[-1] + steps * NOISE_STEP) if self._learns_noise else logs

    def length_grid(self, logs: np.ndarray, slot: Slot) -> list[np.ndarray]:
        """One length scale from the data's scale down to the spacing of the rows, and the other logs as they are."""
        steps = math.floor(self.depths[slot.name] / LENGTH_STEP)
        shrinkages = np.linspace(0, steps * LENGTH_STEP, min(steps + 1, _MOST_LENGTHS))
        return [changed(logs, slot.span, self.space.from_data[slot.span] - shrinkage) for shrinkage in shrinkages]

    def length_trials(self, logs: np.ndarray, slot: Slot) -> list[Trial]:
        """That grid, with the noise as it is and one step higher."""
        return [self.score(self.noisier(point, steps)) for point in self.length_grid(logs, slot) for steps in (0, 1)]

    def shorter_grid(self, logs: np.ndarray, slot: Slot) -> list[np.ndarray]:
        """One length scale at half steps below its value. Its columns keep their ratios."""
        room = self.depths[slot.name] + min((logs - self.space.from_data)[slot.span].min(), 0)
        count = min(max(math.floor(2 * room / LENGTH_STEP), 1), _MOST_LENGTHS)
        top = logs[slot.span] - max((logs - self.space.from_data)[slot.span].min(), 0)
        return [changed(logs, slot.span, top - k * LENGTH_STEP / 2) for k in range(1, count + 1)]

    def location_grid(self, logs: np.ndarray, slot: Slot, count: int) -> list[np.ndarray]:
        """A location at evenly spaced quantiles of its column. Each entry of a vector keeps to its own stretch."""
        levels = (np.arange(slot.size) + (np.arange(count)[:, None] + 0.5) / count) / slot.size
        places = np.quantile(self.columns(slot)[:, 0].cpu().numpy(), levels)
        return [changed(logs, slot.span, np.ravel(slot.hyper.unconstrain(place))) for place in places]

    def random_trials(self, logs: np.ndarray, slots: list[Slot]) -> list[Trial]:
        """Normal draws of signed hyperparameters, such as a projection's direction, at long and short length scales."""
        rng, found = np.random.default_rng(self.model.seed), []
        for index in range(_RANDOM_TRIALS):
            point = self.noisier(logs, 1)
            for slot in slots:
                point = changed(
                    point, slot.span, self.space.typical[slot.span] * (index % 2) + rng.normal(size=slot.size)
                )
            for slot in self.lengths:
                point = changed(point, slot.span, point[slot.span] - LENGTH_STEP * rng.uniform(0, 2))
            found.append(self.score(point))
        return found

    def period_trials(self, logs: np.ndarray, slot: Slot) -> list[Trial]:
        """One period at each value that the periodogram suggests, and the other logs as they are."""
        if slot.name not in self._periods:
            self._periods[slot.name] = self._periodogram_periods(slot)
        return [self.score(changed(logs, slot.start, period)) for period in self._periods[slot.name]]

    def long_period_peaks(self, logs: np.ndarray, slot: Slot) -> list[Trial]:
        """The local maxima among periods so long that the kernel hardly repeats within the data."""
        grid = self._period_grid(logs, slot, _FEW_CYCLES)
        # The kernel is then like an RBF whose length is the period times the relative length, so keep that product.
        for point in grid:
            for length in self.relative_lengths:
                if length.owner is slot.owner:
                    point[length.span] -= (point - logs)[slot.start]
        return self._peaks(grid)

    def prior_period_peaks(self, logs: np.ndarray, slot: Slot) -> list[Trial]:
        """The local maxima among periods near the mode of the user's prior, if there is one."""
        if slot.name not in self.space.own_priors:
            return []
        cycles = self._span(slot) / math.exp(self.space.typical[slot.start])
        return self._peaks(self._period_grid(logs, slot, cycles + _AROUND_PRIOR))

    def columns(self, slot: Slot) -> torch.Tensor:
        """The columns that the slot's kernel sees."""
        return _columns(self.model, slot)

    def signal(self, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """All the rows of the slot's columns, and y less its mean function."""
        return _columns(self.whole, slot).cpu().numpy().copy(), self.whole.residual.cpu().numpy().copy()

    def _periodogram_periods(self, slot: Slot) -> list[float]:
        (X, y), found = self.signal(slot), []
        for column in X.T:
            # The strongest peak may be a harmonic of the period.
            peaks = find_periods(column, y)
            found += np.log(peaks + [multiple * peak for peak in peaks[:1] for multiple in (2, 3)]).tolist()
        if slot.name in self.model.chosen:
            # If the data shows the user's period, only refine it. A far one could win by aliasing a trend.
            return [period for period in found if abs(period - self.space.given[slot.start]) < SAME_PERIOD] or found
        return found

    def _period_grid(self, logs: np.ndarray, slot: Slot, cycles: np.ndarray) -> list[np.ndarray]:
        """One period at each of these numbers of cycles across the data. A period that was given is not scanned."""
        if slot.name in self.model.chosen or not (span := self._span(slot)):
            return []
        return [changed(logs, slot.start, math.log(span / count)) for count in cycles if count > 0]

    def _peaks(self, grid: Iterable[np.ndarray]) -> list[Trial]:
        scan = [self.score(point) for point in grid]
        values = np.pad([trial.value for trial in scan], 1, constant_values=-np.inf)
        return [trial for i, trial in enumerate(scan) if values[i] < trial.value >= values[i + 2]]

    def _span(self, slot: Slot) -> float:
        X = _columns(self.whole, slot)
        return float((X.amax(0) - X.amin(0)).max())

    def _depth(self, slot: Slot) -> float:
        """The log of the data's scale over the median distance from a row to its nearest neighbour."""
        X = self.columns(slot)
        scale = np.exp(self.space.from_data[slot.span])
        if slot.hyper.per_column and slot.owner.groups:
            scale = scale[list(slot.owner.groups)]
        Z = (X - X[0]) / X.new_tensor(scale if slot.hyper.per_column else scale.max())
        gaps = torch.cdist(Z[:: math.ceil(len(Z) / 32)], Z, compute_mode="donot_use_mm_for_euclid_dist")
        return -math.log(min(float(gaps.masked_fill(gaps == 0, math.inf).amin(1).median()), 1.0))


def _columns(model: Model, slot: Slot) -> torch.Tensor:
    return next(X for part in model.components for node, X in part.visit(model.data.X) if node is slot.owner)
