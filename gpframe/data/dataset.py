"""Training data, checked and copied."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import devices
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
PER_ROW = ("X", "y", "y_var", "observed", "noise_scale", "log_jacobian")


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
    #: What each row adds to the log density of ``y``, to give that of ``observed``.
    log_jacobian: Tensor | None = None

    @classmethod
    def read(cls, X: Any, y: Any, y_var: Any, device: torch.device, layout: Layout | None = None) -> "Data":
        """Private copies, so that nothing the caller does later can change a model."""
        layout, matrix = (layout, layout.read(X, "X", "the model", known_only=True)) if layout else Layout.parse(X)
        vector = as_vector(y, "y", len(matrix))
        known = as_variances(0.0 if y_var is None else y_var, "y_var", len(matrix))
        X_, y_, known = (t.detach().to(device, copy=True).contiguous() for t in (matrix, vector, known))
        return cls(X_, y_, known, layout)

    @classmethod
    def streamed(cls, stream: Stream, keep: float) -> "Data":
        """All the rows in memory if they hold at most ``keep`` numbers, and otherwise a sample and the stream."""
        first = stream.blocks[0].X
        layout = Layout.parse(first[:1])[0]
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

    def per_row(self) -> dict[str, Tensor]:
        return {name: values for name in PER_ROW if (values := getattr(self, name)) is not None}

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
        both: dict[str, Any] = {name: torch.cat([own, getattr(other, name)]) for name, own in self.per_row().items()}
        return replace(self, kept_as=kept_as, **both)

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
        return replace(kept, y=kept.y + shift, kept_as=index)
