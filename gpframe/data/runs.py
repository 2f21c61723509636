"""Runs: points with a value and slopes. A model sees each of those observations as a row of its own."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.columns import Column
from gpframe.data.dataset import Data
from gpframe.data.frames import as_pandas
from gpframe.data.inputs import as_matrix, as_variances
from gpframe.data.layout import Layout
from gpframe.data.slopes import require_no_sequences
from gpframe.errors import InputError, unknown

# Fewer values of y than this say less about its spread than the slopes do.
_FEWEST_VALUES = 5
# A step is at most this many times its column's spread. Smaller slopes may be nothing but rounding.
_LONGEST_STEP = 1e3
ONE_OUTPUT = "dy holds the slopes of one output, but y has several. Fit each output alone, with its own dy"


@dataclass(frozen=True)
class Runs:
    """Points, each with y and then its slope along every column in ``table``. NaN is what was not observed."""

    X: Tensor
    table: Tensor
    y_var: Tensor
    layout: Layout

    def __post_init__(self) -> None:
        require_no_sequences(self.layout)
        if (gaps := self.X.isnan().any(1)).any():
            raise InputError(
                f"X has a missing cell in row {int(gaps.nonzero()[0])}, but a model with slopes needs each point in "
                "full. Drop or impute those rows"
            )

    @classmethod
    def read(cls, X: Any, y: Any, dy: Any, y_var: Any, device: torch.device, layout: Layout | None = None) -> "Runs":
        if layout:
            points = layout.read(X, "X", "the model", known_only=True, allow_nan=True)
        else:
            layout, points = Layout.parse(X, allow_nan=True)
        values = _with_rows(y, "y", len(points))
        if values.shape[1] > 1:
            raise InputError(ONE_OUTPUT)
        known = as_variances(0.0 if y_var is None else y_var, "y_var", len(points))
        points, values, slopes, known = (
            t.detach().to(device) for t in (points, values, _slopes(dy, layout, len(points)), known)
        )
        if (empty := (table := torch.cat([values, slopes], 1)).isnan().all(1)).any():
            raise InputError(f"y and dy are both NaN throughout row {int(empty.nonzero()[0])}; drop such rows")
        return cls(points.clone(), table, known.clone(), layout)

    @classmethod
    def of(cls, data: Data) -> "Runs":
        """The runs that these rows were stacked from."""
        index, run = data.X[:, -1].long(), run_numbers(data.X)
        layout, count = Layout(data.layout.columns[:-1]), int(run[-1]) + 1
        table = data.X.new_full((count, len(layout.columns) + 1), torch.nan).index_put((run, index), data.given_y)
        X = data.X.new_empty(count, layout.count).index_put((run,), data.X[:, :-1])
        return cls(X, table, data.y_var.new_zeros(count).index_add(0, run, data.y_var), layout)

    @classmethod
    def without_slopes(cls, data: Data) -> "Runs":
        table = torch.nn.functional.pad(data.given_y[:, None], (0, len(data.layout.columns)), value=math.nan)
        return cls(data.unfilled(), table, data.y_var, data.layout)

    def __len__(self) -> int:
        return len(self.X)

    @property
    def y(self) -> Tensor:
        return self.table[:, 0]

    @property
    def rows(self) -> int:
        """How many values and slopes were observed."""
        return int((~self.table.isnan()).sum())

    def take(self, runs: Any) -> "Runs":
        return Runs(self.X[runs], self.table[runs], self.y_var[runs], self.layout)

    def joined(self, other: "Runs") -> "Runs":
        X, table, y_var = (torch.cat([getattr(self, n), getattr(other, n)]) for n in ("X", "table", "y_var"))
        return Runs(X, table, y_var, self.layout)

    def distinct(self) -> tuple["Runs", Tensor | None]:
        """Without exact copies, which would pass for proof that there is no noise, and with ``Data.kept_as``."""
        cells = torch.cat([self.X, self.table.nan_to_num(math.inf)], 1).cpu().numpy()
        _, first, group = np.unique(cells, True, True, axis=0)
        if len(first) == len(self):
            return self, None
        kept = self.take(np.sort(first).tolist())
        places = (~kept.table.isnan()).flatten().cumsum(0).reshape(kept.table.shape) - 1
        return kept, places[first.argsort().argsort()[group.ravel()].tolist()][~self.table.isnan()]

    @property
    def _numbers(self) -> Tensor:
        """The first number of each of the table's columns."""
        return self.X[:, [self.layout.sources.index(column) for column in range(len(self.layout.columns))]]

    def spreads(self) -> np.ndarray:
        """Each column's standard deviation."""
        return (self._numbers - self._numbers[0]).std(0, correction=0).cpu().numpy()

    def _sizes(self) -> np.ndarray:
        """The root mean square of each column's slopes, or NaN if it has none."""
        return self.table[:, 1:].square().nanmean(0).sqrt().cpu().numpy()

    def unit(self) -> float:
        """The spread of y. It is never zero."""
        if not len(values := self.y[~self.y.isnan()]):
            raise InputError("y is NaN in every row, and slopes cannot tell its level. Give at least one value")
        spread, sizes = float((values - values[0]).std(correction=0)), np.nan_to_num(self._sizes())
        if len(values) >= _FEWEST_VALUES and spread:
            return spread
        return max(spread, float(np.linalg.norm(sizes * self.spreads()))) or float(sizes.max()) or 1.0

    def steps(self) -> tuple[float, ...]:
        """For each column, the distance over which a typical slope changes y by its spread.

        Slopes are fitted as the change over that step. All the rows then have y's units and size, as solvers expect.
        """
        unit, spreads, sizes = self.unit(), self.spreads(), self._sizes()
        usual = np.where(spreads > 0, spreads, unit / np.where(sizes > 0, sizes, unit))
        steps = unit / np.maximum(sizes, unit / (_LONGEST_STEP * usual))
        return tuple(np.where(np.isnan(sizes), usual, steps).tolist())

    def log_scale_gains(self) -> np.ndarray:
        """The nats by which a log scale makes each column's slopes more like independent normals, or else NaN."""
        numbers, slopes = self._numbers, self.table[:, 1:]
        factors = numbers.abs().where(numbers.amin(0) * numbers.amax(0) > 0, math.nan)
        shrinkage = slopes.square().nanmean(0) / (slopes * factors).square().nanmean(0)
        return ((factors.log() + shrinkage.log() / 2) * ~slopes.isnan()).sum(0).cpu().numpy()

    def rescaled(self, X: Tensor, stretches: Tensor) -> "Runs":
        """At the points X, each of whose numbers is a function of the old one, with this derivative."""
        by_column = replace(self, X=stretches)._numbers
        return replace(self, X=X, table=torch.column_stack([self.y, self.table[:, 1:] / by_column]))

    def detrended(self) -> "Runs":
        """Less the plane that has the average slopes."""
        average = self.table[:, 1:].nanmean(0).nan_to_num()
        plane = (self._numbers - self._numbers[0]) @ average
        return replace(self, table=self.table - torch.column_stack([plane, average.expand(len(self), -1)]))

    def stacked(self, fitted: Tensor, log_jacobian: Tensor) -> Data:
        """A row for each observation, run by run, whose last column is 0 for y and j for a slope along the jth.

        ``fitted`` is the table as the model is to see it, and ``log_jacobian`` is that of each of its cells.
        """
        run, index = (~self.table.isnan()).nonzero().unbind(1)
        return Data(
            torch.cat([self.X[run], index[:, None].to(self.X)], 1),
            fitted[run, index],
            self.y_var[run] * (index == 0),
            Layout((*self.layout.columns, Column())),
            observed=self.table[run, index],
            log_jacobian=log_jacobian[run, index],
        )


