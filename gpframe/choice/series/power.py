"""Choose the power of y that a series is modelled in."""

import numpy as np
from scipy import special

from gpframe.choice import transforms
from gpframe.choice.candidates import Structure
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.observations import Observations
from gpframe.choice.series import priors
from gpframe.choice.series.learning import Estimate, Learner
from gpframe.choice.series.variances import Mode
from gpframe.likelihoods.transforms import Transform

#: The powers that y may be raised to, from the log to y itself.
POWERS = np.linspace(0, 1, 9)
# The first fit is at this power, which is not far from any.
_FIRST_POWER = 0.5
# If the greatest y is under this multiple of the least, every power is nearly straight, and needs clear support.
_NARROW = 1.25
# With fewer distinct values than this, a transform would only space them anew.
_FEWEST_VALUES = 5


def with_transform(learner: Learner, chooser: Observations, structure: Structure, bounds: Transform | None) -> Estimate:
    """Under the posterior mean of the power, which stands in for an average over the powers.

    ``bounds`` is the transform at the power 1, and the only one if the user has decided.
    """
    y, (least, most) = structure.data.given_y, chooser.ends
    is_open = chooser.given.settings.transform == "auto" and len(y.unique()) >= _FEWEST_VALUES
    if not (logs := transforms.candidates(y, chooser.ends, "log", bounds) if is_open else []):
        return learner.climb(chooser.transformed(structure, bounds))

    def raised(power: float) -> Transform:
        return logs[-1].model_copy(update={"power": float(power)})

    first = learner.climb(chooser.transformed(structure, raised(_FIRST_POWER)))
    scores = power_scores(first.mode, y.numpy(force=True)[learner.rows] - logs[-1].origin)
    index = np.abs(POWERS - special.softmax(scores + priors.power_log_prior(learner.table, POWERS)) @ POWERS).argmin()
    power, gain = POWERS[index], scores[index] - scores[-1]
    if power == 1 or (gain < CLEAR and most < _NARROW * least):
        return learner.climb(chooser.transformed(structure, bounds), first)
    found = first if power == _FIRST_POWER else learner.climb(chooser.transformed(structure, raised(power)), first)
    why = f"which fits better than y by {nats(gain)}" if gain > CLEAR else "which suits most positive series"
    return found.because(transform=f"The GP models {raised(power).describe()}, {why}. Swings then grow with the level")


def power_scores(mode: Mode, y: np.ndarray) -> np.ndarray:
    """Box and Cox's log likelihood of each power, with the mode's variances all scaled by one factor to suit it."""
    Z = special.boxcox(y[:, None] / np.exp(np.log(y).mean()), POWERS)
    Z -= Z.mean(0)
    return -0.5 * mode.terms.degrees * np.log(np.maximum((Z * mode.precision.times(Z)).sum(0), np.finfo(float).tiny))
