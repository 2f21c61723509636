"""Whether a table is a time series, and the kernel that it starts from."""

import enum

import numpy as np

from gpframe.choice.series.learning import Series
from gpframe.choice.series.periods import clear_periods
from gpframe.choice.series.times import Times
from gpframe.data.copies import suspect_repeats
from gpframe.data.dataset import Data
from gpframe.data.layout import Layout
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import SumKernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.timeseries import TimeSeries
from gpframe.likelihoods.base import Likelihood
from gpframe.model.exposure import latent_guess

# With fewer distinct dates than this, there are no changes to learn from.
_FEWEST_DATES = 4
# A column of numbers needs this many distinct values to show that it is a series.
_FEWEST_NUMBERS = 12
# A table has many rows a date if it has this many on average.
_MANY_A_DATE = 1.5
#: Up to this many rows, a table that may or may not be a series is fitted both ways.
MOST_COMPARED_ROWS = 2000
# A longer one is a series if it has a row in this share of its even steps, as office hours have.
_FILLED_IF_LONG = 0.2
# Rows are one to a step if they fill this share of the steps, as business days do.
_FILLED = 0.6
# Numbers in this range may be years.
_YEARS = (1500, 2200)
# Whole numbers in a row show a trend if their mean change is this many standard errors from zero.
_CLEAR_DRIFT = 3.0
# The periods of a column of numbers are read from at most this many of the latest steps.
_LATEST_STEPS = 20_000
# Up to this many regressors each have a variance, and a component, of their own.
_MOST_EFFECTS = 12


class Claim(enum.Flag):
    """How sure it is that the rows are a series. Any doubt is settled against the model for tables."""

    CERTAIN = enum.auto()
    LIKELY = enum.auto()
    POSSIBLE = enum.auto()
    UNLIKELY = enum.auto()
    #: They are a series only if a season has clear support.
    NEEDS_SEASON = enum.auto()


def default(data: Data, likelihood: Likelihood) -> tuple[Series, Claim] | None:
    """The series that these rows may be, with each season that is worth a trial."""
    layout, kinds = data.layout, [column.kind for column in data.layout.columns]
    kind = next((kind for kind in ("date", "duration") if kind in kinds), "number")
    if data.stream or kinds.count(kind) != 1 or (kind == "number" and len(kinds) > 1):
        return None
    source = kinds.index(kind)
    place = layout.sources.index(source)
    if layout.columns[source].flag or not (data.y != data.y[0]).any():
        return None
    if data.missing is not None and data.missing[:, place].any():
        return None
    if (
        kind != "number"
        and likelihood.conjugate
        and (repeats := suspect_repeats(data.X, data.y))
        and not repeats.within
    ):
        data = data.merged(repeats.group)  # The rows are copies, which would show that there is no noise.
    times = Times.read(data.X[:, place].numpy(force=True), kind)
    count = len(np.unique(times.values))
    if count < (_FEWEST_DATES if kind == "date" else _FEWEST_NUMBERS):
        return None
    periods, claim = times.calendar_periods(), Claim.CERTAIN
    if kind == "number":
        if not (shown := _of_numbers(times, latent_guess(likelihood, data).numpy(force=True))):
            return None
        periods, claim = shown
    elif len(kinds) > 1 or kind == "duration":
        single = len(data) < _MANY_A_DATE * count
        filled = single * times.even * count * times.step / times.span
        if len(data) > MOST_COMPARED_ROWS and filled < _FILLED_IF_LONG:
            return None
        if kind == "duration" or (len(data) <= MOST_COMPARED_ROWS and filled < _FILLED):
            claim = (Claim.LIKELY if single else Claim.POSSIBLE) if kind == "date" or periods else Claim.UNLIKELY
    alone = len(kinds) == 1
    kernel = TimeSeries(periods, columns=None if alone else _key(layout, source), label=None if alone else "")
    times.completed(kernel)
    return Series(kernel.resolved(layout), _effects(data, source), times, data), claim


