"""Mean functions, whose coefficients are integrated out so that their uncertainty reaches the prediction.

The symbols are Rasmussen and Williams' (section 2.7): the mean is h(x)ᵀβ, and H stacks the rows h(x).
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gpframe import linalg
from gpframe.data.layout import Layout
from gpframe.errors import FactorizationError, InputError, PluginError
from gpframe.kernels.directions import Directed, StepSettings
from gpframe.moments import Moments
from gpframe.parameters import hyperparameters
from gpframe.parameters.component import Component
from gpframe.parameters.hyperparameters import Part

# Combinations of columns with less than this share of the largest variance are collinear, and get no coefficient.
_COLLINEAR = 1e-10
# A column that varies by less than this has all but underflowed, and its inverse would overflow.
_VANISHED = 1e-280


class Mean(Component, ABC):
    """A mean function. A subclass writes :meth:`basis`, and may declare :class:`Hyper` attributes, which are learnt."""

    kind = "mean"
    _options = ("columns", "label")
    #: Whether a constant column is added to the basis.
    intercept: ClassVar[bool] = True

    @abstractmethod
    def basis(self, X: Tensor) -> Tensor:
        """The columns whose weighted sum is the mean, with a row for each row of X. Their scale is immaterial."""

    def evaluate(self, X: Tensor) -> Tensor:
        """:meth:`basis` on the columns that it sees, for rows with any leading axes."""
        rows = self.select(X if X.ndim == 2 else X.reshape(-1, X.shape[-1]))
        found = self.basis(rows)
        if not (isinstance(found, Tensor) and found.ndim == 2 and len(found) == len(rows)):
            raise PluginError(
                f"{type(self).__name__}.basis must return a tensor with a row for each row of X, but for the shape "
                f"{tuple(rows.shape)} it gave {getattr(found, 'shape', found)!r:.80}. Write X[..., :1] to keep an axis"
            )
        return found.to(X.dtype) if X.ndim == 2 else found.to(X.dtype).reshape(*X.shape[:-1], found.shape[1])

    def _as_part(self) -> Self:
        twin = self._shallow()
        vars(twin)["basis"] = self.evaluate
        return twin


class ConstantMean(Mean):
    """m(x) = β₀."""

    positional = ("c",)
    takes_sequences = True

    class Settings(hyperparameters.Settings):
        c: float = Field(default=0.0, description="Where GPExact starts β₀. Other models integrate it out.")

    @classmethod
    def registry_name(cls) -> str:
        return "constant" if cls is ConstantMean else cls.__name__

    def basis(self, X: Tensor) -> Tensor:
        return X[..., :0]


class ZeroMean(Mean):
    """m(x) = 0."""

    intercept = False
    takes_sequences = True

    @classmethod
    def registry_name(cls) -> str:
        return "zero" if cls is ZeroMean else cls.__name__

    def basis(self, X: Tensor) -> Tensor:
        return X[..., :0]


class LinearMean(Mean):
    """m(x) = β₀ + xᵀβ."""

    positional = ("input_dim",)

    class Settings(hyperparameters.Settings):
        input_dim: int | None = Field(default=None, ge=1, description="The number of columns, if it is to be checked.")

    def check_inputs(self, X: Tensor) -> None:
        if self.settings.input_dim not in (None, X.shape[-1]):
            raise InputError(f"LinearMean has input_dim={self.settings.input_dim}, but X has {X.shape[-1]} columns")

    @classmethod
    def registry_name(cls) -> str:
        return "linear" if cls is LinearMean else cls.__name__

    def basis(self, X: Tensor) -> Tensor:
        return X


class PerOutput(Mean):
    """The base's columns and constant, with separate coefficients for each output. X's last column is the output."""

    base = Part()
    takes_sequences = True

    class Settings(hyperparameters.Settings):
        count: int = Field(default=2, description="The number of outputs.")

    def basis(self, X: Tensor) -> Tensor:
        outputs = (X[:, -1:].detach() == torch.arange(self.settings.count, device=X.device)).to(X.dtype)
        columns = torch.cat([X.new_ones(len(X), int(self.settings.intercept)), self.base.basis(X)], 1)
        return (outputs[:, :, None] * columns[:, None]).flatten(1)


class MeanWithDerivatives(Mean):
    """A base mean's values and slopes, on the rows that ``WithDerivatives`` takes. Its constant has no slope."""

    base = Part()
    intercept = False
    takes_sequences = True
    keeps_names = True

    class Settings(StepSettings):
        origin: tuple[float, ...] | None = Field(
            default=None, description="A row of X. With it there is a constant term, and the basis is zero there."
        )

    def _layout_of_parts(self) -> Layout:
        return Layout(self.layout.columns[:-1])

    def inputs_of_parts(self, X: Tensor) -> Tensor:
        return X[..., :-1]

    def basis(self, X: Tensor) -> Tensor:
        base, origin = self.parts[0], self.settings.origin
        rows = Directed.of(X, base.input_layout, self.settings.steps)
        # Most means have no columns but the constant, and are spared autograd.
        first = base.evaluate(rows.X[:1] if origin is None else X.new_tensor([origin]))
        columns = X[:, :0]
        if first.shape[1]:
            columns = rows.apply(base.evaluate, base)
        return columns if origin is None else torch.cat([rows.is_value, columns - rows.is_value * first], 1)


