"""The divergences that NUTS would meet if it followed the true gradient.

A surrogate is smooth and its steps are short, so its trajectories seldom diverge. They may still miss the sharply
curved regions that divergences warn of. So some draws also start a true trajectory, whose end is thrown away.
The draws with the most energy go first, because they travel furthest up the posterior's walls.
"""

from collections.abc import Sequence

import numpy as np

from gpframe.inference.sampler import Move, Sampler
from gpframe.inference.trajectories import DIVERGENT_ERROR

# An energy error of this many nats is a near miss. Those are several times as common as divergences, and rare on a
# posterior that has none.
_NEAR_MISS = 50.0
# The search ends after this many trajectories in a row without a near miss.
_PATIENCE = 20


def find(moves: Sequence[Move], samplers: Sequence[Sampler]) -> np.ndarray:
    """Which moves diverged, or would have without the surrogate. ``samplers`` has the one that made each move."""
    diverging, clean = np.array([move.diverged for move in moves]), 0
    for index in np.argsort([-move.energy for move in moves]):
        if clean == _PATIENCE:
            break
        if not diverging[index] and samplers[index].exact_share < 1:
            error = samplers[index].exact_error(moves[index])
            diverging[index], clean = error > DIVERGENT_ERROR, 0 if error > _NEAR_MISS else clean + 1
    return diverging
