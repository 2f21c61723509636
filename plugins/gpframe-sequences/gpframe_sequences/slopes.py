"""Derivatives in one number, without the memory that autograd would need for every window."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: From a number and an order, that derivative of a function there. Order 0 is the function itself.
Derivatives = Callable[[float, int], Tensor]


def differentiable(derivatives: Derivatives, at: Tensor) -> Tensor:
    """The function's value, which asks for each derivative once, and only if a backward pass needs it."""
    return _Derivative.apply(at, functools.cache(derivatives), 0)


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, at: Tensor, derivatives: Derivatives, order: int) -> Tensor:
        ctx.save_for_backward(at)
        ctx.derivatives, ctx.order = derivatives, order
        # A tensor of its own, since the cached one would otherwise refer to its graph, and never be freed.
        return derivatives(at.item(), order).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        slope = _Derivative.apply(*ctx.saved_tensors, ctx.derivatives, ctx.order + 1)
        return grad.flatten() @ slope.flatten(), None, None
