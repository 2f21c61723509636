"""The base class of kernels that depend on Euclidean distance alone."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from gpframe import linalg
from gpframe.errors import InputTypeError
from gpframe.kernels import powers, shortcuts, spectra, tangents
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs, tracked
from gpframe.kernels.tangents import Linearization, Tangent, gradient_of, needs_graph
from gpframe.parameters.hyperparameters import Hyper

# The range of r² that a profile sees. Within it, two derivatives of any root of r² are finite.
_NEAREST, _FARTHEST = 1e-140, 1e60
# The values of r² at which a profile's slope is followed towards zero. Rounding ruins it somewhere along them.
_APPROACH = [10.0**-power for power in range(6, 33)]
# A slope has a finite limit if it changes by less than this share from one of those values to the next. That
# of a Matérn with ν = 1, the smoothest that has no second derivative, never changes by less than 1.3%.
_SETTLED = 0.01
# A slope in closed form is taken no closer to zero than this r², which moves that of a Matérn 3/2 by 1e-12.
_NEAREST_KNOWN = 1e-24


@dataclass(frozen=True)
class _Limit:
    """The slope of a smooth profile at r = 0, and the smallest r² at which autograd still gets it right."""

    slope: float
    r2: float


@dataclass
class _Origin:
    """The profile at r = 0. A very rough one has already fallen at the edge of the clamp: it has a ``cusp``."""

    is_one: bool
    cusp: float | None
    #: Whether its slope is given in closed form, and is finite.
    has_slope: bool
    #: Only derivatives in the inputs need the slope's limit, so it is looked for when they are first taken.
    searched: bool = False
    limit: _Limit | None = None


class Radial(Kernel):
    """k = signal_var · profile(r²), where r is the distance in length scales.

    A subclass writes :meth:`profile`. ARD, safe gradients at r = 0 and the fast paths come with it.
    """

    length_scale = Hyper(1.0, "length", per_column=True)
    signal_var = Hyper(1.0, "variance")

    _left_open = ("profile",)
    _origin: _Origin
    #: Once bound, whether the length scales and the variance come first, and act only outside the profile.
    _separable: bool
    #: Once bound, one over the length scale squared.
    _weights: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).profile is Radial.profile:
            raise InputTypeError(f"{type(self).__name__} has no formula: a Radial must define profile(r2)")
        super().__init__(*args, **kwargs)

    def profile(self, r2: Tensor) -> Tensor:
        """The correlation at each squared distance, entry by entry."""
        raise NotImplementedError

    def profile_and_slope(self, r2: Tensor) -> tuple[Tensor, Tensor, float] | None:
        """The profile, and its derivative in r² as a matrix and a constant factor. Optional: it spares autograd.

        It is used where the derivative is finite at r = 0, and the kernel adds no hyperparameters.
        """
        return None

    def scale_mixture(self, rng: np.random.Generator, count: int) -> Tensor | np.ndarray:
        """Draws of s such that the profile is the mean of exp(-s² r²/2). Optional: it enables random features.

        The generator starts alike on every call. The draws must move smoothly with any hyperparameter
        that they depend on, as those of :func:`gamma_draws` do.
        """
        raise NotImplementedError

    def spectrum(self, rng: np.random.Generator, count: int, d: int) -> spectra.Spectrum:
        normal = spectra.normal_draws(rng, count, d).to(self.signal_var)
        scales = torch.as_tensor(self.scale_mixture(rng, count), dtype=normal.dtype, device=normal.device)
        variance = Radial.diagonal(self, normal[:1])[0]
        return spectra.Spectrum(normal * scales.reshape(-1, 1) / self.length_scale, variance)

    @classmethod
    def has_spectrum(cls) -> bool:
        has_mixture = "scale_mixture" in cls._trusted and cls.scale_mixture is not Radial.scale_mixture
        return super().has_spectrum() and (has_mixture or shortcuts.author(cls, "spectrum") is not Radial)

    def coordinates(self, X: Tensor) -> Tensor | None:
        # With a second length or a period, the nearest rows need not be the most correlated.
        lengths = sum(hyper.unit in ("length", "period") for hyper in self.hypers.values())
        return X / self.length_scale if lengths == 1 else None

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        r2 = Pairs(X1, X2).squared_distance(self._weights)
        if not tracked(X1, X2) or (limit := self._slope_limit()) is None:
            return self.signal_var * self._correlation(r2)
        # At r = 0 the second derivative in x is a multiple of the profile's slope, which a clamp would hide.
        # So the closest pairs are moved out to where the slope can be computed, and brought back along it.
        near = r2.detach().clamp_max(limit.r2)
        back = limit.slope * (limit.r2 - near.clamp_min(0))
        return self.signal_var * (self._correlation((r2 - near) + limit.r2) - back)

    def diagonal(self, X: Tensor) -> Tensor:
        variance = self.signal_var if self._origin.is_one else self.signal_var * self._correlation(X.new_zeros(1))
        return variance.expand(*X.shape[:-1])

    def _correlation(self, r2: Tensor) -> Tensor:
        # hardtanh is a clamp that passes no gradient outside its range, at a fifth of the cost of a mask.
        return self._within_range((hardtanh if r2.requires_grad else torch.clamp)(r2, _NEAREST, _FARTHEST))

    def _within_range(self, r2: Tensor) -> Tensor:
        if r2.requires_grad and self._origin.has_slope:
            return _KnownSlope.apply(r2, self.profile_and_slope)
        if r2.numel() >= powers.WORTHWHILE and r2.is_cpu:
            with powers.QuickPowers():
                value = self.profile(r2)
        else:
            value = self.profile(r2)
        return value if self._origin.cusp is None else torch.where(r2 > _NEAREST, value, self._origin.cusp)

    def _bind(self, params: Tensor, start: int) -> tuple[Self, int]:
        twin, stop = super()._bind(params, start)
        twin._weights = twin.length_scale.pow(-2)
        no_others = len(self.hypers) == len(Radial.hypers)
        if no_others and vars(twin).get("_separable"):  # Then the profile is the same at every bind.
            return twin, stop
        origin = twin._separate_origin(no_others)
        twin._origin = origin or twin._probe(False)
        if origin and no_others:
            self._origin = origin
        self._separable = twin._separable = origin is not None
        return twin, stop

    def _separate_origin(self, constant: bool) -> _Origin | None:
        """The profile's origin, if it can be found without the length scales and the variance."""
        first = list(self.hypers.items())[: len(Radial.hypers)]
        if self.parts or [name for name, hyper in first if hyper.is_positive] != list(Radial.hypers):
            return None
        without = self._shallow()
        without._values = {name: value for name, value in self._values.items() if name not in Radial.hypers}
        try:
            return without._probe(constant)
        except KeyError:
            return None

    def _probe(self, constant: bool) -> _Origin:
        r2 = self._weights.new_tensor([0.0, _NEAREST])
        known = self.profile_and_slope(r2) if constant and "profile_and_slope" in self._trusted else None
        peak, edge = (known[0] if known else self.profile(r2)).tolist()
        cusp = peak if math.isfinite(peak) and abs(peak - edge) > 1e-15 else None
        return _Origin(edge == 1 or cusp == 1, cusp, known is not None and math.isfinite(known[1].tolist()[0]))

    def _slope_limit(self) -> _Limit | None:
        """None for a rough profile, whose slope grows without bound."""
        if not self._origin.searched:
            with torch.inference_mode(False), torch.enable_grad():
                r2 = self._weights.new_tensor(_APPROACH, requires_grad=True)
                slopes = torch.autograd.grad((self.profile(r2) + 0 * r2).sum(), r2)[0]
            changes = (slopes.diff() / slopes[1:]).abs().nan_to_num(math.inf).tolist()
            # The changes shrink as the slope nears its limit, until rounding takes over.
            best = next((i for i in range(len(changes) - 1) if changes[i + 1] >= changes[i]), len(changes) - 1)
            if changes[best] < _SETTLED:
                self._origin.limit = _Limit(slopes[best + 1].item(), _APPROACH[best + 1])
            self._origin.searched = True
        return self._origin.limit

    def has_plain_derivatives(self) -> bool:
        """Whether a bound kernel is signal_var times a profile that is smooth at r = 0, and nothing else."""
        return type(self).covariance is Radial.covariance and self._separable and self._slope_limit() is not None

    def profile_derivatives(self, r2: Tensor, order: int) -> list[Tensor]:
        """For a kernel with plain derivatives: the profile, and its derivatives in r² up to this order.

        Very near r = 0 the profile is continued along its tangent. Its higher derivatives may be infinite there,
        but they are only ever multiplied by powers of r that outweigh them.
        """
        limit, known = self._slope_limit(), self._origin.has_slope
        assert limit is not None, "it must be smooth"
        keep = needs_graph(r2, self)
        with torch.inference_mode(False), torch.enable_grad():
            apart = r2 > (nearest := _NEAREST_KNOWN if known else limit.r2)
            at = r2.clamp(nearest, _FARTHEST).requires_grad_()
            closed = self.profile_and_slope(at) if known else None
            found = [closed[0], closed[1] * closed[2]] if closed else [self.profile(at)]
            while len(found) <= order:
                found.append(gradient_of(found[-1], at, keep or len(found) < order))
        if not keep:
            at, found = at.detach(), [one.detach() for one in found]
        value = torch.addcmul(found[0], found[1], (r2 - at) * ~apart)
        return [value, found[1], *(higher * apart for higher in found[2:])]

    def _linearize(self, pairs: Pairs) -> Linearization:
        if not self._separable:
            return super()._linearize(pairs)
        radial = RadialTerm(self, pairs)
        return Linearization(radial.value, radial.pull, lambda: radial.tangents(radial.value))

    def linearization_cost(self) -> int:
        return 2 + len(self._other_indices())

    def _other_indices(self) -> range:
        """Where a subclass's own hyperparameters lie: after the length scales and the variance."""
        if len(self.hypers) == len(Radial.hypers):
            return range(0)
        return range(math.prod(self._shape("length_scale")) + 1, self.num_params())


