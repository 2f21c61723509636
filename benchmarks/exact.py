"""The exact solver beside GPyTorch, GPy and scikit-learn: whole fits, and one value and gradient."""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
from common import Split, announce, arguments, once, race, row, uci
from exact_peers import PEERS, POWER

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.model.joint import Model
from gpframe.solvers.base import Need

DATA = {"concrete": None, "airfoil": None, "energy": None, "kin40k": 2000}


@gp.register
class Gneiting(gp.Radial):
    tail = gp.Hyper(1.0)

    def profile(self, r2: torch.Tensor) -> torch.Tensor:
        return (1 + r2 ** (POWER / 2)) ** -self.tail


KERNELS = {
    "default": gp.Matern(ard=True),
    "composite": gp.Scale(gp.RBF(10.0)) + gp.Scale(gp.Periodic(period=1.0)) + gp.Scale(gp.RBF(0.5)),
    "plugin": Gneiting(),
}


def ours(split: Split, device: str) -> tuple[np.ndarray, np.ndarray]:
    model = gp.GPRegressor(gp.Matern(ard=True), inference="map", device=device)
    return model.fit(split.X, split.y).predict(split.X_test, return_std=True)


def theirs(peer: type, split: Split, device: str) -> tuple[np.ndarray, np.ndarray]:
    model = peer("default", split.X, split.y, device)
    model.fit()
    return model.predict(split.X_test)


def fits(args: argparse.Namespace) -> None:
    jobs = {"gpframe": ours} | {peer.name: partial(theirs, peer) for peer in PEERS}
    for job in jobs.values():  # Nobody pays for imports or first calls.
        job(uci(args.data, "energy", 300).standardized(), args.device)
    row("Data", "Library", "Seconds", "RMSE", "NLPD", "Coverage")
    ratios = []
    for name, rows in DATA.items():
        raw, seconds = uci(args.data, name, rows, args.split), {}
        for library, job in jobs.items():
            split = raw if job is ours else raw.standardized()
            seconds[library], found = once(partial(job, split, args.device))
            row(name, library, f"{seconds[library]:.2f}", *split.scores(*found).cells())
        ratios.append(min(seconds[peer.name] for peer in PEERS) / seconds["gpframe"])
    print(f"Against the fastest peer: {np.round(ratios, 1)}, geometric mean {statistics.geometric_mean(ratios):.1f}")


def gradients(args: argparse.Namespace) -> None:
    row("Kernel", "Rows", "gpframe (ms)", *(peer.name for peer in PEERS), "Ratio")
    for name, kernel in KERNELS.items():
        for n in (500, 2000):
            split = uci(args.data, "kin40k", n, args.split).standardized()
            X, y = split.X, split.y
            if name == "composite":
                X = np.linspace(0, 40, n)[:, None]
            model = Model.build(kernel, Data.read(X, y, None, torch.device(args.device)), gp.Exact())
            jobs = [lambda model=model: model.at(model.space.typical, Need.GRADIENT).slope()]
            times = race(jobs + [peer(name, X, y, args.device).gradient for peer in PEERS])
            row(name, n, *(f"{1e3 * t:.1f}" for t in times), f"{min(times[1:]) / times[0]:.1f}")


if __name__ == "__main__":
    parts = {"gradients": gradients, "fits": fits}
    args = arguments(__doc__, list(parts))
    announce(["torch", "gpytorch", "gpy", "scikit-learn"])
    for part in args.only:
        parts[part](args)
