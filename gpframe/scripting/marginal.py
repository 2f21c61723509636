"""The distribution of a Gaussian process's observations, for ``pyro.sample``."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from gpframe import linalg
from gpframe.data.inputs import as_variances, as_vector
from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.means import Mean
from gpframe.parameters.tensors import batch_shape, fits_plates, joined
from gpframe.plugins.expressions import resolve
from gpframe.scripting.conditional import Conditional
from gpframe.scripting.means import SampledMean
from gpframe.scripting.process import Process, each_member
from gpframe.scripting.sites import SampledKernel
from gpframe.solvers import exact
from gpframe.solvers.base import Solver

# On few rows, building it anew from its name would take a fiftieth of each step's time.
_EXACT = exact.Exact()


class Marginal(dist.TorchDistribution):
    """The distribution of y at X with the latent function integrated out: N(loc, K + noise).

    Its log density counts every row, and is differentiable in the hyperparameters, the noise, ``loc`` and y. An
    exact solver also gives second derivatives and the gradient in X. Other solvers raise an error if asked for those.

    Args:
        kernel: A kernel, whose arguments may be sampled tensors, or the result of :func:`sample_kernel`.
        noise_var: One variance for all rows. Its axes are batch axes.
        y_var: A further variance for each row, shaped (..., n).
        loc: Your own mean function's values, shaped (..., n) or (..., 1).
        mean: Any registered mean, such as ``"constant"``, whose coefficients are then integrated out under a flat
            prior. Its arguments may be sampled tensors too.
        solver: Any registered solver, or its name.
        anchor: The same kernel with rough values as plain numbers. An approximate solver chooses its neighbours or
            inducing points once, at these values. By default it chooses them from X alone.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        kernel: SampledKernel | Kernel | str,
        X: Any,
        noise_var: Tensor | float,
        *,
        y_var: Any = 0.0,
        loc: Any = 0.0,
        mean: str | Mean | SampledMean = "zero",
        solver: str | Solver = "exact",
        anchor: Kernel | None = None,
    ) -> None:
        sampled, self.X = SampledKernel.read(kernel, X)
        self.kernel, self.params, n = sampled.kernel, sampled.logs, len(self.X)
        self.kernel.check(self.X)
        mean = SampledMean.read(mean, self.kernel.input_layout, self.X)
        if mean.params.shape[-1]:
            self.params = joined([self.params, mean.params])
        if self.X.requires_grad and mean.start.directions.numel():
            name = mean.start.function.name()
            raise InputError(f"The {name} mean needs a fixed X. Write the term yourself, and pass it as loc")
        noise, self.loc = self._tensor(noise_var), self._by_row(loc, "loc")
        self.noise = noise.unsqueeze(-1) if noise.ndim else noise
        if not (isinstance(y_var, float) and y_var == 0):
            known = y_var if isinstance(y_var, Tensor) else as_variances(y_var, "y_var", n)
            self.noise = self.noise + self._by_row(known, "y_var")
        self.noise = self.noise.expand(*self.noise.shape[:-1], n)
        if self.noise.detach().min().item() < 0:
            raise InputError("noise_var and y_var must not be negative")
        if n > 1 and noise.shape == (n,) and self.params.ndim == 1 and not fits_plates(noise.shape):
            raise InputError("noise_var has a value for each row; pass such noise as y_var")
        solver = _EXACT if isinstance(solver, str) and solver == "exact" else resolve("solver", solver)
        self._process = Process.of(self.kernel, self.X, mean, solver, anchor)
        batch = batch_shape(self.params, self.noise, self.loc)
        super().__init__(torch.Size(batch), torch.Size([n]), validate_args=False)

    def _tensor(self, values: Any) -> Tensor:
        if not isinstance(values, Tensor | float):
            values = np.array(values, dtype=float)
        return torch.as_tensor(values, dtype=torch.float64, device=self.X.device)

    def _by_row(self, values: Any, name: str) -> Tensor:
        tensor, n = self._tensor(values), self.X.shape[0]
        if tensor.ndim and tensor.shape[-1] not in (1, n):
            raise InputError(f"{name} has shape {tuple(tensor.shape)}; its last axis must be X's {n} rows, or 1")
        return tensor

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Marginal":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _batch_shape=torch.Size(batch_shape))
        return twin

    def _residual(self, y: Any) -> Tensor:
        y = self._tensor(y)
        if y.shape[-1:] != self.event_shape:
            raise InputError(f"y has shape {tuple(y.shape)}, but its last axis must be X's {len(self.X)} rows")
        if not (y.requires_grad or math.isfinite(y.sum().item())):
            each_member(lambda member: as_vector(member, "y", len(self.X)), y)
        return y - self.loc

    def log_prob(self, value: Any) -> Tensor:
        if torch.jit.is_tracing():
            raise InputError("torch.jit cannot trace a GP's marginal likelihood. Use jit_compile=False and Trace_ELBO")
        found = each_member(self._process.log_density, self.params, self.noise, self._residual(value))
        return found.expand(np.broadcast_shapes(found.shape, self.batch_shape)) if self.batch_shape else found

    def condition(self, y: Any) -> Conditional:
        """The function given these observations, from which to predict at new rows."""
        return Conditional(self._process, self.params, self.noise, self._residual(y))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws by the full covariance matrix, whatever the solver."""
        return self.from_standard_normal(self.X.new_empty(self.shape(torch.Size(sample_shape))).normal_())

    def from_standard_normal(self, z: Tensor) -> Tensor:
        """The mean plus Lz, where L is the covariance's Cholesky factor."""
        if self._process.mean.guess is None and self._process.mean.start.size:
            raise InputError("A flat prior on the mean cannot be sampled. Use mean='zero', with your own loc")

        def mean_and_factor(params: Tensor, noise: Tensor) -> Tensor:
            problem, of_kernel = self._process.dense_problem(params)
            K, H = exact.noisy_covariance(problem, of_kernel, noise), problem.mean.basis(self.X)
            L = linalg.cholesky(torch.addmm(K, H, H.mT, alpha=problem.mean.variance))
            return torch.column_stack([H @ problem.mean.coefficients, L])

        both = each_member(mean_and_factor, self.params, self.noise)
        return self.loc + both[..., 0] + torch.einsum("...ij,...j->...i", both[..., 1:], z.to(both))
