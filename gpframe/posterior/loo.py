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
    """The latent function and the noise at each row, given the other rows, and the row's log density."""

    latent: Moments
    noise: Tensor
    log_density: Tensor

    def quantile(self, model: Model, level: float) -> Tensor:
        pieces = []
        for rows in linalg.spans(len(self.noise), _ROWS_AT_ONCE):
            chunk = Moments(self.latent.mean[None, rows], self.latent.variance[None, rows])
            pieces.append(model.likelihood.quantile(chunk, self.noise[None, rows], level))
        return torch.cat(pieces)


@without_autocast
def at_one_setting(model: Model, x: np.ndarray, posteriors: Sequence[Posterior]) -> HeldOut:
    noise = model.data.y_var + model.noise_var(x)
    density = torch.zeros_like(noise)
    for posterior, y in zip(posteriors, model.likelihood.outputs(model.data.y), strict=True):
        found = posterior.leave_one_out()
        latent = Moments(found.mean, found.variance.clamp_min(0))
        for rows in linalg.spans(len(y), _ROWS_AT_ONCE):
            chunk = Moments(latent.mean[rows], latent.variance[rows])
            density[rows] += model.likelihood.log_predictive(y[rows], chunk, noise[rows])
    return HeldOut(latent, noise, density)


def held_out(fit: Fitted) -> HeldOut:
    """Posterior draws have seen the row that is left out. Weighting by one over its density undoes that."""
    if len(fit.model.data) <= fit.model.mean.size:
        raise InputError("Leaving a row out needs more rows than the mean function has coefficients")
    parts = [at_one_setting(fit.model, member.x, member.posteriors) for member in fit.ensemble]
    density = torch.stack([part.log_density for part in parts])
    weights = (-density).softmax(0).clamp_max(1 / math.sqrt(len(parts)))  # Ionides' truncation.
    weights = weights / weights.sum(0)

    def average(values: Sequence[Tensor]) -> Tensor:
        return (weights * torch.stack(list(values))).sum(0)

    mean = average([part.latent.mean for part in parts])
    variance = average([part.latent.variance + (part.latent.mean - mean) ** 2 for part in parts])
    return HeldOut(
        Moments(mean, variance),
        average([part.noise for part in parts]),
        (weights.log() + density).logsumexp(0),
    )


def regression(fit: Fitted, level: float) -> LeaveOneOut:
    model, found, y = fit.model, held_out(fit), fit.model.data.y
    observed = model.likelihood.observe(found.latent, found.noise)
    inside = (found.quantile(model, (1 - level) / 2) <= y) & (y <= found.quantile(model, (1 + level) / 2))
    scores = (y - observed.mean).square().mean().sqrt(), -found.log_density.mean(), inside.double().mean()
    rows = slice(None) if model.data.kept_as is None else model.data.kept_as
    mean, std, density = (values[rows].cpu().numpy() for values in (observed.mean, observed.std, found.log_density))
    rmse, nlpd, coverage = map(float, scores)
    return LeaveOneOut(rmse, nlpd, coverage, mean, std, density)
