"""A model's time column: which it is, its times as the user gave them, and the times that come next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from gpframe.data import steps
from gpframe.data.columns import Column
from gpframe.data.layout import Layout
from gpframe.data.steps import DAY, HOUR
from gpframe.errors import InputError

# The step is read from this many of the latest times. That is over four weeks of minutes, and takes milliseconds.
_LATEST_TIMES = 50_000
# Numbers with up to this many decimals are taken to have been rounded, and the next times are rounded alike.
_MOST_DECIMALS = 6
# As a share of a step, this is more than np.arange drifts by, and far less than any rounding on purpose.
_SUMMING_ERROR = 1e-7


def time_column(layout: Layout, given: int | str | None = None) -> int:
    """The column that is named, or else the only one of dates, or of durations, or the only one of all."""
    kinds = [column.kind for column in layout.columns]
    if given is not None:
        found = layout.sources[layout.select([given])[1][0]]
        if kinds[found] == "category":
            raise InputError(f"Column {given!r} holds categories, so it cannot be the time. Convert it to dates")
        return found
    for kind in ("date", "duration"):
        if kinds.count(kind) == 1:
            return kinds.index(kind)
        if kind in kinds:
            names = [column.name for column in layout.columns if column.kind == kind]
            raise InputError(f"The columns {names} all hold {kind}s. Name the one that is the time, with time=")
    if kinds == ["number"]:
        return 0
    way_out = ", or name the column of numbers that is the time, with time=" * ("number" in kinds)
    raise InputError(f"There is no time column to forecast along: no input holds dates. Add a column of dates{way_out}")


def as_index(column: Column, values: np.ndarray) -> pd.Index:
    """A column's encoded values as the dates, periods, durations or numbers that they stand for."""
    return _index(column, values if column.kind == "number" else _microseconds(values))


@dataclass(frozen=True)
class Timeline:
    """The training times, and their step.

    Attributes:
        source: The column's place in the user's table.
        place: Its place among the encoded numbers.
        times: The distinct encoded times, in ascending order.
        local: Whether the step is taken on the local clock, so that a day may have 23 or 25 hours.
    """

    column: Column
    source: int
    place: int
    times: np.ndarray
    step: steps.Step
    local: bool

    @classmethod
    def read(cls, layout: Layout, X: Tensor, time: int | str | None = None) -> "Timeline":
        source = time_column(layout, time)
        column, place = layout.columns[source], layout.sources.index(source)
        values = X[:, place].numpy(force=True)
        times = np.unique(values[~np.isnan(values)])
        # Sums such as 0.1 + 0.2 and 0.3 are one time.
        times = times[np.diff(times, append=np.inf) > 4 * np.spacing(np.abs(times))]
        latest = times[-_LATEST_TIMES:] if column.kind == "number" else np.unique(_microseconds(times[-_LATEST_TIMES:]))
        if len(latest) < 2:
            raise InputError("A step is read from the gaps between the training times, so there must be two or more")
        if column.kind == "number":
            _refuse_dates_as_digits(latest)
            return cls(column, source, place, times, steps.of_numbers(latest), False)
        if column.kind == "duration":
            return cls(column, source, place, times, steps.of_durations(latest), False)
        on_clock = np.unique(_on_clock(column, latest))
        if len(on_clock) > 1 and (step := steps.timetable(on_clock)):
            return cls(column, source, place, times, step, True)
        local = _keeps_local_time(latest, on_clock)
        return cls(column, source, place, times, steps.of_dates(on_clock if local else latest), local)

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """For encoded times, whole numbers that rise by one with each step."""
        if self.column.kind != "number":
            values = _on_clock(self.column, _microseconds(values)) if self.local else _microseconds(values)
        return self.step.number(values)

    def following(self, count: int) -> pd.Index:
        """The times that follow the last training time."""
        times = self.step.time(self.numbers(self.times[-1:]) + np.arange(1, count + 1))
        if self.column.kind == "number":
            times = _rounded_like(times, self.times[-_LATEST_TIMES:])
        elif self.local and self.column.zone:
            # A clock time that occurs twice is taken the first time, and one that is skipped moves forward.
            clock = pd.DatetimeIndex(times.astype("datetime64[us]"))
            times = clock.tz_localize(self.column.zone, np.ones(count, bool), "shift_forward").as_unit("us").asi8
        return _index(self.column, times)


def _microseconds(days: np.ndarray) -> np.ndarray:
    """Far from 1970, a float of days holds less than a microsecond's precision. Whole milliseconds are kept whole."""
    whole = np.floor(days)
    rest = (days - whole) * DAY
    milliseconds = np.rint(rest / 1000) * 1000
    rest = np.where(np.abs(rest - milliseconds) <= DAY * np.spacing(np.abs(days)), milliseconds, np.rint(rest))
    return whole.astype(np.int64) * DAY + rest.astype(np.int64)


def _rounded_like(numbers: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """To the earlier numbers' decimals. If those were not rounded, only the error of summing many steps is removed."""
    error = _SUMMING_ERROR * np.diff(earlier).min()
    for digits in range(_MOST_DECIMALS + 1):
        if (np.abs(earlier.round(digits) - earlier) <= error).all():
            return numbers.round(digits)
    return np.where(np.abs(numbers.round(_MOST_DECIMALS) - numbers) <= error, numbers.round(_MOST_DECIMALS), numbers)


def _index(column: Column, times: np.ndarray) -> pd.Index:
    name: Any = "time" if column.name is None else column.name
    if column.kind == "number":
        whole = (times == np.rint(times)).all() and np.abs(times).max() < 2**53
        return pd.Index(times.astype(np.int64) if whole else times, name=name)
    if column.kind == "duration":
        return pd.TimedeltaIndex(times.astype("timedelta64[us]"), name=name)
    dates = pd.DatetimeIndex(times.astype("datetime64[us]"), name=name)
    if column.period:
        return dates.to_period(column.period)
    return dates.tz_localize("UTC").tz_convert(column.zone or "UTC") if column.zoned else dates


def _on_clock(column: Column, instants: np.ndarray) -> np.ndarray:
    return _index(column, instants).tz_localize(None).as_unit("us").asi8 if column.zone else instants


def _keeps_local_time(instants: np.ndarray, on_clock: np.ndarray) -> bool:
    """The clock that shows fewer times of day is the one that is kept. If both do as well, days are local."""
    local, universal = (len(np.unique(times % DAY)) for times in (on_clock, instants))
    gap = np.median(np.diff(instants))
    return bool(gap > HOUR and (local < universal or (local == universal and gap >= DAY - HOUR)))


def _refuse_dates_as_digits(times: np.ndarray) -> None:
    """As numbers, 202012 would be followed by 202013."""
    for digits, spelling, jump in [(6, "%Y%m", 89), (8, "%Y%m%d", 70)]:
        # The jump is the least that the number makes at the turn of a year or a month.
        if 19 <= times[0] / 10 ** (digits - 2) < times[-1] / 10 ** (digits - 2) < 21 and (times % 1 == 0).all():
            dates = pd.to_datetime(times.astype(np.int64).astype(str), format=spelling, errors="coerce")
            if dates.notna().all() and np.diff(times).max() >= jump and len(np.unique(times % 100)) > 1:
                raise InputError(
                    f"The times are numbers such as {times[-1]:.0f}, which look like dates. Convert them before the "
                    f"fit, with pd.to_datetime(column, format={spelling!r}) or with --date-format {spelling}"
                )
