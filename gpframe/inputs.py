"""Turn users' arrays, tensors, lists and DataFrames into checked float64 tensors."""

import numbers
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError, InputTypeError, unknown

# Beyond this, sums of squares of squares overflow.
LARGEST_VALUE = 1e75


@dataclass(frozen=True)
class Layout:
    """The columns of a table: how many, and their names if it has any."""

    count: int
    names: tuple[Hashable, ...] | None = None

    @classmethod
    def of(cls, table: Any, matrix: Tensor) -> "Layout":
        names = tuple(table.columns) if hasattr(table, "columns") else None
        if names is not None and len(set(names)) < len(names):
            repeated = sorted({str(name) for name in names if names.count(name) > 1})
            raise InputError(f"X has more than one column named {', '.join(repeated)}; rename them")
        return cls(matrix.shape[1], names)

    def find(self, column: int | str) -> int:
        if not isinstance(column, str):
            if not -self.count <= column < self.count:
                raise InputError(f"columns has {column}, but the valid ones are 0 to {self.count - 1}")
            return column % self.count
        if self.names is None:
            raise InputError(f"columns has {column!r}, but X has no column names; use a DataFrame or indices")
        if column not in self.names:
            raise unknown("column", column, [str(name) for name in self.names])
        return self.names.index(column)

    def select(self, indices: Sequence[int]) -> "Layout":
        return Layout(len(indices), self.names and tuple(self.names[i] for i in indices))

    def read(self, table: Any, what: str, owner: str) -> Tensor:
        """A matrix with these columns, matched by name where both sides have names."""
        if self.names is not None and hasattr(table, "columns") and tuple(table.columns) != self.names:
            if missing := [name for name in self.names if name not in table.columns]:
                raise InputError(f"{what} lacks the columns {missing}; it has {list(table.columns)}")
            table = table[list(self.names)]
        matrix = as_matrix(table, what)
        if matrix.shape[1] != self.count:
            hint = ". Reshape your data with reshape(1, -1) if it is one row" if np.ndim(table) == 1 else ""
            raise InputError(
                f"{what} has {matrix.shape[1]} features, but {owner} is expecting {self.count} features "
                f"as input: the number of columns must match{hint}"
            )
        return matrix


def as_matrix(table: Any, what: str) -> Tensor:
    """Rows by columns. A flat sequence is one column. The result may share memory with ``table``."""
    matrix = _as_tensor(table, what)
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if matrix.ndim != 2:
        raise InputError(f"{what} must have rows and columns, but its shape is {tuple(matrix.shape)}")
    if 0 in matrix.shape:
        raise InputError(
            f"{what} has no {'columns' if len(matrix) else 'rows'} (shape={tuple(matrix.shape)})"
        )
    _require_finite(matrix, what, getattr(table, "columns", None))
    return matrix


def as_vector(values: Any, what: str, rows: int) -> Tensor:
    """One value for each of X's rows. The result may share memory with ``values``."""
    vector = _as_tensor(values, what)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise InputError(f"{what} must hold one value a row, but its shape is {tuple(vector.shape)}")
    if len(vector) != rows:
        raise InputError(f"X has {rows} rows but {what} has {len(vector)}; their lengths must match")
    _require_finite(vector[:, None], what, None)
    return vector


def as_variances(values: Any, what: str, rows: int) -> Tensor:
    """A variance for each row, from one for all or from one each."""
    vector = _as_tensor(values, what)
    vector = as_vector(vector.expand(rows) if vector.ndim == 0 else vector, what, rows)
    if (negative := vector < 0).any():
        raise InputError(f"{what} is negative in row {int(negative.nonzero()[0])}; a variance is at least 0")
    return vector


def like(result: Tensor, given: Any) -> Any:
    """A tensor for a caller who gave a tensor, and a numpy array for anyone else."""
    if isinstance(given, Tensor):
        return result.to(given.device, given.dtype if given.is_floating_point() else result.dtype)
    return result.detach().cpu().numpy()


def _as_tensor(values: Any, what: str) -> Tensor:
    if values is None:
        raise InputTypeError(f"{what} is required, but it is None")
    if hasattr(values, "tocsr") or getattr(values, "is_sparse", False) is True:
        raise InputTypeError(f"{what} is sparse; pass a dense array, such as {what}.toarray()")
    if isinstance(values, Tensor) and not values.is_complex():
        return values.double()
    if np.ma.isMaskedArray(values):
        values = values.astype(float).filled(np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{what} has rows of different lengths") from None
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {what} must be real")
    if array.dtype.kind in "mM":
        raise InputTypeError(f"{what} holds dates or durations; convert them to numbers, such as days")
    try:
        array = np.asarray(array, dtype=float, order="C")
    except (TypeError, ValueError):
        raise _not_numeric(array, what, getattr(values, "columns", None)) from None
    if min(array.strides, default=0) < 0:  # numpy calls a reversed single row contiguous; torch refuses it.
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which we only read.
        return torch.from_numpy(array)


def _not_numeric(array: np.ndarray, what: str, names: Any) -> InputError:
    for index, cell in np.ndenumerate(np.atleast_1d(array).astype(object)):
        try:
            float(cell)
        except (TypeError, ValueError) as error:
            return InputTypeError(f"{what} has {cell!r:.40} in {_place(index, names)}, not a number: {error}")
    return InputTypeError(f"{what} must hold numbers")


def _require_finite(matrix: Tensor, what: str, names: Any) -> None:
    low, high = matrix.detach().aminmax()  # NaN fails both comparisons, and no mask is allocated.
    if low >= -LARGEST_VALUE and high <= LARGEST_VALUE:
        return
    bad = ~(matrix.detach().abs() <= LARGEST_VALUE)
    rows = bad.any(1).nonzero()[:, 0].tolist()
    column = int(bad[rows[0]].nonzero()[0])
    value = matrix[rows[0], column].item()
    place = _place((rows[0], column) if matrix.shape[1] > 1 else (rows[0],), names)
    more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
    advice = f"the limit is ±{LARGEST_VALUE:g}" if np.isfinite(value) else "drop or impute those rows"
    raise InputError(f"{what} has {'NaN' if np.isnan(value) else value} in {place}{more}; {advice}")


def _place(index: tuple[int, ...], names: Any) -> str:
    if len(index) == 1:
        return f"row {index[0]}"
    return f"row {index[0]}, column {index[1] if names is None else names[index[1]]!r}"


def require_count(value: Any, what: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}; got {value!r:.80}")
