"""The state of a fitted model, which an estimator swaps in whole or not at all."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpframe.estimators.ensemble import Ensemble
from gpframe.inference.base import Inference, Result
from gpframe.kernels.base import Kernel
from gpframe.model import Model
from gpframe.solvers.base import Solver


@dataclass(frozen=True)
class Fitted:
    solver: Solver
    method: Inference | None
    result: Result
    ensemble: Ensemble

    @property
    def model(self) -> Model:
        return self.ensemble.model

    @functools.cached_property
    def log_marginal_likelihood(self) -> float:
        posterior = self.ensemble.kept[0] if self.result.draws is None else self.model.at(self.result.x).posterior()
        return posterior.log_marginal_likelihood()

    def kernel(self) -> Kernel:
        kernel = self.model.kernel.copy()
        kernel.set_params(self.model.space.full(self.result.x)[: kernel.num_params()])
        return kernel

    def hyperparameters(self) -> dict[str, Any]:
        return self.model.space.named(self.model.space.full(self.result.x))

    def samples(self) -> dict[str, np.ndarray] | None:
        space = self.model.space
        if self.result.draws is None:
            return None
        return {name: v for name, v in space.named(space.full(self.result.draws)).items() if name not in space.fixed}

    def concerns(self) -> list[str]:
        """What is worth a warning."""
        stalled = "The optimiser stopped before it converged. Try starting values, firmer priors or a simpler kernel"
        return [stalled] * (not self.result.converged) + list(self.result.concerns)

    def notes(self) -> list[str]:
        notes = self.concerns()
        if (jitter := self.ensemble.kept[0].jitter) > 0.01 * self.hyperparameters()["noise_var"]:
            notes.append(f"Jitter of {jitter:.2g} was added to the noise, against rounding")
        if (kept_as := self.model.data.kept_as) is not None:
            notes.append(f"{len(kept_as) - len(self.model.data):,} rows are exact copies, and were counted once")
        return notes
