"""The whole fit of a time series: whether the rows are one, and the model that its learnt variances make."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, start_from
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.observations import Observations, flexible, is_censored, needs_weights
from gpframe.choice.series import reading
from gpframe.choice.series.averaging import members
from gpframe.choice.series.learning import Learner, Learnt, Series, with_supported_seasons
from gpframe.choice.series.reading import Claim
from gpframe.choice.series.times import DENSE_SOLVER_ROWS
from gpframe.data.dataset import Data
from gpframe.errors import InputError
from gpframe.fitting.gaps import allowing_for_gaps
from gpframe.inference import learn
from gpframe.inference.auto import AutoInference
from gpframe.inference.base import Result
from gpframe.inference.map import MAP
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.matern import Matern
from gpframe.kernels.timeseries import TimeSeries
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.posterior import loo
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import Auto
from gpframe.solvers.base import Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.state_space.solver import StateSpace

if TYPE_CHECKING:
    from gpframe.choice.procedure import Request

# A calendar's season is dropped only if the evidence is against it by this many nats, since most series have one.
_CALENDAR_ODDS = 1.0
# Curved effects of regressors, and the model for tables, are tried on at most this many of the latest rows.
_TRIAL_ROWS = 600

def fit(request: "Request", data: Data, as_table: Callable[["Request", Data], Fitted]) -> Fitted:
    """As a time series if the rows are one or the kernel says so, and otherwise by ``as_table``."""
    if not request.chooses_kernel:
        if not any(isinstance(node, TimeSeries) for node in request.kernel.walk()):
            return as_table(request, data)
        kernel, series = reading.named(request.kernel, data)
        request = replace(request, kernel=kernel)
        return _Fit(request, series).run() if series and request.method else as_table(request, data)
    if not (found := reading.default(data, request.likelihood)):
        return as_table(request, data)
    series, claim = found
    if not _takes(request, series):
        table = as_table(request, data)
        reason = f"The {request.solver} solver cannot take the time-series model, so time is one input like any other"
        return replace(table, reasons=(*table.reasons, reason)) if claim is Claim.CERTAIN else table
    own = _Fit(request, series, CLEAR if Claim.NEEDS_SEASON in claim else -_CALENDAR_ODDS)
    if Claim.NEEDS_SEASON in claim and not own.learnt.series.kernel.settings.periods:
        return as_table(request, data)
    if claim is Claim.CERTAIN:
        return own.run()
    # Both models predict each of the latest rows from the others. The likelier one is kept unless it is clearly worse.
    rows = np.sort(series.times.values.argsort(kind="stable")[-_TRIAL_ROWS:])
    whole = len(rows) == len(data)
    rivals = (
        own.run(),
        as_table(request if whole else replace(request, method=MAP()), data if whole else data.take(rows)),
    )
    gains = _left_out(rivals[0], rows) - _left_out(rivals[1], np.arange(len(rows)))
    doubt = max(CLEAR, math.sqrt(len(gains)) * gains.std())
    if gains.sum() > (doubt if Claim.UNLIKELY in claim else -doubt):
        return rivals[0]
    table = rivals[1] if whole else as_table(request, data)
    return replace(
        table, reasons=(*table.reasons, "A time-series model was tried, but predicts left-out rows no better")
    )


def _takes(request: "Request", series: Series) -> bool:
    """Whether the solver that the user named takes the series' kernel."""
    if not isinstance(request.solver, Auto | Exact):
        try:
            request.build(series.whole_kernel(), series.data, solver=request.solver, likelihood=request.likelihood)
        except InputError:
            return False
    return True


def _left_out(fitted: Fitted, rows: np.ndarray) -> np.ndarray:
    """These rows' log densities, each given all the others."""
    member, data = fitted.ensemble.members[0], fitted.model.data
    rows = data.y.new_tensor(rows).long()
    rows = rows if data.kept_as is None else data.kept_as[rows]
    return loo.at_one_setting(fitted.model, member.x, member.posteriors, rows).log_density.numpy(force=True)


