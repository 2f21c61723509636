"""Normal noise with a variance of its own for each group of rows."""

from typing import Self

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor

from gpframe.likelihoods.gaussian import Gaussian
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class GroupedGaussian(Gaussian):
    """y ~ Normal(f, noise_var · noise_factor[g]), where g = 0, 1, 2, ... is the last column of X.

    The groups are a model's outputs, or its values and its slopes along each column.
    """

    noise_factor = Hyper(1.0, size="count")

    class Settings(hyperparameters.Settings):
        count: PositiveInt = Field(default=2, description="The number of groups.")

    @staticmethod
    def groups_of(X: Tensor) -> Tensor:
        return X[..., -1].detach().long()

    def variances(self) -> Tensor:
        """Once bound, each group's noise variance."""
        return self.noise_var * self.noise_factor

    def exponents(self) -> np.ndarray:
        """The power of each hyperparameter in each group's variance, with a row for each group."""
        return np.hstack([np.eye(self.settings.count), np.ones((self.settings.count, 1))])

    def at_rows(self, X: Tensor, mean: Tensor) -> Self:
        twin = self._shallow()
        twin._values = {**self._values, "noise_var": self.variances()[self.groups_of(X)]}
        return twin
