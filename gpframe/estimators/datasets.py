"""Training data from arrays, from .npy files, or from this rank's shard."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import DataConversionWarning

from gpframe.data.dataset import Data
from gpframe.data.layout import Layout
from gpframe.data.ragged import holds_sequences
from gpframe.data.streams import Block, Stream, open_array
from gpframe.errors import InputError
from gpframe.solvers.base import Solver

# solver="auto" reads a file of up to this many numbers into memory, so that it may choose neighbours.
_AUTO_IN_MEMORY = 2**26


@dataclass(frozen=True)
class Dataset:
    """Blocks of rows, with the most to read at once."""

    blocks: tuple[Block, ...]
    chunk_size: int | None = None


def read_data(X: Any, y: Any, y_var: Any, solver: Solver, device: torch.device, shared: bool) -> Data:
    if isinstance(X, Dataset) and (y is not None or y_var is not None):
        raise InputError("A dataset holds its own y; call fit(dataset)")
    dataset = X
    if not isinstance(X, Dataset):
        dataset = Dataset((Block(open_array(X, "X"), open_array(y, "y"), 0.0 if y_var is None else y_var),))
    first = dataset.blocks[0]
    if shared and not (solver.streams or solver.name == "auto"):
        raise InputError(f"solver={solver.name!r} needs all the rows in one place. Use 'features' or 'sparse'")
    if not (shared or isinstance(first.X, np.memmap)):
        data = Data.read(first.X, first.y, first.y_var, device, allow_nan=True).filled()
    else:
        keep = 0 if solver.streams else _AUTO_IN_MEMORY if solver.name == "auto" else np.inf
        stream = Stream.of(dataset.blocks, device, shared, dataset.chunk_size)
        data = Data.streamed(_with_first_ranks_columns(stream) if shared else stream, keep)
    require_table(first.X)
    warn_of_column_y(first.y)
    return data


def _with_first_ranks_columns(stream: Stream) -> Stream:
    """Match the shards' columns by name. Every rank sees every shard's columns, so all raise the same error."""
    layout = Layout.parse(stream.blocks[0].X[:1], allow_nan=True)[0]
    own = {str(name): name for name in layout.names or ()}
    shards = stream.gathered({"names": list(own), "count": len(layout.columns), "plain": layout.plain})
    if not all(shard["plain"] for shard in shards):
        raise InputError("Shards may disagree on dates and categories, so encode those columns as numbers first")
    for rank, shard in enumerate(shards):
        if shard["count"] != shards[0]["count"] or set(shard["names"]) != set(shards[0]["names"]):
            expected, found = (s["names"] or f"{s['count']} without names" for s in (shards[0], shard))
            raise InputError(f"Every shard needs the same columns, but rank 0 has {expected} and rank {rank} {found}")
    if list(own) == shards[0]["names"]:
        return stream
    order = [own[name] for name in shards[0]["names"]]
    return replace(stream, blocks=tuple(replace(block, X=block.X[order]) for block in stream.blocks))


def require_table(X: Any) -> None:
    """A flat array could be one row or one column. A pandas Series is a column, and so are sequences."""
    if not (holds_sequences(X) or hasattr(X, "to_frame")) and dimensions(X) == 1:
        raise InputError(
            "X must have rows and columns, as in scikit-learn, but it is flat. "
            "Reshape your data with X.reshape(-1, 1) if it is one column"
        )


def dimensions(values: Any) -> int:
    return values.ndim if hasattr(values, "ndim") else np.asarray(values).ndim


def warn_of_column_y(y: Any) -> None:
    if dimensions(y) == 2:
        message = "A column-vector y was passed when a 1d array was expected. It is read as one value a row"
        warnings.warn(message, DataConversionWarning, stacklevel=4)
