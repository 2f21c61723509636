"""Look in all the rows of a series for structure that a fit took for noise.

A signal much weaker than the noise shows neither in a random subset nor in a block of neighbours. It does show in the
sums of the residuals over runs of rows, which are then correlated from each run to the next.
"""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from gpframe.fitting import newton
from gpframe.fitting.climb import Optimum
from gpframe.model.joint import Model
from gpframe.model.points import GaussianPoint
from gpframe.solvers.base import Need
from gpframe.solvers.factorization import Factorization

# A z score that is worth a few evaluations. With 20 lengths of run, chance gives it in one series of 200.
_SIGNIFICANT = 3.5
# With fewer runs than this, no z score could reach that.
_FEWEST_RUNS = 16
# A trial is climbed from if it is at most this many nats below the mode. Real structure shows before any climb.
_MARGIN = 5.0


def better_start(model: Model, best: Optimum, order: Tensor) -> np.ndarray | None:
    """Free values that explain what the mode's residuals still show along this order of the rows, if there are any."""
    if not any(slot.hyper.unit == "length" for slot in model.space.free_slots):
        return None
    if (alpha := _residuals(model, best)) is None or (found := _strongest_run(alpha[order])) is None:
        return None
    winner, record = None, best.value - _MARGIN
    for x in _trials(model, best.x, order[:: found[0]], found[1]):
        if (point := newton.attempt(model.at, x, Need.VALUE)) and point.value > record:
            winner, record = x, point.value
        del point
    return winner


def _residuals(model: Model, best: Optimum) -> Tensor | None:
    """Each row's residual over its noise. Under other likelihoods they are the first latent function's."""
    if isinstance(point := best.point or model.at(best.x), GaussianPoint):
        return point.alpha()
    evaluation = point.local.plan.at(model.kernel_logs(best.x), model.latest_targets[0, 0])
    return evaluation.alpha if isinstance(evaluation, Factorization) else None


def _strongest_run(alpha: Tensor) -> tuple[int, float] | None:
    """The length of run whose sums are most significantly correlated, and the variance that would account for it."""
    sums, length, precision = alpha, 1, float(alpha.square().mean())
    found, record = None, _SIGNIFICANT
    while len(sums) >= _FEWEST_RUNS and precision > 0:
        products = sums[1:] * sums[:-1]
        if (z := float(products.sum() / products.norm())) > record:
            found, record = (length, float(products.mean()) / (length * precision) ** 2), z
        sums, length = sums[:-1:2] + sums[1::2], 2 * length
    return found


def _trials(model: Model, x: np.ndarray, firsts: Tensor, variance: float) -> Iterator[np.ndarray]:
    """Each length scale in turn at the span of two runs: with its term's variance as it is, and at this one."""
    space = model.space
    for owner, seen in model.kernel.visit(model.data.X[firsts]):
        slots = [slot for slot in space.free_slots if slot.owner is owner]
        spans = seen[:, 0].diff().abs()
        for slot in (slot for slot in slots if slot.hyper.unit == "length" and spans.any()):
            logs = space.full(x)
            logs[slot.span] = math.log(2 * float(spans[spans > 0].median()))
            yield np.clip(logs[space.free], *space.box())
            for amplitude in (slot for slot in slots if slot.hyper.unit == "variance"):
                logs[amplitude.span] = space.from_data[amplitude.span] + math.log(variance / model.signal_variance)
                yield np.clip(logs[space.free], *space.box())
