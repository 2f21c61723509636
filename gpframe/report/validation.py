"""Doubts that come from predicting each training row from the others."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.logistic import Logistic
from gpframe.likelihoods.poisson import Poisson
from gpframe.posterior import loo
from gpframe.posterior.fitted import Fitted

_LEVEL = 0.95
# Up to this many rows, leaving out every one takes a fraction of a second.
_ALL_ROWS = 2000
# Beyond that, a sample of this many gives the coverage to within 0.7 of a point.
_SAMPLE_ROWS = 1000
# A coverage that is off by less than this is no cause for doubt, however many rows show it.
_TOLERATED = 0.03
# The same for a fifth of the rows.
_TOLERATED_IN_A_FIFTH = 0.07
# A coverage is beyond chance if one as far off to the same side has less than this probability.
_CHANCE = 0.01
# What a discrete likelihood's intervals should cover is estimated from this many draws for each row.
_REPLICATES = 100
# A gain over a constant is clear if it is this many standard errors, which is a one-sided test at 5%.
_CLEAR = 1.645


def doubts(fit: Fitted) -> Iterator[str]:
    model, data, only = fit.model, fit.model.data, None
    if len(data) <= max(model.mean.size, 1) + 1:
        yield "There are too few rows to check the model by leaving one out"
        return
    if data.given_y.min() == data.given_y.max() and data.log_exposure is None:
        yield "Every row has the same y, so the model cannot beat a constant"
        return
    if len(data) > _ALL_ROWS:
        rows = np.sort(np.random.default_rng(model.seed).choice(len(data), _SAMPLE_ROWS, replace=False))
        data = data.take(only := torch.as_tensor(rows, device=data.y.device))
    found, observed = loo.held_out(fit, only)
    if isinstance(model.likelihood, Logistic):
        yield from _against_base_rates(found, data)
    else:
        yield from _against_a_constant(observed.mean, data)
        yield from _coverage(fit, found, observed.mean, data.given_y)


def _is_clear(gains: Tensor) -> bool:
    return bool(gains.mean() > _CLEAR * gains.std() / math.sqrt(len(gains)))


def _no_better(score: str, own: Tensor, constant: Tensor, rival: str) -> str:
    return (
        f"The model does not {'clearly ' * bool(own < constant)}beat a constant: its leave-one-out {score} is "
        f"{float(own):.4g}, and that of {rival} is {float(constant):.4g}. Try more rows, other columns or another model"
    )


def _against_a_constant(predicted: Tensor, data: Data) -> Iterator[str]:
    """Where counts have an exposure, the constant is a rate."""
    y = data.given_y
    exposure = torch.ones_like(y) if data.log_exposure is None else data.log_exposure.exp()
    errors, constant = y - predicted, y - exposure * (y.sum() - y) / (exposure.sum() - exposure)
    from_median = y - exposure * (y / exposure).median()
    own, rival = errors.square().mean().sqrt(), constant.square().mean().sqrt()
    # A few outliers can hide a real gain in the squared errors, but not in the absolute ones.
    clear = _is_clear(constant.square() - errors.square()) or _is_clear(from_median.abs() - errors.abs())
    if not (own < rival and clear):
        yield _no_better("RMSE", own, rival, "the mean" if data.log_exposure is None else "the overall rate")


def _against_base_rates(found: loo.HeldOut, data: Data) -> Iterator[str]:
    """With several classes, the loss is summed over each class against the rest."""
    outputs, n = torch.stack(found.likelihood.outputs(data.y)), len(data)
    ones = outputs.sum(1, keepdim=True)
    alike = torch.where(outputs > 0, ones, n - ones) - 1
    constant = ((alike + 0.5) / n).log().sum(0)  # Jeffreys' estimate, which allows for a class of one row.
    if not _is_clear(found.log_density - constant):
        yield _no_better("log loss", -found.log_density.mean(), -constant.mean(), "the classes' frequencies")


def _coverage(fit: Fitted, found: loo.HeldOut, predicted: Tensor, y: Tensor) -> Iterator[str]:
    low, high = found.quantiles([(1 - _LEVEL) / 2, (1 + _LEVEL) / 2])
    inside, due = ((low <= y) & (y <= high)).double(), torch.full_like(y, _LEVEL)
    if found.likelihood.is_discrete(y):
        # An interval includes all the probability of its two ends, so by rights it covers more than its level.
        normal = y.new_tensor(np.random.default_rng(fit.model.seed).standard_normal((1, _REPLICATES, len(y))))
        drawn = found.likelihood.draw(found.latent.mean + found.latent.std * normal, fit.model.seed)
        due = ((low <= drawn) & (drawn <= high)).double().mean(0)
    opening = f"Leave-one-out {_LEVEL:.0%} intervals cover"
    few, many = _is_short(inside, due, _TOLERATED, _CHANCE), _is_short(1 - inside, 1 - due, _TOLERATED, _CHANCE)
    if few or many:
        verdict = "too narrow" if few else "wider than they need be"
        yield f"{opening} {float(inside.mean()):.1%} of the rows, so they are {verdict}. {_advice(fit, few)}"
        return
    fifths = predicted.argsort(stable=True).tensor_split(5)
    short = [
        i for i, rows in enumerate(fifths) if _is_short(inside[rows], due[rows], _TOLERATED_IN_A_FIFTH, _CHANCE / 5)
    ]
    if short:
        rows = fifths[min(short, key=lambda i: float(inside[fifths[i]].mean()))]
        yield (
            f"{opening} only {float(inside[rows].mean()):.0%} of the rows that are predicted between "
            f"{float(predicted[rows[0]]):.4g} and {float(predicted[rows[-1]]):.4g}. {_advice(fit, False)}"
        )


def _is_short(happened: Tensor, chances: Tensor, tolerated: float, risk: float) -> bool:
    """Whether so few events happened that the shortfall matters, and is beyond chance."""
    count, chance = round(float(happened.sum())), float(chances.mean())
    return count < (chance - tolerated) * len(happened) and special.bdtr(count, len(happened), chance) < risk


def _advice(fit: Fitted, narrow: bool) -> str:
    likelihood = fit.model.likelihood
    if fit.method is None or ("noise_var" in fit.model.space.fixed and not fit.reasons):
        return "Check the hyperparameters that you gave, or let them be learnt"
    if isinstance(likelihood, Poisson) and narrow:
        return "Try likelihood='negative_binomial'"
    if type(likelihood) is Gaussian and not fit.reasons:
        return "Try likelihood='auto', which can transform y and let the noise vary, or another kernel"
    return "Try another kernel or likelihood"
