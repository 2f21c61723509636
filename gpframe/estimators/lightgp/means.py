"""LightGP's mean functions. Their coefficients are plain parameters, where gpframe's own are integrated out."""

from typing import Any

import torch
from torch import Tensor

from gpframe import means
from gpframe.data.inputs import as_vector, require_count
from gpframe.errors import InputError, InputTypeError


class Mean:
    """A weighted sum of columns. The weights keep their values until :meth:`GPExact.optimize` moves them."""

    _weights: list[float]

    def name(self) -> str:
        """``Zero``, ``Constant`` or ``Linear``."""
        raise NotImplementedError

    def num_params(self) -> int:
        """The length of :meth:`get_params`."""
        return len(self._weights)

    def get_params(self) -> list[float]:
        """The slopes, if there are any, and then the constant."""
        return list(self._weights)

    def _columns(self, X: Tensor) -> Tensor:
        return X.new_ones(len(X), self.num_params())

    def _at(self, X: Tensor) -> Tensor:
        return self._columns(X) @ X.new_tensor(self._weights)


class ZeroMean(Mean):
    """m(x) = 0."""

    def __init__(self) -> None:
        self._weights = []

    def name(self) -> str:
        return "Zero"


class ConstantMean(Mean):
    """m(x) = c."""

    def __init__(self, c: float = 0.0) -> None:
        self._weights = as_vector([c], "c", 1).tolist()

    def name(self) -> str:
        return "Constant"


class LinearMean(Mean):
    """m(x) = wᵀx + b, where w and b start at zero. Without ``input_dim``, the first fit sets it."""

    def __init__(self, input_dim: int | None = None) -> None:
        if input_dim is not None:
            require_count(input_dim, "input_dim")
        self._weights = [] if input_dim is None else [0.0] * (input_dim + 1)

    def name(self) -> str:
        return "Linear"

    def _columns(self, X: Tensor) -> Tensor:
        self._weights = self._weights or [0.0] * (X.shape[1] + 1)
        if (expected := self.num_params() - 1) != X.shape[1]:
            raise InputError(f"LinearMean has input_dim={expected}, but X has {X.shape[1]} columns")
        return torch.column_stack([X, X.new_ones(len(X))])


_COUNTERPARTS: dict[type, Any] = {
    means.ZeroMean: ZeroMean,
    means.ConstantMean: ConstantMean,
    means.LinearMean: LinearMean,
}


def read_mean(given: Any) -> Mean:
    """One of these, from itself or from gpframe's own mean of the same name."""
    if given is None or isinstance(given, Mean):
        return given or ZeroMean()
    if type(given) not in _COUNTERPARTS or given.columns:
        raise InputTypeError(
            f"mean must be ZeroMean(), ConstantMean() or LinearMean(); got {given!r:.80}. GPRegressor takes any mean"
        )
    return _COUNTERPARTS[type(given)](*(getattr(given.settings, name) for name in given.positional))


def restored_mean(name: str, weights: list[float]) -> Mean:
    mean = {"Zero": ZeroMean, "Constant": ConstantMean, "Linear": LinearMean}[name]()
    mean._weights = [float(weight) for weight in weights]
    return mean
