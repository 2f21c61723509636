"""A fit as xarray data, in the groups and dimensions that ArviZ reads."""

from typing import Any

import numpy as np

from gpframe.errors import FactorizationError, InputError, require_extra
from gpframe.estimators import loo
from gpframe.estimators.fitted import Fitted

_POINTWISE_ROWS = 500


def to_tree(fit: Fitted, pointwise: bool | None) -> Any:
    xarray, model, result = require_extra("xarray", "arviz"), fit.model, fit.result
    draws = result.x[None, None] if result.draws is None else result.draws
    axes, coordinates = ("chain", "draw"), {"chain": range(draws.shape[0]), "draw": range(draws.shape[1])}
    samples = fit.samples() or model.space.named(model.space.full(draws))
    variables = {name: ((*axes, f"{name}_dim")[: values.ndim], values) for name, values in samples.items()}
    groups = {
        "posterior": xarray.Dataset(variables, coordinates),
        "observed_data": xarray.Dataset({"y": ("row", model.data.y.cpu().numpy().copy())}),
    }
    if result.diverging is not None:
        groups["sample_stats"] = xarray.Dataset({"diverging": (axes, result.diverging.copy())}, coordinates)
    if pointwise or (pointwise is None and (result.draws is None or model.data.rows <= _POINTWISE_ROWS)):
        densities = _log_densities(fit).reshape(*draws.shape[:2], -1)
        groups["log_likelihood"] = xarray.Dataset({"y": ((*axes, "row"), densities)}, coordinates)
    return xarray.DataTree.from_dict(groups)


def _log_densities(fit: Fitted) -> np.ndarray:
    """log p(yᵢ | the other rows, θ) for each draw, which is what importance-sampled LOO needs of a GP."""
    if fit.result.draws is None:
        return loo.held_out(fit).log_density.cpu().numpy()
    if fit.model.data.stream:
        raise InputError("Pointwise values need all the rows for every draw, and a streamed fit does not keep them")
    model = fit.model.fresh()
    distinct, which = np.unique(fit.result.draws.reshape(-1, len(fit.result.x)), axis=0, return_inverse=True)
    found = np.full((len(distinct), len(model.data)), -np.inf)
    for row, x in zip(found, distinct, strict=True):
        try:
            row[:] = loo.at_one_setting(model, x, model.at(x).posteriors()).log_density.cpu().numpy()
        except FactorizationError:
            continue
    return found[which.ravel()]
