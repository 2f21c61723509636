"""Solubility from a molecule's SMILES string alone. It needs the plugin: pip install plugins/gpframe-sequences."""

from pathlib import Path

import numpy as np
import pandas as pd

import gpframe as gp

table = pd.read_csv(Path(__file__).parent / "data" / "esol.csv").sample(frac=1, random_state=0)
train, test = table[:900], table[900:]

for solver in ("exact", "features"):
    model = gp.GPRegressor(
        kernel_choice="Conv1dRBF", kernel_settings={"conv_width": 4, "averaging": "sqrt"}, solver=solver
    )
    model.fit(train["smiles"], train["log_solubility"])
    errors = test["log_solubility"] - model.predict(test["smiles"])
    covered = test["log_solubility"].between(*model.predict_interval(test["smiles"])).mean()
    print(f"{solver}: RMSE {np.sqrt(np.mean(errors**2)):.2f} in log mol/L, 95% coverage {covered:.2f}")

alcohols = {"ethanol": "CCO", "1-hexanol": "CCCCCCO", "1-decanol": "CCCCCCCCCCO"}
for name, mean, std in zip(alcohols, *model.predict(list(alcohols.values()), return_std=True), strict=True):
    print(f"{name:10} {mean:5.1f} ± {std:.1f}")
