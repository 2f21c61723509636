"""The distinct windows of some sequences, and sums over each sequence's windows.

Windows of text repeat: 1,100 small molecules have 22,000 windows of four letters, but only 1,900 distinct ones. So
everything is worked out once for each distinct window, a block at a time, and then added up by counts.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpframe import Sequences

#: The symbol of a position that is all zeros, such as the padding of a sequence that is shorter than a window.
BLANK = -1
# This many windows by a few hundred columns stay in the processor's cache.
_BLOCK = 512
# Windows are numbered in int64, which the digits of one pass must not overflow.
_LARGEST_CODE = 2**62


@dataclass(frozen=True)
class Block:
    """Some distinct windows, the sequences that have any of them, and which each has how often."""

    span: slice
    owners: Tensor
    windows: Tensor
    starts: Tensor
    counts: Tensor

    def sums(self, values: Tensor) -> Tensor:
        """From a row for each window to a row for each owner."""
        return embedding_bag(self.windows, values, self.starts, mode="sum", per_sample_weights=self.counts)

    def maxima(self, values: Tensor) -> Tensor:
        return embedding_bag(self.windows, values, self.starts, mode="max")


class Windows:
    """A sequence that is shorter than a window is padded with zeros, so each has at least one window.

    Attributes:
        sizes: How many windows each sequence has.
        symbols: For text and one-hot arrays, each distinct position's code point or channel. Otherwise None.
        letters: Each distinct window, as the numbers of its distinct positions, shaped (windows, width).
    """

    def __init__(self, sequences: Sequences, width: int) -> None:
        self.width, self.device, self.channels = width, sequences.device, sequences.channels
        lengths = np.fromiter(map(len, sequences), np.int64)
        self.sizes = np.maximum(lengths - width + 1, 1)
        self._owner = np.repeat(np.arange(len(lengths)), self.sizes)
        positions, self.symbols, self._vectors = _distinct_positions(sequences)
        # The last distinct position is the blank one, with which every sequence is padded.
        blank = len(self._vectors if self.symbols is None else self.symbols) - 1
        padded = np.full(self.sizes.sum() + len(lengths) * (width - 1), blank)
        padded[_runs(np.cumsum(self.sizes + width - 1) - (self.sizes + width - 1), lengths)] = positions
        firsts = np.arange(len(self._owner)) + self._owner * (width - 1)
        code, bound = np.zeros(len(firsts), np.int64), 1
        for offset in range(width):
            if bound * (blank + 1) > _LARGEST_CODE:
                code, bound = pd.factorize(code)[0], len(code)
            code, bound = code * (blank + 1) + padded[firsts + offset], bound * (blank + 1)
        self._which, self._examples = _numbered(code)
        self.letters = torch.from_numpy(padded[firsts[self._examples, None] + np.arange(width)]).to(self.device)

    def __len__(self) -> int:
        return len(self.letters)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        rows = len(self.sizes)
        block, place = np.divmod(self._which, _BLOCK)
        pairs, counts = np.unique((block * rows + self._owner) * _BLOCK + place, return_counts=True)
        bags, places = np.divmod(pairs, _BLOCK)
        edges, found = np.searchsorted(bags, rows * np.arange(block.max() + 2)), []
        for index, own in enumerate(map(slice, edges, edges[1:])):
            owners, starts = np.unique(bags[own] - index * rows, return_index=True)
            parts = (torch.from_numpy(a).to(self.device) for a in (owners, places[own], starts, counts[own] * 1.0))
            found.append(Block(slice(index * _BLOCK, (index + 1) * _BLOCK), *parts))
        return found

    def summed(self, function: Callable[[slice], Tensor], columns: int) -> Tensor:
        """For each sequence, the sum over its windows of a function, which gives a row for each window of a span."""
        total = torch.zeros(len(self.sizes), columns, dtype=torch.float64, device=self.device)
        for block in self.blocks:
            total.index_add_(0, block.owners, block.sums(function(block.span)))
        return total

    @functools.cached_property
    def _table(self) -> Tensor:
        vectors = self._vectors
        if self.symbols is not None:
            vectors = self.symbols[:, None] == (np.arange(self.channels) if self.channels else self.symbols[:-1])
        return torch.from_numpy(vectors).to(self.device, torch.float64)

    def vectors(self, span: slice | Tensor) -> Tensor:
        """Distinct windows as rows of numbers. Text is one-hot in its own letters."""
        return self._table[self.letters[span]].flatten(1)

    def sample(self, most: int) -> Tensor:
        """At most this many windows as rows of numbers, repeats included."""
        return self.vectors(torch.from_numpy(self._which[:: len(self._which) // most + 1]).to(self.device))

    def commonest(self, most: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The windows that most sequences share: a sequence and a start for each, and their share of all windows."""
        owners = np.bincount(np.unique(self._owner * len(self) + self._which) % len(self))
        chosen = np.argsort(-owners, kind="stable")[: min(most, np.count_nonzero(owners > 1))]
        rows = self._owner[examples := self._examples[chosen]]
        starts = examples - (np.cumsum(self.sizes) - self.sizes)[rows]
        return rows, starts, float(np.bincount(self._which)[chosen].sum() / len(self._which))

    def projections(self, seed: int, scales: Tensor, most: int) -> Iterator[tuple[slice, Callable[[slice], Tensor]]]:
        """Normal directions with these scales, ``most`` at a time: their span, and the windows' products with them."""
        used = range(self.channels) if self.symbols is None else self.symbols[:-1].tolist()
        normals = _normal_draws(seed, tuple(used), self.width, len(scales)).to(self.device)
        for start in range(0, len(scales), most):
            columns = slice(start, start + most)
            yield columns, self._projection(normals[..., columns] * scales[columns])

    def _projection(self, normals: Tensor) -> Callable[[slice], Tensor]:
        if self.symbols is None:
            directions = normals.flatten(0, 1).contiguous()
            return lambda span: self.vectors(span) @ directions
        # A one-hot window picks one row at each offset.
        table = torch.nn.functional.pad(normals, (0, 0, 0, 1)).flatten(0, 1).contiguous()
        offsets = len(self.symbols) * torch.arange(self.width, device=self.device)
        return lambda span: embedding_bag(self.letters[span] + offsets, table, mode="sum")


