"""The base class of every kernel, built-in or third-party."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.inputs import like
from gpframe.data.layout import Layout
from gpframe.errors import InputError, InputTypeError
from gpframe.kernels import shortcuts, tangents
from gpframe.kernels.codes import Coding
from gpframe.kernels.distances import Pairs
from gpframe.kernels.spectra import Finite, Select, Spectrum, Term, Wave
from gpframe.parameters import naming
from gpframe.parameters.component import Declared
from gpframe.parameters.hyperparameters import positive

# The default diagonal is read off square blocks of this many rows.
_DIAGONAL_BLOCK = 128


def _diagonal_of(cls: type[Kernel]) -> Callable[[Kernel, Tensor], Tensor]:
    """The diagonal of this class's own formula, so that ``super().diagonal`` matches ``super().covariance``."""
    return lambda self, X: _read_diagonal(functools.partial(cls.covariance, self), X)


def _read_diagonal(covariance: Callable[[Tensor, Tensor], Tensor], X: Tensor) -> Tensor:
    return torch.cat([covariance(block, block).diagonal(0, -2, -1) for block in X.split(_DIAGONAL_BLOCK, -2)], -1)


class Kernel(Declared):
    """A covariance function k(x, x').

    A subclass declares its hyperparameters as :class:`Hyper` attributes and its options in a nested
    ``Settings`` class, and writes :meth:`covariance`. The constructor and everything else are derived.
    A subclass that changes any part of its parent's formula inherits none of the parent's shortcuts.

    Args:
        ard: Give each column its own value of every ``per_column`` hyperparameter.
        columns: The columns that the kernel sees, by index or DataFrame name. The default is all.
        label: The prefix of its hyperparameters' names.
    """

    #: Whether the parts of a composite multiply. If not, they add.
    multiplies: ClassVar[bool] = False
    #: Set it to True to be given each category column as one column of codes 0, 1, 2, ..., and not as indicators.
    category_codes: ClassVar[bool] = False
    #: The shortcuts that were written for this class's formula.
    _trusted: ClassVar[frozenset[str]] = frozenset()
    #: Parts of the formula that a base class leaves to its subclasses, and that its own shortcuts allow for.
    _left_open: ClassVar[tuple[str, ...]] = ()

    parts: tuple[Kernel, ...] = ()
    __array_ufunc__ = None  # So that a numpy number times a kernel reaches __rmul__.

    def __init_subclass__(cls) -> None:
        cls._declare(reserved={*dir(Kernel), "groups", "layout", "input_layout", "categories"})
        cls.__signature__ = cls._signature if cls.__init__ is Kernel.__init__ else None  # type: ignore[attr-defined]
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
        #: Once resolved, which entry of a per-column hyperparameter each column uses, if some share one.
        self.groups: tuple[int, ...] | None = None
        #: Once resolved, the columns that the kernel sees, and those that it is given.
        self.layout = self.input_layout = Layout(())
        #: Once resolved, the labels of each column that the kernel sees, in the order of their codes.
        self.categories: tuple[tuple[str, ...], ...] = ()
        self._selected: list[int] | None = None
        self._coding: Coding | None = None
        #: Once bound, the logs of the whole kernel, and which are this part's.
        self._logs: tuple[Tensor, slice] | None = None

    # What a subclass writes.

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        """The formula: float64 tensors shaped (..., n, d) and (..., m, d) give (..., n, m)."""
        raise NotImplementedError

    def diagonal(self, X: Tensor) -> Tensor:
        """k(x, x) for each row. Optional: override it where there is a quicker way than the formula."""
        return _read_diagonal(self.covariance, X)

    def check_inputs(self, X: Tensor) -> None:
        """Raise ``ValueError`` for rows that the formula is not defined on. Optional."""

    def example_inputs(self, X: Tensor) -> Tensor:
        """Turn normal draws into rows that the formula is defined on, for checks and the gallery. Optional.

        By default they are left as they are, or with ``category_codes`` become the codes 0, 1 and 2.
        """
        return (3 * X.abs()).floor().remainder(3) if self.category_codes else X

    @classmethod
    def example(cls) -> Self:
        """A typical kernel of this class, for checks and the gallery. Override it if a setting is required."""
        return cls()

    def starts(self, X: np.ndarray, y: np.ndarray) -> Sequence[Mapping[str, Any]]:
        """Extra starting points for a fit, each as ``{name: value}``. Optional. The mean is gone from y."""
        return []

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        """Draws from a stationary kernel's spectrum, for d columns. Optional: it enables random features."""
        raise NotImplementedError

    def features(self, X: Tensor) -> Tensor:
        """A few features φ(x) such that the kernel, less any spectrum, is exactly φ(x)ᵀφ(x'). Optional."""
        raise NotImplementedError

    def coordinates(self, X: Tensor) -> Tensor | None:
        """Rescale X so that nearby rows are highly correlated. Optional: it speeds up the search for neighbours."""
        return None

    def column_groups(self, count: int) -> Sequence[int] | None:
        """For each column, the entry of a per-column hyperparameter that it uses. None if all share one."""
        return range(count) if self.ard else None

    def recentre(self, X: Tensor) -> None:
        """Move any origin in the formula to X's centre, if a fitted constant makes up the difference."""

    # The flat interface.

    def name(self) -> str:
        """A short description, such as ``(Scale(RBF) + Periodic)``."""
        return self.registry_name()

    def num_params(self) -> int:
        """The number of log-hyperparameters."""
        return sum(max(self._length(name), 1) for name in self.hypers) + sum(p.num_params() for p in self.parts)

    def param_names(self) -> list[str]:
        """A name for each entry of :meth:`get_params`. A vector's read ``length_scale[0]`` and so on."""
        return [name for slot in self.slots() for name in slot.entry_names()]

    def get_params(self) -> list[float]:
        """The logs of the hyperparameters, as a flat list."""
        values = [np.ravel(value) for node in self.walk() for value in node._values.values()]
        return np.log(np.concatenate([[], *values])).tolist()

    def set_params(self, params: Sequence[float] | np.ndarray | Tensor) -> None:
        """Overwrite the log-hyperparameters from a flat list. Nothing changes if the list is refused."""
        names = self.param_names()
        try:
            logs = np.array(params.tolist() if isinstance(params, Tensor) else params, dtype=float)
        except (TypeError, ValueError):
            logs = np.empty((0, 0))
        if logs.shape != (len(names),):
            raise InputError(f"set_params needs {len(names)} numbers, the logs of {names}; got {params!r:.80}")
        with np.errstate(over="ignore"):
            values = [positive(slot.take(np.exp(logs)), f"set_params: {slot.name}") for slot in self.slots()]
        remaining = iter(values)
        for node in self.walk():
            # A value whose log is unchanged is kept, since exp(log(0.1)) is not quite 0.1.
            pairs = {name: (old, next(remaining)) for name, old in node._values.items()}
            node._values = {
                n: old if np.array_equal(np.exp(np.log(old)), new) else new for n, (old, new) in pairs.items()
            }
            node.given = frozenset(node.hypers)

    def compute(self, X1: Any, X2: Any = None) -> Any:
        """The covariance of X1's rows with X2's, or with their own.

        Arrays give an array. Tensors give a tensor that is differentiable in the inputs.
        """
        layout, A = Layout.parse(X1, "X1")
        B = A if X2 is None else layout.read(X2, "X2", "X1")
        model = X2 if isinstance(X2, Tensor) and not isinstance(X1, Tensor) else X1
        A, B = (M.to(model.device) if isinstance(model, Tensor) else M for M in (A, B))
        return like(self._ready(layout, A, B).matrix(A, B), model)

    def compute_diag(self, X: Any) -> Any:
        """The diagonal of ``compute(X)``, without the rest of the matrix."""
        layout, A = Layout.parse(X)
        return like(self._ready(layout, A).diag(A).contiguous(), X)

    def _ready(self, layout: Layout, *inputs: Tensor) -> Self:
        kernel = self
        if self._logs is None:
            kernel = self.resolved(layout)
            kernel = kernel.bind(inputs[0].new_tensor(kernel.get_params()))
        for X in inputs:
            kernel.check(X)
        return kernel

    def __add__(self, other: Kernel) -> Kernel:
        from gpframe.kernels.compose import SumKernel

        return SumKernel(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> Kernel:
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented  # For sum().

    def __mul__(self, other: Kernel | float) -> Kernel:
        from gpframe.kernels.compose import ProductKernel, Scale

        if isinstance(other, Kernel):
            return ProductKernel(self, other)
        return Scale(self, other) if isinstance(other, numbers.Real) else NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        """An expression that :func:`get_kernel` reads back."""
        return f"{self.registry_name()}({', '.join([*map(repr, self.parts), *self._keyword_text()])})"

    def copy(self) -> Self:
        """An independent kernel with the same values."""
        twin = self._shallow()
        twin.parts = tuple(part.copy() for part in self.parts)
        return twin

    __copy__ = __sklearn_clone__ = copy

    def _shallow(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    # What solvers and models use.

    def walk(self) -> Iterator[Kernel]:
        """This kernel and all within it, in the order of the parameters."""
        yield self
        for part in self.parts:
            yield from part.walk()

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

    def suggests_starts(self) -> bool:
        return type(self).starts is not Kernel.starts

    def slots(self) -> list[naming.Slot]:
        return naming.slots(self)

    def resolved(self, layout: Layout) -> Self:
        """A copy for data with these columns: names become indices and ARD vectors get their length."""
        twin = self._shallow()
        twin.input_layout = layout
        if self.columns is not None:
            layout, twin._selected = layout.select(self.columns)
        twin.categories = tuple(column.categories for column in layout.columns)
        twin._coding = Coding(layout) if self.category_codes and any(twin.categories) else None
        twin.layout = layout = twin._coding.layout if twin._coding else layout
        if (groups := self.column_groups(len(layout.columns))) is not None:
            twin._spread(max(groups) + 1)
            spread = tuple(groups[source] for source in layout.sources)
            twin.groups = None if spread == tuple(range(layout.count)) else spread
        twin.parts = tuple(part.resolved(layout) for part in self.parts)
        return twin

    def bind(self, logs: Tensor) -> Self:
        """A copy whose hyperparameters are ``exp(logs)``, so that its values are differentiable in ``logs``."""
        if logs.shape != (count := self.num_params(),):
            raise InputError(f"bind needs {count} logs, of {self.param_names()}; got shape {tuple(logs.shape)}")
        return self._bind(logs, logs.exp(), 0)[0]

    def _length(self, name: str) -> int:
        """How many logs a vector hyperparameter has, or 0 for a scalar."""
        value = self._values[name]
        if not getattr(value, "ndim", 0):
            return 0
        return max(self.groups) + 1 if self.groups and self.hypers[name].per_column else value.shape[0]

    def _bind(self, logs: Tensor, values: Tensor, start: int) -> tuple[Self, int]:
        twin, at = self._shallow(), start
        twin._values = {}
        for name, hyper in self.hypers.items():
            length = self._length(name)
            value = values[at : at + length] if length else values[at]
            twin._values[name] = value[list(self.groups)] if self.groups and hyper.per_column else value
            at += length or 1
        parts = []
        for part in self.parts:
            bound, at = part._bind(logs, values, at)
            parts.append(bound)
        twin.parts, twin._logs = tuple(parts), (logs, slice(start, at))
        return twin, at

    def select(self, X: Tensor) -> Tensor:
        """The columns that this resolved kernel sees."""
        X = X if self._selected is None else X[..., self._selected]
        return self._coding(X) if self._coding else X

    def visit(self, X: Tensor) -> Iterator[tuple[Kernel, Tensor]]:
        """Like :meth:`walk`, with the columns that each one sees."""
        yield self, (X := self.select(X))
        for part in self.parts:
            yield from part.visit(X)

    def check(self, X: Tensor) -> None:
        for node, seen in self.visit(X):
            node.check_inputs(seen)

    def __call__(self, X1: Tensor, X2: Tensor) -> Tensor:
        """A bound kernel's covariances, from all the columns."""
        return self.covariance(self.select(X1), self.select(X2))

    def diag(self, X: Tensor) -> Tensor:
        """A bound kernel's variances, from all the columns."""
        return self.diagonal(self.select(X))

    def matrix(self, X1: Tensor, X2: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The same as calling the kernel, but tile by tile, so that temporaries stay small."""
        tiles = linalg.tiles(X1.shape[0], X2.shape[0], X1.device)
        if len(tiles) == 1:
            return (K if (K := self(X1, X2)).dtype == dtype else K.to(dtype)).contiguous()
        K = X1.new_empty(len(X1), len(X2), dtype=dtype)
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

    def _bound_logs(self) -> Tensor:
        assert self._logs is not None, "the kernel must be bound"
        logs, span = self._logs
        return logs.detach()[span]

    def linearization_cost(self) -> int:
        """Roughly how many evaluations of the formula its tangents take."""
        return 1 + self.num_params()
