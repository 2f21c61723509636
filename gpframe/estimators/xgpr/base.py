"""What xGPR's regressor and classifier share."""

import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from gpframe import devices
from gpframe.data.inputs import require_count
from gpframe.errors import InputError, unknown
from gpframe.estimators.front import Front
from gpframe.estimators.xgpr.datasets import Arrays, read_dataset, unpadded, zero_row
from gpframe.estimators.xgpr.hyperparams import Hyperparams, named_kernel
from gpframe.files import storage
from gpframe.solvers.features import Features

P = ParamSpec("P")
T = TypeVar("T")

# As in xGPR, a change to one of these discards the fit and the hyperparameters.
_DEFINE_THE_KERNEL = ("kernel_choice", "kernel_settings")
# A change to one of these discards only the fit.
_DEFINE_THE_FIT = ("num_rffs", "variance_rffs", "random_seed")


def checked_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Answer a misspelt keyword with the nearest of the function's own, which are many."""
    valid = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs.keys() - valid:
            raise unknown("argument", name, valid)
        return function(*args, **kwargs)

    return checked


def require_choice(what: str, given: Any, valid: Sequence[str]) -> None:
    if given not in valid:
        raise unknown(what, given, valid)


class Preconditioner:
    """What ``build_preconditioner`` gives. Fits solve their equations directly, so it holds nothing."""


class FeatureModel(Front):
    num_rffs: int
    variance_rffs: int | None = None
    kernel_choice: str
    kernel_settings: Mapping[str, Any] | None
    device: str
    verbose: bool
    random_seed: int

    def _remember(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = [name for name in arguments if name not in ("self", "__class__")]
        for name in self._arguments:
            setattr(self, name, arguments[name])
        # A mistake in these shows at once. The device is looked for only when it is needed.
        _ = self._solver(), self.kernel

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "device" and hasattr(self, "model_"):
            self._move(value)
        if name in _DEFINE_THE_KERNEL:
            vars(self).pop("kernel", None)
        if name in (*_DEFINE_THE_KERNEL, *_DEFINE_THE_FIT):
            self._discard_fit()
        super().__setattr__(name, value)

    def _discard_fit(self) -> None:
        for name in ("model_", "_tuned_on"):
            vars(self).pop(name, None)

    def _move(self, device: Any) -> None:
        """A model file is the one form of a fit that belongs to no device."""
        if devices.as_device(device) != devices.as_device(self.model_.device):
            with tempfile.TemporaryDirectory() as folder:
                self.model_.save(path := Path(folder) / "model.gpf")
                self.model_._adopt(storage.read(path, device).fit).set_params(device=device)

    @property
    def kernel_spec_parms(self) -> Mapping[str, Any] | None:
        """xGPR's name for the attribute that holds ``kernel_settings``."""
        return self.kernel_settings

    @kernel_spec_parms.setter
    def kernel_spec_parms(self, settings: Mapping[str, Any] | None) -> None:
        self.kernel_settings = settings

    @functools.cached_property
    def kernel(self) -> Hyperparams:
        """Its ``get_bounds()`` gives the usual range of each hyperparameter, for a search of your own."""
        return Hyperparams(named_kernel(self.kernel_choice, self._settings()))

    def _settings(self) -> Mapping[str, Any] | None:
        return self.kernel_settings

    def _solver(self) -> Features:
        return Features(self.num_rffs, self.variance_rffs)

    def _options(self) -> dict[str, Any]:
        progress = "auto" if self.verbose else False
        return {"solver": self._solver(), "device": self.device, "random_state": self.random_seed, "progress": progress}

    def _read(self, dataset: Any, classes: bool | None = None) -> Arrays:
        arrays = read_dataset(dataset, classes)
        self.kernel.resolve(arrays.blocks[0].X[:1])
        return arrays

    def _rows(self, input_x: Any, sequence_lengths: Any, chunk_size: int) -> Any:
        require_count(chunk_size, "chunk_size")
        return unpadded(input_x, sequence_lengths)

    def _announce_tuning(self) -> None:
        if self.verbose:
            print("No hyperparameters have been set, so they are tuned first.")

    def get_hyperparams(self) -> Any:
        """log[λ, σ₁, …], or None before they have been tuned or set."""
        return self.kernel.get_hyperparams()

    def set_hyperparams(self, hyperparams: Any = None, dataset: Any = None, xdim: Sequence[int] | None = None) -> None:
        """Set log[λ, σ₁, …] for the next fit, and discard any earlier one. Without values, unset ones become zero.

        Args:
            dataset: The training data, against which the kernel's settings are checked.
            xdim: The shape of the training x, in place of a dataset.
        """
        if dataset is not None:
            self._read(dataset)
        elif xdim is not None:
            if np.shape(xdim) not in ((2,), (3,)):
                raise InputError(f"xdim must be (rows, columns) or (rows, positions, channels); got {xdim!r:.80}")
            for size in xdim[1:]:
                require_count(size, "xdim")
            self.kernel.resolve(zero_row(tuple(xdim[1:])))
        if hyperparams is not None:
            self.kernel.set(self.kernel.read(hyperparams, "hyperparams"))
        elif self.kernel.log_ratio is None:
            self.kernel.log_ratio = 0.0
        self._discard_fit()

    def build_preconditioner(
        self, dataset: Any, max_rank: int = 512, method: str = "srht"
    ) -> tuple[Preconditioner, float]:
        """A placeholder that ``fit`` accepts, and a ratio of 1, since a direct solve takes one pass."""
        self._read(dataset)
        require_count(max_rank, "max_rank")
        require_choice("method", method, ["srht", "srht_2"])
        return Preconditioner(), 1.0

    def _state(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in self._arguments}
        return {"arguments": arguments, "kernel": self.kernel.kernel, "log_ratio": self.kernel.log_ratio}

    @classmethod
    def _restored(cls, state: dict[str, Any], model: Any) -> Self:
        front = cls(**state["arguments"] | {"device": model.device})
        front.kernel, front.model_ = Hyperparams(state["kernel"], state["log_ratio"]), model
        return front


def diagnostics(mode: str, wanted: bool) -> tuple[int, list[float]] | None:
    """What xGPR reports of a direct solve: one iteration, and no losses."""
    require_choice("mode", mode, ["cg", "exact"])
    return (1, []) if wanted else None
