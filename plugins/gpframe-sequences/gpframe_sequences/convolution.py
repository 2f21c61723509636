"""A radial kernel, summed over every pair of windows. Throughout, r = |a - b| / length_scale for windows a and b.

With C the counts of the distinct windows in each sequence, the kernel is C K Cᵀ and its features are C Φ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import gpframe as gp
from gpframe import Sequences
from gpframe_sequences.slopes import differentiable
from gpframe_sequences.windows import BLANK, Windows, spread

# The power of a sequence's number of windows that its sum is divided by.
_POWERS = {"none": 0.0, "sqrt": 0.5, "full": 1.0}
# One matrix with more pairs of distinct windows than this would take minutes, and a fit needs dozens of matrices.
_MOST_PAIRS = 2e10
# Variances are read off the matrices of groups of sequences with about this many windows.
_GROUP_WINDOWS = 256
# Features are made for this many frequencies at a time, so that a block of them stays in the processor's cache.
_FREQUENCIES = 128
# Enough windows to measure their spread.
_SAMPLE_WINDOWS = 2000
# The commonest windows are looked for among about this many positions.
_COUNTED_POSITIONS = 500_000
# They take half of the features, so they must account for at least half of the windows.
_LEAST_SHARE = 0.5
# The least r² that a profile sees. There the derivatives of its root are still finite.
_NEAREST = 1e-140
# A wider window than this is surely a mistake, and its random directions would fill the memory.
_WIDEST = 1000


class GraphSettings(gp.Settings):
    averaging: Literal["none", "sqrt", "full"] = Field(
        default="none", description="With a and b windows in two rows, their sum is divided by 1, √(ab) or ab."
    )


class WidthSetting(gp.Settings):
    conv_width: int = Field(default=3, ge=1, le=_WIDEST, description="How many positions a window has.")


class Convolution(gp.SequenceKernel):
    """What the six kernels share. A subclass names the ``family`` that compares two windows."""

    length_scale = gp.Hyper(1.0, "length")
    signal_var = gp.Hyper(1.0, "variance")
    family: ClassVar[type[gp.Radial]]

    def _radial(self) -> gp.Radial:
        return self.family(**self.settings.model_dump(include={"nu"}))

    def _windows(self, A: Sequences) -> Windows:
        return Windows(A, getattr(self.settings, "conv_width", 1))

    def _weights(self, windows: Windows) -> Tensor:
        return self.signal_var.sqrt() * self.signal_var.new_tensor(windows.sizes ** -_POWERS[self.settings.averaging])

    def compare(self, A: Sequences, B: Sequences) -> Tensor:
        first = self._windows(A)
        second = first if B is A else self._windows(B)
        if (pairs := len(first) * len(second)) > _MOST_PAIRS:
            raise gp.TooLargeError(
                f"An exact {self.name()} on these sequences has {pairs:.1e} pairs of distinct windows to compare. "
                "Use solver='features' or gp.RandomFeatures, whose time is linear in the sequences' length"
            )
        sums = differentiable(functools.partial(_pair_sums, first, second, self._radial()), self.length_scale.log())
        return self._weights(first)[:, None] * sums * self._weights(second)

    def variances(self, A: Sequences) -> Tensor:
        groups = np.cumsum([len(sequence) for sequence in A]) // _GROUP_WINDOWS
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(A)]
        return torch.cat([self.compare(own := A[rows], own).diagonal() for rows in map(slice, edges, edges[1:])])

    def random_features(self, A: Sequences, rng: np.random.Generator, count: int) -> Tensor:
        windows, seed = self._windows(A), int(rng.integers(2**62))
        scales = torch.as_tensor(self._radial().scale_mixture(rng, math.ceil(count / 2)), device=A.device)
        sums = differentiable(functools.partial(_wave_sums, windows, seed, scales), self.length_scale.log())
        return sums[:, :count] * self._weights(windows)[:, None]

    def landmarks(self, A: Sequences, most: int) -> Sequence[Any]:
        windows = self._windows(A := A[:: sum(map(len, A)) // _COUNTED_POSITIONS + 1])
        rows, starts, share = windows.commonest(most)
        found = [A[row][start : start + windows.width] for row, start in zip(rows, starts, strict=True)]
        return found if share >= _LEAST_SHARE else []

    def typical_length(self, A: Sequences) -> float:
        return spread(self._windows(A[:: len(A) // _SAMPLE_WINDOWS + 1]).sample(_SAMPLE_WINDOWS))

    def cost(self, A: Sequences) -> float:
        return float(len(self._windows(A))) ** 2

    def example_sequences(self, rng: np.random.Generator, count: int) -> Sequence[Any]:
        """Text for a convolution, and a few numbers at each node for a graph."""
        if hasattr(self.settings, "conv_width"):
            return super().example_sequences(rng, count)
        return [rng.normal(size=(nodes, 3)) for nodes in rng.integers(1, 7, count)]


def _profile(radial: gp.Radial, squares: Tensor, log_length: float, order: int) -> Tensor:
    """A derivative in the log length scale of the correlation at these squared distances."""
    r2 = (squares * math.exp(-2 * log_length)).clamp_min_(_NEAREST)
    if not order:
        return radial.profile(r2)
    with torch.enable_grad():
        found = radial.profile(r2.requires_grad_())
        for left in reversed(range(order)):
            found = -2 * r2 * torch.autograd.grad(found.sum(), r2, create_graph=left > 0)[0]
    return found.detach()


def _pair_sums(first: Windows, second: Windows, radial: gp.Radial, log_length: float, order: int) -> Tensor:
    profile = functools.partial(_profile, radial, log_length=log_length, order=order)
    between = (_of_vectors if first.symbols is None or second.symbols is None else _of_symbols)(first, second, profile)

    def with_each_sequence(span: slice) -> Tensor:
        count = len(second.letters[span])
        return first.summed(lambda own: between(own, span), count).mT.contiguous()

    return second.summed(with_each_sequence, len(first.sizes)).mT


def _of_symbols(first: Windows, second: Windows, profile: Callable) -> Callable[[slice, slice], Tensor]:
    """One-hot windows have only a few squared distances, so the profile is a table."""
    assert first.symbols is not None and second.symbols is not None  # noqa: PT018
    table = profile(torch.arange(2 * first.width + 1, dtype=torch.float64, device=first.device))
    # The two sides' blanks are spelt differently, so that they never count as a match.
    a = first.letters.new_tensor(first.symbols)[first.letters].int()
    b = second.letters.new_tensor(np.where(second.symbols == BLANK, BLANK - 1, second.symbols))[second.letters].int()
    norms, b = [(symbols >= 0).sum(1).int() for symbols in (a, b)], b.mT.contiguous()

    def between(rows: slice, columns: slice) -> Tensor:
        squares = norms[0][rows, None] + norms[1][columns]
        for offset in range(first.width):
            squares.add_(a[rows, offset, None] == b[offset, columns], alpha=-2)
        return table.index_select(0, squares.flatten()).view(squares.shape)

    return between


def _of_vectors(first: Windows, second: Windows, profile: Callable) -> Callable[[slice, slice], Tensor]:
    return lambda rows, columns: profile(squared_distances(first.vectors(rows), second.vectors(columns)))


def squared_distances(A: Tensor, B: Tensor) -> Tensor:
    """Between each row of A and each of B, and exactly zero for equal rows, which a rough kernel can tell."""
    A, B = A - (centre := B.mean(0)), B - centre
    shrink = 1 - (4 + 2 * math.sqrt(A.shape[1])) * torch.finfo(A.dtype).eps  # By the rounding error of a product.
    norms = shrink * A.square().sum(1, keepdim=True) + shrink * B.square().sum(1)
    return norms.addmm_(A, B.mT, alpha=-2).clamp_min_(0)


def _wave_sums(windows: Windows, seed: int, scales: Tensor, log_length: float, order: int) -> Tensor:
    """The sums of √2 cos and √2 sin of (phase + π/4), or their slopes. The shift makes each unbiased on its own."""
    if order > 1:
        raise RuntimeError("The random features of a convolution kernel have no second derivative")
    cos, sin = both = scales.new_empty(2, len(windows.sizes), len(scales))
    for columns, project in windows.projections(seed, scales * math.exp(-log_length), _FREQUENCIES):
        waves = functools.partial(_waves, project, order)
        both[..., columns] = windows.summed(waves, 2 * len(scales[columns])).unflatten(1, (2, -1)).movedim(1, 0)
    return torch.cat([cos - sin, cos + sin], 1)


def _waves(project: Callable[[slice], Tensor], order: int, span: slice) -> Tensor:
    """The cosines and sines, or their slopes in the log length scale."""
    phase = project(span)
    return torch.cat(
        [phase.sin().mul_(phase), phase.cos().mul_(phase).neg_()] if order else [phase.cos(), phase.sin()], 1
    )


class Conv1dRBF(Convolution):
    """k = σ² Σ exp(-r²/2), over every pair of windows of ``conv_width`` positions, one from each sequence.

    >>> Conv1dRBF(conv_width=2).compute(["ABA"], ["AB", "BB"]).round(3)
    array([[1.135, 0.736]])
    """

    family = gp.RBF

    class Settings(GraphSettings, WidthSetting): ...


class Conv1dMatern(Convolution):
    """k = σ² Σ Matérn(r), over every pair of windows of ``conv_width`` positions, one from each sequence."""

    family = gp.Matern

    class Settings(gp.Matern.Settings, GraphSettings, WidthSetting): ...


class Conv1dCauchy(Convolution):
    """k = σ² Σ 1 / (1 + r²/2), over every pair of windows of ``conv_width`` positions, one from each sequence."""

    family = gp.Cauchy

    class Settings(GraphSettings, WidthSetting): ...


class GraphRBF(Convolution):
    """k = σ² Σ exp(-r²/2), over every pair of nodes, one from each graph. A graph is an array with a row a node."""

    family = gp.RBF

    class Settings(GraphSettings): ...


class GraphMatern(Convolution):
    """k = σ² Σ Matérn(r), over every pair of nodes, one from each graph. A graph is an array with a row a node."""

    family = gp.Matern

    class Settings(gp.Matern.Settings, GraphSettings): ...


class GraphCauchy(Convolution):
    """k = σ² Σ 1 / (1 + r²/2), over every pair of nodes, one from each graph. A graph is an array with a row a node."""

    family = gp.Cauchy

    class Settings(GraphSettings): ...
