"""A stand-in for the log joint that costs microseconds, fitted to its values and gradients."""

import math

import numpy as np

from gpframe.inference.nuts.network import Examples, Network
from gpframe.inference.target import LogDensity, Target
from gpframe.inference.whitening import Whitening

# The power of a hyperparameter that the covariance is linear in, once it has ceased to matter.
_POWERS = {"length": -2.0, "variance": 1.0, "noise": 1.0}
# Where a prior is not normal, the stand-in falls off like a normal this many times as wide as the approximation.
_TAILS = 4.0
# The likelihood is taken to rise only slowly past this many nats above the best that was seen.
_CEILING_MARGIN = 1.0


class Surrogate:
    """The normal priors as they are, and a network for the rest.

    A likelihood levels off as a length scale grows or a variance shrinks, and the tails there are the
    prior's. So the network sees log(1 + θ^power), which levels off too, with θ over its central value.
    """

    def __init__(
        self, target: Target, whitening: Whitening, earlier: "Surrogate | None", steps: int, rng: np.random.Generator
    ) -> None:
        """Fitted to what the target has seen, by some steps from the earlier one's network."""
        space, normal = target.model.space, whitening.normal()
        u, values, gradients = map(np.array, zip(*((d.u, d.value, d.gradient) for d in target.seen), strict=True))
        known = space.precision.diagonal() > 0
        powers = np.array([_POWERS.get(unit, 0.0) for unit in space.free_units()]) * known
        # Far up its straight side, the same curve leaves a parameter as it is.
        self._power = np.where(powers, powers, 1 / normal.std())
        self._origin = self._power * normal.loc - 30.0 * (powers == 0)
        self._centre = np.where(known, space.centre, normal.loc)
        self._precision = space.precision + np.diag(~known / (_TAILS * normal.std()) ** 2)

        # Points far below the bulk need only be known to be low.
        weights = 1 / (1 + (np.maximum(np.median(values) - values, 0) / (2 + len(known) / 2)) ** 2) ** 2
        weights /= weights.sum()
        prior_slope = (u - self._centre) @ self._precision
        values, gradients = values + 0.5 * ((u - self._centre) * prior_slope).sum(1), gradients + prior_slope
        warped, slopes = self._warp(u)
        self._mean = weights @ warped
        spread = (weights * (warped - self._mean).T) @ (warped - self._mean)
        self._whiten = np.linalg.inv(np.linalg.cholesky(spread + np.diag(1e-6 * spread.diagonal() + 1e-12)))
        inputs, metric = (warped - self._mean) @ self._whiten.T, self._whiten * slopes[:, None] @ normal.root
        examples = Examples(inputs, values - weights @ values, gradients @ normal.root, metric, weights)
        self.network: Network = (earlier.network if earlier else Network.random(len(known), rng)).trained(
            examples, steps
        )
        self._ceiling = weights @ self.network.at(inputs)[0] + examples.values.max() + _CEILING_MARGIN

    def _warp(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        t = u * self._power - self._origin
        warped = np.logaddexp(0, t)
        return warped, np.exp(t - warped) * self._power

    def at(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, up to a constant, and the gradient."""
        warped, slopes = self._warp(u)
        found, gradient = self.network.at(self._whiten.dot(warped - self._mean))
        value, gap = float(found), u - self._centre
        if (excess := value - self._ceiling) > 0:
            value, gradient = self._ceiling + math.log1p(excess), gradient / (1 + excess)
        prior_slope = self._precision.dot(gap)
        return value - 0.5 * gap.dot(prior_slope), gradient.dot(self._whiten) * slopes - prior_slope

    def tempered(self, power: float) -> LogDensity:
        def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.at(u)
            return power * value, power * gradient

        return log_density
