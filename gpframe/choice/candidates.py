"""Candidate models, each fitted from where the one before it ended."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gpframe.choice.forms import Form
from gpframe.data.dataset import Data
from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber, Optimum, Tick
from gpframe.fitting.newton import log_evidence
from gpframe.fitting.search import ModeFinder
from gpframe.fitting.tuning import ModelTuner, Tuned
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.model.joint import Model
from gpframe.model.points import Point
from gpframe.moments import Moments
from gpframe.parameters.matrices import identity

#: Unconstrained values by the hyperparameters' names.
Logs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Structure:
    """What is chosen: a kernel and a likelihood, with the rows as that likelihood has the solver see them.

    ``noise_free`` gives it the priors of a deterministic function.
    """

    kernel: Kernel
    likelihood: Likelihood
    data: Data
    noise_free: bool = False
    #: The kernel's form, if it was chosen.
    form: Form = Form()  # noqa: RUF009


@dataclass(frozen=True)
class Candidate:
    """A structure at its mode. ``reasons`` says, by topic, what was chosen on the way to it."""

    structure: Structure
    model: Model
    best: Optimum
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def logs(self) -> Logs:
        return named_logs(self.model, self.best.x)

    @property
    def noise_var(self) -> float:
        return self.model.noise_var(self.best.x)

    @property
    def evidence(self) -> float:
        """Laplace's approximation to the log marginal likelihood, with the hyperparameters integrated out too."""
        return log_evidence(self.best.value, self.best.information)

    @property
    def point(self) -> Point:
        self.best.point = self.best.point or self.model.at(self.best.x)
        return self.best.point

    @functools.cached_property
    def held_out(self) -> Moments:
        """The latent function at each row, given the other rows."""
        return self.point.posteriors()[0].leave_one_out()

    def because(self, **reasons: str) -> "Candidate":
        twin = replace(self, reasons={**self.reasons, **reasons})
        vars(twin).update({name: value for name, value in vars(self).items() if name == "held_out"})
        return twin


def named_logs(model: Model, x: np.ndarray) -> Logs:
    return model.space.split(model.space.full(x))


def start_from(model: Model, logs: Logs) -> np.ndarray:
    """The model's free values: these where it has them, and otherwise those at the data's scale."""
    space = model.space
    return np.concatenate([[], *(logs.get(slot.name, space.from_data[slot.span]) for slot in space.free_slots)])


@dataclass(frozen=True)
class Fitter:
    """Fits candidates. ``build`` gives each its model.

    Attributes:
        pilot: If the rows are too many to fit each candidate fully, an exact fit of some of them. The models' own
            solver then scores the candidates in its quickest way.
    """

    build: Callable[[Structure], Model]
    tick: Tick
    pilot: Candidate | None = None

    def climber(self, model: Model) -> Climber:
        return Climber(model, np.random.default_rng(model.seed), self.tick)

    def search(self, structure: Structure, near: Logs | None = None) -> Candidate:
        """From scratch, or only by a climb if the mode is known to be ``near`` some values."""
        model = self.build(structure)
        if not len(model.space.free):
            return self._as_given(structure, model, {})
        start = None if near is None else start_from(model, near)
        return Candidate(structure, model, ModeFinder(model, self.climber(model)).find(start))

    def climb(
        self, structure: Structure, before: Candidate, moved: Logs | None = None, to_beat: float = -math.inf
    ) -> Candidate | None:
        """From the values of ``before``, but for those in ``moved``. It gives up once ``to_beat`` is out of reach."""
        model = self.build(structure)
        x, climber = start_from(model, {**before.logs, **(moved or {})}), self.climber(model)
        try:
            if not len(x):
                return self._as_given(structure, model, before.reasons)
            if self.pilot is None:
                return Candidate(structure, model, climber.climb(model, x, to_beat=to_beat), before.reasons)
            start = Tuned(self.pilot.model, Optimum(x, -math.inf, False, identity(len(x))))
            scored = model.solver.score(ModelTuner(model, climber), start)
        except FactorizationError:
            return None
        assert isinstance(scored, Tuned)
        return Candidate(structure, scored.model, scored.best, before.reasons)

    def _as_given(self, structure: Structure, model: Model, reasons: Mapping[str, str]) -> Candidate:
        point = model.at(x := np.empty(0))
        return Candidate(structure, model, Optimum(x, point.value, True, np.empty((0, 0)), point), reasons)
