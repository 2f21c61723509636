"""The distribution of a row's missing cells, given the cells that it has.

It is a Gaussian copula. Each column becomes normal scores, and a category becomes its indicators. The scores are
jointly normal, with correlations that EM estimates and that are shrunk where rows are few. Ranks have no units, and the
way back from a score to a value never leaves the column's range.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.layout import Layout
from gpframe.errors import InputError

#: How many equally likely fillings stand for a row's missing cells. With fewer, 95% intervals come out short.
FILLINGS = 64
# The copula is fitted to at most this many rows, which give each correlation to within about 0.02.
_MOST_ROWS = 4000
# A column's distribution is summarised by this many quantiles.
_QUANTILES = 129
# Each incomplete row costs a factorisation, so a wide table is split into independent blocks of this many scores.
_BLOCK_SCORES = 40
# Only this many of a category's commonest values get a score, since the others have too few rows to tell much.
_SCORED_VALUES = 12
# EM shrinks its error by about the share of missing cells in each step, and more slowly among collinear columns.
_EM_STEPS = 15
# Fillings are made for about this many numbers at once.
_NUMBERS_AT_ONCE = 2**22


def has_gaps(X: Tensor) -> bool:
    return math.isnan(X.sum().item())  # Checked inputs cannot overflow, and no mask is allocated.


def check_filled(check: Callable[[Tensor], None], X: Tensor) -> None:
    """A component's check of rows that were filled in. The user never saw those values, so a refusal explains them."""
    try:
        check(X)
    except ValueError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. X has missing cells, which are filled with numbers between their column's "
            "values. If that is the cause, give the column the dtype 'category', or fill or drop those rows"
        ) from error


class _Number:
    """The normal score of a column of numbers, and the way back."""

    size = 1

    def __init__(self, present: Tensor) -> None:
        ordered, count = present[:, 0].sort().values, min(len(present), _QUANTILES)
        ranks = torch.linspace(0, len(ordered) - 1, count, dtype=torch.float64, device=present.device).round()
        self._quantiles, self._levels = ordered[ranks.long()], (ranks + 0.5) / len(ordered)
        self._values = self._quantiles.unique()
        # Equal values share the middle of their ranks.
        below, up_to = (torch.searchsorted(ordered, self._values, right=right) for right in (False, True))
        scores = torch.special.ndtri((below + up_to).double() / (2 * len(ordered)))
        spread, centre = torch.std_mean(linalg.interpolate(ordered, self._values, scores), correction=0)
        self._scores = (scores - centre) / spread if len(scores) > 1 else torch.zeros_like(scores)

    def scores(self, cells: Tensor) -> Tensor:
        return linalg.interpolate(cells, self._values, self._scores)

    def values(self, scores: Tensor) -> Tensor:
        return linalg.interpolate(torch.special.ndtr(scores), self._levels, self._quantiles)


class _Category:
    """The standardised indicators of a category's commonest values, and the way back."""

    def __init__(self, present: Tensor) -> None:
        self._shares = present.mean(0)
        # The last value that occurs is implied by the others.
        self.size = max(1, min(_SCORED_VALUES, int(self._shares.count_nonzero()) - 1))
        self._scored = self._shares.argsort(descending=True, stable=True)[: self.size]

    def scores(self, cells: Tensor) -> Tensor:
        shares = self._shares[self._scored]
        return (cells[:, self._scored] - shares) / (shares * (1 - shares)).sqrt().clamp_min(1 / _MOST_ROWS)

    def probabilities(self, mean: Tensor, covariance: Tensor, marginal: Tensor) -> Tensor:
        """Bayes' rule, from the scores' conditional moments in each row. This is linear discriminant analysis."""
        each = self.scores(torch.diag(torch.ones_like(self._shares)))
        gaps = (each - mean[:, None]).mT
        given_row = (gaps * torch.linalg.solve(covariance, gaps)).sum(1)
        alone = (each.mT * torch.linalg.solve(marginal, each.mT)).sum(0)
        return (self._shares.log() + (alone - given_row) / 2).softmax(1)

    def values(self, probabilities: Tensor, levels: Tensor) -> Tensor:
        """The indicators at these levels of the distribution function. Near a step they blend, to stay continuous."""
        width = 1 / max(FILLINGS, 4 * len(self._shares))  # At most a quarter of the fillings blend two values.
        passed = ((probabilities.cumsum(1) - levels) / width + 0.5).clamp(0, 1)
        return passed.diff(dim=-1, prepend=torch.zeros_like(passed[..., :1]))


