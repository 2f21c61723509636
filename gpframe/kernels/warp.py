"""A kernel on transformed inputs."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import InputError, InputTypeError
from gpframe.kernels import shortcuts, tangents
from gpframe.kernels.compose import Composite
from gpframe.kernels.distances import Pairs
from gpframe.kernels.markov import MarkovTerm, View
from gpframe.kernels.spectra import Select, Term
from gpframe.kernels.tangents import Linearization, Tangent
from gpframe.parameters.hyperparameters import Part

# A transform with more hyperparameters than this is a network, which would fit the noise at its posterior mode.
_MOST_WEIGHTS = 30


class InputWarp(Composite):
    """k = base(transform(x), transform(x')). A subclass writes :meth:`transform`, which may have hyperparameters.

    The base's default priors, starting values and fast paths all follow the transformed inputs. More than 30
    hyperparameters are taken for a network's weights, which are trained with early stopping and then held fixed.
    """

    base = Part()
    #: Set it beside a transform that is a rising function of each column on its own. The state-space solver needs that.
    keeps_order: ClassVar[bool] = False
    _left_open = ("transform", "keeps_order")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).transform is InputWarp.transform:
            raise InputTypeError(f"{type(self).__name__} has no formula: an InputWarp must define transform(X)")
        super().__init__(*args, **kwargs)

    def transform(self, X: Tensor) -> Tensor:
        """From rows shaped (..., n, d) to rows shaped (..., n, any), each row on its own."""
        raise NotImplementedError

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.base(self.transform(X1), self.transform(X2))

    def diagonal(self, X: Tensor) -> Tensor:
        return self.base.diag(self.transform(X))

    def coordinates(self, X: Tensor) -> Tensor | None:
        return self.base.coordinates(self.base.select(self.transform(X)))

    def recentre(self, X: Tensor) -> None:
        if not self.hypers:  # Otherwise the centre would move as they are learnt.
            super().recentre(self.transform(X))

    def _terms(self, seen: Select) -> list[Term]:
        return self.base.terms(lambda X: self.transform(seen(X)))

    def _markov_terms(self, seen: View) -> list[MarkovTerm]:
        declared, written = (shortcuts.author(type(self), name) for name in ("keeps_order", "transform"))
        rises = self.keeps_order and issubclass(declared, written)
        return self.base.markov_terms(seen.then(self.transform, range(self.layout.count) if rises else None))

    def inputs_of_parts(self, X: Tensor) -> Tensor:
        if self._bound is not None:
            return self.transform(X)
        alone = self._without_base()
        return alone.bind(X.new_tensor(alone.get_params())).transform(X)

    def _without_base(self) -> "InputWarp":
        alone = self._shallow()
        alone.parts = ()
        return alone

    def _layout_of_parts(self) -> Layout:
        count = self.layout.count
        try:
            warped = self.inputs_of_parts(torch.ones(3, count, dtype=torch.float64, device="cpu"))
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{self.name()} cannot transform rows of {count} columns: {error}") from error
        if warped.ndim != 2 or len(warped) != 3:
            raise InputError(
                f"{self.name()}: transform must give (n, any) for (n, d), not {tuple(warped.shape)} for n = 3"
            )
        return self.layout if warped.shape[1] == count else Layout.parse(torch.ones_like(warped))[0]

    def check_inputs(self, X: Tensor) -> None:
        if not (finite := self.inputs_of_parts(X.detach()).isfinite().all(-1)).all():
            raise InputError(f"{self.name()}: the transform of row {int((~finite).nonzero()[0])} of X is not finite")

    def example_inputs(self, X: Tensor) -> Tensor:
        """Normal draws or, if the transform is not finite on those, positive ones or ones between 0 and 1."""
        X = super().example_inputs(X)
        return next(
            (rows for rows in (X, X.abs() + 0.1, X.sigmoid()) if self.inputs_of_parts(rows).isfinite().all()), X
        )

    @property
    def weight_count(self) -> int:
        """How many weights it has if it is a network, and otherwise 0. They are trained before the rest of a fit."""
        count = self._without_base().num_params()
        return count if count > _MOST_WEIGHTS else 0

    def linearization_cost(self) -> int:
        return self.base.linearization_cost() + self._without_base().num_params() - self.weight_count

    def _linearize(self, pairs: Pairs) -> Linearization:
        def inner() -> Linearization:
            return self.base.linearize(Pairs(self.transform(pairs.X1), self.transform(pairs.X2)))

        def own() -> list[Tangent]:
            if self.weight_count:
                return [_Unused(whole.value, count=self.weight_count)]
            return tangents.by_differences(self, pairs, whole.value, range(self._without_base().num_params()))

        if not self.hypers:
            return inner()
        whole = tangents.by_autograd(self, pairs)
        return replace(whole, tangents=lambda: own() + inner().tangents())


@dataclass(frozen=True, kw_only=True)
class _Unused(Tangent):
    """Stands for the weights of a network, whose curvature no optimiser asks for."""

    count: int

    def apply(self, v: Tensor) -> Tensor:
        return v.new_zeros(*self.matrix.shape[:-1], self.count)
