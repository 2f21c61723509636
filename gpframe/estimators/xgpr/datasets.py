"""xGPR's datasets: arrays, padded sequences, lists of .npy files, or a class of the user's own."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpframe import devices, linalg
from gpframe.data import ragged
from gpframe.data.inputs import as_matrix, as_vector, require_count, to_host
from gpframe.data.streams import Block, Stream, open_array
from gpframe.errors import InputError, InputTypeError
from gpframe.estimators.classifier import MAX_CLASSES
from gpframe.estimators.datasets import Dataset

_HOST = torch.device("cpu")


class DatasetBaseclass(ABC):
    """A source of training rows, such as a database. A subclass writes the two methods that give its chunks.

    A model reads all of a subclass's chunks into memory. Lists of .npy files are streamed instead.

    Args:
        xdim: The shape of all the rows together.
        trainy_mean: What has been subtracted from the y in the chunks.
        trainy_std: What that y has then been divided by.
        max_class: The greatest label, for classes.
    """

    def __init__(
        self, xdim: Sequence[int], chunk_size: int, trainy_mean: float, trainy_std: float, max_class: int | None = None
    ) -> None:
        self._xdim, self._chunk_size, self._max_class = xdim, chunk_size, max_class
        self._y_scale = trainy_mean, trainy_std

    @abstractmethod
    def get_chunked_data(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each chunk's x, its normalised y, and its sequences' lengths or None."""

    @abstractmethod
    def get_chunked_x_data(self) -> Iterator[tuple[Any, Any]]:
        """The same without y."""

    def get_xdim(self) -> tuple[int, ...]:
        return tuple(self._xdim)

    def get_ndatapoints(self) -> int:
        return self.get_xdim()[0]

    def get_chunk_size(self) -> int:
        return self._chunk_size

    def get_ymean(self) -> float:
        return self._y_scale[0]

    def get_ystd(self) -> float:
        return self._y_scale[1]

    def get_n_classes(self) -> int | None:
        return None if self._max_class is None else self._max_class + 1


@dataclass(frozen=True, eq=False, repr=False)
class Arrays(Dataset, DatasetBaseclass):
    """What the two builders return. Its blocks hold y in the user's units, and sequences without their padding."""

    #: Each x as it was given, with its sequences' lengths or None.
    given: tuple[tuple[Any, Any], ...] = ()
    #: The mean and the standard deviation that normalise y. By default they are y's own.
    scale: tuple[float, float] | None = None
    _max_class: int | None = None

    @functools.cached_property
    def y(self) -> np.ndarray:
        """For all the rows, checked."""
        starts = np.cumsum([0, *(len(block.X) for block in self.blocks)]).tolist()
        pairs = zip(self.blocks, starts, strict=False)
        return np.concatenate([to_host(as_vector(b.y, "ydata", len(b.X), first)) for b, first in pairs])

    @functools.cached_property
    def _y_scale(self) -> tuple[float, float]:  # type: ignore[override]
        return self.scale or (float(self.y.mean()), float(self.y.std()) or 1.0)

    def get_xdim(self) -> tuple[int, ...]:
        return len(self.y), *max(_shape(x)[1:] for x, _ in self.given)

    def get_chunk_size(self) -> int:
        return self.chunk_size or len(self.y)

    def get_chunked_x_data(self) -> Iterator[tuple[Any, Any]]:
        for x, lengths in self.given:
            for rows in linalg.spans(len(x), self.get_chunk_size()):
                yield x[rows], None if lengths is None else lengths[rows]

    def get_chunked_data(self) -> Iterator[tuple[Any, Any, Any]]:
        y, start = self.normalized_y() if self._max_class is None else self.y.astype(int), 0
        for x, lengths in self.get_chunked_x_data():
            yield x, y[start : start + len(x)], lengths
            start += len(x)

    def normalized_y(self) -> np.ndarray:
        return (self.y - self.get_ymean()) / self.get_ystd()

    def with_y(self, y: np.ndarray) -> tuple[Any, Any]:
        """The arguments of :meth:`GPRegressor.fit` for these rows with another y."""
        if not isinstance(self.blocks[0].X, np.memmap):
            return self.blocks[0].X, y
        pieces = np.split(y, np.cumsum([len(block.X) for block in self.blocks])[:-1])
        return Dataset(tuple(map(Block, (block.X for block in self.blocks), pieces)), self.chunk_size), None

    def thinned(self, step: int) -> "Arrays":
        """One row in every ``step``, with y normalised as before."""
        if step == 1:
            return self
        blocks = tuple(Block(block.X[::step], block.y[::step]) for block in self.blocks)
        given = tuple((x[::step], None if lengths is None else lengths[::step]) for x, lengths in self.given)
        return replace(self, blocks=blocks, given=given, scale=self._y_scale)

    def x_in_memory(self) -> Any:
        if not isinstance(self.blocks[0].X, np.memmap):
            return self.blocks[0].X
        _require_room(self.get_xdim())
        return np.concatenate([block.X for block in self.blocks])


