"""Metrics in which a kernel's most correlated rows are near, for sums too."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.spectra import Finite
from gpframe.solvers.searches import Metric

# The terms of a sum are compared on the pairs of this many rows with at most this many others, in milliseconds.
_PROBES, _OTHERS = 12, 16_000
# They are compared over the distance that holds this many of those rows, which is about what a neighbourhood spans.
_NEIGHBOURHOOD = 50
# A term that correlates a row with fewer of them than this, itself and its repeats included, cannot shape one.
_FEWEST_WITHIN = 5
# Two metrics find nearly the same rows if the ratio of their distances varies by less than this factor.
_ALIKE = 1.25
# A direction with less than this share of the largest spread is rounding, left by terms that share their columns.
_FLAT = 1e-10


def local_terms(kernel: Kernel) -> list[Kernel]:
    """The summands of a bound kernel, less those of low rank, of which any rows say as much as near ones do."""
    return [term for term in kernel.summands() if not _has_low_rank(term)] or [kernel]


def _has_low_rank(kernel: Kernel) -> bool:
    try:
        return all(isinstance(factor, Finite) for term in kernel.terms() for factor in term)
    except InputError:  # It has no features.
        return False


def metrics_of(terms: Sequence[Kernel], X: Tensor) -> list[Metric]:
    """Metrics whose nearest rows, between them, hold the most correlated. There are none if a term has no coordinates.

    The first is for all the terms at once, and finds rows that are near in each. A term whose own coordinates differ
    from it follows, since a row that is very near in one term may be well correlated however far it is in the others.
    """
    if any(term.coordinates(term.select(X[:1])) is None for term in terms):
        return []
    own: list[Metric] = [functools.partial(_coordinates, term) for term in terms]
    if len(terms) == 1:
        return own
    probes, others = X[:: math.ceil(len(X) / _PROBES)], X[:: math.ceil(len(X) / _OTHERS)]
    squares = [_squared_distances(metric(probes), metric(others)) for metric in own]
    # Each term's semivariogram: half the variance of the difference between two rows.
    falls = [(term.diag(probes)[:, None] + term.diag(others)) / 2 - term.matrix(probes, others) for term in terms]
    edge = torch.stack(falls).sum(0).kthvalue(min(_NEIGHBOURHOOD, len(others))).values.median()
    weights = [_weight(r2, fall, edge) for r2, fall in zip(squares, falls, strict=True)]
    joint = torch.stack([weight * r2 for weight, r2 in zip(weights, squares, strict=True)]).sum(0)
    if not joint.any():
        return own
    return [_joined(own, weights, X), *(m for m, r2 in zip(own, squares, strict=True) if _differs(r2, joint))]


def _coordinates(term: Kernel, X: Tensor) -> Tensor:
    points = term.coordinates(term.select(X))
    assert points is not None
    return points


def _squared_distances(A: Tensor, B: Tensor) -> Tensor:
    return torch.cdist(A, B, compute_mode="donot_use_mm_for_euclid_dist").square()


def _weight(r2: Tensor, fall: Tensor, edge: Tensor) -> float:
    """The slope of a term's semivariogram in r², out to where it reaches the sum's at a neighbourhood's edge.

    A term that levels off before that is measured halfway up. If it does so at once, it is like noise and has no say.
    """
    beyond = (fall > torch.minimum(edge, fall.max() / 2)) & (r2 > 0)
    if not beyond.any() or (~beyond).sum() < _FEWEST_WITHIN * len(r2):
        return 0.0
    nearest = r2[beyond].argmin()
    return max(float(fall[beyond][nearest] / r2[beyond][nearest]), 0.0)


def _differs(r2: Tensor, joint: Tensor) -> bool:
    ratios = (r2 / joint)[joint > 0]
    return bool(ratios.max() > _ALIKE**2 * ratios.min())


def _side_by_side(metrics: Sequence[Metric], weights: Sequence[float], X: Tensor) -> Tensor:
    return torch.cat([math.sqrt(weight) * metric(X) for metric, weight in zip(metrics, weights, strict=True)], -1)


def _turned(metric: Metric, centre: Tensor, axes: Tensor, X: Tensor) -> Tensor:
    return (metric(X) - centre) @ axes


def _joined(metrics: Sequence[Metric], weights: Sequence[float], X: Tensor) -> Metric:
    """The weighted coordinates side by side, turned so that they take no more columns than they span."""
    whole = functools.partial(_side_by_side, metrics, weights)  # joblib can carry this, and not a closure.
    centre = (points := whole(X)).mean(0)
    _, spreads, axes = torch.linalg.svd(torch.linalg.qr(points - centre, mode="r").R, full_matrices=False)
    return functools.partial(_turned, whole, centre, axes[spreads >= _FLAT * spreads[0]].mT)
