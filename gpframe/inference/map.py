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
from gpframe.inference.starts import Search
from gpframe.model import Model, Point
from gpframe.solvers.base import Need, Stage

Optimum = newton.Optimum[Point]

_GROWTH = 3
# The fewest rows to search on. Several parts need more, to be told apart.
_SEARCH_ROWS, _SEARCH_ROWS_COMPOSITE = 100, 250
# The last climb ends when a step promises less than this many nats times n², and at most a tenth of
# one. Small problems can afford the last digits, and in large ones they change nothing.
_TOLERANCE = 5e-8
# Any climb may stop this many nats sooner, since it takes that last step too. A warm start is for speed.
_ENOUGH, _WARM_TOLERANCE = 2e-3, 0.02
# Up to this many rows, a subset's verdict that a column is irrelevant is not trusted.
_SECOND_CHANCE_ROWS = 2000
# An approximate solver starts from an exact fit of this many rows.
_PILOT_ROWS = 750
# Laplace's approximation over the latent values errs by far more than this many nats a hyperparameter.
_LATENT_TOLERANCE = 0.03
# A basis on a sample of rows has a rippled likelihood, whose optimum is this many nats off anyway.
_BASIS_TOLERANCE = 3.0
# Up to this many rows, an approximation is tuned as precisely as the exact solver is.
_PRECISE_ROWS = 4000
# A solver is not prepared again for length scales that have moved by less than this, in logs.
_SETTLED = 0.2
# Features are too few once the data has pinned this share of them. Length scales are then tried this much
# shorter, in logs, and fall as this power of the features' number, which is as if the data had four dimensions.
_CROWDED, _HOPS, _SHORTENING = 0.25, (0.2, 0.4), 1 / 4
# The ripples' height, in nats a row. A climb ends on a crest, so a shorter trial may be this much lower and win.
_RIPPLE = 0.002


@dataclass(frozen=True)
class MAP(Inference):
    """The single most probable setting of the log-hyperparameters."""

    name = "map"

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        return Result(mode.x, mode.converged)


