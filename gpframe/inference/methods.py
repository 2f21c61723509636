"""The inference methods, by name."""

from typing import Any

from gpframe.errors import unknown
from gpframe.inference.auto import AutoInference
from gpframe.inference.base import Inference
from gpframe.inference.laplace import LaplaceApproximation
from gpframe.inference.map import MAP
from gpframe.inference.nuts.method import NUTS
from gpframe.inference.svi import SVI

METHODS: dict[str, type[Inference]] = {
    method.name: method for method in (AutoInference, MAP, LaplaceApproximation, SVI, NUTS)
}


def read_method(given: Any) -> Inference:
    """A method, from itself or from its name in any letter case."""
    if isinstance(given, Inference):
        return given
    if not isinstance(given, str) or given.lower() not in METHODS:
        raise unknown("inference", given, METHODS)
    return METHODS[given.lower()]()
