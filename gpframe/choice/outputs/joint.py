"""Fit the joint model of a group: choose its terms on a sample of the rows, and then learn it from all of them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpframe.choice.candidates import Candidate, Logs, Structure, start_from
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.outputs.coupling import Coupling, Terms
from gpframe.choice.outputs.links import first_rows, noise_gains
from gpframe.errors import FactorizationError, InputError
from gpframe.fitting import newton
from gpframe.fitting.climb import Climber, Optimum
from gpframe.inference.base import Inference, Mode, Result
from gpframe.inference.learn import Learnt
from gpframe.inference.map import MAP
from gpframe.kernels.coupled import terms_of
from gpframe.model.joint import Model
from gpframe.model.points import Slope
from gpframe.posterior import loo
from gpframe.posterior.coupled import Group
from gpframe.posterior.ensemble import Ensemble, Member
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import EXACT_ROWS, Auto
from gpframe.solvers.base import Need, Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.kronecker import Kronecker, KroneckerPlan, grid_of

# Terms are compared on this many measurements, or with the Kronecker solver on this many rows.
_SAMPLE, _SAMPLE_ROWS = 600, 300
# The hyperparameters are learnt exactly from at most this many. The user's solver then conditions on all of them.
_LEARNT, _LEARNT_ROWS = 2500, 1500
# With fewer measurements than this, one Cholesky factorisation is quicker than the Kronecker solver.
_FEWEST_KRONECKER = 400
# A climb ends when a step promises this many nats for each hyperparameter: a sixth of a standard deviation in each.
_ENOUGH_EACH = 0.015
# A shape from a sample of the rows is kept unless all of them promise this many more nats for each output.
_ENOUGH_EACH_OUTPUT = 1.0
# A further term's priors lower the height of the mode by up to this many nats that its evidence gets back.
_PRIOR_HEIGHTS = 10.0
# Coupled noise is tried if the residuals of some pair are correlated by this many nats more than chance would give.
_NOISE_HINT = 2.0


@dataclass(frozen=True)
class Trial:
    """A joint model at its mode, on a sample of each output's rows."""

    terms: Terms
    candidate: Candidate
    places: Sequence[Tensor]


