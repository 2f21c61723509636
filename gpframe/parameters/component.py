"""What kernels, means and likelihoods share: one flat vector of hyperparameters, their parts and their columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from gpframe.data.codes import Coding
from gpframe.data.layout import Layout
from gpframe.errors import InputError, InputTypeError, PluginError
from gpframe.parameters import naming, tensors
from gpframe.parameters.declaration import Declared
from gpframe.parameters.hyperparameters import shape_of

#: Far more parts than a useful model has, and few enough to walk by recursion.
MAX_PARTS = 200
DECLARE_WEIGHTS = (
    "A fit would neither learn nor save them. Declare each weight matrix as "
    "gp.Hyper(initial_values, constraint=constraints.real) on a subclass of gp.InputWarp, and write the network in "
    "its transform(X). To use a trained network as it is, call requires_grad_(False) on it"
)


class Component(Declared):
    """A subclass declares :class:`Hyper` and :class:`Part` attributes and a nested ``Settings`` class.

    Its constructor, the names of its hyperparameters and its stored form all follow from those.
    """

    #: ``"kernel"``, ``"mean"`` or ``"likelihood"``.
    kind: ClassVar[str]
    #: Set it to True to be given each category column as one column of codes 0, 1, 2, ..., and not as indicators.
    category_codes: ClassVar[bool] = False
    #: Set it to True if its columns may hold sequences: it ignores them, tests them for equality or hands them on.
    takes_sequences: ClassVar[bool] = False
    #: Whether, as the outermost component, it leaves its one part's hyperparameters the names that they have alone.
    keeps_names: ClassVar[bool] = False
    parts: tuple[Self, ...] = ()

    def __init_subclass__(cls) -> None:
        base = next(parent for parent in reversed(cls.__mro__) if "kind" in vars(parent))
        cls._declare(reserved={*dir(base), "groups", "layout", "input_layout", "categories"})
        cls.__signature__ = cls._signature if cls.__init__ is base.__init__ else None  # type: ignore[attr-defined,misc]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: Once resolved, which entry of a per-column hyperparameter each column uses, if some share one.
        self.groups: tuple[int, ...] | None = None
        #: Once resolved, the columns that it sees, and those that it is given.
        self.layout = self.input_layout = Layout(())
        #: Once resolved, the labels of each column that it sees, in the order of their codes.
        self.categories: tuple[tuple[str, ...], ...] = ()
        self._selected: list[int] | None = None
        self._coding: Coding | None = None
        #: Once bound, the flat vector of the outermost component, and which entries are this one's and its parts'.
        self._bound: tuple[Tensor, slice] | None = None

    def _adopt(self, parts: Mapping[str, Any]) -> None:
        for name, part in parts.items():
            if not (isinstance(part, Component) and part.kind == self.kind):
                example = ", such as RBF()" * (self.kind == "kernel")
                raise InputTypeError(f"{type(self).__name__} takes {self.kind}s{example}; its {name} is {part!r:.80}")
        # Copies, so that the halves of a + a are independent of each other and of a.
        self.parts = tuple(part.copy() for part in parts.values())
        if sum(1 for _ in self.walk()) > MAX_PARTS:
            raise InputError(f"A {self.kind} may have at most {MAX_PARTS} parts, counting each +, * and wrapper")

    # What a subclass may write.

    @classmethod
    def example(cls) -> Self:
        """A typical instance, for checks and the gallery. Override it if a setting is required."""
        return cls()

    def check_inputs(self, X: Tensor) -> None:
        """Raise ``ValueError`` for rows that the formula is not defined on. Optional."""

    def example_inputs(self, X: Tensor) -> Tensor:
        """Turn normal draws into rows that the formula is defined on, for checks and the gallery. Optional.

        By default they are left as they are, or with ``category_codes`` become the codes 0, 1 and 2.
        """
        return (3 * X.abs()).floor().remainder(3) if self.category_codes else X

    def starts(self, X: np.ndarray, y: np.ndarray) -> Sequence[Mapping[str, Any]]:
        """Extra starting points for a fit, each as ``{name: value}``. Optional. The mean is gone from y."""
        return []

    def column_groups(self, count: int) -> Sequence[int] | None:
        """For each column, the entry of a per-column hyperparameter that it uses. None if all share one."""
        return range(count) if self.ard else None

    def suggests_starts(self) -> bool:
        return type(self).starts is not Component.starts

    # The flat vector.

    def name(self) -> str:
        """A short description, such as ``(Scale(RBF) + Periodic)``."""
        return self.registry_name() + f"({', '.join(part.name() for part in self.parts)})" * bool(self.parts)

    def num_params(self) -> int:
        """The length of :meth:`get_params`."""
        return sum(math.prod(self._shape(name)) for name in self.hypers) + sum(p.num_params() for p in self.parts)

    def param_names(self) -> list[str]:
        """A name for each entry of :meth:`get_params`. A vector's read ``length_scale[0]`` and so on."""
        return [name for slot in self.slots() for name in slot.entry_names()]

    def get_params(self) -> list[float]:
        """The unconstrained hyperparameters as a flat list: the log of a positive one, and a real one as it is."""
        values = [np.ravel(node.hypers[n].unconstrain(v)) for node in self.walk() for n, v in node._values.items()]
        return np.concatenate([[], *values]).tolist()

    def set_params(self, params: Sequence[float] | np.ndarray | Tensor) -> None:
        """Overwrite the hyperparameters from such a list. Nothing changes if the list is refused."""
        try:
            flat = np.array(params.tolist() if isinstance(params, Tensor) else params, dtype=float)
        except (TypeError, ValueError):
            flat = np.empty((0, 0))
        if flat.shape != (count := self.num_params(),):
            raise InputError(f"set_params needs {count} numbers, for {self.param_names()}; got {params!r:.80}")
        with np.errstate(over="ignore"):
            values = [(slot, slot.hyper.checked(slot.value(flat), f"set_params: {slot.name}")) for slot in self.slots()]
        for slot, new in values:
            node, hyper, old = slot.owner, slot.hyper, slot.owner._values[slot.hyper.name]
            # A value whose log is unchanged is kept, since exp(log(0.1)) is not quite 0.1.
            if shape_of(old) != shape_of(new) or np.count_nonzero(hyper.constrain(hyper.unconstrain(old)) != new):
                node._values = {**node._values, hyper.name: new}
            node.given, node._tensors = frozenset(node.hypers), {}

    def flat_params(self, device: torch.device | None = None) -> Tensor:
        """:meth:`get_params` as a tensor, which is differentiable in any tensors that the constructors were given."""
        device = device or torch.device("cpu")
        if self.has_tensors():
            return tensors.flat_params(self.slots(), device)
        return torch.tensor(self.get_params(), dtype=torch.float64, device=device)

    def has_tensors(self) -> bool:
        """Whether any hyperparameter was given as a tensor with a gradient, or with the axes of Pyro's plates."""
        return any(node._tensors for node in self.walk())

    def slots(self) -> list[naming.Slot]:
        return naming.slots(self)

    def bind(self, params: Tensor) -> Self:
        """A copy whose hyperparameters are differentiable in ``params``, a tensor laid out as :meth:`get_params`."""
        if params.shape != (count := self.num_params(),):
            raise InputError(f"bind needs {count} numbers, for {self.param_names()}; got shape {tuple(params.shape)}")
        return self._bind(params, 0)[0]

    def _bind(self, params: Tensor, start: int) -> tuple[Self, int]:
        twin, at = self._shallow(), start
        twin._values, twin._tensors = {}, {}
        for name, hyper in self.hypers.items():
            size = math.prod(shape := self._shape(name))
            value = params[at : at + size] if shape else params[at]
            value = hyper.constrain(value.reshape(shape) if len(shape) > 1 else value)
            twin._values[name] = value[list(self.groups)] if self.groups and hyper.per_column else value
            at += size
        parts = []
        for part in self.parts:
            bound, at = part._bind(params, at)
            parts.append(bound)
        twin.parts, twin._bound = tuple(parts), (params, slice(start, at))
        return twin, at

    def with_values(self, **values: Tensor) -> Self:
        """A copy of a bound component whose formula gets these tensors, of any shape, for these hyperparameters."""
        twin = self._shallow()
        twin._values = self._values | values
        return twin

    def bound_params(self) -> Tensor:
        """A bound component's own stretch of the flat vector, without its graph."""
        assert self._bound is not None, "it must be bound"
        params, span = self._bound
        return params.detach()[span]

    def _shape(self, name: str) -> tuple[int, ...]:
        """The shape of a hyperparameter in the flat vector, where columns that share a value hold it once."""
        shape = shape_of(self._values[name])
        return (max(self.groups) + 1,) if shape and self.groups and self.hypers[name].per_column else shape

    # The tree of parts.

    def __repr__(self) -> str:
        """An expression that builds it again."""
        return f"{self.registry_name()}({', '.join([*map(repr, self.parts), *self._keyword_text()])})"

    def copy(self) -> Self:
        """An independent component with the same values."""
        twin = self._shallow()
        twin.parts = tuple(part.copy() for part in self.parts)
        return twin

    __copy__ = __sklearn_clone__ = copy

    def _shallow(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _as_part(self) -> Any:
        """What the formula of the component around this one is handed."""
        return self

    def walk(self) -> Iterator[Self]:
        """This component and all within it, in the order of the parameters."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def standardized(self, scales: Mapping[str, Sequence[Any]]) -> Self:
        """A copy whose flat vector holds the named real hyperparameters in steps of a scale from a centre.

        Optimisers and samplers expect numbers of about 1, and a location may be a timestamp. Others are left plain.
        """
        twin = self.copy()
        for slot in twin.slots():
            if slot.hyper.is_real:
                plain = type(slot.owner).hypers[slot.hyper.name]
                hyper = plain.standardized(*scales[slot.name]) if slot.name in scales else plain
                slot.owner.hypers = {**slot.owner.hypers, hyper.name: hyper}
        return twin

    def real_scales(self) -> dict[str, list[Any]]:
        """The centres and scales that :meth:`standardized` was given."""
        real = [slot for slot in self.slots() if slot.hyper.is_real]
        return {s.name: [np.array(number).tolist() for number in (s.hyper.centre, s.hyper.scale)] for s in real}

    # The columns.

    def resolved(self, layout: Layout) -> Self:
        """A copy for data with these columns: names become indices and ARD vectors get their length."""
        self._require_declared()
        twin = self._shallow()
        twin.input_layout = layout
        if self.columns is not None:
            layout, twin._selected = layout.select(self.columns)
        self._require_usable(layout)
        twin.categories = tuple(column.categories for column in layout.columns)
        twin._coding = Coding(layout) if self.category_codes and any(twin.categories) else None
        twin.layout = layout = twin._coding.layout if twin._coding else layout
        if (groups := self.column_groups(len(layout.columns))) is not None:
            twin._spread(max(groups) + 1)
            spread = tuple(groups[source] for source in layout.sources)
            twin.groups = None if spread == tuple(range(layout.count)) else spread
        layout = twin._layout_of_parts()
        twin.parts = tuple(part.resolved(layout) for part in self.parts)
        return twin

    def _require_usable(self, layout: Layout) -> None:
        """A formula for numbers would take the keys of sequences for measurements."""
        if not layout.keys or self.takes_sequences or self.kind == "likelihood":
            return
        names = [index if column.name is None else column.name for index, column in enumerate(layout.columns)]
        others = [name for index, name in enumerate(names) if index not in layout.sequence_columns]
        where = f"column {names[layout.sequence_columns[0]]!r}" if layout.names or others else "X"
        advice = f"Give it only the other columns, with columns={others}. " if others else ""
        raise InputTypeError(
            f"The {self.kind} {self.name()} takes numbers, but {where} holds strings or arrays. {advice}"
            "Sequences need a kernel of their own, such as Conv1dRBF from the plugin gpframe-sequences"
        )

    def _require_declared(self) -> None:
        """Refuse an attribute with values to learn that no fit would ever see."""
        name, held = type(self).__name__, [*vars(type(self)).values(), *vars(self).values()]
        if not (isinstance(self, torch.nn.Module) or any(issubclass(kind, _HOLDERS) for kind in set(map(type, held)))):
            return
        for attribute, value in [*vars(type(self)).items(), *vars(self).items(), ("base class", self)]:
            if not issubclass(type(value), _HOLDERS):
                continue
            if isinstance(value, Component) and value is not self:
                raise PluginError(
                    f"{name} keeps a {value.kind} in the plain attribute {attribute!r}, so its hyperparameters cannot "
                    f"be learnt. Declare `{attribute} = gp.Part()` in the class, and drop the __init__"
                )
            weights = value.parameters() if isinstance(value, torch.nn.Module) else [value]
            if any(isinstance(weight, torch.nn.Parameter) and weight.requires_grad for weight in weights):
                raise PluginError(f"{name} holds trainable torch weights, in its {attribute}. {DECLARE_WEIGHTS}")

    def _layout_of_parts(self) -> Layout:
        return self.layout

    def inputs_of_parts(self, X: Tensor) -> Tensor:
        """What the parts are given, from the columns that this component sees."""
        return X

    def select(self, X: Tensor) -> Tensor:
        """The columns that this resolved component sees."""
        X = X if self._selected is None else X[..., self._selected]
        return self._coding(X) if self._coding else X

    def visit(self, X: Tensor) -> Iterator[tuple[Self, Tensor]]:
        """Like :meth:`walk`, with the columns that each one sees."""
        yield self, (X := self.select(X))
        X = self.inputs_of_parts(X)
        for part in self.parts:
            yield from part.visit(X)

    def checks_inputs(self) -> bool:
        """Whether :meth:`check` has anything to do."""
        return any(type(node).check_inputs is not Component.check_inputs for node in self.walk())

    def check(self, X: Tensor) -> None:
        for node, seen in self.visit(X):
            node.check_inputs(seen)


# The types of attribute that may hold values to learn.
_HOLDERS = (Component, torch.nn.Module, torch.nn.Parameter)