def spread(rows: Tensor) -> float:
    """The root of the rows' total variance, or 1 if all are equal. Two rows are about √2 times this far apart."""
    rows = rows - rows[0]
    return float((rows - rows.mean(0)).norm()) / len(rows) ** 0.5 or 1.0


@functools.lru_cache(maxsize=4)
def _normal_draws(seed: int, symbols: tuple[int, ...], width: int, count: int) -> Tensor:
    """Shaped (width, symbols, count). Each symbol has its own generator, so a new letter changes no other's draws."""
    draws = np.empty((width, len(symbols), count))
    for place, symbol in enumerate(symbols):
        draws[:, place] = np.random.default_rng([seed, symbol]).standard_normal((width, count))
    with torch.inference_mode(False):
        return torch.from_numpy(draws)


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges with these starts and lengths, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def _numbered(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each code's number, in order of first appearance, and a place where each number occurs."""
    numbers, distinct = pd.factorize(codes)
    examples = np.empty(len(distinct), np.int64)
    examples[numbers] = np.arange(len(numbers))
    return numbers, examples


def _symbols(sequences: Sequences) -> Iterator[np.ndarray | None]:
    """For each array that is one-hot, the channel of each position."""
    for array in sequences:
        positions, channels = np.nonzero(array)
        symbols = np.full(len(array), BLANK)
        symbols[positions] = channels
        yield symbols if (array[positions, channels] == 1).all() and np.diff(positions).all() else None


def _distinct_positions(sequences: Sequences) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Each position's number among the distinct ones, and either their symbols or their vectors. A blank comes last."""
    if not sequences.channels:
        symbols = np.frombuffer("".join(sequences).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    elif all(own is not None for own in sequences.cached(_symbols, _symbols)):
        symbols = np.concatenate(sequences.cached(_symbols, _symbols))
    else:
        rows = np.concatenate([*sequences, np.zeros((1, sequences.channels))])
        # Equal rows have equal projections on a fixed direction, which are far quicker to compare.
        numbers, examples = _numbered(rows[:-1] @ np.sqrt(np.arange(sequences.channels) + np.pi))
        if len(examples) < len(numbers) and np.array_equal(rows[examples][numbers], rows[:-1]):
            return numbers, None, rows[np.append(examples, -1)]
        return np.arange(len(numbers)), None, rows
    numbers, distinct = pd.factorize(symbols, sort=True)
    if len(distinct) and distinct[0] == BLANK:
        numbers, distinct = (numbers - 1) % len(distinct), distinct[1:]
    return numbers, np.append(distinct, BLANK), np.empty(0)
