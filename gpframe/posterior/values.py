"""A fit to values and slopes, shown as a model of the values alone.

Predictions, plots and checks then need not know about slopes. They see the user's own columns, kernel and mean, and one
row for each value of y. The posteriors behind those are conditioned on the slopes too.
"""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.layout import Layout
from gpframe.data.runs import Runs, run_numbers
from gpframe.data.slopes import indexed
from gpframe.errors import InputError
from gpframe.fitting.climb import Tick
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.model import mean_fit
from gpframe.model.joint import Model
from gpframe.model.points import GaussianPoint, Point
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Ensemble, Member, latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Need, Plan, Posterior, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution

# To leave runs out, any solver but the exact one is conditioned again, on all but one of this many parts of them.
_FOLDS = 10


def shown(fit: Fitted) -> Fitted:
    """A fit as its estimator holds it. One without slopes is left as it is."""
    return replace(fit, ensemble=Values.around(fit.ensemble)) if isinstance(fit.model.likelihood, SlopeNoise) else fit


def whole(fit: Fitted) -> Fitted:
    """The fit behind one that is :func:`shown`."""
    return replace(fit, ensemble=fit.ensemble.whole) if isinstance(fit.ensemble, Values) else fit


@dataclass(frozen=True, kw_only=True)
class ValueModel(Model):
    """It has the hyperparameters of the ``whole`` model, which evaluates it."""

    whole: Model
    #: Which of that model's rows are values.
    places: Tensor

    @classmethod
    def of(cls, model: Model) -> "ValueModel":
        data, function, is_value = model.data, model.mean.function, model.data.X[:, -1] == 0
        places, kept_as = is_value.nonzero()[:, 0], data.kept_as
        assert data.log_jacobian is not None
        values = replace(
            data.take(places),
            X=data.X[places, :-1],
            layout=Layout(data.layout.columns[:-1]),
            kept_as=None if kept_as is None else (is_value.cumsum(0) - 1)[kept_as[is_value[kept_as]]],
            # The values share out the slopes' terms, so that the sum stays that of all the rows.
            log_jacobian=data.log_jacobian.sum().expand(len(places)) / len(places),
        )
        mean = mean_fit.fit(function.parts[0], values.X, values.y, bool(function.settings.origin), model.likelihood)
        same = cls(**{field.name: getattr(model, field.name) for field in fields(Model)}, whole=model, places=places)
        kernel, base = model.kernel.parts[0], model.mean_function.parts[0]
        return replace(same, kernel=kernel, mean_function=base, mean=mean, data=values)

    @property
    def plan(self) -> Plan:
        raise InputError("A model with observed slopes cannot be conditioned on its values alone")

    @functools.cached_property
    def without_folds(self) -> list[Model]:
        """The whole model, without the runs of every tenth value in turn. A basis stays as it is."""
        model, run = self.whole, run_numbers(self.whole.data.X)
        kept = (~torch.isin(run, run[self.places[fold::_FOLDS]]) for fold in range(min(_FOLDS, len(self.places))))
        state = model.plan.state() or None if model.solver.low_rank else None
        return [replace(model.on(rows.nonzero()[:, 0], model.solver), state=state) for rows in kept]

    def fresh(self) -> Model:
        return replace(self, whole=self.whole.fresh())

    def at(self, x: np.ndarray, need: Need = Need.VALUE) -> Point:
        return _ValuePoint(self, x, need)


class _ValuePoint(GaussianPoint):
    def __init__(self, model: ValueModel, x: np.ndarray, need: Need) -> None:
        super().__init__(model.whole, x, need)
        self.shown = model

    def posteriors(self) -> list[Posterior]:
        return [ValuePosterior(self.shown, self.x, *super().posteriors())]


class ValuePosterior(Posterior):
    """The function's values, given all the rows. A run's slopes are left out with its value."""

    def __init__(self, model: ValueModel, x: np.ndarray, inner: Posterior) -> None:
        self.model, self.x, self.inner = model, x, inner
        self.problem, self.regression, self.jitter = model.problem, inner.regression, inner.jitter

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        if part.reference is not None:
            part = replace(part, reference=indexed(part.reference, 0))
        return self.inner.predict(indexed(X, 0), uncertainty, part)

    def log_marginal_likelihood(self) -> float:
        return self.inner.log_marginal_likelihood()

    def nbytes(self) -> int:
        return self.inner.nbytes()

    def row_cost(self) -> int:
        return self.inner.row_cost()

    def leave_one_out(self) -> Moments:
        X, places = self.model.whole.data.X, self.model.places
        if self.inner.offers(Posterior.leave_sets_out):
            run = run_numbers(X)
            sets = run.new_full((int(run[-1]) + 1, len(self.model.whole.data.layout.columns)), -1)
            sets[run, X[:, -1].long()] = torch.arange(len(X), device=X.device)
            found = self.inner.leave_sets_out(sets)
            return Moments(found.mean[places], found.variance[places])
        mean, variance = X.new_empty(2, len(places))
        for fold, others in enumerate(self.model.without_folds):
            found = latent_moments(others.at(self.x).posteriors()[0], X[places[fold::_FOLDS]], Uncertainty.VARIANCE)
            mean[fold::_FOLDS], variance[fold::_FOLDS] = found.mean, found.variance
            others.plan.clear_cache()
        return Moments(mean, variance)


@dataclass(frozen=True)
class Values(Ensemble):
    """The members of the ``whole`` ensemble, as they predict values."""

    model: ValueModel
    whole: Ensemble

    @classmethod
    def around(cls, ensemble: Ensemble) -> "Values":
        model = ValueModel.of(ensemble.model)
        return cls(model, [_shown(model, member) for member in ensemble.members], ensemble)

    def conditioned(self, member: Member) -> Member:
        return member if member.posteriors else _shown(self.model, self.whole.conditioned(member))

    @functools.cached_property
    def runs(self) -> Runs:
        """The user's own, copies included."""
        data = self.whole.model.data
        data = data if data.kept_as is None else data.take(data.kept_as)
        return Runs.of(data)

    def with_runs(self, more: Runs, tick: Tick) -> "Values":
        """The same hyperparameters, conditioned on further runs too."""
        noise: Any = self.model.likelihood
        return Values.around(self.whole.extended(noise.rows(more), tick))

    def extended(self, more: Data, tick: Tick) -> Ensemble:
        return self.with_runs(Runs.without_slopes(more), tick)


def _shown(model: ValueModel, member: Member) -> Member:
    return replace(member, posteriors=[ValuePosterior(model, member.x, inner) for inner in member.posteriors])
