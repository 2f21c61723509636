"""xGPR's classifier and its tuning functions, as thin fronts on :class:`GPClassifier`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from sklearn.metrics import accuracy_score, log_loss, matthews_corrcoef

from gpframe.data.inputs import to_host
from gpframe.errors import InputError
from gpframe.estimators.classifier import GPClassifier
from gpframe.estimators.xgpr.base import FeatureModel, checked_keywords, diagnostics, require_choice
from gpframe.estimators.xgpr.datasets import Arrays, build_classification_dataset, read_dataset
from gpframe.estimators.xgpr.hyperparams import slots_of

_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "cross_entropy": lambda y, found: log_loss(y, found, labels=range(found.shape[1])),
    "accuracy": lambda y, found: accuracy_score(y, found.argmax(1)),
    "matthews_corrcoef": lambda y, found: matthews_corrcoef(y, found.argmax(1)),
}


class xGPDiscriminant(FeatureModel):
    """Classification on random features, with the calls of xGPR's class of this name.

    xGPR's is a linear discriminant with the ridge λ². This one is a :class:`GPClassifier`, whose prior holds the
    weights back by as much.

    Args:
        uniform_priors: Predict as if all the classes had been equally common in training.

    Attributes:
        model_: The fitted :class:`GPClassifier`, which knows nothing of ``uniform_priors``.
    """

    uniform_priors: bool

    def __init__(
        self,
        num_rffs: int = 256,
        kernel_choice: str = "RBF",
        device: str = "cpu",
        kernel_settings: Mapping[str, Any] | None = None,
        verbose: bool = True,
        uniform_priors: bool = False,
        random_seed: int = 123,
    ) -> None:
        self._remember(locals())

    def _settings(self) -> Mapping[str, Any] | None:
        """A discriminant has a constant term whatever its features are."""
        given = self.kernel_settings
        return {name: given[name] for name in given if name != "intercept"} if isinstance(given, Mapping) else given

    @checked_keywords
    def fit(
        self,
        dataset: Any,
        preconditioner: Any = None,
        tol: float = 1e-6,
        max_iter: int = 500,
        max_rank: int = 3000,
        min_rank: int = 512,
        mode: str = "cg",
        autoselect_target_ratio: float = 30.0,
        always_use_srht2: bool = False,
        run_diagnostics: bool = False,
    ) -> tuple[int, list[float]] | None:
        """Condition on the data, at the tuned or set hyperparameters. Without any, tune first."""
        report, rows = diagnostics(mode, run_diagnostics), self._read(dataset, classes=True)
        if self.kernel.log_ratio is None:
            self._announce_tuning()
            self._tune(rows, None)
        else:
            kernel = self.kernel.scaled(_noise_var(rows) / self.kernel.noise_ratio)
            self._fit(rows, kernel=kernel, fixed=[slot.name for slot in kernel.slots()])
        return report

    def _fit(self, rows: Arrays, **options: Any) -> None:
        self.model_ = GPClassifier(**options, **self._options()).fit(rows.x_in_memory(), rows.y.astype(int))

    def _tune(self, rows: Arrays, bounds: Any) -> None:
        limits, noise_var = self.kernel.read_bounds(bounds), _noise_var(rows)
        options = self.kernel.tuning_options(noise_var / self.kernel.noise_ratio, limits)
        if limits is not None:
            high, low = torch.from_numpy(math.log(noise_var) - 2 * limits[0])
            options["priors"][f"log_{slots_of(options['kernel'], 'variance')[0].name}"] = dist.Uniform(low, high)
        self._fit(rows, **options)
        self.kernel.adopt(self.model_.kernel_, noise_var)

    def predict(self, input_x: Any, sequence_lengths: Any = None, chunk_size: int = 2000) -> np.ndarray:
        """Each class's probability, with class k in column k. Chunks are sized automatically."""
        return self._by_label(self._model.predict_proba(self._rows(input_x, sequence_lengths, chunk_size)))

    def _by_label(self, probabilities: Any) -> np.ndarray:
        found, classes = to_host(probabilities), self.model_.classes_
        if self.uniform_priors:
            found = found / np.bincount(to_host(self.model_._fitted.model.data.y).astype(int))
            found = found / found.sum(1, keepdims=True)
        table = np.zeros((len(found), classes.max() + 1))
        table[:, classes] = found
        return table


