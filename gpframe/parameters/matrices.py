"""Square matrices over the hyperparameters, which are never formed when those far outnumber the rows.

The prior's precision is a diagonal plus a term for each shared shift, and n rows add a curvature of rank at most n.
So with p hyperparameters, everything that a fit needs costs O(pn²) and not O(p³).
"""

import math
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch

#: Up to this many hyperparameters a dense matrix is quicker, however few the rows.
ALWAYS_DENSE = 256


@dataclass(frozen=True, eq=False)
class LowRank:
    """diag(base) + leftᵀ right, with the few operators of an array that a curvature needs."""

    base: np.ndarray
    left: np.ndarray
    right: np.ndarray

    __array_ufunc__ = None  # Makes numpy leave ``vector @ matrix`` to this class.

    @classmethod
    def of(cls, base: np.ndarray) -> "LowRank":
        return cls(base, np.empty((0, len(base))), np.empty((0, len(base))))

    def plus(self, vectors: np.ndarray, weights: Any = 1.0) -> "LowRank":
        """With each vector's outer product added, times its weight."""
        weighted = np.reshape(weights, (-1, 1)) * vectors
        return LowRank(self.base, np.concatenate([self.left, weighted]), np.concatenate([self.right, vectors]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.base), len(self.base)

    @property
    def T(self) -> "LowRank":
        return LowRank(self.base, self.right, self.left)

    def diagonal(self) -> np.ndarray:
        return self.base + np.einsum("kp,kp->p", self.left, self.right)

    @overload
    def __matmul__(self, other: np.ndarray) -> np.ndarray: ...

    @overload
    def __matmul__(self, other: "LowRank") -> "LowRank": ...

    def __matmul__(self, other: "Matrix") -> "Matrix":
        if isinstance(other, np.ndarray):
            return (other.T @ self.T).T
        left, right = [self.left, other.left * self.base], [self.right @ other, other.right]
        return LowRank(self.base * other.base, np.concatenate(left), np.concatenate(right))

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.base + rows @ self.left.T @ self.right

    def __mul__(self, factor: float) -> "LowRank":
        return LowRank(self.base * factor, self.left * factor, self.right)

    def __truediv__(self, divisor: float) -> "LowRank":
        return self * (1 / divisor)

    def core(self) -> np.ndarray:
        """The small matrix of Woodbury's identity."""
        return np.eye(len(self.left)) + (self.right / self.base) @ self.left.T

    def spectrum(self, kept: np.ndarray) -> "Spectrum":
        """Of a symmetric matrix's ``kept`` rows and columns."""
        usual, even = float(np.quantile(self.base, 0.5, method="lower")), self
        # A few odd entries, such as the noise's, join the factors. Then the eigenvectors are the matrix's own.
        if len(odd := np.flatnonzero(self.base != usual)) <= ALWAYS_DENSE:
            picks = 1.0 * (odd[:, None] == np.arange(len(kept)))
            even = LowRank(np.full(len(kept), usual), self.left, self.right).plus(picks, self.base[odd] - usual)
        scale = kept * np.sqrt(usual / even.base)
        # numpy's own factorisations would wake its threads, which then spin and slow torch's down.
        Q, R = torch.linalg.qr(torch.from_numpy(even.right * scale).mT)
        values, axes = torch.linalg.eigh(R @ (torch.from_numpy(even.left * scale) @ Q))
        return Spectrum(scale, values.numpy() + usual, (axes.mT @ Q.mT).numpy(), usual)


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues and eigenvectors, one a row, of a matrix whose rows and columns were multiplied by ``scale``.

    That makes its base even. Every direction at right angles to ``axes`` has the eigenvalue ``rest``.
    """

    scale: np.ndarray
    values: np.ndarray
    axes: np.ndarray
    rest: float


Matrix = np.ndarray | LowRank


def identity(size: int) -> Matrix:
    return np.eye(size) if size <= ALWAYS_DENSE else LowRank.of(np.ones(size))


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else np.diag(matrix.base) + matrix.left.T @ matrix.right


def is_finite(matrix: Matrix) -> bool:
    return bool(np.isfinite(matrix if isinstance(matrix, np.ndarray) else matrix.diagonal()).all())


def log_normalizer(precision: Matrix) -> float:
    """The log density, at its centre, of a normal with this precision."""
    if isinstance(precision, np.ndarray):
        return 0.5 * np.linalg.slogdet(precision / (2 * math.pi))[1]
    return 0.5 * (np.log(precision.base / (2 * math.pi)).sum() + np.linalg.slogdet(precision.core())[1])


def solve(matrix: Matrix, vector: np.ndarray) -> np.ndarray:
    """By least squares, if the matrix is singular."""
    if isinstance(matrix, np.ndarray):
        return np.linalg.lstsq(matrix, vector)[0]
    inner = np.linalg.lstsq(matrix.core(), matrix.right @ (vector / matrix.base))[0]
    return (vector - inner @ matrix.left) / matrix.base
