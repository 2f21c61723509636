"""LightGP's two models."""

import copy
import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gpframe import devices
from gpframe.data.inputs import as_matrix, as_variances, as_vector, require_count
from gpframe.errors import InputError
from gpframe.estimators.front import Front
from gpframe.estimators.lightgp.choices import Backend, Solver, device_for, read_backend, read_solver
from gpframe.estimators.lightgp.means import read_mean, restored_mean
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.base import Kernel
from gpframe.kernels.stationary import RBF
from gpframe.plugins.expressions import as_kernel
from gpframe.scripting.marginal import Marginal
from gpframe.scripting.sites import SampledKernel
from gpframe.solvers import base
from gpframe.solvers.sparse import Sparse

# An approximate solver chooses its points again after this many steps. At the default rate, a length scale can move
# by a factor of 1.6 in that time.
_STEPS_PER_CHOICE = 10
# With verbose=True, progress is printed after this many steps.
_STEPS_PER_LINE = 10


class _Model(Front):
    """A GP at given hyperparameters. ``model_`` is fitted to y less the mean function."""

    def __init__(self, kernel: Any, mean: Any, noise_var: float, backend: Backend) -> None:
        self.kernel, self.mean, self.backend = as_kernel(kernel), read_mean(mean), read_backend(backend)
        self.noise_var = as_variances(noise_var, "noise_var", 1).item()

    def _fit(self, X: Any, y: Any, solver: base.Solver) -> bool:
        rows = as_matrix(X, "X").detach()
        targets = as_vector(y, "y", len(rows)).detach().to(rows.device)
        self._adopt(self._conditioned(self.kernel, self.noise_var, solver, rows, targets - self.mean._at(rows)))
        return True

    def _conditioned(self, kernel: Kernel, noise_var: float, solver: base.Solver, X: Tensor, y: Tensor) -> GPRegressor:
        device = device_for(self.backend, len(X))
        model = GPRegressor(kernel.copy(), solver=solver, inference=None, mean="zero", noise_var=noise_var)
        return model.set_params(device=device, progress=False).fit(X, y)

    def _adopt(self, model: GPRegressor) -> None:
        # Another model may share the mean object, and move it.
        self.model_, self._fitted_mean = model, copy.copy(self.mean)

    def fitted(self) -> bool:
        """Whether :meth:`fit` has succeeded."""
        return hasattr(self, "model_")

    def predict(self, X_test: Any) -> dict[str, np.ndarray]:
        """The latent function's ``"mean"`` and ``"var"``, without the noise, as float32 arrays."""
        model, rows = self._model, as_matrix(X_test, "X_test").detach().cpu()
        mean, std = model.predict(rows.numpy(), return_std=True, latent=True)
        mean = mean + self._fitted_mean._at(rows).numpy()
        return {"mean": mean.astype(np.float32), "var": (std**2).astype(np.float32)}

    def log_marginal_likelihood(self) -> float:
        """The log density of y, or the sparse model's lower bound on it. Before a fit it is NaN."""
        return self.model_.log_marginal_likelihood() if self.fitted() else math.nan

    def _state(self) -> dict[str, Any]:
        return {"mean": [self._fitted_mean.name(), self._fitted_mean.get_params()]}

    @classmethod
    def _restored(cls, state: dict[str, Any], model: GPRegressor) -> Self:
        front = object.__new__(cls)
        backend = Backend.CUDA if devices.as_device(model.device).type == "cuda" else Backend.CPU
        _Model.__init__(front, model.kernel_.copy(), restored_mean(*state["mean"]), model.noise_var or 0.0, backend)
        front._adopt(model)
        return front


