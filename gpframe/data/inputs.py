"""Turn users' arrays, tensors, lists and DataFrames into checked float64 tensors."""

import numbers
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.frames import is_pandas_frame
from gpframe.errors import InputError, InputTypeError

# Beyond this, sums of squares of squares overflow.
LARGEST_VALUE = 1e75
_DROP = "drop or impute those rows"


def as_matrix(table: Any, what: str, first: int = 0, *, allow_nan: bool = False, advice: str = _DROP) -> Tensor:
    """Rows by columns. A flat sequence is one column. The result may share memory with ``table``.

    Any kind of missing cell becomes NaN. Unless that is allowed, it is refused with this advice.
    """
    matrix = _as_tensor(table, what)
    if (axes := matrix.ndim) == 1:
        matrix = matrix[:, None]
    elif axes != 2:
        hint = ". Padded sequences need a kernel of their own, such as Conv1dRBF" * (matrix.ndim == 3)
        raise InputError(f"{what} must have rows and columns, but its shape is {tuple(matrix.shape)}{hint}")
    if 0 in matrix.shape:
        lacking = "rows: 0 sample(s)" if len(matrix) == 0 else "columns: 0 feature(s)"
        raise InputError(f"{what} has no {lacking} (shape={tuple(matrix.shape)}) while a minimum of 1 is required.")
    _require_finite(matrix, what, table, first, allow_nan, advice)
    return matrix


def as_vector(values: Any, what: str, rows: int, first: int = 0) -> Tensor:
    """One value for each of X's rows. The result may share memory with ``values``."""
    vector = _as_tensor(values, what)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise InputError(f"{what} must hold one value a row, but its shape is {tuple(vector.shape)}")
    if len(vector) != rows:
        raise InputError(f"X has {rows} rows but {what} has {len(vector)}; their lengths must match")
    _require_finite(vector[:, None], what, None, first)
    return vector


def as_variances(values: Any, what: str, rows: int, first: int = 0) -> Tensor:
    """A variance for each row, from one for all or from one each."""
    vector = _as_tensor(values, what)
    vector = as_vector(vector.expand(rows) if vector.ndim == 0 else vector, what, rows, first)
    if (negative := vector < 0).any():
        raise InputError(f"{what} is negative in row {first + int(negative.nonzero()[0])}; a variance is at least 0")
    return vector


def like(result: Tensor, given: Any) -> Any:
    """A tensor for a caller who gave a tensor, and a numpy array for anyone else."""
    if isinstance(given, Tensor):
        return result.to(given.device, given.dtype if given.is_floating_point() else result.dtype)
    return result.numpy(force=True)


def to_host(values: Any) -> Any:
    """A tensor as a numpy array, from any device, for code that knows only numpy. Anything else is left as it is."""
    if not isinstance(values, Tensor):
        return values
    return (values.double() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _as_array(values: Any, what: str) -> np.ndarray:
    if values is None:
        raise InputTypeError(
            f"The model requires {what} to be passed, but the target {what} is None"
            if what == "y"
            else f"{what} is None"
        )
    # The class is asked, since a DataFrame would search its columns for a name that it lacks.
    if hasattr(type(values), "tocsr") or (isinstance(values, Tensor) and values.is_sparse):
        raise InputTypeError(f"{what} is sparse; pass a dense array, such as {what}.toarray()")
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        return np.asarray(values.to_numpy() if is_pandas_frame(values) else values)
    except ValueError:
        raise InputError(f"{what} has rows of different lengths") from None


def _as_tensor(values: Any, what: str) -> Tensor:
    if type(values) is np.ndarray:
        array = values
    elif isinstance(values, Tensor) and not (values.is_complex() or values.is_sparse):
        return values.double()
    else:
        array = _as_array(values, what)
    if (kind := array.dtype.kind) == "c":
        raise InputError(f"Complex data not supported: {what} must be real")
    if kind in "mM":
        raise InputTypeError(f"{what} holds dates or durations where numbers are expected")
    try:
        array = np.asarray(array, dtype=float, order="C")
    except (TypeError, ValueError):
        array = _with_nan_for_missing(array, what, getattr(values, "columns", None))
    if array.ndim and min(array.strides) < 0:  # numpy calls a reversed single row contiguous; torch refuses it.
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which we only read.
        return torch.from_numpy(array)


def _with_nan_for_missing(array: np.ndarray, what: str, names: Any) -> np.ndarray:
    """numpy reads None as NaN by itself, but not pandas' NA and NaT."""
    import pandas as pd

    array = np.where(pd.isna(array), np.nan, array.astype(object))
    try:
        return np.asarray(array, dtype=float, order="C")
    except (TypeError, ValueError):
        raise _not_numeric(array, what, names) from None


def _not_numeric(array: np.ndarray, what: str, names: Any) -> InputError:
    for index, cell in np.ndenumerate(np.atleast_1d(array).astype(object)):
        try:
            float(cell)
        except (TypeError, ValueError) as error:
            return InputTypeError(f"{what} has {cell!r:.40} in {_place(index, names)}, not a number: {error}")
    return InputTypeError(f"{what} must hold numbers")


def _require_finite(
    matrix: Tensor, what: str, table: Any, first: int, allow_nan: bool = False, advice: str = _DROP
) -> None:
    # NaN fails both comparisons, and no mask is allocated.
    low, high = (matrix.detach() if matrix.requires_grad else matrix).aminmax()
    if low.item() >= -LARGEST_VALUE and high.item() <= LARGEST_VALUE:
        return
    sizes = matrix.detach().abs()
    bad = sizes > LARGEST_VALUE if allow_nan else ~(sizes <= LARGEST_VALUE)
    if not (rows := bad.any(1).nonzero()[:, 0].tolist()):
        return
    column = int(bad[rows[0]].nonzero()[0])
    value = matrix[rows[0], column].item()
    place = _place((first + rows[0], column)[: 1 + (matrix.shape[1] > 1)], getattr(table, "columns", None))
    more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
    if np.isfinite(value):
        advice = f"the limit is ±{LARGEST_VALUE:g}"
    elif np.isinf(value):
        advice = "drop those rows, or write NaN for a missing cell" if allow_nan else _DROP
    raise InputError(f"{what} has {'NaN' if np.isnan(value) else value} in {place}{more}; {advice}")


def _place(index: tuple[int, ...], names: Any) -> str:
    if len(index) == 1:
        return f"row {index[0]}"
    return f"row {index[0]}, column {index[1] if names is None else names[index[1]]!r}"


def require_count(value: Any, what: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}; got {value!r:.80}")


def require_share(value: Any, what: str) -> None:
    if not (isinstance(value, (float, numbers.Real)) and 0 < float(value) < 1):
        raise InputError(f"{what} must lie between 0 and 1, such as 0.95; got {value!r:.80}")
