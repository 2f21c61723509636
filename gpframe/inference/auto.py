"""The mode and, where the rows leave the hyperparameters uncertain, a few more settings to average over.

H is the information at the mode, and P is the prior's share of it. The rows determine tr(I - H⁻¹P) hyperparameters,
which is MacKay's effective number. Like a coefficient of a linear regression, each of those adds about 1/n to the
variance of a prediction. So that number over n is the share of the variance that a point estimate leaves out.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpframe.fitting import newton
from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference, Mode, Result
from gpframe.inference.laplace import inverse_root, unbounded, widths
from gpframe.inference.normals import sigma_points
from gpframe.inference.target import Target
from gpframe.model.joint import Model
from gpframe.parameters.matrices import LowRank, Matrix, identity, solve

# With less than this share of the variance left out, a 95% interval loses under a quarter of a point of coverage.
_NEGLIGIBLE = 0.02
# There is a pair of members for each such share of the variance, so that few pairs only ever estimate a small term.
_SHARE_A_PAIR = 0.025
# One pair would move all the hyperparameters in step.
_FEWEST_PAIRS = 2
# More pairs than this changed neither coverage nor CRPS, even with eight rows.
_MOST_PAIRS = 6
# Without a Gaussian likelihood, each pair costs nearly as much as the search for the mode.
_MOST_LATENT_PAIRS = 2
# A member's log density may be this many standard deviations lower than is typical of a draw.
_UNUSUAL = 3.0
# A member that is lower still moves towards the mode, at most this many times before the mode takes its place.
_RETREATS = 4
# One retreat keeps at least this share of the distance. Beyond a cliff, the density says little of where its edge is.
_LEAST_KEPT = 0.3


@dataclass(frozen=True)
class AutoInference(Inference):
    """MAP, with predictions averaged over the hyperparameters' posterior where that changes the intervals."""

    name = "auto"
    seeks_modes = False

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        varied = _varied(mode.model)
        missing = effective_number(mode, varied) / mode.rows if varied.any() else 0.0
        if not missing >= _NEGLIGIBLE:
            return Result(mode.x, mode.converged)
        most = _MOST_PAIRS if mode.model.likelihood.conjugate else _MOST_LATENT_PAIRS
        pairs = min(max(math.ceil(missing / _SHARE_A_PAIR), _FEWEST_PAIRS), most)
        # The mode is a member too, and adds no spread. And with n rows the posterior is more like Student's t than a
        # normal, which makes its variance larger by about 2/n.
        widening = math.sqrt((1 + 0.5 / pairs) * (1 + 2 / mode.rows))
        centre, information, _ = unbounded(target := Target(mode.model, tick, "averaging"), mode)
        root = _root(information, varied)
        points = widening * sigma_points(pairs, root.shape[1])
        offsets, placed_at = self._offsets(target, centre, root, information, points)
        top, members = target.value(centre), [mode.x]
        for offset, z in zip(offsets, points, strict=True):
            u = _typical(target, centre, offset, top, z)
            members.append(mode.x if u is None else target.constrain(u))
        return Result(mode.x, mode.converged, members=np.array(members), placed_at=placed_at)

    def _offsets(
        self, target: Target, centre: np.ndarray, root: Matrix, information: Matrix, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each member's offset from the mode, and the mode that they were worked out for."""
        return np.array([root @ _tilted(target, centre, root, z) for z in points]), centre

    def after(self, earlier: Result) -> Inference:
        return _Continued(earlier)


@dataclass(frozen=True)
class _Continued(AutoInference):
    """Keeps the earlier offsets, which spares their gradients, until the mode has moved a standard deviation."""

    earlier: Result

    def _offsets(
        self, target: Target, centre: np.ndarray, root: Matrix, information: Matrix, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        members, then, now = self.earlier.members, self.earlier.placed_at, centre
        alike = members is not None and members[1:].shape == (len(points), len(now)) and not target.bounded.any()
        if alike and members is not None and then is not None and (now - then) @ information @ (now - then) < 1:
            return members[1:] - members[0], then
        return super()._offsets(target, centre, root, information, points)


def _varied(model: Model) -> np.ndarray:
    """Which free values to average over.

    Under a log link the mean of y grows with exp(variance / 2), whose average over a log-normal variance is infinite.
    So unless the mean of y is the latent function itself, the kernel's variances stay at their mode.
    """
    slots = [slot for slot in model.space.free_slots for _ in range(slot.size)]
    amplitudes = np.array([slot.owner.kind == "kernel" and slot.hyper.unit == "variance" for slot in slots])
    return ~amplitudes | model.likelihood.additive


def _root(information: Matrix, varied: np.ndarray) -> Matrix:
    """A root of the varied values' covariance given the others, with a row of zeros for each of those."""
    if isinstance(information, LowRank):
        found = information.spectrum(varied)
        own, rest = widths(found.values), widths(np.array(found.rest))
        return LowRank(found.scale * rest, found.axes * found.scale, (own - rest)[:, None] * found.axes)
    root = np.zeros((len(varied), varied.sum()))
    root[varied] = inverse_root(information[varied][:, varied])
    return root


def effective_number(mode: Mode, varied: np.ndarray) -> float:
    """How many of the varied hyperparameters the rows determine, and not the prior."""
    root, space = _root(mode.information, varied), mode.model.space
    if isinstance(root, LowRank):
        left_to_prior = (root.T @ (space.low_rank_precision(mode.x) @ root)).diagonal()[varied]
    else:
        left_to_prior = (space.prior_precision(mode.x) @ root * root).sum(0)
    return float(np.clip(1 - left_to_prior, 0, 1).sum())


def _tilted(target: Target, centre: np.ndarray, root: Matrix, z: np.ndarray) -> np.ndarray:
    """Half a quasi-Newton step from z towards the mode of the posterior times exp(z·w), in whitened coordinates w.

    If the normal is right, that mode is z itself. Otherwise it is further out along a flat tail, and nearer under a
    cliff. Where the normal's variance is off by a factor, the mode moves by that factor, and a draw should move by only
    its root. Hence the half.
    """
    gradient = target.at(centre + z @ root.T).gradient @ root
    step = solve(newton.bfgs(identity(len(z)), z, -gradient), gradient + z)
    return z + 0.5 * step / max(1, np.linalg.norm(step) / np.linalg.norm(z))


def _typical(target: Target, centre: np.ndarray, offset: np.ndarray, top: float, z: np.ndarray) -> np.ndarray | None:
    """The point at this offset, or a nearer one if the log density falls far more there than a normal's does at z."""
    expected = z @ z / 2
    limit = expected + _UNUSUAL * math.sqrt(len(z) / 2)  # For a normal posterior, the fall is half a χ².
    for _ in range(_RETREATS + 1):
        if (fall := top - target.value(centre + offset, drawn=True)) <= limit:
            return centre + offset
        offset = offset * max(math.sqrt(expected / fall), _LEAST_KEPT)
    return None
