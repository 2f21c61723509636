"""Climb where the hyperparameters outnumber the rows, as with a length scale for each of thousands of columns.

The average information is ½ VᵀPV, where P is y's precision and column i of V is ∂ᵢK α. A solver would multiply that
out. Here it stays in factors with a row for each row of the data.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gpframe import devices
from gpframe.errors import TooLargeError
from gpframe.model.joint import Model
from gpframe.model.points import GaussianPoint, Point
from gpframe.parameters.matrices import ALWAYS_DENSE, LowRank, Matrix
from gpframe.solvers.base import Need
from gpframe.solvers.exact import ExactEvaluation, ExactPlan

#: No more hyperparameters than this are learnt. With a hundred rows, that takes about a minute.
MOST_HYPERPARAMETERS = 100_000
#: A dense matrix has at most this many rows. Its eigenvectors then take ten seconds.
MOST_DENSE = 4000
# A step holds about this many arrays with a number for each hyperparameter and each row of the exact solver's.
_ARRAYS = 24
_FEWER = "Use fewer columns, or a kernel with ard=False"


def check(model: Model) -> None:
    """Refuse more hyperparameters than can be learnt, before any work."""
    job = f"Learning {(size := len(model.space.free)):,} hyperparameters"
    if size > MOST_HYPERPARAMETERS:
        raise TooLargeError(f"{job} is past the limit of {MOST_HYPERPARAMETERS:,}. {_FEWER}")
    if size > ALWAYS_DENSE:
        rank = _rank(model) if size > MOST_DENSE else min(_rank(model), size)
        devices.require_memory(8 * _ARRAYS * size * rank, model.space.device, job, _FEWER)


def _rank(model: Model) -> int:
    """Of the rows' curvature in the exact fit or pilot: one for each row and latent function."""
    return model.solver.pilot_rows(model.problem) * len(model.likelihood.outputs(model.data.y[:1]))


def is_wide(model: Model) -> bool:
    """Only the exact solver gives the factors. Any other is asked for a dense matrix while that is bearable."""
    if (size := len(model.space.free)) <= ALWAYS_DENSE:
        return False
    return size > MOST_DENSE or (size > _rank(model) and isinstance(model.plan, ExactPlan))


@dataclass(frozen=True)
class WideSlope:
    gradient: np.ndarray
    information: Matrix | None
    rough: bool


class WidePoint:
    """A point whose curvature, if that is needed, is of low rank."""

    def __init__(self, model: Model, x: np.ndarray, need: Need) -> None:
        self.point = model.at(x, need if need is Need.VALUE else Need.GRADIENT)
        self.value, self._need = self.point.value, need

    def slope(self, rough: bool) -> WideSlope:
        curved = self._need is Need.CURVATURE and isinstance(self.point.local.plan, ExactPlan)
        information = _information(self.point) if curved else None  # Before the gradient overwrites the factor.
        found = self.point.slope(rough)
        return WideSlope(found.gradient, information, found.rough)


def _information(point: Point) -> LowRank:
    """Of the kernel's values and a Gaussian noise. What the rows say of any others is left to the optimiser."""
    model, space = point.model, point.model.space
    if isinstance(point, GaussianPoint):
        evaluations = [point.evaluation]
    else:
        logs = model.kernel_logs(point.x)
        evaluations = [point.local.plan.at(logs, targets) for targets in model.latest_targets.values()]
    roots = []
    for found in evaluations:
        assert isinstance(found, ExactEvaluation)
        alpha, U = found.U[:, -1:], found.U[:, :-1]
        V = alpha.new_zeros(len(alpha), len(space.given))
        for tile in found.plan.tiles():
            if tangents := found.kernel.linearize(tile.pairs).tangents():
                tile.add_products_(V[:, : len(model.anchor)], tangents, alpha)
        if model.likelihood.conjugate:
            V[:, -1] = alpha[:, 0] * (found.noise - model.data.known_noise)
        P = found.solve(torch.eye(len(V), dtype=V.dtype, device=V.device)) - U @ U.mT
        # P's root keeps the factors well scaled, however small the noise.
        values, axes = torch.linalg.eigh(P)
        roots.append(((axes * values.relu().sqrt() * math.sqrt(0.5)).mT @ V).cpu().numpy()[:, space.free])
    return space.low_rank_precision(point.x).plus(np.concatenate(roots))
