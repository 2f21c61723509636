"""The base class of kernels that depend on Euclidean distance alone."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from gpframe import linalg
from gpframe.errors import InputTypeError
from gpframe.hyperparameters import Hyper
from gpframe.kernels import powers, spectra, tangents
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Linearization, Tangent

# The range of r² that a profile sees. Within it, two derivatives of any root of r² are finite.
_NEAREST, _FARTHEST = 1e-140, 1e60


@dataclass(frozen=True)
class _Origin:
    """The profile at r = 0. A very rough one has already fallen at the edge of the clamp: it has a ``cusp``."""

    is_one: bool
    cusp: float | None
    #: Whether its slope is given in closed form, and is finite.
    has_slope: bool


class Radial(Kernel):
    """k = signal_var · profile(r²), where r is the distance in length scales.

    A subclass writes :meth:`profile`. ARD, safe gradients at r = 0 and the fast paths come with it.
    """

    length_scale = Hyper(1.0, "length", per_column=True)
    signal_var = Hyper(1.0, "variance")

    _origin: _Origin
    #: Once bound, one over each column's length scale squared.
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
        return cls._keeps_up("scale_mixture", "profile", Radial) or cls._keeps_up("spectrum", "profile", Radial)

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.signal_var * self._correlation(Pairs(X1, X2).squared_distance(self._weights_for(X1)))

    def _weights_for(self, X: Tensor) -> Tensor:
        return self._weights if self._weights.shape[0] == X.shape[-1] else self._weights[0].expand(X.shape[-1])

    def diagonal(self, X: Tensor) -> Tensor:
        variance = self.signal_var if self._origin.is_one else self.signal_var * self._correlation(X.new_zeros(1))
        return variance.expand(X.shape[:-1])

    def _correlation(self, r2: Tensor) -> Tensor:
        # hardtanh is a clamp that passes no gradient outside its range, at a fifth of the cost of a mask.
        tracked = r2.requires_grad
        clamped = hardtanh(r2, _NEAREST, _FARTHEST) if tracked else r2.clamp(_NEAREST, _FARTHEST)
        if tracked and self._origin.has_slope:
            return _KnownSlope.apply(clamped, self.profile_and_slope)
        with powers.QuickPowers() if r2.numel() >= powers.WORTHWHILE and r2.is_cpu else contextlib.nullcontext():
            value = self.profile(clamped)
        return value if self._origin.cusp is None else torch.where(r2 > 0, value, self._origin.cusp)

    def _bind(self, logs: Tensor, values: Tensor, start: int) -> tuple[Self, int]:
        twin, stop = super()._bind(logs, values, start)
        twin._weights = twin.length_scale.pow(-2).expand(
            len(self.groups or ()) or self._length("length_scale") or self.layout.count or 1
        )
        constant = len(self.hypers) == len(Radial.hypers)  # Then the profile is the same at every bind.
        if not (constant and "_origin" in vars(self)):
            twin._origin = twin._probe(logs.new_tensor([0.0, _NEAREST]), constant)
            if constant:
                self._origin = twin._origin
        return twin, stop

    @torch.no_grad()
    def _probe(self, r2: Tensor, constant: bool) -> _Origin:
        known = (
            self.profile_and_slope(r2) if constant and self._keeps_up("profile_and_slope", "profile", Radial) else None
        )
        peak, edge = (known[0] if known else self.profile(r2)).tolist()
        cusp = peak if math.isfinite(peak) and abs(peak - edge) > 1e-15 else None
        return _Origin(edge == 1 or cusp == 1, cusp, known is not None and math.isfinite(known[1][0]))

    def _linearize(self, pairs: Pairs) -> Linearization:
        if type(self).covariance is Radial.covariance:
            return self._linearize_profile(pairs)
        whole = super()._linearize(pairs)
        return replace(whole, tangents=lambda: self._linearize_profile(pairs, whole.value).tangents())

    def _linearize_profile(self, pairs: Pairs, whole: Tensor | None = None) -> Linearization:
        """Only the profile is differentiated. ``whole`` is the covariance, if a subclass adds to it."""
        weights, variance, others = self._weights_for(pairs.X1), self.signal_var, self._other_indices()
        r2, ard = pairs.squared_distance(weights), self.length_scale.ndim
        correlation, factor, back = self._differentiate(r2, others)
        value = variance * correlation
        # These turn a derivative in r² into one in log ℓ, when multiplied by Δ² or, without ARD, by r².
        factors = (variance * weights if ard else variance).mul(-2.0 * factor)

        def pull(W: Tensor) -> Tensor:
            M, *rest = back(W)
            if not ard:
                return torch.cat([tangents.contract(M, r2) * factors, tangents.contract(W, value), *rest])
            by_length = tangents.by_group(pairs.weighted_sum(M, weights) * factors, self.groups)
            return torch.cat([by_length, tangents.contract(W, value), *rest])

        def moves() -> list[Tangent]:
            slope = back(None)[0]
            first = Tangent(slope, pairs, factors, self.groups) if ard else Tangent(slope * r2 * factors)
            logs, base = self._bound_logs() if others else r2, value if whole is None else whole
            return [first, Tangent(value), *tangents.by_differences(self, logs, pairs, base, others)]

        return Linearization(value, pull, moves)

    def _differentiate(
        self, r2: Tensor, others: range
    ) -> tuple[Tensor, float, Callable[[Tensor | None], list[Tensor]]]:
        """The correlation, and a function from weights to their derivatives in r² and in the other logs.

        The first of those lacks the constant factor that is returned between the two.
        """
        if self._origin.has_slope and (known := self.profile_and_slope(r2.clamp_(0, _FARTHEST))):
            return known[0], known[2], lambda W: [known[1] if W is None else W * known[1]]
        with torch.enable_grad():
            inputs = [r2.detach().requires_grad_(), *([self._bound_logs().requires_grad_()] if others else [])]
            tracked = (self.bind(inputs[1]) if others else self)._correlation(inputs[0])
        # One backward pass then serves both the gradient and the tangents.
        slope = functools.cache(lambda: linalg.pullback(tracked, r2.new_ones(()).expand_as(r2), inputs[:1])[0])

        def back(W: Tensor | None) -> list[Tensor]:
            if W is None or not others:
                return [slope() if W is None else W * slope()]
            M, by_logs = linalg.pullback(tracked, W, inputs)
            return [M, self.signal_var * by_logs[others.start :]]

        return tracked.detach(), 1.0, back

    def linearization_cost(self) -> int:
        return 2 + len(self._other_indices())

    def _other_indices(self) -> range:
        """Where a subclass's own hyperparameters lie: after the length scales and the variance."""
        if len(self.hypers) == len(Radial.hypers):
            return range(0)
        return range((self._length("length_scale") or 1) + 1, self.num_params())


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
