"""One Gaussian process of a Pyro model, and its log density as a function that autograd can follow."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.ops.integrator import register_exception_handler
from torch import Tensor

from gpframe import devices, linalg
from gpframe.errors import FactorizationError, InputError
from gpframe.kernels.base import Kernel
from gpframe.model import scales
from gpframe.parameters.tensors import HyperOverflowError, batch_shape
from gpframe.scripting import anchors
from gpframe.scripting.means import SampledMean
from gpframe.solvers import exact
from gpframe.solvers.base import Need, Posterior, Problem, Solver, Targets

# Autograd holds at least four float64 matrices for one factorisation.
_DENSE_BYTES = 32.0


def _is_divergence(error: BaseException) -> bool:
    """Pyro's trace wraps a site's error in a ValueError of its own, so the cause counts too."""
    return any(isinstance(own, FactorizationError | HyperOverflowError) for own in (error, error.__cause__))


# Pyro's samplers then reject the step, and go on.
register_exception_handler("gpframe", _is_divergence, False)


@dataclass(frozen=True)
class Process:
    """What all the members of a batch share.

    Each has its own noise and y, and its own ``params``, which are the kernel's flat vector and then the mean's.
    """

    kernel: Kernel
    X: Tensor
    mean: SampledMean
    solver: Solver
    #: What an approximate solver has chosen. An exact one's value is the same whatever it chooses.
    choice: anchors.Choice | None

    @classmethod
    def of(cls, kernel: Kernel, X: Tensor, mean: SampledMean, solver: Solver, anchor: Kernel | None) -> "Process":
        if solver.quality != "exact":
            problem = Problem.centred(kernel, X.detach(), mean.start)
            solver = solver.choose(problem, None)
        if solver.quality == "exact":
            return cls(kernel, X, mean, solver, None)
        choice = anchors.choice_for(solver, problem, anchor)
        return cls(kernel, X, mean, choice.solver, choice)

    @property
    def is_exact(self) -> bool:
        return self.solver.quality == "exact"

    def refusal(self, what: str) -> InputError:
        return InputError(f"The {self.solver.name} solver cannot give {what}. Use solver='exact'")

    def split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel's flat vector and the mean's."""
        if not (count := self.mean.params.shape[-1]):
            return params, self.mean.params.flatten()
        return params[:-count], params[-count:]

    def problem(self, params: Tensor, y: Tensor | None = None) -> tuple[Problem, Tensor]:
        """One member's problem, and the kernel's flat vector.

        With y, a flat prior on the mean is moved to the least-squares fit, which saves digits.
        """
        of_kernel, of_mean = self.split(params)
        mean = self.mean.at(of_mean, self.X)
        mean = mean.fitted(self.X, y) if y is not None and mean.flat and mean.size else mean
        if y is not None and mean.flat and not self.is_exact:
            # A low-rank solver measures its rounding against this variance.
            mean = replace(mean, variance=scales.signal_variance(self.X.detach(), y.detach(), mean))
        return Problem.centred(self.kernel, self.X, mean), of_kernel

    def dense_problem(self, params: Tensor, y: Tensor | None = None) -> tuple[Problem, Tensor]:
        """The same, for formulas that hold the whole covariance matrix."""
        job = f"The full covariance of {len(self.X):,} rows"
        way_out = "Prior draws, latent values and second derivatives need it under any solver, so use fewer rows"
        devices.require_memory(_DENSE_BYTES * len(self.X) ** 2, self.X.device, job, way_out)
        return self.problem(params, y)

    def log_density(self, params: Tensor, noise: Tensor, y: Tensor) -> Tensor:
        return _LogDensity.apply(params, noise, y, self.X, self)

    def posterior(self, params: Tensor, noise: Tensor, y: Tensor) -> Posterior:
        """The function given y, without a graph. A prediction's own neighbours are chosen at these values."""
        problem, params = self.problem(params.detach(), y)
        problem = replace(problem, X=self.X.detach())
        plan = self.choice.plan(problem, params) if self.choice else self.solver.plan(problem)
        return plan.at(params, Targets(y.detach(), noise.detach())).posterior()


def each_member(job: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Run a job on each member of a batch of vectors, and stack the results."""
    if not (batch := batch_shape(*tensors)):
        return job(*tensors)
    members = [tensor.expand(*batch, -1) for tensor in tensors]
    results = torch.stack([job(*(t[index] for t in members)) for index in itertools.product(*map(range, batch))])
    return results.reshape(batch + results.shape[1:])


class _LogDensity(torch.autograd.Function):
    """The solver's value, with the solver's own gradient."""

    @staticmethod
    def forward(ctx: Any, params: Tensor, noise: Tensor, y: Tensor, X: Tensor, process: Process) -> Tensor:
        ctx.save_for_backward(params, noise, y, X)
        ctx.process = process
        problem, of_kernel = process.problem(params, y)
        if X.requires_grad:
            problem = replace(problem, X=X.detach().requires_grad_(process.is_exact))
        plan = process.choice.plan(problem) if process.choice else process.solver.plan(problem)
        need = Need.GRADIENT if any(ctx.needs_input_grad) else Need.VALUE
        evaluation = plan.at(of_kernel, Targets(y.detach(), noise.detach()), need)
        ctx.evaluation, ctx.gradient = evaluation, None
        # The variance also sets the height of the flat prior, which must not follow y.
        height = 0.5 * problem.mean.size * math.log(problem.mean.variance / process.mean.start.variance)
        return y.new_full((), evaluation.value + height)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        process = ctx.process
        if torch.is_grad_enabled():
            # A second derivative is on its way. The solver's gradient has no graph, and would pass for a constant.
            if not process.is_exact:
                raise process.refusal("second derivatives, which AutoLaplaceApproximation needs")
            # Aliases keep an input that was computed from another from being counted twice.
            inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in ctx.saved_tensors]
            params, noise, y, X = inputs
            problem, of_kernel = process.dense_problem(params, y)
            value = exact.log_density(replace(problem, X=X), of_kernel, y, noise)
            parts: Sequence[Any] = torch.autograd.grad(value, inputs, create_graph=True, allow_unused=True)
        else:
            found = ctx.gradient = ctx.gradient or ctx.evaluation.gradient()
            if found.X is None and ctx.needs_input_grad[3]:
                raise process.refusal("the gradient in X, which is needed because X has requires_grad=True")
            by_params = found.kernel
            if len(of_mean := process.split(ctx.saved_tensors[0])[1]):
                with torch.enable_grad():
                    H = process.mean.at(of_mean := of_mean.detach().requires_grad_(), process.X).basis(process.X)
                by_params = torch.cat([by_params, *linalg.pullback(H, ctx.evaluation.basis_gradient(found), [of_mean])])
            parts = by_params, found.noise, found.y if ctx.needs_input_grad[2] else None, found.X
        return *(None if part is None else grad * part for part in parts), None
