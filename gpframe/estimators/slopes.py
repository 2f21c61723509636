"""How the regressor fits and updates with observed slopes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpframe import devices
from gpframe.choice import gradients
from gpframe.data.runs import Runs
from gpframe.data.streams import open_array
from gpframe.errors import InputError, warn
from gpframe.estimators.datasets import Dataset, require_table
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.plugins.expressions import resolve
from gpframe.posterior import values
from gpframe.posterior.fitted import Fitted
from gpframe.report import diagnostics
from gpframe.report.progress import progress_bar

if TYPE_CHECKING:
    from gpframe.estimators.regressor import GPRegressor


def fit(estimator: "GPRegressor", X: Any, y: Any, dy: Any, y_var: Any, exposure: Any) -> Fitted:
    if estimator.distributed or isinstance(X, Dataset):
        raise InputError("dy needs all the rows in memory on one machine. Pass X, y and dy as arrays")
    _refuse_exposure(exposure)
    X, y, dy = (open_array(given, what) for given, what in [(X, "X"), (y, "y"), (dy, "dy")])
    runs = Runs.read(X, y, dy, y_var, devices.as_device(estimator.device))
    require_table(X)
    return _learnt(estimator, runs)


def update(estimator: "GPRegressor", X: Any, y: Any, dy: Any, y_var: Any, exposure: Any) -> Fitted:
    """The hyperparameters are kept if they can be."""
    _refuse_exposure(exposure)
    fit = estimator._whole_fit("update")
    data, ensemble = fit.model.data, fit.ensemble
    y_var = data.usual_y_var if y_var is None else y_var
    more = Runs.read(X, y, dy, y_var, fit.model.space.device, data.layout)
    if not isinstance(ensemble, values.Values):
        if data.stream:
            raise InputError("A streamed fit no longer has its rows, so slopes cannot be added to it")
        runs, reason = Runs.without_slopes(data.as_given()), "These are the model's first slopes"
    elif isinstance(noise := fit.model.likelihood, SlopeNoise) and noise.transform and not noise.allows(more):
        runs, reason = ensemble.runs, f"The new rows rule out {noise.transform.describe()}"
    else:
        with progress_bar(estimator.progress) as tick:
            return replace(fit, ensemble=ensemble.with_runs(more, tick))
    found = _learnt(estimator, runs.joined(more))
    if found.method:
        warn(f"{reason}, so it was fitted again on all the rows")
    return found


def _refuse_exposure(exposure: Any) -> None:
    if exposure is not None:
        raise InputError("An exposure belongs to counts, which have no slopes. Drop exposure or dy")


def _learnt(estimator: "GPRegressor", runs: Runs) -> Fitted:
    earlier, mean = vars(estimator).get("_fit"), resolve("mean", estimator.mean)
    with progress_bar(estimator.progress) as tick:
        likelihood, chooses_kernel = estimator._likelihood(), estimator._chooses_kernel()
        request = estimator._request(likelihood, estimator.noise_var, chooses_kernel, estimator._seed(), tick)
        found = gradients.fit(estimator._continuing(request, earlier and values.whole(earlier)), runs, mean)
    for concern in diagnostics.concerns(found):
        warn(concern)
    estimator.__dict__.pop("csv_style_", None)
    return values.shown(replace(found, method=request.method))
