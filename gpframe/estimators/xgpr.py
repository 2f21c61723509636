"""xGPR's interface, as a thin front on :class:`GPRegressor` with the features solver."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from sklearn.exceptions import NotFittedError

from gpframe.data.inputs import to_host
from gpframe.data.layout import Layout
from gpframe.data.streams import Block
from gpframe.errors import InputError, InputTypeError, unknown
from gpframe.estimators.datasets import Dataset
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.base import Kernel
from gpframe.parameters.naming import Slot
from gpframe.plugins.expressions import get_kernel
from gpframe.solvers.features import Features

# xGPR's controls of its own optimisers and iterative solvers, which have nothing to steer here.
_WITHOUT_EFFECT = (
    *("max_iter", "tuning_method", "tol", "n_restarts", "nmll_method", "manual_settings", "random_seed"),
    *("max_bayes_iter", "subsample", "preconditioner", "mode"),
    *(
        "suppress_var",
        "max_rank",
        "min_rank",
        "autoselect_target_ratio",
        "always_use_srht2",
        "run_diagnostics",
    ),
)
# The amplitude is first estimated on about this many rows, and kept if all of them agree to this share.
_PILOT_ROWS, _CLOSE_ENOUGH = 4000, 0.1


class xGPRegression:
    """Regression on random features, with the calls of xGPR's class of this name.

    Its hyperparameters are log[λ, σ₁, …], where λ is the noise's standard deviation over the signal's
    and each σ is one over a length scale. The signal's amplitude is always estimated from the data.

    Args:
        variance_rffs: A cap on the rank used for variances. The default uses all the features.

    Attributes:
        model_: The fitted :class:`GPRegressor`, for its summary, intervals, plots and saving.
    """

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
        self.num_rffs, self.variance_rffs, self.device = num_rffs, variance_rffs, device
        self.kernel_choice, self.kernel_settings = kernel_choice, kernel_settings
        self.verbose, self.random_seed = verbose, random_seed
        self._solver()  # A mistake in these shows at once. The device is looked for only when it is needed.
        # xGPR's users pass its default settings whatever the kernel.
        unused = {"averaging"} if "matern" in kernel_choice.lower() else {"averaging", "matern_nu"}
        settings = {name: value for name, value in (kernel_settings or {}).items() if name not in unused}
        self._kernel: Kernel = get_kernel(kernel_choice, settings)
        self._log_ratio: float | None = None
        self._tuned_on: Dataset | None = None

    def _solver(self) -> Features:
        return Features(self.num_rffs, self.variance_rffs)

    def _regressor(self, kernel: Kernel, **options: Any) -> GPRegressor:
        progress = "auto" if self.verbose else False
        shared = {"device": self.device, "random_state": self.random_seed, "progress": progress}
        return GPRegressor(kernel, solver=self._solver(), **shared, **options)  # type: ignore[arg-type]

    def _slots(self, unit: str) -> list[Slot]:
        return [slot for slot in self._kernel.slots() if slot.hyper.unit == unit]

    def _log_amplitude(self, kernel: Kernel) -> float:
        """The first variance is the signal's, and with it every variance that merely multiplies it."""
        first = kernel.summands()[0]
        return sum(
            first.get_params()[slot.start] for slot in first.slots() if slot.hyper.name in ("signal_var", "scale")
        )

    def tune_hyperparams(
        self, dataset: Dataset, bounds: Any = None, *, starting_hyperparams: Any = None, **controls: Any
    ) -> tuple[np.ndarray, int, float]:
        """Tune by gradient. Returns the hyperparameters, the passes over all the rows, and minus the evidence.

        Args:
            bounds: The least and greatest value of each hyperparameter, shaped (count, 2).
        """
        _check(dataset, controls)
        if starting_hyperparams is not None:
            self.set_hyperparams(starting_hyperparams, dataset)
        limits = None if bounds is None else self._read(bounds, dataset, "bounds", (2,))
        priors, place = {}, 1
        for slot in self._slots("length") if limits is not None else ():
            assert limits is not None
            high, low = torch.from_numpy(-limits[place : place + slot.size]).reshape(*slot.shape, 2).unbind(-1)
            priors[f"log_{slot.name}"], place = dist.Uniform(low, high), place + slot.size
        self.model_ = self._regressor(self._kernel, inference="map", priors=priors).fit(dataset)
        self._kernel, noise_var = self.model_.kernel_.copy(), self.model_.hyperparameters_["noise_var"]
        self._log_ratio = 0.5 * (math.log(noise_var) - self._log_amplitude(self._kernel))
        self._tuned_on = dataset
        if limits is not None and not limits[0, 0] <= self._log_ratio <= limits[0, 1]:
            self.set_hyperparams(np.clip(self.get_hyperparams(), *limits.T), dataset)
            self.fit(dataset)
        return self.get_hyperparams(), 1, -self.model_.log_marginal_likelihood()

    #: Gradient tuning is quicker than xGPR's crude search, so both names do the same.
    tune_hyperparams_crude = tune_hyperparams

    def get_hyperparams(self) -> Any:
        """log[λ, σ₁, …], or None before they have been tuned or set."""
        if self._log_ratio is None:
            return None
        logs = np.array(self._kernel.get_params())
        return np.concatenate([[self._log_ratio], *(-logs[slot.span] for slot in self._slots("length"))])

    def _read(self, values: Any, dataset: Dataset | None, what: str, tail: tuple[int, ...] = ()) -> np.ndarray:
        if dataset is not None:
            _check(dataset, {})
            self._kernel = self._kernel.resolved(Layout.parse(dataset.blocks[0].X[:1])[0])
        shape = (1 + sum(slot.size for slot in self._slots("length")), *tail)
        array = np.array(to_host(values), dtype=float)
        if array.shape != shape or not (np.abs(array) < 150).all() or (tail and (np.diff(array) <= 0).any()):
            raise InputError(f"{what} must be finite logs shaped {shape}: λ, then a σ for each length scale")
        return array

    def set_hyperparams(self, hyperparams: Any = None, dataset: Dataset | None = None) -> None:
        """Set log[λ, σ₁, …]. They take effect at the next :meth:`fit`."""
        if hyperparams is None:
            return
        values = self._read(hyperparams, dataset, "hyperparams")
        logs = np.array(self._kernel.get_params())
        logs[[i for slot in self._slots("length") for i in range(slot.start, slot.span.stop)]] = -values[1:]
        self._kernel.set_params(logs)
        self._log_ratio, self._tuned_on = float(values[0]), None

    def fit(self, dataset: Dataset, **controls: Any) -> None:
        """Condition on the data, at the tuned or set hyperparameters. Without any, tune first."""
        _check(dataset, controls)
        if self._log_ratio is None:
            self.tune_hyperparams(dataset)
        elif (
            self._tuned_on is not dataset or self.model_.solver_ != self._solver() or self.model_.device != self.device
        ):
            self.model_, self._tuned_on = self._with_amplitude(dataset), None

    def _with_amplitude(self, dataset: Dataset) -> GPRegressor:
        """The mean depends on λ alone. So a pass may guess the amplitude, and its residuals then tell it."""
        assert self._log_ratio is not None
        block = dataset.blocks[0]
        step = max(len(block.X) // max(2 * self.num_rffs, _PILOT_ROWS), 1)
        pilot = Dataset((Block(block.X[::step], block.y[::step]),))
        noise_var = (float(np.var(np.asarray(pilot.blocks[0].y))) or 1.0) / (1 + math.exp(-2 * self._log_ratio))
        for rows in (pilot, dataset, dataset):
            model = self._conditioned(rows, noise_var)
            posterior: Any = model._fitted.ensemble.members[0].posteriors[0]
            if abs((factor := posterior.misfit()) - 1) < _CLOSE_ENOUGH and rows is dataset:
                break
            noise_var *= max(factor, 1e-12)
        return model

    def _conditioned(self, dataset: Dataset, noise_var: float) -> GPRegressor:
        assert self._log_ratio is not None
        factor = noise_var * math.exp(-2 * self._log_ratio - self._log_amplitude(self._kernel))
        kernel, logs = self._kernel.copy(), np.array(self._kernel.get_params())
        if kernel.parts:
            kernel = factor * kernel
        else:
            for slot in self._slots("variance"):
                logs[slot.span] += math.log(factor)
            kernel.set_params(logs)
        return self._regressor(kernel, inference=None, noise_var=noise_var).fit(dataset)

    def predict(self, input_x: Any, get_var: bool = False, chunk_size: int = 2000) -> Any:
        """The mean and, with ``get_var``, the variance of a new observation. Chunks are sized automatically."""
        if not hasattr(self, "model_"):
            raise NotFittedError("This xGPRegression is not fitted yet; call fit(dataset) first")
        if not get_var:
            return self.model_.predict(input_x)
        mean, std = self.model_.predict(input_x, return_std=True)
        return mean, std**2


def _check(dataset: Any, controls: Mapping[str, Any]) -> None:
    if not isinstance(dataset, Dataset):
        raise InputTypeError("This takes a dataset: gp.build_regression_dataset(x, y)")
    for name in controls:
        if name not in _WITHOUT_EFFECT:
            raise unknown("argument", name, _WITHOUT_EFFECT)
