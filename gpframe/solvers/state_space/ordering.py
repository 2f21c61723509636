"""Rows into time order, and back."""

import torch
from torch import Tensor


class Ordering:
    """Rows that are already in order are never copied. Equal times keep the order that they had."""

    def __init__(self, times: Tensor) -> None:
        times = times.detach()
        self._index = times.argsort(stable=True) if (times[1:] < times[:-1]).any() else None

    def sorted(self, rows: Tensor) -> Tensor:
        return rows if self._index is None else rows.index_select(0, self._index)

    def unsorted(self, rows: Tensor) -> Tensor:
        return rows if self._index is None else torch.empty_like(rows).index_copy_(0, self._index, rows)
