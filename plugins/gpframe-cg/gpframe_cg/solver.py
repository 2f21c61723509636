"""The solver's options, its tuning, and what it chooses once for a set of rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.blocks import Geometry
from gpframe_cg.covariance import Covariance
from gpframe_cg.direct import DirectPlan
from gpframe_cg.evaluation import CGEvaluation
from gpframe_cg.iteration import System
from gpframe_cg.preconditioner import Block

# By default a block has this many times √n neighbours. The preconditioner then costs about as much as the passes do.
_NEIGHBORS_PER_ROOT = 10
# The default stays within this range. Fewer would save no time, and more would cost too much memory.
_NEIGHBORS = (1000, 2000)
# A block holds this many rows for each of its neighbours. Smaller blocks save iterations, but there are more to build.
_BLOCK_SHARE = 0.2
# The default rank is the first of these, and the next if that explains far more, or if convergence is slow.
_RANKS = (256, 1024, 3072)
# The variances are checked on this many rows. Each adds a column to the first solve.
_CHECKED_ROWS = 6
# Besides the preconditioner's blocks, a solve holds about this many numbers for each row and feature or column.
_COPIES = 4
# Below this tolerance all is in double precision. Refinement mends the means, but not the likelihood's last digits.
_ROUGH = 1e-4
# The exact solver tunes on up to this many rows, or on half as many for a non-Gaussian likelihood. That takes seconds.
_EXACT_ROWS = 4000
# Up to this many rows, this solver then climbs on all of them. Beyond, each step would cost as much as the whole fit.
_CLIMBED_ROWS = 10_000
# That climb uses this many probes. With p hyperparameters, its gradient's zero is then about p/64 nats off the mode.
_CLIMB_PROBES = 32
# It ends when a step promises less than this many nats, which is about that error.
_CLIMB_TOLERANCE = 0.1
# The exact solver's climb ends when a step promises less than this many nats.
_PRECISE = 0.01
# Beyond this many columns, the neighbours solver needs more neighbours to learn what suits an exact prediction.
_FEW_COLUMNS = 3


@dataclass(frozen=True, eq=False, repr=False)
class CG(gp.Solver):
    """Preconditioned conjugate gradients, in O(n²) time and O(n) memory.

    Args:
        tolerance: The most root mean square error of the means, in posterior standard deviations.
        max_iterations: After this many, a solve raises :class:`ConvergenceError`.
        num_neighbors: On how many earlier rows the preconditioner conditions a block. The default is 1,000 to 2,000.
        rank: How many Nyström features carry the long range. The default is 256, or more for very smooth functions.
        num_probes: How many random vectors estimate the log determinant and its gradient.
        num_predict: On how many nearby rows a variance is conditioned. By default, as many as a check calls for.
        tuning_rows: Have the exact solver learn the hyperparameters from this many rows. By default all rows count.
    """

    tolerance: float = 0.01
    max_iterations: int = 300
    num_neighbors: int | None = None
    rank: int | None = None
    num_probes: int = 8
    num_predict: int | None = None
    tuning_rows: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.options().items():
            if name == "tolerance":
                valid, wanted = isinstance(value, int | float | np.floating) and 0 < value <= 1, "above 0 and at most 1"
            else:
                valid = isinstance(value, int | np.integer) and value >= 2
                valid, wanted = valid or value is getattr(CG, name) is None, "a whole number of at least 2"
            if not valid or isinstance(value, bool):
                raise gp.InputError(f"The cg solver's {name} must be {wanted}; got {value!r:.80}")

    def neighbor_count(self, rows: int) -> int:
        return self.num_neighbors or int(np.clip(_NEIGHBORS_PER_ROOT * math.sqrt(rows), *_NEIGHBORS))

    def check(self, problem: gp.Problem) -> None:
        self.check_rank(problem, self.rank or _RANKS[0])

    def check_rank(self, problem: gp.Problem, rank: int) -> None:
        n = problem.rows
        width = min((1 + _BLOCK_SHARE) * self.neighbor_count(n), n)
        columns = min(rank, n) + min(self.num_probes, n) + problem.mean.size
        way_out = "Use solver='neighbors', or gpframe_cg.CG with a smaller num_neighbors"
        problem.require_memory(8 * (n * (width + _COPIES * columns) + 2 * width**2), f"A cg fit of {n:,} rows", way_out)

    def prepare(self, problem: gp.Problem, state: Mapping[str, Tensor] | None = None) -> gp.Plan:
        if problem.rows <= 2 * self.neighbor_count(problem.rows):
            return DirectPlan(problem)
        self.check(problem)
        return CGPlan(problem, self, state)

    def tune(self, tuner: gp.Tuner, start: Any) -> Any:
        if self.is_tuned_by_neighbors(problem := tuner.problem):
            return stand_in(problem).tune(tuner, start)
        rows = self.exact_rows(problem)
        fit = gp.Exact(rows).tune(tuner, start)
        if problem.rows <= rows:
            return tuner.climb(gp.Exact(), rows, fit, tolerance=_PRECISE)
        if self.tuning_rows:
            return fit
        climber = replace(self, num_probes=max(self.num_probes, _CLIMB_PROBES))
        fit = tuner.climb(climber, problem.rows, fit, tolerance=_CLIMB_TOLERANCE)
        # Inference methods take differences and thousands of steps, so they get the exact likelihood of the subset.
        return tuner.evaluate(gp.Exact(), rows, fit)

    def score(self, tuner: gp.Tuner, start: Any) -> Any:
        exact = self.tuning_rows or tuner.problem.rows <= self.exact_rows(tuner.problem)
        return (gp.Exact(self.tuning_rows) if exact else gp.Neighbors()).score(tuner, start)

    def exact_rows(self, problem: gp.Problem) -> int:
        return self.tuning_rows or _EXACT_ROWS // (1 + problem.latent)

    def is_tuned_by_neighbors(self, problem: gp.Problem) -> bool:
        return not self.tuning_rows and problem.rows > (self.exact_rows(problem) if problem.latent else _CLIMBED_ROWS)


def stand_in(problem: gp.Problem) -> gp.Neighbors:
    """The solver that tunes on many rows. Unlike a random subset, it sees the closest pairs."""
    if problem.X.shape[1] <= _FEW_COLUMNS or problem.latent:
        return gp.Neighbors()
    return gp.Neighbors(num_neighbors=60, num_predict=400, num_conditionals=1500)


class CGPlan(gp.Plan):
    """The blocks and the random choices. They stay the same at all hyperparameters, so the likelihood has no jumps."""

    def __init__(self, problem: gp.Problem, options: CG, state: Mapping[str, Tensor] | None) -> None:
        super().__init__(problem)
        self.options, n, rng = options, problem.rows, np.random.default_rng(problem.seed)
        shuffled = torch.as_tensor(rng.permutation(n), device=problem.X.device)
        self.landmarks, self.checked_rows = shuffled[: options.rank or _RANKS[0]], shuffled[-_CHECKED_ROWS:]
        signs = rng.choice([-1.0, 1.0], (n, options.num_probes)) if options.num_probes < n else math.sqrt(n) * np.eye(n)
        self.probes = problem.X.new_tensor(signs)
        if state:
            parts = state["rows"].split(state["sizes"].tolist())
            self.blocks = [Block(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        else:
            self.blocks = _choose_blocks(problem, options.neighbor_count(n))
        self._latest: System | None = None

    def evaluate(self, kernel: gp.Kernel, y: Tensor, noise: Tensor, need: gp.Need) -> CGEvaluation:
        return CGEvaluation(self, kernel, y, noise)

    def calibration(self, params: Tensor, targets: gp.Targets, tuned_here: bool) -> gp.Calibration | None:
        """Variances that the neighbours solver has learnt need its check against held-out errors too."""
        if not self.options.is_tuned_by_neighbors(self.problem):
            return None
        return stand_in(self.problem).prepare(self.problem).calibration(params, targets, False)

    def next_rank(self, rank: int) -> int | None:
        """The rank to try if this one converges slowly. None if the user chose it, or no larger one fits."""
        larger = [min(each, self.problem.rows) for each in _RANKS if min(each, self.problem.rows) > rank]
        if self.options.rank or not larger:
            return None
        try:
            self.options.check_rank(self.problem, larger[0])
        except gp.TooLargeError:
            return None
        return larger[0]

    def system(self, K: Covariance) -> System:
        """Only the latest is kept, since a preconditioner takes most of the memory."""
        if (system := self._latest) is None or system.K is not K:
            system = self._latest = None
            with torch.inference_mode(False):
                system = self._latest = System(K, self.blocks, self.options.tolerance >= _ROUGH)
        return system

    def clear_cache(self) -> None:
        self._latest = None

    def state(self) -> dict[str, Tensor]:
        parts = [part for block in self.blocks for part in (block.own, block.neighbors)]
        return {"rows": torch.cat(parts), "sizes": parts[0].new_tensor([len(part) for part in parts])}

    def restore(self, params: Tensor, targets: gp.Targets, state: Mapping[str, Tensor]) -> gp.Posterior:
        return CGEvaluation(self, self.problem.kernel.bind(params), targets.y, targets.noise, state).posterior()


@torch.no_grad()
def _choose_blocks(problem: gp.Problem, count: int) -> list[Block]:
    geometry = Geometry(problem.bound_kernel(), problem.X)
    parts = geometry.split(math.ceil(_BLOCK_SHARE * count))
    order, blocks, start = torch.cat(parts), [], 0
    for own in parts:
        blocks.append(Block(own, geometry.neighbors(own, order[:start], count)))
        start += len(own)
    return blocks
