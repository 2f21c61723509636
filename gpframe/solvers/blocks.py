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
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Linearization
from gpframe.means import Regression
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Problem
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.nearest import NeighborIndex
from gpframe.solvers.numerics import rounding_floor


def block_groups(search: NeighborIndex, problem: Problem, size: int, group_rows: int) -> list[tuple[Plan, Tensor]]:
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
def _most_correlated(search: NeighborIndex, count: int) -> list[Tensor]:
    """Give the first row that is left the rows most like it, again and again. These may be whole periods away."""
    X, blocks = search.X, []
    left = torch.arange(len(X), device=X.device)
    for remaining in range(count, 0, -1):
        score = search.correlation.scores(X[left[:1]], left)[0]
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
        self.clear_cache()

    def clear_cache(self) -> None:
        self._latest: tuple[list[float], Linearization, Tensor] | None = None

    def stacked(self, columns: Tensor) -> Tensor:
        """From (row, column) to (block, place, column)."""
        return columns[self.index] * self.mask[..., None]

    def flat(self, stacked: Tensor) -> Tensor:
        return stacked.flatten(0, 1)[self._real]

    def covariances(self, kernel: Kernel) -> tuple[Linearization, Tensor]:
        """The search for the latent values comes back with the same kernel, and gets the same blocks."""
        key = kernel.bound_params().tolist()
        if not (latest := self._latest) or latest[0] != key:
            rows = self.problem.X[self.index]
            linear = kernel.linearize(Pairs(rows, rows))
            self._latest = latest = key, linear, linear.value * (self.mask[:, :, None] * self.mask[:, None, :])
        return latest[1:]

    @torch.no_grad()
    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "BlocksEvaluation":
        return BlocksEvaluation(self, kernel, y, noise, need)


class BlocksEvaluation(Factorization):
    """K is block diagonal, and all the blocks are factorised in one batch."""

    plan: BlocksPlan

    def __init__(self, plan: BlocksPlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        self.need, mean = need, plan.problem.mean
        self._linear, K = plan.covariances(kernel)
        floor = rounding_floor(K.shape[-1], K.dtype) * plan.flat(K.diagonal(0, -2, -1))
        self._noise, K = torch.hypot(noise, floor), K.clone()
        K.diagonal(0, -2, -1).add_(plan.stacked(self._noise[:, None])[..., 0] + (1 - plan.mask))
        L = linalg.cholesky(K)
        identity = torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)
        #: L⁻¹, with which a solve is two quick products.
        self._root = torch.linalg.solve_triangular(L, identity, upper=False)
        whitened = self._root @ plan.stacked(mean.columns(plan.problem.X, y))
        self.regression = Regression(mean, whitened.flatten(0, 1).mT @ whitened.flatten(0, 1))
        self.U = plan.flat(self._root.mT @ (whitened @ self.regression.transform))
        half_log_det = float(L.diagonal(0, -2, -1).log().sum())
        self.value = float(self.regression.value - half_log_det - 0.5 * len(y) * math.log(2 * math.pi))

    def solve(self, B: Tensor) -> Tensor:
        return self.plan.flat(self._root.mT @ (self._root @ self.plan.stacked(B)))

    def _precision_diagonal(self) -> Tensor:
        return self.plan.flat(self._root.square().sum(1)) - linalg.outer(self.U[:, :-1])

    def variances(self) -> Tensor:
        return self._noise * (1 - self._noise * self._precision_diagonal())

    def shifted_gradient(self, shift: Tensor) -> Gradient:
        return self.gradient(shift)

    def gradient(self, shift: Tensor | None = None) -> Gradient:
        plan, U, alpha, information = self.plan, self.U[:, :-1], self.U[:, -1:], None
        shifted = alpha if shift is None else alpha + 2 * shift[:, None]
        left, right = (plan.stacked(torch.cat([U, last], 1)) for last in (shifted, alpha))
        if self.need is Need.CURVATURE and (tangents := self._linear.tangents()):
            dK_alpha = torch.cat([*(plan.flat(tangent.apply(right[..., -1:])) for tangent in tangents), alpha], 1)
            information = 0.5 * dK_alpha.mT @ (self.solve(dK_alpha) - U @ (U.mT @ dK_alpha))
        root = self._root * plan.mask[:, None, :]
        W = torch.baddbmm(left @ right.mT, root.mT, root, beta=0.5, alpha=-0.5)
        by_noise = 0.5 * (self.alpha**2 - self._precision_diagonal())
        return Gradient(self._linear.pull(W), by_noise, self.U, information)

    def posterior(self) -> Posterior:
        raise NotImplementedError("Blocks give pseudo-observations, from which the neighbours' own plan predicts")
