"""The state of a fitted model, which an estimator swaps in whole or not at all."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpframe.devices import without_autocast
from gpframe.fitting.climb import Tick
from gpframe.inference.base import Inference, Result
from gpframe.inference.learn import Learnt
from gpframe.model.joint import Model
from gpframe.model.points import LatentPoint
from gpframe.posterior.ensemble import Ensemble, member_count
from gpframe.solvers.base import Need


@dataclass(frozen=True)
class Fitted:
    method: Inference | None
    result: Result
    ensemble: Ensemble
    #: What was chosen from the data and why, in a sentence each.
    reasons: tuple[str, ...] = ()

    @classmethod
    def of(cls, method: Inference | None, learnt: Learnt, tick: Tick) -> "Fitted":
        model, result = learnt.model, learnt.result
        points = result.representatives(member_count(model))
        if model.data.stream and result.draws is not None:
            points = np.vstack([result.x, points])  # The median's likelihood cannot be found later.
        ensemble = Ensemble.of(model, points, tick)
        if stream := model.data.stream:
            # Files may change and other ranks may leave, so a fitted model never goes back to them.
            stream.close()
        return cls(method, result, ensemble)

    @property
    def model(self) -> Model:
        return self.ensemble.model

    @functools.cached_property
    def checks_inputs(self) -> bool:
        """Whether the kernel or the mean function may refuse a row."""
        return self.model.kernel.checks_inputs() or self.model.mean_function.checks_inputs()

    @functools.cached_property
    @without_autocast
    def log_marginal_likelihood(self) -> float:
        first = self.ensemble.members[0]
        if not self.model.likelihood.conjugate:
            return LatentPoint(self.model.fresh(), self.result.x, Need.VALUE).log_marginal_likelihood
        posteriors = (
            first.posteriors if np.array_equal(first.x, self.result.x) else self.model.at(self.result.x).posteriors()
        )
        # A stream's Jacobian is estimated from its sample.
        data = self.model.data
        jacobian = 0.0 if data.log_jacobian is None else data.rows * float(data.log_jacobian.mean())
        return posteriors[0].log_marginal_likelihood() + jacobian

    @functools.cached_property
    def latest_scores(self) -> dict[float, Any]:
        """What ``loo`` last found, under the level that it was asked for."""
        return {}

    def components(self) -> list[Any]:
        """Copies of the kernel, the mean function and the likelihood at the learnt values."""
        # A constructor takes no noise of exactly zero, so that becomes the least positive number.
        params = np.nan_to_num(self.model.space.full(self.result.x), neginf=math.log(sys.float_info.min))
        found = [component.copy() for component in self.model.components]
        for component, own in zip(
            found, np.split(params, [self.model.mean_span.start, self.model.mean_span.stop]), strict=True
        ):
            if len(own):
                component.set_params(own)
        return [component.standardized({}) if component.real_scales() else component for component in found]

    def hyperparameters(self) -> dict[str, Any]:
        return self.model.space.named(self.model.space.full(self.result.x))

    def samples(self) -> dict[str, np.ndarray] | None:
        space = self.model.space
        if self.result.draws is None:
            return None
        return {name: v for name, v in space.named(space.full(self.result.draws)).items() if name not in space.fixed}