@dataclass(frozen=True)
class JointFit:
    """``ranks`` orders the user's rows, and every sample holds the first in that order."""

    coupling: Coupling
    ranks: Tensor

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every output was measured in the same rows."""
        return all(rows.equal(self.coupling.rows[0]) for rows in self.coupling.rows)

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether the Kronecker solver applies, and is the quicker."""
        parts, conjugate = self.coupling.parts, self.coupling.lead.model.likelihood.conjugate
        plain = conjugate and not any(data.known_noise.any() for data in parts)
        return self.is_complete and plain and self.coupling.measurements >= _FEWEST_KRONECKER

    def final_solver(self) -> Solver | None:
        """None if no exact solver will condition on outputs that share all their rows.

        Those gain little from each other, and less than an approximation of all of them at once would lose.
        """
        solver, parts = self.coupling.request.solver, self.coupling.parts
        if not self.is_complete:
            return solver
        if not isinstance(solver, Auto | Exact):
            return None
        if self.is_separable:
            return Kronecker() if len(parts[0]) <= EXACT_ROWS or isinstance(solver, Exact) else None
        return Exact() if self.coupling.measurements <= EXACT_ROWS else None

    def _places(self, measurements: int, rows: int) -> list[Tensor]:
        """Outputs with few rows keep them all, and the others share what is left."""
        counts = np.array([len(own) for own in self.coupling.rows])
        if not self.is_separable:
            measurements //= 1 if self.coupling.lead.model.likelihood.conjugate else 2
            caps = np.arange(1, min(counts.max(), measurements) + 1)
            rows = max(int((np.minimum(counts, caps[:, None]).sum(1) <= measurements).sum()), _SAMPLE // 20)
        return [first_rows(own, self.ranks, rows) for own in self.coupling.rows]

    def _climb(self, terms: Terms, logs: Logs, places: Sequence[Tensor], to_beat: float = -math.inf) -> Trial:
        request, data = self.coupling.request, self.coupling.data(places)
        model = self.coupling.model(terms, data, Kronecker() if self.is_separable else Exact(), logs)
        climber, x = Climber(model, np.random.default_rng(request.seed), request.tick), start_from(model, logs)
        tolerance = _ENOUGH_EACH * len(x)
        costly = self.is_separable and len(places[0]) > _SAMPLE_ROWS and not model.learns_mean
        best = _climb_coupling(model, x, tolerance) if costly else None
        if best is None or not best.converged:
            best = climber.climb(model, best.x if best else x, to_beat=to_beat, tolerance=tolerance)
        return Trial(terms, Candidate(Structure(model.kernel, model.likelihood, data), model, best), places)

    def on_sample(self) -> Trial:
        """With the shared function alone."""
        return self._climb(Terms(), self.coupling.first_logs(), self._places(_SAMPLE, _SAMPLE_ROWS))

    def completed(self, best: Trial) -> Trial:
        """With each further term that the data clearly support, if the kernel is ours to choose."""
        if not (coupling := self.coupling).request.chooses_kernel:
            return best
        if self._may_share_noise(best):
            reason = "The coupled outputs' noise is correlated within a row, which fits better by {}"
            best = self._rival(best, Terms(noise=True), coupling.with_shared_noise(best.candidate.logs), reason)
        if self.is_separable:
            return best
        reason = "Each coupled output also has a part of its own, with other length scales, which fits better by {}"
        return self._rival(best, replace(best.terms, own=True), coupling.with_own_terms(best.candidate.logs), reason)

    def _may_share_noise(self, trial: Trial) -> bool:
        model, request = trial.candidate.model, self.coupling.request
        if not model.likelihood.conjugate or model.data.y_var.any():
            return False
        if not (self.is_complete or isinstance(request.solver, Auto | Exact)):
            return False
        alpha, grid = trial.candidate.point.alpha(), grid_of(model.data.X)  # type: ignore[attr-defined]
        gains = np.triu(noise_gains(alpha[grid] * (grid >= 0)), 1)
        return bool(gains.max() > _NOISE_HINT + 2 * math.log(len(gains) - 1))

    def _rival(self, own: Trial, terms: Terms, logs: Logs, reason: str) -> Trial:
        try:
            if not (self.is_complete or isinstance(solver := self.coupling.request.solver, Auto | Exact)):
                self.coupling.model(terms, own.candidate.model.data, solver, logs)  # The solver may refuse the term.
            rival = self._climb(terms, logs, own.places, own.candidate.best.value - _PRIOR_HEIGHTS)
        except (FactorizationError, InputError):
            return own
        if not (gain := rival.candidate.evidence - own.candidate.evidence) > CLEAR:
            return own
        reasons = {**own.candidate.reasons, repr(terms): reason.format(nats(gain))}
        return replace(rival, candidate=rival.candidate.because(**reasons))

    def group(self, fit: Fitted) -> Group:
        return Group(fit, self.coupling.start.outputs, self.coupling.transforms, self.coupling.scales)

    def at_mode(self, trial: Trial) -> Group:
        """The trial as it stands, on its sample."""
        point = trial.candidate.point
        ensemble = Ensemble(trial.candidate.model, [Member(point.x, point.targets, point.posteriors())])
        return self.group(Fitted(MAP(), Result(point.x), ensemble))

    def learnt(self, trial: Trial) -> Trial:
        """Climbed to the top, on as many rows as are learnt from."""
        places = self._places(_LEARNT, _LEARNT_ROWS)
        if sum(map(len, places)) == len(trial.candidate.model.data):
            return trial
        found = self._climb(trial.terms, trial.candidate.logs, places)
        return replace(found, candidate=found.candidate.because(**trial.candidate.reasons))

    def finished(self, trial: Trial, method: Inference, solver: Solver) -> Group:
        """Run the inference method on the rows of a ``learnt`` trial, and condition on all the rows."""
        coupling, request = self.coupling, self.coupling.request
        model, best = trial.candidate.model, trial.candidate.best
        # Whether to average over the hyperparameters is a question for the output that has the fewest rows.
        rows = len(coupling.parts) * min(map(len, coupling.parts))
        mode = Mode(model, best.x, best.information, best.converged, rows)
        is_final = isinstance(solver, Auto | Exact | Kronecker) and len(model.data) == coupling.measurements
        if best.point and is_final and not method.seeks_modes:
            best.point.spare()
        result = method.run(mode, np.random.default_rng([request.seed]), request.tick)
        if not is_final:
            model = coupling.model(trial.terms, coupling.data(), solver, trial.candidate.logs).settled(result.x)
        fit = Fitted.of(method, Learnt(model, result), request.tick)
        return self.group(replace(fit, reasons=tuple(trial.candidate.reasons.values())))


def _climb_coupling(model: Model, x: np.ndarray, tolerance: float) -> Optimum:
    """With the kernel's shape held, so that one eigendecomposition serves every step.

    It has converged only if moving the shape too would gain too little to be worth another.
    """
    plan, (low, high) = model.plan, model.space.box()
    assert isinstance(plan, KroneckerPlan)
    held = model.space.free < terms_of(model.kernel)[0].shape.num_params()
    low[held] = high[held] = x[held]
    plan.holds_shape = True
    best = newton.maximize(model.at, x, (low, high), tolerance)
    plan.holds_shape = False
    slope = (point := model.at(best.x, Need.CURVATURE)).slope()
    assert slope.information is not None
    enough = max(_ENOUGH_EACH_OUTPUT * plan.grid.shape[1], tolerance)
    return Optimum(best.x, point.value, promised(slope) < enough, slope.information, point)


def promised(slope: Slope) -> float:
    """The nats that a Newton step would gain."""
    assert slope.information is not None
    return float(0.5 * slope.gradient @ np.linalg.lstsq(slope.information, slope.gradient)[0])


def left_out_scores(fit: Fitted, only: Tensor | None = None) -> np.ndarray:
    """The log density of each row, or of those in ``only``, given the others and in the user's units."""
    member = fit.ensemble.members[0]
    return loo.at_one_setting(fit.model, member.x, member.posteriors, only).log_density.numpy(force=True)


def observed_view(group: Group, place: int) -> Fitted:
    """For leaving rows out, which needs no row numbers."""
    return group.view(place, lambda X: -1 - torch.arange(len(X), device=X.device))
