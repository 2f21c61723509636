"""A kernel for a function's values and its slopes together."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.slopes import slope_places
from gpframe.errors import InputError
from gpframe.kernels import smoothness, tangents
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import Composite, Scale, SumKernel
from gpframe.kernels.directions import Directed, DirectedPairs, StepSettings
from gpframe.kernels.distances import Pairs
from gpframe.kernels.markov import MarkovTerm, View, no_form
from gpframe.kernels.radial import Radial
from gpframe.kernels.radial_slopes import RadialSlopes
from gpframe.kernels.spectra import Select, Term
from gpframe.kernels.tangents import Linearization
from gpframe.kernels.warp import InputWarp
from gpframe.parameters.hyperparameters import Part

# The length scales may not suit the rows yet. So a formula is judged no further from zero than this, where small steps
# are not lost in rounding.
_FARTHEST = 1e6
USE_SMOOTH = "Use a smooth kernel, such as Matern(2.5, ard=True) or RBF(ard=True)"


@dataclass
class _Findings:
    """What the base's formula has shown, which all the bound copies of a resolved kernel share."""

    #: By column, why there is no slope along it. None until the formula has been probed.
    rough: dict[int, str] | None = None
    #: Whether autograd may get it wrong at zero distance.
    doubtful: bool = True


