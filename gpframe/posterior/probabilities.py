"""From latent log-odds to calibrated class probabilities.

With more than two classes, each latent function gives the odds of one class against the rest, and these need not
agree with each other. One factor on the log-odds, fitted to the leave-one-out predictions, calibrates them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.likelihoods.base import Likelihood
from gpframe.model.latent.variational import Sites
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Member, latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty

# The factor's log has a normal prior of this width, which holds it finite for separable classes.
_PRIOR_WIDTH = 0.25
# This many rows, and this many draws of the hyperparameters, are plenty for one factor.
_CALIBRATION_ROWS, _CALIBRATION_MEMBERS = 20_000, 4
# Rows are averaged over hundreds of nodes, this many at a time.
_QUADRATURE_ROWS = 2048


@dataclass(frozen=True)
class LeaveOneOutClasses:
    """Each training row's class probabilities given the others, and their scores."""

    accuracy: float
    log_loss: float
    probabilities: np.ndarray = field(repr=False)


def _scores(likelihood: Likelihood, latents: Iterable[Moments]) -> Tensor:
    """Each class's log-odds, with the latent function's uncertainty averaged out."""
    columns = []
    for latent in latents:
        one, pieces = latent.mean.new_ones(()), []
        for rows in linalg.spans(len(latent.mean), _QUADRATURE_ROWS):
            chunk = Moments(latent.mean[rows], latent.variance[rows])
            pieces.append(likelihood.log_predictive(one, chunk) - likelihood.log_predictive(0 * one, chunk))
        columns.append(torch.cat(pieces))
    return torch.stack(columns if len(columns) > 1 else [torch.zeros_like(columns[0]), *columns], 1)


def predict(fit: Fitted, X: Tensor, sharpness: float) -> Tensor:
    def shares(member: Member, likelihood: Likelihood, rows: Tensor, _: object) -> Moments:
        pieces = []
        # All the classes take one chunk of rows in turn, since they may share its covariances.
        for chunk in rows.split(linalg.chunk_rows(member.posteriors[0].row_cost(), fit.model.space.device)):
            latents = (latent_moments(posterior, chunk, Uncertainty.VARIANCE) for posterior in member.posteriors)
            pieces.append((sharpness * _scores(likelihood, latents)).softmax(1))
        return Moments(torch.cat(pieces))

    return fit.ensemble.averaged(X, Uncertainty.NONE, shares).mean


def calibrate(fit: Fitted) -> float:
    """The factor on the log-odds, for a model that has just been conditioned. Two classes need none."""
    model, members = fit.model, fit.ensemble.members[:_CALIBRATION_MEMBERS]
    if len(members[0].targets) == 1:
        return 1.0
    step = math.ceil(len(model.data) / _CALIBRATION_ROWS)
    cavities = [[sites.cavity for sites in member.targets if isinstance(sites, Sites)] for member in members]
    found = [
        _scores(fit.ensemble.likelihoods[0], (Moments(c.mean[::step], c.variance[::step]) for c in one))
        for one in cavities
    ]
    scores, labels = torch.stack(found).mean(0), model.data.y.long()[::step]
    logs = np.linspace(-1.5, 2.5, 81)
    losses = [float(torch.nn.functional.cross_entropy(scores * math.exp(log), labels, reduction="sum")) for log in logs]
    return math.exp(logs[np.argmin(losses + 0.5 * (logs / _PRIOR_WIDTH) ** 2)])


def leave_one_out(fit: Fitted, sharpness: float) -> LeaveOneOutClasses:
    found = [
        _scores(fit.ensemble.likelihoods[0], (p.leave_one_out() for p in member.posteriors)) for member in fit.ensemble
    ]
    logs, labels = (sharpness * torch.stack(found).mean(0)).log_softmax(1), fit.model.data.y.long()
    accuracy = float((logs.argmax(1) == labels).double().mean())
    return LeaveOneOutClasses(accuracy, float(torch.nn.functional.nll_loss(logs, labels)), logs.exp().cpu().numpy())
