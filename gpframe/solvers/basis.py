"""Regression on m basis functions, which the features and sparse solvers share.

f(x) = φ(x)ᵀw with w ~ N(0, I), so K is ΦΦᵀ. With D the noise, one pass over the rows gives the sums
[Φ H r]ᵀD⁻¹[Φ H r], and everything else follows from the m×m matrix A = I + ΦᵀD⁻¹Φ. A basis may leave
some of the prior variance over. Titsias' bound pays for that, and predictions add it back.
"""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.errors import InputError
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import (
    Derivatives,
    Linked,
    Need,
    Plan,
    Posterior,
    Problem,
    Spread,
    Targets,
    random_signs,
    rounding_floor,
)
from gpframe.solvers.parts import WHOLE, Part

# Features are kept between passes while they hold no more numbers than this.
_KEPT_NUMBERS = 2**26
# The sums are right to about this many units in the last place.
_ROUNDINGS = 16
# Noise of this many times the rounding floor is raised by only 5% when the floor is added.
_CLEAR_OF_FLOOR = 3


class Basis(ABC):
    """Basis functions at one setting of the hyperparameters, differentiable in them."""

    size: int
    #: Whether it is built from the rows, so that its sums hold for those rows on this machine only.
    follows_rows = False

    @abstractmethod
    def __call__(self, X: Tensor, part: Part = WHOLE) -> Tensor:
        """Φ, in float64 or in the problem's dtype."""

    def prior(self, X: Tensor, part: Part = WHOLE, joint: bool = False) -> Tensor | None:
        """The prior's variances, or joint covariance, if the basis leaves some of it over."""
        return None


def check_memory(problem: Problem, size: int, option: str) -> None:
    devices.require_memory(32 * size * size, problem.X.device, f"{option}={size:,}", f"Lower {option}")


def sufficient_dtype(problem: Problem, size: int, noise_var: float) -> torch.dtype:
    """float64 for data with less noise than the rounding of float32 sums. It costs time, but hardly any memory."""
    if problem.dtype == torch.float64:
        return problem.dtype
    signal = max(float(problem.bound_kernel().diag(problem.X).mean()), problem.mean.variance)
    floor = rounding_floor(max(problem.rows**2 / size, problem.rows), problem.dtype) * signal
    return problem.dtype if noise_var > _CLEAR_OF_FLOOR * floor else torch.float64


@dataclass(frozen=True)
class Sums:
    """The lower triangle of [Φ H r]ᵀD⁻¹[Φ H r], and the three scalars Σ 1, Σ log D and Σ leftover / D."""

    gram: Tensor
    scalars: Tensor

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.gram + other.gram, self.scalars + other.scalars)

    def padded(self, size: int, wider: int) -> "Sums":
        """For a basis that has grown from ``size`` functions, by some that all but vanish at these rows."""
        if wider == size:
            return self
        places = torch.arange(len(self.gram), device=self.gram.device)
        places[size:] += wider - size
        gram = self.gram.new_zeros([len(places) + wider - size] * 2)
        gram[places[:, None], places] = self.gram
        return Sums(gram, self.scalars)

    def with_noise_times(self, factor: float) -> "Sums":
        count, log_noise, leftover = self.scalars
        return Sums(self.gram / factor, torch.stack([count, log_noise + count * math.log(factor), leftover / factor]))


class WeightSpread:
    """ΦA⁻¹Φᵀ or its diagonal, from A's factor."""

    def __init__(self, L: Tensor) -> None:
        self.L = L

    def __call__(self, Phi: Tensor, joint: bool = False) -> Tensor:
        return linalg.outer(torch.linalg.solve_triangular(self.L, Phi.mT, upper=False).mT, joint)


