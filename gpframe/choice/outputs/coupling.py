"""The joint model of a group of outputs: its rows, its kernel, its priors and where its fit starts.

The best-measured output leads. Its separate fit gives the kernel's shape, and the others are scaled to its spread.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe.choice.candidates import Logs, named_logs
from gpframe.choice.kernels import with_own_priors
from gpframe.choice.request import Request
from gpframe.data.dataset import Data
from gpframe.data.outputs import Table
from gpframe.kernels.base import Kernel
from gpframe.kernels.coregion import Coregion
from gpframe.kernels.coupled import Coupled, SameRow, on_inputs
from gpframe.kernels.matern import Matern
from gpframe.kernels.stationary import RBF
from gpframe.likelihoods.grouped import GroupedGaussian
from gpframe.likelihoods.transforms import Transform
from gpframe.means import PerOutput
from gpframe.model import exposure
from gpframe.model.joint import Model
from gpframe.posterior.coupled import flexible, stack
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import ROUNDING_MARGIN, Solver

#: The labels of the couplings: of the shared function, of each output's own departure from it, and of the noise.
SHARED, OWN, NOISE = "coupling", "own coupling", "shared noise"
# The prior width, in logs, of the variance that an output does not share. It may be all of it or almost none.
_OWN_SHARE_WIDTH = 4.0
# Up to this many outputs, each may pass its part on to the later ones. With more, the rank is limited.
_FULL_RANK = 4
# The rank is then that which leaves no output more than this share of its variance, and is at most this.
_UNEXPLAINED, _MOST_RANK = 0.02, 8
# A fit starts with at least this share of each output's variance as its own.
_LEAST_OWN = 0.01
# Where the outputs' noise is coupled, this share of it stays with the likelihood, to keep the solver stable.
_UNCOUPLED_NOISE = 0.01


@dataclass(frozen=True)
class Terms:
    """What the kernel has besides the shared function."""

    own: bool = False
    noise: bool = False


@dataclass(frozen=True)
class Start:
    """Rough estimates for a group. The outputs are in their order in the group."""

    outputs: tuple[int, ...]
    rank: int
    variance: np.ndarray
    loading: np.ndarray
    #: The share of each output's variance that is noise.
    noise: np.ndarray

    @property
    def is_independent(self) -> bool:
        """Whether the outputs are to share only the kernel's shape, and keep loadings of zero."""
        return not self.loading.any()

    @classmethod
    def independent(cls, outputs: Sequence[int], noise: np.ndarray) -> "Start":
        return cls(tuple(outputs), 1, np.ones(len(outputs)), np.zeros(len(outputs) - 1), noise)

    @classmethod
    def of(cls, outputs: Sequence[int], correlation: np.ndarray, noise: np.ndarray, counts: np.ndarray) -> "Start":
        """By a Cholesky factorisation that takes the first output first, and then the best measured or least known."""
        size, sizes, axes = len(outputs), *np.linalg.eigh(correlation)
        left = (axes * np.maximum(sizes, 0)) @ axes.T + _LEAST_OWN * np.eye(size)
        order, columns, variances = list[int](), [], []
        while len(order) < min(size - 1, _MOST_RANK):
            priority = left.diagonal() * counts
            priority[order] = -1
            pivot = int(priority.argmax()) if order else 0
            if size > _FULL_RANK and left.diagonal().max() < _UNEXPLAINED + _LEAST_OWN:
                break
            order.append(pivot)
            variances.append(left[pivot, pivot])
            columns.append(left[:, pivot] / left[pivot, pivot])
            left = left - variances[-1] * np.outer(columns[-1], columns[-1])
        rest = [index for index in range(size) if index not in order]
        loading = np.array(columns).T[order + rest][np.tril_indices(size, -1, len(order))]
        variance = np.array([*variances, *left.diagonal()[rest]])
        return cls(tuple(outputs[index] for index in order + rest), len(order), variance, loading, noise[order + rest])


