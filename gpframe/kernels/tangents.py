"""How a tile of covariances moves with each log-hyperparameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.distances import Pairs

if TYPE_CHECKING:
    from gpframe.kernels.base import Kernel

#: In an unconstrained hyperparameter. Small enough for a period that repeats 10,000 times, and far above rounding.
DIFFERENCE_STEP = 2e-6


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


def by_autograd(kernel: "Kernel", pairs: Pairs) -> Linearization:
    """For any bound kernel."""
    with torch.enable_grad():
        tracked = kernel.bind(leaf := kernel.bound_params().requires_grad_()).covariance(pairs.X1, pairs.X2)
    value = tracked.detach()
    return Linearization(
        value,
        lambda W: linalg.pullback(tracked, W, [leaf])[0],
        lambda: by_differences(kernel, pairs, value, range(len(leaf))),
    )


def by_differences(kernel: "Kernel", pairs: Pairs, value: Tensor, indices: range) -> list[Tangent]:
    tangents = []
    for index in indices:
        moved = kernel.bound_params().clone()
        moved[index] += DIFFERENCE_STEP
        tangents.append(Tangent((kernel.bind(moved).covariance(pairs.X1, pairs.X2) - value).div_(DIFFERENCE_STEP)))
    return tangents
