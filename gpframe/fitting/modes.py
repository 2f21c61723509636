"""The posterior's other modes, for the inference methods that give each one its weight."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber, Optimum
from gpframe.fitting.search import HOPELESS, ModeFinder
from gpframe.fitting.starts import DECISIVE
from gpframe.fitting.trials import Trials, changed, is_rugged
from gpframe.model.joint import Model

# Two climbs found the same mode if their ends are within this many posterior standard deviations.
_SAME_MODE = 1.5
# Like summands have swapped roles if the sorted logs of two modes agree to within this.
_MIRRORED = 0.1
# Each mode costs the inference method about as much as the first, so only the highest few are kept.
_MOST_MODES = 6


def find_modes(finder: ModeFinder, tuned: Model, best: Optimum, climber: Climber) -> tuple[Model, list[Optimum]]:
    """The tuned model, prepared to serve every mode that could hold posterior mass, and those modes, highest first.

    Every regime of length scale and noise is climbed from on a few rows. The distinct ends are then carried up
    through more rows, as the highest mode was.
    """
    ladder = [rung for rung in finder.ladder() if rung is not tuned] + [tuned]
    starts, ends = [*finder.met, *_regimes(Trials(ladder[0], finder.model), best)], [best]
    for rung in ladder[:-1]:
        # The first end stands for the mode that is already known, which need not be carried any further.
        known = replace(climber.climb(rung, best.x, last=True), point=None)
        ends = _distinct(rung, _climbs(rung, known, starts, climber, HOPELESS), HOPELESS)
        starts = [end.x for end in ends[1:]]
    if tuned.solver.low_rank and ends:
        # A basis that was chosen for long length scales is too coarse for shorter ones, but not the reverse.
        lengths = np.array(tuned.space.free_units()) == "length"
        finest = min(_weighty(ends), key=lambda end: end.x[lengths].sum())
        if finest is not ends[0]:
            tuned = replace(tuned, anchor=tuned.kernel_part(finest.x), state=None)
            best = replace(climber.climb(tuned, best.x, last=True), point=None)
    return tuned, _weighty(_distinct(tuned, _climbs(tuned, best, starts, climber, DECISIVE), DECISIVE))


def _weighty(ends: Sequence[Optimum]) -> list[Optimum]:
    top = max(end.value for end in ends)
    return sorted((end for end in ends if end.value > top - DECISIVE), key=lambda end: -end.value)


def _regimes(trials: Trials, best: Optimum) -> list[np.ndarray]:
    """Free logs for each trial length scale, with little noise and much, at the best mode's periods and places."""
    seed = trials.space.from_data
    for slot in filter(is_rugged, trials.shapes):
        seed = changed(seed, slot.span, trials.space.full(best.x)[slot.span])
    grid = [point for slot in trials.lengths for point in trials.grid(seed, slot)]
    return [trials.free_logs(trials.noisier(point, steps)) for point in grid for steps in (0, 1)]


def _climbs(
    model: Model, known: Optimum, starts: Sequence[np.ndarray], climber: Climber, margin: float
) -> list[Optimum]:
    """The known mode, and the ends of the climbs that lead to others within ``margin`` nats of it."""
    ends = [known]
    for start in starts:
        if any(_same_mode(model, replace(end, x=start), end) for end in ends):
            continue
        try:
            # Most starts lead to a known mode or a hopeless one, which a rough climb is enough to show.
            rough = climber.climb(model, start, to_beat=known.value - margin)
            if rough.converged and not any(_same_mode(model, rough, end) for end in ends):
                ends.append(replace(climber.climb(model, rough.x, last=True), point=None))
        except FactorizationError:
            continue
    return ends


def _distinct(model: Model, ends: Sequence[Optimum], margin: float) -> list[Optimum]:
    """The first end, and then from the highest down those that are new and within ``margin`` nats of the top."""
    kept, rest = list(ends[:1]), sorted(ends[1:], key=lambda end: -end.value)
    for end in rest:
        high = end.value > max(other.value for other in kept) - margin
        if high and end.converged and not any(_same_mode(model, end, other) for other in kept):
            kept.append(end)
    return kept[:_MOST_MODES]


def _same_mode(model: Model, a: Optimum, b: Optimum) -> bool:
    gap = a.x - b.x
    mirrored = bool(model.kernel.parts) and np.allclose(np.sort(a.x), np.sort(b.x), rtol=0, atol=_MIRRORED)
    return mirrored or max(gap @ a.information @ gap, gap @ b.information @ gap) < _SAME_MODE**2
