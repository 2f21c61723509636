"""A kernel as one linear system: a state that moves with time, and features whose weights do not.

Sums put their terms' states side by side, and products take Kronecker products. The symbols are those of
:class:`gpframe.StateSpaceForm`.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.errors import PluginError
from gpframe.kernels import markov
from gpframe.kernels.base import Kernel
from gpframe.kernels.spectra import Finite
from gpframe.solvers.state_space import stacks

# Rows are filtered in segments whose stacks of d×d matrices hold about this many numbers, and so stay in cache.
_SEGMENT_NUMBERS = 2**19
# No segment is so short that Python's share of its time is large.
_FEWEST_ROWS = 512


@dataclass(frozen=True)
class Motion:
    """P, A and Q at some rows. Each is a stack with a matrix for each row, or with one for all of them."""

    P: Tensor
    A: Tensor
    Q: Tensor


@dataclass(frozen=True)
class Block:
    """One term at some rows. h is shaped (n, 1, d). Without a motion, it holds the term's features."""

    h: Tensor
    motion: Motion | None = None

    def __mul__(self, other: "Block") -> "Block":
        h, first, second = _kron(self.h, other.h), self._moving(), other._moving()
        if not (self.motion or other.motion):
            return Block(h)
        if not other.motion:
            Q = _kron(first.Q, second.P)
        elif not self.motion:
            Q = _kron(first.P, second.Q)
        else:
            # P₁⊗P₂ after the step less its part that was carried over, as a sum with no cancellation.
            carried = [motion.A @ motion.P @ motion.A.mT for motion in (first, second)]
            Q = _kron(first.Q, carried[1] + second.Q) + _kron(carried[0], second.Q)
        return Block(h, Motion(_kron(first.P, second.P), _kron(first.A, second.A), Q))

    def _moving(self) -> Motion:
        if self.motion:
            return self.motion
        identity = torch.eye(self.h.shape[2], dtype=self.h.dtype, device=self.h.device)[None]
        return Motion(identity, identity, 0 * identity)


def _kron(A: Tensor, B: Tensor) -> Tensor:
    return (A[:, :, None, :, None] * B[:, None, :, None, :]).flatten(3).flatten(1, 2)


def factor_block(factor: markov.Dynamic | Finite, X: Tensor, following: Tensor) -> Block:
    """One factor at the rows X, with its move from each to the same row of ``following``."""
    if isinstance(factor, Finite):
        return Block(factor.features(factor.select(X))[:, None])
    time = factor.select(X)[:, 0]
    if (form := factor.form(time, (factor.select(following)[:, 0] - time).clamp_min(0))) is None:
        raise markov.missing_form(factor.name)
    h = _stacked(form.readout, 1, time)
    matrices = [_stacked(M, 2, time) for M in (form.covariance, form.transition, form.noise) if M is not None]
    n, d = len(X), h.shape[-1]
    if len(matrices) not in (0, 3) or h.shape not in ((1, d), (n, d)):
        raise PluginError(
            f"{factor.name}.state_space must give a readout shaped (d,) or (n, d), and either all or none of the "
            "covariance, the transition and the noise"
        )
    if wrong := [tuple(M.shape) for M in matrices if M.shape not in ((1, d, d), (n, d, d))]:
        raise PluginError(f"{factor.name}.state_space gave matrices shaped {wrong[0]} for {n} times and {d} states")
    return Block(h[:, None].expand(n, 1, d), Motion(*matrices) if matrices else None)


def _stacked(entries: markov.Entries, axes: int, like: Tensor) -> Tensor:
    """A tensor with a leading axis for the times, from a tensor or a nested list."""
    if isinstance(entries, Tensor):
        return entries[None] if entries.ndim == axes else entries
    flat = entries if axes == 1 else [entry for row in entries for entry in row]
    tensors = torch.broadcast_tensors(*(e if isinstance(e, Tensor) else like.new_tensor(e) for e in flat))
    found = torch.stack(tensors).to(like.dtype).reshape(len(flat), -1).mT
    return found if axes == 1 else found.unflatten(1, (len(entries), -1))


@dataclass(frozen=True)
class Term:
    """One product of factors, within the kernel's summand of this index. ``entries`` are the parameters it uses."""

    summand: int
    entries: Sequence[int]
    factors: markov.MarkovTerm

    def at(self, X: Tensor, following: Tensor) -> Block:
        return functools.reduce(Block.__mul__, (factor_block(factor, X, following) for factor in self.factors))


def terms_of(kernel: Kernel) -> list[Term]:
    summands = enumerate(kernel.summands())
    return [Term(i, part.own_entries(), factors) for i, part in summands for factors in part.markov_terms()]


