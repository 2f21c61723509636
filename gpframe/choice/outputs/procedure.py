"""A whole fit of several outputs.

Each output is fitted alone, and those that prove related are then fitted together. An output keeps its separate fit
unless the joint one predicts its left-out rows about as well or better, so that no output is hurt by the others.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.outputs import links, many
from gpframe.choice.outputs.coupling import Coupling, Start
from gpframe.choice.outputs.joint import JointFit, Trial, left_out_scores, observed_view
from gpframe.choice.outputs.links import Alone
from gpframe.choice.request import Request
from gpframe.data.outputs import Table
from gpframe.errors import FactorizationError
from gpframe.inference.base import Inference
from gpframe.inference.map import MAP
from gpframe.kernels.timeseries import TimeSeries
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.transforms import Transform
from gpframe.model import scales
from gpframe.posterior.coupled import Group
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs
from gpframe.text import listed

#: Fits one output alone, by this inference method.
FitAlone = Callable[[int, Inference | None], Fitted]

# Joint and separate fits are compared on at most this many rows of each output.
_COMPARED_ROWS = 1000
# A separate fit that is ahead by this many standard errors is used, however strong the link.
_STANDARD_ERRORS = 1.5
# Correlations are guessed from this many rows of each output.
_GUESS_ROWS = 300
# A joint fit's cost grows as the cube of its outputs. Beyond this many, more of them add time and hardly any accuracy.
_MOST_TOGETHER = 50
# Many outputs are tried together this often, each time without those that did not belong.
_ATTEMPTS = 4
# This share of many outputs may stay in their group, though they would do better alone, without misleading it.
_FEW = 0.2
# Unrelated outputs share a shape only to save time. With fewer rows than this, separate fits are quick anyway.
_ROWS_TO_SHARE = 500
# An output's noise starts at no more than this share of its variance. With few rows, its own fit may be all noise.
_MOST_NOISE = 0.2


def fit(request: Request, table: Table, fit_alone: FitAlone) -> Outputs:
    if request.method is None:
        separate = {output: fit_alone(output, None) for output in range(len(table.names))}
        reason = "Nothing is learnt, so the outputs are independent, each with the hyperparameters as given"
        return Outputs(table, separate, [], np.eye(len(separate)), (reason,))
    return _Procedure(request, request.method, table, fit_alone, links.ranks_of(table, request.seed)).run()


@dataclass
class _Procedure:
    request: Request
    method: Inference
    table: Table
    fit_alone: FitAlone
    ranks: Tensor
    groups: list[Group] = field(default_factory=list)
    #: The outputs that a group predicts.
    served: set[int] = field(default_factory=set)
    reasons: list[str] = field(default_factory=list)
    _alone: dict[int, Alone] = field(default_factory=dict)
    #: Each set of outputs that was too large for one group, as its batches.
    _split: list[list[list[int]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.correlation = np.eye(len(self.table.names))
        #: Choices are made at the mode. A method that costs far more runs only on the fits that are kept.
        self.quick = MAP() if self.method.seeks_modes else self.method

    def alone(self, output: int) -> Alone:
        if output not in self._alone:
            self._alone[output] = Alone.of(self.fit_alone(output, self.quick), self.table, output)
        return self._alone[output]

    def run(self) -> Outputs:
        outputs = range(len(self.table.names))
        together = [t for batch in self._batches(many.candidates(self.request, self.table)) for t in self._many(batch)]
        rest = {output: self.alone(output) for output in outputs if output not in together}
        related = links.groups_of(self.table, rest, self.ranks)
        for group in related:
            for batch in self._batches(list(group)):
                self._couple({output: group[output] for output in batch})
        if apart := [output for output in rest if not any(output in group for group in related)]:
            self._note(apart, "No other output clearly tells anything about {}, so there is no coupling")
        separate = {
            output: self.alone(output).fit if self.quick is self.method else self.fit_alone(output, self.method)
            for output in outputs
            if output not in self.served
        }
        found = Outputs(self.table, separate, self.groups, self.correlation, tuple(self.reasons))
        for batches in self._split:
            self._correlate_predictions(found, batches)
        return found

    def _batches(self, outputs: list[int]) -> list[list[int]]:
        count = math.ceil(len(outputs) / _MOST_TOGETHER)
        batches = [outputs[start::count] for start in range(count)]
        if count > 1:
            self._split.append(batches)
            self.reasons.append(
                f"{len(outputs)} outputs are too many for one joint model, so they are taken in {count} batches. "
                "Between batches, the correlations are those of the predictions, and samples are independent"
            )
        return batches

    def _correlate_predictions(self, found: Outputs, batches: list[list[int]]) -> None:
        outputs, rows = list(itertools.chain(*batches)), self.table.X[self.ranks.argsort()[:_GUESS_ROWS]]
        predicted = torch.stack([links.predicted(found.view(output), rows) for output in outputs])
        labels, places = np.repeat(range(len(batches)), [*map(len, batches)]), np.ix_(outputs, outputs)
        between = predicted.corrcoef().nan_to_num(0).numpy(force=True)
        self.correlation[places] = np.where(labels == labels[:, None], self.correlation[places], between)

    def _note(self, outputs: Sequence[int], sentence: str) -> None:
        self.reasons.append(sentence.replace("{}", listed([self.table.title(output) for output in sorted(outputs)])))

    def _many(self, outputs: Sequence[int], related: bool = True, attempts: int = _ATTEMPTS) -> list[int]:
        """Fit many outputs together without fitting each alone, if that applies, and return those that it takes.

        Outputs that are not ``related`` share only the kernel's shape.
        """
        if len(outputs) < many.MANY or not attempts or not (related or len(self.table.X) >= _ROWS_TO_SHARE):
            return []
        if not _leads_many(lead := self.alone(outputs[0]).fit):
            return []
        try:
            joint, trial = many.on_sample(self.request, self.table, lead, outputs, self.ranks, related)
            if related and (alone := many.unlinked(joint.at_mode(trial))):
                parts = [([t for t in outputs if (t not in alone) == linked], linked) for linked in (True, False)]
                return [output for part, linked in parts for output in self._many(part, linked, attempts - linked)]
            if len(apart := many.better_apart(self.request, joint.at_mode(trial))) > _FEW * len(outputs):
                return self._many([output for output in outputs if output not in apart], related, attempts - 1)
            suspects = functools.partial(many.suspects, self.request, ranks=self.ranks)
            self._finish(joint, trial, lambda group: dict.fromkeys([*apart, *suspects(group)], CLEAR))
        except FactorizationError:
            return []
        return list(outputs)

    def _couple(self, linked: Mapping[int, float]) -> None:
        outputs = sorted(linked, key=lambda output: -len(self.alone(output).rows))
        if not _can_lead(self.alone(outputs[0]).fit):
            self._note(outputs, "The kernel's variance is fixed, so {} cannot be coupled, though they are related")
            return
        given = self.request.likelihood
        if isinstance(given, Flexible) and True in (given.settings.varying_noise, given.settings.heavy_tails):
            self._note(outputs, "A joint model cannot have the noise that was asked for, so {} are not coupled")
            return
        counts = np.array([len(self.alone(output).rows) for output in outputs])
        fits = [self.alone(output).fit for output in outputs]
        noise = np.array([fit.model.noise_var(fit.result.x) / float(fit.model.guess.var()) for fit in fits])
        noise = np.clip(noise, np.finfo(float).eps ** 2, max(noise[0], _MOST_NOISE))
        start = Start.of(outputs, self._rough_correlation(outputs), noise, counts)
        fits = [self.alone(output).fit for output in start.outputs]
        trials = []
        # A transform that suits one output alone may bend what was a straight relation to the others.
        for transforms in dict.fromkeys([tuple(map(_plain_transform, fits)), (None,) * len(fits)]):
            if any(transforms) or not isinstance(given, Flexible) or given.settings.transform in ("auto", "none"):
                joint = JointFit(Coupling.of(self.request, self.table, fits, start, transforms), self.ranks)
                try:
                    trials.append((joint, joint.on_sample()))
                except FactorizationError:
                    continue
        if not trials:
            self._note(outputs, "No joint model of {} could be fitted, so each has a fit of its own")
            return
        joint, trial = max(trials, key=lambda pair: _mean_score(*pair)) if len(trials) > 1 else trials[0]
        self._finish(joint, joint.completed(trial), lambda group: linked)

    def _rough_correlation(self, outputs: Sequence[int]) -> np.ndarray:
        """Of each output's values with the predictions of those before it, which were measured more often."""
        found = np.eye(len(outputs))
        places = [links.first_rows(self.alone(output).rows, self.ranks, _GUESS_ROWS) for output in outputs]
        rows = [self.alone(output).rows[own] for output, own in zip(outputs, places, strict=True)]
        distinct, where = torch.cat(rows).unique(return_inverse=True)
        predicted = torch.stack([links.predicted(self.alone(output).fit, self.table.X[distinct]) for output in outputs])
        for index, own in enumerate(where.split([len(each) for each in rows])):
            alone = self.alone(outputs[index])
            as_often = len(alone.rows) == len(self.alone(outputs[0]).rows)
            values = predicted[index, own] if as_often else alone.fit.model.guess[places[index]]
            each = torch.cat([predicted[:index, own], values[None]]).corrcoef().nan_to_num(0).reshape(index + 1, -1)
            found[index, :index] = found[:index, index] = each[-1, :-1].numpy(force=True)
        return found

    def _finish(self, joint: JointFit, trial: Trial, doubted: Callable[[Group], Mapping[int, float]]) -> None:
        """Keep the group if it serves any output.

        It is compared with the separate fits of the ``doubted`` ones. Left-out rows are a noisy judge, so the nats of
        evidence for an output's link count for the group too, as far as that noise reaches. The two together must
        be clear.
        """
        outputs, solver = list(joint.coupling.start.outputs), joint.final_solver()
        if solver is None or (joint.is_complete and _is_series(joint.coupling.lead)):
            self.correlation[np.ix_(outputs, outputs)] = joint.at_mode(trial).correlation(trial.candidate.best.x)
            self._note(outputs, "Since {} share all their rows, coupling would gain little, and each has its own fit")
            return
        group = joint.finished(trial := joint.learnt(trial), self.quick, solver)
        support = doubted(group)
        gains = {output: self._gains(group, output) for output in support}
        noise = {output: _STANDARD_ERRORS * math.sqrt(len(gain)) * gain.std() for output, gain in gains.items()}
        hurt = [
            output for output, gain in gains.items() if gain.sum() + min(support[output] - CLEAR, noise[output]) < 0
        ]
        if kept := [output for output in outputs if output not in hurt]:
            group = group if self.quick is self.method else joint.finished(trial, self.method, solver)
            self.groups.append(group)
            self.served.update(kept)
            gain = float(sum(gains[output].sum() for output in kept if output in gains))
            if joint.coupling.start.is_independent:
                self._note(outputs, "The kernel's shape is shared by {}, though they are not related")
            elif len(gains) == len(outputs) and gain > 0:
                self._note(outputs, f"There is a joint model of {{}}, which predicts better by {nats(gain)}")
            else:
                self._note(outputs, "There is a joint model of {}")
        if hurt:
            self._note(hurt, "A fit of its own predicts better for {}, and is used")
        self.correlation[np.ix_(outputs, outputs)] = group.correlation(group.fit.result.x)

    def _gains(self, group: Group, output: int) -> np.ndarray:
        alone = self.alone(output)
        only = None if len(alone.rows) <= _COMPARED_ROWS else links.first_rows(alone.rows, self.ranks, _COMPARED_ROWS)
        together = left_out_scores(observed_view(group, group.outputs.index(output)), only)
        return np.nan_to_num(together - left_out_scores(alone.fit, only), nan=-CLEAR, neginf=-1e6, posinf=1e6)


def _can_lead(fit: Fitted) -> bool:
    """Whether the size of its kernel is free, as the other outputs need it to be."""
    return scales.amplitude_entries(fit.model.kernel, fit.model.space.free_slots) is not None


def _leads_many(fit: Fitted) -> bool:
    """If one typical output needs a transform, a time-series model or merged rows, so may all the others."""
    transformed = fit.model.likelihood.transforms_y or fit.model.data.kept_as is not None
    return _can_lead(fit) and not (transformed or _is_series(fit))


def _is_series(fit: Fitted) -> bool:
    return any(isinstance(node, TimeSeries) for node in fit.model.kernel.walk())


def _plain_transform(fit: Fitted) -> Transform | None:
    """Its transform of y, unless that makes rows at a bound count as cut off."""
    likelihood = fit.model.likelihood
    transform = likelihood.transform if isinstance(likelihood, Flexible) else None
    return transform if transform and not any(transform.censored) else None


def _mean_score(joint: JointFit, trial: Trial) -> float:
    """Each output counts equally, however few rows it has."""
    group = joint.at_mode(trial)
    return sum(float(left_out_scores(observed_view(group, place)).mean()) for place in range(len(group.outputs)))
