"""A noisy sine, a noisy cosine and a linear trend under each kernel, and under an RBF with very few features."""

import matplotlib.pyplot as plt
import numpy as np

import gpframe as gp

rng = np.random.default_rng(0)
X, grid = rng.uniform(-5, 5, (150, 1)), np.linspace(-5, 5, 400)[:, None]


def truth(rows: np.ndarray) -> np.ndarray:
    return np.sin(rows[:, 0]) + 0.5 * np.cos(2 * rows[:, 0]) + 0.3 * rows[:, 0]


y = truth(X) + rng.normal(0, 0.2, len(X))
cases = [(name, 512) for name in ("RBF", "Matern(2.5)", "Matern(1.5)", "Matern(0.5)", "Cauchy", "RBFLinear", "Linear")]
cases += [("RBF", 8), ("RBF", 12)]

figure, panels = plt.subplots(3, 3, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
for axes, (kernel, features) in zip(panels.flat, cases, strict=True):
    model = gp.GPRegressor(kernel_choice=kernel, solver=gp.Features(features)).fit(X, y)
    mean, title = model.predict(grid), kernel if features == 512 else f"{kernel}, {features} features"
    print(f"{title:<18} RMSE {np.sqrt(np.mean((mean - truth(grid)) ** 2)):.3f}")
    axes.fill_between(grid[:, 0], *model.predict_interval(grid), color="#0072B2", alpha=0.2, linewidth=0)
    axes.plot(X, y, "k.", markersize=3)
    axes.plot(grid, mean, color="#0072B2")
    axes.set_title(title)
figure.savefig("toy_kernels.png", dpi=110)
