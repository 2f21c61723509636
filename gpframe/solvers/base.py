"""What every solver provides.

A :class:`Solver` is a choice of method. It prepares a :class:`Plan` for one kernel and one set of rows.
The plan gives an :class:`Evaluation` for any hyperparameters, and that gives either derivatives or a
:class:`Posterior`.
"""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.means import Mean


class Spread(enum.Enum):
    """How much of a prediction's uncertainty to work out."""

    NONE = enum.auto()
    VARIANCE = enum.auto()
    COVARIANCE = enum.auto()


@dataclass(frozen=True)
class Moments:
    """The latent function's mean, and its variance or covariance if one was asked for."""

    mean: Tensor
    spread: Tensor | None = None


@dataclass(frozen=True)
class Derivatives:
    """The log marginal likelihood's gradient in the kernel's logs and in each row's noise, y and X.

    ``information`` estimates minus the Hessian in the kernel's logs and, last, in a variance that is
    added to every row. A solver may leave it out.
    """

    kernel: Tensor
    noise: Tensor
    y: Tensor
    X: Tensor | None = None
    information: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """What stays the same while the hyperparameters change.

    The kernel is resolved, and holds the best values known so far. Kernels are always evaluated in
    float64, which raw inputs such as timestamps need. ``dtype`` is that of the large matrices.
    """

    kernel: Kernel
    X: Tensor
    mean: Mean
    dtype: torch.dtype = torch.float64


class Posterior(ABC):
    """The latent function given the data, at one setting of the hyperparameters. It never changes."""

    #: The most that was added to a row's noise to keep the factorisation stable.
    jitter: float = 0.0

    @abstractmethod
    def moments(self, X: Tensor, spread: Spread) -> Moments: ...

    @abstractmethod
    def row_cost(self) -> int:
        """About how many numbers one query row needs, from which callers size their chunks."""


class Evaluation(ABC):
    """The log marginal likelihood at one point. Taking the derivatives uses it up."""

    value: float

    @abstractmethod
    def derivatives(self, curvature: bool = False) -> Derivatives: ...

    @abstractmethod
    def posterior(self) -> Posterior: ...


class Plan(ABC):
    """A solver that is ready for one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def evaluate(self, logs: Tensor, y: Tensor, noise: Tensor) -> Evaluation:
        """Factorise for these kernel logs and per-row noise variances, or raise FactorizationError."""


@dataclass(frozen=True)
class Solver(ABC):
    """A way to handle the n×n covariance. It compares equal to its name."""

    name: ClassVar[str]
    #: Whether its log marginal likelihood is "exact", a "lower bound" or an "approximation".
    quality: ClassVar[str]

    def __eq__(self, other: object) -> bool:
        return other == self.name if isinstance(other, str) else repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def prepare(self, problem: Problem) -> Plan:
        """Get ready, or raise an error that says why this problem is out of reach."""
