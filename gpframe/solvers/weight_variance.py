"""The weights' share of a prediction's uncertainty: exact, or bounded from above."""

import functools

import torch
from torch import Tensor

from gpframe import linalg


class WeightVariance:
    """ΦA⁻¹Φᵀ or its diagonal, from A's factor."""

    def __init__(self, L: Tensor) -> None:
        self.L = L

    def __call__(self, Phi: Tensor, joint: bool = False) -> Tensor:
        return linalg.outer(torch.linalg.solve_triangular(self.L, Phi.mT, upper=False).mT, joint)


class CappedVariance(WeightVariance):
    """With an upper bound on A⁻¹: exact in ``rank`` directions, and one flat level in the others.

    The exact ones are taken from both ends of the spectrum, split so as to widen intervals least.
    """

    def __init__(self, L: Tensor, rank: int) -> None:
        super().__init__(L)
        self.rank = rank

    @functools.cached_property
    def _bound(self) -> tuple[Tensor, Tensor, Tensor]:
        with torch.inference_mode(False):
            values, axes = torch.linalg.eigh(self.L @ self.L.mT)
            middle, running = len(values) - self.rank, torch.cat([values.new_zeros(1), values.cumsum(0)])
            start = int(((running[middle:] - running[:-middle]) / values[: self.rank + 1]).argmin())
            ends = [*range(start), *range(start + middle, len(values))]
            return axes[:, ends], 1 / values[ends] - 1 / values[start], 1 / values[start]

    def __call__(self, Phi: Tensor, joint: bool = False) -> Tensor:
        axes, excess, level = self._bound
        along = Phi @ axes
        return level * linalg.outer(Phi, joint) + (along * excess @ along.mT if joint else along.square() @ excess)
