"""The covariance between outputs, as a kernel on the column that holds each row's output."""

import functools
from dataclasses import dataclass, field, replace

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.distributions import constraints

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Linearization, Tangent
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class Coregion(Kernel):
    """k = B[i, j] for B = L diag(variance) Lᵀ: the covariance of outputs i and j, read from one column.

    The column is a category, or holds the numbers 0, 1, 2, ... L has ones on its diagonal and ``loading`` below it,
    row by row. So each output is a weighted sum of the earlier outputs' own parts, plus a part of its own.
    Multiply it with a kernel on the other columns, whose shape the outputs then share.

    >>> Coregion(variance=[1.0, 0.25], loading=-2.0).compute([0, 1])
    array([[ 1.  , -2.  ],
           [-2.  ,  4.25]])
    """

    category_codes = True
    positional = ("count",)
    variance = Hyper(1.0, "variance", size="count")
    loading = Hyper(0.0, constraint=constraints.real, size="loadings")

    class Settings(hyperparameters.Settings):
        count: int = Field(default=2, ge=2, le=1000, description="The number of outputs.")
        rank: PositiveInt | None = Field(
            default=None, description="Only this many of the first outputs pass their parts on. By default all do."
        )

        @property
        def leaders(self) -> int:
            """How many columns of L have loadings."""
            return self.count - 1 if self.rank is None else min(self.rank, self.count - 1)

        @property
        def loadings(self) -> int:
            return self.leaders * (2 * self.count - self.leaders - 1) // 2

    def check_inputs(self, X: Tensor) -> None:
        if X.shape[-1] != 1:
            raise InputError(f"Coregion takes one column, but sees {X.shape[-1]}. Choose it with columns=[...]")
        if (bad := (X.round() != X) | (X < 0) | (self.settings.count <= X)).any():
            row = int(bad.nonzero()[0, 0])
            raise InputError(
                f"Coregion has count={self.settings.count}, so its column must hold that many categories, or whole "
                f"numbers from 0 to {self.settings.count - 1}. Row {row} has {X[row].item():g}"
            )

    def example_inputs(self, X: Tensor) -> Tensor:
        return (3 * X.abs()).floor().remainder(self.settings.count)

    def _places(self) -> Tensor:
        """The row and the column in L of each loading."""
        return torch.tril_indices(self.settings.count, self.settings.leaders, -1, device=self.variance.device)

    def _mixing(self) -> Tensor:
        identity = torch.eye(self.settings.count, dtype=self.variance.dtype, device=self.variance.device)
        return identity.index_put(tuple(self._places()), self.loading)

    def between(self) -> Tensor:
        """A bound kernel's B."""
        return ((L := self._mixing()) * self.variance) @ L.mT

    def derivatives(self) -> Tensor:
        """The derivative of B in each entry of its flat vector, along a first axis."""
        L, (rows, columns) = self._mixing().mT, self._places()
        step = self.variance[columns] * self.variance.new_tensor(self.hypers["loading"].scale)
        half = torch.eye(len(L), dtype=L.dtype, device=L.device)[rows, :, None] * (step[:, None] * L[columns])[:, None]
        return torch.cat([self.variance[:, None, None] * L[:, :, None] * L[:, None], half + half.mT])

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.between()[_codes(X1)] @ self._indicators(X2).mT

    def diagonal(self, X: Tensor) -> Tensor:
        return self.between().diagonal()[_codes(X)]

    def features(self, X: Tensor) -> Tensor:
        return (self._mixing() * self.variance.sqrt())[_codes(X)]

    def coordinates(self, X: Tensor) -> Tensor:
        # An output says as much about another whether the two move together or apart.
        B = self.between().detach()
        sizes, axes = torch.linalg.eigh(B.abs() / torch.outer(*[B.diagonal().sqrt()] * 2))
        return (axes * sizes.relu().sqrt())[_codes(X)]

    def _indicators(self, X: Tensor) -> Tensor:
        return (_codes(X)[..., None] == torch.arange(self.settings.count, device=X.device)).to(self.variance.dtype)

    def _linearize(self, pairs: Pairs) -> Linearization:
        first, second = self._indicators(pairs.X1), self._indicators(pairs.X2)
        value, derivatives = first @ self.between() @ second.mT, functools.cache(lambda: self.derivatives().flatten(1))
        return Linearization(
            value,
            lambda W: derivatives() @ (first.mT @ W @ second).reshape(-1, self.settings.count**2).sum(0),
            lambda: [_AllTangents(torch.ones_like(value), first=first, second=second, derivatives=derivatives())],
        )

    def linearization_cost(self) -> int:
        return 2


def _codes(X: Tensor) -> Tensor:
    return X[..., 0].detach().long()


@dataclass(frozen=True)
class _AllTangents(Tangent):
    """∂K/∂θ for every parameter at once: ``matrix`` times the entry of ∂B/∂θ for each pair of rows' outputs."""

    first: Tensor = field(kw_only=True)
    second: Tensor = field(kw_only=True)
    derivatives: Tensor = field(kw_only=True)

    def transposed(self, count: int) -> "_AllTangents":
        return replace(self, matrix=self.matrix[:, :count].mT, first=self.second[:count], second=self.first)

    def apply(self, v: Tensor) -> Tensor:
        by_output = self.matrix @ (self.second * v)
        return (self.first[..., None] * by_output[..., None, :]).flatten(-2) @ self.derivatives.mT
