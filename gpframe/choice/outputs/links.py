"""Which outputs are related, as their separate fits show.

There are two tests, each in nats. If output s has nothing to do with t, then s whitened by its own fitted covariance
points in a random direction, and t's prediction explains only a small share R² of it: -(n/2) log(1 - R²). That holds
even if the fit of s is all noise. The other is a Bayes factor for t's prediction replacing part of s's kernel.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpframe.data.outputs import Table
from gpframe.model.joint import Model
from gpframe.posterior.ensemble import Ensemble
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty
from gpframe.solvers.exact import Exact
from gpframe.solvers.factorization import Factorization

# An output is tested on at most this many rows. A relation that they cannot show is too weak to help.
_ROWS = 400
#: Two outputs are linked if that gains this many nats, which chance does once in twenty. Each further output that one
#: could be linked to raises the bar, so that the chance stays the same.
LINKED = 2.0
# The shares of an output's own kernel that may be left once another output explains the rest.
_KEPT = (0.6, 0.2, 0.03, 0.002)
# The tests add this share of y's variance to its noise, so that rounding cannot pass for evidence.
_LEAST_NOISE = 1e-8


@dataclass(frozen=True)
class Alone:
    """An output's separate fit, and the row of the user's table that each of its rows comes from."""

    fit: Fitted
    rows: Tensor

    @classmethod
    def of(cls, fit: Fitted, table: Table, output: int) -> "Alone":
        return cls(fit, table.rows_of(output, fit.model.data.kept_as))


def predicted(fit: Fitted, X: Tensor) -> Tensor:
    """The latent mean at rows of the user's table, at the mode alone."""
    first = Ensemble(fit.model, fit.ensemble.members[:1])
    return first.latent(fit.model.data.layout.with_flags(X), Uncertainty.NONE).mean


def first_rows(rows: Tensor, ranks: Tensor, count: int) -> Tensor:
    """The places in ``rows`` of the ``count`` that rank first."""
    return ranks[rows].argsort()[:count].sort().values


def ranks_of(table: Table, seed: int) -> Tensor:
    """A random order of the rows, but with those of the rarest outputs first, so that samples share their rows."""
    counts = table.measured.sum(0)
    rarest = counts.where(table.measured, len(table.X) + 1).amin(1)
    shuffled = torch.as_tensor(np.random.default_rng(seed).permutation(len(table.X)), device=rarest.device)
    return (rarest * len(table.X) + shuffled).argsort().argsort()


def groups_of(table: Table, alone: Mapping[int, Alone], ranks: Tensor) -> list[dict[int, float]]:
    """The sets of two or more outputs that are linked, directly or through others.

    Each output comes with the nats by which its strongest link clears the bar.
    """
    outputs = [t for t, own in alone.items() if len(own.rows) > own.fit.model.mean.size + 1 and _varies(own.fit)]
    if len(outputs) < 2:
        return []
    places = {t: first_rows(alone[t].rows, ranks, _ROWS) for t in outputs}
    rows, where = torch.cat([alone[t].rows[places[t]] for t in outputs]).unique(return_inverse=True)
    means = torch.stack([predicted(alone[t].fit, table.X[rows]) for t in outputs], 1)
    gains, residuals = np.zeros((len(outputs), len(outputs))), torch.zeros_like(means)
    for index, (t, own) in enumerate(zip(outputs, where.split([len(places[t]) for t in outputs]), strict=True)):
        gains[index], residuals[own, index] = _tested(alone[t].fit, places[t], means[own])
    excess = np.maximum(np.maximum(gains, gains.T), noise_gains(residuals)) - LINKED - math.log(len(outputs) - 1)
    np.fill_diagonal(excess, 0)
    count, labels = connected_components(excess > 0, directed=False)
    found = [{outputs[i]: float(excess[i].max()) for i in np.flatnonzero(labels == label)} for label in range(count)]
    return [group for group in found if len(group) > 1]


def _varies(fit: Fitted) -> bool:
    return bool(fit.model.guess.std() > 0)


