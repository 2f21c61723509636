"""An estimator's hold on its fit. Predicting needs no more, so this imports neither scikit-learn nor the search."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

import numpy as np
from torch import Tensor

from gpframe.data.imputation import check_filled, has_gaps
from gpframe.data.layout import Layout
from gpframe.errors import InputError
from gpframe.posterior.fitted import Fitted

M = TypeVar("M", bound=Callable[..., Any])


def for_several_outputs(method: M) -> M:
    """A model of several outputs answers by the method of the same name in :class:`SeveralOutputs`."""

    @functools.wraps(method)
    def either(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (several := self.__dict__.get("_several")) is None:
            return method(self, *args, **kwargs)
        return getattr(several, method.__name__)(*args, **kwargs)

    return cast(M, either)


class HasColumns:
    def _record_columns(self, layout: Layout) -> None:
        self.n_features_in_ = len(layout.columns)
        self.__dict__.pop("feature_names_in_", None)
        if layout.names and all(isinstance(name, str) for name in layout.names):
            self.feature_names_in_ = np.array(layout.names, dtype=object)


class FitHolder(HasColumns):
    def _forget(self) -> None:
        """Drop what an earlier fit left, which a fit of another kind would not replace."""
        for name in ("_fit", "_several", "output_correlation_", "output_names_"):
            self.__dict__.pop(name, None)

    def _adopt(self, fit: Fitted) -> Self:
        self._forget()
        self.kernel_, self.mean_, self.likelihood_ = fit.components()
        self.hyperparameters_, self.samples_ = fit.hyperparameters(), fit.samples()
        self._fit, self.solver_, self.elbo_ = fit, fit.model.solver, fit.result.elbo
        self._record_columns(fit.model.data.layout)
        return self

    @property
    def _fitted(self) -> Fitted:
        if "_several" in self.__dict__:
            raise InputError("This needs a model of one output. Take one from model.outputs_")
        if "_fit" not in self.__dict__:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit(X, y) first")
        return self._fit

    def _read(self, X: Any) -> Tensor:
        return self._checked(self._fitted.model.data.layout.read(X, "X", type(self).__name__, allow_nan=True))

    def _read_chunks(self, X: Any) -> tuple[int, Iterator[tuple[slice, Tensor]]]:
        """The number of rows, and the rows in chunks with their places, as :meth:`Layout.read_chunks` gives them."""
        fit = self._fitted
        count, chunks = fit.model.data.layout.read_chunks(X, "X", type(self).__name__)
        if not fit.checks_inputs:
            return count, chunks
        return count, ((span, self._checked_from(span.start, rows)) for span, rows in chunks)

    def _checked_from(self, first: int | None, rows: Tensor) -> Tensor:
        try:
            return self._checked(rows)
        except InputError as error:
            if not first:
                raise
            raise type(error)(f"{error} (these rows are counted from X's row {first})") from None

    def _checked(self, rows: Tensor) -> Tensor:
        model = self._fit.model

        def check(rows: Tensor) -> None:
            model.kernel.check(rows)
            model.mean_function.check(rows)

        if has_gaps(rows):
            check_filled(check, model.data.imputer.expected(rows.detach().to(model.space.device)))
        else:
            check(rows)
        return rows
