"""Refine Laplace's normal into the one with the greatest ELBO.

Laplace's normal looks only at the mode. Where the likelihood is one-sided, as for zero counts or separable classes,
it puts much of its mass where the data rule it out. The variational normal pays for that mass.

At the optimum the conditions are Laplace's, for the log likelihood averaged over each row's normal (Opper and
Archambeau, 2009). So rounds alternate: find the means for the present variances, then move each pseudo-observation's
precision towards the averaged curvature.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpframe.errors import FactorizationError
from gpframe.model.latent.ascent import Ascent
from gpframe.moments import Moments
from gpframe.solvers.base import Targets

# A fit is given up after this many rounds. Three to six are usual, and 50 for extreme priors.
_MOST_ROUNDS = 200
# The fit has settled when the precisions are within this share of the averaged curvatures, over all rows together.
_TOLERANCE = 0.05
# The precisions move this share of the way in a round. Whole moves overshoot, since the variances answer them.
_FIRST_RATE = 0.8
# The means are found when a Newton step promises less than this many nats.
_MEAN_TOLERANCE = 1e-4
# After this many Newton steps a fresh factorisation is the quicker way on.
_MOST_STEPS = 5


@dataclass(frozen=True)
class Sites(Targets):
    """Pseudo-observations, with the latent function at each row given all the others (EP's cavity)."""

    cavity: Moments = field(kw_only=True)

    @classmethod
    def joined(cls, parts: list["Sites"], rows: list[Tensor]) -> "Sites":
        """From groups that between them hold each row once."""
        order = torch.cat(rows).argsort()
        columns = zip(*((s.y, s.known, s.cavity.mean, s.cavity.variance) for s in parts), strict=True)
        y, known, mean, variance = (torch.cat(column)[order] for column in columns)
        return cls(y, known, cavity=Moments(mean, variance))


def refine(ascent: Ascent) -> Sites:
    """From Laplace's mode to the pseudo-observations whose posterior is the variational one."""
    safe, rate = ascent.likelihood.safe_variance(ascent.y), torch.full_like(ascent.f, _FIRST_RATE)
    used, last_move = torch.zeros_like(rate), torch.zeros_like(rate)
    for _ in range(_MOST_ROUNDS):
        variance, precision = ascent.variances().clamp_min(0), 1 / ascent.targets.known
        ascent.average_over(used := variance.minimum(2 * used + safe))
        found = _find_means(ascent)
        wanted = ascent.local.precision + ascent.least_precision
        move = wanted - precision
        # Precision times variance is a row's share of the effective degrees of freedom.
        if found and (used == variance).all() and move.abs() @ variance < _TOLERANCE * (wanted @ variance):
            without = cavity(Moments(ascent.f, variance), ascent.a, precision, ascent.unexplained())
            return Sites(*_centred(ascent, precision), cavity=without)
        # A row whose precision swings to and fro slows down. So does one whose variance is far beyond the safe one,
        # since its averaged curvature is then very sensitive to that variance.
        rate, last_move = torch.where(move * last_move < 0, rate / 2, (1.2 * rate).clamp_max(_FIRST_RATE)), move
        ascent.factorize(Targets(*_centred(ascent, precision + move * rate / (1 + used / (3 * safe)))))
    raise FactorizationError("The latent function's posterior was not found at these hyperparameters")


def _find_means(ascent: Ascent) -> bool:
    for _ in range(_MOST_STEPS):
        step = ascent.solve_with(ascent.gradient, ascent.local.precision, accuracy=1e-2, most=10)
        if not ascent.step(*step, _MEAN_TOLERANCE):
            return True
    return False


def _centred(ascent: Ascent, precision: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the noise of pseudo-observations that have these precisions, and whose posterior mean is f."""
    return ascent.f + ascent.a / precision, 1 / precision


def cavity(posterior: Moments, a: Tensor, precision: Tensor, unexplained: Tensor | float = 0.0) -> Moments:
    """Each row's normal with its own pseudo-observation divided out."""
    reducible = posterior.variance - unexplained
    without = reducible / (1 - reducible * precision).clamp_min(1e-12)
    return Moments(posterior.mean - without * a, without + unexplained)
