"""Priors for the variances of a series' terms, from a few statistics of its differences.

The size of a series is the mean square of its changes over one time scale, or over its shortest season. Each log variance
is centred on the log of that size, plus a linear function of two log ratios: one is high where noise dominates, and the
other where a season does.
"""

import numpy as np

from gpframe.choice.series.times import Times
from gpframe.choice.series.variances import Prior
from gpframe.data.months import MONTH
from gpframe.kernels.timeseries import TimeSeries

#: For each variance: the constant, the weights of the two ratios, and the standard deviation.
Table = dict[str, tuple[float, float, float, float]]

#: By the steps in a time scale. ``benchmarks/series_priors.py`` learns these from a third of the M3 competition's series.
LEARNT: dict[int, Table] = {
    1: {
        "level_var": (-2.7, 1.1, 0, 1.2), "slope_var": (-1.2, -0.1, 0, 1.1), "line_var": (-2.5, -1.7, 0, 1.2),
        "memory_var": (-2.8, 1.8, 0, 1), "noise_var": (-4.2, 1.5, 0, 1.2),
    },
    4: {
        "level_var": (-1.1, 1.2, -0.6, 1), "slope_var": (-1.4, 0.1, -0.4, 1.2), "line_var": (-3.3, -1.2, 0.5, 1.4),
        "memory_var": (-2.7, 1.1, 0.1, 1), "season_var": (-3.5, -0.5, 1.7, 1.3), "detail_var": (-3.5, -0.3, 1.9, 1.2),
        "season_drift_var": (-3.6, 0.2, 1.2, 1.3), "detail_drift_var": (-4.9, 0, 1.2, 1.5), "noise_var": (-2.3, 1.3, 0.3, 1),
    },
    12: {
        "level_var": (-2.7, -0.2, 0, 1.6), "slope_var": (-2.7, -0.1, -0.6, 1.3), "line_var": (-3.7, -0.9, 0.3, 1.2),
        "memory_var": (-3.5, 0.9, -0.2, 1.2), "season_var": (-2.7, -1, 2.3, 1.4), "detail_var": (-4.5, -1.1, 2.2, 1.5),
        "season_drift_var": (-3.4, -0.3, 1.4, 1.6), "detail_drift_var": (-4.5, -1.2, 2.7, 1.9), "noise_var": (-1.6, 1.4, 0.1, 1),
    },
}  # fmt: skip
# Weeks, days and hours have many rows, which soon outweigh a prior. Their trends are slow beside their time scale.
_GENERAL: Table = {
    "level_var": (-4.0, 0, 0, 2.5),
    "slope_var": (-8.0, 0, 0, 3.0),
    "line_var": (-8.0, 0, 0, 3.0),
    "memory_var": (-2.0, 0, 0, 2.0),
    "season_var": (-1.0, 0, 0, 2.5),
    "detail_var": (-3.0, 0, 0, 2.5),
    "season_drift_var": (-3.0, 0, 0, 2.5),
    "detail_drift_var": (-4.0, 0, 0, 2.5),
    "effect_var": (-1.0, 0, 0, 3.0),
    "noise_var": (-1.5, 1, 0, 2.0),
    "power": (0.5, 0, 0, 0.3),
}
# Each ratio is kept within these bounds, beyond which no series was seen when the priors were learnt.
_RATIOS = np.exp([-5.0, 4.0])
# A series that repeats exactly has no changes, so its size is at least this share of its variance.
_LEAST_SIZE = 1e-6


def table_for(kernel: TimeSeries, times: Times) -> Table:
    steps, periods = kernel.settings.time_scale / kernel.settings.step, kernel.settings.periods
    like_m3 = times.step >= MONTH if times.dated else periods in ((), (kernel.settings.time_scale,))
    nearest = min(LEARNT, key=lambda own: abs(np.log(own / steps)) + 1e-3 / own)
    return _GENERAL | LEARNT[nearest] if like_m3 else _GENERAL


def statistics(kernel: TimeSeries, times: Times, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The log of the series' size, and a 1 followed by the two log ratios."""
    distinct, group = np.unique(times.values, return_inverse=True)
    means = np.bincount(group, y) / np.bincount(group)
    # Noise that differs between rows of one time is part of every change.
    within = 2 * np.sum((y - means[group]) ** 2) / len(y)
    lag = min(kernel.settings.periods or [kernel.settings.time_scale])
    lag = lag if lag < times.span / 2 else times.step
    later = distinct >= distinct[0] + lag - times.step / 2
    changes = (means - np.interp(distinct - lag, distinct, means))[later]
    size = max(_mean_square(changes) + within, _LEAST_SIZE * y.var()) or 1.0
    ratios = np.array([_mean_square(np.diff(changes)) + 2 * within, _mean_square(np.diff(means)) + within]) / size
    return float(np.log(size)), np.append(1, np.log(ratios.clip(*_RATIOS)))


def _mean_square(values: np.ndarray) -> float:
    return float(values @ values) / max(len(values), 1)


def prior(kernel: TimeSeries, times: Times, y: np.ndarray, effects: int = 0) -> Prior:
    """For the kernel's terms, for this many regressors' effects, and then for the noise."""
    table, (size, ratios) = table_for(kernel, times), statistics(kernel, times, y)
    names = [*(shape.variance for shape in kernel.shapes), *["effect_var"] * effects, "noise_var"]
    rows = np.array([table[name] for name in names])
    return Prior(size + rows[:, :-1] @ ratios, rows[:, -1])


def power_log_prior(table: Table, powers: np.ndarray) -> np.ndarray:
    """For the power that y is raised to, up to a constant."""
    centre, *_, width = table["power"]
    return -0.5 * ((powers - centre) / width) ** 2