class RadialTerm:
    """A bound radial kernel on some pairs. Autograd sees the profile at most, and never the distances."""

    def __init__(self, kernel: Radial, pairs: Pairs) -> None:
        self.kernel, self.pairs, self.others = kernel, pairs, kernel._other_indices()
        self.weights, self.ard = kernel._weights, kernel.length_scale.ndim > 0
        self.r2 = pairs.squared_distance(self.weights)
        if kernel._origin.has_slope and (known := kernel.profile_and_slope(self.r2.clamp_(0, _FARTHEST))):
            correlation, self.slope, self._factor = known
        else:
            # Without ARD the slope is only ever multiplied by r², so it need not be masked where r is 0.
            r2 = self.r2 if self.ard else self.r2.clamp_(_NEAREST, _FARTHEST)
            leaves = [r2.detach(), kernel.bound_params()] if self.others else [r2.detach()]
            self._leaves, self._factor = [leaf.requires_grad_() for leaf in leaves], 1.0
            with torch.enable_grad():
                bound = kernel.bind(leaves[1]) if self.others else kernel
                self._tracked = (bound._correlation if self.ard else bound._within_range)(leaves[0])
            correlation = self._tracked.detach()
        self.value = kernel.signal_var * correlation

    @functools.cached_property
    def slope(self) -> Tensor:
        """The profile's derivative in r², up to a constant factor."""
        return linalg.pullback(self._tracked, self.r2.new_ones(()).expand_as(self.r2), self._leaves[:1])[0]

    @functools.cached_property
    def factors(self) -> Tensor:
        """These turn the slope into K's derivative in log ℓ, when multiplied by Δ² or, without ARD, by r²."""
        variance = self.kernel.signal_var * (-2.0 * self._factor)
        return variance * self.weights if self.ard else variance

    def pull(self, W: Tensor) -> Tensor:
        if self.others or "slope" not in vars(self):
            M, *by_logs = linalg.pullback(self._tracked, W, self._leaves)
            rest = [self.kernel.signal_var * part[self.others.start :] for part in by_logs]
        else:
            M, rest = W * self.slope, []
        by_length = self.pairs.weighted_sum(M, self.weights) if self.ard else tangents.contract(M, self.r2)
        by_length = tangents.by_group(by_length * self.factors, self.kernel.groups)
        return torch.cat([by_length, tangents.contract(W, self.value), *rest])

    def tangents(self, covariance: Tensor) -> list[Tangent]:
        if self.ard:
            first = Tangent(self.slope, self.pairs, self.factors, self.kernel.groups)
        else:
            first = Tangent(self.slope * self.r2 * self.factors)
        return [first, Tangent(self.value), *tangents.by_differences(self.kernel, self.pairs, covariance, self.others)]


class _KnownSlope(torch.autograd.Function):
    """A profile whose slope falls out of its formula, so that one pass over a tile replaces autograd's dozen."""

    @staticmethod
    def forward(ctx: Any, r2: Tensor, formula: Callable[[Tensor], tuple[Tensor, Tensor, float]]) -> Tensor:
        value, slope, ctx.factor = formula(r2)
        ctx.save_for_backward(r2, slope)
        ctx.formula = formula
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        r2, slope = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is on its way, and needs a graph.
            slope = ctx.formula(r2)[1]
        return torch.addcmul(grad.new_zeros(()), grad, slope, value=ctx.factor), None
