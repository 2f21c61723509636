"""The covariances of any kernel's values and slopes by autograd, and whether its functions have slopes at all.

They do if γ(h), the variance of f(x + h) - f(x), falls like h² as h goes to zero. That is read off the formula.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpframe.kernels.base import Kernel
from gpframe.kernels.directions import Directed, DirectedPairs
from gpframe.kernels.tangents import directed, gradient_of, needs_graph

# The steps h are these powers of two, which reach any length scale from 1e-12 to 1e15.
_POWERS = (-60, 50)
# The power of h is measured where γ first passes this share of the variance, which is well clear of rounding.
_FINE = 1e-9
# It is measured at this share too, since a small constant under a root makes a rough formula smooth up close.
_COARSE = 1e-5
# The power of a smooth kernel is at least this. At the coarse level, a Matérn has 1.99 for ν = 3/2 and 1.85 for ν = 1.
_LEAST_POWER = 1.92
# At the coarse level, an RBF's γ is a parabola to within this share, and that of a Matérn 3/2 is not.
_PARABOLA = 3e-4
# Nudges, as multiples of the step at the fine level. The last must clear any clamp that the formula has near zero.
_NUDGES = (0.0, 1 / 8, 2.0)
# A nudge is long enough if it gives a slope the variance that the longest gives, to within this share.
_AGREE = 1e-3


class Variogram:
    """γ along each column of a bound kernel's input, from one point. Its rows are the steps."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, point: Tensor) -> None:
        self.kernel, self.point = kernel, point.detach()
        self.steps = torch.arange(*_POWERS, dtype=point.dtype, device=point.device).exp2()
        start, columns = self.point[None], []
        variance = kernel(start, start)[0, 0]
        for unit in torch.eye(len(point), dtype=point.dtype, device=point.device):
            ends = (start + self.steps[:, None] * unit)[:, None]
            # Each end is a batch of its own, since far ones would cost the near ones their digits in a shared centring.
            columns.append((variance + kernel(ends, ends) - 2 * kernel(start.expand_as(ends), ends)).flatten())
        self.values = torch.stack(columns, 1).nan_to_num(0.0, 0.0, 0.0)
        self._fine = _FINE * variance
        # A large constant in the formula must not push the coarse level out to where the kernel has levelled off.
        self._coarse = (_COARSE * self.values.amax(0).minimum(variance)).maximum(self._fine)

    def _first_above(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """For each column: whether γ passes this level, and at which step."""
        passes, step = (self.values[:-1] > level).max(0)
        return passes, step[None]

    def rough(self) -> Tensor:
        """For each column, whether the functions have no slope along it."""
        found = []
        for passes, step in map(self._first_above, (self._fine, self._coarse)):
            # The gap is what the step became when it was added to the point.
            gaps = ((self.point + self.steps[step + i]) - self.point for i in (0, 1))
            (low, high), (short, long) = (self.values.gather(0, step + i) for i in (0, 1)), gaps
            lost = (self.point + self.steps[step] == self.point) | (long == short)
            found.append(passes & (lost | (high < low * (long / short) ** _LEAST_POWER))[0])
        return found[0] | found[1]

    def difference_steps(self) -> Tensor:
        """For each column, a step over which a difference is nearly a slope, and is not lost in rounding.

        That is the step at the coarse level, unless γ is no parabola there, as for a Matérn 3/2.
        """
        (passes, coarse), (_, finer) = map(self._first_above, (self._coarse, (self._fine * self._coarse).sqrt()))
        low, high = (self.values.gather(0, coarse + i) for i in (0, 1))
        step = coarse.where((high / (4 * low) - 1).abs() < _PARABOLA, finer)
        return self.steps[step[0]].where(passes, 1.0)

    def nudge(self) -> Tensor | None:
        """How far to move pairs apart, if autograd gets the formula's derivatives wrong where their distance is zero.

        It does if the formula takes a root or an absolute value of the distance, as most Matérn formulas do.
        """
        passes, step = self._first_above(self._fine)
        smooth = passes & ~self.rough()
        units = torch.eye(len(self.point), dtype=self.point.dtype, device=self.point.device)[smooth][:, None]
        side = Directed(self.point.expand_as(units), units, torch.zeros_like(units[..., :1]), 1)
        nudges = [share * smooth * self.steps[step[0]] if share else None for share in _NUDGES]
        if not len(units):
            return None
        with torch.no_grad():
            found = [by_autograd(self.kernel, DirectedPairs(side, side), nudge) for nudge in nudges]
        agree = (torch.allclose(one, found[-1], _AGREE, 0.0) for one in found)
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
