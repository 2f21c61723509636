"""Look for cliffs: time many kinds of table and model, and print the worst against their neighbours and their peers.

Each option lists the values of one factor. By default one factor varies at a time, while the others keep their first
values. --grid runs every combination, which for all the values would take days.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import generated
import large
import numpy as np
from common import Split, announce, once, row

import gpframe as gp

KERNELS = {
    "single": "Matern(ard=True)",
    "sum": "Matern(ard=True) + Matern(0.5, ard=True)",
    "product": "Matern(ard=True) * RBF",
    "plugin": "Gneiting",  # From plugins/gpframe-gneiting, which must be installed.
    "chosen": None,
}
FACTORS: dict[str, list[Any]] = {
    "data": [*generated.KINDS, "missing", "series"],
    "rows": [1000, 50, 200, 2000, 3000, 4000, 6000, 10_000, 12_000, 30_000, 100_000, 1_000_000],
    "columns": [5, 1, 2, 20, 200, 2000, 20_000],
    "kernel": [*KERNELS],
    "likelihood": ["gaussian", "student_t", "poisson", "classes"],
    "job": ["fit", "predict", "interval", "loo", "load"],
    "front": ["python", "command"],
}
# The most that a cell may cost, as a multiple of: itself with more rows, itself with one kernel in place of a sum, and
# itself with fewer columns, for each time as many columns.
_FEWER_ROWS, _SUM, _COLUMNS = 1.5, 4.0, 1.2
# A larger table than this is left out, since it would take most of a small machine's memory.
_MOST_NUMBERS = 2e7
# Up to this many rows the peers are exact. Beyond it they are SGPR and Vecchia's approximation.
_EXACT_PEER_ROWS = 2000
# The exact peers' names for the kernels that they have.
_PEER_KERNELS = {"single": "default", "plugin": "plugin"}
# A job that is quicker than this many seconds is run again, and the better time counts.
_NOISY = 1.0


@dataclass(frozen=True)
class Cell:
    data: str
    rows: int
    columns: int
    kernel: str
    likelihood: str
    job: str
    front: str

    def __str__(self) -> str:
        return " ".join(map(str, astuple(self)))

    def exists(self) -> bool:
        if self.data == "missing" and self.columns == 1:
            return False
        if self.front == "command":
            return self.job in ("fit", "predict") and self.likelihood != "classes"
        return self.likelihood != "classes" or self.job in ("fit", "predict", "load")

    def split(self) -> Split:
        make = {"missing": generated.with_gaps, "series": generated.series}.get(self.data)
        found = make(self.rows, self.columns) if make else generated.table(self.data, self.rows, self.columns)
        rng = np.random.default_rng(0)
        draw = {
            "gaussian": lambda f: f,
            "student_t": lambda f: f + 0.1 * rng.standard_t(3, len(f)),
            "poisson": lambda f: rng.poisson(np.exp(1 + f / 2)).astype(float),
            "classes": lambda f: (rng.logistic(size=len(f)) < 3 * f).astype(float),
        }[self.likelihood]
        return replace(found, y=draw(found.y), y_test=draw(found.y_test))


def cells(values: dict[str, list[Any]], grid: bool) -> list[Cell]:
    centre = Cell(**{name: own[0] for name, own in values.items()})
    lines = (replace(centre, **{name: value}) for name, own in values.items() for value in own)
    found = itertools.starmap(Cell, itertools.product(*values.values())) if grid else lines
    return [cell for cell in dict.fromkeys(found) if cell.rows * cell.columns <= _MOST_NUMBERS and cell.exists()]


def timed(job: Callable[[], Any]) -> float:
    seconds, _ = once(job)
    return min(seconds, once(job)[0]) if seconds < _NOISY else seconds


def _command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "gpframe", *map(str, words)], check=True, capture_output=True)


def _uncertain(model: Any, X: np.ndarray) -> object:
    return model.predict_proba(X) if isinstance(model, gp.GPClassifier) else model.predict(X, return_std=True)


def ours(cell: Cell, split: Split, folder: Path) -> tuple[float, Any]:
    """The job's seconds, and the fitted model."""
    kernel, file = KERNELS[cell.kernel], folder / "model.gpf"
    if cell.front == "command":
        names = [f"x{index}" for index in range(split.X.shape[1])]
        write = partial(np.savetxt, delimiter=",", comments="")
        write(folder / "train.csv", np.column_stack([split.X, split.y]), header=",".join([*names, "y"]))
        write(folder / "test.csv", split.X_test, header=",".join(names))
        options = [
            "--target",
            "y",
            "--out",
            file,
            "--likelihood",
            cell.likelihood,
            *(["--kernel", kernel] * bool(kernel)),
        ]
        seconds, _ = once(partial(_command, "fit", folder / "train.csv", *options))
        if cell.job == "predict":
            seconds, _ = once(partial(_command, "predict", file, folder / "test.csv"))
        return seconds, gp.load(file)
    classes = cell.likelihood == "classes"
    model = gp.GPClassifier(kernel) if classes else gp.GPRegressor(kernel, likelihood=cell.likelihood)
    if cell.job == "fit":
        return timed(partial(model.fit, split.X, split.y)), model
    model.fit(split.X, split.y)
    if cell.job == "load":
        model.save(file)
    jobs = {
        "predict": lambda: _uncertain(model, split.X_test),
        "interval": lambda: model.predict_interval(split.X_test),
        "loo": lambda: model.loo(),
        "load": lambda: _uncertain(gp.load(file), split.X_test[:5]),
    }
    return once(jobs[cell.job])[0], model  # Only once, since a second call may find its answer cached.


