"""What every inference method provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpframe.model import Model, Point

#: Called at every step with what is being worked on.
Tick = Callable[[str], None]


@dataclass(frozen=True)
class Result:
    """What was learnt about the free logs. ``point`` is the evaluation at x, if one is left over."""

    x: np.ndarray
    converged: bool = True
    point: Point | None = None


@dataclass(frozen=True)
class Inference(ABC):
    """A way to learn the hyperparameters."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, model: Model, rng: np.random.Generator, tick: Tick) -> Result: ...
