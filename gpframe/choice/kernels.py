"""Choose the kernel: its smoothness, a log scale for skewed columns, a linear trend and a second scale."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure
from gpframe.choice.forms import Form, Forms
from gpframe.errors import FactorizationError
from gpframe.model.joint import Model

#: An extra is kept if it gains this many nats of evidence: odds of 20 to 1.
CLEAR = 3.0
# Each smoothness, and the log of the factor on its length scales that fits about the same data as Matérn 5/2's.
_STRETCH = {0.5: 1.6, 1.5: 0.4, 2.5: 0.0, math.inf: -0.4}
_NAMES = {0.5: "rough (Matérn 1/2)", 1.5: "fairly rough (Matérn 3/2)", 2.5: "fairly smooth (Matérn 5/2)"}
# A smoother kernel claims more, and must gain this many nats. A rougher one widens the intervals, and need not gain.
_SMOOTHER, _ROUGHER = 2.0, 0.0
# A log scale for skewed columns adds no hyperparameter, and must gain this many nats.
_UNSKEWED = 1.0
# The prior widths of each log length scale, and of a shift that all share. A table's columns tend to be alike, so
# each one's length scale says something about the others', and few rows are less able to set them far apart by chance.
_POOLED = 1.0, 1.2
# No noise shows if it is under this share of y's variance, and under the error in predicting the function at a row.
_QUIET = 0.02
# A Matérn kernel imitates a smoother function by long length scales and a variance over this many times y's own.
_IMITATING = 5.0
# A climb to the noise-free mode starts with this much less noise, in logs, since its prior is so much wider.
_QUIETER = 3.0
# The widths of the noise-free priors, in logs. The noise's stays centred high, since a small nugget that the data allow
# covers for a kernel that is a little too smooth.
_NOISE_FREE_WIDTHS = {"noise_var": 8.0, "signal_var": 6.0}
# The noise floor limits the accuracy on such a function, so it is brought down to this multiple of the rounding error.
# Beyond a hundred rows it grows again, as the error of factorising a nearly constant matrix does.
_NOISE_FREE_MARGIN = 6.0
# A second term starts with length scales this much shorter than the main term's, in logs.
_FINER = 1.5
# With fewer rows than this for each of its hyperparameters, a second term does not earn its cost, and is not tried.
_ROWS_EACH = 15
# The term for the detail starts with a variance at least this much smaller than the other's, in logs.
_MINOR = 2.0
# In up to this many columns, rows can be dense enough to show a short and a long range that lie far apart.
_FIELD_COLUMNS = 3


@dataclass(frozen=True)
class Kernels:
    """Each step takes a candidate, and returns a better one or the same.

    Attributes:
        doubt: Nats that every change must gain besides, if the fitter's likelihood is only an approximation.
        roughest: The least smoothness that the main term may have.
    """

    fitter: Fitter
    forms: Forms
    doubt: float = 0.0
    roughest: float = 0.5

    def _structure(self, own: Candidate, form: Form) -> Structure:
        return replace(own.structure, kernel=self.forms.kernel(form), form=form)

    def _rival(self, own: Candidate, form: Form, margin: float, moved: Logs | None = None) -> tuple[Candidate, float]:
        """The form's fit if it gains more than ``margin`` nats of evidence, or else ``own``; and that gain."""
        rival = self.fitter.climb(self._structure(own, form), own, moved, own.best.value + margin - CLEAR)
        gain = rival.evidence - own.evidence if rival else -math.inf
        return rival if rival and gain > margin + self.doubt else own, gain

    def without_noise(self, own: Candidate) -> Candidate:
        """Where no noise shows, try a smooth deterministic function, such as a simulator's."""
        structure, data = own.structure, own.structure.data
        if structure.noise_free or not structure.likelihood.conjugate or data.known_noise.any():
            return own
        if own.noise_var > _QUIET * float(data.y.var()) or own.noise_var > float(own.held_out.variance.median()):
            return own
        rival = self._noise_free(own)
        if rival is None or not (gain := rival.evidence - own.evidence) > CLEAR:
            return own
        reason = f"The data look like a smooth function (RBF) with almost no noise, which fits better by {nats(gain)}"
        return rival.because(**own.reasons, smoothness=reason)

    def _noise_free(self, own: Candidate) -> Candidate | None:
        """By a climb from ``own``, unless that only imitates a smoother function. Then the mode is far from it."""
        logs, form = own.logs, own.structure.form
        structure = replace(self._structure(own, replace(form, nu=math.inf)), noise_free=True)
        if logs["signal_var"] < math.log(_IMITATING * own.model.signal_variance):
            lengths = logs["length_scale"] + _STRETCH[math.inf] - _STRETCH[form.nu]
            moved = {"length_scale": lengths, "noise_var": logs["noise_var"] - _QUIETER}
            return self.fitter.climb(structure, own, moved, own.best.value)
        try:
            return self.fitter.search(structure)
        except FactorizationError:
            return None

    def with_best_columns(self, own: Candidate) -> Candidate:
        """With skewed columns on a log scale or not, whichever fits better."""
        if not self.forms.skewed:
            return own
        form = own.structure.form
        best, gain = self._rival(
            own, replace(form, unskewed=not form.unskewed), -_UNSKEWED if form.unskewed else _UNSKEWED
        )
        names = ", ".join(map(str, self.forms.skewed))
        reason = f"Skewed columns are seen on a log scale ({names}), which fits better by {nats(abs(gain))}"
        return best.because(columns=reason if best.structure.form.unskewed else "")

    def with_best_smoothness(self, own: Candidate) -> Candidate:
        """One step at a time, while that gains: rougher first, and smoother if the first such step clearly loses."""
        best, loss = self._walked(own, -1, _ROUGHER)
        # The evidence is about concave in 1/ν, so a step to smoother gains at most about twice what that one lost.
        if best is own and 2 * loss > _SMOOTHER + self.doubt:
            best, _ = self._walked(own, 1, _SMOOTHER)
        if best is own and "smoothness" in own.reasons:
            return own
        name, gain = _NAMES.get(best.structure.form.nu, "very smooth (RBF)"), best.evidence - own.evidence
        why = "no other smoothness fits clearly better" if best is own else f"that fits better by {nats(gain)}"
        return best.because(smoothness=f"The function is taken to be {name}, since {why}")

    def _walked(self, best: Candidate, step: int, margin: float) -> tuple[Candidate, float]:
        """The last smoothness that gained, and the nats that the one after it lost."""
        order = [nu for nu in _STRETCH if nu >= self.roughest]
        while 0 <= (index := order.index((form := best.structure.form).nu) + step) < len(order):
            lengths = best.logs["length_scale"] + _STRETCH[order[index]] - _STRETCH[form.nu]
            rival, gain = self._rival(best, replace(form, nu=order[index]), margin, {"length_scale": lengths})
            if rival is best:
                return best, -gain
            best = rival
        return best, math.inf

    def with_trend(self, own: Candidate) -> Candidate:
        if own.model.mean.size > 1:  # The user's mean function has one already.
            return own
        best, gain = self._rival(own, replace(own.structure.form, trend=True), CLEAR)
        return own if best is own else best.because(trend=f"There is a linear trend, which fits better by {nats(gain)}")

    def with_second_scale(self, own: Candidate) -> Candidate:
        """The second term is fairly rough, and starts on the detail that a smooth main term takes for noise."""
        before = own.structure.form
        if before.second or len(own.model.data) < _ROWS_EACH * (len(own.logs["length_scale"]) + 1):
            return own
        logs, typical = own.logs, _typical_lengths(own)
        form = replace(before, second=1.5, nu=max(before.nu, 2.5))
        moved = {
            "length_scale": logs["length_scale"] + _STRETCH[form.nu] - _STRETCH[before.nu],
            "second.length_scale": np.minimum(logs["length_scale"], typical + 1) - _FINER,
            "second.signal_var": np.minimum(logs.get("noise_var", math.inf), logs["signal_var"] - _MINOR) - math.log(2),
        }
        best, gain = self._rival(own, form, CLEAR, moved)
        if best is own:
            return own
        reason = f"The function varies on two scales, so there is a second term. That fits better by {nats(gain)}"
        return best.because(second=reason, **({} if form.nu == before.nu else {"smoothness": ""}))

    def with_long_range(self, own: Candidate, margin: float) -> Candidate:
        """A rough second term of long range, which leaves the fine detail to the main term. Fields often have both."""
        before, logs, (rows, columns) = own.structure.form, own.logs, own.structure.data.X.shape
        typical, variance = _typical_lengths(own), np.log([own.model.signal_variance])
        lengths = np.minimum(logs["length_scale"], logs.get("second.length_scale", math.inf))
        if before.nu == 0.5:  # Its length scales are already the long ones, so the detail starts at a few spacings.
            lengths = np.minimum(lengths, typical + _FINER - math.log(rows) / columns)
        moved = {
            "length_scale": lengths,
            "signal_var": np.minimum(logs["signal_var"], variance - _MINOR),
            "second.length_scale": np.maximum(typical, lengths + _FINER),
            "second.signal_var": variance,
        }
        # Among a few neighbours, a trend would pass for the long range. So that goes, and the new term takes its place.
        best, gain = self._rival(own, replace(before, nu=1.5, second=0.5, trend=False), margin, moved)
        why = f"fits better by {nats(gain)}" if gain > CLEAR else "suits both the nearest rows and a sparse sample"
        reason = f"The function is smoother up close than over a long range, which {why}"
        return own if best is own else best.because(second=reason, smoothness="", trend="")

    def on_denser_rows(self, own: Candidate) -> Candidate:
        """What may change once the rows are closer together than those that ``own`` was chosen on."""
        best = self.with_best_smoothness(own)
        if own.structure.data.X.shape[1] <= _FIELD_COLUMNS:
            # Sparse rows show the long range. If they looked rough and dense ones do not, two terms agree with both.
            agrees = best.structure.form.nu > own.structure.form.nu or own.structure.form.second
            best = self.with_long_range(best, -CLEAR - self.doubt if agrees else CLEAR)
        return self.with_second_scale(best)

    def or_trend_alone(self, own: Candidate) -> Candidate:
        """Under a log link, effects often just multiply. A trend alone says so, and is a generalised linear model."""
        if not own.structure.likelihood.log_link or own.model.mean.size > 1:
            return own
        structure = replace(own.structure, kernel=self.forms.trend_alone(own.structure.form.unskewed))
        rival = self.fitter.climb(structure, own, None, own.best.value - CLEAR)
        if rival is None or (gain := rival.evidence - own.evidence) <= 0:
            return own
        reason = f"The log of the mean is linear in the columns, which fits better than a curve by {nats(gain)}"
        return rival.because(smoothness="", second="", trend=reason)

    def completed(self, own: Candidate) -> Candidate:
        return self.with_second_scale(self.with_trend(self.with_best_smoothness(own)))


def _typical_lengths(candidate: Candidate) -> np.ndarray:
    space = candidate.model.space
    return next(space.from_data[slot.span] for slot in space.slots if slot.name == "length_scale")


def with_own_priors(model: Model, noise_free: bool) -> Model:
    """The priors of a chosen kernel, and the noise floor that suits it."""
    widths, margin = dict(model.space.widths), model.rounding_margin
    if noise_free:  # The noise may be at the level of rounding, and the best variance may far exceed y's own.
        widths |= {name: (width, 0.0) for name, width in _NOISE_FREE_WIDTHS.items()}
        margin = min(_NOISE_FREE_MARGIN * math.sqrt(max(model.data.rows / 100, 1)), margin)
    for slot in model.space.slots:
        if slot.hyper.unit == "length" and slot.size > 1 and not widths[slot.name][1]:
            widths[slot.name] = _POOLED
    return replace(model, space=model.space.changed(widths=widths), rounding_margin=margin)


def nats(gain: float) -> str:
    return f"{gain:,.1f} nats" if gain < 10 else f"{gain:,.0f} nats"
