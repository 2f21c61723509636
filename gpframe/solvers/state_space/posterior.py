"""Predictions from the filter at the row before each query, and the smoother at the row after it.

The symbols are those of :mod:`.kalman` and :mod:`.factors`.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.moments import Moments
from gpframe.solvers.base import Posterior, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.state_space import stacks
from gpframe.solvers.state_space.factors import Factors
from gpframe.solvers.state_space.kalman import Filter, Smoothed, prior_times
from gpframe.solvers.state_space.ordering import Ordering
from gpframe.solvers.state_space.scans import Chain, advance


@dataclass(frozen=True)
class _States:
    """The moving state at some queries.

    Attributes:
        mean: Given all the rows, for each column.
        P: Its covariance given the earlier rows.
        left: I - PN, which turns that into its covariance given all of them.
        arrival: The map from the prediction's error at the row before it to its own.
        departure: The map from that to the error at the row after it.
    """

    h: Tensor
    mean: Tensor
    P: Tensor
    left: Tensor
    arrival: Tensor
    departure: Tensor


class _Smoother:
    """The moving state given some columns. It is differentiable in the queries."""

    def __init__(self, filter: Filter, columns: Tensor, starts: Tensor) -> None:
        self.filter, self.system, self.columns = filter, filter.system, columns
        self._times = filter.X[:, self.system.column].contiguous()
        self._known = [found if filter.keeps else found.edges for found in filter.smooth(columns, starts)][::-1]

    def _smoothed(self, index: int) -> Smoothed:
        known = self._known[index]
        return known if isinstance(known, Smoothed) else Smoothed(self.filter.segment(index), self.columns, known)

    def rows_before(self, X: Tensor) -> Tensor:
        """How many rows are no later than each query."""
        return torch.searchsorted(self._times, X.detach()[:, self.system.column].contiguous(), right=True)

    def states(self, X: Tensor) -> Iterator[_States]:
        """In chunks, for queries in time order."""
        before = self.rows_before(X)
        ends = torch.searchsorted(before, before.new_tensor([rows.stop for rows in self.filter.spans]), right=True)
        for index, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < stop:
                smoothed = self._smoothed(index)
                for some in linalg.spans(stop - start, self.system.segment_rows):
                    yield self._between(smoothed, X[start:stop][some], before[start:stop][some])

    def _between(self, smoothed: Smoothed, X: Tensor, before: Tensor) -> _States:
        segment, rows = smoothed.segment, self.filter.X
        first, last = (before == 0)[:, None], (before == len(rows))[:, None]
        earlier = torch.where(first, X, rows[(before - 1).clamp_min(0)])
        h, onward = self.system.at(X, torch.where(last, X, rows[before.clamp_max(len(rows) - 1)]))
        inward = self.system.at(earlier, X)[1]
        after = before - segment.rows.start
        k, first = (after - 1).clamp_min(0), first[..., None]
        # One step of the filter from the row before. A query before all the rows has its prior instead.
        scale = segment.noise[k].rsqrt()
        P, gain, _ = advance(segment.P[k], segment.h[k] * scale, inward.A, inward.Q)
        arrival, m = inward.A - gain * scale * segment.h[k], inward.A @ smoothed.m[k] + gain * scale * smoothed.v[k]
        P, m = torch.where(first, onward.P, P), torch.where(first, 0, m)
        carried = P @ onward.A.mT
        left = torch.eye(segment.size, dtype=P.dtype, device=P.device) - carried @ smoothed.N[after] @ onward.A
        return _States(h, m + carried @ smoothed.r[after], P, left, arrival, onward.A)

    def moments(self, X: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The readout of the state's masked entries: its mean for each column, and its variance."""
        order = Ordering(X[:, self.system.column])
        means, variances = [X.new_zeros(0, self.columns.shape[1])], [X.new_zeros(0)]
        for found in self.states(order.sorted(X)):
            h = found.h * mask
            means.append((h @ found.mean)[:, 0])
            variances.append((h @ found.left @ (found.P @ h.mT))[:, 0, 0])
        return order.unsorted(torch.cat(means)), order.unsorted(torch.cat(variances))

    def covariance(self, X: Tensor) -> Tensor:
        """Of the readouts. For an earlier query i and a later j it is h (I - PN) at j, times G, times Phᵀ at i.

        G is the product of the maps that carry a prediction's error from i to j.
        """
        order, d = Ordering(X[:, self.system.column]), self.system.size
        X = order.sorted(X)
        chunks, before = list(self.states(X)), self.rows_before(X)
        h, P, left, arrival, departure = (
            torch.cat([getattr(chunk, name) for chunk in chunks]) for name in ("h", "P", "left", "arrival", "departure")
        )
        after = torch.arange(1, len(X) + 1, device=X.device).clamp_max(len(X) - 1)
        across = (arrival @ self._products(before))[after] @ departure
        G = torch.where((before == before[after])[:, None, None], self.system.at(X, X[after])[1].A, across)
        chain, readers, sources = Chain(G), h @ left, P @ h.mT
        identity, bands = torch.eye(len(X), dtype=X.dtype, device=X.device), []
        for some in linalg.spans(len(X), linalg.chunk_rows(d * len(X), X.device, fewest=16)):
            pushes = sources * identity[:, None, some]
            bands.append((readers @ (chain.forward(G @ pushes, torch.zeros_like(pushes[:1]))[:-1] + pushes))[:, 0])
        lower = torch.cat(bands, 1)
        return order.unsorted(order.unsorted(lower + lower.tril(-1).mT).mT)

    def _products(self, before: Tensor) -> Tensor:
        """For each query, the product of F from the row after the query before it, up to the row before itself."""
        d, X = self.system.size, self.filter.X
        identity = torch.eye(d, dtype=X.dtype, device=X.device)[None]
        found, carried = identity.repeat(len(before), 1, 1), identity
        restarts = torch.zeros(len(X) + 1, 1, 1, dtype=torch.bool, device=X.device).index_fill_(0, before, True)
        for index, rows in enumerate(self.filter.spans):
            if rows.stop < before[0] or rows.start >= before[-1]:
                continue
            restart = restarts[rows.start + 1 : rows.stop + 1]
            chain = Chain(self.filter.segment(index).F * ~restart)
            products = chain.forward(stacks.arranged(identity * restart, d), carried)
            inside, carried = (before > rows.start) & (before <= rows.stop), products[-1:]
            found[inside] = products[before[inside] - 1 - rows.start]
        return found


