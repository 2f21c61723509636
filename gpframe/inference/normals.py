"""Normal approximations to a posterior: one for each of its modes, and their mixture."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.devices import on_host

# Alternating between equal variances and right angles this many times gives both to within a fifth.
_BALANCING_ROUNDS = 30


@dataclass(frozen=True)
class Normal:
    """u = loc + root @ ε, for standard normal ε."""

    loc: np.ndarray
    root: np.ndarray

    def unstandardize(self, normal: np.ndarray) -> np.ndarray:
        return self.loc + normal @ self.root.T

    def std(self) -> np.ndarray:
        return np.sqrt((self.root**2).sum(1))

    @functools.cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    @functools.cached_property
    def log_volume(self) -> float:
        """Minus the log density at the centre."""
        return float(np.linalg.slogdet(self.root * math.sqrt(2 * math.pi))[1])

    def standardize(self, u: np.ndarray) -> np.ndarray:
        return (u - self.loc) @ self._inverse.T

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return -0.5 * (self.standardize(u) ** 2).sum(-1) - self.log_volume

    def gradient(self, u: np.ndarray) -> np.ndarray:
        """Of the log density."""
        return -self.standardize(u) @ self._inverse


@dataclass(frozen=True)
class Mixture:
    """Normals with weights that add to 1, heaviest first."""

    normals: tuple[Normal, ...]
    weights: np.ndarray

    @classmethod
    def of(cls, normals: Sequence[Normal], log_masses: Sequence[float], least: float) -> "Mixture":
        """Weighted by their masses. Those with a share under ``least`` are left out."""
        masses = np.exp(np.subtract(log_masses, max(log_masses)))
        kept = [index for index in np.argsort(-masses, kind="stable") if masses[index] >= least * masses.sum()]
        return cls(tuple(normals[index] for index in kept), masses[kept] / masses[kept].sum())

    def _log_terms(self, u: np.ndarray) -> np.ndarray:
        return np.stack([normal.log_density(u) for normal in self.normals], -1) + np.log(self.weights)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self._log_terms(u), -1)

    def log_responsibilities(self, u: np.ndarray) -> np.ndarray:
        """The log of each normal's share of the mixture's density at u, along a new last axis."""
        terms = self._log_terms(u)
        return terms - np.logaddexp.reduce(terms, -1, keepdims=True)

    def log_responsibility(self, index: int, u: np.ndarray) -> tuple[float, np.ndarray]:
        """The same for one normal at one point, and its gradient."""
        logs, gradients = self.log_responsibilities(u), np.array([normal.gradient(u) for normal in self.normals])
        return logs[index], gradients[index] - np.exp(logs) @ gradients

    def turns(self, count: int) -> np.ndarray:
        """Which normal gives each of ``count`` draws, such that every prefix has them in their right shares."""
        due = (np.arange(count) + 0.5) / self.weights[:, None]
        return np.argsort(due, axis=None, kind="stable")[:count] // count


def normal_draws(count: int, p: int, rng: np.random.Generator) -> np.ndarray:
    """Quasi-random standard normal draws, each followed by its negative."""
    with on_host():
        engine = torch.quasirandom.SobolEngine(p, scramble=True, seed=int(rng.integers(2**31)))
        uniform = engine.draw(math.ceil(count / 2), dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).numpy()
    return np.stack([half, -half], 1).reshape(-1, p)[:count]


@functools.lru_cache(maxsize=64)
def sigma_points(pairs: int, p: int) -> np.ndarray:
    """Fixed points that stand for the standard normal, each followed by its negative.

    With at least p pairs their covariance is the identity. With fewer, the pairs are at right angles to each other,
    and each coordinate still has a variance of about 1.
    """
    half = np.random.default_rng(0).standard_normal((pairs, p))
    for _ in range(_BALANCING_ROUNDS):
        left, _, right = np.linalg.svd(half / np.linalg.norm(half, axis=0), full_matrices=False)
        half = left @ right * math.sqrt(max(pairs, p))
    points = np.stack([half, -half], 1).reshape(-1, p)
    points.flags.writeable = False
    return points
