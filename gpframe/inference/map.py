"""The posterior mode of the log-hyperparameters.

An evaluation costs n³, so the search happens on a small random subset. Its best result is carried up
through subsets three times as large, and the full data needs only the last few Newton steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.errors import FactorizationError
from gpframe.inference import newton
from gpframe.inference.base import Inference, Result, Tick
from gpframe.inference.starts import Search
from gpframe.model import Model, Point
from gpframe.solvers.base import Need

Optimum = newton.Optimum[Point]

_GROWTH = 3
# The fewest rows to search on. Several parts need more, to be told apart.
_SEARCH_ROWS, _SEARCH_ROWS_COMPOSITE = 100, 250
# The last climb ends when a step promises less than this many nats times n², and at most a tenth of
# one. Small problems can afford the last digits, and in large ones they change nothing.
_TOLERANCE = 2e-8
# Up to this many rows, a subset's verdict that a column is irrelevant is not trusted.
_SECOND_CHANCE_ROWS = 2000


@dataclass(frozen=True)
class MAP(Inference):
    """The single most probable setting of the log-hyperparameters."""

    name = "map"

    def run(self, model: Model, rng: np.random.Generator, tick: Tick) -> Result:
        mode = find_mode(model, rng, tick)
        return Result(mode.x, converged=mode.converged, point=mode.point)


def find_mode(model: Model, rng: np.random.Generator, tick: Tick) -> Optimum:
    n = len(model.data)
    fewest = _SEARCH_ROWS_COMPOSITE if model.kernel.parts else _SEARCH_ROWS
    sizes = [n // _GROWTH**level for level in range(n.bit_length(), 0, -1) if n // _GROWTH**level >= fewest]
    order = torch.as_tensor(rng.permutation(n), device=model.data.y.device)
    ladder = [*(model.on(order[:size]) for size in sizes), model]

    def climb(rung: Model, x: np.ndarray) -> Optimum:
        def evaluate(x: np.ndarray, need: Need) -> Point:
            tick(f"{len(rung.data):,} rows")
            return rung.at(x, need)

        tolerance = min(_TOLERANCE * n * n, 0.1) + 1e-4 if rung is model else newton.ROUGH_GAIN
        refresh = math.ceil(model.kernel.linearization_cost() / 5)
        return newton.maximize(evaluate, x, model.space.box(), tolerance, refresh=refresh)

    best = _best_of_starts(Search(ladder[0], model), climb)
    for rung in ladder[1:]:
        best = climb(rung, _reopened(model, best.x) if len(rung.data) <= _SECOND_CHANCE_ROWS else best.x)

    # A random subset cannot see structure finer than its own spacing, and takes it for noise. A block
    # of neighbouring rows can.
    block = model.on(_neighbourhood(model, order[0], len(ladder[0].data))) if sizes else model
    search, logs = Search(block, model), model.space.full(best.x)
    finer = search.finer(logs)
    if finer is not None and search.score(finer) > search.score(logs) - _margin(block):
        best.point = None
        rival = climb(block, finer[model.space.free])
        if block is not model and rival.value > search.score(logs) + _margin(block):
            rival = climb(model, rival.x)
        elif block is not model:
            return best
        best = max(best, rival, key=lambda optimum: optimum.value)
    return best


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


def _margin(model: Model) -> float:
    """About what a climb gains, in nats, from a start that is in the right basin."""
    return 3 + len(model.space.free)


def _best_of_starts(search: Search, climb: Callable[[Model, np.ndarray], Optimum]) -> Optimum:
    results, failure = [], None
    for start in search.starts():
        try:
            results.append((climb(search.model, start.x), start.handicap))
        except FactorizationError as error:
            failure = error
    if not results:
        assert failure is not None
        raise failure
    return max(results, key=lambda result: result[0].value - result[1])[0]


def _neighbourhood(model: Model, row: torch.Tensor, size: int) -> torch.Tensor:
    """The rows nearest to one row, in standardised columns."""
    Z = model.data.X - model.data.X[row]
    spread = Z.std(0)
    return (Z / torch.where(spread > 0, spread, 1.0)).square().sum(1).argsort(stable=True)[:size]
