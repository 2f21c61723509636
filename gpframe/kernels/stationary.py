"""Kernels that fall off with distance. Throughout, r = |x - x'| / length_scale and σ² = signal_var."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import decay, manhattan_distance
from gpframe.kernels.markov import StateSpaceForm
from gpframe.kernels.matern import matern_form
from gpframe.kernels.radial import Radial
from gpframe.kernels.spectra import Spectrum, gamma_draws, strata
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class RBF(Radial):
    """k = σ² exp(-r²/2): functions with derivatives of every order.

    >>> RBF(length_scale=2.0).compute([0.0], [0.0, 2.0]).round(4)
    array([[1.    , 0.6065]])
    """

    def profile(self, r2: Tensor) -> Tensor:
        return decay(r2, 0.5)

    def profile_and_slope(self, r2: Tensor) -> tuple[Tensor, Tensor, float]:
        return (value := decay(r2, 0.5)), value, -0.5

    def scale_mixture(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.ones(count)


class Cauchy(Radial):
    """k = σ² / (1 + r²/2): smooth functions that vary over many length scales at once."""

    def profile(self, r2: Tensor) -> Tensor:
        return (1 + 0.5 * r2).reciprocal()

    def scale_mixture(self, rng: np.random.Generator, count: int) -> Tensor:
        return gamma_draws(rng, 1.0, count).sqrt()


class RationalQuadratic(Radial):
    """k = σ² (1 + r²/2α)^-α: a mixture of RBFs. It is Cauchy at α = 1, and tends to RBF as α grows."""

    alpha = Hyper(1.0)

    def profile(self, r2: Tensor) -> Tensor:
        return decay(self.alpha * torch.log1p(r2 * (0.5 / self.alpha)))

    def scale_mixture(self, rng: np.random.Generator, count: int) -> Tensor:
        return (gamma_draws(rng, self.alpha, count) / self.alpha).sqrt()


class MiniARD(RBF):
    """An RBF whose columns fall into consecutive groups, with one length scale for each group.

    ``split_points=[21, 36]`` makes three groups: columns 0 to 20, 21 to 35, and 36 onwards.
    """

    positional = ("split_points",)

    class Settings(hyperparameters.Settings):
        split_points: tuple[int, ...] = Field(description="The first column of each group after the first.")

        @field_validator("split_points")
        @classmethod
        def _increasing(cls, points: tuple[int, ...]) -> tuple[int, ...]:
            if any(a >= b for a, b in itertools.pairwise((0, *points))):
                raise ValueError("Split points must be sorted, with no repeats, and start at 1 or above")
            return points

    @classmethod
    def example(cls) -> Self:
        return cls([2])

    def vector_size(self, hyper: Hyper) -> int | None:
        return len(self.settings.split_points) + 1 if hyper.per_column else super().vector_size(hyper)

    def column_groups(self, count: int) -> Sequence[int]:
        points = self.settings.split_points
        if points and points[-1] >= count:
            raise InputError(
                f"MiniARD: split_points={list(points)} goes past the last column. "
                f"With {count} columns, the valid points are 1 to {count - 1}"
            )
        return [bisect.bisect_right(points, column) for column in range(count)]


class Laplace(Kernel):
    """k = σ² exp(-Σ |xₖ - x'ₖ| / ℓₖ): rough functions of the Manhattan distance."""

    length_scale = Hyper(1.0, "length", per_column=True)
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.signal_var * decay(manhattan_distance(X1, X2, self.length_scale))

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def coordinates(self, X: Tensor) -> Tensor:
        return X / self.length_scale

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> Spectrum:
        cauchy = np.tan(np.pi * (np.column_stack([strata(rng, count) for _ in range(d)]) - 0.5))
        return Spectrum(self.signal_var.new_tensor(cauchy) / self.length_scale, self.signal_var)

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        return matern_form(1, self.length_scale, self.signal_var, step)
