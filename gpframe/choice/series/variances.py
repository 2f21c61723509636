"""Learn the variances of terms whose matrices are known: K = Σ θᵢ Aᵢ, with the noise as the last term.

The matrices are worked out once, and serve every step and every transform of y. A short series is bound by the cost of
each call, so this runs in numpy. P is the precision of y once a constant is integrated out, and α = Py.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.fitting import newton
from gpframe.model.points import Slope

# A climb ends when a step promises less than this many nats, and it takes that step too.
_TOLERANCE = 0.1
# A log variance stays within this distance of its prior's centre: nine orders of magnitude.
_REACH = 9 * math.log(10)
# A log variance's first step may be this many times the usual length, since the priors are that wide.
_STEP_UNIT = 1.5
#: This share of each row's prior variance is added to it, which keeps a series without noise clear of rounding.
JITTER = 1e-13
# Draws are this much wider than the normal at the mode, so that they reach the posterior's long tails.
_WIDENING = 1.1


class Precision(ABC):
    """P at one setting of the variances.

    Attributes:
        log_det: The log determinant of P on the space that it spans, up to a constant.
    """

    log_det: float

    @abstractmethod
    def times(self, B: np.ndarray) -> np.ndarray:
        """PB."""

    @abstractmethod
    def traces(self) -> np.ndarray:
        """tr(PAᵢ) for each term."""

    @abstractmethod
    def diagonal(self) -> np.ndarray: ...


class Terms(ABC):
    """The terms' matrices on some rows.

    Attributes:
        degrees: The number of rows, less those that the constant and any other free columns take.
    """

    degrees: int

    @abstractmethod
    def precision(self, variances: np.ndarray) -> Precision: ...

    @abstractmethod
    def times(self, v: np.ndarray) -> np.ndarray:
        """Aᵢv for each term, in rows. The entries of v add to zero."""

    def log_likelihood(self, variances: np.ndarray, y: np.ndarray) -> float:
        precision = self.precision(variances)
        return 0.5 * (precision.log_det - float(y @ precision.times(y)))


class Dense(Terms):
    """For any rows. The noise of each is ``scale`` times the last variance, plus ``known``."""

    def __init__(self, matrices: np.ndarray, scale: np.ndarray, known: np.ndarray) -> None:
        self.matrices, self.scale, self.known, self.degrees = matrices, scale, known, len(scale) - 1
        self.flat = matrices.reshape(len(matrices), -1)

    def factor(self, variances: np.ndarray) -> np.ndarray:
        n, K = len(self.scale), variances[:-1] @ self.flat
        K[:: n + 1] += K[:: n + 1] * (n * JITTER) + variances[-1] * self.scale + self.known
        L, failed = lapack.dpotrf(K.reshape(n, n).T, lower=True, overwrite_a=True)
        linalg.require_factor(failed)
        return L

    def precision(self, variances: np.ndarray) -> Precision:
        return _DensePrecision(self, self.factor(variances))

    def times(self, v: np.ndarray) -> np.ndarray:
        return np.vstack([self.matrices @ v, self.scale * v])

    def log_likelihood(self, variances: np.ndarray, y: np.ndarray) -> float:
        """Without the inverse."""
        L = self.factor(variances)
        W = lapack.dtrtrs(L, np.array([np.ones(len(y)), y]).T, lower=True)[0]
        (ones, cross), (_, squares) = (W.T @ W).tolist()
        return -0.5 * (squares - cross**2 / ones + math.log(ones)) - np.log(L.diagonal()).sum()


class _DensePrecision(Precision):
    def __init__(self, terms: Dense, L: np.ndarray) -> None:
        self.terms, self.log_det = terms, -2 * np.log(L.diagonal()).sum()
        lower = lapack.dpotri(L, lower=True, overwrite_c=True)[0]
        self.P = np.add(lower, lower.T, order="C")
        self.P.flat[:: len(L) + 1] /= 2
        sums = self.P.sum(0)
        linalg.require_factor(not (total := sums.sum()) > 0)
        self.P -= np.outer(sums, sums / total)
        self.log_det -= math.log(total)

    def times(self, B: np.ndarray) -> np.ndarray:
        return self.P @ B

    def traces(self) -> np.ndarray:
        return np.append(self.terms.flat @ self.P.ravel(), self.terms.scale @ self.P.diagonal())

    def diagonal(self) -> np.ndarray:
        return self.P.diagonal()


@dataclass(frozen=True)
class Prior:
    """Independent normals on the log variances."""

    centre: np.ndarray
    width: np.ndarray

    def without(self, entries: list[int]) -> "Prior":
        return Prior(np.delete(self.centre, entries), np.delete(self.width, entries))

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return -(0.5 * ((x - self.centre) / self.width) ** 2 + np.log(self.width * math.sqrt(2 * math.pi))).sum(-1)


class _Point:
    def __init__(self, terms: Terms, y: np.ndarray, prior: Prior, x: np.ndarray) -> None:
        self.terms, self.prior, self.x, self.precision = terms, prior, x, terms.precision(np.exp(x))
        self.alpha = self.precision.times(y)
        self.value = float(0.5 * (self.precision.log_det - y @ self.alpha) + prior.log_density(x))

    def slope(self, rough: bool) -> Slope:
        variances, prior = np.exp(self.x), self.prior
        V = self.terms.times(self.alpha) * variances[:, None]
        gradient = 0.5 * (V @ self.alpha - variances * self.precision.traces())
        # The average information, and the curvature that the logs add where the data push a variance down.
        information = 0.5 * V @ self.precision.times(V.T) + np.diag(prior.width**-2 + np.maximum(-gradient, 0))
        return Slope(gradient + (prior.centre - self.x) / prior.width**2, information)


@dataclass(frozen=True)
class Mode:
    """The most probable log variances x, for a y whose mean is about zero."""

    terms: Terms
    y: np.ndarray
    prior: Prior
    x: np.ndarray
    value: float
    converged: bool
    information: np.ndarray
    precision: Precision

    @classmethod
    def find(cls, terms: Terms, y: np.ndarray, prior: Prior, start: np.ndarray | None = None) -> "Mode":
        box, units = (prior.centre - _REACH, prior.centre + _REACH), np.full(len(prior.centre), _STEP_UNIT)
        x = prior.centre if start is None else start
        try:
            end = newton.maximize(lambda x, _: _Point(terms, y, prior, x), x, box, _TOLERANCE, units=units)
        except FactorizationError:  # On rows without noise, another model's mode can be past this one's rounding.
            if start is None:
                raise
            return cls.find(terms, y, prior)
        point = end.point or _Point(terms, y, prior, end.x)
        return cls(terms, y, prior, end.x, end.value, end.converged, point.slope(False).information, point.precision)  # type: ignore[arg-type]

    @property
    def evidence(self) -> float:
        """Laplace's approximation to the log density of y, with the variances integrated out."""
        return newton.log_evidence(self.value, self.information)

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's residual from its prediction by the other rows, and that residual's variance."""
        diagonal = self.precision.diagonal()
        return self.precision.times(self.y) / diagonal, 1 / diagonal

    def draws(self, pairs: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Importance samples of x in opposite pairs, and their weights."""
        half = rng.standard_normal((pairs, len(self.x)))
        if pairs >= len(self.x):  # Gives them exactly the normal's covariance.
            half = np.linalg.qr(half)[0] * math.sqrt(pairs)
        standard = np.vstack([half, -half])
        X = self.x + _WIDENING * standard @ np.linalg.inv(np.linalg.cholesky(self.information))
        logs = (
            np.array([self.log_likelihood(variances) for variances in np.exp(X)])
            + self.prior.log_density(X)
            + 0.5 * (standard**2).sum(1)
        )
        weights = np.exp(logs - logs.max())
        return X, weights / weights.sum()

    def log_likelihood(self, variances: np.ndarray) -> float:
        try:
            return self.terms.log_likelihood(variances, self.y)
        except FactorizationError:
            return -1e300