def peers(cell: Cell, split: Split) -> Iterator[tuple[float, str]]:
    """The seconds of each peer that has this model and job. The large ones' include their predictions."""
    import exact_peers

    if (cell.likelihood, cell.front) != ("gaussian", "python") or cell.kernel not in _PEER_KERNELS:
        return
    if np.isnan(split.X).any():
        return
    split = split.standardized()
    if cell.rows > _EXACT_PEER_ROWS:
        if (cell.kernel, cell.job) == ("single", "fit"):
            yield once(partial(large.sgpr, split, "cpu"))[0], "GPyTorch SGPR"
            yield once(partial(large.vecchia, split, "cpu"))[0], "GPBoost Vecchia"
    elif cell.job in ("fit", "predict"):
        for kind in exact_peers.PEERS:
            seconds, _ = once((peer := kind(_PEER_KERNELS[cell.kernel], split.X, split.y)).fit)
            yield seconds if cell.job == "fit" else timed(partial(peer.predict, split.X_test)), kind.name


def allowance(cell: Cell, other: Cell) -> float | None:
    """How many times the other's cost this cell may have, if they are neighbours for which there is a rule."""
    if cell.job == "fit" and cell.rows < other.rows and replace(cell, rows=other.rows) == other:
        return _FEWER_ROWS
    if cell.columns > other.columns and replace(cell, columns=other.columns) == other:
        return _COLUMNS * cell.columns / other.columns
    return _SUM if cell.kernel == "sum" and replace(cell, kernel="single") == other else None


def report(seconds: dict[Cell, float], rivals: dict[Cell, tuple[float, str]], count: int) -> None:
    worst: dict[Cell, tuple[float, float, Cell]] = {}
    for cell, other in itertools.permutations(seconds, 2):
        if allowed := allowance(cell, other):
            excess = seconds[cell] / seconds[other] / allowed
            worst[cell] = max(worst.get(cell, (0.0, 0.0, cell)), (excess, allowed, other), key=lambda entry: entry[0])
    print("\nThe worst cells against their neighbours")
    row("Cell", "Neighbour", "Times its cost", "Allowed")
    for cell, (excess, allowed, other) in sorted(worst.items(), key=lambda item: -item[1][0])[:count]:
        row(cell, other, f"{excess * allowed:.1f}", f"{allowed:.1f}")
    if rivals:
        print("\nThe worst cells against the fastest peer")
        row("Cell", "Peer", "Its seconds", "Times gpframe's")
    for cell, (taken, name) in sorted(rivals.items(), key=lambda item: item[1][0] / seconds[item[0]])[:count]:
        row(cell, name, f"{taken:.2f}", f"{taken / seconds[cell]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, values in FACTORS.items():
        choices = None if isinstance(values[0], int) else values
        parser.add_argument(f"--{name}", nargs="+", type=type(values[0]), choices=choices, default=values)
    parser.add_argument("--only", nargs="+", choices=FACTORS, default=FACTORS, help="the factors that vary")
    parser.add_argument("--grid", action="store_true", help="every combination of the values")
    parser.add_argument("--no-peers", action="store_true", help="they take far longer than gpframe does")
    parser.add_argument("--worst", type=int, default=10, help="how many cells each ranking shows")
    args = parser.parse_args()
    announce(["torch"] + ["gpytorch", "gpy", "scikit-learn", "gpboost"] * (not args.no_peers))
    warnings.simplefilter("ignore")
    gp.GPRegressor().fit((first := generated.table("smooth", 50, 2)).X, first.y)  # Pays for the imports.
    seconds, rivals = {}, {}
    row("Cell", "Solver", "Seconds", "RMSE")
    for cell in cells({name: getattr(args, name)[: None if name in args.only else 1] for name in FACTORS}, args.grid):
        split = cell.split()
        with tempfile.TemporaryDirectory() as folder:
            try:
                seconds[cell], model = ours(cell, split, Path(folder))
            except (ValueError, subprocess.CalledProcessError) as error:
                row(cell, "refused", "", getattr(error, "stderr", error))
                continue
        error = np.sqrt(np.mean((model.predict(split.X_test) - split.y_test) ** 2)) / split.y.std()
        row(cell, model.solver_, f"{seconds[cell]:.2f}", f"{error:.3f}")
        if not args.no_peers and (fastest := min(peers(cell, split), default=None)):
            rivals[cell] = fastest
    report(seconds, rivals, args.worst)


if __name__ == "__main__":
    main()
