"""Regression on m basis functions, which the features and sparse solvers share.

f(x) = φ(x)ᵀw with w ~ N(0, I), so K is ΦΦᵀ. With D the noise, one pass over the rows gives the sums
[Φ H r]ᵀD⁻¹[Φ H r], and everything else follows from the m×m matrix A = I + ΦᵀD⁻¹Φ. A basis may leave
some of the prior variance unexplained. Titsias' bound has a penalty for that, and predictions add it back.
"""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.errors import FactorizationError, InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import roughly
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import (
    Gradient,
    Need,
    Plan,
    Posterior,
    Problem,
    Targets,
    Uncertainty,
)
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.numerics import random_signs, rounding_floor
from gpframe.solvers.single import row_products
from gpframe.solvers.tuning import Calibration
from gpframe.solvers.weight_variance import WeightVariance

#: On a sample of rows a basis's likelihood is rippled, and its optimum is this many nats off anyway.
TUNING_TOLERANCE = 3.0
# Features are kept between passes while they hold no more numbers than this, which is 512 MiB.
_KEPT_NUMBERS = 2**26
# The sums are right to about this many units in the last place, so a precision is raised by as much,
# and by this factor more each time that it is still negative.
_ROUNDINGS = 16
# The rounding of float32 sums was checked against their noise, with a margin that allows this factor on it.
_LOWEST_RESCALING = 0.05
# Where A's trace exceeds this, random probes mislead a climb. In float32 the full product takes only twice as long.
_STIFF_TRACE = 1e8
# Noise of this many times the rounding floor is raised by only 5% when the floor is added.
_CLEAR_OF_FLOOR = 3


