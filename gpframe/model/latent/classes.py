"""The posteriors of many classes from one kernel matrix, in place of an n×n factorisation for each.

Against a class, most rows are confidently ruled out, and their pseudo-observations have almost no precision. So each
class keeps its m most precise rows, and every other row hands precision to the nearest of those. That approximates only
the variances: the means still answer to every row. Products with K serve all the classes at once.

K includes the prior of the mean's coefficients. Tensors have a row for each class, or are those rows end to end.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Regression
from gpframe.model.latent import variational
from gpframe.model.latent.ascent import Ascent
from gpframe.moments import Moments
from gpframe.solvers.base import Need, Plan, Posterior, Targets, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.exact import ExactPlan
from gpframe.solvers.latest import Latest

# The classes' factors together hold this many times n² numbers, which also bounds the cost of a prediction.
_MATRICES = 4
# At its peak a fit holds those, K, and the temporaries that build it.
_PEAK = _MATRICES + 3
# A class keeps at least this many rows. A factor of that size takes under a millisecond.
_FEWEST_KEPT = 256
# While a class would keep more than this share of the rows, its own n×n factorisation is as quick.
_MOST_KEPT = 0.5
# A row that has handed over its precision is left with this much, over the prior variance of the mean.
_NO_PRECISION = 1e-10
# The kept rows are chosen anew for this many factorisations. After that, rows at the margin would only swap to and fro.
_CHOICES = 4
# The precision of a pseudo-observation where the odds are even.
_EVEN_PRECISION = 0.25


def kept_rows(plan: Plan, classes: int) -> int | None:
    """How many rows each class keeps, or None if it keeps them all or the plan has its own approximation."""
    n = len(plan.problem.X)
    count = max(math.ceil(n * math.sqrt(_MATRICES / classes)), _FEWEST_KEPT)
    return count if isinstance(plan, ExactPlan) and count <= _MOST_KEPT * n else None


def sites(plan: Plan, likelihood: Likelihood, logs: Tensor, labels: Tensor) -> list[variational.Sites]:
    """Each class's pseudo-observations. ``labels`` is 1 for its own rows, and 0 for the others."""
    ascent = _JointAscent(plan, likelihood, logs, labels)
    cavity, precision = variational.refine(ascent).cavity, ascent.handed_over
    parts = ascent.f + ascent.a / precision, 1 / precision, cavity.mean, cavity.variance
    rows = zip(*(part.view_as(labels) for part in parts), strict=True)
    return [variational.Sites(y, known, cavity=Moments(mean, variance)) for y, known, mean, variance in rows]


def shared_posteriors(plan: Plan, logs: Tensor, targets: Sequence[Targets]) -> list[Posterior]:
    """The same regressions as the plan's own, if the targets come from :func:`sites`. Otherwise there are none."""
    count, weak = kept_rows(plan, max(len(targets), 1)), plan.problem.mean.variance / _NO_PRECISION / 2
    if count is None or any(int((one.noise < weak).sum()) > count for one in targets):
        return []
    shared = _Regressions(_Prior(plan, logs), targets, count)
    return [_ClassPosterior(shared, index) for index in range(len(targets))]


def posteriors(plan: Plan, logs: Tensor, targets: Sequence[Targets]) -> list[Posterior]:
    """One for each latent function: shared where many classes allow that, and otherwise the plan's own."""
    return shared_posteriors(plan, logs, targets) or [plan.at(logs, one).posterior() for one in targets]


