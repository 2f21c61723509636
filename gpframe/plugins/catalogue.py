"""What the registry knows about each kernel, likelihood, mean and solver, for the command line and the manual."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from typing import Any

import numpy as np

from gpframe.kernels.base import Kernel
from gpframe.parameters.hyperparameters import Hyper
from gpframe.plugins.registry import BUILT_IN, Entry, name_of, registry
from gpframe.solvers.base import Solver

#: The headings of :attr:`Description.hyperparameters`.
HEADINGS = ("Hyperparameter", "Default", "Constraint", "Unit")
# An array with more entries than this is described by its shape.
_MOST_SHOWN = 6


@dataclass(frozen=True)
class Description:
    """One registered class, as text.

    Attributes:
        formula: The first paragraph of the class's docstring.
        facts: Whatever else applies to it, such as its parts or a solver's options, by heading.
        hyperparameters: One row for each, under :data:`HEADINGS`.
        schema: The JSON Schema of its settings, if it has any.
    """

    cls: Any
    name: str
    provider: str
    formula: str
    facts: dict[str, str]
    hyperparameters: list[tuple[str, str, str, str]]
    schema: dict[str, Any] | None


def describe_all(kind: str) -> list[Description]:
    entries = registry.entries(kind)
    packages = packages_distributions() if any(entry.provider != BUILT_IN for entry in entries) else {}
    return [_describe(entry, packages) for entry in entries]


def _describe(entry: Entry, packages: Mapping[str, list[str]]) -> Description:
    cls, provider = entry.cls, entry.provider
    if provider == BUILT_IN:
        provider = "built-in"
    elif distributions := packages.get(provider.partition(".")[0]):
        provider += f" ({distributions[0]})"
    formula = " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
    if issubclass(cls, Solver):
        return Description(cls, name_of(cls), provider, formula, _solver_facts(cls), [], None)
    facts = {"Parts": ", ".join(cls.part_names)} if cls.part_names else {}
    if issubclass(cls, Kernel):
        features = "features" + " (if it takes the parts)" * bool(cls.part_names)
        facts["Solvers"] = f"all, including {features}" if cls.has_features() else "all but features"
    rows = [(name, _default(hyper), _constraint(hyper), _unit(hyper)) for name, hyper in cls.hypers.items()]
    schema = cls.Settings.model_json_schema()
    if not issubclass(cls, Kernel):  # Every component accepts this setting, but only a kernel's has an effect.
        schema["properties"].pop("intercept", None)
    return Description(cls, name_of(cls), provider, formula, facts, rows, schema if schema["properties"] else None)


def _solver_facts(cls: type[Solver]) -> dict[str, str]:
    declared = inspect.signature(cls).parameters
    defaults = {
        name: declared[name].default if name in declared else getattr(cls, name, inspect.Parameter.empty)
        for name in cls._option_names()
    }
    options = [name if value is inspect.Parameter.empty else f"{name}={value!r}" for name, value in defaults.items()]
    return {"Options": ", ".join(options) or "none", "Marginal likelihood": cls.quality}


def _default(hyper: Hyper) -> str:
    default = np.asarray(hyper.default)
    return str(default.tolist()) if default.size <= _MOST_SHOWN else f"{' × '.join(map(str, default.shape))} values"


def _constraint(hyper: Hyper) -> str:
    return "positive" if hyper.is_positive else "real" if hyper.is_real else hyper.describe_range()


def _unit(hyper: Hyper) -> str:
    return (hyper.unit or "pure number") + ", one for each column with ard=True" * hyper.per_column
