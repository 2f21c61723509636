"""The slopes of a fitted model's prediction, and their uncertainty."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg
from gpframe.data.columns import Column
from gpframe.data.layout import Layout
from gpframe.data.slopes import indexed, require_no_sequences, slope_places
from gpframe.errors import InputError, warn
from gpframe.kernels.base import Kernel
from gpframe.kernels.derivatives import USE_SMOOTH, WithDerivatives
from gpframe.kernels.smoothness import Variogram
from gpframe.kernels.tangents import along, gradient_of, needs_graph
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.means import MeanBasis
from gpframe.moments import Moments
from gpframe.posterior.ensemble import Member, latent_moments
from gpframe.posterior.fillings import Rows
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.values import ValuePosterior
from gpframe.solvers.base import Posterior, Uncertainty
from gpframe.solvers.contributions import Contribution

# Gauss-Hermite nodes and weights for averages over the latent function, where a link or a transform bends it.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
# Noise in y below this share of its variance is taken for a simulator's own detail. Few measurements are so exact.
_NO_NOISE = 1e-6
# Differences are taken for this many rows at once, since they need the rows' whole covariance.
_ROWS_AT_ONCE = 128


@torch.inference_mode(False)
def predict(fit: Fitted, X: Tensor, with_variance: bool, log_exposure: Tensor | None, chosen: bool) -> Moments:
    """The slope of the predicted mean along each of the table's columns, and the variance of the true slope.

    X holds rows in the model's own layout. Dates have slopes per day. A category or a missing cell has NaN.
    Along a column in which the kernel is rough, the variance is infinite if that kernel was ``chosen`` from the data,
    and is refused if the user named it.
    """
    model, rows = fit.model, X.to(fit.model.space.device, copy=True)
    require_no_sequences(layout := model.data.layout)
    if not (places := slope_places(layout)):
        raise InputError("predict_gradient needs a column of numbers or dates, but all of X's are categories")
    offset = rows.new_zeros(len(rows)) if log_exposure is None else log_exposure.to(rows.device, copy=True)

    def by_column(values: Tensor, columns: Mapping[int, int]) -> Tensor:
        table = values.new_full((len(rows), len(layout.columns)), math.nan)
        table[:, list(places)], table[:, list(columns)] = math.inf, values
        missing = rows[:, [layout.sources.index(column) for column in range(len(layout.columns))]].isnan()
        return table.masked_fill(missing, math.nan).to(X.device)

    mean = by_column(_means(fit, rows, offset)[:, list(places.values())], places)
    if not with_variance:
        return Moments(mean)
    kernel = WithDerivatives(model.problem.kernel).resolved(Layout((*layout.columns, Column())))
    rough = kernel.bind(model.kernel_logs(fit.result.x)).rough_columns(model.data.X)
    if reason := next(iter(rough.values()), None):
        if not chosen:
            raise InputError(f"{reason}. {USE_SMOOTH}. Without return_std, you get the slope of the predicted mean")
        warn(f"The data look rough, so some slopes have an infinite std. The chosen {reason}. {USE_SMOOTH}")
    smooth = {column: place for column, place in places.items() if column not in rough}
    return Moments(
        mean, by_column(_variances(fit, kernel, rows, smooth, offset, chosen) if smooth else rows[:, :0], smooth)
    )


def _means(fit: Fitted, X: Tensor, offset: Tensor) -> Tensor:
    """By autograd on the prediction itself. Its graph holds every member's share of a chunk of rows."""
    cost = len(fit.ensemble) * fit.ensemble.members[0].posteriors[0].row_cost()
    keep, found = needs_graph(X), []
    with torch.enable_grad():
        for span in linalg.spans(len(X), linalg.chunk_rows(cost, X.device)):
            rows = X[span] if keep else X[span].detach().requires_grad_()
            mean = fit.ensemble.moments(rows, Uncertainty.NONE, False, None, offset[span]).mean
            found.append(gradient_of(mean, rows, keep))
    return torch.cat(found)


def _variances(
    fit: Fitted, kernel: WithDerivatives, X: Tensor, places: Mapping[int, int], offset: Tensor, chosen: bool
) -> Tensor:
    model = fit.model
    bends = model.likelihood.transforms_y or not model.likelihood.additive

    def of_member(member: Member, likelihood: Likelihood, rows: Tensor, own: Rows) -> Moments:
        posterior = member.posteriors[0]
        if isinstance(posterior, ValuePosterior) and isinstance(likelihood, SlopeNoise):
            found = _as_observed(posterior, likelihood, rows, places)
            if chosen:
                found = found.plus_variance(_misfit(posterior, likelihood, rows, places))
        else:
            bound = kernel.bind(model.kernel_logs(member.x))
            found = _side_by_side([_latent_slope(posterior, bound, rows, *where) for where in places.items()])
        return _through_link(posterior, likelihood, rows, offset[own], [*places.values()], found) if bends else found

    return fit.ensemble.averaged(X, Uncertainty.VARIANCE, of_member).variance


def _side_by_side(columns: Sequence[Moments]) -> Moments:
    return Moments(torch.stack([one.mean for one in columns], 1), torch.stack([one.variance for one in columns], 1))


