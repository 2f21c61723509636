"""Filling the clouds in MODIS land temperatures (Heaton et al., 2019), where the best published RMSE is 1.53."""

import argparse
import time
from pathlib import Path

import numpy as np
from common import Split, announce, row

import gpframe as gp

MODELS = {
    "plain": {"kernel": gp.Matern(2.5, ard=True), "inference": "map"},
    "default": {},
    "rough": {"kernel": gp.Matern(0.5, ard=True), "inference": "map"},
}


def satellite(folder: Path) -> Split:
    table = np.loadtxt(folder / "satellite.csv.gz", delimiter=",", skiprows=1)
    train, test = table[table[:, 3] == 0], table[table[:, 3] > 0]
    return Split(train[:, :2].copy(), train[:, 2].copy(), test[:, :2].copy(), test[:, 2].copy())


def measure(name: str, split: Split, seed: int, device: str, plain_seconds: float | None) -> float:
    """Print one row. Its CPU seconds are for the fit, and for the mean and standard deviation at every test row."""
    start = time.process_time()
    model = gp.GPRegressor(**MODELS[name], random_state=seed, device=device).fit(split.X, split.y)
    fitted = time.process_time()
    mean, _ = model.predict(split.X_test, return_std=True)
    end = time.process_time()
    low, high = model.predict_interval(split.X_test)
    error, coverage = (
        np.sqrt(np.mean((mean - split.y_test) ** 2)),
        np.mean((low <= split.y_test) & (split.y_test <= high)),
    )
    times = fitted - start, end - fitted, (end - start) / (plain_seconds or end - start)
    row(name, model.kernel_.name(), f"{error:.3f}", f"{coverage:.3f}", *(f"{value:.1f}" for value in times))
    return end - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("data"), help="the folder of satellite.csv.gz")
    parser.add_argument("--only", nargs="*", choices=list(MODELS)[1:], default=["default"], help="beside the plain")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    announce(["torch", "scipy"])
    split = satellite(args.data)
    gp.GPRegressor(device=args.device).fit(split.X[:100], split.y[:100])  # The first fit pays for imports.
    row("Model", "Kernel", "RMSE (°C)", "Coverage", "Seconds to fit", "Seconds to predict", "Times the plain model's")
    plain = measure("plain", split, args.seed, args.device, None)
    for name in args.only:
        measure(name, split, args.seed, args.device, plain)
