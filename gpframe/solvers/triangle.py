"""A dense Cholesky factor that can grow, be saved without its zeros, and be read by several cores at once."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg

# A factor of this many rows outgrows one core's caches. For more columns than these, LAPACK uses all the cores itself.
_FEWEST_ROWS_SHARED, _MOST_COLUMNS_SHARED = 1800, 8
# Panels of this height have little of the factor in their own triangles, and are read in this many slices at once.
_SHARED_PANEL, _SHARES = 512, 8
# torch starts a tensor at a multiple of this many bytes, and LAPACK's last digits depend on where its input starts.
_START_BYTES = 64
# A file holds panels of at most this many rows, so that few of the zeros are in it.
_SAVED_PANEL = 128


@dataclass(frozen=True)
class Triangle:
    """A lower Cholesky factor in bands of rows, so that it can grow without being copied."""

    bands: tuple[Tensor, ...]
    #: The first band in panels, once :meth:`solve_queries` has needed them.
    _panels: list[tuple[Tensor, Tensor]] = field(default_factory=list, repr=False, compare=False)

    def __reduce__(self) -> tuple:
        return Triangle, (self.bands,)  # A copy would hold each view of a band apart from the band.

    def solve(self, B: Tensor) -> Tensor:
        """L⁻¹B."""
        head, *others = self.bands
        if not others and head.dtype == B.dtype == torch.float64:
            return torch.linalg.solve_triangular(head, B, upper=False)
        return _substituted([_halves(band) for band in self.bands], B)

    def solve_queries(self, B: Tensor) -> Tensor:
        """The same for a factor that stays as it is, and that may be asked for a few columns time after time.

        That takes as long as reading the factor does. LAPACK reads it on one core, and products with panels use all.
        """
        few = B.shape[-2] >= _FEWEST_ROWS_SHARED and B.ndim == 2 and B.shape[1] <= _MOST_COLUMNS_SHARED
        if not (few and B.is_cpu and torch.get_num_threads() > 1):
            return self.solve(B)
        if not self._panels:
            with torch.inference_mode(False):
                self._panels[:] = _panels_of(self.bands[0])
        return _substituted([*self._panels, *map(_halves, self.bands[1:])], B)

    def solve_transposed(self, B: Tensor) -> Tensor:
        """L⁻ᵀB."""
        head, *others = self.bands
        rest, done = B.to(head.dtype), list[Tensor]()
        for band in reversed(others):
            start = band.shape[1] - len(band)
            done.insert(0, torch.linalg.solve_triangular(band[:, start:].mT, rest[start:], upper=True))
            rest = rest[:start] - band[:, :start].mT @ done[0]
        first = torch.linalg.solve_triangular(head.mT, rest, upper=True)
        return (torch.cat([first, *done]) if done else first).double()

    def half_log_det(self) -> Tensor:
        logs = [band.diagonal(band.shape[1] - band.shape[0]).double().log().sum() for band in self.bands]
        return sum(logs[1:], logs[0])

    def with_band(self, band: Tensor) -> "Triangle":
        """Bands of like height are merged, so there are O(log n) and each row is copied O(log n) times."""
        bands = list(self.bands)
        while bands and 2 * len(band) >= len(bands[-1]):
            band = torch.cat([torch.nn.functional.pad(bands.pop(), (0, len(band))), band])
        return Triangle((*bands, band), self._panels if bands else [])

    def dense(self) -> Tensor:
        """A copy, as one matrix."""
        n = self.bands[-1].shape[1]
        whole = self.bands[0].new_zeros(n, n)
        for band in self.bands:
            whole[band.shape[1] - len(band) : band.shape[1], : band.shape[1]] = band
        return whole

    def packed(self) -> dict[str, Tensor]:
        """Views that leave out most of the zeros, named by their band and their first row in it."""
        return {
            f"{index}/{rows.start}": band[rows, : band.shape[1] - len(band) + rows.stop]
            for index, band in enumerate(self.bands)
            for rows in linalg.spans(len(band), _SAVED_PANEL)
        }

    @classmethod
    def unpacked(cls, panels: Mapping[str, Tensor]) -> "Triangle":
        """From :meth:`packed`, with the same bands, so that it solves to the same last digit."""
        by_band: dict[int, dict[int, Tensor]] = {}
        for name, panel in panels.items():
            index, start = map(int, name.split("/"))
            by_band.setdefault(index, {})[start] = panel
        bands = []
        for _, own in sorted(by_band.items()):
            last = own[max(own)]
            bands.append(band := _large_zeros(max(own) + len(last), last.shape[1], last))
            for start, panel in own.items():
                band[start : start + len(panel), : panel.shape[1]] = panel
        return cls(tuple(bands))


def _halves(band: Tensor) -> tuple[Tensor, Tensor]:
    """A band's rectangle, and the triangle on the diagonal beside it."""
    start = band.shape[1] - band.shape[0]
    return band[:, :start], band[:, start:]


def _panels_of(L: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The halves of bands of one height, after a first of any. Each triangle is a copy, as LAPACK would need one."""
    ends = [0, *reversed(range(len(L), 0, -_SHARED_PANEL))]
    halves = (_halves(L[start:stop, :stop]) for start, stop in itertools.pairwise(ends))
    return [
        (rectangle.unflatten(0, (_SHARES, -1)) if rectangle.numel() else rectangle, triangle.contiguous())
        for rectangle, triangle in halves
    ]


def _substituted(halves: Sequence[tuple[Tensor, Tensor]], B: Tensor) -> Tensor:
    """Forward substitution, band by band. A rectangle may come as a batch of slices, which torch shares among cores."""
    (_, head), *others = halves
    first, *rests = B.to(head.dtype).split_with_sizes([triangle.shape[0] for _, triangle in halves])
    done = torch.linalg.solve_triangular(head, first, upper=False).mT
    for (rectangle, triangle), rest in zip(others, rests, strict=True):
        known = done.expand(*rectangle.shape[:-2], -1, -1).matmul(rectangle.mT).mT.flatten(0, -2)
        done = torch.cat([done, torch.linalg.solve_triangular(triangle, rest - known, upper=False).mT], 1)
    return done.mT.double()


def _large_zeros(height: int, width: int, like: Tensor) -> Tensor:
    """numpy asks the system for huge pages, which it hands out zeroed at several times the rate of small ones."""
    if not like.is_cpu:
        return like.new_zeros(height, width)
    size = height * width * like.element_size()
    block = np.zeros(size + _START_BYTES, np.uint8)
    return torch.from_numpy(block[-block.ctypes.data % _START_BYTES :][:size]).view(like.dtype).view(height, width)
