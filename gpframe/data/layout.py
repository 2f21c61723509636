"""The columns of a table, and how dates, categories and sequences among them become numbers."""

import datetime
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data import ragged, sequences
from gpframe.data.inputs import as_matrix
from gpframe.errors import InputError, InputTypeError, unknown, warn

# More distinct values than this make an identifier, not a category.
MAX_CATEGORIES = 1000
# Queries become indicators about this many numbers at a time, which is 64 MiB.
_CHUNK_NUMBERS = 2**23
#: The fields of a column that hold sequences. A model file has them as tensors, and not in its header.
OWNED = ("entries", "added")
# Text such as 1,5 or 12 kg or CHF 9.50 or 3/4/2020 or 4 Mar 2020 or 2020-W05, which would make poor categories.
QUANTITY = re.compile(
    r"[\s\-−+$€£(<>]*\d[\d\W]*([eE][-+]?\d+|[ap]m)?|-?\d+([.,]\d+\s*|\s+)\S{1,8}|\d{4}-?[wm]\d+"
    r"|-?([a-z]{0,2}[$¥₹]\s*\d[\d,.]*|[a-z]{2,3}\.?\s\d[\d,.']*[.,]\d\d+)"
    r"|.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d+.*",
    re.I,
)
# One end of a band, such as 25 or $10,000 or 5 km.
_END = r"-?[$€£]?\d[\d,.]*\s*[a-z%$€£]*"
# A range that names a category, such as <25 or 25-34 or 65+ or (0, 10], but not 12-2020, 1e-5 or (1,500).
_BAND = re.compile(
    r"(?!\d\d?-\d{4}$|.*[\d.]e-\d|\(\S*\)$)"
    rf"([<>≤≥]=?\s*{_END}|{_END}\s*(-|–|to)\s*{_END}|{_END}\+\s*[a-z]*|[\[(]{_END},\s*{_END}[\])])",
    re.I,
)
# The end of an ISO 8601 time that gives its zone, such as 09:30Z or 09:30-05:00.
_ZONE = re.compile(r"\d[T ]\d[\d:.]*\s*(?:Z|[-+]\d[\d:]*)\s*$")
# A quarter of a calendar year, such as 2020Q1 or Q1 2020.
_QUARTER = re.compile(r"^(?:(\d{4})[- ]?Q([1-4])|Q([1-4])[- ]?(\d{4}))$", re.I)


