"""Open a saved model."""

import os
from typing import Any

import torch

from gpframe.devices import without_autocast
from gpframe.errors import ModelFileError
from gpframe.estimators.classifier import GPClassifier
from gpframe.estimators.regressor import GPRegressor
from gpframe.files import storage

ESTIMATORS: dict[str, Any] = {cls.__name__: cls for cls in (GPRegressor, GPClassifier)}


@torch.inference_mode(False)
@without_autocast
def load(path: str | os.PathLike, device: str | torch.device = "cpu") -> Any:
    """The model that ``save`` wrote, on this device whichever it was fitted on. No code in the file is run."""
    stored = storage.read(path, device)
    if stored.kind not in ESTIMATORS:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it holds an unknown estimator, {stored.kind}")
    estimator = ESTIMATORS[stored.kind](**stored.arguments | {"device": device})
    vars(estimator).update({name: value for name, value in stored.attributes.items() if name.endswith("_")})
    return estimator._adopt(stored.fit)
