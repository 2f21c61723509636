"""Noise whose size differs from row to row, and whose distribution is a mixture of normals."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg

#: In place of a column of X: the noise varies with the predicted value.
PREDICTION = -1


@dataclass(frozen=True)
class NoiseCurve:
    """The log of a factor on the noise variance, along one input. It is straight between knots, and level beyond."""

    column: int
    knots: tuple[float, ...]
    values: tuple[float, ...]

    def __call__(self, X: Tensor, mean: Tensor) -> Tensor:
        at = mean if self.column == PREDICTION else X[:, self.column]
        return linalg.interpolate(at, X.new_tensor(self.knots), X.new_tensor(self.values))


@dataclass(frozen=True)
class Noise:
    """The noise of a row is √(noise_var · scale) times a draw from a mixture with mean 0 and variance 1.

    Attributes:
        curves: Their sum is the log of the scale, whose average over the training rows is 1.
        weights: The mixture's normals' probabilities.
        means: Their means.
        variances: Their variances.
        reach: The least and the greatest draw that the rows showed, if there are several normals.
        margin: A factor on a new observation's variance, since the above fit the training rows a little too well.
        level: A factor on every row's scale, where the residuals call for other noise than the solver's best.
    """

    curves: tuple[NoiseCurve, ...] = ()
    weights: tuple[float, ...] = (1.0,)
    means: tuple[float, ...] = (0.0,)
    variances: tuple[float, ...] = (1.0,)
    reach: tuple[float, float] | None = None
    margin: float = 1.0
    level: float = 1.0

    @property
    def is_normal(self) -> bool:
        return len(self.weights) == 1

    def scale(self, X: Tensor, mean: Tensor) -> Tensor:
        return sum((curve(X, mean) for curve in self.curves), torch.zeros_like(mean)).exp() * self.level

    def normals(self, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, means and variances for noise of this variance, along a new first axis."""
        weights, means, variances = variance.new_tensor([self.weights, self.means, self.variances]).reshape(
            3, -1, *[1] * variance.ndim
        )
        return weights, means * variance.sqrt(), variances * variance


def normal_terms(gap: Tensor, variance: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """A normal's log density at this distance from its mean, its slope in the mean, and minus its curvature.

    Where ``sides`` is -1 or 1, they are those of the probability of lying at least that low or that high.
    """
    precision = 1 / variance
    slope = gap * precision
    log_density = -0.5 * (gap * slope + torch.log(2 * math.pi * variance))
    if sides is None:
        return log_density, slope, precision
    z = -sides * gap * precision.sqrt()
    log_mass, exact = torch.special.log_ndtr(z), sides == 0
    mills = math.sqrt(2 / math.pi) / torch.special.erfcx(-z / math.sqrt(2))
    return (
        torch.where(exact, log_density, log_mass),
        torch.where(exact, slope, sides * mills * precision.sqrt()),
        torch.where(exact, precision, (mills * (mills + z)).clamp(0, 1) * precision),
    )
