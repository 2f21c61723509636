"""Rows that are read a chunk at a time: from memory, from memory-mapped files, or across torch.distributed."""

import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from gpframe.data.inputs import as_matrix, as_variances, as_vector
from gpframe.errors import InputError

# Files are read in pieces of about this many numbers.
_READ_NUMBERS = 2**21
# Rows that are read in chunks cannot be filled in, since every pass would have to fill them again.
_NO_GAPS = "files and shards must be complete. Fill those cells in, or fit an array in memory, as from np.load"


@dataclass(frozen=True)
class Block:
    """Arrays with one length. Their values are checked as they are read."""

    X: Any
    y: Any
    y_var: Any = 0.0

    def read(self, rows: slice, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """``first`` is the number by which errors are to call the block's first row."""
        offset = first + rows.start
        X = as_matrix(_copy_out(self.X, rows), "X", offset, advice=_NO_GAPS)
        y = as_vector(_copy_out(self.y, rows), "y", len(X), offset)
        known = _copy_out(self.y_var, rows) if np.ndim(self.y_var) else self.y_var
        return X, y, as_variances(known, "y_var", len(X), offset)


def open_array(source: Any, what: str) -> Any:
    """A .npy file's path becomes a memory map. Anything else is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    try:
        return np.lib.format.open_memmap(source, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{what}: cannot read {os.fspath(source)!r} as a .npy file of numbers. {error}") from None


def _copy_out(array: Any, rows: slice) -> Any:
    if not isinstance(array, np.memmap):
        return array[rows]
    chunk = np.array(array[rows])
    if array.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        # Otherwise every page that was ever read counts towards the process's memory.
        array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
    return chunk


@dataclass
class Stream:
    """This process's blocks, which begin at row ``first`` of ``total``.

    If ``shared``, other ranks hold the rest, and every rank must make the same calls in the same order.
    """

    blocks: tuple[Block, ...]
    total: int
    device: torch.device
    first: int = 0
    shared: bool = False
    chunk_size: int | None = None
    #: Applied to y as it is read.
    transform: Callable[[Tensor], Tensor] | None = None
    #: The least and the greatest y on any rank, once :meth:`sample` has passed over the rows.
    y_range: tuple[float, float] = (math.inf, -math.inf)

    @classmethod
    def of(cls, blocks: Sequence[Block], device: torch.device, shared: bool, chunk_size: int | None = None) -> "Stream":
        for block in blocks:
            for what, values in {"y": block.y, "y_var": block.y_var}.items():
                if (np.ndim(values) or what == "y") and np.shape(values)[:1] != np.shape(block.X)[:1]:
                    raise InputError(
                        f"X has shape {np.shape(block.X)} but {what} has {np.shape(values)}; their lengths must match"
                    )
        own = sum(len(block.X) for block in blocks)
        stream = cls(tuple(blocks), own, device, 0, shared, chunk_size)
        if not shared:
            return stream
        if not (distributed.is_available() and distributed.is_initialized()):
            raise InputError("distributed=True needs torch.distributed.init_process_group() first, as under torchrun")
        counts = torch.zeros(distributed.get_world_size(), dtype=torch.int64, device=device)
        counts[distributed.get_rank()] = own
        counts = stream.total_of(counts)
        return replace(stream, total=int(counts.sum()), first=int(counts[: distributed.get_rank()].sum()))

    def close(self) -> None:
        """Remember only how many rows there were."""
        self.blocks, self.shared = (), False

    def chunks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """X, y and y_var for this process's rows, on the device."""
        first = self.first
        for block in self.blocks:
            most = max(_READ_NUMBERS // max(int(np.prod(np.shape(block.X)[1:])), 1), 1)
            step = min(size or most, self.chunk_size or most)
            for start in range(0, len(block.X), step):
                X, y, known = (t.to(self.device) for t in block.read(slice(start, start + step), first))
                yield X, self.transform(y) if self.transform else y, known
            first += len(block.X)

    def total_of(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.shared:
            distributed.all_reduce(tensor)
        return tensor

    def agreed(self, values: np.ndarray) -> np.ndarray:
        """The first rank's values. Ranks on different hardware may round differently."""
        if not self.shared:
            return values
        tensor = torch.tensor(values, device=self.device)
        distributed.broadcast(tensor, 0)
        return tensor.cpu().numpy()

    def agreed_rows(self, rows: Tensor) -> Tensor:
        """The first rank's rows, even if it has another number of them."""
        mine = np.resize(rows.cpu().numpy(), self.agreed(np.array(rows.shape)))
        return torch.from_numpy(self.agreed(mine)).to(self.device)

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of the ranks. They travel as JSON, since torch's own way is pickle."""
        own = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        longest = torch.tensor(len(own), device=self.device)
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        texts = own.new_zeros(distributed.get_world_size(), int(longest))
        texts[distributed.get_rank(), : len(own)] = own
        return [json.loads(bytes(text).rstrip(b"\0")) for text in self.total_of(texts).tolist()]

    def sample(self, count: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """Random rows in their order, the same on every rank however the rows are shared out."""
        chosen = np.sort(np.random.default_rng(0).choice(self.total, min(count, self.total), replace=False))
        table = torch.zeros(len(chosen), columns + 2, dtype=torch.float64, device=self.device)
        start, ends = self.first, list[float]()
        for X, y, known in self.chunks():
            if X.shape[1] != columns:
                raise InputError(f"X has {X.shape[1]} columns from row {start}, but {columns} before it")
            low, high = np.searchsorted(chosen, [start, start + len(X)])
            rows = torch.as_tensor(chosen[low:high] - start, device=self.device)
            table[low:high] = torch.column_stack([X[rows], y[rows], known[rows]])
            start += len(X)
            ends += [float(y.min()), float(y.max())]
        table = self.total_of(table)
        ends = [end for own in (self.gathered(ends) if self.shared else [ends]) for end in own]
        self.y_range = min(ends, default=math.inf), max(ends, default=-math.inf)
        return table[:, :-2].contiguous(), table[:, -2].contiguous(), table[:, -1].contiguous()
