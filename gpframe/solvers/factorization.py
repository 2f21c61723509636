"""An evaluation that is derived from solves with the covariance and its log determinant.

The symbols are those of :mod:`gpframe.solvers.base`.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.kernels.distances import Pairs
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import Evaluation, Gradient, Need, Posterior, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.numerics import rounding_floor


class Factorization(Evaluation):
    """Write :meth:`solve` and :meth:`log_det`. The mean function, predictions and other likelihoods then follow."""

    @abstractmethod
    def solve(self, B: Tensor) -> Tensor:
        """K⁻¹B, where K is the kernel's matrix plus the noise, and B has one row for each row of X."""

    def log_det(self) -> Tensor | float:
        """The log determinant of K."""
        raise self.plan.refusal("give a likelihood", f"{type(self).__name__} has no log_det method")

    @property
    def stable_noise(self) -> Tensor:
        """The noise, raised as the exact solver raises it wherever it would be lost in float64's rounding."""
        floor = rounding_floor(len(self.y), torch.float64, self.problem.rounding_margin)
        return torch.hypot(self.noise, floor * self.kernel.diag(self.problem.X))

    @property
    def right_sides(self) -> Tensor:
        """The columns that every evaluation solves for: the mean function's basis, and then y less its prior mean."""
        return self.problem.mean.columns(self.problem.X, self.y)

    @functools.cached_property
    def solved_sides(self) -> Tensor:
        """K⁻¹ times :attr:`right_sides`. Set it if you solve for them along with other columns, or have saved it."""
        return self.solve(self.right_sides)

    @functools.cached_property
    def regression(self) -> Regression:  # type: ignore[override]
        return Regression(self.problem.mean, self.right_sides.mT @ self.solved_sides)

    def _log_density(self) -> Tensor | float:
        return self.regression.value - 0.5 * (self.log_det() + len(self.y) * math.log(2 * math.pi))

    @functools.cached_property
    def value(self) -> float:  # type: ignore[override]
        return float(self._log_density())

    @functools.cached_property
    def U(self) -> Tensor:
        """A matrix of a few columns, such that the gradient of the value in K is (UUᵀ - K⁻¹)/2.

        Its last column is α. The others are the mean function's share: P is K⁻¹ less their outer products.
        """
        with torch.inference_mode(False):
            return self.solved_sides @ self.regression.transform

    @property
    def KU(self) -> Tensor:
        """K times :attr:`U`, found without K."""
        return self.right_sides @ self.regression.transform

    def kernel_gradient(self, W: Tensor, rows: slice = slice(None)) -> Tensor:
        """The gradient of Σ W ∘ k(X[rows], X) in the kernel's flat parameters."""
        X, total = self.problem.X, torch.zeros_like(self.kernel.bound_params())
        for down, across in linalg.tiles(len(W), len(X), X.device) if len(total) else ():
            total += self.kernel.linearize(Pairs(X[rows][down], X[across])).pull(W[down, across].double().clone())
        return total

    def gradient(self) -> Gradient:
        """By default, autograd differentiates a second evaluation's :meth:`solve` and :meth:`log_det`."""
        way_out = f"{type(self).__name__} has no gradient method, and autograd cannot follow its solve and log_det"
        with torch.inference_mode(False), torch.enable_grad():
            params, noise = (t.clone().requires_grad_() for t in (self.kernel.bound_params(), self.noise))
            try:
                twin = self.plan.evaluate(self.problem.kernel.bind(params), self.y, noise, Need.VALUE)
                assert isinstance(twin, Factorization)
                terms = twin.regression.value, twin.log_det()
                if not all(isinstance(term, Tensor) and term.requires_grad for term in terms):
                    raise self.plan.refusal("give a gradient", way_out)
                found = torch.autograd.grad(terms[0] - 0.5 * terms[1], [params, noise], materialize_grads=True)
            except RuntimeError as error:
                if "grad" not in str(error):  # Only autograd's own complaints are explained.
                    raise
                raise self.plan.refusal("give a gradient", way_out) from error
        return Gradient(found[0], found[1], self.U)

    def posterior(self) -> Posterior:
        """By default, each prediction's variance takes a :meth:`solve`."""
        return Kriging(self)

    # What a non-Gaussian likelihood uses.

    @property
    def alpha(self) -> Tensor:
        return self.U[:, -1]

    def precision_times(self, v: Tensor) -> Tensor:
        """Pv."""
        return self.solve(v[:, None])[:, 0] - self.U[:, :-1] @ (v @ self.U[:, :-1])

    @functools.cached_property
    def _gradient(self) -> Gradient:
        return self.gradient()

    def variances(self) -> Tensor:
        """The latent function's posterior variance at each row. By default it follows from the gradient."""
        return self.noise * (1 - self.noise * self._gradient.precision_diagonal)

    def unexplained(self) -> Tensor | float:
        """The part of those variances that a low-rank basis cannot represent, and that no observation reduces."""
        return 0.0

    def shifted_gradient(self, shift: Tensor) -> Gradient:
        """The gradient, with that of shiftᵀKα added to the kernel's. By default the addition takes O(n²) time."""
        spans = linalg.spans(len(shift), linalg.chunk_rows(len(shift), shift.device))
        added = sum(self.kernel_gradient(torch.outer(shift[rows], self.alpha), rows) for rows in spans)
        return replace(self._gradient, kernel=self._gradient.kernel + added)


class Kriging(Posterior):
    """The textbook posterior, by a factorisation's solves."""

    evaluation: Factorization

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        kernel, spread = self.evaluation.kernel, None
        cross = part.cross(kernel, X, self.problem.X, kernel)
        if uncertainty is Uncertainty.COVARIANCE:
            spread = kernel.matrix(X, X) - cross @ self.evaluation.solve(cross.mT)
        elif uncertainty is Uncertainty.VARIANCE:
            spread = part.variance(kernel, X) - torch.linalg.vecdot(cross, self.evaluation.solve(cross.mT).mT)
        return self.with_mean(X, part, cross @ self.evaluation.U, spread)
