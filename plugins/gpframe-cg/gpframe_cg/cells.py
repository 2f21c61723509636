"""Variances without a solve for each query: from the features of all the rows, and the remainder of nearby ones.

The rows are split into cells, and each cell is conditioned on its own rows and those around them. A query takes the
cell that best covers its nearest rows. So its variance does not depend on the other queries, and all those in a cell
share one factorisation. The symbols are those of covariance.py.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpframe_cg.blocks import Geometry, rank_weights
from gpframe_cg.covariance import Covariance, indefinite

# A cell holds at most this share of the rows that it is conditioned on. The others surround it.
_OWN_SHARE = 1 / 4
# This many queries are solved for at once, and this many rows beyond a cell are compared with it at once.
_AT_ONCE = 1024
# A query's variance is corrected from this many of its own nearest rows, which costs about as much as the cell's solve.
_NEAREST = 96
# A query chooses among the cells of this many nearest rows.
_CHOICES = 8
# A cell's prediction is ignored if the nearest rows explain all but this share of it, since the rest may be rounding.
_REDUNDANT = 1e-8


class Cells:
    """Each cell is conditioned on ``size`` rows. ``weight_root`` is the preconditioner's."""

    def __init__(self, K: Covariance, weight_root: Tensor, size: int) -> None:
        self.K, self.weight_root, self.size, self.geometry = K, weight_root, size, Geometry(K.kernel, K.X)
        self._own = self.geometry.split(max(int(_OWN_SHARE * size), 1) if size < len(K.X) else size)
        self._cell_of = torch.empty(len(K.X), dtype=torch.int64, device=K.X.device)
        for cell, rows in enumerate(self._own):
            self._cell_of[rows] = cell
        self._known_rows: dict[int, Tensor] = {}

    def variances(self, X: Tensor) -> Tensor:
        """The latent variances at X."""
        nearest = self.geometry.nearest(X.detach(), min(_NEAREST, self.size))
        K, found, features = self.K, X.new_zeros(len(X)), self.K.features(self.K.X)
        for places, rows, L in self._visits(self._best_cells(nearest)):
            queries, near = X[places], nearest[places]
            own = K.features(queries)
            cross = K.kernel.matrix(K.X[rows], queries) - features[rows] @ own.mT
            weights = _solve(L, cross)
            explained, taken = (weights * cross).sum(0), weights.mT @ features[rows]
            # A query at the cell's edge has near rows beyond it. Only with those is the error so far correlated.
            missed = ~torch.isin(near, rows)
            beyond, where = near[missed].unique(return_inverse=True)
            table = K.kernel.matrix(K.X[beyond], queries) - features[beyond] @ (own - taken).mT
            for start in range(0, len(beyond), _AT_ONCE):
                some = slice(start, start + _AT_ONCE)
                table[some] -= K.kernel.matrix(K.X[beyond[some]], K.X[rows]) @ weights
            with_error = X.new_zeros(near.shape).masked_scatter(missed, table[where, missed.nonzero()[:, 0]])
            parts = (part.split(K.tile // 16) for part in (queries, own, near, with_error, explained, taken))
            found[places] = torch.cat([self._corrected(features, *batch) for batch in zip(*parts, strict=True)])
        return found

    def _corrected(
        self, features: Tensor, X: Tensor, own: Tensor, near: Tensor, c: Tensor, explained: Tensor, taken: Tensor
    ) -> Tensor:
        """The variance once the cell's error is regressed on the near rows and on the cell's own prediction p.

        Args:
            own: Φ at the queries X.
            c: The error's covariances with the near rows.
            explained: The variance of p.
            taken: The weights of p, times Φ.
        """
        K, rows, features = self.K, self.K.X[near], features[near]
        R = torch.baddbmm(K.kernel(rows, rows) + K.noise[near].diag_embed(), features, features.mT, alpha=-1)
        with_p = (K.kernel(rows, X[:, None]) - features @ own[..., None])[..., 0] - c
        of_error, of_p = _solve(torch.linalg.cholesky(R), torch.stack([c, with_p], -1)).unbind(-1)
        prior = K.kernel.diag(X)
        overlap, novel = (of_p * c).sum(1), explained - (of_p * with_p).sum(1)
        shrink = overlap / torch.where(novel > _REDUNDANT * prior, novel, torch.inf)
        remainder = prior - own.square().sum(1) - explained - (of_error * c).sum(1) - shrink * overlap
        weights = of_error + shrink[:, None] * of_p
        unexplained = own - (1 - shrink[:, None]) * taken - (weights[:, None] @ features)[:, 0]
        return remainder + (unexplained @ self.weight_root).square().sum(1)

    def precisions(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The diagonals of R⁻¹ and of K⁻¹ at these rows. Woodbury's identity gives the second from the first."""
        found = self.K.X.new_empty(2, len(wanted))
        for places, rows, L in self._visits(self._cell_of[wanted]):
            units = rows[:, None] == wanted[places]
            columns = _solve(L, units.to(L))
            found[0, places] = local = (columns * units).sum(0)
            shared = columns.mT @ self.K.features(self.K.X[rows]) @ self.weight_root
            found[1, places] = local - shared.square().sum(1)
        return found[0], found[1]

    def _rows(self, cell: int) -> Tensor:
        if (rows := self._known_rows.get(cell)) is None:
            own, others = self._own[cell], (self._cell_of != cell).nonzero()[:, 0]
            with torch.inference_mode(False):
                rows = torch.cat([self.geometry.neighbors(own, others, self.size - len(own)), own])
            self._known_rows[cell] = rows
        return rows

    def _best_cells(self, nearest: Tensor) -> Tensor:
        choices = self._cell_of[nearest[:, :_CHOICES]]
        covered, weights = self.K.X.new_zeros(choices.shape), rank_weights(nearest.shape[1], self.K.X)
        for cell in choices.unique().tolist():
            queries, places = (choices == cell).nonzero(as_tuple=True)
            covered[queries, places] = (torch.isin(nearest[queries], self._rows(cell)) * weights).sum(1)
        return choices.gather(1, covered.argmax(1, keepdim=True))[:, 0]

    def _visits(self, cells: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each cell: some of its places in ``cells``, the rows that it is conditioned on, and R's factor there."""
        for cell in cells.unique().tolist():
            rows = self._rows(cell)
            L = self.K.factor(rows, self.K.features(self.K.X[rows]))
            if not L.diagonal().isfinite().all():
                raise indefinite()
            for places in (cells == cell).nonzero()[:, 0].split(_AT_ONCE):
                yield places, rows, L


def _solve(L: Tensor, B: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(L.mT, torch.linalg.solve_triangular(L, B, upper=False), upper=True)
