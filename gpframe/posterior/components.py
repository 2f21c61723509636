"""A prediction split into its kernel's summands and its mean function."""

import math

from torch import Tensor

from gpframe.moments import Moments
from gpframe.parameters.naming import summand_labels
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty
from gpframe.solvers.contributions import Contribution

# Summands are centred on at most this many training rows, evenly spaced.
_REFERENCE_ROWS = 2048


def split(fit: Fitted, X: Tensor) -> dict[str, Moments]:
    rows = fit.model.data.X
    reference = rows[:: math.ceil(len(rows) / _REFERENCE_ROWS)]
    summands: dict[str, int | None] = {label: i for i, label in enumerate(summand_labels(fit.model.kernel))}
    summands["mean function" if "mean" in summands else "mean"] = None
    return {
        label: fit.ensemble.latent(X, Uncertainty.VARIANCE, Contribution(summand, reference))
        for label, summand in summands.items()
    }
