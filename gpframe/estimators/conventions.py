"""scikit-learn's conventions for nested parameters, such as ``kernel__length_scale``, and for feature names."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator

from gpframe.errors import InputError, unknown
from gpframe.estimators import options
from gpframe.estimators.holder import HasColumns
from gpframe.inference.methods import read_method
from gpframe.kernels.base import Kernel
from gpframe.parameters import naming
from gpframe.parameters.component import Component
from gpframe.plugins.expressions import resolve
from gpframe.plugins.hookspecs import KINDS
from gpframe.solvers.base import Solver


class Estimator(HasColumns, BaseEstimator):
    """A kernel's own ``get_params`` is a list of logs, so scikit-learn cannot descend into it unaided."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments. With ``deep``, also those of any component, solver or method."""
        own = super().get_params(deep=False)
        if not deep:
            return own
        return own | {f"{name}__{key}": item for name, value in own.items() for key, item in _arguments(value).items()}

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or nested ones such as ``kernel__length_scale``. A component is replaced, never changed."""
        super().set_params(**{name: value for name, value in params.items() if "__" not in name})
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in params.items():
            outer, separator, inner = name.partition("__")
            if separator:
                nested[outer][inner.replace("__", ".")] = value
        for name, changes in nested.items():
            self._set_nested(name, changes)
        return self

    def _set_nested(self, name: str, changes: Mapping[str, Any]) -> None:
        own = self.get_params(deep=False)
        if name not in own:
            raise unknown("parameter", name, own)
        part, spent = own[name], {}
        if name == "kernel" and not isinstance(part, Kernel):
            part = options.read_kernel(part, own.get("kernel_choice"), own["kernel_settings"])
            spent = dict.fromkeys(own.keys() & {"kernel_choice", "kernel_settings"})
        elif name in (*KINDS, "inference") and isinstance(part, str):
            part = resolve(name, part) if name in KINDS else read_method(part)
        if not (current := _arguments(part)):
            raise InputError(f"{name}={own[name]!r:.80} has no parameters of its own to set")
        for key in changes.keys() - current.keys():
            raise unknown(f"{name} parameter", key, current)
        # The very values that get_params handed out change nothing, so a default does not become the user's choice.
        if changes := {key: value for key, value in changes.items() if value is not current[key]}:
            part = _rebuilt(part, changes) if isinstance(part, Component) else type(part)(**current | changes)
        super().set_params(**spent, **{name: part})


def _arguments(part: Any) -> dict[str, Any]:
    if isinstance(part, Component):
        return {name: _keywords(node)[keyword] for name, (node, keyword) in _places(part).items()}
    if isinstance(part, Solver):
        return part.options()
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return {}


def _keywords(node: Component) -> dict[str, Any]:
    """What one part of a component would be built with."""
    found = {name: getattr(node, name) for name in node.hypers} | dict(node.settings)
    return found | {name: getattr(node, name) for name in ("columns", "ard") if name in node.keywords()}


def _places(root: Component) -> dict[str, tuple[Component, str]]:
    """The part and the keyword behind each name. Names are spelt as in ``hyperparameters_``."""
    return {
        f"{label}.{keyword}" if label else keyword: (node, keyword)
        for node, label in naming.labels(root).items()
        for keyword in (node.hypers if node.parts else _keywords(node))
    }


def _rebuilt(root: Component, changes: Mapping[str, Any]) -> Component:
    """Through the constructors, which check the new values."""
    places = _places(root)

    def build(node: Component) -> Component:
        kept = {name: value for name, value in _keywords(node).items() if name in node.given or name not in node.hypers}
        new = {places[name][1]: value for name, value in changes.items() if places[name][0] is node}
        if not (new or node.parts):
            return node.copy()
        built = type(node)(*map(build, node.parts), **kept | new | ({"label": node.label} if node.label else {}))
        if built.ard and not new.get("ard", True):
            raise InputError(f"{node.name()} has a value for each column, so ard=False needs a single one as well")
        return built

    return build(root)
