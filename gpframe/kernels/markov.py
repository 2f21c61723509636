"""What a kernel tells the state-space solver, and helpers for writing it accurately."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.spectra import Finite, Select

# Below this, the incomplete gamma function's closed form cancels, and its series is used.
_SERIES_BELOW = 0.5
# There, this many terms of the series reach double precision.
_SERIES_TERMS = 13
# exp(-x) is 0 in double precision from here on, and no power of x overflows yet.
_VANISHED = 800.0

Entries = Tensor | Sequence[Any]


@dataclass(frozen=True)
class StateSpaceForm:
    """A kernel as f(t) = hᵀx(t), for a state of d numbers that moves by x(t + step) = A x(t) + Normal(0, Q).

    So k(t + step, t) = h(t + step)ᵀ A P h(t). Each field is a tensor with a leading axis for the n times, or without
    one if it is the same at all times. It may also be a nested list of numbers and of tensors shaped (n,).

    Attributes:
        readout: h at each time, shaped (n, d).
        covariance: P, the prior covariance of the state at each time, shaped (n, d, d). It may be singular.
        transition: A, from each time to that time plus its step, shaped (n, d, d).
        noise: Q, which is P(t + step) - A P(t) Aᵀ, shaped (n, d, d). Write it so that it does not cancel for short
            steps. With the readout alone, the state is d standard normal weights that never change.
    """

    readout: Entries
    covariance: Entries | None = None
    transition: Entries | None = None
    noise: Entries | None = None


@dataclass(frozen=True)
class Dynamic:
    """A factor that has a state-space form: the kernel's name and method, its input, and that input's column of X."""

    name: str
    form: Callable[[Tensor, Tensor], StateSpaceForm | None]
    select: Select
    column: int


#: A product of factors. A kernel is a sum of these.
MarkovTerm = tuple[Dynamic | Finite, ...]


@dataclass(frozen=True)
class View:
    """What one kernel sees of X. Each of its columns rises with one of ``columns``, unless that is None."""

    columns: Sequence[int] | None
    steps: tuple[Select, ...] = ()

    def select(self, X: Tensor) -> Tensor:
        for step in self.steps:
            X = step(X)
        return X

    def then(self, step: Select, columns: Sequence[int] | None) -> "View":
        """Through one more step, which keeps the order of these of its columns."""
        kept = None if self.columns is None or columns is None else [self.columns[column] for column in columns]
        return View(kept, (*self.steps, step))


def no_form(reason: str) -> InputError:
    return InputError(f"{reason}. Otherwise use solver='auto', 'exact', 'neighbors' or 'sparse', which take any kernel")


def missing_form(name: str) -> InputError:
    return no_form(
        f"{name} has no state-space form. The state_space solver takes such kernels as Matern with nu of 0.5, 1.5 or "
        "2.5, Oscillator, Periodic and Linear, with their sums and products"
    )


def poisson_tail(count: int, x: Tensor) -> Tensor:
    """1 - exp(-x) (1 + x + ... + x^(count - 1) / (count - 1)!), accurate for any x ≥ 0 and a count of up to 5.

    It is the regularised incomplete gamma function, in which the noise of a damped state has no cancellation.
    """
    return -torch.expm1(-x) if count == 1 else _PoissonTail.apply(count, x.clamp_max(_VANISHED))


class _PoissonTail(torch.autograd.Function):
    """Many times quicker than ``torch.special.gammainc``."""

    @staticmethod
    def forward(ctx: Any, count: int, x: Tensor) -> Tensor:
        ctx.count = count
        ctx.save_for_backward(x)
        fall = torch.exp(-x)
        tail = _exponential_terms(x, count, _SERIES_TERMS).mul_(fall).mul_(math.prod([x] * count))
        return torch.where(x < _SERIES_BELOW, tail, 1 - fall * _exponential_terms(x, 0, count))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (x,), power = ctx.saved_tensors, ctx.count - 1
        return None, grad * x**power * torch.exp(-x) / math.factorial(power)


def _exponential_terms(x: Tensor, first: int, count: int) -> Tensor:
    """Σₖ xᵏ / (first + k)! over the first ``count`` values of k, by Horner's rule."""
    total, *lower = x.new_tensor([1 / math.factorial(first + k) for k in reversed(range(count))])
    for coefficient in lower:
        total = torch.addcmul(coefficient, total, x)
    return total
