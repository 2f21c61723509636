"""Find the latent values that each observation points to, by scanning the likelihood."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.likelihoods import distributions

if TYPE_CHECKING:
    from gpframe.likelihoods.base import Likelihood

# The values of f to scan. They are a quarter apart near zero, and reach 2e15.
_SCAN = np.sinh(np.linspace(-36, 36, 289))
# A peak of the scan is sharpened this many times, each by a factor of 8.
_ZOOMS = 6
# At most this many distinct observations are scanned at once. Guesses for the others are interpolated.
_SCANNED = 256
# Values of f within this many nats of the best explain y about as well. For a zero count they end at the rate 0.5.
_PLAUSIBLE = 0.5


def first_impossible(likelihood: Likelihood, y: Tensor) -> int | None:
    """The first row whose y has no finite log density at any f."""
    doubtful = (~_log_density(likelihood, y, torch.zeros_like(y)).isfinite()).nonzero()[:, 0]
    for rows in linalg.spans(len(doubtful), _SCANNED):
        values = y[doubtful[rows]]
        if not (possible := _log_density(likelihood, values, _scan(values)).isfinite().any(0)).all():
            return int(doubtful[rows][~possible][0])
    return None


def likeliest(likelihood: Likelihood, y: Tensor) -> Tensor:
    """The f that maximises each row's likelihood. Where that is infinite, the last plausible one on the way there."""
    values = y.unique()
    values = values[np.linspace(0, len(values) - 1, min(len(values), _SCANNED)).round().astype(int).tolist()]
    if not likelihood.expansion(values, values).slope.any():  # f is y's location, at whatever scale.
        return y
    f, columns = _scan(values), torch.arange(len(values), device=y.device)
    heights = _log_density(likelihood, values, f)
    plausible, finite = heights >= heights.amax(0) - _PLAUSIBLE, heights.isfinite()
    (first, last), (first_finite, last_finite) = _ends(plausible), _ends(finite)
    # A plausible range that runs into overflow or off the scan has no end on that side.
    open_below, open_above = (
        (own == end) & (first < last) for own, end in ((first, first_finite), (last, last_finite))
    )
    edge = torch.where(open_below, f[last, columns], f[first, columns]).masked_fill(open_below & open_above, 0)
    steps = torch.linspace(0, 1, 17, dtype=y.dtype, device=y.device)[:, None]
    for _ in range(_ZOOMS):
        best = heights.argmax(0)
        f = torch.lerp(f[(best - 1).clamp_min(0), columns], f[(best + 1).clamp_max(len(f) - 1), columns], steps)
        heights = _log_density(likelihood, values, f)
    found = torch.where(open_below | open_above, edge, f[heights.argmax(0), columns])
    return y.new_tensor(np.interp(y.numpy(force=True), values.numpy(force=True), found.numpy(force=True)))


def without_outliers(f: Tensor) -> Tensor:
    """Clamped to twice the range that holds the central 80%."""
    low, high = f.kthvalue(1 + len(f) // 10).values, f.kthvalue(len(f) - len(f) // 10).values
    return f.clamp(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low) if high > low else f


def _scan(y: Tensor) -> Tensor:
    """The scan's values and y itself, in rising order for each y."""
    return torch.cat([y.new_tensor(_SCAN)[:, None].expand(-1, len(y)), y[None]]).sort(0).values


def _log_density(likelihood: Likelihood, y: Tensor, f: Tensor) -> Tensor:
    """Minus infinity outside the support, and wherever the formula overflows."""
    with distributions.validation(False):
        inside = distributions.support(likelihood.at(f)).check(y)
    # A categorical distribution would look an impossible y up, and fail.
    found = likelihood.log_prob(y if inside.all() else torch.where(inside, y, 0.0), f)
    return found.masked_fill(~(inside & found.isfinite()), -math.inf)


def _ends(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last True in each column."""
    return mask.byte().argmax(0), len(mask) - 1 - mask.flip(0).byte().argmax(0)
