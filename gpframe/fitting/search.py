"""The posterior mode of the log-hyperparameters.

An evaluation costs n³, so the search happens on a small random subset. Its best result is carried up
through subsets three times as large, and the full data needs only the last few Newton steps.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.fitting import newton, wide
from gpframe.fitting.climb import PRECISE_ROWS, Climber, Optimum
from gpframe.fitting.hops import climb_gain, length_hops, patterned_column, random_hops
from gpframe.fitting.starts import Start, first_starts
from gpframe.fitting.trials import FINE_STEP, LENGTH_STEP, SEARCH_ROWS, Trials, highest
from gpframe.fitting.tuning import ModelTuner, Tuned
from gpframe.model import scales
from gpframe.model.joint import Model
from gpframe.parameters.matrices import identity
from gpframe.solvers.base import Need
from gpframe.solvers.exact import Exact

# Each subset has this many times the rows of the one before, so it costs far more than all of those together.
_GROWTH = 3
# A kernel with several parts needs more rows, to tell the parts apart.
_SEARCH_ROWS_COMPOSITE = 250
# Up to this many rows it is cheap to doubt a smaller subset: that a column is irrelevant, or that the rest is noise.
_SECOND_CHANCE_ROWS = 2000
#: On a subset of the rows, a mode is kept unless it is this many nats behind, since more rows may favour it.
HOPELESS = 20.0
# A z score of the residuals' autocorrelation that is worth a new search. Chance gives it in one column of 30,000.
_SIGNIFICANT = 4.0
# A final climb takes its last step when that promises this many nats for each hyperparameter.
_ENOUGH_EACH = 4e-3
# A warm start is for speed. It takes its last step when that promises this many nats, a fifth of a standard deviation.
_WARM_ENOUGH = 0.02


class ModeFinder:
    """Finds the mode or, for a solver that tunes from there, an exact pilot's. ``best`` is the latest climb's end."""

    def __init__(self, model: Model, climber: Climber) -> None:
        self.model, self.climber, self.order = model, climber, climber.order
        #: How many rows the search ends on.
        self.rows = min(model.solver.pilot_rows(model.problem), len(model.data))
        #: Whether the search is only a pilot. If not, the model is exact on all its rows, and needs no further tuning.
        self.is_pilot = self.rows < len(model.data) or not isinstance(model.solver, Exact)
        #: Where the search's climbs ended, but for the hopeless ones.
        self.met: list[np.ndarray] = []
        # The value at which each of those climbs ended, the hopeless ones included.
        self._heights: list[float] = []

    def find(self, start: np.ndarray | None = None, seen_rows: int | None = None) -> Optimum:
        """Search from scratch or, given a start, only climb from it.

        If the start was found on only ``seen_rows`` of the rows, the search goes on from there.
        """
        if start is None:
            self._search()
        elif seen_rows is not None and seen_rows < len(self.model.data):
            ladder, self.best = self.ladder(), Optimum(start, -math.inf, False, identity(len(start)))
            self._carry([rung for rung in ladder[:-1] if len(rung.data) > seen_rows] + ladder[-1:], len(ladder[0].data))
        elif self.is_pilot:
            # A climb on the pilot's few rows could lose the start's fine structure, so they give only the curvature.
            evaluate = functools.partial(wide.WidePoint, self.top) if wide.is_wide(self.top) else self.top.at
            point: newton.Evaluated | None = newton.attempt(evaluate, start, Need.CURVATURE)
            information = point.slope(rough=True).information if point else None
            self.best = Optimum(start, -math.inf, False, identity(len(start)) if information is None else information)
        else:
            self.best = self.climber.climb(self.model, start, last=True, enough=_WARM_ENOUGH)
        return self.best

    @functools.cached_property
    def top(self) -> Model:
        """The exact model that the search ends on."""
        return self.model.on(self.order[: self.rows]) if self.is_pilot else self.model

    def ladder(self) -> list[Model]:
        """Exact models on more and more rows. The last is the model itself, or else the pilot."""
        model, n = self.model, self.rows
        fewest = _SEARCH_ROWS_COMPOSITE if model.kernel.parts else SEARCH_ROWS
        sizes = [n // _GROWTH**level for level in range(n.bit_length(), 0, -1) if n // _GROWTH**level >= fewest]
        return [*(model.on(self.order[:size]) for size in sizes), self.top]

    def _search(self) -> None:
        model, ladder = self.model, self.ladder()
        trials = Trials(ladder[0], model)
        self.best = self._hop(trials, self._best_climb(trials, first_starts(trials)))
        self._carry(ladder[1:], len(ladder[0].data))

    def _carry(self, rungs: list[Model], first_rows: int) -> None:
        """Climb on more and more rows, and doubt what fewer of them showed."""
        model = self.model
        for rung in rungs:
            second_chance = model.likelihood.has_noise and len(rung.data) <= _SECOND_CHANCE_ROWS
            x = _reopened(model, self.best.x) if second_chance else self.best.x
            self.best = self.climber.climb(rung, x, last=rung is model)
            if second_chance:
                self.best.point = self.best.point or rung.at(self.best.x)
                if patterned_column(self.best.point, rung.data.X, _SIGNIFICANT) is not None:
                    self.best = self._hop(Trials(rung, model), self.best)
        if first_rows < len(model.data):
            self._look_closer(first_rows)

    def _hop(self, trials: Trials, best: Optimum) -> Optimum:
        """Hop from the best mode, and start again from each higher one, until all the hops from one mode fail."""
        rng = np.random.default_rng(self.model.seed)
        while True:
            hops = chain(length_hops(trials, best), random_hops(trials, best, rng, self._heights))
            ends = (self._best_climb(trials, [Start(trial.logs)], best) for trial in hops)
            if (higher := next((end for end in ends if end.value > best.value), None)) is None:
                return best
            best = higher

    def _best_climb(self, trials: Trials, starts: Iterable[Start], best: Optimum | None = None) -> Optimum:
        """The highest end, or ``best`` if none beats it. Only a climb that leads the others is taken to the top."""
        model, record, failure = trials.model, best.value if best else -math.inf, None
        final = len(model.data) == len(self.model.data)
        # Several shape parameters can form a ridge, along which a short step says little about what is left to gain.
        enough = _ENOUGH_EACH * len(model.space.free) if len(trials.shapes) == 1 else 0.0
        for start in starts:
            try:
                x = trials.free_logs(start.logs)
                end = self.climber.climb(model, x, final and not best, enough=enough, to_beat=record + start.handicap)
                self._heights.append(end.value)
                if end.value - start.handicap > record:
                    best = end = self.climber.climb(model, end.x, True, enough=enough) if final and best else end
                    record = end.value - start.handicap
                if end.value > record - HOPELESS:
                    self.met.append(end.x)
            except FactorizationError as error:
                failure = error
        if best is None:
            assert failure is not None
            raise failure
        return best

    def _look_closer(self, size: int) -> None:
        """A random subset takes structure finer than its own spacing for noise. A block of neighbours does not."""
        model, logs = self.model, self.model.space.full(self.best.x)
        block = Trials(model.on(scales.nearest_rows(model.data.X, int(self.order[0]), size)), model)
        # What the fit calls noise is all that is left to explain, so the trials have less of it.
        seed, margin = block.revived(logs), climb_gain(block)
        finer = highest(
            block.score(block.noisier(point, steps))
            for slot in block.lengths
            for point in block.grid(seed, slot)
            if (logs - point)[slot.span].max() > LENGTH_STEP + FINE_STEP
            for steps in (-1, 0)
        )
        if not finer or finer[0].value < (known := block.score(logs).value):
            return
        rival = self.climber.climb(block.model, block.free_logs(finer[0].logs))
        shrinkage = max((logs - model.space.full(rival.x))[slot.span].max() for slot in block.lengths)
        if rival.value < known + margin or shrinkage < LENGTH_STEP:
            return
        self.met.append(rival.x)
        if self.is_pilot:
            self.best = max(map(self._judged, (self.best, rival)), key=lambda optimum: optimum.value)
            return
        if len(model.data) > PRECISE_ROWS:
            self.best.point = None  # Two large factors at once would double the memory.
        # Structure that is really there shows on all the rows at once, before any climb.
        trial = newton.attempt(model.at, rival.x, Need.VALUE)
        if trial is None or trial.value < self.best.value - margin:
            return
        trial = self.best.point = None
        self.best = max(self.best, self.climber.climb(model, rival.x, last=True), key=lambda optimum: optimum.value)

    def _judged(self, optimum: Optimum) -> Optimum:
        """With the value that the solver gives it on more rows."""
        scored = self.model.solver.score(ModelTuner(self.model, self.climber), Tuned(self.top, optimum))
        assert isinstance(scored, Tuned)
        return replace(optimum, x=scored.best.x, value=scored.value, point=None)


def _reopened(model: Model, x: np.ndarray) -> np.ndarray:
    """Bring back the columns that a subset switched off.

    More rows may see that they matter, but a very long length scale has no gradient to say so. One
    that is too short soon grows again.
    """
    space = model.space
    logs = space.full(x)
    for slot in space.free_slots:
        if slot.hyper.unit == "length" and slot.size > 1:
            stretch = (logs - space.from_data)[slot.span]
            logs[slot.span] -= np.maximum(stretch - max(stretch.min(), 0) - LENGTH_STEP, 0)
    return logs[space.free]
