"""Twelve runs of a dear simulator, predicted alone and with the help of a hundred runs of a cheap one."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpframe as gp


def cheap(x):
    return np.sin(2 * x) + 0.5 * np.sin(5 * x)


def dear(x):
    return 800 - 300 * cheap(x) + 15 * x


rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 100)
Y = pd.DataFrame({"cheap": cheap(x) + rng.normal(0, 0.05, 100), "dear": dear(x) + rng.normal(0, 10, 100)})
Y.loc[12:, "dear"] = np.nan

together = gp.GPRegressor().fit(x[:, None], Y)
alone = gp.GPRegressor().fit(x[:12, None], Y["dear"][:12])
print(f"The outputs' correlation is {together.output_correlation_[0, 1]:.2f}")

grid = np.linspace(0, 10, 400)
figure, panels = plt.subplots(2, sharex=True, sharey=True, figsize=(8, 4.6), layout="constrained")
for axes, title, model in zip(
    panels, ["Alone", "With the cheap runs"], [alone, together.outputs_["dear"]], strict=True
):
    mean = model.predict(grid[:, None])
    axes.fill_between(grid, *model.predict_interval(grid[:, None]), alpha=0.2, linewidth=0, label="95% interval")
    axes.plot(grid, mean, label="Mean")
    axes.plot(grid, dear(grid), "--", color="#D55E00", linewidth=1, label="Truth")
    axes.scatter(x, Y["dear"], 16, "#444444", zorder=3, label="Dear runs")
    axes.set_title(title, loc="left")
    print(f"{title}: RMSE {np.sqrt(np.mean((mean - dear(grid)) ** 2)):.1f}")
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
figure.savefig("two_fidelities.png", dpi=110)
