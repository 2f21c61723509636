"""The classification estimator."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin

from gpframe import devices
from gpframe.data.inputs import to_host
from gpframe.devices import without_autocast
from gpframe.errors import InputError
from gpframe.estimators import options
from gpframe.estimators.base import GPEstimator
from gpframe.estimators.datasets import read_data, warn_of_column_y
from gpframe.estimators.predictor import ClassPredictor
from gpframe.inference.base import Inference
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.logistic import Logistic
from gpframe.means import Mean
from gpframe.posterior import probabilities
from gpframe.solvers.base import Solver

# More distinct values than this are likelier to be measurements than labels.
MAX_CLASSES = 200


class GPClassifier(ClassPredictor, ClassifierMixin, GPEstimator):
    """Gaussian-process classification, with a logistic link and a variational posterior on the latent values.

    With more than two classes, each has a latent function against the rest, and all share one kernel.
    The arguments and fitted attributes are those of :class:`GPRegressor`.

    Attributes:
        classes_: The labels, sorted, in the order of :meth:`predict_proba`'s columns.
        sharpness_: The factor on the log-odds that calibrates the leave-one-out probabilities of more than two
            classes. It is 1 for two.
    """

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
        mean: str | Mean = "constant",
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float64",
        random_state: int | np.random.Generator | None = 0,
        progress: bool | str = "auto",
        warm_start: bool = False,
    ) -> None:
        self._remember(locals())

    @torch.inference_mode(False)
    @without_autocast
    def fit(self, X: Any, y: Any) -> Self:
        """Learn from rows and their labels, which may be of any one type that can be sorted."""
        classes, codes = _encode(y)
        X = options.read_kernel(self.kernel, self.kernel_choice, self.kernel_settings).read_sequences(X)
        data = read_data(X, codes, None, self._solver(), devices.as_device(self.device), False)
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
        fit = self._learn(data, Logistic(len(classes)))
        self.sharpness_ = 1.0 if self.inference is None else probabilities.calibrate(fit)
        self.classes_ = classes
        return self._adopt(fit)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the labels that are predicted correctly."""
        return super().score(to_host(X), to_host(y), to_host(sample_weight))

    def update(self, X_new: Any, y_new: Any) -> Self:
        """Condition on more rows of the known classes, in place, keeping the hyperparameters."""
        self._read(X_new)
        return self._update(X_new, self._codes(y_new))

    def _codes(self, y: Any) -> np.ndarray:
        classes, codes = _encode(y)
        known = {label: code for code, label in enumerate(self.classes_.tolist())}
        if new := [label for label in classes.tolist() if label not in known]:
            raise InputError(f"y has the class {new[0]!r}, which training did not. Fit again to add a class")
        return np.array([known[label] for label in classes.tolist()])[codes]

    def loo(self) -> probabilities.LeaveOneOutClasses:
        """Approximate each training row's probabilities given all the others, and score them."""
        return probabilities.leave_one_out(self._fitted, self.sharpness_)

    def _stored(self) -> dict[str, Any]:
        return {"classes_": self.classes_, "sharpness_": self.sharpness_}


def _encode(y: Any) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    if y is None:
        raise InputError("The model requires y to be passed, but the target y is None")
    labels = np.asarray(to_host(y))
    if labels.ndim == 2 and labels.shape[1] == 1:
        warn_of_column_y(labels)
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"y must hold one label a row, but its shape is {labels.shape}")
    if (missing := pd.isna(labels) | (np.isinf(labels) if labels.dtype.kind == "f" else False)).any():
        row = missing.argmax()
        raise InputError(f"y has {labels[row]} in row {row}, and a label cannot be NaN or infinity; drop those rows")
    if labels.dtype.kind == "c":
        raise InputError("Complex data not supported: y must hold labels")
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError("Unknown label type: y mixes kinds of label, such as text and numbers") from None
    fractional = labels.dtype.kind == "f" and (classes % 1 != 0).any() and 2 * len(classes) > max(len(labels), 4)
    if fractional or len(classes) > MAX_CLASSES:
        raise InputError(
            f"Unknown label type: y has {len(classes):,} distinct values and looks continuous. Use GPRegressor, "
            f"or at most {MAX_CLASSES} classes"
        )
    return classes, codes