class _Fit:
    """A season must gain ``needed`` nats. Without that, the seasons are as the user named them."""

    def __init__(self, request: "Request", series: Series, needed: float | None = None) -> None:
        self.request, self.chooser, data = request, None, series.data
        structure, learner = Structure(request.kernel, request.likelihood, data), Learner(series, request.tick)
        if isinstance(given := request.likelihood, Flexible):
            if given.settings.varying_noise == "auto":  # Where the swings grow with the level, the transform says so.
                given = given.copy()
                given.settings = given.settings.model_copy(update={"varying_noise": False})
            self.chooser = chooser = Observations(given, (float(data.y.min()), float(data.y.max())))
            learnt = learner.with_transform(chooser, chooser.transformed(structure, chooser.first_transform(data.y)))
        else:
            request.likelihood.check_targets(data.y)
            learnt = learner.climb(structure)
        self.learnt = learnt if needed is None else with_supported_seasons(learnt, request.tick, needed)
        self.learner = learner if self.learnt.series is series else None

    def run(self) -> Fitted:
        request, chooser, learnt = self.request, self.chooser, self.learnt
        kernel = learnt.series.whole_kernel() if request.chooses_kernel else request.kernel
        reasons = {"series": reading.description(learnt.series)} if request.chooses_kernel else {}
        if request.chooses_kernel and not isinstance(request.solver, StateSpace) and (curved := self._with_curved_effects(kernel)):
            structure, logs, more = curved
            return self._finished(structure, logs, reasons | learnt.reasons | more)
        noise = None
        if chooser:
            learner = self.learner or Learner(learnt.series, request.tick)
            learnt, noise = learner.with_weights(chooser, learnt)
            if noise and noise.has_outliers and learner.places is None and not is_censored(learnt.structure):
                learnt, noise = learner.without_outliers(chooser, learnt) or (learnt, noise)
        self.learnt, reasons = learnt, reasons | learnt.reasons
        reasons = chooser.explained(reasons, learnt.structure, noise) if chooser and noise else reasons
        return self._finished(replace(learnt.structure, kernel=kernel), None, reasons)

    def _slots(self, model: Model) -> Iterator[tuple[Slot, slice]]:
        """Those whose variances were learnt, and where each lies among those."""
        terms, start = reading.terms(model.kernel), 0
        for kind in (TimeSeries, Trend):
            for slot in model.space.slots:
                if isinstance(slot.owner, kind) and slot.owner in terms:
                    yield slot, slice(start, start := start + slot.size)
        if model.likelihood.has_noise and model.likelihood.additive:
            yield model.space.slots[-1], slice(start, start + 1)

    def _build(self, structure: Structure, solver: Solver) -> Model:
        """With the series' priors in place of the usual ones, and with its learnt variances as the start."""
        learnt, build = self.learnt, self.request.build
        model = build(structure.kernel, structure.data, solver=solver, likelihood=structure.likelihood)
        space = model.space
        typical, from_data, widths = space.typical.copy(), space.from_data.copy(), dict(space.widths)
        for slot, own in self._slots(model):
            from_data[slot.span] = learnt.x[own]
            if slot.name not in {*space.own_priors, *space.fixed}:
                typical[slot.span], widths[slot.name] = (
                    learnt.prior.centre[own],
                    (float(learnt.prior.width[own][0]), 0.0),
                )
        space = space.changed(typical=typical, from_data=from_data, widths=widths)
        if learnt.held_noise and "noise_var" not in space.fixed:
            space = space.holding({"noise_var": math.log(learnt.held_noise)})
        return replace(model, space=space, anchor=from_data[: len(model.anchor)])

    def _with_curved_effects(self, kernel: Kernel) -> tuple[Structure, Logs, dict[str, str]] | None:
        """With a Matérn term on the regressors, if that clearly raises the evidence."""
        learnt, chooser = self.learnt, self.chooser
        data, times = learnt.structure.data, learnt.series.times.values
        columns = [column for effect in learnt.series.effects for column in effect.columns or ()]
        if not columns or len(data.X[:, data.layout.select(columns)[1]].unique(dim=0)) <= 2:
            return None
        rows = np.sort(times.argsort(kind="stable")[-_TRIAL_ROWS:])
        fitter = Fitter(lambda structure: self._build(structure, Exact()), self.request.tick)
        sample = replace(learnt.structure, kernel=kernel, data=data.take(rows))
        model = fitter.build(sample)
        linear = Candidate(sample, model, fitter.climber(model).climb(model, start_from(model, {})))
        kernel = kernel + Matern(ard=True, columns=columns, label="curved effects")
        start = {"curved effects.signal_var": learnt.prior.centre[-2:-1]}
        curved = fitter.climb(replace(sample, kernel=kernel), linear, start)
        if not curved or (gain := curved.evidence - linear.evidence) < CLEAR:
            return None
        reasons = {"curved": f"The other columns also have curved or joint effects, which gain {nats(gain)}"}
        if chooser and len(rows) == len(data) and needs_weights(curved.structure, noise := chooser.noise_of(curved)):
            curved, noise = chooser.settled(fitter, curved, noise)
            structure, moved = chooser.with_noise(curved.structure, noise, curved.noise_var)
            self.learnt = replace(learnt, held_noise=noise.noise_var)
            return structure, {**curved.logs, **moved}, chooser.explained(learnt.reasons | reasons, structure, noise)
        return replace(curved.structure, data=data), curved.logs, reasons

    def _finished(self, structure: Structure, logs: Logs | None, reasons: dict[str, str]) -> Fitted:
        request, learnt = self.request, self.learnt
        if isinstance(structure.likelihood, Flexible) and flexible(structure).is_plain:
            data = replace(structure.data, observed=None, log_jacobian=None)
            structure = replace(structure, likelihood=Gaussian(), data=data)
        model = allowing_for_gaps(self._build(structure, request.solver))
        space, x = model.space, start_from(model, logs or {})
        if isinstance(model.solver, Auto) and logs is None and len(reading.terms(model.kernel)) == 1 + len(learnt.series.effects):
            # No approximation sees both the last few rows and the same day a year before, so the solver stays exact.
            if (solver := model.settled(x).solver).quality != "exact":
                dense = model.likelihood.conjugate and len(model.data) <= DENSE_SOLVER_ROWS
                solver = Exact() if dense else StateSpace()
            model = replace(model, solver=solver)
        # The quick fit has found this model's own mode, unless the model has something that the quick fit lacks.
        same = model.likelihood.conjugate and len(space.given) == len(learnt.x) and model.data.gap_var is None
        same &= not (space.own_priors or space.fixed - {"noise_var" * bool(learnt.held_noise)})
        same &= model.mean.intercept and model.mean.size == 1
        if (
            same
            and isinstance(request.method, MAP | AutoInference)
            and (settled := model.settled(x)).solver.quality == "exact"
        ):
            others = None
            if isinstance(request.method, AutoInference):
                order = np.argsort([slot.start + i for slot, _ in self._slots(model) for i in range(slot.size)])
                others = members(learnt, np.random.default_rng(request.seed))
                others = None if others is None else np.vstack([x, others[:, order][:, space.free]])
            result = Result(x, learnt.mode.converged, members=others)
            found = Fitted.of(request.method, learn.Learnt(settled, result), request.tick)
        else:
            found = request.learnt(model, x)
        return replace(found, reasons=tuple(reasons.values()))
