"""Building blocks for hand-written Pyro models."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.integrator import register_exception_handler
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpframe import devices, linalg, means
from gpframe.data.dataset import Data
from gpframe.data.inputs import as_variances, as_vector
from gpframe.data.layout import Layout
from gpframe.errors import FactorizationError, InputError
from gpframe.fitting import checks
from gpframe.kernels.base import Kernel
from gpframe.means import MeanBasis
from gpframe.model import scales
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.parameters.priors import DEFAULT_WIDTHS, Prior, default_prior, read_priors
from gpframe.parameters.space import read_fixed
from gpframe.plugins.expressions import as_kernel, resolve
from gpframe.solvers import exact
from gpframe.solvers.base import Need, Problem, Targets

# Pyro's samplers then count a failed factorisation as a divergence, and go on.
register_exception_handler("gpframe", lambda error: isinstance(error, FactorizationError), False)


@dataclass(frozen=True)
class SampledKernel:
    """A kernel at sampled hyperparameters. Leading axes of ``logs`` are Pyro's batch axes."""

    kernel: Kernel
    logs: Tensor

    def __getitem__(self, name: str) -> Tensor:
        """A hyperparameter's value, by name."""
        return {slot.name: slot for slot in self.kernel.slots()}[name].value(self.logs)

    def compute(self, X1: Any, X2: Any = None) -> Tensor:
        """Covariance matrices, shaped (..., n, m) and differentiable in everything."""
        layout = self.kernel.input_layout
        A, B = (layout.read(X, "X", "the kernel").to(self.logs.device) for X in (X1, X1 if X2 is None else X2))
        flat = self.logs.reshape(self.logs.shape[:-1].numel(), -1)
        matrices = torch.stack([self.kernel.bind(logs).matrix(A, B) for logs in flat])
        return matrices.reshape(*self.logs.shape[:-1], len(A), len(B))


def sample_kernel(
    kernel: Kernel | str,
    X: Any,
    y: Any = None,
    *,
    priors: Mapping[str, Distribution] | None = None,
    fixed: Iterable[str] = (),
    prefix: str = "",
) -> SampledKernel:
    """Sample a kernel's hyperparameters inside a Pyro model, at the sites ``"log_" + prefix + name``.

    Args:
        X: The inputs. They give ARD vectors their length, and default priors their scale.
        y: The targets, which scale the default priors on variances. Without them those centre on 1.
        priors: As for :class:`GPRegressor`. Here they may depend on other sites, and be batched by a plate.
        fixed: Names of hyperparameters to keep as given.
    """
    layout, matrix = Layout.parse(X)
    kernel = as_kernel(kernel).resolved(layout)
    slots, given = kernel.slots(), np.array(kernel.get_params())
    chosen = read_priors(priors, slots, matrix.device, batched=True)
    fixed = read_fixed(fixed, slots, chosen)
    if defaults := [slot for slot in slots if slot.name not in chosen and slot.name not in fixed]:
        targets = matrix.new_ones(len(matrix)) if y is None else as_vector(y, "y", len(matrix)).to(matrix.device)
        if matrix.requires_grad or targets.requires_grad:
            raise InputError(
                "Default priors take their scale from X and y, so those must be data, not learnt. "
                f"Pass fixed stand-ins here, or give priors for {[slot.name for slot in defaults]}"
            )
        variance = scales.signal_variance(
            matrix, targets, MeanBasis.of(means.ConstantMean(), matrix).fitted(matrix, targets)
        )
        typical = scales.typical_logs(
            kernel, matrix, variance, {s.name: given[s.span] for s in slots if s.name in fixed}
        )
        for slot in defaults:
            chosen[slot.name] = default_prior(slot, typical[slot.span], DEFAULT_WIDTHS[slot.hyper.unit], matrix.device)
    return SampledKernel(kernel, _sample_logs(slots, chosen, matrix.new_tensor(given), prefix))


