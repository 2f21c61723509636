"""Open a saved model."""

import os
from typing import Any

import torch

from gpframe.devices import without_autocast
from gpframe.errors import ModelFileError
from gpframe.estimators import front
from gpframe.estimators.classifier import GPClassifier
from gpframe.estimators.lightgp.models import GPExact, GPSparse
from gpframe.estimators.regressor import GPRegressor
from gpframe.estimators.xgpr.classification import xGPDiscriminant
from gpframe.estimators.xgpr.regression import xGPRegression
from gpframe.files import storage

ESTIMATORS: dict[str, Any] = {cls.__name__: cls for cls in (GPRegressor, GPClassifier)}
FRONTS: dict[str, Any] = {cls.__name__: cls for cls in (GPExact, GPSparse, xGPRegression, xGPDiscriminant)}


@torch.inference_mode(False)
@without_autocast
def load(path: str | os.PathLike, device: str | torch.device = "cpu") -> Any:
    """The model that ``save`` wrote, on this device whichever it was fitted on. No code in the file is run."""
    stored = storage.read(path, device)
    if stored.kind not in ESTIMATORS:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it holds an unknown estimator, {stored.kind}")
    estimator = ESTIMATORS[stored.kind](**stored.arguments | {"device": device})
    vars(estimator).update({name: value for name, value in stored.attributes.items() if name.endswith("_")})
    estimator._adopt(stored.fit)
    if front.STORED_AS not in stored.attributes:
        return estimator
    try:
        name, state = stored.attributes[front.STORED_AS]
        return FRONTS[name]._restored(state, estimator)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it is damaged ({error!r})") from error
