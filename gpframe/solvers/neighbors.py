"""Vecchia's approximation: each row is conditioned on its nearest among those before it in a random order."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import (
    Evaluation,
    Gradient,
    Need,
    Plan,
    Posterior,
    Problem,
    Solver,
    Targets,
    Uncertainty,
)
from gpframe.solvers.blocks import block_groups
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.exact import Exact
from gpframe.solvers.nearest import NeighborIndex
from gpframe.solvers.numerics import rounding_floor
from gpframe.solvers.outline import MOST_DIMENSIONS
from gpframe.solvers.tuning import Calibration, Fit, Tuner

# The blocks' covariances are built about this many numbers at a time, which stay in cache.
_BATCH_NUMBERS = 2**18
# A prediction uses this many neighbours for each column, since more columns put near rows further away.
_PER_COLUMN = 25
# Columns are counted within this range. Below it predictions are cheap anyway, and above it they grow too slow.
_COLUMNS = (4, 8)
# Just past the exact solver's reach a prediction uses up to this over n neighbours, so that accuracy has no step there.
_NEAR_SWITCH = 5e6
# The first climb uses only this many conditionals, since its neighbours are chosen at the pilot's length scales.
_FIRST_CONDITIONALS = 1500
# Held-out predictions of this many rows give their error's variance to about 6%.
_HELD_OUT_ROWS = 600
#: An exact fit of this many rows learns a smooth function nearly as well as one of all, and better than conditionals.
SAMPLE_ROWS = 2000
# Two settings of the hyperparameters are compared with this many neighbours. More would cost several times as much.
_COMPARED_NEIGHBOURS = 120
# A sample's hyperparameters lose up to a tenth of a nat in each conditional, and still predict well. If they lose this
# many their variances are wrong, as when the sample has missed the repeated rows that show the noise.
_MISFIT = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Neighbors(Solver):
    """Nearest neighbours, for any kernel. It suits functions with much detail for their range.

    Args:
        num_neighbors: How many earlier rows each row is conditioned on in the likelihood.
        num_predict: How many rows a prediction uses. The default is 100 to 200, rising with the columns.
        num_conditionals: How many rows' conditionals the hyperparameters are learnt from.
    """

    quality = "approximation"
    num_neighbors: int = 30
    num_predict: int | None = None
    num_conditionals: int = 4000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_count(value, name)

    def predict_count(self, problem: Problem) -> int:
        n, d = problem.X.shape
        usual = _PER_COLUMN * int(np.clip(d, *_COLUMNS))
        extra = min(int(_NEAR_SWITCH / n * usual / (_PER_COLUMN * _COLUMNS[1])), 3 * usual)
        return min(self.num_predict or max(usual, extra, 2 * self.num_neighbors), n)

    def check(self, problem: Problem) -> None:
        size = max(min(self.num_neighbors, len(problem.X)), self.predict_count(problem))
        devices.require_memory(80 * size * size, problem.X.device, f"{size:,} neighbours", "Use fewer")

    def quick(self) -> "Neighbors":
        """With few enough neighbours and conditionals to compare modes by."""
        return Neighbors(min(self.num_neighbors, 30), None, min(self.num_conditionals, _FIRST_CONDITIONALS))

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        return tuner.climb(self.quick(), tuner.problem.rows, start)

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        problem = tuner.problem
        rivalled = problem.X.shape[1] >= _COLUMNS[0] and not problem.latent and _has_rows_to_spare(problem, self)
        sample = Exact(SAMPLE_ROWS).tune(tuner, start) if rivalled else None
        return self.refine(tuner, self.score(tuner, start) if problem.rows > _FIRST_CONDITIONALS else start, sample)

    def refine(self, tuner: Tuner, start: Fit, rival: Fit | None = None) -> Fit:
        """Climb, choosing the neighbours again as the length scales move. A rival that predicts better is kept."""
        rows, tolerance = tuner.problem.rows, None
        if Neighbors.num_conditionals < self.num_conditionals < rows:
            # The usual number get close. Their optimum is itself about half a nat off for each hyperparameter.
            tolerance = (tuner.problem.kernel.num_params() + 1) / 2
            fewer = replace(self, num_conditionals=Neighbors.num_conditionals)
            start = tuner.climb(fewer, rows, start, tolerance=tolerance)
        fit = tuner.climb(self, rows, start, rounds=2, tolerance=tolerance)
        return fit if rival is None else self.better_of(tuner, rival, fit)

    def better_of(self, tuner: Tuner, other: Fit, own: Fit, share: float = 1.0) -> Fit:
        """``own``, which neighbours tuned, if its held-out error is under this share of the other's or that misfits."""
        tried = tuner.evaluate(self, tuner.problem.rows, other)
        if not tried.value > own.value - _MISFIT * min(self.num_conditionals, tuner.problem.rows):
            return own
        errors = [_held_out_errors(fit.evaluation(), _COMPARED_NEIGHBOURS) for fit in (own, tried)]
        if errors[0] is None or errors[1] is None:
            return own
        return own if errors[0].mean.norm() < share * errors[1].mean.norm() else other

    def on_all_rows(self, problem: Problem) -> Solver:
        rest = len(problem.X) - self.num_neighbors - 1
        return self if rest <= self.num_conditionals else replace(self, num_conditionals=rest)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        if len(problem.X) <= self.num_neighbors + 1:
            return Exact().prepare(problem)
        return NeighborsPlan(problem, self, state or {})


