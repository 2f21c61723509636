"""The steps from which a solver builds its own tuning. gpframe.solvers.tuning documents them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe.fitting import missed, newton
from gpframe.fitting.climb import PRECISE_ROWS, Climber, Optimum
from gpframe.model.joint import Model
from gpframe.parameters.matrices import Matrix
from gpframe.solvers.base import Evaluation, Need, Problem, Solver
from gpframe.solvers.tuning import Fit

# A solver is not prepared again for length scales that have moved by less than this, in logs. Its inducing points or
# neighbours would hardly change.
_SETTLED = 0.2
# A climb that has raised the noise by this factor met a far steeper likelihood on its way than there is at its end. The
# curvature that it started with or learnt would stop a further round short, so that round starts without it.
_STALE = 10.0


@dataclass(frozen=True)
class Tuned:
    """A model and a point of it. ``shift`` is added to the free values once inference has run on that model."""

    model: Model
    best: Optimum
    shift: np.ndarray | None = None

    @property
    def value(self) -> float:
        return self.best.value

    @property
    def rows(self) -> int:
        return len(self.model.data)

    @property
    def problem(self) -> Problem:
        return self.model.problem

    @property
    def noise_var(self) -> float:
        return self.model.noise_var(self.best.x)

    def evaluation(self) -> Evaluation:
        model = self.model.with_mean_at(self.best.x)
        return model.plan.at(model.kernel_logs(self.best.x), model.targets(self.best.x))


class ModelTuner:
    """``whole`` is the model of all the rows, with the latest choice of solver."""

    def __init__(self, whole: Model, climber: Climber) -> None:
        self._asked, self.whole, self.climber, self.problem = whole, whole, climber, whole.problem

    def choose(self, fit: Fit) -> Solver:
        assert isinstance(fit, Tuned)
        self.whole = self._asked.settled(fit.best.x)
        self.problem = self.whole.problem
        return self.whole.solver

    def run(self, pilot: Tuned) -> Tuned:
        """The solver's tuning, from the pilot fit. One that is undecided makes its own choice along the way."""
        solver = self._asked.solver if self._asked.solver.quality == "undecided" else self.choose(pilot)
        tuned = solver.tune(self, pilot)
        assert isinstance(tuned, Tuned), "Solver.tune must return a fit that it was given or that the tuner made"
        if tuned.model.dtype == self.whole.dtype:
            return tuned
        # Inference may take a Hessian by differences, which needs every digit.
        return replace(tuned, model=replace(tuned.model.fresh(), dtype=self.whole.dtype))

    def _subset(self, solver: Solver, rows: int | Tensor, x: np.ndarray) -> Model:
        if isinstance(rows, Tensor):
            return self.whole.on(rows, solver, x)
        return self.whole.on(self.climber.order[:rows] if rows < len(self.whole.data) else slice(None), solver, x)

    def climb(
        self,
        solver: Solver,
        rows: int | Tensor,
        start: Fit,
        *,
        rounds: int = 1,
        tolerance: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tuned:
        assert isinstance(start, Tuned)
        whole, best, count = self.whole, start.best, len(rows) if isinstance(rows, Tensor) else rows
        shapes = [slot.span for slot in whole.space.slots if slot.hyper.unit not in ("variance", "noise")]
        # An optimum on a sample is itself some nats off, so its last digits would be wasted.
        precise = solver == whole.solver and whole.data.rows <= min(count, PRECISE_ROWS)
        # Curvature grows at most in proportion to the rows, and too much of it ends a climb early. So it is scaled
        # only across the long step to another solver.
        growth = 1 if solver == start.model.solver else min(count, len(whole.data)) / start.rows
        information: Matrix | None = best.information * growth
        for _ in range(max(rounds, 1)):
            model = replace(self._subset(solver, rows, best.x), dtype=dtype or whole.dtype)
            before, best = best.x, self.climber.climb(model, best.x, precise, information, tolerance=tolerance)
            if whole.likelihood.conjugate and whole.noise_var(best.x) > _STALE * whole.noise_var(before):
                information = None
                continue
            information, moved = best.information, whole.space.full(best.x) - whole.space.full(before)
            if all(np.abs(moved[span]).max() < _SETTLED for span in shapes):
                break
        return Tuned(model, best)

    def evaluate(self, solver: Solver, rows: int | Tensor, start: Fit) -> Tuned:
        assert isinstance(start, Tuned)
        model = self._subset(solver, rows, start.best.x)
        point = newton.attempt(model.at, start.best.x, Need.VALUE)
        value, information = -math.inf if point is None else point.value, start.best.information / start.rows
        return Tuned(model, replace(start.best, value=value, information=information * len(model.data), point=None))

    def look_closer(self, fit: Fit, order: Tensor) -> Tuned:
        assert isinstance(fit, Tuned)
        if (start := missed.better_start(fit.model, fit.best, order)) is None:
            return fit
        fit.best.point = None  # Two evaluations at once would double the memory.
        rival = self.climber.climb(fit.model, start, fit.rows <= PRECISE_ROWS, to_beat=fit.value)
        return replace(fit, best=rival) if rival.value > fit.value else fit

    def with_lengths_times(self, fit: Fit, factor: float) -> Tuned:
        assert isinstance(fit, Tuned)
        return replace(fit, shift=math.log(factor) * (np.array(self.whole.space.free_units()) == "length"))
