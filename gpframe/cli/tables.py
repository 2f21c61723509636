"""A CSV file's columns as values. A cell that could be misread stops the command, with its line and the fix."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from gpframe.cli import cells, spelling
from gpframe.data.columns import QUANTITY, describe_column, has_zone, holds_bands, zone_of
from gpframe.errors import InputError, unknown

# What spreadsheets call a row that adds up the others.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.I)


@dataclass
class Style:
    """How a file was spelt. A model keeps its training file's style, to settle what a later file leaves open."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    #: By column, the format of its dates.
    date_formats: dict[str, str] = field(default_factory=dict)
    #: By column, the currency or percent sign of its numbers.
    units: dict[str, str] = field(default_factory=dict)
    #: The column that held the counts' exposure.
    exposure: str | None = None


def _stated_decimal(args: argparse.Namespace) -> str | None:
    return args.decimal or spelling.OTHER_MARK.get(args.thousands)


@dataclass(frozen=True)
class Table:
    """Cells as trimmed text, indexed by their line in the file."""

    cells: pd.DataFrame
    #: Which cells are empty only because their line has too few separators.
    cut_off: pd.DataFrame
    args: argparse.Namespace
    #: This file's style, which fills in as columns are read.
    style: Style
    #: The training file's style, when predicting.
    trained: Style | None

    @classmethod
    def read(cls, args: argparse.Namespace, names: Sequence[str], trained: Style | None = None) -> "Table":
        """The header is the row that holds ``names``. Without any, the file need not have a header."""
        if args.decimal and args.decimal == args.thousands:
            raise InputError("--decimal and --thousands must be different marks")
        if args.skip_rows < 0:
            raise InputError(f"--skip-rows cannot be negative; got {args.skip_rows}")
        decimal, earlier = _stated_decimal(args), trained or Style()
        # UTF-8 goes first, because other text is hardly ever valid UTF-8, whereas most bytes are valid cp1252.
        encodings = [args.encoding] if args.encoding else ["UTF-8", *filter(None, [earlier.encoding])]
        lines = cells.read_lines(args.data, encodings)
        rest = lines[args.skip_rows :]
        # A file of one column shows no separator and takes the first, which must not split its numbers.
        separators = ";,\t|" if (decimal or earlier.decimal) == "," and len(names) <= 1 else ",;\t|"
        if names:
            (above, separator), has_header = cells.find_header(rest, names, separators), True
        else:
            above, separator, has_header = cells.find_values(args.data, rest, separators[0])
        found = cells.read(args.data, lines, args.skip_rows + above, separator, has_header)
        if any(line.strip(",;|\t\r\n ") for line in rest[:above]):
            cells.note(f"The header is on line {args.skip_rows + above + 1}, so the lines above it are left out")
        if not has_header:
            cells.note(f"{args.data} has no header, so its first line is a row")
        return cls(found.fillna(""), found.isna(), args, Style(args.encoding, separator, decimal), trained)

    def take(self, rows: pd.Series) -> "Table":
        """The rows where this is true. They share the whole table's style."""
        return replace(self, cells=self.cells[rows], cut_off=self.cut_off[rows])

    def is_blank(self, name: str) -> pd.Series:
        return self._missing(self.cells[self.find(name)], None, ())

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name, in any letter case."""
        names = list(self.cells.columns)
        matches = [name] if name in names else [own for own in names if own.casefold() == name.strip().casefold()]
        if len(matches) != 1:
            raise InputError(f"{self.args.data}: {unknown('column', name, names)}")
        return matches[0]

    def row_labels(self) -> list[str]:
        """The columns without a name that hold row numbers, identifiers or a few remarks, and so are not inputs."""

        def labels_rows(text: pd.Series) -> bool:
            if text.eq("").any() or text.str.isdecimal().all():
                return True
            if not text.is_unique or spelling.mostly_numbers(text) or text.str.fullmatch(QUANTITY).all():
                return False
            return not self._date_readings("", text)

        return [name for name, text in self.cells.items() if re.fullmatch(r"Unnamed: \d+", name) and labels_rows(text)]

    def refuse_totals(self) -> None:
        """A last row of totals would pass for a row of a category of its own."""
        for _, text in self.cells.items():
            if _TOTAL.fullmatch(text.iloc[-1]) and not (same := text.eq(text.iloc[-1])).iloc[:-1].any():
                raise self._error(text, same, "marks a row of totals. Delete the row, or rename the cell")

    def column(self, name: str, kind: str) -> pd.Series:
        """A column that must have a value in every row, such as the target."""
        text = self.cells[self.find(name)]
        self._require(text, self._missing(text, kind, ()), "is missing. Fill it in, or drop the row")
        return self._values(name, text, kind)

    def output(self, name: str) -> pd.Series:
        """One of several targets, which is blank where it was not measured."""
        if (values := self.input_column(name, "number")).isna().all():
            raise InputError(f"{self.args.data}: column {name!r} is blank in every row, so there is nothing to fit")
        return values

    def exposure(self, name: str) -> pd.Series:
        values, self.style.exposure = self.column(name, "number"), self.find(name)
        self._require(
            self.cells[self.find(name)], values <= 0, "is not a positive exposure. Correct it, or drop the row"
        )
        return values

    def input_column(self, name: str, kind: str | None = None, known: Sequence[str] = ()) -> pd.Series:
        """A column of X, with NaN or NaT in its missing cells."""
        text = self.cells[self.find(name)]
        if kind == "sequence":
            return self.column(name, kind)
        if not (missing := self._missing(text, kind, known)).any():
            return self._values(name, text, kind, known)
        problem = "is beyond the end of the line. Give the line as many separators as the header has"
        self._require(text, self.cut_off[text.name], problem)
        if missing.all():
            return pd.Series(np.nan, text.index)
        values = self._values(name, text[~missing], kind, known)
        if kind is None and values.dtype == "category" and (spelt := text[missing & text.ne("")]).size:
            cells.note(f"In column {name!r}, {spelt.iloc[0]!r} is read as missing. --categories makes it a category")
        return values.reindex(text.index)

    def _missing(self, text: pd.Series, kind: str | None, known: Sequence[str]) -> pd.Series:
        """NA may name a category, such as Namibia. It does if the column was declared one, or did in training."""
        if kind == "sequence" or (kind == "category" and self.trained is None):
            return text.eq("")
        return text.str.lower().isin(cells.MISSING - {category.lower() for category in known if category})

    def _values(self, name: str, text: pd.Series, kind: str | None, known: Sequence[str] = ()) -> pd.Series:
        """As numbers, dates or categories: the given kind, or the one that most cells suggest."""
        if kind == "sequence":
            return text
        if kind == "category":
            return spelling.one_spelling(name, text, known).astype("category")
        numeric = kind == "number" or (kind is None and spelling.mostly_numbers(text))
        if numeric and kind is None and "%m" in (self.args.date_format or ""):
            # Only --date-format makes dates of numbers such as 20201231.
            numeric = spelling.dates(text, self.args.date_format).isna().any()
        readings = {} if numeric else self._date_readings(name, text)
        if readings or kind == "date":
            return self._dates(name, text, readings)
        if kind is None and not spelling.all_plain(text) and holds_bands(text):
            return self._values(name, text, "category")
        if numeric:
            return self._numbers(name, text)
        try:
            describe_column(name, text, self.args.data)
        except InputError as error:
            cause, quantity, _ = str(error).partition(". Convert")
            fix = ". Remove any unit, give the dates' --date-format, or list the column in --categories"
            raise InputError(cause + fix if quantity else cause) from None
        return self._values(name, text, "category")

    def _numbers(self, name: str, text: pd.Series) -> pd.Series:
        if all(cell.lower() in ("true", "false") for cell in text):
            return text.str.lower().eq("true").astype(float)
        decimal = self._decimal(text)
        values, units = spelling.numbers(text, decimal)
        problem = f"is not a finite number such as 1234{decimal}5. Correct it, or check --decimal and --thousands"
        self._require(text, ~np.isfinite(values), problem)
        # An amount may leave its currency out, but a bare 8 among percentages could mean 8% or 800%.
        unit = str(next(iter(units[units != ""]), ""))
        if self.trained is not None:
            before = self.trained.units.get(name, "")
            unit = before or unit.strip("%")
        problem = f"has another unit than {'this column in training' if self.trained else 'other cells'}"
        allowed = ["%"] if unit == "%" else [unit, ""]
        self._require(text, ~np.isin(units, allowed), f"{problem} ({unit or 'none'}). Write them all alike")
        self.style.units[name] = unit
        return pd.Series(values, text.index)

    def _decimal(self, text: pd.Series) -> str:
        """The mark that an option states, or else that the column, the rest of the file or the training file shows."""
        if stated := _stated_decimal(self.args):
            return stated
        if proven := spelling.proven_decimal(text):
            self.style.decimal = self.style.decimal or proven
            return proven
        if not (doubtful := text.map(spelling.has_two_readings)).any():
            return "."
        example = text[doubtful].iloc[0]
        mark = "." if "." in example else ","
        others = (other[~self._missing(other, None, ())] for _, other in self.cells.items())
        shown = {spelling.proven_decimal(other) for other in others if spelling.mostly_numbers(other)}
        shown.discard(None)
        # Other columns' decimal marks do not vouch for 980, 1.000, 3.110, which no program writes as decimals.
        if shown == {spelling.OTHER_MARK[mark]} or (shown == {mark} and doubtful.all()):
            decimal = str(shown.pop())
        elif self.trained and self.trained.decimal and shown <= {self.trained.decimal} and self._separated_as_before():
            decimal = self.trained.decimal
        elif mark == "." and self.style.separator == "," and "," not in shown:
            decimal = "."
        else:
            small, large = (spelling.number(example, way)[0] for way in (mark, spelling.OTHER_MARK[mark]))
            problem = (
                f"is ambiguous. Pass --thousands {mark} if it is {large:g}, or --decimal {mark} if it is {small:g}"
            )
            raise self._error(text, doubtful, problem)
        self.style.decimal = self.style.decimal or decimal
        return decimal

    def _separated_as_before(self) -> bool:
        """Another separator is a sign of another program or country, and so perhaps of another decimal mark."""
        return self.cells.shape[1] == 1 or (self.trained is not None and self.trained.separator == self.style.separator)

    def _date_readings(self, name: str, text: pd.Series) -> dict[str, pd.Series]:
        """The dates under each of the formats that read the most cells, provided that they read half."""
        earlier = self.trained.date_formats.get(name) if self.trained else None
        readings = {}
        for known in filter(None, [self.args.date_format, earlier, "ISO8601"]):
            readings[known] = spelling.dates(text, known)
            if readings[known].notna().all():
                return {known: readings[known]}
        if not self.args.date_format:
            readings |= {guess: spelling.dates(text, guess) for guess in spelling.date_formats(text)}
        shares = {key: dates.notna().mean() for key, dates in readings.items()}
        return {key: dates for key, dates in readings.items() if shares[key] >= max(0.5, *shares.values())}

    def _dates(self, name: str, text: pd.Series, readings: dict[str, pd.Series]) -> pd.Series:
        chosen, dates = next(iter(readings.items()), ("", pd.Series(pd.NaT, text.index)))
        problem = "is not a date, or is spelt unlike the others. Correct it, or give its spelling with --date-format"
        self._require(text, dates.isna(), problem)
        for rival, others in readings.items():
            problem = f"is ambiguous. Pass --date-format {chosen!r} or --date-format {rival!r}"
            self._require(text, others != dates, problem)
        if chosen == "ISO8601" and dates.dt.tz is not None:
            self._require(text, ~has_zone(text), "has no time zone, but other cells have. Give all a zone or none")
            dates = dates.dt.tz_convert(zone_of(text))
        self.style.date_formats[name] = chosen
        return dates

    def _require(self, text: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> None:
        if bad.any():
            raise self._error(text, bad, problem)

    def _error(self, text: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> InputError:
        line = text.index[bad.argmax()]
        return InputError(f"{self.args.data}, line {line}, column {text.name!r}: {text[line]!r} {problem}")
