"""Fit a mean function to the rows by least squares, and differentiate in its hyperparameters."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.likelihoods import distributions
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean, MeanBasis
from gpframe.model import scales
from gpframe.parameters.naming import Slot
from gpframe.solvers.factorization import Factorization

# Separable classes or all-zero counts would send a flat prior's coefficients to infinity. So for other
# likelihoods than the Gaussian it is normal, with this many times the signal's variance.
_WIDE_MEAN = 25.0
# Labels say little about the spread of their log-odds, so expect at least this variance of those.
_LEAST_BINARY_VARIANCE = 16.0
# Counts may all be equal, so expect at least this variance of their latent function.
_LEAST_COUNT_VARIANCE = 0.1
# The scan moves a positive hyperparameter by these logs. They reach 1e9-fold, as for a rate per second over decades.
_LOG_MOVES = np.arange(-21, 21.1, 0.5)
# Any other is in units of its prior's width, or is a log-odds, and moves by these.
_OTHER_MOVES = np.arange(-4, 4.1, 0.2)
# The scan uses at most this many rows.
_SCAN_ROWS = 1000
# It is left to the optimiser if the mean has more free values than this, as a network does.
_MOST_SCANNED = 8
# A move must raise the log likelihood by this many nats, so that noise alone seldom causes one.
_WORTH_MOVING = 3.0
# The step of the differences behind the curvature, which only steers the optimiser.
_STEP = 1e-6


def fit(function: Mean, X: Tensor, guess: Tensor, intercept: bool, likelihood: Likelihood) -> MeanBasis:
    """A bound function's basis, with a prior that is centred on the fit to ``guess`` and scaled to what is left."""
    mean = MeanBasis.of(function, X, intercept).fitted(X, guess)
    variance = scales.signal_variance(X, guess, mean)
    if likelihood.conjugate:
        return replace(mean, variance=variance)
    if likelihood.is_discrete(guess):
        binary = distributions.is_binary(likelihood.at(guess[:1]))
        variance = max(variance, _LEAST_BINARY_VARIANCE if binary else _LEAST_COUNT_VARIANCE)
    return replace(mean, variance=variance * _WIDE_MEAN, flat=False)


def signal_variance(mean: MeanBasis) -> float:
    """The variance of the latent function that the data suggest."""
    return mean.variance if mean.flat else mean.variance / _WIDE_MEAN


def moved(mean: MeanBasis, params: Tensor, X: Tensor, guess: Tensor) -> MeanBasis:
    """At other hyperparameters. It is orthonormal again, or else a flat prior would reward a column for vanishing."""
    found = MeanBasis.of(mean.function.bind(params), X, mean.intercept).fitted(X, guess)
    if found.size < mean.size:  # The likelihood would jump, since each coefficient costs some nats.
        raise FactorizationError(f"A column of the {mean.function.name()} mean vanishes at these hyperparameters")
    return replace(found, variance=mean.variance, flat=mean.flat)


def scan(
    function: Mean, start: np.ndarray, free: Sequence[Slot], X: Tensor, guess: Tensor, intercept: bool
) -> np.ndarray:
    """The flat parameters with the least squares, by moving one entry at a time far and wide.

    Far from its best value a rate gives a column that is constant or zero, so there is no gradient to follow.
    """
    stride = math.ceil(len(X) / _SCAN_ROWS)
    X, guess = X[::stride], guess[::stride]
    entries = [
        (slot, index) for slot in free if slot.hyper.unit != "period" for index in range(slot.start, slot.span.stop)
    ]

    def score(params: np.ndarray) -> tuple[int, float]:
        """The number of columns that have not vanished, and then the profile log likelihood."""
        try:
            mean = MeanBasis.of(function.bind(X.new_tensor(params)), X, intercept).fitted(X, guess)
        except FactorizationError:
            return -1, -math.inf
        return mean.size, -len(X) / 2 * math.log(float((guess - mean.offset(X)).square().mean()) + 1e-300)

    if not 0 < len(entries) <= _MOST_SCANNED:
        return start
    best, (size, height) = start, score(start)
    for slot, index in entries * min(len(entries), 2):
        moves = _LOG_MOVES if slot.hyper.is_positive else _OTHER_MOVES
        trials = best + np.outer(moves[np.abs(moves).argsort()], np.eye(len(best))[index])
        found, trial = max(zip(map(score, trials), trials, strict=True), key=lambda pair: pair[0])
        if found > (size, height + _WORTH_MOVING):
            best, (size, height) = trial, found
    return best


def gradient(mean: MeanBasis, X: Tensor, guess: Tensor, rows: Tensor, by_basis: Tensor, by_offset: Tensor) -> Tensor:
    """The gradient in the function's flat parameters, from those in the basis and in the prior mean at ``rows``.

    The basis stays orthonormal on X, and the prior stays centred on the fit to ``guess``, as in :func:`moved`.
    """
    with torch.inference_mode(False), torch.enable_grad():
        function = mean.function.bind(params := mean.function.bound_params().clone().requires_grad_())
        columns = function.evaluate(X)
        level = columns.mean(0) * mean.intercept
        Z = (columns - level) @ mean.directions
        # ZᵀZ/n is the identity here, so to first order its inverse root is (3I - ZᵀZ/n)/2.
        directions = 1.5 * mean.directions - 0.5 * mean.directions @ (Z.mT @ Z) / len(X)
        varying = replace(mean, function=function, level=level, directions=directions)
        H, coefficients = varying.basis(rows), varying.basis(X).mT @ guess / len(X)
        total = (H * by_basis).sum() + by_offset @ H @ coefficients
    return linalg.pullback(total, total.new_ones(()), [params])[0]


def information(evaluation: Factorization) -> Tensor:
    """Gauss and Newton's estimate of minus the Hessian in the function's flat parameters."""
    mean, X = evaluation.problem.mean, evaluation.problem.X
    params, beta = mean.function.bound_params(), evaluation.regression.coefficients
    steps = _STEP * torch.eye(len(params), dtype=params.dtype, device=params.device)
    ends = torch.stack([replace(mean, function=mean.function.bind(params + step)).basis(X) @ beta for step in steps])
    slopes = (ends - mean.basis(X) @ beta) / _STEP
    return torch.stack([evaluation.precision_times(slope) for slope in slopes]) @ slopes.mT
