"""Rank kernels on one data set."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpframe.data.outputs import has_several
from gpframe.errors import InputError, InputTypeError
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.base import Kernel
from gpframe.plugins.expressions import as_kernel


def compare(kernels: Iterable[Kernel | str] | Mapping[str, Kernel | str], X: Any, y: Any, **options: Any) -> Any:
    """Fit each kernel, and rank them by leave-one-out density, best first.

    Args:
        kernels: Names, expressions or kernel objects, or a dict of them by title.
        options: Further arguments of :class:`GPRegressor`.

    Returns:
        A DataFrame with a row for each kernel. ``behind`` is its ``nlpd`` less the best one's, and
        ``behind_se`` the standard error of that. ``model`` holds the fitted regressor.
    """
    import pandas as pd

    if not isinstance(kernels, Mapping | list | tuple):
        raise InputTypeError("compare takes a list or dict of kernels first, and then X and y")
    titled = kernels if isinstance(kernels, Mapping) else {k if isinstance(k, str) else repr(k): k for k in kernels}
    if has_several(y):
        raise InputError("compare ranks kernels for one output, and y has several. Pass one column of it")
    if not titled:
        raise InputError("compare needs at least one kernel")
    built = {title: as_kernel(kernel) for title, kernel in titled.items()}  # A misspelling shows before any fit.
    models = {title: GPRegressor(kernel, **options).fit(X, y) for title, kernel in built.items()}
    scores = {title: model.loo() for title, model in models.items()}
    best = min(scores.values(), key=lambda score: score.nlpd)
    rows = {
        title: {
            "nlpd": score.nlpd,
            "behind": score.nlpd - best.nlpd,
            "behind_se": (score.log_density - best.log_density).std() / len(best.mean) ** 0.5,
            "rmse": score.rmse,
            "coverage": score.coverage,
            "log_marginal_likelihood": models[title].log_marginal_likelihood(),
            "model": models[title],
        }
        for title, score in scores.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("kernel").sort_values("nlpd", kind="stable")
