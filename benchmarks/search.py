"""How often a MAP fit ends within 1 nat of the best of 50 random restarts, on small seeded problems.

The restarts climb the same log joint with SciPy's L-BFGS-B. Half begin at draws from the prior, and half
anywhere in a wide box around the data's own scales.
"""

import argparse
import json
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import torch
from common import announce, row
from scipy.optimize import minimize

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.errors import FactorizationError
from gpframe.model.joint import Model
from gpframe.solvers.base import Need

# Each kernel, and the numbers of columns that it is tried on.
KERNELS = {
    "RBF": (1, 1, 2),
    "RBF(ard=True)": (2, 3, 5),
    "Matern(ard=True)": (1, 2, 4, 6),
    "Matern(1.5)": (1, 2, 3),
    "RationalQuadratic": (1, 2),
    "RBF + RBF": (1, 1, 2),
    "RBF + Linear": (1, 2, 3),
    "Periodic": (1,),
    "RBF + Periodic": (1,),
    "RBF * Periodic": (1,),
}
# Functions on the unit cube. u is its first column, and w holds three draws from 0 to 1.
FUNCTIONS = {
    "wave": lambda U, u, w: np.sin((3 + 15 * w[0]) * u + 6 * w[1]) + w[2] * U[:, -1],
    "two scales": lambda U, u, w: np.sin(5 * U[:, -1]) + (0.1 + 0.5 * w[0]) * np.sin((25 + 35 * w[1]) * u),
    "valley": lambda U, u, w: (3 * U[:, -1] - 4 * (u - w[0]) ** 2 - 1) ** 2 + w[1] * np.cos(12 * u),
    "bump": lambda U, u, w: np.exp(-((U[:, :3] - 0.3 - 0.4 * w[0]) ** 2).sum(1) * (5 + 40 * w[1])),
    "kink": lambda U, u, w: np.abs(u - 0.2 - 0.6 * w[0]) + w[1] * (U[:, -1] > 0.6),
    "interaction": lambda U, u, w: np.sin(np.pi * u * U[:, -1] * (1 + 2 * w[0])) + w[1] * U.sum(1) ** 2 / U.shape[1],
}
# Functions for the periodic kernels. t is the phase in radians.
SEASONS = {
    "season": lambda t, u, w: np.sin(t) + 1.5 * w[0] * np.cos(2 * t + 6 * w[1]),
    "season and trend": lambda t, u, w: np.exp(np.sin(t)) + 8 * w[0] * u + 3 * w[1] * np.sin(4 * u),
    "growing season": lambda t, u, w: (0.5 + 2 * w[0] * u) * (np.sin(t) + 0.5 * np.sin(3 * t)) + 6 * w[1] * u**2,
}
# The box of random starts, in logs from the data's own scales.
BOX = {"length": (-4, 3), "period": (-4, 1.5), "variance": (-4, 5), "noise": (-14, 3.5), "None": (-2, 2)}


@dataclass(frozen=True)
class Problem:
    kernel: str
    function: str
    X: np.ndarray
    y: np.ndarray
    noise: float
    mean: str
    priors: dict[str, dist.Distribution] | None

    def model(self) -> Model:
        data = Data.read(self.X, self.y, None, torch.device("cpu"))
        return Model.build(gp.get_kernel(self.kernel), data, gp.Exact(), mean=self.mean, priors=self.priors)

    def fit(self) -> np.ndarray:
        """The logs at which a MAP fit ends."""
        fitted = gp.GPRegressor(self.kernel, mean=self.mean, priors=self.priors, inference="map").fit(self.X, self.y)
        return np.log(np.hstack(list(fitted.hyperparameters_.values())))

    def groups(self) -> list[str]:
        return [self.kernel, "noisy" if self.noise else "noise-free", "own priors" if self.priors else "default priors"]


