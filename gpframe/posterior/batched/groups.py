"""The outputs that one fit covers, predicted jointly in y's units as an equal mixture over the members.

Points are shaped (..., q, d), and values (..., q, T). The process sees q·T rows: each point's outputs in turn.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe.likelihoods.predictive import covariance_from_series
from gpframe.moments import Moments
from gpframe.posterior.batched.process import Conditioned, Process, Query, inner
from gpframe.posterior.batched.response import Response


@dataclass(frozen=True)
class Output:
    """One output of a fit. ``rows`` turns points into the rows that the fit knows this output by."""

    response: Response
    rows: Callable[[Tensor], Tensor] = lambda X: X


@dataclass(frozen=True)
class Group:
    process: Process
    outputs: Sequence[Output]
    #: The process given the rows that the latest batch shared. An optimiser comes back with the same ones.
    _latest: list[Conditioned] = field(default_factory=list, repr=False)

    def rows(self, X: Tensor) -> Tensor:
        if len(self.outputs) == 1:
            return self.outputs[0].rows(X)
        return torch.stack([output.rows(X) for output in self.outputs], -2).flatten(-3, -2)

    def by_output(self, job: Callable[..., Tensor], rows: Tensor, *values: Tensor | None) -> Tensor:
        """Call ``job`` with each output's response, rows and entries of these values, and interleave its results."""
        if (count := len(self.outputs)) == 1:
            return job(self.outputs[0].response, rows, *values)
        found = [
            job(output.response, rows[..., t::count, :], *(v if v is None else v[..., t::count] for v in values))
            for t, output in enumerate(self.outputs)
        ]
        return torch.stack(torch.broadcast_tensors(*found), -1).flatten(-2)

    def noise(self, query: Query, given: Tensor | None, near: Tensor | None = None) -> Tensor:
        """Each row's noise variance on the latent scale: the learnt one, or one that is given in y's units."""
        near = query.mean if given is None or near is None else near
        found = self.by_output(Response.noise, query.X, near, given if given is None else given.flatten(-2))
        return found.expand(*found.shape[:-1], query.X.shape[-2])

    def conditioned(self, X: Tensor, y: Tensor, noise: Tensor | None, is_latent: bool = False) -> "Group":
        seen, z = self.process.at(self.rows(X)), y.flatten(-2).unsqueeze(-2)
        if not is_latent:
            z = self.by_output(lambda response, _, own: response.to_latent(own), seen.X, z)
        noise = self.noise(seen, noise, None if is_latent else z)
        return Group(Conditioned(self.process, seen, noise, z), self.outputs)

    def given_shared(self, rows: Tensor) -> Conditioned:
        """The process given its own values at these rows, which need no gradient."""
        if isinstance(self.process, Conditioned):  # Its observations may need one, so nothing is kept.
            return Conditioned(self.process, self.process.at(rows))
        if kept := [known for known in self._latest if torch.equal(known.seen.X, rows)]:
            return kept[0]
        with torch.inference_mode(False):
            found = Conditioned(self.process, self.process.at(rows.detach().clone()))
        self._latest[:] = [found]
        return found


