"""The covariances of any kernel's values and slopes by autograd, and whether its functions have slopes at all.

They do if γ(h), the variance of f(x + h) - f(x), falls like h² as h goes to zero. That is read off the formula.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpframe.kernels.base import Kernel
from gpframe.kernels.directions import Directed, DirectedPairs
from gpframe.kernels.tangents import directed, gradient_of, needs_graph

# The steps h double this many times, from a few roundings of the point itself or else from the least step.
_STEPS, _ROUNDINGS, _LEAST_STEP = 110, 2.0**-50, 2.0**-60
# The steps along this many columns are taken together, which bounds the memory on a wide table.
_COLUMNS_AT_ONCE = 16
# Below this share of the variance, γ is mostly rounding.
_ROUNDING = 1e-13
# A rough kernel's γ keeps to one power of h, give or take _STEADY, over this many doublings. A smooth kernel's power
# falls too, but in passing, as where a log bends its input. So does the noise of a formula that loses digits.
_DOUBLINGS, _STEADY = 6, 0.15
# That power is under the upper bound, which a Matérn with ν = 1 is and one with ν = 1.1 is not. Below the lower bound
# γ has merely levelled off, unless it starts so, as white noise does.
_ROUGH_POWERS = 0.3, 1.92
# Steps beyond this many times the point's distance from zero would show a root's shape, and not the kernel's.
_LOCAL = 4.0
# Nudges and differences take their steps from where γ first passes these shares of the variance.
_FINE, _COARSE = 1e-9, 1e-5
# At the coarse level, an RBF's γ is a parabola to within this share, and that of a Matérn 3/2 is not.
_PARABOLA = 3e-4
# Nudges, as multiples of the step at the fine level. The last must clear any clamp that the formula has near zero.
_NUDGES = (0.0, 1 / 8, 2.0)
# A nudge is long enough if it gives a slope the variance that the longest gives, to within this share.
_AGREE = 1e-3


class Variogram:
    """γ along each column of a bound kernel's input, from one point. ``values`` has a row for each of ``steps``."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, point: Tensor) -> None:
        self.kernel, self.point, start = kernel, point.detach(), point.detach()[None]
        least = (_ROUNDINGS * start.abs()).clamp_min(_LEAST_STEP).log2().ceil()
        self.steps = (least + torch.arange(_STEPS, device=point.device)[:, None]).exp2()
        self.variance, columns = kernel(start, start)[0, 0], []
        for units in torch.eye(len(point), dtype=point.dtype, device=point.device).split(_COLUMNS_AT_ONCE):
            # Each end is a batch of its own, since far ones would cost the near ones their digits in a shared centring.
            ends = (start + self.steps * units[:, None]).reshape(-1, 1, len(point))
            columns.append(self.variance + kernel(ends, ends) - 2 * kernel(start.expand_as(ends), ends))
        self.values = torch.cat(columns).reshape(-1, _STEPS).mT.nan_to_num(0.0, 0.0, 0.0)

    def rough(self) -> Tensor:
        """For each column, whether the functions have no slope along it."""
        usable = (self.values > _ROUNDING * self.variance) & (
            (self.steps <= _LOCAL * self.point.abs()) | (self.point == 0)
        )
        powers = self.values.where(usable, math.nan).log2().diff(dim=0).unfold(0, _DOUBLINGS, 1)
        low, high = powers.amin(-1), powers.amax(-1)
        rising = low > _ROUGH_POWERS[0]
        rising[0] = self.values[0] > _FINE * self.variance
        return (rising & (high < _ROUGH_POWERS[1]) & (high - low < _STEADY)).any(0)

    def _first_above(self, share: float) -> tuple[Tensor, Tensor]:
        """For each column: whether γ passes this share of the variance, and at which step."""
        # A large constant in the formula must not push that step out to where the kernel has levelled off.
        level = (share * self.values.amax(0).minimum(self.variance)).maximum(_FINE * self.variance)
        passes, step = (self.values[:-1] > level).max(0)
        return passes, step[None]

    def difference_steps(self) -> Tensor:
        """For each column, a step over which a difference is nearly a slope, and is not lost in rounding.

        That is the step at the coarse level, unless γ is no parabola there, as for a Matérn 3/2.
        """
        (passes, coarse), (_, finer) = map(self._first_above, (_COARSE, math.sqrt(_FINE * _COARSE)))
        low, high = (self.values.gather(0, coarse + i) for i in (0, 1))
        step = coarse.where((high / (4 * low) - 1).abs() < _PARABOLA, finer)
        return self.steps.gather(0, step)[0].where(passes, 1.0)

    def nudge(self) -> Tensor | None:
        """How far to move pairs apart, if autograd gets the formula's derivatives wrong where their distance is zero.

        It does if the formula takes a root or an absolute value of the distance, as most Matérn formulas do.
        """
        passes, step = self._first_above(_FINE)
        if not (smooth := passes & ~self.rough()).any():
            return None
        units = torch.eye(len(self.point), dtype=self.point.dtype, device=self.point.device)[smooth][:, None]
        side = Directed(self.point.expand_as(units), units, torch.zeros_like(units[..., :1]), 1)
        nudges = [share * smooth * self.steps.gather(0, step)[0] if share else None for share in _NUDGES]
        with torch.no_grad():
            found = [by_autograd(self.kernel, DirectedPairs(side, side), nudge) for nudge in nudges]
        agree = (((one / found[-1] - 1).abs() < _AGREE).all() for one in found)
        return next((nudge for nudge, agrees in zip(nudges, agree, strict=True) if agrees), nudges[-1])


