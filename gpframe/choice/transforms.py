"""Which transforms of y are worth a trial, and a quick score for each."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.likelihoods.transforms import Transform
from gpframe.solvers.base import Evaluation
from gpframe.solvers.factorization import Factorization

# The log, the fourth root and the square root. Finer steps change the predictions too little to tell.
_POWERS = (0.0, 0.25, 0.5)
# A power transform bends up to this many times the greatest y, which leaves room for growth beyond the data.
_HEADROOM = 10.0
#: With fewer distinct values than this, y is a label, a rating or a rare event. A transform would only space the values
#: anew, and a rare one is no outlier.
FEWEST_VALUES = 8
# Rows pile up on a bound if it holds at least this many, and this share of them, which chance ties do not.
_PILE_ROWS, _PILE_SHARE = 5, 0.02
# It must also hold this many times the rows of any value next to it, or else y is merely rounded.
_PILE_RATIO = 3
# A logit is tried if a tenth of the rows are above this share of the greatest y, so that they may crowd a bound.
_CROWDED = 0.7
# The degrees of freedom of the t distribution that keeps outliers from deciding the score.
_DEGREES = 4.0


def bounded(y: Tensor, ends: tuple[float, float]) -> Transform | None:
    """The identity within any bounds on which the rows pile up, as rainfall does on zero."""
    values, counts = (part.cpu().numpy() for part in y.unique(return_counts=True))
    if len(values) < FEWEST_VALUES:
        return None
    piles = [
        bool(value == end and own[0] >= max(_PILE_ROWS, _PILE_SHARE * len(y), _PILE_RATIO * own[1:FEWEST_VALUES].max()))
        for value, end, own in [(values[0], ends[0], counts), (values[-1], ends[1], counts[::-1])]
    ]
    low, high = (end if piled else None for end, piled in zip(ends, piles, strict=True))
    return Transform(family="identity", low=low, high=high, censored=(piles[0], piles[1])) if any(piles) else None


def candidates(y: Tensor, ends: tuple[float, float], name: str, bounds: Transform | None) -> list[Transform]:
    """Those of this name, or all for ``"auto"``. ``ends`` are the least and the greatest y, of which y may be a sample.

    Each keeps to the ``bounds``, and none depends on y's unit.
    """
    (least, most), values = ends, y.cpu().numpy()
    if least == most or (name == "auto" and len(np.unique(values)) < FEWEST_VALUES):
        return []
    found: list[Transform] = []
    if least >= 0:
        # Zeros are moved off the bound by a small positive value, or by a typical one.
        shifts = [0.0] if least > 0 else _margins(values, most)
        powers = {"auto": _POWERS, "log": [0.0], "sqrt": [0.5]}.get(name, ())
        found += [Transform(power=power, origin=-shift, low=0.0) for power in powers for shift in shifts]
        if name == "logit" or (name == "auto" and np.quantile(values, 0.9) > _CROWDED * most):
            found += _logits(values, ends, bounds.high if bounds else None)
    if name == "auto":
        low, middle, high = np.quantile(values, [0.1, 0.5, 0.9]).tolist()
        # Positive values that come near zero are taken to stop there.
        floor = 0.0 if 0 <= least < middle - least else None
        for origin, unit in [(middle, high - low), (low, middle - low), (middle, low - high), (high, middle - high)]:
            family: dict[str, Any] = {"family": "yeo_johnson", "origin": origin, "unit": unit, "low": floor}
            found += [Transform(power=power, **family) for power in (0.0, 0.5) if unit]
    kept = {} if bounds is None else bounds.model_dump(include={"low", "high", "censored"}, exclude_none=True)
    return [reaching(transform.model_copy(update=kept), ends) for transform in found]


def named(name: str, y: Tensor, ends: tuple[float, float], bounds: Transform | None) -> Transform:
    """The transform that the user named, moved clear of any zeros."""
    if not (found := candidates(y, ends, name, bounds)):
        raise InputError(
            f"The {name} transform needs a y that varies and is never negative, but y runs from {ends[0]:g} to "
            f"{ends[1]:g}. Use transform='auto'"
        )
    return found[0]


def _margins(gaps: np.ndarray, most: float) -> list[float]:
    return np.quantile(np.append(gaps[gaps > 0], most), [0.05, 0.5]).tolist()


def _logits(values: np.ndarray, ends: tuple[float, float], high: float | None) -> list[Transform]:
    """A pile of rows shows the upper bound. So does a power of ten that they come near, as shares and percentages do.

    Without either, the logit ends a little beyond the greatest y, and goes straight from there.
    """
    least, most = ends
    reach, power_of_ten = most - float(np.quantile(values, 0.9)), 10.0 ** math.ceil(math.log10(most) - 1e-12)
    if high is None and power_of_ten <= most + 2 * reach:
        high = max(power_of_ten, most)
    top = high or most + (reach or most) / 4
    touches = least == 0 or most == top
    return [
        Transform(
            family="logit",
            origin=-margin,
            unit=top + 2 * margin,
            low=0.0,
            high=high,
            straight_from=None if high else (most + margin) / (top + 2 * margin),
        )
        for margin in (_margins(np.minimum(values, top - values), top / 2) if touches else [0.0])
    ]


def reaching(transform: Transform, ends: tuple[float, float]) -> Transform:
    """The transform, going straight some way beyond these values of y."""
    if transform.family in ("logit", "identity"):
        return transform
    furthest = max((end - transform.origin) / transform.unit for end in ends)
    return transform.model_copy(update={"straight_from": _HEADROOM * furthest if furthest > 0 else 1.0})


def scores(transforms: list[Transform | None], y: Tensor, evaluation: Evaluation, variances: Tensor) -> Tensor:
    """Each one's leave-one-out log density of y, up to a constant, under one covariance with its scale refitted.

    ``variances`` are those of the latent function at each row, given the others.
    """
    assert isinstance(evaluation, Factorization)
    Z = torch.stack([transform(y) if transform else y for transform in transforms], 1)
    jacobians = torch.stack([one.log_jacobian(y).sum() if one else y.new_zeros(()) for one in transforms])
    exact = transforms[-1].sides(y) == 0 if transforms[-1] else slice(None)
    Z, U, noise = Z - Z.mean(0) * evaluation.problem.mean.intercept, evaluation.U[:, :-1], evaluation.noise
    alphas = evaluation.solve(Z) - U @ (U.mT @ Z)
    precision = 1 / (variances + noise).abs()
    squares = (alphas**2 / precision[:, None])[exact]
    variance = squares.mean(0)
    for _ in range(10):  # The EM algorithm for the scale of a t distribution.
        variance = ((_DEGREES + 1) * squares / (_DEGREES + squares / variance)).mean(0)
    fits = -0.5 * (variance.log() + (_DEGREES + 1) * (squares / (_DEGREES * variance)).log1p()).sum(0)
    return (fits + jacobians).nan_to_num(-math.inf)
