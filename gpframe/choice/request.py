"""What the user asked of a fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference
from gpframe.inference.learn import learn
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.model.joint import Model
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Solver


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        build: Takes a kernel, the data, and by keyword a solver and a likelihood.
        chooses_kernel: Whether ``kernel`` is only where the choice starts.
        earlier: The fit that a warm start continues from.
    """

    build: Callable[..., Model]
    kernel: Kernel
    chooses_kernel: bool
    likelihood: Likelihood
    solver: Solver
    method: Inference | None
    seed: int
    tick: Tick
    earlier: Fitted | None = None

    def learnt(self, model: Model, start: np.ndarray | None, seen_rows: int | None = None) -> Fitted:
        found = learn(model, self.method, np.random.default_rng([self.seed]), self.tick, start, seen_rows)
        return Fitted.of(self.method, found, self.tick)
