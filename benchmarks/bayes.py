"""NUTS beside NumPyro, SVI beside pyro.contrib.gp, and posterior averaging beside MAP."""

import argparse
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pyro
import pyro.contrib.gp as contrib
import pyro.distributions as dist
import torch
from common import Split, announce, arguments, once, row, uci

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.inference.normals import normal_draws
from gpframe.inference.nuts.chains import effective_size
from gpframe.model.joint import Model

NAMES = ("concrete", "airfoil", "energy")
CHAINS, DRAWS = 4, 500
# The same priors for every library, on standardised data: the median and the log's standard deviation.
PRIORS = {"length_scale": (2.5, 1.5), "signal_var": (1.0, 2.0), "noise_var": (0.03, 2.5)}


def subset(args: argparse.Namespace, name: str, rows: int, seed: int) -> Split:
    whole = uci(args.data, name, split=args.split)
    chosen = np.random.default_rng(seed).permutation(len(whole.y))[:rows]
    return Split(whole.X[chosen], whole.y[chosen], whole.X_test, whole.y_test)


def ours(split: Split, inference: object, seed: int) -> gp.GPRegressor:
    priors = {name: dist.LogNormal(np.log(median), width) for name, (median, width) in PRIORS.items()}
    return gp.GPRegressor(inference=inference, priors=priors, mean="zero", random_state=seed).fit(split.X, split.y)


def stacked(samples: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.atleast_3d(draws) for draws in samples.values()], -1)


def our_nuts(split: Split, seed: int) -> tuple[float, np.ndarray]:
    gp.GPRegressor  # noqa: B018  Imports are not timed, for either side.
    seconds, model = once(partial(ours, split, gp.NUTS(draws=DRAWS, chains=CHAINS), seed))
    return seconds, stacked(model.samples_)


def numpyro_nuts(split: Split, seed: int, dense: bool = True, warmup: int = 300) -> tuple[float, np.ndarray]:
    """Its best of the settings tried: a dense mass, a short warm-up, and chains in parallel."""
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS, init_to_median

    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    n, d = split.X.shape
    gaps = (split.X[:, None] - split.X) ** 2

    def model() -> None:
        length, signal, noise = (
            numpyro.sample(name, distributions.LogNormal(np.log(median), width).expand(shape))
            for (name, (median, width)), shape in zip(PRIORS.items(), [(d,), (), ()], strict=True)
        )
        r = jnp.sqrt(5 * (gaps @ length**-2) + 1e-30)
        K = signal * (1 + r + r**2 / 3) * jnp.exp(-r) + noise * jnp.eye(n)
        numpyro.sample("y", distributions.MultivariateNormal(jnp.zeros(n), K), obs=split.y)

    def run() -> np.ndarray:
        kernel = NUTS(model, dense_mass=dense, init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False)
        mcmc.run(jax.random.PRNGKey(seed))
        return stacked(mcmc.get_samples(group_by_chain=True))

    return once(run)


def nuts(args: argparse.Namespace) -> None:
    # It must be set before a process starts. Otherwise NumPyro's parallel chains fight, and run 7 times slower.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    row("Data", "Library", "Seconds", "Worst effective draws", "Per second")
    for name in NAMES:
        rates = []
        for library, job in {"gpframe": our_nuts, "NumPyro": numpyro_nuts}.items():
            seconds, sizes = [], []
            for seed in range(args.seeds):
                # A process of its own, so that the two libraries' threads never meet.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    taken, draws = pool.submit(job, subset(args, name, 200, seed).standardized(), seed).result()
                seconds.append(taken)
                sizes.append(effective_size(draws).min())
            rates.append(np.mean(np.divide(sizes, seconds)))
            row(name, library, f"{np.mean(seconds):.1f}", f"{np.mean(sizes):.0f}", f"{rates[-1]:.1f}")
        print(f"{name}: {rates[0] / rates[1]:.1f} times NumPyro")


def elbo(split: Split, loc: np.ndarray, root: np.ndarray) -> float:
    """One yardstick for both libraries: 256 quasi-random draws, the same for every guide."""
    priors = {name: dist.LogNormal(np.log(median), width) for name, (median, width) in PRIORS.items()}
    data = Data.read(split.X, split.y, None, torch.device("cpu"))
    model = Model.build(gp.Matern(ard=True), data, gp.Exact(), mean="zero", priors=priors)
    draws = loc + normal_draws(256, len(loc), np.random.default_rng(0)) @ root.T
    entropy = np.linalg.slogdet(root)[1] + len(loc) / 2 * np.log(2 * np.pi * np.e)
    return np.mean([model.at(x).value for x in draws]) + entropy


