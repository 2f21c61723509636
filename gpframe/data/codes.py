"""Category columns as integer codes, for the kernels that ask for them."""

import torch
from torch import Tensor

from gpframe.data.columns import Column
from gpframe.data.layout import Layout


class Coding:
    """Turns each category's indicators into the position of the one that is set, and keeps the other columns.

    The data holds indicators throughout, so other kernels and a linear mean can use the same column.
    A missing cell has probabilities in place of indicators, and gets the likeliest category's code.
    """

    def __init__(self, indicators: Layout) -> None:
        columns = indicators.columns
        #: The columns after coding.
        self.layout = Layout(tuple(Column(column.name) if column.categories else column for column in columns))
        self._columns = columns

    def __call__(self, X: Tensor) -> Tensor:
        pieces = zip(self._columns, X.split([column.width for column in self._columns], -1), strict=True)
        return torch.cat([own.argmax(-1, True).to(X.dtype) if c.categories else own for c, own in pieces], -1)
