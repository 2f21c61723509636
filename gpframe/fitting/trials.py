"""Trial values of the hyperparameters at the data's own scales, scored by the log joint without any climb.

Vectors here hold all the logs, the fixed ones included. The noise variance, if there is one, is the last.
"""

import functools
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

#: The fewest rows to search on. Below this an evaluation's fixed cost outweighs its factorisation.
SEARCH_ROWS = 100
#: Trial length scales are a factor of 3 apart, which a climb crosses in one step.
LENGTH_STEP = math.log(3)
#: Near a mode they are half as far apart, since a narrow peak of finer structure could lie between them.
FINE_STEP = LENGTH_STEP / 2
#: Trial noise variances are a factor of 12 apart. The data's scale is 3% of y's variance, so the next is a third of it.
NOISE_STEP = math.log(12)
#: A grid or a draw that the data do not bound goes this many steps from the typical value.
REACH = 3
# The periodogram's strongest peak may be any harmonic of the period up to this one.
_HARMONICS = 3
# A period that the user gave is refined by a peak of the periodogram whose log is this close.
_SAME_PERIOD = 0.02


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


def is_rugged(slot: Slot) -> bool:
    """Whether the log joint tends to have many peaks along it, as along a period, a location or a signed weight."""
    return slot.hyper.unit == "period" or slot.hyper.is_real


