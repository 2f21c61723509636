"""The step from one time to the next, read from distinct times in ascending order.

Dates are whole microseconds since 1970 here, on a clock without daylight saving.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

SECOND = 10**6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
_WEEK = 7 * DAY
_YEAR = 365.2425 * DAY
_MONTH = _YEAR / 12
# 1 January 1970 was a Thursday, so the first Monday was four days later.
_MONDAY = 4 * DAY
# A rule has to hold for this share of the gaps, which leaves room for holidays and for stray rows.
_MOST = 0.9
# A gap may miss a whole number of steps by this share of a step. Months as decimal years of two digits miss by 0.12.
_JITTER = 0.2
# The step's size is measured on gaps of up to this many steps. In a longer gap, their number is in doubt.
_SHORT_GAP = 5
# The latest times, which say where the next ones fall. A year of months evens out the months' lengths.
_LATEST = 12
# A timetable is believed if this share of its slots have a row. The rest may be holidays or gaps.
_LEAST_FILLED = 0.75
# A timetable is believed once it has repeated this often, so that random gaps hardly ever make one.
_REPEATS = 4


class Step(ABC):
    """A sequence of times, numbered by whole numbers."""

    #: The number of steps in the calendar's nearest cycle, such as 12 for months. It is 1 if there is none.
    season: int

    @abstractmethod
    def number(self, times: np.ndarray) -> np.ndarray:
        """The number of each time, or of one near it in the sequence."""

    @abstractmethod
    def time(self, numbers: np.ndarray) -> np.ndarray:
        """The time that has each number."""


@dataclass(frozen=True)
class Even(Step):
    """Steps of one size. If the times were not ``regular``, it is their median gap."""

    origin: float
    size: float
    regular: bool
    season: int = 1

    def number(self, times: np.ndarray) -> np.ndarray:
        return np.rint((times - self.origin) / self.size).astype(np.int64)

    def time(self, numbers: np.ndarray) -> np.ndarray:
        return self.origin + numbers * self.size


@dataclass(frozen=True)
class Months(Step):
    """Steps of whole calendar months. ``day`` gives the date in each of some months."""

    origin: int
    months: int
    day: Callable[[np.ndarray], np.ndarray]
    season: int = 1

    def number(self, times: np.ndarray) -> np.ndarray:
        return np.rint((times - self.origin) / (self.months * _MONTH)).astype(np.int64)

    def time(self, numbers: np.ndarray) -> np.ndarray:
        months = np.datetime64(self.origin, "us").astype("datetime64[M]") + numbers * self.months
        return self.day(months).astype(np.int64) * DAY + self.origin % DAY


@dataclass(frozen=True)
class Timetable(Step):
    """The same times in every week, such as business days or opening hours. ``slots`` count from Monday's start."""

    slots: np.ndarray
    season: int = 1

    def number(self, times: np.ndarray) -> np.ndarray:
        weeks, rest = np.divmod(times - _MONDAY, _WEEK)
        return weeks * len(self.slots) + np.searchsorted(self.slots, rest, "right") - 1

    def time(self, numbers: np.ndarray) -> np.ndarray:
        weeks, slot = np.divmod(numbers, len(self.slots))
        return _MONDAY + weeks * _WEEK + self.slots[slot]


def of_numbers(times: np.ndarray) -> Even:
    """Whole numbers get a whole step. Decimal years get the year as their season."""
    if (times == np.rint(times)).all():
        return _even(times, lambda size: [round(size)], lambda size: max(round(size), 1))
    step = _even(times, lambda size: [round(size) if size > 1 else 1 / round(1 / size)], float)
    is_years = times[0] > 1000 and times[-1] < 3000
    return replace(step, season=max(round(1 / step.size), 1)) if is_years else step


