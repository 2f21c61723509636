"""A small neural network that is fitted to a function's values and gradients.

It has two layers of units √(1 + t²), and both feed the output. A sampler asks for its gradient a hundred
thousand times, so it is in numpy, whose calls cost a fraction of torch's.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# A value weighs as much as this many components of a gradient.
_VALUE_WEIGHT = 4.0
# Training ends at this mean loss, where the error in a value is about a tenth of a nat.
_CLOSE_ENOUGH = 0.03
# How many recent steps L-BFGS remembers.
_MEMORY = 20
# A step is taken if it gains this share of what the slope promised (Armijo's rule).
_SUFFICIENT_GAIN = 1e-4
# Training also ends when a step this short, as a share of the full one, gains nothing.
_SHORTEST_STEP = 1e-6


@dataclass(frozen=True)
class Examples:
    """One row each. ``metric`` maps a gradient in the inputs to the units of ``gradients``."""

    inputs: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    metric: np.ndarray
    weights: np.ndarray


class Network:
    def __init__(self, p: int, parameters: np.ndarray) -> None:
        self.p, self.parameters, width = p, parameters, _width(p)
        table = parameters.reshape(-1, width)
        self.first, self.second, (self.bias1, self.bias2, self.out1, self.out2) = np.split(table, [p, p + width])

    @classmethod
    def random(cls, p: int, rng: np.random.Generator) -> "Network":
        width = _width(p)
        scales = np.repeat([0.6 / p**0.5, 0.6 / width**0.5, 1.0, 0.1], [p, width, 2, 2])
        return cls(p, (scales[:, None] * rng.standard_normal((len(scales), width))).ravel())

    def _layers(self, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each layer's outputs and slopes, then the output's derivative in the first layer's outputs."""
        t = z.dot(self.first) + self.bias1
        h1 = np.sqrt(t * t + 1)
        s1, t = t / h1, h1.dot(self.second) + self.bias2
        h2 = np.sqrt(t * t + 1)
        s2 = t / h2
        return h1, s1, h2, s2, (s2 * self.out2).dot(self.second.T) + self.out1

    def at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value and the gradient, for one input or for rows of them."""
        h1, s1, h2, _, by_h1 = self._layers(z)
        return h1.dot(self.out1) + h2.dot(self.out2), (by_h1 * s1).dot(self.first.T)

    def loss(self, seen: Examples) -> tuple[float, np.ndarray]:
        """The weighted mean of √(1 + error²) - 1, with values up to a constant, and its gradient."""
        z, w = seen.inputs, seen.weights
        h1, s1, h2, s2, by_h1 = self._layers(z)
        by_t1, gap = by_h1 * s1, h1 @ self.out1 + h2 @ self.out2 - seen.values
        gap -= w @ gap
        miss = np.einsum("ni,nij->nj", by_t1 @ self.first.T, seen.metric) - seen.gradients
        size = np.sqrt(1 + _VALUE_WEIGHT * gap * gap + np.einsum("nj,nj->n", miss, miss))

        # From here on, a name stands for the loss's derivative in that quantity.
        value = _VALUE_WEIGHT * gap * w / size
        value = (value - w * value.sum())[:, None]
        gradient = np.einsum("nij,nj->ni", seen.metric, miss * (w / size)[:, None])
        ahead = gradient @ self.first
        pushed = ahead * s1
        onward = pushed @ self.second
        t2 = (onward / (h2 * h2 * h2) + value * s2) * self.out2
        t1 = ahead * by_h1 / (h1 * h1 * h1) + (t2 @ self.second.T + value * self.out1) * s1
        rows = [
            gradient.T @ by_t1 + z.T @ t1,
            (pushed.T @ s2) * self.out2 + h1.T @ t2,
            *(np.ones_like(w) @ part for part in (t1, t2, pushed + value * h1, onward * s2 + value * h2)),
        ]
        return float(w @ size) - 1, np.vstack(rows).ravel()

    def trained(self, seen: Examples, steps: int) -> "Network":
        single = Examples(*(array.astype(np.float32) for array in vars(seen).values()))

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = Network(self.p, parameters.astype(np.float32)).loss(single)  # float32 is for speed.
            return loss, gradient.astype(np.float64)

        return Network(self.p, _minimize(objective, self.parameters, steps))


def _minimize(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], x: np.ndarray, steps: int) -> np.ndarray:
    """L-BFGS with a backtracking line search.

    SciPy's L-BFGS-B calls a second BLAS, whose threads fight numpy's and make it twelve times as slow. Limiting
    them would slow every other thread of the process too.
    """
    from scipy.optimize import LbfgsInvHessProduct

    loss, gradient = objective(x)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    direction = -gradient / max(np.linalg.norm(gradient), 1.0)
    for _ in range(steps):
        length = 1.0
        while loss >= _CLOSE_ENOUGH and length > _SHORTEST_STEP:
            new_loss, new_gradient = objective(x + length * direction)
            if new_loss < loss + _SUFFICIENT_GAIN * length * (gradient @ direction):
                break
            length /= 3
        else:
            break
        move, change = length * direction, new_gradient - gradient
        x, loss, gradient = x + move, new_loss, new_gradient
        if move @ change > 0:
            history.append((move, change))
        if history:
            moves, changes = map(np.array, zip(*history, strict=True))
            scale = moves[-1] @ changes[-1] / (changes[-1] @ changes[-1])
            direction = -scale * LbfgsInvHessProduct(moves, scale * changes).matvec(gradient)
    return x


def _width(p: int) -> int:
    return min(12 + 2 * p, 128)
