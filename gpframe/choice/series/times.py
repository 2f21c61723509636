"""How a series' times are spaced, and which seasons they could show."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpframe.data.months import MONTH, YEAR, in_even_months
from gpframe.data.steps import measured_step
from gpframe.kernels.timeseries import CALENDAR, TimeSeries
from gpframe.kernels.walks import origin_before

# In days. From this step on, a series is taken to behave like one of months.
_WEEK = 7.0
# Seasons of this many steps are those of days in a week, and of hours or half hours in a day.
_FINE_SEASONS = (7, 24, 48)
#: Fine steps show how one day differs from the next, so their smooth season drifts quickly, and they have no business
#: cycle. These did best on windows of daily and hourly series of births, rides, page views, demand and temperature.
FINE_SETTINGS = {"drift": (1.5, 20.0), "cycle": (1.5, 30.0), "damping": (0.2, 2.0)}
# A time may miss its place on a grid by this share of a step. Months as decimal years of two digits miss by 0.06.
_JITTER = 0.1
# Times are evenly spaced if this share of their gaps are whole numbers of steps.
_MOST = 0.9
# With fine steps, damping and memory are counted in this many steps, as they are in years for monthly rows.
_STEPS_A_SCALE = 12
#: Up to this many rows, one dense factorisation takes a few seconds and half a gigabyte. Beyond, a state is filtered.
DENSE_SOLVER_ROWS = 7000
# Each harmonic that drifts adds four numbers to that state, so then only this many of each season's do.
_FEW_DRIFTING = 2
# A season needs this many rows in a period. With fewer it cannot be told from the trend.
_FEWEST_STEPS = 1.9
# And the rows must span this many periods, so that some of its pattern has been seen twice.
_FEWEST_PERIODS = 1.25


@dataclass(frozen=True)
class Times:
    """A column of times.

    Attributes:
        values: Each row's time, in equal months if there is a ``month_start``.
        step: The usual gap between distinct times.
        even: Whether nearly all the gaps are whole numbers of steps.
        dated: Whether the times are in days.
    """

    values: np.ndarray
    step: float
    even: bool
    dated: bool
    month_start: float | None

    @classmethod
    def read(cls, column: np.ndarray, kind: str, month_start: float | None = None) -> "Times":
        distinct = np.unique(column)
        if month_start is None and kind == "date":
            month_start = _month_start(distinct)
        if month_start is not None:
            column = in_even_months(torch.from_numpy(column - month_start)).numpy()
        step, even = _step(np.diff(np.unique(column)))
        if month_start is not None:
            step = MONTH * max(round(step / MONTH), 1)
        elif kind != "number" and step < 1 and abs(1 / step - round(1 / step)) < 1e-6 / step:
            step = 1 / round(1 / step)
        return cls(column, step, even, kind != "number", month_start)

    @property
    def span(self) -> float:
        return float(np.ptp(self.values)) + self.step

    def places(self) -> np.ndarray | None:
        """Each row's number of steps from the first, if all are about whole and no two are the same."""
        steps = (self.values - self.values.min()) / self.step
        whole = np.rint(steps).astype(int)
        return whole if np.abs(steps - whole).max() <= 2 * _JITTER and len(np.unique(whole)) == len(whole) else None

    def latest(self, count: int) -> np.ndarray:
        """The rows that have the latest times, in the table's order."""
        return np.sort(self.values.argsort(kind="stable")[-count:])

    def shows(self, period: float) -> bool:
        return _FEWEST_STEPS * self.step <= period <= self.span / _FEWEST_PERIODS

    def calendar_periods(self) -> tuple[float, ...]:
        return tuple(period for period in CALENDAR if self.dated and self.shows(period))

    def is_fine(self, periods: tuple[float, ...]) -> bool:
        """Whether the steps are shorter than a week. For numbers, whether their seasons suggest that."""
        if self.dated:
            return self.step < _WEEK
        steps = [round(period / self.step) for period in periods]
        return len(steps) > 1 or any(count in _FINE_SEASONS or count > YEAR / _WEEK + 1 for count in steps)

    def time_scale(self, periods: tuple[float, ...]) -> float:
        """A year, or for numbers the season that stands for one, unless the steps are fine."""
        if self.is_fine(periods):
            return _STEPS_A_SCALE * self.step
        return max(YEAR if self.dated else min(periods, default=0), self.step)

    def completed(self, kernel: TimeSeries) -> None:
        """Give the kernel the settings that it has left open. An origin must lie before the rows."""
        first, given = float(self.values.min()), kernel.settings
        origin = first - self.step * round((first - origin_before(first, float(self.values.max()))) / self.step)
        found: dict[str, Any] = {
            "step": given.step or self.step,
            "time_scale": given.time_scale or self.time_scale(given.periods),
            "month_start": self.month_start,
            "origin": given.origin if given.origin is not None and given.origin < first else origin,
        }
        if given.step is None and self.is_fine(given.periods):
            found |= {name: value for name, value in FINE_SETTINGS.items() if name not in given.model_fields_set}
        if len(self.values) > DENSE_SOLVER_ROWS and "drifting_harmonics" not in given.model_fields_set:
            found["drifting_harmonics"] = _FEW_DRIFTING
        kernel.settings = given.model_copy(update=found)


def _step(gaps: np.ndarray) -> tuple[float, bool]:
    """The usual gap, and whether the gaps are its multiples."""
    if not len(gaps):
        return 1.0, False
    if found := measured_step(gaps):
        return found[0], True
    # Where the rows come in bursts, the median would be the gap within a burst.
    return float(max(np.median(gaps), gaps.mean() / 2)), False


def _month_start(days: np.ndarray) -> float | None:
    """If distinct dates are whole months apart, how many days after the first of a month they fall."""
    gaps = np.diff(days) / MONTH
    if len(gaps) < 2 or np.mean(np.abs(gaps - np.maximum(np.rint(gaps), 1)) <= 2 * _JITTER) < _MOST:
        return None
    month = np.datetime64(int(np.floor(days[-1])), "D").astype("datetime64[M]")
    # Counted from the start of its month or, as for the last days of months, back from the next.
    starts = days[-1] - (month + np.arange(2)).astype("datetime64[D]").astype(float)
    months = in_even_months(torch.from_numpy(days - starts[:, None])).numpy() / MONTH
    misses = np.abs(months - np.rint(months)).mean(1)
    # Every 28 or 30 days is nearly a month, but the dates then move through the month.
    return float(starts[misses.argmin()]) if misses.min() < _JITTER and np.ptp(np.diff(days)) > 0 else None
