"""Figures of a fitted model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.inputs import as_vector
from gpframe.errors import InputError, require_extra, unknown
from gpframe.model import exposure as exposures
from gpframe.posterior import components, importance, loo, probabilities
from gpframe.posterior.fitted import Fitted
from gpframe.report import forecasts, maps
from gpframe.report.summary import entry_names
from gpframe.solvers.base import Uncertainty

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#444444"
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#EBEBEB",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.dpi": 130,
    "text.parse_math": False,  # A column called "$ per $" is text.
    "text.usetex": False,
}
_GRID, _MOST_DOTS, _MOST_PANELS = 800, 3000, 24
#: Makes a figure with the pyplot that it is given.
Maker = Callable[[Any], Any]


@dataclass(frozen=True)
class _Request:
    estimator: Any
    fit: Fitted
    X: Tensor | None
    y: Tensor | None
    column: Any
    pyplot: Any
    log_exposure: Tensor | None = None

    @property
    def classifies(self) -> bool:
        return hasattr(self.estimator, "classes_")


def usual_kind(estimator: Any, column: Any = None) -> str:
    """A map for two columns that are not categories, whether they are the model's or were chosen, and else the fit."""
    if column is not None:
        return "map" if isinstance(column, list | tuple) else "fit"
    kinds = [described.kind for described in estimator._fitted.model.data.layout.columns]
    if "sequence" in kinds:
        return "calibration"
    return "map" if len(kinds) == 2 and "category" not in kinds else "fit"


def draw(estimator: Any, kind: str | None, X: Any, y: Any, column: Any, exposure: Any, steps: int | None) -> Any:
    return styled(maker(estimator, kind, X, y, column, exposure, steps))


def maker(estimator: Any, kind: str | None, X: Any, y: Any, column: Any, exposure: Any, steps: int | None) -> Maker:
    if kind is None:
        kind = usual_kind(estimator, column) if steps is None else "forecast"
    if not isinstance(kind, str) or kind not in [*_KINDS, "forecast"]:
        raise unknown("kind of plot", kind, [*_KINDS, "forecast"])
    if kind == "forecast":
        return forecast_maker(estimator, steps, X, y, column, exposure)
    if steps is not None:
        raise InputError(f"Only plot('forecast') takes steps, and this is plot({kind!r})")
    fit = estimator._fitted
    rows = None if X is None else estimator._read(X).detach().cpu()
    if y is not None:
        if rows is None:
            raise InputError("plot was given y without X")
        y = as_vector(estimator._codes(y) if hasattr(estimator, "classes_") else y, "y", len(rows)).cpu()
        exposure = exposures.read_with_y(exposure, len(rows), fit.model.likelihood, fit.model.data)
    elif exposure is not None:
        raise InputError("plot was given exposure without the held-out X and y that it belongs to")
    return lambda pyplot: _KINDS[kind](_Request(estimator, fit, rows, y, column, pyplot, exposure))


def forecast_maker(
    estimator: Any, steps: int | None, X: Any, y: Any, time: Any, exposure: Any, level: float = 0.95, check: bool = True
) -> Maker:
    chart = forecasts.Chart.of(estimator, steps, X, y, time, exposure, level, check)
    return lambda pyplot: chart.draw(pyplot, BLUE, GREY, ORANGE)


def styled(make: Maker) -> Any:
    pyplot = require_extra("matplotlib.pyplot", "plot")
    with pyplot.rc_context(_STYLE), torch.no_grad():
        figure = make(pyplot)
        figure.draw_without_rendering()  # Tick labels are made late, and must be made under this style.
    return figure


def _most_important(fit: Fitted, count: int) -> list[int]:
    """The columns that move the prediction most. Categories come last, since nothing can be drawn along them."""
    columns = fit.model.data.layout.columns
    shares = np.zeros(len(columns))
    if sum(column.is_ordered for column in columns) > count:
        shares += list(importance.shares(fit, importance.single_columns(fit.model)).values())
    return np.argsort([not column.is_ordered for column in columns] - shares, kind="stable")[:count].tolist()


def _typical_row(fit: Fitted) -> Tensor:
    """Each number's median, and each category's commonest value."""
    layout, training = fit.model.data.layout, fit.model.data.X.cpu()
    typical = training.median(0).values
    typical[list(layout.flags)] = 0
    for source, described in enumerate(layout.columns):
        if described.kind == "category":
            span = layout.select([source])[1][: len(described.categories) + 1]
            typical[span] = torch.eye(len(span), dtype=typical.dtype)[training[:, span].sum(0).argmax()]
    return typical


