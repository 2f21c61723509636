"""Training data with several outputs, each of which may be missing in any row."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.inputs import as_matrix, as_variances
from gpframe.data.layout import Layout
from gpframe.errors import InputError

#: Every pair of outputs is compared, so far more than this would take hours.
MAX_OUTPUTS = 500


def has_several(y: Any) -> bool:
    """Whether y has more than one column."""
    with contextlib.suppress(ValueError):  # Ragged rows are reported when they are read.
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        return len(shape) == 2 and shape[1] > 1
    return False


@dataclass(frozen=True)
class Table:
    """The user's rows. X has NaN in its missing cells, and Y where an output was not measured.

    ``y_var`` and ``log_exposure`` have Y's shape. ``names`` holds a DataFrame's column names, or else 0, 1, 2, ...
    """

    X: Tensor
    Y: Tensor
    y_var: Tensor
    layout: Layout
    names: tuple[Hashable, ...]
    log_exposure: Tensor | None = None

    @classmethod
    def read(cls, X: Any, Y: Any, y_var: Any, device: torch.device, earlier: "Table | None" = None) -> "Table":
        """Private copies. With ``earlier``, they are more rows of that table."""
        if earlier:
            layout, rows = earlier.layout, earlier.layout.read(X, "X", "the model", known_only=True, allow_nan=True)
        else:
            layout, rows = Layout.parse(X, allow_nan=True)
        names = earlier.names if earlier else _names_of(Y)
        values = read_columns(Y, names, len(rows))
        if not earlier and (empty := values.isnan().all(0)).any():
            raise InputError(f"Output {names[int(empty.nonzero()[0])]!r} of y is missing in every row. Drop it")
        known = torch.zeros_like(values)
        for index, own in enumerate(per_output(y_var, "y_var", names, len(rows), values)):
            with naming(names[index]):
                usual = earlier.usual_y_var(index) if earlier else 0.0
                known[:, index] = as_variances(usual if own is None else own, "y_var", len(rows))
        X_, Y_, known = (t.detach().to(device, copy=True).contiguous() for t in (rows, values, known))
        return cls(X_, Y_, known, layout, names)

    @functools.cached_property
    def measured(self) -> Tensor:
        return ~self.Y.isnan()

    def title(self, output: int) -> str:
        return f"output {name}" if isinstance(name := self.names[output], int) else str(name)

    def rows_of(self, output: int, kept_as: Tensor | None = None) -> Tensor:
        """Where it was measured. If a fit has merged copies as in ``kept_as``, only the first row of each set."""
        rows = self.measured[:, output].nonzero()[:, 0]
        return rows if kept_as is None else rows[np.unique(kept_as.cpu(), return_index=True)[1].tolist()]

    def usual_y_var(self, output: int) -> float:
        return float(self.y_var[self.rows_of(output), output].mean())

    def output(self, output: int) -> Data:
        """The rows in which it was measured, with any missing cells of X still NaN."""
        rows = self.rows_of(output)
        exposure = None if self.log_exposure is None else self.log_exposure[rows, output]
        return Data(self.X[rows], self.Y[rows, output], self.y_var[rows, output], self.layout, log_exposure=exposure)

    def padded(self, output: int) -> Tensor:
        """Its column with a measured value in each gap, so that a check of the values names the user's own row."""
        column = self.Y[:, output]
        return column.where(self.measured[:, output], column[self.measured[:, output].int().argmax()])

    def joined(self, more: "Table") -> "Table":
        names = ["X", "Y", "y_var"]
        both: dict[str, Any] = {name: torch.cat([getattr(self, name), getattr(more, name)]) for name in names}
        if self.log_exposure is not None or more.log_exposure is not None:
            each = [torch.zeros_like(t.Y) if t.log_exposure is None else t.log_exposure for t in (self, more)]
            both["log_exposure"] = torch.cat(each)
        return replace(self, layout=self.layout.including(more.X), **both)

    def numbers_of(self, X: Tensor, output: int) -> Tensor:
        """For each row of X, the number from 1 of the one training row that it repeats and that lacks the output.

        Any other row gets a negative number of its own.
        """
        found, gaps = -torch.arange(1, len(X) + 1, device=self.X.device), (~self.measured[:, output]).nonzero()[:, 0]
        if not len(gaps):
            return found
        rows = torch.cat([self.X[gaps], X.detach().to(self.X.device)])
        kinds = rows.nan_to_num(math.inf, math.inf).unique(dim=0, return_inverse=True)[1]
        theirs, own = kinds.tensor_split([len(gaps)])
        counts = torch.zeros_like(kinds).index_add_(0, theirs, torch.ones_like(theirs))
        return torch.zeros_like(kinds).index_add_(0, theirs, gaps + 1)[own].where(counts[own] == 1, found)


def _names_of(Y: Any) -> tuple[Hashable, ...]:
    count = (Y.shape if hasattr(Y, "shape") else np.asarray(Y).shape)[1]
    if count > MAX_OUTPUTS:
        raise InputError(f"y has {count:,} outputs, and the limit is {MAX_OUTPUTS}. Fit its principal components")
    names = tuple(getattr(Y, "column_names", getattr(Y, "columns", range(count))))
    if len(set(names)) < count:
        raise InputError(f"y has more than one column named {next(n for n in names if names.count(n) > 1)!r}")
    return names


def read_columns(Y: Any, names: Sequence[Hashable], rows: int, what: str = "y") -> Tensor:
    """A column for each output, matched by name where both sides have names. Missing values are NaN."""
    if hasattr(Y, "iloc") and Y.ndim == 2 and tuple(names) not in (tuple(Y.columns), tuple(range(len(names)))):
        if lacking := [name for name in names if name not in Y.columns]:
            raise InputError(f"{what} lacks the outputs {lacking}; it has {list(Y.columns)}")
        Y = Y[list(names)]
    values = as_matrix(Y, what, allow_nan=True)
    if values.shape != (rows, len(names)):
        raise InputError(
            f"{what} must have a row for each of X's {rows} rows and a column for each of the {len(names)} outputs, "
            f"but its shape is {tuple(values.shape)}"
        )
    return values


def per_output(given: Any, what: str, names: Sequence[Hashable], rows: int, Y: Tensor | None = None) -> list[Any]:
    """Each output's share of one number for all, one for each output, one for each row, or one for each cell of Y."""
    count = len(names)
    if given is None or not (shape := tuple(given.shape if hasattr(given, "shape") else np.shape(given))):
        return [given] * count
    if len(shape) == 2:
        values = read_columns(given, names, rows, what)
        return list((values if Y is None else values.where(~Y.to(values.device).isnan(), 1.0)).mT)
    if shape[0] == rows == count:
        raise InputError(f"{what} could be by row or by output, since there are {rows} of each. Give it y's shape")
    if shape == (count,):
        by_name = hasattr(given, "iloc") and set(given.index) == set(names)
        return [given[name] for name in names] if by_name else list(as_matrix(given, what)[:, 0])
    return [given] * count


@contextlib.contextmanager
def naming(name: Hashable) -> Iterator[None]:
    """Say which output an error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"Output {name!r}: {error}") from None