def time_column(terms: Sequence[Term]) -> int:
    """The column of X that orders the rows. Features alone can take them in any order."""
    dynamic = [factor for term in terms for factor in term.factors if isinstance(factor, markov.Dynamic)]
    if other := next((factor for factor in dynamic if factor.column != dynamic[0].column), None):
        raise markov.no_form(
            f"The state_space solver needs one column of times, but {dynamic[0].name} and {other.name} see different "
            "columns. Give further columns to a Linear term"
        )
    return dynamic[0].column if dynamic else 0


class System:
    """A bound kernel's terms. ``row`` is any one row of X, on which their sizes are found.

    Attributes:
        states: By its index, each moving term's entries of the state.
        weights: By its index, each other term's columns of the features.
    """

    def __init__(self, kernel: Kernel, row: Tensor) -> None:
        self.kernel, self.terms, self._row = kernel, terms_of(kernel), row.detach().clone()
        self.column = time_column(self.terms)
        blocks = dict(enumerate(term.at(row, row) for term in self.terms))
        self.states = _spans({i: block for i, block in blocks.items() if block.motion})
        self.weights = _spans({i: block for i, block in blocks.items() if not block.motion})
        # With no moving term, one state that is always zero spares the filter a special case.
        self.size = max((span.stop for span in self.states.values()), default=1)
        self.feature_count = max((span.stop for span in self.weights.values()), default=0)
        self.segment_rows = max(_SEGMENT_NUMBERS * linalg.device_factor(row.device) ** 2 // self.size**2, _FEWEST_ROWS)

    def __reduce__(self) -> tuple[type["System"], tuple[Kernel, Tensor]]:
        """Terms may hold closures, which cannot be sent to another process, so they are made again there."""
        return System, (self.kernel, self._row)

    @property
    def uses_time(self) -> bool:
        """Whether any factor has a state-space form, and not only features."""
        return any(isinstance(factor, markov.Dynamic) for term in self.terms for factor in term.factors)

    def segments(self, n: int) -> list[slice]:
        return list(linalg.spans(n, self.segment_rows))

    def at(self, X: Tensor, following: Tensor) -> tuple[Tensor, Motion]:
        """h and the motion of the whole state, with a matrix for each row. P is laid out only if its terms' are."""
        n, d = len(X), self.size
        blocks = {index: self.terms[index].at(X, following) for index in self.states}
        motions = {index: block._moving() for index, block in blocks.items()}
        h = self._assembled({index: block.h for index, block in blocks.items()}, X, n, 1)
        A, Q = (self._assembled({i: getattr(m, name) for i, m in motions.items()}, X, n, d) for name in "AQ")
        count = max((len(motion.P) for motion in motions.values()), default=1)
        P = self._assembled({index: motion.P for index, motion in motions.items()}, X, count, d)
        return h, Motion(P.expand(n, d, d), A, Q)

    def _assembled(self, parts: dict[int, Tensor], like: Tensor, n: int, height: int) -> Tensor:
        """The terms' rows side by side, or their matrices along the diagonal."""
        if len(parts) == 1:
            return stacks.arranged(next(iter(parts.values())).expand(n, -1, -1), self.size)
        whole = stacks.empty(like, (n, height, self.size), self.size).zero_()
        for index, span in self.states.items():
            whole[:, span if height > 1 else slice(None), span] = parts[index]
        return whole

    def features(self, X: Tensor) -> Tensor:
        """Φ, with a row for each row of X."""
        return torch.cat([X[:, :0], *(self.terms[index].at(X, X).h[:, 0] for index in self.weights)], 1)

    def masks(self, summand: int | None, like: Tensor) -> tuple[Tensor, Tensor]:
        """1 for each entry of the state, and for each feature, that belongs to this summand. None means all."""
        found = like.new_zeros(self.size), like.new_zeros(self.feature_count)
        for mask, spans in zip(found, (self.states, self.weights), strict=True):
            for index, span in spans.items():
                mask[span] = float(summand in (None, self.terms[index].summand))
        return found


def _spans(blocks: dict[int, Block]) -> dict[int, slice]:
    ends = itertools.accumulate((block.h.shape[2] for block in blocks.values()), initial=0)
    return dict(zip(blocks, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))


def following(X: Tensor, rows: slice) -> Tensor:
    """The row after each of these. The very last row is followed by itself."""
    return X[rows.start + 1 : rows.stop + 1] if rows.stop < len(X) else torch.cat([X[rows.start + 1 :], X[-1:]])
