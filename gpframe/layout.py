"""The columns of a table, and how dates and categories among them become numbers."""

import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError, InputTypeError, unknown, warn
from gpframe.inputs import as_matrix

# More distinct values than this make an identifier, not a category.
MAX_CATEGORIES = 1000
# Text such as 1,5 or 12 kg or 3/4/2020 or 4 Mar 2020, which would be badly served as categories.
_QUANTITY = re.compile(
    r"[\s\-+$€£(<>]*\d[\d\W]*([eE][-+]?\d+|[ap]m)?|-?\d+([.,]\d+\s*|\s+)\S{1,8}|.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d+.*",
    re.I,
)


@dataclass(frozen=True)
class Column:
    """A category takes one indicator for each value, and one more for any value not seen in training."""

    name: Hashable = None
    kind: str = "number"
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) + 1


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]

    @classmethod
    def parse(cls, table: Any, what: str = "X") -> tuple["Layout", Tensor]:
        """A table's layout, and its rows as numbers."""
        if not _is_frame(table) and not _is_temporal(table):
            matrix = as_matrix(table, what)
            return cls((Column(),) * matrix.shape[1]), matrix
        frame = _as_frame(table, what)
        names = list(frame.columns) if _is_frame(table) else [None] * frame.shape[1]
        layout = cls(tuple(describe_column(name, frame.iloc[:, i], what) for i, name in enumerate(names)))
        return layout, layout.read(frame, what, "the model")

    @functools.cached_property
    def sources(self) -> list[int]:
        """For each column of numbers, the table's column that it comes from."""
        return [index for index, column in enumerate(self.columns) for _ in range(column.width)]

    @property
    def count(self) -> int:
        return len(self.sources)

    @functools.cached_property
    def names(self) -> tuple[Hashable, ...] | None:
        names = tuple(column.name for column in self.columns)
        return names if any(name is not None for name in names) else None

    @functools.cached_property
    def plain(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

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

    def read(self, table: Any, what: str, owner: str, known_only: bool = False) -> Tensor:
        """Rows with these columns, matched by name where both sides have names. A tensor is taken as encoded."""
        if self.names is not None and _is_frame(table) and tuple(table.columns) != self.names:
            if missing := [name for name in self.names if name not in table.columns]:
                raise InputError(f"{what} lacks the columns {missing}; it has {list(table.columns)}")
            table = table[list(self.names)]
        if self.plain or isinstance(table, Tensor):
            matrix = as_matrix(table, what)
            self._require_width(matrix.shape[1], self.count, table, what, owner)
            return matrix
        frame = _as_frame(table, what)
        self._require_width(frame.shape[1], len(self.columns), table, what, owner)
        pieces = [_encode(c, frame.iloc[:, i], what, known_only) for i, c in enumerate(self.columns)]
        return torch.cat(pieces, 1)

    @staticmethod
    def _require_width(found: int, expected: int, table: Any, what: str, owner: str) -> None:
        if found != expected:
            hint = ". Reshape your data with reshape(1, -1) if it is one row" if found == 1 else ""
            raise InputError(
                f"{what} has {found} features, but {owner} is expecting {expected} features as input: "
                f"the number of columns must match{hint}"
            )


def _is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def _is_temporal(table: Any) -> bool:
    return getattr(getattr(table, "dtype", None), "kind", "") in ("m", "M")


def _as_frame(table: Any, what: str) -> Any:
    import pandas as pd

    if _is_frame(table) and not isinstance(table, pd.DataFrame):
        table = {name: np.asarray(table[name]) for name in table.columns}
    frame = pd.DataFrame(table)
    if frame.columns.has_duplicates:
        raise InputError(f"{what} has more than one column named {frame.columns[frame.columns.duplicated()][0]!r}")
    return frame


def describe_column(name: Hashable, series: Any, what: str) -> Column:
    import pandas as pd

    if _is_temporal(series):
        return Column(name, "date" if series.dtype.kind == "M" else "duration")
    present = series.dropna()
    if not isinstance(series.dtype, pd.CategoricalDtype):
        # A column that is mostly numbers or dates is one, and its other cells are reported when it is read.
        if (
            series.dtype.kind in "biufc"
            or not len(present)
            or pd.to_numeric(present, errors="coerce").notna().mean() >= 0.5
        ):
            return Column(name)
        if _dates(present).notna().mean() >= 0.5:
            return Column(name, "date")
        if (quantities := present.astype(str).str.fullmatch(_QUANTITY)).mean() >= 0.5:
            raise InputError(
                f"{what} has {present[quantities].iloc[0]!r} in column {name!r}, which is neither a plain number "
                "(1234.5) nor a date (2020-12-31). Convert the column, or give it the dtype 'category'"
            )
    categories = tuple(sorted(set(present.astype(str))))
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} of {what} has {len(categories):,} distinct values, and a category may have at most "
            f"{MAX_CATEGORIES:,}. Drop it if it is an identifier"
        )
    if isinstance(series.dtype, pd.CategoricalDtype):  # A kernel that asks for codes gets them in its own order.
        categories = tuple(present.sort_values().astype(str).unique())
    return Column(name, "category", categories)


def _dates(series: Any) -> Any:
    import pandas as pd

    text = series if _is_temporal(series) else series.astype(str)
    return pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")


def _encode(column: Column, series: Any, what: str, known_only: bool) -> Tensor:
    import pandas as pd

    bad = series.isna().to_numpy()
    if column.kind == "number":
        return as_matrix(series.to_frame(column.name), f"Column {column.name!r} of {what}")
    if column.kind == "category":
        codes = pd.Index(column.categories).get_indexer(series.astype(str))
        if not bad.any() and (codes < 0).any():
            message = f"Column {column.name!r} of {what} has {series[codes < 0].iloc[0]!r}, which training did not"
            if known_only:
                raise InputError(f"{message}. Fit again to add a category")
            warn(f"{message}, so it is treated as a new category")
        numbers = np.eye(column.width)[codes]
    elif series.dtype.kind in "biuf" or (column.kind == "duration") != (series.dtype.kind == "m"):
        raise InputTypeError(f"Column {column.name or 0!r} of {what} must hold {column.kind}s, as it did in training")
    else:
        elapsed = (
            series if column.kind == "duration" else _dates(series) - pd.Timestamp("1970-01-01", tz="UTC").as_unit("s")
        )
        numbers = (elapsed / pd.Timedelta(days=1).as_unit("s")).to_numpy(float, copy=True)[:, None]
        bad = np.isnan(numbers[:, 0])
    if bad.any():
        row = int(bad.argmax())
        expected = "a date such as 2020-12-31" if column.kind == "date" else f"a {column.kind}"
        raise InputError(f"{what} has {series.iloc[row]!r} in row {row}, column {column.name!r}, not {expected}")
    return torch.from_numpy(numbers)
