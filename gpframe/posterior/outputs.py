"""A fitted model of several outputs.

Each output is predicted either by a fit of its own, in ``separate``, or by the one group that it belongs to. Those
fits are independent of each other. A group may also hold an output that has its own fit, because it helps the others.

``view(output)`` gives any output as an ordinary single-output ``Fitted``. For covariances between outputs, ask a
group's fit about ``kernels.coupled.stacked(X, place)``, where ``place`` is the output's position in
``group.outputs``, and multiply by ``group.scales[place]``. That is the latent function of the output's view.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.outputs import Table
from gpframe.fitting.climb import Tick
from gpframe.model.gaps import gap_variances
from gpframe.posterior import fillings
from gpframe.posterior.coupled import Group, flexible, stack
from gpframe.posterior.ensemble import Ensemble
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import Auto
from gpframe.solvers.kronecker import Kronecker


@dataclass(frozen=True)
class Outputs:
    """``correlation`` is between the latent functions. ``reasons`` says how the outputs were grouped, and why."""

    table: Table
    separate: Mapping[int, Fitted]
    groups: Sequence[Group]
    correlation: np.ndarray
    reasons: tuple[str, ...] = ()
    _views: dict[tuple[int, bool], Fitted] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.table.names)

    @property
    def lead(self) -> int:
        """The output with the most rows."""
        return int(self.table.measured.sum(0).argmax())

    @property
    def shares_noise(self) -> bool:
        return any(group.shares_noise for group in self.groups)

    def independent_fits(self) -> list[Fitted]:
        """Between them they hold each output once. An output that is in a group counts there."""
        grouped = {output for group in self.groups for output in group.outputs}
        return [group.fit for group in self.groups] + [f for t, f in self.separate.items() if t not in grouped]

    def served_by(self, group: Group) -> list[tuple[int, int]]:
        """The place in the group and the number of each output that the group predicts."""
        return [(place, output) for place, output in enumerate(group.outputs) if output not in self.separate]

    def view(self, output: int, latent: bool = True) -> Fitted:
        """Unless it is ``latent``, the function includes any noise that the output shares with others."""
        if output in self.separate:
            return self.separate[output]
        group = next(group for group in self.groups if output in group.outputs)
        if (key := (output, latent or not group.shares_noise)) not in self._views:
            numbers = None if key[1] else functools.partial(self.table.numbers_of, output=output)
            with torch.inference_mode(False):
                self._views[key] = group.view(group.outputs.index(output), numbers)
        return self._views[key]

    def log_marginal_likelihood(self) -> float:
        total = 0.0
        for fit in self.independent_fits():
            # Only a Gaussian likelihood's own value allows for the outputs' scales.
            jacobian = None if fit.model.likelihood.conjugate else fit.model.data.log_jacobian
            total += fit.log_marginal_likelihood + (0.0 if jacobian is None else float(jacobian.sum()))
        return total

    def sample(self, X: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        """Joint draws of the latent functions, shaped (count, len(X), outputs). X has no flags."""
        draws = X.new_empty(count, len(X), len(self))
        for output, fit in self.separate.items():
            layout = fit.model.data.layout
            draws[..., output] = fit.ensemble.sample(layout.with_flags(X), count, rng)
        for group in self.groups:
            served, device = self.served_by(group), self.table.X.device
            filled = fillings.shuffled(self.view(served[0][1]).model.data, X, rng).to(device)
            owners = rng.integers(len(filled), size=count)
            for owner in np.unique(owners):
                own = np.flatnonzero(owners == owner).tolist()
                found = group.sample(filled[owner], len(own), rng)
                for place, output in served:
                    curve = self.view(output).ensemble.likelihoods[0].curve
                    draws[own, :, output] = curve(found[:, place]).to(X.device)
        return draws

    def extended(self, more: Table, separate: Mapping[int, Fitted], tick: Tick) -> "Outputs":
        """With more rows, which the separate fits already have."""
        groups = [self._extended(group, more, tick) for group in self.groups]
        return replace(self, table=self.table.joined(more), separate=separate, groups=groups)

    def _extended(self, group: Group, more: Table, tick: Tick) -> Group:
        if not more.measured[:, list(group.outputs)].any():
            return group
        parts, numbers = [], []
        for place, output in enumerate(group.outputs):
            parts.append(_prepared(group, place, own := more.output(output)))
            # A value that fills a gap in an earlier row belongs to that row.
            earlier = self.table.numbers_of(own.X, output)
            earlier = earlier.where((earlier[:, None] == earlier[earlier > 0]).sum(1) == 1, 0)
            numbers.append(earlier.where(earlier > 0, len(self.table.X) + 1 + more.rows_of(output)))
        added, fit = stack(parts, numbers, group.scales), group.fit
        if not isinstance(fit.model.solver, Kronecker):
            return replace(group, fit=replace(fit, ensemble=fit.ensemble.extended(added, tick)))
        model = fit.model.joined(added)
        complete = more.measured[:, list(group.outputs)]
        if (complete.any(1) != complete.all(1)).any() or model.data.known_noise.any():
            model = replace(model, solver=Auto()).settled(fit.result.x)
        ensemble = Ensemble.of(model, np.array([member.x for member in fit.ensemble.members]), tick)
        return replace(group, fit=replace(fit, ensemble=ensemble))


def _prepared(group: Group, place: int, data: Data) -> Data:
    """An output's new rows, filled in and transformed as its earlier ones were."""
    if len(data) and data.X.isnan().any():
        view = group.view(place)
        data = data.filled(view.model.data)
        if view.model.likelihood.conjugate:
            posterior = view.ensemble.members[0].posteriors[0]
            data = replace(data, gap_var=gap_variances(posterior, data.imputer, data.unfilled()))
    return flexible(transform).normalized(data, None) if (transform := group.transforms[place]) else data
