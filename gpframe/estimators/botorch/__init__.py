"""A fitted regressor as a BoTorch model. BoTorch is an extra, so it is imported only when one is asked for."""

from typing import Any

from gpframe.errors import require_extra
from gpframe.posterior.batched.outputs import views_of


def as_model(estimator: Any) -> Any:
    """A ``botorch.models.model.Model`` that predicts as the estimator does now, whatever becomes of it later."""
    require_extra("botorch", "botorch")
    from gpframe.estimators.botorch.model import GPFrameModel

    if several := vars(estimator).get("_several"):
        return GPFrameModel.of(views_of(several.fit), several.table.X)
    ensemble = estimator._fitted.ensemble
    data = ensemble.model.data
    return GPFrameModel.of([[ensemble]], data.X[:, [i for i in range(data.layout.count) if i not in data.layout.flags]])
