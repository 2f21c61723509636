"""Moves of a Markov chain over the log-hyperparameters, and their tuning.

A trajectory takes a dozen gradients at O(n³) each. So most run on a surrogate that the warm-up fits,
and the true density then accepts or rejects where they end (Liu's surrogate transitions). The chains'
law is the exact posterior whatever the surrogate: a poor one only gets rejected, and is then dropped.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gpframe.inference.normals import Normal
from gpframe.inference.nuts.surrogate import Surrogate
from gpframe.inference.nuts.trajectories import DIVERGENT_ERROR, Trajectories, Transition
from gpframe.inference.target import Density, LogDensity, Target
from gpframe.inference.whitening import Whitening
from gpframe.solvers.base import Need

# The whitening and the surrogate are fitted again at these shares of the warm-up.
_WINDOWS = (0, 0.15, 0.35, 0.6, 0.85, 1)
# In this window of the warm-up, a surrogate that is still poor is dropped.
_VERDICT_WINDOW = 3
# From that window on, a surrogate whose proposals are accepted this often is not trained any further.
_GOOD_AGREEMENT = 0.93
# Before the surrogate is trained, the density is evaluated in the tails, at this many points for each parameter.
_TAIL_POINTS = 5
# The most such points, which limits the cost when there are many parameters.
_MOST_TAIL_POINTS = 200
# They are drawn from the posterior raised to this power, which widens it.
_TAIL_POWER = 0.6
# The surrogate is trained for this many steps for each draw of the warm-up, so a short warm-up stays quick.
_TRAINING_STEPS = 5
# The most training steps in one window.
_MOST_TRAINING_STEPS = 600
# A surrogate's steps are cheap, so they are tuned to be rejected this many times less often than the user allows.
_FEWER_REJECTIONS = 4
# This many trajectories find the step that NUTS would take without a surrogate, to within about a tenth.
_EXACT_STEP_TRIALS = 100
# Pyro's work on a leaf costs more than a surrogate's step, so a leaf takes enough steps for a tree to have
# about this many leaves.
_LEAVES = 3.5
# The step size varies by this share, so that it cannot keep time with an orbit.
_JITTER = 0.2
# A move joins enough trajectories for each parameter's mean squared jump to be this share of an independent draw's.
_WANTED_JUMP = 0.8
# The most trajectories in one move.
_MOST_REPEATS = 3
# A chain sticks in a tail that the surrogate makes too thin. To free it, this share of the moves use a wider one.
_WIDE_SHARE = 0.12
# The wider surrogate's variance is 1 + this / √p times as large, for p parameters.
_WIDENING = 1.4
# Some trajectories follow the true gradient, and go where the surrogate will not. This maps the rate at which the
# surrogate's proposals are accepted to their share, by linear interpolation.
_EXACT_SHARES = {0.2: 1.0, 0.35: 0.15, 0.6: 0.03, 0.8: 0.005}


@dataclass(frozen=True)
class Move:
    """One draw of a chain.

    Attributes:
        last: The last of its trajectories.
        agreement: The chance that the true density accepted that trajectory's end.
        kinetic: The kinetic energy at the state.
        energy: The true Hamiltonian at the state, in whitened coordinates.
    """

    state: Density
    last: Transition
    agreement: float
    diverged: bool
    kinetic: float
    energy: float


class Sampler:
    """It starts from a normal approximation. :meth:`warm_up` tunes it, and after that it never changes."""

    def __init__(
        self, target: Target, normal: Normal, target_accept: float, depth: int, rng: np.random.Generator
    ) -> None:
        self.target, self.normal, self.target_accept, self.depth, self.rng = target, normal, target_accept, depth, rng
        self.surrogate: Surrogate | None = None
        self.step = 1.2 * len(normal.loc) ** -0.25  # About right for a standard normal.
        self.stride, self.repeats, self.exact_share = 1, 1, 1.0

    def warm_up(self, states: list[Density], length: int, assisted: bool) -> None:
        """Move the chains in turn, in place, and tune to what they see together."""
        visited, agreement = np.empty((0, len(self.normal.loc))), 0.0
        for window, draws in enumerate(np.diff([round(share * length) for share in _WINDOWS])):
            self.whitening = Whitening.of(self.normal, visited)
            self.trajectories = Trajectories(self.whitening, self.depth, self.rng)
            if assisted and not (window >= _VERDICT_WINDOW and agreement > _GOOD_AGREEMENT):
                self._visit_tails(states)
                steps = min(_TRAINING_STEPS * length, _MOST_TRAINING_STEPS)
                self.surrogate = Surrogate(self.target, self.whitening, self.surrogate, steps, self.rng)
            if not draws:
                continue
            moves = self._tune_step(states, draws * len(states))
            self._visited = visited = np.vstack([visited, [move.state.u for move in moves]])
            if self.surrogate is None:
                continue
            agreement = float(np.mean([move.agreement for move in moves]))
            self.exact_share = float(np.interp(agreement, [*_EXACT_SHARES], [*_EXACT_SHARES.values()]))
            self.stride = max(round(float(np.mean([move.last.steps for move in moves])) / _LEAVES), 1)
            jumps = np.mean([move.last.jump**2 for move in moves], 0)
            self.repeats = round(np.clip(_WANTED_JUMP * 2 * visited.var(0) / (jumps + 1e-300), 1, _MOST_REPEATS).max())
            if window == _VERDICT_WINDOW and self.exact_share == 1:
                assisted, self.surrogate = False, None

    def _visit_tails(self, states: list[Density]) -> None:
        """The surrogate must know the tails too, or the chains would be slow to enter them and to leave."""
        p, surrogate = len(self.normal.loc), self.surrogate
        places = [state.u for state in states]
        for _ in range(min(_TAIL_POINTS * p, _MOST_TAIL_POINTS)):
            if surrogate is None:
                places.append(self.normal.unstandardize(self.rng.standard_normal(p) / math.sqrt(_TAIL_POWER)))
            else:
                places.append(self._follow(surrogate.tempered(_TAIL_POWER), places[-len(states)]).u)
            self.target.at(places[-1])

    def _tune_step(self, states: list[Density], count: int) -> list[Move]:
        """By Robbins and Monro's rule. Dual averaging swings widely, which a good first guess does not need."""
        rejected = (1 - self.target_accept) / (_FEWER_REJECTIONS if self.surrogate else 1)
        log_density, moves, steps = self.surrogate.at if self.surrogate else None, [], []
        for index in range(count):
            moves.append(move := self._move(states[index % len(states)], log_density, Need.GRADIENT))
            states[index % len(states)] = move.state
            self.step = _adjusted(self.step, move.last.acceptance - 1 + rejected, index)
            steps.append(self.step)
        self.step = _averaged(steps)
        return moves

    def move(self, state: Density) -> Move:
        if self.surrogate is None or self.rng.random() < self.exact_share:
            return self._move(state, None, Need.VALUE)
        if self.rng.random() < _WIDE_SHARE:
            return self._move(state, self.surrogate.tempered(1 / (1 + _WIDENING / math.sqrt(len(state.u)))), Need.VALUE)
        return self._move(state, self.surrogate.at, Need.VALUE)

    def exact_trajectory(self, move: Move) -> Transition:
        """From this draw and with its energy, as NUTS would run it without a surrogate."""
        u, momentum = move.state.u, self.rng.standard_normal(len(move.state.u))
        momentum *= math.sqrt(2 * move.kinetic / momentum.dot(momentum))
        return self.trajectories.transition(self.target.log_density, u, self._exact_step, momentum=momentum)

    @functools.cached_property
    def _exact_step(self) -> float:
        """The step for the user's own acceptance rate. It is tuned on the surrogate, which is cheap."""
        log_density, steps = self.surrogate.at if self.surrogate else self.target.log_density, [self.step]
        for index, u in enumerate(self.rng.choice(self._visited, _EXACT_STEP_TRIALS)):
            acceptance = self.trajectories.transition(log_density, u, steps[-1]).acceptance
            steps.append(_adjusted(steps[-1], acceptance - self.target_accept, index))
        return _averaged(steps)

    def _move(self, state: Density, surrogate: LogDensity | None, need: Need) -> Move:
        if surrogate is None:
            end = self.trajectories.transition(self.target.log_density, state.u, self.step)
            state, kinetic, agreement, error = Density(end.u, end.value), end.kinetic[1], 1.0, end.worst_error
        else:
            end = self._follow(surrogate, state.u)
            proposal = self.target.at(end.u, need)
            log_ratio = proposal.value - end.value - state.value + surrogate(state.u)[0]
            agreement, error = math.exp(min(log_ratio, 0)), max(end.worst_error, -log_ratio)
            state, kinetic = (proposal, end.kinetic[1]) if self.rng.random() < agreement else (state, end.kinetic[0])
        potential = -state.value - self.whitening.log_jacobian(self.whitening.standardize(state.u))
        return Move(state, end, agreement, error > DIVERGENT_ERROR, kinetic, potential + kinetic)

    def _follow(self, log_density: LogDensity, u: np.ndarray) -> Transition:
        """The same step serves every repeat, which keeps the whole move reversible."""
        step = self.step * self.rng.uniform(1 - _JITTER, 1 + _JITTER)
        for _ in range(self.repeats):
            u = (end := self.trajectories.transition(log_density, u, step, self.stride)).u
        return end


def _adjusted(step: float, excess_acceptance: float, index: int) -> float:
    """One update by Robbins and Monro's rule."""
    return step * math.exp(excess_acceptance / math.sqrt(index + 4))


def _averaged(steps: list[float]) -> float:
    """The geometric mean, without the first third, in which the step was still on its way."""
    return math.exp(np.mean(np.log(steps[len(steps) // 3 :])))
