"""The figure of a forecast, after the history that leads up to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpframe.data.inputs import as_vector, to_host
from gpframe.data.timeline import as_index, time_column
from gpframe.errors import InputError
from gpframe.posterior.times import named_time

# The history that is shown has this many times the forecast's length, so that the forecast stays wide enough to read.
_HORIZONS_SHOWN = 6
# It has at least this many times, which a line across the figure still resolves.
_FEWEST_SHOWN = 200


@dataclass(frozen=True)
class Chart:
    """All by time, in ascending order. ``bands`` has a forecast for each level, the widest first."""

    history: pd.Series
    bands: dict[float, pd.DataFrame]
    held_out: pd.Series | None

    @classmethod
    def of(
        cls, estimator: Any, steps: int | None, X: Any, y: Any, time: Any, exposure: Any, level: float, check: bool
    ) -> "Chart":
        if not hasattr(estimator, "forecast"):
            raise InputError("Forecasts are drawn for regressors only")
        if steps is None and X is None:
            raise InputError(
                "Say what to forecast: plot('forecast', steps=24), or plot('forecast', X, y) with held-out rows"
            )
        bands = {
            own: estimator.forecast(steps, own, X=X, exposure=exposure, time=time, check=check and own == level)
            for own in ([level, 0.5] if level > 0.5 else [level])
        }
        data, ahead = estimator._fitted.model.data, bands[level].index
        source = time_column(data.layout, named_time(estimator._fitted.model, time))
        times = to_host(data.unfilled()[:, data.layout.sources.index(source)])
        shown = times >= np.unique(times[~np.isnan(times)])[-max(_HORIZONS_SHOWN * ahead.nunique(), _FEWEST_SHOWN) :][0]
        history = pd.Series(to_host(data.given_y)[shown], as_index(data.layout.columns[source], times[shown]))
        held_out = None if y is None else pd.Series(to_host(as_vector(y, "y", len(ahead))), ahead).sort_index()
        return cls(history.sort_index(), {own: table.sort_index() for own, table in bands.items()}, held_out)

    def draw(self, pyplot: Any, colour: str, past_colour: str, held_out_colour: str) -> Any:
        figure, axes = pyplot.subplots(figsize=(8, 4.2))
        # A line through rows that share a time would zigzag.
        style = "-" if self.history.index.is_unique else "."
        axes.plot(
            _along(self.history),
            self.history,
            style,
            color=past_colour,
            linewidth=1,
            markersize=3,
            label="Training data",
        )
        widest = next(iter(self.bands.values()))
        x, joined = _along(widest), widest.index.is_unique and len(widest) > 1
        for (level, table), alpha in zip(self.bands.items(), (0.18, 0.3), strict=False):
            band, width = (axes.fill_between, 0) if joined else (axes.vlines, 4)
            band(
                x,
                table.lower,
                table.upper,
                color=colour,
                alpha=alpha,
                linewidth=width,
                label=f"{100 * level:g}% interval",
            )
        axes.plot(x, widest["mean"], "-" if joined else ".", color=colour, linewidth=1.2, label="Forecast")
        if self.held_out is not None:
            size = float(np.clip(600 / len(x), 3, 14))
            axes.scatter(x, self.held_out, size, held_out_colour, linewidths=0, label="Held-out data", zorder=3)
        if x.dtype.kind == "M":
            from matplotlib.dates import ConciseDateFormatter

            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        unit = " (days)" * isinstance(widest.index, pd.TimedeltaIndex)
        axes.set(xlabel=f"{widest.index.name}{unit}", ylabel="y")
        axes.margins(x=0.01)
        figure.legend(loc="outside upper center", ncols=5, markerscale=1.8, columnspacing=1.2)
        return figure


def _along(table: pd.Series | pd.DataFrame) -> np.ndarray:
    """Dates on their own zone's clock, and durations in days."""
    index = table.index.to_timestamp() if isinstance(table.index, pd.PeriodIndex) else table.index
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    return (index / pd.Timedelta(days=1) if isinstance(index, pd.TimedeltaIndex) else index).to_numpy()
