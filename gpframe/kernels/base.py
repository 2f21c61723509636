"""The base class of every kernel, built-in or third-party."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.columns import Column
from gpframe.data.inputs import like
from gpframe.data.layout import Layout, with_sequences
from gpframe.errors import InputError, InputTypeError
from gpframe.kernels import markov, shortcuts, tangents
from gpframe.kernels.distances import Pairs
from gpframe.kernels.spectra import Finite, Select, Spectrum, Term, Wave
from gpframe.parameters.component import Component

#: The kernels that the operators and examples build. They are subclasses, so this package's ``__init__`` fills it.
BUILT_FROM: dict[str, Any] = {}
# The default diagonal is read off square blocks of this many rows.
_DIAGONAL_BLOCK = 128


def _diagonal_of(cls: type[Kernel]) -> Callable[[Kernel, Tensor], Tensor]:
    """The diagonal of this class's own formula, so that ``super().diagonal`` matches ``super().covariance``."""
    return lambda self, X: _read_diagonal(functools.partial(cls.covariance, self), X)


def _read_diagonal(covariance: Callable[[Tensor, Tensor], Tensor], X: Tensor) -> Tensor:
    return torch.cat([covariance(block, block).diagonal(0, -2, -1) for block in X.split(_DIAGONAL_BLOCK, -2)], -1)


