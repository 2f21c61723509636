"""A peer for each approximate solver. Each conditions at the size of a fitted model, and returns its predict."""

from collections.abc import Callable
from functools import partial

import numpy as np
from exact_peers import GPyPeer

import gpframe as gp

Predict = Callable[[np.ndarray], object]


def random_features(ours: gp.GPRegressor, X: np.ndarray, y: np.ndarray) -> Predict:
    """Its variances use a quarter of the features, which is its own advice."""
    import xGPR

    size, dataset = ours.solver_.num_rffs, xGPR.build_regression_dataset(X, y)
    model = xGPR.xGPRegression(size, size // 4, "Matern", kernel_settings={"matern_nu": 2.5}, verbose=False)
    model.set_hyperparams(np.array([-2.0, 0.0]), dataset)
    model.fit(dataset, mode="exact")
    return partial(model.predict, get_var=True)


def inducing_points(ours: gp.GPRegressor, X: np.ndarray, y: np.ndarray) -> Predict:
    import GPy

    kernel, inducing = GPyPeer("composite", X[:2], y[:2]).model.kern.copy(), ours._fit.model.plan.inducing
    return GPy.models.SparseGPRegression(X, y[:, None], kernel, inducing.cpu().numpy()).predict


def vecchia(ours: gp.GPRegressor, X: np.ndarray, y: np.ndarray) -> Predict:
    """It has no plugins, so its kernel is a Matérn, which is cheaper."""
    import gpboost

    solver, values = ours.solver_, np.array([0.01, 1.0, 1.0])
    model = gpboost.GPModel(gp_coords=X, cov_function="matern", gp_approx="vecchia", num_neighbors=solver.num_neighbors)
    model.neg_log_likelihood(values, y)
    model.set_prediction_data(num_neighbors_pred=solver.predict_count(ours._fit.model.problem))
    return lambda rows: model.predict(y=y, gp_coords_pred=rows, cov_pars=values, predict_var=True)


APPROXIMATE = {
    "features": ("xGPR", random_features),
    "sparse": ("GPy", inducing_points),
    "neighbors": ("GPBoost", vecchia),
}
