"""A prediction split into its kernel's summands and its mean function."""

import math

import torch
from torch import Tensor

from gpframe.data.imputation import has_gaps
from gpframe.moments import Moments
from gpframe.parameters.naming import summand_labels
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty
from gpframe.solvers.contributions import Contribution

# Summands are centred on at most this many training rows, evenly spaced.
_REFERENCE_ROWS = 2048
# A step of this many latent standard deviations is too short to bend and too long to round.
_APART = 1e-3


def split(fit: Fitted, X: Tensor) -> dict[str, Moments]:
    rows = fit.model.data.X
    reference = rows[:: math.ceil(len(rows) / _REFERENCE_ROWS)]
    summands: dict[str, int | None] = {label: i for i, label in enumerate(summand_labels(fit.model.kernel))}
    summands["mean function" if "mean" in summands else "mean"] = None
    parts = {
        label: fit.ensemble.latent(X, Uncertainty.VARIANCE, Contribution(summand, reference))
        for label, summand in summands.items()
    }
    return _in_units_of_y(fit, X, parts) if fit.model.likelihood.transforms_y else parts


def _in_units_of_y(fit: Fitted, X: Tensor, parts: dict[str, Moments]) -> dict[str, Moments]:
    """The parts add up on the transform's scale. In y's units, each is the change that it makes to those before it.

    So a trend has no ripple, and a season grows with the trend. The mean function, which comes last in ``parts``, is
    where the sum starts, and takes what is left of the prediction.
    """
    *labels, last = parts
    levels = torch.stack([parts[label].mean for label in [last, *labels]]).cumsum(0)
    # Each step's ends are moved apart a little, so that there is a slope where they meet.
    apart = _APART * sum(part.std for part in parts.values()) + _APART**2 * levels[-1].abs()
    ends = torch.stack([levels[:-1].minimum(levels[1:]) - apart, levels[:-1].maximum(levels[1:]) + apart])
    device = fit.model.space.device
    rows = fit.model.data.imputer.expected(X.to(device)) if has_gaps(X) else X.to(device)
    low, high = fit.ensemble.likelihoods[0].at_rows(rows, levels[-1].to(device)).curve(ends.to(device)).to(X.device)
    slopes = (high - low) / (ends[1] - ends[0])
    found = {
        label: Moments(parts[label].mean * slope, parts[label].variance * slope**2)
        for label, slope in zip(labels, slopes, strict=True)
    }
    rest = fit.ensemble.moments(X, Uncertainty.NONE, True).mean - sum(part.mean for part in found.values())
    return found | {last: Moments(rest, parts[last].variance * slopes[0] ** 2)}
