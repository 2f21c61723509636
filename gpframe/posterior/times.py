"""What a fitted kernel says about time, where the columns alone do not."""

from typing import Any

import torch

from gpframe.data.steps import Even
from gpframe.data.timeline import Timeline
from gpframe.kernels.timeseries import TimeSeries
from gpframe.model.joint import Model


def named_time(model: Model, given: Any) -> Any:
    """The time column that the user gives, or else the one that a :class:`TimeSeries` kernel runs along."""
    layout = model.data.layout
    if (
        given is not None
        or len(layout.columns) == 1
        or not any(isinstance(node, TimeSeries) for node in model.kernel.walk())
    ):
        return given
    places = torch.arange(layout.count, dtype=torch.float64, device=model.space.device)[None]
    found = {float(seen[0, 0]) for node, seen in model.kernel.visit(places) if isinstance(node, TimeSeries)}
    return layout.sources[int(found.pop())] if len(found) == 1 and found <= set(range(layout.count)) else None


def naive_season(model: Model, timeline: Timeline) -> int:
    """The calendar's season in steps. Numbers without a calendar take the shortest season of a :class:`TimeSeries`."""
    step = timeline.step
    if step.season > 1 or timeline.column.kind != "number" or not isinstance(step, Even):
        return step.season
    periods = [
        period for node in model.kernel.walk() if isinstance(node, TimeSeries) for period in node.settings.periods
    ]
    return max(round(min(periods) / step.size), 1) if periods else 1