def run_numbers(X: Tensor) -> Tensor:
    """For each stacked row, the run that it comes from."""
    moved = (X[1:, :-1] != X[:-1, :-1]).any(1) | (X[1:, -1] <= X[:-1, -1])
    return torch.nn.functional.pad(moved.cumsum(0), (1, 0))


def _with_rows(values: Any, what: str, rows: int) -> Tensor:
    found = as_matrix(values, what, allow_nan=True)
    if len(found) != rows:
        raise InputError(f"X has {rows} rows but {what} has {len(found)}; their lengths must match")
    return found


def _slopes(dy: Any, layout: Layout, rows: int) -> Tensor:
    """With a column for each of X's. Named columns are matched to X's names, and may leave some out."""
    count, dy = len(layout.columns), as_pandas(dy)
    if dy is None:
        return torch.full((rows, count), torch.nan, dtype=torch.float64)
    given, names = _with_rows(dy, "dy", rows), list(getattr(dy, "columns", ()))
    if layout.names and names and (set(names) <= set(layout.names) or names != list(range(count))):
        for name in names:
            if name not in layout.names:
                raise unknown("column of dy", name, [str(own) for own in layout.names])
            if names.count(name) > 1:
                raise InputError(f"dy has more than one column named {name!r}")
        found = given.new_full((rows, count), torch.nan)
        found[:, [layout.names.index(name) for name in names]] = given
    elif (found := given).shape[1] != count:
        raise InputError(
            f"dy needs a slope for each of X's {count} columns, but has {given.shape[1]}. "
            "Write NaN where one is not known"
        )
    for index, column in enumerate(layout.columns):
        if column.kind == "category" and not (blank := found[:, index].isnan()).all():
            raise InputError(
                f"dy has a slope in row {int((~blank).nonzero()[0])} along {column.name!r}, which is a category. "
                "Write NaN there, or leave the column out"
            )
    return found
