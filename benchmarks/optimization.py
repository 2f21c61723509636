"""Bayesian optimisation with gpframe's model and with BoTorch's SingleTaskGP, from the same first points.

Each step fits the model, and takes the point that maximises the log of the expected improvement. The exit status is 1
if the first of gpframe's models has the higher median regret on a function, or spends over a third of the time fitting.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann, SyntheticTestFunction
from botorch.utils.sampling import draw_sobol_samples
from common import announce, row
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

import gpframe as gp

#: Each function, how many Sobol points come first, and how many are evaluated in all.
PROBLEMS = {"Branin": (Branin(negate=True), 6, 30), "Hartmann-6": (Hartmann(6, negate=True), 14, 60)}
ESTIMATORS = {
    "default": gp.GPRegressor,
    "warm": lambda: gp.GPRegressor(warm_start=True),
    "Matern": lambda: gp.GPRegressor(gp.Matern(ard=True)),
}
ACQUISITIONS = {
    "LogEI": lambda model, X, y: LogExpectedImprovement(model, y.max()),
    "qLogNEI": lambda model, X, y: qLogNoisyExpectedImprovement(model, X),
}
PEER = "SingleTaskGP"


def fitter(name: str, bounds: Tensor) -> Callable[[Tensor, Tensor], Model]:
    def peer(X: Tensor, y: Tensor) -> Model:
        model = SingleTaskGP(X, y[:, None], input_transform=Normalize(X.shape[1], bounds=bounds))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return model

    estimator = None if name == PEER else ESTIMATORS[name]()
    return peer if estimator is None else lambda X, y: estimator.fit(X, y).to_botorch()


def run(name: str, acquisition: str, function: SyntheticTestFunction, first: int, total: int, seed: int) -> list[float]:
    """The regret, and the CPU seconds spent on fitting and on choosing points."""
    torch.manual_seed(seed)
    bounds, fitting, choosing = function.bounds.double(), 0.0, 0.0
    fit, X = fitter(name, bounds), draw_sobol_samples(bounds, first, 1, seed=seed)[:, 0]
    y = function(X)
    while len(X) < total:
        start = time.process_time()
        model = fit(X, y)
        fitted = time.process_time()
        point, _ = optimize_acqf(ACQUISITIONS[acquisition](model, X, y), bounds, q=1, num_restarts=8, raw_samples=256)
        fitting, choosing = fitting + fitted - start, choosing + time.process_time() - fitted
        X, y = torch.cat([X, point]), torch.cat([y, function(point)])
    return [function.optimal_value - float(function.evaluate_true(X).neg().max()), fitting, choosing]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 10), metavar=("FIRST", "STOP"))
    parser.add_argument("--models", nargs="+", choices=ESTIMATORS, default=["default", "warm"])
    parser.add_argument("--acquisition", choices=ACQUISITIONS, default="LogEI")
    args, met = parser.parse_args(), True
    warnings.simplefilter("ignore")
    announce(["torch", "botorch"])
    row("Function", "Model", "Median regret", "Quartiles", "Fitting, s", "Share of the peer's", "Choosing, s")
    for title, (function, first, total) in PROBLEMS.items():
        names = [PEER, *args.models]
        for name in names:  # The first fit pays for imports.
            run(name, args.acquisition, function, first, first + 1, 0)
        runs = [[run(n, args.acquisition, function, first, total, seed) for n in names] for seed in range(*args.seeds)]
        regrets, fitting, choosing = np.array(runs).T
        shares = fitting.sum(1) / fitting[0].sum()
        for name, regret, own, share, other in zip(names, regrets, fitting, shares, choosing, strict=True):
            low, middle, high = np.quantile(regret, [0.25, 0.5, 0.75])
            times = f"{own.mean():.2f}", f"{share:.2f}", f"{other.mean():.2f}"
            row(title, name, f"{middle:.2g}", f"{low:.2g} to {high:.2g}", *times)
        met &= np.median(regrets[1]) <= np.median(regrets[0]) and shares[1] <= 1 / 3
    sys.exit(int(not met))
