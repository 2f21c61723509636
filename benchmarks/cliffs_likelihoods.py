"""What intervals cost beside predictions, many classes beside two, and Marginal's gradient beside Pyro's own GP."""

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.contrib.gp as pyro_gp
import pyro.distributions as dist
import torch
from common import announce, once, race, row

import gpframe as gp

QUERY_ROWS = (1, 100, 3000, 100_000)
METHODS = {"map": "map", "auto": "auto", "draws": gp.LaplaceApproximation(64)}


class Gamma(gp.Likelihood):
    concentration = gp.Hyper(2.0)

    def distribution(self, f: torch.Tensor) -> dist.Distribution:
        return dist.Gamma(self.concentration, self.concentration / f.exp())


class Beta(gp.Likelihood):
    """torch has no distribution function for this one, nor for the next."""

    precision = gp.Hyper(10.0)

    def distribution(self, f: torch.Tensor) -> dist.Distribution:
        return dist.Beta(self.precision * f.sigmoid(), self.precision * (-f).sigmoid())


class Polya(gp.Likelihood):
    size = gp.Hyper(5.0)

    def distribution(self, f: torch.Tensor) -> dist.Distribution:
        return dist.NegativeBinomial(self.size, logits=f - self.size.log())


def observations(f: np.ndarray, rng: np.random.Generator) -> dict[str, tuple[object, np.ndarray]]:
    rate, spread, share = np.exp(f), rng.gamma(5, 1 / 5, len(f)), 1 / (1 + np.exp(-f))
    return {
        "Poisson, small": ("poisson", rng.poisson(2 * rate)),
        "Poisson, large": ("poisson", rng.poisson(1e4 * rate)),
        "negative binomial, small": ("negative_binomial", rng.poisson(2 * rate * spread)),
        "negative binomial, large": ("negative_binomial", rng.poisson(1e4 * rate * spread)),
        "Student's t": ("student_t", f + 0.1 * rng.standard_t(3, len(f))),
        "flexible": (gp.Flexible("log", heavy_tails=True), np.exp(f + 0.1 * rng.standard_t(3, len(f)))),
        "gamma plugin": (Gamma(), rate * spread),
        "beta plugin": (Beta(), rng.beta(20 * share, 20 * (1 - share))),
        "count plugin, small": (Polya(), rng.poisson(2 * rate * spread)),
        "count plugin, large": (Polya(), rng.poisson(1e4 * rate * spread)),
    }


def least_time(job: Callable[[], object], seconds: float = 0.05) -> float:
    """The best of as many runs as fit in this time, or of one."""
    taken: list[float] = []
    while sum(taken) < seconds:
        start = time.process_time()
        job()
        taken.append(time.process_time() - start)
    return min(taken)


def intervals(args: argparse.Namespace) -> None:
    """The time of a 95% interval over that of a mean with its std. A fifth of the query rows lie outside the data."""
    rng = np.random.default_rng(args.seed)
    X, queries = rng.uniform(-2, 2, (args.rows, 2)), rng.uniform(-2.25, 2.25, (max(QUERY_ROWS), 2))
    cases = observations(np.sin(2 * X[:, 0]) + 0.5 * X[:, 1], rng)
    row("Likelihood", "Inference", "Members", *(f"{count:,} rows" for count in QUERY_ROWS))
    for (name, (likelihood, y)), method in itertools.product(cases.items(), args.methods):
        if args.match not in name:
            continue
        model = gp.GPRegressor(gp.Matern(ard=True), likelihood=likelihood, inference=METHODS[method]).fit(X, y)
        members, cells = len(model._fit.ensemble), []
        for count in QUERY_ROWS:
            if count * members > args.most:
                break
            rows = queries[:count]
            ours, plain = (
                least_time(partial(model.predict_interval, rows)),
                least_time(partial(model.predict, rows, True)),
            )
            cells.append(f"{ours / plain:.1f} ({1e3 * ours:.3g} ms)")
        row(name, method, members, *cells)


def clusters(count: int, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """200 overlapping clusters in 8 columns, shared out among the classes, so that X is the same for any number."""
    rng = np.random.default_rng(seed)
    cluster = rng.permutation(rows) % 200
    return rng.normal(size=(200, 8))[cluster] + 0.45 * rng.normal(size=(rows, 8)), cluster % count


def classes(args: argparse.Namespace) -> None:
    """2,000 rows to train on and 1,000 to test."""
    row("Classes", "Fit, s", "Over two", "Probabilities, s", "Save and load, s", "File, MB", "Log loss", "Accuracy")
    gp.GPClassifier().fit(*clusters(3, 30, 0))
    seconds = []
    for count in args.classes:
        X, y = clusters(count, 3000, args.seed)
        taken, model = once(partial(gp.GPClassifier().fit, X[:2000], y[:2000]))
        predicting, found = once(partial(model.predict_proba, X[2000:]))
        seconds.append(taken)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.gpf"
            storing = once(partial(model.save, path))[0] + once(partial(gp.load, path))[0]
            cells = [taken, taken / seconds[0], predicting, storing, path.stat().st_size / 1e6]
        loss, accuracy = -np.log(found[np.arange(1000), y[2000:]]).mean(), np.mean(found.argmax(1) == y[2000:])
        row(count, *(f"{cell:.2f}" for cell in cells), f"{loss:.3f}", f"{accuracy:.3f}")


def marginal(args: argparse.Namespace) -> None:
    """The log density of 200 rows and its gradient in a Matérn 5/2 kernel's hyperparameters and the noise."""
    row("Columns", "Marginal, ms", "pyro.contrib.gp, ms", "Ratio")
    for columns in (1, 5):
        X = torch.from_numpy(np.random.default_rng(args.seed).normal(size=(200, columns)))
        y, logs = X.sum(1).sin(), torch.zeros(columns + 2, dtype=X.dtype, requires_grad=True)
        peer = pyro_gp.models.GPRegression(X, y, pyro_gp.kernels.Matern52(columns, lengthscale=X.new_ones(columns)))

        def script(X: torch.Tensor = X, y: torch.Tensor = y, logs: torch.Tensor = logs) -> None:
            values = logs.exp()
            pyro.sample("y", gp.Marginal(gp.Matern(length_scale=values[2:], signal_var=values[0]), X, values[1]), obs=y)

        def gradient(model: Callable[[], object]) -> None:
            pyro.poutine.trace(model).get_trace().log_prob_sum().backward()

        ours, theirs = race([partial(gradient, script), partial(gradient, peer.double().model)])
        row(columns, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    parts = {"intervals": intervals, "classes": classes, "marginal": marginal}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--match", default="", help="time only the likelihoods with this in their names")
    parser.add_argument("--rows", type=int, default=100, help="how many rows the intervals' models are fitted to")
    parser.add_argument("--most", type=int, default=200_000, help="the most query rows times members to time")
    parser.add_argument("--classes", type=int, nargs="+", default=[2, 200])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    announce(["torch", "pyro-ppl"])
    for part in args.only:
        parts[part](args)
