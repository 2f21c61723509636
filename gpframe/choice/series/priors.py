"""Priors for the variances of a series' terms, from a few statistics of its changes.

The size of a series is the mean square of its changes over its shortest season, or else over one time scale. Each log
variance is centred on the log of that size, plus a linear function of four statistics that have no units.
"""

import math

import numpy as np

from gpframe.choice.series.learnt_priors import LEARNT
from gpframe.choice.series.times import Times
from gpframe.choice.series.variances import Prior
from gpframe.kernels.timeseries import TimeSeries

#: For each variance: the constant, the weights of the statistics, and the standard deviation.
Table = dict[str, tuple[float, ...]]

# For days, hours and minutes, whose many rows soon outweigh a prior: the constant and the standard deviation.
# Their trends are slow beside their time scale.
_GENERAL = {
    "level_var": (-4.0, 2.5),
    "slope_var": (-7.0, 3.0),
    "long_slope_var": (-9.0, 3.0),
    "line_var": (-9.0, 3.0),
    "cycle_var": (-4.0, 2.5),
    "memory_var": (-2.0, 2.0),
    "season_var": (-1.0, 2.5),
    "detail_var": (-3.0, 2.5),
    "season_drift_var": (-3.0, 2.5),
    "detail_drift_var": (-4.0, 2.5),
    "effect_var": (-1.0, 3.0),
    "noise_var": (-1.5, 2.0),
    "power": (0.5, 0.3),
}
#: The same as a table.
GENERAL: Table = {name: (constant, 0, 0, 0, 0, width) for name, (constant, width) in _GENERAL.items()}
# The least and the greatest of each statistic, beyond which hardly any series lay when the priors were learnt.
_BOUNDS = np.array([[-4.0, -4.0, -1.0, -1.5], [1.5, 3.0, 1.5, 0.0]])
# A series that repeats exactly has no changes, so its size is at least this share of its variance.
_LEAST_SIZE = 1e-6
# M3's series are too short to show a slow bend. In a longer one its prior is the line's, with the log variance moved by
# this much. This and the bend's period were chosen on Mauna Loa's carbon dioxide.
_BEND = -1.5
# In the others it is moved this far, where it has next to no effect, as it had none when the priors were learnt.
_NO_BEND = -6.0
# The length of a series is counted in this many time scales, which is a typical length.
_USUAL_SPAN = 10
# By the steps in a year, the length of M3's longest series. No series is counted as longer than that.
_LONGEST = {1: 47, 4: 72, 12: 144}
# A prior is at most this many times as wide as the learnt one.
_WIDEST = 2.0


def _nearest(kernel: TimeSeries) -> int:
    """Of years, quarters and months, the one whose steps in a year are most like the kernel's in a time scale."""
    return min(LEARNT, key=lambda steps: abs(math.log(steps * kernel.settings.step / kernel.settings.time_scale)))


def table_for(kernel: TimeSeries, times: Times) -> Table:
    """The learnt priors that suit the series best. They are wider for one that is longer than M3's."""
    # Where a cycle of its own makes most of a series' changes, they say nothing about its trend.
    if times.is_fine(kernel.settings.periods) or kernel.settings.cycle != TimeSeries().settings.cycle:
        return with_bend(GENERAL)
    nearest = _nearest(kernel)
    widening = np.clip(np.sqrt(times.span / times.step / _LONGEST[nearest]), 1, _WIDEST)
    learnt = LEARNT[max(LEARNT)] | LEARNT[nearest]  # The table for years has no season.
    table = GENERAL | {name: (*row[:-1], row[-1] * widening) for name, row in learnt.items()}
    return with_bend(table, _BEND if widening > 1 else _NO_BEND)


def with_bend(table: Table, shift: float = _BEND) -> Table:
    constant, *rest = table["line_var"]
    return table | {"bend_var": (constant + shift, *rest)}


def statistics(kernel: TimeSeries, times: Times, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The log of the series' size, and a 1 followed by the logs of the statistics.

    The first is high where noise dominates, and the second where a season does. The third is the length of the series,
    and the last is low where a few large changes dominate.
    """
    distinct, group = np.unique(times.values, return_inverse=True)
    means = np.bincount(group, y) / np.bincount(group)
    # Noise that differs between rows of one time is part of every change.
    within = 2 * np.sum((y - means[group]) ** 2) / len(y)
    wanted = min(kernel.settings.periods or [kernel.settings.time_scale])
    lag = wanted if wanted < times.span / 2 else times.step
    later = distinct >= distinct[0] + lag - times.step / 2
    changes = (means - np.interp(distinct - lag, distinct, means))[later]
    if not kernel.settings.periods and len(changes):  # A series too short for that lag would drift further over it.
        changes = changes + changes.mean() * (wanted / lag - 1)
    size = max(_mean_square(changes) + within, _LEAST_SIZE * y.var()) or 1.0
    found = [
        (_mean_square(np.diff(changes)) + 2 * within) / size,
        (_mean_square(np.diff(means)) + within) / size,
        min(times.span / kernel.settings.time_scale, _LONGEST[_nearest(kernel)] / _nearest(kernel)) / _USUAL_SPAN,
        ((np.abs(changes).sum() / max(len(changes), 1)) ** 2 + within) / size,
    ]
    return float(np.log(size)), np.append(1, np.log(np.clip(found, *np.exp(_BOUNDS))))


def _mean_square(values: np.ndarray) -> float:
    return float(values @ values) / max(len(values), 1)


def prior(kernel: TimeSeries, times: Times, y: np.ndarray, table: Table, effects: int = 0) -> Prior:
    """For the kernel's terms, for this many regressors' effects, and then for the noise."""
    size, ratios = statistics(kernel, times, y)
    names = [*(shape.variance for shape in kernel.shapes), *["effect_var"] * effects, "noise_var"]
    rows = np.array([table[name] for name in names])
    return Prior(size + rows[:, :-1] @ ratios, rows[:, -1])


def power_log_prior(table: Table, powers: np.ndarray) -> np.ndarray:
    """For the power that y is raised to, up to a constant."""
    centre, *_, width = table["power"]
    return -0.5 * ((powers - centre) / width) ** 2
