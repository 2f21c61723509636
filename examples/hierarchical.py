"""Series of different lengths share a prior on their length scales, in a hand-written Pyro model.

The longest has 50,000 rows, and goes through the neighbours solver. The shortest could not tell its length scale from
its own eight rows, and borrows it from the others.
"""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from scipy import stats

import gpframe as gp

rng = np.random.default_rng(0)
pyro.set_rng_seed(0)
ROWS = [8, 20, 50, 150, 400, 50_000]
true_lengths = np.exp(rng.normal(0.3, 0.2, len(ROWS)))


def simulate(rows: int, length: float) -> tuple:
    """A random function with a Matérn 5/2 covariance, as a sum of waves, and noisy measurements of it."""
    frequencies = stats.t(5).ppf((np.arange(500) + rng.uniform(size=500)) / 500) / length
    phases = rng.uniform(0, 2 * np.pi, 500)

    def function(times: np.ndarray) -> np.ndarray:
        return sum(np.cos(w * times + phase) for w, phase in zip(frequencies, phases, strict=True)) / np.sqrt(250)

    times = rng.uniform(0, max(20, rows / 10), rows)
    return times, torch.tensor(function(times) + 0.2 * rng.normal(size=rows)), function


series = [simulate(rows, length) for rows, length in zip(ROWS, true_lengths, strict=True)]


def model() -> None:
    centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.HalfNormal(0.5))
    noise_var = pyro.sample("noise_var", dist.LogNormal(-2.5, 1.0))
    for i, (times, y, _) in enumerate(series):
        kernel = gp.Matern(length_scale=pyro.sample(f"length_{i}", dist.LogNormal(centre, spread)))
        solver = gp.Neighbors(10) if len(y) > 2000 else "exact"
        pyro.sample(f"y_{i}", gp.Marginal(kernel, times, noise_var, solver=solver), obs=y)


guide = autoguide.AutoNormal(model, init_loc_fn=autoguide.init_to_mean, init_scale=0.05)
svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.15, "lrd": 0.965, "betas": (0.7, 0.95)}), Trace_ELBO())
for _ in range(70):
    svi.step()

median = guide.median()
print(f"Typical length scale {median['centre'].exp():.2f}, noise {median['noise_var'].sqrt():.3f} (truly 0.2)")
print("  Rows  True length  Learnt  RMSE  95% coverage")
grid = np.linspace(0, 20, 200)
figure, axes = plt.subplots(3, 2, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
for i, ((times, y, function), panel) in enumerate(zip(series, axes.flat, strict=True)):
    mean, std = (part.numpy() for part in gp.predict_from_draws(model, guide, grid, site=f"y_{i}", num_samples=10))
    errors = function(grid) - mean
    rmse, coverage = np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 1.96 * std)
    print(f"{len(y):6} {true_lengths[i]:12.2f} {median[f'length_{i}']:7.2f} {rmse:5.2f} {coverage:13.2f}")
    panel.fill_between(grid, mean - 1.96 * std, mean + 1.96 * std, alpha=0.25, linewidth=0, label="95% interval")
    panel.plot(grid, mean, label="prediction")
    panel.plot(grid, function(grid), "k--", linewidth=1, label="truth")
    panel.plot(times[times < 20], y[times < 20], "k.", markersize=3, label="data")
    panel.set_title(f"{len(y):,} rows" + ", of which the start is shown" * bool(times.max() > 20))
figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.savefig("hierarchical.png")
