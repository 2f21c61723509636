"""A CSV file as a time series: the rows to fit, and the rows to forecast. All is checked before the fit."""

import argparse
from dataclasses import dataclass

import pandas as pd

from gpframe.cli import training
from gpframe.cli.cells import note
from gpframe.data.inputs import require_count
from gpframe.data.layout import Layout
from gpframe.data.timeline import Timeline, time_column
from gpframe.errors import InputError

# Spreadsheets count days from 1900, and these are the years 1954 to 2064.
_SERIAL_DATES = (20_000, 60_000)


@dataclass(frozen=True)
class Series:
    """``ahead`` holds the rows to forecast, with their times, and ``exposure`` is theirs."""

    target: str
    time: str
    X: pd.DataFrame
    y: pd.Series
    past_exposure: pd.Series | None
    ahead: pd.DataFrame
    exposure: pd.Series | None

    def labels(self, times: pd.Index) -> pd.DataFrame:
        """What names each row of the output: its time and, if times repeat, its other inputs."""
        found = (self.ahead[[self.time]] if times.is_unique else self.ahead).copy()
        found[self.time] = times.astype(str)
        return found.astype(object).map(lambda cell: "" if pd.isna(cell) else cell)


def read(args: argparse.Namespace) -> Series:
    if training.classifies(args):
        raise InputError("Classes cannot be forecast. Use gpframe fit and gpframe predict")
    if args.steps is not None:
        require_count(args.steps, "--steps")
    if len(args.target) > 1:
        raise InputError("gpframe forecast takes one --target. Run it for each, or use gpframe fit and gpframe predict")
    table, (target,), X = training.read(args, args.time)
    if (blank := table.is_blank(target)).all():
        raise InputError(f"{args.data}: column {target!r} is blank in every row, so there is nothing to fit")
    named = args.time and table.find(args.time)
    # An export often repeats the series' name or unit in every row.
    for name in [] if args.columns else X.columns:
        if name != named and X.shape[1] > 1 and X[name].nunique() <= 1:
            X = X.drop(columns=name)
            note(f"Column {name!r} never varies, so it is left out")
    layout, rows = Layout.parse(X[~blank], args.data, allow_nan=True)
    try:
        time = X.columns[time_column(layout, named)]
    except InputError as error:
        advice = "Dates that were not recognised need their --date-format"
        raise InputError(f"{args.data}: {str(error).replace('time=', '--time')}. {advice}") from None
    if (timeless := X[time].isna() & ~blank).any():
        raise InputError(
            f"{args.data}, line {timeless.idxmax()}: column {time!r} has no time. Fill it in, or drop the row"
        )
    if X[time].dtype.kind == "f" and X[time].dropna().between(*_SERIAL_DATES).all():
        note(f"Column {time!r} is read as plain numbers. If they are a spreadsheet's dates, format them as dates there")
    wanted = _to_forecast(X[time], blank)
    if gaps := int((blank & ~wanted).sum()):
        note(f"{target!r} is blank in {gaps:,} earlier row{'s' * (gaps > 1)}, which the model takes as gaps")
    ahead = X[wanted].sort_values(time, kind="stable")
    if (timeless := ahead[time].isna()).any() and not timeless.all():
        raise InputError(
            f"{args.data}, line {timeless.idxmax()}: column {time!r} has no time. "
            "Give every row to forecast a time, or none"
        )
    if args.steps is None and ahead.empty:
        raise InputError(f"Say how far to forecast with --steps, or end the file with rows whose {target!r} is blank")
    given = len(ahead) if timeless.all() else ahead[time].nunique()
    steps = args.steps or given
    _require_future_values(args, ahead.drop(columns=time), target, time, given, steps)
    if timeless.all():
        ahead = ahead[:steps] if steps <= given else pd.DataFrame(index=range(steps))
        ahead = ahead.assign(**{time: Timeline.read(layout, rows, time).following(steps)})
    elif steps > given:
        later = Timeline.read(*Layout.parse(X[[time]].dropna())).following(steps - given)
        ahead = pd.concat([ahead, later.to_frame()], ignore_index=True)
    else:
        ahead = ahead[ahead[time].rank(method="dense") <= steps]
    past = table.take(~blank)
    if args.exposure is None:
        return Series(target, time, X[~blank], past.column(target, "number"), None, ahead, None)
    exposure = table.take(~blank | wanted).exposure(args.exposure)
    return Series(
        target, time, X[~blank], past.column(target, "number"), exposure[past.cells.index], ahead, exposure[ahead.index]
    )


def _to_forecast(times: pd.Series, blank: pd.Series) -> pd.Series:
    """The blank rows that are later than every observed one, in whatever order the file is.

    At the file's end, a blank row may also share the last time, or have no time.
    """
    last, at_end = times[~blank].max(), blank[::-1].cummin()[::-1]
    return blank & ((times > last) | (at_end & ~(times < last)))


def _require_future_values(
    args: argparse.Namespace, others: pd.DataFrame, target: str, time: str, given: int, steps: int
) -> None:
    needed = [*others.columns, *filter(None, [args.exposure])]
    without = f"use the time alone with --columns {time!r}" if others.shape[1] else "leave out --exposure"
    if needed and steps > given:
        raise InputError(
            f"The forecast needs the values of {', '.join(map(repr, needed))} in each of its {steps} steps, and "
            f"{args.data} has {given}. End the file with a row for each step, with {target!r} blank, or {without}"
        )
    for name, values in others.items():
        if values.isna().all():
            raise InputError(
                f"{args.data}, line {values.index[0]}: column {name!r} is blank in every row to forecast. "
                "Fill in its future values, or list the other inputs in --columns"
            )
