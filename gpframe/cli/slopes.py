"""The option --gradients of `fit` and `predict`."""

import argparse
from typing import Any

import pandas as pd

from gpframe.cli.tables import Table
from gpframe.data.layout import Layout
from gpframe.errors import InputError


def columns(args: argparse.Namespace, table: Table) -> dict[str, str]:
    """By input, the file's column of slopes along it."""
    found = {}
    for pair in getattr(args, "gradients", ()):
        name, sign, column = pair.partition("=")
        if not (name and sign and column):
            raise InputError(f"--gradients takes pairs such as x=dy_dx, of an input and its slopes; got {pair!r}")
        if (name := table.find(name)) in found:
            raise InputError(f"--gradients names the input {name!r} twice")
        found[name] = table.find(column)
    return found


def fit(model: Any, args: argparse.Namespace, table: Table, X: pd.DataFrame, target: str) -> None:
    """A blank cell is a value or a slope that is not known."""
    if args.exposure is not None or not hasattr(model, "predict_gradient"):
        raise InputError("Classes and counts have no slopes, so they take no --gradients")
    if len(args.target) > 1:
        raise InputError("--gradients holds the slopes of one --target. Fit each target alone")
    pairs = columns(args, table)
    if taken := [column for column in pairs.values() if column == target or column in X]:
        raise InputError(f"Column {taken[0]!r} holds slopes, so it cannot also be the target or an input")
    slopes = pd.DataFrame({name: table.input_column(column, "number") for name, column in pairs.items()})
    model.fit(X, table.output(target), dy=slopes)


def predicted(model: Any, X: pd.DataFrame, layout: Layout, exposure: Any) -> dict[str, Any]:
    """Two columns of output for each input that is not a category."""
    mean, std = model.predict_gradient(X, return_std=True, exposure=exposure)
    return {
        f"{title}({name})": values[:, index]
        for index, name in enumerate(X.columns)
        for title, values in {"slope": mean, "slope_std": std}.items()
        if layout.columns[index].kind != "category"
    }
