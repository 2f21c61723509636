"""A stand-in for the log joint that costs microseconds, fitted to its values and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.inference.laplace import Normal
from gpframe.inference.target import Density

_MOST_RIDGES = 2000
# A value weighs as much as this many components of a gradient.
_VALUE_WEIGHT = 4.0
_SHRINKAGE = 1e-3
# Beyond its data, the stand-in falls off like a normal this many times as wide as the approximation.
_TAILS = 4.0


@dataclass(frozen=True)
class Surrogate:
    """A wide normal, plus a sum of ridges √(1 + t²) along random directions t.

    A GP's log posterior bends where one parameter, or a balance of a few, starts to matter. So each
    direction mixes only a few of them.
    """

    normal: Normal
    directions: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray
    reach: float

    @classmethod
    def fit(cls, normal: Normal, seen: Sequence[Density], rng: np.random.Generator) -> "Surrogate":
        p = len(normal.loc)
        count = min(100 + 20 * p * p, _MOST_RIDGES)
        sparse = rng.random((count, p)).argsort(1) <= rng.integers(0, 5, (count, 1))
        directions = (sparse * rng.standard_normal((count, p)) / normal.std()) @ normal.root
        directions[::3] = rng.standard_normal(directions[::3].shape)
        directions *= rng.uniform(0.3, 1.2, (count, 1)) / np.linalg.norm(directions, axis=1, keepdims=True)
        offsets = rng.normal(0, 1.3, count)

        Z = np.linalg.solve(normal.root, (np.array([point.u for point in seen]) - normal.loc).T).T
        values = np.array([point.value for point in seen])
        # Points far below the bulk need only be known to be low.
        importance = 1 / (1 + (np.maximum(np.median(values) - values, 0) / (2 + p / 2)) ** 2) ** 2
        gradients = np.array([point.gradient for point in seen]) @ normal.root + Z / _TAILS**2
        values = values + 0.5 * (Z * Z).sum(1) / _TAILS**2

        # In torch, since a second BLAS would leave its threads spinning against the model's.
        D, b, Zt, v, G, w = map(torch.from_numpy, (directions, offsets, Z, values, gradients, importance))
        t = Zt @ D.mT + b
        ridges = (1 + t * t).sqrt()
        slopes = t / ridges * w[:, None].sqrt()
        ridges, v = ridges - w @ ridges / w.sum(), v - w @ v / w.sum()
        weighted = _VALUE_WEIGHT * ridges.mT * w
        gram = (slopes.mT @ slopes) * (D @ D.mT) + weighted @ ridges
        gram.diagonal().add_(_SHRINKAGE)
        target = (slopes * w[:, None].sqrt() * (G @ D.mT)).sum(0) + weighted @ v
        weights = torch.cholesky_solve(target[:, None], torch.linalg.cholesky(gram))[:, 0].numpy()
        return cls(normal, directions, offsets, weights, float(np.linalg.norm(Z, axis=1).max()))

    def at(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient, in the normal's standard coordinates."""
        t = np.einsum("ij,j->i", self.directions, z) + self.offsets
        ridges = np.sqrt(1 + t * t)
        radius = np.sqrt(z @ z) + 1e-300
        # A wall beyond the farthest point seen, where the ridges could otherwise rise without limit.
        beyond = max(radius - self.reach, 0.0)
        value = self.weights @ ridges - 0.5 * (radius / _TAILS) ** 2 - 0.5 * beyond**2
        slope = np.einsum("i,ij->j", self.weights * t / ridges, self.directions)
        return value, slope - z * (_TAILS**-2 + beyond / radius)
