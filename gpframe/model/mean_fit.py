"""Fit a mean function to the rows by least squares, and differentiate in its hyperparameters."""

from dataclasses import replace

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import FactorizationError
from gpframe.likelihoods import distributions
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean, MeanBasis
from gpframe.model import scales
from gpframe.solvers.factorization import Factorization

# Separable classes or all-zero counts would send a flat prior's coefficients to infinity. So for other
# likelihoods than the Gaussian it is normal, with this many times the signal's variance.
_WIDE_MEAN = 25.0
# Labels say little about the spread of their log-odds, so expect at least this variance of those.
_LEAST_BINARY_VARIANCE = 16.0
# Counts may all be equal, so expect at least this variance of their latent function.
_LEAST_COUNT_VARIANCE = 0.1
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
