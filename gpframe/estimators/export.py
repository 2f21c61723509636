"""A fit as xarray data, in the groups and dimensions that ArviZ reads."""

from typing import Any

from gpframe.errors import InputError, require_extra
from gpframe.estimators.fitted import Fitted


def to_tree(fit: Fitted) -> Any:
    if (samples := fit.samples()) is None:
        raise InputError("to_arviz needs posterior draws; fit with inference='laplace', 'svi' or 'nuts'")
    xarray = require_extra("xarray", "arviz")
    axes = ("chain", "draw")
    shape = next(iter(samples.values())).shape
    coordinates = {"chain": range(shape[0]), "draw": range(shape[1])}
    variables = {name: ((*axes, f"{name}_dim")[: draws.ndim], draws) for name, draws in samples.items()}
    groups = {
        "posterior": xarray.Dataset(variables, coordinates),
        "observed_data": xarray.Dataset({"y": ("row", fit.model.data.y.cpu().numpy().copy())}),
    }
    if fit.result.diverging is not None:
        groups["sample_stats"] = xarray.Dataset({"diverging": (axes, fit.result.diverging.copy())}, coordinates)
    return xarray.DataTree.from_dict(groups)
