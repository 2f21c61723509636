"""The base class of kernels that depend on Euclidean distance alone."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from gpframe import linalg
from gpframe.errors import InputTypeError
from gpframe.hyperparameters import Hyper
from gpframe.kernels import powers, spectra
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import squared_distance
from gpframe.kernels.tangents import Linearization, Tangent

# The range of r² that a profile sees. Within it, two derivatives of any root of r² are finite.
_NEAREST, _FARTHEST = 1e-140, 1e60


@dataclass(frozen=True)
class _Origin:
    """The profile at r = 0. A very rough one has already fallen at the edge of the clamp: it has a ``cusp``."""

    is_one: bool
    cusp: float | None


class Radial(Kernel):
    """k = signal_var · profile(r²), where r is the distance in length scales.

    A subclass writes :meth:`profile`. ARD, safe gradients at r = 0 and the fast paths come with it.
    """

    length_scale = Hyper(1.0, "length", per_column=True)
    signal_var = Hyper(1.0, "variance")

    _origin: _Origin

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).profile is Radial.profile:
            raise InputTypeError(f"{type(self).__name__} has no formula: a Radial must define profile(r2)")
        super().__init__(*args, **kwargs)

    def profile(self, r2: Tensor) -> Tensor:
        """The correlation at each squared distance, entry by entry."""
        raise NotImplementedError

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
        return self.signal_var * self._correlation(squared_distance(X1, X2, self.length_scale))

    def diagonal(self, X: Tensor) -> Tensor:
        variance = self.signal_var if self._origin.is_one else self.signal_var * self._correlation(X.new_zeros(1))
        return variance.expand(X.shape[:-1])

    def _correlation(self, r2: Tensor) -> Tensor:
        # hardtanh is a clamp that passes no gradient outside its range, at a fifth of the cost of a mask.
        clamped = hardtanh(r2, _NEAREST, _FARTHEST)
        with powers.QuickPowers() if r2.is_cpu and r2.numel() >= powers.WORTHWHILE else contextlib.nullcontext():
            value = self.profile(clamped)
        return value if self._origin.cusp is None else torch.where(r2 > 0, value, self._origin.cusp)

    def _bind(self, logs: Tensor, values: Tensor, start: int) -> tuple[Self, int]:
        twin, stop = super()._bind(logs, values, start)
        constant = len(self.hypers) == len(Radial.hypers)  # Then the profile is the same at every bind.
        if not (constant and "_origin" in vars(self)):
            with torch.no_grad():
                peak, edge = twin.profile(logs.new_tensor([0.0, _NEAREST])).tolist()
            cusp = peak if math.isfinite(peak) and abs(peak - edge) > 1e-15 else None
            twin._origin = _Origin(edge == 1 or cusp == 1, cusp)
            if constant:
                self._origin = twin._origin
        return twin, stop

    def linearize(self, X1: Tensor, X2: Tensor) -> Linearization:
        # One backward pass through the profile serves both the gradient and the tangents.
        r2, others = squared_distance(X1, X2, self.length_scale), self._other_indices()
        with torch.enable_grad():
            correlation = self._correlation(flat := r2.detach().requires_grad_())
            (slope,) = linalg.pullback(correlation, self.signal_var.detach().expand_as(r2), [flat], bool(others))
        value = _WithSlope.apply(self.signal_var * (correlation if others else correlation.detach()), r2, slope)
        with torch.no_grad():
            if self.length_scale.ndim:
                centre = X2.mean(-2, keepdim=True)
                points = (X1 - centre) / self.length_scale, (X2 - centre) / self.length_scale
                tangents = [Tangent(slope, points, self.groups), Tangent(value)]
            else:
                tangents = [Tangent((slope * r2).mul_(-2)), Tangent(value)]
        if type(self).covariance is not Radial.covariance:
            value = self.covariance(X1, X2)
        return Linearization(value, tangents + self.differences(X1, X2, value, others))

    def linearization_cost(self) -> int:
        return 2 + len(self._other_indices())

    def _other_indices(self) -> range:
        """Where a subclass's own hyperparameters lie: after the length scales and the variance."""
        return range((self._length("length_scale") or 1) + 1, self._count())


class _WithSlope(torch.autograd.Function):
    """Passes ``value`` through, and tells autograd that it moves with ``r2`` at a known slope."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, r2: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad * ctx.saved_tensors[0], None
