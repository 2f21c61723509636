"""The log joint on an unbounded space, as the methods that explore it need."""

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Tick
from gpframe.inference.normals import Mixture
from gpframe.model.joint import Model
from gpframe.model.points import Slope
from gpframe.solvers.base import Need

#: From a point, a log density and its gradient.
LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]
# A draw's factorisation is kept for the predictions if it is no larger than this.
_SPARE_BYTES = 2**22


@dataclass(frozen=True)
class Density:
    """A point, its log density, and the gradient if that was asked for."""

    u: np.ndarray
    value: float
    gradient: np.ndarray = field(default_factory=lambda: np.empty(0))

    def slope(self, rough: bool) -> Slope:
        return Slope(self.gradient)


class Target:
    """A prior's bounds are removed by a softplus on each side, so that far from them u is x itself.

    ``log_factor`` is added to the log joint.
    """

    def __init__(self, model: Model, tick: Tick, stage: str, log_factor: LogDensity | None = None) -> None:
        self.model, self.tick, self.stage, self.log_factor = model, tick, stage, log_factor
        self.lower, self.upper = model.space.lower, model.space.upper
        #: The latest points whose gradients are known.
        self.seen: deque[Density] = deque(maxlen=1200)
        self.bounded = np.isfinite(self.lower) | np.isfinite(self.upper)
        # Softplus corners this sharp, so that a narrow interval is still mapped smoothly.
        self._width = np.minimum(self.upper - self.lower, 4) / 4

    def parts(self, mixture: Mixture) -> list["Target"]:
        """The posterior times each normal's responsibility.

        These add up to the posterior, so nothing is counted twice however the normals overlap. Each has one of
        the modes, and a method for one mode can work on it.
        """
        if len(mixture.normals) == 1:
            return [self]
        factors = (functools.partial(mixture.log_responsibility, index) for index in range(len(mixture.normals)))
        return [Target(self.model, self.tick, self.stage, factor) for factor in factors]

    def constrain(self, u: np.ndarray) -> np.ndarray:
        if not self.bounded.any():
            return u
        below, above = (self.lower - u) / self._width, (u - self.upper) / self._width
        return np.clip(u + self._width * (np.logaddexp(0, below) - np.logaddexp(0, above)), self.lower, self.upper)

    def _log_slope(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log dx/du, and its derivative."""
        below, above = (self.lower - u) / self._width, (u - self.upper) / self._width
        soft_below, soft_above = np.logaddexp(0, below), np.logaddexp(0, above)
        value = np.log(-np.expm1(below + above)) - soft_below - soft_above
        return value, (np.exp(below - soft_below) - np.exp(above - soft_above)) / self._width

    def value(self, u: np.ndarray, drawn: bool = False) -> float:
        """``drawn`` says that predictions may come to use this point."""
        return self.at(u, Need.VALUE, drawn).value

    def log_density(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        found = self.at(u)
        return found.value, found.gradient

    def at(self, u: np.ndarray, need: Need = Need.GRADIENT, drawn: bool = False) -> Density:
        """Minus infinity where the model cannot be evaluated. There is never a curvature."""
        gradient = need is not Need.VALUE
        self.tick(self.stage)
        failed = Density(u, -math.inf, np.zeros(len(u)))
        if not (np.abs(u) < 700).all():  # Where exp overflows.
            return failed
        try:
            point = self.model.at(self.constrain(u), Need.GRADIENT if gradient else Need.VALUE)
            value, slope = point.value, point.slope().gradient if gradient else failed.gradient
        except FactorizationError:
            return failed
        # With other likelihoods, a posterior costs far more than the density, and few draws will need one.
        if drawn and self.model.likelihood.conjugate and point.posteriors()[0].nbytes() <= _SPARE_BYTES:
            point.spare()
        if self.bounded.any():
            log_slope, derivative = self._log_slope(u)
            value, slope = value + log_slope.sum(), slope * np.exp(log_slope) + derivative
        if self.log_factor:
            log_factor, derivative = self.log_factor(u)
            value, slope = value + log_factor, slope + derivative
        if not (math.isfinite(value) and np.isfinite(slope).all()):
            return failed
        found = Density(u.copy(), value, slope)
        if gradient:
            self.seen.append(found)
        return found
