"""Find the rows that say most about a query under a kernel."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.base import Kernel
from gpframe.solvers.metrics import local_terms, metrics_of
from gpframe.solvers.outline import MOST_DIMENSIONS, Outline
from gpframe.solvers.searches import ByCorrelation, ByDistance, Search, repeats


class NeighborIndex:
    """The most correlated rows, leaving out terms of low rank such as a linear trend.

    If every other term has coordinates, only the rows that are near in them are candidates. Otherwise all rows are
    scanned, which is slower, but finds the same season in another year for a periodic term.

    Args:
        plain: Take the kernel as one term, and give a query in a gap its nearest rows like any other.
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, X: Tensor, plain: bool = False) -> None:
        terms = [kernel] if plain else local_terms(kernel)
        self.X, self.correlation = X, ByCorrelation(terms, X)
        self._searches = [ByDistance(metric, X) for metric in metrics_of(terms, X)]
        #: The rows in the metric that best suits all the terms, if there is one.
        self.points = self._searches[0].points if self._searches else None
        self._has_outline = not plain and self.points is not None and self.points.shape[1] <= MOST_DIMENSIONS
        self._outlines: dict[int, Outline] = {}

    @torch.no_grad()
    def nearest(self, queries: Tensor, count: int) -> Tensor:
        """For each query, the indices of ``count`` rows, nearest first."""
        return self._best(queries, count, lambda search: search.nearest(queries, count))

    @torch.no_grad()
    def earlier(self, rows: np.ndarray, count: int) -> Tensor:
        """The same for sorted rows of X, each among the rows before it, of which there must be enough."""
        queries = self.X[torch.as_tensor(rows, device=self.X.device)]
        return self._best(queries, count, lambda search: search.earlier(rows, count))

    @torch.no_grad()
    def around(self, queries: Tensor, count: int) -> Tensor:
        """The nearest rows or, for a query in a gap, rows on all sides of it too."""
        near = self.nearest(queries, count)
        if not self._has_outline or count == len(self.X):
            return near
        outline = self._outlines.setdefault(count, Outline(self._searches[0], self.correlation, count))
        return outline.widened(queries, near)

    def _best(self, queries: Tensor, count: int, find: Callable[[Search], Tensor]) -> Tensor:
        if len(self._searches) < 2:
            return find(self._searches[0] if self._searches else self.correlation)
        candidates, best = torch.cat([find(search) for search in self._searches], 1), []
        for span in linalg.spans(len(queries), linalg.chunk_rows(candidates.shape[1] * self.X.shape[1], self.X.device)):
            rows = candidates[span]
            scores = self.correlation.own_scores(queries[span], rows).masked_fill_(repeats(rows), -math.inf)
            # Far from the data all correlations round to zero, and then the first metric's order stands.
            best.append(rows.gather(1, scores.argsort(dim=1, descending=True, stable=True)[:, :count]))
        return torch.cat(best)