@dataclass(frozen=True)
class Column:
    """A category takes one indicator for each value, and one more for any value not seen in training.

    A sequence takes one number, which is its key.
    """

    name: Hashable = None
    kind: str = "number"
    categories: tuple[str, ...] = ()
    #: Whether dates came with a time zone. None for other kinds, and where a model file does not record it.
    zoned: bool | None = None
    #: If not zero, one more number follows the column's own. It has this value where the cell is missing, and else 0.
    flag: float = 0.0
    #: The dates' time zone, as pandas reads it: a name such as Europe/Paris, or an offset such as UTC+01:00.
    zone: str | None = field(default=None, compare=False)
    #: If the dates came as periods, their frequency, such as Q-DEC.
    period: str | None = field(default=None, compare=False)
    #: For sequences that are arrays, their number of channels.
    channels: int = 0
    #: The sequences of the fit, and those that updates have added. They last as long as this column does.
    entries: frozenset[sequences.Entry] = field(default=frozenset(), compare=False, repr=False)
    added: frozenset[sequences.Entry] = field(default=frozenset(), compare=False, repr=False)

    @property
    def is_ordered(self) -> bool:
        """Whether its values lie along an axis, as numbers and dates do."""
        return self.kind not in ("category", "sequence")

    @property
    def width(self) -> int:
        return len(self.categories) + 1 + bool(self.flag)


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]

    @classmethod
    def parse(cls, table: Any, what: str = "X", allow_nan: bool = False) -> tuple["Layout", Tensor]:
        """A table's layout, and its rows as numbers. With ``allow_nan``, a missing cell's numbers are all NaN."""
        table = ragged.as_series(table, what) if ragged.holds_sequences(table) else _as_pandas(table)
        if not _is_frame(table) and not _is_coded_column(table):
            matrix = as_matrix(table, what, allow_nan=allow_nan)
            return cls((Column(),) * matrix.shape[1]), matrix
        frame = _as_frame(table, what)
        names = list(frame.columns) if _is_frame(table) else [None] * frame.shape[1]
        layout = cls(tuple(describe_column(name, frame.iloc[:, i], what) for i, name in enumerate(names)))
        matrix = layout.read(frame, what, "the model", allow_nan=allow_nan)
        return layout.including(matrix, "entries"), matrix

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
            return len(rows), iter([(slice(None), rows)])
        count, take = self.unflagged._reader(table, what, owner, False, True)
        spans = list(linalg.spans(count, max(_CHUNK_NUMBERS // self.count, 1))) or [slice(None)]
        return count, ((span, self.with_flags(take(span)) if self.flags else take(span)) for span in spans)

    def _reader(
        self, table: Any, what: str, owner: str, known_only: bool, allow_nan: bool
    ) -> tuple[int, Callable[[slice], Tensor]]:
        """The number of rows, and a function that gives any span of them as numbers."""
        one_column = self.keys and self.count == 1 and ragged.is_one_column(table)
        table = ragged.as_series(table, what) if one_column else _as_pandas(table)
        if self.names is not None and _is_frame(table) and tuple(table.columns) != self.names:
            if missing := [name for name in self.names if name not in table.columns]:
                raise InputError(f"{what} lacks the columns {missing}; it has {list(table.columns)}")
            table = table[list(self.names)]
        if self.plain or isinstance(table, Tensor):
            matrix = as_matrix(table, what, allow_nan=allow_nan)
            self._require_width(matrix.shape[1], self.count, table, what, owner)
            matrix = matrix if self.plain else self.owning(self._with_whole_cells_missing(matrix))
            return len(matrix), lambda span: matrix if span == slice(None) else matrix[span]
        frame = _as_frame(table, what)
        self._require_width(frame.shape[1], len(self.columns), table, what, owner)
        pieces = [_encode(c, frame.iloc[:, i], what, known_only, allow_nan) for i, c in enumerate(self.columns)]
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
    table = ragged.as_series(table, what) if ragged.is_one_column(table) else _as_pandas(table)
    if isinstance(table, Tensor) or not (isinstance(table, list | tuple | np.ndarray) or hasattr(table, "dtypes")):
        return table
    frame = _as_frame(table, what).copy(deep=False)
    names = list(frame.columns) if _is_frame(table) else [None] * frame.shape[1]
    for index in chosen(names):
        cells = frame.iloc[:, index].astype(object)
        if any(isinstance(cell, str) or ragged.is_ragged_cell(cell) for cell in cells):
            frame.isetitem(index, ragged.read(cells, _column_of(names[index], what)))
    return frame.iloc[:, 0] if frame.shape[1] == 1 and not _is_frame(table) else frame


def _column_of(name: Hashable, what: str) -> str:
    return what if name is None else f"Column {name!r} of {what}"


def _is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def _is_temporal(table: Any) -> bool:
    return getattr(getattr(table, "dtype", None), "kind", "") in ("m", "M")


def _is_coded_column(table: Any) -> bool:
    """Whether it is a lone column of dates, durations, categories or text. A numpy array's text is numbers."""
    return _is_temporal(table) or (hasattr(table, "isna") and table.dtype.kind not in "biufc")


def _as_pandas(table: Any) -> Any:
    """An Arrow or polars table as pandas, with its categories and time zones. Anything else stays as it is."""
    library = type(table).__module__.partition(".")[0]
    if library not in ("pyarrow", "polars") or not hasattr(table, "to_pandas"):
        return table
    if library == "pyarrow":
        return table.to_pandas()
    import pandas as pd

    # polars' own to_pandas needs pyarrow, which its users may not have.
    if _is_frame(table):
        return pd.DataFrame({name: _as_pandas(table[name]) for name in table.columns})
    series = pd.Series(table.to_numpy())
    if getattr(table.dtype, "time_zone", None):
        return series.dt.tz_localize("UTC").dt.tz_convert(table.dtype.time_zone)
    return series.astype("category") if type(table.dtype).__name__ in ("Categorical", "Enum") else series


def _as_frame(table: Any, what: str) -> Any:
    import pandas as pd

    if _is_frame(table) and not isinstance(table, pd.DataFrame):
        table = {name: np.asarray(table[name]) for name in table.columns}
    frame = pd.DataFrame(table)
    if frame.columns.has_duplicates:
        raise InputError(f"{what} has more than one column named {frame.columns[frame.columns.duplicated()][0]!r}")
    return frame


def _with_usual_dtype(series: Any) -> Any:
    """Arrow's types become pandas' own, and a period becomes the date on which it starts."""
    import pandas as pd

    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.array.__arrow_array__().to_pandas()
    series = series.infer_objects()
    return series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series


def holds_bands(text: Any) -> bool:
    """Whether most distinct values are ranges. A few, such as <0.5 among measurements, make no category."""
    distinct = text.unique()
    return 2 * sum(_BAND.fullmatch(value.strip()) is not None for value in distinct) >= len(distinct)


def describe_column(name: Hashable, series: Any, what: str) -> Column:
    import pandas as pd

    given, series = series.infer_objects(), _with_usual_dtype(series)
    if series.dtype == object and any(map(ragged.is_ragged_cell, series.dropna().iloc[:1])):
        return Column(name, "sequence", channels=ragged.read(series.iloc[:1], _column_of(name, what))[0].channels)
    if series.dtype.kind == "m":
        return Column(name, "duration")
    present = series.dropna()
    if series.dtype.kind == "M":
        period = given.array.freqstr if isinstance(given.dtype, pd.PeriodDtype) else None
        return Column(name, "date", zoned=series.dt.tz is not None, zone=zone_of(present), period=period)
    if not isinstance(series.dtype, pd.CategoricalDtype):
        if series.dtype.kind in "biufc" or not len(present):
            return Column(name)
        # A column that is mostly numbers or dates is one, and its other cells are reported when it is read.
        text = present.astype(str).astype(object)
        numeric = pd.to_numeric(present.astype(object), errors="coerce").notna().mean() >= 0.5
        if not numeric and iso_dates(text).notna().mean() >= 0.5:
            zoned = bool(has_zone(text).mean() >= 0.5)
            return Column(name, "date", zoned=zoned, zone=zone_of(present) if zoned else None)
        if not holds_bands(text):
            if numeric:
                return Column(name)
            if (quantities := text.str.fullmatch(QUANTITY)).mean() >= 0.5:
                raise InputError(
                    f"{what} has {text[quantities].iloc[0]!r} in column {name!r}, which is neither a plain number "
                    "(1234.5) nor a date (2020-12-31). Convert the column, or give it the dtype 'category'"
                )
    categories = tuple(sorted(set(present.astype(str))))
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} of {what} has {len(categories):,} distinct values, and a category may have at most "
            f"{MAX_CATEGORIES:,}. Drop it if it is an identifier. If it holds sequences, give it a sequence kernel"
        )
    if isinstance(series.dtype, pd.CategoricalDtype):  # A kernel that asks for codes gets them in its own order.
        categories = tuple(present.sort_values().astype(str).unique())
    return Column(name, "category", categories)


def iso_dates(series: Any) -> Any:
    """Dates, ISO 8601 text and quarters, in UTC. A time without a zone keeps its clock time. The rest is NaT."""
    import pandas as pd

    if not _is_temporal(series):
        series = series.astype(str).astype(object).str.replace(_QUARTER, _first_month, regex=True)
        # pandas would read the words "now" and "today" as dates.
        series = series.where(series.str.match(r"\s*\d", na=False))
    return pd.to_datetime(series, format="ISO8601", utc=True, errors="coerce")


def _first_month(quarter: re.Match) -> str:
    return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2:02}-01"


