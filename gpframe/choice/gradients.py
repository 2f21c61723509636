"""A fit to values and slopes together.

The slopes show each column's length scale at once, so a climb from there replaces the search for modes. The default
chooses among smooth kernels, and may transform y, which changes its slopes by the chain rule.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from gpframe.choice.builder import sentences
from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, named_logs, start_from
from gpframe.choice.forms import Form, Forms
from gpframe.choice.kernels import CLEAR, Kernels, nats
from gpframe.choice.request import Request
from gpframe.choice.slope_models import SlopeBuilder
from gpframe.choice.slope_starts import Start, fitted_runs, forms_for, log_jacobian
from gpframe.data.runs import Runs
from gpframe.kernels.stationary import RBF
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.means import Mean
from gpframe.model.joint import Model
from gpframe.posterior import loo
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.values import ValueModel, ValuePosterior

# Candidates are compared on whole runs with about this many values and slopes, and on at least this many runs.
_SAMPLE_ROWS, _FEWEST_RUNS = 1000, 8
# A linear trend is tried if a column's slopes vary by less than this share of their mean. A stationary kernel follows
# them only with a huge variance, which would distort the other columns.
_NEARLY_CONSTANT = 0.05
# Slopes that vary too little to account for this share of y's variance are not worth a second search.
_NEGLIGIBLE = 1e-4
_WARM = "The kernel and any transform of y are those of the fit before, since this is a warm start"


def fit(request: Request, runs: Runs, mean: Mean) -> Fitted:
    """``mean`` is the function's own, as ``request.kernel`` is."""
    runs, kept_as = runs.distinct()
    builder, sample = SlopeBuilder(request, mean, runs), runs
    structure = builder.structure(request.kernel, builder.transforms()[0], runs)
    logs: Logs | None = None
    reasons: Mapping[str, str] = {}
    if request.method and (continued := _continued(builder)):
        (structure, logs), reasons = continued, {"warm": _WARM * request.chooses_kernel}
    elif request.method:
        if request.solver != "auto":  # It may refuse, and should do so before any work.
            builder.build(structure, request.solver)
        best = _chosen(builder, sample := _sample(runs, request.seed))
        structure, logs, reasons = best.structure, best.logs, best.reasons
    data = replace(_noise(structure).rows(runs), kept_as=kept_as)
    model = builder.build(replace(structure, data=data), request.solver)
    start = None if logs is None else start_from(model, logs)
    return replace(request.learnt(model, start, sample.rows), reasons=sentences(reasons))


def _noise(structure: Structure) -> SlopeNoise:
    assert isinstance(structure.likelihood, SlopeNoise)
    return structure.likelihood


