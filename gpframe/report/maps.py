"""A map of the predictions over two columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.columns import Column
from gpframe.data.layout import Layout
from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.sphere import Sphere

# A map has this many cells each way, which any solver predicts in a few seconds.
_CELLS = 110
# More rows than this would hide the mean, so they are drawn over the uncertainty alone.
_MOST_ON_MEAN = 1500
# Of more rows than this, a random sample is drawn.
_MOST_DOTS = 6000
# A map of the Earth keeps its true shape unless that is more than this many times as wide as tall, or the reverse.
_MOST_OBLONG = 3.0
_MILLISECONDS_A_DAY = 86400e3


@dataclass(frozen=True)
class Dots:
    """Rows to mark on a map, with their observations if those are known."""

    X: Tensor
    y: Tensor | None
    colour: str
    label: str


@dataclass(frozen=True)
class _Axis:
    """One column, and the edges of the map's cells along it. Longitudes are counted eastwards from ``west``."""

    column: Column
    label: str
    place: int
    edges: Tensor
    west: float | None

    @classmethod
    def of(cls, layout: Layout, index: int, rows: Tensor, role: str | None) -> "_Axis":
        column, place = layout.columns[index], layout.sources.index(index)
        if not column.is_ordered:
            raise InputError(f"Column {column.name!r} is a {column.kind}, so it cannot be an axis of a map")
        values = rows[:, place][~rows[:, place].isnan()]
        west = _western_end(values) if role == "longitude" else None
        values = _east_of(values, west)
        low, high = float(values.min()), float(values.max())
        # The outer cells are centred on the outer rows, since a kernel may refuse anything beyond them.
        margin = (high - low) / (2 * (_CELLS - 1)) or 1.0
        low, high = low - margin, high + margin
        if role == "latitude":
            low, high = max(low, -90), min(high, 90)
        label = (role or f"column {index}") if column.name is None else str(column.name)
        return cls(column, label, place, torch.linspace(low, high, _CELLS + 1, dtype=rows.dtype), west)

    @property
    def centres(self) -> Tensor:
        return (self.edges[:-1] + self.edges[1:]) / 2

    def shown(self, values: Tensor) -> np.ndarray:
        found = values.numpy()
        return (found * _MILLISECONDS_A_DAY).astype("datetime64[ms]") if self.column.kind == "date" else found

    def of_rows(self, rows: Tensor) -> np.ndarray:
        return self.shown(_east_of(rows[:, self.place], self.west))


def _western_end(longitudes: Tensor) -> float | None:
    """The longitude after the widest empty stretch, or None if the rows are compact enough as they are."""
    ordered = longitudes[longitudes.remainder(360).argsort()]
    gaps = ordered.remainder(360).diff(prepend=ordered[-1:].remainder(360) - 360)
    saved = float(longitudes.max() - longitudes.min()) - (360 - float(gaps.max()))
    # Rows all round the world keep their own meridians, since another cut would save next to nothing.
    return float(ordered[gaps.argmax()]) if saved > 45 else None


def _east_of(values: Tensor, west: float | None) -> Tensor:
    return values if west is None else west + (values - west).remainder(360)


def longitude_and_latitude(kernel: Kernel, layout: Layout) -> list[int] | None:
    """The columns of the first :class:`Sphere` that sees the table's own."""

    def find(node: Kernel, given: Tensor) -> list[int] | None:
        if node.category_codes:
            return None
        seen = node.select(given)
        if isinstance(node, Sphere):
            return [layout.sources[int(place)] for place in seen[0].flip(0)]
        if node.inputs_of_parts(seen) is not seen:
            return None
        return next(filter(None, (find(part, seen) for part in node.parts)), None)

    return find(kernel, torch.arange(layout.count, dtype=torch.float64, device="cpu")[None])