def has_zone(series: Any) -> np.ndarray:
    """For each date or ISO 8601 text, whether it gives its time zone."""
    if _is_temporal(series):
        return np.full(len(series), series.dt.tz is not None)
    return np.array([_ZONE.search(str(cell)) is not None for cell in series], dtype=bool)


def zone_of(series: Any) -> str | None:
    """The name of the time zone of dates or ISO 8601 text. For a zone without a name, the latest date's offset."""
    import pandas as pd

    if _is_temporal(series) and series.dt.tz is None:
        return None
    dates = series if _is_temporal(series) else iso_dates(series)
    if dates.isna().all() or (zone := (latest := pd.Timestamp(series.iloc[dates.argmax()])).tz) is None:
        return None
    # zoneinfo calls the name key, and pytz calls it zone. dateutil keeps only the path of the zone's file.
    path = getattr(zone, "_filename", "").partition("zoneinfo/")[2]
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or path
    return name or str(datetime.timezone(latest.utcoffset()))


def _require_same_zoning(column: Column, series: Any, what: str) -> None:
    """A clock time names no instant, so it cannot be compared with a time that has a zone."""
    if column.zoned is not None and (odd := (has_zone(series) != column.zoned) & series.notna().to_numpy()).any():
        found, usual = ("no", "one") if column.zoned else ("a", "none")
        raise InputError(
            f"Column {column.name or 0!r} of {what} has {found} time zone in row {odd.argmax()} "
            f"({series.iloc[odd.argmax()]}), but the training dates have {usual}. Give all the dates a zone or none, "
            "as with .dt.tz_localize"
        )


