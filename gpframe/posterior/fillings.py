"""Queries with missing cells. Each is predicted as an equal mixture over its fillings."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.dataset import Data
from gpframe.data.imputation import has_gaps
from gpframe.moments import Moments, concatenated, mix

Rows = slice | Tensor


def groups(data: Data, X: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some rows and their fillings, until there are no more. A complete row is its own only filling."""
    if not has_gaps(X):
        yield torch.arange(len(X), device=X.device), X[None]
        return
    if len(complete := (~X.isnan().any(1)).nonzero()[:, 0]):
        yield complete, X[complete][None]
    yield from data.imputer.in_chunks(X)


def spans(data: Data, X: Tensor, numbers: int, members: int, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Those groups in pieces of at most ``most`` rows, whose mixtures have at most this many numbers."""
    for rows, filled in groups(data, X):
        for span in linalg.spans(len(rows), min(numbers // max(members, len(filled)), most)):
            yield rows[span], filled[:, span]


def shared_out(fillings: int, members: int) -> list[list[int]]:
    """Which fillings each member predicts. All count equally, at a far lower cost than that of every pair."""
    total = fillings * math.ceil(members / fillings)
    return [[k % fillings for k in range(i * total // members, (i + 1) * total // members)] for i in range(members)]


def gathered(pieces: Sequence[tuple[Tensor, Moments]]) -> Moments:
    """The groups' means and variances, back in the order of the rows."""
    order = torch.cat([rows for rows, _ in pieces]).argsort()
    whole = concatenated([found for _, found in pieces])
    return Moments(whole.mean[order], None if whole.spread is None else whole.spread[order])


def mix_independently(parts: Iterator[Moments], incomplete: Tensor) -> Moments:
    """Mix joint predictions. Rows take their fillings in step, but what they really lack is not shared between them."""
    means = []

    def noted(part: Moments) -> Moments:
        means.append(part.mean)
        return part

    found = mix(map(noted, parts))
    gaps = torch.stack(means) - found.mean
    spurious = (incomplete | incomplete[:, None]).fill_diagonal_(False)
    return Moments(found.mean, found.variance - spurious * (gaps.mT @ gaps) / len(gaps))


def shuffled(data: Data, X: Tensor, rng: np.random.Generator) -> Tensor:
    """All the rows' fillings, each row's in a random order of its own."""
    if not has_gaps(X):
        return X[None]
    fillings = data.imputer.fillings(X.to(data.X.device)).to(X.device)
    order = torch.as_tensor(rng.random(fillings.shape[:2]).argsort(0), device=X.device)
    return fillings.take_along_dim(order[:, :, None], 0)