class ModeFinder:
    """``model`` comes to hold the solver that was chosen, and ``best`` the latest climb's end."""

    def __init__(self, model: Model, rng: np.random.Generator, tick: Tick) -> None:
        self.model, self.tick = model, tick
        self.order = torch.as_tensor(rng.permutation(len(model.data)), device=model.data.y.device)
        self._pilot_rows = len(model.data)
        #: How much further the optimum is expected to move, from the last stage to the whole solver.
        self.drift = np.zeros(len(model.space.free))
        self.stages = model.solver.stages(model.problem)

    def find(self, start: np.ndarray | None = None) -> Mode:
        """Search from scratch or, given a start, only climb from it."""
        if start is None:
            self._search()
        elif self.stages:
            self.best = self._climb(self._staged(self.stages[0], start), start)
        else:
            self.best = self._climb(self.model, start, last=True, enough=_WARM_TOLERANCE)
        tuned = self._tune() if self.stages else self.model
        return Mode(tuned, self.best.x, self.best.information, self.best.converged)

    def _climb(
        self,
        model: Model,
        x: np.ndarray,
        last: bool = False,
        information: np.ndarray | None = None,
        enough: float = _ENOUGH,
    ) -> Optimum:
        def evaluate(x: np.ndarray, need: Need) -> Point:
            self.tick(f"{model.solver} on {len(model.data):,} rows")
            return model.at(x, need)

        tolerance = min(_TOLERANCE * len(model.data) ** 2, 0.1) + enough if last else newton.ROUGH_GAIN
        if not last and model.solver.streams:
            tolerance = _BASIS_TOLERANCE
        if not model.likelihood.conjugate:
            tolerance = max(tolerance, _LATENT_TOLERANCE * len(x) * math.sqrt(len(model.latest_targets)))
        refresh = math.ceil(model.kernel.linearization_cost() / 5)
        return newton.maximize(evaluate, x, model.space.box(), tolerance, information, refresh, _step_units(model, x))

    def _search(self) -> None:
        model = self.model
        n = min(len(model.data), _PILOT_ROWS) if self.stages else len(model.data)
        fewest = _SEARCH_ROWS_COMPOSITE if model.kernel.parts else _SEARCH_ROWS
        sizes = [n // _GROWTH**level for level in range(n.bit_length(), 0, -1) if n // _GROWTH**level >= fewest]
        ladder = [model.on(self.order[:size]) for size in [*sizes, n][: len(sizes) + bool(self.stages)]]
        ladder += [model] * (not self.stages)

        self.best = self._best_of_starts(search := Search(ladder[0], model))
        for rung in ladder[1:]:
            second_chance = model.likelihood.has_noise and len(rung.data) <= _SECOND_CHANCE_ROWS
            x = _reopened(model, self.best.x) if second_chance else self.best.x
            self.best = self._climb(rung, x, last=rung is model)
        self._pilot_rows = n
        self._look_closer(search)

    def _best_of_starts(self, search: Search) -> Optimum:
        results, failure = [], None
        for start in search.starts():
            try:
                results.append((self._climb(search.model, start.x, search.model is self.model), start.handicap))
            except FactorizationError as error:
                failure = error
        if not results:
            assert failure is not None
            raise failure
        return max(results, key=lambda result: result[0].value - result[1])[0]

    def _look_closer(self, first: Search) -> None:
        """A random subset takes structure finer than its own spacing for noise. A block of neighbours does not."""
        model, smallest, size = self.model, first.model, len(first.model.data)
        block = smallest if size == len(model.data) else model.on(_neighbourhood(model, self.order[0], size))
        search, logs = first if block is smallest else Search(block, model), model.space.full(self.best.x)
        finer, margin = search.finer(logs), 3 + len(model.space.free)  # About what a climb gains.
        if finer is None or search.score(finer) < search.score(logs) - margin * (block is smallest):
            return
        rival = self._climb(block, finer[model.space.free], last=block is model)
        if block is not smallest:
            shrinkage = max((logs - model.space.full(rival.x))[slot.span].max() for slot in search.lengths)
            if rival.value < search.score(logs) + margin or shrinkage < 1:
                return
            if self.stages:
                self.best = max(map(self._judged, (self.best, rival)), key=lambda optimum: optimum.value)
                return
            if len(model.data) > _PRECISE_ROWS:
                self.best.point = None  # Two large factors at once would double the memory.
            # Structure that is really there shows on all the rows at once, before any climb.
            trial = newton.attempt(model.at, rival.x, Need.VALUE)
            if trial is None or trial.value < self.best.value - margin:
                return
            trial = self.best.point = None
            rival = self._climb(model, rival.x, last=True)
        self.best = max(self.best, rival, key=lambda optimum: optimum.value)

    def _judged(self, optimum: Optimum) -> Optimum:
        """With its value on the solver's first stage."""
        model, x = self._staged(self.stages[0], optimum.x), optimum.x
        if not model.solver.streams:  # Neighbours are cheap enough to be judged after a climb.
            climbed = self._climb(model, x)
            return replace(optimum, x=climbed.x, value=climbed.value, point=None)
        point = newton.attempt(model.at, x, Need.VALUE)
        return replace(optimum, value=-math.inf if point is None else point.value, point=None)

    def _staged(self, stage: Stage, x: np.ndarray) -> Model:
        rows = self.order[: stage.rows] if stage.rows < len(self.model.data) else slice(None)
        return self.model.on(rows, stage.solver, x)

    def _tune(self) -> Model:
        """Carry the pilot fit through an approximate solver's stages, and return the last of them."""
        self.model, pilot = self.model.settled(self.best.x), self.best
        solver, problem = self.model.solver, self.model.problem
        tuned = self._run_stages(solver.stages(problem))
        if (headroom := solver.headroom(tuned.solver)) and (direction := _shortening(tuned, pilot.information)).any():
            self._shorten(tuned, direction, headroom)
        if tuned.dtype != self.model.dtype:  # A Hessian by differences needs every digit.
            tuned = replace(tuned.fresh(), dtype=self.model.dtype)
        if (rivals := solver.rival_stages(problem)) and (errors := tuned.held_out(self.best.x)) is not None:
            first, self.best = self.best, pilot
            rival = self._run_stages(rivals)
            rival_errors = self.model.settled(self.best.x).held_out(self.best.x)
            if rival_errors is not None and rival_errors.mean.norm() < errors.mean.norm():
                return rival
            self.best = first
        return tuned

    def _shorten(self, tuned: Model, direction: np.ndarray, headroom: float) -> None:
        """Features that are too few for the data's detail hold the length scales up, in two ways.

        Their likelihood has ripples, which stop a climb from the pilot's long ones. And more features
        than were tuned can afford shorter ones still.
        """
        if tuned.plan.crowding(tuned.kernel_logs(self.best.x), tuned.targets(self.best.x)) < _CROWDED:
            return
        start, hops = self.best, np.clip(self.best.x + np.outer(_HOPS, direction), *tuned.space.box())
        values = [point.value if (point := newton.attempt(tuned.at, x, Need.VALUE)) else -math.inf for x in hops]
        if max(values) > start.value - _RIPPLE * len(tuned.data):
            self.best = replace(start, x=hops[np.argmax(values)], value=max(values), point=None)
        self.drift = _SHORTENING * headroom * direction

    def _run_stages(self, stages: list[Stage]) -> Model:
        shapes = [slot.span for slot in self.model.space.slots if slot.owner and slot.hyper.unit != "variance"]
        tuned, previous = self.model, None
        information = self.best.information * min(stages[0].rows, len(self.model.data)) / self._pilot_rows
        for stage in stages:
            if stage == previous:
                moved = self.model.kernel_part(self.best.x) - tuned.anchor
                if all(np.abs(moved[span]).max() < _SETTLED for span in shapes):
                    break
            tuned, previous = self._staged(stage, self.best.x), stage
            if self.model.solver.headroom(stage.solver) and _is_noisy(tuned, self.best.x):
                tuned = replace(tuned, dtype=torch.float32)
            # An optimum on a sample is itself some nats off, so its last digits would be wasted.
            complete = stage == stages[-1] and self.model.data.rows <= min(stage.rows, _PRECISE_ROWS)
            self.best = self._climb(tuned, self.best.x, complete, information)
            information = self.best.information
        return tuned


def _is_noisy(model: Model, x: np.ndarray) -> bool:
    """Whether float32, at twice the speed, would round the log likelihood by less than a nat."""
    if not model.likelihood.conjugate:
        return False
    signal = max(float(model.problem.bound_kernel().diag(model.data.X).mean()), model.mean.variance)
    return torch.finfo(torch.float32).eps * len(model.data) * signal < model.noise_var(x)


def _shortening(model: Model, information: np.ndarray) -> np.ndarray:
    """Every length scale's log falls by one, and the other logs follow as they best can."""
    lengths = np.array([slot.hyper.unit == "length" for slot in model.space.free_slots for _ in range(slot.size)])
    direction, rest = -1.0 * lengths, ~lengths
    direction[rest] = np.linalg.lstsq(information[rest][:, rest], information[rest] @ lengths, rcond=None)[0]
    return direction


def _step_units(model: Model, x: np.ndarray) -> np.ndarray:
    """A period's likelihood has a peak for each extra cycle across the data. A step must not hop between them."""
    space = model.space
    logs, units = space.full(x), np.ones(len(space.given))
    for slot in space.free_slots:
        if slot.hyper.unit == "period":
            # The typical value is the data's standard deviation, so this is about a tenth of a cycle.
            units[slot.span] = np.minimum(np.exp((logs - space.typical)[slot.span]) / 35, 1)
    return units[space.free]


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
