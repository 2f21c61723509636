"""The latent function of each member of an ensemble, on batches of rows.

Rows are shaped (..., q, d). Results have an axis for the S members in front of that of the rows, as in (..., S, q).
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.posterior.ensemble import Ensemble, latent_moments
from gpframe.solvers.base import Posterior, Uncertainty
from gpframe.solvers.dense import StackedPosterior
from gpframe.solvers.exact import Exact, ExactPosterior

# A solver gives only the covariance of all the rows that it is asked about. At this many, the entries that are not
# wanted cost about as much as another call would.
_ROWS_A_CALL = 256
# Up to this many rows, dense factors in one stack predict more quickly than an exact solver that uses structure.
_DENSE_ROWS = 500
# A posterior covariance is the prior's less nearly all of it, so it errs by about this share of the prior variance.
_ROUNDING = 1e-14
# Where that much jitter is too little, it grows by this factor, at most until it is the prior variance itself.
_JITTER_GROWTH = 10.0
_FEWER = "Ask for fewer at once, as optimize_acqf does with the option init_batch_limit"


@dataclass(frozen=True)
class Query:
    """Rows, their means, and the factors F of the terms FFᵀ that are added to a base covariance or taken from it."""

    X: Tensor
    mean: Tensor
    added: tuple[Tensor, ...] = ()
    removed: tuple[Tensor, ...] = ()


def inner(A: Tensor, B: Tensor) -> Tensor:
    """ABᵀ. Unlike a matrix product, einsum does not copy a matrix that the whole batch shares."""
    return A @ B.mT if A.shape[:-2] == B.shape[:-2] else torch.einsum("...ik,...jk->...ij", A, B)


class Process(ABC):
    """A Gaussian process for each member."""

    #: Each member's prior variance at a typical row, shaped (S, 1).
    scale: Tensor

    @abstractmethod
    def at(self, X: Tensor) -> Query: ...

    @abstractmethod
    def base(self, X1: Tensor, X2: Tensor) -> Tensor:
        """The covariance before the queries' own factors."""

    def of_members(self, chosen: list[int]) -> "Process | None":
        """With only these members, if that is quick to make."""
        return None

    @abstractmethod
    def base_diagonal(self, X: Tensor) -> Tensor: ...

    def covariance(self, a: Query, b: Query) -> Tensor:
        # A few temporaries for each member, and the differences in each column.
        pairs = max(a.X.shape[:-2].numel(), b.X.shape[:-2].numel()) * a.X.shape[-2] * b.X.shape[-2]
        size = 8.0 * pairs * (6 * len(self.scale) + 2 * a.X.shape[-1])
        devices.require_memory(size, a.X.device, f"Predicting {a.X.shape[-2]:,} rows jointly", _FEWER)
        found = self.base(a.X, b.X)
        for A, B in zip(a.removed, b.removed, strict=True):
            found = found - inner(A, B)
        return sum(map(inner, a.added, b.added), found)

    def variance(self, a: Query) -> Tensor:
        found = functools.reduce(torch.sub, map(linalg.outer, a.removed), self.base_diagonal(a.X))
        return sum(map(linalg.outer, a.added), found).relu()

    def root(self, a: Query, noise: Tensor | None = None) -> Tensor:
        """The Cholesky factor of the covariance, plus any of the noise and the least jitter that serves."""
        covariance, jitter = self.covariance(a, a), _ROUNDING * self.scale
        covariance = covariance if noise is None else covariance + noise
        identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
        for _ in range(math.ceil(-math.log(_ROUNDING, _JITTER_GROWTH))):
            L, failed = torch.linalg.cholesky_ex(covariance + jitter.unsqueeze(-1) * identity)
            if not failed.any():
                return L
            jitter = torch.where(failed.unsqueeze(-1) > 0, jitter * _JITTER_GROWTH, jitter)
        return linalg.cholesky(covariance + self.scale.unsqueeze(-1) * identity)


def process_of(ensemble: Ensemble) -> Process:
    model, size = ensemble.model, len(ensemble) * ensemble.members[0].posteriors[0].nbytes()
    # The members' posteriors are all held at once, and an exact one is copied.
    devices.require_memory(2 * size, model.space.device, "Holding every member's posterior", "Use inference='map'")
    if model.solver.quality == "exact" and model.solver != "exact" and model.data.rows <= _DENSE_ROWS:
        dense = replace(model, solver=Exact(), state=None)
        ensemble = Ensemble(dense, [replace(member, posteriors=()) for member in ensemble.members])
    posteriors = [member.posteriors[0] for member in ensemble]
    kernels = [model.problem.kernel.bind(model.kernel_logs(member.x)) for member in ensemble.members]
    scale = torch.stack([kernel.diag(model.data.X[:_ROWS_A_CALL]).mean() for kernel in kernels])[:, None]
    exact = [posterior for posterior in posteriors if type(posterior) is ExactPosterior]
    if len(exact) == len(posteriors):
        return _Exact(exact, scale, model.learns_mean)
    return _AnySolver(posteriors, scale)


