"""Moves of a Markov chain over the log-hyperparameters, and their tuning.

A trajectory takes a dozen gradients at O(n³) each. So most run on a surrogate that the warm-up fits,
and the true density then accepts or rejects where they end (Liu's surrogate transitions). The chains'
law is the exact posterior whatever the surrogate: a poor one only gets rejected, and is then dropped.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpframe.inference.frame import Frame
from gpframe.inference.normals import Normal
from gpframe.inference.surrogate import Surrogate
from gpframe.inference.target import Density, Field, Target
from gpframe.inference.trajectories import Trajectories, Transition
from gpframe.solvers.base import Need

# The shares of the warm-up at which the frame and the surrogate are fitted again.
_WINDOWS = (0, 0.15, 0.35, 0.6, 0.85, 1)
# From this window on, a surrogate is dropped if it is poor, and left alone if it is accepted this often.
_VERDICT_WINDOW, _GOOD_AGREEMENT = 3, 0.93
# Before each fit, scouts try this many points a parameter, from the posterior raised to this power.
_SCOUTS, _MOST_SCOUTS, _TEMPER = 5, 200, 0.6
# Steps of the surrogate's training for each draw of the warm-up, and the most.
_TRAINING, _MOST_TRAINING = 5, 600
# A surrogate's steps are cheap. They are short enough to be rejected this many times less often than the
# target allows, and a leaf takes enough of them for a tree to have about this many leaves.
_FINER, _LEAVES = 4, 3.5
# Steps vary by this share, so that none keeps time with an orbit.
_JITTER = 0.2
# A move chains up to this many trajectories, to shift the slowest parameter about as far as a fresh draw would.
_MOST_REPEATS, _WANTED_JUMP = 3, 0.8
# A chain sticks in a tail that the surrogate makes too thin. This share of the moves follow a wider one, which
# frees it. Its variance is greater by this over the root of the number of parameters.
_WIDE_SHARE, _WIDENING = 0.12, 1.4
# Some trajectories follow the true gradient. They go where the surrogate will not, and they show
# divergences. The less often the surrogate is accepted, the greater their share.
_AGREEMENTS, _EXACT_SHARES = (0.2, 0.35, 0.6, 0.8), (1.0, 0.15, 0.03, 0.005)


@dataclass(frozen=True)
class Move:
    """``last`` is its last trajectory, and ``agreement`` the chance that the true density accepted its end.

    ``energy`` is the true Hamiltonian at the state, in the frame's coordinates.
    """

    state: Density
    last: Transition
    agreement: float
    diverged: bool
    kinetic: float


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
            self.frame = Frame.of(self.normal, visited)
            self.trajectories = Trajectories(self.frame, self.depth, self.rng)
            if assisted and not (window >= _VERDICT_WINDOW and agreement > _GOOD_AGREEMENT):
                self._scout(states)
                steps = min(_TRAINING * length, _MOST_TRAINING)
                self.surrogate = Surrogate(self.target, self.frame, self.surrogate, steps, self.rng)
            if not draws:
                continue
            moves = self._tune_step(states, draws * len(states))
            visited = np.vstack([visited, [move.state.u for move in moves]])
            if self.surrogate is None:
                continue
            agreement = float(np.mean([move.agreement for move in moves]))
            self.exact_share = float(np.interp(agreement, _AGREEMENTS, _EXACT_SHARES))
            self.stride = max(round(float(np.mean([move.last.steps for move in moves])) / _LEAVES), 1)
            jumps = np.mean([move.last.jump**2 for move in moves], 0)
            self.repeats = round(np.clip(_WANTED_JUMP * 2 * visited.var(0) / (jumps + 1e-300), 1, _MOST_REPEATS).max())
            if window == _VERDICT_WINDOW and self.exact_share == 1:
                assisted, self.surrogate = False, None

    def _scout(self, states: list[Density]) -> None:
        """The surrogate must know the tails too, or the chains would be slow to enter them and to leave."""
        p, surrogate = len(self.normal.loc), self.surrogate
        places = [state.u for state in states]
        for _ in range(min(_SCOUTS * p, _MOST_SCOUTS)):
            if surrogate is None:
                places.append(self.normal.place(self.rng.standard_normal(p) / math.sqrt(_TEMPER)))
            else:
                places.append(self._follow(surrogate.tempered(_TEMPER), places[-len(states)]).u)
            self.target.at(places[-1])

    def _tune_step(self, states: list[Density], count: int) -> list[Move]:
        """By Robbins and Monro's rule. Dual averaging swings widely, which a good first guess does not need."""
        rejected = (1 - self.target_accept) / (_FINER if self.surrogate else 1)
        field, moves, steps = self.surrogate.at if self.surrogate else None, [], []
        for index in range(count):
            moves.append(move := self._move(states[index % len(states)], field, Need.GRADIENT))
            states[index % len(states)] = move.state
            self.step *= math.exp((move.last.acceptance - 1 + rejected) / math.sqrt(index + 4))
            steps.append(self.step)
        self.step = math.exp(np.mean(np.log(steps[count // 3 :])))
        return moves

    def move(self, state: Density) -> Move:
        if self.surrogate is None or self.rng.random() < self.exact_share:
            return self._move(state, None, Need.VALUE)
        if self.rng.random() < _WIDE_SHARE:
            return self._move(state, self.surrogate.tempered(1 / (1 + _WIDENING / math.sqrt(len(state.u)))), Need.VALUE)
        return self._move(state, self.surrogate.at, Need.VALUE)

    def _move(self, state: Density, surrogate: Field | None, need: Need) -> Move:
        if surrogate is None:
            end = self.trajectories.transition(self.target.field, state.u, self.step)
            return Move(Density(end.u, end.value), end, 1.0, end.diverged, end.kinetic[1])
        end = self._follow(surrogate, state.u)
        proposal = self.target.at(end.u, need)
        agreement = math.exp(min(proposal.value - end.value - state.value + surrogate(state.u)[0], 0))
        chosen, kinetic = (proposal, end.kinetic[1]) if self.rng.random() < agreement else (state, end.kinetic[0])
        return Move(chosen, end, agreement, end.diverged or not math.isfinite(proposal.value), kinetic)

    def _follow(self, field: Field, u: np.ndarray) -> Transition:
        """The same step serves every repeat, which keeps the whole move reversible."""
        step = self.step * self.rng.uniform(1 - _JITTER, 1 + _JITTER)
        for _ in range(self.repeats):
            u = (end := self.trajectories.transition(field, u, step, self.stride)).u
        return end