class Basis(ABC):
    """Basis functions at one setting of the hyperparameters, differentiable in them."""

    size: int
    #: Whether it is built from the rows, so that its sums hold for those rows on this machine only.
    follows_rows = False

    @abstractmethod
    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        """Φ, in float64 or in the problem's dtype."""

    def prior(self, X: Tensor, part: Contribution = WHOLE, joint: bool = False) -> Tensor | None:
        """The prior's variances, or joint covariance, if the basis leaves some of it unexplained."""
        return None

    def rounded(self) -> "Basis":
        """The same functions, computed in float32 wherever that is quicker."""
        return self

    def times(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from X to Φ @ weights, in the weights' dtype. It may be quicker than forming Φ."""
        return lambda X: self(X).to(weights.dtype) @ weights


def check_memory(problem: Problem, size: int, option: str) -> None:
    devices.require_memory(32 * size * size, problem.X.device, f"{option}={size:,}", f"Lower {option}")


def signal_variance(problem: Problem) -> float:
    """The size of the numbers that are rounded: the kernel's average variance, or y's if that is larger."""
    return max(float(roughly(problem.bound_kernel()).diag(problem.X).mean()), problem.mean.variance)


def sufficient_dtype(problem: Problem, size: int, noise_var: float) -> torch.dtype:
    """float64 for data with less noise than the rounding of float32 sums. It costs time, but hardly any memory."""
    if problem.dtype == torch.float64:
        return problem.dtype
    floor = rounding_floor(max(problem.rows**2 / size, problem.rows), problem.dtype) * signal_variance(problem)
    return problem.dtype if noise_var > _CLEAR_OF_FLOOR * floor else torch.float64


@dataclass(frozen=True)
class Sums:
    """The lower triangle of [Φ H r]ᵀD⁻¹[Φ H r], and the three scalars Σ 1, Σ log D and Σ unexplained / D."""

    gram: Tensor
    scalars: Tensor
    #: Whether they were taken in float32, with a check of their rounding.
    single: bool = False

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
        count, log_noise, unexplained = self.scalars
        scalars = torch.stack([count, log_noise + count * math.log(factor), unexplained / factor])
        return replace(self, gram=self.gram / factor, scalars=scalars)


class BasisPlan(Plan):
    keeps_mean = True  # The sums hold the mean function's columns.

    def __init__(self, problem: Problem, size: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(problem)
        self.dtype = dtype or problem.dtype
        # Sums over n rows round more coarsely than a covariance does.
        self.floor = rounding_floor(problem.rows**2 / size, self.dtype) * problem.mean.variance
        self.chunk = linalg.chunk_rows(size, problem.X.device)
        self._last: tuple[list[float], Targets, Sums] | None = None
        self._basis: tuple[list[float], Basis] | None = None
        self._features: tuple[list[float], list[tuple[Tensor, Tensor]]] | None = None

    @abstractmethod
    def basis(self, kernel: Kernel) -> Basis: ...

    def clear_cache(self) -> None:
        self._last = self._features = self._basis = None

    def finish(self, posterior: "BasisPosterior") -> Posterior:
        return posterior

    def weight_variance(self, L: Tensor) -> WeightVariance:
        """What predictions take for the weights' share of their uncertainty."""
        return WeightVariance(L)

    def floored(self, noise: Tensor) -> Tensor:
        return torch.hypot(noise, noise.new_tensor(self.floor))

    def features(self, basis: Basis, X: Tensor) -> tuple[Tensor, Tensor]:
        """Φ in the plan's dtype, and the variance that it leaves unexplained in each row."""
        Phi, prior = basis(X).to(self.dtype), basis.prior(X)
        return Phi, X.new_zeros(len(X)) if prior is None else prior - torch.linalg.vecdot(Phi, Phi)

    def own_features(self, basis: Basis, params: Tensor, keep: bool = False) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The problem's rows by chunks. A Newton iteration comes back for the same ones many times."""
        X, key = self.problem.X, params.tolist()
        spans = list(linalg.spans(len(X), self.chunk))
        chunks: Iterator | list = (self.features(basis, X[rows]) for rows in spans)
        if (known := self._features) and known[0] == key:
            chunks = known[1]
        elif keep and len(X) * basis.size <= _KEPT_NUMBERS:
            self._features = key, (chunks := list(chunks))
        return ((rows, Phi, unexplained) for rows, (Phi, unexplained) in zip(spans, chunks, strict=True))

    def total(self, size: int, chunks: Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]) -> Sums:
        """Add up chunks of X, y, noise, Φ and unexplained variance."""
        mean, device = self.problem.mean, self.problem.X.device
        gram = torch.zeros(size + mean.size + 1, size + mean.size + 1, dtype=torch.float64, device=device)
        scalars = gram.new_zeros(3)
        for X, y, noise, Phi, unexplained in chunks:
            noise = self.floored(noise)
            weight = noise.rsqrt()[:, None]
            Phi, C = Phi * weight.to(Phi.dtype), mean.columns(X, y) * weight
            linalg.add_lower_gram_(gram[:size, :size], Phi)
            gram[size:, :size] += C.mT.to(Phi.dtype) @ Phi
            gram[size:, size:] += C.mT @ C
            scalars += torch.stack([noise.new_tensor(len(X)), noise.log().sum(), (unexplained / noise).sum()])
        return Sums(gram, scalars)

    def own_sums(self, basis: Basis, params: Tensor, targets: Targets) -> Sums:
        """The sums over rows that are in memory."""
        X, noise = self.problem.X, targets.noise
        own = self.own_features(basis, params, keep=self.problem.latent or basis.follows_rows)
        return self.total(basis.size, ((X[rows], targets.y[rows], noise[rows], Phi, left) for rows, Phi, left in own))

    def sums(self, basis: Basis, params: Tensor, targets: Targets) -> Sums:
        stream, key = self.problem.stream, params.tolist()
        if (last := self._last) and last[0] == key and last[1].y is targets.y and not targets.known.any():
            # Only the shared noise has changed, which rescales the sums. No second pass is needed.
            before, after = (math.hypot(t.noise_var, self.floor) for t in (last[1], targets))
            if not last[2].single or after > _LOWEST_RESCALING * before:
                return last[2].with_noise_times(after / before)
        if stream is None:
            sums = self.own_sums(basis, params, targets)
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
        # Sums that are not saved are added up again on loading, and rescaled ones would differ in their last digits.
        self._last = (key, targets, sums) if uniform and not basis.follows_rows else None
        return sums

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "BasisEvaluation":
        shared = float(noise.min())
        return self.evaluate_stream(kernel, Targets(y, noise - shared, shared))

    @torch.no_grad()
    def evaluate_stream(self, kernel: Kernel, sample: Targets) -> "BasisEvaluation":
        params = kernel.bound_params()
        if not (known := self._basis) or known[0] != params.tolist():  # Often only the noise has changed.
            known = self._basis = params.tolist(), self.basis(kernel)
        basis = known[1]
        return BasisEvaluation(kernel, BasisPosterior(self, params, basis, sample, self.sums(basis, params, sample)))

    def calibration(self, params: Tensor, targets: Targets, tuned_here: bool) -> Calibration | None:
        """A basis's own error counts as noise, and differs between the basis that was tuned and this one.

        MacKay's update sets the noise to the residual sum of squares over the residual degrees of freedom. The
        sums only rescale with the noise, so conditioning needs no second pass over the rows.
        """
        if tuned_here:
            return None
        kernel, factor, step = self.problem.kernel.bind(params), 1.0, math.inf
        while step > 2:  # Far too little noise overfits the weights, so a large rise is only a first step.
            fit = self.evaluate_stream(kernel, replace(targets, noise_var=factor * targets.noise_var)).fit
            count, _, unexplained = fit.sums.scalars.tolist()
            squares = float(fit.regression.residual) - float(fit.solved[:, -1].square().sum()) + unexplained
            step = squares / max(count - self.problem.mean.size - fit.effective_dof(), 1)
            factor *= step
        return Calibration(factor)

    def restore(self, params: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> Posterior:
        if not state:
            return super().restore(params, targets, state)
        basis = self.basis(self.problem.kernel.bind(params))
        gram = params.new_zeros([basis.size + self.problem.mean.size + 1] * 2)
        gram.masked_scatter_(torch.ones_like(gram, dtype=torch.bool).tril_(), state["gram"])
        return self.finish(BasisPosterior(self, params, basis, targets, Sums(gram, state["scalars"])))


def _regression(plan: BasisPlan, corner: Tensor, explained: Tensor) -> Regression:
    """With little noise the coefficients' precision is a small difference, which rounding must not make negative."""
    share = torch.finfo(plan.dtype).eps
    while True:
        raised, share = corner + corner.tril(-1).mT, _ROUNDINGS * share
        raised.diagonal()[:-1] *= 1 + share
        try:
            return Regression(plan.problem.mean, raised - explained)
        except FactorizationError:
            if share > torch.finfo(torch.float32).eps:
                raise


class BasisPosterior(Posterior):
    def __init__(self, plan: BasisPlan, params: Tensor, basis: Basis, targets: Targets, sums: Sums) -> None:
        self.plan, self.problem, self.params, self.basis = plan, plan.problem, params, basis
        self.targets, self.sums, m = targets, sums, basis.size
        self.jitter = max(plan.floor - float(targets.noise.min()), 0.0)
        A = sums.gram[:m, :m].clone(memory_format=torch.contiguous_format)
        A.diagonal().add_(1)
        self.L = linalg.cholesky(A)
        self._weight_variance = plan.weight_variance(self.L)
        whitened = torch.linalg.solve_triangular(self.L, sums.gram[m:, :m].mT, upper=False)
        self.regression = _regression(plan, sums.gram[m:, m:].tril(), whitened.mT @ whitened)
        #: A⁻¹ΦᵀD⁻¹[H r]T, which is also Φᵀ[U α].
        self.solved = torch.linalg.solve_triangular(self.L.mT, whitened @ self.regression.transform, upper=True)
        count, log_noise, unexplained = sums.scalars
        penalty = count * math.log(2 * math.pi) + log_noise + unexplained
        self.value = self.regression.value - float(self.L.diagonal().log().sum() + 0.5 * penalty)

    def log_marginal_likelihood(self) -> float:
        return float(self.value)

    def effective_dof(self) -> float:
        """How many of the weights the data has determined: m - tr A⁻¹."""
        return len(self.L) - float(linalg.inverse_diagonal(self.L).sum())

    def misfit(self) -> float:
        """The factor on signal and noise together that the data would favour."""
        return float(self.regression.residual / max(self.sums.scalars[0].item() - self.problem.mean.size, 1))

    def nbytes(self) -> int:
        return 2 * self.L.nbytes

    def row_cost(self) -> int:
        return self.basis.size

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        Phi, spread = self.basis(X, part).double(), None
        if uncertainty is not Uncertainty.NONE:
            spread = self._weight_variance(Phi, joint := uncertainty is Uncertainty.COVARIANCE)
            if (prior := self.basis.prior(X, part, joint)) is not None:
                spread = spread + (prior - linalg.outer(Phi, joint))
        return self.with_mean(X, part, Phi @ self.solved, spread)

    def at_own_rows(self, only: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance that the weights and coefficients give, and the unexplained variance."""
        X, plan, parts = self.problem.X, self.plan, []
        chunks: Iterator[tuple[Any, Tensor, Tensor]] = (
            plan.own_features(self.basis, self.params)
            if only is None
            else ((rows, *plan.features(self.basis, X[rows])) for rows in only.split(plan.chunk))
        )
        for rows, Phi, unexplained in chunks:
            mean, root = self.regression.predict(self.problem.mean.basis(X[rows]), Phi.double() @ self.solved)
            parts.append((mean, WeightVariance(self.L)(Phi.double()) + linalg.outer(root), unexplained))
        mean, variance, unexplained = map(torch.cat, zip(*parts, strict=True))
        return mean, variance, unexplained.clamp_min(0)

    def leave_one_out(self) -> Moments:
        return self._without(slice(None), *self.at_own_rows())

    def held_out(self, rows: Tensor) -> Moments:
        return self._without(rows, *self.at_own_rows(rows))

    def _without(self, rows: slice | Tensor, mean: Tensor, variance: Tensor, unexplained: Tensor) -> Moments:
        y, noise = self.targets.y[rows], self.plan.floored(self.targets.noise)[rows]
        remaining = (1 - variance / noise).clamp_min(1e-12)
        return Moments(y - (y - mean) / remaining, variance / remaining + unexplained)

    @torch.no_grad()
    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: Plan | None = None
    ) -> Posterior | None:
        if self.basis.follows_rows or problem.mean is not self.problem.mean:
            return None
        wider = copy.copy(plan or self.plan)
        assert isinstance(wider, BasisPlan)
        wider.problem = problem
        wider.clear_cache()
        basis = wider.basis(problem.kernel.bind(self.params)) if plan else self.basis
        spans = linalg.spans(len(X), wider.chunk)
        chunks = ((X[rows], added.y[rows], added.noise[rows], *wider.features(basis, X[rows])) for rows in spans)
        new = wider.total(basis.size, chunks)
        # New rows that the basis explains far worse than the old, as past the end of a series, need a new one.
        count, _, unexplained = self.sums.scalars.tolist()
        if plan is None and new.scalars[2] / len(X) > 0.01 + 3 * unexplained / count:
            return None
        old = self.sums.padded(self.basis.size, basis.size)
        return wider.finish(BasisPosterior(wider, self.params, basis, targets, old + new))

    def state(self) -> dict[str, Tensor]:
        if self.basis.follows_rows:
            return {}
        gram = self.sums.gram
        return {"gram": gram[torch.ones_like(gram, dtype=torch.bool).tril_()], "scalars": self.sums.scalars}


class BasisEvaluation(Factorization):
    plan: BasisPlan

    def __init__(self, kernel: Kernel, fit: BasisPosterior) -> None:
        super().__init__(fit.plan, kernel, fit.targets.y, fit.targets.noise)
        self.fit, self.value, self.regression = fit, float(fit.value), fit.regression

    def posterior(self) -> Posterior:
        return self.plan.finish(self.fit)

    @functools.cached_property
    def _noise(self) -> Tensor:
        return self.plan.floored(self.noise)

    def _through_features(self, weights: Tensor) -> Tensor:
        own = self.plan.own_features(self.fit.basis, self.fit.params)
        return torch.cat([Phi.double() @ weights for _, Phi, _ in own])

    def _onto_features(self, B: Tensor) -> Tensor:
        own = self.plan.own_features(self.fit.basis, self.fit.params)
        return torch.stack([Phi.double().mT @ B[rows] for rows, Phi, _ in own]).sum(0)

    @functools.cached_property
    def U(self) -> Tensor:
        fit = self.fit
        columns = fit.problem.mean.columns(fit.problem.X, fit.targets.y)
        return (columns @ fit.regression.transform - self._through_features(fit.solved)) / self._noise[:, None]

    def solve(self, B: Tensor) -> Tensor:
        weights = torch.cholesky_solve(self._onto_features(B / self._noise[:, None]), self.fit.L)
        return (B - self._through_features(weights)) / self._noise[:, None]

    def variances(self) -> Tensor:
        _, variance, unexplained = self.fit.at_own_rows()
        return variance + unexplained

    def unexplained(self) -> Tensor:
        return torch.cat([left for _, _, left in self.plan.own_features(self.fit.basis, self.fit.params)]).clamp_min(0)

    def rough_gradient(self) -> Gradient:
        return self.gradient(rough=True)

    def shifted_gradient(self, shift: Tensor) -> Gradient:
        return self.gradient(shift=shift)

    def gradient(self, rough: bool = False, shift: Tensor | None = None) -> Gradient:
        fit, plan, noise = self.fit, self.plan, self._noise
        X, transform = fit.problem.X, fit.regression.transform
        dtype = torch.float32 if fit.sums.single else plan.dtype
        stiff = fit.sums.single and fit.sums.gram.diagonal()[: len(fit.L)].sum() > _STIFF_TRACE
        probes = random_signs(fit.problem, len(fit.L)) if rough and not stiff else None
        if probes is None:
            inverse = linalg.invert_(fit.L.clone()).to(dtype)
        else:
            V = torch.linalg.solve_triangular(fit.L, probes.double(), upper=False, left=False).to(dtype)
        # Each pair (u, m) adds u mᵀ to the gradient in Φ. For the columns of U, m = Φᵀu.
        M = fit.solved
        if shift is not None:
            M = torch.column_stack([M[:, :-1], M[:, -1] + self._onto_features(shift), M[:, -1]])
        params = fit.params.detach().requires_grad_()
        with torch.enable_grad():
            basis = plan.basis(self.kernel.bind(params))
            basis = basis.rounded() if fit.sums.single else basis
        total, by_noise, all_U = torch.zeros_like(params), torch.empty_like(noise), X.new_empty(len(X), len(transform))
        for rows in linalg.spans(len(X), plan.chunk):
            with torch.enable_grad():
                Phi, prior = basis(X[rows]).to(dtype), basis.prior(X[rows])
            flat, precision = Phi.detach(), 1 / noise[rows, None]
            columns = fit.problem.mean.columns(X[rows], fit.targets.y[rows])
            all_U[rows] = U = (columns @ transform - flat.double() @ fit.solved) * precision
            spread = row_products(flat, inverse) if probes is None else (flat @ V.mT) @ V
            explained = torch.linalg.vecdot(spread, flat).double()
            if prior is not None:
                explained += prior.detach() - torch.linalg.vecdot(flat, flat)
                spread -= flat
                total += linalg.pullback(prior, -0.5 * precision[:, 0], [params])[0]
            by_noise[rows] = 0.5 * (U.square().sum(1) - (1 - explained * precision[:, 0]) * precision[:, 0])
            U = U if shift is None else torch.column_stack([U, shift[rows]])
            weights = spread.mul_(-precision.to(flat.dtype)).addmm_(U.to(flat.dtype), M.mT.to(flat.dtype))
            total += linalg.pullback(Phi, weights, [params])[0]
        return Gradient(total, by_noise * self.noise / noise, all_U, rough=probes is not None)
