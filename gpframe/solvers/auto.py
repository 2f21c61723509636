"""Choose the quickest solver that loses next to nothing and, where there is none, the most accurate affordable one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeGuard

from torch import Tensor

from gpframe.kernels.coregion import Coregion
from gpframe.kernels.derivatives import WithDerivatives
from gpframe.solvers.adequacy import Screening, Spectrum
from gpframe.solvers.base import Plan, Problem, Solver
from gpframe.solvers.basis import TUNING_TOLERANCE
from gpframe.solvers.exact import Exact
from gpframe.solvers.features import Features, suits_sequences
from gpframe.solvers.metrics import local_terms
from gpframe.solvers.neighbors import SAMPLE_ROWS, Neighbors
from gpframe.solvers.sparse import Sparse
from gpframe.solvers.state_space import costs
from gpframe.solvers.state_space.solver import StateSpace
from gpframe.solvers.tuning import Fit, Tuner

#: An exact fit of this many rows takes a few seconds.
EXACT_ROWS = 4000
#: Up to this many rows, an exact fit is about as quick as finding and tuning an approximation.
ALWAYS_EXACT_ROWS = 3000
#: A non-Gaussian likelihood factorises several times at each step, so it affords fewer.
EXACT_ROWS_LATENT = 2000
#: Up to this many rows, one exact factorisation is still quick, though a dozen are not.
CONDITIONED_ROWS = 10_000
# Above this many rows, a state whose size only the pilot fit can tell is worth waiting for. Below, exact is quick.
_WORTH_WAITING = 2000
# n rows get as many inducing points, m, as keep nm² at this, which takes a second or two.
_SPARSE_WORK = 6e10
# But the limit on m stays within this range. Beyond it, choosing the points would cost more than using them.
_MOST_INDUCING = (1024, 2048)
# Other likelihoods pass over the rows many times, and so afford only this many points.
_MOST_INDUCING_LATENT = 512
# Up to this many points are few: quick to tune on, and worth taking wherever they explain the kernel tolerably.
_FEW_INDUCING = 640
# Sparse predictions are quick and have no seams, and on smooth functions they are better than the kernel expects.
# So they are preferred unless their expected error variance is this many times that of neighbours.
_SPARSE_PREFERRED = 1.25
# The sparse solver climbs on as many rows as keep nm² at this, or at a share of the work of conditioning.
_TUNING_WORK, _TUNING_SHARE = 6e8, 0.03
# More rows than this would change the hyperparameters little.
_MOST_TUNING_ROWS = 20_000
# Neighbours' hyperparameters replace a sample's if they cut the held-out error to this share. They flatter neighbours.
_CLEARLY_BETTER = 0.97
# In up to this many columns, a few dozen neighbours surround a row.
_FEW_COLUMNS = 3
# From this many rows on, a step on twice the sample adds little to the time of the fit.
_MORE_THAN_A_SAMPLE = 6000
# Where a hundred neighbours nearly screen off the other rows, a prediction uses at most this many.
_SCREENING_NEIGHBOURS = 200
# A label or a count says less than a measurement, so a prediction uses more of them. Still more add only time.
_LATENT_NEIGHBOURS = 250
# The terms of a sum can trade variance with each other, so it takes more conditionals to settle them.
_CONDITIONALS_OF_A_SUM = 12_000


@dataclass(frozen=True, eq=False, repr=False)
class Auto(Solver):
    """Exact while that is quick, by the state-space solver if that is quicker still.

    Then sparse or neighbours, if the kernel expects either to be about as accurate. Otherwise exact while one
    factorisation is affordable, and beyond that the better of the two.
    """

    quality = "undecided"

    def choose(self, problem: Problem, noise_var: float | None) -> Solver:
        if suits_sequences(problem, EXACT_ROWS_LATENT if problem.latent else EXACT_ROWS):
            return Features()
        if costs.is_quicker(problem, EXACT_ROWS):
            if noise_var is not None or costs.has_fixed_size(problem):
                return StateSpace()
            if problem.rows > _WORTH_WAITING:
                return self
        if problem.stream is None and problem.rows <= (EXACT_ROWS_LATENT if problem.latent else ALWAYS_EXACT_ROWS):
            return Exact()
        if noise_var is None:
            return self
        if noise_var > 0:
            return _by_expected_error(problem, noise_var)
        return Sparse(_MOST_INDUCING[0]) if problem.stream else _for_any_detail(problem)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        """No solver is chosen yet. Neighbours can follow structure at any scale."""
        return Neighbors().score(tuner, start)

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        """The choice depends on the hyperparameters, so it is made again whenever they have seen more of the rows."""
        problem, solver = tuner.problem, tuner.choose(start)
        small = problem.rows <= ALWAYS_EXACT_ROWS
        if problem.latent or problem.stream or small or not isinstance(solver, Exact | Sparse | Neighbors):
            return solver.tune(tuner, start)
        if not _has_few_points(solver) and not _queries_are_like_rows(tuner.problem):
            return solver.tune(tuner, start)
        sample = None
        if _has_few_points(solver):
            start = sample = tuner.climb(Exact(), SAMPLE_ROWS, start)
            if _has_few_points(solver := tuner.choose(start)):
                start = _on_more_rows(tuner, solver, sample)
                if start is sample or _has_few_points(tuner.choose(start)):
                    return start
        return self._tune_detail(tuner, start, sample)

    def _tune_detail(self, tuner: Tuner, start: Fit, sample: Fit | None) -> Fit:
        """A sample learns a smooth function best, and neighbours learn detail that the sample is too sparse for."""
        local, problem = self.score(tuner, start), tuner.problem
        if _conditionals_suffice(solver := tuner.choose(local), problem):
            few_columns = problem.X.shape[1] <= _FEW_COLUMNS
            rival = None if few_columns else sample or tuner.climb(Exact(), SAMPLE_ROWS, start)
            return solver.refine(tuner, local, rival)
        sample = sample or tuner.climb(Exact(), SAMPLE_ROWS, start)
        if _is_refuted(tuner, sample, local):
            tuner.choose(best := _neighbours(problem).refine(tuner, local, sample))
            return best
        if isinstance(solver := tuner.choose(sample), Sparse):
            return _on_more_rows(tuner, solver, sample)
        if _conditionals_suffice(solver, problem):
            return solver.refine(tuner, local, sample)
        if problem.rows < _MORE_THAN_A_SAMPLE:
            return sample
        # Twice the rows leave about half a nat for each hyperparameter, and one Newton step finds that.
        larger = tuner.climb(Exact(), 2 * SAMPLE_ROWS, sample, tolerance=problem.kernel.num_params())
        return sample if _is_refuted(tuner, larger, local) else larger

    def on_all_rows(self, problem: Problem) -> Solver:
        return self.choose(problem, 0.0).on_all_rows(problem)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        return self.choose(problem, 0.0).prepare(problem, state)


def _by_expected_error(problem: Problem, noise_var: float) -> Solver:
    spectrum, most = Spectrum.of(problem, noise_var), _most_points(problem)
    # A quarter more than enough, since the count is only an estimate.
    sparse = Sparse(min(32 * math.ceil(1.25 * (spectrum.enough(most) or most) / 32 + 1), most))
    if problem.stream or spectrum.is_negligible(spectrum.count):
        return sparse
    if problem.latent or not _queries_are_like_rows(problem):
        return sparse if spectrum.is_tolerable(_FEW_INDUCING) else _for_any_detail(problem)
    if (screening := Screening(problem, noise_var)).is_complete():
        solver = _neighbours(problem)
        return replace(solver, num_predict=min(solver.predict_count(problem), _SCREENING_NEIGHBOURS))
    if spectrum.is_tolerable(most):
        return sparse
    # Points that leave more than the noise unexplained would smooth over what the rows say exactly.
    if not isinstance(other := _for_any_detail(problem), Neighbors) or spectrum.at(most) > 1:
        return other
    return sparse if spectrum.error(most) < _SPARSE_PREFERRED * screening.error(other.predict_count(problem)) else other


def _queries_are_like_rows(problem: Problem) -> bool:
    """The expected errors are those at typical rows. They say little of a season ahead, or of a rare kind of row."""
    if any(isinstance(node, Coregion | WithDerivatives) for node in problem.kernel.walk()):
        return False
    return all(term.coordinates(term.select(problem.X[:1])) is not None for term in local_terms(problem.bound_kernel()))


def _most_points(problem: Problem) -> int:
    if problem.latent:
        return _MOST_INDUCING_LATENT
    if problem.stream:
        return _MOST_INDUCING[0]
    affordable = 32 * round(math.sqrt(_SPARSE_WORK / problem.rows) / 32)
    # Where no sample can stand in for the rows, the sparse solver tunes itself, and so passes over them many times.
    most = min(max(affordable, _MOST_INDUCING[0]), _MOST_INDUCING[1 if _queries_are_like_rows(problem) else 0])
    # With more points than a quarter of the rows, the exact solver would be as quick.
    return min(most, max(problem.rows // 4, 1))


def _for_any_detail(problem: Problem) -> Solver:
    if problem.latent:
        return Neighbors(num_predict=_LATENT_NEIGHBOURS)
    return Exact(tuning_rows=EXACT_ROWS) if problem.rows <= CONDITIONED_ROWS else _neighbours(problem)


def _neighbours(problem: Problem) -> Neighbors:
    # In many columns, a few neighbours would teach length scales too short for the many that predict.
    if problem.X.shape[1] > _FEW_COLUMNS:
        return Neighbors(60, num_conditionals=1500)
    several = len(local_terms(problem.bound_kernel())) > 1
    return Neighbors(num_conditionals=_CONDITIONALS_OF_A_SUM) if several else Neighbors()


def _has_few_points(solver: Solver) -> TypeGuard[Sparse]:
    return isinstance(solver, Sparse) and solver.num_inducing <= _FEW_INDUCING


def _conditionals_suffice(solver: Solver, problem: Problem) -> TypeGuard[Neighbors]:
    """Whether the choice is neighbours, and the few in a conditional say about as much as the many that predict.

    That is so in few columns, and where the nearest rows screen off the rest. Only then is ``num_predict`` set.
    """
    return isinstance(solver, Neighbors) and (problem.X.shape[1] <= _FEW_COLUMNS or solver.num_predict is not None)


def _is_refuted(tuner: Tuner, sample: Fit, local: Fit) -> bool:
    """Whether, on all the rows, the hyperparameters that neighbours found do clearly better than a sample's."""
    return Neighbors().quick().better_of(tuner, sample, local, _CLEARLY_BETTER) is local


def _on_more_rows(tuner: Tuner, solver: Sparse, sample: Fit) -> Fit:
    """A climb by the sparse solver, if it can afford many more rows than the sample had."""
    n = tuner.problem.rows
    rows = min(max(_TUNING_WORK / solver.num_inducing**2, _TUNING_SHARE * n), n, _MOST_TUNING_ROWS)
    if rows < 2 * sample.rows or not _has_few_points(solver):
        return sample
    return tuner.climb(solver, int(rows), sample, rounds=2, tolerance=TUNING_TOLERANCE)
