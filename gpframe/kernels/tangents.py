"""How a tile of covariances moves with each log-hyperparameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.distances import Pairs
from gpframe.parameters.component import Component

if TYPE_CHECKING:
    from gpframe.kernels.base import Kernel

#: In an unconstrained hyperparameter. Small enough for a period that repeats 10,000 times, and far above rounding.
DIFFERENCE_STEP = 2e-6
#: Gives a tile from a bound kernel, in place of the kernel's own covariances.
Formula = Callable[["Kernel"], Tensor]


@dataclass(frozen=True)
class Tangent:
    """∂K/∂θ for one parameter, or for a whole vector of length scales.

    With ``pairs``, column k's derivative is ``matrix * Δₖ² * factors[k]``, which is never formed, and
    ``groups`` says which length scale each column belongs to.
    """

    matrix: Tensor
    pairs: Pairs | None = None
    factors: Tensor | None = None
    groups: tuple[int, ...] | None = None

    def times(self, factor: Tensor) -> "Tangent":
        return replace(self, matrix=self.matrix * factor)

    def transposed(self, count: int) -> "Tangent":
        """The mirror image of the first ``count`` columns."""
        return replace(self, matrix=self.matrix[:, :count].mT, pairs=self.pairs and self.pairs.mirrored(count))

    def apply(self, v: Tensor) -> Tensor:
        """(∂K/∂θ) v for a column vector v, with one column of output for each parameter."""
        if self.pairs is None or self.factors is None:
            return self.matrix @ v
        return by_group(self.pairs.weighted_rows(self.matrix, v) * self.factors, self.groups)


@dataclass(frozen=True)
class Linearization:
    """A tile of covariances, with no graph, and its derivatives in the order of the kernel's parameters.

    Attributes:
        pull: From weights W, the gradient of Σ W ∘ K. Call it last, since it reuses the tangents' work.
        tangents: Only the optimiser's curvature uses these, so their errors cannot move its optimum.
    """

    value: Tensor
    pull: Callable[[Tensor], Tensor]
    tangents: Callable[[], list[Tangent]]


def by_group(columns: Tensor, groups: Sequence[int] | None) -> Tensor:
    """Add up, along the last axis, the columns that share a length scale."""
    if groups is None:
        return columns
    index = torch.tensor(groups, device=columns.device)
    return columns.new_zeros(*columns.shape[:-1], max(groups) + 1).index_add_(-1, index, columns)


def contract(W: Tensor, K: Tensor) -> Tensor:
    """Σ W ∘ K, as a vector of one."""
    return W.reshape(1, -1) @ K.flatten()


def needs_graph(*sources: Tensor | Component) -> bool:
    """Whether the caller may differentiate a result that comes from these tensors and bound components."""
    tensors = (source if isinstance(source, Tensor) else source._bound and source._bound[0] for source in sources)
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def gradient_of(values: Tensor, X: Tensor, keep_graph: bool) -> Tensor:
    """The gradient of the values' sum, which is zero if they do not depend on X."""
    if not values.requires_grad:
        return torch.zeros_like(X)
    return torch.autograd.grad(values.sum(), X, retain_graph=True, create_graph=keep_graph, materialize_grads=True)[0]


def along(function: Callable[[Tensor], Tensor], X: Tensor, V: Tensor, keep_graph: bool) -> tuple[Tensor, Tensor]:
    """A function of each row, and its derivative along that row's direction in V.

    A gradient is linear in its seed, so a second backward pass gives this. Forward mode lacks many operations.
    """
    with torch.inference_mode(False), torch.enable_grad():
        X = X if keep_graph and X.requires_grad else X.detach().clone().requires_grad_()
        values = function(X)
        seed = torch.zeros_like(values).requires_grad_()
        slopes = gradient_of(directed(gradient_of(values * seed, X, True), V.clone()), seed, keep_graph)
    return values if keep_graph else values.detach(), slopes


def directed(gradients: Tensor, V: Tensor) -> Tensor:
    """The derivatives along V. A column that V leaves alone need not have one."""
    return (gradients.masked_fill(V == 0, 0.0) * V).sum(-1)


def added(parts: Sequence[Linearization]) -> Linearization:
    """Of a sum of kernels."""
    return Linearization(
        sum((part.value for part in parts[1:]), parts[0].value),
        lambda W: torch.cat([part.pull(W) for part in parts]),
        lambda: [tangent for part in parts for tangent in part.tangents()],
    )


def scaled(base: Linearization, scale: Tensor) -> Linearization:
    """Of a multiple of a kernel, whose log is the first parameter."""
    value = scale * base.value
    return Linearization(
        value,
        lambda W: torch.cat([contract(W, value), scale * base.pull(W)]),
        lambda: [Tangent(value), *(tangent.times(scale) for tangent in base.tangents())],
    )


def by_autograd(kernel: "Kernel", pairs: Pairs, formula: Formula | None = None) -> Linearization:
    """For any bound kernel, or for another formula that depends on it."""
    with torch.enable_grad():
        tracked = _tile(kernel.bind(leaf := kernel.bound_params().requires_grad_()), pairs, formula)
    value = tracked.detach()
    return Linearization(
        value,
        lambda W: linalg.pullback(tracked, W, [leaf])[0],
        lambda: by_differences(kernel, pairs, value, range(len(leaf)), formula),
    )


def by_differences(
    kernel: "Kernel", pairs: Pairs, value: Tensor, indices: range, formula: Formula | None = None
) -> list[Tangent]:
    tangents = []
    for index in indices:
        moved = kernel.bound_params().clone()
        moved[index] += DIFFERENCE_STEP
        tangents.append(Tangent((_tile(kernel.bind(moved), pairs, formula) - value).div_(DIFFERENCE_STEP)))
    return tangents


def _tile(kernel: "Kernel", pairs: Pairs, formula: Formula | None) -> Tensor:
    return kernel.covariance(pairs.X1, pairs.X2) if formula is None else formula(kernel)
