"""Bayesian linear regression on random Fourier features, with a guard for queries far from the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import exact_cost, sequence_parts
from gpframe.kernels.spectra import Wave
from gpframe.solvers.approximated import Approximated
from gpframe.solvers.base import Plan, Posterior, Problem, Solver, Targets
from gpframe.solvers.basis import (
    TUNING_TOLERANCE,
    Basis,
    BasisEvaluation,
    BasisPlan,
    BasisPosterior,
    Sums,
    check_memory,
    sufficient_dtype,
)
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.fourier import Fourier, feature_counts
from gpframe.solvers.guard import Guarded
from gpframe.solvers.single import lower_gram
from gpframe.solvers.sketch import Sketch
from gpframe.solvers.tuning import Calibration, Fit, Tuner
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
# Up to this many rows every step is quick enough in float64, so a fit takes no short cuts that would round it.
_FEW_ROWS = 4000
# Checking the rounding of float32 pays once a pass over the rows takes this many multiplications.
_SINGLE_WORK = 1e9
# Sums in float32 are taken this many rows at a time, so that adding them up in float64 costs little.
_SINGLE_CHUNK = 1024
# Rounding the features to float32 acts as noise. It may add this share to the noise's variance, on this many rows.
_SINGLE_NOISE, _CHECKED_ROWS = 1e-4, 64
# A gradient in float32 holds y's variance and the noise's inverse, so that variance must be within this factor of 1.
_SINGLE_RANGE = 1e20
# A gradient from such sums is off by about 1e-9 of the trace of ΦᵀD⁻¹Φ, so tuning takes them only up to this trace.
_SINGLE_TRACE = 1e10
# A climb on thousands of rows stops when a step promises less than this many nats, which is 0.1% of the error.
_SINGLE_TOLERANCE = 8.0
# The first climb has at least this many features. The steps of fewer would hardly be quicker.
_FIRST_FEATURES = 512
# Trial fits give a sequence kernel this many features, which is enough to find the right mode.
_TRIAL_FEATURES = 512
# An exact matrix of this many pairs of windows takes about half a second, and a fit needs dozens.
_EXACT_PAIRS = 1e8


@dataclass(frozen=True, eq=False, repr=False)
class Features(Solver):
    """Random Fourier features, for kernels with a spectrum, in O(nm²) time.

    Args:
        num_rffs: The number of features. Linear terms take one for each column, and the rest are random.
        variance_rffs: A cap on the rank used for variances. It may widen intervals, and narrows them only by the error
            of the random sketch that a fit of more than 4,000 rows uses.
        tuning_rows: How many rows to learn the hyperparameters from. More find shorter length scales in rough data.
    """

    quality = "approximation"
    streams = True
    low_rank = True
    num_rffs: int = 2048
    variance_rffs: int | None = None
    tuning_rows: int | None = None
    _values_only: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        require_count(self.num_rffs, "num_rffs", 2)
        for name in ("variance_rffs", "tuning_rows"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name)

    def for_values(self) -> "Features":
        """An equal solver for values that nothing differentiates. It adds up many rows in float32 if that will do."""
        object.__setattr__(twin := replace(self), "_values_only", True)
        return twin

    def check(self, problem: Problem) -> None:
        if any(feature_counts(problem.bound_kernel(), problem.X[:1], self.num_rffs)):
            check_memory(problem, min(self.num_rffs, 2 * problem.rows), "num_rffs")

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        if not problem.stream and _checks_rounding(problem, self.num_rffs, problem.rows):
            return problem.dtype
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
        fewer = _halved(problem, m, _TUNING_FEATURES)
        return Features(fewer), self.tuning_rows or max(_TUNING_ROWS_EACH * fewer, int(_TUNING_WORK / fewer**2))

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        solver, rows = self._for_tuning(problem := tuner.problem)
        ratio = self.num_rffs / solver.num_rffs
        rows, precise = min(rows, len(problem.X)), ratio == 1 and problem.rows <= _FEW_ROWS
        if isinstance(solver, Features) and _checks_rounding(problem, solver.num_rffs, rows) and not precise:
            fit = _climb_in_single(tuner, solver.num_rffs, rows, start)
        else:
            fit = tuner.climb(solver, rows, start, tolerance=TUNING_TOLERANCE)
        if ratio == 1 or problem.latent:
            return fit
        evaluation = fit.evaluation()
        assert isinstance(evaluation, BasisEvaluation)
        if evaluation.fit.effective_dof() < _LIMITING_SHARE * len(evaluation.fit.L):
            return fit
        return tuner.with_lengths_times(fit, ratio**_LENGTH_POWER)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        solver, rows = self._for_tuning(tuner.problem)
        return tuner.evaluate(solver.for_values() if isinstance(solver, Features) else solver, rows, start)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        origin = state["origin"] if state else problem.kernel.input_layout.centre(problem.X)
        fitted_rows = int((state or {}).get("fitted_rows", problem.rows))
        return FeaturesPlan(problem, self, origin, fitted_rows, sketched=not state or "sketched" in state)


def _halved(problem: Problem, num_rffs: int, fewest: int) -> int:
    """Half the random features, but at least ``fewest`` of them. A linear term keeps its columns."""
    random = sum(feature_counts(problem.bound_kernel(), problem.X[:1], num_rffs))
    return num_rffs - random + max(min(random, fewest), random // 2)


def _climb_in_single(tuner: Tuner, num_rffs: int, rows: int, start: Fit) -> Fit:
    """The pilot knows nothing of the features' own error, so its noise is far too low.

    The many steps that this takes are made with half the features and half the rows, at an eighth of the cost.
    """
    fewer, rounds = _halved(tuner.problem, num_rffs, _FIRST_FEATURES), 2
    if fewer < num_rffs <= rows / 4 and _checks_rounding(tuner.problem, fewer, rows // 2):
        start, rounds = _climb_in_single(tuner, fewer, rows // 2, start), 1
    return tuner.climb(Features(num_rffs), rows, start, rounds=rounds, tolerance=_SINGLE_TOLERANCE, dtype=torch.float32)


def _checks_rounding(problem: Problem, num_rffs: int, rows: int) -> bool:
    """Whether sums of so many rows in float32 are checked, and taken again in float64 if they are too coarse."""
    # A latent likelihood's noise changes at every step, and its plan keeps the features between them.
    return not problem.latent and 2 * rows >= num_rffs and rows * num_rffs**2 > _SINGLE_WORK


def suits_sequences(problem: Problem, exact_rows: int) -> bool:
    """Whether the kernel has sequence parts and features, and the rows are too many or too long for an exact fit."""
    kernel = problem.kernel
    if not (sequence_parts(kernel) and all(node.has_features() for node in kernel.walk())):
        return False
    return problem.rows > exact_rows or exact_cost(kernel, problem.X) > _EXACT_PAIRS


class FeaturesPlan(BasisPlan):
    """Any rows beyond the first ``fitted_rows`` came with updates.

    ``sketched`` allows many rows a sketch and a guard for the rare ones. A model that was saved without them predicts
    as it always has.
    """

    def __init__(self, problem: Problem, options: Features, origin: Tensor, fitted_rows: int, sketched: bool) -> None:
        # A stream's first chunk need not be like its others.
        checks = not problem.stream and _checks_rounding(problem, options.num_rffs, problem.rows)
        super().__init__(problem, options.num_rffs, torch.float64 if checks else None)
        self._values_in_single = checks and (problem.dtype == torch.float32 or problem.rows > _FEW_ROWS)
        asked = problem.dtype == torch.float32 or options._values_only
        self._in_single = asked and self._values_in_single
        self.options, self.origin, self.fitted_rows, self.sketched = options, origin, fitted_rows, sketched
        # New windows of a sequence have features of their own, but a far query's waves look like those of the data.
        self.guarded = any(isinstance(factor, Wave) for term in problem.bound_kernel().terms() for factor in term)

    def basis(self, kernel: Kernel) -> Basis:
        problem = self.problem
        basis = Fourier(kernel, self.origin, self.options.num_rffs, problem.seed)
        if basis.size <= 2 * problem.rows or problem.stream:
            return basis
        # A gradient asks again for the basis that was just evaluated, and finding the span is most of the work.
        if (known := self._basis) and known[0] == kernel.bound_params().tolist() and isinstance(known[1], _Spanned):
            return _Spanned(basis, known[1].axes)
        with torch.no_grad():
            axes = torch.linalg.qr(basis(problem.X).mT).Q
        return _Spanned(basis, axes)

    def own_sums(self, basis: Basis, params: Tensor, targets: Targets) -> Sums:
        # Only exact features may be far fewer than were asked for.
        tries = self._in_single and _checks_rounding(self.problem, basis.size, self.problem.rows)
        return (self._single_sums(basis, targets) if tries else None) or super().own_sums(basis, params, targets)

    def _single_sums(self, basis: Basis, targets: Targets) -> Sums | None:
        X, mean, noise, rounded = self.problem.X, self.problem.mean, self.floored(targets.noise), basis.rounded()
        count = math.ceil(len(X) / (_SINGLE_CHUNK * linalg.device_factor(X.device)))

        def chunk(first: int) -> tuple[Tensor, Tensor]:
            """Rows from all over the table, so that the chunks are alike even if it is sorted."""
            rows, y, weight = X[first::count], targets.y[first::count], noise[first::count, None].rsqrt()
            return rounded(rows) * weight.float(), mean.columns(rows, y) * weight

        few = slice(None, None, math.ceil(len(X) / _CHECKED_ROWS))
        Phi = basis(X[few])
        rounding, signal = (float((linalg.outer(A) / noise[few]).mean()) for A in (Phi - rounded(X[few]), Phi))
        if not (rounding < _SINGLE_NOISE and 1 / _SINGLE_RANGE < mean.variance < _SINGLE_RANGE):
            return None
        if self.problem.dtype == torch.float32 and signal * len(X) > _SINGLE_TRACE:
            return None
        if (gram := lower_gram(map(chunk, range(count)), count)) is None:
            return None
        return Sums(gram, torch.stack([noise.new_tensor(len(X)), noise.log().sum(), noise.new_zeros(())]), single=True)

    def calibration(self, params: Tensor, targets: Targets, tuned_here: bool) -> Calibration | None:
        """Its sums are the ones that the model keeps. Nothing differentiates them, so float32 will do."""
        before, self._in_single = self._in_single, self._values_in_single
        try:
            return super().calibration(params, targets, tuned_here)
        finally:
            self._in_single = before

    def weight_variance(self, L: Tensor) -> WeightVariance:
        rank = self.options.variance_rffs
        return CappedVariance(L, rank) if rank is not None and rank < len(L) else WeightVariance(L)

    def finish(self, posterior: BasisPosterior) -> Posterior:
        if not self.guarded:
            return posterior
        many = self.sketched and len(self.problem.X) > _FEW_ROWS and not posterior.basis.follows_rows
        sketch = Sketch(posterior, self.options.variance_rffs) if many else None
        return Guarded(posterior, self.options.num_rffs, self.fitted_rows, sketch)

    def state(self) -> dict[str, Tensor]:
        state = {"origin": self.origin, "fitted_rows": self.origin.new_tensor([self.fitted_rows])}
        return state | {"sketched": self.origin.new_ones(1)} if self.sketched else state


class _Spanned(Basis):
    """With more features than rows, only their span on those rows can be learnt. The rest is unexplained.

    The span moves with the hyperparameters, but to first order that changes nothing on the rows.
    """

    follows_rows = True

    def __init__(self, inner: Basis, axes: Tensor) -> None:
        self.inner, self.axes, self.size = inner, axes, axes.shape[1]

    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        return self.inner(X, part) @ self.axes

    def prior(self, X: Tensor, part: Contribution = WHOLE, joint: bool = False) -> Tensor:
        return linalg.outer(self.inner(X, part), joint)
