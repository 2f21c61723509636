"""Candidate periods of a signal that may be unevenly sampled and may ride on a trend."""

from typing import Any

import numpy as np

from gpframe.data.inputs import to_host

# Frequencies per resolution element, enough to place a peak within a few percent of a cycle over the span.
_OVERSAMPLING = 8
# Grid cells per typical gap between points. Rounding a point to its cell moves its phase but little.
_CELLS_PER_GAP = 4
_MOST_CELLS = 2**20
# A peak is judged against the median power of a band this many resolution elements wide.
_BAND = 24


def find_periods(x: Any, y: Any, count: int = 4) -> list[float]:
    """The periods of the periodogram's most prominent peaks, best first, for flat arrays or tensors x and y."""
    x, y = (np.asarray(to_host(values), dtype=float) for values in (x, y))
    distinct = np.unique(x)
    if len(distinct) < 6:
        return []
    span, gaps = distinct[-1] - distinct[0], np.diff(distinct)
    gap = max(float(np.median(gaps)), _CELLS_PER_GAP * span / _MOST_CELLS)
    t = (x - distinct[0]) / span
    trend = np.polynomial.legendre.legvander(2 * t - 1, 2)
    y = y - trend @ np.linalg.lstsq(trend, y, rcond=None)[0]

    cells = round(_CELLS_PER_GAP * span / gap)
    length = 1 << (_OVERSAMPLING * cells - 1).bit_length()
    power = np.abs(np.fft.rfft(np.bincount(np.rint(t * cells).astype(int), y), length)) ** 2
    per_cycle = length / cells
    # Above half a cycle per gap, evenly spaced points would show only aliases.
    power = power[: int(per_cycle * span / gap / 2) + 2]
    peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))

    # The residue of a trend is strong but broad. Prominence discounts it, and raw power still counts.
    width = min(round(_BAND * per_cycle), len(power))
    bands = np.median(power[: len(power) // width * width].reshape(-1, width), axis=1)
    background = np.interp(peaks, (np.arange(len(bands)) + 0.5) * width, bands)
    score = power[peaks] ** 2 / (background + 1e-12 * power.max(initial=0) + np.finfo(float).tiny)
    best = peaks[np.argsort(-score, kind="stable")[:count]]
    left, middle, right = (np.sqrt(power[best + shift]) for shift in (-1, 0, 1))
    return (span * per_cycle / (best + 0.5 * (left - right) / (left - 2 * middle + right))).tolist()
