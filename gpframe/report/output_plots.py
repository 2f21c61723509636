"""Figures of a model of several outputs: one output's figure for each, side by side, or their correlations."""

import math
from typing import Any

import numpy as np

from gpframe.data.outputs import per_output, read_columns
from gpframe.errors import InputError
from gpframe.posterior.outputs import Outputs
from gpframe.report import plots

# More panels than this would be too small to read.
_MOST_PANELS = 12
# The panels are drawn at this share of the height that they have alone, if they are wide.
_SHRUNK = 0.75


class _Panels:
    """Stands in for pyplot, and gives each output's plot the next panel of one figure."""

    def __init__(self, pyplot: Any, count: int) -> None:
        self.pyplot, self.count, self.get_cmap = pyplot, count, pyplot.get_cmap
        self.figure: Any = None
        self._free: list[Any] = []

    def subplots(self, *shape: int, figsize: tuple[float, float], layout: Any = None, **options: Any) -> Any:
        if self.figure is None:
            width, height = figsize
            across = min(self.count, 3) if width < 1.5 * height and width < 5 else 1 + (self.count > 4)
            down, height = math.ceil(self.count / across), height * (_SHRUNK if 5 < width < 10 else 1)
            self.figure = self.pyplot.figure(figsize=(width * across, height * down))
            self._free = list(self.figure.subfigures(down, across, squeeze=False).flat)
        panel = self._free.pop(0)
        return panel, panel.subplots(*shape, **options)


def draw(
    several: Any, kind: str | None, X: Any, y: Any, column: Any = None, exposure: Any = None, steps: int | None = None
) -> Any:
    fit: Outputs = several.fit
    if kind == "correlation":
        return plots.styled(lambda pyplot: _correlation(fit, pyplot))
    if y is not None and X is None:
        raise InputError("plot was given y without X")
    rows = None if X is None else X if kind == "forecast" or steps is not None else several.read(X)
    count = steps or 0 if X is None else len(rows)  # type: ignore[arg-type]
    values = None if y is None else read_columns(y, several.names, count)
    exposures = per_output(exposure, "exposure", several.names, count, values)

    def make(pyplot: Any) -> Any:
        panels = _Panels(pyplot, min(len(fit), _MOST_PANELS))
        for output, own in enumerate(
            several.regressors(latent=kind in ("components", "hyperparameters"))[: panels.count]
        ):
            held_out = [rows, None, exposures[output]]
            if values is not None and (kept := (~values[:, output].isnan()).nonzero()[:, 0].tolist()):
                held_out = [_taken(given, kept) for given in (rows, values[:, output], exposures[output])]
            panel = plots.maker(own, kind, held_out[0], held_out[1], column, held_out[2], steps)(panels)
            _name(panel, fit.table.title(output), first=output == 0)
        if len(fit) > panels.count:
            panels.figure.suptitle(f"The first {panels.count} of {len(fit)} outputs. model.outputs_ draws any other")
        return panels.figure

    return plots.styled(make)


def _taken(given: Any, rows: list[int]) -> Any:
    if given is None or not np.ndim(given):
        return given
    return (
        given.iloc[rows] if hasattr(given, "iloc") else (np.asarray(given) if isinstance(given, list) else given)[rows]
    )


def _name(panel: Any, name: str, first: bool) -> None:
    """All the panels have the same legend, so only the first keeps it."""
    for legend in [] if first else list(panel.legends):
        legend.remove()
    if (label := panel.axes[0].get_ylabel()).split(" ")[0] == "y" and len(panel.axes) == 1:
        panel.axes[0].set_ylabel(name + label[1:])
    else:
        panel.supylabel(name, fontweight="bold", fontsize="medium")


def _correlation(fit: Outputs, pyplot: Any) -> Any:
    names, side = [fit.table.title(output) for output in range(len(fit))], min(2.8 + 0.3 * len(fit), 12)
    figure, axes = pyplot.subplots(figsize=(side + 0.8, side))
    figure.colorbar(axes.imshow(fit.correlation, cmap="RdBu", vmin=-1, vmax=1), label="Correlation", shrink=0.8)
    axes.set_xticks(range(len(fit)), names, rotation=45, horizontalalignment="right")
    axes.set_yticks(range(len(fit)), names)
    axes.grid(False)
    for (row, place), value in np.ndenumerate(fit.correlation) if len(fit) <= _MOST_PANELS else ():
        axes.text(place, row, f"{value:.2f}", ha="center", va="center", color="white" if abs(value) > 0.6 else "black")
    return figure
