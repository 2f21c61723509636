"""The log joint at one setting of the hyperparameters, its gradient, and the posteriors there."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gpframe.likelihoods.base import Likelihood
from gpframe.model import mean_fit, noise_slopes
from gpframe.model.latent import classes, laplace, variational
from gpframe.model.latent.ascent import Ascent
from gpframe.solvers.base import Need, Posterior, Targets
from gpframe.solvers.factorization import Factorization

if TYPE_CHECKING:
    from gpframe.model.joint import Model


# A likelihood's noise stays above this share of the mean's prior variance, and so clear of the solvers' own floor.
_LEAST_NOISE = 1e-10
# The classes share the hyperparameters, so these are learnt from the largest classes alone: as many as make this many
# latent values, within these limits.
_TUNING_VALUES, _FEWEST_TUNING_CLASSES, _MOST_TUNING_CLASSES = 24_000, 12, 32


@dataclass(frozen=True)
class Slope:
    """A gradient, and perhaps a positive estimate of minus the Hessian."""

    gradient: np.ndarray
    information: np.ndarray | None = None
    rough: bool = False


class Point:
    """The log joint at one point. Ask for its slope or its posteriors, not both.

    Attributes:
        local: The model with its mean function at this point.
    """

    local: Model

    def __init__(self, model: Model, x: np.ndarray, log_likelihood: float) -> None:
        self.model, self.x = model, x
        self.value = log_likelihood + model.space.log_prior(x)

    @property
    def targets(self) -> Sequence[Targets]:
        """What the Gaussian solver is given for each latent function's posterior."""
        raise NotImplementedError

    def spare(self) -> None:
        """Leave it with the model, which will be conditioned here."""
        self.model.spare_points[self.x.tobytes()] = self

    def _likelihood_slope(self, rough: bool) -> Slope:
        """Of the log marginal likelihood, in the whole flat vector."""
        raise NotImplementedError

    def posteriors(self) -> list[Posterior]:
        raise NotImplementedError

    def slope(self, rough: bool = False) -> Slope:
        """Of the log joint, in the free values."""
        space, found = self.model.space, self._likelihood_slope(rough)
        if (information := found.information) is not None:
            information = information[space.free[:, None], space.free] + space.prior_precision(self.x)
        return Slope(found.gradient[space.free] + space.prior_gradient(self.x), information, found.rough)

    def _mean_gradient(self, rows: Tensor, by_basis: Tensor, by_offset: Tensor) -> np.ndarray:
        model = self.model
        return mean_fit.gradient(self.local.mean, model.data.X, model.guess, rows, by_basis, by_offset).cpu().numpy()


class GaussianPoint(Point):
    def __init__(self, model: Model, x: np.ndarray, need: Need) -> None:
        self.local, self._targets, self._need = model.with_mean_at(x), model.targets(x), need
        self.evaluation = self.local.plan.at(model.kernel_logs(x), self._targets, need)
        self.log_marginal_likelihood = self.evaluation.value
        super().__init__(model, x, self.evaluation.value)

    @property
    def targets(self) -> Sequence[Targets]:
        return [self._targets]

    def _likelihood_slope(self, rough: bool) -> Slope:
        model, evaluation, size = self.model, self.evaluation, len(self.model.space.given)
        of_mean = None  # Without solves, the curvature of a learnt mean is left to the optimiser.
        if model.learns_mean and self._need is Need.CURVATURE and isinstance(evaluation, Factorization):
            of_mean = mean_fit.information(evaluation).cpu().numpy()  # Before the gradient overwrites the factor.
        found = evaluation.rough_gradient() if rough else evaluation.gradient()
        # The solver's derivatives are in the kernel's values and in the noise variance.
        gradient, information, kernel = np.zeros(size), None, slice(len(model.anchor))
        gradient[kernel], noise = found.kernel.tolist(), (model.likelihood, model.data.X, self._targets, found)
        gradient[model.likelihood_span] = noise_slopes.gradient(*noise)
        if model.learns_mean:
            by_basis = evaluation.basis_gradient(found).double()
            gradient[model.mean_span] = self._mean_gradient(model.data.X, by_basis, torch.zeros_like(model.data.y))
        if found.information is not None and (of_mean is not None or not model.learns_mean):
            given, (common, rest) = found.information.cpu().numpy(), noise_slopes.curvature(*noise)
            information, own = np.zeros((size, size)), model.likelihood_span
            information[kernel, kernel] = given[:-1, :-1]
            information[kernel, own] = given[:-1, -1:] * common
            information[own, kernel] = information[kernel, own].T
            information[own, own] = given[-1, -1] * common * common[:, None] + rest
            if model.learns_mean:
                information[model.mean_span, model.mean_span] = of_mean
        return Slope(gradient, information, found.rough)

    def alpha(self) -> Tensor | None:
        """K⁻¹ times y less its fitted mean, if the solver can say. It is each row's residual over its noise."""
        return self.evaluation.alpha if isinstance(self.evaluation, Factorization) else None

    def posteriors(self) -> list[Posterior]:
        return [self.evaluation.posterior()]


