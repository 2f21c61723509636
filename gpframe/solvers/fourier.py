"""Random Fourier features of any kernel that is a sum of products of stationary, finite and sampled factors."""

import copy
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
        self.kernel, self._arguments = kernel, (kernel, origin, budget, seed)
        terms = [(i, term) for i, summand in enumerate(kernel.summands()) for term in summand.terms()]
        counts = feature_counts(kernel, origin, budget)
        self.maps = [
            (summand, _feature_map(term, origin, count, np.random.default_rng([seed, index])))
            for index, ((summand, term), count) in enumerate(zip(terms, counts, strict=True))
        ]
        self.size = self(origin).shape[1]

    def __reduce__(self) -> tuple:
        return Fourier, self._arguments  # For joblib, since the maps are closures.

    def __call__(self, X: Tensor, part: Contribution = WHOLE) -> Tensor:
        def features(summand: int | None, rows: Tensor) -> Tensor:
            blocks = [block(rows) if summand in (None, own) else 0 * block(rows) for own, block in self.maps]
            return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

        return part.combine(features, X, self)


def _feature_map(term: Term, origin: Tensor, count: int, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
    pairs = math.ceil(count / 2)
    waves = [(f.select, f.draw(rng, pairs, f.select(origin).shape[1])) for f in term if isinstance(f, Wave)]
    sampled = [factor for factor in term if isinstance(factor, Sampled)]
    if len(sampled) == 1 and not waves:
        drawn = Finite(sampled[0].alone(rng, count, origin.device), sampled[0].select)
        return _feature_map(tuple(drawn if factor is sampled[0] else factor for factor in term), origin, 0, rng)
    generators = rng.spawn(len(sampled))
    amplitude = origin.new_ones(pairs) / max(pairs, 1)
    if count % 2:
        amplitude[-1] *= 2  # The last frequency has a cosine and no sine.
    for _, spectrum in waves:
        amplitude = amplitude * spectrum.variance
    amplitude = amplitude.sqrt().repeat(2)[:count]

    def features(X: Tensor) -> Tensor:
        blocks = [f.features(f.select(X)) for f in term if isinstance(f, Finite)]
        # Independent features multiply column by column, since the mean of a product is then the product of the means.
        random = [
            f.features(f.select(X), copy.deepcopy(own), count) for f, own in zip(sampled, generators, strict=True)
        ]
        if waves:
            # The frequencies of a product add. An eighth of a turn makes a lone cosine unbiased.
            phase = X.new_full((), math.pi / 4)
            for select, spectrum in waves:
                seen = select(X) - select(origin) if spectrum.shift_invariant or not spectrum.warp else select(X)
                phase = torch.addmm(phase, spectrum.warp(seen) if spectrum.warp else seen, spectrum.frequencies.mT)
            blocks.append(math.prod(random, start=_Circle.apply(phase, count) * amplitude))
        elif random:
            blocks.append(math.prod(random[1:], start=random[0] / math.sqrt(count)))
        Phi = blocks[0]
        for block in blocks[1:]:
            Phi = (Phi[:, :, None] * block[:, None, :]).flatten(1)
        return Phi

    return features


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
