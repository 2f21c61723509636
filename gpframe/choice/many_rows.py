"""Carry a choice from a sample to all the rows.

The solver compares the kernels again, since it sees finer detail, and the noise is learnt again from the whole fit.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from gpframe.choice.builder import Builder, sentences
from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, named_logs, start_from
from gpframe.choice.forms import Form
from gpframe.choice.kernels import Kernels
from gpframe.choice.observations import Observations, flexible, is_censored, needs_weights
from gpframe.choice.permitted import Permitted
from gpframe.choice.residuals import NoiseFit, Shape
from gpframe.data.streams import Stream
from gpframe.fitting.search import ModeFinder
from gpframe.inference.map import MAP
from gpframe.likelihoods.transforms import Transform
from gpframe.model.gaps import with_gap_noise
from gpframe.posterior.ensemble import latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Uncertainty

# The noise of a large table is learnt from this many rows, which show outliers as rare as one in a thousand.
_NOISE_ROWS = 3000
#: The kernels are compared again on a table with this many times the sample's rows, which may show finer detail.
DENSER = 2
#: Such a table's residuals are those of short distances, and the sample's those of long ones. So a verdict of either
#: that is to hold for both needs this many nats more.
DOUBT = 10.0
# Many rows are weighted and fitted again if the noise's size varies by this factor. Below it, that gains under a
# quarter of the function's error, which is itself small beside the noise.
_UNEVEN = 3.0
# They are weighted only if the noise is at least this share of the error in predicting a typical row.
_VISIBLE = 1 / 3


def on_all_rows(builder: Builder, whole: Structure, pilot: Candidate, kernels: Kernels | None) -> Fitted:
    request, chooser, seen_rows = builder.request, builder.observations, len(pilot.model.data)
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
    if kernels and len(whole.data) > DENSER * seen_rows and not (whole.data.stream or request.solver.low_rank):
        model = builder.build(whole, request.solver)
        if (finder := ModeFinder(model, builder.exact.climber(model))).is_pilot:
            logs, seen_rows = named_logs(model, finder.find(start_from(model, logs), seen_rows).x), len(whole.data)
        fitter = Fitter(lambda structure: builder.build(structure, request.solver), request.tick, pilot)
        kernels = replace(kernels, fitter=Permitted.of(fitter, request.solver, model.problem), doubt=DOUBT)
        first = fitter.climb(whole, pilot, logs)
        if first and (best := kernels.on_denser_rows(first)).model is not first.model:
            whole, logs, reasons = best.structure, best.logs, best.reasons
            seen_rows = max(seen_rows, len(best.model.data))
    return with_noise(builder, whole, logs, reasons, seen_rows)


def with_noise(
    builder: Builder, whole: Structure, logs: Logs, reasons: Mapping[str, str], seen_rows: int | None
) -> Fitted:
    """Fit all the rows, and learn the noise from that fit. If the rows should be weighted, fit them again."""
    request, chooser = builder.request, builder.observations
    if not chooser:
        return builder.finished(whole, logs, reasons, seen_rows)
    # A stream is read only once more, so its rows are never weighted.
    final = bool(request.method is None or not request.method.seeks_modes or whole.data.stream)
    found = builder.finished(whole, logs, reasons, seen_rows, request if final else replace(request, method=MAP()))
    noise, logs = _noise_of(builder, found, whole, chooser), named_logs(found.model, found.result.x)
    # Where noise is the lesser part of the error, what looks like outliers is the function's own uneven roughness.
    # Weighting it down would shrink the kernel's variance, and with it the intervals far from any row.
    uneven = (noise.has_outliers or noise.ratio > _UNEVEN) and noise.share > _VISIBLE
    matters = uneven or is_censored(whole)
    if matters and not whole.data.stream:
        held_out = found.ensemble.members[0].posteriors[0].rough_leave_one_out()
        del found
        whole, moved = chooser.weighted(whole, noise, held_out)
        found = builder.finished(whole, {**logs, **moved}, reasons)
        noise = _noise_of(builder, found, whole, chooser, noise.shape)
    elif not final:
        found = builder.finished(whole, logs, reasons)
    found = replace(found, reasons=sentences(chooser.explained(reasons, whole, noise)))
    if not needs_weights(whole, noise):
        return found
    # The last residuals describe new rows best, so they set the noise of predictions.
    shape = replace(noise.noise, level=noise.noise_var / found.model.noise_var(found.result.x))
    likelihood = chooser.given.decided(flexible(whole).transform, shape).resolved(whole.data.layout)
    data = replace(found.model.data, observed=whole.data.observed, log_jacobian=whole.data.log_jacobian)
    model = replace(found.model.fresh(), likelihood=likelihood, data=data)
    return replace(found, ensemble=replace(found.ensemble, model=model))


def _noise_of(
    builder: Builder, fit: Fitted, whole: Structure, chooser: Observations, start: Shape | None = None
) -> NoiseFit:
    member, rows = fit.ensemble.members[0], builder.order[:_NOISE_ROWS].sort().values
    held_out, noise_var = member.posteriors[0].held_out(rows), fit.model.noise_var(member.x)
    return chooser.fit_noise(replace(whole, data=whole.data.take(rows)), held_out, noise_var, start)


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
