"""An exact GP on some of the rows, which takes over from random features where they cannot be trusted."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.sequences import sequence_parts
from gpframe.moments import Moments
from gpframe.solvers.approximated import Approximated
from gpframe.solvers.base import Plan, Posterior, Problem, Targets, Uncertainty
from gpframe.solvers.basis import BasisPosterior
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.exact import Exact

# The guard's exact GP has a row for every two features, so that it is the cheaper, but stays within these limits.
_ANCHORS = (256, 2048)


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
