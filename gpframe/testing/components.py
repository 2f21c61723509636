"""What the checks of likelihoods and of means share."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpframe.estimators.loading import load
from gpframe.parameters.component import Component
from gpframe.plugins.registry import registry
from gpframe.testing.assertions import close, require

C = TypeVar("C", bound=Component)

# The standard deviation of a random move in an unconstrained hyperparameter. A positive one changes by about a half.
_MOVE = 0.4


def variants(component: C) -> list[C]:
    """Bound at its own values, and at two others that a fit might try."""
    params, rng = component.flat_params(), np.random.default_rng(0)
    return [component.bind(params + params.new_tensor(rng.normal(0, move, len(params)))) for move in (0, _MOVE, _MOVE)]


def require_gradients(formula: Callable[[Tensor, Tensor], Tensor], params: Tensor, inputs: Tensor, name: str) -> None:
    """Autograd must agree with finite differences, in the flat parameters and in the inputs, which have this name."""
    trials: list[tuple[Callable[[Tensor], Tensor], Tensor, str]] = [
        (lambda trial: formula(trial, inputs), params, "the hyperparameters"),
        (lambda trial: formula(params, trial), inputs, name),
    ]
    for function, at, what in trials:
        agrees = not at.numel() or torch.autograd.gradcheck(
            lambda trial, function=function: function(trial) + 0 * trial.sum(),
            at.clone().requires_grad_(),
            rtol=1e-4,
            raise_exception=False,
        )
        require(agrees, f"its gradient in {what} disagrees with finite differences. Keep every step in torch")


def require_own_device(formula: Callable[[], Tensor]) -> None:
    advice = "it makes tensors off its input's device. Use new_tensor, ones_like and the like"
    try:
        # A tensor that is made without naming a device lands on this one, and so shows up without a GPU.
        with torch.device("meta"):
            found = formula()
    except (RuntimeError, NotImplementedError) as error:
        raise AssertionError(f"{advice} ({error})") from error
    require(found.device.type == "cpu", advice)


def require_reloading(model: Any, component: Component, X: Tensor) -> None:
    """A fitted model must predict the same from its file."""
    with registry.knowing(type(node) for node in component.walk()), tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.gpf"))
        before, after = (getattr(one, "predict_proba", one.predict)(X) for one in (model, load(path)))
    require(before.isfinite().all(), "a fitted model's predictions are not finite")
    require(close(after, before, 1e-6), "it predicts otherwise after saving and loading. Keep its options in Settings")
