"""A whole fit: choose what the user has left open, and then run the inference method.

Candidates are compared by exact fits of a sample of the rows. With more rows than that, the solver compares the
kernels again, since it sees finer detail, and the noise is learnt again from the fit to all the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, named_logs, start_from
from gpframe.choice.forms import Form, Forms
from gpframe.choice.kernels import Kernels, with_own_priors
from gpframe.choice.observations import Observations, flexible, is_censored, needs_weights
from gpframe.choice.permitted import Permitted
from gpframe.choice.residuals import NoiseFit, Shape
from gpframe.choice.series import fit as series
from gpframe.data.dataset import Data
from gpframe.data.streams import Stream
from gpframe.errors import InputError
from gpframe.fitting import checks
from gpframe.fitting.climb import Tick
from gpframe.fitting.gaps import allowing_for_gaps
from gpframe.fitting.search import ModeFinder
from gpframe.inference.base import Inference
from gpframe.inference.learn import learn
from gpframe.inference.map import MAP
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.transforms import Transform
from gpframe.model.gaps import with_gap_noise
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.posterior.ensemble import latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import ROUNDING_MARGIN, Solver, Uncertainty
from gpframe.solvers.exact import Exact

# Candidates are compared on at most this many rows, on which an exact fit takes a fraction of a second.
_SAMPLE_ROWS = 1000
# With other likelihoods than the Gaussian a fit costs several times as much, so the sample is smaller.
_SAMPLE_ROWS_LATENT = 600
# The noise of a large table is learnt from this many rows, which show outliers as rare as one in a thousand.
_NOISE_ROWS = 3000
# The kernels are compared again on a table with this many times the sample's rows, which may show finer detail.
_DENSER = 2
# A quick score sees mostly the shortest distances, so it overturns the sample's choice only by this many nats more.
_DOUBT = 10.0
# Many rows are weighted and fitted again if the noise's size varies by this factor. Below it, that gains under a
# quarter of the function's error, which is itself small beside the noise.
_UNEVEN = 3.0
# With fewer rows than this beyond the mean's coefficients, no choice could have clear support.
_FEWEST_ROWS = 5


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        build: Takes a kernel, the data, and by keyword a solver and a likelihood.
        chooses_kernel: Whether ``kernel`` is only where the choice starts.
        earlier: The fit that a warm start continues from.
    """

    build: Callable[..., Model]
    kernel: Kernel
    chooses_kernel: bool
    likelihood: Likelihood
    solver: Solver
    method: Inference | None
    seed: int
    tick: Tick
    earlier: Fitted | None = None

    def learnt(self, model: Model, start: np.ndarray | None, seen_rows: int | None = None) -> Fitted:
        found = learn(model, self.method, np.random.default_rng([self.seed]), self.tick, start, seen_rows)
        return Fitted.of(self.method, found, self.tick)


def fit(request: Request, data: Data) -> Fitted:
    if isinstance(likelihood := request.likelihood, Flexible) and data.y_var.any():
        if likelihood.settings != Flexible().settings:
            raise InputError("Known noise is normal and in y's own units, so y_var needs likelihood='gaussian'")
        request = replace(request, likelihood=Gaussian())
    return series.fit(request, data, _as_table)


def _as_table(request: Request, data: Data) -> Fitted:
    likelihood, earlier = request.likelihood, request.earlier

    def build(rows: Data) -> Model:
        return request.build(request.kernel, rows, solver=request.solver, likelihood=likelihood)

    model = allowing_for_gaps(checks.checked(build, data))
    if request.chooses_kernel or isinstance(likelihood, Flexible):
        return _Procedure(request, model).run()
    same = earlier and _shapes(earlier.model.space.free_slots) == _shapes(model.space.free_slots)
    return request.learnt(model, earlier.result.x if earlier and same else None)


def _shapes(slots: Sequence[Slot]) -> list[tuple[str, tuple[int, ...]]]:
    return [(slot.name, slot.shape) for slot in slots]