def _category_codes(categories: Sequence[str], series: Any) -> np.ndarray:
    """Each cell's place among the categories, or -1. A whole number matches whether it is spelt 1, 1.0 or 01."""
    import pandas as pd

    def plain(label: str) -> str:
        return re.sub(r"^(-?)0*(\d+)(\.0+)?$", r"\1\2", {"False": "0", "True": "1"}.get(label, label))

    # Where the categories themselves differ only in that spelling, it has to be exact.
    spellings = Counter(map(plain, categories))
    places = {plain(label): place for place, label in enumerate(categories) if spellings[plain(label)] == 1}
    places |= {label: place for place, label in enumerate(categories)}
    cells, labels = pd.factorize(series.astype(str), use_na_sentinel=False)
    return np.array([places.get(label, places.get(plain(str(label)), -1)) for label in labels], dtype=int)[cells]


def _encode(column: Column, series: Any, what: str, known_only: bool, allow_nan: bool) -> Tensor:
    import pandas as pd

    series = _with_usual_dtype(series)
    if column.kind == "sequence":
        entries = ragged.read(series, _column_of(column.name, what), column.channels)
        return ragged.owning(torch.from_numpy(np.array([entry.key for entry in entries])[:, None]), entries)
    bad = missing = series.isna().to_numpy()
    if allow_nan and len(missing) and missing.all():  # Such a column may come with any dtype.
        return torch.full((len(series), 1), math.nan, dtype=torch.float64)
    if column.kind == "number":
        return as_matrix(series.to_frame(column.name), f"Column {column.name!r} of {what}", allow_nan=allow_nan)
    if column.kind == "category":
        codes = _category_codes(column.categories, series)
        if (allow_nan or not missing.any()) and (new := (codes < 0) & ~missing).any():
            message = f"Column {column.name!r} of {what} has {series[new].iloc[0]!r}, which training did not"
            if known_only:
                raise InputError(f"{message}. Fit again to add a category")
            warn(f"{message}, so it is treated as a new category")
        numbers = (codes[:, None] % column.width).astype(float)
        numbers[missing] = np.nan
    elif series.dtype.kind in "biuf" or (column.kind == "duration") != (series.dtype.kind == "m"):
        raise InputTypeError(f"Column {column.name or 0!r} of {what} must hold {column.kind}s, as it did in training")
    else:
        epoch = pd.Timestamp("1970-01-01", tz="UTC").as_unit("s")
        elapsed = series if column.kind == "duration" else iso_dates(series) - epoch
        numbers = (elapsed / pd.Timedelta(days=1).as_unit("s")).to_numpy(float, copy=True)[:, None]
        bad = np.isnan(numbers[:, 0])
    if (bad := bad & ~missing if allow_nan else bad).any():
        row = int(bad.argmax())
        expected = "a date such as 2020-12-31" if column.kind == "date" else f"a {column.kind}"
        raise InputError(f"{what} has {series.iloc[row]!r} in row {row}, column {column.name!r}, not {expected}")
    _require_same_zoning(column, series, what)
    return torch.from_numpy(numbers)
