"""Data, scores and timing that the benchmarks share."""

import argparse
import importlib.metadata
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Split:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def standardized(self) -> "Split":
        """What the peers need to do well. gpframe is given the raw columns."""
        centre, spread = self.X.mean(0), np.where(np.ptp(self.X, axis=0) > 0, self.X.std(0), 1)
        X, X_test = ((A - centre) / spread for A in (self.X, self.X_test))
        y, y_test = ((v - self.y.mean()) / self.y.std() for v in (self.y, self.y_test))
        return Split(X, y, X_test, y_test)

    def scores(self, mean: np.ndarray, std: np.ndarray) -> "Scores":
        """In units of the training y's standard deviation."""
        unit, z = self.y.std(), (self.y_test - mean) / std
        nlpd = np.mean(0.5 * z**2 + np.log(std / unit * np.sqrt(2 * np.pi)))
        return Scores(np.sqrt(np.mean((self.y_test - mean) ** 2)) / unit, nlpd, np.mean(np.abs(z) < 1.96))


@dataclass(frozen=True)
class Scores:
    rmse: float
    nlpd: float
    coverage: float

    def cells(self) -> list[str]:
        return [f"{self.rmse:.4f}", f"{self.nlpd:.3f}", f"{self.coverage:.3f}"]


def uci(folder: Path, name: str, rows: int | None = None, split: int = 0) -> Split:
    table = np.loadtxt(folder / "uci" / name / "data.csv.gz", delimiter=",")
    test = np.loadtxt(folder / "uci" / name / "test_mask.csv.gz", delimiter=",")[:, split] > 0
    train = table[~test][:rows]
    return Split(train[:, :-1].copy(), train[:, -1].copy(), table[test, :-1], table[test, -1])


def arguments(description: str | None, parts: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, nargs="?", default=Path("data"), help="the folder that holds uci/NAME/data.csv.gz"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--split", type=int, default=0, help="which of the ten train and test splits")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each sampler")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def announce(packages: Iterable[str]) -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{os.cpu_count()} cores; {versions}")


def once(job: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.15)  # Lets the last library's threads stop spinning.
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def race(jobs: Sequence[Callable[[], Any]], rounds: int = 3, seconds: float = 0.4) -> list[float]:
    """Each job's median time. They take turns, so that a busy spell on the machine falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, times, strict=True):
            once(job)
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline or not taken:
                job()
                taken.append(time.perf_counter() - start)
    return [float(np.median(taken)) for taken in times]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def summarize(what: str, ratios: list[float], worst: Callable[[list[float]], float]) -> None:
    print(f"{what}: geometric mean {np.exp(np.log(ratios).mean()):.3g}, worst {worst(ratios):.3g}")
