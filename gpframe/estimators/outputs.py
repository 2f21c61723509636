"""The regressor's methods after a fit of several outputs. Results have the outputs along their last axis."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.dataset import Data
from gpframe.data.future import Future
from gpframe.data.inputs import as_variances, as_vector, like, require_count, require_share, to_host
from gpframe.data.outputs import naming, per_output, read_columns
from gpframe.errors import InputError
from gpframe.estimators import options
from gpframe.model import exposure as exposures
from gpframe.posterior.loo import LeaveOneOut
from gpframe.posterior.outputs import Outputs
from gpframe.posterior.times import named_time
from gpframe.report import export, output_plots
from gpframe.report import outputs as report

if TYPE_CHECKING:
    from gpframe.estimators.regressor import GPRegressor

#: From one output's regressor, some rows, and by keyword that output's share of any values for each row.
Job = Callable[..., Sequence[Tensor] | Tensor]


class SeveralOutputs:
    """Each output has a regressor of its own, on a separate fit or on its view of a joint one."""

    def __init__(self, estimator: "GPRegressor", fit: Outputs) -> None:
        self.fit, self.table, self.names = fit, fit.table, fit.table.names
        self._blank = copy.copy(estimator)
        self._blank._forget()
        self._regressors: dict[tuple[int, bool], GPRegressor] = {}

    def regressor(self, output: int, latent: bool = False) -> "GPRegressor":
        """A new one, which the caller may change."""
        return copy.copy(self._blank)._adopt(self.fit.view(output, latent))

    def by_name(self) -> dict[Hashable, "GPRegressor"]:
        return {name: self.regressor(output, latent=True) for output, name in enumerate(self.names)}

    def regressors(self, latent: bool = False) -> list["GPRegressor"]:
        for output in range(len(self.names)):
            if (key := (output, latent or not self.fit.shares_noise)) not in self._regressors:
                self._regressors[key] = self.regressor(*key)
        return [self._regressors[output, key[1]] for output in range(len(self.names))]

    def attributes(self) -> dict[str, Any]:
        """The components are those of the best-measured output. Values by name have an axis for the outputs."""
        each = self.regressors(latent=True)
        lead = each[self.fit.lead]
        draws = [own.samples_ for own in each]
        elbos = [fit.result.elbo for fit in self.fit.independent_fits()]
        return {
            "kernel_": lead.kernel_,
            "mean_": lead.mean_,
            "likelihood_": lead._likelihood().copy(),
            "solver_": lead.solver_,
            "hyperparameters_": _by_name([own.hyperparameters_ for own in each], 0),
            "samples_": None if None in draws else _by_name(draws, 2),  # type: ignore[arg-type]
            "elbo_": None if None in elbos else sum(filter(None, elbos)),
            "output_correlation_": self.fit.correlation.copy(),
            "output_names_": list(self.names),
        }

    def read(self, X: Any) -> Tensor:
        return self.table.layout.read(X, "X", type(self._blank).__name__, allow_nan=True)

    def each(self, X: Any, job: Job, latent: bool = False, whole: bool = False, **by_row: Any) -> list[Any]:
        """Each of the job's results, for all the outputs side by side.

        Unless it needs the ``whole`` of X, it gets a chunk at a time, so that coupled outputs can share their work.
        """
        with contextlib.nullcontext() if isinstance(X, Tensor) else torch.inference_mode():
            count, pieces = self._pieces(X, whole)
            regressors, chunks = self.regressors(latent), []
            shares = {name: self._shares(values, name, count) for name, values in by_row.items()}
            for span, rows in pieces:
                found = []
                for output, own in enumerate(regressors):
                    given = {
                        name: None if (v := values[output]) is None else v[span] for name, values in shares.items()
                    }
                    found.append(result if isinstance(result := job(own, rows, **given), Sequence) else [result])
                chunks.append([torch.stack(parts, -1) for parts in zip(*found, strict=True)])
            return [like(torch.cat(parts), X) for parts in zip(*chunks, strict=True)]

    def _pieces(self, X: Any, whole: bool) -> tuple[int, Iterable[tuple[slice, Tensor]]]:
        """The number of rows, and the rows in chunks with their places."""
        if whole:
            return len(rows := self.read(X)), [(slice(None), rows)]
        count, chunks = self.table.layout.read_chunks(X, "X", type(self._blank).__name__)
        size = linalg.chunk_rows(len(self.table.X), self.table.X.device)
        return count, (
            (slice(span.start + (outer.start or 0), span.stop + (outer.start or 0)), rows[span])
            for outer, rows in chunks
            for span in linalg.spans(len(rows), size)
        )

    def _shares(self, given: Any, what: str, rows: int) -> list[Tensor | None]:
        """For each output, a checked value for each row."""
        if what == "y":
            return list(given.mT)
        found: list[Tensor | None] = []
        for name, own in zip(self.names, per_output(given, what, self.names, rows), strict=True):
            with naming(name):
                if what == "exposure" and own is not None:
                    own = exposures.read(own, rows, self._blank._likelihood(), self.table.X.device).exp()  # type: ignore[union-attr]
                found.append(None if own is None else as_variances(own, what, rows))
        return found

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, latent: bool = False, **given: Any
    ) -> Any:
        def job(own: "GPRegressor", rows: Tensor, **shares: Any) -> Any:
            return own.predict(rows, return_std, return_cov, latent=latent, **shares)

        found = self.each(X, job, latent, whole=return_cov, **given)
        return tuple(found) if return_std or return_cov else found[0]

    def predict_quantiles(self, X: Any, quantiles: Any, *, latent: bool = False, **given: Any) -> Any:
        def job(own: "GPRegressor", rows: Tensor, **shares: Any) -> Any:
            return own.predict_quantiles(rows, quantiles, latent=latent, **shares)

        return self.each(X, job, latent, **given)[0]

    def predict_gradient(self, X: Any, return_std: bool = False, **given: Any) -> Any:
        def job(own: "GPRegressor", rows: Tensor, **shares: Any) -> Any:
            return own.predict_gradient(rows, return_std=return_std, **shares)

        found = self.each(X, job, latent=True, **given)
        return tuple(found) if return_std else found[0]

    def log_predictive_density(self, X: Any, y: Any, **given: Any) -> Any:
        def job(own: "GPRegressor", rows: Tensor, y: Tensor, **shares: Any) -> Tensor:
            stand_in = own._fitted.model.data.given_y[0].to(y.device)
            found = own.log_predictive_density(rows, y.where(~y.isnan(), stand_in), **shares)
            return found.masked_fill(y.isnan().to(found.device), np.nan)

        values = read_columns(y, self.names, len(self.read(X)))
        for key in given.keys() & {"y_var", "exposure"}:
            if np.ndim(given[key]) == 2:  # A cell that was not measured needs no value.
                given[key] = torch.stack(per_output(given[key], key, self.names, len(values), values), 1)
        return self.each(X, job, y=values, **given)[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """The average of each output's R² over the rows in which it was measured."""
        from sklearn.metrics import r2_score

        exposures.require_given(exposure, self.table.output(0))
        means = self.predict(to_host(X), exposure=to_host(exposure))
        values = to_host(read_columns(y, self.names, len(means)))
        weights = np.ones(len(means)) if sample_weight is None else sample_weight
        weights = to_host(as_vector(weights, "sample_weight", len(means)))
        scores = [
            r2_score(values[rows, output], means[rows, output], sample_weight=weights[rows])
            for output, rows in enumerate(~np.isnan(values.T))
            if rows.any()
        ]
        return float(np.mean(scores))

    def components(self, X: Any) -> dict[str, tuple[Any, Any]]:
        """An output whose kernel lacks a component has zeros there."""
        rows = self.read(X)
        each = [own.components(rows) for own in self.regressors(latent=True)]
        absent = (torch.zeros_like(rows[:, 0]),) * 2
        return {
            label: tuple(like(torch.stack([own.get(label, absent)[i] for own in each], -1), X) for i in range(2))
            for label in dict.fromkeys(label for own in each for label in own)
        }

    def sample(self, X: Any, num_samples: int = 1, random_state: Any = None) -> Any:
        require_count(num_samples, "num_samples")
        rng = options.read_generator(self._blank.random_state if random_state is None else random_state)
        rows = self.read(X)
        self.regressors(latent=True)[self.fit.lead]._read(rows)  # Refuses rows that the kernel is not defined on.
        return like(self.fit.sample(rows, num_samples, rng), X)

    def loo(self, level: float = 0.95) -> LeaveOneOut:
        each, measured = [], to_host(self.table.measured)
        for name, own in zip(self.names, self.regressors(), strict=True):
            with naming(name):
                each.append(own.loo(level))
        found = {name: np.array([getattr(own, name) for own in each]) for name in ("rmse", "nlpd", "coverage")}
        for name in ("mean", "std", "log_density"):
            found[name] = np.full(measured.shape, np.nan)
            found[name].T[measured.T] = np.concatenate([getattr(own, name) for own in each])
        return LeaveOneOut(**found)  # type: ignore[arg-type]

    def forecast(
        self,
        steps: int | None = None,
        level: float = 0.95,
        *,
        X: Any = None,
        time: Any = None,
        check: bool = True,
        **given: Any,
    ) -> pd.DataFrame:
        """Its columns are by output and then by statistic. The steps follow the last row of any output."""
        require_share(level, "level")
        exposures.require_given(given.get("exposure"), self.table.output(0))
        rows = self.table.measured.any(1)
        blank = self.table.X.new_zeros(int(rows.sum()))
        training = Data(self.table.X[rows], blank, blank, self.table.layout).filled()
        future = Future.read(training, steps, X, named_time(self.fit.view(self.fit.lead).model, time))
        mean, std = self.predict(future.rows, return_std=True, **given)
        ends = self.predict_quantiles(future.rows, [(1 - level) / 2, (1 + level) / 2], **given)
        values = to_host(torch.stack([mean, std, ends[:, 0], ends[:, 1]], -1).flatten(1))
        columns = pd.MultiIndex.from_product([self.names, ["mean", "std", "lower", "upper"]])
        return pd.DataFrame(values, future.index, columns)

    def backtest(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("A backtest is of one output. Fit that output alone, or take it from model.outputs_")

    def log_marginal_likelihood(self) -> float:
        return self.fit.log_marginal_likelihood()

    def summary(self) -> str:
        return report.summarize(type(self._blank).__name__, self.fit)

    def importance(self) -> dict[Any, float]:
        """The average of each output's shares."""
        return dict(pd.DataFrame([own.importance() for own in self.regressors(latent=True)]).mean().items())

    def feature_importances_(self) -> np.ndarray:
        return np.mean([own.feature_importances_ for own in self.regressors(latent=True)], 0)

    def to_arviz(self, pointwise: bool | None = None) -> Any:
        return export.outputs_tree(self.fit, self.attributes()["samples_"], pointwise)

    def plot(self, kind: str | None = None, X: Any = None, y: Any = None, **given: Any) -> Any:
        return output_plots.draw(self, kind, X, y, **given)


def _by_name(each: Sequence[Mapping[str, Any]], axis: int) -> dict[str, np.ndarray]:
    """The outputs' values side by side, with NaN for an output that has no such hyperparameter."""
    found = {}
    for name in dict.fromkeys(name for own in each for name in own):
        values = [np.asarray(own.get(name, np.nan)) for own in each]
        shape = np.max([value.shape for value, own in zip(values, each, strict=True) if name in own], 0).astype(int)
        padded = (
            np.pad(v, [(0, gap) for gap in shape - v.shape], constant_values=np.nan) if v.ndim else np.full(shape, v)
            for v in values
        )
        found[name] = np.stack(list(padded), axis)
    return found
