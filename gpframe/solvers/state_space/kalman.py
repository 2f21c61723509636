"""The Kalman filter and smoother of a system's moving state, on rows in time order.

The symbols follow Durbin and Koopman (2012, chapter 4). Given the earlier rows, a row's state has the mean m and the
covariance P, and its innovation v has the variance S. K is the gain, and F = A - Kh carries one prediction's error to
the next. The later rows move the state's mean by Pr and its covariance by -PNP. C is the covariance of the rows: that
of the moving state's readout, plus the noise.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpframe.solvers.state_space import stacks
from gpframe.solvers.state_space.scans import Chain, predicted_covariances
from gpframe.solvers.state_space.stacks import times
from gpframe.solvers.state_space.system import System, following

# Segments are kept if they hold fewer numbers than this in all. Otherwise each pass computes them again, one at a time.
_KEPT_NUMBERS = 2**25


class Segment:
    """The filter on some consecutive rows, from the covariance at the first. It does not depend on y."""

    def __init__(self, system: System, X: Tensor, noise: Tensor, rows: slice, start: Tensor | None) -> None:
        self.rows, self.size, self.noise = rows, system.size, noise[rows, None, None]
        self.h, motion = system.at(X[rows], following(X, rows))
        start = motion.P[:1] if start is None else start
        covariances = predicted_covariances(self.h * self.noise.rsqrt(), motion.A, motion.Q, start)
        self.P, self.end = covariances[:-1], covariances[-1:].clone()
        Ph = times(self.P, self.h.mT)
        self.S = times(self.h, Ph).clamp_min_(0).add_(self.noise)
        self.K = times(motion.A, Ph).div_(self.S)
        self.F = times(-self.K, self.h, motion.A)
        self.chain = Chain(self.F)

    def own(self, columns: Tensor) -> Tensor:
        """Its rows of these columns, as a stack."""
        return stacks.arranged(columns[self.rows, None], self.size)

    def filtered(self, y: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """m, with one more member for the next segment's first row, and v."""
        m = self.chain.forward(self.K * y, start)
        return m, y - times(self.h, m[:-1])

    def smoothed(self, scaled: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """r, with one more member, and C⁻¹y, from v/S."""
        r = self.chain.backward(self.h.mT * scaled, end)
        return r, scaled - times(self.K.mT, r[1:])


@dataclass(frozen=True)
class Edges:
    """What the other rows tell a segment: m at its first row, and r and N at the row after its last."""

    m: Tensor
    r: Tensor
    N: Tensor


class Smoothed:
    """A segment given all the rows of some columns y. m, r and N have one more member than it has rows."""

    def __init__(self, segment: Segment, y: Tensor, edges: Edges) -> None:
        self.segment, self.edges = segment, edges
        self.m, self.v = segment.filtered(segment.own(y), edges.m)
        self.r, self.solved = segment.smoothed(self.v / segment.S, edges.r)
        self.N = segment.chain.backward_squares(segment.h.mT * (segment.h / segment.S), edges.N)

    @functools.cached_property
    def KN(self) -> Tensor:
        return times(self.segment.K.mT, self.N[1:])

    def precisions(self) -> Tensor:
        """Its part of the diagonal of C⁻¹."""
        return times(self.KN, self.segment.K, 1 / self.segment.S)[:, 0, 0]


@dataclass(frozen=True)
class Whitened:
    """Some columns' innovations over their standard deviations, and m at the start of each segment."""

    values: Tensor
    starts: Tensor


class Filter:
    """C in factorised form. The first pass over the segments must go forwards, since each starts from the last."""

    def __init__(self, system: System, X: Tensor, noise: Tensor) -> None:
        self.system, self.X, self.noise, self.spans = system, X, noise, system.segments(len(X))
        #: About how many numbers a row takes: P, F and its products, and N, with a few vectors.
        self.row_numbers = 5 * system.size**2 + 8 * system.size
        self.keeps = len(X) * self.row_numbers <= _KEPT_NUMBERS or len(self.spans) == 1
        self.log_det = X.new_zeros(())
        self._kept: list[Segment] = []
        self._starts: list[Tensor | None] = [None]

    def segment(self, index: int) -> Segment:
        if index < len(self._kept):
            return self._kept[index]
        found = Segment(self.system, self.X, self.noise, self.spans[index], self._starts[index])
        if index + 1 == len(self._starts):
            self._starts.append(found.end)
            self._kept += [found] * self.keeps
            self.log_det += found.S.log().sum()
        return found

    def whiten(self, y: Tensor) -> Whitened:
        """L⁻¹y, for the Cholesky factor L of C."""
        values, starts = torch.empty_like(y), [y.new_zeros(1, self.system.size, y.shape[1])]
        for segment in map(self.segment, range(len(self.spans))):
            m, v = segment.filtered(segment.own(y), starts[-1])
            values[segment.rows] = v.mul_(segment.S.rsqrt())[:, 0]
            starts.append(m[-1:].clone())
        return Whitened(values, torch.cat(starts[:-1]))

    def unwhiten(self, whitened: Tensor) -> Tensor:
        """L⁻ᵀ times these columns."""
        solved, end = torch.empty_like(whitened), whitened.new_zeros(1, self.system.size, whitened.shape[1])
        for segment in map(self.segment, reversed(range(len(self.spans)))):
            r, own = segment.smoothed(segment.own(whitened) * segment.S.rsqrt(), end)
            solved[segment.rows], end = own[:, 0], r[:1]
        return solved

    def smooth(self, y: Tensor, starts: Tensor) -> Iterator[Smoothed]:
        """From the last segment to the first. ``starts`` is that of y's :class:`Whitened`."""
        d = self.system.size
        r, N = y.new_zeros(1, d, y.shape[1]), y.new_zeros(1, d, d)
        for index in reversed(range(len(self.spans))):
            found = Smoothed(self.segment(index), y, Edges(starts[index : index + 1], r, N))
            r, N = found.r[:1].clone(), found.N[:1].clone()
            yield found


def prior_times(system: System, X: Tensor, u: Tensor, mask: Tensor | float = 1.0) -> Tensor:
    """The prior covariance of the moving state's readout, or of its masked entries', times the vector u."""
    found, spans, d = torch.zeros_like(u), system.segments(len(X)), system.size
    for forwards in (True, False):
        edge = u.new_zeros(1, d, 1)
        for rows in spans if forwards else reversed(spans):
            h, motion = system.at(X[rows], following(X, rows))
            h = h * mask
            pushed, P, chain = h.mT * u[rows, None, None], stacks.arranged(motion.P, d), Chain(motion.A)
            if forwards:
                m = chain.forward(times(motion.A, times(P, pushed)), edge)
                state, edge = m[:-1], m[-1:]
            else:
                r = chain.backward(pushed, edge)
                state, edge = times(P, r[:-1]), r[:1]
            found[rows] += times(h, state)[:, 0, 0]
    return found
