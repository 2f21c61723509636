"""Increasing transforms of y, under which a GP with normal noise fits better."""

import math
from typing import Literal

import pydantic
import torch
from torch import Tensor

from gpframe.errors import InputError


class Transform(pydantic.BaseModel):
    """A transform of u = (y - origin) / unit.

    Attributes:
        family: ``"power"`` is u to that power, and the log of u at the power 0. ``"logit"`` is for u between 0 and 1.
            ``"yeo_johnson"`` is for u of either sign. With a negative unit it shortens the left tail, not the right.
            ``"identity"`` only bounds y.
        low: The least value that y can take, if it is bounded.
        high: The greatest.
        censored: For each bound, whether rows pile up on it. Such a row says only that the bound was reached.
        straight_from: Beyond this u the transform is a straight line. Otherwise a log's inverse would turn a wide
            prediction, far from the data, into an enormous mean.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    family: Literal["power", "logit", "yeo_johnson", "identity"] = "power"
    power: float = pydantic.Field(default=0.0, ge=0, le=1)
    origin: float = 0.0
    unit: float = 1.0
    low: float | None = None
    high: float | None = None
    censored: tuple[bool, bool] = (False, False)
    straight_from: float | None = pydantic.Field(default=None, gt=0)

    @pydantic.model_validator(mode="after")
    def _increasing(self) -> "Transform":
        if self.unit == 0 or (self.unit < 0 and self.family != "yeo_johnson"):
            raise ValueError("unit must be positive")
        if any(bound is None for bound, censored in zip((self.low, self.high), self.censored, strict=True) if censored):
            raise ValueError("a censored side needs its bound")
        return self

    def describe(self) -> str:
        shifted = f"y {'-' if self.origin > 0 else '+'} {abs(self.origin):.3g}" if self.origin else "y"
        if self.family == "identity":
            ends = {"at least": self.low, "at most": self.high}
            return "a y that is " + " and ".join(f"{words} {end:g}" for words, end in ends.items() if end is not None)
        if self.family == "logit":
            return f"the logit of y, between {self.low or 0:g} and {self.high or self.unit:.3g}"
        if self.family == "yeo_johnson":
            return f"a Yeo-Johnson transform of y, which shortens its {'right' if self.unit > 0 else 'left'} tail"
        roots = {0: "the log of", 0.25: "the fourth root of", 0.5: "the square root of"}
        return f"{roots[self.power]} {shifted}" if self.power in roots else f"{shifted} to the power {self.power:g}"

    def allows(self, y: Tensor) -> Tensor:
        """Whether each y can occur."""
        u = (y - self.origin) / self.unit
        above = (u > 0) | (self.family not in ("power", "logit"))
        below = (u < 1) | (self.family != "logit") | (self.straight_from is not None)
        return above & below & (y == self._bounded(y))

    def sides(self, y: Tensor) -> Tensor:
        """-1 where y is censored at its lower bound, 1 where at its upper, and 0 elsewhere."""
        found = torch.zeros_like(y)
        for side, bound, censored in zip((-1, 1), (self.low, self.high), self.censored, strict=True):
            found = found.masked_fill(y == bound, side) if censored and bound is not None else found
        return found

    def check(self, y: Tensor) -> None:
        if not (allowed := self.allows(y)).all():
            row = int((~allowed).nonzero()[0])
            raise InputError(
                f"y has {y[row]:g} in row {row}, which a model of {self.describe()} rules out. Fit again on all the "
                "rows, with likelihood='auto' or 'gaussian'"
            )

    def _bounded(self, y: Tensor) -> Tensor:
        return y if self.low is None and self.high is None else y.clamp(self.low, self.high)

    def __call__(self, y: Tensor) -> Tensor:
        u = (y - self.origin) / self.unit
        if self.straight_from is None:
            return math.copysign(1, self.unit) * self._forward(u)
        bent = u.clamp_max(self.straight_from)
        return math.copysign(1, self.unit) * (self._forward(bent) + (u - bent) * self._log_slope(bent).exp())

    def log_slope(self, y: Tensor) -> Tensor:
        """The log of the derivative in y."""
        u = (y - self.origin) / self.unit
        return self._log_slope(u.clamp_max(self.straight_from or math.inf)) - math.log(abs(self.unit))

    def log_jacobian(self, y: Tensor) -> Tensor:
        """The same, but 0 for a censored row, which has a probability and not a density."""
        return self.log_slope(y) * (self.sides(y) == 0)

    def inverse(self, z: Tensor) -> Tensor:
        """y, which stays within its bounds."""
        z = z if self.unit > 0 else -z
        if self.straight_from is None:
            return self._bounded(self.origin + self.unit * self._backward(z))
        end = z.new_tensor(self.straight_from)
        bent = z.minimum(self._forward(end))
        u = self._backward(bent) + (z - bent) * (-self._log_slope(end)).exp()
        return self._bounded(self.origin + self.unit * u)

    def _forward(self, u: Tensor) -> Tensor:
        if self.family == "identity":
            return u
        if self.family == "logit":
            return u.logit()
        if self.family == "power":
            return u**self.power if self.power else u.log()
        return _box_cox(u.relu(), self.power) - _box_cox(-u.clamp_max(0), 2 - self.power)

    def _backward(self, z: Tensor) -> Tensor:
        if self.family == "identity":
            return z
        if self.family == "logit":
            return z.sigmoid()
        if self.family == "power":
            return z.relu() ** (1 / self.power) if self.power else z.exp()
        return _box_cox_inverse(z.relu(), self.power) - _box_cox_inverse(-z.clamp_max(0), 2 - self.power)

    def _log_slope(self, u: Tensor) -> Tensor:
        if self.family == "identity":
            return torch.zeros_like(u)
        if self.family == "logit":
            return -u.log() - (-u).log1p()
        if self.family == "power":
            return (self.power - 1) * u.log() + math.log(self.power or 1)
        return (self.power - 1) * torch.copysign(u.abs().log1p(), u)


def _box_cox(u: Tensor, power: float) -> Tensor:
    """Of 1 + u."""
    return (power * u.log1p()).expm1() / power if power else u.log1p()


def _box_cox_inverse(z: Tensor, power: float) -> Tensor:
    return ((power * z).log1p() / power if power else z).expm1()
