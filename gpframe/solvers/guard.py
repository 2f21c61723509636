"""An exact GP on some of the rows, which takes over from random features where they cannot be trusted."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.sequences import sequence_parts
from gpframe.moments import Moments
from gpframe.solvers.approximated import Approximated
from gpframe.solvers.base import Plan, Posterior, Problem, Targets, Uncertainty
from gpframe.solvers.basis import BasisPosterior
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.exact import Exact
from gpframe.solvers.fourier import Fourier
from gpframe.solvers.sketch import Sketch

# The exact GP has a row for every two features, so that it is the cheaper, but stays within these limits.
_SAMPLE_ROWS = (256, 2048)
# A row's distance from the sample is taken from this many of its rows, which costs a tenth of the features' mean.
_LANDMARKS = 256
# At most this share of the rows count as outlying, so the exact GP is asked about no more of the usual queries.
_OUTLYING_SHARE = 0.025
# Squared distances below this, in radians, are rounding. With few distinct rows, every row is that near a landmark.
_SAME_PLACE = 1e-9
# The exact GP's share rises over at least this share of the squared distance, so that ties leave no step.
_NARROWEST = 0.1


class Guard:
    """An exact GP on a sample of the rows, and its share in each prediction.

    Sinusoids never decay, so once the data has determined their weights they are overconfident everywhere else. An
    exact GP is not. It also measures how far a query is, by the odds of its unexplained to its explained variance. It
    takes over where those odds exceed its own rows' leave-one-out odds.

    A small sample misses the rare rows, such as the tails of skewed columns. So with ``many`` rows the exact
    GP also gets the rows that lie farthest from the sample, and is asked only about queries that lie as far. Among
    those rows it has at least the share that gives the least leave-one-out error.
    """

    def __init__(self, features: BasisPosterior, num_rffs: int, fitted_rows: int, many: bool) -> None:
        problem, targets = features.problem, features.targets
        X, count = problem.X, int(np.clip(num_rffs // 2, *_SAMPLE_ROWS))
        order = np.random.default_rng(problem.seed).permutation(len(X))
        sample = _with_updates(order, max(count // 2, _LANDMARKS) if many else count, problem.rows - fitted_rows)
        rows = torch.as_tensor(sample, device=X.device)
        self.outskirts, self.least_share = None, 0.0
        if many and isinstance(features.basis, Fourier):
            most = min(count, math.ceil(_OUTLYING_SHARE * len(X)))
            self.outskirts = _Outskirts(features.basis, X, rows[:_LANDMARKS], most)
            rows = torch.cat([self.outskirts.rows, rows[~torch.isin(rows, self.outskirts.rows)]])
        # A sample may not identify every coefficient of the mean, so their prior is wide and not flat.
        wide = replace(problem.mean, flat=False, variance=1e4 * problem.mean.variance)
        mean = wide if problem.mean.flat else problem.mean
        few = replace(problem, X=X[rows], mean=mean, dtype=features.plan.dtype, stream=None)
        solver = Approximated(num_rffs=num_rffs) if sequence_parts(problem.kernel) else Exact()
        plan = solver.prepare(few)
        self.exact = plan.at(features.params, Targets(targets.y[rows], targets.noise[rows])).posterior()
        self.prior = float(plan.problem.kernel.bind(features.params).diag(few.X).mean())
        left_out = self.exact.leave_one_out()
        self.usual = self._log_odds(left_out.variance).quantile(0.99).clamp_max(3)
        if self.outskirts:
            rows = self.outskirts.rows
            own, scale = features.held_out(rows).mean, features.plan.floored(targets.noise[rows]).rsqrt()
            change = self.outskirts.depth(X[rows]) * (left_out.mean[: len(rows)] - own) * scale
            best = change @ ((targets.y[rows] - own) * scale) / (change @ change)
            self.least_share = float(best.nan_to_num().clamp(0, 1))

    def _log_odds(self, variance: Tensor) -> Tensor:
        return torch.logit((variance / self.prior).clamp(1e-15, 1 - 1e-9))

    def _share(self, X: Tensor) -> tuple[Tensor, Moments]:
        safe = self.exact.predict(X, Uncertainty.VARIANCE)
        share = ((self._log_odds(safe.variance) - self.usual) / math.log(3)).clamp(0, 1)
        return self.least_share + (1 - self.least_share) * share, safe

    def blended(self, found: Moments, X: Tensor, uncertainty: Uncertainty, part: Contribution) -> Moments:
        """What the features have ``found`` at X, with the exact GP's share."""
        depth = self.outskirts.depth(X) if self.outskirts else X.new_ones(len(X))
        if not len(rows := depth.nonzero()[:, 0]):
            return found
        share, safe = self._share(X[rows])
        if not (share := share * depth[rows]).any():
            return found
        if uncertainty is Uncertainty.COVARIANCE:
            share, safe = torch.zeros_like(depth).index_put((rows,), share), self.exact.predict(X, uncertainty, part)
            kept, given = (1 - share).sqrt(), share.sqrt()
            covariance = found.variance * kept * kept[:, None] + safe.variance * given * given[:, None]
            return Moments(torch.lerp(found.mean, safe.mean, share), covariance)
        if not part.whole:
            safe = self.exact.predict(X[rows], uncertainty, part)

        def blend(own: Tensor, other: Tensor) -> Tensor:
            return own.index_put((rows,), torch.lerp(own[rows], other, share))

        variance = None if uncertainty is Uncertainty.NONE else blend(found.variance, safe.variance)
        return Moments(blend(found.mean, safe.mean), variance)


