"""LightGP's kernel for Mauna Loa's CO₂ finds the annual cycle and fits the past well, but forecasts too boldly."""

from pathlib import Path

import numpy as np
import pandas as pd

import gpframe as gp

table = pd.read_csv(Path(__file__).parent / "data" / "mauna_loa.csv")
train, test = table[table.year < 1992], table[table.year >= 1992]

kernel = gp.Scale(gp.RBF(length_scale=10)) + gp.Scale(gp.Periodic(period=1)) + gp.Scale(gp.RBF(length_scale=0.5))
model = gp.GPRegressor(kernel).fit(train[["year"]], train.co2)
print(model.summary(), end="\n\n")
print(model.backtest(120), end="\n\n")


def scores(fitted: gp.GPRegressor) -> dict[str, float]:
    low, high = fitted.predict_interval(test[["year"]])
    return {
        "RMSE (ppm)": np.sqrt(np.mean((test.co2 - fitted.predict(test[["year"]])) ** 2)),
        "NLPD": -fitted.log_predictive_density(test[["year"]], test.co2).mean(),
        "95% coverage": test.co2.between(low, high).mean(),
    }


default = gp.GPRegressor().fit(train[["year"]], train.co2)
print("On the ten held-out years:")
print(pd.DataFrame({"LightGP's kernel": scores(model), "The default": scores(default)}).T.round(2))

figure = model.plot("forecast", test[["year"]], test.co2)
figure.axes[0].set_ylabel("CO₂ (ppm)")
figure.savefig("mauna_loa_lightgp.png")
