"""The checks that a mean's basis is a function of each row alone, and that its hyperparameters can be learnt."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.stationary import RBF
from gpframe.means import Mean, MeanBasis
from gpframe.testing import components
from gpframe.testing.assertions import close, require

# Enough rows for most faults to show, and for a basis of a few dozen columns.
_ROWS = 60
# These numbers of columns are tried in turn, until the mean accepts one.
_WIDTHS = (3, 1, 2, *range(4, 65))


def _case(mean: Mean) -> tuple[Mean, Tensor]:
    """The mean, resolved for rows that it accepts, and those rows."""
    mean, refusal = mean.copy(), None
    if mean.columns:  # The test rows have no names.
        mean.columns = tuple(range(len(mean.columns)))
    for d in _WIDTHS:
        X = torch.from_numpy(np.random.default_rng(d).normal(size=(_ROWS, d)))
        try:
            resolved = mean.resolved(Layout.parse(np.zeros((1, d)))[0])
            for node in resolved.walk():
                X = node.example_inputs(X)
            resolved.check(X)
            components.variants(resolved)[0].evaluate(X)
        except (ValueError, IndexError, RuntimeError) as error:  # Code may index a column that is not there.
            refusal = refusal or error
        else:
            return resolved, X
    raise AssertionError(f"it accepts none of the test inputs ({refusal})")


def _basis(mean: Mean) -> None:
    mean, X = _case(mean)
    for bound in (found := components.variants(mean)):
        H = bound.evaluate(X)
        require(H.isfinite().all(), "its basis is not finite. If some rows are not allowed, define example_inputs")
        require(H.shape == found[0].evaluate(X).shape, "its number of columns depends on its hyperparameters")
        if H.numel():
            apart = torch.cat([bound.evaluate(rows) for rows in (X[:1], X[1:7], X[7:])])
            require(close(apart, H), "a row's basis depends on which other rows are given. Do not centre or scale X")
            components.require_own_device(lambda bound=bound: bound.evaluate(X))  # type: ignore[misc]


def _gradients(mean: Mean) -> None:
    mean, X = _case(mean)
    bound = components.variants(mean)[1]
    params = bound.bound_params()
    components.require_gradients(lambda trial, rows: mean.bind(trial).evaluate(rows), params, X[:5], "X")

    def projection(trial: Tensor) -> Tensor:
        H = MeanBasis.of(mean.bind(trial), X).basis(X)
        return H @ H.mT

    rng = np.random.default_rng(0)
    for slot in mean.slots():
        moved = params.clone()
        moved[slot.span] += params.new_tensor(rng.uniform(0.1, 0.3, slot.size))
        require(
            not close(projection(moved), projection(params), 1e-9),
            f"its {slot.name} cannot be learnt: it is unused, or only does what the coefficients do. Drop it",
        )


def _fitting(mean: Mean) -> None:
    mean, X = _case(mean)
    H, rng = components.variants(mean)[0].evaluate(X), np.random.default_rng(0)
    y = H @ H.new_tensor(rng.normal(size=H.shape[1])) + X[:, 0].sin() + X.new_tensor(rng.normal(0, 0.1, _ROWS))
    components.require_reloading(GPRegressor(RBF(ard=True), mean=mean).fit(X, y), mean, X)


CHECKS: dict[str, Callable[[Mean], None]] = {"basis": _basis, "gradients": _gradients, "fitting and saving": _fitting}