def draw_problem(seed: int, index: int) -> Problem:
    rng = np.random.default_rng([seed, index])
    kernel = list(KERNELS)[index % len(KERNELS)]
    n, d = int(rng.choice([20, 30, 45, 60, 90, 120])), int(rng.choice(KERNELS[kernel]))
    evenly = d == 1 and rng.uniform() < 0.3
    U, w = np.linspace(0, 1, n)[:, None] if evenly else rng.uniform(size=(n, d)), rng.uniform(size=3)
    if "Periodic" in kernel:
        function = str(rng.choice(list(SEASONS)))
        f = SEASONS[function](2 * np.pi * rng.uniform(2.5, 2.5 + n / 12) * U[:, 0], U[:, 0], w)
    else:
        function = str(rng.choice(list(FUNCTIONS)))
        f = FUNCTIONS[function](U, U[:, 0], w)
    noise = float(rng.choice([0, 0, 0, 0.02, 0.1, 0.2, 0.5]))
    X, y = U * 10 ** rng.uniform(0, 1.5), (f / f.std() + noise * rng.normal(size=n)) * 10 ** rng.uniform(-0.5, 1)
    mean = str(rng.choice(["constant", "constant", "zero"]))
    priors = draw_priors(Problem(kernel, function, X, y, noise, mean, None), rng) if index // 10 % 2 else None
    return Problem(kernel, function, X, y, noise, mean, priors)


def draw_priors(problem: Problem, rng: np.random.Generator) -> dict[str, dist.Distribution]:
    """Priors such as users write without looking at the data's scales, on most of the hyperparameters."""
    priors: dict[str, dist.Distribution] = {}
    for slot in problem.model().space.slots:
        centre = rng.normal(-2.5 if slot.name == "noise_var" else 0, 1)
        choices = [
            (f"log_{slot.name}", dist.Normal(centre, rng.uniform(1, 3))),
            (slot.name, dist.LogNormal(centre, 1.5)),
            (slot.name, dist.Gamma(2.0, 2 * np.exp(-centre))),
            (slot.name, dist.HalfCauchy(np.exp(centre))),
        ]
        priors |= choices[rng.integers(5) :][:1]
    return priors


def best_restart(problem: Problem, restarts: int, seed: int) -> list[float]:
    model = problem.model()
    space, rng = model.space, np.random.default_rng(seed)
    torch.manual_seed(seed)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            point = model.at(x, Need.GRADIENT)
        except FactorizationError:
            return 1e30, np.zeros_like(x)
        return -point.value, -point.slope().gradient

    ends = []
    for count in range(restarts):
        if count % 2:
            start = np.hstack([space.prior(slot).sample().numpy() for slot in space.slots])
        else:
            start = space.from_data + [rng.uniform(*BOX[unit]) for unit in space.free_units()]
        bounds, options = np.transpose(space.box()), {"ftol": 1e-7, "maxfun": 120}
        ends.append(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options))
    return min(ends, key=lambda end: np.nan_to_num(end.fun, nan=np.inf)).x.tolist()


def sweep(args: argparse.Namespace) -> None:
    cache = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    gaps, seconds = defaultdict(list), 0.0
    for index in range(args.problems):
        problem, key = draw_problem(args.seed, index), f"{args.seed}/{index}/{args.restarts}"
        if key not in cache:
            cache[key] = best_restart(problem, args.restarts, index)
            if args.cache:
                args.cache.write_text(json.dumps(cache))
        start, found = time.process_time(), problem.fit()
        seconds += time.process_time() - start
        model = problem.model()
        gap = model.at(np.array(cache[key])).value - model.at(found).value
        for group in [*problem.groups(), "all"]:
            gaps[group].append(gap)
        if gap > 1:
            print(f"Problem {index} is {gap:.1f} nats short:", problem.function, problem.X.shape, *problem.groups())
    row("Problems", "Count", "Within 1 nat of the restarts", "Over 1 nat above them")
    for group, values in sorted(gaps.items()):
        row(group, len(values), f"{np.mean(np.array(values) <= 1):.1%}", f"{np.mean(np.array(values) < -1):.1%}")
    print(f"The fits took {seconds:.1f} s of CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="which set of problems")
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--restarts", type=int, default=50)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps each problem's best restart")
    announce(["torch", "scipy"])
    warnings.simplefilter("ignore")
    sweep(parser.parse_args())
