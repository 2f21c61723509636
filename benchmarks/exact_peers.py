"""GPyTorch, GPy and scikit-learn as exact GPs in float64, behind one interface."""

import contextlib
import warnings
from collections.abc import Iterator

import GPy
import gpytorch
import numpy as np
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

warnings.filterwarnings("ignore", module="sklearn|GPy|paramz|gpytorch|linear_operator")

POWER = 1.5  # Of the Gneiting plugin kernel.


class _TorchGneiting(gpytorch.kernels.Kernel):
    has_lengthscale = True

    def __init__(self) -> None:
        super().__init__()
        self.log_tail = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x1: torch.Tensor, x2: torch.Tensor, **params: object) -> torch.Tensor:
        r2 = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params)
        return (1 + r2.clamp_min(1e-30) ** (POWER / 2)) ** -self.log_tail.exp()


class TorchModel(gpytorch.models.ExactGP):
    def __init__(self, X: torch.Tensor, y: torch.Tensor, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), kernel

    def forward(self, X: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


@contextlib.contextmanager
def _cholesky() -> Iterator[None]:
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.debug(False):
        yield


class GPyTorchPeer:
    name = "GPyTorch"

    def __init__(self, kernel: str, X: np.ndarray, y: np.ndarray, device: str = "cpu") -> None:
        k, scale = gpytorch.kernels, gpytorch.kernels.ScaleKernel
        floor = gpytorch.constraints.GreaterThan(1e-3)  # Without it, the line search can end in NaN.
        covariance = {
            "default": lambda: scale(k.MaternKernel(2.5, ard_num_dims=X.shape[1], lengthscale_constraint=floor)),
            "composite": lambda: scale(k.RBFKernel()) + scale(k.PeriodicKernel()) + scale(k.RBFKernel()),
            "plugin": lambda: scale(_TorchGneiting()),
        }[kernel]()
        self.X, self.y = torch.tensor(X, device=device), torch.tensor(y, device=device)
        self.model = TorchModel(self.X, self.y, covariance).to(device, torch.float64)
        self.model.likelihood.noise = 0.1
        self.objective = gpytorch.mlls.ExactMarginalLogLikelihood(self.model.likelihood, self.model)

    def gradient(self) -> float:
        self.model.zero_grad()
        with _cholesky():
            loss = -self.objective(self.model(self.X), self.y)
            loss.backward()
        return loss.item()

    def fit(self) -> None:
        # It stops at a change of 1e-5 nats a row, as gpframe does. torch's default runs far longer.
        optimizer = torch.optim.LBFGS(
            self.model.parameters(), max_iter=200, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        )
        optimizer.step(self.gradient)

    def predict(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.model.training:
            self.model.eval()
        with torch.no_grad(), _cholesky():
            found = self.model.likelihood(self.model(self.X.new_tensor(X)))
            return found.mean.cpu().numpy(), found.stddev.cpu().numpy()


class _GPyGneiting(GPy.kern.src.stationary.Stationary):
    def __init__(self, columns: int) -> None:
        super().__init__(columns, 1.0, None, False, None, "gneiting")
        self.tail = GPy.core.Param("tail", 1.0, GPy.constraints.Logexp())
        self.link_parameter(self.tail)

    def K_of_r(self, r: np.ndarray) -> np.ndarray:
        return self.variance[0] * (1 + r**POWER) ** -self.tail[0]

    def dK_dr(self, r: np.ndarray) -> np.ndarray:
        return -self.variance[0] * self.tail[0] * POWER * r ** (POWER - 1) * (1 + r**POWER) ** (-self.tail[0] - 1)

    def update_gradients_full(self, dL_dK: np.ndarray, X: np.ndarray, X2: None = None) -> None:
        super().update_gradients_full(dL_dK, X, X2)
        self.tail.gradient = -np.sum(dL_dK * self.K(X, X2) * np.log1p(self._scaled_dist(X, X2) ** POWER))


class GPyPeer:
    name = "GPy"

    def __init__(self, kernel: str, X: np.ndarray, y: np.ndarray, device: str = "cpu") -> None:
        d = X.shape[1]
        covariance = {
            "default": lambda: GPy.kern.Matern52(d, ARD=True),
            "composite": lambda: GPy.kern.RBF(d) + GPy.kern.StdPeriodic(d) + GPy.kern.RBF(d),
            "plugin": lambda: _GPyGneiting(d),
        }[kernel]()
        self.model = GPy.models.GPRegression(X, y[:, None], covariance, noise_var=0.1)

    def gradient(self) -> float:
        self.model.optimizer_array = self.model.optimizer_array + 1e-9  # A new point, past its cache.
        return self.model.objective_function()

    def fit(self) -> None:
        self.model.optimize("lbfgsb")

    def predict(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self.model.predict(X)
        return mean[:, 0], np.sqrt(variance[:, 0])


class SklearnPeer:
    name = "scikit-learn"

    def __init__(self, kernel: str, X: np.ndarray, y: np.ndarray, device: str = "cpu") -> None:
        c = sk.ConstantKernel
        covariance = {
            "default": c() * sk.Matern(np.ones(X.shape[1]), nu=2.5),
            "composite": c() * sk.RBF() + c() * sk.ExpSineSquared() + c() * sk.RBF(),
            # Its nearest built-in: the same form, with the power fixed at 2, which is cheaper.
            "plugin": c() * sk.RationalQuadratic(),
        }[kernel]
        self.X, self.y = X, y
        self.model = GaussianProcessRegressor(covariance + sk.WhiteKernel(0.1))

    def gradient(self) -> float:
        if not hasattr(self.model, "kernel_"):
            self.model.set_params(optimizer=None).fit(self.X, self.y)
        return self.model.log_marginal_likelihood(self.model.kernel_.theta, True, clone_kernel=False)[0]

    def fit(self) -> None:
        self.model.fit(self.X, self.y)

    def predict(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.model.predict(X, return_std=True)


PEERS = (GPyTorchPeer, GPyPeer, SklearnPeer)
