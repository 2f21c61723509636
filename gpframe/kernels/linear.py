"""Kernels of constant and linear functions."""

from dataclasses import replace

from pydantic import Field, PositiveFloat
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels import tangents
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.radial import RadialTerm
from gpframe.kernels.stationary import RBF
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class Constant(Kernel):
    """k = σ²: one unknown level, shared by all rows."""

    takes_sequences = True
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.signal_var.expand(*X1.shape[:-1], X2.shape[-2])

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def features(self, X: Tensor) -> Tensor:
        return self.signal_var.sqrt().expand(len(X), 1)


class _Offset(Kernel):
    """What kernels with a term in (x - offset)ᵀ(x' - offset) share."""

    class Settings(hyperparameters.Settings):
        offset: float | tuple[float, ...] = Field(
            default=0.0, description="Where the linear term is zero: one number, or one for each column."
        )

    def shifted(self, X: Tensor) -> Tensor:
        return X - X.new_tensor(self.settings.offset)

    def check_inputs(self, X: Tensor) -> None:
        offset = self.settings.offset
        if isinstance(offset, tuple) and len(offset) not in (1, X.shape[-1]):
            raise InputError(f"{self.name()}: offset has {len(offset)} values, but X has {X.shape[-1]} columns")

    def recentre(self, X: Tensor) -> None:
        self.settings = self.settings.model_copy(update={"offset": tuple(X.mean(0).tolist())})


class Linear(_Offset):
    """k = σ² (x - offset)ᵀ(x' - offset): Bayesian linear regression, with σ² the variance of each slope."""

    signal_var = Hyper(1.0, "variance", per_column=True)
    positional = ("signal_var", "input_dim", "offset")

    class Settings(_Offset.Settings):
        input_dim: int = Field(default=1, ge=1, description="The number of columns. 1 accepts any number.")

    def check_inputs(self, X: Tensor) -> None:
        super().check_inputs(X)
        if self.settings.input_dim not in (1, X.shape[-1]):
            raise InputError(f"Linear: input_dim={self.settings.input_dim}, but X has {X.shape[-1]} columns")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return (self.signal_var * self.shifted(X1)) @ self.shifted(X2).mT

    def diagonal(self, X: Tensor) -> Tensor:
        return (self.signal_var * self.shifted(X).square()).sum(-1)

    def features(self, X: Tensor) -> Tensor:
        return self.signal_var.sqrt() * self.shifted(X)


class Trend(_Offset):
    """k = σ² uᵀu' for u = (x - offset) / spread: a linear trend, with one variance for columns in different units."""

    signal_var = Hyper(1.0, "variance")

    class Settings(_Offset.Settings):
        spread: PositiveFloat | tuple[PositiveFloat, ...] = Field(
            default=1.0, description="The unit of the columns: one number, or one for each."
        )

    def check_inputs(self, X: Tensor) -> None:
        super().check_inputs(X)
        spread, count = self.settings.spread, len(self.layout.columns)
        if isinstance(spread, tuple) and len(spread) != count:
            raise InputError(f"{self.name()}: spread has {len(spread)} values, but X has {count} columns")

    def _standardized(self, X: Tensor) -> Tensor:
        spread = X.new_tensor(self.settings.spread)
        return self.shifted(X) / (spread[list(self.layout.sources)] if spread.ndim else spread)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return (self.signal_var * self._standardized(X1)) @ self._standardized(X2).mT

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var * self._standardized(X).square().sum(-1)

    def features(self, X: Tensor) -> Tensor:
        return self.signal_var.sqrt() * self._standardized(X)

    def _linearize(self, pairs: Pairs) -> tangents.Linearization:
        value = self.covariance(pairs.X1, pairs.X2)
        return tangents.Linearization(value, lambda W: tangents.contract(W, value), lambda: [tangents.Tangent(value)])

    def linearization_cost(self) -> int:
        return 1


class RBFLinear(_Offset, RBF):
    """k = σ² exp(-r²/2) + linear_var · (x - offset)ᵀ(x' - offset): a linear trend with smooth departures."""

    linear_var = Hyper(1.0, "variance")
    # The RBF's spectrum still describes the first term, and the features describe the second.
    spectrum = RBF.spectrum

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return super().covariance(X1, X2) + (self.linear_var * self.shifted(X1)) @ self.shifted(X2).mT

    def diagonal(self, X: Tensor) -> Tensor:
        return super().diagonal(X) + self.linear_var * self.shifted(X).square().sum(-1)

    def features(self, X: Tensor) -> Tensor:
        return self.linear_var.sqrt() * self.shifted(X)

    def _linearize(self, pairs: Pairs) -> tangents.Linearization:
        whole = tangents.by_autograd(self, pairs)
        if not self._separable:
            return whole
        # The length scales and signal_var move only the first term.
        return replace(whole, tangents=lambda: RadialTerm(self, pairs).tangents(whole.value))

    linearization_cost = RBF.linearization_cost
