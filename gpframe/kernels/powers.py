"""Quicker fractional powers inside a kernel's formula, with no change to the formula."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_POWERS = (Tensor.__pow__, Tensor.pow, torch.pow)
#: Below this many entries, watching a formula costs more than it could save.
WORTHWHILE = 2**13


class QuickPowers(TorchFunctionMode):
    """Computes x**p as 2**(p log₂ x) wherever x is positive.

    On a CPU, torch's own derivative of a power takes a second power, a log and two masks. This one
    reuses the result, at a fifth of the cost.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _POWERS and len(args) == 2 and not kwargs:
            x, p = args
            has_own_routine = not isinstance(p, Tensor) and (2 * p) % 1 == 0
            if isinstance(x, Tensor) and x.numel() >= WORTHWHILE and not has_own_routine and x.detach().amin() > 0:
                return (x.log() * (p / math.log(2))).exp2_()
        return func(*args, **(kwargs or {}))