class BasisPlan(Plan):
    def __init__(self, problem: Problem, size: int) -> None:
        super().__init__(problem)
        # Sums over n rows round more coarsely than a covariance does.
        self.floor = rounding_floor(problem.rows**2 / size, problem.dtype) * problem.mean.variance
        self.chunk = linalg.chunk_rows(size, problem.X.device)
        self._last: tuple[list[float], Targets, Sums] | None = None
        self._features: tuple[list[float], list[tuple[Tensor, Tensor]]] | None = None

    @abstractmethod
    def basis(self, logs: Tensor) -> Basis: ...

    def tidy(self) -> None:
        self._last = self._features = None

    def finish(self, posterior: "BasisPosterior") -> Posterior:
        return posterior

    def weight_spread(self, L: Tensor) -> WeightSpread:
        """What predictions take for the weights' share of their uncertainty."""
        return WeightSpread(L)

    def floored(self, noise: Tensor) -> Tensor:
        return torch.hypot(noise, noise.new_tensor(self.floor))

    def features(self, basis: Basis, X: Tensor) -> tuple[Tensor, Tensor]:
        """Φ in the problem's dtype, and the variance that it leaves over in each row."""
        Phi, prior = basis(X).to(self.problem.dtype), basis.prior(X)
        return Phi, X.new_zeros(len(X)) if prior is None else prior - torch.linalg.vecdot(Phi, Phi)

    def own_features(self, basis: Basis, logs: Tensor, keep: bool = False) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The problem's rows by chunks. A Newton iteration comes back for the same ones many times."""
        X, key = self.problem.X, logs.tolist()
        spans = list(linalg.spans(len(X), self.chunk))
        chunks: Iterator | list = (self.features(basis, X[rows]) for rows in spans)
        if (known := self._features) and known[0] == key:
            chunks = known[1]
        elif keep and len(X) * basis.size <= _KEPT_NUMBERS:
            self._features = key, (chunks := list(chunks))
        return ((rows, Phi, leftover) for rows, (Phi, leftover) in zip(spans, chunks, strict=True))

    def total(self, size: int, chunks: Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]) -> Sums:
        """Add up chunks of X, y, noise, Φ and leftover variance."""
        mean, device = self.problem.mean, self.problem.X.device
        gram = torch.zeros(size + mean.size + 1, size + mean.size + 1, dtype=torch.float64, device=device)
        scalars = gram.new_zeros(3)
        for X, y, noise, Phi, leftover in chunks:
            noise = self.floored(noise)
            weight = noise.rsqrt()[:, None]
            Phi, C = Phi * weight.to(Phi.dtype), mean.columns(X, y) * weight
            linalg.add_lower_gram_(gram[:size, :size], Phi)
            gram[size:, :size] += C.mT.to(Phi.dtype) @ Phi
            gram[size:, size:] += C.mT @ C
            scalars += torch.stack([noise.new_tensor(len(X)), noise.log().sum(), (leftover / noise).sum()])
        return Sums(gram, scalars)

    def sums(self, basis: Basis, logs: Tensor, targets: Targets) -> Sums:
        X, stream, key = self.problem.X, self.problem.stream, logs.tolist()
        if (last := self._last) and last[0] == key and last[1].y is targets.y:
            # Only the shared noise has changed, which rescales the sums. No second pass is needed.
            before, after = (math.hypot(t.noise_var, self.floor) for t in (last[1], targets))
            return last[2].with_noise_times(after / before)
        if stream is None:
            noise = targets.noise
            own = self.own_features(basis, logs, keep=not self.problem.mean.flat)
            sums = self.total(
                basis.size, ((X[rows], targets.y[rows], noise[rows], Phi, left) for rows, Phi, left in own)
            )
        elif stream.total and not (stream.blocks or stream.shared):
            raise InputError("This needs all the rows again, and a model that streamed them does not keep them")
        else:
            chunks = stream.chunks(self.chunk)
            sums = self.total(
                basis.size, ((A, y, v + targets.noise_var, *self.features(basis, A)) for A, y, v in chunks)
            )
            sums = Sums(stream.total_of(sums.gram), stream.total_of(sums.scalars))
        # Σ log D shows whether every row, seen here or not, has the same noise.
        count, log_noise, _ = sums.scalars.tolist()
        uniform = abs(log_noise / count - math.log(math.hypot(targets.noise_var, self.floor))) < 1e-12
        self._last = (key, targets, sums) if uniform else None
        return sums

    @torch.no_grad()
    def evaluate(self, logs: Tensor, targets: Targets, need: Need) -> "BasisEvaluation":
        basis = self.basis(logs)
        return BasisEvaluation(BasisPosterior(self, logs, basis, targets, self.sums(basis, logs, targets)))

    def restore(self, logs: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> Posterior:
        if not state:
            return super().restore(logs, targets, state)
        basis = self.basis(logs)
        gram = logs.new_zeros([basis.size + self.problem.mean.size + 1] * 2)
        gram.masked_scatter_(torch.ones_like(gram, dtype=torch.bool).tril_(), state["gram"])
        return self.finish(BasisPosterior(self, logs, basis, targets, Sums(gram, state["scalars"])))


class BasisPosterior(Posterior):
    def __init__(self, plan: BasisPlan, logs: Tensor, basis: Basis, targets: Targets, sums: Sums) -> None:
        self.plan, self.problem, self.logs, self.basis = plan, plan.problem, logs, basis
        self.targets, self.sums, m = targets, sums, basis.size
        self.jitter = max(plan.floor - float(targets.noise.min()), 0.0)
        A = sums.gram[:m, :m].clone(memory_format=torch.contiguous_format)
        A.diagonal().add_(1)
        self.L = linalg.cholesky(A)
        self._weight_spread = plan.weight_spread(self.L)
        whitened = torch.linalg.solve_triangular(self.L, sums.gram[m:, :m].mT, upper=False)
        corner = sums.gram[m:, m:].tril()
        # With little noise the coefficients' precision is a small difference, which rounding must not make negative.
        corner.diagonal()[:-1] *= 1 + _ROUNDINGS * torch.finfo(self.problem.dtype).eps
        self.regression = Regression(self.problem.mean, corner + corner.tril(-1).mT - whitened.mT @ whitened)
        #: A⁻¹ΦᵀD⁻¹[H r]T, which is also Φᵀ[U α].
        self.solved = torch.linalg.solve_triangular(self.L.mT, whitened @ self.regression.transform, upper=True)
        count, log_noise, leftover = sums.scalars
        penalty = count * math.log(2 * math.pi) + log_noise + leftover
        self.value = self.regression.value - float(self.L.diagonal().log().sum() + 0.5 * penalty)

    def log_marginal_likelihood(self) -> float:
        return float(self.value)

    def misfit(self) -> float:
        """The factor on signal and noise together that the data would favour."""
        return float(self.regression.residual / max(self.sums.scalars[0].item() - self.problem.mean.size, 1))

    def nbytes(self) -> int:
        return 2 * self.L.nbytes

    def row_cost(self) -> int:
        return self.basis.size

    def moments(self, X: Tensor, spread: Spread, part: Part = WHOLE) -> Moments:
        Phi, H = self.basis(X, part).double(), part.basis(self.problem.mean, X)
        mean, root = self.regression.predict(H, Phi @ self.solved)
        if spread is Spread.NONE:
            return Moments(mean)
        joint = spread is Spread.COVARIANCE
        found = self._weight_spread(Phi, joint) + linalg.outer(root, joint)
        if (prior := self.basis.prior(X, part, joint)) is not None:
            found = found + (prior - linalg.outer(Phi, joint))
        return Moments(mean, found)

    def at_own_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance that the weights and coefficients give, and the leftover variance."""
        X, parts = self.problem.X, []
        for rows, Phi, leftover in self.plan.own_features(self.basis, self.logs):
            mean, root = self.regression.predict(self.problem.mean.basis(X[rows]), Phi.double() @ self.solved)
            parts.append((mean, WeightSpread(self.L)(Phi.double()) + linalg.outer(root), leftover))
        mean, variance, leftover = map(torch.cat, zip(*parts, strict=True))
        return mean, variance, leftover.clamp_min(0)

    def leave_one_out(self) -> Moments:
        mean, variance, leftover = self.at_own_rows()
        remaining = (1 - variance / self.plan.floored(self.targets.noise)).clamp_min(1e-12)
        return Moments(self.targets.y - (self.targets.y - mean) / remaining, variance / remaining + leftover)

    @torch.no_grad()
    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: Plan | None = None
    ) -> Posterior | None:
        if self.basis.follows_rows or problem.mean is not self.problem.mean:
            return None
        wider = copy.copy(plan or self.plan)
        assert isinstance(wider, BasisPlan)
        wider.problem = problem
        wider.tidy()
        basis, spans = wider.basis(self.logs) if plan else self.basis, linalg.spans(len(X), wider.chunk)
        chunks = ((X[rows], added.y[rows], added.noise[rows], *wider.features(basis, X[rows])) for rows in spans)
        new = wider.total(basis.size, chunks)
        # New rows that the basis explains far worse than the old, as past the end of a series, need a new one.
        count, _, leftover = self.sums.scalars.tolist()
        if plan is None and new.scalars[2] / len(X) > 0.01 + 3 * leftover / count:
            return None
        old = self.sums.padded(self.basis.size, basis.size)
        return wider.finish(BasisPosterior(wider, self.logs, basis, targets, old + new))

    def state(self) -> dict[str, Tensor]:
        if self.basis.follows_rows:
            return {}
        gram = self.sums.gram
        return {"gram": gram[torch.ones_like(gram, dtype=torch.bool).tril_()], "scalars": self.sums.scalars}


class BasisEvaluation(Linked):
    def __init__(self, fit: BasisPosterior) -> None:
        self.fit, self.plan = fit, fit.plan
        self._finish(fit.value)

    def posterior(self) -> Posterior:
        return self.plan.finish(self.fit)

    @functools.cached_property
    def _noise(self) -> Tensor:
        return self.plan.floored(self.fit.targets.noise)

    def _through_features(self, weights: Tensor) -> Tensor:
        own = self.plan.own_features(self.fit.basis, self.fit.logs)
        return torch.cat([Phi.double() @ weights for _, Phi, _ in own])

    def _onto_features(self, v: Tensor) -> Tensor:
        own = self.plan.own_features(self.fit.basis, self.fit.logs)
        return torch.stack([v[rows] @ Phi.double() for rows, Phi, _ in own]).sum(0)

    @functools.cached_property
    def _U(self) -> Tensor:
        """K⁻¹[H r]T, whose last column is α."""
        fit = self.fit
        columns = fit.problem.mean.columns(fit.problem.X, fit.targets.y)
        return (columns @ fit.regression.transform - self._through_features(fit.solved)) / self._noise[:, None]

    def solve(self, v: Tensor | None = None) -> Tensor:
        if v is None:
            return self._U[:, -1]
        weights = torch.cholesky_solve(self._onto_features(v / self._noise)[:, None], self.fit.L)[:, 0]
        return (v - self._through_features(weights)) / self._noise - self._U[:, :-1] @ (v @ self._U[:, :-1])

    def variances(self) -> Tensor:
        _, variance, leftover = self.fit.at_own_rows()
        return variance + leftover

    def leftover(self) -> Tensor:
        return torch.cat([left for _, _, left in self.plan.own_features(self.fit.basis, self.fit.logs)]).clamp_min(0)

    def derivatives(self, rough: bool = False, shift: Tensor | None = None) -> Derivatives:
        fit, plan, noise = self.fit, self.plan, self._noise
        X, transform = fit.problem.X, fit.regression.transform
        dtype, probes = fit.problem.dtype, random_signs(fit.problem, len(fit.L)) if rough else None
        if probes is None:
            inverse = linalg.invert_(fit.L.clone()).to(dtype)
        else:
            V = torch.linalg.solve_triangular(fit.L, probes.double(), upper=False, left=False).to(dtype)
        # Each pair (u, m) adds u mᵀ to the gradient in Φ. For the columns of U, m = Φᵀu.
        M = fit.solved
        if shift is not None:
            M = torch.column_stack([M[:, :-1], M[:, -1] + self._onto_features(shift), M[:, -1]])
        logs = fit.logs.detach().requires_grad_()
        with torch.enable_grad():
            basis = plan.basis(logs)
        total, by_noise = torch.zeros_like(logs), torch.empty_like(noise)
        for rows in linalg.spans(len(X), plan.chunk):
            with torch.enable_grad():
                Phi, prior = basis(X[rows]).to(dtype), basis.prior(X[rows])
            flat, precision = Phi.detach(), 1 / noise[rows, None]
            columns = fit.problem.mean.columns(X[rows], fit.targets.y[rows])
            U = (columns @ transform - flat @ fit.solved.to(flat.dtype)) * precision
            spread = flat @ inverse if probes is None else (flat @ V.mT) @ V
            explained = torch.linalg.vecdot(spread, flat).double()
            if prior is not None:
                explained += prior.detach() - torch.linalg.vecdot(flat, flat)
                spread -= flat
                total += linalg.pullback(prior, -0.5 * precision[:, 0], [logs])[0]
            by_noise[rows] = 0.5 * (U.square().sum(1) - (1 - explained * precision[:, 0]) * precision[:, 0])
            U = U if shift is None else torch.column_stack([U, shift[rows]])
            weights = spread.mul_(-precision.to(flat.dtype)).addmm_(U.to(flat.dtype), M.mT.to(flat.dtype))
            total += linalg.pullback(Phi, weights, [logs])[0]
        return Derivatives(total, by_noise * fit.targets.noise / noise, rough=probes is not None)
