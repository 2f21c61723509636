"""The model of one output alone that a model of coupled outputs implies."""

import functools
import math
import operator
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.data.dataset import Data
from gpframe.kernels.base import Kernel
from gpframe.kernels.coupled import terms_of
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model import exposure, mean_fit, scales
from gpframe.model.joint import C, Model
from gpframe.parameters.naming import joint_slots
from gpframe.parameters.priors import DEFAULT_WIDTHS
from gpframe.parameters.space import Space
from gpframe.solvers.exact import Exact
from gpframe.solvers.kronecker import Kronecker


@dataclass(frozen=True)
class OneOutput:
    """Its kernel is the sum of the terms' shapes, with the output's own variances and in the output's own units.

    Attributes:
        scale: What the output was divided by in the joint model.
        all_noise: Whether ``noise_var`` includes the noise that the outputs share.
    """

    joint: Model
    place: int
    scale: float
    all_noise: bool
    model: Model

    @classmethod
    def of(
        cls, joint: Model, place: int, scale: float, data: Data, likelihood: Likelihood | None, all_noise: bool
    ) -> "OneOutput":
        """``likelihood`` is the output's own, if it has a transform."""
        shapes = [_on_all(term.shape, data) for term in terms_of(joint.kernel) if not term.is_noise]
        kernel: Kernel = functools.reduce(operator.add, shapes).resolved(data.layout)
        function = _on_all(joint.mean_function.parts[0], data).resolved(data.layout)
        likelihood = (
            (likelihood or Gaussian()).resolved(data.layout) if joint.likelihood.conjugate else joint.likelihood
        )
        slots, outer = joint_slots([kernel, function, likelihood]), joint.space
        names, moved = {slot.name for slot in slots}, cls(joint, place, scale, all_noise, joint)
        space = Space(
            slots,
            moved.logs(outer.given),
            moved.logs(outer.typical),
            {slot.name: outer.widths.get(slot.name, (DEFAULT_WIDTHS[slot.hyper.unit], 0.0)) for slot in slots},
            {name: prior for name, prior in outer.own_priors.items() if name in names},
            (outer.fixed & names) - ({"noise_var"} if terms_of(joint.kernel)[-1].is_noise else set()),
            outer.device,
        )
        bound = function.bind(joint.mean.function.bound_params())
        mean = mean_fit.fit(bound, data.X, exposure.latent_guess(likelihood, data), joint.mean.intercept, likelihood)
        solver = Exact() if isinstance(joint.solver, Kronecker) else joint.solver
        parts = {"kernel": kernel, "mean_function": function, "likelihood": likelihood, "mean": mean, "data": data}
        anchor = space.typical[: kernel.num_params()]
        model = replace(joint, **parts, space=space, solver=solver, anchor=anchor, state=None)  # type: ignore[arg-type]
        return replace(moved, model=model)

    def free(self, x: np.ndarray) -> np.ndarray:
        """Its free values, from the joint model's. Leading axes are kept."""
        return self.logs(self.joint.space.full(x))[..., self.model.space.free]

    def noise_in_function(self, x: np.ndarray) -> float:
        """The part of its ``noise_var`` that the joint model counts as a term of the kernel."""
        last = terms_of(self.joint.kernel)[-1]
        shared = self._variance(last.coupling, self.joint.space.full(x)) if last.is_noise and self.all_noise else 0.0
        return float(shared) * self.scale**2

    def logs(self, logs: np.ndarray) -> np.ndarray:
        """All its values, from all the joint model's."""
        joint, units = self.joint, 2 * math.log(self.scale)
        logs, kept, shared = logs.copy(), list[int](), np.full(logs.shape[:-1], -math.inf)
        for term in terms_of(joint.kernel):
            variance = np.log(self._variance(term.coupling, logs)) + units
            if term.is_noise:
                shared = variance if self.all_noise else shared
                continue
            nodes = set(term.shape.walk())
            slots = [slot for slot in joint.space.slots if slot.owner in nodes]
            logs[..., scales.amplitude_entries(term.shape, slots) or []] += variance[..., None]
            kept += [entry for slot in slots for entry in range(slot.start, slot.span.stop)]
        own = logs[..., joint.likelihood_span]
        if joint.likelihood.conjugate:
            own = np.logaddexp(own[..., self.place] + own[..., -1] + units, shared)[..., None]
        elif joint.likelihood.has_noise:
            own[..., -1] += units
        return np.concatenate([logs[..., kept], logs[..., joint.mean_span], own], -1)

    def _variance(self, coupling: Kernel, logs: np.ndarray) -> np.ndarray:
        """The output's entry on the diagonal of a coupling."""
        variance, loading = (slot.value(logs) for slot in self.joint.space.slots if slot.owner is coupling)
        rows, columns = torch.tril_indices(coupling.settings.count, coupling.settings.leaders, -1).numpy()
        own = rows == self.place
        return variance[..., self.place] + (loading[..., own] ** 2 * variance[..., columns[own]]).sum(-1)


def _on_all(component: C, data: Data) -> C:
    """A copy that is to be resolved for the user's columns alone."""
    twin = component.copy()
    if twin.columns == tuple(range(len(data.layout.columns))):
        twin.columns = twin._selected = None
    return twin