@dataclass(frozen=True)
class Coupling:
    """Builds the models of one group under one choice of transforms.

    Attributes:
        parts: Each output's rows, transformed. ``rows`` holds their places in the user's table.
    """

    request: Request
    lead: Fitted
    start: Start
    parts: Sequence[Data]
    rows: Sequence[Tensor]
    transforms: tuple[Transform | None, ...]

    @classmethod
    def of(
        cls,
        request: Request,
        table: Table,
        fits: Sequence[Fitted | None],
        start: Start,
        transforms: Sequence[Transform | None],
    ) -> "Coupling":
        """``fits`` are the separate ones in the group's order. Only the lead must have one."""
        parts, rows = [], []
        for output, fit, transform in zip(start.outputs, fits, transforms, strict=True):
            data, kept_as = table.output(output).filled(), fit.model.data.kept_as if fit else None
            data = data if kept_as is None else data.merged(kept_as.cpu().numpy())
            data = flexible(transform).normalized(data, None) if transform else data
            if fit and fit.model.data.gap_var is not None:
                data = replace(data, gap_var=fit.model.data.gap_var * _spread(data.y) ** 2 / fit.model.data.y.var())
            parts.append(data)
            rows.append(table.rows_of(output, kept_as))
        assert fits[0] is not None
        return cls(request, fits[0], start, parts, rows, tuple(transforms))

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        likelihood = self.lead.model.likelihood
        return np.array([_spread(exposure.latent_guess(likelihood, data)) for data in self.parts])

    @functools.cached_property
    def scales(self) -> tuple[float, ...]:
        """y can be divided only if it is the function plus noise. Otherwise the coupling allows for the spreads."""
        if not self.lead.model.likelihood.additive:
            return (1.0,) * len(self.parts)
        return tuple((self.spreads / self.spreads[0]).tolist())

    @property
    def measurements(self) -> int:
        return sum(map(len, self.parts))

    def data(self, places: Sequence[Tensor] | None = None) -> Data:
        """All the measurements, or those at these places in each output's rows."""
        if places is None or sum(map(len, places)) == self.measurements:
            return stack(self.parts, [rows + 1 for rows in self.rows], self.scales)
        parts = [data.take(own) for data, own in zip(self.parts, places, strict=True)]
        return stack(parts, [rows[own] + 1 for rows, own in zip(self.rows, places, strict=True)], self.scales)

    @property
    def _noise_free(self) -> bool:
        return self.lead.model.rounding_margin < ROUNDING_MARGIN

    def kernel(self, terms: Terms) -> Kernel:
        layout, count = self.parts[0].layout, len(self.parts)

        def coupled(shape: Kernel, label: str, rank: int) -> Kernel:
            return Coupled(shape, Coregion(count, rank=rank, columns=[-1], label=label))

        kernel = coupled(on_inputs(self.lead.model.kernel, layout), SHARED, self.start.rank)
        if terms.own:
            shape = RBF(ard=True, label="own") if self._noise_free else Matern(2.5, ard=True, label="own")
            kernel += coupled(on_inputs(shape, layout), OWN, 1)
        if terms.noise:
            kernel += coupled(SameRow(columns=[-2]), NOISE, _MOST_RANK)
        return kernel

    def model(self, terms: Terms, data: Data, solver: Solver, logs: Logs) -> Model:
        """``logs`` gives the values that are held."""
        lead, count, request = self.lead.model, len(self.parts), self.request
        mean = on_inputs(lead.mean_function, self.parts[0].layout)
        mean = PerOutput(mean, count=count, intercept=lead.mean.intercept)
        likelihood = GroupedGaussian(count=count) if lead.likelihood.conjugate else lead.likelihood
        model = request.build(self.kernel(terms), data, solver=solver, likelihood=likelihood, mean=mean)
        model = with_own_priors(model, self._noise_free) if request.chooses_kernel else model
        space, own = model.space, lead.space
        widths = dict(space.widths) | {name: width for name, width in own.widths.items() if name in space.widths}
        widths |= {f"{label}.variance": (_OWN_SHARE_WIDTH, 0.0) for label in (SHARED, OWN)}
        held = {name: logs[name] for name in own.fixed - space.fixed - {"noise_var"}}  # A network's weights.
        held |= {f"{OWN}.loading": np.zeros(1)} if terms.own else {}
        held |= {f"{SHARED}.loading": np.zeros(1)} if self.start.is_independent else {}
        typical = space.typical.copy()
        if lead.likelihood.conjugate:
            widths["noise_factor"] = widths[f"{NOISE}.variance"] = widths["noise_var"]
            if "noise_var" in space.fixed:  # The user's value holds for each output, in its own units.
                held["noise_factor"] = -2 * np.log(self.scales)
            elif data.y_var.any():
                typical[-1] = own.typical[-1]
            if terms.noise:
                held |= {name: logs[name] for name in ("noise_var", "noise_factor")}
        return replace(model, space=space.changed(widths=widths, typical=typical).holding(held))

    def first_logs(self) -> Logs:
        """From the lead's fit and the rough estimates."""
        lead, start = self.lead.model, self.start
        logs = dict(named_logs(lead, self.lead.result.x))
        shift = 2 * math.log(self.spreads[0] / _spread(lead.guess))  # The lead's own fit may have another transform.
        for slot in lead.space.free_slots if lead.likelihood.conjugate else ():
            logs[slot.name] = logs[slot.name] + shift * (slot.hyper.unit in ("variance", "noise"))
        sizes = self.spreads / self.spreads[0] / np.array(self.scales)
        rows, columns = np.tril_indices(len(sizes), -1, start.rank)
        logs[f"{SHARED}.variance"] = np.log(start.variance * sizes**2)
        logs[f"{SHARED}.loading"] = start.loading * sizes[rows] / sizes[columns]
        logs["noise_factor"] = np.log(start.noise / start.noise[0])
        return logs

    def with_own_terms(self, logs: Logs) -> Logs:
        """What each output does not share moves to its own term, and the lead's starts small."""
        variance = logs[f"{SHARED}.variance"] - logs[f"{SHARED}.variance"][0]
        own, shared = (
            np.append(math.log(_LEAST_OWN) * 2, variance[1:]),
            np.append(0, variance[1:] + math.log(_LEAST_OWN)),
        )
        signal = logs.get("signal_var", 2 * np.log(self.spreads[:1])) + logs[f"{SHARED}.variance"][0]
        moved = {f"{OWN}.variance": own, f"{SHARED}.variance": shared + logs[f"{SHARED}.variance"][0]}
        return {**logs, **moved, "own.signal_var": signal}

    def with_shared_noise(self, logs: Logs) -> Logs:
        """From the first values again, since a fit without this term may have taken the noise for fine detail."""
        first = self.first_logs()
        noise = np.minimum(first["noise_var"] + first["noise_factor"], logs["noise_var"] + logs["noise_factor"])
        held = {"noise_var": noise[:1] + math.log(_UNCOUPLED_NOISE), "noise_factor": noise - noise[0]}
        return {**first, **held, f"{NOISE}.variance": first["noise_var"] + first["noise_factor"]}


def _spread(values: Tensor) -> float:
    return float(torch.std(values, correction=0)) or 1.0
