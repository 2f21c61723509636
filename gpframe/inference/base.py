"""What every inference method provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpframe.model import Model

#: Called at every step with what is being worked on.
Tick = Callable[[str], None]


@dataclass(frozen=True)
class Mode:
    """Where every method begins: the highest mode of the objective that the solver is tuned on.

    ``others`` holds the lower local modes of the same model that the search met, highest first.
    """

    model: Model
    x: np.ndarray
    information: np.ndarray
    converged: bool
    others: tuple["Mode", ...] = ()


@dataclass(frozen=True)
class Result:
    """What was learnt about the free logs.

    Attributes:
        x: The mode, or the median of the draws.
        draws: Shaped (chain, draw, p).
        diverging: For Markov chains, which draws ended a divergent trajectory.
        concerns: Why the result may be poor, each with what to try.
    """

    x: np.ndarray
    converged: bool = True
    draws: np.ndarray | None = None
    diverging: np.ndarray | None = None
    elbo: float | None = None
    concerns: tuple[str, ...] = ()

    def representatives(self, count: int) -> np.ndarray:
        """At most ``count`` points that stand for the posterior."""
        if self.draws is None:
            return self.x[None]
        flat = self.draws.reshape(-1, len(self.x))
        if self.diverging is None:
            return flat[:count]  # Quasi-random draws, whose every prefix is evenly spread.
        return flat[np.linspace(0, len(flat) - 1, min(count, len(flat))).astype(int)]


@dataclass(frozen=True)
class Inference(ABC):
    """A way to learn the hyperparameters."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result: ...
