"""How often 95% intervals hold new observations when there are very few rows.

Each case is a function, a number of columns and a noise level. The exit status is 1 if, under the default inference,
the mean coverage at any size is outside 92 to 98%.
"""

import argparse
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from common import Split, row

import gpframe as gp

SIZES, COLUMNS, TEST_ROWS = (8, 15, 30), (1, 2, 3, 5), 200
NOISES = (0.03, 0.3)  # Standard deviations, as shares of the function's.
KERNELS: dict[str, Callable[[], gp.Kernel | None]] = {
    "default": lambda: None,
    "RBF": gp.RBF,
    "Matern": lambda: gp.Matern(2.5, ard=True),
}


def smooth(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A draw from an RBF process, by random features."""
    frequencies = rng.normal(size=(X.shape[1], 200)) * rng.uniform(2, 8) / X.shape[1] ** 0.5
    return np.cos(X @ frequencies + rng.uniform(0, 2 * np.pi, 200)) @ rng.normal(size=200)


def rough(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A draw from an exponential process, whose frequencies are Cauchy."""
    frequencies = rng.normal(size=(X.shape[1], 500)) / np.abs(rng.normal(size=500)) * 2
    return np.cos(X @ frequencies + rng.uniform(0, 2 * np.pi, 500)) @ rng.normal(size=500)


def step(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (X[:, 0] > rng.uniform(0.3, 0.7)) + 0.3 * X[:, -1]


def wave(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.sin(rng.uniform(4, 12) * X[:, 0] + rng.uniform(0, 2 * np.pi)) + X[:, 1:2].sum(1)


def growth(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.exp(2 * X @ rng.dirichlet(np.ones(X.shape[1])))


def bump(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 1 / (1 + 25 * ((X - rng.uniform(0.3, 0.7, X.shape[1])) ** 2).mean(1))


FUNCTIONS = (smooth, rough, step, wave, growth, bump)


def cases(rows: int, seeds: range) -> Iterator[tuple[str, Split]]:
    for seed, (index, function), columns, noise in itertools.product(seeds, enumerate(FUNCTIONS), COLUMNS, NOISES):
        rng = np.random.default_rng([seed, index, columns, rows, int(100 * noise)])
        X = rng.uniform(size=(rows + TEST_ROWS, columns))
        f = function(X, rng)
        y = f / f.std() + noise * rng.normal(size=len(f))
        yield function.__name__, Split(X[:rows], y[:rows], X[rows:], y[rows:])


def measure(kernel: str, inference: str, data: Split) -> tuple[float, float, float]:
    """The coverage, the interval score of Gneiting and Raftery (2007), and the fit's CPU seconds."""
    start = time.process_time()
    model = gp.GPRegressor(KERNELS[kernel](), inference=inference).fit(data.X, data.y)
    seconds = time.process_time() - start
    low, high = model.predict_interval(data.X_test, 0.95)
    miss = np.maximum(low - data.y_test, 0) + np.maximum(data.y_test - high, 0)
    return np.mean(miss == 0), np.mean(high - low + 2 / 0.05 * miss), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 103), metavar=("FIRST", "STOP"))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["default", "RBF"])
    parser.add_argument("--inference", nargs="+", default=["map", "auto"])
    args, honest = parser.parse_args(), True
    warnings.simplefilter("ignore", gp.GPFrameWarning)
    row("Kernel", "Rows", "Inference", "Coverage", "Worst function", "Interval score", "Milliseconds")
    for kernel, rows, inference in itertools.product(args.kernels, SIZES, args.inference):
        names, splits = zip(*cases(rows, range(*args.seeds)), strict=True)
        coverage, score, seconds = np.array([measure(kernel, inference, data) for data in splits]).T
        least, worst = min((coverage[np.equal(names, name)].mean(), name) for name in set(names))
        cells = f"{coverage.mean():.3f}", f"{least:.3f} ({worst})", f"{score.mean():.2f}"
        row(kernel, rows, inference, *cells, f"{1000 * np.median(seconds):.0f}")
        honest &= inference != "auto" or 0.92 <= coverage.mean() <= 0.98
    sys.exit(int(not honest))
