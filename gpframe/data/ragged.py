"""Read a column of strings or arrays from a list, an object array, a Series or a zero-padded array."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.inputs import LARGEST_VALUE, to_host
from gpframe.data.sequences import Entry, entry_of
from gpframe.data.streams import open_array
from gpframe.errors import InputError, InputTypeError

_ARRAYS = (np.ndarray, Tensor, list, tuple)

# The sequences that each thread read last. A prediction may copy its rows, and the copies need them until it ends.
_latest = threading.local()


def is_ragged_cell(cell: Any) -> bool:
    """Whether a table's cell can only be a sequence. Text could be a category."""
    return isinstance(cell, Entry) or (isinstance(cell, _ARRAYS) and getattr(cell, "ndim", 1) > 0)


def holds_sequences(X: Any) -> bool:
    """Whether X is plainly one column of sequences, and neither a table nor a column of numbers."""
    is_flat = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind in "OUT")
    if not (is_flat and len(X)):
        return False
    if isinstance(first := X[0], str):
        try:
            float(first)
        except ValueError:
            return True
    # In a list, a flat array is a row of a table.
    return is_ragged_cell(first) and (isinstance(X, np.ndarray) or getattr(first, "ndim", 1) == 2)


def is_one_column(X: Any) -> bool:
    """The same where sequences are expected, so that any list, flat array or 3-D array is a column of them."""
    if isinstance(X, list | tuple):  # Unless it is a table, whose rows are equally long and hold text or arrays.
        widths = {len(row) if isinstance(row, list | tuple) else None for row in X}
        return None in widths or len(widths) != 1 or not any(map(_is_text_or_array, X[0]))
    return isinstance(X, str | os.PathLike) or (isinstance(X, Tensor | np.ndarray) and X.ndim in (1, 3))


def _is_text_or_array(cell: Any) -> bool:
    return isinstance(cell, str) or getattr(cell, "ndim", 0) == 2


def as_series(X: Any, what: str) -> Any:
    """One column of sequences as a Series. Those of a 3-D array lose the positions of zeros at their ends."""
    import pandas as pd

    if isinstance(X, os.PathLike) or (isinstance(X, str) and X.endswith(".npy")):
        X = open_array(X, what)
    if isinstance(X, str):
        raise InputTypeError(f"{what} is one string, but must hold one for each row. Put it in a list")
    if isinstance(X, Tensor | np.ndarray) and X.ndim == 3:
        padded = _as_array(X, what)
        lengths = ((padded != 0).any(2) * np.arange(1, padded.shape[1] + 1)).max(1, initial=0)
        X = [row[:length] for row, length in zip(padded, lengths, strict=True)]
    return pd.Series(np.fromiter(X, object, len(X)), dtype=object)


def read(cells: Iterable[Any], what: str, channels: int | None = None) -> list[Entry]:
    """Each cell's entry. All must be strings, or have one number of channels, which by default is the first cell's."""
    entries = []
    for row, cell in enumerate(cells):
        entries.append(entry := _entry(cell, f"{what}, row {row},", channels))
        if (channels := entry.channels if channels is None else channels) != entry.channels:
            expected = f"arrays shaped (length, {channels})" if channels else "strings"
            raise InputError(f"{what} has {entry!r:.60} in row {row}, where {expected} are expected")
    if not entries:
        raise InputError(f"{what} has no rows, and needs at least one")
    return entries


def _entry(cell: Any, place: str, channels: int | None) -> Entry:
    import pandas as pd

    if isinstance(cell, Entry):
        return cell
    if isinstance(cell, str):
        return entry_of(str(cell))
    if not is_ragged_cell(cell):
        if pd.isna(cell) is True:
            raise InputError(f"{place} is missing. A sequence cannot be filled in: drop the row, or give an empty one")
        raise InputTypeError(f"{place} is {cell!r:.40}, which is neither a string nor an array")
    array = _as_array(cell, place)
    if array.ndim == 1:
        array = array[:, None] if len(array) else np.empty((0, channels or 1))
    if array.ndim != 2 or not array.shape[1]:
        raise InputError(f"{place} has shape {array.shape}, but a sequence is shaped (length, channels) or (length,)")
    if array.size and not -LARGEST_VALUE <= float(array.min()) <= float(array.max()) <= LARGEST_VALUE:
        position = np.argmin((np.abs(array.astype(float)) <= LARGEST_VALUE).all(1))
        raise InputError(f"{place} has NaN, infinity or a value beyond ±{LARGEST_VALUE:g} at position {position}")
    return entry_of(array)


def _as_array(values: Any, place: str) -> np.ndarray:
    if isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled():
        raise InputError(f"{place} requires a gradient, and there is none in a sequence's values. Detach it")
    try:
        array = np.asarray(to_host(values))
        if array.dtype == object:  # As Arrow gives a list of lists.
            array = np.array(array.tolist(), dtype=float)
    except (TypeError, ValueError):
        array = np.array("")
    if array.dtype.kind not in "biuf":
        raise InputTypeError(f"{place} must hold real numbers, as many at each position. Give letters as one string")
    return array


def owning(rows: Tensor, entries: list[Entry]) -> Tensor:
    """The same rows, which now keep these sequences in the index. So does this thread, until it reads others."""
    rows.sequences = _latest.entries = entries  # type: ignore[attr-defined]
    return rows
