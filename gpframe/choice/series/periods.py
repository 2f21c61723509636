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
# Beyond the log of the number of frequencies that were searched, a season must gain this many nats.
_CLEAR = 2.0
# A day, a week and a year are as many seasons as any calendar has.
_MOST_SEASONS = 3


def clear_periods(places: np.ndarray, y: np.ndarray) -> list[float]:
    """In steps, for rows at these places of a grid."""
    order = places.argsort()
    grid = np.arange(places.max() + 1)
    changes = np.diff(np.interp(grid, places[order], y[order]))  # A trend's power would leak into every frequency.
    n, changes = len(changes), changes - changes.mean()
    power = np.abs(fft.rfft(changes, _OVERSAMPLING * n)) ** 2
    background = ndimage.median_filter(power[::_OVERSAMPLING], min(_BAND, n // 2 + 1), mode="mirror") / math.log(2)
    background = background.repeat(_OVERSAMPLING)[: len(power)] + 1e-12 * power.max() + np.finfo(float).tiny
    costs, found = dict.fromkeys([2.0, YEAR / 7, YEAR], 0.0), list[float]()
    for peak in find_periods(grid[1:], changes):
        for multiple in _MULTIPLES:
            period, cost = peak * multiple, _MULTIPLE_COST * (multiple > 1)
            for option, own in [(period, cost + _ODD_COST), (period // 1, cost), (period // 1 + 1, cost)]:
                costs[option] = min(own, costs.get(option, own))

    def harmonics(period: float) -> np.ndarray:
        return np.rint(_HARMONICS[2 * _HARMONICS <= period] * (_OVERSAMPLING * n / period)).astype(int)

    while len(found) < _MOST_SEASONS:
        gains = power / (background + power.max() / _STRONGEST) - _HARMONIC_COST
        options = {
            period: gains[harmonics(period)].cumsum().max() - cost
            for period, cost in costs.items()
            if 2 <= period <= (n + 1) / _FEWEST_PERIODS
        }
        if not options or options[best := max(options, key=options.__getitem__)] < math.log(n) + _CLEAR:
            break
        # A week whose seventh harmonic is the strongest holds a daily season too.
        found += [best, best / _DAYS] if gains[harmonics(best)].argmax() + 1 == _DAYS and best > 2 * _DAYS else [best]
        costs |= {best * multiple: costs[best] for multiple in _MULTIPLES}
        for index in harmonics(best):  # Their peaks, and the side lobes beside those, are now explained.
            power[max(index - 2 * _OVERSAMPLING, 0) : index + 2 * _OVERSAMPLING] = 0
    return sorted(set(found))
