"""Predictions averaged over settings of the hyperparameters. A MAP fit is an ensemble of one."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data.dataset import Data
from gpframe.data.imputation import has_gaps
from gpframe.devices import without_autocast
from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Tick
from gpframe.kernels.distances import tracked
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model.gaps import gap_variances
from gpframe.model.joint import Model
from gpframe.model.latent import classes
from gpframe.moments import Moments, mix, mix_stacked, normal_quantile
from gpframe.posterior import fillings
from gpframe.posterior.fillings import Rows
from gpframe.solvers.base import Plan, Posterior, Targets, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.dense import DensePosterior, StackedPosterior

# The more rows, the less the draws' predictions differ and the more each one costs.
_MEMBERS_BY_ROWS = ((100, 128), (1000, 64), (2000, 32), (4000, 16), (math.inf, 8))
# Posteriors beyond this many bytes are not kept, but conditioned again when they are needed.
_CACHE_BYTES = 2**29
# Quantiles are found for this many members times rows at once.
_QUANTILE_NUMBERS = 2**22
# Densities are found for this many rows at once, since a likelihood may integrate over hundreds of nodes for each.
_DENSITY_ROWS = 2**14
# All the members predict in one pass while its temporaries have at most this many numbers, and so stay in cache.
_STACKED_NUMBERS = 2**16
# That takes a copy of their factors. Beyond this size, reading the factors takes longer than the calls that it saves.
_STACKED_BYTES = 2**25


def member_count(model: Model) -> int:
    rows = model.data.rows * len(model.likelihood.outputs(model.data.y[:1]))
    return next(count for most, count in _MEMBERS_BY_ROWS if rows <= most)


@dataclass(frozen=True)
class Member:
    """One setting of the free logs, what the solver was given there, and the posteriors if they are kept."""

    x: np.ndarray
    targets: Sequence[Targets]
    posteriors: Sequence[Posterior] = ()


@without_autocast
def latent_moments(posterior: Posterior, X: Tensor, spread: Uncertainty, part: Contribution = WHOLE) -> Moments:
    """In chunks, and on X's device whichever the model is on."""
    device = posterior.problem.X.device
    if X.device != device:
        return latent_moments(posterior, X.to(device), spread, part).to(X.device)
    if spread is Uncertainty.COVARIANCE:
        size = 8 * len(X) * (5 * len(X) + 2 * posterior.row_cost())
        devices.require_memory(size, device, f"The covariance of {len(X):,} rows", "Ask for fewer rows at once")
        found = posterior.predict(X, spread, part)
        covariance = (found.variance + found.variance.mT) / 2
        covariance.diagonal().sub_(covariance.diagonal().detach().clamp_max(0))
        return Moments(found.mean, covariance)
    if (count := X.shape[0]) == 1 or count <= (most := linalg.chunk_rows(posterior.row_cost(), device)):
        found = posterior.predict(X, spread, part)
        return found if found.spread is None else Moments(found.mean, found.spread.relu())
    mean, variance = X.new_empty(count), X.new_empty(count * (spread is Uncertainty.VARIANCE))
    for rows in linalg.spans(count, most):
        found = latent_moments(posterior, X[rows], spread, part)
        mean[rows] = found.mean
        if found.spread is not None:
            variance[rows] = found.spread
    return Moments(mean, None if spread is Uncertainty.NONE else variance)


