"""Forecasts from earlier origins, scored on the rows that followed each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.timeline import Timeline, as_index
from gpframe.errors import InputError
from gpframe.model.joint import Model
from gpframe.posterior.ensemble import Ensemble
from gpframe.solvers.base import Uncertainty
from gpframe.text import table

#: The usual number of origins. Each costs a whole fit.
ORIGINS = 5
# No model is fitted to fewer times than this, which is the least that leaves anything to choose.
_FEWEST_TIMES = 6
# The first origin has at least half of the history behind it, since a fit on less says little about the whole fit.
_LEAST_HISTORY = 0.5
# If the horizon leaves no room for that, it has this share of what the last origin has.
_LEAST_OF_LAST = 0.75


@dataclass(frozen=True, repr=False)
class Backtest:
    """Errors and coverage of forecasts from earlier origins, in y's own units. Printing it gives a table.

    Attributes:
        nlpd: The mean negative log predictive density.
        coverage: The share of rows inside their central interval, whose probability is ``level``.
        naive_rmse: The error of the seasonal naive forecast, which repeats the last ``season`` steps.
        origins: The same scores for each origin, indexed by the last time that its fit saw.
        forecasts: Each forecast row: its origin, time and step, y, and mean, std, lower, upper, log_density and naive.
    """

    steps: int
    level: float
    season: int
    rmse: float
    mae: float
    nlpd: float
    coverage: float
    naive_rmse: float
    naive_mae: float
    origins: pd.DataFrame = field(compare=False)
    forecasts: pd.DataFrame = field(compare=False)

    def __repr__(self) -> str:
        def line(label: str, rows: int, scores: "Backtest | pd.Series") -> list[str]:
            errors = (
                f"{value:,.{digits}f}" for value in (scores.rmse, scores.naive_rmse, scores.mae, scores.naive_mae)
            )
            return [label, f"{rows:,}", *errors, f"{scores.nlpd:.2f}", f"{scores.coverage:.0%}"]

        # Three significant digits of the smaller error, and the same decimals all through.
        digits = max(2 - math.floor(math.log10(min(self.mae, self.naive_mae) or self.mae or 1)), 0)
        rows = [
            ["Origin", "Rows", "RMSE", "Naive RMSE", "MAE", "Naive MAE", "NLPD", f"In {100 * self.level:g}% interval"]
        ]
        labels = self.origins.index.astype(str)
        rows += [
            line(label, int(own.rows), own) for label, (_, own) in zip(labels, self.origins.iterrows(), strict=True)
        ]
        naive = "the last value" if self.season == 1 else f"the last {self.season} steps"
        title = f"Forecasts of {self.steps} step{'s' * (self.steps > 1)}, each by a fit on the rows up to its origin"
        return (
            f"{title}\n\n{table([*rows, line('All', len(self.forecasts), self)])}\n\nThe naive forecast repeats {naive}"
        )


@dataclass(frozen=True)
class Split:
    """The rows up to an origin, and those in the steps after it. ``origin`` is the number of its step."""

    origin: int
    past: np.ndarray
    ahead: np.ndarray


@dataclass(frozen=True)
class History:
    """A fit's rows as the user gave them, less any that have no time.

    Attributes:
        times: Each row's encoded time.
        numbers: The number of each row's step.
    """

    timeline: Timeline
    data: Data
    times: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, model: Model, timeline: Timeline) -> "History":
        """Without what was learnt from all the rows: y's transform, the rows' weights, filled cells and flags."""
        data, X = model.data, model.data.unfilled()
        times = X[:, timeline.place].numpy(force=True)
        known = data.y_var
        if known.any():
            known = known / model.likelihood.on_latent_scale(torch.ones_like(known), data.y)
        own = [place for place in range(X.shape[1]) if place not in data.layout.flags]
        given = Data(X[:, own], data.given_y, known, data.layout.unflagged, log_exposure=data.log_exposure)
        kept = np.flatnonzero(~np.isnan(times))
        return cls(timeline, given.take(kept), times[kept], timeline.numbers(times[kept]))

    @property
    def longest_horizon(self) -> int:
        seen = np.unique(self.numbers)
        return int(seen[-1] - seen[_FEWEST_TIMES - 1]) if len(seen) > _FEWEST_TIMES else 0

    def splits(self, steps: int, count: int) -> list[Split]:
        """The last horizon ends with the data. The others lie end to end before it, or overlap if they must."""
        if steps > (longest := self.longest_horizon):
            way_out = f"Ask for at most {longest}" if longest else "It needs more rows"
            raise InputError(
                f"A backtest of {steps} steps would leave fewer than {_FEWEST_TIMES} times to fit on. {way_out}"
            )
        seen = np.unique(self.numbers)
        last = int(seen[-1]) - steps
        fewest = min(_LEAST_HISTORY * len(seen), _LEAST_OF_LAST * np.count_nonzero(seen <= last))
        first = int(seen[max(math.ceil(fewest), _FEWEST_TIMES) - 1])
        stride = min(max((last - first) // max(count - 1, 1), 1), steps)
        found: list[Split] = []
        for origin in range(last, first - 1, -stride):
            past = self.numbers <= origin
            if (ahead := ~past & (self.numbers <= origin + steps)).any():  # A horizon may fall wholly into a gap.
                rows = np.flatnonzero(ahead)
                found.append(Split(origin, np.flatnonzero(past), rows[self.times[rows].argsort(stable=True)]))
            if len(found) == count:
                break
        return found[::-1]

    def inputs(self, split: Split, ensemble: Ensemble) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The rows ahead with this model's flags, their known noise and the log of their exposure."""
        ahead, layout = self.data.take(split.ahead), ensemble.model.data.layout
        X = layout.with_flags(ahead.X) if layout.flags else ahead.X
        return X, ahead.y_var if self.data.y_var.any() else None, ahead.log_exposure

    def naive(self, split: Split, season: int) -> np.ndarray:
        """The latest value at the same place in the season, or else the latest of all.

        Counts are repeated as rates. Where several rows share a time, each follows the rows of its own categories.
        """
        data, layout = self.data, self.data.layout
        exposure = np.ones(len(data)) if data.log_exposure is None else data.log_exposure.exp().numpy(force=True)
        rows = pd.DataFrame({"number": self.numbers, "rate": data.y.numpy(force=True) / exposure})
        rows["phase"], rows["series"] = self.numbers % season, 0
        places = [place for place, source in enumerate(layout.sources) if layout.columns[source].kind == "category"]
        if places and len(self.timeline.times) < len(data):
            rows["series"] = np.unique(data.X[:, places].nan_to_num().numpy(force=True), axis=0, return_inverse=True)[1]
        past, ahead = rows.iloc[split.past], rows.iloc[split.ahead]
        found = pd.Series(np.nan, ahead.index)
        for keys in (["series", "phase"], ["series"]):
            latest = past[past.number == past.groupby(keys).number.transform("max")].groupby(keys).rate.mean()
            found = found.fillna(ahead.join(latest.rename("naive"), on=keys).naive)
        return found.fillna(past.rate[past.number == past.number.max()].mean()).to_numpy() * exposure[split.ahead]