def _with_updates(order: np.ndarray, count: int, updated_rows: int) -> np.ndarray:
    """Updates often go where there was no data, and may be too few to show in a sample.

    They are the last rows. So the first ``count`` of ``order`` are joined by the very newest, and by some others.
    """
    rest, first, most = order[count:], len(order) - updated_rows, _SAMPLE_ROWS[0]
    updates, newest = rest[rest >= first], np.arange(max(first, len(order) - most), len(order))
    return np.append(order[:count], np.union1d(updates[:most], np.intersect1d(updates, newest)))


class _Outskirts:
    """The ``rows`` that are farthest from their nearest landmark, and the region in which they lie."""

    def __init__(self, basis: Fourier, X: Tensor, landmarks: Tensor, count: int) -> None:
        self.basis, points = basis, basis.coordinates(X[landmarks])
        self.squares, self.minus_twice = linalg.outer(points), (-2 * points.mT).contiguous()
        chunks = X.split(linalg.chunk_rows(len(points), X.device))
        distances, self.rows = torch.cat([self._squared_distance(chunk) for chunk in chunks]).topk(count)
        self.edge = float(distances[-1]) + _SAME_PLACE
        self.width = max(float(distances[count // 2]) - self.edge, _NARROWEST * self.edge)

    def _squared_distance(self, X: Tensor) -> Tensor:
        points = self.basis.coordinates(X)
        return torch.addmm(self.squares, points, self.minus_twice).amin(1) + linalg.outer(points)

    def depth(self, X: Tensor) -> Tensor:
        """0 up to the nearest of those rows, and 1 beyond their median."""
        return ((self._squared_distance(X) - self.edge) / self.width).clamp(0, 1)


class Guarded(Posterior):
    """The posterior of random features, blended with its :class:`Guard`. It has a ``sketch`` if the rows are many."""

    def __init__(self, inner: BasisPosterior, num_rffs: int, fitted_rows: int, sketch: Sketch | None) -> None:
        self.inner, self.problem, self.jitter = inner, inner.problem, inner.jitter
        self.num_rffs, self.fitted_rows, self.sketch = num_rffs, fitted_rows, sketch

    @functools.cached_property
    def guard(self) -> Guard:
        with torch.inference_mode(False), torch.no_grad():
            return Guard(self.inner, self.num_rffs, self.fitted_rows, many=self.sketch is not None)

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        if self.sketch and uncertainty is Uncertainty.NONE and part.whole:
            return self.guard.blended(Moments(self.sketch.mean(X), None), X, uncertainty, part)
        return self.guard.blended(self.inner.predict(X, uncertainty, part), X, uncertainty, part)

    def beside_noise(self) -> Posterior:
        """The same posterior, for variances that are to be added to the noise's."""
        return _Sketched(self) if self.sketch else self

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
        return max(self.num_rffs, _SAMPLE_ROWS[0])

    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: Plan | None = None
    ) -> Posterior | None:
        return self.inner.extended(problem, targets, X, added, plan)

    def state(self) -> dict[str, Tensor]:
        return self.inner.state()


class _Sketched(Posterior):
    """Only for predictions, whose variances come from the sketch."""

    def __init__(self, whole: Guarded) -> None:
        self.whole, self.problem = whole, whole.problem

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        whole, wanted = self.whole, uncertainty is Uncertainty.VARIANCE and part.whole
        if wanted and whole.sketch and (found := whole.sketch.moments(X)):
            return whole.guard.blended(found, X, uncertainty, part)
        return whole.predict(X, uncertainty, part)

    def row_cost(self) -> int:
        return self.whole.row_cost()
