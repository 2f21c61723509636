"""Every public job, through every interface, beside the fastest peer that offers it."""

import argparse
import copy
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pyro
import pyro.contrib.gp as contrib
import torch
from common import announce, arguments, once, race, row, uci
from exact import KERNELS
from exact_peers import PEERS
from large_peers import APPROXIMATE

import gpframe as gp

Jobs = dict[str, Callable[[], object]]
SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name, "model")


def problem(n: int, d: int = 4, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([seed, n])
    X = rng.uniform(-2, 2, (n, d))
    return X, np.sin(2 * np.pi * X[:, 0] / d) + np.cos(X.sum(1)) * X[:, -1] / 2 + 0.1 * rng.normal(size=n)


def compare(cells: list[object], ours: Callable[[], object], peers: Jobs, seconds: float = 0.15) -> None:
    mine, *theirs = race([ours, *peers.values()], 1 if seconds < 0.2 else 3, seconds)
    best, name = min(zip(theirs, peers, strict=True), default=(None, None))
    row(*cells, f"{1e3 * mine:.3g}", *([name, f"{1e3 * best:.3g}", f"{best / mine:.1f}"] if name else [""] * 3))


def lightgp_jobs(args: argparse.Namespace) -> None:
    """Condition at fixed hyperparameters in float32, and predict 512 rows with their variances."""
    import lightgp

    row("Solver", "Rows", "gpframe (ms)", "Peer", "Peer (ms)", "Ratio")
    queries = problem(512, seed=1)[0].astype(np.float32)
    for solver, n in [(gp.Exact(), 2048), (gp.Sparse(200), 36_000)]:
        X, y = (a.astype(np.float32) for a in problem(n))
        model = gp.GPRegressor(gp.RBF(), solver=solver, inference=None, noise_var=0.1, mean="zero", dtype="float32")

        def ours(model: gp.GPRegressor = model.set_params(device=args.device), X: object = X, y: object = y) -> object:  # noqa: B008
            return model.fit(X, y).predict(queries, return_std=True)[0]

        def theirs(exact: bool = solver == "exact", X: object = X, y: object = y) -> object:
            peer = lightgp.GPExact(lightgp.RBF(), noise_var=0.1) if exact else lightgp.GPSparse(1.0, 1.0, 0.1)
            peer.fit(X, y) if exact else peer.fit(X, y, 200)
            return peer.predict(queries)["mean"]

        compare([solver, n], ours, {"LightGP": theirs}, 0.4)
        exact = copy.copy(model).set_params(solver=gp.Sparse(1000), dtype="float64").fit(X, y).predict(queries)
        print("RMS distance from a float64 answer:", *(f"{np.std(job() - exact):.1e}" for job in (ours, theirs)))


def fit_peer(peer: type, kernel: str, X: np.ndarray, y: np.ndarray) -> object:
    model = peer(kernel, X, y)
    model.fit()
    return model


def on_new_rows(job: Callable[[Any], object], rows: np.ndarray, kind: Callable = np.asarray) -> Callable[[], object]:
    """GPy remembers the covariances of its last few queries, so no call may repeat a recent one."""
    batches = itertools.cycle([kind(rows + 1e-6 * i) for i in range(16)])
    return lambda: job(next(batches))


def small(args: argparse.Namespace) -> None:
    """On synthetic rows and on the first rows of three real tables. All get standardised data."""
    row("Job", "Data", "Rows", "gpframe (ms)", "Peer", "Peer (ms)", "Ratio")
    for n in (50, 200):
        tables = {
            name: uci(args.data, name, n, args.split).standardized() for name in ("concrete", "airfoil", "energy")
        }
        for name, (X, y) in ({"synthetic": problem(n)} | {name: (s.X, s.y) for name, s in tables.items()}).items():
            fits = {peer.name: partial(fit_peer, peer, "default", X, y) for peer in PEERS}
            model = gp.GPRegressor(gp.Matern(ard=True), inference="map", device=args.device)
            compare(["fit", name, n], partial(model.fit, X, y), fits, 0.2)
        warm = gp.GPRegressor(gp.Matern(ard=True), inference="map", device=args.device, warm_start=True)
        compare(["two warm fits, a row apart", name, n], lambda w=warm, X=X, y=y: w.fit(X[1:], y[1:]).fit(X, y), {})
        rivals = {name: on_new_rows(fit().predict, X[:1]) for name, fit in fits.items()}
        compare(["predict one row", name, n], on_new_rows(partial(warm.predict, return_std=True), X[:1]), rivals, 0.2)


def predictions(predict: Callable[[np.ndarray], object], queries: np.ndarray) -> Jobs:
    return {"predict one row": on_new_rows(predict, queries[:1]), "predict 3,000 rows": on_new_rows(predict, queries)}


def our_jobs(model: gp.GPRegressor, X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> Jobs:
    fixed = copy.copy(model).set_params(kernel=model.kernel_, inference=None, solver=model.solver_)
    fixed.set_params(noise_var=model.hyperparameters_["noise_var"])
    model.save(FILE)
    return {
        "condition": partial(fixed.fit, X, y),
        **predictions(partial(model.predict, return_std=True), queries),
        "components": partial(model.components, queries[:200]),
        "sample": partial(model.sample, queries[:200], 10),
        "condition and loo": lambda: fixed.fit(X, y).loo(),
        "loo again": model.loo,
        "update": lambda: copy.copy(model).update(queries[:1], y[:1]).predict(queries[1:2]),
        "save": partial(model.save, FILE),
        "load": partial(gp.load, FILE),
        "load and predict five rows": lambda: gp.load(FILE).predict(queries[:5], return_std=True),
    }


def gpy_loo(model: Any) -> object:
    """GPy reads it off the inverse, which it forms whenever it conditions."""
    return model.inference_method.LOO(model.kern, model.X, model.Y, model.likelihood, model.posterior)


def peer_jobs(kernel: str, X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> dict[str, Jobs]:
    """By job, and then by peer. Hyperparameters stay at their starting values, which costs the same."""
    torch_peer, gpy, sk = (peer(kernel, X, y) for peer in PEERS)
    sk.model.set_params(optimizer=None).fit(X, y)
    torch_peer.predict(queries[:1])
    joblib.dump(sk.model, path := FILE.with_suffix(".joblib"))
    predicting = {peer.name: predictions(peer.predict, queries) for peer in (torch_peer, gpy, sk)}
    inside, new = gpy.model, (torch.tensor(queries[:1]), torch.tensor(y[:1]))
    return {
        "condition": {
            sk.name: partial(sk.model.fit, X, y),
            torch_peer.name: lambda: PEERS[0](kernel, X, y).predict(X[:1]),
        },
        **{job: {name: jobs[job] for name, jobs in predicting.items()} for job in predicting[sk.name]},
        "sample": {
            sk.name: partial(sk.model.sample_y, queries[:200], 10),
            gpy.name: on_new_rows(partial(inside.posterior_samples_f, size=10), queries[:200]),
        },
        "condition and loo": {gpy.name: lambda: gpy_loo(PEERS[1](kernel, X, y).model)},
        "loo again": {gpy.name: partial(gpy_loo, inside)},
        "update": {torch_peer.name: partial(torch_peer.model.get_fantasy_model, *new)},
        "save": {"joblib": partial(joblib.dump, sk.model, path)},
        "load": {"joblib": partial(joblib.load, path)},
        "load and predict five rows": {"joblib": lambda: joblib.load(path).predict(queries[:5], return_std=True)},
    }


def estimator(args: argparse.Namespace) -> None:
    row("Solver", "Kernel", "Rows", "Job", "gpframe (ms)", "Peer", "Peer (ms)", "Ratio")
    cases = [
        ("exact", "default", 300),
        ("exact", "default", 3000),
        ("exact", "composite", 1000),
        ("exact", "plugin", 1000),
    ]
    cases += [("features", "default", 20_000), ("sparse", "composite", 20_000), ("neighbors", "plugin", 20_000)]
    for solver, kernel, n in cases:
        d = 1 if kernel == "composite" else 4
        (X, y), queries = problem(n, d), problem(3000, d, seed=1)[0]
        model = gp.GPRegressor(KERNELS[kernel], solver=solver, inference="map", device=args.device)
        row(solver, kernel, n, "fit", f"{1e3 * once(partial(model.fit, X, y))[0]:.3g}", "", "", "")
        if solver == "exact":
            peers = peer_jobs(kernel, X, y, queries)
        else:
            name, condition = APPROXIMATE[solver]
            jobs = predictions((condition := partial(condition, model, X, y))(), queries) | {"condition": condition}
            peers = {job: {name: run} for job, run in jobs.items()}
        for job, ours in our_jobs(model, X, y, queries).items():
            compare([solver, kernel, n, job], ours, peers.get(job, {}))


class PluginRBF(gp.Radial):
    def profile(self, r2: torch.Tensor) -> torch.Tensor:
        return torch.exp(-0.5 * r2)


def within(args: argparse.Namespace) -> None:
    """gpframe against itself: a plugin beside the built-in, and an update beside conditioning again."""
    row("Job", "Rows", "Milliseconds", "Beside", "Milliseconds", "Ratio")
    for n in (200, 1500):
        plugin, built_in = (
            partial(gp.GPRegressor(k(ard=True), inference="map").fit, *problem(n)) for k in (PluginRBF, gp.RBF)
        )
        compare(["fit RBF as a plugin", n], plugin, {"the built-in": built_in}, 1.0)
    X, y = problem(3001)
    model, again = (gp.GPRegressor(inference=None, device=args.device).fit(X[1:], y[1:]) for _ in range(2))
    compare(
        ["add a row", 3000],
        lambda: copy.copy(model).update(X[:1], y[:1]),
        {"conditioning": partial(again.fit, X, y)},
        0.4,
    )


def python(*words: object) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)


def gradient(model: Callable[[], object], inputs: list[torch.Tensor]) -> None:
    torch.autograd.grad(pyro.poutine.trace(model).get_trace().log_prob_sum(), inputs)


def interfaces(args: argparse.Namespace) -> None:
    import xGPR

    row("Interface", "Job", "gpframe (ms)", "Peer", "Peer (ms)", "Ratio")
    for n in (200, 2000):
        pyro.clear_param_store()
        X, y = map(torch.tensor, problem(n))
        start = {
            f"log_{name}": X.new_zeros(shape, requires_grad=True)
            for name, shape in [("length_scale", 4), ("signal_var", ()), ("noise_var", ())]
        }
        ours = pyro.poutine.condition(gp.pyro_model(gp.Matern(ard=True), X, y), start)
        theirs = contrib.models.GPRegression(
            X, y, contrib.kernels.Matern52(4, X.new_ones(()), X.new_ones(4)), X.new_ones(())
        )
        compare(
            ["Pyro script", f"gradient, {n} rows"],
            partial(gradient, ours, list(start.values())),
            {"pyro.contrib.gp": partial(gradient, theirs.model, list(theirs.parameters()))},
        )

    (X, y), queries = problem(20_000), problem(3000, seed=1)[0]
    fits, forecasts = [], []
    for library in (gp, xGPR):
        dataset, model = library.build_regression_dataset(X, y), library.xGPRegression(1024, 512, verbose=False)
        model.set_hyperparams(np.array([-2.0, 0.0]), dataset)
        fits.append(partial(model.fit, dataset, mode="exact"))
        forecasts.append(partial(model.predict, queries, get_var=True))
    compare(["xGPRegression", "fit, 20,000 rows"], fits[0], {"xGPR": fits[1]})
    compare(["xGPRegression", "predict 3,000 rows"], forecasts[0], {"xGPR": forecasts[1]})

    pd.DataFrame(X[:1000]).assign(y=y[:1000]).to_csv(table := FILE.with_suffix(".csv"), index=False)
    for words in (["--help"], ["fit", table, "--target", "y", "--out", FILE], ["predict", FILE, table]):
        compare(["command line", words[0]], python("-m", "gpframe", *words), {})
    imports = {name: python("-c", f"import {name}") for name in ("sklearn.gaussian_process", "gpytorch")}
    compare(["Python", "import GPRegressor"], python("-c", "from gpframe import GPRegressor"), imports)


def answers(args: argparse.Namespace) -> None:
    """What a fitted exact model is asked most often, from Python and from the command line."""
    row("Rows", "Job", "gpframe (ms)", "Beside", "Milliseconds", "Ratio")
    for n in (300, 500, 700, 1000, 3000):
        (X, y), queries = problem(n), problem(5, seed=1)[0]
        model = gp.GPRegressor(KERNELS["default"], inference=None, noise_var=0.01, solver="exact", device=args.device)
        ours, peers = our_jobs(model.fit(X, y), X, y, queries), peer_jobs("default", X, y, queries)
        peers["load and predict five rows"] = {"conditioning": ours["condition"]}
        for job in ("load and predict five rows", "condition and loo", "loo again"):
            compare([n, job], ours[job], peers[job])
    X, y = problem(100)
    gp.GPRegressor().fit(X, y).save(FILE)
    pd.DataFrame(X[:10], columns=list("abcd")).to_csv(table := FILE.with_suffix(".csv"), index=False)
    beside = {"import torch": python("-c", "import torch")}
    compare([len(X), "gpframe predict"], python("-m", "gpframe", "predict", FILE, table), beside, 0.2)


def one_row(args: argparse.Namespace) -> None:
    """A new row each time. With one kernel, the time is that of the calls on few rows, and of reading L on many."""
    row("Model", "Rows", "Input", "Job", "gpframe (ms)", "Peer", "Peer (ms)", "Ratio")
    cases = [("default", n) for n in (50, 200, 300, 1000, 2000, 3000)]
    cases += [(kernel, n) for kernel in ("composite", "plugin", None) for n in (50, 200, 1000)]
    for kernel, n in cases:
        d = 1 if kernel == "composite" else 4
        (X, y), query = problem(n, d), problem(1, d, seed=1)[0]
        model = gp.GPRegressor(KERNELS[kernel], inference=None, noise_var=0.01) if kernel else gp.GPRegressor()
        model.set_params(device=args.device).fit(X, y)
        gpy, sk = (peer(kernel or "default", X, y) for peer in PEERS[1:])
        sk.model.set_params(optimizer=None).fit(X, y)
        jobs = {
            "mean and std": (partial(model.predict, return_std=True), {gpy.name: gpy.predict, sk.name: sk.predict}),
            "mean": (model.predict, {sk.name: sk.model.predict}),
        }
        for job, (ours, peers) in jobs.items():
            for kind in (np.asarray, pd.DataFrame)[: 1 + (n == 200)]:
                rivals = {name: on_new_rows(peer, query, kind) for name, peer in peers.items()}
                rivals = rivals if kind is np.asarray else {sk.name: rivals[sk.name]}  # GPy takes only arrays.
                cells = [kernel or "GPRegressor()", n, kind.__name__.removeprefix("as"), job]
                compare(cells, on_new_rows(ours, query, kind), rivals)


def rates(args: argparse.Namespace) -> None:
    """Conditioning, in useful floating-point operations a second, beside a plain matrix product."""
    row("Job", "Seconds", "GFLOP/s")
    A = torch.rand(2000, 2000, dtype=torch.float64, device=args.device)
    jobs = {"matrix product": (lambda: float((A @ A)[0, 0]), 2 * 2000**3)}
    for solver, n, work in [
        (gp.Exact(), 6000, 6000**3 / 3),
        (gp.Features(2048), 30_000, 30_000 * 2048**2),
        (gp.Sparse(512), 100_000, 2e5 * 512**2),
    ]:
        model = gp.GPRegressor(gp.RBF(0.5), solver=solver, inference=None, device=args.device)
        jobs[f"{solver}, {n:,} rows"] = (partial(model.fit, *problem(n)), work)
    for name, (job, work) in jobs.items():
        (seconds,) = race([job], 1, 0.3)
        row(name, f"{seconds:.2f}", f"{work / seconds / 1e9:.0f}")


if __name__ == "__main__":
    parts = {
        "lightgp": lightgp_jobs,
        "small": small,
        "estimator": estimator,
        "interfaces": interfaces,
        "answers": answers,
        "one_row": one_row,
        "within": within,
        "rates": rates,
    }
    args = arguments(__doc__, list(parts))
    announce(["torch", "gpytorch", "gpy", "scikit-learn", "lightgp", "xgpr"])
    for part in args.only:
        parts[part](args)
