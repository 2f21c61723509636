"""The solver protocol. docs/solvers.rst explains it.

A :class:`Solver` prepares a :class:`Plan` for one set of rows. The plan gives an :class:`Evaluation` at any
hyperparameters, and that gives a :class:`Gradient` or a :class:`Posterior`. Only abstract methods are required.

K is the kernel's matrix plus the noise, H is the mean function's basis, and r is y less the prior mean. P is the
precision of y once the mean's coefficients are integrated out, and α = Pr.
"""

import enum
import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data.streams import Stream
from gpframe.errors import FactorizationError, InputError, unknown
from gpframe.kernels.base import Kernel
from gpframe.means import MeanBasis, Regression
from gpframe.moments import Moments
from gpframe.solvers.contributions import WHOLE, Contribution
from gpframe.solvers.tuning import Calibration, Fit, Tuner

# Tuning starts from an exact fit of this many rows, which takes a fraction of a second.
_PILOT_ROWS = 750
#: A wide margin keeps the likelihood of noise-free data smooth, which inference methods need.
ROUNDING_MARGIN = 1000.0


class Uncertainty(enum.Enum):
    """What a prediction includes besides its mean."""

    NONE = enum.auto()
    VARIANCE = enum.auto()
    COVARIANCE = enum.auto()


class Need(enum.Enum):
    """Tells the solver what to cache. Gradients are always available, and curvature only if requested."""

    VALUE = enum.auto()
    GRADIENT = enum.auto()
    CURVATURE = enum.auto()


@dataclass(frozen=True)
class Gradient:
    """The gradient of the log marginal likelihood.

    Attributes:
        kernel: The gradient in the kernel's flat parameters, which are those of ``get_params``.
        noise: The gradient in each row's noise variance.
        U: The matrix :attr:`Factorization.U`, which gives the gradients in y and in the mean's basis.
        information: Optionally, a positive estimate of minus the Hessian. It is in the kernel's parameters and,
            last, in a variance that is added to every row. Without it the optimiser uses BFGS.
        rough: Whether this is only an estimate, from :meth:`Evaluation.rough_gradient`.
        X: Optionally, the gradient in the inputs, if they require one.
    """

    kernel: Tensor
    noise: Tensor
    U: Tensor
    information: Tensor | None = None
    rough: bool = False
    X: Tensor | None = None

    @property
    def y(self) -> Tensor:
        """The gradient in y, which is -α."""
        return -self.U[:, -1]

    @property
    def precision_diagonal(self) -> Tensor:
        """The diagonal of P, since the gradient in a row's noise is (α² - P)/2."""
        return self.U[:, -1] ** 2 - 2 * self.noise


@dataclass(frozen=True)
class Problem:
    """What stays the same while the hyperparameters change.

    Attributes:
        kernel: The kernel, with the best values known so far. :meth:`bound_kernel` makes it ready to evaluate.
        X: The rows, in float64, which raw inputs such as timestamps need.
        mean: The mean function.
        dtype: The precision that the user asked for in large matrices.
        seed: The seed for any random choice.
        stream: All the rows, if they are read in chunks. X is then a sample of them.
        latent: Whether the likelihood is not Gaussian. Each kernel is then evaluated with many y and noise vectors.
        rounding_margin: How many times float64's rounding error the exact solver keeps the noise above.
    """

    kernel: Kernel
    X: Tensor
    mean: MeanBasis
    dtype: torch.dtype = torch.float64
    seed: int = 0
    stream: Stream | None = None
    latent: bool = False
    rounding_margin: float = ROUNDING_MARGIN

    @classmethod
    def centred(cls, kernel: Kernel, X: Tensor, mean: MeanBasis) -> "Problem":
        if mean.intercept:
            # The constant makes up for a linear term's origin, which then changes nothing but the rounding.
            kernel = kernel.copy()
            kernel.recentre(kernel.select(mean.centre[None]))
        return cls(kernel, X, mean)

    @property
    def rows(self) -> int:
        """The number of rows, streamed ones included."""
        return self.stream.total if self.stream else len(self.X)

    def bound_kernel(self) -> Kernel:
        """The kernel at the best values known so far, from which to choose such things as a preconditioner."""
        return self.kernel.bind(self.X.new_tensor(self.kernel.get_params()))

    def require_memory(self, size: float, job: str, way_out: str) -> None:
        """Raise a TooLargeError that names the job and the way out, unless ``size`` bytes are free on X's device."""
        devices.require_memory(size, self.X.device, job, way_out)


