"""Questions about the data that small trial fits answer, before and after the main fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpframe.data.copies import suspect_repeats
from gpframe.data.dataset import Data
from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber, Optimum
from gpframe.fitting.networks import network_weights, with_trained_networks
from gpframe.fitting.newton import log_evidence
from gpframe.fitting.search import ModeFinder
from gpframe.kernels.warp import InputWarp
from gpframe.model import scales
from gpframe.model.defaults import TYPICAL_NOISE
from gpframe.model.joint import Model

# A trial fit uses at most this many rows.
_TRIAL_ROWS = 250
# The simpler of two models is kept unless the other is better by this many nats: odds of 20 to 1.
_DOUBT = 3.0
# Merging rows, or a warning, takes this many: odds of 3,000 to 1.
_PROOF = 8.0
# Separate measurements do not agree to within this share of y's variance between neighbouring inputs.
_IDENTICAL = 1e-6
# Length scales can fit noise once there are this many of them, and one for every few rows.
_MANY, _ROWS_PER_LENGTH = 10, 5
# That question needs exact fits of all the rows, so it is not asked of more than this many.
_MOST_TIED_ROWS = 4000
# Length scales that move together differ from each other by about this much, in logs.
_TIED_WIDTH = 0.1
# Giving the columns equal spreads cannot help if they are already within this factor.
_EVEN = 1.5


class Checked(NamedTuple):
    """A model and, if a check has fitted it to all the rows, its mode, which spares the main fit a search."""

    model: Model
    mode: np.ndarray | None = None


def checked(build: Callable[[Data], Model], data: Data) -> Checked:
    """The model that ``build`` makes, with copied rows merged and with the default priors that the data support."""
    model = build(data)
    if not len(model.space.free):
        return Checked(model)
    try:
        if not data.y_var.any():
            model = _without_copies(model, build)
        elif "noise_var" not in model.space.fixed and not network_weights(model):
            model = _believing_known_noise(model)
        if not network_weights(model):
            return _tying_lengths(model)
    except FactorizationError:  # The main fit has more ways round it, and reports it if they fail.
        return Checked(model)
    return Checked(with_trained_networks(model))


def like(model: Model, checked: Model) -> Model:
    """Another model of the same rows, with what :func:`checked` found for hyperparameters of the same names."""
    space, found = model.space, checked.space
    if held := found.fixed - space.fixed:
        space = space.holding({name: logs for name, logs in found.split(found.given).items() if name in held})
    typical, from_data = space.typical, space.from_data
    if model.data.y_var.any():
        typical, from_data = np.append(typical[:-1], found.typical[-1]), np.append(from_data[:-1], found.from_data[-1])
    widths = {name: found.widths.get(name.removeprefix("second."), own) for name, own in space.widths.items()}
    return replace(model, space=space.changed(typical=typical, from_data=from_data, widths=widths))


def _without_copies(model: Model, build: Callable[[Data], Model]) -> Model:
    """Repeats are copies if the distinct rows alone show more noise than the repeats do."""
    data, likelihood = model.data, model.likelihood
    learns_spread = any(slot.owner is likelihood for slot in model.space.free_slots)
    if data.stream or not learns_spread or (repeats := suspect_repeats(data.X, data.y)) is None:
        return model
    if not likelihood.has_noise and likelihood.is_discrete(data.y):  # Counts that agree are still separate counts.
        return model
    merged = build(data.merged(repeats.group))
    if repeats.within < _IDENTICAL * repeats.between or network_weights(model):  # No small trial can fit a network.
        return merged
    if not (likelihood.has_noise and likelihood.additive):  # The trial needs a noise variance in y's own units.
        return merged if repeats.within < _IDENTICAL**0.5 * repeats.between else model
    trial, noise = _neighbourhood(merged), math.log(repeats.within)
    free = _mode(trial)
    if free.x[-1] < noise:
        return model
    quiet = replace(trial, space=trial.space.holding({"noise_var": noise}))
    return merged if _likelihood(trial, free) > _likelihood(quiet, _mode(quiet)) + _PROOF else model


def _believing_known_noise(model: Model) -> Model:
    """Expect ``noise_var`` to be a small share of ``y_var``, and not of y's variance, unless the data refute that."""
    space, known = model.space, TYPICAL_NOISE * float(model.data.y_var.median())
    if "noise_var" in space.own_priors or not 0 < known < math.exp(space.typical[-1]):
        return model
    typical, from_data = (np.append(logs[:-1], math.log(known)) for logs in (space.typical, space.from_data))
    believing = _with_space(model, typical=typical, from_data=from_data)
    refuted = _mode(_neighbourhood(model)).value > _mode(_neighbourhood(believing)).value + _DOUBT
    return model if refuted else believing


