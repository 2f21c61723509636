"""What every inference method provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpframe.fitting.climb import Tick
from gpframe.model.joint import Model
from gpframe.parameters.matrices import Matrix


@dataclass(frozen=True)
class Mode:
    """Where every method begins: the highest mode of the objective that the solver is tuned on.

    ``rows`` counts all the rows, of which the model may have a sample. ``others`` holds the lower local modes of the
    same model that the search met, highest first.
    """

    model: Model
    x: np.ndarray
    information: Matrix
    converged: bool
    rows: int
    others: tuple["Mode", ...] = ()


@dataclass(frozen=True)
class Result:
    """What was learnt about the free logs.

    Attributes:
        x: The mode, or the median of the draws. If they have several modes, it is that of the heaviest.
        draws: Shaped (chain, draw, p).
        diverging: For Markov chains, which draws ended a divergent trajectory.
        concerns: Why the result may be poor, each with what to try.
        modes: Which mode each draw belongs to. They are numbered from 0, heaviest first.
        energy: For Markov chains, the Hamiltonian at each draw.
        members: For a fit without draws, the settings that its predictions average over. The first is x.
        placed_at: Where the mode was when the members' offsets from it were worked out. A file does not keep it.
    """

    x: np.ndarray
    converged: bool = True
    draws: np.ndarray | None = None
    diverging: np.ndarray | None = None
    elbo: float | None = None
    concerns: tuple[str, ...] = ()
    modes: np.ndarray | None = None
    energy: np.ndarray | None = None
    members: np.ndarray | None = None
    placed_at: np.ndarray | None = None

    @classmethod
    def of_draws(cls, draws: np.ndarray, labels: np.ndarray, **rest: Any) -> "Result":
        """``labels`` tells the draws' modes apart, in any order."""
        heaviest_first = np.argsort(-np.bincount(labels.ravel()), kind="stable")
        modes = np.argsort(heaviest_first)[labels]
        # The median of all the draws could lie in the valley between two modes.
        return cls(np.median(draws[modes == 0], axis=0), draws=draws, modes=modes, **rest)

    def representatives(self, count: int) -> np.ndarray:
        """At most ``count`` points that stand for the posterior, with each mode in its share."""
        if self.draws is None:
            return self.x[None] if self.members is None else self.members
        flat = self.draws.reshape(-1, len(self.x))
        if self.diverging is None:
            return flat[:count]  # Quasi-random draws, whose every prefix is evenly spread.
        if self.modes is not None:
            flat = flat[np.argsort(self.modes, axis=None, kind="stable")]
        count = min(count, len(flat))
        return flat[(2 * np.arange(count) + 1) * len(flat) // (2 * count)]


@dataclass(frozen=True)
class Inference(ABC):
    """A way to learn the hyperparameters."""

    name: ClassVar[str]
    #: Whether it wants a further search for all the posterior's modes.
    seeks_modes: ClassVar[bool] = True

    @abstractmethod
    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result: ...

    def after(self, earlier: Result) -> "Inference":
        """The method to run in a warm start, which may reuse the earlier fit's work."""
        return self
