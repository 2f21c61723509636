"""Rows that each stand for a function's value at a point, or for its slope there along a direction."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.slopes import slope_places
from gpframe.kernels.distances import Pairs, tracked
from gpframe.kernels.tangents import along, needs_graph
from gpframe.parameters.component import Component
from gpframe.parameters.hyperparameters import Settings


class StepSettings(Settings):
    steps: tuple[PositiveFloat, ...] = Field(
        default=(), description="For each column, a distance that its slopes are multiplied by. The default is 1."
    )


@dataclass(frozen=True)
class Directed:
    """Each row stands for ω f(x) + vᵀ∇f(x). A value has ω = 1 and v = 0, and a slope has ω = 0.

    Attributes:
        X: The points x, shaped (..., n, d).
        V: The directions v, of the same shape.
        is_value: ω, shaped (..., n, 1).
        order: 0 if all the rows are values, and otherwise 1.
    """

    X: Tensor
    V: Tensor
    is_value: Tensor
    order: int

    @classmethod
    def of(cls, rows: Tensor, layout: Layout, steps: Sequence[float]) -> "Directed":
        """From rows whose last column is 0 for a value, and j for the slope along the layout's jth column."""
        index = rows.detach()[..., -1:]
        codes = {place: column + 1 for column, place in slope_places(layout).items()}
        picks = (index == rows.new_tensor([0, *(codes.get(place, -1) for place in range(layout.count))])).to(rows.dtype)
        V = picks[..., 1:] * rows.new_tensor([steps[source] for source in layout.sources]) if steps else picks[..., 1:]
        return cls(rows[..., :-1], V, picks[..., :1], int(index.any()))

    def columns(self, places: list[int]) -> "Directed":
        return Directed(self.X[..., places], self.V[..., places], self.is_value, self.order)

    def through(self, function: Callable[[Tensor], Tensor], owner: Component) -> "Directed":
        """The same values and slopes of g(function(x)), as those of g: the chain rule.

        ``owner`` is the bound component whose hyperparameters the function may use.
        """
        if self.order:
            return Directed(
                *along(function, self.X, self.V, needs_graph(owner, self.X, self.V)), self.is_value, self.order
            )
        return Directed(X := function(self.X), torch.zeros_like(X), self.is_value, self.order)

    def apply(self, function: Callable[[Tensor], Tensor], owner: Component) -> Tensor:
        """Each row's value or slope of every column of this function."""
        found = self.through(function, owner)
        return torch.addcmul(found.V, found.X, self.is_value)

    @functools.cached_property
    def _runs(self) -> tuple[Tensor, Tensor | None]:
        """A point's value and slopes usually follow each other, so only neighbouring rows are compared."""
        if self.X.ndim > 2 or not self.order or tracked(self.X):
            return self.X, None
        first = torch.nn.functional.pad((self.X[1:] != self.X[:-1]).any(1), (1, 0), value=True)
        return self.X[first], first.cumsum(0) - 1

    @property
    def points(self) -> Tensor:
        """X, with one row for each run of rows that share a point."""
        return self._runs[0]

    def spread(self, by_point: Tensor, axis: int) -> Tensor:
        """From an entry for each point along this axis, to one for each row."""
        return by_point if (place := self._runs[1]) is None else by_point.index_select(axis, place.clone())


@dataclass(frozen=True)
class DirectedPairs:
    """Every pair of a row on the left and a row on the right."""

    left: Directed
    right: Directed
    #: The same pairs as parts of a kernel see them, if that does not depend on any hyperparameter.
    known: dict[object, "DirectedPairs"] = field(default_factory=dict, repr=False)

    @property
    def order(self) -> int:
        """The highest order of derivative that a pair's covariance is."""
        return self.left.order + self.right.order

    @functools.cached_property
    def points(self) -> Pairs:
        return Pairs(self.left.points, self.right.points)

    @functools.cached_property
    def centred(self) -> tuple[Tensor, Tensor]:
        """Both sides' rows, from an origin among them."""
        centre = self.right.X.detach().mean(-2, keepdim=True)
        return self.left.X - centre, self.right.X - centre

    def spread(self, by_points: Tensor) -> Tensor:
        """From a matrix over the pairs of points, to one over the pairs of rows."""
        return self.left.spread(self.right.spread(by_points, -1), -2)

    def map(self, change: Callable[[Directed], Directed]) -> "DirectedPairs":
        return DirectedPairs(change(self.left), change(self.right))

    def columns(self, places: list[int] | None) -> "DirectedPairs":
        if places is not None and (key := tuple(places)) not in self.known:
            self.known[key] = self.map(lambda side: side.columns(places))
        return self if places is None else self.known[key]
