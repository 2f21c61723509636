"""Bayesian linear regression on random Fourier features, with a guard for queries far from the data."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import exact_cost, sequence_parts
from gpframe.kernels.spectra import Wave
from gpframe.moments import Moments
from gpframe.solvers.approximated import Approximated
from gpframe.solvers.base import Plan, Posterior, Problem, Solver, Targets, Uncertainty
from gpframe.solvers.basis import (
    TUNING_TOLERANCE,
    Basis,
    BasisEvaluation,
    BasisPlan,
    BasisPosterior,
    WeightVariance,
    check_memory,
    signal_variance,
    sufficient_dtype,
)
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.exact import Exact
from gpframe.solvers.fourier import Fourier, feature_counts
from gpframe.solvers.tuning import Fit, Tuner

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
# The guard's exact GP has a row for every two features, so that it is the cheaper, but stays within these limits.
_ANCHORS = (256, 2048)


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
        return _CappedVariance(L, rank) if rank is not None and rank < len(L) else WeightVariance(L)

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


class _CappedVariance(WeightVariance):
    """With an upper bound on A⁻¹: exact in ``rank`` directions, and one flat level in the others.

    The exact ones are taken from both ends of the spectrum, split so as to widen intervals least.
    """

    def __init__(self, L: Tensor, rank: int) -> None:
        super().__init__(L)
        self.rank = rank

    @functools.cached_property
    def _bound(self) -> tuple[Tensor, Tensor, Tensor]:
        with torch.inference_mode(False):
            values, axes = torch.linalg.eigh(self.L @ self.L.mT)
            middle, running = len(values) - self.rank, torch.cat([values.new_zeros(1), values.cumsum(0)])
            start = int(((running[middle:] - running[:-middle]) / values[: self.rank + 1]).argmin())
            ends = [*range(start), *range(start + middle, len(values))]
            return axes[:, ends], 1 / values[ends] - 1 / values[start], 1 / values[start]

    def __call__(self, Phi: Tensor, joint: bool = False) -> Tensor:
        axes, excess, level = self._bound
        along = Phi @ axes
        return level * linalg.outer(Phi, joint) + (along * excess @ along.mT if joint else along.square() @ excess)


class Guarded(Posterior):
    """Blends into a small exact GP where a query is far from the data.

    Sinusoids never decay, so once the data has determined their weights they are overconfident everywhere else. An
    exact GP on a sample of the rows is not. It also measures how far a query is, by the odds of its unexplained to
    its explained variance. The blend begins where those odds exceed the sample's own leave-one-out odds.
    """

    def __init__(self, inner: BasisPosterior, num_rffs: int, fitted_rows: int) -> None:
        self.inner, self.problem, self.jitter, self.num_rffs = inner, inner.problem, inner.jitter, num_rffs
        self._updated_rows = inner.problem.rows - fitted_rows

    @functools.cached_property
    def _guard(self) -> tuple[Posterior, float, Tensor]:
        problem, targets = self.problem, self.inner.targets
        order, count = (
            np.random.default_rng(problem.seed).permutation(len(problem.X)),
            np.clip(self.num_rffs // 2, *_ANCHORS),
        )
        # Updates often go where there was no data, and may be too few to show in a sample. They are the last rows,
        # so the very newest are added, with a sample of the others.
        rest, first_update = order[count:], len(order) - self._updated_rows
        updates, newest = rest[rest >= first_update], np.arange(max(first_update, len(order) - _ANCHORS[0]), len(order))
        order = np.append(order[:count], np.union1d(updates[: _ANCHORS[0]], np.intersect1d(updates, newest)))
        with torch.inference_mode(False), torch.no_grad():
            rows = torch.as_tensor(order, device=problem.X.device)
            # A sample may not identify every coefficient of the mean, so their prior is wide and not flat.
            mean = replace(problem.mean, flat=False, variance=1e4 * problem.mean.variance)
            few = replace(problem, X=problem.X[rows], mean=mean if problem.mean.flat else problem.mean, stream=None)
            seen = Targets(targets.y[rows], targets.noise[rows])
            solver = Approximated(num_rffs=self.num_rffs) if sequence_parts(problem.kernel) else Exact()
            guard = (plan := solver.prepare(few)).at(self.inner.params, seen).posterior()
            prior = float(plan.problem.kernel.bind(self.inner.params).diag(few.X).mean())
            return guard, prior, _log_odds(guard.leave_one_out().variance, prior).quantile(0.99).clamp_max(3)

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        guard, prior, usual = self._guard
        found, safe = self.inner.predict(X, uncertainty, part), guard.predict(X, Uncertainty.VARIANCE)
        share = ((_log_odds(safe.variance, prior) - usual) / math.log(3)).clamp(0, 1)
        if not share.any():
            return found
        if uncertainty is Uncertainty.COVARIANCE or part.reference is not None:
            safe = guard.predict(X, uncertainty, part)
        mean = torch.lerp(found.mean, safe.mean, share)
        if uncertainty is Uncertainty.COVARIANCE:
            kept, given = (1 - share).sqrt(), share.sqrt()
            return Moments(mean, found.variance * kept * kept[:, None] + safe.variance * given * given[:, None])
        return Moments(
            mean, None if uncertainty is Uncertainty.NONE else torch.lerp(found.variance, safe.variance, share)
        )

    def leave_one_out(self) -> Moments:
        return self.inner.leave_one_out()

    def held_out(self, rows: Tensor) -> Moments:
        return self.inner.held_out(rows)

    def log_marginal_likelihood(self) -> float:
        return self.inner.log_marginal_likelihood()

    def misfit(self) -> float:
        return self.inner.misfit()

    def nbytes(self) -> int:
        return self.inner.nbytes() + 8 * min(self.num_rffs // 2, len(self.problem.X)) ** 2

    def row_cost(self) -> int:
        return max(self.num_rffs, _ANCHORS[0])

    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: Plan | None = None
    ) -> Posterior | None:
        return self.inner.extended(problem, targets, X, added, plan)

    def state(self) -> dict[str, Tensor]:
        return self.inner.state()


def _log_odds(variance: Tensor, prior: float) -> Tensor:
    return torch.logit((variance / prior).clamp(1e-15, 1 - 1e-9))
