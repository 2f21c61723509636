"""Fit and update the regressor on several outputs."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from gpframe import devices
from gpframe.choice.outputs import procedure
from gpframe.data.outputs import Table, naming, per_output
from gpframe.data.streams import open_array
from gpframe.errors import InputError, warn
from gpframe.estimators.datasets import require_table
from gpframe.inference.base import Inference
from gpframe.likelihoods.base import Likelihood
from gpframe.model import exposure as exposures
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs
from gpframe.report import outputs as report
from gpframe.report.progress import progress_bar

if TYPE_CHECKING:
    from gpframe.estimators.regressor import GPRegressor


def fit(estimator: "GPRegressor", X: Any, Y: Any, y_var: Any, exposure: Any) -> Outputs:
    if estimator.distributed:
        raise InputError("Several outputs need all the rows in one place. Fit each alone, or set distributed=False")
    table = Table.read(X := open_array(X, "X"), Y, y_var, devices.as_device(estimator.device))
    require_table(X)
    return _learn(estimator, _checked(table, exposure, estimator._likelihood()))


def _checked(table: Table, exposure: Any, likelihood: Likelihood) -> Table:
    """With its exposure, and with values that the likelihood allows."""
    logs = []
    for output, own in enumerate(per_output(exposure, "exposure", table.names, len(table.X), table.Y)):
        with naming(table.names[output]):
            logs.append(exposures.read(own, len(table.X), likelihood, table.X.device))
            if len(table.rows_of(output)):
                likelihood.check_targets(table.padded(output))
    return table if exposure is None else replace(table, log_exposure=torch.stack(logs, 1).detach())  # type: ignore[arg-type]


def _learn(estimator: "GPRegressor", table: Table) -> Outputs:
    before = vars(estimator).get("_several")
    earlier = before.fit.separate if before and before.fit.table.names == table.names else {}
    with progress_bar(estimator.progress) as tick:
        likelihood, chooses_kernel = estimator._likelihood(), estimator._chooses_kernel()
        request = estimator._request(likelihood, estimator.noise_var, chooses_kernel, estimator._seed(), tick)

        def fit_alone(output: int, method: Inference | None) -> Fitted:
            own = replace(request, method=method, tick=lambda doing: tick(f"{table.names[output]}: {doing}"))
            with naming(table.names[output]):
                return estimator._fit_rows(own, table.output(output).filled(), earlier.get(output))

        found = procedure.fit(request, table, fit_alone)
    for concern in report.concerns(found):
        warn(concern)
    estimator.__dict__.pop("csv_style_", None)
    return found


def update(estimator: "GPRegressor", X: Any, Y: Any, y_var: Any, exposure: Any) -> Outputs:
    several = estimator._several
    fit, table = several.fit, several.fit.table
    exposures.require_given(exposure, table.output(0))
    more = _checked(Table.read(X, Y, y_var, table.X.device, table), exposure, estimator._likelihood())
    for group in fit.groups:
        for output, transform in zip(group.outputs, group.transforms, strict=True):
            if transform and not transform.allows(more.output(output).y).all():
                warn(
                    f"The new rows of output {table.names[output]!r} rule out {transform.describe()}, so the model is "
                    "chosen and fitted again on all the rows"
                )
                return _learn(estimator, table.joined(more))
    separate = dict(fit.separate)
    for output in filter(lambda output: len(more.rows_of(output)), separate):
        own, rows = several.regressor(output), more.output(output)
        layout = own._fitted.model.data.layout
        with naming(table.names[output]):
            separate[output] = own._extend(replace(rows, X=layout.with_flags(rows.X), layout=layout))._fitted
    with progress_bar(estimator.progress) as tick:
        return fit.extended(more, separate, tick)
