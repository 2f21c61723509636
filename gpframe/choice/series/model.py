"""Make a series' choices by quick fits, and then the model that they describe."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, start_from
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.observations import Observations, flexible, needs_weights
from gpframe.choice.request import Request
from gpframe.choice.series import reading
from gpframe.choice.series.averaging import members
from gpframe.choice.series.learning import DENSE_ROWS, Learner, Series
from gpframe.choice.series.outliers import with_weights
from gpframe.choice.series.power import with_transform
from gpframe.choice.series.seasons import with_best_cycle, with_best_pace, with_supported_seasons
from gpframe.choice.series.times import DENSE_SOLVER_ROWS
from gpframe.fitting.gaps import allowing_for_gaps
from gpframe.inference.auto import AutoInference
from gpframe.inference.base import Result
from gpframe.inference.learn import Learnt
from gpframe.inference.map import MAP
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.matern import Matern
from gpframe.kernels.timeseries import TimeSeries
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import Auto
from gpframe.solvers.base import Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.state_space.solver import StateSpace


class SeriesFit:
    """A season must gain ``needed`` nats. Without that, the seasons are as the user named them."""

    def __init__(self, request: Request, series: Series, needed: float | None = None) -> None:
        self.request, self.chooser, data = request, _chooser(request, series), series.data
        structure, self.learner = Structure(request.kernel, request.likelihood, data), Learner(series, request.tick)
        if self.chooser:
            self.estimate = with_transform(self.learner, self.chooser, structure, self.chooser.first_transform(data.y))
        else:
            request.likelihood.check_targets(data.y)
            self.estimate = self.learner.climb(structure)
        if needed is not None:
            seasonal = with_supported_seasons(self.learner, self.estimate, needed)
            self.learner, self.estimate = with_best_cycle(*with_best_pace(*seasonal))

    def run(self) -> Fitted:
        request, chooser, series = self.request, self.chooser, self.estimate.series
        kernel = series.whole_kernel() if request.chooses_kernel else request.kernel
        reasons = {"series": reading.description(series)} if request.chooses_kernel else {}
        if request.chooses_kernel and (curved := self._with_curved_effects(kernel, reasons | self.estimate.reasons)):
            return curved
        noise = None
        if chooser:
            self.estimate, noise = with_weights(self.learner, chooser, self.estimate)
        reasons |= self.estimate.reasons
        reasons = chooser.explained(reasons, self.estimate.structure, noise) if chooser and noise else reasons
        return self._finished(replace(self.estimate.structure, kernel=kernel), None, reasons)

    def _slots(self, model: Model) -> Iterator[tuple[Slot, slice]]:
        """Those whose variances were estimated, and where each lies in the estimate."""
        terms, start = reading.terms(model.kernel), 0
        for kind in (TimeSeries, Trend):
            for slot in model.space.slots:
                if isinstance(slot.owner, kind) and slot.owner in terms:
                    yield slot, slice(start, start := start + slot.size)
        if model.likelihood.has_noise and model.likelihood.additive:
            yield model.space.slots[-1], slice(start, start + 1)

    def _build(self, structure: Structure, solver: Solver) -> Model:
        """With the series' priors in place of the usual ones, and with its estimated variances as the start."""
        estimate, prior = self.estimate, self.estimate.prior
        model = self.request.build(structure.kernel, structure.data, solver=solver, likelihood=structure.likelihood)
        space = model.space
        typical, from_data, widths = space.typical.copy(), space.from_data.copy(), dict(space.widths)
        for slot, own in self._slots(model):
            if slot.name not in space.fixed:
                from_data[slot.span] = estimate.x[own]
            if slot.name not in {*space.own_priors, *space.fixed}:
                typical[slot.span], widths[slot.name] = prior.centre[own], (float(prior.width[own][0]), 0.0)
        space = space.changed(typical=typical, from_data=from_data, widths=widths)
        if estimate.held_noise and "noise_var" not in space.fixed:
            space = space.holding({"noise_var": math.log(estimate.held_noise)})
        return replace(model, space=space, anchor=from_data[: len(model.anchor)])

    def _with_curved_effects(self, linear: Kernel, reasons: dict[str, str]) -> Fitted | None:
        """With a Matérn term on the regressors, if that clearly raises the evidence of the latest rows.

        It has no state-space form, so a series that needs one goes without.
        """
        estimate, chooser, data = self.estimate, self.chooser, self.estimate.structure.data
        columns = [column for effect in estimate.series.effects for column in effect.columns or ()]
        if not columns or len(data.X[:, data.layout.select(columns)[1]].unique(dim=0)) <= 2:
            return None
        if isinstance(self.request.solver, StateSpace) or len(data) > DENSE_SOLVER_ROWS:
            return None
        fitter = Fitter(lambda structure: self._build(structure, Exact()), self.request.tick)
        rows = data if len(data) <= DENSE_ROWS else data.take(estimate.series.times.latest(DENSE_ROWS))
        model = fitter.build(sample := replace(estimate.structure, kernel=linear, data=rows))
        plain = Candidate(sample, model, fitter.climber(model).climb(model, start_from(model, {})))
        kernel = linear + Matern(ard=True, columns=columns, label="curved effects")
        start = {"curved effects.signal_var": estimate.prior.centre[-2:-1]}
        curved = fitter.climb(replace(sample, kernel=kernel), plain, start)
        if not curved or (gain := curved.evidence - plain.evidence) < CLEAR:
            return None
        reasons = reasons | {"curved": f"The other columns also have curved or joint effects, which gain {nats(gain)}"}
        if chooser and rows is data and needs_weights(curved.structure, noise := chooser.noise_of(curved)):
            curved, noise = chooser.settled(fitter, curved, noise)
            structure, moved = chooser.with_noise(curved.structure, noise, curved.noise_var)
            self.estimate = replace(estimate, held_noise=noise.noise_var)
            return self._finished(structure, {**curved.logs, **moved}, chooser.explained(reasons, structure, noise))
        return self._finished(replace(curved.structure, data=data), curved.logs, reasons)

    def _finished(self, structure: Structure, logs: Logs | None, reasons: dict[str, str]) -> Fitted:
        """``logs`` are those of a fit of the latest rows, if the model has outgrown the quick estimate."""
        request, estimate = self.request, self.estimate
        if isinstance(structure.likelihood, Flexible) and flexible(structure).is_plain:
            data = replace(structure.data, observed=None, log_jacobian=None)
            structure = replace(structure, likelihood=Gaussian(), data=data)
        model = allowing_for_gaps(self._build(structure, request.solver))
        x = start_from(model, logs or {})
        only_variances = len(reading.terms(model.kernel)) == 1 + len(estimate.series.effects)
        if isinstance(model.solver, Auto) and (only_variances or logs):
            # No approximation sees both the last few rows and the same day a year before, so the solver is exact.
            if (solver := model.settled(x).solver).quality != "exact":
                dense = logs or (model.likelihood.conjugate and len(model.data) <= DENSE_SOLVER_ROWS)
                solver = Exact() if dense else StateSpace()
            model = replace(model, solver=solver)
        known = len(model.data) > DENSE_ROWS if logs else self._is_estimated(model)
        if known and model.solver.quality == "exact" and isinstance(request.method, MAP | AutoInference):
            averaged = not logs and isinstance(request.method, AutoInference)
            result = Result(x, estimate.mode.converged, members=self._members(model, x) if averaged else None)
            found = Fitted.of(request.method, Learnt(model.settled(x), result), request.tick)
        else:
            found = request.learnt(model, x)
        return replace(found, reasons=tuple(reasons.values()))

    def _is_estimated(self, model: Model) -> bool:
        """Whether the quick fit was of this very model, so that its mode needs no further climb."""
        space, held = model.space, {"noise_var"} if self.estimate.held_noise else set()
        plain = model.likelihood.conjugate and model.data.gap_var is None and model.mean.intercept
        same_values = len(space.given) == len(self.estimate.x) and model.mean.size == 1
        return plain and same_values and not space.own_priors and space.fixed == held

    def _members(self, model: Model, x: np.ndarray) -> np.ndarray | None:
        if (others := members(self.estimate, np.random.default_rng(self.request.seed))) is None:
            return None
        logs = np.empty_like(others)
        for slot, own in self._slots(model):
            logs[:, slot.span] = others[:, own]
        return np.vstack([x, logs[:, model.space.free]])


def _chooser(request: Request, series: Series) -> Observations | None:
    """What a flexible likelihood leaves open. Where swings grow with the level, the transform alone says so."""
    if not isinstance(given := request.likelihood, Flexible):
        return None
    decided: dict[str, object] = {"varying_noise": False} if given.settings.varying_noise == "auto" else {}
    if not request.chooses_kernel and given.settings.transform == "auto":
        space = request.build(request.kernel, series.data, solver=request.solver, likelihood=given).space
        if space.fixed or space.own_priors:  # The user's variances are in y's own units.
            decided["transform"] = "none"
    return Observations(given.with_settings(**decided), (float(series.data.y.min()), float(series.data.y.max())))
