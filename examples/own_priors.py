"""Choose priors, look at the data that they imply, and then fit."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist

import gpframe as gp

rng = np.random.default_rng(0)
hours = np.sort(rng.uniform(0, 48, 40))[:, None]
degrees = 4 * np.sin(hours[:, 0] / 4) + rng.normal(0, 0.5, 40)

priors = {
    "length_scale": dist.Gamma(6.0, 1.0),  # Temperature changes over about six hours.
    "signal_var": dist.LogNormal(2.5, 0.7),  # By a few degrees.
    "log_noise_var": dist.Normal(-1.0, 1.0),  # A prior may be put on the log instead.
}

# With its observation taken away, the Pyro model simulates data sets from the prior.
pyro.set_rng_seed(0)
simulate = pyro.poutine.uncondition(gp.pyro_model(gp.RBF(), hours, degrees, priors, mean="zero"))
simulated = pyro.infer.Predictive(simulate, num_samples=200)()["y"].numpy()
low, high = np.quantile(np.ptp(simulated, axis=1), [0.05, 0.95])
print(f"The prior expects a range of {low:.1f} to {high:.1f} degrees. The data's is {np.ptp(degrees):.1f}.\n")

figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(hours, simulated[:12].T, color="#0072B2", alpha=0.35, linewidth=1)
axes.plot(hours, degrees, "k.")
axes.set(xlabel="Hours", ylabel="Degrees", title="Twelve data sets from the prior, and the real one")
figure.savefig("own_priors.png", dpi=130)

model = gp.GPRegressor(gp.RBF(), priors=priors, mean="zero", inference="svi").fit(hours, degrees)
print(model.summary())
model.plot("hyperparameters").savefig("own_priors_posterior.png")
