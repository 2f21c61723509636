"""Find the columns in which a cell's being missing says something about y.

High incomes go unreported, and a test is ordered only for patients who look ill. Such a column gets a flag, which
puts its missing cells at a distance from its values, so that the kernel can learn how those rows differ.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpframe.data.layout import Layout

# If cells go missing at random, this is the chance that any column is flagged. A needless flag costs little.
_SIGNIFICANCE = 0.05
# The test looks at this many rows at most.
_MOST_ROWS = 4000
# Each round allows for the flags found so far, which may have hidden weaker ones.
_ROUNDS = 3


def flagged(layout: Layout, X: Tensor, missing: Tensor, outputs: Sequence[Tensor]) -> Layout:
    """The layout with the flags that the data support. X is filled in, and ``outputs`` stand for y."""
    step = -(-len(X) // _MOST_ROWS)
    firsts = torch.tensor([0, *(column.width for column in layout.columns)]).cumsum(0)[:-1].tolist()
    cells = missing[::step, firsts].double()
    found = _informative(X[::step], cells, torch.stack([_ranks(y[::step]) for y in outputs], 1)).tolist()
    # A flag moves a row as far as a typical difference in that column does.
    spreads = (X[:, firsts] - X[0, firsts]).std(0, correction=0).tolist()
    heights = [1.0 if c.categories else spread or 1.0 for c, spread in zip(layout.columns, spreads, strict=True)]
    return Layout(tuple(replace(c, flag=h * on) for c, h, on in zip(layout.columns, heights, found, strict=True)))


def _ranks(y: Tensor) -> Tensor:
    """They keep a few outliers from deciding the test. Equal values share the middle of their ranks."""
    ordered, y = y.sort().values, y.contiguous()
    return (torch.searchsorted(ordered, y) + torch.searchsorted(ordered, y, right=True)).double()


def _informative(X: Tensor, cells: Tensor, Y: Tensor) -> Tensor:
    """A score test of each column of ``cells`` against each of Y, given X. It allows for unequal variances."""
    found, tests = cells.new_zeros(cells.shape[1], dtype=torch.bool), int(cells.any(0).sum()) * Y.shape[1]
    threshold = -torch.special.ndtri(X.new_tensor(_SIGNIFICANCE / (2 * max(tests, 1))))
    for _ in range(_ROUNDS):
        left = _residuals(torch.cat([X, cells[:, found]], 1), torch.cat([cells, Y], 1))
        own, errors = left.split([cells.shape[1], Y.shape[1]], 1)
        z = (own.mT @ errors).abs() / (own.square().mT @ errors.square()).sqrt()
        if not (new := (z > threshold).any(1) & ~found).any():
            break
        found |= new
    return found


def _residuals(X: Tensor, targets: Tensor) -> Tensor:
    """Of a ridge regression whose prior gives the columns together as much variance as the noise."""
    X, targets = X - X[0], targets - targets.mean(0)  # A constant column becomes exactly zero.
    standard = ((X - X.mean(0)) / X.std(0, correction=0)).nan_to_num(0, 0, 0)
    U, singular, _ = torch.linalg.svd(standard, full_matrices=False)
    return targets - U @ ((singular**2 / (singular**2 + X.shape[1]))[:, None] * (U.mT @ targets))
