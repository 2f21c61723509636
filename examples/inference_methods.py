"""With few rows the hyperparameters are uncertain, and averaging over them widens the intervals."""

import time

import matplotlib.pyplot as plt
import numpy as np

import gpframe as gp

rng = np.random.default_rng(1)
X, grid = rng.uniform(-3, 3, (12, 1)), np.linspace(-4, 4, 300)[:, None]
y, truth = np.sin(2 * X[:, 0]) + rng.normal(0, 0.2, 12), np.sin(2 * grid[:, 0])

figure, panels = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for axes, method in zip(panels, ["map", "svi", "nuts"], strict=True):
    start = time.perf_counter()
    model = gp.GPRegressor(inference=method).fit(X, y)
    low, high = model.predict_interval(grid, latent=True)
    print(f"{method}: {time.perf_counter() - start:.1f} s, mean width of the 95% interval {np.mean(high - low):.2f}")
    axes.fill_between(grid[:, 0], low, high, color="#0072B2", alpha=0.2, linewidth=0)
    axes.plot(grid, model.predict(grid), "#0072B2", grid, truth, "k:", X, y, "k.")
    axes.set_title(method.upper())
print(model.summary())
figure.savefig("inference_methods.png", dpi=130)
