"""From a solver's derivatives in each row's noise variance to those in a Gaussian likelihood's logs."""

import numpy as np
import torch
from torch import Tensor

from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.grouped import GroupedGaussian
from gpframe.solvers.base import Gradient, Targets


def gradient(likelihood: Likelihood, X: Tensor, targets: Targets, found: Gradient) -> np.ndarray:
    by_row = found.noise if targets.scale is None else found.noise * targets.scale
    if isinstance(likelihood, GroupedGaussian):
        return _group_sums(likelihood, X, by_row) @ likelihood.exponents() * targets.noise_var
    return np.array([by_row.sum().item()]) * targets.noise_var


def curvature(likelihood: Likelihood, X: Tensor, targets: Targets, found: Gradient) -> tuple[np.ndarray, np.ndarray]:
    """The solver's curvature is in a variance that is added to every row.

    This gives the change in that variance which stands for a change in each log, and the curvature that is left over
    because the groups' variances can also move apart.
    """
    if targets.scale is None:
        return np.array([targets.noise_var]), np.zeros((1, 1))
    # Twice a row's own share of the average information.
    weights = (found.y.square() * found.precision_diagonal).abs() + 1e-300
    squares = weights * (targets.noise_var * targets.scale).square()
    if not isinstance(likelihood, GroupedGaussian):
        return np.array([float((squares.sum() / weights.sum()).sqrt())]), np.zeros((1, 1))
    totals, own = (_group_sums(likelihood, X, values) for values in (weights, squares))
    common = np.sqrt(own * totals) / totals.sum()
    apart = 0.5 * (np.diag(own) - totals.sum() * common * common[:, None])
    moved = likelihood.exponents()
    return common @ moved, moved.T @ apart @ moved


def _group_sums(likelihood: GroupedGaussian, X: Tensor, values: Tensor) -> np.ndarray:
    sums = torch.zeros(len(likelihood.exponents()), dtype=values.dtype, device=values.device)
    return sums.index_add_(0, likelihood.groups_of(X), values).cpu().numpy()
