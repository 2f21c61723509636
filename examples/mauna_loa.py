"""Forecast Mauna Loa's CO₂ for 1992 to 2001, with a kernel that is chosen on the years before."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm

import gpframe as gp

table = pd.read_csv(Path(__file__).parent / "data" / "mauna_loa.csv")
train, test = table[table.year < 1992], table[table.year >= 1992]

SEASON = "Periodic(period=1, label='season')"
DRIFTING_SEASON = f"{SEASON} * RBF(100, label='drift')"
CANDIDATES = {
    "three terms": "Scale(RBF(10), label='trend') + Scale(Periodic(period=1), label='season') + Scale(RBF(0.5))",
    "drifting season": f"RBF(50, label='trend') + {DRIFTING_SEASON} + RationalQuadratic(1, label='medium')",
    "rougher trend": f"Matern(2.5, 50, label='trend') + {DRIFTING_SEASON} + Matern(0.5, 1, label='weather')",
    "roughest trend": f"Matern(1.5, 50, label='trend') + {DRIFTING_SEASON} + Matern(0.5, 1, label='weather')",
}


def scores(model: gp.GPRegressor, rows: pd.DataFrame) -> dict[str, float]:
    mean, std = model.predict(rows[["year"]], return_std=True)
    low, high = model.predict_interval(rows[["year"]])
    return {
        "RMSE (ppm)": np.sqrt(np.mean((rows.co2 - mean) ** 2)),
        "NLPD": -norm.logpdf(rows.co2, mean, std).mean(),
        "95% coverage": rows.co2.between(low, high).mean(),
    }


def fit(kernel: str, rows: pd.DataFrame, inference: str = "map") -> gp.GPRegressor:
    return gp.GPRegressor(kernel_choice=kernel, inference=inference).fit(rows[["year"]], rows.co2)


evidence = pd.Series({title: fit(kernel, train).log_marginal_likelihood() for title, kernel in CANDIDATES.items()})
print("Log marginal likelihood of the years before 1992:", evidence.round(1).to_string(), sep="\n", end="\n\n")
chosen = evidence.idxmax()
model = fit(CANDIDATES[chosen], train, "svi")
print(model.summary(), end="\n\n")
results = {
    "three terms, MAP": scores(fit(CANDIDATES["three terms"], train), test),
    f"{chosen}, SVI": scores(model, test),
}
print(pd.DataFrame(results).T.round(2))

figure = model.plot("fit", test[["year"]], test.co2)
figure.axes[0].set_ylabel("CO₂ (ppm)")
figure.savefig("mauna_loa.png")
model.plot("components").savefig("mauna_loa_components.png")
