"""Independent blocks of nearby rows, on which the neighbours solver fits a non-Gaussian likelihood.

Vecchia's conditionals are for observations with known noise. A non-Gaussian likelihood first needs the latent values'
joint posterior, to turn each row into a pseudo-observation. For that the rows are split into blocks that share only
the mean function. Predictions then use each query's own neighbours, so the blocks leave no seams in them.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Linearization
from gpframe.means import Regression
from gpframe.solvers.base import Derivatives, Linked, Need, Plan, Posterior, Problem, Targets, rounding_floor
from gpframe.solvers.search import Search


def block_groups(search: Search, problem: Problem, size: int, group_rows: int) -> list[tuple[Plan, Tensor]]:
    """Blocks of at most ``size`` rows, dealt at random into groups of about ``group_rows``, and each group's rows."""
    n = len(problem.X)
    count = math.ceil(n / size)
    if search.points is None:
        blocks = _most_correlated(search, count)
    else:
        blocks = [
            torch.as_tensor(rows, device=problem.X.device) for rows in _bisect(search.points.cpu().numpy(), count)
        ]
    order, groups = np.random.default_rng(problem.seed).permutation(count), list[tuple[Plan, Tensor]]()
    for chosen in np.array_split(order, np.clip(n // group_rows, 1, count)):
        rows = torch.cat([blocks[index] for index in chosen])
        groups.append((BlocksPlan(replace(problem, X=problem.X[rows]), [len(blocks[i]) for i in chosen]), rows))
    return groups


def _bisect(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Cut across the widest axis, again and again, into ``count`` sets of rows of about one size."""
    if count == 1:
        return [np.arange(len(points))]
    cut = len(points) * (count // 2) // count
    halves = np.split(points[:, points.var(0).argmax()].argpartition(cut), [cut])
    shares = count // 2, count - count // 2
    return [half[rows] for half, share in zip(halves, shares, strict=True) for rows in _bisect(points[half], share)]


@torch.no_grad()
def _most_correlated(search: Search, count: int) -> list[Tensor]:
    """Give the first row that is left the rows most like it, again and again. These may be whole periods away."""
    X, blocks = search.X, []
    left, weights = torch.arange(len(X), device=X.device), search.kernel.diag(X).clamp_min(1e-290).rsqrt()
    for remaining in range(count, 0, -1):
        score = search.kernel.matrix(X[left[:1]], X[left])[0].abs() * weights[left]
        taken = torch.zeros_like(left, dtype=torch.bool)
        taken[score.topk(len(left) // remaining).indices] = True
        blocks.append(left[taken])
        left = left[~taken]
    return blocks


class BlocksPlan(Plan):
    """The problem's rows are the blocks, one after another. Shorter blocks are padded with rows that say nothing."""

    def __init__(self, problem: Problem, sizes: list[int]) -> None:
        super().__init__(problem)
        lengths = problem.X.new_tensor(sizes, dtype=torch.int64)[:, None]
        places = torch.arange(max(sizes), device=lengths.device)
        #: 1 for a row and 0 for padding, and each place's row.
        self.mask, self.index = (places < lengths).double(), lengths.cumsum(0) - lengths + places.minimum(lengths - 1)
        self._real = self.mask.flatten().nonzero()[:, 0]
        self.tidy()

    def tidy(self) -> None:
        self._latest: tuple[Tensor, Linearization, Tensor] | None = None

    def stacked(self, columns: Tensor) -> Tensor:
        """From (row, column) to (block, place, column)."""
        return columns[self.index] * self.mask[..., None]

    def flat(self, stacked: Tensor) -> Tensor:
        return stacked.flatten(0, 1)[self._real]

    def covariances(self, logs: Tensor) -> tuple[Linearization, Tensor]:
        """The search for the latent values comes back with the same tensor of logs, and gets the same blocks."""
        if not (latest := self._latest) or latest[0] is not logs:
            rows = self.problem.X[self.index]
            linear = self.problem.kernel.bind(logs).linearize(Pairs(rows, rows))
            self._latest = latest = logs, linear, linear.value * (self.mask[:, :, None] * self.mask[:, None, :])
        return latest[1:]

    @torch.no_grad()
    def evaluate(self, logs: Tensor, targets: Targets, need: Need) -> "BlocksEvaluation":
        return BlocksEvaluation(self, logs, targets, need)


class BlocksEvaluation(Linked):
    """The symbols are the exact solver's: y's precision P is the blocks' inverse less UUᵀ, and α = Py."""

    def __init__(self, plan: BlocksPlan, logs: Tensor, targets: Targets, need: Need) -> None:
        self.plan, self.need, mean = plan, need, plan.problem.mean
        self._linear, K = plan.covariances(logs)
        floor = rounding_floor(K.shape[-1], K.dtype) * plan.flat(K.diagonal(0, -2, -1))
        self._noise, K = torch.hypot(targets.noise, floor), K.clone()
        K.diagonal(0, -2, -1).add_(plan.stacked(self._noise[:, None])[..., 0] + (1 - plan.mask))
        L = linalg.cholesky(K)
        identity = torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)
        #: L⁻¹, with which a solve is two quick products.
        self._root = torch.linalg.solve_triangular(L, identity, upper=False)
        whitened = self._root @ plan.stacked(mean.columns(plan.problem.X, targets.y))
        regression = Regression(mean, whitened.flatten(0, 1).mT @ whitened.flatten(0, 1))
        self._U, self._alpha = plan.flat(self._root.mT @ (whitened @ regression.transform)).tensor_split([mean.size], 1)
        half_log_det = float(L.diagonal(0, -2, -1).log().sum())
        self._finish(regression.value - half_log_det - 0.5 * len(targets.y) * math.log(2 * math.pi))

    def _times_precision(self, V: Tensor) -> Tensor:
        return self.plan.flat(self._root.mT @ (self._root @ self.plan.stacked(V))) - self._U @ (self._U.mT @ V)

    def solve(self, v: Tensor | None = None) -> Tensor:
        return (self._alpha if v is None else self._times_precision(v[:, None]))[:, 0]

    def _precision_diagonal(self) -> Tensor:
        return self.plan.flat(self._root.square().sum(1)) - linalg.outer(self._U)

    def variances(self) -> Tensor:
        return self._noise * (1 - self._noise * self._precision_diagonal())

    def derivatives(self, rough: bool = False, shift: Tensor | None = None) -> Derivatives:
        plan, alpha, information = self.plan, self._alpha, None
        shifted = alpha if shift is None else alpha + 2 * shift[:, None]
        left, right = (plan.stacked(torch.cat([self._U, last], 1)) for last in (shifted, alpha))
        if self.need is Need.CURVATURE and (tangents := self._linear.tangents()):
            moved = torch.cat([*(plan.flat(tangent.apply(right[..., -1:])) for tangent in tangents), alpha], 1)
            information = 0.5 * moved.mT @ self._times_precision(moved)
        root = self._root * plan.mask[:, None, :]
        W = torch.baddbmm(left @ right.mT, root.mT, root, beta=0.5, alpha=-0.5)
        return Derivatives(self._linear.pull(W), 0.5 * (alpha[:, 0] ** 2 - self._precision_diagonal()), information)

    def posterior(self) -> Posterior:
        raise NotImplementedError("Blocks give pseudo-observations, from which the neighbours' own plan predicts")
