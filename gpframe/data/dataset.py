"""Training data, checked and copied."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import devices
from gpframe.data import flags
from gpframe.data.imputation import Imputer, has_gaps
from gpframe.data.inputs import as_variances, as_vector
from gpframe.data.layout import Layout
from gpframe.data.streams import Stream

# The most of a stream that is held in memory, to set the priors and to tune on.
_SAMPLE_ROWS, _SAMPLE_NUMBERS = 100_000, 2**24
# This many of an update's rows always enter the sample, so that it shows where they were.
_FEWEST_ADMITTED = 256
# Intervals mix over this many levels of known noise, where new rows come without their own.
_NOISE_LEVELS = 16
#: The fields of :class:`Data` that have an entry for each row, unless they are None.
PER_ROW = (
    "X",
    "y",
    "y_var",
    "observed",
    "noise_scale",
    "site_var",
    "log_jacobian",
    "missing",
    "gap_var",
    "log_exposure",
)


@dataclass(frozen=True)
class Data:
    """Rows of X and y, with each row's known noise variance, all in float64."""

    X: Tensor
    y: Tensor
    y_var: Tensor
    layout: Layout
    #: If copied rows were merged, the row that now stands for each of the user's.
    kept_as: Tensor | None = None
    #: If the rows are streamed, all of them. X and y are then a random sample.
    stream: Stream | None = None
    #: The user's own y, if ``y`` is a transform of it.
    observed: Tensor | None = None
    #: If the noise differs between rows, each row's factor on ``noise_var``.
    noise_scale: Tensor | None = None
    #: Further noise that only the solver sees, in a row that stands for a censored or an outlying observation.
    site_var: Tensor | None = None
    #: What each row adds to the log density of ``y``, to give that of ``observed``.
    log_jacobian: Tensor | None = None
    #: If any cell was missing, which numbers of X were filled in.
    missing: Tensor | None = None
    #: The noise variance that each row's missing cells add to ``y``. A new row's is not taken to be like it.
    gap_var: Tensor | None = None
    #: If counts have an exposure, its log, which is added to the latent function.
    log_exposure: Tensor | None = None
    #: What filled in these rows, or those that they were taken from. It spares :attr:`imputer` the work.
    filled_by: Imputer | None = field(default=None, repr=False)

    @classmethod
    def read(
        cls, X: Any, y: Any, y_var: Any, device: torch.device, layout: Layout | None = None, allow_nan: bool = False
    ) -> "Data":
        """Private copies, so that nothing the caller does later can change a model. Any NaN is for :meth:`filled`."""
        if layout:
            matrix = layout.read(X, "X", "the model", known_only=True, allow_nan=allow_nan)
        else:
            layout, matrix = Layout.parse(X, allow_nan=allow_nan)
        vector = as_vector(y, "y", len(matrix))
        known = as_variances(0.0 if y_var is None else y_var, "y_var", len(matrix))
        X_, y_, known = (t.detach().to(device, copy=True).contiguous() for t in (matrix, vector, known))
        return cls(X_, y_, known, layout)

    @classmethod
    def streamed(cls, stream: Stream, keep: float) -> "Data":
        """All the rows in memory if they hold at most ``keep`` numbers, and otherwise a sample and the stream."""
        first = stream.blocks[0].X
        layout = Layout.parse(first[:1], allow_nan=True)[0]
        count = min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // layout.count)
        if not stream.shared and (stream.total <= count or stream.total * layout.count <= keep):
            size, way_out = (
                20.0 * stream.total * (layout.count + 2),
                "Use solver='sparse' or 'features', which stream",
            )
            devices.require_memory(size, stream.device, f"Holding {stream.total:,} rows", way_out)
            return cls(*stream.sample(stream.total, layout.count), layout)
        return cls(*stream.sample(count, layout.count), layout, stream=stream)

    @property
    def rows(self) -> int:
        return self.stream.total if self.stream else len(self.y)

    @property
    def given_y(self) -> Tensor:
        """y as the user gave it."""
        return self.y if self.observed is None else self.observed

    def exposed(self, f: Tensor, rows: Any = slice(None)) -> Tensor:
        """What the likelihood sees of the latent function at these rows."""
        return f if self.log_exposure is None else f + self.log_exposure[rows]

    def per_row(self) -> dict[str, Tensor]:
        return {name: values for name in PER_ROW if (values := getattr(self, name)) is not None}

    def filled(self, earlier: "Data | None" = None) -> "Data":
        """With conditional means in place of NaN, as these rows or else the earlier ones suggest."""
        if not has_gaps(self.X):
            return self
        imputer = Imputer(self.X, self.layout) if earlier is None else earlier.imputer
        return replace(self, X=imputer.expected(self.X), missing=self.X.isnan(), filled_by=imputer)

    def unfilled(self) -> Tensor:
        """X with NaN in its missing cells."""
        return self.X if self.missing is None else self.X.masked_fill(self.missing, math.nan)

    def as_given(self) -> "Data":
        """The user's own cells and y, without what a fit has added to them."""
        return Data(
            self.unfilled(), self.given_y, self.y_var, self.layout, self.kept_as, log_exposure=self.log_exposure
        )

    def flagged(self, outputs: Sequence[Tensor]) -> "Data":
        """With a flag in each column whose being missing says something about these outputs."""
        if self.missing is None or self.layout.flags:
            return self
        if not (layout := flags.flagged(self.layout, self.X, self.missing, outputs)).flags:
            return self
        return replace(self, X=layout.with_flags(self.unfilled()), layout=layout).filled()

    @functools.cached_property
    def imputer(self) -> Imputer:
        """It depends only on the cells that are present, so a model file need not hold it."""
        return self.filled_by or Imputer(self.unfilled(), self.layout)

    @property
    def known_noise(self) -> Tensor:
        """Each row's noise variance apart from ``noise_var``."""
        return self.y_var if self.gap_var is None else self.y_var + self.gap_var

    @functools.cached_property
    def usual_y_var(self) -> float:
        """The known noise to expect of a new row that comes without its own."""
        return float(self.y_var.mean())

    def y_var_levels(self) -> Tensor:
        """A few equally likely values that stand for the rows' known noise."""
        if not self.usual_y_var:
            return self.y_var[:1]
        shares = self.y_var.sort().values.tensor_split(min(_NOISE_LEVELS, len(self)))
        return torch.stack([share.mean() for share in shares])

    def joined(self, other: "Data") -> "Data":
        """With more rows. In a stream's sample, they get their share of the places."""
        if self.stream:
            rng, total = np.random.default_rng(self.stream.total), self.stream.total + len(other)
            count = min(max(rng.binomial(len(other), len(self) / total), _FEWEST_ADMITTED), len(other), len(self))
            old, new = (
                torch.as_tensor(np.sort(rng.choice(len(data), size, replace=False)), device=self.y.device)
                for data, size in [(self, len(self) - count), (other, count)]
            )
            return replace(self.take(old).joined(other.take(new)), stream=replace(self.stream, total=total))
        kept_as = self.kept_as
        if kept_as is not None:
            kept_as = torch.cat([kept_as, len(self) + torch.arange(len(other), device=kept_as.device)])
        first, second = self._with_fields_of(other), other._with_fields_of(self)
        both: dict[str, Any] = {name: torch.cat([own, getattr(second, name)]) for name, own in first.per_row().items()}
        return replace(self, layout=self.layout.including(other.X), kept_as=kept_as, filled_by=None, **both)

    def _with_fields_of(self, other: "Data") -> "Data":
        """Complete rows that join incomplete ones say that they lack nothing. Rows without an exposure have 1."""
        zeros: dict[str, Any] = {
            name: theirs.new_zeros(len(self), *theirs.shape[1:])
            for name in ("site_var", "missing", "gap_var", "log_exposure")
            if getattr(self, name) is None and (theirs := getattr(other, name)) is not None
        }
        return replace(self, **zeros)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Data":
        whole = isinstance(rows, slice) and rows == slice(None)
        taken: dict[str, Any] = {name: values[rows] for name, values in self.per_row().items()}
        return replace(self, kept_as=self.kept_as if whole else None, stream=None, **taken)

    def merged(self, group: np.ndarray) -> "Data":
        """With one row for each group: its first inputs, and its mean y."""
        first, index = (torch.as_tensor(a, device=self.y.device) for a in np.unique(group, True, True)[1:])
        kept = self.take(first)
        shift = torch.zeros_like(kept.y).index_add_(0, index, self.y - kept.y[index]) / index.bincount()
        imputer = None if kept.missing is None else Imputer(kept.unfilled(), kept.layout)
        return replace(kept, y=kept.y + shift, kept_as=index, filled_by=imputer)