class StateSpacePosterior(Posterior):
    def __init__(self, factors: Factors, order: Ordering) -> None:
        self.factors, self.order, self.system = factors, order, factors.system
        self.problem, self.regression = factors.problem, factors.regression
        self.jitter = float((factors.total - factors.noise).max())

    def log_marginal_likelihood(self) -> float:
        return self.factors.value

    def nbytes(self) -> int:
        filter, columns = self.factors.filter, len(self.factors.mixing)
        kept = filter.row_numbers + 2 * (self.system.size + 1) * columns if filter.keeps else 0
        return 8 * len(filter.X) * (kept + 2 * columns + 3)

    def row_cost(self) -> int:
        """Queries are put in time order and then taken in chunks, so it is best to be given many at once."""
        return len(self.factors.mixing)

    @functools.cached_property
    def _smoother(self) -> _Smoother:
        with torch.inference_mode(False), torch.no_grad():
            return _Smoother(self.factors.filter, *self.factors.mixed())

    def _given_weights(self, summand: int | None, X: Tensor) -> tuple[Tensor, Tensor]:
        """A summand's covariances with the rows times [V U], and its variances if the weights were known."""
        of_state, of_features = self.system.masks(summand, X)
        kriged, variance = self._smoother.moments(X, of_state)
        return kriged - (self.system.features(X) * of_features) @ self.factors.mixing[: len(of_features)], variance

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        m, joint = self.system.feature_count, uncertainty is Uncertainty.COVARIANCE
        kriged, spread = self._given_weights(part.summand, X)
        if (reference := part.reference) is not None:
            average = self._given_weights(part.summand, reference)[0].mean(0)
            kriged = average.expand_as(kriged) if part.summand is None else kriged - average
        if uncertainty is Uncertainty.NONE:
            return self.with_mean(X, part, kriged[:, m:])
        if joint:
            spread = self._smoother.covariance(X)
        elif reference is not None:
            shared, own = self._with_average(part.summand, X, reference)
            spread = own.expand_as(spread) if part.summand is None else spread - 2 * shared + own
        return self.with_mean(X, part, kriged[:, m:], spread + linalg.outer(kriged[:, :m], joint))

    def _with_average(self, summand: int | None, X: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """If the weights were known: the summand's covariances at X with its average, and that average's variance."""
        filter, mask = self.factors.filter, self.system.masks(summand, X)[0]
        queries = torch.cat([X, reference])
        rows = torch.cat([filter.X, queries])
        order, weights = Ordering(rows[:, self.system.column]), torch.zeros_like(rows[:, 0])
        weights[-len(reference) :] = 1 / len(reference)
        prior = order.unsorted(prior_times(self.system, order.sorted(rows), order.sorted(weights), mask))
        column = prior[: len(filter.X), None].detach()
        explained = _Smoother(filter, column, filter.whiten(column).starts).moments(queries, mask)[0][:, 0]
        found = prior[len(filter.X) :] - explained
        return found[: len(X)], found[len(X) :].mean()

    def leave_one_out(self) -> Moments:
        factors = self.factors
        precision, alpha = factors.precisions()
        return Moments(*map(self.order.unsorted, (factors.y - alpha / precision, 1 / precision - factors.total)))
