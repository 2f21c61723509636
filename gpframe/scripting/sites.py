"""Sample hyperparameters as the sites of a Pyro model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution, Transform, biject_to, constraints, transform_to

from gpframe.data.inputs import as_vector
from gpframe.data.layout import Layout
from gpframe.errors import InputError, unknown
from gpframe.kernels.base import Kernel
from gpframe.means import ConstantMean, MeanBasis
from gpframe.model import scales
from gpframe.parameters.component import Component
from gpframe.parameters.naming import Slot
from gpframe.parameters.priors import DEFAULT_WIDTHS, Prior, default_prior, read_priors
from gpframe.parameters.space import read_fixed
from gpframe.parameters.tensors import joined
from gpframe.plugins.expressions import as_kernel


@dataclass(frozen=True)
class SampledKernel:
    """A kernel at sampled hyperparameters. ``logs`` is laid out as ``get_params``, after Pyro's batch axes."""

    kernel: Kernel
    logs: Tensor

    @classmethod
    def read(cls, kernel: "SampledKernel | Kernel | str", X: Any) -> tuple["SampledKernel", Tensor]:
        """Any kernel that a script may pass, and X as the numbers that it sees."""
        if isinstance(kernel, SampledKernel):
            layout = kernel.kernel.input_layout
            return kernel, layout.owning(layout.read(X, "X", "the kernel").to(kernel.logs.device))
        layout, matrix = Layout.parse((kernel := as_kernel(kernel)).read_sequences(X))
        kernel = kernel.resolved(layout)
        return cls(kernel, given_params(kernel, matrix.device)), matrix

    def __getitem__(self, name: str) -> Tensor:
        """A hyperparameter's value, by name."""
        if name not in (slots := {slot.name: slot for slot in self.kernel.slots()}):
            raise unknown("hyperparameter", name, slots)
        return slots[name].value(self.logs)

    def compute(self, X1: Any, X2: Any = None) -> Tensor:
        """Covariance matrices, shaped (..., n, m) and differentiable in everything."""
        A, B = (self.read(self, X)[1] for X in (X1, X1 if X2 is None else X2))
        flat = self.logs.reshape(self.logs.shape[:-1].numel(), -1)
        matrices = torch.stack([self.kernel.bind(logs).matrix(A, B) for logs in flat])
        return matrices.reshape(*self.logs.shape[:-1], len(A), len(B))


def given_params(component: Component, device: torch.device) -> Tensor:
    """A resolved component's flat vector, with the gradients and batch axes of the tensors that it was built from."""
    for node in component.walk():
        for name, given in node._tensors.items():
            if given.may_be_ard and given.value.shape[-1] == len(node.layout.columns) > 1:
                raise InputError(
                    f"{node.name()}'s {name} could hold a value for each column or for each member of the plate. "
                    "Say which, with ard=True or ard=False"
                )
    return component.flat_params(device)


