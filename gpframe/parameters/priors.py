"""Priors on unconstrained hyperparameters: the defaults, and users' own."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from gpframe.errors import InputError, InputTypeError, unknown
from gpframe.parameters.hyperparameters import Hyper
from gpframe.parameters.naming import Slot

# A default prior is normal in the unconstrained value, with this standard deviation. They are wide: enough to keep a
# few rows from extreme answers, and soon outweighed by more. A location's counts in its column's standard deviations.
DEFAULT_WIDTHS = {"length": 1.5, "period": 3.0, "variance": 2.0, "noise": 2.5, "location": 1.0, None: 1.5}
# Where to look for the bulk of a user's prior: every log that a float64 hyperparameter could usefully have.
_SEARCH = np.linspace(-170, 170, 1361)


class Prior(dist.TorchDistribution):
    """The distribution of a hyperparameter's unconstrained value, with one event of the hyperparameter's shape.

    ``base`` describes that value or, if ``natural``, the hyperparameter itself, whose Jacobian is added here.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, natural: bool, slot: Slot, batch: Sequence[int] = ()) -> None:
        self.base, self.natural, self.slot = base, natural, slot
        self.has_rsample = base.has_rsample
        super().__init__(torch.Size(batch), torch.Size(slot.shape), validate_args=False)

    @property
    def limits(self) -> list[np.ndarray]:
        """The least and the greatest unconstrained value."""
        return [np.broadcast_to(end.numpy(force=True), self.shape()) for end in _limits(self.support)]

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        low, high = (end.to(_device(self.base)) for end in _limits(self.base.support))
        if self.natural:
            low, high = _unconstrained_ends(self.slot.hyper, low, high)
        support = {
            (False, False): constraints.real,
            (True, False): constraints.greater_than(low),
            (False, True): constraints.less_than(high),
            (True, True): constraints.interval(low, high),
        }[bool(low.isfinite().all()), bool(high.isfinite().all())]
        return constraints.independent(support, len(self.event_shape)) if self.event_shape else support

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.array(values), dtype=torch.float64, device=_device(self.base))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Prior":
        return Prior(self.base, self.natural, self.slot, batch_shape)

    def _draw(self, method: str, sample_shape: Sequence[int]) -> Tensor:
        shape = self.batch_shape + self.event_shape[: self._own_axes]
        draws = getattr(self.base.expand(shape), method)(torch.Size(sample_shape))
        if self.natural and self.slot.hyper.is_positive:
            draws = draws.clamp_min(torch.finfo(draws.dtype).tiny)
        return self.slot.hyper.unconstrain(draws) if self.natural else draws

    @property
    def _own_axes(self) -> int:
        """How many of the hyperparameter's axes the base takes for a batch."""
        return len(self.event_shape) - len(self.base.event_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draw("sample", sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draw("rsample", sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        value, hyper = value.double(), self.slot.hyper
        density = _total(self.base.log_prob(hyper.constrain(value) if self.natural else value), self._own_axes)
        return density + _total(hyper.log_jacobian(value), len(self.event_shape)) if self.natural else density

    def as_normal(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The unconstrained value's mean and standard deviation, if it is normal."""
        base = self.base.base_dist if isinstance(self.base, torch.distributions.Independent) else self.base
        hyper, normal = self.slot.hyper, cast(Any, base)
        if self.natural and not (hyper.is_positive or hyper.is_real):
            return None
        name = "LogNormal" if self.natural and hyper.is_positive else "Normal"
        if type(base) not in (getattr(dist, name), getattr(torch.distributions, name)):
            return None
        centre, scale = (hyper.centre, hyper.scale) if self.natural else (0.0, 1.0)
        return (normal.loc.numpy(force=True) - centre) / scale, normal.scale.numpy(force=True) / scale

    def mode_near(self) -> np.ndarray:
        """The mode, to within a small step, for a start. Each entry is searched with the others in place."""
        if normal := self.as_normal():
            return np.broadcast_to(normal[0], self.event_shape).ravel()
        lower, upper = self.limits
        inside = 1e-3 * np.minimum(upper - lower, 1)
        low, high = np.ravel(lower + inside), np.ravel(upper - inside)
        best = np.clip(np.zeros(low.shape), low, high)
        alike = self.base.batch_shape.numel() == 1 and not self.base.event_shape
        for entries in [slice(None)] if alike else [slice(i, i + 1) for i in range(len(best))]:
            for offsets in (_SEARCH, _SEARCH / 500):
                trials = np.tile(best, (len(offsets), 1))
                trials[:, entries] = np.clip(trials + offsets[:, None], low, high)[:, entries]
                found = self.log_prob(self._tensor(trials.reshape(-1, *self.event_shape)))
                # Of equally good points, as under a uniform prior, take the middle one.
                density = found.detach().nan_to_num(-math.inf).cpu().numpy()
                best = np.median(np.unique(trials[density >= density.max()], axis=0), axis=0)
        return best


def _total(terms: Tensor, axes: int) -> Tensor:
    return terms.flatten(-axes).sum(-1) if axes else terms


def default_prior(slot: Slot, centre: np.ndarray, width: float, device: torch.device) -> Prior:
    location = torch.tensor(centre, dtype=torch.float64, device=device).reshape(slot.shape)
    return Prior(dist.Normal(location, width, validate_args=False).to_event(), False, slot)


def read_priors(priors: Any, slots: Sequence[Slot], device: torch.device, batched: bool = False) -> dict[str, Prior]:
    """Users' priors, checked, by hyperparameter name. ``batched`` allows the leading axes of Pyro's plates."""
    if not isinstance(priors, Mapping | None):
        raise InputTypeError(f"priors must be a dict from names to distributions; got {priors!r:.80}")
    names = [slot.name for slot in slots]
    valid = {slot.name: slot for slot in slots} | {f"log_{slot.name}": slot for slot in slots if slot.hyper.is_positive}
    found: dict[str, Prior] = {}
    for key, prior in (priors or {}).items():
        if key not in valid:
            raise unknown("prior name", key, valid)
        slot, natural = valid[key], key in names
        if problem := "is given on both scales" if slot.name in found else _fault(prior, slot, natural, batched):
            raise InputError(f"The prior on {key!r} {problem}. Valid prior names: {', '.join(valid)}")
        found[slot.name] = Prior(_cast(prior, device), natural, slot, _split_shape(prior, slot)[0])
    return found


def _split_shape(prior: Distribution, slot: Slot) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A prior's batch axes, and the axis, if any, that runs over the hyperparameter's entries."""
    shape = tuple(prior.batch_shape + prior.event_shape)
    cut = max(len(shape) - max(len(slot.shape), len(prior.event_shape)), 0)
    return shape[:cut], shape[cut:]


def _fault(prior: Any, slot: Slot, natural: bool, batched: bool) -> str | None:
    if not isinstance(prior, Distribution):
        return f"must be a Pyro or torch distribution, such as Gamma(2.0, 1.0), not {prior!r:.60}"
    batch, entries = _split_shape(prior, slot)
    spread = not prior.event_shape and all(
        size in (1, own) for size, own in zip(entries[::-1], slot.shape[::-1], strict=False)
    )
    if (batch and not batched) or not (spread or entries in ((), slot.shape)):
        return f"has shape {batch + entries}, but must be scalar" + f" or have shape {slot.shape}" * bool(slot.shape)
    low, high = _limits(prior.support)
    if getattr(prior.support, "is_discrete", False) or low.isnan().any():
        return f"has support {prior.support}, but must be continuous on an interval"
    if natural and not slot.hyper.is_positive:
        # A prior that was built in float32 may end a hair outside its stated limits.
        ends = np.nan_to_num([slot.hyper.low, slot.hyper.high], posinf=0, neginf=0)
        slack = 1e-6 * np.abs(ends).max()
        if (low < slot.hyper.low - slack).any() or (high > slot.hyper.high + slack).any():
            return f"has support {prior.support}, but {slot.name} must be {slot.hyper.describe_range()}"
    elif natural and (low < 0).any():
        return (
            f"has support below zero, where {slot.name} cannot be. Use a positive distribution, such as "
            f"LogNormal or Gamma, or put the prior on 'log_{slot.name}'"
        )
    return None


def _unconstrained_ends(hyper: Hyper, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """An end that reaches the hyperparameter's own bound is no bound on its unconstrained value."""
    rising = hyper.is_real or hyper.low > -math.inf
    free = [hyper.unconstrain(end.clamp(hyper.low, hyper.high)) for end in (low, high)]
    sign = math.inf if rising else -math.inf
    low, high = torch.where(low > hyper.low, free[0], -sign), torch.where(high < hyper.high, free[1], sign)
    return (low, high) if rising else (high, low)


def _limits(support: Any) -> list[Tensor]:
    """The ends of an interval, or NaN for any other set."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    ends = [getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)]
    if not (support is constraints.real or hasattr(support, "lower_bound") or hasattr(support, "upper_bound")):
        ends = [math.nan, math.nan]
    return [end.double() if isinstance(end, Tensor) else torch.from_numpy(np.array(float(end))) for end in ends]


def _cast(thing: Any, device: torch.device) -> Any:
    """A copy in float64 on the device. ``Normal(0.0, 1.0)`` is float32, which would round the log joint."""
    if isinstance(thing, Tensor):
        return thing.to(device, torch.float64 if thing.is_floating_point() else thing.dtype)
    if type(thing) in (list, tuple):
        return type(thing)(_cast(item, device) for item in thing)
    if not isinstance(thing, Distribution | Transform):
        return thing
    twin = copy.copy(thing)
    twin.__dict__.update({key: _cast(value, device) for key, value in vars(twin).items()})
    if isinstance(twin, Distribution):
        twin._validate_args = False  # exp(log(limit)) may land a hair outside the support.
    return twin


def _device(base: Any) -> torch.device | None:
    parts = list(vars(base).values())
    tensors = (part.device for part in parts if isinstance(part, Tensor))
    nested = (_device(part) for part in parts if isinstance(part, Distribution))
    return next(tensors, None) or next(nested, None)
