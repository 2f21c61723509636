"""A small neural network that is fitted to a function's values and gradients.

It has two layers of units √(1 + t²), and both feed the output. A sampler asks for its gradient a hundred
thousand times, so it is in numpy, whose calls cost a fraction of torch's.
"""

import threading
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

# A value weighs as much as this many components of a gradient.
_VALUE_WEIGHT = 4.0
# Training ends at this mean loss, where the error in a value is about a tenth of a nat.
_CLOSE_ENOUGH = 0.03
# A thread limit belongs to the process, and two at once would not be undone in order.
_LIMITING = threading.Lock()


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
        from scipy.optimize import minimize

        single = Examples(*(array.astype(np.float32) for array in vars(seen).values()))

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            # The loss is worked out in float32 for speed, but L-BFGS-B takes only float64.
            loss, gradient = Network(self.p, parameters.astype(np.float32)).loss(single)
            return loss, gradient.astype(np.float64)

        def stop(intermediate_result: dict) -> None:
            if intermediate_result["fun"] < _CLOSE_ENOUGH:
                raise StopIteration

        # numpy and SciPy each bring a BLAS, and their threads fight: the same steps take twelve times as long.
        with _LIMITING, threadpool_limits(1, "blas"):
            found = minimize(
                objective,
                self.parameters,
                jac=True,
                method="L-BFGS-B",
                callback=stop,
                options={"maxiter": steps, "maxcor": 20},
            )
        return Network(self.p, found.x)


def _width(p: int) -> int:
    return min(12 + 2 * p, 128)
