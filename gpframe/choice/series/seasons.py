"""Keep the seasons that a series shows, choose how quickly they drift, and look for a cycle."""

import math
from dataclasses import replace

import numpy as np

from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.series.learning import Estimate, Learner
from gpframe.choice.series.times import FINE_SETTINGS
from gpframe.fitting.periodogram import find_periods
from gpframe.kernels.timeseries import TimeSeries
from gpframe.model.exposure import latent_guess

# A season is kept without a fit of its rival if leaving it out costs this many nats a row.
_BEYOND_DOUBT = 1.0
# A cycle shows only if it has this many steps and repeats this often. It is looked for from this many rows up.
_CYCLE_STEPS, _CYCLES, _CYCLE_ROWS = 4, 4, 48
# It keeps its phase for this many periods, between the business cycle's half a period and a season's many.
_CYCLE_MEMORY = 2.0


def with_best_pace(learner: Learner, estimate: Estimate) -> tuple[Learner, Estimate]:
    """Fine steps start with seasons that drift quickly. They get the usual, slower ones if those are clearly better."""
    series = learner.series
    if not ((periods := series.kernel.settings.periods) and series.times.is_fine(periods)):
        return learner, estimate
    slower = Learner(series.changed(**TimeSeries().settings.model_dump(include={*FINE_SETTINGS})), learner.tick)
    rival = slower.climb(estimate.structure, estimate)
    return (slower, rival) if rival.mode.evidence > estimate.mode.evidence + CLEAR else (learner, estimate)


def with_best_cycle(learner: Learner, estimate: Estimate) -> tuple[Learner, Estimate]:
    """Without a season, a series may still swing with a period of its own, as sunspots and animal numbers do."""
    series, rows = learner.series, learner.rows
    settings, times = series.kernel.settings, series.times.values[rows]
    if settings.periods or len(rows) < _CYCLE_ROWS:
        return learner, estimate
    peaks = find_periods(times, latent_guess(estimate.structure.likelihood, estimate.structure.data)[rows], 1)
    if not (peaks and _CYCLE_STEPS * series.times.step <= peaks[0] <= np.ptp(times) / _CYCLES):
        return learner, estimate
    period = peaks[0] / settings.time_scale
    other = Learner(series.changed(cycle=(_CYCLE_MEMORY * period, period)), learner.tick)
    rival = other.climb(estimate.structure, estimate)
    # The period was picked from about as many as there are rows, which costs the log of that number.
    if (gain := rival.mode.evidence - estimate.mode.evidence) < CLEAR + math.log(len(rows)):
        return learner, estimate
    steps = peaks[0] / series.times.step
    return other, rival.because(cycle=f"The trend has a cycle of about {steps:.3g} steps, which gains {nats(gain)}")


def with_supported_seasons(learner: Learner, estimate: Estimate, needed: float) -> tuple[Learner, Estimate]:
    """Without each season that gains less than ``needed`` nats of evidence."""
    for period in learner.series.kernel.settings.periods[::-1]:
        series, mode = learner.series, estimate.mode
        periods, name = series.kernel.settings.periods, series.kernel.season_name(period)
        own = [index for index, shape in enumerate(series.kernel.shapes) if shape.season == periods.index(period)]
        variances = np.exp(mode.x)
        variances[own] = 0
        if np.ptp(series.times.values[learner.rows]) < 2 * period <= np.ptp(series.times.values):
            reason = f"There is a {name}, since the latest rows are too few to rule it out"
        elif mode.value - mode.prior.log_density(mode.x) - mode.log_likelihood(variances) > _BEYOND_DOUBT * len(mode.y):
            reason = f"The rows show a strong {name}, whose pattern may drift"
        else:
            simpler = Learner(series.changed(periods=[other for other in periods if other != period]), learner.tick)
            start = replace(estimate, x=np.delete(estimate.x, own), prior=estimate.prior.without(own))
            rival = simpler.climb(estimate.structure, start)
            if (gain := mode.evidence - rival.mode.evidence) < needed:
                learner, estimate, reason = simpler, rival, f"A {name} was tried, but the rows do not show one"
            else:
                support = f"raises the evidence by {nats(gain)}" if gain > 0 else "is weak, but cannot be ruled out"
                reason = f"A {name} {support}. Its pattern may drift"
        estimate = estimate.because(**{name: reason})
    return learner, estimate