@dataclass(frozen=True)
class Ensemble:
    model: Model
    members: Sequence[Member]

    @classmethod
    def of(cls, model: Model, points: np.ndarray, tick: Tick) -> "Ensemble":
        members, failure = list[Member](), None
        for x in points:
            tick(f"conditioning on {model.data.rows:,} rows")
            try:
                point = model.spare_points.pop(x.tobytes(), None) or model.at(x)
                members.append(cls.member(model, len(members), x, point.targets, point.posteriors()))
                del point
            except FactorizationError as error:  # Such a draw has no posterior weight.
                failure = error
        if failure and not members:
            raise failure
        model.spare_points.clear()
        model.plan.clear_cache()
        return cls(model, members)

    @staticmethod
    def member(
        model: Model, index: int, x: np.ndarray, targets: Sequence[Targets], posteriors: Sequence[Posterior]
    ) -> Member:
        fits = (index + 1) * sum(posterior.nbytes() for posterior in posteriors) <= _CACHE_BYTES
        return Member(x, targets, posteriors if fits or index == 0 or model.data.stream else ())

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Member]:
        """Each member, with its posteriors."""
        return map(self.conditioned, self.members)

    def conditioned(self, member: Member) -> Member:
        return member if member.posteriors else self._conditioned_again(member)

    @without_autocast
    def _conditioned_again(self, member: Member) -> Member:
        with torch.inference_mode(False):
            logs, plan = self.model.kernel_logs(member.x), self.model.with_mean_at(member.x).plan
            return replace(member, posteriors=classes.posteriors(plan, logs, member.targets))

    @functools.cached_property
    def likelihoods(self) -> list[Likelihood]:
        """The likelihood at each member's hyperparameters."""
        return [self.model.likelihood_at(member.x) for member in self.members]

    def _stack_for(self, X: Tensor) -> tuple[Member, Likelihood] | None:
        """All the members as one, if these rows are so few that the calls to torch would take most of the time.

        Derivatives in the rows are left to each member's own kernel, which gets them right at zero distance too.
        """
        numbers = X.shape[0] * self.model.data.X.shape[0] * max(len(self.members), X.shape[1])
        return self._stack if numbers <= _STACKED_NUMBERS and not tracked(X) else None

    @functools.cached_property
    def _stack(self) -> tuple[Member, Likelihood] | None:
        model, held = self.model, [posterior for member in self.members for posterior in member.posteriors]
        dense = [posterior for posterior in held if isinstance(posterior, DensePosterior)]
        alike = type(model.likelihood) in (Gaussian, Flexible) and not model.learns_mean and len(dense) == len(self)
        if not alike or model.dtype != torch.float64 or sum(one.nbytes() for one in dense) > _STACKED_BYTES:
            return None
        with torch.inference_mode(False):
            noise = torch.stack([cast(Gaussian, likelihood).noise_var for likelihood in self.likelihoods])[:, None]
            member = replace(self.members[0], posteriors=[StackedPosterior(dense)])
        return member, self.likelihoods[0].with_values(noise_var=noise)

    def _cases(self, filled: Tensor) -> Iterator[tuple[Member, Likelihood, Tensor]]:
        """The equally likely parts of a mixture over the members and over these fillings of some rows."""
        shares = fillings.shared_out(len(filled), len(self))
        for member, likelihood, own in zip(self, self.likelihoods, shares, strict=True):
            yield from ((member, likelihood, filled[index]) for index in own)

    def averaged(
        self,
        X: Tensor,
        spread: Uncertainty,
        predict: Callable[[Member, Likelihood, Tensor, Rows], Moments],
        broadcasts: bool = False,
    ) -> Moments:
        """Mix over the members and over any missing cells. ``predict`` gets complete rows, and their places in X.

        If it ``broadcasts`` over a leading axis of the moments and the noise, it may get all the members as one.
        """
        if not has_gaps(X):
            if len(self.members) == 1:
                return predict(self.conditioned(self.members[0]), self.likelihoods[0], X, slice(None))
            if broadcasts and spread is not Uncertainty.COVARIANCE and (stack := self._stack_for(X)):
                return mix_stacked(predict(*stack, X, slice(None)))
            return mix(predict(member, own, X, slice(None)) for member, own in zip(self, self.likelihoods, strict=True))
        data, rows = self.model.data, X.to(self.model.space.device)
        if spread is Uncertainty.COVARIANCE:
            parts = (predict(*case, slice(None)) for case in self._cases(data.imputer.fillings(rows)))
            return fillings.mix_independently(parts, rows.isnan().any(1)).to(X.device)
        pieces = [
            (places, mix(predict(*case, places) for case in self._cases(filled)))
            for places, filled in fillings.groups(data, rows)
        ]
        return fillings.gathered(pieces).to(X.device)

    def latent(self, X: Tensor, spread: Uncertainty = Uncertainty.VARIANCE, part: Contribution = WHOLE) -> Moments:
        """The moments of f itself, or of one part of it."""

        def predict(member: Member, likelihood: Likelihood, rows: Tensor, places: Rows) -> Moments:
            return latent_moments(member.posteriors[0], rows, spread, part)

        return self.averaged(X, spread, predict, part is WHOLE)

    def moments(
        self,
        X: Tensor,
        spread: Uncertainty,
        latent: bool,
        y_var: Tensor | None = None,
        log_exposure: Tensor | None = None,
    ) -> Moments:
        # Where the link bends, even the mean of an observation depends on the latent variance.
        bends = self.model.likelihood.transforms_y or not (latent or self.model.likelihood.additive)
        needed = Uncertainty.VARIANCE if spread is Uncertainty.NONE and bends else spread
        if not bends and (latent or needed is Uncertainty.NONE):
            return self.latent(X, needed).shifted(log_exposure)
        usual, device = self.model.data.usual_y_var, self.model.space.device

        def predict(member: Member, likelihood: Likelihood, rows: Tensor, places: Rows) -> Moments:
            found = latent_moments(self._predicting(member, not latent and y_var is None), rows, needed)
            found = found if log_exposure is None else found.shifted(log_exposure[places])
            likelihood = likelihood.at_rows(rows, found.mean)
            if latent:
                return likelihood.curve_moments(found)
            if y_var is not None:
                found = found.plus_variance(likelihood.on_latent_scale(y_var.to(rows.device)[places], found.mean))
            return likelihood.observe(found.plus_variance(usual) if y_var is None and usual else found)

        if X.device == device:
            return self.averaged(X, needed, predict, not latent)
        return self.averaged(X.to(device), needed, predict, not latent).to(X.device)

    def _predicting(self, member: Member, usual_noise: bool) -> Posterior:
        """The member's posterior, or a quicker one if its variances are only added to the training rows' noise."""
        likelihood, posterior = self.model.likelihood, member.posteriors[0]
        plain = usual_noise and likelihood.conjugate and not likelihood.transforms_y
        return posterior.beside_noise() if plain else posterior

    def _mixtures(
        self, X: Tensor, y_var: Tensor | None, log_exposure: Tensor | None, most: int = _QUANTILE_NUMBERS
    ) -> Iterator[tuple[Tensor, list[Likelihood], Moments]]:
        """By spans of rows: the members' likelihoods, and their latent moments with the known noise added."""
        X = X.to(self.model.space.device)
        # Without its own y_var a new row may be like any training row, so the mixture runs over those too.
        levels = self.model.data.y_var_levels()[:, None] if y_var is None else y_var.to(X.device)[None]
        for rows, filled in fillings.spans(self.model.data, X, _QUANTILE_NUMBERS // len(levels), len(self), most):
            parts, likelihoods = [], []
            for member, likelihood, inputs in self._cases(filled):
                parts.append(latent_moments(self._predicting(member, y_var is None), inputs, Uncertainty.VARIANCE))
                likelihoods.append(likelihood.at_rows(inputs, parts[-1].mean))
            means, variances = torch.stack([p.mean for p in parts]), torch.stack([p.variance for p in parts])
            known = levels.expand(-1, len(X))[:, None, rows]
            if y_var is not None:
                known = self.model.likelihood.on_latent_scale(known, means)
            noisy = Moments(means.repeat(len(levels), 1), (variances + known).flatten(0, 1))
            yield rows, likelihoods * len(levels), noisy.shifted(_at(log_exposure, rows))

    def quantiles(
        self,
        X: Tensor,
        levels: Sequence[float],
        latent: bool,
        y_var: Tensor | None = None,
        log_exposure: Tensor | None = None,
    ) -> Tensor:
        """The mixture's quantiles, one row for each level."""
        found = X.new_empty(len(levels), len(X))
        for rows, likelihoods, parts in self._mixtures(X, X.new_zeros(len(X)) if latent else y_var, log_exposure):
            if latent:
                ends = likelihoods[0].curve(torch.stack([normal_quantile(parts, level) for level in levels]))
            else:
                ends = self.model.likelihood.quantiles(likelihoods, parts, levels)
            found[:, rows.to(found.device)] = ends.to(found.device)
        return found

    def log_density(
        self, X: Tensor, y: Tensor, y_var: Tensor | None = None, log_exposure: Tensor | None = None
    ) -> Tensor:
        """The mixture's log density at each row's y."""
        found, y = X.new_empty(len(X)), y.to(self.model.space.device)
        for rows, likelihoods, parts in self._mixtures(X, y_var, log_exposure, _DENSITY_ROWS):
            each = [
                likelihood.log_predictive(y[rows], Moments(mean, variance))
                for likelihood, mean, variance in zip(likelihoods, parts.mean, parts.variance, strict=True)
            ]
            found[rows.to(found.device)] = (torch.stack(each).logsumexp(0) - math.log(len(each))).to(found.device)
        return found

    def sample(self, X: Tensor, count: int, rng: np.random.Generator, curve: bool = True) -> Tensor:
        """Joint draws of the latent function, each from a random member. ``curve`` undoes any transform of y."""
        filled = fillings.shuffled(self.model.data, X, rng)
        cases = [(i, k) for i, own in enumerate(fillings.shared_out(len(filled), len(self))) for k in own]
        owners, draws = rng.integers(len(cases), size=count), X.new_empty(count, len(X))
        for case in np.unique(owners):
            index, X = cases[case][0], filled[cases[case][1]]
            found = latent_moments(self.conditioned(self.members[index]).posteriors[0], X, Uncertainty.COVARIANCE)
            rows = np.flatnonzero(owners == case).tolist()
            f = (
                found.mean
                + X.new_tensor(rng.standard_normal((len(rows), len(X)))) @ linalg.jittered_root(found.variance).mT
            )
            if curve and self.model.likelihood.transforms_y:
                inputs, mean, f = (t.to(self.model.space.device) for t in (X, found.mean, f))
                f = self.likelihoods[index].at_rows(inputs, mean).curve(f).to(X.device)
            draws[rows] = f
        return draws

    def extended(self, more: Data, tick: Tick) -> "Ensemble":
        """The same hyperparameters, conditioned on further rows too. They may have missing cells."""
        if (more := more.filled(self.model.data)).missing is not None and self.model.likelihood.conjugate:
            posterior = self.members[0].posteriors[0]
            more = replace(more, gap_var=gap_variances(posterior, more.imputer, more.unfilled()))
        if isinstance(likelihood := self.likelihoods[0], Flexible):
            more = likelihood.normalized(more, None if self.model.data.noise_scale is None else self.latent(more.X))
        model, plan = self.model.joined(more), self.model.plan
        members = self._extended_members(model, more) if model.likelihood.conjugate and not model.learns_mean else None
        if members is None and model.data.stream:  # The old rows are gone, so their basis has to grow.
            members = self._extended_members(model, more, plan := plan.widened(model.problem, more.X))
        if members is None:
            return Ensemble.of(model, np.array([member.x for member in self.members]), tick)
        return Ensemble(replace(model, state=plan.state() or None), members)

    def _extended_members(self, model: Model, more: Data, plan: Plan | None = None) -> list[Member] | None:
        members: list[Member] = []
        for member in self.members:
            targets, added = model.targets(member.x), model.targets(member.x, more)
            grown = [posterior.extended(model.problem, targets, more.X, added, plan) for posterior in member.posteriors]
            if any(posterior is None for posterior in grown):
                return None
            members.append(self.member(model, len(members), member.x, [targets], [p for p in grown if p]))
        return members


def _at(log_exposure: Tensor | None, rows: Rows) -> Tensor | None:
    return None if log_exposure is None else log_exposure[rows]