class Trials:
    """Proposes and scores trials on ``model``, which is exact and small. Periodograms use all the rows of ``whole``."""

    def __init__(self, model: Model, whole: Model) -> None:
        self.model, self.space, self.whole = model, model.space, whole
        free = self.space.free_slots
        #: The free hyperparameters other than variances.
        self.shapes = [slot for slot in free if slot.hyper.unit not in ("variance", "noise")]
        self.lengths = [slot for slot in free if slot.hyper.unit == "length"]
        #: For each length scale, the log of the data's scale over the shortest value that is worth a trial.
        self.depths = {slot.name: self._depth(slot) for slot in self.lengths}
        #: Every trial so far.
        self.scored: dict[bytes, Trial] = {}
        # A dispersion is a noise too. Either is the last of the logs.
        last = self.space.slots[-1]
        self._learns_noise = last in free and last.hyper.unit == "noise" and last.owner.kind == "likelihood"
        amplitudes = scales.amplitude_entries(model.kernel, free)
        all_learnt = self._learns_noise and not model.targets(self.space.centre).known.any()
        noises = [s for s in self.space.slots if s.owner is last.owner and s.hyper.unit in ("variance", "noise")]
        of_noise = [i for slot in noises for i in range(slot.start, slot.span.stop)]
        self._variances = [*amplitudes, *of_noise] if amplitudes and all_learnt and {*noises} <= {*free} else []
        self._box = self.space.box()

    def free_logs(self, logs: np.ndarray) -> np.ndarray:
        return np.clip(logs[self.space.free], *self._box)

    def score(self, logs: np.ndarray) -> Trial:
        """The trial at these logs, with its signal and noise variances scaled together if that fits y better."""
        if (key := logs.tobytes()) not in self.scored:
            self.scored[key] = self._score(self.free_logs(logs))
        return self.scored[key]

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

    def revived(self, logs: np.ndarray) -> np.ndarray:
        """With the variances back at the data's scale, since a part that is switched off has no gradient."""
        for slot in self.space.free_slots:
            if slot.hyper.unit == "variance":
                logs = changed(logs, slot.span, self.space.from_data[slot.span])
        return logs

    def grid(self, logs: np.ndarray, slot: Slot) -> list[np.ndarray]:
        """One hyperparameter at each of its trial values, and the other logs as they are."""
        centre, steps = self.space.from_data[slot.span], np.arange(-REACH, REACH + 1)
        if slot.hyper.unit == "length":
            values = [centre - step * LENGTH_STEP for step in range(int(self.depths[slot.name] / LENGTH_STEP) + 1)]
        elif slot.hyper.unit == "period":
            values = [] if slot.shape else [*self._periods[slot.name]]
        elif slot.hyper.unit == "location":
            values = [self._places(slot, level) for level in (steps + REACH + 1) / (len(steps) + 1)]
        elif slot.hyper.per_column:  # A length scale that is a pure number, as the periodic kernel's is.
            values = [centre - step * LENGTH_STEP for step in range(REACH)]
        else:
            values = [centre + step * NOISE_STEP for step in steps]
        return [changed(logs, slot.span, value) for value in values]

    def scan(self, logs: np.ndarray, slot: Slot) -> list[Trial]:
        """That grid. A length scale is tried with more noise too."""
        levels = (0, 1) if slot in self.lengths else (0,)
        return [self.score(self.noisier(point, steps)) for point in self.grid(logs, slot) for steps in levels]

    def drawn(self, logs: np.ndarray, slots: Iterable[Slot], rng: np.random.Generator) -> Trial:
        """With these hyperparameters drawn at random: at the data's scales, or some of them near the user's priors."""
        logs, trust = logs.copy(), rng.uniform()
        for slot in slots:
            centre, unit, size = self.space.from_data[slot.span], slot.hyper.unit, slot.size
            if slot.name in self.space.own_priors and rng.uniform() < trust:
                values = rng.normal(self.space.typical[slot.span], LENGTH_STEP)
            elif unit == "length":
                values = centre + rng.uniform(-self.depths[slot.name] - LENGTH_STEP, LENGTH_STEP, size)
            elif unit == "period":
                values = np.array([self._random_period(slot, rng) for _ in range(size)])
            elif unit == "location":
                values = self._places(slot, rng.uniform())
            elif unit == "noise":
                values = centre + NOISE_STEP * (1 - rng.exponential(REACH))
            else:
                values = rng.logistic(centre - LENGTH_STEP * slot.hyper.per_column * slot.hyper.is_positive)
            logs[slot.span] = values
        return self.score(logs)

    def columns(self, slot: Slot) -> torch.Tensor:
        """The columns that the slot's component sees."""
        return _columns(self.model, slot)

    def signal(self, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """All the rows of the slot's columns, and y less its mean function."""
        return _columns(self.whole, slot).cpu().numpy().copy(), self.whole.residual.cpu().numpy().copy()

    def _random_period(self, slot: Slot, rng: np.random.Generator) -> float:
        """The log of a periodogram's peak, of a period about as long as the data, or of any that the rows resolve.

        A long period can pass for a trend, and the periodogram does not show it.
        """
        X = self.columns(slot).cpu().numpy()
        span = math.log(np.ptp(X, axis=0).max() or 1)
        sources = [self._periods[slot.name], [rng.laplace(span, FINE_STEP)], [span - rng.uniform(0, math.log(len(X)))]]
        return rng.choice([rng.choice(source) for source in sources if source])

    @functools.cached_property
    def _periods(self) -> dict[str, list[float]]:
        return {slot.name: self._periodogram_periods(slot) for slot in self.shapes if slot.hyper.unit == "period"}

    def _periodogram_periods(self, slot: Slot) -> list[float]:
        (X, y), found = self.signal(slot), []
        for column in X.T:
            peaks = find_periods(column, y)
            found += np.log([*np.outer(peaks[:1], np.arange(_HARMONICS) + 1).ravel(), *peaks[1:]]).tolist()
        if slot.name in self.model.chosen:
            # If the data shows the user's period, only refine it. A far one could win by aliasing a trend.
            return [period for period in found if abs(period - self.space.given[slot.start]) < _SAME_PERIOD] or found
        return found

    def _places(self, slot: Slot, level: float) -> np.ndarray:
        """A location at this quantile of its column. Each entry of a vector keeps to its own stretch."""
        X = self.columns(slot).cpu().numpy()
        if slot.hyper.per_column:
            return np.ravel(slot.hyper.unconstrain(np.resize(np.quantile(X, level, axis=0), slot.shape)))
        return np.ravel(slot.hyper.unconstrain(np.quantile(X[:, 0], (np.arange(slot.size) + level) / slot.size)))

    def _depth(self, slot: Slot) -> float:
        """The log of the data's scale over the median distance from a row to its nearest neighbour."""
        X = self.columns(slot)
        scale = np.exp(self.space.from_data[slot.span])
        if slot.hyper.per_column and slot.owner.groups:
            scale = scale[list(slot.owner.groups)]
        Z = (X - X[0]) / X.new_tensor(scale if slot.hyper.per_column else scale.max())
        gaps = torch.cdist(Z[:: len(Z) // SEARCH_ROWS + 1], Z, compute_mode="donot_use_mm_for_euclid_dist")
        return -math.log(min(float(gaps.masked_fill(gaps == 0, math.inf).amin(1).median()), 1.0))


def _columns(model: Model, slot: Slot) -> torch.Tensor:
    return next(X for part in model.components for node, X in part.visit(model.data.X) if node is slot.owner)