class _Prior:
    def __init__(self, plan: Plan, logs: Tensor) -> None:
        self.plan, self.logs, self.problem, self.kernel = plan, logs, plan.problem, plan.problem.kernel.bind(logs)
        n, way_out = len(self.problem.X), "Use solver='auto', 'neighbors' or 'sparse'"
        self.problem.require_memory(_PEAK * 8 * n * n, f"An exact fit of many classes on {n:,} rows", way_out)

    def covariances(self, X: Tensor) -> Tensor:
        """With a row for each training row, and a column for each row of X."""
        mean, rows = self.problem.mean, self.problem.X
        return torch.addmm(self.kernel.matrix(rows, X), mean.basis(rows), mean.basis(X).mT, alpha=mean.variance)

    def variances(self, X: Tensor) -> Tensor:
        mean = self.problem.mean
        return WHOLE.variance(self.kernel, X) + mean.variance * linalg.outer(mean.basis(X))


class _Factors:
    """For each class, its kept rows and the inverse of the Cholesky factor of their covariance plus their noise."""

    def __init__(self, K: Tensor, rows: Tensor, noise: Tensor) -> None:
        self.rows = rows
        self.roots = K.new_empty(*rows.shape, rows.shape[1])
        identity = torch.eye(rows.shape[1], dtype=K.dtype, device=K.device)
        for own, variances, root in zip(rows, noise.gather(1, rows), self.roots, strict=True):
            L = linalg.cholesky(K[own[:, None], own] + variances.diag())
            root.copy_(torch.linalg.solve_triangular(L, identity, upper=False))

    def solve(self, B: Tensor) -> Tensor:
        """Each class's precision times its row of B. It is zero at the rows that are not kept."""
        whitened = B.gather(1, self.rows)[:, None] @ self.roots.mT
        return torch.zeros_like(B).scatter(1, self.rows, (whitened @ self.roots)[:, 0])

    def explained(self, covariances: Tensor, classes: slice = slice(None)) -> Iterator[Tensor]:
        """By how much each class's rows reduce the variances of the points with these prior covariances."""
        for own, root in zip(self.rows[classes], self.roots[classes], strict=True):
            yield (root @ covariances[own]).square().sum(0)


class _JointAscent(Ascent):
    """All the classes as one latent function, whose covariance has a block K for each."""

    def __init__(self, plan: Plan, likelihood: Likelihood, logs: Tensor, labels: Tensor) -> None:
        self._K, self._classes = _Prior(plan, logs).covariances(plan.problem.X), len(labels)
        self._choices_left = _CHOICES
        shares = labels.mean(1, keepdim=True).clamp(1 / labels.shape[1], 0.5)
        precision = torch.where(labels > 0, _EVEN_PRECISION, shares * (1 - shares))
        start = Targets((shares.logit() + (labels - shares) / precision).flatten(), 1 / precision.flatten())
        super().__init__(plan, likelihood, logs, labels.flatten(), start)

    def _by_class(self, values: Tensor) -> Tensor:
        return values.view(self._classes, -1)

    def _start(self, targets: Targets) -> tuple[Tensor, Tensor]:
        x, a = self.solve((targets.y - self._offset) / targets.known)
        return self._offset + x, a

    def factorize(self, targets: Targets, need: Need = Need.VALUE) -> None:
        vars(self).pop("_factors", None)  # So that only one set is held at a time.
        wanted = self._by_class(1 / targets.known)
        if self._choices_left:
            self._choose(wanted)
        precision = torch.full_like(wanted, _NO_PRECISION / self.plan.problem.mean.variance)
        precision.scatter_add_(1, self._nearest, self._shares * wanted)
        self._factors = _Factors(self._K, self._rows, 1 / precision)
        self.targets, self.handed_over = targets, precision.flatten()

    def _choose(self, precision: Tensor) -> None:
        """Each class's kept rows, the nearest of them to every row, and the share of its precision that goes there."""
        K, mean, count = self._K, self.plan.problem.mean, kept_rows(self.plan, self._classes)
        assert count is not None
        self._rows, half = precision.topk(count, sorted=False).indices, K.diagonal() / 2
        # Half the squared distance between two latent values is the mean of their variances less their covariance.
        nearest = [own[K[own].sub_(half[own, None]).max(0).indices].index_copy_(0, own, own) for own in self._rows]
        self._nearest, H = torch.stack(nearest), mean.basis(self.plan.problem.X) * math.sqrt(mean.variance)
        # The share is the squared correlation under the kernel alone. That of the mean would make all rows seem alike.
        variances = K.diagonal() - linalg.outer(H)
        between = K.gather(0, self._nearest) - torch.stack([torch.linalg.vecdot(H[own], H) for own in nearest])
        shares = (between.square() / (variances * variances[self._nearest])).nan_to_num(1).clamp(0, 1)
        self._shares, self._choices_left = shares.scatter(1, self._rows, 1.0), self._choices_left - 1

    def solve(self, force: Tensor) -> tuple[Tensor, Tensor]:
        force = self._by_class(force)
        u = force - self._factors.solve(force @ self._K)
        return (u @ self._K).flatten(), u.flatten()

    def variances(self) -> Tensor:
        return torch.cat([self._K.diagonal() - part for part in self._factors.explained(self._K)])

    def unexplained(self) -> float:
        return 0.0


