"""Fits with observed gradients, against fits without them, SMT's GEKPLS and GPyTorch's RBFKernelGrad."""

import argparse
import contextlib
import functools
import io
import warnings

import gpytorch
import numpy as np
import torch
from common import announce, once, row
from scipy import optimize
from simulators import DEVELOPMENT, HELD_OUT, runs
from smt.surrogate_models import GEKPLS

import gpframe as gp

PROBLEMS = DEVELOPMENT | HELD_OUT
# SMT's name for the borehole function.
BOREHOLE = "WaterFlow"
RUNS = 40
PEER_STEPS = {"25 steps": 25, "100 steps": 100, "converged": 2000}


def gradient(problem, X):
    return np.column_stack([problem(X, kx=k)[:, 0] for k in range(X.shape[1])])


def with_gradients(X, y, G, X_test):
    return gp.GPRegressor().fit(X, y, dy=G).predict(X_test, return_std=True)


def without_gradients(X, y, G, X_test):
    return gp.GPRegressor().fit(X, y).predict(X_test, return_std=True)


def gekpls(X, y, G, X_test):
    limits = np.column_stack([X.min(0), X.max(0)])
    model = GEKPLS(theta0=[1e-2] * 2, n_comp=2, xlimits=limits, extra_points=2, print_global=False)
    model.set_training_values(X, y)
    for k in range(X.shape[1]):
        model.set_training_derivatives(X, G[:, k], k)
    with contextlib.redirect_stdout(io.StringIO()):
        model.train()
    return model.predict_values(X_test)[:, 0], np.sqrt(model.predict_variances(X_test)[:, 0])


class PeerModel(gpytorch.models.ExactGP):
    def __init__(self, X, Y):
        floor = gpytorch.constraints.GreaterThan(1e-8)
        noise = gpytorch.likelihoods.MultitaskGaussianLikelihood(
            Y.shape[1], noise_constraint=floor, has_global_noise=False
        )
        super().__init__(X, Y, noise)
        self.mean = gpytorch.means.ConstantMeanGrad()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernelGrad(ard_num_dims=X.shape[1]))

    def forward(self, X):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(X), self.kernel(X))


def rbf_kernel_grad(X, y, G, X_test, steps):
    """On standardised data in float64, with Cholesky factors, a low noise floor and L-BFGS-B as BoTorch runs it."""
    centre, spread = X.mean(0), X.std(0)
    Z, Z_test = (torch.tensor((A - centre) / spread) for A in (X, X_test))
    Y = torch.tensor(np.column_stack([y - y.mean(), G * spread]) / y.std())
    model = PeerModel(Z, Y).double()
    model.kernel.base_kernel.lengthscale = X.shape[1] ** 0.5
    evidence, parameters = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), [*model.parameters()]

    def loss(x):
        torch.nn.utils.vector_to_parameters(torch.tensor(x), parameters)
        value = -evidence(model(Z), Y)
        return value.item(), torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters)]).numpy()

    with gpytorch.settings.fast_computations(False, False, False):
        start = torch.nn.utils.parameters_to_vector(parameters).detach().numpy()
        best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": steps})
        torch.nn.utils.vector_to_parameters(torch.tensor(best.x), parameters)
        with torch.no_grad():
            found = [model.eval()(some) for some in Z_test.split(25)]
            mean, variance = (
                torch.cat([getattr(one, name)[:, 0] for one in found]).numpy() for name in ("mean", "variance")
            )
    return y.mean() + y.std() * mean, y.std() * variance**0.5


def measure(method, problem, rows, seed):
    """The RMSE over y's standard deviation, the seconds to fit and predict, and the coverage."""
    (X, y), (X_test, y_test) = runs(problem, rows, seed), runs(problem, 500, 100 + seed)
    G = gradient(problem, X)
    seconds, (mean, std) = once(lambda: method(X, y, G, X_test))
    errors = np.abs(mean - y_test)
    return np.sqrt(np.mean(errors**2)) / y_test.std(), seconds, np.mean(errors < 1.96 * std)


def borehole(seeds):
    methods = {"gpframe": with_gradients, "gpframe, without dy": without_gradients, "GEKPLS": gekpls}
    methods |= {f"RBFKernelGrad, {text}": functools.partial(rbf_kernel_grad, steps=n) for text, n in PEER_STEPS.items()}
    for method in (with_gradients, functools.partial(rbf_kernel_grad, steps=1)):
        measure(method, PROBLEMS[BOREHOLE], 8, 0)  # Imports are not timed.
    found = np.array([[measure(one, PROBLEMS[BOREHOLE], RUNS, seed) for one in methods.values()] for seed in seeds])
    medians = np.median(found, 0)
    row("borehole", "error", "worst error", "coverage", "seconds", "time / gpframe's")
    for name, (error, seconds, coverage), worst in zip(methods, medians, found[..., 0].max(0), strict=True):
        row(name, f"{error:.2g}", f"{worst:.2g}", f"{coverage:.2f}", f"{seconds:.2f}", f"{seconds / medians[0, 1]:.1f}")


def simulators(seeds):
    row("problem", "columns", "error without dy", "error", "cut", "coverage")
    for name, problem in PROBLEMS.items():
        without, own = (
            np.median([measure(method, problem, RUNS, seed) for seed in seeds], 0)
            for method in (without_gradients, with_gradients)
        )
        cut = without[0] / own[0]
        row(name, len(problem.xlimits), f"{without[0]:.2g}", f"{own[0]:.2g}", f"{cut:.1f}", f"{own[2]:.2f}")


def main():
    parts = {"borehole": borehole, "simulators": simulators}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=5, help="how many designs the medians are over")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    announce(["smt", "gpytorch"])
    for name in args.only:
        parts[name](range(args.seeds))


if __name__ == "__main__":
    main()
