"""Derive a component's constructor from its declarations, and check what it is given."""

import functools
import inspect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from gpframe.errors import InputError, InputTypeError, PluginError, unknown
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper, Part, Value, shape_of
from gpframe.parameters.tensors import GivenTensor

# Keywords that need no declaration, and their defaults.
_OPTIONS = {"ard": False, "columns": None, "label": None}


class Declared:
    """The parts, settings, hyperparameters and options that a component was built with."""

    Settings: ClassVar[Any] = hyperparameters.Settings
    #: Settings that the constructor takes by position, after the parts and ahead of the hyperparameters.
    positional: ClassVar[tuple[str, ...]] = ()
    hypers: dict[str, Hyper] = {}  # noqa: RUF012
    part_names: ClassVar[tuple[str, ...]] = ()
    _options: ClassVar[tuple[str, ...]] = tuple(_OPTIONS)
    _signature: ClassVar[inspect.Signature]
    _by_position: ClassVar[tuple[str, ...]]
    _by_keyword: ClassVar[tuple[str, ...]]

    @classmethod
    def _declare(cls, reserved: set[str]) -> None:
        names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
        hypers = [(name, hyper) for name in names if isinstance(hyper := getattr(cls, name, None), Hyper)]
        cls.hypers = dict(sorted(hypers, key=lambda item: item[1].unit == "noise"))  # The noise comes last.
        cls.part_names = tuple(name for name in names if isinstance(getattr(cls, name, None), Part))
        if not issubclass(cls.Settings, hyperparameters.Settings):
            raise PluginError(f"{cls.__name__}.Settings must subclass gp.Settings")
        taken = {*reserved, *_OPTIONS, *cls.Settings.model_fields, "settings", "given"}
        if clashes := sorted(taken & {*cls.hypers, *cls.part_names}):
            raise PluginError(f"{cls.__name__} cannot name a hyperparameter or part {clashes[0]!r}: the name is in use")
        cls._by_position = tuple(dict.fromkeys([*cls.part_names, *cls.positional, *cls.hypers]))
        cls._signature = _signature(cls)
        plain = [name for name in cls._signature.parameters if name not in cls.Settings.model_fields]
        cls._by_keyword = (*cls.Settings.spellings(), *plain)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        owner = type(self).__name__
        given = _by_name(owner, self._by_position, self._by_keyword, args, kwargs)
        self._adopt({name: given.pop(name, None) for name in self.part_names})
        self.columns = _column_list(given.pop("columns", None))
        self.label = _label_text(given.pop("label", None))
        ard = given.pop("ard") if (says_ard := "ard" in given) else False
        if not isinstance(ard, bool | np.bool_):
            raise InputError(f"{owner}: ard must be True or False, got {ard!r:.80}")
        values = {name: given.pop(name) for name in self.hypers if name in given}
        tensors = {
            name: GivenTensor.read(value, self.hypers[name], bool(ard) if says_ard else None, owner)
            for name, value in values.items()
            if isinstance(value, Tensor)
        }
        values |= {name: tensor.first() for name, tensor in tensors.items()}
        self.settings: Any = self.Settings.parse(given, owner) if given else _default_settings(self.Settings, owner)
        #: The hyperparameters that the user chose. The others' defaults say nothing about the data.
        self.given = frozenset(values)
        self._values: dict[str, Any] = {
            name: _hyper_value(owner, hyper, values.get(name, hyper.default), self.vector_size(hyper))
            for name, hyper in self.hypers.items()
        }
        #: The values that were given as tensors with a gradient or with batch axes, as in a Pyro model.
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor.matters()}
        self.ard = bool(ard) or any(h.per_column and shape_of(self._values[n]) for n, h in self.hypers.items())
        if self.ard and self.columns:
            self._spread(self.vector_size(next(h for h in self.hypers.values() if h.per_column)) or len(self.columns))

    def _adopt(self, parts: Mapping[str, Any]) -> None:
        raise NotImplementedError

    @classmethod
    def registry_name(cls) -> str:
        """The name that the registry finds this class by: the class's own, unless overridden."""
        return cls.__name__

    @classmethod
    def keywords(cls) -> list[str]:
        """Every keyword that the constructor takes."""
        return list(cls._by_keyword)

    def vector_size(self, hyper: Hyper) -> int | None:
        """How many values a hyperparameter has, where the settings decide that."""
        if hyper.size is not None:
            return getattr(self.settings, hyper.size)
        return hyper.shape[0] if len(hyper.shape) == 1 else None

    def _spread(self, size: int) -> None:
        self._values = {
            name: _hyper_value(type(self).__name__, hyper, self._values[name], size)
            if hyper.per_column and shape_of(self._values[name]) != (size,)
            else self._values[name]
            for name, hyper in self.hypers.items()
        }

    def _keyword_text(self) -> list[str]:
        shown = self.settings.model_dump(mode="json", exclude_defaults=True)
        shown |= {n: v.tolist() if hasattr(v, "tolist") else v for n, v in self._values.items() if n in self.given}
        implied = any(isinstance(shown.get(n), list) for n, h in self.hypers.items() if h.per_column)
        options = {"ard": self.ard and not implied, "columns": list(self.columns or ()), "label": self.label}
        shown |= {name: value for name, value in options.items() if value or value == ""}
        return [f"{name}={value!r}" for name, value in shown.items()]


