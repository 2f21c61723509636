"""Weighted distances between rows, exactly zero for equal rows."""

import math
from typing import Any

import torch
from torch import Tensor

# Up to here, subtracting column by column is as quick as a matrix product.
_FEW_COLUMNS = 3
# Up to this many differences in all, the number of calls matters and the arithmetic does not.
_FEW_NUMBERS = 2**14
# The product's rounding error is eps·|z|². A column that spans more length scales than this is subtracted.
_FARTHEST = 40.0


def squared_distance(X1: Tensor, X2: Tensor, length_scale: Tensor) -> Tensor:
    """Σ ((x - x') / ℓ)² for each pair of rows. Rounding may leave it a hair below zero, never above."""
    d = X1.shape[-1]
    if X1.numel() * X2.shape[-2] <= _FEW_NUMBERS:
        gaps = X1.unsqueeze(-2) - X2.unsqueeze(-3)
        return (gaps * gaps) @ (length_scale**-2).expand(d)
    if d <= _FEW_COLUMNS:
        return _by_column(X1, X2, length_scale, 2)
    centre = X2.detach().mean(-2, keepdim=True)
    Z = (torch.cat([X1, X2], -2) - centre) / length_scale
    wide = [reach > _FARTHEST for reach in Z.detach().abs().flatten(0, -2).amax(0).tolist()]
    if not any(wide):
        return _by_product(Z, X1.shape[-2])
    far, near = ([k for k in range(d) if wide[k] is side] for side in (True, False))
    r2 = _by_column(X1[..., far], X2[..., far], length_scale.expand(d)[far], 2)
    return r2 + _by_product(Z[..., near], X1.shape[-2]).clamp_min(0) if near else r2


def manhattan_distance(X1: Tensor, X2: Tensor, length_scale: Tensor) -> Tensor:
    """Σ |x - x'| / ℓ for each pair of rows."""
    return _by_column(X1, X2, length_scale, 1)


def decay(x: Tensor, rate: float = 1.0) -> Tensor:
    """exp(-rate·x). On a CPU, torch's base-2 exponential is up to three times as quick as its natural one."""
    return (x * (-rate / math.log(2))).exp2_()


def _by_product(Z: Tensor, rows: int) -> Tensor:
    # Shrinking the norms by their rounding error sends equal rows to zero or just below. A residue of
    # 1e-16 would be a distance of 1e-8, which a rough kernel can see.
    shrink = 1 - (4 + 2 * math.sqrt(Z.shape[-1])) * torch.finfo(Z.dtype).eps
    norms = (Z * Z).sum(-1, keepdim=True) * shrink
    ones = torch.ones_like(norms)
    left = torch.cat([Z, norms, ones], -1)[..., :rows, :]
    right = torch.cat([-2 * Z, ones, norms], -1)[..., rows:, :]
    return left @ right.mT


def _by_column(X1: Tensor, X2: Tensor, length_scale: Tensor, power: int) -> Tensor:
    return _ColumnSum.apply(X1, X2, (length_scale**-power).expand(X1.shape[-1]), power)


def _gaps(X1: Tensor, X2: Tensor, k: int) -> Tensor:
    return X1[..., :, None, k] - X2[..., None, :, k].contiguous()


class _ColumnSum(torch.autograd.Function):
    """Σₖ wₖ |xₖ - x'ₖ|^power. Autograd would store a matrix for each column; this recomputes them.

    The backward pass is made of differentiable operations, so higher derivatives are right too.
    """

    @staticmethod
    def forward(ctx: Any, X1: Tensor, X2: Tensor, weights: Tensor, power: int) -> Tensor:
        ctx.save_for_backward(X1, X2, weights)
        ctx.power = power
        terms = (_gaps(X1, X2, k) for k in range(len(weights)))
        terms = (gaps.mul_(gaps) if power == 2 else gaps.abs_() for gaps in terms)
        total = next(terms).mul_(weights[0])
        for term, weight in zip(terms, weights[1:], strict=True):
            total.addcmul_(term, weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        X1, X2, weights = ctx.saved_tensors
        moving = any(ctx.needs_input_grad[:2])
        by_row, by_column, by_weight = [], [], []
        for k in range(len(weights)):
            gaps = _gaps(X1, X2, k)
            slope = grad * (gaps if ctx.power == 2 else gaps.sign())
            by_weight.append(slope.flatten() @ gaps.flatten())
            if moving:
                by_row.append(slope.sum(-1))
                by_column.append(slope.sum(-2))
        if not moving:
            return None, None, torch.stack(by_weight), None
        factor = ctx.power * weights
        return (
            torch.stack(by_row, -1) * factor,
            torch.stack(by_column, -1) * -factor,
            torch.stack(by_weight),
            None,
        )
