"""Open a saved model."""

import os
import pkgutil
from typing import Any

import torch

from gpframe.devices import without_autocast
from gpframe.errors import InputError, ModelFileError
from gpframe.estimators.predictor import ClassPredictor, Predictor
from gpframe.files import storage

# The public classes that a file may name. Each is imported only when a file does.
_ESTIMATORS = {"GPRegressor": Predictor, "GPClassifier": ClassPredictor}
_FRONTS = ("GPExact", "GPSparse", "xGPRegression", "xGPDiscriminant")


@torch.inference_mode(False)
@without_autocast
def load(path: str | os.PathLike, device: str | torch.device = "cpu") -> Any:
    """The model that ``save`` wrote, on this device whichever it was fitted on. No code in the file is run."""
    return _built(storage.read(path, device), path, device)


def load_to_predict(path: str | os.PathLike, device: str | torch.device) -> Any:
    """The same for the command line, which takes only our own estimators. Each comes as its predictor."""
    stored = storage.read(path, device)
    if stored.kind not in _ESTIMATORS or storage.FRONT in stored.attributes:
        name = type(_built(stored, path, device)).__name__
        raise InputError(f"{os.fspath(path)} was saved by {name}. Open it in Python, with gp.load")
    predictor = _ESTIMATORS[stored.kind]()
    vars(predictor).update(stored.arguments)
    return _filled(predictor, stored)


def _built(stored: storage.Stored, path: str | os.PathLike, device: str | torch.device) -> Any:
    if stored.kind not in _ESTIMATORS:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it holds an unknown estimator, {stored.kind}")
    estimator = _filled(pkgutil.resolve_name(f"gpframe:{stored.kind}")(**stored.arguments | {"device": device}), stored)
    if storage.FRONT not in stored.attributes:
        return estimator
    try:
        name, state = stored.attributes[storage.FRONT]
        if name not in _FRONTS:
            raise KeyError(name)
        return pkgutil.resolve_name(f"gpframe:{name}")._restored(state, estimator)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it is damaged ({error!r})") from error


def _filled(model: Any, stored: storage.Stored) -> Any:
    vars(model).update({name: value for name, value in stored.attributes.items() if name.endswith("_")})
    return model._adopt(stored.fit)
