"""What the registry knows about each kernel, for the command line and the manual."""

import inspect
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from typing import Any

from gpframe.kernels.base import Kernel
from gpframe.plugins.registry import BUILT_IN, Entry, registry


@dataclass(frozen=True)
class Description:
    """``formula`` is the first paragraph of the class's docstring, and ``hyperparameters`` are rows of text."""

    name: str
    provider: str
    formula: str
    hyperparameters: list[tuple[str, str, str]]
    schema: dict[str, Any]
    solvers: list[str]
    kernel: type[Kernel]


def describe_all() -> list[Description]:
    entries = registry.entries()
    packages = packages_distributions() if any(entry.provider != BUILT_IN for entry in entries) else {}
    return [_describe(entry, packages) for entry in entries]


def _describe(entry: Entry, packages: Any) -> Description:
    cls = entry.kernel
    distributions = packages.get(entry.provider.partition(".")[0])
    provider = (
        "built-in"
        if entry.provider == BUILT_IN
        else f"{entry.provider} ({distributions[0]})"
        if distributions
        else entry.provider
    )
    hyperparameters = [
        (
            name,
            str(hyper.default),
            (hyper.unit or "pure number") + ", one a column with ard=True" * hyper.per_column,
        )
        for name, hyper in cls.hypers.items()
    ]
    solvers = ["exact", "features", "sparse", "neighbors"] if cls.has_features() else ["exact", "sparse", "neighbors"]
    formula = " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
    return Description(
        cls.registry_name(),
        provider,
        formula,
        hyperparameters,
        cls.Settings.model_json_schema(),
        solvers,
        cls,
    )
