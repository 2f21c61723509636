"""A few settings of a series' variances that stand for their posterior."""

import numpy as np

from gpframe.choice.series.learning import Estimate

# By the most rows: the pairs of importance samples, and how many of those are kept. Each that is kept costs a
# factorisation. With more rows than these, the variances are known well enough.
_SIZES = ((400, 16, 8), (1000, 8, 4))
# The draws are ordered by how far the trend may move in this many time scales.
_HORIZON = 3.0


def members(estimate: Estimate, rng: np.random.Generator) -> np.ndarray | None:
    """Equally likely log variances, in rows. They are spread evenly from the narrowest forecast to the widest."""
    sizes = next((own for most, *own in _SIZES if len(estimate.series.data) <= most), None)
    if sizes is None:
        return None
    (pairs, count), kernel = sizes, estimate.series.kernel
    draws, weights = estimate.mode.draws(pairs, rng)
    by_lag = kernel.by_lag(1 + round(_HORIZON * kernel.settings.time_scale / kernel.settings.step)).numpy()
    order = np.argsort(np.exp(draws[:, : len(by_lag)]) @ (by_lag[:, 0] - by_lag[:, -1]))
    found = np.tile(estimate.x, (count, 1))
    found[:, estimate.free] = draws[order[np.searchsorted(weights[order].cumsum(), (np.arange(count) + 0.5) / count)]]
    return found
