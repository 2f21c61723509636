"""The state of a fitted model, which an estimator swaps in whole or not at all."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.inference.base import Inference, Result
from gpframe.kernels.base import Kernel
from gpframe.model import Model
from gpframe.solvers.base import Moments, Posterior, Solver, Spread

# Query rows go through in chunks of about this many numbers, but never so few that products run slowly.
_CHUNK_NUMBERS, _FEWEST_ROWS = 2**21, 256


@dataclass(frozen=True)
class Fitted:
    model: Model
    solver: Solver
    method: Inference | None
    result: Result
    posterior: Posterior
    log_marginal_likelihood: float

    def kernel(self) -> Kernel:
        kernel = self.model.kernel.copy()
        kernel.set_params(self.model.space.full(self.result.x)[:-1])
        return kernel

    def hyperparameters(self) -> dict[str, Any]:
        return self.model.space.named(self.model.space.full(self.result.x))

    def notes(self) -> list[str]:
        notes = [] if self.result.converged else ["The optimiser stopped before it converged."]
        if self.posterior.jitter > 0.01 * self.hyperparameters()["noise_var"]:
            notes.append(f"Jitter of {self.posterior.jitter:.2g} was added to the noise, against rounding.")
        if (kept_as := self.model.data.kept_as) is not None:
            notes.append(
                f"{len(kept_as) - len(self.model.data):,} rows are exact copies, and were counted once."
            )
        return notes

    def moments(self, X: Tensor, spread: Spread, noisy: bool) -> Moments:
        device = self.model.space.device
        noise = math.exp(self.model.space.full(self.result.x)[-1]) * noisy
        if spread is Spread.COVARIANCE:
            size = 8 * len(X) * (4 * len(X) + 2 * self.posterior.row_cost())
            devices.require_memory(size, device, f"The covariance of {len(X):,} rows", "Use return_std=True")
            found = self.posterior.moments(X.to(device), spread)
            assert found.spread is not None
            covariance = (found.spread + found.spread.mT) / 2
            covariance.diagonal().add_(noise - covariance.diagonal().detach().clamp_max(0))
            return Moments(found.mean, covariance)
        mean, variance = (torch.empty(len(X), dtype=torch.float64, device=X.device) for _ in range(2))
        for rows in linalg.spans(len(X), max(_FEWEST_ROWS, _CHUNK_NUMBERS // self.posterior.row_cost())):
            found = self.posterior.moments(X[rows].to(device), spread)
            mean[rows] = found.mean
            if found.spread is not None:
                variance[rows] = found.spread.clamp_min(0) + noise
        return Moments(mean, None if spread is Spread.NONE else variance)
