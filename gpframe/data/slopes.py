"""Which columns have slopes, and how a row says which slope it stands for."""

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import InputError


def slope_places(layout: Layout) -> dict[int, int]:
    """For each of the table's columns that can have a slope, the place of its number. Categories have none."""
    return {i: layout.sources.index(i) for i, column in enumerate(layout.columns) if column.kind != "category"}


def require_no_sequences(layout: Layout) -> None:
    if layout.keys:
        raise InputError("Slopes need X to hold numbers, dates or categories, but it holds sequences")


def indexed(X: Tensor, index: int) -> Tensor:
    """With a last column that is 0 for the values at X, or j for the slopes along the table's jth column."""
    return torch.nn.functional.pad(X, (0, 1), value=float(index))
