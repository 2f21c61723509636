"""The state-space solver beside celerite2, and its time and memory on ten million rows."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import celerite2
import numpy as np
from celerite2.terms import Matern32Term
from common import announce, once, race, row
from scipy.optimize import minimize

import gpframe as gp

QUERIES = 1000
# The truth: a length scale in mean gaps between rows, and the noise's standard deviation beside a signal's of 1.
CASES = [(30.0, 0.3), (3.0, 0.1), (300.0, 1.0)]
# A query's variance is the same to 1e-6 without the rows that are more than this many length scales away.
REACH = 5.0
# Queries are taken this many at a time, so that they share the factorisation of the rows around them.
BATCH = 4


def matern(sigma: float, rho: float) -> Matern32Term:
    """celerite2's term is an approximation, whose ``eps`` must follow the length scale. A smaller one loses digits."""
    return Matern32Term(sigma=sigma, rho=rho, eps=0.01 / rho)


def series(n: int, length: float, noise: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    t, queries = (np.sort(rng.uniform(0, n, size)) for size in (n, QUERIES))
    return t, celerite2.GaussianProcess(matern(1.0, length), t=t, yerr=noise).dot_tril(rng.normal(size=n)), queries


def ours(t: np.ndarray, y: np.ndarray) -> gp.GPRegressor:
    return gp.GPRegressor(gp.Matern(1.5), solver="state_space", mean="zero").fit(t[:, None], y)


def ours_predicting(t: np.ndarray, y: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ours(t, y).predict(queries[:, None], return_std=True, latent=True)


def theirs(t: np.ndarray, y: np.ndarray, start: np.ndarray) -> tuple[celerite2.GaussianProcess, np.ndarray]:
    """L-BFGS with finite differences, as in celerite2's tutorial. It is spared any search, and the check of order."""
    process = celerite2.GaussianProcess(matern(1.0, 1.0))

    def loss(logs: np.ndarray) -> float:
        sigma, rho, noise = np.exp(logs)
        process.kernel = matern(sigma, rho)
        process.compute(t, diag=noise**2, check_sorted=False, quiet=True)
        return -process.log_likelihood(y) / len(y)

    logs = minimize(loss, start, method="L-BFGS-B", bounds=[(x - 3, x + 3) for x in start], options={"eps": 1e-6}).x
    loss(logs)
    return process, np.exp(logs)


def theirs_predicting(
    t: np.ndarray, y: np.ndarray, queries: np.ndarray, start: np.ndarray, windows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Its own variances cost O(n) a query. With ``windows``, each is found from the nearby rows alone."""
    process, (_, rho, noise) = theirs(t, y, start)
    if not windows:
        mean, variance = process.predict(y, queries, return_var=True)
        return mean, np.sqrt(variance)
    variances = []
    for some in np.array_split(queries, len(queries) // BATCH):
        rows = slice(*np.searchsorted(t, [some[0] - REACH * rho, some[-1] + REACH * rho]))
        near = celerite2.GaussianProcess(process.kernel, t=t[rows], yerr=noise, check_sorted=False)
        variances.append(near.predict(y[rows], some, return_var=True)[1])
    return process.predict(y, queries), np.sqrt(np.concatenate(variances))


def speed() -> None:
    row("Rows", "Length", "Noise", "gpframe", "celerite2", "with windows", "Fit alone", "Its fit", "Nats ahead", "Error")
    for n in (30_000, 100_000):
        for length, noise in CASES:
            t, y, queries = series(n, length, noise)
            start = np.log([2.0, 2 * length, 2 * noise])  # Within a factor of two of the truth.
            peer = partial(theirs_predicting, t, y, queries, start)
            jobs = [partial(ours_predicting, t, y, queries), partial(peer, True), partial(ours, t, y)]
            own, windowed, own_fit, their_fit = race([*jobs, partial(theirs, t, y, start)])
            plain, expected = once(partial(peer, False))
            ahead = ours(t, y).log_marginal_likelihood() - theirs(t, y, start)[0].log_likelihood(y)
            error = np.abs(np.subtract(jobs[0](), expected) / expected[1]).max()
            times = (f"{seconds:.3f} s" for seconds in (own, plain, windowed, own_fit, their_fit))
            row(f"{n:,}", length, noise, *times, f"{ahead:.2f}", f"{error:.3f} std")


def _large(n: int) -> tuple[float, float, float]:
    """On shuffled rows, in a process of its own. The peak includes the interpreter and the data."""
    t, y, queries = series(n, *CASES[0])
    order = np.random.default_rng(1).permutation(n)
    t, y = t[order], y[order]
    del order
    fitting, model = once(partial(ours, t, y))
    predicting, _ = once(lambda: model.predict(queries[:, None], return_std=True))
    return fitting, predicting, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory() -> None:
    row("Rows", "Fit", "Predict", "Peak memory")
    for n in (1_000_000, 10_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            fitting, predicting, peak = pool.submit(_large, n).result()
        row(f"{n:,}", f"{fitting:.1f} s", f"{predicting:.1f} s", f"{peak:.2f} GiB")


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    announce(["torch", "celerite2"])
    for name in parser.parse_args().only:
        parts[name]()
