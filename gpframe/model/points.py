"""The log joint at one setting of the hyperparameters, its gradient, and the posteriors there."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gpframe.model.latent import laplace, variational
from gpframe.model.latent.ascent import Ascent
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Targets
from gpframe.solvers.factorization import Factorization

if TYPE_CHECKING:
    from gpframe.model.joint import Model


@dataclass(frozen=True)
class Slope:
    """The log joint's gradient, and perhaps a positive estimate of minus its Hessian."""

    gradient: np.ndarray
    information: np.ndarray | None = None
    rough: bool = False


class Point:
    """The log joint at one point. Ask for its slope or its posteriors, not both."""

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

    def _derivatives(self, rough: bool) -> list[Gradient]:
        raise NotImplementedError

    def posteriors(self) -> list[Posterior]:
        raise NotImplementedError

    def slope(self, rough: bool = False) -> Slope:
        space, parts = self.model.space, self._derivatives(rough)
        gradient = np.add.reduce([[*part.kernel.tolist(), part.noise.sum().item()] for part in parts])
        chain = np.ones(len(gradient))
        chain[-1] = self.model.noise_var(self.x)
        information = None
        if curvatures := [part.information.cpu().numpy() for part in parts if part.information is not None]:
            information = (sum(curvatures) * chain * chain[:, None])[space.free[:, None], space.free]
            information += space.prior_precision(self.x)
        return Slope((gradient * chain)[space.free] + space.prior_gradient(self.x), information, parts[0].rough)


class GaussianPoint(Point):
    def __init__(self, model: Model, x: np.ndarray, need: Need) -> None:
        self._targets = model.targets(x)
        self._evaluation = model.plan.at(model.kernel_logs(x), self._targets, need)
        self.log_marginal_likelihood = self._evaluation.value
        super().__init__(model, x, self._evaluation.value)

    @property
    def targets(self) -> Sequence[Targets]:
        return [self._targets]

    def _derivatives(self, rough: bool) -> list[Gradient]:
        return [self._evaluation.rough_gradient() if rough else self._evaluation.gradient()]

    def alpha(self) -> Tensor | None:
        """K⁻¹ times y less its fitted mean, if the solver can say. It is each row's residual over its noise."""
        return self._evaluation.alpha if isinstance(self._evaluation, Factorization) else None

    def posteriors(self) -> list[Posterior]:
        return [self._evaluation.posterior()]


class LatentPoint(Point):
    """The latent functions are independent given the hyperparameters, so their evidence adds.

    They are fitted one after another, so that only one factor is held however many classes there are.
    """

    def __init__(self, model: Model, x: np.ndarray, need: Need) -> None:
        self.model, self._logs = model, model.kernel_logs(x)
        self._noise, self._found, total = model.data.y.new_tensor(model.noise_var(x)), [], 0.0
        for ascent, value in self._modes(need, *model.plan.groups()[0]):
            total += value
            if need is not Need.VALUE:
                self._found.append(laplace.derivatives(ascent, self._noise))
        super().__init__(model, x, total)

    def _modes(self, need: Need, plan: Plan, rows: Tensor) -> Iterator[tuple[Ascent, float]]:
        """Each latent function at its mode on one group of rows, and its evidence there."""
        model, likelihood = self.model, self.model.likelihood
        outputs = likelihood.outputs(model.data.y[rows])
        for index, y in enumerate(outputs):
            if (start := model.latest_targets.get((plan, index))) is None:
                known = torch.full_like(y, model.signal_variance / 4)
                start = Targets(likelihood.proxy(y) if len(outputs) == 1 else 4 * y - 2, known)
            ascent = Ascent(plan, likelihood, self._logs, y, self._noise, start)
            value = laplace.evidence(ascent, need)
            model.latest_targets[plan, index] = ascent.targets
            yield ascent, value
        if plan is not model.plan:
            plan.clear_cache()

    @property
    def log_marginal_likelihood(self) -> float:
        """Of all the rows, where the value may be that of the rows to tune on."""
        return sum(value for group in self.model.plan.groups() for _, value in self._modes(Need.VALUE, *group))

    def _derivatives(self, rough: bool) -> list[Gradient]:
        return self._found or LatentPoint(self.model, self.x, Need.GRADIENT)._found

    @functools.cached_property
    def targets(self) -> Sequence[Targets]:
        groups = self.model.plan.groups()
        found = [[variational.refine(ascent) for ascent, _ in self._modes(Need.CURVATURE, *group)] for group in groups]
        return [variational.Sites.joined([*parts], [rows for _, rows in groups]) for parts in zip(*found, strict=True)]

    def posteriors(self) -> list[Posterior]:
        return [self.model.plan.at(self._logs, targets, Need.VALUE).posterior() for targets in self.targets]
