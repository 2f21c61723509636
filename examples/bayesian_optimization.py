"""Minimise the Branin function with BoTorch: one point at a time, and then three at a time."""

import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils.sampling import draw_sobol_samples

import gpframe as gp

torch.manual_seed(0)
function = Branin(negate=True)  # BoTorch maximises.
bounds = function.bounds.double()
X = draw_sobol_samples(bounds, n=8, q=1)[:, 0]
y = function(X)

# Neither X nor y needs scaling. Each fit starts from the one before.
regressor = gp.GPRegressor(warm_start=True)
for q in [1] * 14 + [3]:
    model = regressor.fit(X, y).to_botorch()
    acquisition = LogExpectedImprovement(model, y.max()) if q == 1 else qLogNoisyExpectedImprovement(model, X)
    points, _ = optimize_acqf(acquisition, bounds, q, num_restarts=5, raw_samples=128)
    X, y = torch.cat([X, points]), torch.cat([y, function(points)])
    print(f"{len(y)} evaluations: the best is {-y.max():.3f}")

print(f"It is at {X[y.argmax()].numpy().round(2)}. The true minimum is {-function.optimal_value:.3f}.")
