"""Choose a series' seasons, its transform and its outliers, from quick fits of its variances."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import special

from gpframe.choice import transforms
from gpframe.choice.candidates import Structure
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.observations import Observations, flexible, is_censored, needs_weights
from gpframe.choice.residuals import NoiseFit
from gpframe.choice.series import priors
from gpframe.choice.series.times import Times
from gpframe.choice.series.toeplitz import Toeplitz
from gpframe.choice.series.variances import Dense, Mode, Prior, Terms
from gpframe.data.dataset import Data
from gpframe.fitting.climb import Tick
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.timeseries import TimeSeries
from gpframe.likelihoods.transforms import Transform
from gpframe.model.exposure import latent_guess
from gpframe.moments import Moments

#: The variances are learnt from at most this many of the latest rows, unless the times are evenly spaced.
DENSE_ROWS = 1000
# From this many evenly spaced rows, Durbin's recursion is quicker than a Cholesky factorisation.
_TOEPLITZ_FROM = 400
# It takes at most this many of the latest steps, which is over a year of hours, in a tenth of a second a time.
_TOEPLITZ_STEPS = 12_000
# Each missing step and each regressor costs it a column, and with more than this many it is no longer the quicker.
_MOST_FREE_COLUMNS = 250
# It has one noise for all rows, so it leaves out outliers: rows whose noise is this many times the usual.
_IGNORED_NOISE = 4.0
#: The powers that y may be raised to, from the log to y itself.
POWERS = np.linspace(0, 1, 9)
# The first fit is at this power, which is not far from any.
_FIRST_POWER = 0.5
# If the greatest y is under this multiple of the least, every power is nearly straight, and needs clear support.
_NARROW = 1.25
# The noise is examined for heavy tails if a left-out row misses by this many standard deviations.
_SUSPECT = 4.0
# Rows are weighted and fitted again at most this many times.
_ROUNDS = 3
# The crude fit of the regressors needs this many rows for each column, or it would take up the series' own changes.
_ROWS_A_COLUMN = 5
# Outliers are gross if they make the mean square of a series' changes this many times as large.
_GROSS = 3.0
# A prior this narrow holds a log variance where it is.
_HELD_WIDTH = 1e-3
# With fewer distinct values than this, a transform would only space them anew.
_FEWEST_VALUES = 5
# A season is kept without a fit of its rival if leaving it out costs this many nats a row.
_BEYOND_DOUBT = 2.0


@dataclass(frozen=True)
class Series:
    """A kernel with one :class:`TimeSeries` among its terms, and the rows that it is fitted to.

    Attributes:
        kernel: That term, with all its settings.
        effects: The linear terms, for regressors.
    """

    kernel: TimeSeries
    effects: tuple[Trend, ...]
    times: Times
    data: Data

    def whole_kernel(self) -> Kernel:
        return sum(self.effects, self.kernel) if self.effects else self.kernel

    def with_periods(self, periods: tuple[float, ...]) -> "Series":
        kept = self.kernel.settings.model_dump(exclude={"periods", "harmonics"})
        kernel = TimeSeries(periods, columns=self.kernel.columns, label=self.kernel.label, **kept)
        self.times.completed(kernel)
        return replace(self, kernel=kernel.resolved(self.data.layout))


@dataclass(frozen=True)
class Learnt:
    """A series at the mode of its variances.

    Attributes:
        structure: The likelihood, and the rows as it has the solver see them.
        rows: Those that the mode was found from.
        prior: That of the log variances ``x``: the kernel's, the regressors' and then the noise's.
        free: Those of them that the mode has.
        held_noise: The noise variance, if the fit of its distribution has set it.
    """

    series: Series
    structure: Structure
    rows: np.ndarray
    mode: Mode
    prior: Prior
    x: np.ndarray
    free: np.ndarray
    held_noise: float | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    def because(self, **reasons: str) -> "Learnt":
        return replace(self, reasons=self.reasons | reasons)

    def held_out(self) -> Moments:
        """The latent function at each of the ``rows``, given the others."""
        data, (residuals, variances) = self.structure.data, self.mode.left_out()
        scale, known = (part[self.rows] for part in _noise(data))
        latent = np.maximum(variances - math.exp(self.mode.x[-1]) * scale - known, 0)
        return Moments(data.y[self.rows] - data.y.new_tensor(residuals), data.y.new_tensor(latent))


def _noise(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Each row's factor on the noise variance, and the rest of its noise."""
    known = data.known_noise if data.site_var is None else data.known_noise + data.site_var
    return np.ones(len(data)) if data.noise_scale is None else _host(data.noise_scale), _host(known)


