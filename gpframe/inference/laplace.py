"""A normal approximation at the posterior mode, which is also where SVI and NUTS begin."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.devices import on_host
from gpframe.inference import newton
from gpframe.inference.base import Inference, Mode, Result, Tick
from gpframe.inference.target import Target
from gpframe.inputs import require_count

# The Hessian's difference step, in rough posterior standard deviations: well above the gradient's rounding.
_STEP = 0.05
# No direction is taken to be wider than this many logs, however flat the mode is there.
_WIDEST = 5.0
# Draws that judge the approximation, and the share of them that must be effective as importance samples.
_CHECK_DRAWS, _LEAST_EFFECTIVE = 64, 0.06


@dataclass(frozen=True)
class Normal:
    """u = loc + root @ ε, for standard normal ε."""

    loc: np.ndarray
    root: np.ndarray

    def place(self, normal: np.ndarray) -> np.ndarray:
        return self.loc + normal @ self.root.T

    def std(self) -> np.ndarray:
        return np.sqrt((self.root**2).sum(1))


@dataclass(frozen=True)
class LaplaceApproximation(Inference):
    """A normal distribution over the log-hyperparameters, from the curvature at their mode.

    Args:
        draws: How many draws ``samples_`` holds.
    """

    name = "laplace"
    draws: int = 2000

    def __post_init__(self) -> None:
        require_count(self.draws, "draws", 4)

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        target = Target(mode.model, tick, "Laplace")
        normal, converged = approximate(target, mode)
        return replace(sample(target, normal, self.draws, rng, converged, "inference='svi' or 'nuts'"), elbo=None)


def approximate(target: Target, mode: Mode) -> tuple[Normal, bool]:
    """The Laplace approximation, and whether the mode was reached."""
    u, information, converged = mode.x, mode.information, mode.converged
    if target.bounded.any():
        # The Jacobian moves the mode, and off the boundary if it was on one.
        everywhere = np.full(len(u), math.inf)
        moved = newton.maximize(lambda u, _: target.at(u), u, (-everywhere, everywhere), 1e-4, information)
        u, information, converged = moved.x, moved.information, moved.converged
    rough = _inverse_root(information)
    columns = []
    for axis in rough.T:
        ahead, behind = target.at(u + _STEP * axis), target.at(u - _STEP * axis)
        usable = math.isfinite(ahead.value + behind.value)
        columns.append((behind.gradient - ahead.gradient) / (2 * _STEP) if usable else information @ axis)
    whitened, unwhiten = rough.T @ np.array(columns).T, np.linalg.inv(rough)
    return Normal(u, _inverse_root(unwhiten.T @ (whitened + whitened.T) @ unwhiten / 2)), converged


def _inverse_root(precision: np.ndarray) -> np.ndarray:
    """The symmetric root, which unlike the eigenvectors moves smoothly with the data."""
    curvatures, axes = np.linalg.eigh(precision)
    return axes / np.sqrt(np.maximum(np.abs(curvatures), _WIDEST**-2)) @ axes.T


def normal_draws(count: int, p: int, rng: np.random.Generator) -> np.ndarray:
    """Quasi-random standard normal draws, each followed by its negative."""
    with on_host():
        engine = torch.quasirandom.SobolEngine(p, scramble=True, seed=int(rng.integers(2**31)))
        uniform = engine.draw(math.ceil(count / 2), dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).numpy()
    return np.stack([half, -half], 1).reshape(-1, p)[:count]


def sample(
    target: Target, normal: Normal, count: int, rng: np.random.Generator, converged: bool, instead: str
) -> Result:
    """Draws from a normal approximation, with its ELBO, and a concern if they are far from the posterior."""
    standard = normal_draws(max(count, _CHECK_DRAWS), len(normal.loc), rng)
    u = normal.place(standard)
    log_weights = np.array([target.value(row, drawn=True) for row in u[:_CHECK_DRAWS]])
    log_weights += 0.5 * (standard[:_CHECK_DRAWS] ** 2).sum(1)
    weights = np.exp(log_weights - max(log_weights.max(), -1e300))
    effective = weights.sum() ** 2 / max(weights @ weights, 1e-300) / _CHECK_DRAWS
    concerns = []
    if effective < _LEAST_EFFECTIVE or np.median(log_weights) < log_weights.max() - 10 - len(normal.loc):
        concerns.append(
            f"The normal approximation fits the posterior poorly ({effective:.0%} of its draws are effective "
            f"as importance samples). Try {instead}, or firmer priors"
        )
    draws = target.constrain(u[None, :count])
    elbo = log_weights.mean() + np.linalg.slogdet(normal.root * math.sqrt(2 * math.pi))[1]
    return Result(np.median(draws[0], axis=0), converged, draws, elbo=float(elbo), concerns=tuple(concerns))
