"""Which function a posterior is asked about: the whole, one centred summand, or the mean function."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.means import MeanBasis


@dataclass(frozen=True)
class Contribution:
    """The part of the latent function that a prediction is for. Usually it is the whole.

    With ``reference`` rows, it is one summand of the kernel less its average over those rows. If it has those but no
    ``summand``, it is the mean function plus all those averages. So the parts add up to the whole, and no shared
    constant widens their intervals.
    """

    summand: int | None = None
    reference: Tensor | None = None
    _known: dict = field(default_factory=dict, repr=False, compare=False)

    def combine(self, linear: Callable[[int | None, Tensor], Tensor], X: Tensor, key: object = None) -> Tensor:
        """Apply to this part something that is linear in the function.

        ``linear(summand, rows)`` gives one row for each of ``rows``. ``key`` lets its average be reused.
        """
        if self.reference is None:
            return linear(None, X)
        if key is None or key not in self._known:
            self._known[key] = linear(self.summand, self.reference).mean(0)
        average = self._known[key]
        return average.expand(len(X), -1) if self.summand is None else linear(self.summand, X) - average

    def cross(self, kernel: Kernel, X: Tensor, others: Tensor, key: object = None) -> Tensor:
        """The prior covariance of this part at X with the whole function at ``others``."""
        if self.whole:
            return kernel.matrix(X, others)
        return self.combine(lambda summand, rows: pick(kernel, summand).matrix(rows, others), X, key)

    def variance(self, kernel: Kernel, X: Tensor) -> Tensor:
        """The prior variances of this part at X."""
        if self.reference is None:
            return kernel.diag(X)
        own = pick(kernel, self.summand)
        if (key := (kernel, "variance of the average")) not in self._known:
            self._known[key] = own.matrix(self.reference, self.reference).mean()
        if self.summand is None:
            return self._known[key].expand(len(X))
        return own.diag(X) - 2 * own.matrix(X, self.reference).mean(1) + self._known[key]

    @property
    def whole(self) -> bool:
        """Whether this is the whole latent function."""
        return self.reference is None

    def basis(self, mean: MeanBasis, X: Tensor) -> Tensor:
        return mean.basis(X) if self.summand is None else torch.zeros_like(mean.basis(X))


WHOLE = Contribution()


def pick(kernel: Kernel, summand: int | None) -> Kernel:
    return kernel if summand is None else kernel.summands()[summand]
