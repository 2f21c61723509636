"""How much each column moves the prediction.

A column's importance is the mean squared change in the latent mean when that column is shuffled among
training rows. Unlike a length scale, it is comparable across units and defined for any kernel.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpframe.model.joint import Model
from gpframe.posterior.ensemble import latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty

_ROWS, _MEMBERS = 500, 8


def single_columns(model: Model) -> dict[Any, list[int]]:
    columns = model.data.layout.columns
    return {index if column.name is None else column.name: [index] for index, column in enumerate(columns)}


def column_groups(model: Model) -> dict[Any, list[int]]:
    """The groups of a kernel that sees all the columns and groups them, or else each column alone."""
    count, singles = len(model.data.layout.columns), single_columns(model)
    for node in model.kernel.walk():
        groups = node.column_groups(count) if node.layout == model.data.layout else None
        if groups is not None and len(set(groups)) < count:
            members = [np.flatnonzero(np.equal(groups, group)).tolist() for group in sorted(set(groups))]
            names = list(singles)
            return {f"{names[m[0]]} to {names[m[-1]]}" if len(m) > 1 else str(names[m[0]]): m for m in members}
    return singles


def shares(fit: Fitted, groups: Mapping[Any, list[int]]) -> dict[Any, float]:
    X, rng = fit.model.data.X, np.random.default_rng(0)
    order = np.tile(rng.permutation(len(X)), math.ceil(_ROWS / len(X)))[:_ROWS]
    rows, donors = X[order.tolist()], X[rng.permutation(order).tolist()]
    members = [fit.ensemble.conditioned(member) for member in fit.ensemble.members[:_MEMBERS]]

    def predict(rows: torch.Tensor) -> torch.Tensor:
        means = [[latent_moments(p, rows, Uncertainty.NONE).mean for p in member.posteriors] for member in members]
        return torch.stack([torch.stack(outputs) for outputs in means]).mean(0)

    usual, changes = predict(rows), []
    for columns in groups.values():
        swapped = torch.as_tensor(np.isin(fit.model.data.layout.sources, columns), device=X.device)
        changes.append(float((predict(torch.where(swapped, donors, rows)) - usual).square().mean()))
    return {
        name: change / sum(changes) if any(changes) else 1 / len(changes)
        for name, change in zip(groups, changes, strict=True)
    }