class _Regressions:
    """Every class's posterior."""

    def __init__(self, prior: _Prior, targets: Sequence[Targets], count: int) -> None:
        X, noise = prior.problem.X, torch.stack([one.noise for one in targets])
        self.prior, self.targets, K = prior, targets, prior.covariances(X)
        self.factors = _Factors(K, noise.topk(count, largest=False, sorted=False).indices, noise)
        residuals = torch.stack([one.y for one in targets]) - prior.problem.mean.offset(X)
        # The noise of a row that is not kept dwarfs K, so its weight is its residual over that noise.
        weights = (residuals / noise).scatter(1, self.factors.rows, 0.0)
        self.weights = weights + self.factors.solve(residuals - weights @ K)
        self._latest = Latest[Moments]()

    def moments(self, X: Tensor, uncertainty: Uncertainty, classes: slice) -> Moments:
        covariances = self.prior.covariances(X)
        mean = self.prior.problem.mean.offset(X) + self.weights[classes] @ covariances
        if uncertainty is Uncertainty.NONE:
            return Moments(mean)
        return Moments(mean, self.prior.variances(X) - torch.stack([*self.factors.explained(covariances, classes)]))

    def predict(self, X: Tensor, uncertainty: Uncertainty, index: int) -> Moments:
        if X.requires_grad:  # A graph cannot be used again.
            found, index = self.moments(X, uncertainty, slice(index, index + 1)), 0
        else:
            found = self._latest.get(X, lambda: self.moments(X, uncertainty, slice(None)), uncertainty)
        return Moments(found.mean[index], None if found.spread is None else found.spread[index])


class _ClassPosterior(Posterior):
    def __init__(self, shared: _Regressions, index: int) -> None:
        self.shared, self.index, self.problem = shared, index, shared.prior.problem

    def _alone(self) -> Posterior:
        """The same by the solver, for what is seldom asked."""
        prior = self.shared.prior
        return prior.plan.at(prior.logs, self.shared.targets[self.index]).posterior()

    @functools.cached_property
    def regression(self) -> Regression:  # type: ignore[override]
        return self._alone().regression

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        if part is not WHOLE or uncertainty is Uncertainty.COVARIANCE:
            return self._alone().predict(X, uncertainty, part)
        return self.shared.predict(X, uncertainty, self.index)

    def leave_one_out(self) -> Moments:
        found = self.predict(self.problem.X, Uncertainty.VARIANCE)
        return variational.cavity(found, self.shared.weights[self.index], 1 / self.shared.targets[self.index].noise)

    def log_marginal_likelihood(self) -> float:
        return self._alone().log_marginal_likelihood()

    def nbytes(self) -> int:
        return self.shared.factors.roots[self.index].nbytes

    def row_cost(self) -> int:
        """One class's own. Chunks are then large, and a few thousand rows are a prediction that all classes share."""
        return self.shared.factors.rows.shape[1]
