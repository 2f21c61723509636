"""Conjugate gradients on A = TKTᵀ, for many columns at once, so that they share each pass over K.

With σ² the noise, a residual r leaves errors e in the means at the training rows, and |e / σ| ≤ |r / σ|. The posterior
variances there, over σ², add up to the effective degrees of freedom. So |r / σ| over the root of that number bounds
the root mean square error, in units of the root mean square standard deviation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.covariance import Covariance, indefinite
from gpframe_cg.preconditioner import Block, Preconditioner
from gpframe_cg.products import Product, QuickProduct

# Single precision is used if it changes A by less than this. Each refinement then gains at least a digit.
_TOLERABLE_ERROR = 0.05
# It is given up if a refinement leaves more than this share of a residual.
_SLOWEST_REFINEMENT = 0.5
# A refinement aims at this share of the goal, so that its own rounding seldom calls for another.
_AIM = 0.7
# A correction's rounding is taken to be up to this many times what the first solution's would suggest.
_DRIFT_MARGIN = 3.0


class ConvergenceError(gp.GPFrameError, ValueError):
    """Conjugate gradients did not reach the tolerance."""


@dataclass(frozen=True)
class Columns:
    """The right sides of Kx = b + T⁻¹ε, and when each counts as solved.

    Attributes:
        goal: The size to which each residual r must fall.
        strict: Whether that size is |r / σ|, in double precision. Otherwise it is |Tr|, which serves quadratic forms.
    """

    b: Tensor
    epsilon: Tensor
    goal: Tensor
    strict: Tensor

    @classmethod
    def of(cls, b: Tensor, goal: Tensor, strict: bool, epsilon: Tensor | None = None) -> "Columns":
        epsilon = torch.zeros_like(b) if epsilon is None else epsilon
        return cls(b, epsilon, goal, torch.full_like(goal, strict, dtype=torch.bool))

    @classmethod
    def joined(cls, *parts: "Columns") -> "Columns":
        return cls(*(torch.cat(fields, -1) for fields in zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Solution:
    """The columns x, and the course of the iteration.

    Attributes:
        residual: b - Kx, for the columns that have no ε.
        steps: The step sizes, with a row for each iteration. A column's are zero once it has converged.
        ratios: Likewise, the factors by which the squared residuals fell.
    """

    x: Tensor
    residual: Tensor
    steps: Tensor
    ratios: Tensor

    def mean_log(self, column: int) -> float:
        """εᵀ log(A) ε / εᵀε, by Gauss quadrature on the Lanczos matrix, of which the steps give a bidiagonal root."""
        steps, ratios = self.steps[:, column].cpu(), self.ratios[:, column].cpu()
        steps, ratios = steps[steps > 0], ratios[steps > 0]
        root = (torch.ones_like(steps).diag() + ratios[:-1].sqrt().diag(-1)) / steps.sqrt()
        vectors, sizes, _ = torch.linalg.svd(root)
        return float(2 * vectors[0].square() @ sizes.log())


class System:
    """K at one setting of the hyperparameters, with its preconditioner. ``rough`` allows single precision."""

    def __init__(self, K: Covariance, blocks: Sequence[Block], rough: bool) -> None:
        self.K, self.T, self._root_noise = K, Preconditioner(K, blocks, rough), K.noise.sqrt()[:, None]
        order = torch.cat([block.own for block in blocks])
        self._precise, quick = Product(K.kernel, K.X, order), QuickProduct(K.kernel, K.X, order)
        # Errors of this size in each entry make a random matrix, whose norm grows with the root of n.
        tolerable = quick.error * math.sqrt(len(order)) * self.T.precision < _TOLERABLE_ERROR
        self._usual = quick if rough and tolerable else self._precise

    def solve(self, columns: Columns, most: int) -> Solution:
        """Reach each goal in ``most`` iterations, or raise. Strict columns are refined from float64 residuals."""
        product, (strict,) = self._usual, columns.strict.nonzero(as_tuple=True)
        first = self._iterate(product, columns, most)
        x, r, spent, before = first.x, first.residual, len(first.steps), torch.full_like(columns.goal, torch.inf)
        while product is not self._precise and len(strict):
            believed = r.clone()
            r[:, strict] = columns.b[:, strict] - self._times(self._precise, x[:, strict])
            left, drift = self._size(r), self._size(r - believed) / x.norm(dim=0)
            if not len(strict := strict[~(left <= columns.goal)[strict]]):
                break
            if not (left < _SLOWEST_REFINEMENT * before)[strict].all():
                product = self._precise
            goal = columns.goal[strict]
            more = self._iterate(product, Columns.of(r[:, strict], _AIM * goal, True), most, spent)
            x[:, strict] += more.x
            r[:, strict] = more.residual
            if spent == len(first.steps):
                # The first residual has shown how far rounding leads a solution astray for its size. If the
                # correction is far too small to do so, another pass in double precision would show nothing.
                doubt = _DRIFT_MARGIN * drift[strict] * more.x.norm(dim=0)
                strict = strict[~(self._size(more.residual) + doubt <= goal)]
            spent, before = spent + len(more.steps), left
        return first

    def solve_precisely(self, columns: Columns, most: int) -> Solution:
        """The same with every pass in double precision."""
        return self._iterate(self._precise, columns, most)

    def _size(self, residual: Tensor) -> Tensor:
        return (residual / self._root_noise).norm(dim=0)

    def _times(self, product: Product, V: Tensor) -> Tensor:
        return product(V) + self.K.noise[:, None] * V

    def _iterate(self, product: Product, columns: Columns, most: int, spent: int = 0) -> Solution:
        T, x, r = self.T, torch.zeros_like(columns.b), columns.b.clone()
        epsilon, random = columns.epsilon.clone(), columns.epsilon.any(0)
        direction = epsilon + T.times(r)
        size, steps, ratios = direction.square().sum(0), list[Tensor](), list[Tensor]()
        # The product's error adds this times |x| to a strict residual, so going on below that gains nothing.
        rounding = product.error * self._root_noise.reciprocal().norm()
        active = (size != 0).nonzero()[:, 0]  # At least one step is taken, which the quadrature needs.
        left = torch.full_like(size, torch.inf)
        while len(active):
            if spent + len(steps) >= most:
                raise _failure(most, float((left / columns.goal)[active].max()))
            d = T.transposed_times(direction[:, active])
            Kd = self._times(product, d)
            step = size[active] / (d * Kd).sum(0)
            if not ((step > 0) & step.isfinite()).all():
                raise indefinite()
            x[:, active] += step * d
            r[:, active] -= step * Kd
            whitened = epsilon[:, active] + T.times(r[:, active])
            # A probe's residual is kept whitened. As the difference of ε and Tr it would stall at T's rounding.
            epsilon[:, active], r = whitened * random[active], r * ~random
            ratio = whitened.square().sum(0) / size[active]
            direction[:, active] = whitened + ratio * direction[:, active]
            size[active] *= ratio
            steps.append(torch.zeros_like(size).index_copy(0, active, step))
            ratios.append(torch.zeros_like(size).index_copy(0, active, ratio))
            left = torch.where(columns.strict, self._size(r), size.sqrt())
            reachable = columns.goal.maximum(columns.strict * rounding * x.norm(dim=0))
            active = active[~(left <= reachable)[active]]
        none = size.new_zeros(0, len(size))
        return Solution(x, r, torch.vstack([none, *steps]), torch.vstack([none, *ratios]))


def _failure(most: int, excess: float) -> ConvergenceError:
    distance = f": a residual is still {excess:,.1f} times its tolerance" * math.isfinite(excess)
    return ConvergenceError(
        f"The cg solver did not converge in {most} iterations{distance}. "
        "Use gpframe_cg.CG with a larger num_neighbors, rank or max_iterations, or raise noise_var"
    )
