"""The structural model of a time series, as one kernel.

It is a weighted sum of simpler kernels whose shapes are fixed, so it is linear in its hyperparameters. On evenly spaced
times each shape is read from a table of lags, which is worked out once.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.months import YEAR, in_even_months
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs, tracked
from gpframe.kernels.linear import Linear
from gpframe.kernels.markov import MarkovTerm, View
from gpframe.kernels.matern import Matern
from gpframe.kernels.oscillator import Oscillator
from gpframe.kernels.season import Season
from gpframe.kernels.spectra import Finite
from gpframe.kernels.tangents import Linearization, Tangent
from gpframe.kernels.walks import DampedTrend, OfTime, RandomWalk, origin_before
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper

#: The calendar's seasons, by their periods in days.
CALENDAR = {1.0: "daily", 7.0: "weekly", YEAR: "yearly"}
#: A season has at most this many harmonics by default, which give each day of a year a value of its own.
MOST_HARMONICS = 183
# Where the step is not known, a season has this many, which give each month of a year a value of its own.
_USUAL_HARMONICS = 6
# The harmonics of a season's smooth part have variances that fall with this power of their order.
_SMOOTH_DECAY = 3.0
# It has at most this many. The last has under a thousandth of the variance.
_SMOOTH_HARMONICS = 12
# A time is on the grid if it is within this many steps of it, which allows only for rounding.
_ON_GRID = 1e-7
# The table of lags is for at most this many steps. Beyond, it would cost more than the formula that it replaces.
_LONGEST_TABLE = 2**16


@dataclass(frozen=True)
class Shape:
    """One term: the entry of the hyperparameters that it is multiplied by, its component, and its bound kernel.

    ``season`` is the number of its period, and ``component`` is ``"trend"``, ``"short-term memory"`` or ``"season"``.
    """

    variance: str
    component: str
    season: int | None
    kernel: Kernel


class TimeSeries(OfTime):
    """k = trend + short-term memory + a season for each period: the default model of a column of dates.

    The trend is a :class:`RandomWalk`, a brief and a lasting :class:`DampedTrend`, a line, a slow bend, and an
    :class:`Oscillator` for swings such as the business cycle. The memory is ``Matern(0.5)``. Each season is a smooth
    :class:`Season` and a detailed one, and each of those again with a drift. Only their variances are learnt, with
    time counted in ``time_scale``. A fit reads the settings that are None from the rows.

    >>> [part.label for part in TimeSeries(periods=[12]).summands()]
    ['trend', 'short-term memory', 'season of 12']
    """

    positional = ("periods",)
    level_var = Hyper(1.0, "variance")
    slope_var = Hyper(1.0, "variance")
    long_slope_var = Hyper(1.0, "variance")
    line_var = Hyper(1.0, "variance")
    bend_var = Hyper(1.0, "variance")
    cycle_var = Hyper(1.0, "variance")
    memory_var = Hyper(1.0, "variance")
    season_var = Hyper(1.0, "variance", size="seasons")
    detail_var = Hyper(1.0, "variance", size="seasons")
    season_drift_var = Hyper(1.0, "variance", size="seasons")
    detail_drift_var = Hyper(1.0, "variance", size="seasons")

    class Settings(hyperparameters.Settings):
        periods: tuple[PositiveFloat, ...] = Field(
            default=(), max_length=8, description="Each season's period, in days for a column of dates."
        )
        step: PositiveFloat | None = Field(default=None, description="The usual time from one row to the next.")
        time_scale: PositiveFloat | None = Field(
            default=None, description="The unit of damping and memory: a year of months or quarters, or 12 steps."
        )
        damping: tuple[PositiveFloat, PositiveFloat] = Field(
            default=(0.5, 4.0), description="How many time scales the two kinds of change in the slope last."
        )
        bend: PositiveFloat = Field(default=60.0, description="The period of the trend's slow bend, in time scales.")
        cycle: tuple[PositiveFloat, PositiveFloat] = Field(
            default=(3.0, 5.0), description="How many time scales the cycle keeps its phase, and its period in them."
        )
        memory: PositiveFloat = Field(default=0.4, description="How many time scales the memory lasts.")
        drift: tuple[PositiveFloat, PositiveFloat] = Field(
            default=(20.0, 20.0), description="How many periods a season's smooth drift lasts, and its detailed one."
        )
        harmonics: tuple[PositiveInt, ...] | None = Field(
            default=None, description="How many each season has. The default is all that the step resolves."
        )
        drifting_harmonics: PositiveInt = Field(default=MOST_HARMONICS, description="At most this many of them drift.")
        month_start: float | None = Field(
            default=None, description="Count dates in equal months, which start this many days after the first."
        )
        origin: float | None = Field(default=None, description="A time before the rows, from which the trend grows.")

        @property
        def seasons(self) -> int:
            return len(self.periods)

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if self.harmonics is not None and len(self.harmonics) != len(self.periods):
                raise ValueError("harmonics needs one number for each period")
            if len(set(self.periods)) < len(self.periods):
                raise ValueError("the periods must differ")
            return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: If it stands for one of its summands, that summand's terms.
        self._only: list[int] | None = None
        if not self.settings.periods:
            self.hypers = {name: hyper for name, hyper in self.hypers.items() if hyper.size != "seasons"}
            self._values = {name: self._values[name] for name in self.hypers}

    @classmethod
    def example(cls) -> Self:
        return cls(periods=[1.0])

    def example_inputs(self, X: Tensor) -> Tensor:
        return X[..., :1].abs()

    def recentre(self, X: Tensor) -> None:
        if self.settings.origin is None:
            first, last = self.clock(torch.stack([X.min(), X.max()])).tolist()
            self.settings = self.settings.model_copy(update={"origin": origin_before(first, last)})

    # The terms.

    @property
    def _form(self) -> "_Form":
        return _form_of(self.settings)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The terms, in the order of the hyperparameters. Their kernels take times in time scales from the origin."""
        return self._form.shapes(torch.device("cpu"))

    def season_name(self, period: float) -> str:
        dated = bool(self.layout.columns) and self.layout.columns[0].kind in ("date", "duration")
        return (
            f"{CALENDAR[period]} season" if dated and period in CALENDAR else f"season of {period:g}" + " days" * dated
        )

    def summands(self) -> list[Kernel]:
        if self._only is not None:
            return [self]
        groups: dict[str, list[int]] = {}
        for index, shape in enumerate(self.shapes):
            name = shape.component if shape.season is None else self.season_name(self.settings.periods[shape.season])
            groups.setdefault(name, []).append(index)
        found: list[Any] = [self._shallow() for _ in groups]
        for part, (name, terms) in zip(found, groups.items(), strict=True):
            part.label, part._only = name, terms
        return found

    def clock(self, X: Tensor) -> Tensor:
        """The times as the terms count them."""
        return X if (start := self.settings.month_start) is None else in_even_months(X - start)

    def _elapsed(self, X: Tensor) -> Tensor:
        return (self.clock(X) - (self.settings.origin or 0.0)) / self._form.time_scale

    def _variances(self) -> Tensor:
        found = torch.cat([value.reshape(-1) for value in self._values.values()])
        if self._only is None:
            return found
        return found * found.new_tensor([index in self._only for index in range(len(found))])

    def _on_grid(self, t: Tensor) -> Tensor | None:
        """Each time's number of steps from the origin, if all are whole and within the table's reach."""
        if self.settings.step is None or tracked(t) or not t.numel():
            return None
        steps = t * (self._form.time_scale / self.settings.step)
        whole = steps.round().clamp(0, _LONGEST_TABLE - 1)
        return whole.long() if float((steps - whole).abs().max()) < _ON_GRID else None

    def _weighted(self, X1: Tensor, X2: Tensor, weights: Tensor | None) -> Tensor:
        """The weighted sum of the terms' matrices or, without weights, a stack of them."""
        t, sizes = self._elapsed(torch.cat([X1, X2], -2)), [X1.shape[-2], X2.shape[-2]]
        if (steps := self._on_grid(t)) is None:
            t1, t2 = t.split(sizes, -2)
            each = (shape.kernel.covariance(t1, t2) for shape in self._form.shapes(t.device))
            if weights is None:
                return torch.stack([*each])
            return functools.reduce(torch.add, map(torch.mul, weights, each))
        (i, j), table = steps.split(sizes, -2), self._form.table(1 << int(steps.max()).bit_length(), t.device)
        by_lag, by_time = table if weights is None else weights @ table
        return by_lag[..., (i - j.mT).abs_()].add_(by_time[..., i]).add_(by_time[..., j.mT])

    def matrices(self, X: Tensor) -> Tensor:
        """Each term's covariance of these times at a variance of 1, along the first axis."""
        return self._weighted(X, X, None)

    def by_lag(self, count: int) -> Tensor:
        """Each term's covariance at 0, 1, 2, ... steps, less a function of each time that a constant term absorbs."""
        return self._form.table(1 << count.bit_length(), torch.device("cpu"))[0, :, :count]

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self._weighted(X1, X2, self._variances())

    def diagonal(self, X: Tensor) -> Tensor:
        t, variances = self._elapsed(X), self._variances()
        if (steps := self._on_grid(t)) is None:
            return torch.stack([shape.kernel.diagonal(t) for shape in self._form.shapes(t.device)], -1) @ variances
        by_lag, by_time = variances @ self._form.table(1 << int(steps.max()).bit_length(), t.device)
        return by_lag[0] + 2 * by_time[steps[..., 0]]

    def _linearize(self, pairs: Pairs) -> Linearization:
        variances, stack = self._variances(), functools.cache(lambda: self._weighted(pairs.X1, pairs.X2, None))
        return Linearization(
            self._weighted(pairs.X1, pairs.X2, variances),
            lambda W: variances * (stack().flatten(1) @ W.flatten()),
            lambda: [Tangent(variance * matrix) for variance, matrix in zip(variances, stack(), strict=True)],
        )

    def _markov_terms(self, seen: View) -> list[MarkovTerm]:
        roots, elapsed = [variance.sqrt() for variance in self._variances()], seen.then(self._elapsed, [0])
        return [
            (Finite(lambda X, root=roots[index]: root.expand(len(X), 1), seen.select), *term)  # type: ignore[misc]
            for index, shape in enumerate(self._form.shapes(roots[0].device))
            if self._only is None or index in self._only
            for term in shape.kernel.markov_terms(elapsed)
        ]

    def linearization_cost(self) -> int:
        return 5


