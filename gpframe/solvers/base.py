"""What every solver provides.

A :class:`Solver` is a choice of method. It prepares a :class:`Plan` for one kernel and one set of rows.
The plan gives an :class:`Evaluation` for any hyperparameters, and that gives either derivatives or a
:class:`Posterior`.
"""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gpframe.data.streams import Stream
from gpframe.errors import FactorizationError
from gpframe.kernels.base import Kernel
from gpframe.means import MeanBasis
from gpframe.moments import Moments
from gpframe.solvers.parts import WHOLE, Part

_FEWEST_PROBES, _SIZE_PER_PROBE = 32, 12


class Spread(enum.Enum):
    """How much of a prediction's uncertainty to work out."""

    NONE = enum.auto()
    VARIANCE = enum.auto()
    COVARIANCE = enum.auto()


class Need(enum.Enum):
    """What an evaluation will be asked for, so that it can keep what that takes. Only curvature is binding."""

    VALUE = enum.auto()
    GRADIENT = enum.auto()
    CURVATURE = enum.auto()


@dataclass(frozen=True)
class Derivatives:
    """The log marginal likelihood's gradient in the kernel's logs and in each row's noise.

    ``information`` estimates minus the Hessian in the kernel's logs and, last, in a variance that is
    added to every row. Only the exact solver gives ``alpha``, a column that is minus the gradient in y, and that in X.
    """

    kernel: Tensor
    noise: Tensor
    information: Tensor | None = None
    rough: bool = False
    alpha: Tensor | None = None
    X: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """What stays the same while the hyperparameters change.

    The kernel is resolved, and holds the best values known so far. Kernels are always evaluated in
    float64, which raw inputs such as timestamps need. ``dtype`` is that of the large matrices. With a
    ``stream``, X is only a sample of the rows.
    """

    kernel: Kernel
    X: Tensor
    mean: MeanBasis
    dtype: torch.dtype = torch.float64
    seed: int = 0
    stream: Stream | None = None

    @classmethod
    def centred(cls, kernel: Kernel, X: Tensor, mean: MeanBasis) -> "Problem":
        if mean.intercept:
            # The constant makes up for a linear term's origin, which then changes nothing but the rounding.
            kernel = kernel.copy()
            kernel.recentre(kernel.select(mean.centre[None]))
        return cls(kernel, X, mean)

    @property
    def rows(self) -> int:
        return self.stream.total if self.stream else len(self.X)

    def bound_kernel(self) -> Kernel:
        return self.kernel.bind(self.X.new_tensor(self.kernel.get_params()))


@dataclass(frozen=True)
class Targets:
    """What was observed at the problem's rows, with noise that is known row by row and noise that is shared."""

    y: Tensor
    known: Tensor
    noise_var: float = 0.0

    @property
    def noise(self) -> Tensor:
        return self.known + self.noise_var


class Posterior(ABC):
    """The latent function given the data, at one setting of the hyperparameters. It never changes."""

    problem: Problem
    #: The most that was added to a row's noise to keep the factorisation stable.
    jitter: float = 0.0

    @abstractmethod
    def moments(self, X: Tensor, spread: Spread, part: Part = WHOLE) -> Moments: ...

    @abstractmethod
    def leave_one_out(self) -> Moments:
        """The latent function at each of the problem's rows, given all the others."""

    @abstractmethod
    def log_marginal_likelihood(self) -> float: ...

    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory it holds that no other posterior of the plan shares."""

    @abstractmethod
    def row_cost(self) -> int:
        """About how many numbers one query row needs, from which callers size their chunks."""

    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: "Plan | None" = None
    ) -> "Posterior | None":
        """The posterior with the rows X added, if that is quicker than starting again.

        ``problem`` and ``targets`` describe all the rows, the new ones included. ``plan`` is from
        :meth:`Plan.widened`, and is given where starting again is impossible.
        """
        return None

    def state(self) -> dict[str, Tensor]:
        """What :meth:`Plan.restore` needs, where conditioning again would be slow."""
        return {}


class Evaluation(ABC):
    """The log marginal likelihood at one point. Taking the derivatives uses it up."""

    value: float

    def _finish(self, value: Tensor | float) -> None:
        self.value = float(value)
        if not math.isfinite(self.value):
            raise FactorizationError("The log marginal likelihood is not finite at these hyperparameters")

    @abstractmethod
    def derivatives(self, rough: bool = False) -> Derivatives:
        """``rough`` allows an estimate of the gradient whose zero is within a tenth of a nat of the optimum."""

    @abstractmethod
    def posterior(self) -> Posterior: ...


class Linked(Evaluation):
    """An evaluation with the further operations that a non-Gaussian likelihood needs.

    P is the precision of y, with the mean function's coefficients integrated out.
    """

    @abstractmethod
    def solve(self, v: Tensor | None = None) -> Tensor:
        """Pv, or by default P times y less its prior mean."""

    @abstractmethod
    def variances(self) -> Tensor:
        """The latent function's posterior variance at each row. After this there is no posterior."""

    def leftover(self) -> Tensor | float:
        """The part of those variances that a basis cannot represent, and that no observation reduces."""
        return 0.0

    @abstractmethod
    def derivatives(self, rough: bool = False, shift: Tensor | None = None) -> Derivatives:
        """``shift`` adds shiftᵀ ∂K α to the kernel's gradient, where α = solve()."""


