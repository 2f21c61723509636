"""The outputs that one fit covers, predicted jointly in y's units as an equal mixture over the members.

Points are shaped (..., q, d), and values (..., q, T). The process sees q·T rows: each point's outputs in turn.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gpframe.likelihoods.predictive import covariance_from_series
from gpframe.moments import Moments
from gpframe.posterior.batched.process import Conditioned, Process, Query, inner
from gpframe.posterior.batched.response import SERIES_TERMS, Response
from gpframe.posterior.batched.seats import Seats

# From this many rows on, it is worth setting aside the members that make no draw.
_MANY_ROWS = 100


@dataclass(frozen=True)
class Output:
    """One output of a fit, in which it has this ``place``. ``rows`` turns points into the fit's rows for it."""

    response: Response
    rows: Callable[[Tensor], Tensor]
    place: int = 0


@dataclass(frozen=True)
class Group:
    """``shared_noise`` has each member's covariances between the noise of different outputs at one point, by place."""

    process: Process
    outputs: Sequence[Output]
    shared_noise: Tensor | None = None
    #: The process given the rows that the latest batch shared. An optimiser comes back with the same ones.
    latest: list[Conditioned] = field(default_factory=list, repr=False)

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
        """The noise's covariance for the process: the learnt one, or one from variances that are given in y's units.

        Those are converted at the values ``near``, or else at the mean.
        """
        if given is None:
            return self.by_output(Response.noise, query.X, query.mean).diag_embed() + self.between_outputs(query)
        near = query.mean if near is None else near
        return self.by_output(Response.noise, query.X, near, given.flatten(-2)).diag_embed()

    def between_outputs(self, query: Query) -> Tensor | float:
        """The learnt noise's covariance, with zeros on its diagonal."""
        if self.shared_noise is None:
            return 0.0
        places = [output.place for output in self.outputs]
        identity = torch.eye(query.X.shape[-2] // len(places), dtype=query.X.dtype, device=query.X.device)
        return torch.kron(identity, self.shared_noise[:, places][:, :, places].contiguous())

    def conditioned(self, X: Tensor, y: Tensor, noise: Tensor | None, is_latent: bool = False) -> Conditioned:
        seen, z = self.process.at(self.rows(X)), y.flatten(-2).unsqueeze(-2)
        if not is_latent:
            z = self.by_output(lambda response, _, own: response.to_latent(own), seen.X, z)
        return Conditioned(self.process, seen, self.noise(seen, noise, None if is_latent else z), z)

    def given_shared(self, rows: Tensor) -> Conditioned:
        """The process given its own values at these rows, which need no gradient."""
        if isinstance(self.process, Conditioned):  # Its observations may need one, so nothing is kept.
            return Conditioned(self.process, self.process.at(rows))
        if kept := [known for known in self.latest if known.before is self.process and known.seen.X.equal(rows)]:
            return kept[0]
        with torch.inference_mode(False):
            found = Conditioned(self.process, self.process.at(rows.detach().clone()))
        self.latest[:] = [found]
        return found


@dataclass(frozen=True)
class Prediction:
    """A group's outputs at some points. Each part is worked out when it is first asked for.

    Attributes:
        noise: Whether to add an observation's noise, or else its variance, shaped like the values.
        is_latent: Whether draws of observations stay on the process's scale, as those to be conditioned on do.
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
    def _is_plain(self) -> bool:
        """Whether the process is the mean of y itself."""
        return all(output.response.is_linear and output.response.unit == 1 for output in self.group.outputs)

    @property
    def _margin(self) -> float:
        return self.group.outputs[0].response.margin if self.noise is True else 1.0

    @functools.cached_property
    def _members(self) -> Moments:
        def moments(response: Response, rows: Tensor, mean: Tensor, variance: Tensor, given: Tensor | None) -> Tensor:
            found = response.moments(rows, Moments(mean, variance), self.noise if given is None else given)
            return torch.stack(torch.broadcast_tensors(found.mean, found.variance))

        if self._is_plain and self.noise is False:
            return self._latent
        given = None if self._given is None else self._given.flatten(-2)
        return Moments(*self.group.by_output(moments, self._query.X, self._latent.mean, self._latent.variance, given))

    @functools.cached_property
    def _mean(self) -> Tensor:
        return (self._query.mean if self._is_plain else self._members.mean).mean(-2, keepdim=True)

    def _as_values(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, (-1, len(self.group.outputs)))

    def mean(self) -> Tensor:
        return self._as_values(self._mean.squeeze(-2))

    def variance(self) -> Tensor:
        gaps = self._members.mean - self._mean
        return self._as_values(torch.addcmul(self._members.variance, gaps, gaps).mean(-2))

    def covariance(self) -> Tensor:
        """Shaped (..., q·T, q·T)."""
        group, query, gaps = self.group, self._query, self._members.mean - self._mean
        within, slopes = group.process.covariance(query, query), torch.ones_like(gaps)
        if not self._is_plain:
            terms = 1 if all(output.response.is_linear for output in group.outputs) else SERIES_TERMS
            series = group.by_output(
                lambda response, rows, *latent: response.series(rows, Moments(*latent), terms),
                *(query.X, self._latent.mean, self._latent.variance),
            ).expand(-1, *gaps.shape)
            within, slopes = within.expand(*gaps.shape, -1), series[0] / self._latent.std
            each = torch.vmap(covariance_from_series, (0, 1))(within.flatten(0, -3), series.flatten(1, -2))
            within = each.reshape(within.shape)
        if self.noise is True:
            within = self._margin * (within + slopes[..., None] * group.between_outputs(query) * slopes[..., None, :])
        found = within.mean(-3) + gaps.mT @ gaps / gaps.shape[-2]
        return found.diagonal_scatter(self.variance().flatten(-2).expand(found.shape[:-1]), 0, -2, -1)

    def draws(self, normals: Tensor, shared: int = 0) -> Tensor:
        """Joint draws, each from one member, from standard normals shaped (draws, ..., q, T).

        The first ``shared`` points are the same throughout the batch and need no gradient, so they are factorised once.
        """
        group, normals = self.group, normals.flatten(-2)
        seats = Seats.shuffled(len(group.process.scale), normals)
        if self.noise is not False:
            found = seats.collected(self._observations(seats.dealt(normals)))
        elif shared:
            found = self._with_shared(seats, normals, shared * len(group.outputs))
        elif (
            len(normals) < seats.members
            and normals.shape[-1] >= _MANY_ROWS
            and (process := group.process.of_members(chosen := torch.as_tensor(seats.of_draws).tolist()))
        ):
            outputs = [replace(output, response=output.response.of_members(chosen)) for output in group.outputs]
            found = Prediction(Group(process, outputs), self.X)._means(Seats.in_order(len(chosen)), normals)
        else:
            found = self._means(seats, normals)
        return self._as_values(found)

    def _means(self, seats: Seats, normals: Tensor) -> Tensor:
        return self._curve(seats, self._query, inner(seats.dealt(normals), self.group.process.root(self._query)))

    def _with_shared(self, seats: Seats, normals: Tensor, count: int) -> Tensor:
        rows, z = self.group.rows(self.X), seats.dealt(normals)
        given = self.group.given_shared(rows.flatten(0, -3)[0, :count])
        others, first, rest = given.at(rows[..., count:, :]), z[..., :count], z[..., count:]
        old = self._curve(seats, given.seen, inner(first, given.L))
        new = self._curve(seats, others, inner(first, others.removed[-1]) + inner(rest, given.root(others)))
        return torch.cat([old.expand(*new.shape[:-1], -1), new], -1)

    def _curve(self, seats: Seats, query: Query, departures: Tensor) -> Tensor:
        f = departures.movedim(-2, 0) + query.mean
        return seats.collected(self.group.by_output(Response.curve, query.X, query.mean, f))

    def _observations(self, z: Tensor) -> Tensor:
        group, query = self.group, self._query
        departures = inner(z, group.process.root(query, group.noise(query, self._given))).movedim(-2, 0)
        if self.is_latent:
            return departures + query.mean
        noisy = math.sqrt(self._margin) * departures + query.mean
        return group.by_output(lambda response, _, own: response.from_latent(own), query.X, noisy)