class _Sweep:
    """Rows that run along one column, with the others held at a typical training row's values."""

    def __init__(self, request: _Request) -> None:
        model = request.fit.model
        layout, training = model.data.layout, model.data.X.cpu()
        if isinstance(request.column, list | tuple):
            raise InputError(f"Only plot('map') takes two columns, and this plot takes one; got {request.column!r:.80}")
        column = _most_important(request.fit, 1)[0] if request.column is None else request.column
        chosen, places = layout.select([column])
        self.column, self.place = chosen.columns[0], places[0]
        if not self.column.is_ordered:
            raise InputError(
                f"Column {self.column.name or column!r} is a {self.column.kind}, so there is nothing to draw along"
            )
        self.alone = len(layout.columns) == 1
        self.label = (
            str(self.column.name) if self.column.name is not None else "x" if self.alone else f"column {column}"
        )
        seen = (
            training[:, self.place]
            if request.X is None
            else torch.cat([training[:, self.place], request.X[:, self.place]])
        )
        seen = seen[~seen.isnan()]
        margin = 0.05 * float(seen.max() - seen.min()) * (request.X is None) + float(seen.max() == seen.min())
        typical = _typical_row(request.fit)
        self.rows = typical.repeat(_GRID, 1)
        self.rows[:, self.place] = torch.linspace(seen.min() - margin, seen.max() + margin, _GRID, dtype=typical.dtype)

    def along(self, rows: Tensor) -> np.ndarray:
        values = rows[:, self.place].cpu().numpy()
        return (values * 86400e3).astype("datetime64[ms]") if self.column.kind == "date" else values

    def name_axis(self, axes: Any) -> None:
        axes.set_xlabel(self.label if self.alone else f"{self.label}, with the other columns at typical values")
        axes.margins(x=0)


def _fit(request: _Request) -> Any:
    sweep, data, ensemble = _Sweep(request), request.fit.model.data, request.fit.ensemble
    figure, axes = request.pyplot.subplots(figsize=(8, 4.2))
    x = sweep.along(sweep.rows)
    sweep.name_axis(axes)
    if request.classifies:
        lines = axes.plot(x, probabilities.predict(request.fit, sweep.rows, request.estimator.sharpness_))
        axes.legend(
            lines,
            [f" {label}" for label in request.estimator.classes_],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
        axes.set(ylabel="Probability", ylim=(-0.02, 1.02))
        return figure
    # Counts are drawn per unit of exposure. Their scatter depends on the exposure, so the bands take a typical one.
    typical = None if data.log_exposure is None else data.log_exposure.median().expand(_GRID)
    bands = ensemble.quantiles(sweep.rows, [0.025, 0.25, 0.75, 0.975], False, None, typical)
    low, inner_low, inner_high, high = _per_unit(bands, typical)
    axes.fill_between(x, low, high, color=BLUE, alpha=0.18, linewidth=0, label="95% interval")
    axes.fill_between(x, inner_low, inner_high, color=BLUE, alpha=0.3, linewidth=0, label="50% interval")
    axes.plot(x, ensemble.moments(sweep.rows, Uncertainty.NONE, False).mean, color=BLUE, linewidth=1.2, label="Mean")
    for rows, y, colour, label in [
        (data.unfilled(), _per_unit(data.given_y, data.log_exposure), GREY, "Training data"),
        (request.X, None if request.y is None else _per_unit(request.y, request.log_exposure), ORANGE, "Held-out data"),
    ]:
        if rows is not None and y is not None:
            present = ~rows[:, sweep.place].isnan()
            rows, y = rows[present], y[present]
            step, size = max(math.ceil(len(y) / _MOST_DOTS), 1), float(np.clip(2000 / len(data), 3, 14))
            faint = 0.8 if sweep.alone else 0.25  # These rows differ in the other columns too.
            axes.scatter(
                sweep.along(rows[::step]),
                y[::step].cpu(),
                size,
                colour,
                alpha=faint,
                linewidths=0,
                label=label,
                zorder=3,
            )
    axes.set_ylabel("y" if typical is None else "y per unit of exposure")
    if typical is not None:
        axes.set_title(f"Intervals are at the median exposure, {typical[0].exp():,.4g}", fontsize="small", loc="left")
    figure.legend(loc="outside upper center", ncols=5, markerscale=1.8)
    return figure


def _per_unit(counts: Tensor, log_exposure: Tensor | None) -> Tensor:
    return counts if log_exposure is None else counts / log_exposure.exp().to(counts.device)


def _map(request: _Request) -> Any:
    model, chosen = request.fit.model, request.column
    data, layout = model.data, model.data.layout
    if len(layout.columns) < 2:
        raise InputError("A map needs two input columns, and this model has one. Use plot('fit')")
    if chosen is None:
        pair = maps.longitude_and_latitude(model.kernel, layout) or sorted(_most_important(request.fit, 2))
    else:
        listed = chosen if isinstance(chosen, list | tuple) else []
        pair = [layout.sources[layout.select([column])[1][0]] for column in listed]
        if len(pair) != 2 or pair[0] == pair[1]:
            raise InputError(f"A map takes two different columns, as in column=(across, up); got {chosen!r:.80}")
    dots = [maps.Dots(data.unfilled().cpu(), _per_unit(data.given_y, data.log_exposure).cpu(), GREY, "Training data")]
    if request.X is not None:
        y = None if request.y is None else _per_unit(request.y, request.log_exposure)
        dots.append(maps.Dots(request.X, y, ORANGE, "Held-out data"))
    return maps.draw(request.estimator, request.pyplot, pair, _typical_row(request.fit), dots)


def _components(request: _Request) -> Any:
    if request.classifies:
        raise InputError("Components are drawn for regressors only")
    sweep = _Sweep(request)
    parts, x = components.split(request.fit, sweep.rows), sweep.along(sweep.rows)
    figure, panels = request.pyplot.subplots(len(parts), sharex=True, figsize=(8, 0.6 + 1.5 * len(parts)))
    for axes, (label, part) in zip(panels, parts.items(), strict=True):
        axes.fill_between(
            x, part.mean - 1.96 * part.std, part.mean + 1.96 * part.std, color=BLUE, alpha=0.2, linewidth=0
        )
        axes.plot(x, part.mean, color=BLUE, linewidth=1.1)
        axes.set_title(label, loc="left", fontsize="medium")
        axes.margins(x=0)
    sweep.name_axis(panels[-1])
    return figure


def _calibration(request: _Request) -> Any:
    fit, X, y = request.fit, request.X, request.y
    held_out = X is not None and y is not None
    y = y if X is not None and y is not None else fit.model.data.given_y.cpu()
    if request.classifies:
        if X is not None and held_out:
            found = probabilities.predict(fit, X, request.estimator.sharpness_).numpy()
        else:
            found = request.estimator.loo().probabilities
        claimed, happened = found.ravel(), np.eye(found.shape[1])[y.long()].ravel()
        bins = np.unique(np.minimum(claimed * 10, 9).astype(int), return_inverse=True)[1]
        counts, names = np.bincount(bins), ("Predicted probability", "Observed frequency")
        stated, observed = np.bincount(bins, claimed) / counts, np.bincount(bins, happened) / counts
    else:
        stated, counts = np.array([*np.linspace(0.1, 0.9, 9), 0.95]), np.full(10, len(y))
        levels, names = (
            [*(1 - stated) / 2, *(1 + stated) / 2],
            ("Stated probability of the interval", "Share of rows inside it"),
        )
        if X is not None and held_out:
            ends = fit.ensemble.quantiles(X, levels, False, None, request.log_exposure)
        else:
            ends = loo.held_out(fit)[0].quantiles(levels).cpu()
        observed = ((ends[:10] <= y) & (y <= ends[10:])).double().mean(1).numpy()
    figure, axes = request.pyplot.subplots(figsize=(4.4, 4.4))
    chance = 1.96 * np.sqrt(stated * (1 - stated) / counts)
    axes.fill_between(
        stated, stated - chance, stated + chance, color=GREY, alpha=0.12, linewidth=0, label="Within chance"
    )
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    axes.plot(
        stated,
        observed,
        "o-",
        color=BLUE,
        markersize=4,
        clip_on=False,
        label="Held-out rows" if held_out else "Leave-one-out",
    )
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=names[0], ylabel=names[1], aspect=1)
    axes.legend(loc="upper left")
    return figure


