"""Weighted distances between rows, exactly zero for equal rows."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Up to here, subtracting column by column is as quick as a matrix product.
_FEW_COLUMNS = 3
# Up to this many differences in all, the number of calls matters and the arithmetic does not. The same goes for one
# row against any number, since a product would first have to centre and scale them all.
_FEW_NUMBERS = 2**15
# The product's rounding error is eps·|z|². A column that spans more length scales than this is subtracted.
_FARTHEST = 40.0
# Below this share of |z|², a squared distance from the product has lost more than half of its digits.
_CANCELLED = 1e-8
# Which columns are that far is remembered for this many sets of weights, which is one for each term of a long sum.
_VERDICTS_KEPT = 16


class Pairs:
    """Every pair of a row of X1 and a row of X2, whose differences are called Δ.

    It keeps what does not depend on the length scales, since a fit comes back with many. A tile of a
    larger matrix shares the ``whole``'s centre and its choice of columns, so a GPU is not asked for each.
    """

    def __init__(self, X1: Tensor, X2: Tensor, whole: "Pairs | None" = None) -> None:
        self.X1, self.X2, self._whole = X1, X2, whole
        self._squares: Tensor | None = None
        if X1.shape[-2] == 1 or X1.numel() * X2.shape[-2] <= _FEW_NUMBERS:
            gaps = X1.unsqueeze(-2) - (X2 if X2.ndim == 2 else X2.unsqueeze(-3))
            self._squares = gaps * gaps
        self._selections: dict[tuple[int, ...], Pairs] = {}
        #: Anything else that a kernel has worked out from the rows alone, under a key of its choice.
        self.known: dict[object, Any] = {}

    def tile(self, rows: slice, columns: slice) -> "Pairs":
        return Pairs(self.X1[..., rows, :], self.X2[..., columns, :], self._whole or self)

    def select(self, columns: Sequence[int] | None) -> "Pairs":
        if columns is None:
            return self
        if (key := tuple(columns)) not in self._selections:
            self._selections[key] = Pairs(self.X1[..., key], self.X2[..., key], self._whole and self._whole.select(key))
        return self._selections[key]

    def mirrored(self, count: int) -> "Pairs":
        """The first ``count`` rows of X2, paired with X1."""
        return Pairs(self.X2[..., :count, :], self.X1, self._whole)

    def squared_distance(self, weights: Tensor) -> Tensor:
        """Σₖ wₖ Δₖ², where wₖ is one over a length scale squared. Rounding may leave it a hair below zero.

        A single weight serves every column.
        """
        each = weights if weights.ndim else weights.expand(self.X1.shape[-1])
        if self._squares is not None:
            return self._squares.matmul(each)
        rows, d = self.X1.shape[-2:]
        if len(far := self._subtracted(weights)) == d:
            return _column_sum(self.X1, self.X2, each, 2)
        Z = self._centred * each.sqrt()
        moving = tracked(self.X1, self.X2)
        by_product = _by_product_or_gaps if moving else _by_product
        if not far:
            return by_product(Z, rows)
        r2 = _column_sum(self.X1[..., far], self.X2[..., far], each[far], 2)
        rest = by_product(Z[..., [k for k in range(d) if k not in far]], rows)
        return r2 + (rest if moving else rest.clamp_min(0))

    def weighted_rows(self, M: Tensor, v: Tensor | None = None) -> Tensor:
        """Σⱼ Mᵢⱼ vⱼ Δ²ᵢⱼₖ for each row i and column k, by one thin matrix product."""
        first, powers = self._powers
        d = first.shape[-1]
        total, linear, square = ((powers if v is None else powers * v).mT @ M.mT).mT.split_with_sizes([1, d, d], -1)
        return torch.addcmul(square, first, torch.addcmul(linear, first, total))

    def weighted_sum(self, M: Tensor, weights: Tensor) -> Tensor:
        """Σᵢⱼ Mᵢⱼ Δ²ᵢⱼₖ for each column k, as precisely as the distance with these weights."""
        d = self.X1.shape[-1]
        if self._squares is not None:
            return M.flatten() @ self._squares.reshape(-1, d)
        far = self._subtracted(weights)
        total = M.new_empty(d) if len(far) == d else self.weighted_rows(M).flatten(0, -2).sum(0)
        for k, squares in zip(far, _powers_of_gaps(self.X1, self.X2, far, 2), strict=True):
            total[k] = M.flatten() @ squares.flatten()
        return total

    @functools.cached_property
    def _centre(self) -> Tensor:
        return self._whole._centre if self._whole else self.X2.detach().mean(-2, keepdim=True)

    @functools.cached_property
    def _centred(self) -> Tensor:
        return torch.cat([self.X1, self.X2], -2) - self._centre

    @functools.cached_property
    def _powers(self) -> tuple[Tensor, Tensor]:
        first, second = self._centred.tensor_split([self.X1.shape[-2]], -2)
        return first, torch.cat([torch.ones_like(second[..., :1]), -2 * second, second * second], -1)

    @functools.cached_property
    def _reach(self) -> tuple[Tensor, collections.deque[tuple[Tensor, list[int]]]]:
        """Each column's greatest squared distance from the centre, and the verdicts on the latest weights."""
        centred = self._centred.detach()
        return (centred * centred).flatten(0, -2).amax(0), collections.deque(maxlen=_VERDICTS_KEPT)

    def _subtracted(self, weights: Tensor) -> list[int]:
        """The columns whose differences are taken one by one."""
        if (d := self.X1.shape[-1]) <= _FEW_COLUMNS:
            return list(range(d))
        reach, verdicts = (self._whole or self)._reach
        for judged, far in tuple(verdicts):
            if judged is weights:
                return far
        far = [k for k, span in enumerate((weights * reach).tolist()) if span > _FARTHEST**2]
        verdicts.appendleft((weights, far))
        return far