def draw(estimator: Any, pyplot: Any, pair: Sequence[int], typical: Tensor, dots: Sequence[Dots]) -> Any:
    """The first of the ``pair`` of columns runs across. The other columns stay at their values in ``typical``."""
    model = estimator._fitted.model
    layout, rows = model.data.layout, torch.cat([group.X for group in dots])
    earth = longitude_and_latitude(model.kernel, layout)
    roles = dict(zip(earth or (), ("longitude", "latitude"), strict=False))
    across, up = (_Axis.of(layout, index, rows, roles.get(index)) for index in pair)
    grid = typical.repeat(_CELLS**2, 1)
    grid[:, [up.place, across.place]] = torch.cartesian_prod(up.centres, across.centres)
    grid = grid[:, [place for place in range(layout.count) if place not in layout.flags]]

    shape = _true_shape(across, up) if list(pair) == earth else None
    size = (11, 1.3 + 4.2 * min(shape or 0.85, 1.3))
    figure, panels = pyplot.subplots(1, 2, sharex=True, sharey=True, figsize=size, layout="compressed")
    meshes = []
    for axes, (title, values, style, ticks) in zip(panels, _layers(estimator, grid, pyplot), strict=True):
        cells = across.shown(across.edges), up.shown(up.edges), values.reshape(_CELLS, _CELLS)
        meshes.append(axes.pcolormesh(*cells, rasterized=True, **style))
        bar = figure.colorbar(meshes[-1], cax=axes.inset_axes((1.02, 0, 0.04, 1)))
        if ticks:
            bar.set_ticks(range(len(ticks)), labels=ticks)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set(xlabel=across.label, box_aspect=shape)
        axes.grid(False)
    panels[0].set_ylabel(up.label)
    if across.column.kind == "date":
        figure.autofmt_xdate()
    elif across.west is not None:
        panels[0].xaxis.set_major_formatter(lambda degrees, _: f"{180 - (180 - degrees) % 360:g}")
    for group in dots:
        _mark(panels, meshes[0], across, up, group, float(np.clip(1500 / len(rows), 0.6, 10)))
    note = "The other columns are at typical values" if len(layout.columns) > 2 else None
    legend = figure.legend(loc="outside upper center", ncols=2, title=note)
    for handle in legend.legend_handles:
        handle.set_sizes([14])
    return figure


def _true_shape(longitude: _Axis, latitude: _Axis) -> float | None:
    """Height over width, with a degree of longitude as long as it is at the middle latitude."""
    width, height = (float(axis.edges[-1] - axis.edges[0]) for axis in (longitude, latitude))
    shape = height / (width * math.cos(math.radians(float(latitude.edges.mean()))))
    return shape if 1 / _MOST_OBLONG <= shape <= _MOST_OBLONG else None


def _layers(estimator: Any, grid: Tensor, pyplot: Any) -> list[tuple[str, Tensor, dict[str, Any], list[str]]]:
    """For each panel: a title, the values, how to colour them, and any names for the colours."""
    if not hasattr(estimator, "classes_"):
        mean, std = (values.cpu() for values in estimator.predict(grid, return_std=True))
        unit = "" if estimator._fitted.model.data.log_exposure is None else ", at one unit of exposure"
        return [
            (f"Predicted mean{unit}", mean, {"cmap": "viridis"}, []),
            (f"Standard deviation of a new observation{unit}", std, {"cmap": "Blues"}, []),
        ]
    chance, winner = torch.as_tensor(estimator.predict_proba(grid)).cpu().max(1)
    names = [str(label) for label in estimator.classes_]
    palette = {"cmap": pyplot.get_cmap("viridis", len(names)), "vmin": -0.5, "vmax": len(names) - 0.5}
    return [
        ("Most probable class", winner, palette, names),
        ("Probability of another class", 1 - chance, {"cmap": "Blues", "vmin": 0}, []),
    ]


def _mark(panels: Any, mesh: Any, across: _Axis, up: _Axis, dots: Dots, size: float) -> None:
    """Over the mean, a row takes the colour of its own y, so that one which the model misses stands out."""
    present = (~dots.X[:, [across.place, up.place]].isnan().any(1)).nonzero()[:, 0]
    chosen = present[np.sort(np.random.default_rng(0).permutation(len(present))[:_MOST_DOTS])]
    where = across.of_rows(dots.X[chosen]), up.of_rows(dots.X[chosen])
    label = dots.label if len(chosen) == len(present) else f"{dots.label} ({len(chosen):,} of {len(present):,} rows)"
    panels[1].scatter(*where, size, dots.colour, linewidths=0, label=label, clip_on=False)
    if dots.y is not None and len(present) <= _MOST_ON_MEAN:
        colours = mesh.to_rgba(dots.y[chosen].numpy())
        panels[0].scatter(*where, 3 * size, colours, edgecolors=dots.colour, linewidths=0.5, clip_on=False)
