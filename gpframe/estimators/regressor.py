"""The regression estimator."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from gpframe import devices
from gpframe.data import Data
from gpframe.errors import InputError, warn
from gpframe.estimators import options
from gpframe.estimators.ensemble import Ensemble
from gpframe.estimators.export import to_tree
from gpframe.estimators.fitted import Fitted
from gpframe.estimators.progress import progress_bar
from gpframe.estimators.summary import Summary, summarize
from gpframe.inference.base import Inference, Result
from gpframe.inputs import like
from gpframe.kernels.base import Kernel
from gpframe.model import Model
from gpframe.solvers.base import Solver, Spread


class GPRegressor(RegressorMixin, BaseEstimator):
    """Gaussian-process regression on data in its own units."""

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        kernel_choice: str | None = None,
        kernel_settings: Mapping[str, Any] | None = None,
        solver: str | Solver = "auto",
        inference: str | Inference | None = "map",
        priors: Mapping[str, torch.distributions.Distribution] | None = None,
        fixed: Iterable[str] = (),
        mean: str = "constant",
        noise_var: float | None = None,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float64",
        random_state: int | np.random.Generator | None = 0,
        progress: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.kernel_choice = kernel_choice
        self.kernel_settings = kernel_settings
        self.solver = solver
        self.inference = inference
        self.priors = priors
        self.fixed = fixed
        self.mean = mean
        self.noise_var = noise_var
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.progress = progress

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # A kernel's own get_params is a list of logs, which scikit-learn must not descend into.
        return super().get_params(deep=False)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, X: Any, y: Any, y_var: Any = None) -> Self:
        kernel = options.read_kernel(self.kernel, self.kernel_choice, self.kernel_settings)
        solver = options.read_choice("solver", self.solver, Solver, options.SOLVERS)
        method = None
        if self.inference is not None:
            method = options.read_choice("inference", self.inference, Inference, options.METHODS)
        rng = options.read_generator(self.random_state)
        data = Data.read(X, y, y_var, devices.as_device(self.device))
        with progress_bar(self.progress) as tick:
            model = Model.build(
                kernel,
                data,
                solver,
                mean=self.mean,
                priors=self.priors,
                fixed=self.fixed,
                noise_var=self.noise_var,
                learn=method is not None,
                dtype=devices.as_dtype(self.dtype),
            )
            result = method.run(model, rng, tick) if method and len(model.space.free) else Result(np.empty(0))
            ensemble = Ensemble.of(model, result, tick)
        fit = Fitted(solver, method, replace(result, point=None), ensemble)
        for concern in fit.concerns():
            warn(concern)
        self._fit, self.kernel_, self.solver_ = fit, fit.kernel(), solver
        self.hyperparameters_, self.samples_ = fit.hyperparameters(), fit.samples()
        self.elbo_ = result.elbo
        self.n_features_in_ = data.layout.count
        return self

    @property
    def _fitted(self) -> Fitted:
        if not hasattr(self, "_fit"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit(X, y) first")
        return self._fit

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, latent: bool = False
    ) -> Any:
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both")
        spread = Spread.COVARIANCE if return_cov else Spread.VARIANCE if return_std else Spread.NONE
        fit = self._fitted
        found = fit.ensemble.moments(fit.model.data.layout.read(X, "X", type(self).__name__), spread, not latent)
        if found.spread is None:
            return like(found.mean, X)
        return like(found.mean, X), like(found.spread if return_cov else found.std, X)

    def predict_interval(self, X: Any, level: float = 0.95, *, latent: bool = False) -> tuple[Any, Any]:
        if not (isinstance(level, numbers.Real) and 0 < level < 1):
            raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level!r}")
        fit = self._fitted
        matrix = fit.model.data.layout.read(X, "X", type(self).__name__)
        low, high = fit.ensemble.quantiles(matrix, [(1 - level) / 2, (1 + level) / 2], not latent)
        return like(low, X), like(high, X)

    def to_arviz(self) -> Any:
        return to_tree(self._fitted)

    def log_marginal_likelihood(self) -> float:
        return self._fitted.log_marginal_likelihood

    def summary(self) -> Summary:
        return summarize(type(self).__name__, self._fitted)