@dataclass(frozen=True)
class Targets:
    """What was observed at the problem's rows, with noise that is known row by row and noise that is shared.

    ``scale`` is each row's factor on the shared noise. Streamed rows never have one.
    """

    y: Tensor
    known: Tensor
    noise_var: float = 0.0
    scale: Tensor | None = None

    @property
    def noise(self) -> Tensor:
        return self.known + (self.noise_var if self.scale is None else self.noise_var * self.scale)


class Evaluation(ABC):
    """The log marginal likelihood at one point. Most solvers subclass :class:`Factorization`, which derives it."""

    #: The log marginal likelihood, with the mean's coefficients integrated out.
    value: float
    #: The posterior of those coefficients.
    regression: Regression

    def __init__(self, plan: "Plan", kernel: Kernel, y: Tensor, noise: Tensor) -> None:
        self.plan, self.problem, self.kernel, self.y, self.noise = plan, plan.problem, kernel, y, noise

    @abstractmethod
    def gradient(self) -> Gradient:
        """The value's gradient. It is asked for at most once, and no posterior is asked for afterwards."""

    @abstractmethod
    def posterior(self) -> "Posterior":
        """The latent function given y."""

    def rough_gradient(self) -> Gradient:
        """A quicker estimate for the optimiser's first steps. Its zero must be within 0.1 nats of the optimum."""
        return self.gradient()

    def basis_gradient(self, gradient: Gradient) -> Tensor:
        """The value's gradient in H, with a row for each row of X."""
        by_columns = -gradient.U @ self.regression.transform.mT
        return by_columns[:, :-1] - by_columns[:, -1:] * self.problem.mean.coefficients


class Posterior(ABC):
    """The latent function given the data, at one setting of the hyperparameters. It never changes."""

    problem: Problem
    regression: Regression
    #: The most that was added to a row's noise to keep the factorisation stable.
    jitter: float = 0.0

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation, self.problem, self.regression = evaluation, evaluation.problem, evaluation.regression

    @abstractmethod
    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        """The moments of the latent function at X, or of one part of it. Only the whole is asked for a covariance."""

    def with_mean(self, X: Tensor, part: Contribution, kriged: Tensor, spread: Tensor | None = None) -> Moments:
        """Add the mean function and its uncertainty to a prediction that was made as if the mean were zero.

        Args:
            kriged: The covariances of X with the training rows, times :attr:`Factorization.U`.
            spread: The zero-mean prediction's variances or covariance, if either was asked for.
        """
        function = self.problem.mean
        basis = None if function.is_constant and part is WHOLE else part.basis(function, X)
        return self.regression.moments(basis, kriged, spread)

    def beside_noise(self) -> "Posterior":
        """What predicts new observations. Its variances are added to the noise's, so quicker, rougher ones may do."""
        return self

    def leave_one_out(self) -> Moments:
        """The latent function at each training row, given the others. By default it follows from the gradient."""
        old = self.evaluation
        gradient = old.plan.evaluate(old.kernel, old.y, old.noise, Need.GRADIENT).gradient()
        variance = 1 / gradient.precision_diagonal
        return Moments(old.y + gradient.y * variance, variance - old.noise)

    def rough_leave_one_out(self) -> Moments:
        """A quicker estimate of the same, which is good enough to weight the rows by."""
        return self.leave_one_out()

    def held_out(self, rows: Tensor) -> Moments:
        """The same at the training rows with these indices, for a solver that can spare itself the others."""
        found = self.leave_one_out()
        return Moments(found.mean[rows], found.variance[rows])

    def leave_sets_out(self, sets: Tensor) -> Moments:
        """Optional: the latent function at each training row, given only the rows outside its set.

        ``sets`` has the indices of one set in each of its rows, padded with -1, and holds each index once. A set is the
        outputs of one of the user's rows, or a value and its slopes.
        """
        raise NotImplementedError

    def sample_all(self, X: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        """Optional: joint draws of all T outputs at rows with the user's columns, shaped (count, T, len(X))."""
        raise NotImplementedError

    @classmethod
    def offers(cls, method: Callable[..., Any]) -> bool:
        """Whether it has its own version of this optional method of :class:`Posterior`."""
        return getattr(cls, method.__name__) is not method

    def log_marginal_likelihood(self) -> float:
        """The log marginal likelihood of all the rows."""
        return self.evaluation.value

    def nbytes(self) -> int:
        """About how much memory it holds. By default, that of its own and its evaluation's arrays."""
        held = [*vars(self).values(), *vars(self.evaluation).values()]
        return sum(array.nbytes for array in held if isinstance(array, Tensor | np.ndarray))

    def row_cost(self) -> int:
        """About how many numbers one query row needs, from which callers size their chunks."""
        return self.problem.X.shape[0]

    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: "Plan | None" = None
    ) -> "Posterior | None":
        """The posterior with the rows X added, or None to have it conditioned again on all the rows.

        ``problem`` and ``targets`` describe all the rows, the new ones included. ``plan`` is from
        :meth:`Plan.widened`, and is given where the old rows were streamed and are gone.
        """
        return None

    def state(self) -> dict[str, Tensor]:
        """What a model file should hold for :meth:`Plan.restore`, if conditioning again would be slow."""
        return {}


