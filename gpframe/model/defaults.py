"""Read the user's priors and fixed values, and give every other hyperparameter a prior at the data's scale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpframe.data.dataset import Data
from gpframe.errors import FactorizationError, InputError
from gpframe.kernels.base import Kernel
from gpframe.likelihoods import distributions
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean, MeanBasis
from gpframe.model import exposure, mean_fit, scales, scans
from gpframe.parameters.component import Component
from gpframe.parameters.hyperparameters import Hyper
from gpframe.parameters.naming import Slot, joint_slots
from gpframe.parameters.priors import DEFAULT_WIDTHS, read_priors
from gpframe.parameters.space import Space, read_fixed
from gpframe.solvers.base import Problem

#: The default prior's median noise, as a share of y's variance.
TYPICAL_NOISE = 0.03
# Counting adds a variance of about 1/y to log y. A noise far below that has no effect, and so no gradient to climb out
# by. So a count's median noise is at least this share of it.
_COUNTING_SHARE = 0.25


@dataclass(frozen=True)
class Defaults:
    """The hyperparameters' space, the mean function where the fit starts, and the names that the user gave values."""

    space: Space
    mean: MeanBasis
    chosen: frozenset[str]


def read(
    kernel: Kernel,
    function: Mean,
    likelihood: Likelihood,
    data: Data,
    priors: Any,
    fixed: Any,
    noise_var: float | None,
    learn: bool,
) -> Defaults:
    X, guess, components = data.X, exposure.latent_guess(likelihood, data), (kernel, function, likelihood)
    slots = joint_slots(components)
    own = read_priors(priors, slots, X.device)
    fixed = read_fixed(fixed, slots, own) if learn else frozenset(slot.name for slot in slots)
    chosen = {slot.name for slot in slots if slot.hyper.name in slot.owner.given}
    given = np.concatenate([component.get_params() for component in components])
    held = {slot.name: given[slot.span] for slot in slots if slot.name in fixed}
    modes = {name: prior.mode_near() for name, prior in own.items()}
    # A component's own slots lack the prefix that a name takes when another component has it too.
    joint_name = {(slot.owner, slot.hyper.name): slot.name for slot in slots}

    def typical_logs(owner: Component, component: Component, variance: float, pinned: dict[str, Any]) -> np.ndarray:
        """For ``component``, which is ``owner`` or a copy of it."""
        names = {slot.name: joint_name[slot.owner, slot.hyper.name] for slot in owner.slots()}
        own_pinned = {name: pinned[joint] for name, joint in names.items() if joint in pinned}
        return scales.typical_logs(component, X, variance, own_pinned) if names else np.empty(0)

    def free_slots(component: Component) -> list[Slot]:
        return [slot for slot in component.slots() if joint_name[slot.owner, slot.hyper.name] not in fixed]

    if data.stream and free_slots(function):
        raise InputError(
            f"The {function.name()} mean's hyperparameters cannot be learnt from streamed rows. Name them in fixed, "
            "or pass the rows in memory"
        )
    intercept = all(node.settings.intercept for component in components for node in component.walk())
    spread = float(guess.var(correction=0))
    usual = typical_logs(function, function, spread or 1.0, modes | held)
    start = scans.of_mean(function, usual, free_slots(function), X, guess, intercept)
    try:
        mean = mean_fit.fit(function.bind(X.new_tensor(start)), X, guess, intercept, likelihood)
    except FactorizationError as error:
        raise InputError(f"{error}. Give it other values, or rescale X") from None
    variance = mean_fit.signal_variance(mean)
    noise = math.log(TYPICAL_NOISE * min(variance, spread or variance))
    if likelihood.log_link and likelihood.is_discrete(guess):
        noise = max(noise, math.log(_COUNTING_SHARE / (float(data.y.mean()) + 0.5)))
    if likelihood.has_noise:
        name = slots[-1].name
        if noise_var is not None or name not in chosen:
            given[-1] = _given_noise(noise_var, noise, name in fixed, learn, data, likelihood)
        chosen |= {name} if noise_var is not None else set()

    def at_scale(of_mean: np.ndarray, pinned: dict[str, np.ndarray]) -> np.ndarray:
        of_kernel = typical_logs(kernel, Problem.centred(kernel, X, mean).kernel, variance, pinned)
        logs = np.concatenate([of_kernel, of_mean, typical_logs(likelihood, likelihood, variance, pinned)])
        for slot in slots:
            if slot.hyper.unit == "noise" and slot.owner.kind == "likelihood" and slot.name not in pinned:
                logs[slot.span] = noise
        return logs

    typical = from_data = given
    if learn:  # The values in ``held`` are views of ``given``, so they include the noise that was just set.
        typical = at_scale(usual, modes | held)
        from_data = at_scale(start, held) if own or len(start) else typical.copy()
        if not likelihood.conjugate and (free := free_slots(likelihood)):
            span = slice(-likelihood.num_params(), None)
            seen = data.exposed(guess)
            from_data[span] = scans.of_likelihood(likelihood, from_data[span], free, data.y, seen, math.exp(noise))
        for slot in slots:
            # The user chose no centre for this prior, so it follows the scans.
            if slot.owner.kind != "kernel" and slot.hyper.unit is None and slot.name not in {*chosen, *own}:
                typical[slot.span] = from_data[slot.span]
    binary = not likelihood.conjugate and distributions.is_binary(likelihood.at(guess[:1]))
    widths = {slot.name: _widths(slot, binary) for slot in slots}
    return Defaults(Space(slots, given, typical, widths, own, fixed, X.device, from_data), mean, frozenset(chosen))


def _widths(slot: Slot, binary: bool) -> tuple[float, float]:
    usual = DEFAULT_WIDTHS[slot.hyper.unit]
    if binary and slot.hyper.per_column and slot.size > 2:
        # A label says too little to set many length scales apart, so they move mostly together.
        return max(2 / math.sqrt(slot.size), 0.35), usual
    return usual, 0.0


def _given_noise(
    noise_var: float | None, typical: float, fixed: bool, learn: bool, data: Data, likelihood: Likelihood
) -> float:
    if noise_var is None:
        if fixed and data.y_var.any():
            return -math.inf
        if fixed and learn:
            raise InputError("noise_var is fixed but has no value; pass noise_var=..., or y_var to fit")
        return typical
    if np.ndim(noise_var):
        raise InputError("noise_var must be one number; pass each row's own noise to fit as y_var")
    exact_zero = noise_var == 0 and fixed and likelihood.conjugate
    return -math.inf if exact_zero else math.log(Hyper().checked(noise_var, "noise_var"))
