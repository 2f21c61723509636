"""Titsias' collapsed bound, on inducing points that a randomly pivoted Cholesky factorisation chooses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.solvers.base import Plan, Problem, Solver
from gpframe.solvers.basis import TUNING_TOLERANCE, Basis, BasisPlan, check_memory, sufficient_dtype
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.tuning import Fit, Tuner

# This share of the variance is added to the inducing points' diagonal. A row with less unexplained is never chosen.
_JITTER = 1e-10
# Pivots are proposed this many at a time, so that the work is in matrix products.
_BLOCK = 48
# They are drawn from a sample of at least this many rows, which shows where the data lie at little cost.
_FEWEST_CANDIDATES = 2048
# A pass over the tuning rows takes about this many multiplications, or a tenth of a second.
_TUNING_WORK = 2e9
# The range of tuning rows. Fewer would leave the hyperparameters uncertain, and more would change them little.
_TUNING_ROWS = (6000, 20_000)


@dataclass(frozen=True, eq=False, repr=False)
class Sparse(Solver):
    """Inducing points, for any kernel, in O(nm²) time. It suits functions that are smooth for their range.

    Args:
        num_inducing: The most points to use. Fewer are used if they already explain the kernel fully.
    """

    quality = "lower bound"
    streams = True
    low_rank = True
    num_inducing: int = 512

    def __post_init__(self) -> None:
        require_count(self.num_inducing, "num_inducing")

    def check(self, problem: Problem) -> None:
        check_memory(problem, min(self.num_inducing, len(problem.X)), "num_inducing")

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        return sufficient_dtype(problem, self.num_inducing, noise_var)

    def _tuning_rows(self) -> int:
        return max(int(np.clip(_TUNING_WORK / self.num_inducing**2, *_TUNING_ROWS)), 4 * self.num_inducing)

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        """The inducing points are chosen again as the length scales move."""
        return tuner.climb(self, self._tuning_rows(), start, rounds=3, tolerance=TUNING_TOLERANCE)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        return tuner.evaluate(self, self._tuning_rows(), start)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        return SparsePlan(problem, state["inducing"] if state else pivots(problem, self.num_inducing).points)


@dataclass(frozen=True)
class Pivots:
    """Chosen rows, and the average prior variance that they leave unexplained."""

    points: Tensor
    unexplained: float


@torch.no_grad()
def pivots(problem: Problem, most: int, enough: float = 0.0, known: Basis | None = None) -> Pivots:
    """Draw rows in proportion to their unexplained variance, until its average falls to ``enough``.

    What a ``known`` basis explains counts as explained from the start.
    Always taking the largest would spend the points on outliers (Chen, Epperly, Tropp and Webber).
    """
    rng, kernel, X = np.random.default_rng(problem.seed), problem.bound_kernel(), problem.X
    if len(X) > (count := max(8 * most, _FEWEST_CANDIDATES)):
        X = X[torch.as_tensor(rng.choice(len(X), count, replace=False), device=X.device)]
    most, variance = min(most, len(X)), kernel.diag(X)
    first = X.new_empty(0, len(X)) if known is None else known(X).mT.double()
    F, left, chosen = (
        torch.cat([first, X.new_empty(most, len(X))]),
        (variance - first.square().sum(0)).relu(),
        list[int](),
    )
    while len(chosen) < most and left.mean() > enough:
        odds = torch.where(left > _JITTER * variance, left, 0).cpu().numpy()
        if not odds.any():
            break
        block = np.searchsorted(np.cumsum(odds), rng.uniform(size=_BLOCK) * odds.sum()).clip(max=len(X) - 1).tolist()
        done = F[: len(first) + len(chosen)]
        among = (kernel(X[block], X[block]) - done[:, block].mT @ done[:, block]).cpu().numpy()
        thresholds = np.maximum(rng.uniform(size=_BLOCK) * odds[block], _JITTER * variance[block].cpu().numpy())
        kept, factor = _thin(among, thresholds, most - len(chosen))
        left[block[0]] = 0  # It is either kept or no use, so every round makes progress.
        if kept:
            block = [block[i] for i in kept]
            rows = torch.addmm(kernel.matrix(X[block], X), done[:, block].mT, done, alpha=-1)
            rows = torch.linalg.solve_triangular(X.new_tensor(factor), rows, upper=False)
            F[len(done) : len(done) + len(kept)] = rows
            left = (left - rows.square().sum(0)).clamp_min_(0)
            chosen += block
    return Pivots(X[chosen or [0]], float(left.mean()))


def _thin(among: np.ndarray, thresholds: np.ndarray, most: int) -> tuple[list[int], np.ndarray]:
    """Accept proposals in turn while enough of their variance is left. Also gives their Cholesky factor."""
    kept, columns = list[int](), list[np.ndarray]()
    for i, threshold in enumerate(thresholds):
        if among[i, i] > threshold and len(kept) < most:
            kept.append(i)
            columns.append(among[:, i] / np.sqrt(among[i, i]))
            among = among - columns[-1][:, None] * columns[-1]
    return kept, np.array(columns).reshape(len(kept), len(among)).T[kept]


class SparsePlan(BasisPlan):
    def __init__(self, problem: Problem, inducing: Tensor) -> None:
        super().__init__(problem, len(inducing))
        self.inducing = inducing

    def basis(self, kernel: Kernel) -> Basis:
        return Nystrom(kernel, self.inducing, self.problem.dtype)

    @torch.no_grad()
    def widened(self, problem: Problem, X: Tensor) -> Plan:
        """Points are added until the new rows are explained as well as the old. The old functions stay as they are."""
        basis, old = Nystrom(self.problem.bound_kernel(), self.inducing, torch.float64), self.problem.X
        usual = (
            basis.prior(rows := old[:: math.ceil(len(old) / _FEWEST_CANDIDATES)]) - linalg.outer(basis(rows))
        ).mean()
        added = pivots(replace(problem, X=X), max(basis.size, Sparse.num_inducing), float(usual), basis).points
        check_memory(problem, basis.size + len(added), "num_inducing")
        return SparsePlan(problem, torch.cat([self.inducing, added]))

    def state(self) -> dict[str, Tensor]:
        return {"inducing": self.inducing}


class Nystrom(Basis):
    """φ(x) = L⁻¹k(Z, x), where LLᵀ = k(Z, Z)."""

    def __init__(self, kernel: Kernel, Z: Tensor, dtype: torch.dtype) -> None:
        self.kernel, self.Z, self.size = kernel, Z, len(Z)
        K = kernel.matrix(Z, Z)
        # Rounding k(Z, x) to float32 is amplified by L⁻¹, which more jitter keeps in bounds.
        jitter = max(_JITTER, 10 * torch.finfo(dtype).eps) * K.diagonal() + 1e-290
        self.L = linalg.cholesky(K + torch.diag(jitter)).to(dtype)

    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        cross = part.cross(self.kernel, X, self.Z, self).to(self.L.dtype)
        return torch.linalg.solve_triangular(self.L, cross.mT, upper=False).mT

    def prior(self, X: Tensor, part: Contribution = WHOLE, joint: bool = False) -> Tensor:
        return self.kernel.matrix(X, X) if joint else part.variance(self.kernel, X)
