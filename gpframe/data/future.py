"""The rows that a forecast is for: the next times, beside the values that the user gives for any other columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.inputs import require_count
from gpframe.data.layout import Layout
from gpframe.data.timeline import Timeline, as_index, time_column
from gpframe.errors import InputError


@dataclass(frozen=True)
class Future:
    """The times as the user spells them, and the encoded rows without flags."""

    index: pd.Index
    rows: Tensor

    @classmethod
    def read(cls, training: Data, steps: Any, X: Any, time: int | str | None) -> "Future":
        layout = training.layout.unflagged
        source = time_column(layout, time)
        column, place = layout.columns[source], layout.sources.index(source)
        own, others = Layout((column,)), Layout(layout.columns[:source] + layout.columns[source + 1 :])
        if hasattr(steps, "__len__") and not isinstance(steps, str):
            raise InputError("steps must be a number, such as 24. Pass the rows to forecast as X=...")
        if steps is not None or X is None:
            require_count(steps, "steps")
        if X is None:
            if others.columns:
                raise InputError(
                    f"The model also uses {_named(layout, source)}, so a forecast needs their values in each of the "
                    f"next {steps} steps. Pass them as X=..., or fit on the time column alone"
                )
            index = timeline_of(training, source).following(steps)
            return cls(index, own.read(index.to_frame(name=column.name), "X", "the model"))
        X = _as_table(X, steps)
        has_time = _holds_the_time(X, layout, source)
        rows = (layout if has_time else others).read(X, "X", "the forecast", allow_nan=True).detach().cpu()
        if steps is not None and len(rows) != steps:
            raise InputError(
                f"X has {len(rows)} rows but steps is {steps}. Give a row for each step, or leave steps out"
            )
        if has_time:
            if (missing := rows[:, place].isnan()).any():
                raise InputError(f"X has no time in row {int(missing.nonzero()[0])}. Fill it in, or drop the column")
            index = as_index(column, rows[:, place].numpy())
        else:
            dated = column.kind == "date" and isinstance(getattr(X, "index", None), pd.DatetimeIndex | pd.PeriodIndex)
            index = X.index if dated else timeline_of(training, source).following(len(rows))
            times = own.read(index.to_frame(name=column.name), "X", "the model")
            if dated and times.min() <= training.X[:, training.layout.sources.index(source)].max().cpu():
                raise InputError(
                    f"X's index starts at {index.min()}, which is not after the training times. Index X by the times "
                    "to forecast, or drop its index to get the next steps"
                )
            index = as_index(column, times[:, 0].numpy())
            rows = torch.cat([rows[:, :place], times, rows[:, place:]], 1)
        if (blank := rows.isnan().all(0)).any():
            empty = layout.sources[int(blank.nonzero()[0])]
            raise InputError(
                f"Column {layout.columns[empty].name or empty!r} has no value in any row that is to be forecast. "
                "Fill in its future values, or fit without it"
            )
        return cls(index, rows)


def timeline_of(training: Data, time: int | str | None) -> Timeline:
    if training.stream:
        raise InputError(
            "The rows were streamed, so the model holds only a sample of their times. "
            "To forecast, pass the times as X=.... To backtest, fit on rows that are in memory"
        )
    return Timeline.read(training.layout, training.unfilled(), time)


def _named(layout: Layout, source: int) -> str:
    names = [place if column.name is None else column.name for place, column in enumerate(layout.columns)]
    return f"the columns {names[:source] + names[source + 1 :]}"


def _as_table(X: Any, steps: int | None) -> Any:
    """A dict may give one value for all the steps."""
    if not isinstance(X, Mapping):
        return pd.Series(X) if isinstance(X, pd.Index) else X
    if all(np.ndim(values) == 0 for values in X.values()):
        require_count(steps, "steps")
        return pd.DataFrame(X, range(steps or 0))
    return pd.DataFrame(X)


def _holds_the_time(X: Any, layout: Layout, source: int) -> bool:
    if len(layout.columns) == 1:
        return True
    if layout.names and hasattr(X, "columns"):
        return layout.names[source] in list(getattr(X, "column_names", X.columns))
    return np.shape(X)[1:] == (layout.count if isinstance(X, Tensor) else len(layout.columns),)