def _has_rows_to_spare(problem: Problem, options: Neighbors) -> bool:
    return len(problem.X) >= _HELD_OUT_ROWS + options.predict_count(problem) // 4


class NeighborsPlan(Plan):
    """``blocks`` has a row of indices for each conditional: the neighbours, then the row itself.

    The first block is the first rows in the order, and all of its rows count. ``weights`` has an entry for each block.
    """

    def __init__(self, problem: Problem, options: Neighbors, state: Mapping[str, Tensor]) -> None:
        super().__init__(problem)
        self.options, n, m = options, len(problem.X), options.num_neighbors
        self.complete = n - m - 1 <= options.num_conditionals
        # A model that was saved before format 3 keeps the neighbours from which it has always predicted.
        self.plain = bool(state) and "by_terms" not in state
        blocks, weights = state.get("blocks"), state.get("weights")
        if blocks is None:
            rng = np.random.default_rng(problem.seed)
            order = torch.as_tensor(rng.permutation(n), device=problem.X.device)
            rows, shares = _sampled(rng, np.arange(m + 1, n), options.num_conditionals, problem.X.shape[1])
            weights = problem.X.new_tensor(shares)
            found = NeighborIndex(problem.bound_kernel(), problem.X[order]).earlier(rows, m)
            blocks = torch.cat([order[None, : m + 1], order[torch.column_stack([found, found.new_tensor(rows)])]])
        self.blocks, self.weights = blocks, problem.X.new_ones(len(blocks)) if weights is None else weights

    @functools.cached_property
    def search(self) -> NeighborIndex:
        with torch.inference_mode(False):
            return NeighborIndex(self.problem.bound_kernel(), self.problem.X, self.plain)

    def groups(self) -> Sequence[tuple[Plan, Tensor]]:
        return self._groups

    @functools.cached_property
    def _groups(self) -> list[tuple[Plan, Tensor]]:
        return block_groups(
            self.search, self.problem, self.options.predict_count(self.problem), self.options.num_conditionals
        )

    def batches(self) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Blocks, how many of each one's last rows count, and their weights, shaped to multiply matrices."""
        yield self.blocks[:1], self.blocks.shape[1], self.weights[:1, None, None]
        for rows in _batches(len(self.blocks) - 1, self.blocks.shape[1], self.blocks.device):
            yield self.blocks[1:][rows], 1, self.weights[1:][rows, None, None]

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> Evaluation:
        return NeighborsEvaluation(self, kernel, y, noise, need)

    def calibration(self, params: Tensor, targets: Targets, tuned_here: bool) -> Calibration | None:
        """Scale all variances to the held-out errors, if those differ from them by over three standard errors.

        Predictions use several times the likelihood's neighbours, so its best variances need not be theirs.
        """
        if len(targets.y) < _HELD_OUT_ROWS or (errors := _held_out_errors(self.at(params, targets))) is None:
            return None
        squares = errors.mean**2 / errors.variance
        factor, standard_error = float(squares.mean()), float(squares.std()) / math.sqrt(len(squares))
        # Errors that are small by chance have a small standard error too, so a factor below 1 is judged by its log.
        gap = -factor * math.log(factor) if 0 < factor < 1 else abs(factor - 1)
        return Calibration(factor, factor) if gap > 3 * standard_error else None

    def state(self) -> dict[str, Tensor]:
        if self.plain:
            return {"blocks": self.blocks}
        state = {"blocks": self.blocks, "by_terms": self.blocks.new_ones(1)}
        return state if self.complete else state | {"weights": self.weights}