def _of_numbers(times: Times, y: np.ndarray) -> tuple[tuple[float, ...], Claim] | None:
    """Years are a series. Other numbers must be evenly spaced and show a season, or be a count and show a trend."""
    years = _YEARS[0] < times.values.min() and times.values.max() < _YEARS[1]
    if years and times.shows(1.0):
        return (1.0,), Claim.LIKELY if times.even else Claim.LIKELY | Claim.NEEDS_SEASON
    if not times.even or (places := times.places()) is None or len(places) * times.step < _FILLED * times.span:
        return None
    latest = places > places.max() - _LATEST_STEPS
    if periods := clear_periods(places[latest] - places[latest].min(), y[latest]):
        claim = Claim.LIKELY if years or times.step.is_integer() else Claim.UNLIKELY
        return tuple(float(f"{period * times.step:.12g}") for period in periods), claim | Claim.NEEDS_SEASON
    changes = np.diff(y[places.argsort()])
    drifts = abs(changes.mean()) * np.sqrt(len(changes)) > _CLEAR_DRIFT * changes.std()
    return ((), Claim.LIKELY) if times.step == 1 and (years or drifts) else None


def _key(layout: Layout, source: int) -> int | str:
    return name if isinstance(name := layout.columns[source].name, str) else source


def _effects(data: Data, time: int) -> tuple[Trend, ...]:
    """A linear term for each other column that varies or, if there are many, one for them all."""
    layout, spreads = data.layout, {}
    for source, column in enumerate(layout.columns):
        if source != time and (size := float((X := data.X[:, layout.select([source])[1]]).sub(X[0]).std(0).max())):
            spreads[source] = 1.0 if column.kind == "category" else size
    groups = [[source] for source in spreads] if len(spreads) <= _MOST_EFFECTS else [[*spreads]]
    found = []
    for group in groups:
        keys = [_key(layout, source) for source in group]
        name = "the other columns" if len(keys) > 1 else keys[0] if isinstance(keys[0], str) else f"column {keys[0]}"
        label = f"effect of {name}".replace(".", " ")
        found.append(Trend(columns=keys, spread=[spreads[source] for source in group], label=label).resolved(layout))
    return tuple(found)


def terms(kernel: Kernel) -> list[Kernel]:
    """The kernels that are added up in this one and that see all its columns."""
    is_sum = type(kernel) is SumKernel and kernel.columns is None
    return [term for part in kernel.parts for term in terms(part)] if is_sum else [kernel]


def named(kernel: Kernel, data: Data, likelihood: Likelihood) -> tuple[Kernel, Series | None]:
    """A copy in which each :class:`TimeSeries` has all its settings. Also the series, if one is a term."""
    kernel, found = kernel.resolved(data.layout), {}
    kernel.check(data.X)
    for node, X in kernel.visit(data.X):
        if isinstance(node, TimeSeries):
            kind = node.layout.columns[0].kind
            found[node] = Times.read(X[:, 0].numpy(force=True), kind, node.settings.month_start)
            found[node].completed(node)
    own = [term for term in terms(kernel) if isinstance(term, TimeSeries)]
    if (
        len(own) != 1
        or len(likelihood.outputs(data.y)) > 1
        or data.stream
        or len(data) < _FEWEST_DATES
        or not (data.y != data.y[0]).any()
    ):
        return kernel, None
    return kernel, Series(own[0], tuple(term for term in terms(kernel) if isinstance(term, Trend)), found[own[0]], data)


def description(series: Series) -> str:
    column = series.kernel.layout.columns[0]
    along = "" if column.name is None else f" along {column.name}"
    months = "" if series.times.month_start is None else ", with months as equal steps"
    effects = ". The other columns have linear effects" * bool(series.effects)
    return f"The rows are a time series{along}{months}. It has a level, a damped trend and short-term memory{effects}"
