"""A mean function in a Pyro model, at hyperparameters that may be sampled."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.means import ConstantMean, Mean, MeanBasis, ZeroMean
from gpframe.model import mean_fit
from gpframe.plugins.expressions import resolve
from gpframe.scripting.sites import given_params

# On few rows, building these anew from their names would take a fifth of each step's time.
_USUAL = {"zero": ZeroMean(), "constant": ConstantMean()}


@dataclass(frozen=True)
class SampledMean:
    """A mean function, the prior on its coefficients, and its flat parameters after Pyro's batch axes.

    Attributes:
        start: The basis and the prior at one setting of the hyperparameters.
        guess: The prior is centred on the least-squares fit to these values. Without them it is flat, with no centre.
    """

    start: MeanBasis
    params: Tensor
    guess: Tensor | None = None

    @classmethod
    def read(cls, mean: "SampledMean | Mean | str", layout: Layout, X: Tensor) -> "SampledMean":
        if isinstance(mean, SampledMean):
            return mean
        if isinstance(mean, str) and mean in _USUAL:
            return _zero(X.shape[1], X.device) if mean == "zero" else cls(MeanBasis.of(_USUAL[mean], X), X.new_empty(0))
        function = resolve("mean", mean).resolved(layout)
        function.check(X)
        return cls(
            MeanBasis.of(function.bind(X.new_tensor(function.get_params())), X), given_params(function, X.device)
        )

    def at(self, params: Tensor, X: Tensor) -> MeanBasis:
        """The basis for one member of the batch. It is orthonormal on X, and differentiable in ``params``."""
        if not len(params):
            return self.start
        guess = X.new_zeros(len(X)) if self.guess is None else self.guess
        mean = mean_fit.moved(self.start, params.detach(), X := X.detach(), guess)
        if not (params.requires_grad and torch.is_grad_enabled()):
            return mean
        function = mean.function.bind(params)
        columns = function.evaluate(X)
        level = columns.mean(0) * mean.intercept
        Z = (columns - level) @ mean.directions
        # This factor is the identity, but its derivatives are those that keep the basis orthonormal.
        directions = mean.directions @ torch.linalg.inv(torch.linalg.cholesky(Z.mT @ Z / len(X))).mT
        return replace(mean, function=function, level=level, directions=directions).fitted(X, guess)


@functools.lru_cache
@torch.inference_mode(False)
def _zero(columns: int, device: torch.device) -> SampledMean:
    """The default, which is the same whatever the rows."""
    X = torch.zeros(1, columns, dtype=torch.float64, device=device)
    return SampledMean(MeanBasis.of(_USUAL["zero"], X), X.new_empty(0))
