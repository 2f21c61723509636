"""A kernel by xGPR's name and settings, with its values in xGPR's form: log[λ, σ₁, …]."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch

from gpframe.data.inputs import to_host
from gpframe.data.layout import Layout
from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import Scale
from gpframe.model.scales import amplitude_entries
from gpframe.parameters.naming import Slot
from gpframe.plugins.expressions import get_kernel
from gpframe.plugins.registry import name_of, registry

# xGPR's users pass these whatever the kernel, and a kernel that has no use for one ignores it.
_SHARED_SETTINGS = {"matern_nu", "averaging", "conv_width", "init_rffs", "split_points"}
# The square of a larger log's exponential would overflow.
_LARGEST_LOG = 150
# The ranges of λ and of σ that xGPR searches for most of its kernels.
_USUAL_RATIOS, _USUAL_SIGMAS = (1e-3, 10.0), (1e-6, 100.0)
# The width of the prior on the log of an amplitude that two terms share. It is wide, since it suits only one of them.
_TIED_WIDTH = 4.0


def named_kernel(choice: str, settings: Mapping[str, Any] | None) -> Kernel:
    words = re.findall(r"\w+", str(choice).lower())
    named = [entry.cls for entry in registry.entries("kernel") if name_of(entry.cls).lower() in words]
    if not named and str(choice).startswith(("Conv1d", "Graph")) and "Conv1dRBF" not in registry.names("kernel"):
        raise InputError(f"The kernel {choice!r:.80} needs the gpframe-sequences plugin, which is not installed")
    if isinstance(settings, Mapping):
        unused = _SHARED_SETTINGS.difference(*(cls.keywords() for cls in named))
        settings = {name: value for name, value in settings.items() if name not in unused}
    return get_kernel(choice, settings)


def slots_of(kernel: Kernel, unit: str) -> list[Slot]:
    return [slot for slot in kernel.slots() if slot.hyper.unit == unit]


def length_entries(kernel: Kernel) -> list[int]:
    """Where the length scales are in the kernel's flat vector."""
    return [index for slot in slots_of(kernel, "length") for index in range(slot.start, slot.span.stop)]


def signal_var_of(kernel: Kernel) -> float:
    """The first variance is the signal's, and with it every variance that merely multiplies it."""
    first = kernel.summands()[0]
    logs = first.get_params()
    return math.exp(sum(logs[slot.start] for slot in first.slots() if slot.hyper.name in ("signal_var", "scale")))


def read_logs(values: Any, shape: tuple[int, ...], what: str, meaning: str) -> np.ndarray:
    try:
        array = np.array(to_host(values), dtype=float)
    except (TypeError, ValueError):
        array = np.array(math.nan)
    if array.shape != shape or not (np.abs(array) < _LARGEST_LOG).all():
        raise InputError(f"{what} must be finite logs shaped {shape}: {meaning}")
    return array


class Hyperparams:
    """λ is the noise's standard deviation over the signal's, and each σ is one over a length scale."""

    def __init__(self, kernel: Kernel, log_ratio: float | None = None) -> None:
        self.kernel = kernel if amplitude_entries(kernel, kernel.slots()) else Scale(kernel)
        #: log λ, once it has been set or tuned.
        self.log_ratio = log_ratio

    def get_hyperparams(self) -> Any:
        if self.log_ratio is None:
            return None
        return np.append(self.log_ratio, 0.0 - np.array(self.kernel.get_params())[length_entries(self.kernel)])

    def get_bounds(self) -> np.ndarray:
        """A box for a search of the user's own. Tuning is not confined to it."""
        return np.log([_USUAL_RATIOS, *[_USUAL_SIGMAS] * len(length_entries(self.kernel))])

    def resolve(self, rows: Any) -> None:
        """Check the settings against the columns of these rows, and give ARD vectors their length."""
        self.kernel = self.kernel.resolved(Layout.parse(self.kernel.read_sequences(rows), allow_nan=True)[0])

    def read(self, values: Any, what: str, *tail: int) -> np.ndarray:
        shape = (1 + len(length_entries(self.kernel)), *tail)
        return read_logs(values, shape, what, "λ, then a σ for each length scale")

    def read_bounds(self, bounds: Any) -> np.ndarray | None:
        limits = None if bounds is None else self.read(bounds, "bounds", 2)
        if limits is not None and (empty := limits[:, 0] >= limits[:, 1]).any():
            raise InputError(f"bounds has {limits[empty][0]} in row {empty.argmax()}; the lower end must come first")
        return limits

    def set(self, values: np.ndarray) -> None:
        logs = np.array(self.kernel.get_params())
        logs[length_entries(self.kernel)] = -values[1:]
        self.kernel.set_params(logs)
        self.log_ratio = float(values[0])

    @property
    def noise_ratio(self) -> float:
        """λ², the noise's variance over the signal's."""
        return math.exp(2 * (self.log_ratio or 0.0))

    @property
    def has_intercept(self) -> bool:
        return all(node.settings.intercept for node in self.kernel.walk())

    def scaled(self, signal_var: float) -> Kernel:
        """A copy of the kernel with this amplitude."""
        kernel, logs = self.kernel.copy(), np.array(self.kernel.get_params())
        logs[amplitude_entries(kernel, kernel.slots())] += math.log(signal_var / signal_var_of(kernel))
        kernel.set_params(logs)
        return kernel

    @property
    def _ties_variances(self) -> bool:
        """RBFLinear's two terms have one amplitude in xGPR, whose values would otherwise not describe the model."""
        return not self.kernel.parts and len(slots_of(self.kernel, "variance")) > 1

    def tuning_options(self, signal_var: float, limits: np.ndarray | None) -> dict[str, Any]:
        """An estimator's ``kernel``, ``fixed`` and ``priors``, to learn these values with each σ within its limits."""
        kernel, fixed = self.kernel if self.log_ratio is None else self.scaled(signal_var), list[str]()
        priors, place = {}, 1
        if self._ties_variances:
            kernel = Scale(self.scaled(1.0), signal_var)
            shared, *fixed = (slot.name for slot in slots_of(kernel, "variance"))
            # The default prior would follow the linear term, and in large units that leaves the other no variance.
            priors[f"log_{shared}"] = dist.Normal(math.log(signal_var), _TIED_WIDTH)
        for slot in slots_of(kernel, "length") if limits is not None else ():
            assert limits is not None
            high, low = torch.from_numpy(-limits[place : place + slot.size]).reshape(*slot.shape, 2).unbind(-1)
            priors[f"log_{slot.name}"], place = dist.Uniform(low, high), place + slot.size
        return {"kernel": kernel, "fixed": fixed, "priors": priors}

    def adopt(self, tuned: Kernel, noise_var: float) -> None:
        """Take the values that a fit with :meth:`tuning_options` found."""
        self.log_ratio = 0.5 * math.log(noise_var / signal_var_of(tuned))
        self.kernel = (tuned.parts[0] if self._ties_variances else tuned).copy()