class WithDerivatives(Composite):
    """k = ∂ᵢ∂'ⱼ base(x, x'): the covariance of the values and slopes of a function whose kernel is ``base``.

    The last column is an index: 0 for the function's value, and j for its slope along the jth of the other columns.
    The base needs no formula but its own, and keeps its hyperparameters' names. ``fit(X, y, dy=G)`` builds one.

    >>> from gpframe import RBF
    >>> WithDerivatives(RBF(length_scale=2.0)).compute([[0.0, 0], [0.0, 1]])
    array([[1.  , 0.  ],
           [0.  , 0.25]])
    """

    base = Part()
    Settings = StepSettings
    keeps_names = True
    _findings: _Findings
    #: Once bound, the nudge of each part that autograd differentiates.
    _nudges: dict[Kernel, Tensor | None]

    def _layout_of_parts(self) -> Layout:
        *columns, index = self.layout.columns
        if not columns or index.width > 1:
            raise InputError("WithDerivatives needs the function's columns, and then a column of numbers as its index")
        if len(steps := self.settings.steps) not in (0, len(columns)):
            raise InputError(f"WithDerivatives: steps has {len(steps)} values, but needs {len(columns)}")
        self._findings = _Findings()
        return Layout(tuple(columns))

    def _bind(self, params: Tensor, start: int) -> tuple[Any, int]:
        twin, stop = super()._bind(params, start)
        twin._nudges = {}
        return twin, stop

    def inputs_of_parts(self, X: Tensor) -> Tensor:
        return X[..., :-1]

    def check_inputs(self, X: Tensor) -> None:
        index, columns = X[:, -1].detach(), slope_places(self.parts[0].input_layout)
        if (odd := ~torch.isin(index, X.new_tensor([0, *(column + 1 for column in columns)]))).any():
            row = int(odd.nonzero()[0])
            raise InputError(
                f"WithDerivatives: row {row} of X ends with {index[row]:g}. The index must be 0 for a value, "
                "or j for the slope along the jth column, which must not be a category"
            )
        if index.any():
            rough = self.rough_columns(X[:, :-1])
            if reasons := [rough[j - 1] for j in index.unique().long().tolist() if j - 1 in rough]:
                raise InputError(f"{reasons[0]}. {USE_SMOOTH}")

    def rough_columns(self, X: Tensor) -> dict[int, str]:
        """The columns along which the base's functions have no slope, each with a sentence that says so.

        X has no index. The formula is probed at a few of its rows, and only once.
        """
        if (findings := self._findings).rough is not None:
            return findings.rough
        base = self.parts[0]
        base.check(X)
        with torch.inference_mode(False):
            base = base if self._bound else base.bind(base.flat_params(X.device).detach())
            points = X[[0, len(X) // 2, -1]].detach().clamp(-_FARTHEST, _FARTHEST)
            found = [smoothness.Variogram(term, point) for term in base.summands() for point in points]
            findings.doubtful = not all(map(_avoids_autograd, base.walk())) and any(
                one.nudge() is not None for one in found
            )
        culprits = {place: _term_name(one.kernel) for one in found for place in one.rough().nonzero()[:, 0].tolist()}
        names = base.input_layout.names or range(len(base.input_layout.columns))
        findings.rough = {
            column: f"{culprits[place]} is too rough: its functions have no slope along column {names[column]!r}"
            for column, place in slope_places(base.input_layout).items()
            if place in culprits
        }
        return findings.rough

    def _directed(self, X1: Tensor, X2: Tensor) -> DirectedPairs:
        left, right = (Directed.of(X, self.parts[0].input_layout, self.settings.steps) for X in (X1, X2))
        return DirectedPairs(left, right)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self._covariance(self.parts[0], self._directed(X1, X2))

    def diagonal(self, X: Tensor) -> Tensor:
        if not X[..., -1].any():
            return self.parts[0].diag(X[..., :-1])
        alone = X.reshape(-1, 1, X.shape[-1])
        return self.covariance(alone, alone).reshape(X.shape[:-1])

    def coordinates(self, X: Tensor) -> Tensor | None:
        return self.parts[0].coordinates(self.parts[0].select(X[..., :-1]))

    def recentre(self, X: Tensor) -> None:
        super().recentre(X[..., :-1])

    @classmethod
    def has_features(cls) -> bool:
        return False

    def _terms(self, seen: Select) -> list[Term]:
        raise InputError("Slopes have no random features. Use solver='exact', 'sparse' or 'neighbors'")

    def _markov_terms(self, seen: View) -> list[MarkovTerm]:
        raise no_form("The state_space solver takes no slopes")

    def _covariance(self, kernel: Kernel, pairs: DirectedPairs) -> Tensor:
        """Sums, multiples and warps pass the derivatives on to their parts, so that radial ones keep their speed."""
        if not pairs.order:
            return kernel(pairs.left.X, pairs.right.X)
        own = pairs.columns(kernel._selected)
        if _has_formula_of(kernel, SumKernel):
            first, *others = (self._covariance(part, own) for part in kernel.parts)
            return sum(others, first)
        if _has_formula_of(kernel, Scale):
            return kernel._values["scale"] * self._covariance(kernel.parts[0], own)
        if isinstance(kernel, InputWarp) and _has_formula_of(kernel, InputWarp):
            return self._covariance(kernel.parts[0], _warped(kernel, own))
        if isinstance(kernel, Radial) and _is_plain(kernel):
            return RadialSlopes(kernel, own).value
        if _is_finite(kernel) and pairs.left.X.ndim == 2:
            return own.left.apply(kernel.features, kernel) @ own.right.apply(kernel.features, kernel).mT
        if kernel not in self._nudges:
            point = pairs.right.X.flatten(0, -2)[0]
            with torch.inference_mode(False):
                self._nudges[kernel] = smoothness.Variogram(kernel, point).nudge() if self._findings.doubtful else None
        return smoothness.by_autograd(kernel, pairs, self._nudges[kernel])

    def _linearize(self, pairs: Pairs) -> Linearization:
        if (known := pairs.known.get(WithDerivatives)) is None:
            known = pairs.known[WithDerivatives] = self._directed(pairs.X1, pairs.X2)
        return self._linearized(self.parts[0], known)

    def _linearized(self, kernel: Kernel, pairs: DirectedPairs) -> Linearization:
        if not pairs.order:
            return kernel.linearize(pairs.points)
        own = pairs.columns(kernel._selected)
        if _has_formula_of(kernel, SumKernel):
            return tangents.added([self._linearized(part, own) for part in kernel.parts])
        if _has_formula_of(kernel, Scale):
            return tangents.scaled(self._linearized(kernel.parts[0], own), kernel._values["scale"])
        if isinstance(kernel, InputWarp) and _has_formula_of(kernel, InputWarp) and not kernel.hypers:
            if (key := (type(kernel), *kernel.own_entries()[:1], repr(kernel.settings))) not in own.known:
                own.known[key] = _warped(kernel, own)
            return self._linearized(kernel.parts[0], own.known[key])
        formula = functools.partial(self._covariance, pairs=pairs)
        if not (isinstance(kernel, Radial) and _is_plain(kernel)):
            return tangents.by_autograd(kernel, pairs.points, formula)
        radial = RadialSlopes(kernel, own, linearized=True)
        if not (others := kernel._other_indices()):
            return Linearization(radial.value, radial.pull, radial.tangents)
        return replace(
            tangents.by_autograd(kernel, pairs.points, formula),
            tangents=lambda: (
                radial.tangents() + tangents.by_differences(kernel, pairs.points, radial.value, others, formula)
            ),
        )

    def linearization_cost(self) -> int:
        def cost(kernel: Kernel) -> int:
            if _has_formula_of(kernel, Radial):
                return kernel.linearization_cost()
            passes_on = any(_has_formula_of(kernel, cls) for cls in (SumKernel, Scale))
            passes_on |= _has_formula_of(kernel, InputWarp) and not kernel.hypers
            return max(map(cost, kernel.parts)) if passes_on else 1 + kernel.num_params()

        return cost(self.parts[0])


def _avoids_autograd(kernel: Kernel) -> bool:
    """Whether its derivatives come from a profile, or from its parts, so that autograd never sees its distances."""
    if isinstance(kernel, Radial):
        return _is_plain(kernel)
    return any(_has_formula_of(kernel, cls) for cls in (SumKernel, Scale, InputWarp))


def _has_formula_of(kernel: Kernel, cls: type[Kernel]) -> bool:
    return type(kernel).covariance is cls.covariance and not kernel._coding


def _is_finite(kernel: Kernel) -> bool:
    """Whether it is the product of a few features, as a linear kernel is."""
    return kernel.has_features() and type(kernel).spectrum is Kernel.spectrum and not (kernel.parts or kernel._coding)


def _is_plain(kernel: Radial) -> bool:
    return not kernel._coding and kernel.has_plain_derivatives()


def _warped(warp: InputWarp, pairs: DirectedPairs) -> DirectedPairs:
    return pairs.map(lambda side: side.through(warp.transform, warp))


def _term_name(summand: Kernel) -> str:
    """A summand is a sum of one part, which has no name of its own."""
    while len(summand.parts) == 1 and isinstance(summand, Composite):
        summand = summand.parts[0]
    return summand.name()
