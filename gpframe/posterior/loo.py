"""Leave-one-out predictions in closed form, with the hyperparameters held as they were learnt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.devices import without_autocast
from gpframe.errors import InputError
from gpframe.likelihoods.base import Likelihood
from gpframe.model.joint import Model
from gpframe.moments import Moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Posterior

# Likelihoods other than the Gaussian integrate over hundreds of nodes for each row.
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class LeaveOneOut:
    """Each training row's prediction from the others, and scores in y's own units.

    Attributes:
        nlpd: The mean negative log predictive density.
        coverage: The share of rows inside their central interval.
    """

    rmse: float
    nlpd: float
    coverage: float
    mean: np.ndarray = field(repr=False)
    std: np.ndarray = field(repr=False)
    log_density: np.ndarray = field(repr=False)


@dataclass(frozen=True)
class HeldOut:
    """Each row given the other rows.

    Attributes:
        likelihood: The likelihood, at the average hyperparameters if there are several draws.
        latent: The latent function, with any known noise and the log of any exposure added.
    """

    likelihood: Likelihood
    latent: Moments
    log_density: Tensor

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        alone = Moments(self.latent.mean[None], self.latent.variance[None])
        return self.likelihood.quantiles([self.likelihood], alone, levels)


@without_autocast
def at_one_setting(model: Model, x: np.ndarray, posteriors: Sequence[Posterior], only: Tensor | None = None) -> HeldOut:
    """``only`` holds the indices of the rows to predict. The default is all of them."""
    data = model.data if only is None else model.data.take(only)
    likelihood, density = model.likelihood_at(x), torch.zeros_like(data.y)
    for posterior, y in zip(posteriors, likelihood.outputs(data.given_y), strict=True):
        found = posterior.leave_one_out() if only is None else posterior.held_out(only)
        latent = Moments(found.mean, found.variance.clamp_min(0) + data.known_noise)
        latent = latent.shifted(data.log_exposure)
        for rows in linalg.spans(len(y), _ROWS_AT_ONCE):
            own = Moments(latent.mean[rows], latent.variance[rows])
            density[rows] += likelihood.at_rows(data.X[rows], own.mean).log_predictive(y[rows], own)
    return HeldOut(likelihood.at_rows(data.X, latent.mean), latent, density)


def held_out(fit: Fitted, only: Tensor | None = None) -> tuple[HeldOut, Moments]:
    """Averaged over the draws, and with the moments of each observation.

    Posterior draws have seen the row that is left out. Weighting by one over its density undoes that.
    """
    if len(fit.model.data) <= fit.model.mean.size:
        raise InputError("Leaving a row out needs more rows than the mean function has coefficients")
    parts = [at_one_setting(fit.model, member.x, member.posteriors, only) for member in fit.ensemble]
    if len(parts) == 1:
        return parts[0], parts[0].likelihood.observe(parts[0].latent)
    density = torch.stack([part.log_density for part in parts])
    weights = (-density).softmax(0).clamp_max(1 / math.sqrt(len(parts)))  # Ionides' truncation.
    weights = weights / weights.sum(0)

    def mixed(each: Sequence[Moments]) -> Moments:
        means, variances = torch.stack([one.mean for one in each]), torch.stack([one.variance for one in each])
        mean = (weights * means).sum(0)
        return Moments(mean, (weights * (variances + (means - mean) ** 2)).sum(0))

    data = fit.model.data if only is None else fit.model.data.take(only)
    likelihood = fit.model.likelihood_at(np.mean([member.x for member in fit.ensemble.members], 0))
    latent = mixed([part.latent for part in parts])
    found = HeldOut(likelihood.at_rows(data.X, latent.mean), latent, (weights.log() + density).logsumexp(0))
    return found, mixed([part.likelihood.observe(part.latent) for part in parts])


def regression(fit: Fitted, level: float) -> LeaveOneOut:
    """The fit keeps the result, so each caller gets arrays of its own."""
    if (kept := fit.latest_scores.get(level)) is None:
        fit.latest_scores.clear()
        kept = fit.latest_scores[level] = _scored(fit, level)
    return LeaveOneOut(kept.rmse, kept.nlpd, kept.coverage, kept.mean.copy(), kept.std.copy(), kept.log_density.copy())


def _scored(fit: Fitted, level: float) -> LeaveOneOut:
    model, (found, observed), y = fit.model, held_out(fit), fit.model.data.given_y
    low, high = found.quantiles([(1 - level) / 2, (1 + level) / 2])
    inside = (low <= y) & (y <= high)
    scores = (y - observed.mean).square().mean().sqrt(), -found.log_density.mean(), inside.double().mean()
    rows = slice(None) if model.data.kept_as is None else model.data.kept_as
    mean, std, density = (values[rows].cpu().numpy() for values in (observed.mean, observed.std, found.log_density))
    rmse, nlpd, coverage = map(float, scores)
    return LeaveOneOut(rmse, nlpd, coverage, mean, std, density)
