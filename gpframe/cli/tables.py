"""CSV files in and out. A cell that could be misread stops the command, with its line and the fix."""

import argparse
import csv
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpframe.errors import InputError, unknown, warn
from gpframe.layout import Column, describe_column

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Table:
    """Cells as trimmed text, indexed by their line in the file."""

    cells: pd.DataFrame
    args: argparse.Namespace

    @classmethod
    def read(cls, args: argparse.Namespace) -> "Table":
        try:
            with open(args.data, encoding=args.encoding, newline="") as file:
                lines = file.readlines()[args.skip_rows :]
            header = next((line for line in lines if line.strip(",;|\t\r\n ")), "")
            reader = csv.reader(lines, delimiter=max(",;\t|", key=header.count), skipinitialspace=True, strict=True)
            numbered = [(args.skip_rows + reader.line_num, row) for row in reader]
        except UnicodeError:
            raise InputError(
                f"{args.data} is not {args.encoding.removesuffix('-sig')} text. "
                "Name its encoding, as in --encoding cp1252 or --encoding utf-16"
            ) from None
        except csv.Error as error:
            raise InputError(f"{args.data}, line {args.skip_rows + reader.line_num}: {error}") from None
        rows = {line: row for line, row in numbered if any(map(str.strip, row))}
        if len(rows) < 2:
            raise InputError(f"{args.data} needs a header and at least one row below it")
        first = next(iter(rows))
        names = [name.strip() for name in rows.pop(first)]
        for line, row in rows.items():
            if any(map(str.strip, row[len(names) :])):
                raise InputError(
                    f"{args.data}, line {line} has {len(row)} cells, but the header on line {first} has {len(names)}: "
                    f"{names}. Skip any title with --skip-rows, and quote cells that hold the separator"
                )
        cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).reindex(columns=range(len(names)))
        cells = cells.fillna("").map(str.strip).set_axis(names, axis=1)
        # Spreadsheets leave empty columns, and pandas leaves its row numbers, without a name.
        cells = cells.loc[:, cells.columns != ""]
        if cells.columns.has_duplicates:
            raise InputError(
                f"{args.data} has more than one column named {cells.columns[cells.columns.duplicated()][0]!r}"
            )
        return cls(cells, args)

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name, in any letter case."""
        names = list(self.cells.columns)
        matches = [name] if name in names else [own for own in names if own.casefold() == name.strip().casefold()]
        if len(matches) != 1:
            error = unknown("column", name, names)
            raise InputError(f"{self.args.data}: {error}. If the header is further down, use --skip-rows")
        return matches[0]

    def column(self, name: str, kind: str | None = None, known: Sequence[str] = ()) -> pd.Series:
        """As numbers, dates or categories: the given kind, or the one that most cells suggest."""
        text, args = self.cells[self.find(name)], self.args
        self._require(
            name,
            text,
            text.str.lower().isin(_MISSING[:1] if kind == "category" else _MISSING),
            "is missing. Fill it in, or drop the row",
        )
        plain = text if args.decimal == "." else text.str.translate(str.maketrans(",.", ".,"))
        numbers = pd.to_numeric(plain, errors="coerce")
        dates = None
        if kind == "date" or (kind is None and numbers.notna().mean() < 0.5):
            dates = pd.to_datetime(text, format=args.date_format or "ISO8601", utc=True, errors="coerce")
        fix = "Use --decimal or --date-format, and remove units and thousands separators"
        if dates is not None and (kind == "date" or dates.notna().mean() >= 0.5):
            self._require(
                name,
                text,
                dates.isna(),
                "is not a date in the expected spelling. Give that with --date-format",
            )
            return dates
        if kind is None and numbers.notna().mean() < 0.5:
            try:
                kind = describe_column(name, text, args.data).kind
            except InputError as error:
                raise InputError(f"{str(error).partition('. Convert')[0]}. {fix}") from None
        if kind == "category":
            return _one_spelling(name, text, known).astype("category")
        self._require(name, text, ~np.isfinite(numbers), f"is not a finite number such as 1234{args.decimal}5. {fix}")
        return plain.astype(float)  # to_numeric is quick, but may be off in the last digit.

    def frame(self, columns: Sequence[Column]) -> pd.DataFrame:
        return pd.DataFrame(
            {column.name: self.column(str(column.name), column.kind, column.categories) for column in columns}
        )

    def _require(self, name: str, text: pd.Series, bad: pd.Series, problem: str) -> None:
        if bad.any():
            line = bad.idxmax()
            raise InputError(f"{self.args.data}, line {line}, column {name!r}: {text[line]!r} {problem}")


def _one_spelling(name: str, text: pd.Series, known: Sequence[str]) -> pd.Series:
    """Categories that differ only in case, Unicode form or a full stop take the known or commonest spelling."""
    spellings: dict[str, str] = {}
    meant = {}
    for value in [*known, *text.value_counts().index]:
        usual = spellings.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)
        meant[value] = value if value in known else usual
        if meant[value] != value:
            warn(f"In column {name!r}, {value!r} is read as {usual!r}. Rename it if it is another category")
    return text.map(meant)


def write(inputs: pd.DataFrame, results: pd.DataFrame) -> None:
    table = pd.concat([inputs.reset_index(drop=True), results], axis=1)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, table.columns))
    writer.writerows(map(_as_text, row) for row in table.itertuples(index=False))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. A leading apostrophe keeps it text."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) and cell[1:].strip("0123456789.,eE+-")
    return f"'{cell}" if risky or (isinstance(cell, str) and cell.startswith(("=", "@"))) else cell
