"""Neighbours on all sides of a gap in the data.

From inside a gap, the nearest rows all lie on one short stretch of its edge. The exact posterior draws on the whole
edge, and hardly at all on the rows that it screens. So a query in a gap also takes rows from thinned copies of the
data. Each copy keeps one row in every cell of a grid: the one that is most plainly on an edge.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpframe.solvers.searches import ByCorrelation, ByDistance, Tree, repeats

#: In more dimensions than this, nearly every row is on an edge, and the nearest rows already lie far apart.
MOST_DIMENSIONS = 3
# A row is on an edge if this many nearest rows lie to one side of it. On a square grid they are the ring around it.
_RING = 8
# The usual radius of that ring is measured at this many rows.
_PROBES = 500
# The finest cells are this many radii wide. Evenly scattered rows all but never leave a query so far from them.
_FIRST_CELL = 2.0
# Each copy's cells are this many times as wide as the last one's, so that a few copies reach across the data.
_GROWTH = 3.0
# A copy whose adjacent rows are less correlated than this is too coarse to tell a query anything.
_LEAST_CORRELATION = 0.3
# In a gap, this share of the neighbours are still the nearest rows. The copies divide the rest equally.
_NEAREST_SHARE = 0.4


@dataclass(frozen=True)
class _Thinned:
    rows: Tensor
    tree: Tree


class Outline:
    """The thinned copies, for predictions from ``count`` rows. They are made when a query first falls in a gap."""

    def __init__(self, search: ByDistance, correlation: ByCorrelation, count: int) -> None:
        self.search, self.correlation, self.count = search, correlation, count

    def widened(self, queries: Tensor, near: Tensor) -> Tensor:
        """The lists of nearest rows, with the last ones replaced for each query that is in a gap."""
        points = self.search.place(queries)
        inside = ((points - self.search.points[near[:, 0]]).norm(dim=1) > self._first_cell).nonzero()[:, 0]
        if not len(inside) or not self._copies:
            return near
        points, chosen = points[inside], near[inside, : math.ceil(_NEAREST_SHARE * self.count)]
        for done, copy in enumerate(self._copies):
            size = chosen.shape[1] + (self.count - chosen.shape[1]) // (len(self._copies) - done)
            both = torch.cat([chosen, copy.rows[copy.tree.nearest(points, size)]], 1)
            chosen = both.gather(1, repeats(both).byte().argsort(dim=1, stable=True)[:, :size])
        return near.index_copy(0, inside, chosen)

    @functools.cached_property
    def _first_cell(self) -> float:
        """It is measured to the ring's last row or, where rows repeat, to the nearest that is not a repeat."""
        points = self.search.points
        probes = points[:: math.ceil(len(points) / _PROBES)]
        around = points[self.search.tree.nearest(probes, min(max(self.count, _RING + 1), len(points)))]
        radii = (around - probes[:, None]).norm(dim=2)[:, _RING:]
        if not (apart := radii > 0).any():
            return math.inf
        return _FIRST_CELL * float(torch.where(apart, radii, math.inf).amin(1).median())

    @functools.cached_property
    def _copies(self) -> list[_Thinned]:
        points, copies, width = self.search.points, list[_Thinned](), self._first_cell
        rings = (self.search.tree.nearest(part, _RING + 1) for part in points.split(2**16))
        lopsided = (torch.cat([points[ring].mean(1) for ring in rings]) - points).norm(dim=1)
        # Rows of a grid tie but for rounding, which must not choose among them.
        rows = (lopsided / width).round(decimals=6).argsort(descending=True, stable=True)
        while len(rows := rows[_first_in_each_cell(points[rows], width)]) >= max(self.count, 2):
            copy = _Thinned(rows, Tree(points[rows]))
            if self._adjacent_correlation(copy) < _LEAST_CORRELATION:
                break
            copies.append(copy)
            width *= _GROWTH
        return copies

    def _adjacent_correlation(self, copy: _Thinned) -> float:
        probes = copy.rows[:: math.ceil(len(copy.rows) / _PROBES)]
        itself_and_next = copy.rows[copy.tree.nearest(self.search.points[probes], 2)]
        scores = self.correlation.own_scores(self.search.X[probes], itself_and_next)
        return float((scores[:, 1] / scores[:, 0]).median())


def _first_in_each_cell(points: Tensor, width: float) -> Tensor:
    """The places of the first point in each cell of a grid, in their own order."""
    cells = (points / width).floor().cpu().numpy()
    order = np.lexsort(cells.T)
    first = np.append(True, (np.diff(cells[order], axis=0) != 0).any(1))
    return torch.as_tensor(np.sort(order[first]), device=points.device)
