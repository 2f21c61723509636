"""Diagnostics of Markov chains, on rank-normalised draws (Vehtari and others, 2021)."""

import numpy as np
import torch
from pyro.ops import stats

from gpframe.devices import on_host


def _normal_scores(draws: np.ndarray) -> torch.Tensor:
    """Each chain is split in two, so that a drift within one shows as a disagreement."""
    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]])
    scores = []
    for column in split.reshape(-1, split.shape[-1]).T:
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        scores.append((np.cumsum(counts)[which] - (counts[which] - 1) / 2 - 0.375) / (len(column) + 0.25))
    return torch.special.ndtri(torch.from_numpy(np.stack(scores, -1).reshape(split.shape)))


def r_hat(draws: np.ndarray) -> np.ndarray:
    """For draws shaped (chain, draw, p): the worse of the chains' disagreement in location and in spread."""
    folded = np.abs(draws - np.median(draws, axis=(0, 1)))
    return np.fmax(*(stats.gelman_rubin(_normal_scores(d)).numpy() for d in (draws, folded)))


def effective_size(draws: np.ndarray) -> np.ndarray:
    """The bulk effective sample size, capped as Stan caps it for chains that alternate."""
    count = draws.shape[0] * draws.shape[1]
    with on_host():
        size = stats.effective_sample_size(_normal_scores(draws)).numpy()
    most = count * np.log10(count)
    return np.where(size < 0, most, np.minimum(size, most))