class Regression:
    """The coefficients' posterior under a covariance K, and its share of the log marginal likelihood.

    It is generalised least squares from ``gram``, which is [H r]ᵀK⁻¹[H r]. That is so small that numpy
    is the quicker, unless the value must be differentiable.
    """

    def __init__(self, mean: "MeanBasis", gram: Tensor) -> None:
        self.mean, q = mean, mean.size
        library: Any = torch if gram.requires_grad else np
        G: Any = gram if gram.requires_grad else gram.cpu().numpy()
        linalg.require_factor(not library.isfinite(G).all())
        precision = G[:q, :q]
        if not mean.flat:
            precision = precision + library.diag(0 * precision.diagonal() + 1 / mean.variance)
        self._root = _inverse_root(precision, library)
        self._score = self._root @ G[q, :q]
        #: rᵀα, the residual sum of squares in the metric of K.
        self.residual = G[q, q] - self._score @ self._score
        self.value = library.log(self._root.diagonal()).sum() - 0.5 * (self.residual + q * math.log(mean.variance))

    @functools.cached_property
    def transform(self) -> Tensor:
        """T such that K⁻¹[H r]T = [U α].

        α is K⁻¹ times the residual of the best fit, and K⁻¹ - UUᵀ is y's precision once β is integrated out.
        """
        T = np.eye(len(self._score) + 1)
        T[:-1, :-1], T[:-1, -1] = self._root.T, -self._score @ self._root
        with torch.inference_mode(False):
            return torch.from_numpy(T).to(self.mean.centre.device)

    @functools.cached_property
    def _from_basis(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.nn.functional.pad(self.mean.coefficients[:, None], (self.mean.size, 0)) - self.transform[:-1]

    @property
    def coefficients(self) -> Tensor:
        """The posterior mean of β."""
        return self._from_basis[:, -1]

    def predict(self, basis: Tensor | None, explained: Tensor) -> tuple[Tensor, Tensor]:
        """Predicted means, and a root of the covariance that β adds, from h* and k*ᵀ[U α]. None is h* = 1."""
        mixed = self._mixed(basis, explained)
        return mixed.select(-1, -1), mixed.narrow(-1, 0, self.mean.size)

    def moments(self, basis: Tensor | None, explained: Tensor, spread: Tensor | None) -> Moments:
        """The same means, and these variances or this covariance with that of β added."""
        if spread is None:
            return Moments(self._mixed(basis, explained).select(-1, -1))
        joint = spread.ndim == explained.ndim
        if self.mean.size == 1 and not joint:
            root, mean = self._mixed(basis, explained).unbind(-1)
            return Moments(mean, torch.addcmul(spread, root, root))
        mean, root = self.predict(basis, explained)
        return Moments(mean, spread + linalg.outer(root, joint))

    def _mixed(self, basis: Tensor | None, explained: Tensor) -> Tensor:
        return explained + (self._from_basis if basis is None else basis @ self._from_basis)


class StackedRegression(Regression):
    """Several regressions, whose predictions lie along a leading axis."""

    def __init__(self, each: Sequence[Regression]) -> None:
        self.mean, self._from_basis = each[0].mean, torch.stack([one._from_basis for one in each])


def _inverse_root(precision: Any, library: Any) -> Any:
    """The inverse of the Cholesky factor. Most means have one coefficient or none, which needs no LAPACK."""
    if len(precision) <= 1:
        linalg.require_factor(len(precision) and precision[0, 0] <= 0)
        return precision**-0.5
    try:
        return library.linalg.inv(library.linalg.cholesky(precision))
    except library.linalg.LinAlgError:
        linalg.require_factor(True)


@dataclass(frozen=True)
class MeanBasis:
    """A mean function's basis, made orthonormal on the training rows, and a prior on its coefficients.

    The prior is flat, at the height of a normal of this ``variance``, or else is that normal itself.

    Attributes:
        function: The mean function, bound to its hyperparameters.
        centre: The average row of X if there is an intercept, and otherwise zero.
        level: The same for the function's columns.
        directions: The matrix that makes those columns orthonormal, once their level is removed.
    """

    function: Mean
    intercept: bool
    centre: Tensor
    level: Tensor
    directions: Tensor
    coefficients: Tensor
    variance: float = 1.0
    flat: bool = True

    @classmethod
    def of(cls, function: Mean, X: Tensor, intercept: bool = True) -> "MeanBasis":
        intercept, X = intercept and function.intercept, X.detach()
        columns = function.evaluate(X)
        # Measured from the first row, the average of a constant column is exact.
        centre, level = (
            M[0] + (M - M[0]).mean(0) if intercept and M.numel() else M.new_zeros(M.shape[1]) for M in (X, columns)
        )
        directions = X.new_zeros(0, 0)
        if len(level):
            if not (scale := (columns - level).abs().amax(0)).isfinite().all():
                raise FactorizationError(f"The basis of the {function.name()} mean is not finite on these rows")
            scale = torch.where(scale > _VANISHED, scale, math.inf)
            scaled = (columns - level) / scale
            variances, axes = torch.linalg.eigh(scaled.mT @ scaled / len(X))
            kept = variances > _COLLINEAR * variances[-1]
            directions = axes[:, kept] / variances[kept].sqrt() / scale[:, None]
        return cls(function, intercept, centre, level, directions, X.new_zeros(intercept + directions.shape[1]))

    @functools.cached_property
    def size(self) -> int:
        return self.coefficients.shape[0]

    @functools.cached_property
    def is_constant(self) -> bool:
        return self.intercept and self.size == 1

    def basis(self, X: Tensor) -> Tensor:
        ones = X.new_ones(*X.shape[:-1], int(self.intercept))
        if not self.directions.numel():
            return ones
        return torch.cat([ones, (self.function.evaluate(X) - self.level) @ self.directions], -1)

    def offset(self, X: Tensor) -> Tensor:
        return self.basis(X) @ self.coefficients

    def fitted(self, X: Tensor, y: Tensor) -> "MeanBasis":
        """Move the prior's centre to the least-squares fit. A flat prior is unchanged, but digits are saved."""
        H, y = self.basis(X.detach()), y.detach()
        first = H.mT @ y / len(y)
        return replace(self, coefficients=first + H.mT @ (y - H @ first) / len(y))

    def columns(self, X: Tensor, y: Tensor) -> Tensor:
        """[H r], where r is y less the prior mean."""
        H = self.basis(X)
        return torch.cat([H, (y - H @ self.coefficients)[..., None]], -1)
