"""Mean functions, whose coefficients are integrated out so that their uncertainty reaches the prediction.

The symbols are Rasmussen and Williams' (section 2.7): the mean is h(x)ᵀβ, and H stacks the rows h(x).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import unknown

KINDS = ("zero", "constant", "linear")
# Directions of X with less than this share of the largest variance are collinear, and get no slope.
_COLLINEAR = 1e-10


def read_kind(kind: object) -> str:
    if not isinstance(kind, str) or kind.lower() not in KINDS:
        raise unknown("mean", kind, KINDS)
    return kind.lower()


@dataclass(frozen=True)
class Regression:
    """The coefficients' posterior under a covariance K, and its share of the log marginal likelihood.

    With T = ``transform``, K⁻¹[H r]T = [U α]: α is K⁻¹ times the residual of the best fit, and
    K⁻¹ - UUᵀ is the precision of y once β is integrated out.
    """

    value: Tensor
    transform: Tensor
    #: rᵀα, the residual sum of squares in the metric of K.
    residual: Tensor

    def correction(self, basis: Tensor, explained: Tensor) -> tuple[Tensor, Tensor]:
        """Predicted means less the prior's, and a root of the covariance that β adds, from h* and k*ᵀK⁻¹[H r]."""
        mixed = torch.addmm(explained @ self.transform, basis, self.transform[:-1], alpha=-1)
        return mixed[:, -1], mixed[:, :-1]


@dataclass(frozen=True)
class Mean:
    """A basis that is orthonormal on the training rows, and a prior on its coefficients.

    The prior is flat, at the height of a normal of this ``variance``, or else is that normal itself.
    """

    intercept: bool
    centre: Tensor
    directions: Tensor
    coefficients: Tensor
    variance: float = 1.0
    flat: bool = True

    @classmethod
    def of(cls, kind: str, X: Tensor, intercept: bool = True) -> "Mean":
        intercept = intercept and kind != "zero"
        X = X.detach()
        centre, directions = X.new_zeros(X.shape[1]), X.new_zeros(X.shape[1], 0)
        if intercept:
            centre = X[0] + (X - X[0]).mean(0)  # Exactly the value of a constant column.
        if kind == "linear":
            moments = (X - centre).mT @ (X - centre) / len(X)
            scale = moments.diagonal().sqrt()
            scale = torch.where(scale > 0, scale, 1.0)
            variances, axes = torch.linalg.eigh(moments / scale / scale[:, None])
            kept = variances > _COLLINEAR * variances[-1]
            directions = axes[:, kept] / variances[kept].sqrt() / scale[:, None]
        return cls(intercept, centre, directions, X.new_zeros(intercept + directions.shape[1]))

    @property
    def size(self) -> int:
        return len(self.coefficients)

    def basis(self, X: Tensor) -> Tensor:
        ones = X.new_ones(*X.shape[:-1], int(self.intercept))
        return torch.cat([ones, (X - self.centre) @ self.directions], -1) if self.directions.numel() else ones

    def offset(self, X: Tensor) -> Tensor:
        return self.basis(X) @ self.coefficients

    def fitted(self, X: Tensor, y: Tensor) -> "Mean":
        """Move the prior's centre to the least-squares fit. A flat prior is unchanged, but digits are saved."""
        H, y = self.basis(X.detach()), y.detach()
        first = H.mT @ y / len(y)
        return replace(self, coefficients=first + H.mT @ (y - H @ first) / len(y))

    def columns(self, X: Tensor, y: Tensor) -> Tensor:
        """[H r], where r is y less the prior mean."""
        H = self.basis(X)
        return torch.cat([H, (y - H @ self.coefficients)[..., None]], -1)

    def regress(self, gram: Tensor) -> Regression:
        """Generalised least squares, from [H r]ᵀK⁻¹[H r]."""
        q = self.size
        if q == 0:
            return Regression(-0.5 * gram[0, 0], gram.new_ones(1, 1), gram[0, 0])
        identity = torch.eye(q + 1, dtype=gram.dtype, device=gram.device)
        C = linalg.cholesky(gram[:q, :q] + identity[:q, :q] * (0 if self.flat else 1 / self.variance))
        root = torch.linalg.solve_triangular(C, identity[:q, :q], upper=False).mT
        score = gram[q:, :q] @ root
        transform = torch.cat([torch.cat([root, -root @ score.mT], 1), identity[q:]])
        residual = gram[q, q] - score.square().sum()
        return Regression(
            -0.5 * (residual + q * math.log(self.variance)) - C.diagonal().log().sum(), transform, residual
        )
