"""The exact solver: one Cholesky factorisation, in one n×n buffer.

Nothing differentiates through the factorisation. With P the precision of y and α = Py, the gradient of
the log marginal likelihood is Σ W ∘ ∂K for W = (ααᵀ - P)/2, which is one backward pass for each tile of K.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.errors import FactorizationError
from gpframe.kernels.base import Kernel
from gpframe.solvers.base import Derivatives, Evaluation, Moments, Plan, Posterior, Problem, Solver, Spread

# The buffer, the tiles and the panels together, in units of n² numbers.
_PEAK = 1.25
# Up to this many rows, each tile's graph is kept from the value for the gradient and not rebuilt.
_KEEP_GRAPHS = 768


@dataclass(frozen=True, eq=False)
class Exact(Solver):
    """Exact inference, in O(n³) time and n² numbers of memory."""

    name = "exact"
    quality = "exact"

    def prepare(self, problem: Problem) -> Plan:
        n = len(problem.X)
        devices.require_memory(
            _PEAK * n * n * problem.dtype.itemsize,
            problem.X.device,
            f"An exact fit of {n:,} rows",
            "Fit a subset of the rows"
            + (", or halve it with dtype='float32'" * (problem.dtype.itemsize == 8)),
        )
        return ExactPlan(problem)


class ExactPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # A used-up evaluation leaves its buffer here. Fresh pages can cost as much as the factorisation.
        self._spare: dict[str, Tensor] = {}

    def evaluate(self, logs: Tensor, y: Tensor, noise: Tensor) -> Evaluation:
        return ExactEvaluation(self.problem, self._spare, logs, y, noise)


def rounding_floor(n: int, dtype: torch.dtype) -> float:
    """The share of the prior variance below which noise is lost in the rounding of n rows.

    float64 can afford a wide margin, which keeps the likelihood of noise-free data smooth.
    """
    return (1000 if dtype == torch.float64 else 4) * torch.finfo(dtype).eps * math.sqrt(n)


def log_density(problem: Problem, K: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """The same value by ordinary autograd, for callers who need second derivatives."""
    floor = rounding_floor(len(y), K.dtype) * K.diagonal()
    return _Factors(problem, linalg.cholesky(K + torch.diag(torch.hypot(noise, floor))), y).value


class _Factors:
    def __init__(self, problem: Problem, L: Tensor, y: Tensor) -> None:
        self.L = L
        columns = problem.mean.columns(problem.X, y).to(L.dtype)
        self.whitened = torch.linalg.solve_triangular(L, columns, upper=False).double()
        self.regression = problem.mean.regress(self.whitened.mT @ self.whitened)
        half_log_det = L.diagonal().double().log().sum()
        self.value = self.regression.value - half_log_det - 0.5 * len(y) * math.log(2 * math.pi)

    @functools.cached_property
    def solved(self) -> Tensor:
        """K⁻¹[H r]."""
        return torch.linalg.solve_triangular(self.L.mT, self.whitened.to(self.L.dtype), upper=True).double()


class ExactEvaluation(Evaluation):
    def __init__(
        self, problem: Problem, spare: dict[str, Tensor], logs: Tensor, y: Tensor, noise: Tensor
    ) -> None:
        X, n = problem.X, len(y)
        self.problem, self.logs, self._spare = problem, logs, spare
        self.kernel = problem.kernel.bind(logs)
        self._graphs = {}
        if (K := spare.pop("buffer", None)) is None:
            K = X.new_empty(n, n, dtype=problem.dtype)
        for rows, columns in linalg.lower_tiles(n, X.device):
            with torch.set_grad_enabled(logs.requires_grad and n <= _KEEP_GRAPHS):
                tile = self.kernel(X[rows], X[columns])
            K[rows, columns] = tile.detach()
            if tile.requires_grad:
                self._graphs[rows.start, columns.start] = tile
        # hypot is a smooth maximum: noise well above the floor is left as it is, to the last digit.
        self._share = rounding_floor(n, problem.dtype)
        self._noise, self._floor = noise, self._share * K.diagonal().double()
        self._total = torch.hypot(noise, self._floor)
        K.diagonal().add_(self._total)
        self._factors = _Factors(problem, linalg.cholesky(K), y)
        self.value = float(self._factors.value)
        if not math.isfinite(self.value):
            raise FactorizationError("The log marginal likelihood is not finite at these hyperparameters")

    def posterior(self) -> Posterior:
        jitter = float((self._total - self._noise).max())
        return ExactPosterior(
            self.problem, self.problem.kernel.bind(self.logs.detach()), self._factors, jitter
        )

    @torch.enable_grad()
    def derivatives(self, curvature: bool = False) -> Derivatives:
        X, factors = self.problem.X, self._factors
        U = factors.solved @ factors.regression.transform
        alpha, rounded = U[:, -1:], U.to(factors.L.dtype)
        inverse = linalg.invert_(factors.L)
        del self._factors
        twice_diagonal = U.square().sum(1) - inverse.diagonal()
        # The floor moves with K's diagonal, which therefore weighs a little more.
        extra = twice_diagonal * self._share * self._floor / self._total

        logs = self.logs if self.logs.requires_grad else self.logs.detach().requires_grad_()
        kernel = self.kernel if logs is self.logs else self.problem.kernel.bind(logs)
        wanted = [logs, X] if X.requires_grad else [logs]
        totals = [torch.zeros_like(t) for t in wanted]
        moved = alpha.new_zeros(len(X), len(logs) + 1)
        for rows, columns in linalg.lower_tiles(len(X), X.device):
            # A tile below the diagonal stands for its mirror image too, and so counts twice.
            W = torch.addmm(inverse[rows, columns], rounded[rows], rounded[columns].mT, beta=-1).double()
            mirrored = min(columns.stop, rows.start) - columns.start
            if columns.stop == rows.stop:
                W[:, mirrored:].diagonal().add_(extra[rows])
                W[:, mirrored:].mul_(0.5)
            tile = self._graphs.pop((rows.start, columns.start), None)
            if curvature and len(logs):
                linear = kernel.linearize(kernel.select(X[rows]), kernel.select(X[columns]))
                tile = linear.value
                moved[rows, :-1] += torch.cat([t.apply(alpha[columns]) for t in linear.tangents], 1)
                if mirrored:
                    back = torch.cat([t.transposed().apply(alpha[rows]) for t in linear.tangents], 1)
                    moved[columns][:mirrored, :-1] += back[:mirrored]
            elif tile is None:
                tile = kernel(X[rows], X[columns])
            totals = [a + b for a, b in zip(totals, linalg.pullback(tile, W, wanted), strict=True)]

        felt = self._noise / self._total
        information = None
        if curvature:
            # The average information, ½ (∂ᵢK α)ᵀ P (∂ⱼK α), costs only O(n²) a parameter.
            moved[:, -1] = alpha[:, 0] * felt
            absorbed = U[:, :-1].mT @ moved
            information = 0.5 * (
                (moved.mT.to(inverse.dtype) @ inverse).double() @ moved - absorbed.mT @ absorbed
            )
        self._spare["buffer"] = inverse
        by_X = totals[1] if X.requires_grad else None
        return Derivatives(totals[0], 0.5 * twice_diagonal * felt, -alpha[:, 0], by_X, information)


class ExactPosterior(Posterior):
    def __init__(self, problem: Problem, kernel: Kernel, factors: _Factors, jitter: float) -> None:
        self.problem, self.kernel, self.factors, self.jitter = problem, kernel, factors, jitter

    def row_cost(self) -> int:
        return len(self.problem.X)

    def moments(self, X: Tensor, spread: Spread) -> Moments:
        problem, factors = self.problem, self.factors
        cross = self.kernel.matrix(X, problem.X)
        basis = problem.mean.basis(X)
        mean, root = factors.regression.correction(basis, cross @ factors.solved)
        mean = mean + basis @ problem.mean.coefficients
        if spread is Spread.NONE:
            return Moments(mean)
        V = torch.linalg.solve_triangular(factors.L, cross.to(problem.dtype).mT, upper=False).mT.double()
        if spread is Spread.COVARIANCE:
            return Moments(mean, self.kernel.matrix(X, X) - V @ V.mT + root @ root.mT)
        return Moments(mean, self.kernel.diag(X) - torch.linalg.vecdot(V, V) + root.square().sum(1))
