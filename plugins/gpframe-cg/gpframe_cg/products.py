"""Products with the kernel's matrix, by one pass over the tiles of its lower triangle. They are most of the cost."""

from collections.abc import Callable

import torch
from torch import Tensor

import gpframe as gp

#: Gives the tile of one band of rows in some columns.
Band = Callable[[slice], Tensor]

# A tile of this many rows and twice the columns stays in a CPU's cache, with the temporaries of a kernel's formula.
_TILE = 256
# A GPU wants fewer and larger launches.
_GPU_TILE = 2048
# A profile never sees a squared distance below this, since its formula may divide by the distance.
_NEAREST = 1e-30
# The error of single precision is measured on this many bands, which are spread over the rows.
_TRIED_BANDS = 8
# It is measured on this many rows of each.
_TRIED_ROWS = 8


def tile_size(X: Tensor) -> int:
    return _TILE if X.device.type == "cpu" else _GPU_TILE


class Product:
    """Multiplies by the kernel's matrix in double precision. ``order`` puts rows that are near each other together."""

    dtype = torch.float64
    #: The root mean square error of the matrix's entries.
    error = 0.0

    def __init__(self, kernel: gp.Kernel, X: Tensor, order: Tensor) -> None:
        self.kernel, self.X, self.order, self.tile = kernel, X[order], order, tile_size(X)

    def band(self, rows: slice) -> Band:
        return lambda columns: self.kernel.matrix(self.X[rows], self.X[columns])

    def __call__(self, V: Tensor) -> Tensor:
        # Products are quickest with each vector in a row. A size of 1 keeps any units within single precision's range.
        size = V.abs().amax(0).clamp_min(torch.finfo(V.dtype).tiny)
        rounded = (V / size)[self.order].mT.to(self.dtype).contiguous()
        total = torch.zeros_like(rounded, dtype=V.dtype)
        for start in range(0, len(V), self.tile):
            rows = slice(start, start + self.tile)
            band, own, mirrored = self.band(rows), rounded[:, rows], []
            parts = [own @ band(rows)]
            for first in range(0, start, 2 * self.tile):
                K = band(columns := slice(first, min(first + 2 * self.tile, start)))
                parts.append(rounded[:, columns] @ K.mT)
                mirrored.append(own @ K)
            total[:, : rows.stop] += torch.cat([*mirrored, torch.stack(parts).sum(0)], 1)
        return torch.empty_like(V).index_copy_(0, self.order, total.mT * size)


class QuickProduct(Product):
    """The same in single precision, which is three times as quick for terms that depend only on a distance.

    A term is taken to be one if it has coordinates and holds one radial kernel. :attr:`error` shows if it is not.
    """

    dtype = torch.float32

    def __init__(self, kernel: gp.Kernel, X: Tensor, order: Tensor) -> None:
        super().__init__(kernel, X, order)
        self.radial: list[tuple[gp.Radial, Tensor, float]] = []
        self.others: list[gp.Kernel] = []
        for term in kernel.summands():
            radial = [node for node in term.walk() if isinstance(node, gp.Radial)]
            if len(radial) == 1 and (points := term.coordinates(term.select(self.X))) is not None:
                self.radial.append((radial[0], points, float(term.diag(self.X[:1]))))
            else:
                self.others.append(term)
        try:
            self.error = self._measured_error() if self.radial else torch.inf
        except RuntimeError:  # A profile was written for double precision, and may refuse any other.
            self.error = torch.inf

    def band(self, rows: slice) -> Band:
        sides = [distance_factors(points[rows], points, self.dtype) for _, points, _ in self.radial]

        def tile(columns: slice) -> Tensor:
            parts = [
                radial.profile((left @ right[columns].mT).clamp_(min=_NEAREST)).to(self.dtype).mul_(variance)
                for (radial, _, variance), (left, right) in zip(self.radial, sides, strict=True)
            ]
            parts += [term.matrix(self.X[rows], self.X[columns]).to(self.dtype) for term in self.others]
            return sum(parts[1:], parts[0])

        return tile

    def _measured_error(self) -> float:
        errors = []
        for start in range(0, len(self.X), max(len(self.X) // _TRIED_BANDS, 1)):
            rows = slice(start, start + self.tile, self.tile // _TRIED_ROWS)
            errors.append((self.band(rows)(slice(None)) - super().band(rows)(slice(None))).square().mean())
        return float(torch.stack(errors).mean().sqrt().nan_to_num(torch.inf))


def distance_factors(A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """Two matrices whose product is the squared distances from A's rows to B's.

    Measured from A's centre, short distances keep their digits however far the data stretch.
    """
    A, B = ((Z - A.mean(0)).to(dtype) for Z in (A, B))
    of_A, of_B = (Z.square().sum(1, keepdim=True) for Z in (A, B))
    return torch.cat([-2 * A, torch.ones_like(of_A), of_A], 1), torch.cat([B, of_B, torch.ones_like(of_B)], 1)
