"""The point estimate."""

from dataclasses import dataclass

import numpy as np

from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference, Mode, Result


@dataclass(frozen=True)
class MAP(Inference):
    """The single most probable setting of the log-hyperparameters."""

    name = "map"
    seeks_modes = False

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        return Result(mode.x, mode.converged)
