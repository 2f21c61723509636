"""Pieces of a covariance's lower triangle, each of which stands for its mirror image too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Tangent


@dataclass(frozen=True)
class Tile:
    """Its first ``mirrored`` columns lie below the diagonal, and any others make a square on it.

    A small matrix is one ``whole`` tile, which is spared the slicing.
    """

    rows: slice
    columns: slice
    pairs: Pairs
    mirrored: int
    whole: bool

    def of(self, matrix: Tensor) -> Tensor:
        return matrix if self.whole else matrix[self.rows, self.columns]

    def sides(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return (left, right) if self.whole else (left[self.rows], right[self.columns])

    def weights(self, left: Tensor, right: Tensor, less: Tensor | None) -> Tensor:
        """Its part of the symmetric (left rightᵀ - less)/2, doubled where it has a mirror image."""
        (a, b), share = self.sides(left, right), 1.0 if self.mirrored else 0.5
        W = (a * share) @ b.mT if less is None else torch.addmm(self.of(less), a, b.mT, beta=-share, alpha=share)
        if self.mirrored:
            W[:, self.mirrored :].mul_(0.5)
        return W.double()

    def add_products_(self, total: Tensor, tangents: Sequence[Tangent], v: Tensor) -> None:
        """Add its share of each ∂K v to a column of ``total``."""
        (here, there), (above, beside) = self.sides(total, total), self.sides(v, v)
        here += torch.cat([t.apply(beside) for t in tangents], 1)
        if self.mirrored:
            there[: self.mirrored] += torch.cat([t.transposed(self.mirrored).apply(above) for t in tangents], 1)


def lower_triangle(X: Tensor) -> Iterator[Tile]:
    pairs, everything = Pairs(X, X), slice(0, len(X))
    for rows, columns in linalg.lower_tiles(len(X), X.device):
        mirrored = min(columns.stop, rows.start) - columns.start
        whole = rows == columns == everything
        yield Tile(rows, columns, pairs if whole else pairs.tile(rows, columns), mirrored, whole)
