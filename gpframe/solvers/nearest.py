"""Find the rows that are most correlated with a query under a kernel."""

import functools
import math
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


class NeighborIndex:
    """By distance in the kernel's own coordinates if it has them, and otherwise by its correlation.

    Correlation is slower, but it finds the same season in another year for a periodic term.
    """

    def __init__(self, kernel: Kernel, X: Tensor) -> None:
        self.kernel, self.X = kernel, X
        points = kernel.coordinates(kernel.select(X))
        # A scan compares dot products, which keep their digits only near the origin.
        self.origin = None if points is None else points.mean(0)
        self.points = None if points is None else points - points.mean(0)
        self.by_tree = self.points is not None and len(X) > _ROWS_PER_CORNER * 2 ** min(self.points.shape[1], 40)

    def _coordinates(self, X: Tensor) -> Tensor | None:
        points = self.kernel.coordinates(self.kernel.select(X))
        return None if points is None or self.origin is None else points - self.origin

    @functools.cached_property
    def _tree(self) -> Any:
        return self._tree_of(len(self.X))

    def _tree_of(self, count: int) -> Any:
        from scipy.spatial import KDTree

        assert self.points is not None
        return KDTree(self.points[:count].cpu().numpy(), balanced_tree=False, compact_nodes=False)

    def _ask(self, tree: Any, queries: Tensor, count: int) -> Tensor:
        points = self._coordinates(queries)
        assert points is not None
        found = tree.query(points.cpu().numpy(), count, workers=torch.get_num_threads() if len(points) > 64 else 1)[1]
        return torch.as_tensor(found.reshape(len(points), count), device=self.X.device)

    @torch.no_grad()
    def nearest(self, queries: Tensor, count: int) -> Tensor:
        """For each query, the indices of ``count`` rows, nearest first."""
        return self._ask(self._tree, queries, count) if self.by_tree else self._scan(queries, count)

    @torch.no_grad()
    def earlier(self, rows: np.ndarray, count: int) -> Tensor:
        """The same for sorted rows of X, each among the rows before it, of which there must be enough."""
        limits = torch.as_tensor(rows, device=self.X.device)
        if not self.by_tree:
            return self._scan(self.X[limits], count, limits)
        found, start = [], 0
        while start < len(rows):
            stop = int(np.searchsorted(rows, math.ceil(rows[start] * _GROWTH)))
            found.append(self._ask(self._tree_of(rows[start]), self.X[limits[start:stop]], count))
            start = stop
        return torch.cat(found)

    @functools.cached_property
    def _weights(self) -> Tensor:
        if self.points is None:
            return self.kernel.diag(self.X).clamp_min(1e-290).rsqrt()
        return torch.column_stack([self.points, -0.5 * self.points.square().sum(1)]).mT.contiguous()

    def _scan(self, queries: Tensor, count: int, limits: Tensor | None = None) -> Tensor:
        found = []
        for rows in linalg.spans(len(queries), max(linalg.chunk_rows(len(self.X), self.X.device, fewest=1), 4)):
            stop = len(self.X) if limits is None else int(limits[rows.stop - 1])
            if (points := self._coordinates(queries[rows])) is None:
                score = self.kernel.matrix(queries[rows], self.X[:stop]).abs().mul_(self._weights[:stop])
            else:
                score = torch.nn.functional.pad(points, (0, 1), value=1.0) @ self._weights[:, :stop]
            if limits is not None:
                first = int(limits[rows.start])
                later = torch.arange(first, stop, device=score.device) >= limits[rows, None]
                score[:, first:].masked_fill_(later, -math.inf)
            found.append(_top(score, count))
        return torch.cat(found)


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
