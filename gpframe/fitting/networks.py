"""Train the weights of a network that warps a kernel's inputs, by Adam on small batches with early stopping.

At the posterior mode, hundreds of weights bend the inputs until the kernel interpolates the noise (Ober, Rasmussen
and van der Wilk, 2021). So training stops when the marginal likelihood of held-out rows no longer rises.
"""

import math
from dataclasses import replace

import numpy as np

from gpframe.errors import InputError
from gpframe.fitting import newton
from gpframe.fitting.climb import Climber
from gpframe.kernels.warp import InputWarp
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.solvers.base import Need

# Rows in a batch. Fewer would show the kernel few close pairs, and more cost their cube.
_BATCH_ROWS = 128
# This share of the rows is held out, but no more than the number below.
_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 512
# Adam's step, and how much of its two running averages it keeps at each one. The last two are its usual values.
_STEP, _MOMENTUM, _SMOOTHING = 0.02, 0.9, 0.999
# The held-out rows are scored after each round of this many steps.
_ROUND = 10
# Training ends after this many rounds without a better score, and in any case after the second number.
_PATIENCE, _MOST_ROUNDS = 40, 500


def network_weights(model: Model) -> list[Slot]:
    return [slot for slot in model.space.free_slots if isinstance(slot.owner, InputWarp) and slot.owner.weight_count]


def with_trained_networks(model: Model) -> Model:
    """The model with its networks' weights trained and then fixed."""
    rng = np.random.default_rng(model.seed)
    order, count = rng.permutation(len(model.data)), min(int(_HELD_OUT_SHARE * len(model.data)), _MOST_HELD_OUT)
    if count <= model.mean.size + 1:
        raise InputError(f"{len(model.data)} rows are too few to train a network. Fix its weights, or use fewer")
    held_out, rest = order[:count].tolist(), order[count:]
    logs = model.space.full(_train(model, model.on(held_out), rest, rng))
    model = _holding(model, network_weights(model), logs)
    if not (noise := [slot for slot in model.space.free_slots if slot.hyper.unit == "noise"]):
        return model
    # The rows that trained the weights look less noisy than new ones will, so the others decide the noise.
    trial = model.on(held_out)
    mode = Climber(trial, rng, lambda _: None).climb(trial, logs[model.space.free], last=True)
    return _holding(model, noise, model.space.full(mode.x))


def _holding(model: Model, slots: list[Slot], logs: np.ndarray) -> Model:
    """With these slots fixed at ``logs``. The others start there, since the data's scales are now the network's."""
    space = model.space.holding({slot.name: logs[slot.span] for slot in slots}).changed(from_data=logs)
    return replace(model, space=space, anchor=logs[: len(model.anchor)])


def _train(model: Model, held_out: Model, rest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    space = model.space
    x, size = np.clip(space.centre, *space.box()), min(_BATCH_ROWS, len(rest))
    mean, square = np.zeros_like(x), np.zeros_like(x)
    best, record, best_round = x, -math.inf, 0
    for step in range(1, _ROUND * _MOST_ROUNDS + 1):
        batch = model.on(rng.choice(rest, size, replace=False).tolist())
        if point := newton.attempt(batch.at, x, Need.GRADIENT):
            # A batch carries its own share of the prior.
            gradient = point.slope().gradient - (1 - size / len(rest)) * space.prior_gradient(x)
            mean += (1 - _MOMENTUM) * (gradient - mean)
            square += (1 - _SMOOTHING) * (gradient**2 - square)
            direction = mean / (1 - _MOMENTUM**step) / np.sqrt(square / (1 - _SMOOTHING**step) + 1e-16)
            x = np.clip(x + _STEP * direction, *space.box())
        if step % _ROUND:
            continue
        point = newton.attempt(held_out.at, x, Need.VALUE)
        if point and (score := point.value - space.log_prior(x)) > record:
            best, record, best_round = x, score, step // _ROUND
        if step // _ROUND - best_round >= _PATIENCE:
            break
    return best
