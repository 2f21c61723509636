"""Coordinates in which a posterior is nearly a standard normal."""

import functools
from dataclasses import dataclass

import numpy as np

from gpframe.inference.normals import Normal
from gpframe.inference.target import LogDensity

# One tail is stretched at most (1 + this) / (1 - this) times as much as the other.
_MOST_SKEW = 0.8
# The standard normal's upper decile, where the skew is matched.
_DECILE = 1.2816


@dataclass(frozen=True)
class Whitening:
    """u = centre + scale · (y + skew · √(1 + y²)), for y = mixing @ z.

    The skew is for length scales, whose posteriors often have a cliff on one side and the prior's tail on the other.
    """

    centre: np.ndarray
    scale: np.ndarray
    skew: np.ndarray
    mixing: np.ndarray

    @classmethod
    def of(cls, normal: Normal, draws: np.ndarray) -> "Whitening":
        """Fitted to the draws, and shrunk towards the normal, which counts as five draws a parameter."""
        count, p = draws.shape
        std = normal.std()
        plain = cls(normal.loc, std, np.zeros(p), normal.root / std[:, None])
        if not count:
            return plain
        trust = count / (count + 5 * p)
        low, middle, high = np.quantile(draws, [0.1, 0.5, 0.9], axis=0)
        scale = trust * (high - low) / (2 * _DECILE) + (1 - trust) * std
        skew = trust * (high + low - 2 * middle) / (2 * scale * (np.hypot(1, _DECILE) - 1))
        skew = np.clip(skew, -_MOST_SKEW, _MOST_SKEW)
        y = cls(middle - scale * skew, scale, skew, np.eye(p)).standardize(draws)
        y -= y.mean(0)
        covariance = trust * y.T @ y / count + (1 - trust) * plain.mixing @ plain.mixing.T
        return cls(middle - scale * skew, scale, skew, np.linalg.cholesky(covariance))

    def normal(self) -> Normal:
        """The same median and spread, without the skew."""
        return Normal(self.centre + self.scale * self.skew, self.scale[:, None] * self.mixing)

    @functools.cached_property
    def _mixed(self) -> Normal:
        """The distribution of y."""
        return Normal(np.zeros(len(self.centre)), self.mixing)

    @functools.cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.scale[:, None] * self.mixing)[1])

    def standardize(self, u: np.ndarray) -> np.ndarray:
        t, flat = (u - self.centre) / self.scale, 1 - self.skew**2
        return self._mixed.standardize((t - self.skew * np.sqrt(t * t + flat)) / flat)

    def unstandardize(self, z: np.ndarray) -> np.ndarray:
        y = self.mixing.dot(z)
        return self.centre + self.scale * (y + self.skew * np.hypot(1, y))

    def log_jacobian(self, z: np.ndarray) -> float:
        """log |du/dz|."""
        y = self.mixing.dot(z)
        return np.log1p(self.skew * y / np.hypot(1, y)).sum() + self._log_determinant

    def density(self, log_density: LogDensity, z: np.ndarray) -> tuple[float, np.ndarray, tuple[np.ndarray, float]]:
        """The log density of z up to a constant, and its gradient. Then u, and the log density of u."""
        y = self.mixing.dot(z)
        root = np.hypot(1, y)
        bend = self.skew / root
        slope, u = bend * y + 1, self.centre + self.scale * (y + self.skew * root)
        value, gradient = log_density(u)
        by_y = gradient * self.scale * slope + bend / (root * root * slope)
        return value + np.log(slope).sum(), by_y.dot(self.mixing), (u, value)
