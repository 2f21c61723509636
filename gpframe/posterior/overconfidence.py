"""A quick backtest, which asks whether a model's forecasts are surer than they should be.

The errors from one origin are strongly correlated: a right model that misses one step often misses them all. So a low
coverage alone proves little. The sum of the squared standardised errors is close to a multiple of a χ², whose degrees
of freedom follow from the correlations R that the model itself predicts: (tr R)² / tr R², as Satterthwaite showed.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from gpframe.posterior.backtest import ORIGINS, History, Split
from gpframe.posterior.ensemble import Ensemble
from gpframe.solvers.base import Uncertainty

_LEVEL = 0.95
# The horizon is at most this share of the history, so that the fits have enough behind them to be like the user's.
_LONGEST = 1 / 3
# Intervals that cover this share of the rows are no cause for a warning, however many rows show it.
_TOLERATED = 0.8
# Those that cover less warn if a right model would make such large errors with less than this probability.
_CHANCE = 0.001
# Those that cover less than this share would do real harm.
_HARMFUL = 0.6
# So this probability is enough for them. A short series seldom proves more.
_CHANCE_IF_HARMFUL = 0.05
# Each origin costs a fit, so the check ends after this many if their coverage is tolerated.
_FEWEST_ORIGINS = 2
# At most this many rows of a horizon are used, evenly spaced, since their covariance is needed.
_MOST_ROWS = 300


def horizon(history: History, steps: int) -> int:
    """As much of the forecast's horizon as the history can check, which may be none."""
    return min(steps, history.longest_horizon, int(_LONGEST * (np.ptp(history.numbers) + 1)))


def doubt(history: History, refit: Callable[[Split], Ensemble], steps: int) -> str | None:
    splits = history.splits(steps, ORIGINS)
    inside, squares, correlations = [], [], 0.0
    for done, split in enumerate(reversed(splits), 1):
        ensemble = refit(split)
        split = Split(split.origin, split.past, split.ahead[:: math.ceil(len(split.ahead) / _MOST_ROWS)])
        (X, *given), y = history.inputs(split, ensemble), history.data.y[split.ahead]
        lower, upper = ensemble.quantiles(X, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2], False, *given)
        found = ensemble.moments(X, Uncertainty.COVARIANCE, False, *given)
        std = found.variance.diagonal().sqrt()
        inside += ((lower <= y) & (y <= upper)).tolist()
        squares += ((y - found.mean) / std).square().tolist()
        correlations += float((found.variance / std / std[:, None]).square().sum())
        if done >= _FEWEST_ORIGINS and np.mean(inside) >= _TOLERATED:
            return None
    # Horizons that overlap count only for the steps that they span together.
    spanned = min((splits[-1].origin - splits[0].origin) / steps + 1, len(splits))
    freedom = len(squares) ** 2 / correlations * spanned / len(splits)
    # The predicted variance is itself an estimate, from the horizons that fit into the past. That makes χ² into F.
    horizons = np.mean([split.origin + 1 - history.numbers.min() for split in splits]) / steps
    chance = special.fdtrc(freedom, freedom / spanned * horizons, np.mean(squares))
    coverage = np.mean(inside)
    if not ((coverage < _TOLERATED and chance < _CHANCE) or (coverage < _HARMFUL and chance < _CHANCE_IF_HARMFUL)):
        return None
    return (
        f"The forecast's intervals are likely to be too narrow: in a backtest of {steps} steps from {len(splits)} "
        f"earlier origins, this kernel's {_LEVEL:.0%} intervals covered {coverage:.0%} of the rows. Leave the kernel "
        "out, to have the trend and the seasons chosen from the data, and compare the two backtests"
    )
