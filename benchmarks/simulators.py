"""The default model against SMT's kriging, on SMT's smooth test problems without noise."""

import argparse
import time
import warnings

import numpy as np
from common import announce, row
from scipy import stats
from smt import problems
from smt.surrogate_models import KRG

import gpframe as gp

DEVELOPMENT = {
    "Branin": problems.Branin(),
    "WaterFlow": problems.WaterFlow(),
    "WingWeight": problems.WingWeight(),
    "RobotArm": problems.RobotArm(ndim=4),
    "Rosenbrock": problems.Rosenbrock(ndim=3),
    "TensorProduct": problems.TensorProduct(ndim=3, func="cos"),
    "WeldedBeam": problems.WeldedBeam(),
    "Sphere": problems.Sphere(ndim=4),
}
# No choice in the design was made by looking at these.
HELD_OUT = {
    "TorsionVibration": problems.TorsionVibration(),
    "CantileverBeam": problems.CantileverBeam(ndim=6),
    "WaterFlowLFidelity": problems.WaterFlowLFidelity(),
}


def runs(problem, count, seed):
    X = stats.qmc.scale(stats.qmc.LatinHypercube(len(problem.xlimits), seed=seed).random(count), *problem.xlimits.T)
    return X, problem(X)[:, 0]


def default(X, y, X_test):
    return gp.GPRegressor().fit(X, y).predict(X_test, return_std=True)


def kriging(X, y, X_test):
    model = KRG(print_global=False)
    model.set_training_values(X, y)
    model.train()
    return model.predict_values(X_test)[:, 0], np.sqrt(model.predict_variances(X_test)[:, 0])


def measure(method, problem, rows, seed):
    """The RMSE over y's standard deviation, the CPU seconds to fit and predict, and the coverage."""
    (X, y), (X_test, y_test) = runs(problem, rows, seed), runs(problem, 500, 100 + seed)
    start = time.process_time()
    mean, std = method(X, y, X_test)
    seconds, errors = time.process_time() - start, np.abs(mean - y_test)
    return np.sqrt(np.mean(errors**2)) / y_test.std(), seconds, np.mean(errors < 1.96 * std)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=[*DEVELOPMENT, *HELD_OUT])
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 150])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    announce(["smt"])
    measure(default, DEVELOPMENT["Branin"], 20, 0)  # Imports are not timed.
    row("problem", "rows", "error", "coverage", "KRG's coverage", "error / KRG's", "time / KRG's")
    ratios = {}
    for name in args.problems:
        for rows in args.rows:
            own, peer = (measure(one, (DEVELOPMENT | HELD_OUT)[name], rows, args.seed) for one in (default, kriging))
            ratios[name, rows] = own[0] / peer[0], own[1] / peer[1]
            row(name, rows, f"{own[0]:.2g}", *(f"{value:.3f}" for value in (own[2], peer[2], *ratios[name, rows])))
    for title, chosen in {"all": args.problems, "held out": HELD_OUT}.items():
        if found := [ratio for (name, _), ratio in ratios.items() if name in chosen]:
            for summary, values in {"geometric mean": stats.gmean(found), "worst": np.max(found, 0)}.items():
                row(f"{title}, {summary}", *[""] * 4, *(f"{value:.3f}" for value in values))


if __name__ == "__main__":
    main()