class _Exact(Process):
    """The members' Cholesky factors in one stack. The symbols are those of :mod:`gpframe.solvers.base`."""

    def __init__(self, posteriors: Sequence[ExactPosterior], scale: Tensor, learns_mean: bool) -> None:
        self.posteriors, self.X, self.scale = posteriors, posteriors[0].problem.X, scale
        self.stack = StackedPosterior(posteriors)
        self.prior, self.L, self.U = self.stack.kernel, self.stack.factors.L.bands[0], self.stack.factors.U
        self.means = [posterior.problem.mean for posterior in (posteriors if learns_mean else posteriors[:1])]

    def of_members(self, chosen: list[int]) -> Process:
        return _Exact([self.posteriors[index] for index in chosen], self.scale[chosen], len(self.means) > 1)

    def base(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.prior(X1, X2)

    def base_diagonal(self, X: Tensor) -> Tensor:
        return self.prior.diag(X)

    def at(self, X: Tensor) -> Query:
        rows = X.flatten(0, -2)
        size = 24.0 * len(rows) * len(self.L) * len(self.X)
        devices.require_memory(size, X.device, f"A batch of {len(rows):,} rows", _FEWER)
        chunks = rows.split(linalg.chunk_rows(len(self.X) * max(len(self.L), X.shape[-1]), X.device, 32))
        cross = self.prior(rows, self.X) if len(chunks) == 1 else torch.cat([self.prior(c, self.X) for c in chunks], 1)
        basis = torch.stack([mean.basis(rows) for mean in self.means])
        mean, root = self.stack.regression.predict(basis, cross @ self.U)
        whitened = torch.linalg.solve_triangular(self.L, cross.mT, upper=False).mT
        root, whitened = (part.unflatten(1, X.shape[:-1]).movedim(0, -3) for part in (root, whitened))
        return Query(X, mean.unflatten(1, X.shape[:-1]).movedim(0, -2), (root,), (whitened,))


class _AnySolver(Process):
    """From each member's own predictions, which take one table of rows at a time."""

    def __init__(self, posteriors: Sequence[Posterior], scale: Tensor) -> None:
        self.posteriors, self.scale = posteriors, scale

    def of_members(self, chosen: list[int]) -> Process:
        return _AnySolver([self.posteriors[index] for index in chosen], self.scale[chosen])

    def at(self, X: Tensor) -> Query:
        means = [latent_moments(posterior, X.flatten(0, -2), Uncertainty.NONE).mean for posterior in self.posteriors]
        return Query(X, torch.stack([mean.reshape(X.shape[:-1]) for mean in means], -2))

    def base_diagonal(self, X: Tensor) -> Tensor:
        each = [latent_moments(posterior, X.flatten(0, -2), Uncertainty.VARIANCE) for posterior in self.posteriors]
        return torch.stack([found.variance.reshape(X.shape[:-1]) for found in each], -2)

    def base(self, X1: Tensor, X2: Tensor) -> Tensor:
        batch, sides = torch.broadcast_shapes(X1.shape[:-2], X2.shape[:-2]), [X1] if X2 is X1 else [X1, X2]
        rows, counts = torch.cat([X.flatten(0, -2) for X in sides]), [X.shape[:-1].numel() for X in sides]
        # For each side, the places in ``rows`` of each set's rows. Those that the sets share appear only once.
        places = [
            own.reshape(X.shape[:-1]).expand(*batch, -1).reshape(batch.numel(), -1)
            for own, X in zip(torch.arange(len(rows), device=rows.device).split(counts), sides, strict=True)
        ]
        blocks = []
        for sets in torch.cat(places, 1).split(max(_ROWS_A_CALL * batch.numel() // len(rows), 1)):
            used, where = sets.unique(return_inverse=True)
            down, across = where[:, : X1.shape[-2], None], where[:, None, -X2.shape[-2] :]
            each = (latent_moments(posterior, rows[used], Uncertainty.COVARIANCE) for posterior in self.posteriors)
            blocks.append(torch.stack([found.variance[down, across] for found in each], 1))
        return torch.cat(blocks).reshape(*batch, *blocks[0].shape[1:])


class Conditioned(Process):
    """A process once it has been observed at some rows, with noise of this covariance. Every member keeps its weight.

    The rows and the observations may each have batch axes. Without observations only the covariance changes.
    """

    def __init__(self, before: Process, seen: Query, noise: Tensor | None = None, y: Tensor | None = None) -> None:
        self.before, self.seen, self.scale, self.L = before, seen, before.scale, before.root(seen, noise)
        identity = torch.eye(self.L.shape[-1], dtype=self.L.dtype, device=self.L.device)
        self.inverse = torch.linalg.solve_triangular(self.L, identity, upper=False)
        self.surprise = None if y is None else inner((y - seen.mean).unsqueeze(-2), self.inverse)

    def base(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.before.base(X1, X2)

    def base_diagonal(self, X: Tensor) -> Tensor:
        return self.before.base_diagonal(X)

    def at(self, X: Tensor) -> Query:
        found = self.before.at(X)
        whitened = inner(self.before.covariance(found, self.seen), self.inverse)
        mean = found.mean if self.surprise is None else found.mean + inner(whitened, self.surprise).squeeze(-1)
        return replace(found, mean=mean, removed=(*found.removed, whitened))