@functools.lru_cache
def _default_settings(settings: Any, owner: str) -> hyperparameters.Settings:
    """Settings never change, so instances share these."""
    return settings.parse({}, owner)


def _signature(cls: type[Declared]) -> inspect.Signature:
    """The parts, the ``positional`` settings and the hyperparameters, and then by keyword only the rest."""
    defaults: dict[str, Any] = dict.fromkeys(cls.part_names, ...) | {
        n: hyper.default for n, hyper in cls.hypers.items()
    }
    for name, field in cls.Settings.model_fields.items():
        defaults[name] = ... if field.is_required() else field.get_default(call_default_factory=True)
    per_column = any(hyper.per_column for hyper in cls.hypers.values())
    defaults |= {name: _OPTIONS[name] for name in cls._options if per_column or name != "ard"}
    positional = dict.fromkeys(cls._by_position)
    kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
    return inspect.Signature(
        [inspect.Parameter(name, kinds[name in positional], default=defaults[name]) for name in positional | defaults]
    )


def _by_name(
    owner: str,
    positional: Sequence[str],
    valid: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> dict[str, Any]:
    """The arguments that were given, all as keywords."""
    if len(args) > len(positional):
        raise InputTypeError(f"{owner} takes these by position, and no more: ({', '.join(positional)})")
    given = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name not in valid:
            raise unknown(f"{owner} setting", name, valid)
        if name in given:
            raise InputTypeError(f"{owner} was given {name} twice")
        given[name] = value
    return given


def _hyper_value(owner: str, hyper: Hyper, given: Any, size: int | None) -> Value:
    """A checked value, spread over ``size`` entries. Without a size, only a per-column one may be a vector.

    A matrix may be given in another size than its default's, as a projection is for another number of columns.
    """
    value = hyper.checked(given, f"{owner}: {hyper.name}")
    shape = shape_of(value)
    if len(hyper.shape) > 1:
        if len(shape) not in (0, len(hyper.shape)):
            raise InputError(f"{owner}: {hyper.name} must have {len(hyper.shape)} axes, as its default has")
        return np.broadcast_to(value, shape or hyper.shape)
    if len(shape) > 1:
        raise InputError(f"{owner}: {hyper.name} must be a number or a flat sequence, but has shape {shape}")
    if size is None:
        if shape and not hyper.per_column:
            raise InputError(f"{owner}: {hyper.name} must be a single number, got {given!r:.80}")
        return value
    if shape not in ((), (size,)):
        raise InputError(f"{owner}: {hyper.name} has {shape[0]} values, but needs 1 or {size}")
    return np.broadcast_to(value, size)


def _column_list(columns: Any) -> tuple[int | str, ...] | None:
    if columns is None:
        return None
    listed = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    listed = [column.item() if hasattr(column, "item") else column for column in listed]
    valid = all(isinstance(c, str | numbers.Integral) and not isinstance(c, bool) for c in listed)
    if not (listed and valid and len(set(listed)) == len(listed)):
        raise InputError(f"columns must list distinct column indices or names, got {columns!r:.80}")
    return tuple(listed)


def _label_text(label: Any) -> str | None:
    if label not in (None, "") and not (isinstance(label, str) and label.strip() and "." not in label):
        raise InputError(f"label must be some text without a full stop, got {label!r:.80}")
    return label
