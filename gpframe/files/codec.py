"""Arguments and labels as JSON, and back. Only the kinds listed here and registered classes are built."""

import contextlib
import dataclasses
import datetime
import decimal
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions
import torch
from torch.distributions import Distribution, Transform

from gpframe.data.columns import OWNED, Column
from gpframe.errors import InputError, ModelFileError, PluginError, warn
from gpframe.inference.methods import METHODS
from gpframe.likelihoods.noise import Noise, NoiseCurve
from gpframe.parameters.component import Component
from gpframe.plugins.expressions import parse
from gpframe.plugins.hookspecs import KINDS
from gpframe.plugins.registry import NotRegisteredError, kind_of, name_of, registry
from gpframe.solvers.base import Solver

# The dataclasses that are stored as their fields.
_RECORDS: dict[str, Any] = {cls.__name__: cls for cls in [*METHODS.values(), Column, Noise, NoiseCurve]}
_PRIOR_MODULES = {"pyro": pyro.distributions, "torch": torch.distributions}
# Constructor arguments that a distribution keeps under another name.
_KEPT_AS = {"base_distribution": "base_dist"}


def encode(value: Any) -> Any:
    """Anything but a plain number, string or None becomes ``[kind, content]``."""
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Component():
            for node in value.walk():
                _require_own_name(type(node))
            return [value.kind, repr(value)]
        case Solver():
            _require_own_name(type(value))
            return ["solver", [value.name, encode(value.options())]]
        case Mapping():
            return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
        case list() | tuple() | set() | frozenset() | range():
            return ["list" if isinstance(value, list) else "tuple", [encode(item) for item in value]]
        case np.ndarray():
            items = value.astype({"M": "U", "S": "U", "m": "int64"}.get(value.dtype.kind, value.dtype))
            return ["array", [value.dtype.str, encode(items.tolist())]]
        case torch.Tensor():
            return ["tensor", encode(value.numpy(force=True))]
        case torch.dtype() | torch.device() | type() | np.dtype():
            return getattr(value, "__name__", str(value).removeprefix("torch."))
        case pd.Interval():
            return ["interval", encode([value.left, value.right, value.closed])]
        case pd.Period():
            return ["period", [str(value.start_time), value.freqstr]]
        case pd.Timestamp():
            return ["timestamp", value.isoformat()]
        case datetime.timedelta():
            return ["timedelta", pd.Timedelta(value).isoformat()]
        case datetime.datetime():
            return ["datetime", value.isoformat()]
        case datetime.date() | datetime.time():
            return ["date" if isinstance(value, datetime.date) else "time", value.isoformat()]
        case decimal.Decimal():
            return ["decimal", str(value)]
        case np.random.Generator() | np.random.RandomState():
            return None  # Its state at the fit is gone, and the fit's own seed is stored.
        case Distribution():
            return _encode_prior(value)
    if _RECORDS.get(type(value).__name__) is type(value):
        fields = [f for f in dataclasses.fields(value) if not (isinstance(value, Column) and f.name in OWNED)]
        return [type(value).__name__, encode({f.name: getattr(value, f.name) for f in fields})]
    raise ModelFileError(f"a {type(value).__name__} cannot be stored without pickle")


def unreserved_in(values: Iterable[Any]) -> list[str]:
    """The built-ins among these values whose names a plugin could take, as ``reading`` wants them."""
    parts = [node for value in values for node in (value.walk() if isinstance(value, Component) else [value])]
    return sorted({name for name, cls in registry.unreserved.items() if cls in map(type, parts)})


def reading(unreserved: Iterable[str]) -> contextlib.AbstractContextManager:
    """While it lasts, these built-ins keep their names."""
    classes = [registry.unreserved[name] for name in unreserved]
    return registry.knowing(classes) if classes else contextlib.nullcontext()


def _require_own_name(cls: type) -> None:
    """Refuse a class whose name would load as another class."""
    kind, name = kind_of(cls), name_of(cls)
    if cls in registry.unreserved.values():  # The file lists it as a built-in.
        return
    try:
        known = registry.find(kind, name)
    except (NotRegisteredError, PluginError):
        return  # It can still be registered before the file is loaded.
    # The classes themselves may differ, since a notebook defines a new one each time that its cell is run.
    if known not in registry.unreserved.values() and (known.__module__, known.__name__) != (
        cls.__module__,
        cls.__name__,
    ):
        raise ModelFileError(f"its {kind} is called {name}, which is another {kind}'s name. Rename the class")


def _encode_prior(prior: Distribution) -> Any:
    try:
        encoded = _by_arguments(prior)
        decode(encoded)
    except (AttributeError, TypeError, ValueError):
        warn(
            f"A {type(prior).__name__} prior cannot be stored. The file predicts the same, but needs it again to refit"
        )
        return f"a {type(prior).__name__} prior that could not be stored"
    return encoded


def _by_arguments(thing: Any) -> Any:
    if isinstance(thing, list) and thing and isinstance(thing[0], Transform):
        return ["list", [_by_arguments(item) for item in thing]]
    if not isinstance(thing, Distribution | Transform):
        return encode(thing)
    cls = type(thing)
    homes = [home for home, module in _PRIOR_MODULES.items() if getattr(module, cls.__name__, None) is cls]
    if not homes:
        raise TypeError(cls)
    names = [name for name in inspect.signature(cls).parameters if name not in ("validate_args", "cache_size")]
    # A distribution that takes one of several forms is given the first.
    names = [name for name in names if name not in ("precision_matrix", "scale_tril", "logits")]
    arguments = [[name, _by_arguments(getattr(thing, _KEPT_AS.get(name, name)))] for name in names]
    return ["prior", [homes[0], cls.__name__, ["dict", arguments]]]


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    match kind:
        case "solver":
            return _solver(content[0], decode(content[1]))
        case _ if kind in KINDS:
            return parse(kind, content)
        case "dict":
            return {decode(key): decode(item) for key, item in content}
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(map(decode, content))
        case "array":
            return np.array(decode(content[1]), dtype=content[0])
        case "tensor":
            return torch.from_numpy(decode(content))
        case "interval":
            return pd.Interval(*decode(content))
        case "period":
            return pd.Period(*content)
        case "timestamp":
            return pd.Timestamp(content)
        case "timedelta":
            return pd.Timedelta(content)
        case "decimal":
            return decimal.Decimal(content)
        case "date" | "datetime" | "time":
            return getattr(datetime, kind).fromisoformat(content)
        case "prior":
            cls = getattr(_PRIOR_MODULES[content[0]], content[1])
            if not (isinstance(cls, type) and issubclass(cls, Distribution | Transform)):
                raise InputError(f"{content[1]} is not a distribution")
            return cls(**decode(content[2]))
    return _RECORDS[kind](**decode(content))


def _solver(name: str, options: Mapping[str, Any]) -> Solver:
    try:
        return registry.find("solver", name)(**options)
    except TypeError as error:
        raise InputError(f"the {name} solver no longer takes its saved options ({error})") from None