class Plan(ABC):
    """A solver that is ready for one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def evaluate(self, logs: Tensor, targets: Targets, need: Need) -> Evaluation:
        """Factorise at these kernel logs, or raise FactorizationError."""

    def groups(self) -> Sequence[tuple["Plan", Tensor]]:
        """Plans with :class:`Linked` evaluations, and the rows of each, on which latent values are fitted.

        Between them they hold each row once. The first is the one that hyperparameters are learnt from.
        """
        return [(self, torch.arange(len(self.problem.X), device=self.problem.X.device))]

    def widened(self, problem: Problem, X: Tensor) -> "Plan":
        """For a solver that streams: the plan of a problem that has gained the rows X, far from its others."""
        return self

    def held_out(self, logs: Tensor, targets: Targets) -> Moments | None:
        """Errors and variances in predicting some rows from the others, if the likelihood is a poor guide."""
        return None

    def crowding(self, logs: Tensor, targets: Targets) -> float:
        """The share of its random features that the data has pinned down. Near 1, they are too few for it."""
        return 0.0

    def tidy(self) -> None:  # noqa: B027
        """Drop what was kept to speed up further evaluations."""

    def state(self) -> dict[str, Tensor]:
        """What was chosen in preparing, so that a stored model does not depend on choosing alike again."""
        return {}

    def restore(self, logs: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> Posterior:
        return self.evaluate(logs, targets, Need.VALUE).posterior()


@dataclass(frozen=True)
class Stage:
    """One round of tuning: this solver, prepared at the latest hyperparameters, on this many rows."""

    solver: "Solver"
    rows: int


@dataclass(frozen=True)
class Solver(ABC):
    """A way to handle the n×n covariance. It compares equal to its name."""

    name: ClassVar[str]
    #: Whether its log marginal likelihood is "exact", a "lower bound" or an "approximation".
    quality: ClassVar[str]
    #: Whether it can read the rows in chunks, from disk or from other machines.
    streams: ClassVar[bool] = False

    def __eq__(self, other: object) -> bool:
        return other == self.name if isinstance(other, str) else repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Raise an error that names the way out, if this problem is out of reach."""

    def choose(self, problem: Problem, noise_var: float | None) -> "Solver":
        """The solver to use, given first estimates of the hyperparameters if there are any yet."""
        return self

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        """The precision to work in, which is the problem's unless so little noise would be lost in it."""
        return problem.dtype

    def stages(self, problem: Problem) -> list[Stage]:
        """How to tune, after a pilot fit. None at all means on the solver's own objective."""
        return []

    def headroom(self, tuned: "Solver") -> float:
        """The log of how many times more random features this has than the solver that it was tuned as."""
        return 0.0

    def rival_stages(self, problem: Problem) -> list[Stage]:
        """Another way to tune, whose result is used if this solver predicts held-out rows better with it."""
        return []

    @abstractmethod
    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan: ...


def rounding_floor(n: float, dtype: torch.dtype) -> float:
    """The share of the prior variance below which noise is lost in the rounding of n rows.

    float64 can afford a wide margin, which keeps the likelihood of noise-free data smooth.
    """
    return (1000 if dtype == torch.float64 else 4) * torch.finfo(dtype).eps * math.sqrt(n)


def random_signs(problem: Problem, size: int) -> Tensor | None:
    """Rows ε with Σ εᵀε ≈ I, the same at every step, or None where an inverse of this size would be as quick.

    With k of them and p parameters, the estimated gradient's zero is about p/2k nats off the optimum.
    """
    count = max(_FEWEST_PROBES, 4 * problem.kernel.num_params())
    if size < _SIZE_PER_PROBE * count:
        return None
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (count, size)) / math.sqrt(count)
    return torch.from_numpy(signs).to(problem.X.device, problem.dtype)
