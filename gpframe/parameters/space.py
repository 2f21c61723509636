"""A model's hyperparameters: their names, which are free, and the prior on those."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpframe.errors import InputError, InputTypeError, unknown
from gpframe.parameters.matrices import ALWAYS_DENSE, LowRank, Matrix, dense, log_normalizer
from gpframe.parameters.naming import Slot
from gpframe.parameters.priors import Prior, default_prior

# The optimiser stays within this many logs of the typical value: 12 orders of magnitude either way.
_REACH = 12 * math.log(10)


def read_fixed(fixed: Any, slots: Sequence[Slot], priors: Mapping[str, Prior]) -> frozenset[str]:
    if not isinstance(fixed, Iterable | None):
        raise InputTypeError(f"fixed must list hyperparameter names; got {fixed!r:.80}")
    names = [fixed] if isinstance(fixed, str) else list(() if fixed is None else fixed)
    valid = [slot.name for slot in slots]
    for name in names:
        if name not in valid:
            raise unknown("name in fixed", name, valid)
        if name in priors:
            raise InputError(f"{name!r} is both fixed and given a prior; drop one of the two")
    return frozenset(names)


class Space:
    """The vector of all the hyperparameters' unconstrained values, and within it the free ones, called x.

    Most hyperparameters are positive, so the code calls these values logs.

    Args:
        given: Every log as the user gave it or left it.
        typical: Every log at the centre of its prior.
        widths: The default prior's standard deviations by name: each entry's own, and that of a shift they share.
        priors: The user's own priors, which replace the defaults.
        from_data: Every log at the data's own scale, if the user's priors make that differ from ``typical``.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        given: np.ndarray,
        typical: np.ndarray,
        widths: Mapping[str, tuple[float, float]],
        priors: Mapping[str, Prior],
        fixed: frozenset[str],
        device: torch.device,
        from_data: np.ndarray | None = None,
    ) -> None:
        self.slots, self.given, self.typical, self.fixed = list(slots), given, typical, fixed
        self.widths, self.own_priors, self.device = widths, dict(priors), device
        self.from_data = typical if from_data is None else from_data
        self.free_slots = [slot for slot in slots if slot.name not in fixed]
        self.free = np.array([i for slot in self.free_slots for i in range(slot.start, slot.span.stop)], int)
        precision, lower, upper = (
            np.zeros(len(given)),
            np.full(len(given), -np.inf),
            np.full(len(given), np.inf),
        )
        for slot in self.free_slots:
            if (prior := priors.get(slot.name)) is None:
                precision[slot.span] = widths[slot.name][0] ** -2
            elif normal := prior.as_normal():
                precision[slot.span] = np.broadcast_to(normal[1], slot.shape).ravel() ** -2.0
            else:
                lower[slot.span], upper[slot.span] = map(np.ravel, prior.limits)
        # Normal priors, centred on the typical values, have a closed form. The others go through torch.
        self._general = [slot for slot in self.free_slots if not precision[slot.start]]
        #: The prior's support.
        self.lower, self.upper = lower[self.free], upper[self.free]
        self.centre, self._normal = typical[self.free], LowRank.of(precision[self.free])
        for slot in self.free_slots:
            own, shared = (width**2 for width in widths[slot.name])
            if shared and slot.name not in priors:
                shift = (slot.start <= self.free) & (self.free < slot.span.stop)
                self._normal = self._normal.plus(1.0 * shift[None], -shared / own / (own + slot.size * shared))
        self._quickest: Matrix = self._normal if len(self.free) > ALWAYS_DENSE else self.precision
        closed = self._normal.base > 0
        parts = self._normal.base, self._normal.left, self._normal.right
        self._constant = log_normalizer(LowRank(*(part[..., closed] for part in parts)))

    @functools.cached_property
    def precision(self) -> np.ndarray:
        """Of the normal priors, with zeros for the others."""
        return dense(self._normal)

    def changed(self, **changes: Any) -> "Space":
        """A copy with some of the constructor's arguments replaced."""
        kept = {name: getattr(self, name) for name in ("given", "typical", "from_data", "widths", "fixed", "device")}
        return Space(self.slots, priors=self.own_priors, **kept | changes)

    def holding(self, logs: Mapping[str, Any]) -> "Space":
        """A copy with these hyperparameters fixed at these unconstrained values."""
        given = self.given.copy()
        for slot in (slot for slot in self.slots if slot.name in logs):
            given[slot.span] = logs[slot.name]
        return self.changed(given=given, fixed=self.fixed | logs.keys())

    def split(self, logs: np.ndarray) -> dict[str, np.ndarray]:
        """All the logs, by name."""
        return {slot.name: logs[slot.span] for slot in self.slots}

    def free_units(self) -> list[str]:
        """The unit of each free value."""
        return [str(slot.hyper.unit) for slot in self.free_slots for _ in range(slot.size)]

    def full(self, x: np.ndarray) -> np.ndarray:
        """All the logs, from the free ones. Leading axes are kept."""
        if len(self.free) == len(self.given):
            return x.copy()
        logs = np.broadcast_to(self.given, x.shape[:-1] + self.given.shape).copy()
        logs[..., self.free] = x
        return logs

    def named(self, logs: np.ndarray) -> dict[str, Any]:
        """Values in the user's units, by name."""
        found = {slot.name: slot.value(logs) for slot in self.slots}
        if logs.ndim > 1:
            return found
        for slot in (slot for slot in self.slots if slot.name in self.fixed):
            # exp(log(0.1)) is not quite 0.1. A fixed value is reported as it was typed.
            typed = np.array([float(f"{value:.13g}") for value in np.ravel(found[slot.name])]).reshape(slot.shape)
            with np.errstate(divide="ignore"):
                found[slot.name] = np.where(slot.hyper.unconstrain(typed) == slot.take(logs), typed, found[slot.name])
        return {slot.name: found[slot.name] if slot.shape else float(found[slot.name]) for slot in self.slots}

    def natural(self, x: np.ndarray) -> np.ndarray:
        """The free values in the user's units. Leading axes are kept."""
        logs = self.full(x)
        return np.concatenate([x[..., :0], *(s.value(logs).reshape(*x.shape[:-1], -1) for s in self.free_slots)], -1)

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds for an optimiser: just inside the support, and not absurdly far from the typical values."""
        inside = 1e-6 * np.minimum(1e5 * (self.upper - self.lower), 1)
        # A prior that was built in float32 ends up to 1e-7 short of its stated limits.
        low, high = self.lower + inside, self.upper - inside
        return np.maximum(low, self.centre - _REACH), np.minimum(high, self.centre + _REACH)

    def prior(self, slot: Slot) -> Prior:
        own = self.own_priors.get(slot.name)
        return own or default_prior(slot, self.typical[slot.span], self.widths[slot.name][0], self.device)

    def log_prior(self, x: np.ndarray) -> float:
        value = self._constant - 0.5 * (x - self.centre) @ self._quickest @ (x - self.centre)
        if not self._general:
            return value
        inside = (self.lower <= x).all() and (x <= self.upper).all()
        return value + float(self._own(torch.tensor(self.full(x), device=self.device))) if inside else -math.inf

    def prior_gradient(self, x: np.ndarray) -> np.ndarray:
        gradient = self._quickest @ (self.centre - x)
        if self._general:
            logs = torch.tensor(self.full(x), device=self.device, requires_grad=True)
            if (density := self._own(logs)).requires_grad:
                gradient += torch.autograd.grad(density, logs)[0].cpu().numpy()[self.free]
        return gradient

    def prior_precision(self, x: np.ndarray) -> np.ndarray:
        """A positive estimate of minus the log prior's Hessian."""
        return self.precision + np.diag(self._bend(x)) if self._general else self.precision

    def low_rank_precision(self, x: np.ndarray) -> LowRank:
        """The same, without the dense matrix."""
        return replace(self._normal, base=self._normal.base + self._bend(x)) if self._general else self._normal

    def _bend(self, x: np.ndarray) -> np.ndarray:
        """The curvature of the priors that are not normal, by differences."""
        step = np.where(x + 1e-5 < self.upper, 1e-5, -1e-5)
        step[self._normal.base > 0] = 0
        bend = np.divide(self.prior_gradient(x) - self.prior_gradient(x + step), step, out=0 * x, where=step != 0)
        return np.fmax(bend, 0.01) * (step != 0)

    def _own(self, logs: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.own_priors[slot.name].log_prob(slot.take(logs)) for slot in self._general]).sum()
