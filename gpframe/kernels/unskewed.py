"""A kernel that sees skewed columns on a log scale."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import InputError
from gpframe.kernels.warp import InputWarp
from gpframe.parameters import hyperparameters


class Unskewed(InputWarp):
    """k = base(u, u') for u ∝ asinh((x - origin) / width): a log scale far from the origin, and a plain one near it.

    The slope of u is 1 at ``centre``, so the base's length scales are in the columns' own units there.
    """

    keeps_order = True

    class Settings(hyperparameters.Settings):
        origin: tuple[float, ...] = Field(default=(0.0,), description="One number, or one for each column.")
        width: tuple[NonNegativeFloat, ...] = Field(default=(1.0,), description="The same. 0 leaves a column as it is.")
        centre: tuple[float, ...] = Field(default=(0.0,), description="The same: where the slope is 1.")

    def _layout_of_parts(self) -> Layout:
        count, rows = len(self.layout.columns), []
        for name in ("origin", "width", "centre"):
            if len(values := getattr(self.settings, name)) not in (1, count):
                raise InputError(f"Unskewed: {name} has {len(values)} values, but X has {count} columns")
            rows.append([values[source % len(values)] for source in self.layout.sources])
        numbers = [self.layout.columns[source].kind != "category" for source in self.layout.sources]
        self._places = [i for i, width in enumerate(rows[1]) if width and numbers[i] and i not in self.layout.flags]
        self._constants = [[row[place] for place in self._places] for row in rows]
        return self.layout

    def transform(self, X: Tensor) -> Tensor:
        origin, width, centre = X.new_tensor(self._constants)
        places = torch.tensor(self._places, dtype=torch.int64, device=X.device)
        bent = torch.hypot(width, centre - origin) * ((X[..., places] - origin) / width).asinh()
        return X.index_copy(-1, places, bent)
