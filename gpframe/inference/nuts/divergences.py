"""The divergences that NUTS would meet if it followed the true gradient.

A surrogate is smooth and its steps are short, so its trajectories seldom diverge. They may still miss the sharply
curved regions that divergences warn of. So some draws also start a true trajectory, whose end is thrown away.
The draws with the most energy go first, because they travel furthest up the posterior's walls.
"""

from collections.abc import Sequence

import numpy as np

from gpframe.inference.nuts.sampler import Move, Sampler
from gpframe.inference.nuts.trajectories import DIVERGENT_ERROR

# An energy error of this many nats is a near miss. Those are several times as common as divergences, and rare on a
# posterior that has none.
_NEAR_MISS = 50.0
# The search ends after this many trajectories in a row without a near miss.
_PATIENCE = 20
# It also ends at this many gradients for each draw, which adds about an eighth to the time of a fit.
_GRADIENTS_PER_DRAW = 1 / 3


def find(moves: Sequence[Move], samplers: Sequence[Sampler]) -> np.ndarray:
    """Which moves diverged, or would have without the surrogate. ``samplers`` has the one that made each move."""
    diverging, clean, gradients = np.array([move.diverged for move in moves]), 0, 0
    for index in np.argsort([-move.energy for move in moves]):
        if clean == _PATIENCE or gradients > _GRADIENTS_PER_DRAW * len(moves):
            break
        if not diverging[index] and samplers[index].exact_share < 1:
            trajectory = samplers[index].exact_trajectory(moves[index])
            diverging[index], gradients = trajectory.worst_error > DIVERGENT_ERROR, gradients + trajectory.steps
            clean = 0 if trajectory.worst_error > _NEAR_MISS else clean + 1
    return diverging
