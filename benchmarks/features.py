"""Random features beside xGPR: tuning, fitting and predicting on tables, and how their cost grows."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import generated
import numpy as np
from common import Split, announce, arguments, once, race, row, summarize, uci
from large import Prediction, public_table

import gpframe as gp

FEATURES = 2048
SETTINGS = {"RBF": {}, "Matern": {"matern_nu": 2.5}}


def with_test_rows(X: np.ndarray, y: np.ndarray) -> Split:
    tested = len(y) // 10
    return Split(X[tested:], y[tested:], X[:tested], y[:tested])


def repeated(rows: int = 48_000, columns: int = 20) -> Split:
    """Skewed counts and amounts that describe 900 items, some common and most rare. Half the rows are exact repeats."""
    rng, odds = np.random.default_rng(4), np.arange(3, 903) ** -0.9
    z = rng.normal(size=(len(odds), 4))[rng.choice(len(odds), rows, p=odds / odds.sum())]
    z = z + 0.08 * rng.normal(size=z.shape) * (rng.random((rows, 1)) < 0.5)
    X = np.exp(z @ rng.normal(size=(4, columns)) * rng.uniform(0.2, 0.7, columns))
    X[:, ::3] = np.round(3 * X[:, ::3])
    return with_test_rows(X, np.exp(z[:, 0] / 2) + np.sin(z[:, 1] * z[:, 2]) + z[:, 3] + 0.1 * rng.normal(size=rows))


def collinear(rows: int = 16_500, columns: int = 18) -> Split:
    """Eight factors make the columns, but for two rare flags. y also depends on a small difference between columns."""
    rng = np.random.default_rng(3)
    z = rng.normal(size=(rows, 8))
    X = z @ rng.normal(size=(8, columns)) + (own := 0.03 * rng.normal(size=(rows, columns)))
    X[:, -2:] = rng.random((rows, 2)) < 0.003
    return with_test_rows(X, np.abs(z[:, 0]) + 0.3 * z[:, 1] * z[:, 2] + 12 * own[:, 0] + 0.3 * rng.normal(size=rows))


# The last four had no part in choosing the solver's constants.
TABLES: dict[str, Callable[[], Split]] = {
    "hotel_rates": partial(public_table, "modeldata", "hotel_rates", "avg_price_per_room"),
    "baseball": partial(public_table, "plyr", "baseball", "rbi"),
    "countymurders": partial(public_table, "wooldridge", "countymurders", "lpopul", "countyid"),
    "repeated": repeated,
    "collinear": collinear,
    "smooth": partial(generated.table, "smooth", 12_000, 20, 1200, seed=11),
    "rwm5yr": partial(public_table, "COUNT", "rwm5yr", "hhninc", "id"),
    "abortion": partial(public_table, "causaldata", "abortion", "lnr", "id"),
    "labsup": partial(public_table, "wooldridge", "labsup", "labinc"),
    "rough": partial(generated.table, "rough", 27_000, 26, 2700, seed=12),
}


def front(library: Any, features: int, kernel: str, device: str, variance_features: int = 512) -> Any:
    options = {} if library is gp else {"variance_rffs": variance_features}
    return library.xGPRegression(
        features, kernel_choice=kernel, kernel_settings=SETTINGS[kernel], device=device, verbose=False, **options
    )


def xgpr_style(library: Any, kernel: str, device: str, split: Split) -> Prediction:
    """xGPR's quickest route is its crude tuning on half the features, and then a direct solve."""
    dataset = library.build_regression_dataset(split.X, split.y)
    model = front(library, FEATURES if library is gp else FEATURES // 2, kernel, device)
    model.tune_hyperparams_crude(dataset)
    if library is not gp:
        model.num_rffs = FEATURES
    model.fit(dataset, mode="exact")
    mean, variance = model.predict(split.X_test, get_var=True)
    return mean, np.sqrt(variance)


def regressor(kernel: str, device: str, split: Split, features: int = FEATURES) -> Prediction:
    model = gp.GPRegressor(kernel, solver=gp.Features(features), device=device)
    return model.fit(split.X, split.y).predict(split.X_test, return_std=True)


def tables(args: argparse.Namespace, kernel: str, makers: dict[str, Callable[[], Split]]) -> None:
    import xGPR

    ours = {"xGPRegression": partial(xgpr_style, gp), "GPRegressor": regressor}
    row(kernel, "Rows and columns", "Model", "Seconds", "RMSE", "NLPD", "Coverage")
    regressor(kernel, args.device, generated.table("smooth", 300, 5))
    results: dict[str, list[tuple[float, float]]] = {}
    for name, make in makers.items():
        split = make().standardized()
        for model, job in {"xGPR": partial(xgpr_style, xGPR), **ours}.items():
            seconds, found = once(partial(job, kernel, args.device, split))
            results.setdefault(model, []).append((seconds, (scores := split.scores(*found)).rmse))
            row(name, split.X.shape, model, f"{seconds:.1f}", *scores.cells())
    for model in ours:
        times, errors = (np.array(results[model]) / results["xGPR"]).T
        summarize(f"{model}'s speed over xGPR's", list(1 / times), min)
        summarize(f"{model}'s RMSE over xGPR's", list(errors), max)


def published(args: argparse.Namespace) -> None:
    tables(args, "RBF", {name: partial(uci, args.data, name, split=args.split) for name in ("kin40k", "protein")})


def predict(args: argparse.Namespace) -> None:
    """Our speed over xGPR's, with its default rank for the variance and with a useful one. The cost of xGPR's
    predictions does not depend on the training rows, so it gets few."""
    import xGPR

    split = TABLES["hotel_rates"]().standardized()
    row("Features", "Queries", "gpframe's µs a row", "With variance", "Mean", "Variance, rank 16", "Rank 512")
    for features in (1024, 2048, 8192):
        models = []
        for library, rank, rows in [(gp, 0, None), (xGPR, 16, 600), (xGPR, 512, 600)]:
            dataset = library.build_regression_dataset(split.X[:rows], split.y[:rows])
            models.append(model := front(library, features, "RBF", args.device, rank))
            model.set_hyperparams(np.array([-1.2, -1.5]), dataset)
            model.fit(dataset, mode="exact")
        for count in (1, 100, 3000, 100_000)[: 4 if features == FEATURES else 3]:
            queries = np.resize(split.X_test, (max(count, 3000), split.X.shape[1]))
            batches = itertools.cycle(np.split(queries, len(queries) // count))
            jobs = [partial(on_next, model.predict, batches) for model in models[:2]]
            jobs += [partial(on_next, partial(model.predict, get_var=True), batches) for model in models]
            mean, peer, variance, *peers = race(jobs, rounds=1, seconds=0.2)
            ratios = [peer / mean, *(seconds / variance for seconds in peers)]
            row(features, count, *(f"{1e6 * t / count:.1f}" for t in (mean, variance)), *(f"{r:.2f}" for r in ratios))


def on_next(job: Callable[[np.ndarray], object], batches: Any) -> object:
    return job(next(batches))


def growth(args: argparse.Namespace) -> None:
    """More rows should never be much quicker, and ten times the columns should cost at most about ten times as much."""

    def seconds(rows: int, columns: int, features: int) -> float:
        return once(partial(regressor, "RBF", args.device, generated.table("smooth", rows, columns), features))[0]

    seconds(300, 5, FEATURES)
    sizes, widths = (500, 1000, 1400, 2000, 3000, 4000, 4100, 8000, 9000, 16_000, 64_000), (2, 20, 200, 2000)
    row("Features", *(f"{rows:,} rows" for rows in sizes), "Worst ratio to more rows")
    for features in (256, 1024, FEATURES):
        times = [seconds(rows, 20, features) for rows in sizes]
        row(features, *(f"{t:.2f}" for t in times), f"{max(a / b for a, b in itertools.combinations(times, 2)):.2f}")
    row("Features", *(f"{columns:,} columns" for columns in widths), "Worst ratio to a tenth of the columns")
    times = [seconds(10_000, columns, FEATURES) for columns in widths]
    row(FEATURES, *(f"{t:.2f}" for t in times), f"{max(b / a for a, b in itertools.pairwise(times)):.2f}")


if __name__ == "__main__":
    parts: dict[str, Callable[[argparse.Namespace], None]] = {
        "rbf": partial(tables, kernel="RBF", makers=TABLES),
        "matern": partial(tables, kernel="Matern", makers=TABLES),
        "uci": published,
        "predict": predict,
        "growth": growth,
    }
    args = arguments(__doc__, list(parts))
    announce(["torch", "xgpr"])
    for part in args.only:
        parts[part](args)