def sample_kernel(
    kernel: Kernel | str,
    X: Any,
    y: Any = None,
    *,
    priors: Mapping[str, Distribution] | None = None,
    fixed: Iterable[str] = (),
    prefix: str = "",
) -> SampledKernel:
    """Sample a kernel's hyperparameters inside a Pyro model.

    A positive one's log is sampled at the site ``"log_" + prefix + name``. Any other is sampled as it is, at the site
    ``prefix + name``.

    Args:
        X: The inputs. They give ARD vectors their length, and default priors their scale.
        y: The targets, which scale the default priors on variances. Without them those centre on 1.
        priors: As for :class:`GPRegressor`. Here they may depend on other sites, and be batched by a plate.
        fixed: Names of hyperparameters to keep as given, whether as numbers or as tensors.
    """
    layout, matrix = Layout.parse((kernel := as_kernel(kernel)).read_sequences(X))
    kernel = scales.standardized(kernel.resolved(layout), matrix.detach())
    slots = kernel.slots()
    chosen = read_priors(priors, slots, matrix.device, batched=True)
    fixed = read_fixed(fixed, slots, chosen)
    if lost := [s.name for s in slots if s.hyper.name in s.owner._tensors and s.name not in fixed]:
        raise InputError(f"{lost} were given as tensors, but would be sampled again. List them in fixed to keep them")
    if defaults := [slot for slot in slots if slot.name not in chosen and slot.name not in fixed]:
        targets = matrix.new_ones(len(matrix)) if y is None else as_vector(y, "y", len(matrix)).to(matrix.device)
        if matrix.requires_grad or targets.requires_grad:
            raise InputError(
                "Default priors take their scale from X and y, so those must be data, not learnt. "
                f"Pass fixed stand-ins here, or give priors for {[slot.name for slot in defaults]}"
            )
        variance = scales.signal_variance(matrix, targets, MeanBasis.of(ConstantMean(), matrix).fitted(matrix, targets))
        given = np.array(kernel.get_params())
        typical = scales.typical_logs(
            kernel, matrix, variance, {s.name: given[s.span] for s in slots if s.name in fixed}
        )
        for slot in defaults:
            chosen[slot.name] = default_prior(slot, typical[slot.span], DEFAULT_WIDTHS[slot.hyper.unit], matrix.device)
    return SampledKernel(kernel, sample_params(slots, chosen, given_params(kernel, matrix.device), prefix))


def sample_params(slots: Sequence[Slot], priors: Mapping[str, Prior], given: Tensor, prefix: str | None) -> Tensor:
    """The flat vector, sampled where there is a prior. ``prefix`` is None if no prior can depend on a plate."""
    pieces = [given[..., :0]]
    for slot in slots:
        if (prior := priors.get(slot.name)) is None:
            pieces.append(given[..., slot.span])
            continue
        name = (prefix or "") + slot.name
        if slot.hyper.is_positive:
            value = torch.as_tensor(pyro.sample(f"log_{name}", prior)).to(given)
        else:
            value = slot.hyper.unconstrain(
                torch.as_tensor(pyro.sample(name, _InUserUnits(prior, given.device))).to(given)
            )
        batch = value.shape[: value.ndim - len(slot.shape)]
        if prefix is not None and slot.shape and prior.base.batch_shape == slot.shape == batch[-1:]:
            raise InputError(
                f"The prior on {slot.name!r} could be one for each entry or one for each member of the plate. "
                "Say which, with .to_event(1) or with a last axis of size 1"
            )
        pieces.append(value.reshape(*batch, slot.size))
    return joined(pieces)


class _InUserUnits(dist.TorchDistribution):
    """A prior as the distribution of the hyperparameter itself, and not of its unconstrained value."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, prior: Prior, device: torch.device) -> None:
        self.device = device
        self.prior, self.hyper, self.has_rsample = prior, prior.slot.hyper, prior.has_rsample
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support: Any = self.prior.base.support if self.prior.natural else self.hyper.constraint
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if support is constraints.real:
            support = _ScaledReal(self.hyper.centre, self.hyper.scale, self.device)
        return constraints.independent(support, len(self.event_shape)) if self.event_shape else support

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_InUserUnits":
        return _InUserUnits(self.prior.expand(batch_shape), self.device)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.hyper.constrain(self.prior.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.hyper.constrain(self.prior.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        free = self.hyper.unconstrain(value.double())
        jacobian = dist.util.sum_rightmost(self.hyper.log_jacobian(free), len(self.event_shape))
        return self.prior.log_prob(free) - jacobian


class _ScaledReal(constraints.Constraint):
    """The real line, which guides and samplers explore in steps of a scale from a centre.

    They start near 0 and move by about 1, which would never reach a location among timestamps.
    """

    def __init__(self, centre: Any, scale: Any, device: torch.device) -> None:
        self.centre, self.scale = (torch.tensor(n, dtype=torch.float64, device=device) for n in (centre, scale))

    def check(self, value: Tensor) -> Tensor:
        return constraints.real.check(value)


@biject_to.register(_ScaledReal)
@transform_to.register(_ScaledReal)
def _to_user_units(support: _ScaledReal) -> Transform:
    return AffineTransform(support.centre, support.scale)
