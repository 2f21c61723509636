"""ArviZ's diagnostics of Markov chains, for draws shaped (chain, draw, p)."""

import functools
from typing import Any

import numpy as np

# The tail effective size is the worse of these two quantiles', as it is by default in ArviZ and Stan.
_TAILS = (0.05, 0.95)


@functools.cache
def _arviz() -> Any:
    """Imported on first use, since only NUTS needs it."""
    from arviz_stats.base.array import BaseArray

    class Diagnostics(BaseArray):
        def autocov(self, ary: np.ndarray, axis: int = -1) -> np.ndarray:
            """ArviZ's own silences all warnings while it runs, which would swallow those of other threads."""
            count = ary.shape[axis]
            power = np.abs(np.fft.rfft(ary - ary.mean(axis, keepdims=True), 2 * count, axis)) ** 2
            return np.fft.irfft(power, axis=axis).take(range(count), axis) / count

    return Diagnostics()


def r_hat(draws: np.ndarray) -> np.ndarray:
    """The rank-normalised split R-hat. It needs two chains, so a single one is compared with itself, in halves."""
    if len(draws) == 1:
        half = draws.shape[1] // 2
        draws = np.concatenate([draws[:, :half], draws[:, -half:]])
    with np.errstate(divide="ignore", invalid="ignore"):  # A chain that never moved has no variance.
        return _arviz().rhat(draws, chain_axis=0, draw_axis=1)


def effective_size(draws: np.ndarray) -> np.ndarray:
    """The bulk effective sample size, which says how well the centre of the posterior is known."""
    return _arviz().ess(draws, chain_axis=0, draw_axis=1, method="bulk")


def tail_effective_size(draws: np.ndarray) -> np.ndarray:
    """The effective sample size for the ends of a credible interval."""
    return _arviz().ess(draws, chain_axis=0, draw_axis=1, method="tail", prob=_TAILS)
