"""A whole fit: choose what the user has left open, and then run the inference method.

A table's candidates are compared by exact fits of a sample of the rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpframe.choice.builder import Builder
from gpframe.choice.candidates import Candidate, Logs, Structure, named_logs
from gpframe.choice.forms import Forms
from gpframe.choice.kernels import Kernels
from gpframe.choice.many_rows import DENSER, DOUBT, on_all_rows, with_noise
from gpframe.choice.observations import needs_weights
from gpframe.choice.permitted import Permitted
from gpframe.choice.request import Request
from gpframe.choice.residuals import NoiseFit
from gpframe.choice.series import fit as series
from gpframe.data.dataset import Data
from gpframe.errors import InputError
from gpframe.fitting import checks
from gpframe.fitting.gaps import allowing_for_gaps
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import ROUNDING_MARGIN

# Candidates are compared on at most this many rows, on which an exact fit takes a fraction of a second.
_SAMPLE_ROWS = 1000
# With other likelihoods than the Gaussian a fit costs several times as much, so the sample is smaller.
_SAMPLE_ROWS_LATENT = 600
# With fewer rows than this beyond the mean's coefficients, no choice could have clear support.
_FEWEST_ROWS = 5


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

    checked, mode = checks.checked(build, data)
    if (model := allowing_for_gaps(checked)) is not checked or (request.method and request.method.seeks_modes):
        mode = None  # It is no longer the mode, or else the search has to meet the others too.
    if request.chooses_kernel or isinstance(likelihood, Flexible):
        return _chosen(Builder(request, model), None if mode is None else named_logs(model, mode))
    same = earlier and _shapes(earlier.model.space.free_slots) == _shapes(model.space.free_slots)
    return request.learnt(model, earlier.result.x if earlier and same else mode)


def _shapes(slots: Sequence[Slot]) -> list[tuple[str, tuple[int, ...]]]:
    return [(slot.name, slot.shape) for slot in slots]


def _chosen(builder: Builder, plain_mode: Logs | None) -> Fitted:
    """``plain_mode`` is that of the model with nothing chosen, if it is known."""
    request, data = builder.request, builder.plain.data
    whole = Structure(request.kernel, request.likelihood, data)
    if builder.observations:
        whole = builder.observations.transformed(whole, builder.observations.first_transform(data.y))
    if len(data) < builder.plain.mean.size + _FEWEST_ROWS or not (data.y != data.y[0]).any():
        return builder.finished(whole, None, {})
    if request.earlier and (continued := _continued(builder, request.earlier, whole)):
        return continued
    size = _SAMPLE_ROWS if request.likelihood.conjugate else _SAMPLE_ROWS_LATENT
    sample = replace(whole, data=whole.data.take(slice(None) if len(data) <= size else builder.order[:size]))
    fitter = Permitted.of(builder.exact, request.solver, builder.plain.problem)
    kernels = Kernels(fitter, Forms(sample.data)) if request.chooses_kernel else None
    first = builder.exact.search(sample, plain_mode if whole.data.y.equal(data.y) else None)
    best, noise = _on_sample(builder, first, kernels)
    if len(sample.data) < data.rows:
        return on_all_rows(builder, whole, best, kernels)
    best = kernels.or_trend_alone(best) if kernels else best  # Only here, since more rows may show a curve.
    structure, logs, reasons = best.structure, best.logs, best.reasons
    if builder.observations and noise and needs_weights(structure, noise):
        held = "noise_var" in builder.plain.space.fixed
        structure, moved = builder.observations.with_noise(
            structure, noise, noise.noise_var if held else best.noise_var
        )
        logs = {**logs, **moved}
    if builder.observations and noise:
        reasons = builder.observations.explained(reasons, structure, noise)
    return builder.finished(structure, logs, reasons)


def _on_sample(builder: Builder, first: Candidate, kernels: Kernels | None) -> tuple[Candidate, NoiseFit | None]:
    """The noise comes before most of the kernel, since outliers and an uneven spread would pass for roughness."""

    def first_steps(candidate: Candidate) -> Candidate:
        return kernels.with_best_columns(kernels.without_noise(candidate)) if kernels else candidate

    best, chooser = first_steps(first), builder.observations
    if not chooser:
        return kernels.completed(best) if kernels else best, None
    chooser = replace(chooser, doubt=DOUBT * (builder.plain.data.rows > DENSER * len(first.structure.data)))
    best, noise = chooser.best(builder.exact, best, first_steps)
    if not kernels or (completed := kernels.completed(best)).model is best.model:
        return completed if kernels else best, noise
    return chooser.settled(builder.exact, completed, chooser.noise_of(completed, noise.shape), rounds=1)


def _continued(builder: Builder, earlier: Fitted, whole: Structure) -> Fitted | None:
    """A warm start keeps the earlier kernel and transform, if the new rows allow that."""
    if (before := earlier.model).data.layout != whole.data.layout:
        return None
    if builder.request.chooses_kernel:
        whole = replace(whole, kernel=before.kernel, noise_free=before.rounding_margin < ROUNDING_MARGIN)
    if builder.observations and builder.observations.given.settings.transform == "auto":
        transform = before.likelihood.transform if isinstance(before.likelihood, Flexible) else None
        if transform and not transform.allows(whole.data.y.new_tensor(builder.observations.ends)).all():
            return None
        whole = builder.observations.transformed(whole, transform)
    if _shapes(before.space.slots) != _shapes(builder.build(whole, builder.request.solver).space.slots):
        return None
    reasons = {"warm": "The kernel and any transform of y are those of the fit before, since this is a warm start"}
    return with_noise(builder, whole, named_logs(before, earlier.result.x), reasons, None)
