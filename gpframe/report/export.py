"""A fit as xarray data, in the groups and dimensions that ArviZ reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpframe import linalg
from gpframe.errors import FactorizationError, InputError, require_extra
from gpframe.posterior import loo
from gpframe.posterior.ensemble import Ensemble
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs

# Values for each row and draw cost a factorisation a draw, so by default they are left out beyond this many rows.
_POINTWISE_ROWS = 500
# Replicates of y need the covariance of the rows, so they are drawn jointly within blocks of at most this many.
_JOINT_ROWS = 2000


def to_tree(fit: Fitted, pointwise: bool | None) -> Any:
    xarray, model, result = require_extra("xarray", "arviz"), fit.model, fit.result
    if result.draws is None and pointwise is not False:
        raise InputError(
            "ArviZ needs posterior draws, and this fit has one setting of the hyperparameters. Fit with "
            "inference='laplace', 'svi' or 'nuts'. A regressor's own loo() needs no draws, and "
            "to_arviz(pointwise=False) exports the one setting"
        )
    draws = result.x[None, None] if result.draws is None else result.draws
    axes, coordinates = ("chain", "draw"), {"chain": range(draws.shape[0]), "draw": range(draws.shape[1])}
    samples = fit.samples() or model.space.named(model.space.full(draws))
    variables = {name: ((*axes, f"{name}_dim")[: values.ndim], values) for name, values in samples.items()}
    groups = {
        "posterior": xarray.Dataset(variables, coordinates),
        "observed_data": xarray.Dataset({"y": ("row", model.data.given_y.cpu().numpy().copy())}),
    }
    if model.data.log_exposure is not None:
        groups["constant_data"] = xarray.Dataset({"exposure": ("row", model.data.log_exposure.exp().cpu().numpy())})
    statistics = {"diverging": result.diverging, "energy": result.energy}
    if known := {name: (axes, values.copy()) for name, values in statistics.items() if values is not None}:
        groups["sample_stats"] = xarray.Dataset(known, coordinates)
    if pointwise or (pointwise is None and model.data.rows <= _POINTWISE_ROWS):
        flat = draws.reshape(-1, len(result.x))
        by_row = {"log_likelihood": _log_densities(fit, flat), "posterior_predictive": _replicates(fit, len(flat))}
        for name, values in by_row.items():
            groups[name] = xarray.Dataset({"y": ((*axes, "row"), values.reshape(*draws.shape[:2], -1))}, coordinates)
    return xarray.DataTree.from_dict(groups)


def outputs_tree(fit: Outputs, samples: Mapping[str, np.ndarray] | None, pointwise: bool | None) -> Any:
    """The draws of each output's hyperparameters and of their correlations, with a dimension for the outputs."""
    xarray, names = require_extra("xarray", "arviz"), [fit.table.title(output) for output in range(len(fit))]
    if samples is None:
        raise InputError("ArviZ needs posterior draws. Fit with inference='laplace', 'svi' or 'nuts'")
    if pointwise:
        raise InputError("Pointwise values are exported for one output only. For several, use the model's own loo()")
    axes, shape = ("chain", "draw"), next(iter(samples.values())).shape[:2]
    correlation = np.tile(fit.correlation, (*shape, 1, 1))
    for group in fit.groups:
        for index in np.ndindex(*group.fit.result.draws.shape[:2]):  # type: ignore[union-attr]
            correlation[index][np.ix_(group.outputs, group.outputs)] = group.correlation(group.fit.result.draws[index])  # type: ignore[index]
    variables = {name: ((*axes, "output", f"{name}_dim")[: values.ndim], values) for name, values in samples.items()}
    variables["output_correlation"] = (*axes, "output", "other_output"), correlation
    coordinates = {"chain": range(shape[0]), "draw": range(shape[1])}
    groups = {
        "posterior": xarray.Dataset(variables, coordinates | {"output": names, "other_output": names}),
        "observed_data": xarray.Dataset(
            {"y": (("row", "output"), fit.table.Y.cpu().numpy().copy())}, {"output": names}
        ),
    }
    if flags := [own for output in range(len(fit)) if (own := fit.view(output).result.diverging) is not None]:
        groups["sample_stats"] = xarray.Dataset({"diverging": (axes, np.any(flags, 0))}, coordinates)
    return xarray.DataTree.from_dict(groups)


def _replicates(fit: Fitted, count: int) -> np.ndarray:
    """New observations at the training rows, from the same mixture as the predictions."""
    model, rng = fit.model, np.random.default_rng(fit.model.seed)
    owners, found = rng.permutation(count) % len(fit.ensemble), np.empty((count, len(model.data)))
    for index, (member, likelihood) in enumerate(zip(fit.ensemble, fit.ensemble.likelihoods, strict=True)):
        own = owners == index
        functions = [Ensemble(model, [replace(member, posteriors=[one])]) for one in member.posteriors]
        for rows in linalg.spans(len(model.data), _JOINT_ROWS):
            X = model.data.X[rows]
            f = torch.stack([function.sample(X, int(own.sum()), rng, curve=False) for function in functions])
            f = model.data.exposed(f, rows) + model.data.known_noise[rows].sqrt() * f.new_tensor(
                rng.standard_normal(f.shape)
            )
            found[own, rows] = likelihood.at_rows(X, f[0].mean(0)).draw(f, int(rng.integers(2**31))).cpu().numpy()
    return found


def _log_densities(fit: Fitted, draws: np.ndarray) -> np.ndarray:
    """log p(yᵢ | the other rows, θ) for each draw, which is what importance-sampled LOO needs of a GP."""
    if fit.model.data.stream:
        raise InputError("Pointwise values need all the rows for every draw, and a streamed fit does not keep them")
    model = fit.model.fresh()
    distinct, which = np.unique(draws, axis=0, return_inverse=True)
    found = np.full((len(distinct), len(model.data)), -np.inf)
    for row, x in zip(found, distinct, strict=True):
        try:
            row[:] = loo.at_one_setting(model, x, model.at(x).posteriors()).log_density.cpu().numpy()
        except FactorizationError:
            continue
    return found[which.ravel()]