def by_autograd(kernel: Kernel, pairs: DirectedPairs, nudge: Tensor | None) -> Tensor:
    """A bound kernel's covariances, from all the columns. The errors of nudging to either side cancel."""
    left, right = pairs.left, pairs.right
    # Each row is paired with each point on the other side, and one way round there may be far fewer such pairs.
    if left.X.shape[-2] * right.points.shape[-2] > right.X.shape[-2] * left.points.shape[-2]:
        return by_autograd(kernel, DirectedPairs(right, left), nudge).mT
    if nudge is None:
        return _differentiated(kernel, left, right, right.points)
    return (
        _differentiated(kernel, left, right, right.points + nudge)
        + _differentiated(kernel, left, right, right.points - nudge)
    ) / 2


def _differentiated(kernel: Kernel, left: Directed, right: Directed, points: Tensor) -> Tensor:
    """Each pair is a batch of its own, so one backward pass gives the gradients of all of them."""
    keep = needs_graph(kernel, left.X, left.V, points)
    with torch.inference_mode(False), torch.enable_grad():
        sides = torch.broadcast_tensors(left.X[..., :, None, :], points[..., None, :, :])
        A, B = (side.clone(memory_format=torch.contiguous_format).requires_grad_() for side in sides)
        with _PlainDistances():
            found = kernel(*(side.reshape(-1, 1, side.shape[-1]) for side in (A, B))).reshape(A.shape[:-1])
        if left.order:
            slopes = directed(gradient_of(found, A, keep or right.order > 0), left.V[..., :, None, :].clone())
            found = found * left.is_value.clone() + slopes
        by_right = gradient_of(found, B, keep) if right.order else None
    found = right.spread(found if keep else found.detach(), -1)
    if by_right is None:
        return found
    return found * right.is_value.mT + directed(right.spread(by_right, -2), right.V[..., None, :, :])


class _PlainDistances(TorchFunctionMode):
    """``torch.cdist`` has no second derivative, so a formula that calls it gets the norms of the differences."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (_norms_of_gaps if func is torch.cdist else func)(*args, **(kwargs or {}))


def _norms_of_gaps(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)