def run(
    history: History, refit: Callable[[Split], Ensemble], steps: int, level: float, origins: int, season: int
) -> Backtest:
    splits = history.splits(steps, origins)
    rows = pd.concat(_forecasts(history, refit, splits, level, season), keys=range(len(splits)))
    each = [{"rows": len(own), **_scores(own)} for _, own in rows.groupby(level=0)]
    by_origin = pd.DataFrame(each, pd.Index(rows.groupby(level=0).origin.first()))
    return Backtest(steps, level, season, **_scores(rows), origins=by_origin, forecasts=rows.reset_index(drop=True))


def _forecasts(
    history: History, refit: Callable[[Split], Ensemble], splits: list[Split], level: float, season: int
) -> Iterator[pd.DataFrame]:
    column = history.timeline.column
    for split in splits:
        ensemble, y = refit(split), history.data.y[split.ahead]
        X, *given = history.inputs(split, ensemble)
        moments = ensemble.moments(X, Uncertainty.VARIANCE, False, *given)
        lower, upper = ensemble.quantiles(X, [(1 - level) / 2, (1 + level) / 2], False, *given)
        numbers = {"y": y, "mean": moments.mean, "std": moments.std, "lower": lower, "upper": upper}
        numbers["log_density"] = ensemble.log_density(X, y, *given)
        times = as_index(column, np.append(history.times[split.past].max(), history.times[split.ahead]))
        yield pd.DataFrame(
            {"origin": times[:1].repeat(len(y)), "time": times[1:], "step": history.numbers[split.ahead] - split.origin}
            | {name: values.numpy(force=True) for name, values in numbers.items()}
            | {"naive": history.naive(split, season)}
        )


def _scores(rows: pd.DataFrame) -> dict[str, float]:
    error, naive = rows.y - rows["mean"], rows.y - rows.naive
    return {
        "rmse": math.sqrt((error**2).mean()),
        "mae": float(error.abs().mean()),
        "nlpd": -float(rows.log_density.mean()),
        "coverage": float(rows.y.between(rows.lower, rows.upper).mean()),
        "naive_rmse": math.sqrt((naive**2).mean()),
        "naive_mae": float(naive.abs().mean()),
    }
