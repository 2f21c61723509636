"""The columns of a table, and where each one's numbers lie in a row."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data import ragged, sequences
from gpframe.data.columns import OWNED, Column, column_of, describe_column, encode
from gpframe.data.frames import as_frame, as_pandas, is_coded_column, is_frame
from gpframe.data.inputs import as_matrix
from gpframe.errors import InputError, unknown

# Queries become indicators about this many numbers at a time, which is 64 MiB.
_CHUNK_NUMBERS = 2**23


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]

    @classmethod
    def parse(cls, table: Any, what: str = "X", allow_nan: bool = False) -> tuple["Layout", Tensor]:
        """A table's layout, and its rows as numbers. With ``allow_nan``, a missing cell's numbers are all NaN."""
        table = ragged.as_series(table, what) if ragged.holds_sequences(table) else as_pandas(table)
        if not is_frame(table) and not is_coded_column(table):
            matrix = as_matrix(table, what, allow_nan=allow_nan)
            return cls((Column(),) * matrix.shape[1]), matrix
        frame = as_frame(table, what)
        names = list(frame.columns) if is_frame(table) else [None] * frame.shape[1]
        layout = cls(tuple(describe_column(name, frame.iloc[:, i], what) for i, name in enumerate(names)))
        matrix = layout.read(frame, what, "the model", allow_nan=allow_nan)
        return layout.including(matrix, "entries"), matrix

    @functools.cached_property
    def sources(self) -> list[int]:
        """For each column of numbers, the table's column that it comes from."""
        return [index for index, column in enumerate(self.columns) for _ in range(column.width)]

    @functools.cached_property
    def count(self) -> int:
        return len(self.sources)

    @functools.cached_property
    def names(self) -> tuple[Hashable, ...] | None:
        names = tuple(column.name for column in self.columns)
        return names if any(name is not None for name in names) else None

    @functools.cached_property
    def plain(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @functools.cached_property
    def sequence_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.kind == "sequence"]

    @functools.cached_property
    def keys(self) -> list[int]:
        """The place of each column of sequences among the numbers."""
        return [self.sources.index(index) for index in self.sequence_columns]

    def including(self, X: Tensor, group: str = "added") -> "Layout":
        """The same layout, which also owns the sequences of these rows, in this field of their columns."""
        columns = list(self.columns)
        for index, place in zip(self.sequence_columns, self.keys, strict=True):
            new = frozenset(sequences.entries_at(X[:, place])) - columns[index].entries
            columns[index] = replace(columns[index], **{group: getattr(columns[index], group) | new})
        return replace(self, columns=tuple(columns)) if self.keys else self

    def stored(self) -> dict[str, Tensor]:
        """The sequences that it owns, as the tensors of a model file."""
        return {
            f"sequences/{index}/{group}/{name}": tensor
            for index, group in itertools.product(self.sequence_columns, OWNED)
            if (entries := getattr(self.columns[index], group))
            for name, tensor in zip(("values", "ends"), sequences.packed(entries), strict=True)
        }

    def restored(self, tensors: Mapping[str, Tensor]) -> "Layout":
        """With the sequences that :meth:`stored` put among these tensors."""
        columns = list(self.columns)
        for index, group in itertools.product(self.sequence_columns, OWNED):
            if (values := tensors.get(f"sequences/{index}/{group}/values")) is not None:
                found: Any = sequences.unpacked(values, tensors[f"sequences/{index}/{group}/ends"])
                columns[index] = replace(columns[index], **{group: found})
        return replace(self, columns=tuple(columns))

    def centre(self, X: Tensor) -> Tensor:
        """The average row, shaped (1, count). Sequences have no average, so it has the first row's."""
        centre = X.detach().mean(0, keepdim=True)
        centre[:, self.keys] = X.detach()[:1, self.keys]
        return centre

    @functools.cached_property
    def flags(self) -> dict[int, float]:
        """The place of each flag among the numbers, and its value where the cell is missing."""
        ends = itertools.accumulate(column.width for column in self.columns)
        return {end - 1: column.flag for end, column in zip(ends, self.columns, strict=True) if column.flag}

    @functools.cached_property
    def unflagged(self) -> "Layout":
        return Layout(tuple(replace(column, flag=0.0) for column in self.columns))

    def with_flags(self, X: Tensor) -> Tensor:
        """Rows in this layout, from rows that lack its flags."""
        places = list(self.flags)
        # Each flag starts as a copy of the number before it.
        X = X[:, (np.cumsum(~np.isin(np.arange(self.count), places)) - 1).tolist()]
        X[:, places] = X[:, places].isnan() * X.new_tensor(list(self.flags.values()))
        return X

    def select(self, columns: Sequence[int | str]) -> tuple["Layout", list[int]]:
        """The layout of some columns, and where their numbers lie."""
        chosen = [self._find(column) for column in columns]
        places = [place for index in chosen for place, source in enumerate(self.sources) if source == index]
        return Layout(tuple(self.columns[index] for index in chosen)), places

    def _find(self, column: int | str) -> int:
        count = len(self.columns)
        if not isinstance(column, str):
            if not -count <= column < count:
                raise InputError(f"columns has {column}, but the valid ones are 0 to {count - 1}")
            return column % count
        if self.names is None:
            raise InputError(f"columns has {column!r}, but X has no column names; use a DataFrame or indices")
        if column not in self.names:
            raise unknown("column", column, [str(name) for name in self.names])
        return self.names.index(column)

    def read(self, table: Any, what: str, owner: str, known_only: bool = False, allow_nan: bool = False) -> Tensor:
        """Rows with these columns, matched by name where both sides have names. A tensor is taken as encoded."""
        if self.flags:
            return self.with_flags(self.unflagged.read(table, what, owner, known_only, allow_nan))
        return self._reader(table, what, owner, known_only, allow_nan)[1](slice(None))

    def read_chunks(self, table: Any, what: str, owner: str) -> tuple[int, Iterator[tuple[slice, Tensor]]]:
        """The number of rows, and the rows in chunks with their places. Cells may be missing.

        Every cell is checked first. Only indicators make the numbers larger than the table, so only they need chunks.
        """
        if isinstance(table, Tensor) or self.unflagged.count == len(self.columns):
            rows = self.read(table, what, owner, allow_nan=True)
            return rows.shape[0], iter([(slice(None), rows)])
        count, take = self.unflagged._reader(table, what, owner, False, True)
        spans = list(linalg.spans(count, max(_CHUNK_NUMBERS // self.count, 1))) or [slice(None)]
        return count, ((span, self.with_flags(take(span)) if self.flags else take(span)) for span in spans)

    def _reader(
        self, table: Any, what: str, owner: str, known_only: bool, allow_nan: bool
    ) -> tuple[int, Callable[[slice], Tensor]]:
        """The number of rows, and a function that gives any span of them as numbers."""
        one_column = self.keys and self.count == 1 and ragged.is_one_column(table)
        table = ragged.as_series(table, what) if one_column else as_pandas(table)
        if self.names is not None and is_frame(table) and tuple(table.columns) != self.names:
            if missing := [name for name in self.names if name not in table.columns]:
                raise InputError(f"{what} lacks the columns {missing}; it has {list(table.columns)}")
            table = table[list(self.names)]
        if self.plain or isinstance(table, Tensor):
            matrix = as_matrix(table, what, allow_nan=allow_nan)
            self._require_width(matrix.shape[1], self.count, table, what, owner)
            matrix = matrix if self.plain else self.owning(self._with_whole_cells_missing(matrix))
            return matrix.shape[0], lambda span: matrix if span == slice(None) else matrix[span]
        frame = as_frame(table, what)
        self._require_width(frame.shape[1], len(self.columns), table, what, owner)
        pieces = [
            encode(column, cells, what, known_only, allow_nan)
            for column, (_, cells) in zip(self.columns, frame.items(), strict=True)
        ]
        return len(frame), functools.partial(self._expanded, pieces, what)

    def _expanded(self, pieces: Sequence[Tensor], what: str, span: slice) -> Tensor:
        """Some rows, from one number for each cell. A category's is the place of its indicator."""
        count = len(pieces[0][span])
        job = f"Encoding {count:,} rows of {what} as {self.count:,} numbers each"
        devices.require_memory(8 * count * self.count, pieces[0].device, job, "Pass fewer rows at once")
        X = pieces[0].new_zeros(count, self.count)
        for column, piece, own in zip(self.columns, pieces, X.split([c.width for c in self.columns], 1), strict=True):
            if column.kind == "category":
                own.scatter_(1, piece[span].nan_to_num().long(), 1.0)
                own[piece[span, 0].isnan()] = math.nan
            else:
                own.copy_(piece[span])
        return self.owning(X)

    def owning(self, X: Tensor) -> Tensor:
        """The same rows, whose sequences now last as long as this very tensor does."""
        return ragged.owning(X, sequences.entries_at(X[:, self.keys])) if self.keys else X

    def _with_whole_cells_missing(self, X: Tensor) -> Tensor:
        """A category is missing if any of its indicators is."""
        sources = torch.tensor(self.sources, device=X.device)
        counts = X.new_zeros(len(X), len(self.columns)).index_add(1, sources, X.isnan().double())
        return X.masked_fill(counts[:, sources] > 0, math.nan)

    @staticmethod
    def _require_width(found: int, expected: int, table: Any, what: str, owner: str) -> None:
        if found != expected:
            hint = ". Reshape your data with reshape(1, -1) if it is one row" if found == 1 else ""
            raise InputError(
                f"{what} has {found} features, but {owner} is expecting {expected} features as input: "
                f"the number of columns must match{hint}"
            )


def with_sequences(table: Any, chosen: Callable[[list[Hashable]], Collection[int]], what: str) -> Any:
    """The table with some columns read as sequences. ``chosen`` picks them by the columns' names."""
    table = ragged.as_series(table, what) if ragged.is_one_column(table) else as_pandas(table)
    if isinstance(table, Tensor) or not (isinstance(table, list | tuple | np.ndarray) or hasattr(table, "dtypes")):
        return table
    frame = as_frame(table, what).copy(deep=False)
    names = list(frame.columns) if is_frame(table) else [None] * frame.shape[1]
    for index in chosen(names):
        cells = frame.iloc[:, index].astype(object)
        if any(isinstance(cell, str) or ragged.is_ragged_cell(cell) for cell in cells):
            frame.isetitem(index, ragged.read(cells, column_of(names[index], what)))
    return frame.iloc[:, 0] if frame.shape[1] == 1 and not is_frame(table) else frame
