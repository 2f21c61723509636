"""Simulation-based calibration of NUTS (Talts and others, 2018).

Hyperparameters are drawn from the prior and data from the model. If the sampler is right, the rank of
the true value among the posterior draws is uniform. The exit status is 1 if that is rejected.
"""

import argparse
import sys
import warnings

import numpy as np
import pyro.distributions as dist
from scipy import stats

import gpframe as gp

PRIORS = {
    "length_scale": (3.0, 3.0),
    "signal_var": (2.0, 2.0),
    "noise_var": (2.0, 20.0),
}  # Gamma shapes and rates.
ROWS, KEPT, THINNING, BINS = 15, 19, 3, 10


def ranks(seed: int) -> list[int]:
    rng = np.random.default_rng(seed)
    truth = {name: rng.gamma(shape, 1 / rate) for name, (shape, rate) in PRIORS.items()}
    x = rng.uniform(-3, 3, ROWS)
    K = truth["signal_var"] * np.exp(-0.5 * ((x[:, None] - x) / truth["length_scale"]) ** 2)
    y = np.linalg.cholesky(K + truth["noise_var"] * np.eye(ROWS)) @ rng.normal(size=ROWS)
    model = gp.GPRegressor(
        gp.RBF(),
        inference=gp.NUTS(draws=KEPT * THINNING, warmup=30, chains=1),
        priors={name: dist.Gamma(*shape_and_rate) for name, shape_and_rate in PRIORS.items()},
        mean="zero",
        random_state=seed,
    ).fit(x[:, None], y)
    return [int((model.samples_[name][0, ::THINNING] < truth[name]).sum()) for name in PRIORS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    warnings.simplefilter("ignore", gp.GPFrameWarning)  # Chains this short are bound to be called short.
    found = np.array([ranks(seed) for seed in range(parser.parse_args().runs)])
    chances = []
    for name, column in zip(PRIORS, found.T, strict=True):
        counts = np.bincount(column * BINS // (KEPT + 1), minlength=BINS)
        chances.append(stats.chisquare(counts).pvalue)
        print(f"{name}: ranks {counts}, p = {chances[-1]:.2f}")
    sys.exit(int(min(chances) < 0.01))
