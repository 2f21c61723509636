"""The kernels that are chosen among."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch

from gpframe.data.dataset import Data
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.matern import Matern
from gpframe.kernels.stationary import RBF
from gpframe.kernels.unskewed import Unskewed

# A column is tried on a log scale if it is more skewed than this. A log-normal is, once its log's std passes 0.3.
_SKEWED = 1.0
# Its skewness must also be this many standard errors from zero.
_SIGNIFICANT = 2.5
# With fewer distinct values than this, a log scale would only space them anew.
_FEWEST_VALUES = 5
# The widths that are tried for the log scale's plain stretch, as multiples of the least.
_WIDTHS = 2.0 ** np.arange(12)


@dataclass(frozen=True)
class Form:
    """A kernel's structure.

    Attributes:
        nu: The main term's smoothness. Infinity is the RBF's.
        unskewed: Whether skewed columns are seen on a log scale.
        trend: Whether there is a linear trend.
        second: The smoothness of a second term with length scales of its own, if there is one.
    """

    nu: float = 2.5
    unskewed: bool = False
    trend: bool = False
    second: float | None = None


class Forms:
    """Builds each form's kernel for one table's columns."""

    def __init__(self, data: Data) -> None:
        self.data, layout, X = data, data.layout, data.X.cpu().numpy()
        first = {source: place for place, source in reversed(list(enumerate(layout.sources)))}
        #: Each column's first number, unless it is a category.
        self._places = {first[i]: i for i, c in enumerate(layout.columns) if c.kind != "category"}
        self._log_scales = np.zeros((3, len(layout.columns)))
        for place in np.flatnonzero(np.abs(_skewness(X)) > max(_SKEWED, _SIGNIFICANT * math.sqrt(6 / len(X)))).tolist():
            if place in self._places and len(np.unique(X[:, place])) >= _FEWEST_VALUES:
                self._log_scales[:, self._places[place]] = _log_scale(X[:, place])

    def offer_log_scale(self, column: int, origin: float, width: float, centre: float) -> None:
        self._log_scales[:, column] = origin, width, centre

    @property
    def skewed(self) -> list[Hashable]:
        """The names or numbers of the columns that a log scale would change."""
        return [self.data.layout.columns[i].name or f"column {i}" for i in np.flatnonzero(self._log_scales[1])]

    def kernel(self, form: Form) -> Kernel:
        alone = not (form.unskewed or form.trend or form.second)
        kernel = _stationary(form.nu, None if alone else "")
        if form.second:
            kernel += _stationary(form.second, "second")
        if form.trend:
            kernel += Trend(spread=self._spreads(form.unskewed), label="trend")
        return self._unskewed(kernel) if form.unskewed else kernel

    def trend_alone(self, unskewed: bool) -> Kernel:
        kernel = Trend(spread=self._spreads(unskewed))
        return self._unskewed(kernel) if unskewed else kernel

    def _unskewed(self, kernel: Kernel) -> Unskewed:
        return Unskewed(kernel, **dict(zip(("origin", "width", "centre"), self._log_scales, strict=True)))

    def _spreads(self, unskewed: bool) -> np.ndarray:
        X, found = self.data.X, np.ones(len(self.data.layout.columns))
        X = self._unskewed(RBF()).resolved(self.data.layout).transform(X) if unskewed else X
        spreads = (X - X[0]).std(0, correction=0)
        found[[*self._places.values()]] = torch.where(spreads > 0, spreads, 1.0).cpu().numpy()[[*self._places]]
        return found


def _stationary(nu: float, label: str | None) -> Kernel:
    return RBF(ard=True, label=label) if nu == math.inf else Matern(nu, ard=True, label=label)


def _skewness(X: np.ndarray) -> np.ndarray:
    """Of each column, and 0 for a constant one."""
    Z = (X - X[0]) / np.where((span := np.ptp(X, axis=0)) > 0, span, 1)
    Z = Z - Z.mean(0)
    return (Z**3).mean(0) / np.maximum((Z**2).mean(0) ** 1.5, 1e-300)


def _log_scale(x: np.ndarray) -> tuple[float, float, float]:
    """The origin, at the crowded end; the width that leaves the least skew; and the median."""
    origin = x.min() if _skewness(x[:, None])[0] > 0 else x.max()
    distances = np.abs(x - origin)
    # A narrower width would tear the rows at the origin away from their nearest neighbours.
    widths = np.quantile(distances[distances > 0], 0.05) * _WIDTHS
    return origin, widths[np.abs(_skewness(np.arcsinh(distances[:, None] / widths))).argmin()], np.median(x)
