"""A fitted regressor as a BoTorch model. BoTorch is an extra, so it is imported only when one is asked for."""

from typing import Any

from gpframe.errors import require_extra


def as_model(estimator: Any) -> Any:
    """A ``botorch.models.model.Model`` that predicts as the estimator does now, whatever becomes of it later."""
    require_extra("botorch", "botorch")
    from gpframe.estimators.botorch.model import GPFrameModel

    return GPFrameModel.of(estimator._fitted)
