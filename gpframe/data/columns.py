"""What kind of values one column holds, and how dates, categories and sequences become numbers."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data import ragged, sequences
from gpframe.data.frames import is_temporal, with_usual_dtype
from gpframe.data.inputs import as_matrix
from gpframe.errors import InputError, InputTypeError, warn

# More distinct values than this make an identifier, not a category.
MAX_CATEGORIES = 1000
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


def column_of(name: Hashable, what: str) -> str:
    return what if name is None else f"Column {name!r} of {what}"


def holds_bands(text: Any) -> bool:
    """Whether most distinct values are ranges. A few, such as <0.5 among measurements, make no category."""
    distinct = text.unique()
    return 2 * sum(_BAND.fullmatch(value.strip()) is not None for value in distinct) >= len(distinct)


def describe_column(name: Hashable, series: Any, what: str) -> Column:
    import pandas as pd

    given, series = series.infer_objects(), with_usual_dtype(series)
    if series.dtype == object and any(map(ragged.is_ragged_cell, series.dropna().iloc[:1])):
        return Column(name, "sequence", channels=ragged.read(series.iloc[:1], column_of(name, what))[0].channels)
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

    if not is_temporal(series):
        series = series.astype(str).astype(object).str.replace(_QUARTER, _first_month, regex=True)
        # pandas would read the words "now" and "today" as dates.
        series = series.where(series.str.match(r"\s*\d", na=False))
    return pd.to_datetime(series, format="ISO8601", utc=True, errors="coerce")


def _first_month(quarter: re.Match) -> str:
    return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2:02}-01"


def has_zone(series: Any) -> np.ndarray:
    """For each date or ISO 8601 text, whether it gives its time zone."""
    if is_temporal(series):
        return np.full(len(series), series.dt.tz is not None)
    return np.array([_ZONE.search(str(cell)) is not None for cell in series], dtype=bool)


def zone_of(series: Any) -> str | None:
    """The name of the time zone of dates or ISO 8601 text. For a zone without a name, the latest date's offset."""
    import pandas as pd

    if is_temporal(series) and series.dt.tz is None:
        return None
    dates = series if is_temporal(series) else iso_dates(series)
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


def encode(column: Column, series: Any, what: str, known_only: bool, allow_nan: bool) -> Tensor:
    import pandas as pd

    if column.kind == "number" and isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return as_matrix(series.to_numpy(), f"Column {column.name!r} of {what}", allow_nan=allow_nan)
    series = with_usual_dtype(series)
    if column.kind == "sequence":
        entries = ragged.read(series, column_of(column.name, what), column.channels)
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