def _sampled(rng: np.random.Generator, places: np.ndarray, count: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Places in the order, and weights: first that of a block that is sure to be taken, and then one for each place.

    Only early rows have distant neighbours, so an even sample would see the long range in a few rows, by chance.
    Here a place's chance goes with the spacing of the rows before it, and its weight undoes that (priority sampling).
    The weighted sum estimates what an even sample's does, with less noise. A smaller sample is part of a larger.
    """
    if count >= len(places):
        return places, np.ones(len(places) + 1)
    if columns > MOST_DIMENSIONS:  # Early rows' neighbours are then hardly further away, so the sample is even.
        return np.sort(places[rng.permutation(len(places))[:count]]), np.ones(count + 1)
    # In one column, following the spacing would leave too few late rows to show the finest detail.
    spacings = places ** (-1 / max(columns, 2))
    keys = rng.random(len(places)) / spacings
    ranked = np.argpartition(keys, count)
    taken = np.sort(ranked[:count])
    chances = np.append(1.0, np.minimum(keys[ranked[count]] * spacings[taken], 1))
    return places[taken], count / len(places) / chances


def _held_out_errors(evaluation: Evaluation, most_neighbors: int | None = None) -> Moments | None:
    """The errors in predicting some rows from the others, and their predicted variances. None if rows are few."""
    y, n = evaluation.y, len(evaluation.y)
    if not isinstance(evaluation, NeighborsEvaluation) or not _has_rows_to_spare(
        evaluation.problem, evaluation.plan.options
    ):
        return None
    rows = torch.arange(_HELD_OUT_ROWS, device=y.device) * n // _HELD_OUT_ROWS
    posterior = evaluation.posterior()
    found = posterior.held_out(rows, min(posterior.count, most_neighbors or n))
    return Moments(y[rows] - found.mean, found.variance.relu() + evaluation.noise[rows])


def _batches(count: int, size: int, device: torch.device) -> Iterator[slice]:
    return linalg.spans(count, max(_BATCH_NUMBERS * linalg.device_factor(device) ** 2 // size**2, 1))


def _factorize(K: Tensor, noise: Tensor, failed: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of K plus the noise, and how their floored noise moves with the noise and with K's diagonal.

    A failure sets ``failed``, which the caller reads once, after its last batch.
    """
    share = rounding_floor(K.shape[-1], K.dtype)
    total = torch.hypot(noise, floor := share * K.diagonal(0, -2, -1))
    noisy = K.clone(memory_format=torch.contiguous_format)
    noisy.diagonal(0, -2, -1).add_(total)
    L, code = linalg.try_cholesky(noisy)
    failed |= linalg.failures(L, code)
    return L, torch.stack([noise, share * floor]) / total


class NeighborsEvaluation(Evaluation):
    """With L a block's factor, a counted row's column b of L⁻ᵀ gives its standardised residual bᵀy."""

    plan: NeighborsPlan

    @torch.no_grad()
    def __init__(self, plan: NeighborsPlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        self.need, X, mean = need, plan.problem.X, plan.problem.mean
        self._kept: list[tuple[Tensor, ...]] = []
        gram, value = X.new_zeros(mean.size + 1, mean.size + 1), X.new_zeros(())
        failed = X.new_zeros((), dtype=torch.bool)
        for blocks, counted, weights in plan.batches():
            rows = X[blocks]
            L, floor_derivatives = _factorize(kernel(rows, rows), noise[blocks], failed)
            whitened = torch.linalg.solve_triangular(L, mean.columns(rows, y[blocks]), upper=False)
            residuals = whitened[:, -counted:].clone()
            gram += (weights * residuals).flatten(0, 1).mT @ residuals.flatten(0, 1)
            value -= (weights[:, 0] * (L.diagonal(0, -2, -1)[:, -counted:].log() + 0.5 * math.log(2 * math.pi))).sum()
            if need is not Need.VALUE:
                whitened[:, -counted:] = 0
                picks = torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)[:, -counted:].expand(len(L), -1, -1)
                solved = torch.linalg.solve_triangular(L.mT, torch.cat([picks, whitened], -1), upper=True)
                self._kept.append((solved[..., :counted], solved[..., counted:], residuals, floor_derivatives))
        linalg.require_factor(failed)
        if mean.flat and not plan.complete:
            # A sample of the conditionals may miss a rare column of a linear mean.
            gram.diagonal()[:-1] += 1e-9 / mean.variance
        self.regression = Regression(mean, gram)
        self.value = float(value) + float(self.regression.value)

    def posterior(self) -> "NeighborsPosterior":
        self._kept, self.need = [], Need.VALUE  # The posterior keeps this evaluation, but not its gradient's cache.
        return NeighborsPosterior(self)

    def gradient(self) -> Gradient:
        if self.need is Need.VALUE:
            return NeighborsEvaluation(self.plan, self.kernel, self.y, self.noise, Need.GRADIENT).gradient()
        X, T, kernel, params = self.problem.X, self.regression.transform, self.kernel, self.kernel.bound_params()
        total, by_noise, U = torch.zeros_like(params), torch.zeros_like(self.y), X.new_zeros(len(X), len(T))
        information = params.new_zeros(len(params) + 1, len(params) + 1)
        curvature = self.need is Need.CURVATURE and len(params) > 0
        for (blocks, counted, weights), (b, a, residuals, floor_derivatives) in zip(
            self.plan.batches(), self._kept, strict=True
        ):
            in_noise, in_diagonal = floor_derivatives
            # a is K⁻¹[H r]T for the neighbours alone. The gradient is Σ W ∘ ∂K for W = b cᵀ.
            a, e = a @ T, residuals @ T
            U.index_add_(0, blocks.flatten(), (weights * b @ e).flatten(0, 1))
            c = weights * (a @ e.mT + 0.5 * (b @ (e @ e.mT) - b))
            linear = kernel.linearize(Pairs(rows := X[blocks], rows))
            W = b * c.mT if counted == 1 else b @ c.mT
            W.diagonal(0, -2, -1).mul_(1 + in_diagonal)
            by_noise.index_add_(0, blocks.flatten(), (torch.linalg.vecdot(b, c) * in_noise).flatten())
            if curvature and counted == 1:
                # Fisher's information for a normal: from its log variance, and from its standardised mean.
                dK_b = torch.cat([*(tangent.apply(b) for tangent in linear.tangents()), b * in_noise[..., None]], -1)
                scores = (weights.sqrt() * torch.cat([b * math.sqrt(0.5), a[..., -1:]], -1).mT @ dK_b).flatten(0, 1)
                information += scores.mT @ scores
            total += linear.pull(W)
        # The first block's rows are taken to be as informative as the others.
        first = self.plan.blocks.shape[1] * self.plan.weights[0] / self.plan.weights[1:].sum()
        return Gradient(total, by_noise, U, information * (1 + first) if curvature else None)


class NeighborsPosterior(Posterior):
    """Each query is kriged from its own neighbours, around a mean function that all of them share."""

    def __init__(self, evaluation: NeighborsEvaluation) -> None:
        super().__init__(evaluation)
        self.plan, self.kernel, self.y, self.noise = evaluation.plan, evaluation.kernel, evaluation.y, evaluation.noise
        self.count = self.plan.options.predict_count(self.problem)

    def log_marginal_likelihood(self) -> float:
        if self.plan.complete:
            return self.evaluation.value
        whole = self.plan.options.on_all_rows(self.problem).prepare(self.problem)
        return whole.evaluate(self.kernel, self.y, self.noise, Need.VALUE).value

    def nbytes(self) -> int:
        return 0

    def row_cost(self) -> int:
        return 8 * self.count

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        return self._krige(X, self.plan.search.around(X.detach(), self.count), uncertainty, part)

    def leave_one_out(self) -> Moments:
        return self._all_held_out(self.count)

    def rough_leave_one_out(self) -> Moments:
        return self._all_held_out(min(self.count, self.plan.options.num_neighbors))

    def _all_held_out(self, neighbors: int) -> Moments:
        batches = torch.arange(len(self.problem.X), device=self.y.device).split(4096)
        parts = [self.held_out(rows, neighbors) for rows in batches]
        return Moments(torch.cat([part.mean for part in parts]), torch.cat([part.variance for part in parts]))

    def held_out(self, rows: Tensor, neighbors: int | None = None) -> Moments:
        X, count = self.problem.X[rows], min((neighbors or self.count) + 1, len(self.problem.X))
        near = self.plan.search.nearest(X, count)
        own = near == rows[:, None]
        own[:, -1] |= ~own.any(1)  # Among many equal rows, a row may miss its own list.
        return self._krige(X, near[~own].reshape(-1, count - 1), Uncertainty.VARIANCE, WHOLE)

    def _krige(self, X: Tensor, near: Tensor, uncertainty: Uncertainty, part: Contribution) -> Moments:
        problem, weights, explained, reduction = self.problem, [], [], []
        failed = X.new_zeros((), dtype=torch.bool)
        for batch in _batches(len(X), near.shape[1], X.device):
            index = near[batch]
            rows = problem.X[index]
            L, _ = _factorize(self.kernel(rows, rows), self.noise[index], failed)
            if part.reference is None:
                cross = self.kernel(rows, X[batch, None])
            else:
                used, where = index.unique(return_inverse=True)
                cross = part.cross(self.kernel, X[batch], problem.X[used]).gather(1, where)[..., None]
            both = torch.cat([cross, problem.mean.columns(rows, self.y[index])], -1)
            both = torch.linalg.solve_triangular(L, both, upper=False)
            products = (both[..., :1] * both).sum(1)
            reduction.append(products[:, 0])
            explained.append(products[:, 1:])
            if uncertainty is Uncertainty.COVARIANCE:
                weights.append(torch.linalg.solve_triangular(L.mT, both[..., :1], upper=True)[..., 0])
        linalg.require_factor(failed)
        spread = None
        if uncertainty is Uncertainty.COVARIANCE:
            spread = self._error_covariance(X, near, torch.cat(weights))
        elif uncertainty is Uncertainty.VARIANCE:
            spread = part.variance(self.kernel, X) - torch.cat(reduction)
        return self.with_mean(X, part, torch.cat(explained) @ self.regression.transform, spread)

    def _error_covariance(self, X: Tensor, near: Tensor, weights: Tensor) -> Tensor:
        """The covariance of f(x) - wᵀy between queries, each with its own weights w. It is always valid."""
        used, where = near.unique(return_inverse=True)
        devices.require_memory(24 * len(X) * len(used), X.device, f"The covariance of {len(X):,} rows", "Ask for fewer")
        W, rows = X.new_zeros(len(X), len(used)).scatter(1, where, weights), self.problem.X[used]
        noise = self.noise[used]
        half = 0.5 * (self.kernel.matrix(X, X) + (W * noise) @ W.mT) - self.kernel.matrix(X, rows) @ W.mT
        for span in linalg.spans(len(used), 256):
            # Only each query's own neighbours have any weight.
            half = (
                half
                + 0.5
                * torch.nn.functional.embedding_bag(
                    where, self.kernel.matrix(rows, rows[span]), per_sample_weights=weights, mode="sum"
                )
                @ W[:, span].mT
            )
        return half + half.mT
