"""MiniARD on one-hot and real columns: one length scale for each group, and each group's importance."""

import numpy as np

import gpframe as gp

rng = np.random.default_rng(0)
n = 2500
site, batch, dose = rng.integers(21, size=n), rng.integers(15, size=n), rng.uniform(0, 4, (n, 2))
X = np.hstack([np.eye(21)[site], np.eye(15)[batch], dose])
y = (
    0.5 * rng.normal(size=21)[site] + np.sin(2 * dose[:, 0]) * dose[:, 1] / 2 + rng.normal(0, 0.1, n)
)  # No batch effect.

dataset = gp.build_regression_dataset(X[:2000], y[:2000], chunk_size=500)
model = gp.xGPRegression(num_rffs=1024, kernel_choice="MiniARD", kernel_settings={"split_points": [21, 36]})
model.tune_hyperparams(dataset)
model.fit(dataset)

mean, variance = model.predict(X[2000:], get_var=True)
print(model.model_.summary())
print("\nlog[λ, σ_site, σ_batch, σ_dose] =", model.get_hyperparams().round(2))
errors = y[2000:] - mean
print(f"RMSE {np.sqrt(np.mean(errors**2)):.3f}, 95% coverage {np.mean(np.abs(errors) < 1.96 * variance**0.5):.2f}")
