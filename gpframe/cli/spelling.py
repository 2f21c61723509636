"""Numbers, dates and categories as people spell them. Whatever has two readings is refused."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpframe.data.columns import has_zone, iso_dates
from gpframe.errors import warn

try:
    from pandas.tseries.api import guess_datetime_format
except ImportError:  # It became public in pandas 2.2.
    from pandas._libs.tslibs.parsing import guess_datetime_format

#: A decimal mark implies the mark between thousands, and the other way round.
OTHER_MARK = {".": ",", ",": "."}
# The currency signs that may stand before or after a number.
_CURRENCY = "$€£¥₹₩₽"
# Formats are guessed from this many cells, since one may mislead: "May" is both a full name and a short one.
_DATES_TO_GUESS_FROM = 20
# pandas guesses no format for a month without a day, such as Apr 2020.
_MONTH_FORMATS = ("%B %Y", "%b %Y", "%b-%Y", "%m/%Y", "%m-%Y")


def _number_pattern(decimal: str) -> re.Pattern:
    between = rf"[{OTHER_MARK[decimal]}\s'’]"
    # Groups of three digits, or India's groups of two before a last group of three.
    grouped = rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+|[1-9]\d?(?:{between}\d\d)+{between}\d{{3}}"
    return re.compile(
        rf"(?P<debit>\((?![-+−]))?(?P<sign>[-+−])?(?:(?P<before>[{_CURRENCY}])\s*(?(sign)|(?P<late_sign>[-−])?))?"
        rf"(?=[{decimal}]?\d)(?P<whole>\d*|{grouped})(?:[{decimal}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?"
        rf"(?(before)|(?:\s*(?P<after>[{_CURRENCY}%]))?)(?(debit)\))"
    )


_NUMBER = {decimal: _number_pattern(decimal) for decimal in OTHER_MARK}
# A number such as 1,120 or 3.110, whose one mark could be either kind.
_TWO_WAYS = re.compile(rf"[-+−(\s{_CURRENCY}]*[1-9]\d{{0,2}}[.,]\d{{3}}[\s%){_CURRENCY}]*")


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def mostly_numbers(text: pd.Series) -> bool:
    return bool(all_plain(text) or text.map(is_number).mean() >= 0.5)


def all_plain(text: pd.Series) -> bool:
    """Whether all are spelt as programs write them. Such a column needs no pattern, and is read far quicker."""
    try:
        return bool(np.isfinite(text.astype(float)).all()) and "_" not in "".join(text.tolist())
    except ValueError:
        return False


def numbers(text: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value and unit."""
    if decimal == "." and all_plain(text):
        return text.to_numpy(float), np.full(len(text), "")
    values, units = zip(*(number(cell, decimal) for cell in text), strict=True)
    return np.array(values), np.array(units)


def number(cell: str, decimal: str) -> tuple[float, str]:
    """The value, or NaN, and the currency or percent sign. 8% is 8, and an accountant's (8) is -8."""
    if not (found := _NUMBER[decimal].fullmatch(cell)):
        return np.nan, ""
    debit, sign, before, late_sign, whole, fraction, exponent, after = found.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    value = float(f"{digits}.{fraction}{exponent}")
    return -value if debit or late_sign or sign in ("-", "−") else value, before or after


def has_two_readings(cell: str) -> bool:
    return _TWO_WAYS.fullmatch(cell) is not None


def proven_decimal(text: pd.Series) -> str | None:
    """The decimal mark, according to the first cell that can be read with only one of the two."""
    for cell in text:
        if "." in cell or "," in cell:
            marks = [decimal for decimal, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
    return None


def dates(text: pd.Series, spelling: str) -> pd.Series:
    """Dates in this strftime format or in "ISO8601", and NaT elsewhere. They have a zone only if the text has."""
    if spelling == "ISO8601":
        found, zoned = iso_dates(text), bool(has_zone(text).any())
    else:
        found, zoned = pd.to_datetime(text, format=spelling, utc=True, errors="coerce"), "%z" in spelling.lower()
    return found if zoned else found.dt.tz_localize(None)


def date_formats(text: pd.Series) -> list[str]:
    """The formats that pandas suggests for some of the cells, with the day first and with the month first."""
    distinct = text.unique()
    sample = distinct[:: max(len(distinct) // _DATES_TO_GUESS_FROM, 1)]
    # pandas recognises a twelve-hour clock only at hours that a 24-hour clock spells alike.
    sample = [re.sub(r"(?i)\d\d?((?::\d\d)+\s*)[ap]m", r"11\1AM", cell) for cell in sample]
    with warnings.catch_warnings(action="ignore"):  # pandas warns when a cell overrules dayfirst.
        guesses = [guess_datetime_format(cell, dayfirst=first) for cell in sample for first in (True, False)]
    # A format without a year would put every date in 1900, and nobody writes the day between the year and the month.
    usable = [guess for guess in guesses if guess and "%Y" in guess and not re.match(r"%Y\W*%d", guess)]
    return list(dict.fromkeys(guess for guess in usable if re.search("%[mbB]", guess))) or list(_MONTH_FORMATS)


def one_spelling(name: str, text: pd.Series, known: Sequence[str]) -> pd.Series:
    """Categories that differ only in case, Unicode form or a full stop take the known or commonest spelling."""
    spellings: dict[str, str] = {}
    meant = {}
    for value in [*known, *text.value_counts().index]:
        usual = spellings.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)
        meant[value] = value if value in known else usual
        if meant[value] != value:
            warn(f"In column {name!r}, {value!r} is read as {usual!r}. Rename it if it is another category")
    return text.map(meant)
