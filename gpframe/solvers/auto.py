"""Choose a solver from the size of the data and, after a pilot fit, from how much detail it has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from gpframe.solvers.base import Plan, Problem, Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.features import Features, suits_sequences
from gpframe.solvers.metrics import local_terms
from gpframe.solvers.neighbors import Neighbors
from gpframe.solvers.sparse import Sparse, pivots
from gpframe.solvers.state_space import costs
from gpframe.solvers.state_space.solver import StateSpace
from gpframe.solvers.tuning import Fit, Tuner

#: An exact fit of this many rows takes a few seconds.
EXACT_ROWS = 4000
#: A non-Gaussian likelihood factorises several times at each step, so it affords fewer.
EXACT_ROWS_LATENT = 2000
#: Up to this many rows, one exact factorisation is still quick, though a dozen are not.
CONDITIONED_ROWS = 10_000
# Above this many rows, a state whose size only the pilot fit can tell is worth waiting for. Below, exact is quick.
_WORTH_WAITING = 2000
# The sparse solver is tried with at most this many points. With more, neighbours are quicker.
_MOST_INDUCING = 640
# It is chosen if the variance that its points leave unexplained is under this share of the noise.
_TOLERABLE = 0.02
# Points are added until the unexplained variance is this share of the noise, where predictions no longer change.
_NEGLIGIBLE = 0.001
# A label or a count says less than a measurement, so a prediction uses more of them. Still more add only time.
_LATENT_NEIGHBOURS = 250
# The terms of a sum can trade variance with each other, so it takes more conditionals to settle them.
_CONDITIONALS_OF_A_SUM = 12_000


@dataclass(frozen=True, eq=False, repr=False)
class Auto(Solver):
    """Exact while that is quick, by the state-space solver if that is quicker still.

    Then sparse if a few hundred points explain the kernel, and else neighbours.
    """

    quality = "undecided"

    def choose(self, problem: Problem, noise_var: float | None) -> Solver:
        exact_rows = EXACT_ROWS_LATENT if problem.latent else EXACT_ROWS
        if suits_sequences(problem, exact_rows):
            return Features()
        if costs.is_quicker(problem, EXACT_ROWS):
            if noise_var is not None or costs.has_fixed_size(problem):
                return StateSpace()
            if problem.rows > _WORTH_WAITING:
                return self
        if problem.stream is None and problem.rows <= exact_rows:
            return Exact()
        if noise_var is None:
            return self
        found = pivots(problem, _MOST_INDUCING, _NEGLIGIBLE * noise_var)
        if found.unexplained > _TOLERABLE * noise_var and problem.stream is None:
            if problem.latent:
                return Neighbors(num_predict=_LATENT_NEIGHBOURS)
            if problem.rows <= CONDITIONED_ROWS:
                return Exact(tuning_rows=EXACT_ROWS)
            # In many columns, a few neighbours would teach length scales too short for the many that predict.
            if problem.X.shape[1] > 3:
                return Neighbors(60, num_conditionals=1500)
            several = len(local_terms(problem.bound_kernel())) > 1
            return Neighbors(num_conditionals=_CONDITIONALS_OF_A_SUM) if several else Neighbors()
        # Half as many points again, since tuning may shorten the length scales.
        return Sparse(min(32 * math.ceil(1.5 * len(found.points) / 32 + 1), 512 if problem.latent else 1024))

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        """No solver is chosen yet. Neighbours can follow structure at any scale."""
        return Neighbors().score(tuner, start)

    def on_all_rows(self, problem: Problem) -> Solver:
        return self.choose(problem, 0.0).on_all_rows(problem)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        return self.choose(problem, 0.0).prepare(problem, state)