def evaluated(model: Model, x: np.ndarray) -> Factorization:
    """The exact solver's work on y or, for another likelihood, on the normal observations that stand for it."""
    targets = model.targets(x) if model.likelihood.conjugate else model.at(x).targets[0]
    found = model.with_mean_at(x).plan.at(model.kernel_logs(x), targets)
    assert isinstance(found, Factorization)
    return found


def _tested(fit: Fitted, places: Tensor, others: Tensor) -> tuple[np.ndarray, Tensor]:
    """The gain from each column of ``others``, and the standardised leave-one-out residuals."""
    found = evaluated(model := fit.model.on(places, Exact()), fit.result.x)
    precision = precision_of(found)
    others = others - others.mean(0)
    share = (found.alpha @ others).square() / (found.regression.residual * (others * (precision @ others)).sum(0))
    gains = np.maximum(_nats(share, len(places) - model.mean.size - 1), Replacing(found).gains(others.mT[..., None]))
    return gains, (found.alpha / precision.diagonal().sqrt()).nan_to_num(0, 0, 0)


class Replacing:
    """The evidence for y = Hβ + √c f + noise against y = f + noise, for a fitted f and some other columns H."""

    def __init__(self, found: Factorization) -> None:
        X, noise = found.problem.X, found.noise + _LEAST_NOISE * found.problem.mean.variance
        sizes, axes = torch.linalg.eigh(found.kernel.matrix(X, X) / torch.outer(noise.sqrt(), noise.sqrt()))
        self.smooth, self.turn = found.y - found.noise * found.alpha, axes.mT / noise.sqrt()
        self.kept = X.new_tensor([1.0, *_KEPT])[:, None]
        self.precisions = 1 / (self.kept * sizes.relu() + 1)
        residual = found.y - found.problem.mean.basis(X) @ found.regression.coefficients
        self.y, self.level = self.turn @ residual, self.turn.sum(1, keepdim=True) * residual.square().mean().sqrt()

    def gains(self, others: Tensor) -> np.ndarray:
        """For each set of columns in ``others``, which is shaped (sets, rows, columns)."""
        size = self.smooth.std() / math.sqrt(others.shape[2])
        H = self.turn @ ((others - others.mean(1, keepdim=True)) * (size / others.std(1, keepdim=True))).nan_to_num(
            0, 0, 0
        )
        H = H * (1 - self.kept).sqrt()[..., None, None]
        H = torch.cat([H, self.level.expand(*H.shape[:-1], 1)], -1)
        weighted = (H * self.precisions[:, None, :, None]).mT
        root = torch.linalg.cholesky_ex(weighted @ H + torch.eye(H.shape[-1], dtype=H.dtype, device=H.device)).L
        score = torch.linalg.solve_triangular(root, weighted @ self.y[:, None], upper=False)
        alone = 0.5 * (self.precisions.log().sum(1) - self.precisions @ self.y.square())
        each = alone[:, None] + 0.5 * score.square().sum((2, 3)) - root.diagonal(0, 2, 3).log().sum(2)
        return (each[1:].logsumexp(0) - math.log(len(_KEPT)) - each[0]).nan_to_num(0, 0, 0).numpy(force=True)


def precision_of(found: Factorization) -> Tensor:
    """Of y, once the mean's coefficients are integrated out."""
    identity = torch.eye(len(found.y), dtype=found.y.dtype, device=found.y.device)
    return found.solve(identity).double() - found.U[:, :-1] @ found.U[:, :-1].mT


def noise_gains(residuals: Tensor) -> np.ndarray:
    """For each pair of columns, the gain from a correlation in the rows where both are present, and so not zero."""
    present = (residuals != 0).to(residuals.dtype)
    squares = residuals.square().mT @ present
    return _nats((residuals.mT @ residuals).square() / (squares * squares.mT), (present.mT @ present - 2).relu())


def _nats(share: Tensor, freedom: Tensor | int) -> np.ndarray:
    return (-0.5 * freedom * (-share.nan_to_num(0, 0, 0).clamp(0, 1 - 1e-12)).log1p()).numpy(force=True)
