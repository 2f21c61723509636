"""CSV files as cells of text: finding the separator and the header, and writing."""

import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpframe.cli.spelling import is_number
from gpframe.data.columns import QUANTITY
from gpframe.errors import InputError

# The header is looked for among this many rows, so that a long file is not parsed once for each separator.
_HEADER_ROWS = 1000
#: What programs write in place of a missing value, in lower case.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})


def note(message: str) -> None:
    print(f"gpframe: note: {message}", file=sys.stderr)


def read_lines(path: str, encodings: Sequence[str]) -> list[str]:
    """The lines, in the first of these encodings that fits."""
    for encoding in encodings:
        try:
            with Path(path).open(encoding=encoding, newline="") as file:
                lines = file.readlines()
        except UnicodeError:
            continue
        except LookupError:
            raise InputError(f"Unknown encoding {encoding!r}. Try --encoding cp1252 or --encoding utf-16") from None
        return [line.removeprefix("\ufeff") for line in lines]
    raise InputError(
        f"{path} is not {encodings[0]} text. Name its encoding, as in --encoding cp1252 or --encoding utf-16"
    )


def _first_rows(lines: Sequence[str], separator: str) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, without their empty last cells, each with the number of lines above it."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, above = [], 0
    with contextlib.suppress(csv.Error):  # With the right separator, the full reading reports it.
        for row in itertools.islice(reader, _HEADER_ROWS):
            if any(cell.strip(",;|\t ") for cell in row):
                width = max(place for place, cell in enumerate(row, 1) if cell.strip())
                rows.append((above, [cell.strip() for cell in row[:width]]))
            above = reader.line_num
    return rows


def find_header(lines: Sequence[str], names: Sequence[str], separators: str) -> tuple[int, str]:
    """The number of lines above the row that holds these names, and the separator.

    A title may hold a name too, so the widest such row wins, and then the first. If no row holds any, the one
    with the most words is taken, so that the error can suggest the name that was meant.
    """
    wanted = {name.strip().casefold() for name in names}
    candidates = []
    for separator in separators:
        for (_, previous), (above, row) in itertools.pairwise([(0, []), *_first_rows(lines, separator)]):
            if len(previous) == len(row) and all(map(is_number, previous)):
                continue  # Amid rows of numbers, a cell that equals a name such as 0 is just a number.
            held = len(wanted & {cell.casefold() for cell in row})
            width = len(row) if held else sum(cell != "" and not is_number(cell) for cell in row)
            candidates.append(((held, width, -above), above, separator))
    return max(candidates, key=lambda candidate: candidate[0], default=(None, 0, separators[0]))[1:]


def find_values(path: str, lines: Sequence[str], default: str) -> tuple[int, str, bool]:
    """For a table that needs no header: the number of lines above it, the separator, and whether it has one."""
    last = next((line for line in reversed(lines) if line.strip()), "")
    separator = next((mark for mark in "\t;|" if mark in last), default)
    rows = _first_rows(lines, separator)

    def is_value(cell: str) -> bool:
        missing = cell != "" and cell.lower() in MISSING
        return bool(missing or is_number(cell) or re.match(r"\d", cell) or QUANTITY.fullmatch(cell))

    start = next((index for index, (_, row) in enumerate(rows) if any(map(is_value, row))), min(len(rows), 1))
    if start:
        return rows[start - 1][0], separator, True
    above, row = rows[0] if rows else (0, [])
    if len(row) > 1 and row[0] == "" and row[1:] == list(map(str, range(len(row) - 1))):
        return above, separator, True  # As pandas writes an array with its row numbers.
    if len(row) > 1 and row == list(map(str, range(len(row)))):
        raise InputError(
            f"{path} starts with {separator.join(row)}, which could be a header or a row. "
            "Pass --skip-rows 1 if it is a header, and otherwise put a line of names above it"
        )
    return above, separator, False


def read(path: str, lines: Sequence[str], above: int, separator: str, has_header: bool) -> pd.DataFrame:
    """Trimmed cells, indexed by their line, with NaN beyond the end of a short one.

    A column without a name gets the one that pandas would give it.
    """
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        numbered = [(above + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num}: {error}") from None
    rows = {line: row for line, row in numbered if any(map(str.strip, row))}
    if len(rows) <= has_header:
        raise InputError(f"{path} needs a header and at least one row below it")
    first = next(iter(rows))
    names = [name.strip() for name in rows.pop(first)] if has_header else [""] * len(rows[first])
    for line, row in rows.items():
        if any(map(str.strip, row[len(names) :])):
            raise InputError(
                f"{path}, line {line} has {len(row)} cells, but line {first} has {len(names)}: "
                f"{lines[first - 1].strip()!r:.200}. Skip any title with --skip-rows, and quote cells that hold the "
                "separator"
            )
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).reindex(columns=range(len(names)))
    cells = cells.map(str.strip, na_action="ignore").astype(object)
    cells.columns = [name or f"Unnamed: {place}" for place, name in enumerate(names)]
    # Spreadsheets leave columns with neither a name nor a value.
    cells = cells.loc[:, (cells.notna() & cells.ne("")).any().to_numpy() | [name != "" for name in names]]
    if cells.columns.has_duplicates:
        raise InputError(f"{path} has more than one column named {cells.columns[cells.columns.duplicated()][0]!r}")
    return cells


def write(inputs: pd.DataFrame, results: pd.DataFrame) -> None:
    """The inputs and then the results. An input gets input_ in front of its name until no other has that name."""
    header = [_as_text(name) for name in [*inputs.columns, *results.columns]]
    for place in range(inputs.shape[1]):
        if header.count(header[place]) > 1:
            name = header[place]
            while name in header:
                name = f"input_{name}"
            header[place] = name
    table = pd.concat([inputs.reset_index(drop=True), results], axis=1)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_as_text, row) for row in table.itertuples(index=False))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. A leading apostrophe keeps it text."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number(cell)
    return f"'{cell}" if risky else cell
