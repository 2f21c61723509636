"""Several short series share a prior on their length scales, in a hand-written Pyro model."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide

import gpframe as gp

rng = np.random.default_rng(0)
pyro.set_rng_seed(0)
X = np.linspace(0, 10, 25)[:, None]
true_lengths = np.exp(rng.normal(0.3, 0.3, 5))
Y = torch.tensor(
    np.array([rng.multivariate_normal(np.zeros(25), gp.RBF(s).compute(X) + 0.04 * np.eye(25)) for s in true_lengths])
)
zero = Y.new_zeros(())


def model() -> None:
    centre = pyro.sample("centre", dist.Normal(zero, 1))
    spread = pyro.sample("spread", dist.HalfNormal(zero + 0.5))
    noise_var = pyro.sample("noise_var", dist.LogNormal(zero - 2, 1))
    with pyro.plate("series", len(Y)):
        priors = {"log_length_scale": dist.Normal(centre, spread)}
        kernel = gp.sample_kernel(gp.RBF(), X, priors=priors, fixed=["signal_var"])
        pyro.sample("y", gp.Marginal(kernel, X, noise_var), obs=Y)


guide = autoguide.AutoNormal(model, init_loc_fn=autoguide.init_to_median)
svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
for _ in range(300):
    svi.step()

median = guide.median()
print("True length scales:", true_lengths.round(2))
print("Posterior medians: ", median["log_length_scale"].exp().numpy().round(2))
print(f"Shared centre {median['centre'].exp():.2f}, spread {median['spread']:.2f}")
