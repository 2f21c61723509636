"""Doubts about a fit, each with what to try."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gpframe.errors import GPFrameError
from gpframe.inference.auto import AutoInference
from gpframe.parameters.naming import summand_labels
from gpframe.posterior.ensemble import latent_moments
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.values import ValueModel
from gpframe.report import validation
from gpframe.solvers.base import Uncertainty
from gpframe.solvers.contributions import Contribution

_PROBE_ROWS = 200
# A component is nothing if its mean square is under this multiple of its own variance, and under this
# share of the noise.
_SIGNIFICANT, _SMALL = 4.0, 0.25
# A kernel that beats pure noise by fewer nats than this has found nothing. Beyond this many rows, only
# the components are looked at.
_LEAST_EVIDENCE, _EVIDENCE_ROWS = 3.0, 4000


def concerns(fit: Fitted) -> list[str]:
    """What is worth a warning."""
    stalled = "The optimiser has not converged. Try starting values, firmer priors or a simpler kernel"
    return [stalled] * (not fit.result.converged) + list(fit.result.concerns)


def notes(fit: Fitted) -> list[str]:
    found, model = concerns(fit) + list(_at_bounds(fit)), fit.model
    found += attempted(validation.doubts, fit, "Leave-one-out predictions")
    if model.likelihood.has_noise:
        found += attempted(_empty_parts, fit, "The kernel's components")
        if (jitter := fit.ensemble.members[0].posteriors[0].jitter) > 0.01 * model.noise_var(fit.result.x):
            found.append(f"Jitter of {jitter:.2g} was added to the noise, against rounding")
    if (kept_as := model.data.kept_as) is not None:
        found.append(f"{len(kept_as) - len(model.data):,} rows are copies of others, and were counted once")
    return found


def averaging(fit: Fitted) -> str | None:
    """Under ``inference="auto"``, whether the predictions are averaged over the hyperparameters, and why."""
    if not isinstance(fit.method, AutoInference) or not len(fit.result.x):
        return None
    if len(fit.ensemble) == 1:
        return "Predictions are not averaged over the hyperparameters, since that would hardly change the intervals"
    return (
        f"Predictions are averaged over {len(fit.ensemble)} plausible settings of the hyperparameters, since the rows "
        "were too few to settle them. The table shows the most probable setting"
    )


def attempted(check: Callable[[Fitted], Iterable[str]], fit: Fitted, subject: str) -> list[str]:
    """A summary is needed most when a fit is broken, so a check that fails is one more doubt and not an error."""
    try:
        return list(check(fit))
    except (GPFrameError, ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
        return [f"{subject} could not be checked: {str(error).rstrip('.')}"]


def _at_bounds(fit: Fitted) -> Iterator[str]:
    space = fit.model.space
    names = [name for slot in space.free_slots for name in slot.entry_names()]
    for side, limits in zip(("lower", "upper"), space.box(), strict=True):
        for index in np.flatnonzero(np.abs(fit.result.x - limits) < 1e-3):
            yield f"{names[index]} is at its {side} bound. Check its prior, or fix it"


def _empty_parts(fit: Fitted) -> list[str]:
    model, posterior = fit.model, fit.ensemble.members[0].posteriors[0]
    data, labels = model.data, summand_labels(model.kernel)
    rows = data.X[:: math.ceil(len(data) / _PROBE_ROWS)]
    noise = model.noise_var(fit.result.x) + float(data.y_var.mean())
    empty = []
    for index, label in enumerate(labels):
        part = latent_moments(posterior, rows, Uncertainty.VARIANCE, Contribution(index, rows))
        size, doubt = float(part.mean.square().mean()), float(part.variance.mean())
        if size <= min(_SIGNIFICANT * doubt, _SMALL * noise):
            empty.append(label)
    if empty == labels or (fit.method and _evidence_over_noise(fit) < _LEAST_EVIDENCE):
        return ["The kernel finds no pattern: beyond the mean, the fit is all noise. Try other columns or kernels"]
    if "" in {node.label for node in model.kernel.walk()} and fit.reasons:  # Each term was kept on its evidence.
        return []
    if any(len(node.summands()) > 1 and not node.parts for node in model.kernel.walk()):  # Its terms come as one.
        return []
    return [f"The component {label!r} has collapsed to nearly nothing. Consider dropping it" for label in empty]


def _evidence_over_noise(fit: Fitted) -> float:
    model, n, q = fit.model, fit.model.data.rows, fit.model.mean.size
    uneven = model.data.y_var.any() or model.data.noise_scale is not None or isinstance(model, ValueModel)
    if not model.likelihood.conjugate or uneven or model.data.stream or not q < n <= _EVIDENCE_ROWS:
        return math.inf
    variance = float(model.with_mean_at(fit.result.x).residual.square().sum()) / (n - q)
    white = -0.5 * (n - q) * (math.log(2 * math.pi * max(variance, 1e-300)) + 1)
    white += 0.0 if model.data.log_jacobian is None else float(model.data.log_jacobian.sum())
    return fit.log_marginal_likelihood - white + 0.5 * q * math.log(2 * math.pi * n * model.mean.variance)
