"""The posterior mode of the log-hyperparameters.

An evaluation costs n³, so the search happens on a small random subset. Its best result is carried up
through subsets three times as large, and the full data needs only the last few Newton steps.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.errors import FactorizationError
from gpframe.inference import newton
from gpframe.inference.base import Inference, Mode, Result, Tick
from gpframe.inference.climb import PRECISE_ROWS, Climber, Optimum
from gpframe.inference.starts import Search
from gpframe.model import Model
from gpframe.solvers.base import Need

_GROWTH = 3
# The fewest rows to search on. Several parts need more, to be told apart.
_SEARCH_ROWS, _SEARCH_ROWS_COMPOSITE = 100, 250
# Up to this many rows, a subset's verdict that a column is irrelevant is not trusted.
_SECOND_CHANCE_ROWS = 2000
# An approximate solver starts from an exact fit of this many rows.
_PILOT_ROWS = 750
# A warm start is for speed, and stops this many nats sooner.
_WARM_TOLERANCE = 0.02


@dataclass(frozen=True)
class MAP(Inference):
    """The single most probable setting of the log-hyperparameters."""

    name = "map"

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        return Result(mode.x, mode.converged)


class ModeFinder:
    """Finds the mode or, for a solver that is tuned in stages, an exact pilot's. ``best`` is the latest climb's end."""

    def __init__(self, model: Model, climber: Climber) -> None:
        self.model, self.climber, self.order = model, climber, climber.order
        self.stages = model.solver.stages(model.problem)
        #: How many rows ``best`` was found on.
        self.rows = len(model.data)
        #: Where the search's climbs ended.
        self.met: list[np.ndarray] = []

    def find(self, start: np.ndarray | None = None) -> Optimum:
        """Search from scratch or, given a start, only climb from it."""
        if start is None:
            self._search()
        elif self.stages:
            self.best = self.climber.climb(self.climber.staged(self.model, self.stages[0], start), start)
        else:
            self.best = self.climber.climb(self.model, start, last=True, enough=_WARM_TOLERANCE)
        return self.best

    def ladder(self) -> list[Model]:
        """Exact models on more and more rows. The last is the model itself, or else the pilot."""
        model = self.model
        n = min(len(model.data), _PILOT_ROWS) if self.stages else len(model.data)
        fewest = _SEARCH_ROWS_COMPOSITE if model.kernel.parts else _SEARCH_ROWS
        sizes = [n // _GROWTH**level for level in range(n.bit_length(), 0, -1) if n // _GROWTH**level >= fewest]
        ladder = [model.on(self.order[:size]) for size in [*sizes, n][: len(sizes) + bool(self.stages)]]
        return ladder + [model] * (not self.stages)

    def _search(self) -> None:
        model, ladder = self.model, self.ladder()
        self.best = self._best_of_starts(search := Search(ladder[0], model))
        for rung in ladder[1:]:
            second_chance = model.likelihood.has_noise and len(rung.data) <= _SECOND_CHANCE_ROWS
            x = _reopened(model, self.best.x) if second_chance else self.best.x
            self.best = self.climber.climb(rung, x, last=rung is model)
        self.rows = len(ladder[-1].data)
        self._look_closer(search)

    def _best_of_starts(self, search: Search) -> Optimum:
        results, failure = [], None
        for start in search.starts():
            try:
                results.append((self.climber.climb(search.model, start.x, search.model is self.model), start.handicap))
            except FactorizationError as error:
                failure = error
        if not results:
            assert failure is not None
            raise failure
        self.met += [optimum.x for optimum, _ in results]
        return max(results, key=lambda result: result[0].value - result[1])[0]

    def _look_closer(self, first: Search) -> None:
        """A random subset takes structure finer than its own spacing for noise. A block of neighbours does not."""
        model, smallest, size = self.model, first.model, len(first.model.data)
        block = smallest if size == len(model.data) else model.on(_neighbourhood(model, self.order[0], size))
        search, logs = first if block is smallest else Search(block, model), model.space.full(self.best.x)
        finer, margin = search.finer(logs), 3 + len(model.space.free)  # About what a climb gains.
        if finer is None or search.score(finer) < search.score(logs) - margin * (block is smallest):
            return
        rival = self.climber.climb(block, finer[model.space.free], last=block is model)
        self.met.append(rival.x)
        if block is not smallest:
            shrinkage = max((logs - model.space.full(rival.x))[slot.span].max() for slot in search.lengths)
            if rival.value < search.score(logs) + margin or shrinkage < 1:
                return
            if self.stages:
                self.best = max(map(self._judged, (self.best, rival)), key=lambda optimum: optimum.value)
                return
            if len(model.data) > PRECISE_ROWS:
                self.best.point = None  # Two large factors at once would double the memory.
            # Structure that is really there shows on all the rows at once, before any climb.
            trial = newton.attempt(model.at, rival.x, Need.VALUE)
            if trial is None or trial.value < self.best.value - margin:
                return
            trial = self.best.point = None
            rival = self.climber.climb(model, rival.x, last=True)
        self.best = max(self.best, rival, key=lambda optimum: optimum.value)

    def _judged(self, optimum: Optimum) -> Optimum:
        """With its value on the solver's first stage."""
        model, x = self.climber.staged(self.model, self.stages[0], optimum.x), optimum.x
        if not model.solver.streams:  # Neighbours are cheap enough to be judged after a climb.
            climbed = self.climber.climb(model, x)
            return replace(optimum, x=climbed.x, value=climbed.value, point=None)
        point = newton.attempt(model.at, x, Need.VALUE)
        return replace(optimum, value=-math.inf if point is None else point.value, point=None)


def _reopened(model: Model, x: np.ndarray) -> np.ndarray:
    """Bring back the columns that a subset switched off.

    More rows may see that they matter, but a very long length scale has no gradient to say so. One
    that is too short soon grows again.
    """
    space = model.space
    logs = space.full(x)
    for slot in space.free_slots:
        if slot.hyper.unit == "length" and slot.size > 1:
            stretch = (logs - space.typical)[slot.span]
            logs[slot.span] -= np.maximum(stretch - max(1.0, stretch.min() + 1.5), 0)
    return logs[space.free]


def _neighbourhood(model: Model, row: torch.Tensor, size: int) -> torch.Tensor:
    """The rows nearest to one row, in standardised columns."""
    Z = model.data.X - model.data.X[row]
    spread = Z.std(0)
    return (Z / torch.where(spread > 0, spread, 1.0)).square().sum(1).argsort(stable=True)[:size]
