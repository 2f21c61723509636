"""Check a kernel's derivatives against finite differences of its formula."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import warn
from gpframe.kernels.base import Kernel
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import Case, accepts

# The step of a finite difference in an unconstrained hyperparameter.
_STEP = 1e-6
# A kernel that varies very sharply is tried again with this one.
_SHORT_STEP = 1e-8
# An array with more entries than this is moved in as many random directions, and not entry by entry.
_MOST_DIRECTIONS = 6


def differences(
    function: Callable[[Kernel], Tensor], kernel: Kernel, step: float = _STEP
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Directions in a bound kernel's parameters, the function's central difference along each, and its error.

    The error is the gap between the forward and the backward difference. It is large at a kink, as in a ReLU.
    """
    params, rng = kernel.bound_params(), np.random.default_rng(0)
    value = function(kernel)
    for slot in kernel.slots():
        few = slot.size <= _MOST_DIRECTIONS
        for within in np.eye(slot.size) if few else rng.normal(size=(_MOST_DIRECTIONS, slot.size)) / slot.size**0.5:
            direction = torch.zeros_like(params)
            direction[slot.span] = params.new_tensor(within)
            above, below = params + step * direction, params - step * direction
            up, down = function(kernel.bind(above)), function(kernel.bind(below))
            # This is the direction after rounding, which matters for a value as large as a timestamp.
            yield (above - below) / (2 * step), (up - down) / (2 * step), (up + down - 2 * value).abs() / step


def gradient_agrees(function: Callable[[Kernel], Tensor], kernel: Kernel) -> bool:
    """Whether autograd matches finite differences, for a random weighted sum of the function's values."""
    params = kernel.bound_params().clone().requires_grad_()
    value = function(kernel.bind(params))
    weights = value.new_tensor(np.random.default_rng(0).normal(size=tuple(value.shape)))
    (gradient,) = torch.autograd.grad((weights * value).sum() + 0 * params.sum(), params)
    return any(
        all(
            (gradient @ direction - (weights * slope).sum()).abs()
            <= (weights.abs() * (1e-4 * slope.abs() + error + 1e-7 * value.abs().max())).sum()
            for direction, slope, error in differences(function, kernel, step)
        )
        for step in (_STEP, _SHORT_STEP)
    )


def gradients(case: Case) -> None:
    few = case.X[:5]
    continuous = not any(node.category_codes for node in case.kernel.walk())  # Codes have no derivative.
    for kernel in case.variants[:2]:
        X, params = few.clone().requires_grad_(), kernel.bound_params().clone().requires_grad_()
        total = kernel.bind(params)(X, X).sum() + 0 * (params.sum() + X.sum())
        require(
            all(
                gradient.isfinite().all()
                for gradient in torch.autograd.grad(total, [params, X] if continuous else [params])
            ),
            "its gradient is NaN or infinite at repeated rows (zero distance). Subclass gp.Radial, or mask the root",
        )
        require(
            gradient_agrees(lambda bound: bound(few, few), kernel),
            "its gradient disagrees with finite differences. Keep the hyperparameters as tensors",
        )


def second_derivative(case: Case) -> None:
    """Such a kernel still fits and predicts rightly, so this is only a warning."""
    kernel, x = case.variants[0], case.X[:1]

    def curvature(step: float) -> Tensor:
        pair = torch.cat([x + step, x - step])
        K = kernel(pair, pair)
        return (K[0, 0] - K[0, 1] - K[1, 0] + K[1, 1]) / (2 * step) ** 2

    if not accepts(kernel, torch.cat([x + 1e-3, x - 1e-3])):  # Its inputs are not continuous here.
        return
    coarse, fine = curvature(1e-3), curvature(1e-4)
    # A rough kernel has no second derivative, and one that is lost in rounding cannot be compared.
    if not (close(coarse, fine, 0.01) and fine > 1e-4 * kernel(x, x).abs().max()):
        return
    shifts = x.new_zeros(2, requires_grad=True)
    try:
        first = torch.autograd.grad(kernel(x + shifts[0], x + shifts[1]).sum(), shifts, create_graph=True)[0]
        found = torch.autograd.grad(first[0], shifts)[0][1]
    except RuntimeError:  # Whoever asks for a second derivative gets this error too, and no wrong number.
        return
    if not close(found, fine, 0.01):
        warn(
            f"{case.kernel.name()}: at zero distance, autograd gives {found:.3g} for ∂²k/∂x∂x', which is {fine:.3g}. "
            "Hessians of predictions will be wrong at the training rows. Subclass gp.Radial, and do not mask the root"
        )
