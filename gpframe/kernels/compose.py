"""Sums, products and multiples of kernels."""

import itertools
from functools import reduce
from operator import add
from typing import ClassVar

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.markov import MarkovTerm, View
from gpframe.kernels.spectra import Finite, Select, Term
from gpframe.kernels.tangents import Linearization, added, scaled
from gpframe.parameters.hyperparameters import Hyper, Part


class Composite(Kernel):
    """A kernel that adds or multiplies its parts, and so can offer the shortcuts that they have."""

    @property
    def _additive(self) -> bool:
        return len(self.parts) == 1 or not self.multiplies

    def summands(self) -> list[Kernel]:
        if not self._additive:
            return [self]
        found: list[Kernel] = []
        for summand in (inner for part in self.parts for inner in part.summands()):
            found.append(self._shallow())
            found[-1].parts = (summand,)
        return found

    def linearization_cost(self) -> int:
        return max(part.linearization_cost() for part in self.parts)

    @classmethod
    def has_features(cls) -> bool:
        """Whether the features solver takes it, provided that it takes the parts."""
        return cls._terms is not Kernel._terms or super().has_features()

    def _terms(self, seen: Select) -> list[Term]:
        return self._expanded([part.terms(seen) for part in self.parts])

    def _markov_terms(self, seen: View) -> list[MarkovTerm]:
        return self._expanded([part.markov_terms(seen) for part in self.parts])

    def _expanded(self, terms: list[list[tuple]]) -> list[tuple]:
        """Its own sum of products, from each part's."""
        return (
            [sum(factors, ()) for factors in itertools.product(*terms)]
            if self.multiplies
            else [*itertools.chain(*terms)]
        )

    def coordinates(self, X: Tensor) -> Tensor | None:
        found = [part.coordinates(part.select(X)) for part in self.parts]
        usable = [points for points in found if points is not None]
        # In a sum, the shortest length scale would hide the others, however little variance it has.
        return torch.cat(usable, -1) if self.multiplies and len(usable) == len(found) else None

    def recentre(self, X: Tensor) -> None:
        # In a product, the other factor would multiply the difference, and no constant makes up for that.
        if self._additive:
            for part in self.parts:
                part.recentre(part.select(X))


class Scale(Composite):
    """k = scale · base. ``2.0 * base`` makes one. Its parameter comes before the base's."""

    base = Part()
    scale = Hyper(1.0, "variance")
    multiplies = True
    takes_sequences = True

    def _terms(self, seen: Select) -> list[Term]:
        return [(Finite(self._root, seen), *term) for term in super()._terms(seen)]

    def _markov_terms(self, seen: View) -> list[MarkovTerm]:
        return [(Finite(self._root, seen.select), *term) for term in super()._markov_terms(seen)]

    def _root(self, X: Tensor) -> Tensor:
        return self.scale.sqrt().expand(len(X), 1)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.scale * self.base(X1, X2)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.scale * self.base.diag(X)

    def _linearize(self, pairs: Pairs) -> Linearization:
        return scaled(self.base.linearize(pairs), self.scale)


class _Pair(Composite):
    a = Part()
    b = Part()
    sign: ClassVar[str]
    takes_sequences = True

    def name(self) -> str:
        return f"({self.a.name()} {self.sign} {self.b.name()})"

    def __repr__(self) -> str:
        return super().__repr__() if self._keyword_text() else f"({self.a!r} {self.sign} {self.b!r})"


class SumKernel(_Pair):
    """k = a + b: two independent effects, added. ``a + b`` makes one."""

    sign = "+"

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return reduce(add, (part(X1, X2) for part in self.parts))

    def diagonal(self, X: Tensor) -> Tensor:
        return reduce(add, (part.diag(X) for part in self.parts))

    def coordinates(self, X: Tensor) -> Tensor | None:
        # Each of its summands is a sum of one part.
        return self.parts[0].coordinates(self.parts[0].select(X)) if len(self.parts) == 1 else None

    def _linearize(self, pairs: Pairs) -> Linearization:
        return added([part.linearize(pairs) for part in self.parts])


class ProductKernel(_Pair):
    """k = a · b, entry by entry: rows are alike only if both kernels say so. ``a * b`` makes one."""

    sign = "*"
    multiplies = True

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.a(X1, X2) * self.b(X1, X2)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.a.diag(X) * self.b.diag(X)

    def _linearize(self, pairs: Pairs) -> Linearization:
        a, b = (part.linearize(pairs) for part in self.parts)
        return Linearization(
            a.value * b.value,
            lambda W: torch.cat([a.pull(W * b.value), b.pull(W * a.value)]),
            lambda: [t.times(b.value) for t in a.tangents()] + [t.times(a.value) for t in b.tangents()],
        )
