"""The seasons that an evenly spaced column of numbers clearly shows, where no calendar names them."""

import math

import numpy as np
from scipy import fft, ndimage

from gpframe.data.months import YEAR
from gpframe.fitting.periodogram import find_periods

# The periodogram has this many frequencies in each resolution element, so that any harmonic is near one.
_OVERSAMPLING = 16
# A harmonic is judged against the median power of this many resolution elements around it.
_BAND = 25
# A season must repeat this often, or it could be a bend in the trend.
_FEWEST_PERIODS = 3
# A peak may be a harmonic of a season this many times as long, as a day is of a week.
_DAYS = 7
_MULTIPLES = range(1, _DAYS + 1)
# Such a longer season costs this many nats more.
_MULTIPLE_COST = 2.0
# No peak counts for more nats than this. Otherwise the choice would turn on who lies nearest to its very top.
_STRONGEST = 300.0
# A period is judged on at most this many harmonics.
_HARMONICS = np.arange(1, 25)
# Each harmonic costs this many nats. Noise gives it one on average.
_HARMONIC_COST = 2.0
# A period that is not a whole number of steps, nor a year of weeks or days, costs this many nats more.
_ODD_COST = 4.0
# Two periods are the same if they part by less than this share of a cycle over the whole series.
_SAME = 0.03
# Beyond the log of the number of frequencies that were searched, a season must gain this many nats.
_CLEAR = 3.0
# A further season must gain this many times as much. Removing the first leaves holes that lower the background.
_FURTHER = 3.0
# A day, a week and a year are as many seasons as any calendar has.
_MOST_SEASONS = 3


def clear_periods(places: np.ndarray, y: np.ndarray) -> list[float]:
    """In steps, for rows at these places of a grid."""
    order, grid = places.argsort(), np.arange(places.max() + 1)
    changes = np.diff(np.interp(grid, places[order], y[order]))  # A trend's power would leak into every frequency.
    changes, found = changes - changes.mean(), list[float]()
    for _ in range(_MOST_SEASONS):
        if not (best := _clearest(changes, found)):
            break
        period, strongest = best
        # An earlier season may turn out to be a low harmonic of this one.
        found = [own for own in found if not any(abs(period / own - k) < _SAME for k in range(2, _DAYS))]
        # A week whose seventh harmonic is the strongest holds a daily season too.
        found += [period, period / _DAYS] if strongest == _DAYS and period > 2 * _DAYS else [period]
        if period.is_integer():
            phases = grid[1:] % int(period)
            changes = changes - (np.bincount(phases, changes) / np.bincount(phases))[phases]
        else:
            angles = np.outer(grid[1:], 2 * np.pi / period * _harmonics(period))
            waves = np.hstack([np.cos(angles), np.sin(angles)])
            changes = changes - waves @ np.linalg.lstsq(waves, changes)[0]
    return sorted(set(found))


def _harmonics(period: float) -> np.ndarray:
    return _HARMONICS[: math.floor(period / 2)]


def _clearest(changes: np.ndarray, known: list[float]) -> tuple[float, int] | None:
    """The period whose harmonics stand out most, if they do so clearly, and the strongest of them."""
    n = len(changes)
    power = np.abs(fft.rfft(changes, _OVERSAMPLING * n)) ** 2
    background = ndimage.median_filter(power[::_OVERSAMPLING], min(_BAND, n // 2 + 1), mode="mirror") / math.log(2)
    floor = power.max() / _STRONGEST + np.finfo(float).tiny
    gains = power / (background.repeat(_OVERSAMPLING)[: len(power)] + floor) - _HARMONIC_COST
    options = [(period, 0.0) for period in (2.0, YEAR / 7, YEAR, *(own * k for own in known for k in _MULTIPLES))]
    for peak in find_periods(np.arange(n), changes):
        for multiple in _MULTIPLES:
            period, cost = peak * multiple, _MULTIPLE_COST * (multiple > 1)
            options += [(period, cost + _ODD_COST), (period // 1, cost), (period // 1 + 1, cost)]
    best, record = None, (math.log(n) + _CLEAR) * (_FURTHER if known else 1)
    for period, cost in options:
        if period not in (YEAR / _DAYS, YEAR) and n * abs(period - round(period)) < _SAME * period**2:
            period = round(period)
        # Next to a known period lies only what its drift has left.
        if 2 <= period <= (n + 1) / _FEWEST_PERIODS and all(n * abs(1 / period - 1 / own) > 2 for own in known):
            each = gains[np.rint(_harmonics(period) * (_OVERSAMPLING * n / period)).astype(int)]
            if (gain := each.cumsum().max() - cost) > record:
                best, record = (float(period), int(each.argmax()) + 1), gain
    return best
