"""Predictions from a dense Cholesky factor, at one setting of the hyperparameters or at several at once.

The symbols are those of :mod:`gpframe.solvers.base`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpframe.kernels.stacks import stack_of
from gpframe.means import StackedRegression
from gpframe.moments import Moments
from gpframe.solvers.base import Posterior, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.triangle import Triangle


class DensePosterior(Posterior):
    """The textbook formulas, which broadcast over any leading axis of the kernel and the factors."""

    kernel: Any
    #: It has the factor ``L`` and the matrix ``U``.
    factors: Any

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        kernel, spread = self.kernel, None
        cross = part.cross(kernel, X, self.problem.X, kernel)
        if uncertainty is not Uncertainty.NONE:
            whitened = self.factors.L.solve_queries(cross.mT)
            if uncertainty is Uncertainty.COVARIANCE:
                spread = kernel.matrix(X, X) - whitened.mT @ whitened
            else:
                spread = part.variance(kernel, X) - torch.linalg.vecdot(whitened, whitened, dim=-2)
        return self.with_mean(X, part, cross.matmul(self.factors.U), spread)


class StackedPosterior(DensePosterior):
    """Several posteriors of the same rows and mean function. Its predictions have a leading axis for them.

    On few rows a prediction costs what its calls to torch do, so this is nearly as quick as one of them alone.
    """

    def __init__(self, posteriors: Sequence[DensePosterior]) -> None:
        self.problem, self.kernel = posteriors[0].problem, stack_of([one.kernel for one in posteriors])
        self.factors = _StackedFactors([one.factors for one in posteriors])
        self.regression = StackedRegression([one.regression for one in posteriors])


class _StackedFactors:
    def __init__(self, each: Sequence[Any]) -> None:
        self._each, self.U = each, torch.stack([factors.U for factors in each])

    @functools.cached_property
    def L(self) -> Triangle:
        """A mean does not need it, and a loaded model may have to factorise for it."""
        with torch.inference_mode(False):
            return Triangle((torch.stack([factors.L.dense().double() for factors in self._each]),))
