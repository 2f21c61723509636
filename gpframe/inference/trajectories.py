"""Pyro's NUTS, one transition at a time, on a density that numpy evaluates."""

import math
from dataclasses import dataclass

import numpy as np
import pyro.infer
import torch
from pyro.infer.mcmc.nuts import _TreeInfo
from pyro.poutine.messenger import Messenger
from torch import Tensor

from gpframe.inference.frame import Field, Frame
from gpframe.inference.target import private_pyro

_SITE = ("z",)


@dataclass(frozen=True)
class Transition:
    """Where a trajectory ended, how far it went, the log density there, and NUTS's own statistics."""

    u: np.ndarray
    jump: np.ndarray
    value: float
    acceptance: float
    steps: int
    diverged: bool


class Trajectories(pyro.infer.NUTS):
    """Pyro grows the tree, tests for U-turns and picks the draw, in a frame's coordinates.

    Only the leaves are ours. Pyro's cost far more than a surrogate's gradient, and take a single
    leapfrog step, where these take ``stride`` of them.
    """

    def __init__(self, frame: Frame, max_tree_depth: int, rng: np.random.Generator) -> None:
        self.frame, self._choices = frame, _Choices(rng)
        super().__init__(
            potential_fn=lambda state: state["z"].sum(),  # Only to set up. Leaves ask the field.
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=max_tree_depth,
        )
        with private_pyro():
            self.initial_params = {"z": torch.zeros(len(frame.centre), dtype=torch.float64)}
            self.setup(0)

    def transition(self, field: Field, u: np.ndarray, step: float, stride: int = 1) -> Transition:
        self._field, self._step, self._stride, self._steps = field, step, stride, 0
        # With its counters reset, its running figures describe this transition alone.
        self._t, self._divergences = 0, list[int]()
        z = self.frame.standardize(u)
        value, force, (_, own) = self.frame.density(field, z)
        start = {"z": z, "found": (u, own)}
        self._cache(start, torch.tensor(-value, device="cpu", dtype=torch.float64), force)
        with private_pyro(), self._choices, np.errstate(all="ignore"):  # A divergence may overflow.
            end, own = self.sample(start)["found"]
        return Transition(end, end - u, own, self._mean_accept_prob, self._steps, bool(self._divergences))

    def _sample_r(self, name: str) -> tuple[dict, dict]:
        momentum = self._choices.rng.standard_normal(len(self.frame.centre))
        return {"z": momentum}, {_SITE: momentum}

    def _build_basetree(
        self, z: dict, r: dict, force: np.ndarray, log_slice: Tensor, direction: int, energy_current: Tensor
    ) -> _TreeInfo:
        step = self._step if direction else -self._step
        position, momentum = z["z"], r["z"] + 0.5 * step * force
        for left in reversed(range(self._stride)):
            position = position + step * momentum
            value, force, found = self.frame.density(self._field, position)
            momentum = momentum + (step if left else 0.5 * step) * force
        self._steps += self._stride
        error = 0.5 * momentum.dot(momentum) - value - energy_current.item()
        error = math.inf if math.isnan(error) else error
        potential, weight, acceptance = torch.from_numpy(np.array([-value, -error, math.exp(min(-error, 0))])).unbind()
        z, plain = {"z": position, "found": found}, {_SITE: momentum}
        end = z, {"z": momentum}, plain, force
        return _TreeInfo(
            *end, *end, z, potential, force, plain, weight, False, error > self._max_sliced_energy, acceptance, 1
        )


class _Choices(Messenger):
    """Answers Pyro's random choices from our own generator."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng = rng

    def _pyro_sample(self, site: dict) -> None:
        choice, uniform = site["fn"], self.rng.random()
        if isinstance(choice, torch.distributions.Bernoulli):
            uniform = uniform < choice.probs.item()
        site.update(value=np.float64(uniform), done=True, stop=True)
