"""A kernel's random features, as a scikit-learn transformer."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpframe import linalg
from gpframe.data.inputs import like, require_count
from gpframe.data.layout import Layout
from gpframe.estimators import options
from gpframe.estimators.conventions import Estimator
from gpframe.estimators.datasets import require_table
from gpframe.kernels.base import Kernel
from gpframe.plugins.expressions import as_kernel
from gpframe.solvers.fourier import Fourier


class RandomFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Features whose dot products approximate a kernel, at the kernel's own hyperparameters.

    Args:
        kernel: A kernel with a spectrum, such as a fitted model's ``kernel_``, or its name or expression.
        num_rffs: The number of features. A kernel with only exact ones, such as Linear, gives just those.
    """

    def __init__(
        self,
        kernel: Kernel | str = "RBF",
        num_rffs: int = 1024,
        *,
        kernel_settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel, self.num_rffs = kernel, num_rffs
        self.kernel_settings, self.random_state = kernel_settings, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the frequencies for X's columns."""
        require_count(self.num_rffs, "num_rffs", 2)
        kernel = as_kernel(self.kernel, self.kernel_settings)
        layout, rows = Layout.parse(X := kernel.read_sequences(X))
        require_table(X)
        kernel = kernel.resolved(layout)
        kernel.check(rows)
        seed = int(options.read_generator(self.random_state).integers(2**31))
        self._origin, self._layout = layout.centre(rows), layout
        self._basis = Fourier(kernel.bind(rows.new_tensor(kernel.get_params())), self._origin, self.num_rffs, seed)
        self._n_features_out = self._basis.size
        self._record_columns(layout)
        return self

    def transform(self, X: Any) -> Any:
        """The features, one row for each of X's."""
        check_is_fitted(self)
        rows = self._layout.read(X, "X", type(self).__name__).to(self._origin.device)
        self._basis.kernel.check(rows)
        chunks = linalg.spans(len(rows), linalg.chunk_rows(self._basis.size, rows.device))
        return like(torch.cat([self._basis(rows[chunk]) for chunk in chunks]), X)
