"""Two ways to find a query's closest rows: by distance between points, and by correlation under a kernel."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.base import Kernel

# A k-d tree beats a scan once there are this many rows for each corner of a cube of the data's dimension.
_ROWS_PER_CORNER = 256
# A tree over the earlier rows is rebuilt each time they grow by this factor, so all the trees cost a few times one.
_GROWTH = 1.6

#: From rows of the data to points whose Euclidean distances say how alike the rows are.
Metric = Callable[[Tensor], Tensor]


class Search(ABC):
    """Finds rows of X by scoring all of them for each query."""

    def __init__(self, X: Tensor) -> None:
        self.X = X

    @abstractmethod
    def scores(self, queries: Tensor, rows: slice | Tensor) -> Tensor:
        """For each query, a score for each of these rows of X. Closer rows score higher."""

    def nearest(self, queries: Tensor, count: int) -> Tensor:
        """For each query, the indices of ``count`` rows, nearest first."""
        return self._scan(queries, count)

    def earlier(self, rows: np.ndarray, count: int) -> Tensor:
        """The same for sorted rows of X, each among the rows before it, of which there must be enough."""
        limits = torch.as_tensor(rows, device=self.X.device)
        return self._scan(self.X[limits], count, limits)

    def _scan(self, queries: Tensor, count: int, limits: Tensor | None = None) -> Tensor:
        found = []
        for rows in linalg.spans(len(queries), max(linalg.chunk_rows(len(self.X), self.X.device, fewest=1), 4)):
            stop = len(self.X) if limits is None else int(limits[rows.stop - 1])
            score = self.scores(queries[rows], slice(stop))
            if limits is not None:
                first = int(limits[rows.start])
                later = torch.arange(first, stop, device=score.device) >= limits[rows, None]
                score[:, first:].masked_fill_(later, -math.inf)
            found.append(_top(score, count))
        return torch.cat(found)


class ByCorrelation(Search):
    """By the size of the correlation under a sum of bound kernels. It finds the same season in another year."""

    def __init__(self, terms: Sequence[Kernel], X: Tensor) -> None:
        super().__init__(X)
        self.terms = terms

    @functools.cached_property
    def _weights(self) -> Tensor:
        return functools.reduce(torch.add, (term.diag(self.X) for term in self.terms)).clamp_min(1e-290).rsqrt()

    def scores(self, queries: Tensor, rows: slice | Tensor) -> Tensor:
        covariance = functools.reduce(torch.add, (term.matrix(queries, self.X[rows]) for term in self.terms))
        return covariance.abs().mul_(self._weights[rows])

    def own_scores(self, queries: Tensor, rows: Tensor) -> Tensor:
        """The same, where each query has a list of rows of its own."""
        listed = self.X[rows]
        covariance = functools.reduce(torch.add, (term(queries[:, None], listed) for term in self.terms))
        return covariance[:, 0].abs() * self._weights[rows]


class ByDistance(Search):
    """By distance in a metric, with a k-d tree where that is quicker than a scan."""

    def __init__(self, metric: Metric, X: Tensor) -> None:
        super().__init__(X)
        points = metric(X)
        # A scan compares dot products, which keep their digits only near the origin.
        self._metric, self._origin = metric, points.mean(0)
        self.points = points - self._origin
        self._by_tree = len(X) > _ROWS_PER_CORNER * 2 ** min(points.shape[1], 40)

    def place(self, queries: Tensor) -> Tensor:
        """The queries as points among :attr:`points`."""
        return self._metric(queries) - self._origin

    @functools.cached_property
    def _weights(self) -> Tensor:
        return torch.column_stack([self.points, -0.5 * self.points.square().sum(1)]).mT.contiguous()

    def scores(self, queries: Tensor, rows: slice | Tensor) -> Tensor:
        return torch.nn.functional.pad(self.place(queries), (0, 1), value=1.0) @ self._weights[:, rows]

    @functools.cached_property
    def tree(self) -> "Tree":
        return Tree(self.points)

    def nearest(self, queries: Tensor, count: int) -> Tensor:
        return self.tree.nearest(self.place(queries), count) if self._by_tree else super().nearest(queries, count)

    def earlier(self, rows: np.ndarray, count: int) -> Tensor:
        if not self._by_tree:
            return super().earlier(rows, count)
        found, start, points = [], 0, self.points[torch.as_tensor(rows, device=self.X.device)]
        while start < len(rows):
            stop = int(np.searchsorted(rows, math.ceil(rows[start] * _GROWTH)))
            found.append(Tree(self.points[: rows[start]]).nearest(points[start:stop], count))
            start = stop
        return torch.cat(found)


class Tree:
    """SciPy's k-d tree, for tensors on any device."""

    def __init__(self, points: Tensor) -> None:
        from scipy.spatial import KDTree

        self._tree: Any = KDTree(points.cpu().numpy(), balanced_tree=False, compact_nodes=False)

    def nearest(self, points: Tensor, count: int) -> Tensor:
        workers = torch.get_num_threads() if len(points) > 64 else 1
        found = self._tree.query(points.cpu().numpy(), count, workers=workers)[1]
        return torch.as_tensor(found.reshape(len(points), count), device=points.device)


def repeats(lists: Tensor) -> Tensor:
    """Whether each entry has already appeared in its row."""
    values, places = lists.sort(dim=1, stable=True)
    return torch.zeros_like(lists, dtype=torch.bool).scatter_(1, places[:, 1:], values[:, 1:] == values[:, :-1])


def _top(score: Tensor, count: int) -> Tensor:
    """The columns of each row's largest scores. They all lie in the groups with the largest maxima."""
    width = score.shape[1]
    size = round(math.sqrt(width / count))
    if size < 3:
        return score.topk(count).indices
    groups, device = width // size, score.device
    best = score[:, : groups * size].unflatten(1, (size, groups)).amax(1).topk(count, sorted=False).indices
    members = (best[:, None, :] + groups * torch.arange(size, device=device)[:, None]).flatten(1)
    members = torch.cat([members, torch.arange(groups * size, width, device=device).expand(len(score), -1)], 1)
    return members.gather(1, score.gather(1, members).topk(count).indices)
