"""How a tile of covariances moves with each log-hyperparameter.

These feed the optimiser's curvature estimate only. Gradients come from autograd, so an error here
could slow a fit but never move its optimum.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tangent:
    """∂K/∂θ for one parameter, or for a whole vector of length scales.

    With ``points`` (Z1, Z2), column k's derivative is ``-2 * matrix * (Z1[:, k] - Z2[:, k].T)**2``, which is
    never formed, and ``groups`` says which length scale each column belongs to.
    """

    matrix: Tensor
    points: tuple[Tensor, Tensor] | None = None
    groups: tuple[int, ...] | None = None

    @torch.no_grad()
    def times(self, factor: Tensor) -> "Tangent":
        return replace(self, matrix=self.matrix * factor)

    def transposed(self, count: int) -> "Tangent":
        """The mirror image of the first ``count`` columns."""
        points = self.points and (self.points[1][:count], self.points[0])
        return Tangent(self.matrix.detach()[:, :count].mT, points, self.groups)

    @torch.no_grad()
    def apply(self, v: Tensor) -> Tensor:
        """(∂K/∂θ) v for a column vector v, with one column of output for each parameter."""
        if self.points is None:
            return self.matrix @ v
        Z1, Z2 = self.points
        d, vZ = Z1.shape[-1], v * Z2
        total, first, second = (torch.cat([v, vZ, vZ * Z2], -1).mT @ self.matrix.mT).mT.split([1, d, d], -1)
        columns = -2 * ((Z1 * total - 2 * first) * Z1 + second)
        if self.groups is None:
            return columns
        groups = torch.tensor(self.groups, device=v.device)
        return columns.new_zeros(*Z1.shape[:-1], max(self.groups) + 1).index_add_(-1, groups, columns)


@dataclass(frozen=True)
class Linearization:
    """A tile of covariances and its tangents, in the order of the kernel's parameters."""

    value: Tensor
    tangents: list[Tangent]
