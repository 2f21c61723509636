"""The estimators' predictions."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from gpframe.data.inputs import as_variances, as_vector, like, require_count, require_share, to_host
from gpframe.devices import without_autocast
from gpframe.errors import InputError
from gpframe.estimators import options
from gpframe.estimators.holder import FitHolder, for_several_outputs
from gpframe.inference.base import Inference
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.model import exposure as exposures
from gpframe.moments import concatenated
from gpframe.posterior import components, gradients, loo, probabilities
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs
from gpframe.solvers.base import Uncertainty


class Predictor(FitHolder):
    """:class:`GPRegressor` less fitting and scikit-learn, whose import would double the time of ``gpframe predict``."""

    kernel: Kernel | str | None
    kernel_choice: str | None
    kernel_settings: Mapping[str, Any] | None
    inference: str | Inference | None
    priors: Mapping[str, torch.distributions.Distribution] | None
    fixed: Iterable[str]
    noise_var: float | None
    likelihood: str | Likelihood | None
    random_state: int | np.random.Generator | None

    def _adopt(self, fit: Fitted | Outputs) -> Self:
        if isinstance(fit, Fitted):
            return super()._adopt(fit)
        from gpframe.estimators.outputs import SeveralOutputs

        several = SeveralOutputs(cast(Any, self), fit)
        attributes = several.attributes()
        self._forget()
        self.__dict__.update(attributes, _several=several)
        self._record_columns(fit.table.layout)
        return self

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
            count, chunks = (
                (len(whole := self._read(X)), [(slice(None), whole)]) if return_cov else self._read_chunks(X)
            )
            known, offset = self._known_noise(y_var, count), self._log_exposure(exposure, count)
            found = concatenated(
                [
                    self._fit.ensemble.moments(rows, spread, latent, *_within(span, rows, known, offset))
                    for span, rows in chunks
                ]
            )
            if not (return_std or return_cov):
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
            self._fit, rows, return_std, self._log_exposure(exposure, len(rows)), self._chooses_kernel()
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
        count, chunks = self._read_chunks(X)
        known, offset = self._known_noise(y_var, count), self._log_exposure(exposure, count)
        found = [
            self._fit.ensemble.quantiles(rows, levels, latent, *_within(span, rows, known, offset)).mT
            for span, rows in chunks
        ]
        return like(_joined(found), X)

    @for_several_outputs
    def log_predictive_density(self, X: Any, y: Any, *, y_var: Any = None, exposure: Any = None) -> Any:
        """The log density of each y as a new observation, in y's own units. For counts it is a log probability."""
        count, chunks = self._read_chunks(X)
        observed = as_vector(y, "y", count)
        self._fit.model.likelihood.check_targets(observed.to(self._fit.model.space.device))
        offset = exposures.read_with_y(exposure, count, self._fit.model.likelihood, self._fit.model.data)
        known = self._known_noise(y_var, count)
        found = [
            self._fit.ensemble.log_density(rows, observed[span], *_within(span, rows, known, offset))
            for span, rows in chunks
        ]
        return like(_joined(found), X)

    def _log_exposure(self, exposure: Any, count: int) -> Tensor | None:
        return exposures.read(exposure, count, self._fit.model.likelihood, self._fit.model.space.device)

    def _known_noise(self, y_var: Any, count: int) -> Tensor | None:
        if y_var is None:
            return None
        if not self._fit.model.likelihood.conjugate:
            raise InputError("y_var needs likelihood='gaussian'")
        return as_variances(y_var, "y_var", count)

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

    @for_several_outputs
    def loo(self, level: float = 0.95) -> loo.LeaveOneOut:
        """Predict each training row from all the others, in closed form, and score the predictions."""
        require_share(level, "level")
        return loo.regression(self._fitted, level)


class ClassPredictor(FitHolder):
    """:class:`GPClassifier` less fitting and scikit-learn."""

    classes_: np.ndarray
    sharpness_: float

    def predict_proba(self, X: Any) -> Any:
        """Each class's probability, shaped (len(X), classes)."""
        return like(self._probabilities(X), X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        best = self._probabilities(X).argmax(1).cpu().numpy()
        return self.classes_[best]

    def _probabilities(self, X: Any) -> Tensor:
        return _joined([probabilities.predict(self._fit, rows, self.sharpness_) for _, rows in self._read_chunks(X)[1]])


def _within(
    span: slice, rows: Tensor, known: Tensor | None, offset: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """One chunk's share of the known noise and of the log exposure."""
    return None if known is None else known[span].to(rows.device), None if offset is None else offset[span]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