def tracked(*inputs: Tensor) -> bool:
    """Whether derivatives are being taken in any of these, in reverse or in forward mode."""
    if torch.is_inference_mode_enabled():
        return False
    return any(X.requires_grad or forward_ad.unpack_dual(X).tangent is not None for X in inputs)


def manhattan_distance(X1: Tensor, X2: Tensor, length_scale: Tensor) -> Tensor:
    """Σ |x - x'| / ℓ for each pair of rows."""
    return _column_sum(X1, X2, length_scale.reciprocal().expand(X1.shape[-1]), 1)


def decay(x: Tensor, rate: float = 1.0) -> Tensor:
    """exp(-rate·x). On a CPU, torch's base-2 exponential is up to three times as quick as its natural one."""
    return x.mul(-rate / math.log(2)).exp2_()


def _by_product(Z: Tensor, rows: int) -> Tensor:
    # Shrinking the norms by their rounding error sends equal rows to zero or just below. A residue of
    # 1e-16 would be a distance of 1e-8, which a rough kernel can see.
    shrink = 1 - (4 + 2 * math.sqrt(Z.shape[-1])) * torch.finfo(Z.dtype).eps
    norms = (Z * Z).sum(-1, keepdim=True) * shrink
    ones = torch.ones_like(norms)
    left = torch.cat([Z, norms, ones], -1).narrow(-2, 0, rows)
    right = torch.cat([Z * -2.0, ones, norms], -1).narrow(-2, rows, Z.shape[-2] - rows)
    return left @ right.mT


def _by_product_or_gaps(Z: Tensor, rows: int) -> Tensor:
    """The same, but by subtraction for the closest pairs, whose derivatives in the rows need every digit."""
    r2 = _by_product(Z, rows)
    close = (r2.detach() <= _CANCELLED * Z.detach()[..., :rows, :].square().sum(-1, keepdim=True)).nonzero().unbind(1)
    *batch, first, second = close
    return r2.index_put(close, (Z[*batch, first] - Z[*batch, rows + second]).square().sum(-1))


def _gaps(X1: Tensor, X2: Tensor, k: int) -> Tensor:
    return X1.narrow(-1, k, 1) - X2.narrow(-1, k, 1).mT.contiguous()


def _powers_of_gaps(X1: Tensor, X2: Tensor, columns: Sequence[int], power: int) -> Iterator[Tensor]:
    return (gaps.mul_(gaps) if power == 2 else gaps.abs_() for gaps in (_gaps(X1, X2, k) for k in columns))


def _column_sum(X1: Tensor, X2: Tensor, weights: Tensor, power: int) -> Tensor:
    """Σₖ wₖ |xₖ - x'ₖ|^power."""
    return (_ColumnSum.apply if tracked(X1, X2, weights) else _sum_in_place)(X1, X2, weights, power)


def _sum_in_place(X1: Tensor, X2: Tensor, weights: Tensor, power: int) -> Tensor:
    terms = zip(_powers_of_gaps(X1, X2, range(weights.shape[0]), power), weights.unbind(), strict=True)
    total = Tensor.mul_(*next(terms))
    for term, weight in terms:
        total.addcmul_(term, weight)
    return total


class _ColumnSum(torch.autograd.Function):
    """Autograd would store a matrix for each column. This recomputes them.

    The backward pass is made of differentiable operations, so higher derivatives are right too.
    """

    @staticmethod
    def forward(ctx: Any, X1: Tensor, X2: Tensor, weights: Tensor, power: int) -> Tensor:
        ctx.save_for_backward(X1, X2, weights)
        ctx.power = power
        return _sum_in_place(X1, X2, weights, power)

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
