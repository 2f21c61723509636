"""One run of the optimiser on a model's log joint. Only the last run of a fit needs to be precise."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from gpframe.fitting import newton, wide
from gpframe.model.joint import Model
from gpframe.model.points import Point
from gpframe.parameters.matrices import Matrix
from gpframe.solvers.base import Need

#: Called at every step with what is being worked on.
Tick = Callable[[str], None]
Optimum = newton.Optimum[Point]

# The last climb ends when a step promises less than this many nats times n², and at most a tenth of
# one. Small problems can afford the last digits, and in large ones they change nothing.
_TOLERANCE = 5e-8
# With more rows than this, it ends as any other does. Rough gradients then serve throughout, at a third of the cost.
_ROUGH_ROWS = 2000
# Any climb may stop this many nats sooner, since it takes that last step too.
_ENOUGH = 2e-3
# Laplace's approximation over the latent values errs by far more than this many nats a hyperparameter.
_LATENT_TOLERANCE = 0.03
#: Up to this many rows, an approximation is tuned as precisely as the exact solver is, since that is quick.
PRECISE_ROWS = 4000


class Climber:
    """``order`` shuffles the rows. Every subset is a prefix of it, so that a smaller is part of a larger."""

    def __init__(self, model: Model, rng: np.random.Generator, tick: Tick) -> None:
        wide.check(model)
        self.order, self.tick = torch.as_tensor(rng.permutation(len(model.data)), device=model.data.y.device), tick

    def climb(
        self,
        model: Model,
        x: np.ndarray,
        last: bool = False,
        information: Matrix | None = None,
        enough: float = _ENOUGH,
        to_beat: float = -math.inf,
        tolerance: float | None = None,
    ) -> Optimum:
        """The ``last`` climb of a fit is precise. Any other stops when a step promises under ``tolerance`` nats."""

        def evaluate(kind: Callable[[Model, np.ndarray, Need], newton.P], x: np.ndarray, need: Need) -> newton.P:
            self.tick(f"{model.solver} on {len(model.data):,} rows")
            return kind(model, x, need)

        if last:
            rows = len(model.data)
            tolerance = newton.ROUGH_GAIN if rows > _ROUGH_ROWS else min(_TOLERANCE * rows**2, 0.1) + enough
        tolerance = tolerance or newton.ROUGH_GAIN
        if not model.likelihood.conjugate:
            tolerance = max(
                tolerance, _LATENT_TOLERANCE * len(x) * math.sqrt(len(model.likelihood.outputs(model.data.y[:1])))
            )
        refresh = math.ceil(model.kernel.linearization_cost() / 5)
        box, units = model.space.box(), _step_units(model, x)
        if not wide.is_wide(model):
            return newton.maximize(
                partial(evaluate, Model.at), x, box, tolerance, information, refresh, units, to_beat=to_beat
            )
        wide.check(model)  # A solver may tune on more rows than its pilot has.
        information = model.space.low_rank_precision(x) if information is None else information
        end = newton.maximize(
            partial(evaluate, wide.WidePoint), x, box, tolerance, information, refresh, units, to_beat=to_beat
        )
        return Optimum(end.x, end.value, end.converged, end.information, end.point.point if end.point else None)


def _step_units(model: Model, x: np.ndarray) -> np.ndarray:
    """A period's likelihood has a peak for each extra cycle across the data. A step must not hop between them."""
    space = model.space
    logs, units = space.full(x), np.ones(len(space.given))
    for slot in space.free_slots:
        if slot.hyper.unit == "period":
            # The typical value is the data's standard deviation, so this is about a tenth of a cycle.
            units[slot.span] = np.minimum(np.exp((logs - space.from_data)[slot.span]) / 35, 1)
    return units[space.free]
