"""The terms of a long, evenly spaced series, in O(n²) time and O(n) memory.

The differences of the series are stationary, so their covariance T is a Toeplitz matrix, and they have no constant.
Durbin's recursion gives T's determinant and the first column of its inverse. By the formula of Gohberg and Semencul,
the inverse is then L(a)L(a)ᵀ - L(b)L(b)ᵀ, where L(a) is the lower triangular Toeplitz matrix whose first column is a.
So products and traces are convolutions.
"""

import math

import numpy as np
from scipy import fft
from scipy.linalg import blas, cho_factor, matmul_toeplitz, solve_triangular

from gpframe import linalg
from gpframe.choice.series.variances import JITTER, Precision, Terms


class Toeplitz(Terms):
    """Rows at these ``places`` of a grid. ``by_lag`` has each term's covariance for every lag of the grid.

    Each place without a row gets a column with a free coefficient, which removes it. The ``columns`` of regressors
    have free coefficients too.
    """

    def __init__(self, by_lag: np.ndarray, places: np.ndarray, columns: np.ndarray) -> None:
        self.size, self.places = by_lag.shape[1], places
        by_lag = np.vstack([by_lag, np.eye(1, self.size)])
        self.of_differences = -np.diff(np.hstack([by_lag[:, 1:2], by_lag]), 2)
        gaps = np.setdiff1d(np.arange(self.size), places)
        free = np.zeros((self.size, len(gaps)))
        free[gaps, np.arange(len(gaps))] = 1
        self.free = np.diff(np.hstack([free, self.on_grid(columns)]), axis=0)
        self.degrees = self.size - 1 - self.free.shape[1]

    def on_grid(self, B: np.ndarray) -> np.ndarray:
        found = np.zeros((self.size, *B.shape[1:]))
        found[self.places] = B
        return found

    def from_differences(self, B: np.ndarray) -> np.ndarray:
        """DᵀB at the rows, where D takes differences."""
        return -np.diff(B, axis=0, prepend=0, append=0)[self.places]

    def precision(self, variances: np.ndarray) -> Precision:
        return _ToeplitzPrecision(self, variances @ self.of_differences)

    def times(self, v: np.ndarray) -> np.ndarray:
        # With v = Dᵀu, the differences of Av are Tu. The constant that they leave open is of no account.
        u = -np.cumsum(self.on_grid(v))[:-1]
        steps = np.array([matmul_toeplitz(column, u) for column in self.of_differences])
        return np.pad(steps.cumsum(1), ((0, 0), (1, 0)))[:, self.places]


def _durbin(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The filter that turns the last row into its innovation, and each row's innovation variance."""
    n, backwards = len(column), column[::-1].copy()
    a, mirrored, variance = np.eye(1, n)[0], np.eye(1, n, n - 1)[0], column[0] * (1 + n * JITTER)
    variances = [variance]
    for k in range(1, n):
        head, tail = a[: k + 1], mirrored[n - 1 - k :]
        reflection = -blas.ddot(head, backwards[n - 1 - k :]) / variance
        variance *= 1 - reflection * reflection
        linalg.require_factor(not variance > 0)
        # Adds the reflection times each filter to the other, in place.
        blas.drotm(head, tail, (0.0, 0.0, reflection, reflection, 0.0), overwrite_x=True, overwrite_y=True)
        variances.append(variance)
    return a, np.array(variances)


class _ToeplitzPrecision(Precision):
    def __init__(self, terms: Toeplitz, column: np.ndarray) -> None:
        a, variances = _durbin(column)
        self.terms, self.n, self.length = terms, len(a), fft.next_fast_len(2 * len(a), True)
        self.filters = np.array([a, np.append(0, a[:0:-1])]) / math.sqrt(variances[-1])
        self.spectra, self.log_det = fft.rfft(self.filters, self.length), -np.log(variances).sum()
        #: The precision of the differences is T⁻¹ less the outer products of these columns.
        self.U = terms.free
        if terms.free.size:
            solved = self._solve(terms.free)
            try:
                root = cho_factor(terms.free.T @ solved, lower=True)[0]
            except np.linalg.LinAlgError:
                linalg.require_factor(True)
            self.U = solve_triangular(root, solved.T, lower=True).T
            self.log_det -= 2 * np.log(root.diagonal()).sum()

    def _solve(self, B: np.ndarray) -> np.ndarray:
        spectrum, total = fft.rfft(B.T, self.length), 0
        for sign, own in zip((1, -1), self.spectra, strict=True):
            total += sign * own * fft.rfft(fft.irfft(own.conj() * spectrum, self.length)[..., : self.n], self.length)
        return fft.irfft(total, self.length)[..., : self.n].T

    def times(self, B: np.ndarray) -> np.ndarray:
        steps = np.diff(self.terms.on_grid(B), axis=0)
        return self.terms.from_differences(self._solve(steps) - self.U @ (self.U.T @ steps))

    def traces(self) -> np.ndarray:
        weighted = fft.rfft(self.filters * np.arange(self.n, 0, -1), self.length)
        first, second = self.spectra.conj() * weighted
        sums = fft.irfft(first - second - (np.abs(fft.rfft(self.U.T, self.length)) ** 2).sum(0), self.length)[: self.n]
        sums[1:] *= 2
        return self.terms.of_differences @ sums

    def diagonal(self) -> np.ndarray:
        (a, b), U = self.filters, self.U
        main = np.cumsum(a * a - b * b) - (U * U).sum(1)
        beside = np.cumsum(a[:-1] * a[1:] - b[:-1] * b[1:]) - (U[:-1] * U[1:]).sum(1)
        found = np.pad(main, (0, 1)) + np.pad(main, (1, 0)) - 2 * np.pad(beside, 1)
        return found[self.terms.places]