def _require_room(xdim: Sequence[int]) -> None:
    # The chunks, their concatenation and the model's copy each take eight bytes a number.
    devices.require_memory(24.0 * math.prod(xdim), _HOST, f"Holding {xdim[0]:,} rows", "Use fewer")


def _shape(x: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(x))
    except ValueError:  # A list of sequences of different lengths.
        return (len(x),)


def _objects(rows: Sequence[Any]) -> np.ndarray:
    return np.fromiter(rows, dtype=object, count=len(rows))


def unpadded(x: Any, sequence_lengths: Any, first: int = 0) -> Any:
    """Padded sequences as one array for each row, which is how the estimators take them. Tables are left alone."""
    shape = _shape(x)
    if sequence_lengths is None:
        if len(shape) == 3:
            raise InputError(f"x has the shape {shape}, so it holds padded sequences and needs sequence_lengths")
        return _objects(ragged.read(x, "x")) if ragged.holds_sequences(x) else x
    lengths = np.asarray(to_host(sequence_lengths))
    if len(shape) != 3:
        raise InputError(
            f"sequence_lengths goes with an x shaped (rows, positions, channels), but x has the shape {shape}. "
            "Leave it as None, and pass get_var or chunk_size by name"
        )
    if lengths.shape != shape[:1] or lengths.dtype.kind not in "iuf":
        raise InputError(f"sequence_lengths must hold a number for each of {shape[0]} rows; got shape {lengths.shape}")
    if (wrong := ~np.isin(lengths, np.arange(1, shape[1] + 1))).any():
        row = int(wrong.argmax())
        raise InputError(
            f"sequence_lengths has {lengths[row]} in row {first + row}; it needs a whole number from 1 to {shape[1]}"
        )
    padded = np.asarray(to_host(x))
    return _objects([row[: int(length)] for row, length in zip(padded, lengths, strict=True)])


def zero_row(shape: Sequence[int]) -> Any:
    """One row of a table with this many columns, or one sequence with this many positions and channels."""
    return unpadded(np.zeros((1, *shape)), shape[:-1] or None)


def _lists_files(values: Any) -> bool:
    return isinstance(values, list | tuple) and len(values) > 0 and isinstance(values[0], str | os.PathLike)


def _opened(xdata: Any, ydata: Any, lengths: Any) -> list[tuple[Any, ...]]:
    names = "xdata", "ydata", "sequence_lengths"
    pieces: Any = [(xdata, ydata, lengths)]
    # A list of text may also be the sequences themselves.
    if _lists_files(xdata) and (str(xdata[0]).endswith(".npy") or _lists_files(ydata)):
        lengths = [None] * len(xdata) if lengths is None else lengths
        for name, values in zip(names[1:], (ydata, lengths), strict=True):
            if not (isinstance(values, list | tuple) and len(values) == len(xdata)):
                raise InputError(f"xdata lists {len(xdata)} files, so {name} must list as many")
        pieces = zip(xdata, ydata, lengths, strict=True)
    return [tuple(map(open_array, piece, names)) for piece in pieces]


