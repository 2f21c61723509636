"""What the regressor and the classifier share."""

import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from gpframe import devices
from gpframe.choice import procedure
from gpframe.choice.request import Request
from gpframe.data.dataset import Data
from gpframe.devices import without_autocast
from gpframe.errors import InputError, warn
from gpframe.estimators import options
from gpframe.estimators.conventions import Estimator
from gpframe.estimators.holder import FitHolder, for_several_outputs
from gpframe.files import storage
from gpframe.fitting import checks
from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference
from gpframe.inference.methods import read_method
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean
from gpframe.model import exposure as exposures
from gpframe.model.joint import Model
from gpframe.plugins.expressions import resolve
from gpframe.posterior import dispersion, importance
from gpframe.posterior.coupled import OutputEnsemble
from gpframe.posterior.fitted import Fitted
from gpframe.report import diagnostics, export, plots
from gpframe.report.progress import progress_bar
from gpframe.report.summary import Summary, summarize
from gpframe.solvers.base import Solver


class GPEstimator(FitHolder, Estimator):
    kernel: Kernel | str | None
    kernel_choice: str | None
    kernel_settings: Mapping[str, Any] | None
    solver: str | Solver
    inference: str | Inference | None
    priors: Mapping[str, torch.distributions.Distribution] | None
    fixed: Iterable[str]
    mean: str | Mean
    device: str | torch.device
    dtype: str | torch.dtype
    random_state: int | np.random.Generator | None
    progress: bool | str
    warm_start: bool
    #: If ``gpframe fit`` made the model, how its file was spelt.
    csv_style_: dict[str, Any]

    def _remember(self, arguments: Mapping[str, Any]) -> None:
        """Keep a constructor's arguments untouched, as scikit-learn asks."""
        for name in arguments.keys() - {"self", "__class__"}:
            setattr(self, name, arguments[name])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _solver(self) -> Solver:
        return resolve("solver", self.solver)

    def _seed(self) -> int:
        return int(options.read_generator(self.random_state).integers(2**31))

    def _request(
        self, likelihood: Likelihood, noise_var: float | None, chooses_kernel: bool, seed: int, tick: Tick
    ) -> Request:
        method = None if self.inference is None else read_method(self.inference)
        build = functools.partial(
            Model.build,
            mean=self.mean,
            priors=self.priors,
            fixed=self.fixed,
            noise_var=noise_var,
            learn=method is not None,
            dtype=devices.as_dtype(self.dtype),
            seed=seed,
        )
        kernel = options.read_kernel(self.kernel, self.kernel_choice, self.kernel_settings)
        return Request(build, kernel, chooses_kernel, likelihood, self._solver(), method, seed, tick)

    def _fit_rows(self, request: Request, data: Data, earlier: Fitted | None) -> Fitted:
        method = request.method
        # A kernel or a mean that the user names sees the user's columns and no others.
        if method and self.kernel is None and self.kernel_choice is None and self.mean == "constant":
            data = data.flagged(request.likelihood.outputs(data.y))
        fit = procedure.fit(self._continuing(request, earlier), data)
        doubts = checks.uneven_columns(fit.model, fit.result.x) + dispersion.concerns(fit)
        return replace(fit, method=method, result=replace(fit.result, concerns=fit.result.concerns + doubts))

    def _continuing(self, request: Request, earlier: Fitted | None) -> Request:
        """The request of a warm start, if that was asked for and there is a fit to start from."""
        if not (earlier and self.warm_start):
            return request
        return replace(request, method=request.method and request.method.after(earlier.result), earlier=earlier)

    def _learn(
        self,
        data: Data,
        likelihood: Likelihood,
        noise_var: float | None = None,
        chooses_kernel: bool = False,
        quiet: bool = False,
    ) -> Fitted:
        seed = int(data.stream.agreed(np.array([self._seed()]))[0]) if data.stream else self._seed()
        with progress_bar(self.progress) as tick:
            request = self._request(likelihood, noise_var, chooses_kernel, seed, tick)
            fit = self._fit_rows(request, data, vars(self).get("_fit"))
        for concern in [] if quiet else diagnostics.concerns(fit):
            warn(concern)
        self.__dict__.pop("csv_style_", None)  # It described the file behind an earlier fit.
        return fit

    def _whole_fit(self, job: str) -> Fitted:
        if isinstance(self._fitted.ensemble, OutputEnsemble):
            raise InputError(f"This output is fitted together with others, so {job} the whole model")
        return self._fit

    @torch.inference_mode(False)
    @without_autocast
    def _update(self, X: Any, y: Any, y_var: Any = None, exposure: Any = None) -> Self:
        fit = self._whole_fit("update")
        y_var = fit.model.data.usual_y_var if y_var is None else y_var
        more = Data.read(X, y, y_var, fit.model.space.device, fit.model.data.layout, allow_nan=True)
        if (found := exposures.read_with_y(exposure, len(more), fit.model.likelihood, fit.model.data)) is not None:
            more = replace(more, log_exposure=found.detach())
        return self._extend(more)

    def _extend(self, more: Data) -> Self:
        with progress_bar(self.progress) as tick:
            self._fit = replace(self._fit, ensemble=self._fit.ensemble.extended(more, tick))
        return self

    @for_several_outputs
    def log_marginal_likelihood(self) -> float:
        """The log density of y at ``hyperparameters_``, without their prior."""
        return self._fitted.log_marginal_likelihood

    @for_several_outputs
    def summary(self) -> Summary:
        """The model, what was chosen and why, its hyperparameters, and any doubts about the fit, as text."""
        return summarize(type(self).__name__, self._fitted)

    @for_several_outputs
    def importance(self) -> dict[Any, float]:
        """Each column's share in moving the prediction, or each group's for :class:`MiniARD`. They add to 1."""
        return importance.shares(self._fitted, importance.column_groups(self._fitted.model))

    @property
    @for_several_outputs
    def feature_importances_(self) -> np.ndarray:
        """The same shares, one for each column."""
        return np.array(list(importance.shares(self._fitted, importance.single_columns(self._fitted.model)).values()))

    @without_autocast
    @for_several_outputs
    def to_arviz(self, pointwise: bool | None = None) -> Any:
        """The fit as an ``xarray.DataTree``, in ArviZ's groups and with its ``(chain, draw)`` dimensions.

        Args:
            pointwise: Include each row's log density given the others, for ``arviz.loo``, and replicates
                of y, for ``arviz.plot_ppc``. That costs a factorisation for every draw, so by default it is done
                for up to 500 rows. A fit without posterior draws can only be exported with ``False``.
        """
        return export.to_tree(self._fitted, pointwise)

    @for_several_outputs
    def plot(
        self,
        kind: str | None = None,
        X: Any = None,
        y: Any = None,
        *,
        column: int | str | tuple[int | str, int | str] | None = None,
        exposure: Any = None,
        steps: int | None = None,
    ) -> Any:
        """Draw the model, and return the matplotlib figure.

        Args:
            kind: ``"fit"``, ``"map"``, ``"forecast"``, ``"components"``, ``"calibration"``, ``"hyperparameters"`` or
                ``"importance"``. The default is the forecast if ``steps`` is given, the map for two columns that are
                not categories, and otherwise the fit.
            X: Held-out rows. A fit or a map extends over them, calibration is judged on them, and a forecast is of
                them.
            y: Their observations.
            column: The column to draw along, or a map's two, across and up. The default is the most important,
                or a forecast's time column.
            exposure: That of the held-out counts, or of those that are forecast.
            steps: How many steps to forecast.
        """
        return plots.draw(self, kind, X, y, column, exposure, steps)

    def _stored(self) -> dict[str, Any]:
        """Fitted attributes that do not follow from the fit."""
        return {}

    def save(self, path: str | os.PathLike, *, compact: bool = False) -> None:
        """Write everything to one file, which :func:`load` opens. An old file is replaced whole or not at all.

        Args:
            compact: Leave out an exact model's Cholesky factor, which takes 4n² bytes. The loaded model then
                factorises again when it first needs a variance.
        """
        # A subclass of ours is stored as the class that it extends.
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("gpframe."))
        arguments = {name: getattr(self, name) for name in inspect.signature(ours).parameters}
        style = {"csv_style_": self.csv_style_} if hasattr(self, "csv_style_") else {}
        fit = vars(self)["_several"].fit if "_several" in vars(self) else self._whole_fit("save")
        storage.write(path, ours.__name__, arguments, self._stored() | style, fit, compact)
