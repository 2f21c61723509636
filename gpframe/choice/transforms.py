"""Which transforms of y are worth a trial, and a quick score for each."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe.likelihoods.transforms import Transform
from gpframe.solvers.factorization import Factorization

# The log, the fourth root and the square root. Finer steps change the predictions too little to tell.
_POWERS = (0.0, 0.25, 0.5)
# A power transform bends up to this many times the greatest y, which leaves room for growth beyond the data.
_HEADROOM = 10.0
# With fewer distinct values than this, y is a label or a rating. A transform would only space the values anew.
_FEWEST_VALUES = 8
# The degrees of freedom of the t distribution that keeps outliers from deciding the score.
_DEGREES = 4.0


def candidates(y: Tensor, ends: tuple[float, float], name: str) -> list[Transform]:
    """Those of this name, or all for ``"auto"``. ``ends`` are the least and the greatest y, of which y may be a sample.

    None depends on y's unit, except that an upper bound is taken to be a power of ten.
    """
    (least, most), values = ends, y.cpu().numpy()
    if least == most or (name == "auto" and len(np.unique(values)) < _FEWEST_VALUES):
        return []
    found = []
    if least >= 0:
        # Zeros are moved off the bound by about a small positive value, or by a typical one.
        shifts = [0.0] if least > 0 else np.quantile(np.append(values[values > 0], most), [0.05, 0.5]).tolist()
        powers = {"auto": _POWERS, "log": [0.0], "sqrt": [0.5]}.get(name, ())
        found += [Transform(power=power, origin=-shift, low=0.0) for power in powers for shift in shifts]
        high = 10.0 ** math.ceil(math.log10(most) - 1e-12)
        if name == "logit" or (name == "auto" and most > high / 2):
            gaps = np.minimum(values, high - values)
            touches = least == 0 or most >= high
            for margin in np.quantile(np.append(gaps[gaps > 0], high / 2), [0.05, 0.5]).tolist() if touches else [0.0]:
                bounds = {"low": 0.0, "high": max(high, most)}
                found.append(Transform(family="logit", origin=-margin, unit=high + 2 * margin, **bounds))
    if name == "auto":
        low, middle, high = np.quantile(values, [0.1, 0.5, 0.9]).tolist()
        for origin, unit in [(middle, high - low), (low, middle - low), (middle, low - high), (high, middle - high)]:
            floor = 0.0 if least >= 0 and least < most - least else None
            found += [
                Transform(family="yeo_johnson", power=power, origin=origin, unit=unit, low=floor)
                for power in _POWERS[:: 2 if unit else len(_POWERS) + 1]
                if unit
            ]
    return [reaching(transform, ends) for transform in found]


def reaching(transform: Transform, ends: tuple[float, float]) -> Transform:
    """The transform, going straight some way beyond these values of y."""
    if transform.family == "logit":
        return transform
    furthest = max((end - transform.origin) / transform.unit for end in ends)
    return transform.model_copy(update={"straight_from": _HEADROOM * furthest if furthest > 0 else 1.0})


def scores(transforms: list[Transform | None], y: Tensor, evaluation: Factorization) -> Tensor:
    """Each one's leave-one-out log density of y, up to a constant, under one covariance with its scale refitted."""
    Z = torch.stack([transform(y) if transform else y for transform in transforms], 1)
    jacobians = torch.stack([transform.log_slope(y).sum() if transform else y.new_zeros(()) for transform in transforms])
    Z, U, noise = Z - Z.mean(0) * evaluation.problem.mean.intercept, evaluation.U[:, :-1], evaluation.noise
    alphas = evaluation.solve(Z) - U @ (U.mT @ Z)
    precision = ((1 - evaluation.variances() / noise) / noise).abs() + 1e-300
    squares = alphas**2 / precision[:, None]
    variance = squares.mean(0)
    for _ in range(10):  # The EM algorithm for the scale of a t distribution.
        variance = ((_DEGREES + 1) * squares / (_DEGREES + squares / variance)).mean(0)
    fits = -0.5 * (variance.log() + (_DEGREES + 1) * (squares / (_DEGREES * variance)).log1p()).sum(0)
    return (fits + jacobians).nan_to_num(-math.inf)
