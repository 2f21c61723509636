"""xGPR's regressor, as a thin front on :class:`GPRegressor`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize

from gpframe.devices import without_autocast
from gpframe.errors import InputError
from gpframe.estimators.regressor import GPRegressor
from gpframe.estimators.xgpr.base import FeatureModel, checked_keywords, diagnostics, require_choice
from gpframe.estimators.xgpr.datasets import Arrays
from gpframe.estimators.xgpr.hyperparams import length_entries, signal_var_of
from gpframe.kernels.linear import Constant
from gpframe.posterior import amplitude
from gpframe.solvers.features import Features

# The amplitude is first estimated on about this many rows, which takes a small share of a large fit's time.
_PILOT_ROWS = 4000
# It is kept if all the rows agree with it to this share, which moves a standard deviation by half as much.
_CLOSE_ENOUGH = 0.1


class xGPRegression(FeatureModel):
    """Regression on random features, with the calls of xGPR's class of this name.

    Its hyperparameters are log[λ, σ₁, …], where λ is the noise's standard deviation over the signal's
    and each σ is one over a length scale. The signal's amplitude is always estimated from the data.
    The constructor's arguments are also attributes, which may be set later.

    Args:
        variance_rffs: A cap on the rank used for variances. The default uses all the features.

    Attributes:
        model_: The fitted :class:`GPRegressor`, for its summary, intervals and plots. With ``intercept`` false it
            is fitted to y less the dataset's mean.
    """

    #: What was taken from y before ``model_`` saw it.
    _level: float

    def __init__(
        self,
        num_rffs: int = 256,
        variance_rffs: int | None = None,
        kernel_choice: str = "RBF",
        device: str = "cpu",
        kernel_settings: Mapping[str, Any] | None = None,
        verbose: bool = True,
        random_seed: int = 123,
    ) -> None:
        self._remember(locals())

    def _level_of(self, dataset: Arrays) -> float:
        """xGPR centres y. An intercept does that by itself, and leaves ``model_`` in y's own units."""
        return 0.0 if self.kernel.has_intercept else dataset.get_ymean()

    @checked_keywords
    def tune_hyperparams(
        self,
        dataset: Any,
        bounds: Any = None,
        max_iter: int = 50,
        tuning_method: str = "Powell",
        starting_hyperparams: Any = None,
        tol: float = 0.01,
        n_restarts: int = 1,
        nmll_method: str = "exact",
        manual_settings: Mapping[str, Any] | None = None,
    ) -> tuple[np.ndarray, int, float]:
        """Tune by gradient, whichever method is named. Returns the hyperparameters, 1, and their :meth:`exact_nmll`.

        Args:
            bounds: The least and greatest value of each hyperparameter, shaped (count, 2).
        """
        require_choice("tuning_method", tuning_method, ["Powell", "L-BFGS-B", "Nelder-Mead"])
        require_choice("nmll_method", nmll_method, ["exact", "approximate"])
        if starting_hyperparams is not None:
            self.set_hyperparams(starting_hyperparams, dataset)
        return self.tune_hyperparams_crude(dataset, bounds)

    @checked_keywords
    def tune_hyperparams_crude(
        self, dataset: Any, bounds: Any = None, random_seed: int = 123, max_bayes_iter: int = 30, subsample: float = 1
    ) -> tuple[np.ndarray, int, float]:
        """The same as :meth:`tune_hyperparams`, on about the share ``subsample`` of the rows."""
        rows = _subsampled(self._read(dataset, classes=False), subsample)
        self._tune(rows, self.kernel.read_bounds(bounds))
        self._tuned_on = rows
        return self.get_hyperparams(), 1, self._score_of_fit(rows)

    def _score_of_fit(self, rows: Arrays) -> float:
        """:meth:`exact_nmll`, where possible without another pass over the rows."""
        fit = self.model_._fitted
        if amplitude.is_recentred(fit):
            return -amplitude.profile_likelihood(self._scored(rows)._fitted)
        intercept = (rows.get_ymean(), signal_var_of(self.model_.kernel_)) if self.kernel.has_intercept else None
        return -amplitude.profile_likelihood(fit, intercept) - len(rows.y) * math.log(rows.get_ystd())

    def _tune(self, rows: Arrays, limits: np.ndarray | None) -> None:
        level, options = self._level_of(rows), self.kernel.tuning_options(float(rows.y.var()) or 1.0, limits)
        model = GPRegressor(inference="map", **options, **self._options()).fit(*rows.with_y(rows.y - level))
        self.kernel.adopt(model.kernel_, model.hyperparameters_["noise_var"])
        self.model_, self._level = model, level
        if limits is not None and not limits[0, 0] <= self.kernel.log_ratio <= limits[0, 1]:
            # No prior can bound a ratio of two hyperparameters, so the search goes on from the bound.
            start = np.clip(self.get_hyperparams(), *limits.T)
            self.set_hyperparams(minimize(self.exact_nmll_gradient, start, rows, jac=True, bounds=limits).x)
            self._condition(rows)

    def _scored(self, rows: Arrays, in_memory: bool = False) -> GPRegressor:
        """The model that xGPR scores: y is normalised, and the intercept has the signal's variance."""
        y = rows.normalized_y()
        signal_var = float(np.mean(y**2)) or 1.0
        kernel, options = self.kernel.scaled(signal_var), self._options()
        if self.kernel.has_intercept:  # With one more feature for it, the random ones are those of a fit.
            kernel, options["solver"] = kernel + Constant(signal_var), Features(self.num_rffs + 1)
        noise_var = signal_var * self.kernel.noise_ratio
        model = GPRegressor(kernel, inference=None, mean="zero", noise_var=noise_var, **options)
        return model.fit(rows.x_in_memory(), y) if in_memory else model.fit(*rows.with_y(y))

    def exact_nmll(self, hyperparams: Any, dataset: Any) -> float:
        """Set these hyperparameters, and give minus the log marginal likelihood at the best amplitude."""
        rows = self._read(dataset, classes=False)
        self.set_hyperparams(hyperparams)
        return -amplitude.profile_likelihood(self._scored(rows)._fitted)

    def approximate_nmll(
        self, hyperparams: Any, dataset: Any, manual_settings: Mapping[str, Any] | None = None
    ) -> float:
        """The same as :meth:`exact_nmll`."""
        return self.exact_nmll(hyperparams, dataset)

    @torch.inference_mode(False)
    @without_autocast
    def exact_nmll_gradient(self, hyperparams: Any, dataset: Any, subsample: float = 1) -> tuple[float, np.ndarray]:
        """:meth:`exact_nmll` and its gradient in the hyperparameters. It holds the rows in memory."""
        rows = _subsampled(self._read(dataset, classes=False), subsample)
        self.set_hyperparams(hyperparams)
        model = self._scored(rows, in_memory=True)
        by_kernel, by_noise = amplitude.profile_gradient(model._fitted)
        gradient = np.append(-2 * by_noise, by_kernel[length_entries(model.kernel_)])
        return -amplitude.profile_likelihood(model._fitted), gradient

    @checked_keywords
    def fit(
        self,
        dataset: Any,
        preconditioner: Any = None,
        tol: float = 1e-6,
        max_iter: int = 500,
        mode: str = "cg",
        suppress_var: bool = False,
        max_rank: int = 3000,
        min_rank: int = 512,
        autoselect_target_ratio: float = 30.0,
        always_use_srht2: bool = False,
        run_diagnostics: bool = False,
    ) -> tuple[int, list[float]] | None:
        """Condition on the data, at the tuned or set hyperparameters. Without any, tune first.

        The equations are solved directly in either ``mode``, so ``run_diagnostics`` gives ``(1, [])``.
        """
        report, rows = diagnostics(mode, run_diagnostics), self._read(dataset, classes=False)
        if self.kernel.log_ratio is None:
            self._announce_tuning()
            self._tune(rows, None)
        elif vars(self).pop("_tuned_on", None) is not rows:  # Tuning ends with a fit.
            self._condition(rows)
        return report

    def _condition(self, rows: Arrays) -> None:
        """The mean depends on λ alone. So a pass may guess the amplitude, and its residuals then tell it."""
        level, ratio = self._level_of(rows), self.kernel.noise_ratio
        pilot = rows.thinned(max(len(rows.y) // max(2 * self.num_rffs, _PILOT_ROWS), 1))
        signal_var = (float(pilot.y.var()) or 1.0) / (1 + ratio)
        options: dict[str, Any] = self._options() | {"solver": self._solver().for_values()}
        for seen in (pilot, rows, rows):
            kernel, noise_var = self.kernel.scaled(signal_var), signal_var * ratio
            model = GPRegressor(kernel, inference=None, noise_var=noise_var, **options)
            factor = amplitude.best_factor(model.fit(*seen.with_y(seen.y - level))._fitted)
            if abs(factor - 1) < _CLOSE_ENOUGH and seen is rows:
                break
            signal_var *= factor
        self.model_, self._level = model, level

    def predict(self, input_x: Any, sequence_lengths: Any = None, get_var: bool = False, chunk_size: int = 2000) -> Any:
        """The mean and, with ``get_var``, the variance of a new observation. Chunks are sized automatically."""
        model, rows = self._model, self._rows(input_x, sequence_lengths, chunk_size)
        if not get_var:
            return model.predict(rows) + self._level
        mean, std = model.predict(rows, return_std=True)
        return mean + self._level, std**2

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"level": self._level}

    @classmethod
    def _restored(cls, state: dict[str, Any], model: GPRegressor) -> Self:
        front = super()._restored(state, model)
        front._level = float(state["level"])
        return front


def _subsampled(rows: Arrays, share: Any) -> Arrays:
    if not (isinstance(share, numbers.Real) and 0 < float(share) <= 1):
        raise InputError(f"subsample must be above 0 and at most 1; got {share!r:.80}")
    return rows.thinned(round(1 / float(share)))
