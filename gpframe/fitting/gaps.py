"""A trial fit that gives training rows with missing cells their noise."""

from dataclasses import replace

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber
from gpframe.fitting.search import ModeFinder
from gpframe.model.gaps import with_gap_noise
from gpframe.model.joint import Model

# The trial has only to show roughly how much each column matters, which this many rows do.
_TRIAL_ROWS = 400


def allowing_for_gaps(model: Model) -> Model:
    if model.data.missing is None or not model.likelihood.conjugate:
        return model
    rng, x = np.random.default_rng(model.seed), np.empty(0)
    try:
        if len(model.space.free):
            trial = model.on(rng.permutation(len(model.data))[:_TRIAL_ROWS].tolist())
            x = ModeFinder(trial, Climber(trial, rng, lambda _: None)).find().x
        return replace(model, data=with_gap_noise(model, x))
    except FactorizationError:  # The main fit has more ways round it, and reports it if they fail.
        return model