def _hyperparameters(request: _Request) -> Any:
    space, draws = request.fit.model.space, request.fit.result.draws
    if draws is None:
        raise InputError("This plot needs posterior draws; fit with inference='laplace', 'svi' or 'nuts'")
    names = [name for slot in space.free_slots for name in entry_names(slot)][-_MOST_PANELS:]
    wide = min(len(names), 4 if len(names) > 6 else 3)
    tall = math.ceil(len(names) / wide)
    figure, panels = request.pyplot.subplots(tall, wide, figsize=(2.7 * wide, 0.3 + 1.8 * tall), squeeze=False)
    for axes in panels.flat[len(names) :]:
        axes.remove()
    logs = draws.reshape(-1, draws.shape[-1])
    for axes, name, free, values in zip(
        panels.flat, names, logs.T[-len(names) :], space.natural(logs).T[-len(names) :], strict=False
    ):
        ticks = np.quantile(free, [0.025, 0.5, 0.975])
        axes.hist(free, 35, color=BLUE, alpha=0.55)
        axes.plot(ticks[::2], [0, 0], color=GREY, linewidth=4, clip_on=False, solid_capstyle="butt", zorder=3)
        axes.set_xticks(ticks, [f"{value:.3g}" for value in np.interp(ticks, np.sort(free), values[free.argsort()])])
        axes.set_title(name, fontsize="medium")
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    figure.supxlabel("Median and 95% credible interval. Positive values are on a log scale", fontsize="small")
    return figure


def _importance(request: _Request) -> Any:
    shares = sorted(request.estimator.importance().items(), key=lambda item: item[1])[-_MOST_PANELS:]
    figure, axes = request.pyplot.subplots(figsize=(6, 0.9 + 0.3 * len(shares)))
    names = [f"column {name}" if isinstance(name, int) else str(name) for name, _ in shares]
    bars = axes.barh(range(len(shares)), [100 * share for _, share in shares], color=BLUE, tick_label=names)
    axes.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
    axes.set_xlabel("Share in moving the prediction (%)")
    axes.margins(x=0.1)
    axes.grid(axis="y", visible=False)
    return figure


_KINDS: dict[str, Callable[[_Request], Any]] = {
    "fit": _fit,
    "map": _map,
    "components": _components,
    "calibration": _calibration,
    "hyperparameters": _hyperparameters,
    "importance": _importance,
}
