"""Quick fits of a series' variances, which share the terms' matrices."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gpframe.choice.candidates import Structure
from gpframe.choice.series import priors
from gpframe.choice.series.times import Times
from gpframe.choice.series.toeplitz import Toeplitz
from gpframe.choice.series.variances import Dense, Mode, Prior, Terms
from gpframe.data.dataset import Data
from gpframe.fitting.climb import Tick
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.timeseries import TimeSeries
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
# The crude fit of the regressors needs this many rows for each column, or it would take up the series' own changes.
_ROWS_A_COLUMN = 5
# A prior this narrow holds a log variance where it is.
_HELD_WIDTH = 1e-3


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

    def take(self, rows: np.ndarray) -> "Series":
        return replace(self, times=replace(self.times, values=self.times.values[rows]), data=self.data.take(rows))

    def changed(self, **settings: Any) -> "Series":
        """With some other settings of the kernel."""
        settings = self.kernel.settings.model_dump() | settings
        kernel = TimeSeries(columns=self.kernel.columns, label=self.kernel.label, **settings)
        return replace(self, kernel=kernel.resolved(self.data.layout))


@dataclass(frozen=True)
class Estimate:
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

    def because(self, **reasons: str) -> "Estimate":
        return replace(self, reasons=self.reasons | reasons)

    def held_out(self) -> Moments:
        """The latent function at each of the ``rows``, given the others."""
        data, (residuals, variances) = self.structure.data, self.mode.left_out()
        scale, known = (part[self.rows] for part in noise_parts(data))
        latent = np.maximum(variances - math.exp(self.mode.x[-1]) * scale - known, 0)
        return Moments(data.y[self.rows] - data.y.new_tensor(residuals), data.y.new_tensor(latent))


def noise_parts(data: Data) -> tuple[np.ndarray, np.ndarray]:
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
        if len(X) >= _TOEPLITZ_FROM and not series.data.known_noise.any() and (places := times.places()) is not None:
            rows = np.flatnonzero(places > places.max() - _TOEPLITZ_STEPS)
            missing = np.ptp(places[rows]) + 1 - len(rows)
            if missing + sum(own.shape[1] for own in self.columns) <= min(_MOST_FREE_COLUMNS, len(rows) // 8):
                self.rows, self.places = rows, places[rows] - places[rows].min()
                self.matrices = _host(series.kernel.by_lag(int(self.places.max()) + 1))
                return
        if len(X) > DENSE_ROWS:
            self.rows = times.latest(DENSE_ROWS)
        own = _host(series.kernel.matrices(series.kernel.select(X[self.rows])))
        self.matrices = np.concatenate([own, *((B[self.rows] @ B[self.rows].T)[None] for B in self.columns)])

    def _terms(self, data: Data) -> Terms:
        if self.places is None:
            return Dense(self.matrices, *(part[self.rows] for part in noise_parts(data)))
        columns = np.hstack([np.empty((len(self.rows), 0)), *(B[self.rows] for B in self.columns)])
        return Toeplitz(self.matrices, self.places, columns)

    def prior(self, y: np.ndarray) -> Prior:
        """It is read from y less a crude fit of the regressors, whose effects would pass for noise."""
        series, B = self.series, np.hstack([np.empty((len(y), 0)), *self.columns])
        if 0 < _ROWS_A_COLUMN * B.shape[1] < len(y):
            if 3 * _ROWS_A_COLUMN * B.shape[1] < len(y):  # There is room for curved effects.
                B = np.hstack([B, B**2, B**3])
            order = series.times.values.argsort(kind="stable")
            y = y - B @ np.linalg.lstsq(np.diff(B[order], axis=0), np.diff(y[order]))[0]
        return priors.prior(series.kernel, series.times, y, self.table, len(series.effects))

    def climb(self, structure: Structure, before: Estimate | None = None) -> Estimate:
        """From where an earlier fit ended, at the scale of this y."""
        y = _host(latent_guess(structure.likelihood, structure.data))
        prior = self.prior(y)
        start = prior.centre if before is None else before.x - before.prior.centre + prior.centre
        return replace(self._climb(structure, y, prior, start), reasons=before.reasons if before else {})

    def reweighted(self, before: Estimate, structure: Structure, noise_var: float, held_out: Moments) -> Estimate:
        """With the earlier priors, for rows that have been given weights at this noise variance."""
        y, prior, start = _host(structure.data.y).copy(), before.prior, before.x
        if self.places is None:
            start = np.append(start[:-1], math.log(noise_var))
            prior = Prior(np.append(prior.centre[:-1], start[-1]), np.append(prior.width[:-1], _HELD_WIDTH))
        else:  # Durbin's recursion has one noise for all rows, so a noisier row moves towards its prediction instead.
            scale, known = (part[self.rows] for part in noise_parts(structure.data))
            mean, total = _host(held_out.mean), _host(held_out.variance) + noise_var * scale + known
            y[self.rows] = mean + (y[self.rows] - mean) * np.sqrt(np.minimum(np.median(total) / total, 1))
        return replace(self._climb(structure, y, prior, start), held_noise=noise_var, reasons=before.reasons)

    def _climb(self, structure: Structure, y: np.ndarray, prior: Prior, start: np.ndarray) -> Estimate:
        self.tick(f"the variances of a series of {len(self.rows):,} rows")
        # Where the regressors' coefficients are free, their variances are not learnt, and are as large as y's.
        free, x = np.append(np.arange(len(self.matrices)), len(start) - 1), np.full(len(start), math.log(y.var() or 1))
        own, y = Prior(prior.centre[free], prior.width[free]), y[self.rows]
        x[free] = (mode := Mode.find(self._terms(structure.data), y - y.mean(), own, start[free])).x
        return Estimate(self.series, structure, self.rows, mode, prior, x, free)
