"""A clock on which every calendar month has the same length."""

import functools

import numpy as np
import torch
from torch import Tensor

#: The average year of the Gregorian calendar, in days.
YEAR = 365.2425
#: The average month.
MONTH = YEAR / 12
# The calendar repeats after this many months, which is 400 years.
_CYCLE = 4800


@functools.cache
def _first_days() -> np.ndarray:
    return np.arange(_CYCLE + 1).astype("datetime64[M]").astype("datetime64[D]").astype(float)


def in_even_months(days: Tensor) -> Tensor:
    """Days since 1970, with each month stretched or shrunk to the average month.

    >>> (in_even_months(torch.tensor([0.0, 31.0, 59.0, 365.0]).double()) / MONTH).round().tolist()
    [0.0, 1.0, 2.0, 12.0]
    """
    firsts, length = torch.from_numpy(_first_days()).to(days.device), _first_days()[-1]
    before = (days.detach() / length).floor() * length
    rest = days - before
    month = (torch.searchsorted(firsts, rest.detach().contiguous(), right=True) - 1).clamp(0, _CYCLE - 1)
    start = firsts[month]
    return before + (month + (rest - start) / (firsts[month + 1] - start)) * MONTH
