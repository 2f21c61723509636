"""Where a climb on values and slopes starts, as the slopes themselves suggest."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure, start_from
from gpframe.choice.forms import Forms
from gpframe.data.dataset import Data
from gpframe.data.runs import Runs
from gpframe.errors import FactorizationError
from gpframe.fitting.trials import FINE_STEP, LENGTH_STEP, Trial, Trials, highest, is_rugged
from gpframe.kernels.tangents import along
from gpframe.kernels.unskewed import Unskewed
from gpframe.model.joint import Model

# A climb starts with this much less noise than is typical, in logs. It raises a noise more quickly than it lowers one.
_QUIETER = 4.0
# A column is tried on a log scale if that evens out its slopes by this many nats a run.
_EVENER = 0.05
# A rival that starts this many nats a row behind is not climbed. In trials, none that won had been behind by 0.5.
_HOPELESS = 0.75
# The log scale straightens out at this share of the value nearest to zero, so that it is defined beyond the data too.
_STRAIGHT = 0.1


def fitted_runs(model: Model) -> Runs:
    """A model's runs, after any transform of y."""
    runs = Runs.of(replace(model.data, observed=None))
    return replace(runs, table=runs.table / runs.table.new_tensor([1.0, *model.likelihood.settings.steps]))


def log_jacobian(structure: Structure) -> float:
    """What turns its model's log density into that of the user's own values and slopes."""
    assert structure.data.log_jacobian is not None
    return float(structure.data.log_jacobian.sum())


def forms_for(runs: Runs) -> Forms:
    """A column may take a log scale if it is skewed, or if its slopes fall off like 1/x, as those of log x do."""
    forms, counts = Forms(Data(runs.X, runs.y, runs.y_var, runs.layout)), (~runs.table.isnan()).sum(0)[1:].cpu().numpy()
    for column in np.flatnonzero(runs.log_scale_gains() > _EVENER * np.maximum(counts, 1)).tolist():
        x = runs.X[:, runs.layout.sources.index(column)]
        forms.offer_log_scale(column, 0.0, _STRAIGHT * float(x.abs().min()), float(x.median()))
    return forms


class Screening(Fitter):
    """Scales a rival's variances to fit before it climbs, and spares the climb if it is then hopelessly behind."""

    def climb(
        self, structure: Structure, before: Candidate, moved: Logs | None = None, to_beat: float = -math.inf
    ) -> Candidate | None:
        model = self.build(structure)
        trials = Trials(model, model)
        trial = trials.score(model.space.full(start_from(model, {**before.logs, **(moved or {})})))
        if not trial.value > to_beat - _HOPELESS * len(model.data):
            return None
        try:
            end = self.climber(model).climb(model, trials.free_logs(trial.logs), to_beat=to_beat)
        except FactorizationError:
            return None
        return Candidate(structure, model, end, before.reasons)


class Start:
    """A structure, and where climbs on it start."""

    def __init__(self, fitter: Fitter, structure: Structure) -> None:
        self.fitter, self.structure, self.model = fitter, structure, fitter.build(structure)
        self.trials = Trials(self.model, self.model)
        runs = fitted_runs(self.model)
        if isinstance(warp := self.model.kernel.parts[0], Unskewed) and warp.columns is None:
            X, stretches = along(warp.transform, runs.X, torch.ones_like(runs.X), False)
            runs = runs.rescaled(X, stretches)
        runs = runs.detrended() if structure.form.trend or self.model.mean.size > 1 else runs
        #: The logs of the length scales at which an RBF's slopes would have the size that was seen.
        self.lengths = np.log(runs.steps())
        #: The log of the share of y's variance that a trend leaves to the main term.
        self.variance = math.log(runs.unit() ** 2 / self.model.signal_variance) if structure.form.trend else 0.0

    def trial(self, stretches: int = 0) -> Trial:
        """With length scales a little longer than those, and then this many steps of the usual grid longer still."""
        model, logs = self.model, self.model.space.from_data.copy()
        logs[model.likelihood_span] += self.variance - _QUIETER
        for slot in model.space.free_slots:
            if slot in self.trials.lengths:
                by_column = slot.size == len(self.lengths) and slot.owner.layout == model.kernel.parts[0].input_layout
                logs[slot.span] = (self.lengths if by_column else logs[slot.span]) + FINE_STEP + stretches * LENGTH_STEP
            elif slot.name == "signal_var":
                logs[slot.span] += self.variance
        return self.trials.score(logs)

    def score(self) -> float:
        """That of one trial, on a scale that is the same for every transform of y."""
        return self.trial().value + log_jacobian(self.structure)

    def climbed(self) -> Candidate:
        """Where there is more to find than one set of length scales, the usual search competes with the climb."""
        model, trials, space, found = self.model, self.trials, self.model.space, []
        starts = [highest(map(self.trial, (-1, 0, 1)))[0].logs] if len(space.free) else []
        if any(slot.name in model.chosen for slot in space.free_slots):
            given = [slot.name in model.chosen for slot in space.slots for _ in range(slot.size)]
            starts.append(np.where(given, space.given, starts[0]))
        for logs in starts:
            with contextlib.suppress(FactorizationError):
                end = self.fitter.climber(model).climb(model, trials.free_logs(logs))
                found.append(Candidate(self.structure, model, end))
        if not found or len(trials.lengths) != 1 or any(map(is_rugged, trials.shapes)) or space.own_priors:
            found.append(self.fitter.search(self.structure))
        return max(found, key=lambda candidate: candidate.best.value)
