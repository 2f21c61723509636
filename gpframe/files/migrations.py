"""Rewrite the header of an older model file in the current format. Each step works on the JSON, before decoding."""

from collections.abc import Callable
from typing import Any

Header = dict[str, Any]

# Format 1 knew these classes and no others, so the lists never grow.
_LIKELIHOODS_1 = ("Gaussian", "StudentT", "Poisson", "Logistic")
_SOLVERS_1 = ("Auto", "Exact", "Features", "Sparse", "Neighbors")


def _from_format_1(header: Header) -> Header:
    """Format 1 wrote a likelihood or a solver as ``[class name, fields]``, and the mean as a word under ``kind``."""
    arguments = [[name, _by_registry_name(value)] for name, value in header["arguments"][1]]
    return header | {
        "arguments": ["dict", arguments],
        "likelihood": _by_registry_name(header["likelihood"]),
        "solver": _by_registry_name(header["solver"]),
        "mean_function": ["mean", dict(header["mean"][1])["kind"]],
        "mean": ["dict", [pair for pair in header["mean"][1] if pair[0] != "kind"]],
    }


def _by_registry_name(value: Any) -> Any:
    match value:
        case [name, ["dict", fields]] if name in _LIKELIHOODS_1:
            return ["likelihood", f"{name}({', '.join(f'{key}={number!r}' for key, number in fields)})"]
        case [name, options] if name in _SOLVERS_1:
            return ["solver", [name.lower(), options]]
    return value


def _from_format_2(header: Header) -> Header:
    """Until format 3, nothing was chosen from the data. The estimator's defaults are stored, so a refit is the same."""
    return header | {"noise": None, "reasons": ["tuple", []], "rounding_margin": 1000.0, "built_in": ["list", []]}


def _from_format_3(header: Header) -> Header:
    """Format 4 only added kinds of model: several outputs, observed slopes and sequences."""
    return header


#: The first step leads from format 1 to format 2, the next from 2 to 3, and so on.
_STEPS: list[Callable[[Header], Header]] = [_from_format_1, _from_format_2, _from_format_3]


def upgraded(header: Header, version: int) -> Header:
    for step in _STEPS[version - 1 :]:
        header = step(header)
    return header