def tuning_outputs(outputs: Sequence[Tensor]) -> list[int]:
    """Which latent functions the hyperparameters are learnt from. Each is fitted to all the rows."""
    most = min(max(_TUNING_VALUES // len(outputs[0]), _FEWEST_TUNING_CLASSES), _MOST_TUNING_CLASSES)
    if len(outputs) <= most:
        return list(range(len(outputs)))
    # The first is always among them, since the search looks for patterns in its residuals.
    sizes = torch.stack([*outputs]).sum(1).tolist()
    # Neighbouring labels are often alike, so classes of one size are taken in a shuffled order.
    others = (np.random.default_rng(0).permutation(len(outputs) - 1) + 1).tolist()
    return [0, *sorted(others, key=lambda index: -sizes[index])[: most - 1]]


class LatentPoint(Point):
    """The latent functions are independent given the hyperparameters, so their evidence adds.

    They are fitted one after another, so that only one factor is held. The posteriors of many classes share their work.
    """

    def __init__(self, model: Model, x: np.ndarray, need: Need) -> None:
        self.model, self.local, self._logs = model, model.with_mean_at(x), model.kernel_logs(x)
        self._params = model.data.y.new_tensor(model.space.full(x)[model.likelihood_span])
        self._slopes, self._kept, total = list[Slope](), list[Ascent](), 0.0
        for ascent, value in self._modes(need, 0, tuning=True):
            total += value
            if need is not Need.VALUE:
                self._slopes.append(self._slope_at_mode(ascent))
            elif ascent.plan is self.local.plan and len(model.likelihood.outputs(model.data.y[:1])) == 1:
                self._kept.append(ascent)  # Conditioning goes on from this mode, with its factor.
        super().__init__(model, x, total)

    def _bound(self, params: Tensor) -> Likelihood:
        if not len(params):
            return self.model.likelihood
        if self.model.likelihood.has_noise:
            floor = params.new_tensor(2 * math.log(_LEAST_NOISE * self.model.mean.variance))
            params = torch.cat([params[:-1], torch.logaddexp(2 * params[-1:], floor) / 2])
        return self.model.likelihood.bind(params)

    def _modes(self, need: Need, group: int, tuning: bool = False) -> Iterator[tuple[Ascent, float]]:
        """Each latent function at its mode on one group of rows, and its evidence there."""
        model, likelihood, (plan, rows) = self.model, self._bound(self._params), self.local.plan.groups()[group]
        outputs = likelihood.outputs(model.data.y[rows])
        log_exposure = None if model.data.log_exposure is None else model.data.log_exposure[rows]
        for index in tuning_outputs(outputs) if tuning else range(len(outputs)):
            y = outputs[index]
            if (start := model.latest_targets.get((group, index))) is None:
                known = torch.full_like(y, model.signal_variance / 4)
                start = Targets(model.guess[rows] if len(outputs) == 1 else 4 * y - 2, known)
            ascent = Ascent(plan, likelihood, self._logs, y, start, log_exposure)
            value = laplace.evidence(ascent, need)
            model.latest_targets[group, index] = ascent.targets
            yield ascent, value
        if plan is not self.local.plan:
            plan.clear_cache()

    def _slope_at_mode(self, ascent: Ascent) -> Slope:
        model, size = self.model, len(self.model.space.given)
        gradient, of_mean = np.zeros(size), np.empty((0, 0))
        moving = laplace.Sensitivity(ascent, self._bound, self._params)
        gradient[model.likelihood_span] = moving.likelihood_gradient().cpu().numpy()
        if model.learns_mean:
            gradient[model.mean_span] = self._mean_gradient(ascent.plan.problem.X, *moving.mean_gradients())
            of_mean = mean_fit.information(ascent.gaussian).cpu().numpy()
        found, kernel = ascent.gaussian.shifted_gradient(moving.u), slice(len(model.anchor))
        gradient[kernel] = found.kernel.cpu().numpy()
        if found.information is None:
            return Slope(gradient)
        information = np.zeros((size, size))
        if model.learns_mean:
            information[model.mean_span, model.mean_span] = of_mean
        information[kernel, kernel] = found.information[kernel, kernel].cpu().numpy()
        information[model.likelihood_span, model.likelihood_span] = moving.likelihood_information()
        return Slope(gradient, information)

    @property
    def _groups(self) -> range:
        return range(len(self.local.plan.groups()))

    @property
    def log_marginal_likelihood(self) -> float:
        """Of all the rows and classes, where the value may be that of those to tune on."""
        return sum(value for group in self._groups for _, value in self._modes(Need.VALUE, group))

    def _likelihood_slope(self, rough: bool) -> Slope:
        parts = self._slopes or LatentPoint(self.model, self.x, Need.GRADIENT)._slopes
        curvatures = [part.information for part in parts if part.information is not None]
        return Slope(
            np.add.reduce([part.gradient for part in parts]), np.add.reduce(curvatures) if curvatures else None
        )

    @functools.cached_property
    def targets(self) -> Sequence[Targets]:
        if self._kept:
            return [variational.refine(self._kept.pop())]
        outputs = self.model.likelihood.outputs(self.model.data.y)
        if classes.kept_rows(self.local.plan, len(outputs)):
            return classes.sites(self.local.plan, self._bound(self._params), self._logs, torch.stack(outputs))
        found = [[variational.refine(ascent) for ascent, _ in self._modes(Need.CURVATURE, g)] for g in self._groups]
        rows = [rows for _, rows in self.local.plan.groups()]
        return [variational.Sites.joined([*parts], rows) for parts in zip(*found, strict=True)]

    def posteriors(self) -> list[Posterior]:
        return classes.posteriors(self.local.plan, self._logs, self.targets)
