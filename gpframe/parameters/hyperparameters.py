"""What a kernel declares: hyperparameters, which are learnt, and settings, which are not."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
import pydantic
import torch

from gpframe.errors import InputError, unknown

Unit = Literal["length", "period", "variance"]
Value = float | np.ndarray


class Hyper:
    """A positive hyperparameter, learnt on the log scale.

    Inside a kernel's formula the attribute is a tensor. Anywhere else it is a float or a read-only array.

    Args:
        default: The value when the constructor is given none. A sequence makes it a vector.
        unit: ``"length"`` or ``"period"`` for a distance in X, ``"variance"`` for a factor of the
            covariance, or None for a pure number. The default prior and the starting points follow
            from the unit and the data.
        per_column: Whether ``ard=True`` gives every input column a value of its own.
        size: The name of an integer setting that holds this vector's length.
    """

    def __init__(
        self,
        default: float | Sequence[float] = 1.0,
        unit: Unit | None = None,
        *,
        per_column: bool = False,
        size: str | None = None,
    ) -> None:
        if unit is not None and unit not in get_args(Unit):
            raise unknown("unit", unit, get_args(Unit))
        self.default = positive(default, "A Hyper's default")
        self.unit = unit
        self.per_column = per_column
        self.size = size

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, kernel: Any, owner: type | None = None) -> Any:
        return self if kernel is None else kernel._values[self.name]

    def __set__(self, kernel: Any, value: Any) -> None:
        raise AttributeError(f"{self.name} is read-only; give it to the constructor or use set_params")


def positive(value: Any, what: str) -> Value:
    """A private copy of a positive number or of a flat sequence of them."""
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            raise InputError(
                f"{what} is a tensor that needs a gradient, which a constructor would drop; "
                "use kernel.bind(...), or gp.sample_kernel(...) in a Pyro model"
            )
        value = value.tolist()
    try:
        array = np.array(value)
    except ValueError:  # Ragged.
        array = np.array(None)
    valid = array.dtype.kind in "iuf" and array.ndim <= 1 and array.size > 0
    if not (valid and np.isfinite(array).all() and (array > 0).all()):
        raise InputError(f"{what} must be positive and finite, got {value!r:.80}")
    if array.ndim == 0:
        return float(array)
    array = array.astype(float)
    array.flags.writeable = False
    return array


class Settings(pydantic.BaseModel):
    """A kernel's fixed options. Subclass it inside the kernel, as ``class Settings(gp.Settings)``."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    intercept: bool = pydantic.Field(
        default=True, description="Whether the model fits a constant term. The kernel's formula is unchanged."
    )

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Each keyword that is accepted, and the setting that it means."""
        found = {}
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias or name]
            found.update({choice: name for choice in choices if isinstance(choice, str)})
        return found

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        """Validate, and put pydantic's findings into one plain sentence each."""
        plain = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in values.items()}
        try:
            return cls(**plain)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            where = str(problem["loc"][0]) if problem["loc"] else "settings"
            if problem["type"] == "missing":
                raise InputError(f"{owner} needs the setting {where}") from None
            if problem["type"] == "extra_forbidden":
                raise InputError(f"{owner} was given {where} under two spellings; keep one") from None
            reason = problem["msg"].removeprefix("Value error, ")
            raise InputError(f"{owner}: invalid {where}={plain.get(where, plain)!r:.80}. {reason}") from None
