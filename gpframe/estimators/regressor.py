"""The regression estimator."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from torch import Tensor

from gpframe import devices
from gpframe.data.dataset import Data
from gpframe.data.inputs import as_variances, as_vector, like, require_count, require_share, to_host
from gpframe.data.outputs import has_several
from gpframe.data.runs import ONE_OUTPUT
from gpframe.data.streams import open_array
from gpframe.devices import without_autocast
from gpframe.errors import InputError, warn
from gpframe.estimators import forecasts, options, output_fits, slopes
from gpframe.estimators.base import GPEstimator, for_several_outputs
from gpframe.estimators.datasets import read_data
from gpframe.estimators.outputs import SeveralOutputs
from gpframe.inference.base import Inference
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.means import Mean
from gpframe.model import exposure as exposures
from gpframe.posterior import components, gradients, loo
from gpframe.posterior.backtest import Backtest
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs
from gpframe.solvers.base import Solver, Uncertainty


class GPRegressor(RegressorMixin, GPEstimator):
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

    noise_var: float | None
    likelihood: str | Likelihood | None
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

    def _adopt(self, fit: Fitted | Outputs) -> Self:
        if isinstance(fit, Fitted):
            return super()._adopt(fit)
        several = SeveralOutputs(self, fit)
        attributes = several.attributes()
        self._forget()
        self.__dict__.update(attributes, _several=several)
        self._record_columns(fit.table.layout)
        return self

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

    def _chooses_kernel(self) -> bool:
        """What the user names is kept. Naming a hyperparameter names the plain kernel that has it."""
        kernel_named = not (self.kernel is None and self.kernel_choice is None and not self.kernel_settings)
        values_named = self.priors or self.noise_var is not None or not options.is_empty(self.fixed)
        return not (kernel_named or values_named or self.inference is None)

    def _likelihood(self) -> Likelihood:
        default = "auto" if self._chooses_kernel() else "gaussian"
        return options.read_likelihood(default if self.likelihood is None else self.likelihood)

    @for_several_outputs
    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        latent: bool = False,
        y_var: Any = None,
        exposure: Any = None,
    ) -> Any:
        """The mean of a new observation, and its standard deviation or covariance if asked.

        Tensors give tensors, which are differentiable in X.

        Args:
            latent: Describe the latent function, without the noise.
            y_var: Known noise of the new observations. The default is that of a random training row.
            exposure: That of the new counts. The default is 1, so that the mean is a rate per unit of exposure.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both")
        spread = Uncertainty.COVARIANCE if return_cov else Uncertainty.VARIANCE if return_std else Uncertainty.NONE
        # Only a tensor can want a gradient, and without autograd's bookkeeping one row is a fifth quicker.
        with contextlib.nullcontext() if isinstance(X, Tensor) else torch.inference_mode():
            rows = self._read(X)
            known, offset = self._known_noise(y_var, rows), self._log_exposure(exposure, rows)
            found = self._fit.ensemble.moments(rows, spread, latent, known, offset)
            if spread is Uncertainty.NONE:
                return like(found.mean, X)
            return like(found.mean, X), like(found.variance if return_cov else found.std, X)

    @without_autocast
    @for_several_outputs
    def predict_gradient(self, X: Any, return_std: bool = False, *, exposure: Any = None) -> Any:
        """The slope of :meth:`predict` along each column, shaped as X is, and the true slope's std if asked.

        The model need not have seen any slopes. Dates have slopes per day. A category or a missing cell has NaN.
        Only the std needs a smooth kernel.
        """
        rows = self._read(X)
        found = gradients.predict(
            self._fit, rows, return_std, self._log_exposure(exposure, rows), self._chooses_kernel()
        )
        return (like(found.mean, X), like(found.std, X)) if return_std else like(found.mean, X)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, latent: bool = False, y_var: Any = None, exposure: Any = None
    ) -> tuple[Any, Any]:
        """The central interval that holds a new observation, or the latent function, with this probability."""
        require_share(level, "level")
        levels = [(1 - level) / 2, (1 + level) / 2]
        found = self.predict_quantiles(X, levels, latent=latent, y_var=y_var, exposure=exposure)
        return found[:, 0], found[:, 1]

    @for_several_outputs
    def predict_quantiles(
        self, X: Any, quantiles: Any, *, latent: bool = False, y_var: Any = None, exposure: Any = None
    ) -> Any:
        """The values that a new observation falls below with these probabilities, shaped (len(X), len(quantiles))."""
        levels = np.ravel(to_host(quantiles)).tolist()
        if not levels:
            raise InputError("quantiles must hold at least one probability, such as [0.1, 0.5, 0.9]")
        for level in levels:
            require_share(level, "quantiles")
        rows = self._read(X)
        known, offset = self._known_noise(y_var, rows), self._log_exposure(exposure, rows)
        return like(self._fit.ensemble.quantiles(rows, levels, latent, known, offset).mT, X)

    @for_several_outputs
    def log_predictive_density(self, X: Any, y: Any, *, y_var: Any = None, exposure: Any = None) -> Any:
        """The log density of each y as a new observation, in y's own units. For counts it is a log probability."""
        rows = self._read(X)
        observed = as_vector(y, "y", len(rows))
        self._fit.model.likelihood.check_targets(observed.to(self._fit.model.space.device))
        offset = exposures.read_with_y(exposure, len(rows), self._fit.model.likelihood, self._fit.model.data)
        return like(self._fit.ensemble.log_density(rows, observed, self._known_noise(y_var, rows), offset), X)

    @for_several_outputs
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """The coefficient of determination, R², of the predicted means."""
        exposures.require_given(exposure, self._fitted.model.data)
        means = self.predict(to_host(X), **({} if exposure is None else {"exposure": to_host(exposure)}))
        return r2_score(to_host(y), means, sample_weight=to_host(sample_weight))

    def _log_exposure(self, exposure: Any, rows: Tensor) -> Tensor | None:
        return exposures.read(exposure, len(rows), self._fit.model.likelihood, self._fit.model.space.device)

    def _known_noise(self, y_var: Any, rows: Tensor) -> Tensor | None:
        if y_var is None:
            return None
        if not self._fit.model.likelihood.conjugate:
            raise InputError("y_var needs likelihood='gaussian'")
        return as_variances(y_var, "y_var", len(rows)).to(rows.device)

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

    @for_several_outputs
    def components(self, X: Any) -> dict[str, tuple[Any, Any]]:
        """The mean and standard deviation of each summand by label, and of the mean function as ``"mean"``.

        Each summand is centred on the training rows, and its level goes to ``"mean"``. The means add up
        to the latent prediction. After a transform of y they are in y's units, and each is the change that it makes
        to those before it.
        """
        found = components.split(self._fitted, self._read(X))
        return {label: (like(part.mean, X), like(part.std, X)) for label, part in found.items()}

    @for_several_outputs
    def sample(self, X: Any, num_samples: int = 1, random_state: Any = None) -> Any:
        """Joint draws of the latent function, shaped (num_samples, len(X)). The default seed is the model's."""
        require_count(num_samples, "num_samples")
        rng = options.read_generator(self.random_state if random_state is None else random_state)
        return like(self._fitted.ensemble.sample(self._read(X), num_samples, rng), X)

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

    @for_several_outputs
    def loo(self, level: float = 0.95) -> loo.LeaveOneOut:
        """Predict each training row from all the others, in closed form, and score the predictions."""
        require_share(level, "level")
        return loo.regression(self._fitted, level)

    def to_botorch(self) -> Any:
        """The fit as it is now, as a ``botorch.models.model.Model`` for Bayesian optimisation."""
        from gpframe.estimators import botorch

        return botorch.as_model(self)
