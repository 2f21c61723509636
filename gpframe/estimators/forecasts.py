"""The regressor's forecasts and backtests."""

import copy
import functools
import numbers
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpframe.data.future import Future, timeline_of
from gpframe.data.inputs import require_count, require_share, to_host
from gpframe.errors import GPFrameError, InputError, warn
from gpframe.inference.base import Result
from gpframe.posterior import backtest as backtests
from gpframe.posterior import overconfidence
from gpframe.posterior.backtest import Backtest, History, Split
from gpframe.posterior.ensemble import Ensemble
from gpframe.posterior.times import naive_season, named_time
from gpframe.posterior.values import ValueModel
from gpframe.report.progress import progress_bar

if TYPE_CHECKING:
    from gpframe.estimators.regressor import GPRegressor

# Beyond this many rows, the quick backtest's fits only climb from the user's hyperparameters and skip the search.
# With fewer rows, that start knows enough of the later rows to hide a fault.
_MOST_SEARCHED_ROWS = 300
# Its verdicts outlast updates until the rows have grown by this factor, so that a rolling forecast stays quick.
_STALE_GROWTH = 1.25


@dataclass(frozen=True)
class Verdicts:
    """What quick backtests have found of one fit when it had this many rows, by time column and horizon."""

    result: Result
    rows: int
    doubts: dict[tuple[int, int], str | None] = field(default_factory=dict)


def forecast(
    estimator: "GPRegressor", steps: Any, level: float, X: Any, exposure: Any, y_var: Any, time: Any, check: bool
) -> pd.DataFrame:
    training, time = estimator._fitted.model.data, named_time(estimator._fitted.model, time)
    require_share(level, "level")
    future = Future.read(training, steps, X, time)
    if exposure is None and training.log_exposure is not None:
        raise InputError(
            "The model was fitted with exposure, so a forecast needs that of each step. Pass exposure=..., "
            "or exposure=1 for counts per unit"
        )
    given = {"y_var": y_var, "exposure": exposure}
    mean, std = estimator.predict(future.rows, return_std=True, **given)
    lower, upper = estimator.predict_interval(future.rows, level, **given)
    refits = not (training.stream or isinstance(estimator._fit.model, ValueModel))
    if check and refits and not estimator._chooses_kernel() and (doubt := _doubt(estimator, future, time)):
        warn(doubt)
    columns = {"mean": mean, "std": std, "lower": lower, "upper": upper}
    return pd.DataFrame({name: to_host(values) for name, values in columns.items()}, future.index)


def backtest(
    estimator: "GPRegressor", steps: int, level: float, origins: int, season: int | None, time: Any
) -> Backtest:
    if isinstance(model := estimator._fitted.model, ValueModel):
        raise InputError("A backtest cannot use observed slopes. Fit without dy to run one")
    require_count(steps, "steps")
    require_share(level, "level")
    require_count(origins, "origins")
    if season is not None:
        require_count(season, "season")
    history = History.of(model, timeline_of(model.data, named_time(model, time)))
    season = season or naive_season(model, history.timeline)
    with progress_bar(estimator.progress) as tick:

        def refit(split: Split) -> Ensemble:
            tick(f"backtest on {len(split.past):,} rows")
            return _refitted(estimator, history, split, warm_start=False)

        return backtests.run(history, refit, steps, level, origins, season)


def _refitted(estimator: "GPRegressor", history: History, split: Split, **changes: Any) -> Ensemble:
    """A fit with the user's arguments on the rows up to an origin. The user's own estimator is left as it is."""
    twin = copy.copy(estimator)
    twin.__dict__.update(changes, progress=False)
    if not isinstance(twin.random_state, numbers.Integral):  # Drawing from the user's generator would move it.
        twin.random_state = estimator._fitted.model.seed
    past = history.data.take(split.past).filled()
    return twin._learn(past, twin._likelihood(), twin.noise_var, twin._chooses_kernel(), quiet=True).ensemble


def _doubt(estimator: "GPRegressor", future: Future, time: Any) -> str | None:
    fit = estimator._fitted
    known = vars(estimator).get("_verdicts")
    if not (known and known.result is fit.result and len(fit.model.data) < _STALE_GROWTH * known.rows):
        known = estimator._verdicts = Verdicts(fit.result, len(fit.model.data))
    try:
        history = History.of(fit.model, timeline := timeline_of(fit.model.data, time))
        last = future.rows[:, fit.model.data.layout.unflagged.sources.index(timeline.source)].max()
        steps = overconfidence.horizon(history, int(timeline.numbers(last[None].numpy())[0] - history.numbers.max()))
        if steps > 0 and (timeline.source, steps) not in known.doubts:
            inference = estimator.inference if fit.result.draws is None else "auto"
            warm_start = len(history.data) > _MOST_SEARCHED_ROWS
            refit = functools.partial(_refitted, estimator, history, warm_start=warm_start, inference=inference)
            known.doubts[timeline.source, steps] = overconfidence.doubt(history, refit, steps)
    except GPFrameError as error:  # The forecast itself has been made.
        return f"The forecast's intervals could not be checked by a backtest: {error}. check=False skips that"
    return known.doubts.get((timeline.source, steps))
