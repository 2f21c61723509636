"""Forecast Mauna Loa's CO₂ for 1992 to 2001 from the years before, with the default model."""

from pathlib import Path

import numpy as np
import pandas as pd

import gpframe as gp

table = pd.read_csv(Path(__file__).parent / "data" / "mauna_loa.csv")
train, test = table[table.year < 1992], table[table.year >= 1992]

model = gp.GPRegressor().fit(train[["year"]], train.co2)
print(model.summary(), end="\n\n")
print(model.backtest(120), end="\n\n")

forecast = model.forecast(120)
print(forecast.round(2), end="\n\n")
co2 = test.co2.to_numpy()
print("On the ten held-out years:")
print(f"RMSE          {np.sqrt(np.mean((co2 - forecast['mean']) ** 2)):.2f} ppm")
print(f"NLPD          {-model.log_predictive_density(test[['year']], co2).mean():.2f}")
print(f"95% coverage  {np.mean((forecast.lower <= co2) & (co2 <= forecast.upper)):.0%}")

figure = model.plot("forecast", test[["year"]], test.co2)
figure.axes[0].set_ylabel("CO₂ (ppm)")
figure.savefig("mauna_loa.png")
model.plot("components").savefig("mauna_loa_components.png")
print("\nDrew mauna_loa.png and mauna_loa_components.png")