def _as_observed(posterior: ValuePosterior, noise: SlopeNoise, X: Tensor, places: Mapping[int, int]) -> Moments:
    """A model with observed slopes predicts them as it does any other row."""
    found = _side_by_side([latent_moments(posterior.inner, indexed(X, k + 1), Uncertainty.VARIANCE) for k in places])
    steps = X.new_tensor(noise.settings.steps)[list(places)]
    return Moments(found.mean / steps, found.variance / steps**2)


def _misfit(posterior: Posterior, noise: SlopeNoise, X: Tensor, places: Mapping[int, int]) -> Tensor:
    """The part of the observed slopes' noise that may be the function's own detail, which a smooth kernel misses.

    Real detail would move the values too. So it is at most the slope that their uncertainty leaves room for.
    """
    unexplained = noise.noise_var.clamp_max(_NO_NOISE * posterior.problem.mean.variance)
    variance = latent_moments(posterior, X, Uncertainty.VARIANCE).variance[:, None] + unexplained
    spreads = posterior.problem.X[:, list(places.values())].var(0, correction=0)
    return noise.slope_noise_var[list(places)].minimum(variance / spreads.where(spreads > 0, math.inf))


@dataclass(frozen=True, kw_only=True)
class _Slope(Contribution):
    """The latent function's slope along one column. Like a centred summand, it is linear in the function.

    Attributes:
        derivatives: The posterior's kernel, with its derivatives.
        place: Where the column's number lies in a row.
        asked: Gains an entry whenever a solver asks how this part relates to the function.
    """

    derivatives: Kernel
    column: int
    place: int
    asked: list[bool] = field(default_factory=list)

    def _along(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        V = torch.zeros_like(X).index_fill_(-1, torch.tensor(self.place, device=X.device), 1.0)
        return along(function, X, V, needs_graph(X))[1]

    def combine(self, linear: Callable[[int | None, Tensor], Tensor], X: Tensor, key: object = None) -> Tensor:
        self.asked.append(True)
        return self._along(lambda rows: linear(None, rows), X)

    def cross(self, kernel: Kernel, X: Tensor, others: Tensor, key: object = None) -> Tensor:
        self.asked.append(True)
        return self.derivatives.matrix(indexed(X, self.column + 1), indexed(others, 0))

    def variance(self, kernel: Kernel, X: Tensor) -> Tensor:
        return self.derivatives.diag(indexed(X, self.column + 1))

    def basis(self, mean: MeanBasis, X: Tensor) -> Tensor:
        return self._along(mean.basis, X)


def _latent_slope(posterior: Posterior, derivatives: Kernel, X: Tensor, column: int, place: int) -> Moments:
    """A posterior with its own way of predicting parts, such as a state-space one, is asked for differences."""
    part = _Slope(reference=posterior.problem.X[:1], derivatives=derivatives, column=column, place=place)
    found = latent_moments(posterior, X, Uncertainty.VARIANCE, part)
    if part.asked:
        return found
    step = torch.zeros_like(X[0])
    step[place] = Variogram(derivatives.parts[0], posterior.problem.X[-1]).difference_steps()[place]
    means, variances = [], []
    for rows in X.split(_ROWS_AT_ONCE):
        ends = torch.cat([rows - step, rows + step])
        joint = latent_moments(posterior, ends, Uncertainty.COVARIANCE)
        (low, high), (before, after) = joint.mean.chunk(2), ends[:, place].chunk(2)
        spread = joint.variance.diagonal().reshape(2, -1).sum(0) - 2 * joint.variance.diagonal(len(rows))
        means.append((high - low) / (after - before))
        variances.append(spread.relu() / (after - before) ** 2)
    return Moments(torch.cat(means), torch.cat(variances))


def _through_link(
    posterior: Posterior, likelihood: Likelihood, X: Tensor, offset: Tensor, places: Sequence[int], slopes: Moments
) -> Moments:
    """The moments of c'(f) f', where c(f) is the mean of y. f and f' are jointly normal.

    Their covariance is half the slope of f's variance. So at z standard deviations s from its mean, f leaves f' a
    normal whose mean has moved by z s', and whose variance is less by s'².
    """
    keep = needs_graph(X)
    with torch.enable_grad():
        rows = X if keep else X.detach().requires_grad_()
        latent = latent_moments(posterior, rows, Uncertainty.VARIANCE).shifted(offset)
        std_slopes = gradient_of(latent.std, rows, keep)[:, places]
        nodes, weights = (rows.new_tensor(values)[:, None, None] for values in (_NODES, _WEIGHTS / _WEIGHTS.sum()))
        own, gains = likelihood.at_rows(rows, latent.mean), []
        for node in _NODES.tolist():
            f = latent.mean + node * latent.std
            gains.append(gradient_of(own.observe(Moments(f, torch.zeros_like(f))).mean, f, keep))
    gain = torch.stack(gains)[..., None]
    given = gain * (slopes.mean + nodes * std_slopes)
    mean = (weights * given).sum(0)
    left = (slopes.variance - std_slopes**2).relu()
    return Moments(mean, (weights * ((given - mean) ** 2 + gain**2 * left)).sum(0))
