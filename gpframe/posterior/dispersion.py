"""Whether counts vary more than a Poisson likelihood allows.

The excess shows in one of two places. It may be left in the residuals. Or the kernel may have taken it up, with length
scales so short that the latent function is mostly noise, and then only a rival with a dispersion reveals it.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber
from gpframe.fitting.networks import network_weights
from gpframe.fitting.trials import LENGTH_STEP, Trials, highest
from gpframe.likelihoods.negative_binomial import NegativeBinomial
from gpframe.likelihoods.poisson import Poisson
from gpframe.model import scales
from gpframe.model.joint import Model
from gpframe.model.latent.variational import Sites
from gpframe.moments import Moments
from gpframe.parameters.naming import joint_slots
from gpframe.parameters.priors import DEFAULT_WIDTHS
from gpframe.parameters.space import Space
from gpframe.posterior.fitted import Fitted

# Residuals are judged on at most this many rows, which bounds the cost and lets a trivial excess pass.
_RESIDUAL_ROWS = 4000
# A dispersion must gain this many nats in the residuals. True Poisson counts give that once in 400 fits.
_RESIDUAL_GAIN = 4.0
# The kernel can be hiding a dispersion only if a length scale is below the data's own scale, and if the latent
# uncertainty adds this share to the Poisson variance.
_HIDDEN_SHARE = 0.5
# With fewer rows than this, even a smooth function often looks like noise.
_FEWEST_ROWS = 30
# A rival fit uses at most this many rows, all neighbours, since those can tell noise from fine structure.
_RIVAL_ROWS = 300
# The rival must be better by this many nats: odds of 20 to 1.
_RIVAL_GAIN = 3.0

_OVERDISPERSED = (
    "The counts are overdispersed: they vary more than a Poisson distribution allows, so the fit chases noise and its "
    "intervals cannot be trusted. Use likelihood='negative_binomial'"
)


def concerns(fit: Fitted) -> tuple[str, ...]:
    """A concern if a Poisson model was learnt from overdispersed counts."""
    model, sites = fit.model, fit.ensemble.members[0].targets[0]
    if not (type(model.likelihood) is Poisson and isinstance(sites, Sites) and len(model.space.free)):
        return ()
    rows = slice(None, None, math.ceil(len(model.data) / _RESIDUAL_ROWS))
    held_out = sites.cavity.shifted(model.data.log_exposure)
    y, latent = model.data.y[rows], Moments(held_out.mean[rows], held_out.variance[rows])
    if _gain_in_residuals(y, latent) > _RESIDUAL_GAIN:
        return (_OVERDISPERSED,)
    uncertain = (latent.variance * latent.mean.exp()).mean() > _HIDDEN_SHARE
    short = (fit.result.x < model.space.from_data[model.space.free])[_lengths(model)].any()
    if not (uncertain and short) or network_weights(model):
        return ()
    if len(y) >= _FEWEST_ROWS and _is_all_noise(y, latent, model.data.exposed(torch.zeros_like(y), rows)):
        return (_OVERDISPERSED,)
    try:
        gain = _gain_of_rival(model, fit.result.x, float(latent.variance.median()))
    except FactorizationError:
        return ()
    return (_OVERDISPERSED,) * bool(gain > _RIVAL_GAIN)


def _lengths(model: Model) -> np.ndarray:
    """Which free values are length scales."""
    return np.equal(model.space.free_units(), "length")


def _gain_in_residuals(y: Tensor, latent: Moments) -> float:
    """How many nats the leave-one-out predictions gain from a dispersion that is estimated by moments."""
    observed = Poisson().observe(latent)
    weights = (observed.mean / observed.variance) ** 2
    excess = weights @ ((y - observed.mean) ** 2 - observed.variance) / (weights @ observed.mean**2)
    if not excess > 0:
        return 0.0
    rival = NegativeBinomial().bind(excess.log()[None])
    return float((rival.log_predictive(y, latent) - Poisson().log_predictive(y, latent)).sum())


def _is_all_noise(y: Tensor, latent: Moments, log_exposure: Tensor) -> bool:
    """Whether one rate for all rows needs a dispersion, and with it predicts as well as the latent function does."""
    constant = Moments(y.sum().log() - log_exposure.logsumexp(0) + log_exposure, torch.zeros_like(y))
    lead = float((Poisson().log_predictive(y, latent) - Poisson().log_prob(y, constant.mean)).sum())
    return _gain_in_residuals(y, constant) > max(lead - _RIVAL_GAIN, 2 * _RESIDUAL_GAIN)


def _gain_of_rival(model: Model, x: np.ndarray, dispersion: float) -> float:
    """How many nats the log joint gains from a dispersion of about this size, and from longer length scales."""
    climber = Climber(model, np.random.default_rng(model.seed), lambda _: None)
    poisson = model.on(scales.nearest_rows(model.data.X, int(climber.order[0]), _RIVAL_ROWS))
    rival = _with_dispersion(poisson, dispersion)
    space, trials = rival.space, Trials(rival, rival)
    start, lengths = np.append(x, space.centre[-1]), _lengths(rival)
    starts = [start + steps * LENGTH_STEP * lengths for steps in (1, 2)]
    starts.append(np.where(lengths, np.maximum(start, space.centre), start))
    best = highest(trials.score(space.full(one)) for one in starts)[0]
    # The dispersion's prior counts as 1 at its centre, or else its normalising constant would be a handicap.
    constant = math.log(DEFAULT_WIDTHS["noise"] * math.sqrt(2 * math.pi))
    return climber.climb(rival, trials.free_logs(best.logs)).value + constant - climber.climb(poisson, x).value


def _with_dispersion(model: Model, dispersion: float) -> Model:
    """The same model and priors, with a negative binomial likelihood whose prior is centred on this dispersion."""
    space, likelihood = model.space, NegativeBinomial()
    slots = joint_slots((model.kernel, model.mean_function, likelihood))
    given, typical = (np.append(logs, math.log(dispersion)) for logs in (space.given, space.typical))
    widths = {**space.widths, slots[-1].name: (DEFAULT_WIDTHS["noise"], 0.0)}
    wider = Space(slots, given, typical, widths, space.own_priors, space.fixed, space.device)
    return replace(model, likelihood=likelihood, space=wider)
