"""The regression estimator."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin

from gpframe import devices
from gpframe.data.dataset import Data
from gpframe.data.inputs import to_host
from gpframe.data.outputs import has_several
from gpframe.data.runs import ONE_OUTPUT
from gpframe.data.streams import open_array
from gpframe.devices import without_autocast
from gpframe.errors import InputError, warn
from gpframe.estimators import forecasts, options, output_fits, slopes
from gpframe.estimators.base import GPEstimator
from gpframe.estimators.datasets import read_data
from gpframe.estimators.holder import for_several_outputs
from gpframe.estimators.outputs import SeveralOutputs
from gpframe.estimators.predictor import Predictor
from gpframe.inference.base import Inference
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.means import Mean
from gpframe.model import exposure as exposures
from gpframe.posterior.backtest import Backtest
from gpframe.solvers.base import Solver


class GPRegressor(Predictor, RegressorMixin, GPEstimator):
    """Gaussian-process regression on data in its own units.

    What you name is kept, and the rest is chosen from the data. :meth:`summary` says what was chosen, and why.

    Args:
        kernel: A kernel, or its name or expression. By default it is chosen from the data. If a hyperparameter is
            named, or ``inference`` is None, the default is ``Matern(nu=2.5, ard=True)``.
        kernel_choice: A registered name or an expression, in place of ``kernel``.
        kernel_settings: Keywords for the named kernels.
        solver: ``"auto"``, ``"exact"``, ``"state_space"``, ``"features"``, ``"sparse"`` or ``"neighbors"``, or a
            solver object.
        inference: ``"auto"`` finds the hyperparameters' mode, and averages predictions over their posterior where
            rows are few. ``"map"`` uses the mode alone. ``"laplace"``, ``"svi"``, ``"nuts"`` and inference objects
            give posterior draws. None keeps the given hyperparameters and only conditions.
        priors: Distributions by name, on a hyperparameter (``"length_scale"``) or its log (``"log_length_scale"``).
        fixed: Names of hyperparameters to keep as given.
        mean: ``"constant"``, ``"zero"``, ``"linear"``, a plugin's name or a :class:`Mean`. Its coefficients are
            integrated out, so their uncertainty is part of the prediction.
        noise_var: A starting value, learnt unless it is fixed.
        likelihood: ``"auto"`` chooses a transform of y and the shape of the noise. It is the default where the
            kernel is chosen, and ``"gaussian"`` is elsewhere. The others are ``"negative_binomial"`` for counts,
            ``"poisson"``, ``"student_t"``, a plugin's name or a :class:`Likelihood`.
        device: ``"cpu"`` or ``"cuda"``.
        dtype: ``"float64"`` or ``"float32"``, for the large matrices.
        random_state: Seeds every random choice. None gives fresh ones.
        progress: ``"auto"`` shows a bar in a terminal or notebook once a fit has taken two seconds.
        warm_start: Start from the last fit's hyperparameters, and skip the search for others.
        distributed: Each rank of ``torch.distributed`` passes its own shard of the rows to :meth:`fit`.

    Attributes:
        hyperparameters_: Values by name: the mode, or the posterior median.
        samples_: Posterior draws by name, shaped (chain, draw, ...), or None.
        kernel_: A copy of the kernel, at ``hyperparameters_``.
        mean_: The same for the mean function.
        likelihood_: The same for the likelihood.
        solver_: The solver that ran. It compares equal to its name.
        elbo_: The evidence lower bound that SVI reached, or None.
        output_correlation_: With several outputs, the correlations of their latent functions.
        output_names_: Their names: y's columns, or else 0, 1, 2, ...

    >>> X = np.linspace(0, 6, 30)[:, None]
    >>> GPRegressor().fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(2)
    array([0.84])
    """

    distributed: bool
    _verdicts: forecasts.Verdicts
    _several: SeveralOutputs

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        kernel_choice: str | None = None,
        kernel_settings: Mapping[str, Any] | None = None,
        solver: str | Solver = "auto",
        inference: str | Inference | None = "auto",
        priors: Mapping[str, torch.distributions.Distribution] | None = None,
        fixed: Iterable[str] = (),
        mean: str | Mean = "constant",
        noise_var: float | None = None,
        likelihood: str | Likelihood | None = None,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float64",
        random_state: int | np.random.Generator | None = 0,
        progress: bool | str = "auto",
        warm_start: bool = False,
        distributed: bool = False,
    ) -> None:
        self._remember(locals())

    @torch.inference_mode(False)
    @without_autocast
    def fit(self, X: Any, y: Any = None, y_var: Any = None, *, exposure: Any = None, dy: Any = None) -> Self:
        """Learn the hyperparameters and condition on the data. If that fails, an earlier fit is kept.

        Args:
            X: Rows and columns: an array, tensor, list, DataFrame, memory map or .npy file's path.
            y: One value for each row, or a column for each of several outputs, with NaN where one was not measured.
            y_var: Noise variance that is known for each row. ``noise_var`` is added to it.
            exposure: For counts, the time, area or population behind each. The mean count is proportional to it.
            dy: The slope of y along each column of X, with NaN where it is not known. A DataFrame is matched to X's
                columns by name. With it, y may be NaN where only slopes are known.
        """
        X = options.read_kernel(self.kernel, self.kernel_choice, self.kernel_settings).read_sequences(X)
        if dy is not None or isinstance(self.likelihood, SlopeNoise):
            return self._adopt(slopes.fit(self, X, y, dy, y_var, exposure))
        if has_several(y := open_array(y, "y")):
            return self._adopt(output_fits.fit(self, X, y, y_var, exposure))
        likelihood = self._likelihood()
        data = read_data(X, y, y_var, self._solver(), devices.as_device(self.device), self.distributed)
        data = exposures.attached(data, exposure, likelihood)
        return self._adopt(self._learn(data, likelihood, self.noise_var, self._chooses_kernel()))

    @property
    def outputs_(self) -> dict[Hashable, "GPRegressor"]:
        """After a fit of several outputs, a regressor for each by name, which predicts it as the whole model does."""
        if "_several" not in vars(self):
            raise AttributeError("outputs_ is there only after a fit of several outputs")
        return self._several.by_name()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @for_several_outputs
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """The coefficient of determination, R², of the predicted means."""
        from sklearn.metrics import r2_score

        exposures.require_given(exposure, self._fitted.model.data)
        means = self.predict(to_host(X), **({} if exposure is None else {"exposure": to_host(exposure)}))
        return r2_score(to_host(y), means, sample_weight=to_host(sample_weight))

    @torch.inference_mode(False)
    @without_autocast
    @for_several_outputs
    def forecast(
        self,
        steps: int | None = None,
        level: float = 0.95,
        *,
        X: Any = None,
        exposure: Any = None,
        y_var: Any = None,
        time: int | str | None = None,
        check: bool = True,
    ) -> pd.DataFrame:
        """The next steps after the last training time: a table of ``mean``, ``std``, ``lower`` and ``upper`` by time.

        Args:
            steps: How many. The step is read from the training times. With X, the default is its number of rows.
            level: The probability of the interval from ``lower`` to ``upper``.
            X: The future values of the model's other columns, with a row for each step. If it has the time column
                too, or an index of dates, those are the times.
            exposure: That of each step, or one for all. It is needed if training had one.
            y_var: Known noise of the new observations, as in :meth:`predict`.
            time: The time column. The default is the one column of dates, or the only column.
            check: If you named the kernel, warn if a quick backtest covers badly. The model remembers the verdict.
        """
        return forecasts.forecast(self, steps, level, X, exposure, y_var, time, check)

    @torch.inference_mode(False)
    @without_autocast
    @for_several_outputs
    def backtest(
        self,
        steps: int,
        level: float = 0.95,
        *,
        origins: int = 5,
        season: int | None = None,
        time: int | str | None = None,
    ) -> Backtest:
        """Forecast from earlier origins, and score that on the rows that followed, beside a seasonal naive forecast.

        Each origin gets a whole new fit on the rows up to it, so no later row informs any choice or hyperparameter.
        Any other columns take the values that they really had.

        Args:
            steps: How far ahead to forecast from each origin.
            level: The intervals' probability.
            origins: How many origins, if the series has room for them.
            season: How many steps the naive forecast repeats. The default is the calendar's day, week or year.
            time: The time column, as in :meth:`forecast`.
        """
        self._whole_fit("it cannot be backtested apart from")
        return forecasts.backtest(self, steps, level, origins, season, time)

    @torch.inference_mode(False)
    @without_autocast
    def update(self, X_new: Any, y_new: Any, y_var: Any = None, *, exposure: Any = None, dy: Any = None) -> Self:
        """Condition on more rows, in place, keeping the hyperparameters. ``y_var`` defaults to training's mean."""
        if "_several" in vars(self):
            if dy is not None:
                raise InputError(ONE_OUTPUT)
            return self._adopt(output_fits.update(self, X_new, y_new, y_var, exposure))
        if dy is not None or isinstance(self._fitted.model.likelihood, SlopeNoise):
            return self._adopt(slopes.update(self, X_new, y_new, dy, y_var, exposure))
        return self._update(X_new, y_new, y_var, exposure)

    def _extend(self, more: Data) -> Self:
        model, given = self._fit.model, self._likelihood()
        data, transform = model.data, model.likelihood.transform if isinstance(model.likelihood, Flexible) else None
        was_chosen = isinstance(given, Flexible) and given.settings.transform == "auto"
        if not (transform and was_chosen) or transform.allows(more.y).all() or data.stream or data.y_var.any():
            return super()._extend(more)
        warn(f"The new rows rule out {transform.describe()}, so the model is chosen and fitted again on all the rows")
        rows = data.as_given().joined(more).filled()
        return self._adopt(self._learn(rows, given, self.noise_var, self._chooses_kernel()))

    def to_botorch(self) -> Any:
        """The fit as it is now, as a ``botorch.models.model.Model`` for Bayesian optimisation."""
        from gpframe.estimators import botorch

        return botorch.as_model(self)
