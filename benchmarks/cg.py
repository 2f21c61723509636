"""The gpframe-cg plugin: its agreement with the exact solver, whole fits, and its speed beside GPyTorch's CG."""

import argparse
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gpytorch
import numpy as np
import torch
from common import Split, announce, arguments, once, row, uci
from gpframe_cg import CG
from large import alone
from linear_operator import settings, to_linear_operator

import gpframe as gp

# Both libraries are given these, so that only solving is timed. The length scales are what solver="cg" learns from
# kin40k. The noise is raised, which costs no accuracy and spares GPyTorch most of its iterations.
LENGTHS, SIGNAL, NOISE = np.array([5.05, 5.15, 2.99, 3.17, 3.17, 2.40, 2.38, 3.58]), 2.3, 3e-3
# The rank of GPyTorch's preconditioner. Its cost grows with the square, and the iterations fall in proportion.
PEER_RANK = 700
# GPyTorch stops at this relative residual, its default for predictions. Our default is about 20 times as strict.
PEER_TOLERANCE = 0.01


def peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f}"


def agreement(args: argparse.Namespace) -> None:
    row("Data", "Largest error of a mean, in stds", "Least ratio of stds", "Median", "Greatest", "Error in nats")
    for name in ("kin40k", "protein"):
        split = uci(args.data, name, 8000, args.split)
        exact = gp.GPRegressor(gp.Matern(ard=True), solver=gp.Exact(2000), inference="map").fit(split.X, split.y)
        noise_var = exact.hyperparameters_["noise_var"]
        ours = gp.GPRegressor(exact.kernel_, solver="cg", noise_var=noise_var, inference=None, device=args.device)
        ours.fit(split.X, split.y)
        (mean, std), (true, spread) = (m.predict(split.X_test, return_std=True, latent=True) for m in (ours, exact))
        ratios = (f"{ratio:.3f}" for ratio in np.quantile(std / spread, [0, 0.5, 1]))
        nats = ours.log_marginal_likelihood() - exact.log_marginal_likelihood()
        row(name, f"{np.abs((mean - true) / spread).max():.4f}", *ratios, f"{nats:.1f}")


def whole_fit(split: Split, device: str) -> list[str]:
    model = gp.GPRegressor(gp.Matern(ard=True), solver="cg", inference="map", device=device)
    start = time.process_time()
    model.fit(split.X, split.y)
    fitted = time.process_time()
    found = model.predict(split.X_test, return_std=True)
    return [f"{fitted - start:.0f}", f"{time.process_time() - fitted:.0f}", peak(), *split.scores(*found).cells()]


def fits(args: argparse.Namespace, name: str) -> None:
    row("Data", "CPU seconds to fit", "For means and stds", "Peak GiB", "RMSE", "NLPD", "Coverage")
    row(name, *alone(whole_fit, uci(args.data, name, split=args.split), args.device))


def own_means(split: Split, device: str, tolerance: float) -> np.ndarray:
    kernel = gp.Matern(2.5, LENGTHS, SIGNAL)
    model = gp.GPRegressor(kernel, solver=CG(tolerance), mean="zero", noise_var=NOISE, inference=None, device=device)
    return model.fit(split.X, split.y).predict(split.X_test)


def peer_means(split: Split, device: str, tolerance: float) -> np.ndarray:
    """Its quickest route: the whole matrix, built once and in bands. In single precision its CG diverges here."""
    X, y, queries = (torch.tensor(a, device=device) for a in (split.X, split.y, split.X_test))
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=X.shape[1])).to(X)
    kernel.base_kernel.lengthscale, kernel.outputscale = X.new_tensor(LENGTHS), SIGNAL
    with (
        torch.no_grad(),
        settings.max_preconditioner_size(PEER_RANK),
        settings.preconditioner_tolerance(0),
        settings.cg_tolerance(tolerance),
        settings.max_cg_iterations(1000),
    ):
        K = X.new_empty(len(X), len(X))
        for rows, band in zip(X.split(64), K.split(64), strict=True):
            band.copy_(kernel(rows, X).to_dense())
        alpha = to_linear_operator(K).add_jitter(NOISE).solve(y[:, None])[:, 0]
        return torch.cat([kernel(rows, X).to_dense() @ alpha for rows in queries.split(64)]).cpu().numpy()


def timed(means: Callable[..., np.ndarray], split: Split, device: str, tolerance: float) -> tuple:
    means(replace(split, X=split.X[:1000], y=split.y[:1000]), device, tolerance)  # Imports are not timed.
    return *once(partial(means, split, device, tolerance)), peak()


def speed(args: argparse.Namespace) -> None:
    split, first = uci(args.data, "kin40k", split=args.split), None
    row("Library", "Tolerance", "Seconds", "Peak GiB", "RMSE", "RMS difference from gpframe", "Times gpframe's")
    jobs = [("gpframe", own_means, CG.tolerance), ("GPyTorch", peer_means, PEER_TOLERANCE)]
    for name, means, tolerance in jobs:
        seconds, mean, memory = alone(timed, means, split, args.device, tolerance)
        own_seconds, own_mean = first = first or (seconds, mean)
        errors = (f"{np.sqrt(np.mean((mean - y) ** 2)) / split.y.std():.5f}" for y in (split.y_test, own_mean))
        row(name, tolerance, f"{seconds:.0f}", memory, *errors, f"{seconds / own_seconds:.1f}")


if __name__ == "__main__":
    parts = {"agreement": agreement, "speed": speed} | {n: partial(fits, name=n) for n in ("kin40k", "protein")}
    args = arguments(__doc__, list(parts))
    announce(["torch", "gpytorch", "gpframe-cg"])
    for part in args.only:
        parts[part](args)
