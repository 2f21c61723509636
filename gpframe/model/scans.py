"""Starting values for the mean's and the likelihood's hyperparameters, whose defaults know nothing of the data's units.

Each is scanned far and wide, since far from its best value a rate or a scale has no useful gradient.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from gpframe.errors import FactorizationError
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean, MeanBasis
from gpframe.parameters.naming import Slot

# A positive hyperparameter moves by these logs. They reach 1e9-fold, as for a rate per second over decades.
_LOG_MOVES = np.arange(-21, 21.1, 0.5)
# Any other is in units of its prior's width, or is a log-odds, and moves by these.
_OTHER_MOVES = np.arange(-4, 4.1, 0.2)
# A scan uses at most this many rows.
_ROWS = 1000
# With more free values than this, as a network has, they are left to the optimiser.
_MOST_ENTRIES = 8
# A mean's move must raise the log likelihood by this many nats, so that noise alone seldom causes one.
_MEAN_GAIN = 3.0
# A likelihood's move must gain this many nats a row. A scale that is 30 times too wide does, and a shape does not.
_LIKELIHOOD_GAIN = 3.0


def of_mean(
    function: Mean, start: np.ndarray, free: Sequence[Slot], X: Tensor, guess: Tensor, intercept: bool
) -> np.ndarray:
    """The flat parameters with the least squared error. A period is left to the periodogram."""
    stride = math.ceil(len(X) / _ROWS)
    X, guess = X[::stride], guess[::stride]

    def score(params: np.ndarray) -> tuple[int, float]:
        """The number of columns that have not vanished, and then the profile log likelihood."""
        try:
            mean = MeanBasis.of(function.bind(X.new_tensor(params)), X, intercept).fitted(X, guess)
        except FactorizationError:
            return -1, -math.inf
        return mean.size, -len(X) / 2 * math.log(float((guess - mean.offset(X)).square().mean()) + 1e-300)

    return _scan(score, start, [slot for slot in free if slot.hyper.unit != "period"], _MEAN_GAIN)


def of_likelihood(
    likelihood: Likelihood, start: np.ndarray, free: Sequence[Slot], y: Tensor, guess: Tensor, noise_var: float
) -> np.ndarray:
    """The flat parameters with any scale moved to where it acts like a noise of this variance in f."""
    stride = math.ceil(len(y) / _ROWS)
    y, f = y[::stride], guess[::stride] + guess.new_tensor([[-1.0], [1.0]]) * noise_var**0.5

    def score(params: np.ndarray) -> tuple[int, float]:
        """The number of rows whose density has not underflowed, and then their mean log density."""
        rows = likelihood.bind(y.new_tensor(params)).log_prob(y, f)
        return int(rows.isfinite().sum()), float(rows.nan_to_num(0, 0, 0).mean())

    scales = [slot for slot in free if slot.hyper.unit is None and slot.hyper.is_positive]
    return start if not scales or likelihood.is_discrete(y) else _scan(score, start, scales, _LIKELIHOOD_GAIN)


def _scan(
    score: Callable[[np.ndarray], tuple[int, float]], start: np.ndarray, slots: Sequence[Slot], least_gain: float
) -> np.ndarray:
    """Move whichever single entry gains the most, for as long as one gains enough. Ties go to the shorter move."""
    if not 0 < (count := sum(slot.size for slot in slots)) <= _MOST_ENTRIES:
        return start
    axes = np.eye(len(start))
    moves = np.concatenate(
        [np.outer(_LOG_MOVES if s.hyper.is_positive else _OTHER_MOVES, axis) for s in slots for axis in axes[s.span]]
    )
    moves, best, (rank, height) = moves[np.abs(moves).sum(1).argsort()], start, score(start)
    for _ in range(2 * count - 1):
        found, trial = max(((score(trial), trial) for trial in best + moves), key=lambda pair: pair[0])
        if found <= (rank, height + least_gain):
            break
        best, (rank, height) = trial, found
    return best