@dataclass(frozen=True)
class Prediction:
    """A group's outputs at some points. Each part is worked out when it is first asked for.

    Attributes:
        noise: Whether to add an observation's noise, or else its variance, shaped like the values.
        is_latent: Whether draws of observations stay on the latent scale, as those to be conditioned on do.
    """

    group: Group
    X: Tensor
    noise: bool | Tensor = False
    is_latent: bool = False

    @functools.cached_property
    def _query(self) -> Query:
        return self.group.process.at(self.group.rows(self.X))

    @functools.cached_property
    def _latent(self) -> Moments:
        return Moments(self._query.mean, self.group.process.variance(self._query))

    @property
    def _given(self) -> Tensor | None:
        return self.noise if isinstance(self.noise, Tensor) else None

    @property
    def _is_linear(self) -> bool:
        return all(output.response.is_linear for output in self.group.outputs)

    @functools.cached_property
    def _members(self) -> Moments:
        def moments(response: Response, rows: Tensor, mean: Tensor, variance: Tensor, given: Tensor | None) -> Tensor:
            found = response.moments(rows, Moments(mean, variance), self.noise if given is None else given)
            return torch.stack(torch.broadcast_tensors(found.mean, found.variance))

        if self._is_linear and self.noise is False:
            return self._latent
        given = None if self._given is None else self._given.flatten(-2)
        return Moments(*self.group.by_output(moments, self._query.X, self._latent.mean, self._latent.variance, given))

    @functools.cached_property
    def _mean(self) -> Tensor:
        return (self._query.mean if self._is_linear else self._members.mean).mean(-2, keepdim=True)

    def _as_values(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, (-1, len(self.group.outputs)))

    def mean(self) -> Tensor:
        return self._as_values(self._mean.squeeze(-2))

    def variance(self) -> Tensor:
        gaps = self._members.mean - self._mean
        return self._as_values(torch.addcmul(self._members.variance, gaps, gaps).mean(-2))

    def covariance(self) -> Tensor:
        """Shaped (..., q·T, q·T)."""
        within, gaps = self.group.process.covariance(self._query, self._query), self._members.mean - self._mean
        if not self._is_linear:
            series = self.group.by_output(
                lambda response, rows, *latent: response.series(rows, Moments(*latent)),
                *(self._query.X, self._latent.mean, self._latent.variance),
            )
            series = series.expand(-1, *self._members.mean.shape)
            within = within.expand(*series.shape[1:], -1)
            each = torch.vmap(covariance_from_series, (0, 1))(within.flatten(0, -3), series.flatten(1, -2))
            within = each.reshape(within.shape)
        if self.noise is True:
            within = within * self.group.outputs[0].response.margin
        found = within.mean(-3) + gaps.mT @ gaps / gaps.shape[-2]
        return found.diagonal_scatter(self.variance().flatten(-2).expand(found.shape[:-1]), 0, -2, -1)

    def draws(self, normals: Tensor, shared: int = 0) -> Tensor:
        """Joint draws, each from one member, from standard normals shaped (draws, ..., q, T).

        The first ``shared`` points are the same throughout the batch and need no gradient, so they are factorised once.
        """
        group, count = self.group, shared * len(self.group.outputs) * (self.noise is False)
        seats = _Seats(normals, len(group.process.scale))
        z = seats.dealt(normals.flatten(-2))
        if not count:
            return self._as_values(seats.collected(self._from_normals(z)))
        rows = group.rows(self.X)
        given = group.given_shared(rows.flatten(0, -3)[0, :count])
        others, first, rest = given.at(rows[..., count:, :]), z[..., :count], z[..., count:]
        parts = [
            self._curve(given.seen, inner(first, given.L)),
            self._curve(others, inner(first, others.removed[-1]) + inner(rest, given.root(others))),
        ]
        parts = [seats.collected(part) for part in parts]
        return self._as_values(torch.cat([part.expand(*parts[1].shape[:-1], -1) for part in parts], -1))

    def _curve(self, query: Query, departures: Tensor) -> Tensor:
        return self.group.by_output(Response.curve, query.X, query.mean, departures.movedim(-2, 0) + query.mean)

    def _from_normals(self, z: Tensor) -> Tensor:
        group, query = self.group, self._query
        if self.noise is False:
            return self._curve(query, inner(z, group.process.root(query)))
        departures = inner(z, group.process.root(query, group.noise(query, self._given))).movedim(-2, 0)
        if self.is_latent:
            return departures + query.mean
        widening = math.sqrt(group.outputs[0].response.margin) if self.noise is True else 1.0
        return group.by_output(
            lambda response, _, own: response.from_latent(own), query.X, widening * departures + query.mean
        )


class _Seats:
    """Shares draws out evenly among the members, in a random order.

    The order is seeded by the first normal. It therefore stays the same when further points are drawn with the same
    normals, and it differs between independent models, whose members must not be paired.
    """

    def __init__(self, normals: Tensor, members: int) -> None:
        self.members, count = members, len(normals)
        if members == 1:
            self.of_draws = self.occupants = slice(None)
            return
        rng = np.random.default_rng(np.float64(normals[(0,) * normals.ndim].item()).view(np.uint64))
        occupants = np.zeros(members * math.ceil(count / members), dtype=np.int64)
        of_draws = rng.permutation((np.arange(count) + rng.integers(members)) % len(occupants))
        occupants[of_draws] = np.arange(count)
        self.of_draws, self.occupants = (torch.as_tensor(a, device=normals.device) for a in (of_draws, occupants))

    def dealt(self, normals: Tensor) -> Tensor:
        """From (draws, ..., rows) to (..., S, draws of each member, rows)."""
        return normals[self.occupants].unflatten(0, (-1, self.members)).movedim((0, 1), (-2, -3))

    def collected(self, values: Tensor) -> Tensor:
        """From (draws of each member, ..., S, rows) back to (draws, ..., rows)."""
        return values.movedim(-2, 1).flatten(0, 1)[self.of_draws]