def _sample_logs(slots: Sequence[Slot], priors: Mapping[str, Prior], given: Tensor, prefix: str | None) -> Tensor:
    """``prefix`` is None for our own model, whose priors cannot depend on a plate."""
    pieces = [given[:0]]
    for slot in slots:
        value = given[slot.span]
        if prior := priors.get(slot.name):
            value = torch.as_tensor(pyro.sample(f"log_{prefix or ''}{slot.name}", prior)).to(given)
            if not slot.shape:
                value = value[..., None]
            elif prefix is not None and value.ndim > 1 and prior.base.batch_shape == slot.shape == value.shape[-2:-1]:
                raise InputError(
                    f"The prior on {slot.name!r} could be one for each entry or one for each member of the plate. "
                    "Say which, with .to_event(1) or with a last axis of size 1"
                )
        pieces.append(value)
    batch = np.broadcast_shapes(*(tuple(map(int, piece.shape[:-1])) for piece in pieces))
    return torch.cat([piece.expand(*batch, -1) for piece in pieces], -1)


class Marginal(dist.TorchDistribution):
    """The distribution of y at X with the latent function integrated out: N(loc, K + noise).

    Its log density has the exact solver's speed and true second derivatives, in the hyperparameters,
    the noise, ``loc``, y and X.

    Args:
        kernel: From :func:`sample_kernel`, or a plain kernel whose values are to stay as they are.
        noise_var: One variance for all rows. Its axes are batch axes.
        y_var: A further variance for each row, shaped (..., n).
        loc: Your own mean function's values, shaped (..., n) or (..., 1).
        mean: ``"constant"`` or ``"linear"`` also integrates out such a term, under a flat prior.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        kernel: SampledKernel | Kernel,
        X: Any,
        noise_var: Tensor | float,
        *,
        y_var: Any = 0.0,
        loc: Any = 0.0,
        mean: str | MeanBasis = "zero",
    ) -> None:
        if not isinstance(kernel, SampledKernel):
            layout, matrix = Layout.parse(X)
            kernel = as_kernel(kernel).resolved(layout)
            kernel = SampledKernel(kernel, matrix.new_tensor(kernel.get_params()))
        self.X = kernel.kernel.input_layout.read(X, "X", "the kernel").to(kernel.logs.device)
        self.kernel, self.logs, n = kernel.kernel, kernel.logs, len(self.X)
        self.kernel.check(self.X)
        self._drawable = isinstance(mean, MeanBasis) or mean == "zero"
        self._mean = mean if isinstance(mean, MeanBasis) else MeanBasis.of(resolve("mean", mean), self.X)
        if self.X.requires_grad and self._mean.directions.numel():
            raise InputError("mean='linear' needs a fixed X. Write the linear term yourself, and pass it as loc")
        if not isinstance(y_var, Tensor):
            y_var = as_variances(y_var, "y_var", n)
        noise, known, self.loc = (
            torch.as_tensor(t, dtype=torch.float64, device=self.X.device) for t in (noise_var, y_var, loc)
        )
        for name, tensor in {"y_var": known, "loc": self.loc}.items():
            if tensor.ndim and tensor.shape[-1] not in (1, n):
                raise InputError(f"{name} has shape {tuple(tensor.shape)}; its last axis must be X's {n} rows, or 1")
        self.noise = noise[..., None] + known
        if (self.noise < 0).any():
            raise InputError("noise_var and y_var must not be negative")
        batch = np.broadcast_shapes(*(tuple(map(int, t.shape[:-1])) for t in (self.logs, self.noise, self.loc)))
        if batch[-1:] == (n,) and n > 1 and noise.shape == (n,) and self.logs.ndim == 1:
            raise InputError("noise_var has a value for each row; pass such noise as y_var")
        super().__init__(torch.Size(batch), torch.Size([n]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Marginal":
        twin = object.__new__(Marginal)
        twin.__dict__.update(vars(self), _batch_shape=torch.Size(batch_shape))
        return twin

    def _each(self, job: Callable[[Tensor, Tensor, Tensor], Tensor], values: Tensor) -> Tensor:
        """Run ``job(logs, noise, values)`` on each member of the batch."""
        batch = np.broadcast_shapes(tuple(map(int, self.batch_shape)), tuple(map(int, values.shape[:-1])))
        n = len(self.X)
        tensors = self.logs.expand(*batch, -1), self.noise.expand(*batch, n), values.expand(*batch, n)
        results = torch.stack([job(*(t[index] for t in tensors)) for index in itertools.product(*map(range, batch))])
        return results.reshape(batch + results.shape[1:])

    def log_prob(self, value: Any) -> Tensor:
        if torch.jit.is_tracing():
            raise InputError("torch.jit cannot trace a GP's marginal likelihood. Use jit_compile=False and Trace_ELBO")
        value = torch.as_tensor(value).to(self.X)
        if value.shape[-1:] != self.event_shape:
            raise InputError(f"y has shape {tuple(value.shape)}, but its last axis must be X's {len(self.X)} rows")

        def density(logs: Tensor, noise: Tensor, y: Tensor) -> Tensor:
            problem = Problem.centred(self.kernel, self.X.detach(), self._mean.fitted(self.X, y))
            return _LogDensity.apply(logs, y, noise, self.X, problem)

        return self._each(density, value - self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if not self._drawable:
            raise InputError("A flat prior on the mean cannot be sampled. Use mean='zero', with your own loc")
        H = self._mean.basis(self.X)

        def draw(logs: Tensor, noise: Tensor, normal: Tensor) -> Tensor:
            problem = Problem.centred(self.kernel, self.X, self._mean)
            K = exact.noisy_covariance(problem, logs, noise) + self._mean.variance * H @ H.mT
            return linalg.cholesky(K) @ normal

        normal = self.X.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        return self.loc + H @ self._mean.coefficients + self._each(draw, normal)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logs: Tensor, y: Tensor, noise: Tensor, X: Tensor, problem: Problem) -> Tensor:
        ctx.save_for_backward(logs, y, noise, X)
        ctx.problem = problem
        plan = exact.Exact().prepare(replace(problem, X=X.detach().requires_grad_(X.requires_grad)))
        need = Need.GRADIENT if any(ctx.needs_input_grad) else Need.VALUE
        evaluation = plan.at(logs, Targets(y.detach(), noise.detach()), need)
        ctx.derivatives = functools.cache(evaluation.gradient)
        return y.new_tensor(evaluation.value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            # A second derivative is on its way. The closed form has no graph, and would pass for a constant.
            # Aliases keep an input that was computed from another from being counted twice.
            inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in ctx.saved_tensors]
            logs, y, noise, X = inputs
            value = exact.log_density(replace(ctx.problem, X=X), logs, y, noise)
            parts: Sequence[Any] = torch.autograd.grad(value, inputs, create_graph=True, allow_unused=True)
        else:
            found = ctx.derivatives()
            parts = found.kernel, found.y, found.noise, found.X
        return *(None if part is None else grad * part for part in parts), None


def pyro_model(
    kernel: Kernel | str,
    X: Any,
    y: Any,
    priors: Mapping[str, Distribution] | None = None,
    mean: str = "constant",
    *,
    y_var: Any = None,
    fixed: Iterable[str] = (),
    noise_var: float | None = None,
    device: str | torch.device = "cpu",
) -> Callable[[], Tensor]:
    """The model that :class:`GPRegressor` fits, as a plain Pyro model that is called with no arguments.

    Its latent sites are ``"log_"`` plus each free hyperparameter's name, and its observed site is ``"y"``.
    """
    data = Data.read(X, y, y_var, devices.as_device(device))
    options: dict[str, Any] = {"mean": mean, "priors": priors, "fixed": fixed, "noise_var": noise_var}
    built = checks.checked(lambda rows: Model.build(as_kernel(kernel), rows, exact.Exact(), **options), data)
    space, data = built.space, built.data
    chosen = {slot.name: space.prior(slot) for slot in space.free_slots}
    given = data.y.new_tensor(space.given)

    def model() -> Tensor:
        logs = _sample_logs(space.slots, chosen, given, None)
        sampled = SampledKernel(built.kernel, logs[..., :-1])
        marginal = Marginal(sampled, data.X, logs[..., -1].exp(), y_var=data.y_var, mean=built.mean)
        return pyro.sample("y", marginal, obs=data.y)

    return model