def _assembled(pieces: Sequence[tuple[Any, ...]], chunk_size: int, scale: tuple[float, float] | None) -> Arrays:
    require_count(chunk_size, "chunk_size")
    blocks, first = [], 0
    for x, y, lengths in pieces:
        if not _shape(x):
            raise InputTypeError(f"xdata must be an array, a .npy file's path or a list of paths; got {x!r:.80}")
        rows = unpadded(x, lengths, first)
        if isinstance(rows, list | tuple) and len(_shape(rows)) == 1:
            as_matrix(rows, "xdata")  # It names the mistake, if the rows differ in length.
        blocks.append(Block(rows, y))
        first += len(x)
    Stream.of(blocks, _HOST, shared=False)  # Checks the lengths now.
    if len(blocks) > 1 and not isinstance(blocks[0].X, np.memmap):  # Only files are streamed.
        blocks = [Block(np.concatenate([b.X for b in blocks]), np.concatenate([b.y for b in blocks]))]
    return Arrays(tuple(blocks), chunk_size, tuple((x, lengths) for x, _, lengths in pieces), scale)


def _with_classes(dataset: Arrays) -> Arrays:
    if (wrong := ~np.isin(dataset.y, np.arange(MAX_CLASSES))).any():
        row = int(wrong.argmax())
        raise InputError(
            f"ydata has {dataset.y[row]:g} in row {row}, but classes are numbered from 0 to at most {MAX_CLASSES - 1}. "
            "GPClassifier takes labels of any kind"
        )
    return replace(dataset, _max_class=int(dataset.y.max()))


def build_regression_dataset(
    xdata: Any, ydata: Any, sequence_lengths: Any = None, chunk_size: int = 2000, normalize_y: bool = True
) -> Arrays:
    """Training data for :class:`xGPRegression`, or for :meth:`GPRegressor.fit` in place of X and y.

    Args:
        xdata: An array, a memory map, a .npy file's path, or a list of such paths. Sequences are text, or are
            padded to the shape (rows, positions, channels).
        ydata: The same, in step with ``xdata``.
        sequence_lengths: For padded sequences, each one's true length, in step with ``xdata``.
        chunk_size: The most rows to read from a file at once.
        normalize_y: Whether :class:`xGPRegression` centres y and scores it in standard deviations. Predictions are
            in y's own units either way.
    """
    return _assembled(_opened(xdata, ydata, sequence_lengths), chunk_size, None if normalize_y else (0.0, 1.0))


def build_classification_dataset(
    xdata: Any, ydata: Any, sequence_lengths: Any = None, chunk_size: int = 2000
) -> Arrays:
    """The same for :class:`xGPDiscriminant`. ``ydata`` numbers the classes from 0."""
    return _with_classes(_assembled(_opened(xdata, ydata, sequence_lengths), chunk_size, (0.0, 1.0)))


def read_dataset(dataset: Any, classes: bool | None = None) -> Arrays:
    """Any dataset as arrays. ``classes`` says which kind it must be, if that matters."""
    builder = f"gp.build_{'classification' if classes else 'regression'}_dataset(x, y)"
    if not isinstance(dataset, DatasetBaseclass) or classes not in (None, dataset.get_n_classes() is not None):
        raise InputTypeError(f"This takes a dataset from {builder}")
    if isinstance(dataset, Arrays):
        return dataset
    _require_room(dataset.get_xdim())
    mean, std = dataset.get_ymean(), dataset.get_ystd()
    # A generator may fill the same arrays again for its next chunk.
    pieces = [
        (np.array(x), np.asarray(y) * std + mean, None if lengths is None else np.array(lengths))
        for x, y, lengths in dataset.get_chunked_data()
    ]
    if not pieces:
        raise InputError(f"{type(dataset).__name__}.get_chunked_data gave no rows")
    arrays = _assembled(pieces, dataset.get_chunk_size(), (mean, std))
    return arrays if dataset.get_n_classes() is None else _with_classes(arrays)
