"""Choose the kernel: its smoothness, a log scale for skewed columns, a linear trend and a second scale."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np

from gpframe.choice.candidates import Candidate, Fitter, Logs
from gpframe.choice.forms import Form, Forms
from gpframe.errors import FactorizationError
from gpframe.model.joint import Model

K = lambda n, d: float(os.environ.get(n, d))
# Each smoothness, and the log of the factor on its length scales that fits about the same data as Matérn 5/2's.
_STRETCH = {0.5: 1.6, 1.5: 0.4, 2.5: 0.0, math.inf: -0.4}
_NAMES = {0.5: "rough (Matérn 1/2)", 1.5: "fairly rough (Matérn 3/2)", 2.5: "fairly smooth (Matérn 5/2)"}
# A kernel that is smoother than Matérn 5/2 claims more, and must gain this many nats. A rougher one need only be level.
_SMOOTHER = K("SM", 2.0)
_ROUGHER = K("RO", 0.0)
#: An extra is kept if it gains this many nats of evidence: odds of 20 to 1.
CLEAR = 3.0
# No noise shows if it is under this share of y's variance, and under this share of the error in predicting a row.
_QUIET, _UNSEEN = 0.02, K("US", 1.0)
# The widths of the noise-free priors, in logs. The noise's stays centred high, since a small nugget that the data allow
# covers for a kernel that is a little too smooth.
_NOISE_FREE_WIDTHS = {"noise_var": K("RD", 8), "signal_var": K("NW", 6.0)}
# The noise floor limits the accuracy on such a function, so it is brought down to this multiple of the rounding error.
# Beyond a hundred rows it grows again, as the error of factorising a nearly constant matrix does.
_NOISE_FREE_MARGIN = 6.0
# A second term starts with length scales this much shorter than the main term's, in logs.
_FINER = 1.5


@dataclass(frozen=True)
class KernelChoice:
    """A candidate, with its kernel's form. Each step returns a better one, or this one."""

    fitter: Fitter
    forms: Forms
    form: Form
    candidate: Candidate

    def _rival(self, form: Form, moved: Logs, margin: float) -> "tuple[KernelChoice, float]":
        """The form's fit, and the nats of evidence that it gains."""
        own = self.candidate
        structure = replace(own.structure, kernel=self.forms.kernel(form))
        rival = self.fitter.climb(structure, own, moved, own.best.value + margin - CLEAR)
        if os.environ.get("V"): print("   ", form, rival and round(rival.evidence - own.evidence, 1), rival and round(rival.best.value - own.best.value, 1))
        if rival is None:
            return self, -math.inf
        return replace(self, form=form, candidate=rival), rival.evidence - own.evidence

    def _because(self, **reasons: str) -> "KernelChoice":
        return replace(self, candidate=self.candidate.because(**reasons))

    def without_noise(self) -> "KernelChoice":
        """Where no noise shows, try a smooth deterministic function, such as a simulator's.

        Its mode lies far from the ordinary ones, so it gets a search of its own.
        """
        own, data = self.candidate, self.candidate.structure.data
        if own.structure.noise_free or not own.structure.likelihood.conjugate or data.known_noise.any():
            return self
        if own.noise_var > _QUIET * float(data.y.var()) or own.noise_var > _UNSEEN * float(own.held_out.variance.median()):
            return self
        form = replace(self.form, nu=math.inf)
        try:
            rival = self.fitter.search(replace(own.structure, kernel=self.forms.kernel(form), noise_free=True))
        except FactorizationError:
            return self
        if os.environ.get("V"): print("    noise-free", round(rival.evidence - own.evidence, 1))
        if not (gain := rival.evidence - own.evidence) > CLEAR:
            return self
        reason = f"The data look like a smooth function without noise, which fits better by {nats(gain)}"
        return replace(self, form=form, candidate=rival.because(**own.reasons, noise_free=reason))

    def with_best_columns(self) -> "KernelChoice":
        """With skewed columns on a log scale or not, whichever fits better."""
        if not self.forms.skewed:
            return self
        margin = -K("UN", 1) if self.form.unskewed else K("UN", 1)
        rival, gain = self._rival(replace(self.form, unskewed=not self.form.unskewed), {}, margin)
        best = rival if gain > margin else self
        names = ", ".join(map(str, self.forms.skewed))
        reason = f"Skewed columns are seen on a log scale ({names}), which fits better by {nats(abs(gain))}"
        return best._because(columns=reason if best.form.unskewed else "")

    def with_best_smoothness(self) -> "KernelChoice":
        """One step at a time, while that gains: rougher first, and smoother if the first such step fails."""
        best, total, order = self, 0.0, [*_STRETCH]
        for step, margin in [(-1, _ROUGHER), (1, _SMOOTHER)]:
            while 0 <= (index := order.index(best.form.nu) + step) < len(order):
                lengths = best.candidate.logs["length_scale"] + _STRETCH[order[index]] - _STRETCH[best.form.nu]
                rival, gain = best._rival(replace(best.form, nu=order[index]), {"length_scale": lengths}, margin)
                if not gain > margin:
                    break
                best, total = rival, total + gain
            if best is not self:
                break
        if best is self and "smoothness" in self.candidate.reasons:
            return self
        name = _NAMES.get(best.form.nu, "very smooth (RBF)")
        why = "no other smoothness fits clearly better" if best is self else f"that fits better by {nats(total)}"
        return best._because(smoothness=f"The function is taken to be {name}, since {why}")

    def with_trend(self) -> "KernelChoice":
        if self.form.trend or self.candidate.model.mean.size > 1:
            return self
        rival, gain = self._rival(replace(self.form, trend=True), {}, CLEAR)
        reason = f"There is a linear trend, which fits better by {nats(gain)}"
        return rival._because(trend=reason) if gain > CLEAR else self

    def with_second_scale(self) -> "KernelChoice":
        """The second term starts on the finer detail that the main term takes for noise."""
        if self.form.second:
            return self
        logs, space = self.candidate.logs, self.candidate.model.space
        typical = next(space.from_data[slot.span] for slot in space.slots if slot.name == "length_scale")
        moved = {
            "second.length_scale": np.minimum(logs["length_scale"], typical + 1) - _FINER,
            "second.signal_var": np.minimum(logs.get("noise_var", math.inf), logs["signal_var"] - 2) - math.log(2),
        }
        form = replace(self.form, second=K("N2", 1.5), nu=max(self.form.nu, K("N1", 2.5)))
        moved["length_scale"] = logs["length_scale"] + _STRETCH[form.nu] - _STRETCH[self.form.nu]
        rival, gain = self._rival(form, moved, CLEAR)
        reason = f"The function varies on two scales, so a second term was added. It fits better by {nats(gain)}"
        return rival._because(second=reason) if gain > K("C2", CLEAR) else self

    def or_trend_alone(self) -> Candidate:
        """Under a log link, effects often just multiply. A trend alone says so, and is a generalised linear model."""
        own = self.candidate
        if not own.structure.likelihood.log_link or own.model.mean.size > 1:
            return own
        structure = replace(own.structure, kernel=self.forms.trend_alone(self.form.unskewed))
        rival = self.fitter.climb(structure, own, None, own.best.value - CLEAR)
        if rival is None or (gain := rival.evidence - own.evidence) <= 0:
            return own
        reason = f"The log of the mean is linear in the columns, which fits better than a curve by {nats(gain)}"
        return rival.because(smoothness="", second="", columns="", trend=reason)

    def completed(self) -> "KernelChoice":
        return self.with_best_smoothness().with_trend().with_second_scale()


def with_noise_free_priors(model: Model) -> Model:
    """A smooth function's noise may be at the level of rounding, and its best variance may far exceed y's own."""
    widths = {**model.space.widths, **{name: (width, 0.0) for name, width in _NOISE_FREE_WIDTHS.items()}}
    margin = min(_NOISE_FREE_MARGIN * math.sqrt(max(model.data.rows / 100, 1)), model.rounding_margin)
    return replace(model, space=model.space.changed(widths=widths), rounding_margin=margin)


def nats(gain: float) -> str:
    return f"{gain:,.1f} nats" if gain < 10 else f"{gain:,.0f} nats"
