"""The base class of kernels on strings and on arrays of any length."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data import ragged
from gpframe.data.layout import Layout
from gpframe.data.sequences import Entry, Sequences, entries_at, in_order
from gpframe.errors import InputError, InputTypeError, PluginError
from gpframe.kernels import tangents
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.spectra import Sampled, Select, Term
from gpframe.kernels.tangents import Linearization, Tangent

# The default variances are read off square blocks of this many sequences.
_VARIANCE_BLOCK = 16
# This share of the landmarks' variances is added to them, so that a long length scale leaves their matrix invertible.
_JITTER = 1e-6
# A tile of a large matrix has about this many rows and columns, and windows that repeat save work only within it.
_TILE_ROWS = 500
# This many random features give a variance to within about a tenth.
_ROUGH_FEATURES = 256


@dataclass(frozen=True)
class _Approximation:
    """How many random features stand in for the formula, and the seed of their draws."""

    count: int
    seed: tuple[int, ...]


class SequenceKernel(Kernel):
    """A kernel on one column of strings, or of arrays of any length. A subclass writes :meth:`compare`.

    Its methods are given :class:`Sequences`, and gpframe does the rest: reading lists, padded arrays and a
    DataFrame's column, combining the kernel with others on numeric columns, and saving the training sequences.
    """

    takes_sequences = True
    _needs_sequences = True
    _left_open = ("compare", "check_sequences", "typical_length", "cost", "landmarks", "example_sequences")
    _approximation: _Approximation | None = None
    #: Once resolved, the landmarks by the most that were asked for. All its copies share them.
    _landmarks: dict[int, list[Entry]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).compare is SequenceKernel.compare:
            raise InputTypeError(f"{type(self).__name__} has no formula: a SequenceKernel must define compare(A, B)")
        super().__init__(*args, **kwargs)

    # What a subclass writes.

    def compare(self, A: Sequences, B: Sequences) -> Tensor:
        """The formula: a float64 tensor shaped (len(A), len(B)), on ``A.device``."""
        raise NotImplementedError

    def variances(self, A: Sequences) -> Tensor:
        """k(x, x) for each sequence. Optional: override it where there is a quicker way than the formula."""
        blocks = (A[rows] for rows in linalg.spans(len(A), _VARIANCE_BLOCK))
        return torch.cat([self.compare(block, block).diagonal() for block in blocks])

    def random_features(self, A: Sequences, rng: np.random.Generator, count: int) -> Tensor:
        """Features shaped (len(A), count), for each of which the mean of φ(x)φ(x') over the draws is k(x, x').

        Optional: it enables the features solver. The generator starts alike on every call, and what is drawn from it
        must not depend on A. The features must be differentiable in the hyperparameters.
        """
        raise NotImplementedError

    def landmarks(self, A: Sequences, most: int) -> Sequence[Any]:
        """At most this many short sequences that explain much of these training ones, such as their commonest windows.

        Optional: the covariances with them become exact features, and the random ones only make up what is left.
        No hyperparameter may enter the choice.
        """
        return []

    def check_sequences(self, A: Sequences) -> None:
        """Raise ``ValueError`` for sequences that the formula is not defined on. Optional."""

    def typical_length(self, A: Sequences) -> float:
        """For these training sequences, where the default prior of a ``"length"`` hyperparameter is centred."""
        return 1.0

    def cost(self, A: Sequences) -> float:
        """About how many pairs of windows, nodes or the like ``compare(A, A)`` works through. Optional.

        If they are too many, ``solver="auto"`` uses the random features. The default is one for each pair of rows.
        """
        return float(len(A)) ** 2

    def example_sequences(self, rng: np.random.Generator, count: int) -> Sequence[Any]:
        """Sequences that the formula is defined on, for checks. By default they are short random strings of DNA."""
        return ["".join(rng.choice(list("ACGT"), length)) for length in rng.integers(1, 12, count)]

    # What solvers and models use.

    def resolved(self, layout: Layout) -> Self:
        twin = super().resolved(layout)
        twin._landmarks = {}
        return twin

    def _require_usable(self, layout: Layout) -> None:
        names = [layout.columns[index].name for index in layout.sequence_columns]
        if not names:
            raise InputTypeError(
                f"{self.name()} takes strings or arrays, but sees only numbers, dates or categories. Give it a list "
                "of sequences, a zero-padded array shaped (rows, positions, channels), or such a column of a DataFrame"
            )
        if len(layout.columns) > 1:
            name = layout.sequence_columns[0] if names[0] is None else names[0]
            raise InputError(
                f"{self.name()} takes one column of sequences, but sees {len(layout.columns)} columns. Choose it, and "
                f"give the others to another kernel, as in {self.name()}(columns=[{name!r}]) * RBF(columns=[...])"
            )

    def sequences(self, X: Tensor) -> Sequences:
        """The sequences in the column that this kernel sees, with any leading axes flattened."""
        return Sequences(entries_at(X), X.device)

    def check_inputs(self, X: Tensor) -> None:
        self.check_sequences(self.sequences(X))

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        if self._approximation:
            Phi = self._features(X1)
            return Phi @ (Phi if X2 is X1 else self._features(X2)).mT
        # With batches, as from the neighbors solver, the same rows come up many times.
        (keys1, rows), (keys2, columns) = (X[..., 0].detach().unique(return_inverse=True) for X in (X1, X2))
        if X1.ndim == X2.ndim == 2 or len(keys1) * len(keys2) <= rows.numel() * X2.shape[-2]:
            return self._compared(keys1, keys2)[rows[..., :, None], columns[..., None, :]]
        batch = torch.broadcast_shapes(X1.shape[:-2], X2.shape[:-2])
        firsts, seconds = (X.expand(*batch, -1, -1).flatten(0, -3) for X in (X1, X2))
        return torch.stack([self._compared(*pair) for pair in zip(firsts, seconds, strict=True)]).unflatten(0, batch)

    def _compared(self, keys1: Tensor, keys2: Tensor) -> Tensor:
        if not (len(keys1) and len(keys2)):
            return keys1.new_zeros(len(keys1), len(keys2))
        A = self.sequences(keys1)
        K = self.compare(A, A if torch.equal(keys1, keys2) else self.sequences(keys2))
        return self._checked(K, "compare", (len(keys1), len(keys2)))

    def _checked(self, result: Any, method: str, shape: tuple[int, ...]) -> Tensor:
        if not (isinstance(result, Tensor) and result.shape == shape):
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise PluginError(f"{type(self).__name__}.{method} must return a tensor shaped {shape}, but gave {found}")
        return result

    def diagonal(self, X: Tensor) -> Tensor:
        if self._approximation:
            return self._features(X).square().sum(-1)
        owner = type(self) if "variances" in self._trusted else SequenceKernel
        keys, rows = X[..., 0].detach().unique(return_inverse=True)
        return self._checked(owner.variances(self, self.sequences(keys)), "variances", (len(keys),))[rows]

    @classmethod
    def has_features(cls) -> bool:
        return "random_features" in cls._trusted and cls.random_features is not SequenceKernel.random_features

    def _terms(self, seen: Select) -> list[Term]:
        return [(Sampled(self._sampled, seen, self._feature_map),)] if self.has_features() else super()._terms(seen)

    def _sampled(self, X: Tensor, rng: np.random.Generator, count: int) -> Tensor:
        found = self.random_features(self.sequences(X), rng, count)
        return self._checked(found, "random_features", (X.numel(), count))

    def _feature_map(self, rng: np.random.Generator, count: int, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Nyström's features on the landmarks, and random features less the part that those explain."""
        if (most := count // 2) not in self._landmarks:
            column = self.layout.columns[0]
            found = self.landmarks(Sequences(in_order(column.entries), device), most)[:most]
            self._landmarks[most] = ragged.read(found, "landmarks", column.channels) if len(found) else []
        Z = torch.tensor([entry.key for entry in self._landmarks[most]], dtype=torch.float64, device=device)

        def random(X: Tensor) -> Tensor:
            return self._sampled(X, copy.deepcopy(rng), count - len(Z)) / (count - len(Z)) ** 0.5

        if not len(Z):
            return random
        K = self._compared(Z, Z)
        L = linalg.cholesky(K + torch.diag(_JITTER * K.diagonal()))
        explained = torch.linalg.solve_triangular(L, random(Z), upper=False)

        def features(X: Tensor) -> Tensor:
            exact = torch.linalg.solve_triangular(L, self._compared(Z, X[:, 0]), upper=False).mT
            return torch.cat([exact, torch.addmm(random(X), exact, explained, alpha=-1)], 1)

        return features

    def _features(self, X: Tensor) -> Tensor:
        assert self._approximation is not None
        Phi = self._sampled(X, np.random.default_rng(self._approximation.seed), self._approximation.count)
        return Phi.unflatten(0, X.shape[:-1]) / self._approximation.count**0.5

    def _linearize(self, pairs: Pairs) -> Linearization:
        """The formula is costly, so it is evaluated once, and every derivative comes from that graph."""
        symmetric = self._approximation is not None and torch.equal(pairs.X1, pairs.X2)
        with torch.enable_grad():
            bound = self.bind(leaf := self.bound_params().requires_grad_())
            tracked = bound._features(pairs.X1) if symmetric else bound.covariance(pairs.X1, pairs.X2)
        plain = tracked.detach()
        value = plain @ plain.mT if symmetric else plain

        def pull(W: Tensor) -> Tensor:
            return linalg.pullback(tracked, (W + W.mT) @ plain if symmetric else W, [leaf])[0]

        def slopes() -> list[Tangent]:
            try:
                found = _derivatives(tracked, leaf)
            except RuntimeError:  # Not every torch function can be differentiated twice.
                return tangents.by_differences(self, pairs, value, range(len(leaf)))
            if symmetric:
                found = [half + half.mT for half in (slope @ plain.mT for slope in found)]
            return [Tangent(slope) for slope in found]

        return Linearization(value, pull, slopes)

    def linearization_cost(self) -> int:
        return 2


def _derivatives(output: Tensor, leaf: Tensor) -> list[Tensor]:
    """The output's derivative in each entry of the leaf, which is the gradient of a pullback in its weights."""
    if not output.requires_grad:
        return [torch.zeros_like(output) for _ in leaf]
    with torch.enable_grad():
        weights = torch.zeros_like(output, requires_grad=True)
        (pulled,) = torch.autograd.grad((output * weights).sum(), leaf, create_graph=True)
        return [torch.autograd.grad(entry, weights, retain_graph=True)[0] for entry in pulled]


def sequence_parts(kernel: Kernel) -> list[SequenceKernel]:
    return [node for node in kernel.walk() if isinstance(node, SequenceKernel)]


def approximated(kernel: Kernel, count: int, seed: int) -> Kernel:
    """A copy in which random features stand in for each sequence kernel that has them. Other parts stay exact."""
    twin = kernel.copy()
    for index, node in enumerate(sequence_parts(twin)):
        if node.has_features():
            node._approximation = _Approximation(count, (seed, index))
    return twin


def roughly(kernel: Kernel) -> Kernel:
    """A copy that is good enough to measure the kernel's scale with, and is quick however long the sequences are."""
    return approximated(kernel, _ROUGH_FEATURES, 0)


def exact_cost(kernel: Kernel, X: Tensor) -> float:
    """The :meth:`SequenceKernel.cost` of its sequence kernels' matrices on these rows, which are made in tiles."""
    tile = X[:: math.ceil(len(X) / _TILE_ROWS)]
    costs = [node.cost(node.sequences(seen)) for node, seen in kernel.visit(tile) if isinstance(node, SequenceKernel)]
    return sum(costs) * (len(X) / len(tile)) ** 2
