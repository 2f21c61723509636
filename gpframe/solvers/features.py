"""Bayesian linear regression on random Fourier features, with a guard for queries far from the data."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import exact_cost, sequence_parts
from gpframe.kernels.spectra import Wave
from gpframe.solvers.approximated import Approximated
from gpframe.solvers.base import Plan, Posterior, Problem, Solver
from gpframe.solvers.basis import (
    TUNING_TOLERANCE,
    Basis,
    BasisEvaluation,
    BasisPlan,
    BasisPosterior,
    check_memory,
    signal_variance,
    sufficient_dtype,
)
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.fourier import Fourier, feature_counts
from gpframe.solvers.guard import Guarded
from gpframe.solvers.tuning import Fit, Tuner
from gpframe.solvers.weight_variance import CappedVariance, WeightVariance

# Tuning uses all the rows and features if a pass takes at most this many multiplications, or a tenth of a second.
_TUNING_WORK = 4e9
# Otherwise it uses half the features, but at least this many, since fewer would hold the length scales up.
_TUNING_FEATURES = 1024
# It then uses this many rows for each feature. With fewer, the features would fit the noise.
_TUNING_ROWS_EACH = 8
# The features limit the fit once its effective degrees of freedom exceed this share of their number.
_LIMITING_SHARE = 0.25
# More features then afford shorter length scales, by this power of their number. It is that of a grid in four
# dimensions, and lowers the error by up to 2% on the benchmarks.
_LENGTH_POWER = -1 / 4
# Trial fits give a sequence kernel this many features, which is enough to find the right mode.
_TRIAL_FEATURES = 512
# An exact matrix of this many pairs of windows takes about half a second, and a fit needs dozens.
_EXACT_PAIRS = 1e8


@dataclass(frozen=True, eq=False, repr=False)
class Features(Solver):
    """Random Fourier features, for kernels with a spectrum, in O(nm²) time.

    Args:
        num_rffs: The number of features. Linear terms take one for each column, and the rest are random.
        variance_rffs: A cap on the rank used for variances. It may widen intervals, and never narrows them.
        tuning_rows: How many rows to learn the hyperparameters from. More find shorter length scales in rough data.
    """

    quality = "approximation"
    streams = True
    low_rank = True
    num_rffs: int = 2048
    variance_rffs: int | None = None
    tuning_rows: int | None = None

    def __post_init__(self) -> None:
        require_count(self.num_rffs, "num_rffs", 2)
        for name in ("variance_rffs", "tuning_rows"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name)

    def check(self, problem: Problem) -> None:
        if any(feature_counts(problem.bound_kernel(), problem.X[:1], self.num_rffs)):
            check_memory(problem, min(self.num_rffs, 2 * problem.rows), "num_rffs")

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        return sufficient_dtype(problem, self.num_rffs, noise_var)

    def for_trials(self, problem: Problem) -> Solver | None:
        return Approximated(num_rffs=min(self.num_rffs, _TRIAL_FEATURES)) if sequence_parts(problem.kernel) else None

    def _for_tuning(self, problem: Problem) -> tuple["Features | Approximated", int]:
        """The solver to tune with, and on how many rows."""
        n, m = problem.rows, self.num_rffs
        if sequence_parts(problem.kernel) and (rows := min(self.tuning_rows or n, n)) <= m:
            return Approximated(num_rffs=m), rows  # With fewer rows than features, the rows' matrix is the smaller.
        if n * m * min(n, m) <= _TUNING_WORK:
            return self, self.tuning_rows or n
        # A linear term keeps its columns, so only the random features are halved.
        random = sum(feature_counts(problem.bound_kernel(), problem.X[:1], m))
        fewer = m - random + max(min(random, _TUNING_FEATURES), random // 2) if random else m
        return Features(fewer), self.tuning_rows or max(_TUNING_ROWS_EACH * fewer, int(_TUNING_WORK / fewer**2))

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        solver, rows = self._for_tuning(problem := tuner.problem)
        ratio = self.num_rffs / solver.num_rffs
        if ratio == 1 or problem.latent:
            return tuner.climb(solver, rows, start, tolerance=TUNING_TOLERANCE)
        # float32 is twice as quick, and is used if it rounds the log likelihood by less than a nat.
        rounding = torch.finfo(torch.float32).eps * min(rows, len(problem.X)) * signal_variance(problem)
        dtype = torch.float32 if rounding < start.noise_var else None
        fit = tuner.climb(solver, rows, start, tolerance=TUNING_TOLERANCE, dtype=dtype)
        evaluation = fit.evaluation()
        assert isinstance(evaluation, BasisEvaluation)
        if evaluation.fit.effective_dof() < _LIMITING_SHARE * len(evaluation.fit.L):
            return fit
        return tuner.with_lengths_times(fit, ratio**_LENGTH_POWER)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        return tuner.evaluate(*self._for_tuning(tuner.problem), start)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        origin = state["origin"] if state else problem.kernel.input_layout.centre(problem.X)
        return FeaturesPlan(problem, self, origin, int((state or {}).get("fitted_rows", problem.rows)))


def suits_sequences(problem: Problem, exact_rows: int) -> bool:
    """Whether the kernel has sequence parts and features, and the rows are too many or too long for an exact fit."""
    kernel = problem.kernel
    if not (sequence_parts(kernel) and all(node.has_features() for node in kernel.walk())):
        return False
    return problem.rows > exact_rows or exact_cost(kernel, problem.X) > _EXACT_PAIRS


class FeaturesPlan(BasisPlan):
    """Any rows beyond the first ``fitted_rows`` came with updates."""

    def __init__(self, problem: Problem, options: Features, origin: Tensor, fitted_rows: int) -> None:
        super().__init__(problem, options.num_rffs)
        self.options, self.origin, self.fitted_rows = options, origin, fitted_rows
        # New windows of a sequence have features of their own, but a far query's waves look like those of the data.
        self.guarded = any(isinstance(factor, Wave) for term in problem.bound_kernel().terms() for factor in term)

    def basis(self, kernel: Kernel) -> Basis:
        problem = self.problem
        basis = Fourier(kernel, self.origin, self.options.num_rffs, problem.seed)
        return _Spanned(basis, problem.X) if basis.size > 2 * problem.rows and not problem.stream else basis

    def weight_variance(self, L: Tensor) -> WeightVariance:
        rank = self.options.variance_rffs
        return CappedVariance(L, rank) if rank is not None and rank < len(L) else WeightVariance(L)

    def finish(self, posterior: BasisPosterior) -> Posterior:
        return Guarded(posterior, self.options.num_rffs, self.fitted_rows) if self.guarded else posterior

    def state(self) -> dict[str, Tensor]:
        return {"origin": self.origin, "fitted_rows": self.origin.new_tensor([self.fitted_rows])}


class _Spanned(Basis):
    """With more features than rows, only their span on those rows can be learnt. The rest is unexplained.

    The span moves with the hyperparameters, but to first order that changes nothing on the rows.
    """

    follows_rows = True

    def __init__(self, inner: Basis, X: Tensor) -> None:
        self.inner, self.size = inner, len(X)
        with torch.no_grad():
            self.axes = torch.linalg.qr(inner(X).mT).Q

    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        return self.inner(X, part) @ self.axes

    def prior(self, X: Tensor, part: Contribution = WHOLE, joint: bool = False) -> Tensor:
        return linalg.outer(self.inner(X, part), joint)
