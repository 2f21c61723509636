"""Split the rows into blocks that are well correlated within, and find each block's neighbours.

The kernel's values suffice, so any kernel will do. Its coordinates, if it has any, make the search quicker.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.products import distance_factors

# A term has low rank if its matrix on this many rows has less than half their rank.
_RANK_ROWS = 128
# A set of rows is cut across its principal axis, as found from the correlations with this many of them.
_PIVOTS = 48
# Distance in X, in standard deviations, has this weight beside a log correlation. It decides only where that is flat.
_TIE_BREAK = 1e-9
# Variances and correlations are kept above this, so that their inverses and logs are finite.
_LEAST = 1e-300
# Each row votes for this many candidates. The lists of a block's rows then hold more than it can take.
_VOTES = 48
# A vote falls with this power of its rank.
_RANK_POWER = 1.25
# This many rows vote at once, which keeps their correlations with 100,000 candidates within 50 MB.
_VOTERS = 64
# The largest of many values are looked for among the maxima of groups of this many, which is several times quicker.
_GROUP = 16


class Geometry:
    """Which rows of X are near each other under a bound kernel. Rows are named by their indices.

    Terms of low rank, such as a trend, have no say. The features carry them, and they would hide the other terms.
    """

    def __init__(self, kernel: gp.Kernel, X: Tensor) -> None:
        order = torch.randperm(len(X), generator=torch.Generator().manual_seed(0), device="cpu")
        self.X, self._shuffled = X, order.to(X.device)
        sample = X[self._shuffled[:_RANK_ROWS]]
        self._terms = [term for term in kernel.summands() if not _has_low_rank(term.matrix(sample, sample))] or [kernel]
        self._standard = (X - X.mean(0)) / X.std(0).clamp_min(_LEAST)

    def split(self, size: int) -> list[Tensor]:
        """Blocks of at most ``size`` rows. Those that follow each other are usually adjacent."""
        return self._bisect(self._shuffled, math.ceil(len(self.X) / size))

    def neighbors(self, block: Tensor, candidates: Tensor, count: int) -> Tensor:
        """The candidates that say most about the block.

        Each row votes for its most correlated, with weights that fall with their rank. So an outlying row has as much
        say as any. Ranking by correlation alone would neglect it, and the solver would need twice the iterations.
        """
        if len(candidates) <= count:
            return candidates
        votes, closest = self.X.new_zeros(len(candidates)), self.X.new_full([len(candidates)], -math.inf)
        weights = rank_weights(min(_VOTES, len(candidates)), votes)
        for strength in self._strengths(self.X[block], self.X[candidates]):
            votes.index_add_(0, _largest(strength, len(weights)).flatten(), weights.repeat(len(strength)))
            closest = closest.maximum(strength.amax(0))
        return candidates[torch.where(votes > 0, 1 + votes, closest).topk(count).indices]

    def nearest(self, queries: Tensor, count: int) -> Tensor:
        """The most correlated rows of any queries, nearest first."""
        return torch.cat([_largest(strength, count) for strength in self._strengths(queries, self.X)])

    def _strengths(self, A: Tensor, B: Tensor) -> Iterator[Tensor]:
        """For a few of A's rows at a time, numbers of at most 1 that rise with their correlation with each of B's."""
        term, *others = self._terms
        if others or (points := term.coordinates(term.select(torch.cat([A, B])))) is None:
            return (self._correlations(rows, B) for rows in A.split(_VOTERS))
        left, right = distance_factors(points[: len(A)], points[len(A) :])
        return (-rows @ right.mT for rows in left.split(_VOTERS))

    def _correlations(self, A: Tensor, B: Tensor) -> Tensor:
        """Their sizes, without signs."""
        of_A, of_B = (functools.reduce(torch.add, (t.diag(Z) for t in self._terms)).clamp_min(_LEAST) for Z in (A, B))
        K = functools.reduce(torch.add, (term.matrix(A, B) for term in self._terms))
        return (K * of_B.rsqrt()).mul_(of_A.rsqrt()[:, None]).abs_()

    def _bisect(self, rows: Tensor, count: int) -> list[Tensor]:
        if count == 1:
            return [rows]
        pivots = rows[:: math.ceil(len(rows) / _PIVOTS)]
        correlation = self._correlations(self.X[rows], self.X[pivots])
        distance = torch.cdist(self._standard[rows], self._standard[pivots]).square()
        # As in classical scaling: under an RBF kernel, centring both ways leaves linear functions of the inputs.
        points = correlation.clamp_min(_LEAST).log().nan_to_num(0, 0, 0) - _TIE_BREAK * distance
        points = points - points.mean(0)
        points = points - points.mean(1, keepdim=True)
        along = points @ torch.linalg.eigh(points.mT @ points).eigenvectors[:, -1]
        rows, half = rows[along.argsort(stable=True)], count // 2
        cut = len(rows) * half // count
        return self._bisect(rows[:cut], half) + self._bisect(rows[cut:], count - half)


def rank_weights(count: int, like: Tensor) -> Tensor:
    """How much a row's nearest, second nearest and further neighbours matter to it."""
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device) ** -_RANK_POWER


def _largest(values: Tensor, count: int) -> Tensor:
    """The columns of each row's largest values, in falling order."""
    if (groups := math.ceil(values.shape[1] / _GROUP)) <= 2 * count:
        return values.topk(count).indices
    padded = torch.nn.functional.pad(values, (0, groups * _GROUP - values.shape[1]), value=-math.inf)
    best = padded.view(len(values), _GROUP, groups).amax(1).topk(count, sorted=False).indices
    columns = (best[:, :, None] + groups * torch.arange(_GROUP, device=values.device)).flatten(1)
    return columns.gather(1, padded.gather(1, columns).topk(count).indices)


def _has_low_rank(K: Tensor) -> bool:
    return bool(K.isfinite().all() and 2 * torch.linalg.matrix_rank(K, hermitian=True) < len(K))
