"""Derive a kernel's constructor from its declarations, and check what it is given."""

import inspect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpframe.errors import InputError, InputTypeError, unknown
from gpframe.hyperparameters import Hyper, Settings, Value, positive

# Keywords that the base class takes, and their defaults.
OPTIONS = {"ard": False, "columns": None, "label": None}


def signature(hypers: Mapping[str, Hyper], settings: type[Settings], first: Sequence[str]) -> inspect.Signature:
    """The names in ``first``, the hyperparameters, and then by keyword only the settings and options."""
    defaults: dict[str, Any] = {name: hyper.default for name, hyper in hypers.items()}
    for name, field in settings.model_fields.items():
        defaults[name] = ... if field.is_required() else field.get_default(call_default_factory=True)
    defaults |= OPTIONS
    if not any(hyper.per_column for hyper in hypers.values()):
        del defaults["ard"]
    positional = dict.fromkeys([*first, *hypers])
    kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
    return inspect.Signature(
        [inspect.Parameter(name, kinds[name in positional], default=defaults[name]) for name in positional | defaults]
    )


def by_name(
    owner: str,
    signature: inspect.Signature,
    valid: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> dict[str, Any]:
    """The arguments that were given, all as keywords."""
    positional = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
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


def hyper_value(owner: str, hyper: Hyper, given: Any, size: int | None) -> Value:
    """A checked value, spread over ``size`` entries. Without a size, only a per-column one may be a vector."""
    value = positive(given, f"{owner}: {hyper.name}")
    if size is None:
        if np.ndim(value) and not hyper.per_column:
            raise InputError(f"{owner}: {hyper.name} must be a single number, got {given!r:.80}")
        return value
    if np.ndim(value) and np.size(value) != size:
        raise InputError(f"{owner}: {hyper.name} has {np.size(value)} values, but needs 1 or {size}")
    return np.broadcast_to(value, size)


def column_list(columns: Any) -> tuple[int | str, ...] | None:
    if columns is None:
        return None
    listed = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    listed = [column.item() if hasattr(column, "item") else column for column in listed]
    valid = all(isinstance(c, str | numbers.Integral) and not isinstance(c, bool) for c in listed)
    if not (listed and valid and len(set(listed)) == len(listed)):
        raise InputError(f"columns must list distinct column indices or names, got {columns!r:.80}")
    return tuple(listed)


def label_text(label: Any) -> str | None:
    if label is not None and not (isinstance(label, str) and label.strip() and "." not in label):
        raise InputError(f"label must be some text without a full stop, got {label!r:.80}")
    return label
