"""Weight a series' outliers, and its rows that are cut off at a bound."""

import math
from dataclasses import replace

import numpy as np

from gpframe.choice.observations import Observations, flexible, is_censored, needs_weights
from gpframe.choice.residuals import NoiseFit
from gpframe.choice.series.learning import Estimate, Learner, noise_parts
from gpframe.choice.series.power import with_transform
from gpframe.moments import Moments

# The noise is examined for heavy tails if a left-out row misses by this many standard deviations.
_SUSPECT = 4.0
# Rows are weighted and fitted again this many times.
_ROUNDS = 3
# A row is an outlier if its noise has been given this many times the usual variance.
_OUTLYING = 4.0
# Outliers are gross if they make the mean square of a series' changes this many times as large.
_GROSS = 3.0

Weighted = tuple[Estimate, NoiseFit | None]


def with_weights(learner: Learner, chooser: Observations, plain: Estimate) -> Weighted:
    """The fit with its rows weighted, and the noise's distribution, if that is not plain."""
    settings, (residuals, variances) = chooser.given.settings, plain.mode.left_out()
    suspect = settings.heavy_tails == "auto" and (residuals**2 > _SUSPECT**2 * variances).any()
    if not (suspect or True in (settings.heavy_tails, settings.varying_noise) or is_censored(plain.structure)):
        return plain, None
    weighted, noise = _settled(learner, chooser, plain, plain.held_out())
    if noise and noise.has_outliers and learner.places is None and not is_censored(plain.structure):
        return _without_gross_outliers(learner, chooser, plain, weighted) or (weighted, noise)
    return weighted, noise


def _settled(learner: Learner, chooser: Observations, estimate: Estimate, held_out: Moments) -> Weighted:
    """Learn the noise, weight the rows and fit the variances, in turn. A long series affords one round."""
    noise, rows = None, learner.rows
    for _ in range(_ROUNDS if learner.places is None else 1):
        structure, held_out = estimate.structure, estimate.held_out() if noise else held_out
        seen = replace(structure, data=structure.data.take(rows))
        latest = chooser.fit_noise(seen, held_out, math.exp(estimate.x[-1]), noise.shape if noise else None)
        if not needs_weights(structure, latest):
            break
        # Rows before those that were fitted are taken to be as predicted.
        mean, variance = structure.data.y.clone(), held_out.variance.median().repeat(len(structure.data))
        mean[rows], variance[rows], noise = held_out.mean, held_out.variance, latest
        structure = chooser.weighted(structure, noise, Moments(mean, variance))[0]
        estimate = learner.reweighted(estimate, structure, noise.noise_var, held_out)
    return estimate, noise


def _without_gross_outliers(
    learner: Learner, chooser: Observations, plain: Estimate, weighted: Estimate
) -> Weighted | None:
    """They mislead the priors and the transform, so both are chosen again with predictions in their place."""
    data, rows, mode = weighted.structure.data, learner.rows, weighted.mode
    scale, known = (part[rows] for part in noise_parts(data))
    noise = scale * math.exp(weighted.x[-1]) + known
    outlying, z = noise > _OUTLYING * np.median(noise), plain.structure.data.y.clone()
    # The noise that a fit finds in a row is its variance times α.
    z[rows[outlying]] = (data.y[rows] - z.new_tensor(noise * mode.precision.times(mode.y)))[outlying]
    if plain.prior.centre[-1] - learner.prior(z.numpy(force=True)).centre[-1] < math.log(_GROSS):
        return None
    given, transform = learner.series.data, flexible(plain.structure).transform
    y = (transform.inverse(z) if transform else z).clamp(*chooser.ends)
    cleaned = replace(plain.structure, data=replace(given, y=y))
    found = with_transform(learner, chooser, cleaned, chooser.first_transform(given.y))
    structure = chooser.transformed(replace(plain.structure, data=given), flexible(found.structure).transform)
    reasons = {topic: reason for topic, reason in plain.reasons.items() if topic != "transform"} | found.reasons
    # The first weights come from the fit without the outliers, which they cannot have dragged.
    again = _settled(learner, chooser, replace(found, structure=structure, reasons=reasons), found.held_out())
    return again if again[1] else None
