"""Random Fourier features of any kernel that is a sum of products of stationary, finite and sampled factors."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.spectra import Finite, Sampled, Term, Wave
from gpframe.solvers.basis import Basis
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.single import row_products

# Every wave starts an eighth of a turn on, which makes a cosine unbiased even without its sine.
_PHASE = math.pi / 4


def feature_counts(kernel: Kernel, row: Tensor, budget: int) -> list[int]:
    """How many random features each of a bound kernel's terms gets, after the exact ones are paid for."""
    terms = kernel.terms()
    widths = [math.prod(f.features(f.select(row)).shape[1] for f in term if isinstance(f, Finite)) for term in terms]
    random = [not all(isinstance(factor, Finite) for factor in term) for term in terms]
    exact = sum(width for width, drawn in zip(widths, random, strict=True) if not drawn)
    least = exact + 2 * sum(random) * max((w for w, drawn in zip(widths, random, strict=True) if drawn), default=0)
    if any(random) and budget < least:
        raise InputError(
            f"num_rffs={budget} is too few for {kernel.name()}: {exact} of its features are exact, such as one "
            f"for each column of a linear term, and only the rest are random. Use num_rffs={least} or more"
        )
    counts, spare, waiting = [], budget - exact, sum(random)
    for width, drawn in zip(widths, random, strict=True):
        counts.append(spare // waiting // width if drawn else 0)
        spare, waiting = spare - counts[-1] * width, waiting - drawn
    return counts


class Fourier(Basis):
    """The same seed gives the same draws at any hyperparameters, so the features are smooth in them."""

    def __init__(self, kernel: Kernel, origin: Tensor, budget: int, seed: int) -> None:
        self.kernel, self._arguments, self._dtype = kernel, (kernel, origin, budget, seed), origin.dtype
        terms = [(i, term) for i, summand in enumerate(kernel.summands()) for term in summand.terms()]
        counts = feature_counts(kernel, origin, budget)
        self.maps = [
            (summand, _FeatureMap(term, origin, count, np.random.default_rng([seed, index])))
            for index, ((summand, term), count) in enumerate(zip(terms, counts, strict=True))
        ]
        self._widths = [block(origin, self._dtype).shape[1] for _, block in self.maps]
        self.size = sum(self._widths)

    def __reduce__(self) -> tuple:
        return Fourier, self._arguments  # For joblib, since the maps hold closures.

    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        def features(summand: int | None, rows: Tensor) -> Tensor:
            blocks = [(own, block(rows, self._dtype)) for own, block in self.maps]
            return _beside([Phi if summand in (None, own) else 0 * Phi for own, Phi in blocks])

        return part.combine(features, X, self)

    def rounded(self) -> "Fourier":
        twin = object.__new__(Fourier)  # A copy would draw the frequencies again.
        vars(twin).update(vars(self), _dtype=torch.float32)
        return twin

    def times(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        shares = zip(self.maps, weights.split(self._widths), strict=True)
        first, *others = [block.times(share) for (_, block), share in shares]
        return (lambda X: sum((other(X) for other in others), first(X))) if others else first

    def coordinates(self, X: Tensor) -> Tensor:
        """The rows as the stationary factors see them, in radians of a typical wave. There must be such a factor."""
        return _beside([block.coordinates(X) for _, block in self.maps if block.waves])


def _beside(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


class _FeatureMap:
    """The features of one term, of which ``count`` are random."""

    def __init__(self, term: Term, origin: Tensor, count: int, rng: np.random.Generator) -> None:
        pairs = math.ceil(count / 2)
        self.waves = [(f.select, f.draw(rng, pairs, f.select(origin).shape[1])) for f in term if isinstance(f, Wave)]
        self.sampled = [factor for factor in term if isinstance(factor, Sampled)]
        if len(self.sampled) == 1 and not self.waves:
            alone = self.sampled.pop()
            drawn = Finite(alone.alone(rng, count, origin.device), alone.select)
            term = tuple(drawn if factor is alone else factor for factor in term)
        self.finite = [factor for factor in term if isinstance(factor, Finite)]
        self.count, self.generators = count, rng.spawn(len(self.sampled))
        if self.waves:
            variance = origin.new_ones(pairs) / pairs
            if count % 2:
                variance[-1] *= 2  # The last frequency has a cosine and no sine.
            self.amplitude = math.prod((s.variance for _, s in self.waves), start=variance).sqrt().repeat(2)[:count]
            # The frequencies of a product add, which is to lay its factors' inputs side by side.
            self.frequencies = _beside([spectrum.frequencies for _, spectrum in self.waves]).mT
            self.origins = [select(origin) for select, _ in self.waves]

    def inputs(self, X: Tensor) -> Tensor:
        """What the frequencies multiply."""
        blocks = []
        for (select, spectrum), origin in zip(self.waves, self.origins, strict=True):
            seen = select(X) - origin if spectrum.shift_invariant or not spectrum.warp else select(X)
            blocks.append(spectrum.warp(seen) if spectrum.warp else seen)
        return _beside(blocks)

    def __call__(self, X: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = [f.features(f.select(X)).to(dtype) for f in self.finite]
        # Independent features multiply column by column, since the mean of a product is then the product of the means.
        random = [
            f.features(f.select(X), copy.deepcopy(own), self.count).to(dtype)
            for f, own in zip(self.sampled, self.generators, strict=True)
        ]
        if self.waves:
            inputs = self.inputs(X).to(dtype)
            phase = torch.addmm(inputs.new_full((), _PHASE), inputs, self.frequencies.to(dtype))
            blocks.append(math.prod(random, start=_Circle.apply(phase, self.count) * self.amplitude.to(dtype)))
        elif random:
            blocks.append(math.prod(random[1:], start=random[0] / math.sqrt(self.count)))
        Phi = blocks[0]
        for block in blocks[1:]:
            Phi = (Phi[:, :, None] * block[:, None, :]).flatten(1)
        return Phi

    def times(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """See :meth:`Basis.times`. Plain waves, perhaps times one function of X, need a single call of cos."""
        dtype = weights.dtype
        if not self.waves or self.sampled or len(weights) != self.count:
            return lambda X: self(X, dtype) @ weights
        scaled = weights.reshape(self.count, -1) * self.amplitude[:, None].to(dtype)
        a, b = torch.nn.functional.pad(scaled, (0, 0, 0, self.count % 2)).chunk(2)
        if weights.ndim == 1:  # a cos θ + b sin θ is one wave with a phase of its own.
            frequencies, lag, mixing = self.frequencies, torch.atan2(b, a)[:, 0], torch.hypot(a, b).mT
        else:  # A sine is a cosine that lags by a quarter of a turn.
            lag = torch.cat([a.new_zeros(len(a)), a.new_full((len(b),), math.pi / 2)])
            frequencies, mixing = self.frequencies.repeat(1, 2), torch.cat([a, b]).mT
        frequencies, mixing, start = frequencies.to(dtype).contiguous(), mixing.contiguous(), _PHASE - lag

        def product(X: Tensor) -> Tensor:
            found = row_products(torch.addmm(start, self.inputs(X).to(dtype), frequencies).cos_(), mixing)
            for factor in self.finite:
                found = found * factor.features(factor.select(X)).to(dtype)
            return found.view(-1) if weights.ndim == 1 else found

        return product

    @functools.cached_property
    def _typical_frequencies(self) -> Tensor:
        with torch.inference_mode(False):
            return self.frequencies.detach().abs().median(1).values

    def coordinates(self, X: Tensor) -> Tensor:
        return self.inputs(X) * self._typical_frequencies


class _Circle(torch.autograd.Function):
    """The first ``count`` of [cos, sin]. Each is the other's derivative, which autograd would compute again."""

    @staticmethod
    def forward(ctx: Any, phase: Tensor, count: int) -> Tensor:
        both = torch.cat([phase.cos(), phase.sin()], 1)
        ctx.save_for_backward(phase, both)
        return both[:, :count]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        phase, both = ctx.saved_tensors
        cos, sin = (phase.cos(), phase.sin()) if torch.is_grad_enabled() else both.chunk(2, 1)
        if grad.shape != both.shape:
            grad = torch.nn.functional.pad(grad, (0, 1))
        by_cos, by_sin = grad.chunk(2, 1)
        return torch.addcmul(by_sin * cos, by_cos, sin, value=-1), None