class GPExact(_Model):
    """Regression with the calls of LightGP's class of this name. Nothing is learnt until :meth:`optimize`.

    Args:
        mean: ``ZeroMean()``, which is the default, ``ConstantMean()`` or ``LinearMean()``. Its coefficients keep
            their starting values until :meth:`optimize`, and add no uncertainty.
        solver: A :class:`gpframe.lightgp.Solver`, or any of gpframe's solvers or their names.

    Attributes:
        model_: The :class:`GPRegressor` underneath. It is fitted to y less the mean function.

    >>> model = GPExact(RBF(), noise_var=1.0)
    >>> model.fit([[0.0]], [3.0])
    True
    >>> model.predict([[0.0]])
    {'mean': array([1.5], dtype=float32), 'var': array([0.5], dtype=float32)}
    """

    def __init__(
        self,
        kernel: Kernel,
        mean: Any = None,
        noise_var: float = 0.1,
        backend: Backend = Backend.Auto,
        solver: Solver | base.Solver | str = Solver.Cholesky,
    ) -> None:
        super().__init__(kernel, mean, noise_var, backend)
        self.solver = read_solver(solver)

    def fit(self, X: Any, y: Any) -> bool:
        """Condition on the data at the present hyperparameters. It returns True, and raises an error if it fails."""
        return self._fit(X, y, read_solver(self.solver))

    @torch.inference_mode(False)
    @torch.enable_grad()
    @devices.without_autocast
    def optimize(self, steps: int = 100, lr: float = 0.05, verbose: bool = False) -> bool:
        """Take steps of Adam up the log marginal likelihood, and condition again. Before a fit it returns False.

        It moves the logs of the kernel's values and of ``noise_var``, and the mean's coefficients. The kernel and
        the mean are changed in place.
        """
        require_count(steps, "steps", 0)
        if not (isinstance(lr, numbers.Real) and 0 <= float(lr) < math.inf):
            raise InputError(f"lr must be a finite number, and not negative; got {lr!r:.80}")
        if not self.fitted():
            return False
        data, chosen = self.model_._fitted.model.data, self.model_.solver_
        X, y, columns = data.X, data.y + self._fitted_mean._at(data.X), self.mean._columns(data.X)
        kernel, solver = self.kernel.resolved(data.layout), read_solver(self.solver)
        logs, log_noise, weights = values = [
            start.requires_grad_()
            for start in (
                X.new_tensor(kernel.get_params()),
                X.new_tensor(self.noise_var).log(),
                X.new_tensor(self.mean.get_params()),
            )
        ]

        def conditioned() -> GPRegressor:
            kernel.set_params(logs)
            return self._conditioned(kernel, log_noise.exp().item(), solver, X, y - columns @ weights.detach())

        adam = torch.optim.Adam(values, lr, maximize=True)
        for step in range(1, steps + 1):
            adam.zero_grad()
            sampled, noise_var = SampledKernel(kernel, logs), log_noise.exp()
            value = Marginal(sampled, X, noise_var, loc=columns @ weights, solver=chosen, anchor=kernel).log_prob(y)
            value.backward()
            adam.step()
            if verbose and (step % _STEPS_PER_LINE == 0 or step == steps):
                print(f"Step {step}: log marginal likelihood {value.item():.4f}, noise_var {noise_var.item():.4g}")
            if chosen.quality != "exact" and step % _STEPS_PER_CHOICE == 0 and step < steps:
                chosen = conditioned().solver_
        self._moved_to(conditioned(), kernel, weights.tolist())
        return True

    def _moved_to(self, model: GPRegressor, kernel: Kernel, weights: list[float]) -> None:
        if self.kernel.num_params() == kernel.num_params():
            self.kernel.set_params(kernel.get_params())
        else:  # With ard=True, it has only now been given a value for each column.
            self.kernel = kernel
        self.noise_var, self.mean._weights = model.noise_var or 0.0, weights
        self._adopt(model)

    @classmethod
    def _restored(cls, state: dict[str, Any], model: GPRegressor) -> Self:
        front = super()._restored(state, model)
        front.solver = read_solver(model.solver)
        return front


class GPSparse(_Model):
    """Titsias' inducing points under an RBF kernel, with the calls of LightGP's class of this name.

    Attributes:
        model_: The :class:`GPRegressor` underneath.
    """

    def __init__(
        self,
        length_scale: float = 1.0,
        signal_var: float = 1.0,
        noise_var: float = 0.1,
        backend: Backend = Backend.Auto,
    ) -> None:
        super().__init__(RBF(length_scale, signal_var), None, noise_var, backend)

    def fit(self, X: Any, y: Any, num_inducing: int = 100) -> bool:
        """Condition on the data, through at most this many points. It returns True, or raises an error."""
        return self._fit(X, y, Sparse(num_inducing))


@dataclass
class GPSparseHyperparams:
    """LightGP's record of a sparse model's values. No model takes one, there or here."""

    length_scale: float = 1.0
    signal_variance: float = 1.0
    noise_variance: float = 0.01