@dataclass(frozen=True)
class _Source:
    """A column of the table, and where its numbers lie in X."""

    span: slice
    margin: _Number | _Category

    def scores(self, X: Tensor) -> Tensor:
        cells = X[:, self.span]
        return self.margin.scores(cells.nan_to_num()).masked_fill(cells[:, :1].isnan(), math.nan)


def _conditional(scores: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and covariance given its present scores. These keep their values, and get unit variance."""
    missing, known = scores.isnan(), scores.nan_to_num()
    both = missing[:, :, None] & missing[:, None, :]
    covariance = torch.linalg.inv(torch.where(both, precision, torch.diag(torch.ones_like(precision[0]))))
    return known - (covariance @ ((known @ precision) * missing)[:, :, None])[:, :, 0], covariance


def _tree(found: np.ndarray) -> np.ndarray:
    """The correlations that follow from the strongest spanning tree of these (Chow and Liu), by Prim's algorithm."""
    implied, joined = np.eye(len(found)), np.arange(len(found)) == 0
    for _ in range(len(found) - 1):
        strengths = np.where(joined[:, None] & ~joined, np.abs(found).round(12), -1)  # Rounding cannot break a tie.
        parent, child = np.unravel_index(strengths.argmax(), found.shape)
        implied[child, joined] = implied[joined, child] = found[parent, child] * implied[parent, joined]
        joined[child] = True
    return implied


def _correlations(scores: Tensor) -> Tensor:
    """By EM, shrunk towards a tree of the clear correlations, so that many weak ones do not drown a strong one.

    The shrinkage is Schäfer and Strimmer's: the sampling variance over the squared distance from the target.
    """
    missing, known = scores.isnan(), scores.nan_to_num()
    present, identity = (~missing).double(), torch.diag(torch.ones_like(scores[0]))
    pairs, squares = (present.mT @ present).clamp_min(1), known.square().mT @ present
    # One imagined row keeps a correlation from a few shared rows well short of 1, and the matrix invertible.
    found = known.mT @ known / ((squares + 1) * (squares.mT + 1)).sqrt() * (1 - identity)
    sampling = (1 - found**2) ** 2 / pairs * (1 - identity)
    # Among this many independent columns, chance alone gives each a squared correlation of 2 log(columns) variances.
    clear = found * (1 - 2 * math.log(len(found)) * sampling / found.square().clamp_min(1e-300)).clamp_min(0)
    target = scores.new_tensor(_tree(clear.cpu().numpy()))
    distance = (found + identity - target).square().sum().clamp_min(1e-300)
    shrinkage, trust = (sampling.sum() / distance).clamp_max(1), len(scores) / (len(scores) + 1)
    incomplete, correlations = missing.any(1), target
    complete = known[~incomplete].mT @ known[~incomplete]
    for _ in range(_EM_STEPS if incomplete.any() else 1):
        mean, covariance = _conditional(scores[incomplete], torch.linalg.inv(correlations))
        sums = complete + mean.mT @ mean + covariance.sum(0) - torch.diag(present[incomplete].sum(0))
        spreads = sums.diagonal().sqrt().clamp_min(1e-6)  # A constant column has only scores of zero.
        correlations = torch.lerp(trust * sums / spreads / spreads[:, None], target, shrinkage).fill_diagonal_(1)
    return correlations


def _related(scores: list[Tensor]) -> Iterator[list[int]]:
    """Split the columns into blocks. Each takes the first column that is left, and those most correlated with it."""
    sizes, joined = [one.shape[1] for one in scores], torch.cat(scores, 1).nan_to_num()
    owners = torch.arange(len(sizes), device=joined.device).repeat_interleave(joined.new_tensor(sizes).long())
    left = list(range(len(sizes)))
    while sum(sizes[column] for column in left) > _BLOCK_SCORES:
        squares = (scores[left[0]].nan_to_num().mT @ joined).square().sum(0)
        strengths = joined.new_zeros(len(sizes)).index_add(0, owners, squares).float().tolist()
        left[1:] = sorted(left[1:], key=lambda column: -strengths[column])
        block: list[int] = []
        while sum(sizes[column] for column in [*block, left[0]]) <= _BLOCK_SCORES:
            block.append(left.pop(0))
        yield block
    yield left


@functools.cache
def _levels() -> Tensor:
    """Fixed quasi-random points in the unit cube. Along each axis they are the middles of equal intervals."""
    points = torch.quasirandom.SobolEngine(1024, scramble=True, seed=0).draw(FILLINGS, dtype=torch.float64)
    return (points.argsort(0).argsort(0).double() + 0.5) / FILLINGS


class _Block:
    """Columns whose scores are jointly normal."""

    def __init__(self, sources: list[_Source], scores: Tensor) -> None:
        self._sources, self._correlations = sources, _correlations(scores)
        self._precision = torch.linalg.inv(self._correlations)

    def fill(self, X: Tensor, filled: Tensor, used: Tensor) -> None:
        """Write this block's cells into ``filled``. ``used`` counts the quasi-random axes that each row has taken."""
        scores = torch.cat([source.scores(X) for source in self._sources], 1)
        if not (missing := scores.isnan()).any():
            return
        mean, covariance = _conditional(scores, self._precision)
        # A row's first missing cells take the first axes, which are the most evenly filled.
        axes = (used[:, None] + missing.cumsum(1) - 1) % _levels().shape[1]
        used += missing.sum(1)
        levels = _levels().to(X.device)[:, axes]
        draws = mean + torch.einsum("rij,krj->kri", torch.linalg.cholesky(covariance), torch.special.ndtri(levels))
        start = 0
        for source in self._sources:
            own, margin = slice(start, start + source.margin.size), source.margin
            start, rows = own.stop, missing[:, own.start].nonzero()[:, 0]
            if not len(rows):
                continue
            if isinstance(margin, _Number):
                filled[:, rows, source.span] = margin.values(draws[:, rows, own])
            else:
                found = margin.probabilities(mean[rows, own], covariance[rows, own, own], self._correlations[own, own])
                filled[:, rows, source.span] = margin.values(found, levels[:, rows, own.start, None])


class Imputer:
    """Learns from rows with NaN in their missing cells."""

    @torch.inference_mode(False)
    def __init__(self, X: Tensor, layout: Layout) -> None:
        sample, sources, start = X[:: math.ceil(len(X) / _MOST_ROWS)], [], 0
        for index, column in enumerate(layout.columns):
            span, start = slice(start, start + len(column.categories) + 1), start + column.width
            if column.kind == "sequence":  # It is never missing, and its key says nothing about the other columns.
                continue
            present = X[~X[:, span.start].isnan(), span]
            if not len(present):
                name = index if column.name is None else column.name
                raise InputError(
                    f"Column {name!r} of X has no value: it is missing (NaN) in every row. Drop the column"
                )
            sources.append(_Source(span, _Category(present) if column.categories else _Number(present)))
        scores = [source.scores(sample) for source in sources]
        self._blocks = [
            _Block([sources[i] for i in block], torch.cat([scores[i] for i in block], 1)) for block in _related(scores)
        ]

    def fillings(self, X: Tensor) -> Tensor:
        """Equally likely completions, shaped (FILLINGS, rows, columns) and differentiable in the present cells."""
        filled, used = X.nan_to_num().repeat(FILLINGS, 1, 1), X.new_zeros(len(X), dtype=torch.long)
        for block in self._blocks:
            block.fill(X, filled, used)
        return filled

    def in_chunks(self, X: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The numbers of some incomplete rows and their fillings, until there are no more."""
        incomplete = X.isnan().any(1).nonzero()[:, 0]
        for span in linalg.spans(len(incomplete), max(1, _NUMBERS_AT_ONCE // (FILLINGS * X.shape[1]))):
            yield incomplete[span], self.fillings(X[incomplete[span]])

    def expected(self, X: Tensor) -> Tensor:
        """X with each missing cell's conditional mean. A category's indicators become its probabilities."""
        filled = X.clone()
        for rows, fillings in self.in_chunks(X):
            filled[rows] = torch.where(X[rows].isnan(), fillings.mean(0), X[rows])
        return filled