class Plan(ABC):
    """A solver that is ready for one problem."""

    #: Whether :meth:`Posterior.extended` needs the mean function's basis to stay as it is when rows are added.
    keeps_mean: ClassVar[bool] = False
    #: The solver's name, for errors.
    solver_name = "custom"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> Evaluation:
        """Evaluate the problem's kernel, bound to trial values. y and noise have one entry for each row."""

    def evaluate_stream(self, kernel: Kernel, sample: Targets) -> Evaluation:
        """The same for all of ``problem.stream``, whose rows' noise is their own plus ``sample.noise_var``."""
        raise self.refusal("read rows in chunks", "its plan has no evaluate_stream method")

    def at(self, params: Tensor, targets: Targets, need: Need = Need.VALUE) -> Evaluation:
        """How gpframe calls a plan: with flat parameters, and with any numerical failure as a FactorizationError."""
        kernel = self.problem.kernel.bind(params.detach() if params.requires_grad else params)
        try:
            if self.problem.stream:
                evaluation = self.evaluate_stream(kernel, targets)
            else:
                evaluation = self.evaluate(kernel, targets.y, targets.noise, need)
            finite = math.isfinite(evaluation.value)
        except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
            linalg.require_factor(True)
        if not finite:
            raise FactorizationError("The log marginal likelihood is not finite at these hyperparameters")
        return evaluation

    def refusal(self, job: str, reason: str) -> InputError:
        return InputError(f"The {self.solver_name} solver cannot {job}, because {reason}. Use another solver")

    def groups(self) -> Sequence[tuple["Plan", Tensor]]:
        """The plans on which a non-Gaussian likelihood's latent values are fitted, and the rows of each.

        Between them they hold each row once. The hyperparameters are learnt from the first.
        """
        return [(self, torch.arange(len(self.problem.X), device=self.problem.X.device))]

    def widened(self, problem: Problem, X: Tensor) -> "Plan":
        """For a solver that streams: the plan of a problem that has gained the rows X, far from its others."""
        return self

    def calibration(self, params: Tensor, targets: Targets, tuned_here: bool) -> Calibration | None:
        """A last correction of the learnt variances, from all the rows.

        It is asked for only if ``noise_var`` is learnt under its default prior, and is all of the noise.
        ``tuned_here`` says whether the hyperparameters were learnt from this very plan.
        """
        return None

    def clear_cache(self) -> None:  # noqa: B027
        """Drop what was kept to speed up further evaluations."""

    def state(self) -> dict[str, Tensor]:
        """What was chosen in preparing. It is saved, and given back to :meth:`Solver.prepare` to choose the same."""
        return {}

    def restore(self, params: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> Posterior:
        """A saved posterior, from its :meth:`Posterior.state`."""
        return self.at(params, targets).posterior()


class Solver(ABC):
    """A way to handle the n×n covariance. It compares equal to its name.

    Its options are its annotated class attributes or, if it has an ``__init__``, the arguments of that, each kept
    under its own name.
    """

    #: By default, the class's name in lower case.
    name: ClassVar[str]
    #: Whether its log marginal likelihood is "exact", a "lower bound" or an "approximation".
    quality: ClassVar[str] = "approximation"
    #: Whether its plan has :meth:`Plan.evaluate_stream`, for rows on disk or on other machines.
    streams: ClassVar[bool] = False
    #: Whether it uses a basis, which then serves longer length scales than it was prepared at but not shorter ones.
    low_rank: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, *values: Any, **options: Any) -> None:
        names = self._option_names()
        if len(values) > len(names):
            raise InputError(f"{type(self).__name__} has the options {names}, but got {len(values)} values")
        for name, value in [*zip(names, values, strict=False), *options.items()]:
            if name not in names:
                raise unknown(f"{type(self).__name__} option", name, names)
            setattr(self, name, value)

    @classmethod
    @functools.cache
    def _option_names(cls) -> list[str]:
        if cls.__init__ is not Solver.__init__:
            return list(inspect.signature(cls).parameters)
        declared: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            declared |= inspect.get_annotations(base)
        return [name for name, kind in declared.items() if "ClassVar" not in str(kind) and not hasattr(Solver, name)]

    def options(self) -> dict[str, Any]:
        """The arguments that build an equal solver. A model file stores them."""
        if missing := [name for name in self._option_names() if not hasattr(self, name)]:
            raise InputError(f"The {self.name} solver must keep its option {missing[0]!r} as self.{missing[0]}")
        return {name: getattr(self, name) for name in self._option_names()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.options().items())})"

    def __eq__(self, other: object) -> bool:
        return other == self.name if isinstance(other, str) else repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        """Do the work that all hyperparameters share. ``state`` is an earlier plan's :meth:`Plan.state`, or None."""

    def plan(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        """How gpframe calls :meth:`prepare`."""
        with torch.inference_mode(False):
            plan = self.prepare(problem, state)
        plan.solver_name = self.name
        return plan

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Before any fitting, raise an error that names the way out if this problem is out of reach."""

    def choose(self, problem: Problem, noise_var: float | None) -> "Solver":
        """The solver to use in its place. It is asked before the pilot fit, with no ``noise_var``, and again after."""
        return self

    def on_all_rows(self, problem: Problem) -> "Solver":
        """A solver whose evaluations count every row, if this one's count only a sample."""
        return self

    def dtype(self, problem: Problem, noise_var: float) -> torch.dtype:
        """The precision to work in, which is the problem's unless so little noise would be lost in it."""
        return problem.dtype

    def for_trials(self, problem: Problem) -> "Solver | None":
        """What makes the trial fits of a few rows, such as the pilot's, if the exact solver would be too slow."""
        return None

    def pilot_rows(self, problem: Problem) -> int:
        """On how many rows the exact solver searches for the highest mode, before :meth:`tune`."""
        return min(len(problem.X), _PILOT_ROWS)

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        """Carry the pilot's hyperparameters to this solver's. Inference runs on the solver and rows of the result.

        By default this solver climbs on subsets that double in size, so that all the rows need only a few steps.
        """
        return climb_doubling(tuner, self, tuner.problem.rows, start)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        """Try a pilot's hyperparameters on more rows, where it has two modes. The higher value is tuned from."""
        return tuner.evaluate(self, tuner.problem.rows, start)


def climb_doubling(tuner: Tuner, solver: Solver, rows: int, start: Fit) -> Fit:
    """Climb on this many rows, by way of half as many if that is at least twice the rows of ``start``."""
    rows = min(rows, len(tuner.problem.X))
    return tuner.climb(
        solver, rows, climb_doubling(tuner, solver, rows // 2, start) if rows >= 4 * start.rows else start
    )
