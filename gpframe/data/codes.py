"""Category columns as integer codes, for the kernels that ask for them."""

import torch
from torch import Tensor

from gpframe.data.layout import Column, Layout


class Coding:
    """Turns each category's indicators into the position of the one that is set, and keeps the other columns.

    The data holds indicators throughout, so other kernels and a linear mean can use the same column.
    """

    def __init__(self, indicators: Layout) -> None:
        columns = indicators.columns
        #: The columns after coding.
        self.layout = Layout(tuple(Column(column.name) if column.categories else column for column in columns))
        self._sources = indicators.sources
        self._factors = [factor for c in columns for factor in (range(c.width) if c.categories else [1])]

    def __call__(self, X: Tensor) -> Tensor:
        coded = X.new_zeros(*X.shape[:-1], self.layout.count)
        return coded.index_add(-1, torch.tensor(self._sources, device=X.device), X * X.new_tensor(self._factors))
