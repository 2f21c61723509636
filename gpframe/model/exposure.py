"""Exposure: the time, area or population behind each count. Its log is added to f before the likelihood sees f."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.inputs import as_vector
from gpframe.errors import InputError
from gpframe.likelihoods.base import Likelihood


def read(exposure: Any, rows: int, likelihood: Likelihood, device: torch.device) -> Tensor | None:
    """The log of each row's exposure, from one for all or from one each."""
    if exposure is None:
        return None
    if not likelihood.log_link:
        raise InputError(
            f"The {likelihood.name()} likelihood takes no exposure. For counts, use likelihood='negative_binomial'. "
            "A likelihood of your own takes it if its mean is proportional to exp(f) and it sets log_link = True"
        )
    if np.isscalar(exposure) or getattr(exposure, "ndim", None) == 0:
        values = as_vector(exposure[None] if isinstance(exposure, Tensor) else [exposure], "exposure", 1).expand(rows)
    else:
        values = as_vector(exposure, "exposure", rows)
    if (bad := values <= 0).any():
        row, more = int(bad.nonzero()[0]), int(bad.sum()) - 1
        raise InputError(
            f"exposure has {values[row]:g} in row {row}{f' (and {more} more)' * bool(more)}, but it must be positive. "
            "Drop rows that had no exposure, and pass the exposure itself and not its log"
        )
    return values.to(device).log()


def require_given(exposure: Any, training: Data) -> None:
    """For new rows that come with counts. To assume an exposure of 1 for those would go wrong unnoticed."""
    if exposure is None and training.log_exposure is not None:
        raise InputError(
            "The model was fitted with exposure, so these counts need theirs too. Pass exposure=..., "
            "or exposure=1 if each is over one unit"
        )


def read_with_y(exposure: Any, rows: int, likelihood: Likelihood, training: Data) -> Tensor | None:
    require_given(exposure, training)
    return read(exposure, rows, likelihood, training.y.device)


def attached(data: Data, exposure: Any, likelihood: Likelihood) -> Data:
    """Training rows with their exposure."""
    found = read(exposure, data.rows, likelihood, data.y.device)
    return data if found is None else replace(data, log_exposure=found.detach())


def latent_guess(likelihood: Likelihood, data: Data) -> Tensor:
    """A crude guess at f in each row, per unit of any exposure."""
    guess = likelihood.proxy(data.y)
    if data.log_exposure is None:
        return guess
    own, pooled = guess - data.log_exposure, guess.logsumexp(0) - data.log_exposure.logsumexp(0)
    # A zero is guessed to be half a count, which over a very short exposure would be a very high rate.
    return torch.where(data.y == 0, own.minimum(pooled), own)
