"""The noise of training rows with missing cells.

Such a row stands at its cells' conditional means, but its y came from their true values. The difference acts as noise,
whose variance is the mean squared change in the latent function from those means to the row's fillings.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.dataset import Data
from gpframe.data.imputation import Imputer
from gpframe.model.joint import Model
from gpframe.solvers.base import Posterior, Uncertainty

# The function is estimated from at most this many rows, by an exact solve that takes a twentieth of a second.
_MOST_ROWS = 1000
# The first fillings are themselves evenly spread, and this many give a variance to within about a fifth.
_FILLINGS = 16


def with_gap_noise(model: Model, x: np.ndarray, data: Data | None = None) -> Data:
    """The model's data with ``gap_var`` as the fit at x estimates it, in the units of that model's y.

    Args:
        data: Other rows to estimate it for, such as all those that the model's were taken from.
    """
    data = model.data if data is None else data
    if data.missing is None or not model.likelihood.conjugate:
        return data
    rows = np.random.default_rng(model.seed).permutation(len(model.data))[:_MOST_ROWS].tolist()
    posterior = model.on(rows).at(x).posteriors()[0]
    return replace(data, gap_var=gap_variances(posterior, data.imputer, data.unfilled()))


@torch.no_grad()
def gap_variances(posterior: Posterior, imputer: Imputer, X: Tensor) -> Tensor:
    """For each row of X, as the posterior mean gives it. It is zero for a complete row."""
    found, most = X.new_zeros(len(X)), linalg.chunk_rows(posterior.row_cost(), X.device)
    for rows, fillings in imputer.in_chunks(X):
        points = torch.cat([fillings.mean(0).where(X[rows].isnan(), X[rows]), *fillings[:_FILLINGS]])
        means = torch.cat([posterior.predict(chunk, Uncertainty.NONE).mean for chunk in points.split(most)])
        found[rows] = (means[len(rows) :].view(_FILLINGS, -1) - means[: len(rows)]).square().mean(0)
    return found
