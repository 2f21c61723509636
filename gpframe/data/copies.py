"""Find rows with the same inputs, and ask whether their y agree too well for separate measurements.

A bootstrap sample or a careless join repeats rows, perhaps after rounding them. The likelihood would take such
copies for proof that there is no noise.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# How far apart inputs may be and still count as the same, as a share of the usual gap between a column's values.
_TOLERANCES = np.geomspace(1e-7, 0.1, 7)
# The usual gaps are measured on this many rows.
_GAP_ROWS = 4000
# In sorted order, a row is compared with this many before it, since another row may fall between two copies.
_LOOK_BACK = 3
# Repeats are suspect if separate measurements would agree so well with less than this probability.
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Repeats:
    """Each row's group, y's pooled variance within the groups, and half its mean squared step between them."""

    group: np.ndarray
    within: float
    between: float


def suspect_repeats(X: Tensor, y: Tensor) -> Repeats | None:
    """The groups of rows with the same inputs, if y varies far less within them than from one to the next."""
    if (found := _same_inputs(X.cpu().numpy())) is None:
        return None
    (group, order), values = found, y.cpu().numpy()
    first = np.unique(group, return_index=True)[1]
    # Differences from a group's first row are exactly zero for copies, where those from its mean need not be.
    offsets = values - values[first][group]
    shifts = np.bincount(group, offsets) / np.bincount(group)
    if len(first) == 1:
        return None
    repeats, in_order = len(group) - len(first), (values[first] + shifts)[group[order]]
    within = float(np.sum((offsets - shifts[group]) ** 2)) / repeats
    steps = np.diff(in_order)[np.diff(group[order]) != 0] ** 2 / 2
    # Chernoff's bound on the chance that so many draws from the steps have so small a mean. It allows for ties,
    # which are no surprise where y is mostly zero.
    each = math.e * np.exp(-steps / within).mean() if within else np.mean(steps == 0)
    return Repeats(group, within, float(steps.mean())) if each < _SIGNIFICANCE ** (1 / repeats) else None


def _same_inputs(X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's group, numbered by first appearance, and an order of the rows. None if no row is repeated."""
    gaps = _usual_gaps(X)
    # Rows that are close have close projections. The first sorts them, and the second spares most comparisons.
    directions = np.random.default_rng(0).uniform(-1, 1, (X.shape[1], 2))
    projected = (X - X[0]) @ (directions / np.abs(directions).sum(0) / gaps[:, None])
    order = projected[:, 0].argsort()
    projected, pairs = projected[order], []
    for lag in range(1, _LOOK_BACK + 1):
        close = np.flatnonzero((np.abs(projected[lag:] - projected[:-lag]) < 3 * _TOLERANCES[-1]).all(1))
        pairs.append((order[close], order[close + lag]))
    if not any(len(first) for first, _ in pairs):
        return None
    distances = [np.abs((X[a] - X[b]) / gaps).max(1) for a, b in pairs]
    # Chance puts twice as many pairs between t and 3t as below t. Copies show as a clear excess below t.
    below, below_triple = np.searchsorted(np.sort(distances[0]), [_TOLERANCES, 3 * _TOLERANCES])
    excess = below - 2 * (below_triple - below) - 3 * (_TOLERANCES[0] < _TOLERANCES)
    links = np.hstack(pairs)[:, np.concatenate(distances) < _TOLERANCES[excess.argmax()]]
    if not links.size:
        return None
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(links.shape[1]), links), (len(X), len(X)))
    return csgraph.connected_components(graph, directed=False)[1], order


def _usual_gaps(X: np.ndarray) -> np.ndarray:
    """For each column, a high quantile of the gaps between its distinct values, which near copies cannot shrink."""
    sample = X[:: math.ceil(len(X) / _GAP_ROWS)]
    gaps = np.sort(np.diff(np.sort(sample, 0), axis=0, prepend=sample.min(0)[None]), 0)
    usual = gaps[-1 - np.count_nonzero(gaps, 0) // 10, np.arange(X.shape[1])]
    return np.where(usual > 0, usual * len(sample) / len(X), 1.0)