def _tying_lengths(model: Model) -> Checked:
    """With many columns for the rows, let their length scales move together unless the evidence sets them apart."""
    space = model.space
    slots = [
        s
        for s in space.free_slots
        if s.hyper.per_column and s.hyper.is_positive and s.size >= _MANY and s.name not in space.own_priors
    ]
    most_rows = min(_ROWS_PER_LENGTH * sum(slot.size for slot in slots), _MOST_TIED_ROWS)
    if not model.likelihood.conjugate or model.data.rows > most_rows:
        return Checked(model)
    tied = _with_space(
        model, widths={**space.widths, **{s.name: (_TIED_WIDTH, space.widths[s.name][0]) for s in slots}}
    )
    (apart, its_evidence), (together, evidence) = _mode_and_evidence(model), _mode_and_evidence(tied)
    return Checked(model, apart) if its_evidence > evidence + _DOUBT else Checked(tied, together)


def uneven_columns(model: Model, x: np.ndarray) -> tuple[str, ...]:
    """A concern for each kernel with one length scale that would fit far better if its columns had equal spreads."""
    X, found = model.data.X, []
    lengths = [slot for slot in model.space.free_slots if slot.hyper.per_column and slot.hyper.unit == "length"]
    if X.shape[1] == 1 or not (owners := {slot.owner for slot in lengths if not slot.shape}):
        return ()
    if any(node.category_codes or isinstance(node, InputWarp) for node in model.kernel.walk()):
        return ()  # Its parts do not see the columns of X.
    spreads, numbers = scales.spreads(X), torch.arange(X.shape[1], device=X.device)[None]
    for node, seen in model.kernel.visit(numbers):
        columns = [column for column in seen[0].tolist() if spreads[column] > 0]
        if node not in owners or not columns:
            continue
        own, factors = spreads[columns], np.ones(len(spreads))
        factors[columns] = np.sqrt(np.mean(own**2)) / own
        if (ratio := own.max() / own.min()) > _EVEN and _gain_from_scaling(model, x, X.new_tensor(factors)) > _PROOF:
            found.append(
                f"{node.name()} has one length scale for columns whose spreads differ {ratio:,.0f}-fold, and it "
                "fits far worse than with equal spreads. Give it ard=True for one length scale per column"
            )
    return tuple(found)


def _gain_from_scaling(model: Model, x: np.ndarray, factors: Tensor) -> float:
    rows = np.random.default_rng(model.seed).permutation(len(model.data))[:_TRIAL_ROWS].tolist()
    scaled = replace(model, data=replace(model.data.take(rows), X=model.data.X[rows] * factors)).on(slice(None))
    try:
        return _mode(scaled, model.space.centre).value - _mode(model.on(rows), x).value
    except FactorizationError:
        return 0.0


def _neighbourhood(model: Model) -> Model:
    """Rows around a random one. Unlike a random subset, they can tell noise from fine structure."""
    row = int(np.random.default_rng(model.seed).integers(len(model.data)))
    return model.on(scales.nearest_rows(model.data.X, row, _TRIAL_ROWS))


def _mode(model: Model, start: np.ndarray | None = None) -> Optimum:
    if not len(model.space.free):
        return Optimum(np.empty(0), model.at(np.empty(0)).value, True, np.empty((0, 0)))
    return ModeFinder(model, Climber(model, np.random.default_rng(model.seed), lambda _: None)).find(start)


def _likelihood(model: Model, mode: Optimum) -> float:
    return mode.value - model.space.log_prior(mode.x)


def _mode_and_evidence(model: Model) -> tuple[np.ndarray, float]:
    """The evidence is Laplace's approximation to the integral over the hyperparameters."""
    mode = _mode(model.on(slice(None)))
    return mode.x, log_evidence(mode.value, mode.information)


def _with_space(model: Model, **changes: Any) -> Model:
    return replace(model, space=model.space.changed(**changes))
