"""Each mode's share of a posterior with two modes, by Laplace, SVI and NUTS, beside quadrature.

A slow wave carries a fast ripple. A short length scale explains the ripple, and a long one takes it for noise.
The exit status is 1 if NUTS misses a share by more than 0.1.
"""

import argparse
import itertools
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
from common import row
from scipy import signal

import gpframe as gp

# The mean and standard deviation of each hyperparameter's log, under its normal prior.
PRIORS = {"length_scale": (0.5, 1.5), "signal_var": (-0.5, 2.0), "noise_var": (-3.5, 2.5)}
# A problem counts as having two modes if the lighter has at least this share.
LEAST_SHARE = 0.1
# The largest error in a share that NUTS is allowed.
TOLERANCE = 0.1
METHODS = ("laplace", "svi", "nuts")
PROFILES = {
    "RBF": lambda r: np.exp(-0.5 * r**2),
    "Matern": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


@dataclass(frozen=True)
class Problem:
    """``share`` is the posterior probability of a length scale under ``valley``, where its density is lowest."""

    seed: int
    kernel: str
    x: np.ndarray
    y: np.ndarray
    valley: float
    share: float


def length_scale_posterior(kernel: str, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A grid of length scales, and each one's posterior probability. The mean function is zero."""
    logs = np.linspace(-3, 5, 161), np.linspace(-7, 6, 53)[:, None], np.linspace(-9, 1, 81)
    length_prior, signal_prior, noise_prior = (
        -0.5 * ((axis - mean) / std) ** 2 for axis, (mean, std) in zip(logs, PRIORS.values(), strict=True)
    )
    log_masses = []
    for length in np.exp(logs[0]):
        eigenvalues, vectors = np.linalg.eigh(PROFILES[kernel](np.abs(x[:, None] - x) / length))
        variances = np.exp(logs[1])[..., None] * eigenvalues.clip(0) + np.exp(logs[2])[:, None]
        log_likelihood = -0.5 * ((y @ vectors) ** 2 / variances + np.log(variances)).sum(-1)
        log_masses.append(np.logaddexp.reduce(log_likelihood + signal_prior + noise_prior, axis=None))
    log_masses += length_prior
    return np.exp(logs[0]), np.exp(log_masses - np.logaddexp.reduce(log_masses))


def problem(seed: int) -> Problem | None:
    """Random data, or None if their posterior does not have two modes."""
    rng = np.random.default_rng(seed)
    kernel, x = list(PROFILES)[seed % 2], np.sort(rng.uniform(0, 10, rng.integers(20, 70)))
    ripple = rng.uniform(0.2, 0.5) * np.sin(rng.uniform(3.5, 7) * x)
    y = np.sin(x / 2) + ripple + rng.uniform(0.1, 0.3) * rng.normal(size=len(x))
    lengths, masses = length_scale_posterior(kernel, x, y)
    for valley in signal.find_peaks(-np.log(masses + 1e-300), prominence=1)[0]:
        if LEAST_SHARE < (share := masses[:valley].sum() + masses[valley] / 2) < 1 - LEAST_SHARE:
            return Problem(seed, kernel, x, y, lengths[valley], share)
    return None


def fitted_share(case: Problem, method: str) -> float:
    priors = {f"log_{name}": dist.Normal(*moments) for name, moments in PRIORS.items()}
    kernel = getattr(gp, case.kernel)()
    model = gp.GPRegressor(kernel, inference=method, priors=priors, mean="zero", random_state=case.seed)
    return float(np.mean(model.fit(case.x[:, None], case.y).samples_["length_scale"] < case.valley))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=20)
    warnings.simplefilter("ignore", gp.GPFrameWarning)
    row("Seed", "Kernel", "Rows", "Quadrature", *METHODS)
    errors = []
    for case in itertools.islice(filter(None, map(problem, itertools.count())), parser.parse_args().problems):
        shares = [fitted_share(case, method) for method in METHODS]
        errors.append(np.abs(np.subtract(shares, case.share)))
        row(case.seed, case.kernel, len(case.y), *(f"{share:.2f}" for share in (case.share, *shares)))
    worst = dict(zip(METHODS, np.max(errors, 0), strict=True))
    print("Largest error: " + ", ".join(f"{method} {error:.3f}" for method, error in worst.items()))
    sys.exit(int(worst["nuts"] > TOLERANCE))
