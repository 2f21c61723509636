"""What a kernel tells the features solver, and helpers for drawing its frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Spectrum:
    """Draws ω such that k(x, x') is the mean of ``variance · cos(ω·(x - x'))``.

    Attributes:
        frequencies: Shaped (count, d), and differentiable in the hyperparameters.
        variance: One number, or one for each draw to weight them.
        warp: Applied to the rows first, for a kernel that is stationary in other coordinates.
        shift_invariant: Whether the kernel still depends on x - x' alone, in spite of its warp. The rows are
            then centred before they are warped, which keeps the digits of large inputs such as timestamps.
    """

    frequencies: Tensor
    variance: Tensor
    warp: Callable[[Tensor], Tensor] | None = None
    shift_invariant: bool = False


#: From rows of the data, the columns that one kernel sees.
Select = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Wave:
    """A stationary factor: the function that draws its spectrum, and the columns that it sees."""

    draw: Callable[[np.random.Generator, int, int], Spectrum]
    select: Select


@dataclass(frozen=True)
class Finite:
    """A factor that is exactly φ(x)ᵀφ(x'), for a few features φ of some columns."""

    features: Callable[[Tensor], Tensor]
    select: Select


@dataclass(frozen=True)
class Sampled:
    """A factor that is the mean of φ(x)φ(x') over random features, which it draws itself from a generator.

    Attributes:
        features: From rows, a generator and a count, that many features. Each is unbiased on its own.
        alone: Where no other factor is random, this gives a map to features whose dot products are the closer.
    """

    features: Callable[[Tensor, np.random.Generator, int], Tensor]
    select: Select
    alone: Callable[[np.random.Generator, int, torch.device], Callable[[Tensor], Tensor]]


#: A product of factors. A kernel is a sum of these.
Term = tuple[Wave | Finite | Sampled, ...]


def strata(rng: np.random.Generator, count: int) -> np.ndarray:
    """Uniform draws, one from each of ``count`` equal intervals, in random order."""
    return (rng.permutation(count) + rng.uniform(0.001, 0.999, count)) / count


def gamma_draws(rng: np.random.Generator, shape: Tensor | float, count: int) -> Tensor:
    """Stratified draws from Gamma(shape, rate 1) that move smoothly with ``shape``, which may be learnt."""
    from scipy.special import gammaincinv

    a, levels = float(shape.detach()) if isinstance(shape, Tensor) else shape, strata(rng, count)

    def log_quantiles(a: float) -> Tensor:
        return torch.from_numpy(np.log(np.maximum(gammaincinv(a, levels), 1e-100)))

    if not isinstance(shape, Tensor):
        return log_quantiles(a).exp()
    slope = (log_quantiles(a * (1 + 1e-5)) - log_quantiles(a * (1 - 1e-5))) / (2e-5 * a)
    return (log_quantiles(a).to(shape) + slope.to(shape) * (shape - a)).exp()


def normal_draws(rng: np.random.Generator, count: int, d: int) -> Tensor:
    """Standard normal rows with stratified lengths, orthogonal in blocks. They cover far more evenly."""
    side = min(d, count)
    blocks, upper = torch.linalg.qr(torch.from_numpy(rng.standard_normal((math.ceil(count / side), d, side))))
    directions = (blocks * upper.diagonal(0, -2, -1).sign()[:, None]).mT.reshape(-1, d)[:count]
    return directions * (2 * gamma_draws(rng, d / 2, count)).sqrt()[:, None]