def contrib_svi(split: Split, rate: float, steps: int = 1000) -> list[tuple[float, float]]:
    """The seconds taken and the ELBO, every 50 steps of Adam with a decaying rate."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    X, y = torch.tensor(split.X), torch.tensor(split.y)
    length, signal, noise = (dist.LogNormal(y.new_tensor(median).log(), width) for median, width in PRIORS.values())
    kernel = contrib.kernels.Matern52(X.shape[1], y.new_ones(()), X.new_full(X.shape[1:], 2.5))
    model = contrib.models.GPRegression(X, y, kernel, y.new_tensor(0.03))
    sites = [(kernel, "lengthscale", length.expand(X.shape[1:]).to_event(1)), (kernel, "variance", signal)]
    for module, name, prior in [*sites, (model, "noise", noise)]:
        setattr(module, name, pyro.nn.PyroSample(prior))
    guide = pyro.infer.autoguide.AutoMultivariateNormal(model.model)
    optimizer = pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.02 ** (1 / steps)})
    engine = pyro.infer.SVI(model.model, guide, optimizer, pyro.infer.Trace_ELBO())
    engine.step()
    places = {site["name"]: at for site, at in guide._unpack_latent(torch.arange(guide.latent_dim))}
    order = np.hstack([places[name] for name in ("kernel.lengthscale", "kernel.variance", "noise")])
    history, seconds = [], 0.0
    for _ in range(steps // 50):
        start = time.perf_counter()
        for _ in range(50):
            engine.step()
        seconds += time.perf_counter() - start
        q = guide.get_posterior()
        loc, covariance = (
            q.loc.numpy(force=True)[order],
            q.covariance_matrix.numpy(force=True)[order][:, order],
        )
        history.append((seconds, elbo(split, loc, np.linalg.cholesky(covariance))))
    return history


def svi(args: argparse.Namespace) -> None:
    """The peer's time is until it first comes within 0.25 nats of its best ELBO, at its best rate."""
    row("Data", "gpframe (s)", "ELBO", "pyro.contrib.gp (s)", "ELBO", "Ratio")
    ours(subset(args, "energy", 200, 1).standardized(), "svi", 0)
    for name in NAMES:
        split = subset(args, name, 200, 0).standardized()
        seconds, model = once(partial(ours, split, "svi", 0))
        # The peer fits one normal, so of several modes the best one's normal is compared.
        logs, modes = np.log(stacked(model.samples_)[0]), model._fit.result.modes
        parts = [logs] if modes is None else [logs[modes[0] == mode] for mode in np.unique(modes)]
        reached = max(elbo(split, part.mean(0), np.linalg.cholesky(np.cov(part.T))) for part in parts)
        history = [point for rate in (0.03, 0.1) for point in contrib_svi(split, rate)]
        final = max(value for _, value in history)
        theirs = min(taken for taken, value in history if value > final - 0.25)
        row(
            name,
            f"{seconds:.2f}",
            f"{reached:.2f}",
            f"{theirs:.2f}",
            f"{final:.2f}",
            f"{theirs / seconds:.1f}",
        )


def averaging(args: argparse.Namespace) -> None:
    """NLPD is that of the normal with the prediction's mean and standard deviation."""
    row("Data", "Inference", "RMSE", "NLPD", "Coverage")
    for name in NAMES:
        splits = [subset(args, name, 40, seed) for seed in range(10)]
        for method in ("map", "laplace", "svi", gp.NUTS(draws=100, warmup=50)):
            models = [gp.GPRegressor(gp.Matern(ard=True), inference=method).fit(s.X, s.y) for s in splits]
            scores = [s.scores(*m.predict(s.X_test, return_std=True)) for s, m in zip(splits, models, strict=True)]
            means = np.mean([[s.rmse, s.nlpd, s.coverage] for s in scores], 0)
            row(name, getattr(method, "name", method), *(f"{value:.3f}" for value in means))


def reference(args: argparse.Namespace) -> None:
    """Errors against Stan's reference for posteriordb's gp_regr, in posterior standard deviations."""
    x, y = np.loadtxt(args.data / "posteriordb_gp_regr.csv", delimiter=",", skiprows=1).T
    priors = {
        "length_scale": dist.Gamma(25.0, 4.0),
        "signal_var": dist.Gamma(0.5, 0.125),
        "noise_var": dist.HalfNormal(1.0),
    }
    means, stds = np.array([6.874, 2.442, 1.829]), np.array([1.27, 0.78, 0.50])
    row("Inference", "Errors of the means", "Errors of the stds")
    for method in ("laplace", "svi", "nuts"):
        model = gp.GPRegressor(gp.RBF(), inference=method, priors=priors, mean="zero").fit(x[:, None], y)
        draws = stacked(model.samples_).reshape(-1, 3) ** [1, 0.5, 1]
        row(method, ((draws.mean(0) - means) / stds).round(3), (draws.std(0) / stds - 1).round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore", gp.GPFrameWarning)
    parts = {"reference": reference, "svi": svi, "averaging": averaging, "nuts": nuts}
    args = arguments(__doc__, list(parts))
    announce(["torch", "pyro-ppl", "numpyro"])
    for part in args.only:
        parts[part](args)