def _noise_var(rows: Arrays) -> float:
    """The signal variance at which λ is 1.

    Near zero weights, n labels of variance v make a logistic likelihood with the curvature nvS, for the features'
    covariance S. A prior variance of 1 / nvλ² turns that into nv(S + λ²), as in the discriminant.
    """
    shares = np.unique(rows.y, return_counts=True)[1] / len(rows.y)
    if len(shares) < 2:
        raise InputError(f"The dataset has only one class, {rows.y[0]:g}; a classifier needs at least two")
    return float(1 / (len(rows.y) * np.mean(shares * (1 - shares))))


def _tuned(classifier: Any, dataset: Any, fit_mode: str, bounds: Any, metric: str) -> Arrays:
    if not isinstance(classifier, xGPDiscriminant):
        raise InputError(f"classifier must be an xGPDiscriminant; got {classifier!r:.80}")
    require_choice("fit_mode", fit_mode, ["cg", "exact"])
    require_choice("eval_metric", metric, list(_METRICS))
    classifier._tune(rows := classifier._read(dataset, classes=True), bounds)
    return rows


@checked_keywords
def tune_classifier_powell(
    training_dataset: Any,
    validation_dataset: Any,
    classifier: xGPDiscriminant,
    fit_mode: str = "cg",
    bounds: Any = None,
    eval_metric: str = "cross_entropy",
    n_restarts: int = 1,
    starting_hparams: Any = None,
    random_seed: int = 123,
) -> tuple[xGPDiscriminant, float, np.ndarray]:
    """Tune and fit by the training rows' marginal likelihood. The validation rows are only scored.

    Returns the classifier, its ``"cross_entropy"``, ``"accuracy"`` or ``"matthews_corrcoef"`` on the validation rows,
    and its hyperparameters.
    """
    held_out, training = (read_dataset(dataset, classes=True) for dataset in (validation_dataset, training_dataset))
    if held_out.y.max() > training.y.max():
        raise InputError(f"validation_dataset has the class {held_out.y.max():g}, which training_dataset lacks")
    if starting_hparams is not None:
        classifier.set_hyperparams(starting_hparams, training)
    _tuned(classifier, training, fit_mode, bounds, eval_metric)
    found = np.concatenate([classifier.predict(block.X) for block in held_out.blocks])
    return classifier, float(_METRICS[eval_metric](held_out.y, found)), classifier.get_hyperparams()


@checked_keywords
def tune_classifier_optuna(
    training_dataset: Any,
    validation_dataset: Any,
    classifier: xGPDiscriminant,
    fit_mode: str = "cg",
    bounds: Any = None,
    eval_metric: str = "cross_entropy",
    max_iter: int = 100,
    random_seed: int = 123,
) -> tuple[xGPDiscriminant, float, np.ndarray]:
    """The same as :func:`tune_classifier_powell`. It does not need Optuna."""
    return tune_classifier_powell(training_dataset, validation_dataset, classifier, fit_mode, bounds, eval_metric)


@checked_keywords
def cv_tune_classifier_optuna(
    xvalues: Any,
    yvalues: Any,
    classifier: xGPDiscriminant,
    sequence_lengths: Any = None,
    fit_mode: str = "cg",
    bounds: Any = None,
    eval_metric: str = "cross_entropy",
    max_iter: int = 100,
    random_seed: int = 123,
) -> tuple[xGPDiscriminant, float, np.ndarray]:
    """The same on all the rows, with the score of their leave-one-out probabilities."""
    dataset = build_classification_dataset(xvalues, yvalues, sequence_lengths)
    rows = _tuned(classifier, dataset, fit_mode, bounds, eval_metric)
    found = classifier._by_label(classifier.model_.loo().probabilities)
    return classifier, float(_METRICS[eval_metric](rows.y, found)), classifier.get_hyperparams()
