"""A kernel on the Earth's surface."""

import re
from typing import Self

import torch
from torch import Tensor

from gpframe.data.columns import Column
from gpframe.data.layout import Layout
from gpframe.errors import InputError
from gpframe.kernels.stationary import RBF
from gpframe.kernels.warp import InputWarp

#: The Earth's mean radius, in kilometres.
RADIUS = 6371.0088
# Names that users give a column of longitudes, alone or as one word of several.
_LONGITUDE = re.compile(r"(?<![a-z])(lon|long|lng|longitude)(?![a-z])", re.I)


class _EquatorialPlane(Column):
    """The two coordinates that longitude turns, which count as one column and so share a length scale."""

    @property
    def width(self) -> int:
        return 2


class Sphere(InputWarp):
    """k = base(p, p'), for the points p on the Earth at a latitude and a longitude: degrees in, lengths in kilometres.

    Distance is measured along the chord, so every base kernel stays positive definite. With ``ard=True`` the base has
    two length scales, along the Earth's axis and across it. At the equator these are north-south and east-west.

    >>> paris, london = [[48.8566, 2.3522]], [[51.5072, -0.1276]]  # They are 344 km apart.
    >>> Sphere(RBF(length_scale=344.0)).compute(paris, london).round(2)
    array([[0.61]])
    """

    def transform(self, X: Tensor) -> Tensor:
        # The remainder makes -180° and 180° the same point to the last digit.
        latitude, longitude = X[..., 0].deg2rad(), X[..., 1].remainder(360).deg2rad()
        from_axis = latitude.cos()
        return RADIUS * torch.stack([latitude.sin(), from_axis * longitude.cos(), from_axis * longitude.sin()], -1)

    def _layout_of_parts(self) -> Layout:
        columns = self.layout.columns
        if len(columns) != 2 or self.layout.count != 2 or not self.layout.plain:
            raise InputError(
                f"Sphere takes two columns of numbers, latitude and then longitude, but is given "
                f"{[column.name or column.kind for column in columns]!s:.200}. Choose them as in "
                "Sphere(Matern(), columns=['lat', 'lon']), and add or multiply by another kernel for the others"
            )
        first, second = (column.name for column in columns)
        if _LONGITUDE.search(str(first)) and not _LONGITUDE.search(str(second)):
            raise InputError(f"Sphere takes latitude first, but is given {first!r}. Write columns={[second, first]}")
        return Layout((columns[0], _EquatorialPlane(second)))

    def check_inputs(self, X: Tensor) -> None:
        if (outside := X[:, 0].abs() > 90).any():
            row = int(outside.nonzero()[0])
            raise InputError(
                f"Sphere: row {row} of X has the latitude {X[row, 0].item():g}, which is outside -90 to 90. "
                "Give latitude and then longitude, both in degrees"
            )

    def example_inputs(self, X: Tensor) -> Tensor:
        return torch.stack([90 * (X[:, 0] / 4).sin(), 45 * X[:, 1]], 1)

    @classmethod
    def example(cls) -> Self:
        return cls(RBF(2000.0))
