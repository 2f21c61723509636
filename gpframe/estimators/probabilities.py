"""From latent log-odds to calibrated class probabilities.

Laplace's approximation is known to be underconfident where classes are nearly separable, and one-against-
the-rest odds need not agree with each other. One factor on the log-odds, fitted to the leave-one-out
predictions, mends both.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.estimators.ensemble import latent_moments
from gpframe.estimators.fitted import Fitted
from gpframe.likelihoods import Likelihood
from gpframe.solvers.base import Moments, Spread

# The factor's log has a normal prior of this width, which holds it finite for separable classes.
_PRIOR_WIDTH = 0.25
_CALIBRATION_ROWS, _QUADRATURE_ROWS = 20_000, 2048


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
            pieces.append(likelihood.log_predictive(one, chunk, one) - likelihood.log_predictive(0 * one, chunk, one))
        columns.append(torch.cat(pieces))
    return torch.stack(columns if len(columns) > 1 else [torch.zeros_like(columns[0]), *columns], 1)


def predict(fit: Fitted, X: Tensor, sharpness: float) -> Tensor:
    total = X.new_zeros(())
    for member in fit.ensemble:
        latents = (latent_moments(posterior, X, Spread.VARIANCE) for posterior in member.posteriors)
        total = total + (sharpness * _scores(fit.model.likelihood, latents)).softmax(1)
    return total / len(fit.ensemble)


def _held_out_scores(fit: Fitted, members: int) -> Tensor:
    ensemble = fit.ensemble
    chosen = map(ensemble.conditioned, ensemble.members[:members])
    found = [_scores(fit.model.likelihood, (p.leave_one_out() for p in member.posteriors)) for member in chosen]
    return torch.stack(found).mean(0)


def calibrate(fit: Fitted) -> float:
    step = math.ceil(len(fit.model.data) / _CALIBRATION_ROWS)
    scores, labels = _held_out_scores(fit, 4)[::step], fit.model.data.y.long()[::step]
    logs = np.linspace(-1.5, 2.5, 81)
    losses = [float(torch.nn.functional.cross_entropy(scores * math.exp(log), labels, reduction="sum")) for log in logs]
    return math.exp(logs[np.argmin(losses + 0.5 * (logs / _PRIOR_WIDTH) ** 2)])


def leave_one_out(fit: Fitted, sharpness: float) -> LeaveOneOutClasses:
    logs, labels = (
        (sharpness * _held_out_scores(fit, len(fit.ensemble))).log_softmax(1),
        fit.model.data.y.long(),
    )
    accuracy = float((logs.argmax(1) == labels).double().mean())
    return LeaveOneOutClasses(accuracy, float(torch.nn.functional.nll_loss(logs, labels)), logs.exp().cpu().numpy())
