"""Candidate models, each fitted from where the one before it ended."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gpframe.data.dataset import Data
from gpframe.fitting.climb import Climber, Optimum, Tick
from gpframe.fitting.search import ModeFinder
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.model.joint import Model
from gpframe.moments import Moments


@dataclass(frozen=True)
class Structure:
    """What is chosen: a kernel and a likelihood, with the rows as that likelihood has the solver see them."""

    kernel: Kernel
    likelihood: Likelihood
    data: Data


@dataclass(frozen=True)
class Candidate:
    """A structure at its mode. ``reasons`` says, by topic, what was chosen on the way to it."""

    structure: Structure
    model: Model
    best: Optimum
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def logs(self) -> dict[str, np.ndarray]:
        """Each hyperparameter's unconstrained values."""
        logs = self.model.space.full(self.best.x)
        return {slot.name: logs[slot.span] for slot in self.model.space.slots}

    @property
    def noise_var(self) -> float:
        return self.model.noise_var(self.best.x)

    @property
    def evidence(self) -> float:
        """Laplace's approximation to the log marginal likelihood, with the hyperparameters integrated out too."""
        return self.best.value - 0.5 * np.linalg.slogdet(self.best.information / (2 * math.pi))[1]

    @functools.cached_property
    def held_out(self) -> Moments:
        """The latent function at each row, given the other rows."""
        found = (self.best.point or self.model.at(self.best.x)).posteriors()[0].leave_one_out()
        return Moments(found.mean, found.variance.clamp_min(0))

    def because(self, **reasons: str) -> "Candidate":
        twin = replace(self, reasons={**self.reasons, **reasons})
        vars(twin).update({name: value for name, value in vars(self).items() if name == "held_out"})
        return twin


def start_from(model: Model, logs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The model's free values: these where it has them, and otherwise those at the data's scale."""
    space = model.space
    return np.concatenate([[], *(logs.get(slot.name, space.from_data[slot.span]) for slot in space.free_slots)])


@dataclass(frozen=True)
class Fitter:
    """Fits candidates on all their rows, by the solver that ``build`` gives them."""

    build: Callable[[Structure], Model]
    tick: Tick

    def climber(self, model: Model) -> Climber:
        return Climber(model, np.random.default_rng(model.seed), self.tick)

    def search(self, structure: Structure) -> Candidate:
        model = self.build(structure)
        return Candidate(structure, model, ModeFinder(model, self.climber(model)).find())

    def climb(
        self, structure: Structure, before: Candidate, moved: Mapping[str, np.ndarray], to_beat: float = -math.inf
    ) -> Candidate:
        """From the values of ``before``, but for those in ``moved``. It gives up once ``to_beat`` is out of reach."""
        model = self.build(structure)
        start = start_from(model, {**before.logs, **moved})
        return Candidate(structure, model, self.climber(model).climb(model, start, to_beat=to_beat), before.reasons)
