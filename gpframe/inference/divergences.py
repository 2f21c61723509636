"""The divergences that NUTS would meet if it followed the true gradient.

A surrogate is smooth and its steps are short, so its trajectories seldom diverge. They may still miss the sharply
curved regions that divergences warn of. So some draws also start a true trajectory, whose end is thrown away.
The draws with the most energy go first, because they travel furthest up the posterior's walls.
"""

from collections.abc import Sequence

import numpy as np

from gpframe.inference.sampler import Move, Sampler

# The search ends after this many trajectories in a row without a divergence. Where one draw in 200 diverges,
# about one in eight of the most energetic does.
_PATIENCE = 24


def find(moves: Sequence[Move], samplers: Sequence[Sampler]) -> np.ndarray:
    """Which moves diverged, or would have without the surrogate. ``samplers`` has the one that made each move."""
    diverging, clean = np.array([move.diverged for move in moves]), 0
    for index in np.argsort([-move.energy for move in moves]):
        if clean == _PATIENCE:
            break
        if not diverging[index] and samplers[index].exact_share < 1:
            diverging[index] = samplers[index].diverges_from(moves[index])
            clean = 0 if diverging[index] else clean + 1
    return diverging
