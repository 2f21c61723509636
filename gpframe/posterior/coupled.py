"""Outputs that are fitted together, and the view of that fit from each of them.

A view is an ordinary :class:`Fitted` on the output's own rows and in its own units, whose posteriors ask the joint
one. So intervals, transforms, missing cells, plots and checks are those of a single output.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.layout import Layout
from gpframe.kernels.coupled import NO_ROW, stacked, stacked_layout, terms_of
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import Noise
from gpframe.likelihoods.transforms import Transform
from gpframe.model.one_output import OneOutput
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Ensemble, Member
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Posterior, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.kronecker import grid_of

#: From queries in the user's columns, the number of the row whose noise each one shares.
Numbers = Callable[[Tensor], Tensor]


def flexible(transform: Transform | None) -> Flexible:
    return Flexible().decided(transform, Noise())


def stack(parts: Sequence[Data], numbers: Sequence[Tensor], scales: Sequence[float]) -> Data:
    """Each output's rows, already transformed, one below another and divided by its scale."""
    pieces, kept, start = [], [], 0
    for output, (own, number, scale) in enumerate(zip(parts, numbers, scales, strict=True)):
        missing = None if own.missing is None else torch.nn.functional.pad(own.missing, (0, 2))
        own = replace(own, X=stacked(own.X, output, number), missing=missing, filled_by=None)
        kept.append(start + (torch.arange(len(own), device=own.y.device) if own.kept_as is None else own.kept_as))
        pieces.append(_divided(replace(own, layout=stacked_layout(own.layout), kept_as=None), scale))
        start += len(own)
    kept_as = torch.cat(kept)
    return replace(functools.reduce(Data.joined, pieces), kept_as=kept_as if len(kept_as) > start else None)


def _divided(data: Data, scale: float) -> Data:
    gap_var = None if data.gap_var is None else data.gap_var / scale**2
    jacobian = (torch.zeros_like(data.y) if data.log_jacobian is None else data.log_jacobian) - math.log(scale)
    changed = {"y": data.y / scale, "y_var": data.y_var / scale**2, "gap_var": gap_var, "log_jacobian": jacobian}
    return replace(data, observed=data.given_y, **changed)  # type: ignore[arg-type]


def unstack(data: Data, output: int, scale: float) -> tuple[Data, Tensor]:
    """One output's rows in its own units, and their places among the stacked rows."""
    places = (mine := data.X[:, -1] == output).nonzero()[:, 0]
    own, layout = _divided(data.take(places), 1 / scale), Layout(data.layout.columns[:-2])
    missing = own.missing[:, :-2] if own.missing is not None and own.missing.any() else None
    kept_as = None if data.kept_as is None else torch.searchsorted(places, data.kept_as[mine[data.kept_as]])
    kept_as = kept_as if kept_as is not None and len(kept_as) > len(own) else None
    X = own.X[:, :-2].contiguous()
    return replace(own, X=X, layout=layout, missing=missing, kept_as=kept_as, filled_by=None), places