def of_durations(times: np.ndarray) -> Even:
    """Steps of a fixed length of time."""
    units = [DAY, HOUR, 60 * SECOND, SECOND, SECOND // 1000, 1]
    finest = next(unit for unit in units if not (np.diff(times) % unit).any())
    step = _even(
        times,
        lambda size: [round(size / unit) * unit for unit in units],
        lambda size: max(round(size / finest), 1) * finest,
    )
    if (
        step.size % DAY == 0
    ):  # Text with offsets moves by an hour twice a year, and the latest offset is the one in use.
        step = replace(step, origin=int(times[-1]) + round((step.origin - times[-1]) / DAY) * DAY)
    cycle = DAY if step.size < DAY else _WEEK if step.size == DAY else _YEAR if step.size >= _WEEK else 0
    return replace(step, season=max(round(cycle / step.size), 1))


def of_dates(times: np.ndarray) -> Step:
    """Calendar months if the dates keep to them, and otherwise a fixed length of time."""
    even, gaps = of_durations(times), np.diff(times)
    if np.mean(_is_multiple(gaps, _MONTH)) < _MOST:
        return even
    months = np.rint((times - times[-1]) / _MONTH)
    size = int(of_numbers(np.unique(months)).size)
    each_month = [Months(int(times[-1]), 1, day) for day in _days_of_the_month(int(times[-1]))]
    misses = [np.abs(step.time(months.astype(np.int64)) - times).mean() for step in each_month]
    if min(misses) > HOUR and np.mean(gaps % even.size == 0) >= _MOST:  # Such as every 28 or every 30 days.
        return even
    return replace(each_month[int(np.argmin(misses))], months=size, season=1 if 12 % size else 12 // size)


def timetable(times: np.ndarray) -> Timetable | None:
    """The days of the week and the times of day that occur, if the times keep to those and skip others."""
    days, clocks = np.unique((times - _MONDAY) % _WEEK // DAY), np.unique(times % DAY)
    usual_days = days.tolist() in (list(range(5)), list(range(7)))
    slots = len(clocks) * len(days)
    if slots == 1 or len(times) < _REPEATS * (len(clocks) if usual_days else slots):
        return None
    found = Timetable((days[:, None] * DAY + clocks).ravel(), len(clocks) if len(clocks) > 1 else len(days))
    even, ends = of_durations(times), times[[0, -1]]
    passed = int(np.ptp(found.number(ends)))
    skips = not even.regular or passed < np.ptp(even.number(ends))
    return found if skips and len(times) - 1 >= _LEAST_FILLED * passed else None


def _is_multiple(gaps: np.ndarray, size: float) -> np.ndarray:
    return np.abs(gaps / size - np.maximum(np.rint(gaps / size), 1)) <= _JITTER


def measured_step(gaps: np.ndarray) -> tuple[float, np.ndarray] | None:
    """The median gap or, if many rows are missing, the lower quartile, provided that the gaps are its multiples.

    Also which gaps it was measured on.
    """
    for guess in np.quantile(gaps, [0.5, 0.25], method="lower"):
        rough = gaps[_is_multiple(gaps, guess) & (gaps < 1.5 * guess)].mean()
        if np.mean(whole := _is_multiple(gaps, rough)) >= _MOST:
            used = whole & ((counts := np.rint(gaps / rough)) <= _SHORT_GAP)
            return float(gaps[used].sum() / counts[used].sum()), used
    return None


def _even(times: np.ndarray, simpler: Callable[[float], list[float]], possible: Callable[[float], float]) -> Even:
    """Even steps of the measured size, or else of the median gap.

    Args:
        simpler: Round values near a size. The first that the times cannot tell from the measured size is taken.
        possible: The nearest size that the times' resolution allows.
    """
    if found := measured_step(gaps := np.diff(times)):
        measured, used = found
        counts = np.rint(gaps / measured)
        # The jitter of consecutive gaps cancels, so only the two ends of each run of them add to the error.
        runs = np.count_nonzero(np.diff(used.astype(int), prepend=0) > 0)
        error = 2 * np.abs(gaps - counts * measured)[used].max() * np.sqrt(runs) / counts[used].sum()
        size = possible(next((own for own in simpler(measured) if abs(own - measured) <= error), measured))
        offsets = times[-_LATEST:] - times[-1]
        shift = np.quantile(offsets - np.rint(offsets / size).astype(np.int64) * size, 0.5, method="nearest")
        return Even((times[-1] + shift).item(), size, True)
    return Even(times[-1].item(), possible(np.quantile(gaps, 0.5, method="lower").item()), False)


def _days_of_the_month(example: int) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Rules for a date in each month, with the commoner ones first. Those for a weekday take the example's."""
    yield from (partial(_numbered_day, day) for day in (31, *range(1, 31)))
    weekday = (np.arange(7) == (example - _MONDAY) % _WEEK // DAY).tolist()
    for allowed, places in [([True] * 5 + [False] * 2, (0, -1)), (weekday, (0, 1, 2, 3, -1))]:
        yield from (partial(_allowed_day, allowed, place) for place in places)


def _numbered_day(day: int, months: np.ndarray) -> np.ndarray:
    """A month that is too short gives its last day."""
    return np.minimum(months.astype("datetime64[D]") + day - 1, (months + 1).astype("datetime64[D]") - 1)


def _allowed_day(allowed: list[bool], place: int, months: np.ndarray) -> np.ndarray:
    """The day at this place among a month's days that fall on the allowed weekdays. -1 is the last."""
    return np.busday_offset((months + (place < 0)).astype("datetime64[D]"), place, "forward", allowed)
