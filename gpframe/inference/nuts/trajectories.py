"""Pyro's NUTS, one transition at a time, on a density that numpy evaluates."""

import math
from dataclasses import dataclass
from types import FunctionType, MethodType, SimpleNamespace

import numpy as np
import pyro.infer
import torch
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from gpframe.devices import on_host
from gpframe.inference.target import LogDensity
from gpframe.inference.whitening import Whitening

# The name under which Pyro's mass matrix knows our one site.
_SITE = ("z",)
#: A trajectory has diverged if its energy rises by this many nats. Pyro and Stan use the same limit.
DIVERGENT_ERROR = 1000.0


@dataclass(frozen=True)
class Transition:
    """Where a trajectory ended, how far it went, the log density there, and NUTS's own statistics.

    ``kinetic`` holds the kinetic energy at its start and at its end. ``worst_error`` is the largest rise in the
    total energy along the way.
    """

    u: np.ndarray
    jump: np.ndarray
    value: float
    acceptance: float
    steps: int
    worst_error: float
    kinetic: tuple[float, float]


class Trajectories(pyro.infer.NUTS):
    """Pyro grows the tree, tests for U-turns and picks the draw, in whitened coordinates.

    Only the leaves are ours. Pyro's cost far more than a surrogate's gradient, and take a single
    leapfrog step, where these take ``stride`` of them.
    """

    def __init__(self, whitening: Whitening, max_tree_depth: int, rng: np.random.Generator) -> None:
        self.whitening, self.rng = whitening, rng
        super().__init__(
            potential_fn=lambda state: state["z"].sum(),  # Only to set up. The leaves evaluate the density.
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=max_tree_depth,
        )
        with on_host(), torch.enable_grad():
            self.initial_params = {"z": torch.zeros(len(whitening.centre), dtype=torch.float64)}
            self.setup(0)
        for method in (pyro.infer.NUTS.sample, pyro.infer.NUTS._build_tree):
            setattr(self, method.__name__, MethodType(_drawing_from(rng, method), self))

    def transition(
        self, log_density: LogDensity, u: np.ndarray, step: float, stride: int = 1, momentum: np.ndarray | None = None
    ) -> Transition:
        """The momentum is drawn at random unless it is given."""
        self._log_density, self._step, self._stride, self._steps = log_density, step, stride, 0
        self._momentum = self.rng.standard_normal(len(u)) if momentum is None else momentum
        # With its counters reset, its running figures describe this transition alone.
        self._t, self._worst_error = 0, 0.0
        z, first = self.whitening.standardize(u), 0.5 * self._momentum.dot(self._momentum)
        value, force, (_, own) = self.whitening.density(log_density, z)
        start = {"z": z, "found": (u, own, first)}
        self._cache(start, torch.tensor(-value, device="cpu", dtype=torch.float64), force)
        with on_host(), np.errstate(all="ignore"):  # A divergence may overflow.
            end, own, last = self.sample(start)["found"]
        return Transition(end, end - u, own, self._mean_accept_prob, self._steps, self._worst_error, (first, last))

    def _sample_r(self, name: str) -> tuple[dict, dict]:
        return {"z": self._momentum}, {_SITE: self._momentum}

    def _build_basetree(
        self, z: dict, r: dict, force: np.ndarray, log_slice: Tensor, direction: int, energy_current: Tensor
    ) -> _TreeInfo:
        step = self._step if direction else -self._step
        position, momentum = z["z"], r["z"] + 0.5 * step * force
        for left in reversed(range(self._stride)):
            position = position + step * momentum
            value, force, found = self.whitening.density(self._log_density, position)
            momentum = momentum + (step if left else 0.5 * step) * force
        self._steps += self._stride
        kinetic = 0.5 * momentum.dot(momentum)
        error = kinetic - value - energy_current.item()
        error = math.inf if math.isnan(error) else error
        self._worst_error = max(self._worst_error, error)
        potential, weight, acceptance = torch.from_numpy(np.array([-value, -error, math.exp(min(-error, 0))])).unbind()
        z, plain = {"z": position, "found": (*found, kinetic)}, {_SITE: momentum}
        end = z, {"z": momentum}, plain, force
        return _TreeInfo(*end, *end, z, potential, force, plain, weight, False, error > DIVERGENT_ERROR, acceptance, 1)


def _drawing_from(rng: np.random.Generator, method: FunctionType) -> FunctionType:
    """A copy of a method of Pyro's NUTS whose ``pyro.sample`` statements draw from our own generator.

    An effect handler could do that, but all the threads of a process share Pyro's stack of handlers, so it
    would answer their statements too. The copy is the same code, with two of its module's names replaced.
    """
    distributions = SimpleNamespace(
        Bernoulli=lambda probs: np.float64(rng.random() < probs.item()),
        Uniform=lambda low, high: rng.uniform(low.item(), high.item()),
    )
    statements = SimpleNamespace(sample=lambda name, drawn: drawn, validation_enabled=lambda enabled: None)
    return FunctionType(method.__code__, method.__globals__ | {"pyro": statements, "dist": distributions})
