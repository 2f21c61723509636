"""Fit the rows as a time series or as a table, whichever they are."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpframe.choice.kernels import CLEAR
from gpframe.choice.request import Request
from gpframe.choice.series import reading
from gpframe.choice.series.learning import DENSE_ROWS, Series
from gpframe.choice.series.model import SeriesFit
from gpframe.choice.series.reading import MOST_COMPARED_ROWS, Claim
from gpframe.data.dataset import Data
from gpframe.errors import FactorizationError, InputError
from gpframe.inference.auto import AutoInference
from gpframe.inference.map import MAP
from gpframe.kernels.timeseries import TimeSeries
from gpframe.posterior import loo
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import Auto
from gpframe.solvers.exact import Exact

# A calendar's season is dropped only if the evidence is against it by this many nats, since most series have one.
_CALENDAR_ODDS = 1.0
# If a long series is compared with a table on its latest rows, those span this many of its longest season.
_TRIAL_PERIODS = 3


def fit(request: Request, data: Data, as_table: Callable[[Request, Data], Fitted]) -> Fitted:
    """As a time series if the rows are one or the kernel says so, and otherwise by ``as_table``."""
    if not request.chooses_kernel:
        if not any(isinstance(node, TimeSeries) for node in request.kernel.walk()):
            return as_table(request, data)
        kernel, named = reading.named(request.kernel, data, request.likelihood)
        request = replace(request, kernel=kernel)
        return SeriesFit(request, named).run() if named and request.method else as_table(request, data)
    if isinstance(request.solver, Exact):  # Too many rows for it are refused before any trial fit.
        request.build(request.kernel, data, solver=request.solver, likelihood=request.likelihood)
    if not (found := reading.default(data, request.likelihood)):
        return as_table(request, data)
    series, claim = found
    if not _solver_takes(request, series):
        reason = f"The {request.solver} solver cannot take the time-series model, so time is one input like any other"
        return _because(as_table(request, data), reason * (claim is Claim.CERTAIN))
    needed = CLEAR if Claim.NEEDS_SEASON in claim else -_CALENDAR_ODDS
    if claim is Claim.CERTAIN:
        return SeriesFit(request, series, needed).run()

    trial, quick = _trial(request, series)
    try:
        own = SeriesFit(quick, trial, needed)
    except FactorizationError:  # A curve without noise, whose rounding errors looked like a season.
        return as_table(request, data)
    if Claim.NEEDS_SEASON in claim and not own.estimate.series.kernel.settings.periods:
        return as_table(request, data)
    final = trial is series and quick is request
    as_series, table = own.run(), as_table(quick, trial.data)
    # Both predict each row from the others. A near tie goes to the series, since only it can forecast,
    # unless it is unlikely.
    gains = _left_out(as_series, trial.data) - _left_out(table, trial.data)
    doubt = max(CLEAR, math.sqrt(len(gains)) * gains.std())
    if gains.sum() > (doubt if Claim.UNLIKELY in claim else -doubt if Claim.LIKELY in claim else -CLEAR):
        return as_series if final else SeriesFit(request, series, needed).run()
    reason = "A time-series model was tried, but predicts left-out rows no better"
    return _because(table if final else as_table(request, data), reason)


def _because(fitted: Fitted, reason: str) -> Fitted:
    return replace(fitted, reasons=(*fitted.reasons, reason)) if reason else fitted


def _solver_takes(request: Request, series: Series) -> bool:
    if not isinstance(request.solver, Auto | Exact):
        try:
            request.build(series.whole_kernel(), series.data, solver=request.solver, likelihood=request.likelihood)
        except InputError:
            return False
    return True


def _trial(request: Request, series: Series) -> tuple[Series, Request]:
    """The rows and the request on which the two models are compared. They are the user's own where that is quick."""
    longest = max(series.kernel.settings.periods, default=0) / series.times.step
    if len(series.data) > max(MOST_COMPARED_ROWS, count := max(DENSE_ROWS, math.ceil(_TRIAL_PERIODS * longest))):
        return series.take(series.times.latest(count)), replace(request, method=MAP(), solver=Auto())
    return series, request if isinstance(request.method, MAP | AutoInference) else replace(request, method=MAP())


def _left_out(fitted: Fitted, given: Data) -> np.ndarray:
    """The log density of each given row, from the others. The fit may have merged some of them."""
    member, data = fitted.ensemble.members[0], fitted.model.data
    found = loo.at_one_setting(fitted.model, member.x, member.posteriors).log_density
    return (found if len(data) == len(given) or data.kept_as is None else found[data.kept_as]).numpy(force=True)
