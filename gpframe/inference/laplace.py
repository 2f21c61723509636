"""A normal approximation at each of the posterior's modes, which is also where SVI and NUTS begin."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.data.inputs import require_count
from gpframe.fitting import newton
from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference, Mode, Result
from gpframe.inference.normals import Mixture, Normal, normal_draws
from gpframe.inference.target import Target
from gpframe.parameters.matrices import Matrix, dense

# The Hessian's difference step, in rough posterior standard deviations: well above the gradient's rounding.
_STEP = 0.05
# No direction is taken to be wider than this many logs, however flat the mode is there.
_WIDEST = 5.0
# This many draws judge the approximation.
_CHECK_DRAWS = 64
# It is poor if a smaller share of them is effective as importance samples.
_LEAST_EFFECTIVE = 0.06
# If there are several modes, this many importance samples weigh each.
_WEIGHING_DRAWS = 128
#: A mode with less than this share of the posterior is left out.
LEAST_SHARE = 0.002


@dataclass(frozen=True)
class LaplaceApproximation(Inference):
    """A normal distribution over the log-hyperparameters, from the curvature at their mode.

    If the search meets several modes, it is a mixture with a normal at each.

    Args:
        draws: How many draws ``samples_`` holds.
    """

    name = "laplace"
    draws: int = 2000

    def __post_init__(self) -> None:
        require_count(self.draws, "draws", 4)

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        target = Target(mode.model, tick, "Laplace")
        mixture, converged = approximate(target, mode)
        return replace(sample(target, mixture, self.draws, rng, converged, "inference='svi' or 'nuts'"), elbo=None)


def approximate(target: Target, mode: Mode) -> tuple[Mixture, bool]:
    """The Laplace approximation at each mode, weighted by its evidence, and whether the highest mode was reached."""
    highest, converged = _at_mode(target, mode)
    normals = [highest]
    for other in mode.others:
        normal, _ = _at_mode(target, other)
        if not any(_coincide(normal, known) for known in normals):
            normals.append(normal)
    log_masses = [target.value(normal.loc) + normal.log_volume for normal in normals] if mode.others else [0.0]
    return Mixture.of(normals, log_masses, LEAST_SHARE), converged


def _coincide(a: Normal, b: Normal) -> bool:
    """Whether each one's centre is within a standard deviation of the other's."""
    return bool(max(np.linalg.norm(a.standardize(b.loc)), np.linalg.norm(b.standardize(a.loc))) < 1)


def unbounded(target: Target, mode: Mode) -> tuple[np.ndarray, Matrix, bool]:
    """The mode in the target's unbounded space, the information there, and whether it was reached."""
    if not target.bounded.any():
        return mode.x, mode.information, mode.converged
    # The Jacobian moves the mode, and off the boundary if it was on one.
    everywhere = np.full(len(mode.x), math.inf)
    moved = newton.maximize(lambda u, _: target.at(u), mode.x, (-everywhere, everywhere), 1e-4, mode.information)
    return moved.x, moved.information, moved.converged


def _at_mode(target: Target, mode: Mode) -> tuple[Normal, bool]:
    u, information, converged = unbounded(target, mode)
    rough = inverse_root(information := dense(information))
    columns = []
    for axis in rough.T:
        ahead, behind = target.at(u + _STEP * axis), target.at(u - _STEP * axis)
        usable = math.isfinite(ahead.value + behind.value)
        columns.append((behind.gradient - ahead.gradient) / (2 * _STEP) if usable else information @ axis)
    whitened, unwhiten = rough.T @ np.array(columns).T, np.linalg.inv(rough)
    return Normal(u, inverse_root(unwhiten.T @ (whitened + whitened.T) @ unwhiten / 2)), converged


def inverse_root(precision: np.ndarray) -> np.ndarray:
    """The symmetric root, which unlike the eigenvectors moves smoothly with the data."""
    # numpy's own eigh would wake its threads, which then spin and slow torch's down.
    curvatures, axes = (part.numpy() for part in torch.linalg.eigh(torch.from_numpy(precision)))
    return axes * widths(curvatures) @ axes.T


def widths(curvatures: np.ndarray) -> np.ndarray:
    """The standard deviations that go with these curvatures."""
    return np.maximum(np.abs(curvatures), _WIDEST**-2) ** -0.5


def sample(
    target: Target, mixture: Mixture, count: int, rng: np.random.Generator, converged: bool, instead: str
) -> Result:
    """Draws from a mixture of normals, with its ELBO, and a concern if they are far from the posterior."""
    p = len(mixture.normals[0].loc)
    standard = normal_draws(max(count, _WEIGHING_DRAWS), p, rng)
    if len(mixture.normals) > 1:
        mixture = _reweighed(target, mixture, standard[:_WEIGHING_DRAWS])
    u, turns = np.empty_like(standard), mixture.turns(len(standard))
    for index, normal in enumerate(mixture.normals):
        u[turns == index] = normal.unstandardize(standard[: (turns == index).sum()])

    checked = u[:_CHECK_DRAWS]
    log_weights = np.array([target.value(row, drawn=True) for row in checked]) - mixture.log_density(checked)
    weights = np.exp(log_weights - max(log_weights.max(), -1e300))
    effective = weights.sum() ** 2 / max(weights @ weights, 1e-300) / _CHECK_DRAWS
    concerns = []
    if effective < _LEAST_EFFECTIVE or np.median(log_weights) < log_weights.max() - 10 - p:
        concerns.append(
            f"The normal approximation fits the posterior poorly ({effective:.0%} of its draws are effective "
            f"as importance samples). Try {instead}, or firmer priors"
        )
    u = u[None, :count]
    labels, elbo = mixture.log_responsibilities(u).argmax(-1), float(log_weights.mean())
    return Result.of_draws(target.constrain(u), labels, converged=converged, elbo=elbo, concerns=tuple(concerns))


def _reweighed(target: Target, mixture: Mixture, standard: np.ndarray) -> Mixture:
    """With each normal's weight set to the mass of its part of the posterior, found by importance sampling."""
    log_masses = []
    for part, normal in zip(target.parts(mixture), mixture.normals, strict=True):
        u = normal.unstandardize(standard)
        log_masses.append(np.logaddexp.reduce([part.value(row) for row in u] - normal.log_density(u)))
    return Mixture.of(mixture.normals, log_masses, LEAST_SHARE)