class Kernel(Component):
    """A covariance function k(x, x').

    A subclass declares its hyperparameters as :class:`Hyper` attributes, any kernels that it wraps as :class:`Part`
    attributes and its options in a nested ``Settings`` class. It writes :meth:`covariance`, and the rest is derived.
    A subclass that changes any part of its parent's formula inherits none of the parent's shortcuts.

    Args:
        ard: Give each column its own value of every ``per_column`` hyperparameter.
        columns: The columns that the kernel sees, by index or DataFrame name. The default is all.
        label: The prefix of its hyperparameters' names. With ``""`` they have none.
    """

    kind = "kernel"
    #: Whether the parts of a composite multiply. If not, they add.
    multiplies: ClassVar[bool] = False
    #: The shortcuts that were written for this class's formula.
    _trusted: ClassVar[frozenset[str]] = frozenset()
    #: Parts of the formula that a base class leaves to its subclasses, and that its own shortcuts allow for.
    _left_open: ClassVar[tuple[str, ...]] = ()
    _needs_sequences: ClassVar[bool] = False

    parts: tuple[Kernel, ...]
    __array_ufunc__ = None  # So that a numpy number times a kernel reaches __rmul__.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._trusted = shortcuts.trusted(cls, Kernel)
        for name in shortcuts.WITH_FALLBACK:
            if name in cls._trusted or cls.covariance is Kernel.covariance:
                continue
            if name == "diagonal":
                cls.diagonal = _diagonal_of(cls)  # type: ignore[assignment]
            elif shortcuts.author(cls, name) is not Kernel:
                setattr(cls, name, getattr(Kernel, name))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).covariance is Kernel.covariance:
            raise InputTypeError(f"{type(self).__name__} has no formula: a kernel class must define covariance(X1, X2)")
        super().__init__(*args, **kwargs)

    # What a subclass writes.

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        """The formula: float64 tensors shaped (..., n, d) and (..., m, d) give (..., n, m)."""
        raise NotImplementedError

    def diagonal(self, X: Tensor) -> Tensor:
        """k(x, x) for each row. Optional: override it where there is a quicker way than the formula."""
        return _read_diagonal(self.covariance, X)

    @classmethod
    def example(cls) -> Self:
        """A typical kernel of this class, for checks and the gallery. Override it if a setting is required."""
        return cls(*(BUILT_FROM["part"](0.5 + index) for index in range(len(cls.part_names))))

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        """Draws from a stationary kernel's spectrum, for d columns. Optional: it enables random features."""
        raise NotImplementedError

    def features(self, X: Tensor) -> Tensor:
        """A few features φ(x) such that the kernel, less any spectrum, is exactly φ(x)ᵀφ(x'). Optional."""
        raise NotImplementedError

    def state_space(self, time: Tensor, step: Tensor) -> markov.StateSpaceForm | None:
        """On one column, the state at each time and its move over a step ≥ 0. Optional: it gives exact fits in O(n).

        Both arguments are shaped (n,). Return None if the kernel's settings allow no such form.
        """
        return None

    def coordinates(self, X: Tensor) -> Tensor | None:
        """Rescale X so that nearby rows are highly correlated. Optional: it speeds up the search for neighbours."""
        return None

    def recentre(self, X: Tensor) -> None:
        """Move any origin in the formula to X's centre, if a fitted constant makes up the difference."""

    # What users call.

    def compute(self, X1: Any, X2: Any = None) -> Any:
        """The covariance of X1's rows with X2's, or with their own.

        Arrays give an array. Tensors give a tensor that is differentiable in the inputs.
        """
        layout, A = Layout.parse(self.read_sequences(X1, "X1"), "X1")
        B = A if X2 is None else layout.read(X2, "X2", "X1")
        model = self._result_like(X2 if isinstance(X2, Tensor) and not isinstance(X1, Tensor) else X1)
        A, B = (M.to(model.device) if isinstance(model, Tensor) else M for M in (A, B))
        return like(self._ready(layout, A, B).matrix(A, B), model)

    def compute_diag(self, X: Any) -> Any:
        """The diagonal of ``compute(X)``, without the rest of the matrix."""
        layout, A = Layout.parse(self.read_sequences(X))
        return like(self._ready(layout, A).diag(A).contiguous(), self._result_like(X))

    def _result_like(self, X: Any) -> Any:
        """An array would drop the gradient in hyperparameters that were given as tensors."""
        return self.flat_params() if self.has_tensors() and not isinstance(X, Tensor) else X

    def _ready(self, layout: Layout, *inputs: Tensor) -> Self:
        kernel = self
        if self._bound is None:
            kernel = self.resolved(layout)
            kernel = kernel.bind(kernel.flat_params(inputs[0].device))
        for X in inputs:
            kernel.check(X)
        return kernel

    def __add__(self, other: Kernel) -> Kernel:
        return BUILT_FROM["sum"](self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> Kernel:
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented  # For sum().

    def __mul__(self, other: Kernel | float | Tensor) -> Kernel:
        if isinstance(other, Kernel):
            return BUILT_FROM["product"](self, other)
        return BUILT_FROM["multiple"](self, other) if isinstance(other, numbers.Real | Tensor) else NotImplemented

    __rmul__ = __mul__

    # What solvers and models use.

    def read_sequences(self, X: Any, what: str = "X") -> Any:
        """X with the columns that a sequence kernel will see read as sequences. Their text is otherwise categories."""
        return with_sequences(X, self.sequence_columns, what) if self._has_sequence_part() else X

    def _has_sequence_part(self) -> bool:
        return any(node._needs_sequences for node in self.walk())

    def sequence_columns(self, names: Sequence[Hashable]) -> set[int]:
        """Which columns of a table with these names a sequence kernel would see."""
        if not self._has_sequence_part():
            return set()
        places = list(range(len(names)))
        if self.columns is not None:
            places = Layout(tuple(map(Column, names))).select(self.columns)[1]
        inner = (part.sequence_columns([names[place] for place in places]) for part in self.parts)
        return set(places) if self._needs_sequences else {places[index] for found in inner for index in found}

    def _as_part(self) -> Any:
        chooses_columns = self._bound is not None and (self._selected is not None or self._coding)
        return _OnItsColumns(self) if chooses_columns else self

    def summands(self) -> list[Kernel]:
        """Kernels that add up to this one. They share its values, bound or not."""
        return [self]

    @classmethod
    def has_spectrum(cls) -> bool:
        return "spectrum" in cls._trusted and cls.spectrum is not Kernel.spectrum

    @classmethod
    def has_features(cls) -> bool:
        """Whether the features solver takes it. A spectrum and features add up, so each that it has must be valid."""
        valid = {"spectrum": cls.has_spectrum(), "features": "features" in cls._trusted}
        written = [name for name in valid if getattr(cls, name) is not getattr(Kernel, name)]
        return bool(written) and all(valid[name] for name in written)

    def terms(self, given: Select = lambda X: X) -> list[Term]:
        """A bound kernel as a sum of products that have features. ``given`` picks its input from the data."""
        return self._terms(lambda X: self.select(given(X)))

    def _terms(self, seen: Select) -> list[Term]:
        if not self.has_features():
            raise InputError(
                f"{type(self).__name__} gives no spectrum for its formula, so it has no random features. "
                "Use solver='sparse', 'neighbors' or 'exact', which take any kernel"
            )
        factors: list[tuple[bool, Wave | Finite]] = [
            (self.has_spectrum(), Wave(self.spectrum, seen)),
            (type(self).features is not Kernel.features, Finite(self.features, seen)),
        ]
        return [(factor,) for present, factor in factors if present]

    def markov_terms(self, given: markov.View | None = None) -> list[markov.MarkovTerm]:
        """A bound kernel as a sum of products of state-space forms and features. ``given`` is its input."""
        columns = range(self.input_layout.count)
        given = given or markov.View(columns)
        return self._markov_terms(given.then(self.select, None if self._coding else self._selected or columns))

    def _markov_terms(self, seen: markov.View) -> list[markov.MarkovTerm]:
        name = self.name()
        is_finite = type(self).features is not Kernel.features and type(self).spectrum is Kernel.spectrum
        if is_finite and self.has_features() and not self.parts:
            return [(Finite(self.features, seen.select),)]
        if "state_space" not in self._trusted:
            raise markov.missing_form(name)
        if seen.columns is None:
            raise markov.no_form(f"The state_space solver needs {name}'s input in time order, which its wrapper hides")
        if len(seen.columns) != 1:
            raise markov.no_form(
                f"The state_space solver needs one column of times, but {name} sees {len(seen.columns)} columns. "
                "Choose the column with columns=[...], and give the others to a Linear term"
            )
        return [(markov.Dynamic(name, self.state_space, seen.select, seen.columns[0]),)]

    def own_entries(self) -> list[int]:
        """The entries of the outermost flat vector that a bound kernel, or a summand of one, depends on."""
        assert self._bound is not None, "it must be bound"
        start, own = self._bound[1].start, self.num_params() - sum(part.num_params() for part in self.parts)
        return [*range(start, start + own), *(entry for part in self.parts for entry in part.own_entries())]

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        """A bound kernel's covariances, from all the columns."""
        return self.covariance(self.select(X1), self.select(X2))

    def diag(self, X: Tensor) -> Tensor:
        """A bound kernel's variances, from all the columns."""
        return self.diagonal(self.select(X))

    def matrix(self, X1: Tensor, X2: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The same as calling the kernel, but tile by tile, so that temporaries stay small."""
        height, width = X1.shape[0], X2.shape[0]
        if height * width <= linalg.TILE_AREA or len(tiles := linalg.tiles(height, width, X1.device)) == 1:
            return (K if (K := self(X1, X2)).dtype == dtype else K.to(dtype)).contiguous()
        K = X1.new_empty(height, width, dtype=dtype)
        for rows, columns in tiles:
            K[rows, columns] = self(X1[rows], X2[columns])
        return K

    def linearize(self, pairs: Pairs) -> tangents.Linearization:
        """A bound kernel's covariances and their derivatives, from all the columns. Its logs must have no graph."""
        if self._coding:
            return self._linearize(Pairs(self.select(pairs.X1), self.select(pairs.X2)))
        return self._linearize(pairs.select(self._selected))

    def _linearize(self, pairs: Pairs) -> tangents.Linearization:
        return tangents.by_autograd(self, pairs)

    def linearization_cost(self) -> int:
        """Roughly how many evaluations of the formula its tangents take."""
        return 1 + self.num_params()


class _OnItsColumns:
    """A bound part as its wrapper sees it, so that ``self.base.covariance(X1, X2)`` honours the part's ``columns``."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.covariance, self.diagonal = kernel, kernel, kernel.diag

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self._kernel(X1, X2)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)
