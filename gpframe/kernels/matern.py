"""The Matérn family, for any smoothness."""

import functools
import itertools
import math

import numpy as np
import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from gpframe.kernels.distances import decay
from gpframe.kernels.markov import StateSpaceForm, poisson_tail
from gpframe.kernels.radial import Radial
from gpframe.kernels.spectra import gamma_draws
from gpframe.parameters import hyperparameters

# Outside this range of log r², every Matérn correlation is 1 or 0 to double precision.
_LOW, _HIGH = -76.0, 9.0
# Polynomials of this degree, on pieces this wide, are right to about 1e-14.
_DEGREE, _WIDTH = 5, 1 / 32
# Over this many time constants a state is forgotten to double precision, and no product of decays has yet underflowed.
_FORGOTTEN = 100.0


class Matern(Radial):
    """k = σ² 2^(1-ν) / Γ(ν) · (√(2ν) r)^ν K_ν(√(2ν) r): functions with ⌈ν⌉ - 1 derivatives.

    ν = 1/2, 3/2 and 5/2 have closed forms and are the quickest. The distance is Euclidean for every ν.
    """

    positional = ("nu",)

    class Settings(hyperparameters.Settings):
        nu: float = Field(
            default=2.5,
            ge=0.5,
            le=1e6,
            validation_alias=AliasChoices("nu", "matern_nu"),
            description="Smoothness. Also spelt matern_nu.",
        )

    @property
    def nu(self) -> float:
        return self.settings.nu

    def name(self) -> str:
        return {0.5: "Matern12", 1.5: "Matern32", 2.5: "Matern52"}.get(self.nu, f"Matern(nu={self.nu:g})")

    def profile(self, r2: Tensor) -> Tensor:
        if self.nu == 0.5:
            return decay(r2.sqrt())
        known = Matern.profile_and_slope(self, r2)
        return known[0] if known else _interpolate(r2, _table(self.nu))

    def profile_and_slope(self, r2: Tensor) -> tuple[Tensor, Tensor, float] | None:
        # The slope in r² is a multiple of the correlation of the order below.
        if (nu := self.nu) not in (1.5, 2.5):
            return None
        r, rate = r2.sqrt(), math.sqrt(2 * nu)
        fall = decay(r, rate)
        once = torch.addcmul(fall, r, fall, value=rate)
        return (once, fall, -3 / 2) if nu == 1.5 else (torch.addcmul(once, r2, fall, value=5 / 3), once, -5 / 6)

    def scale_mixture(self, rng: np.random.Generator, count: int) -> Tensor:
        return (self.nu / gamma_draws(rng, self.nu, count)).sqrt()

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm | None:
        if self.nu not in (0.5, 1.5, 2.5):
            return None
        return matern_form(math.ceil(self.nu), self.length_scale, self.signal_var, step)


def matern_form(d: int, length_scale: Tensor, variance: Tensor, step: Tensor) -> StateSpaceForm:
    """For ν = d - 1/2. The state is f and its first d - 1 derivatives in u = √(2ν) t / ℓ."""
    u = (step * (math.sqrt(2 * d - 1) / length_scale)).clamp_max(_FORGOTTEN)
    fall, (of_transition, of_noise) = torch.exp(-u), (step.new_tensor(table) for table in _state_tables(d))
    powers = [*itertools.accumulate([fall, *[u] * (d - 1)], torch.mul)]
    squares = [*itertools.accumulate([fall * fall, *[u] * (2 * d - 2)], torch.mul)]
    of_noise = variance * of_noise
    transition = of_transition @ torch.stack(powers)
    noise = of_noise @ torch.stack([poisson_tail(2 * d - 1, 2 * u), *squares[1:]])
    return StateSpaceForm([1.0, *[0.0] * (d - 1)], of_noise[..., 0], transition.movedim(-1, 0), noise.movedim(-1, 0))


@functools.cache
def _state_tables(d: int) -> tuple[np.ndarray, np.ndarray]:
    """A's coefficients on uᵏ exp(-u), and Q's on ``poisson_tail(2d - 1, 2u)`` and then on uᵏ exp(-2u) for k ≥ 1.

    The state follows (D + 1)ᵈ f = white noise. Its drift matrix is N - I with Nᵈ = 0, so A's series is finite, and Q
    is the integral of the outer product of A's last column.
    """
    N = np.eye(d) + np.eye(d, k=1)
    N[-1] -= [math.comb(d, k) for k in range(d)]
    A = np.stack([np.linalg.matrix_power(N, k) / math.factorial(k) for k in range(d)], -1)
    products = np.array([[np.convolve(a, b) for b in A[:, -1]] for a in A[:, -1]])
    # The integral of uᵏ exp(-2u) is k! / 2ᵏ⁺¹ times poisson_tail(k + 1, 2u): the last tail plus the terms between.
    sizes = np.array([math.factorial(k) / 2 ** (k + 1) for k in range(2 * d - 1)])
    totals = np.cumsum(products * sizes, -1)
    return A, np.concatenate([totals[..., -1:], totals[..., :-1] / (2 * sizes[1:])], -1) / totals[0, 0, -1]


@functools.lru_cache(maxsize=32)
def _table(nu: float) -> np.ndarray:
    """Piecewise polynomials in log r², highest power first, with one column for each piece.

    torch has no Bessel function of real order. But the correlation is the mean of exp(-r²/2u) over
    u ~ Gamma(ν, rate ν), and the trapezoid rule in log u gives that mean to full precision.
    """
    # The slope at r = 0 is a mean of 1/u, so where it is finite it needs smaller u than the values do.
    lowest = max(-40 / (nu - 1), _LOW) if nu > 1 else -40 / nu
    log_u = np.arange(lowest - 9 / math.sqrt(nu), math.log1p(40 / nu + 9 / math.sqrt(nu)), 0.2 / math.sqrt(1 + nu))
    weights = np.exp(nu * (log_u - np.expm1(log_u)))
    nodes = (1 - np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)) / 2
    log_r2 = np.arange(_LOW, _HIGH + _WIDTH, _WIDTH) + _WIDTH * nodes[:, None]
    # Interpolating k - 1 keeps the slope accurate near r = 0, where k itself rounds to 1.
    drop = np.zeros_like(log_r2) + sum(
        w * np.expm1(-np.exp(log_r2 - t) / 2) for w, t in zip(weights / weights.sum(), log_u, strict=True)
    )
    table = np.linalg.solve(np.vander(nodes), drop - drop[0])
    table[-1] += 1 + drop[0]
    table[:, -1] = 0
    return table


def _interpolate(r2: Tensor, table: np.ndarray) -> Tensor:
    position = (r2.log().clamp(_LOW, _HIGH) - _LOW) / _WIDTH
    piece = position.detach().nan_to_num().long()
    fraction = position - piece
    value, *lower = (row.take(piece) for row in torch.from_numpy(table).to(r2))
    for coefficient in lower:
        value = torch.addcmul(coefficient, value, fraction)
    return value