class _Procedure:
    """``plain`` is the model that is fitted if nothing is chosen, with the priors that trial fits gave it."""

    def __init__(self, request: Request, plain: Model) -> None:
        self.request, self.plain, data = request, plain, plain.data
        self.exact = Fitter(lambda structure: self._build(structure, Exact()), request.tick)
        self.order = self.exact.climber(plain).order
        self.observations: Observations | None = None
        if isinstance(likelihood := request.likelihood, Flexible):
            space = plain.space
            pinned = [slot.hyper.unit for slot in space.slots if slot.name in {*space.fixed, *space.own_priors}]
            if likelihood.settings.transform == "auto" and {"variance", "noise"} & {*pinned}:
                # The user's variances are in y's own units.
                likelihood = likelihood.copy()
                likelihood.settings = likelihood.settings.model_copy(update={"transform": "none"})
            ends = data.stream.y_range if data.stream else (float(data.y.min()), float(data.y.max()))
            self.observations = Observations(likelihood, ends)

    def _build(self, structure: Structure, solver: Solver) -> Model:
        """With the priors and the trained weights that trial fits gave the plain model."""
        model = self.request.build(structure.kernel, structure.data, solver=solver, likelihood=structure.likelihood)
        model = checks.like(model, self.plain)
        return with_own_priors(model, structure.noise_free) if self.request.chooses_kernel else model

    def run(self) -> Fitted:
        request, data = self.request, self.plain.data
        whole = Structure(request.kernel, request.likelihood, data)
        if self.observations:
            whole = self.observations.transformed(whole, self.observations.first_transform(data.y))
        if len(data) < self.plain.mean.size + _FEWEST_ROWS or not (data.y != data.y[0]).any():
            return self._finished(whole, None, {})
        if request.earlier and (continued := self._continued(request.earlier, whole)):
            return continued
        size = _SAMPLE_ROWS if request.likelihood.conjugate else _SAMPLE_ROWS_LATENT
        sample = replace(whole, data=whole.data.take(slice(None) if len(data) <= size else self.order[:size]))
        fitter = Permitted.of(self.exact, request.solver, self.plain.problem)
        kernels = Kernels(fitter, Forms(sample.data)) if request.chooses_kernel else None
        best, noise = self._on_sample(sample, kernels)
        if len(sample.data) < data.rows:
            return self._on_all_rows(whole, best, kernels)
        best = kernels.or_trend_alone(best) if kernels else best  # Only here, since more rows may show a curve.
        structure, logs, reasons = best.structure, best.logs, best.reasons
        if self.observations and noise and needs_weights(structure, noise):
            held = "noise_var" in self.plain.space.fixed
            structure, moved = self.observations.with_noise(
                structure, noise, noise.noise_var if held else best.noise_var
            )
            logs = {**logs, **moved}
        if self.observations and noise:
            reasons = self.observations.explained(reasons, structure, noise)
        return self._finished(structure, logs, reasons)

    def _on_sample(self, sample: Structure, kernels: Kernels | None) -> tuple[Candidate, NoiseFit | None]:
        """The noise comes before most of the kernel, since outliers and an uneven spread would pass for roughness."""

        def first_steps(candidate: Candidate) -> Candidate:
            return kernels.with_best_columns(kernels.without_noise(candidate)) if kernels else candidate

        best, chooser = first_steps(self.exact.search(sample)), self.observations
        if not chooser:
            return kernels.completed(best) if kernels else best, None
        best, noise = chooser.best(self.exact, best, first_steps)
        if not kernels or (completed := kernels.completed(best)).model is best.model:
            return completed if kernels else best, noise
        return chooser.settled(self.exact, completed, chooser.noise_of(completed, noise.shape), rounds=1)

    def _on_all_rows(self, whole: Structure, pilot: Candidate, kernels: Kernels | None) -> Fitted:
        request, chooser, seen_rows = self.request, self.observations, len(pilot.model.data)
        whole = replace(pilot.structure, likelihood=whole.likelihood, data=whole.data)
        logs, reasons = pilot.logs, pilot.reasons
        transform = flexible(pilot.structure).transform if chooser else None
        if (stream := whole.data.stream) and stream.shared:
            whole, transform, logs = _first_ranks(stream, whole, transform, logs, kernels)
        if chooser:
            whole = chooser.transformed(whole, transform)
        whole = replace(whole, data=with_gap_noise(pilot.model, pilot.best.x, whole.data))
        if chooser and is_censored(whole) and not whole.data.stream:
            # Taken at face value, censored rows would mislead the next fit. The pilot's predictions weight them first.
            predicted = latent_moments(pilot.point.posteriors()[0], whole.data.X, Uncertainty.VARIANCE)
            likelihood = flexible(pilot.structure).bind(whole.data.y.new_tensor(pilot.logs["noise_var"]))
            whole = replace(whole, data=likelihood.normalized(whole.data, predicted))
        if kernels and len(whole.data) > _DENSER * seen_rows and not (whole.data.stream or request.solver.low_rank):
            model = self._build(whole, request.solver)
            if (finder := ModeFinder(model, self.exact.climber(model))).is_pilot:
                logs, seen_rows = named_logs(model, finder.find(start_from(model, logs), seen_rows).x), len(whole.data)
            fitter = Fitter(lambda structure: self._build(structure, request.solver), request.tick, pilot)
            kernels = replace(kernels, fitter=Permitted.of(fitter, request.solver, model.problem), doubt=_DOUBT)
            first = fitter.climb(whole, pilot, logs)
            if first and (best := kernels.on_denser_rows(first)).model is not first.model:
                whole, logs, reasons = best.structure, best.logs, best.reasons
                seen_rows = max(seen_rows, len(best.model.data))
        return self._with_noise(whole, logs, reasons, seen_rows)

    def _with_noise(self, whole: Structure, logs: Logs, reasons: Mapping[str, str], seen_rows: int | None) -> Fitted:
        """Fit all the rows, and learn the noise from that fit. If the rows should be weighted, fit them again."""
        request, chooser = self.request, self.observations
        if not chooser:
            return self._finished(whole, logs, reasons, seen_rows)
        # A stream is read only once more, so its rows are never weighted.
        final = bool(request.method is None or not request.method.seeks_modes or whole.data.stream)
        found = self._finished(whole, logs, reasons, seen_rows, request if final else replace(request, method=MAP()))
        noise, logs = self._noise_of(found, whole, chooser), named_logs(found.model, found.result.x)
        matters = noise.has_outliers or noise.ratio > _UNEVEN or is_censored(whole)
        if matters and not whole.data.stream:
            held_out = found.ensemble.members[0].posteriors[0].rough_leave_one_out()
            del found
            whole, moved = chooser.weighted(whole, noise, held_out)
            found = self._finished(whole, {**logs, **moved}, reasons)
            noise = self._noise_of(found, whole, chooser, noise.shape)
        elif not final:
            found = self._finished(whole, logs, reasons)
        found = replace(found, reasons=_sentences(chooser.explained(reasons, whole, noise)))
        if not needs_weights(whole, noise):
            return found
        # The last residuals describe new rows best, so they set the noise of predictions.
        shape = replace(noise.noise, level=noise.noise_var / found.model.noise_var(found.result.x))
        likelihood = chooser.given.decided(flexible(whole).transform, shape).resolved(whole.data.layout)
        data = replace(found.model.data, observed=whole.data.observed, log_jacobian=whole.data.log_jacobian)
        model = replace(found.model.fresh(), likelihood=likelihood, data=data)
        return replace(found, ensemble=replace(found.ensemble, model=model))

    def _noise_of(self, fit: Fitted, whole: Structure, chooser: Observations, start: Shape | None = None) -> NoiseFit:
        member, rows = fit.ensemble.members[0], self.order[:_NOISE_ROWS].sort().values
        held_out, noise_var = member.posteriors[0].held_out(rows), fit.model.noise_var(member.x)
        return chooser.fit_noise(replace(whole, data=whole.data.take(rows)), held_out, noise_var, start)

    def _continued(self, earlier: Fitted, whole: Structure) -> Fitted | None:
        """A warm start keeps the earlier kernel and transform, if the new rows allow that."""
        if (before := earlier.model).data.layout != whole.data.layout:
            return None
        if self.request.chooses_kernel:
            whole = replace(whole, kernel=before.kernel, noise_free=before.rounding_margin < ROUNDING_MARGIN)
        if self.observations and self.observations.given.settings.transform == "auto":
            transform = before.likelihood.transform if isinstance(before.likelihood, Flexible) else None
            if transform and not transform.allows(whole.data.y.new_tensor(self.observations.ends)).all():
                return None
            whole = self.observations.transformed(whole, transform)
        if _shapes(before.space.slots) != _shapes(self._build(whole, self.request.solver).space.slots):
            return None
        reasons = {"warm": "The kernel and any transform of y are those of the fit before, since this is a warm start"}
        return self._with_noise(whole, named_logs(before, earlier.result.x), reasons, None)

    def _finished(
        self,
        structure: Structure,
        logs: Logs | None,
        reasons: Mapping[str, str],
        seen_rows: int | None = None,
        request: Request | None = None,
    ) -> Fitted:
        """With the plain Gaussian likelihood, if no part of the flexible one is in use."""
        if isinstance(likelihood := structure.likelihood, Flexible) and likelihood.is_plain:
            plain = Gaussian(*(likelihood.noise_var for _ in likelihood.given))
            data = replace(structure.data, observed=None, log_jacobian=None)
            structure = replace(structure, likelihood=plain, data=data)
        model = self._build(structure, self.request.solver)
        if (
            logs
            and isinstance(likelihood, Flexible)
            and not likelihood.noise.is_normal
            and "noise_var" not in model.space.fixed
        ):
            # The rows' weights stand in for the mixture only near this value, and say little about it themselves.
            model = replace(model, space=model.space.holding({"noise_var": logs["noise_var"]}))
        found = (request or self.request).learnt(model, None if logs is None else start_from(model, logs), seen_rows)
        return replace(found, reasons=_sentences(reasons))


def _first_ranks(
    stream: Stream, whole: Structure, transform: Transform | None, logs: Logs, kernels: Kernels | None
) -> tuple[Structure, Transform | None, Logs]:
    """The first rank's choices. All have the same sample, but different hardware may round a close call differently."""
    own = (
        astuple(whole.form),
        whole.noise_free,
        transform and transform.model_dump(),
        {n: v.tolist() for n, v in logs.items()},
    )
    form, noise_free, values, named = stream.gathered(own)[0]
    kernel = kernels.forms.kernel(Form(*form)) if kernels else whole.kernel
    whole = replace(whole, kernel=kernel, noise_free=noise_free, form=Form(*form))
    return whole, values and Transform(**values), {name: np.array(entries) for name, entries in named.items()}


def _sentences(reasons: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(reason for reason in reasons.values() if reason)
