"""The exact solver: one Cholesky factorisation, in one n×n buffer.

Nothing differentiates through the factorisation. With P the precision of y and α = Py, the gradient of
the log marginal likelihood is Σ W ∘ ∂K for W = (ααᵀ - P)/2, which is one backward pass for each tile of K.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.tangents import Linearization
from gpframe.solvers.base import (
    Derivatives,
    Linked,
    Moments,
    Need,
    Plan,
    Posterior,
    Problem,
    Solver,
    Spread,
    Stage,
    Targets,
    random_signs,
    rounding_floor,
)
from gpframe.solvers.parts import WHOLE, Part

# The buffer, the tiles and the panels together, in units of n² numbers.
_PEAK = 1.25
# Tiles are kept from the value for the derivatives while they hold no more numbers than this. Beyond it,
# the memory traffic costs more than building them again.
_KEPT_NUMBERS = 2**22


@dataclass(frozen=True, eq=False)
class Exact(Solver):
    """Exact inference, in O(n³) time and n² numbers of memory.

    Args:
        tuning_rows: Learn the hyperparameters from a random subset of this size. Predictions use all the rows.
    """

    name = "exact"
    quality = "exact"
    tuning_rows: int | None = None

    def __post_init__(self) -> None:
        if self.tuning_rows is not None:
            require_count(self.tuning_rows, "tuning_rows", 2)

    def stages(self, problem: Problem) -> list[Stage]:
        rows = self.tuning_rows or problem.rows
        return [Stage(Exact(), max(rows // 2, 2)), Stage(Exact(), rows)] if rows < problem.rows else []

    def check(self, problem: Problem) -> None:
        n = len(problem.X)
        way_out = "Use solver='auto', 'neighbors' or 'sparse'" + ", or halve it with dtype='float32'" * (
            problem.dtype == torch.float64
        )
        size = _PEAK * n * n * problem.dtype.itemsize
        devices.require_memory(size, problem.X.device, f"An exact fit of {n:,} rows", way_out)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        self.check(problem)
        return ExactPlan(problem)


class ExactPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # A used-up evaluation leaves its buffer here. Fresh pages can cost as much as the factorisation.
        self.spare: dict[str, Tensor] = {}
        self.matrices_per_tile = sum(1 for _ in problem.kernel.walk()) + problem.kernel.linearization_cost()

    @functools.cached_property
    def probes(self) -> Tensor | None:
        return random_signs(self.problem, len(self.problem.X))

    def tidy(self) -> None:
        self.spare.clear()

    def evaluate(self, logs: Tensor, targets: Targets, need: Need) -> "ExactEvaluation":
        return ExactEvaluation(self, logs, targets, need)


def noisy_covariance(problem: Problem, logs: Tensor, noise: Tensor) -> Tensor:
    K = problem.kernel.bind(logs).matrix(problem.X, problem.X)
    return K + torch.diag(torch.hypot(noise, rounding_floor(len(K), K.dtype) * K.diagonal()))


def log_density(problem: Problem, logs: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """The same value by ordinary autograd, for callers who need second derivatives."""
    return _Factors(problem, linalg.Triangle((linalg.cholesky(noisy_covariance(problem, logs, noise)),)), y).value


class _Factors:
    def __init__(self, problem: Problem, L: linalg.Triangle, y: Tensor) -> None:
        self.L, self.y = L, y
        self.whitened = L.solve(problem.mean.columns(problem.X, y))
        self.regression = problem.mean.regress(self.whitened.mT @ self.whitened)
        self.value = self.regression.value - L.half_log_det() - 0.5 * len(y) * math.log(2 * math.pi)

    @functools.cached_property
    def solved(self) -> Tensor:
        """K⁻¹[H r]."""
        with torch.inference_mode(False):
            return self.L.solve_transposed(self.whitened)

    @functools.cached_property
    def U(self) -> Tensor:
        """P is K⁻¹ less the outer products of all its columns but the last, which is α."""
        return self.solved @ self.regression.transform


class ExactEvaluation(Linked):
    def __init__(self, plan: ExactPlan, logs: Tensor, targets: Targets, need: Need) -> None:
        y, noise = targets.y, targets.noise
        self.plan, self.problem, self.need = plan, plan.problem, need
        X, n = self.problem.X, len(y)
        self.logs = logs.detach().requires_grad_()
        with torch.enable_grad():
            self.kernel = self.problem.kernel.bind(self.logs)
        self._kept: dict[tuple[int, int], Linearization] = {}
        keep = need is not Need.VALUE and n * n * plan.matrices_per_tile / 2 <= _KEPT_NUMBERS
        if (K := plan.spare.pop("buffer", None)) is None:
            K = X.new_empty(n, n, dtype=self.problem.dtype)
        for rows, columns in linalg.lower_tiles(n, X.device):
            if keep:
                tile = self._kept[rows.start, columns.start] = self._tile(rows, columns)
            with torch.no_grad():
                K[rows, columns] = tile.value if keep else self.kernel(X[rows], X[columns])
        # hypot is a smooth maximum: noise well above the floor is left as it is, to the last digit.
        self._share = rounding_floor(n, self.problem.dtype)
        self._noise, self._floor = noise, self._share * K.diagonal().double()
        self._total = torch.hypot(noise, self._floor)
        K.diagonal().add_(self._total)
        with torch.no_grad():
            self._factors = _Factors(self.problem, linalg.Triangle((linalg.cholesky(K),)), y)
        self._inverse: Tensor | None = None
        self._finish(self._factors.value)

    @torch.enable_grad()
    def _tile(self, rows: slice, columns: slice) -> Linearization:
        X1, X2 = self.problem.X[rows], self.problem.X[columns]
        if self.need is Need.CURVATURE and len(self.logs):
            return self.kernel.linearize(self.kernel.select(X1), self.kernel.select(X2))
        return Linearization(self.kernel(X1, X2), [])

    def posterior(self) -> Posterior:
        assert self._inverse is None, "the factor has been overwritten"
        kernel, jitter = (
            self.problem.kernel.bind(self.logs.detach()),
            float((self._total - self._noise).max()),
        )
        return ExactPosterior(self.problem, kernel, self._factors, self._total, jitter)

    def _invert(self) -> Tensor:
        if self._inverse is None:
            _ = self._factors.U  # While there is still a factor to solve with.
            self._inverse = linalg.invert_(self._factors.L.bands[0])
        return self._inverse

    def solve(self, v: Tensor | None = None) -> Tensor:
        L, U = self._factors.L, self._factors.U
        if v is None:
            return U[:, -1]
        whole = L.solve_transposed(L.solve(v[:, None]))[:, 0] if self._inverse is None else self._inverse @ v
        return whole - U[:, :-1] @ (v @ U[:, :-1])

    def variances(self) -> Tensor:
        precision = self._invert().diagonal() - linalg.outer(self._factors.U[:, :-1])
        return self._total * (1 - self._total * precision)

    def derivatives(self, rough: bool = False, shift: Tensor | None = None) -> Derivatives:
        X, n = self.problem.X, len(self._noise)
        L, U = self._factors.L.bands[0], self._factors.U
        alpha, left = U[:, -1:], U.to(L.dtype)
        probes = self.plan.probes if rough and self._inverse is None else None
        if probes is None:
            inverse, right = self._invert(), left
            twice_diagonal = U.square().sum(1) - inverse.diagonal()
        else:
            # For random signs ε and v = L⁻ᵀε, the mean of vvᵀ is K⁻¹: O(n²) a probe, against the inverse's O(n³).
            V = torch.linalg.solve_triangular(L, probes, upper=False, left=False).mT
            left, right = torch.cat([left, V], 1), torch.cat([left, -V], 1)
            twice_diagonal = torch.linalg.vecdot(left, right).double()
        if shift is not None:
            left, right = torch.column_stack([left, shift, alpha]), torch.column_stack([right, alpha, shift])
        del self._factors, self._inverse
        # The floor moves with K's diagonal, which therefore weighs a little more.
        extra = twice_diagonal * self._share * self._floor / self._total

        wanted = [self.logs, X] if X.requires_grad else [self.logs]
        totals = [torch.zeros_like(t) for t in wanted]
        moved = alpha.new_zeros(n, len(self.logs) + 1)
        for rows, columns in linalg.lower_tiles(n, X.device):
            tile = self._kept.pop((rows.start, columns.start), None) or self._tile(rows, columns)
            # This is 2W, since a tile below the diagonal stands for its mirror image too.
            W = left[rows] @ right[columns].mT
            W = (W.sub_(inverse[rows, columns]) if probes is None else W).double()
            mirrored = min(columns.stop, rows.start) - columns.start
            if columns.stop == rows.stop:
                W[:, mirrored:].mul_(0.5).diagonal().add_(extra[rows], alpha=0.5)
            totals = [a + b for a, b in zip(totals, linalg.pullback(tile.value, W, wanted), strict=True)]
            if tile.tangents:
                moved[rows, :-1] += torch.cat([t.apply(alpha[columns]) for t in tile.tangents], 1)
            if tile.tangents and mirrored:
                back = torch.cat([t.transposed(mirrored).apply(alpha[rows]) for t in tile.tangents], 1)
                moved[columns][:mirrored, :-1] += back

        felt = self._noise / self._total
        information = None
        if self.need is Need.CURVATURE:
            # The average information, ½ (∂ᵢK α)ᵀ P (∂ⱼK α), costs only O(n²) a parameter.
            moved[:, -1] = alpha[:, 0] * felt
            if probes is None:
                whole = (moved.mT.to(L.dtype) @ inverse).double() @ moved
            else:
                whitened = torch.linalg.solve_triangular(L, moved.to(L.dtype), upper=False).double()
                whole = whitened.mT @ whitened
            absorbed = U[:, :-1].mT @ moved
            information = 0.5 * (whole - absorbed.mT @ absorbed)
        self.plan.spare["buffer"] = L
        by_X = totals[1] if X.requires_grad else None
        return Derivatives(totals[0], 0.5 * twice_diagonal * felt, information, probes is not None, -alpha[:, 0], by_X)


@dataclass(frozen=True)
class ExactPosterior(Posterior):
    problem: Problem
    kernel: Kernel
    factors: _Factors
    noise: Tensor
    jitter: float

    def log_marginal_likelihood(self) -> float:
        return float(self.factors.value)

    def nbytes(self) -> int:
        return sum(band.nbytes for band in self.factors.L.bands)

    def row_cost(self) -> int:
        return len(self.problem.X)

    def moments(self, X: Tensor, spread: Spread, part: Part = WHOLE) -> Moments:
        problem, factors = self.problem, self.factors
        cross, basis = part.cross(self.kernel, X, problem.X, self.kernel), part.basis(problem.mean, X)
        mean, root = factors.regression.correction(basis, cross @ factors.solved)
        mean = mean + basis @ problem.mean.coefficients
        if spread is Spread.NONE:
            return Moments(mean)
        joint = spread is Spread.COVARIANCE
        prior = self.kernel.matrix(X, X) if joint else part.variance(self.kernel, X)
        return Moments(mean, prior - linalg.outer(factors.L.solve(cross.mT).mT, joint) + linalg.outer(root, joint))

    def leave_one_out(self) -> Moments:
        U = self.factors.U
        devices.require_memory(_PEAK * self.nbytes(), U.device, "Leaving each row out", "Use solver='neighbors'")
        precision = linalg.invert_(self.factors.L.dense()).diagonal() - linalg.outer(U[:, :-1])
        return Moments(self.factors.y - U[:, -1] / precision, 1 / precision - self.noise)

    @torch.no_grad()
    def extended(self, problem: Problem, targets: Targets, X: Tensor, added: Targets) -> Posterior:
        Exact().check(replace(problem, X=X))
        below = self.factors.L.solve(self.kernel.matrix(X, self.problem.X).mT).mT
        corner = self.kernel.matrix(X, X)
        noise = torch.hypot(added.noise, rounding_floor(len(problem.X), problem.dtype) * corner.diagonal())
        corner = linalg.cholesky(torch.addmm(corner + torch.diag(noise), below, below.mT, alpha=-1))
        L = self.factors.L.with_band(torch.cat([below, corner], 1).to(problem.dtype))
        return replace(
            self,
            problem=problem,
            factors=_Factors(problem, L, targets.y),
            noise=torch.cat([self.noise, noise]),
        )
