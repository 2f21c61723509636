"""Training data, checked and copied."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.inputs import Layout, as_matrix, as_variances, as_vector

# The share of repeated inputs whose y must agree exactly before the repeats are taken for copies.
_UNANIMOUS = 0.9


@dataclass(frozen=True)
class Data:
    """Rows of X and y, with each row's known noise variance, all in float64."""

    X: Tensor
    y: Tensor
    y_var: Tensor
    layout: Layout
    #: If copied rows were dropped, the row that now stands for each of the user's.
    kept_as: Tensor | None = None

    @classmethod
    def read(cls, X: Any, y: Any, y_var: Any, device: torch.device) -> "Data":
        """Private copies, so that nothing the caller does later can change a model."""
        matrix = as_matrix(X, "X")
        vector = as_vector(y, "y", len(matrix))
        known = as_variances(0.0 if y_var is None else y_var, "y_var", len(matrix))
        X_, y_, known = (t.detach().to(device, copy=True).contiguous() for t in (matrix, vector, known))
        return cls(X_, y_, known, Layout.of(X, matrix))

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Data":
        return Data(self.X[rows], self.y[rows], self.y_var[rows], self.layout)

    def without_copies(self) -> "Data":
        """Keep one of each repeated row, if the repeats are copies and not fresh measurements.

        Where repeats of an input nearly always have the very same y, as in a bootstrap sample or after
        a careless join, the likelihood takes them for proof that there is no noise.
        """
        y = self.y.cpu().numpy()
        if self.y_var.any() or len(np.unique(y)) == len(y):
            return self
        _, first, group, counts = np.unique(_row_keys(self.X), True, True, True)
        unanimous = np.bincount(group, y != y[first][group]) == 0
        if not (counts > 1).any() or unanimous[counts > 1].mean() < _UNANIMOUS:
            return self
        stand_in = np.where(unanimous[group], first[group], np.arange(len(y)))
        rows, kept_as = (
            torch.as_tensor(a, device=self.y.device) for a in np.unique(stand_in, return_inverse=True)
        )
        return replace(self.take(rows), kept_as=kept_as)


def _row_keys(X: Tensor) -> np.ndarray:
    """A 64-bit hash of each row, which sorts far quicker than the rows themselves."""
    keys = np.zeros(len(X), np.uint64)
    for column in X.unbind(1):
        keys ^= (column + 0.0).cpu().numpy().view(np.uint64)  # Adding zero turns -0.0 into 0.0.
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # The mixer of SplitMix64.
            keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(multiplier)
    return keys