class _Form:
    """What follows from the settings. Kernels with equal settings share it, and with it the tables of lags."""

    def __init__(self, settings: Any) -> None:
        self.settings, self.time_scale = settings, settings.time_scale or 1.0
        self.shapes, self.table = functools.cache(self._shapes), functools.cache(self._table)

    def _terms(self) -> list[Shape]:
        settings, (short, long) = self.settings, self.settings.damping
        found = [
            Shape("level_var", "trend", None, RandomWalk()),
            Shape("slope_var", "trend", None, DampedTrend(short, short**2)),
            Shape("long_slope_var", "trend", None, DampedTrend(long, long**2)),
            Shape("line_var", "trend", None, Linear()),
            # One long wave, whose slope has the variance 1 as the line's has. Part of it is a steady acceleration.
            Shape("bend_var", "trend", None, Season(settings.bend, (settings.bend / 2 / math.pi) ** 2, harmonics=1)),
            Shape("cycle_var", "trend", None, Oscillator(length_scale=settings.cycle[0], period=settings.cycle[1])),
            Shape("memory_var", "short-term memory", None, Matern(0.5, settings.memory)),
        ]
        resolved = [resolved_harmonics(period, settings.step) for period in settings.periods]
        for name, smooth, drift in [
            ("season_var", True, None),
            ("detail_var", False, None),
            ("season_drift_var", True, settings.drift[0]),
            ("detail_drift_var", False, settings.drift[1]),
        ]:
            for index, count in enumerate(settings.harmonics or resolved):
                period = settings.periods[index] / self.time_scale
                count = min(
                    count, _SMOOTH_HARMONICS if smooth else count, settings.drifting_harmonics if drift else count
                )
                season: Kernel = Season(period, harmonics=count, decay=_SMOOTH_DECAY * smooth)
                found.append(Shape(name, "season", index, season * Matern(0.5, drift * period) if drift else season))
        return found

    @torch.inference_mode(False)
    def _shapes(self, device: torch.device) -> tuple[Shape, ...]:
        found = []
        for term in self._terms():
            kernel = term.kernel.resolved(Layout.parse([0.0])[0])
            found.append(Shape(term.variance, term.component, term.season, kernel.bind(kernel.flat_params(device))))
        return tuple(found)

    @torch.inference_mode(False)
    def _table(self, count: int, device: torch.device) -> Tensor:
        """g and a for each term, such that k(t, t') = g(|t - t'|) + a(t) + a(t'), as for any stationary increments."""
        t = torch.arange(count, dtype=torch.float64, device=device)[:, None] * (self.settings.step / self.time_scale)
        kernels = [shape.kernel for shape in self.shapes(device)]
        variances = torch.stack([kernel.diagonal(t) for kernel in kernels])
        by_time = (variances - variances[:, :1]) / 2
        return torch.stack([torch.stack([kernel.matrix(t, t[:1])[:, 0] for kernel in kernels]) - by_time, by_time])


# Series of one frequency share a form. Only a few are kept, since each table may hold some megabytes.
_shared_form = functools.lru_cache(maxsize=8)(_Form)


@functools.lru_cache(maxsize=8)
def _form_of(settings: Any) -> _Form:
    return _shared_form(settings.model_copy(update={"origin": None, "month_start": None}))


def resolved_harmonics(period: float, step: float | None) -> int:
    """How many harmonics rows of this step can tell apart."""
    return _USUAL_HARMONICS if step is None else min(max(math.floor(period / step / 2 + 0.01), 1), MOST_HARMONICS)