@dataclass(frozen=True)
class Group:
    """A fit of stacked rows, as :mod:`gpframe.kernels.coupled` lays them out.

    Attributes:
        outputs: The column of the user's y that each number in the last column of X stands for.
        transforms: For each of them, any transform of y.
        scales: What each transformed y was then divided by.
    """

    fit: Fitted
    outputs: tuple[int, ...]
    transforms: tuple[Transform | None, ...]
    scales: tuple[float, ...]
    _left_out: dict[tuple[bytes, bool], Moments] = field(default_factory=dict, init=False, repr=False)

    @property
    def shares_noise(self) -> bool:
        return terms_of(self.fit.model.kernel)[-1].is_noise

    @functools.cached_property
    def grid(self) -> Tensor:
        return grid_of(self.fit.model.data.X)

    def correlation(self, x: np.ndarray) -> np.ndarray:
        """Of the outputs' latent functions at one input, over the training rows."""
        model = self.fit.model
        terms = [term for term in terms_of(model.problem.kernel.bind(model.kernel_logs(x))) if not term.is_noise]
        total = torch.stack([term.shape.diag(model.data.X).mean() * term.coupling.between() for term in terms]).sum(0)
        return (total / torch.outer(*[total.diagonal().sqrt()] * 2)).fill_diagonal_(1).numpy(force=True)

    def view(self, place: int, numbers: Numbers | None = None) -> Fitted:
        """The fit of ``outputs[place]``.

        With ``numbers``, any noise that outputs share is predicted too, as part of the function. Without, it is noise.
        """
        fit, scale, transform = self.fit, self.scales[place], self.transforms[place]
        data, places = unstack(fit.model.data, place, scale)
        likelihood = flexible(transform) if transform else None
        alone = OneOutput.of(fit.model, place, scale, data, likelihood, numbers is None)
        wrap = functools.partial(OutputPosterior, self, place, places, alone, numbers)
        members = [_viewed(member, alone, wrap) for member in fit.ensemble.members]
        moved: dict[str, Any] = {
            name: alone.free(points)
            for name in ("x", "draws", "members")
            if (points := getattr(fit.result, name)) is not None
        }
        ensemble = OutputEnsemble(alone.model, members, fit.ensemble, alone, wrap)
        return Fitted(fit.method, replace(fit.result, placed_at=None, **moved), ensemble)

    def left_out(self, member: Member, place: int) -> Moments | None:
        """Every stacked row given the others, if the solver finds them all at once.

        An output that the group never lacks would lack the others too in a new row. So its whole row is left out.
        """
        posterior = member.posteriors[0]
        if not posterior.offers(Posterior.leave_sets_out):
            return None
        if (key := (member.x.tobytes(), whole_rows := bool((self.grid[:, place] >= 0).all()))) not in self._left_out:
            self._left_out[key] = posterior.leave_sets_out(self.grid) if whole_rows else posterior.leave_one_out()
        return self._left_out[key]

    def sample(self, X: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        """Joint draws of the transformed outputs at complete rows, shaped (count, outputs, rows)."""
        ensemble, size = self.fit.ensemble, len(self.outputs)
        if not ensemble.members[0].posteriors[0].offers(Posterior.sample_all):
            rows = torch.cat([stacked(X, place) for place in range(size)])
            draws = ensemble.sample(rows, count, rng, curve=False).view(count, size, len(X))
        else:
            owners, draws = rng.integers(len(ensemble), size=count), X.new_empty(count, size, len(X))
            for owner in np.unique(owners):
                posterior = ensemble.conditioned(ensemble.members[owner]).posteriors[0]
                own = np.flatnonzero(owners == owner).tolist()
                draws[own] = posterior.sample_all(X, len(own), rng)
        return draws * X.new_tensor(self.scales)[:, None]


def _viewed(member: Member, alone: OneOutput, wrap: Callable[[Member], Posterior]) -> Member:
    return Member(alone.free(member.x), (), [wrap(member)] if member.posteriors else ())


@dataclass(frozen=True)
class OutputEnsemble(Ensemble):
    joint: Ensemble
    alone: OneOutput
    wrap: Callable[[Member], Posterior]

    def conditioned(self, member: Member) -> Member:
        if member.posteriors:
            return member
        index = next(index for index, own in enumerate(self.members) if own is member)
        return _viewed(self.joint.conditioned(self.joint.members[index]), self.alone, self.wrap)


class OutputPosterior(Posterior):
    """One output of a joint posterior, on the user's columns and without the group's scale."""

    def __init__(
        self, group: Group, place: int, places: Tensor, alone: OneOutput, numbers: Numbers | None, member: Member
    ) -> None:
        self.group, self.place, self.places, self.numbers, self.member = group, place, places, numbers, member
        self.joint, self.scale, self.alone = member.posteriors[0], group.scales[place], alone
        self.problem, self.jitter = alone.model.problem, self.joint.jitter * self.scale**2

    def _scaled(self, found: Moments, rows: Any = slice(None)) -> Moments:
        spread = None if found.spread is None else found.spread[rows] * self.scale**2
        return Moments(found.mean[rows] * self.scale, spread)

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        numbers = self.numbers(X) if self.numbers and part.whole else X.new_full(X.shape[:-1], NO_ROW)
        if part.reference is not None:
            part = Contribution(part.summand, stacked(part.reference, self.place))
        return self._scaled(self.joint.predict(stacked(X, self.place, numbers), uncertainty, part))

    def leave_one_out(self) -> Moments:
        return self.held_out(torch.arange(len(self.places), device=self.places.device))

    def held_out(self, rows: Tensor) -> Moments:
        if (found := self.group.left_out(self.member, self.place)) is None:
            own = self._scaled(self.joint.held_out(self.places[rows]))
        else:
            own = self._scaled(found, self.places[rows])
        return own.plus_variance(-self.alone.noise_in_function(self.member.x))

    def log_marginal_likelihood(self) -> float:
        """That of this output alone."""
        return self.alone.model.at(self.alone.free(self.member.x)).posteriors()[0].log_marginal_likelihood()

    def row_cost(self) -> int:
        return self.joint.row_cost()
