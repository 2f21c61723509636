"""Find Mauna Loa's annual cycle without being told of it. Needs ``pip install plugins/gpframe-timeseries``."""

from pathlib import Path

import pandas as pd

import gpframe as gp

table = pd.read_csv(Path(__file__).parent / "data" / "mauna_loa.csv").query("year < 1992")
model = gp.GPRegressor(kernel_choice="SpectralMixture").fit(table[["year"]], table.co2)
parts = pd.DataFrame({name: model.hyperparameters_[name] for name in ("period", "length_scale", "weight")})
print(parts.sort_values("weight", ascending=False).round(4).to_string(index=False))

cycles = parts[parts.length_scale > 3 * parts.period]
strongest = cycles.period[cycles.weight.idxmax()]
print(f"The strongest steady cycle lasts {strongest:.4f} years.")
assert abs(strongest - 1) < 0.005