def _sample(runs: Runs, seed: int) -> Runs:
    """A random sample, which has some values of y however rare those are."""
    if (count := max(len(runs) * _SAMPLE_ROWS // runs.rows, _FEWEST_RUNS)) >= len(runs):
        return runs
    order = np.random.default_rng(seed).permutation(len(runs))
    valued = order[~runs.y.isnan().cpu().numpy()[order]][:_FEWEST_RUNS]
    return runs.take(np.union1d(valued, order[:count]).tolist())


def _continued(builder: SlopeBuilder) -> tuple[Structure, Logs] | None:
    """A warm start keeps the earlier kernel and transform, if the new rows allow that."""
    request, runs = builder.request, builder.runs
    if not (request.earlier and isinstance(noise := (before := request.earlier.model).likelihood, SlopeNoise)):
        return None
    options = builder.transforms()
    if before.data.layout.columns[:-1] != runs.layout.columns or not noise.allows(runs):
        return None
    kernel = before.kernel.parts[0] if request.chooses_kernel else request.kernel
    structure = builder.structure(kernel, noise.transform if len(options) > 1 else options[0], runs)
    now, then = ([(s.name, s.shape) for s in m.space.slots] for m in (builder.build(structure, request.solver), before))
    return (structure, named_logs(before, request.earlier.result.x)) if now == then else None


def _chosen(builder: SlopeBuilder, sample: Runs) -> Candidate:
    request, fitter = builder.request, builder.fitter
    kernel = RBF(ard=True) if request.chooses_kernel else request.kernel
    plain, *others = (Start(fitter, builder.structure(kernel, one, sample)) for one in builder.transforms())
    space = plain.model.space  # The user's own variances are in y's own units.
    pinned = {slot.hyper.unit for slot in space.slots if slot.name in {*space.fixed, *space.own_priors}}
    start = max([plain, *others], key=Start.score) if others and not pinned & {"variance", "noise"} else plain
    if not request.chooses_kernel:
        return _or_untransformed(start.climbed(), plain)
    if (forms := forms_for(fitted_runs(start.model))).skewed:
        form = Form(math.inf, unskewed=True)
        logged = Start(fitter, replace(start.structure, kernel=forms.kernel(form), form=form))
        start = max(start, logged, key=Start.score)
    best = _or_untransformed(start.climbed(), plain)
    kernels = Kernels(fitter, forms, roughest=1.5)
    if doubtful := _takes_slopes_for_noise(best):
        best = max(best, fitter.search(best.structure).because(**best.reasons), key=lambda found: found.evidence)
    if best.model.mean.size == 1 and (doubtful or _has_constant_slope(best.model)):
        best = _with_trend(fitter, forms, best)
    return kernels.with_best_smoothness(kernels.with_best_columns(best))


def _has_constant_slope(model: Model) -> bool:
    slopes = fitted_runs(model).table[:, 1:]
    return bool((_variances(slopes) < (_NEARLY_CONSTANT * slopes.nanmean(0)) ** 2).any())


def _takes_slopes_for_noise(candidate: Candidate) -> bool:
    """Whether most of the variation in some column's slopes is put down to noise, where y would show it as signal."""
    runs, noise = fitted_runs(candidate.model), candidate.logs["slope_noise_var"]
    variances, spreads = _variances(runs.table[:, 1:]).cpu().numpy(), runs.spreads()
    matters = variances * spreads**2 > _NEGLIGIBLE * candidate.model.signal_variance
    return bool((matters & (np.exp(noise) > variances / 2)).any())


def _variances(table: Tensor) -> Tensor:
    """Of each column. NaN if it has fewer than two numbers."""
    counts = (~table.isnan()).sum(0)
    return (table - table.nanmean(0)).square().nansum(0) / (counts - 1).relu()


def _with_trend(fitter: Fitter, forms: Forms, own: Candidate) -> Candidate:
    """It gets a start of its own, since a steep trend may have hidden the curve around it."""
    form = replace(own.structure.form, trend=True)
    rival = Start(fitter, replace(own.structure, kernel=forms.kernel(form), form=form)).climbed()
    if not (gain := rival.evidence - own.evidence) > CLEAR:
        return own
    return rival.because(**own.reasons, trend=f"There is a linear trend, which fits better by {nats(gain)}")


def _or_untransformed(best: Candidate, plain: Start) -> Candidate:
    """A transform must beat y itself in evidence, and predict runs about as well."""
    if (transform := _noise(best.structure).transform) == _noise(plain.structure).transform:
        return best
    assert transform is not None
    lead = log_jacobian(best.structure) - log_jacobian(plain.structure)
    shift = math.log(plain.model.signal_variance / best.model.signal_variance)
    structure = replace(plain.structure, kernel=best.structure.kernel, form=best.structure.form)
    variances = [slot.name for slot in best.model.space.slots if slot.hyper.unit in ("variance", "noise")]
    moved = {name: best.logs[name] + shift for name in variances}
    rival = plain.fitter.climb(structure, best, moved, best.best.value + lead - CLEAR)
    if rival and (best.evidence + lead < rival.evidence + CLEAR or _run_density(best) < _run_density(rival) - CLEAR):
        return rival
    return best.because(transform=f"The model is of {transform.describe()}, which fits y and its slopes clearly better")


def _run_density(candidate: Candidate) -> float:
    """The log density of the values of y, each given the other runs. Slopes that are all but zero cannot sway it."""
    model, x = ValueModel.of(candidate.model), candidate.best.x
    found = loo.at_one_setting(model, x, [ValuePosterior(model, x, *candidate.point.posteriors())])
    return float(found.log_density.sum())