def _host(values: torch.Tensor) -> np.ndarray:
    return values.numpy(force=True)


class Learner:
    """Fits one series under any transform and any weights of its rows, with its terms' matrices worked out once."""

    def __init__(self, series: Series, tick: Tick) -> None:
        self.series, self.tick, times = series, tick, series.times
        X, self.table = series.data.X.cpu(), priors.table_for(series.kernel, times)
        bound = [effect.bind(X.new_zeros(1)) for effect in series.effects]
        self.columns = [_host(B - B.mean(0)) for B in (effect.features(effect.select(X)) for effect in bound)]
        self.rows, self.places = np.arange(len(X)), None
        #: Once outliers are known, y with their predictions in their place.
        self.cleaned: torch.Tensor | None = None
        if len(X) >= _TOEPLITZ_FROM and not series.data.known_noise.any() and (places := times.places()) is not None:
            rows = np.flatnonzero(places > places.max() - _TOEPLITZ_STEPS)
            missing = np.ptp(places[rows]) + 1 - len(rows)
            if missing + sum(own.shape[1] for own in self.columns) <= min(_MOST_FREE_COLUMNS, len(rows) // 8):
                self.rows, self.places = rows, places[rows] - places[rows].min()
                self.matrices = _host(series.kernel.by_lag(int(self.places.max()) + 1))
                return
        if len(X) > DENSE_ROWS:
            self.rows = np.sort(times.values.argsort(kind="stable")[-DENSE_ROWS:])
        own = _host(series.kernel.matrices(series.kernel.select(X[self.rows])))
        self.matrices = np.concatenate([own, *((B[self.rows] @ B[self.rows].T)[None] for B in self.columns)])

    def _terms(self, data: Data, noise_var: float) -> Terms:
        scale, known = (part[self.rows] for part in _noise(data))
        if self.places is None:
            return Dense(self.matrices, scale, known)
        columns = np.hstack([np.empty((len(self.rows), 0)), *(B[self.rows] for B in self.columns)])
        noise = noise_var * scale + known
        return Toeplitz(self.matrices, self.places, noise > _IGNORED_NOISE * np.median(noise), columns)

    def _typical(self, structure: Structure, y: np.ndarray, cleaned: torch.Tensor | None) -> np.ndarray:
        """The series that the priors are read from: without its outliers, and less a crude fit of the regressors."""
        if cleaned is not None:
            transform = flexible(structure).transform
            y = _host(transform(cleaned) if transform else cleaned)
        if not 0 < _ROWS_A_COLUMN * sum(B.shape[1] for B in self.columns) < len(y):
            return y
        B, order = np.hstack(self.columns), self.series.times.values.argsort(kind="stable")
        if 3 * _ROWS_A_COLUMN * B.shape[1] < len(y):  # There is room for curved effects.
            B = np.hstack([B, B**2, B**3])
        return y - B @ np.linalg.lstsq(np.diff(B[order], axis=0), np.diff(y[order]))[0]

    def climb(self, structure: Structure, before: Learnt | None = None, held_noise: float | None = None) -> Learnt:
        """From where an earlier fit ended, at the scale of this y."""
        self.tick(f"the variances of a series of {len(self.rows):,} rows")
        series, y = self.series, _host(latent_guess(structure.likelihood, structure.data))
        prior = priors.prior(series.kernel, series.times, self._typical(structure, y, self.cleaned), self.table, len(series.effects))
        if held_noise is not None and self.places is None:
            prior = Prior(np.append(prior.centre[:-1], math.log(held_noise)), np.append(prior.width[:-1], _HELD_WIDTH))
        # Where the regressors' coefficients are free, their variances are not learnt.
        free = np.append(np.arange(len(self.matrices)), len(prior.centre) - 1)
        start = prior.centre.copy() if before is None else before.x - before.prior.centre + prior.centre
        terms, own = self._terms(structure.data, held_noise or 1.0), Prior(prior.centre[free], prior.width[free])
        start[-1] = start[-1] if held_noise is None or self.places is not None else prior.centre[-1]
        mode = Mode.find(terms, y[self.rows] - y[self.rows].mean(), own, start[free])
        x = np.full(len(start), math.log(y.var() or 1.0))
        x[free] = mode.x
        return Learnt(series, structure, self.rows, mode, prior, x, free, held_noise, before.reasons if before else {})

    def with_transform(self, chooser: Observations, plain: Structure) -> Learnt:
        """Under the posterior mean of the power of y, which stands in for an average over the powers."""
        y, bounds = plain.data.given_y, flexible(plain).transform
        logs = (
            transforms.candidates(y, chooser.ends, "log", bounds) if chooser.given.settings.transform == "auto" else []
        )
        if not logs or len(y.unique()) < _FEWEST_VALUES:
            return self.climb(plain)

        def raised(power: float) -> Transform | None:
            return bounds if power == 1 else logs[-1].model_copy(update={"power": float(power)})

        first = self.climb(chooser.transformed(plain, raised(_FIRST_POWER)))
        scores = power_scores(first.mode, _host(y)[self.rows] - logs[-1].origin)
        chances = special.softmax(scores + priors.power_log_prior(self.table, POWERS))
        index = np.abs(POWERS - chances @ POWERS).argmin()
        if scores[index] - scores[-1] < CLEAR and chooser.ends[1] < _NARROW * chooser.ends[0]:
            index = len(POWERS) - 1
        transform = raised(POWERS[index])
        found = first if POWERS[index] == _FIRST_POWER else self.climb(chooser.transformed(plain, transform), first)
        if transform is bounds or transform is None:
            return found
        gain = scores[index] - scores[-1]
        why = f"which fits better than y by {nats(gain)}" if gain > CLEAR else "which suits most positive series"
        return found.because(transform=f"The GP models {transform.describe()}, {why}. Swings then grow with the level")

    def with_weights(self, chooser: Observations, learnt: Learnt, first: Moments | None = None) -> tuple[Learnt, NoiseFit | None]:
        """With outliers and censored rows weighted, if there are any. ``first`` predicts each row from the others."""
        residuals, variances = learnt.mode.left_out()
        suspect = chooser.given.settings.heavy_tails == "auto" and (residuals**2 > _SUSPECT**2 * variances).any()
        asked = first is not None or True in (chooser.given.settings.heavy_tails, chooser.given.settings.varying_noise)
        noise = None
        # Durbin's recursion has no prediction for the rows that it has left out, so it gets one round.
        for _ in range((suspect or asked or is_censored(learnt.structure)) * (_ROUNDS if self.places is None else 1)):
            structure, held_out, first = learnt.structure, first or learnt.held_out(), None
            seen = replace(structure, data=structure.data.take(self.rows))
            noise = chooser.fit_noise(seen, held_out, math.exp(learnt.x[-1]), noise and noise.shape)
            if not needs_weights(structure, noise):
                return learnt if self.cleaned is None else self.climb(chooser.transformed(structure, flexible(structure).transform), learnt), None
            # Rows before those that were fitted are taken to be as predicted.
            mean, variance = structure.data.y.clone(), held_out.variance.median().repeat(len(structure.data))
            mean[self.rows], variance[self.rows] = held_out.mean, held_out.variance
            structure = chooser.weighted(structure, noise, Moments(mean, variance))[0]
            learnt = self.climb(structure, learnt, noise.noise_var)
        return learnt, noise

    def without_outliers(self, chooser: Observations, weighted: Learnt) -> tuple[Learnt, NoiseFit | None] | None:
        """Gross outliers mislead the priors and the choice of a transform, so both are settled again without them."""
        structure, mode = weighted.structure, weighted.mode
        data, transform, (scale, known) = structure.data, flexible(structure).transform, _noise(structure.data)
        noise = (scale * math.exp(weighted.x[-1]) + known)[self.rows]
        outlying = noise > _IGNORED_NOISE * np.median(noise)
        # The noise that the fit finds in a row is its variance times α.
        smooth = data.y[self.rows] - data.y.new_tensor(noise * mode.precision.times(mode.y))
        self.cleaned = data.given_y.clone()
        self.cleaned[self.rows[outlying]] = (transform.inverse(smooth) if transform else smooth)[outlying].clamp(*chooser.ends)
        kernel, times, y = self.series.kernel, self.series.times, _host(data.y)
        sizes = [priors.statistics(kernel, times, self._typical(structure, y, own))[0] for own in (None, self.cleaned)]
        if sizes[0] - sizes[1] < math.log(_GROSS):
            return None
        cleaned = replace(structure, data=replace(self.series.data, y=self.cleaned))
        found = self.with_transform(chooser, chooser.transformed(cleaned, chooser.first_transform(data.given_y)))
        found = replace(found, reasons={k: v for k, v in weighted.reasons.items() if k != "transform"} | found.reasons)
        structure = chooser.transformed(replace(structure, data=self.series.data), flexible(found.structure).transform)
        # The first weights come from the fit without the outliers, which they cannot have dragged.
        return self.with_weights(chooser, replace(found, structure=structure), found.held_out())


def power_scores(mode: Mode, y: np.ndarray) -> np.ndarray:
    """Box and Cox's log likelihood of each power, with the mode's variances all scaled by one factor to suit it."""
    Z = special.boxcox(y[:, None] / np.exp(np.log(y).mean()), POWERS)
    Z -= Z.mean(0)
    return -0.5 * mode.terms.degrees * np.log(np.maximum((Z * mode.precision.times(Z)).sum(0), np.finfo(float).tiny))


def with_supported_seasons(learnt: Learnt, tick: Tick, needed: float) -> Learnt:
    """Without each season that gains less than ``needed`` nats of evidence."""
    for period in learnt.series.kernel.settings.periods[::-1]:
        series, mode = learnt.series, learnt.mode
        periods, name = series.kernel.settings.periods, series.kernel.season_name(period)
        own = [index for index, shape in enumerate(series.kernel.shapes) if shape.season == periods.index(period)]
        # If the fit collapses without the season, no new fit is needed to tell.
        variances = np.exp(mode.x)
        variances[own] = 0
        gain = mode.value - mode.prior.log_density(mode.x) - mode.log_likelihood(variances)
        if np.ptp(series.times.values[learnt.rows]) < 2 * period <= np.ptp(series.times.values):
            learnt = learnt.because(**{name: f"There is a {name}, since the latest rows are too few to rule it out"})
            continue
        if gain > _BEYOND_DOUBT * mode.terms.degrees:
            learnt = learnt.because(**{name: f"The rows show a strong {name}, whose pattern may drift"})
            continue
        start = replace(learnt, x=np.delete(learnt.x, own), prior=learnt.prior.without(own))
        simpler = series.with_periods(tuple(other for other in periods if other != period))
        rival = Learner(simpler, tick).climb(learnt.structure, start)
        if (gain := mode.evidence - rival.mode.evidence) < needed:
            learnt = rival.because(**{name: f"A {name} was tried, but the rows do not show one"})
        else:
            support = f"raises the evidence by {nats(gain)}" if gain > 0 else "is weak, but cannot be ruled out"
            learnt = learnt.because(**{name: f"A {name} {support}. Its pattern may drift"})
    return learnt
