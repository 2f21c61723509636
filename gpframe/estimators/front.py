"""What the classes with another library's calls share: an estimator underneath, and a model file."""

import os
from typing import Any, Self

from sklearn.exceptions import NotFittedError

from gpframe.files import storage


class NotFittedYetError(NotFittedError, RuntimeError):
    """Both scikit-learn's error and the RuntimeError that xGPR and LightGP raise."""


class Front:
    #: The fitted estimator. It is missing while there is no fit.
    model_: Any

    @property
    def _model(self) -> Any:
        if not hasattr(self, "model_"):
            raise NotFittedYetError(f"This {type(self).__name__} is not fitted with its present settings; call fit")
        return self.model_

    def _state(self) -> dict[str, Any]:
        """What :meth:`_restored` needs besides the estimator."""
        raise NotImplementedError

    @classmethod
    def _restored(cls, state: dict[str, Any], model: Any) -> Self:
        raise NotImplementedError

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted model to one file, which :func:`gpframe.load` opens as this class."""
        # A user's subclass is stored as the class that it extends.
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("gpframe."))
        model = self._model
        attributes = model._stored() | {storage.FRONT: [ours.__name__, self._state()]}
        storage.write(path, type(model).__name__, model.get_params(deep=False), attributes, model._fitted)
