"""What a component declares: hyperparameters, which are learnt, settings, which are not, and parts."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
import pydantic
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from gpframe.errors import InputError, unknown

Unit = Literal["length", "period", "variance", "location", "noise"]
Value = float | np.ndarray
_ENDS = ("lower_bound", -np.inf), ("upper_bound", np.inf)


class Hyper:
    """A hyperparameter. It is learnt on an unconstrained scale, which for a positive one is its log.

    Inside a formula the attribute is a tensor. Anywhere else it is a float or a read-only array.

    Args:
        default: The value when the constructor is given none. It also gives the shape: a number, a vector or a matrix.
        unit: ``"length"`` or ``"period"`` for a distance in X, ``"location"`` for a place along a column,
            ``"variance"`` for a factor of the covariance, or None for a pure number. The default prior and the
            starting points follow from the unit and the data. For a pure number, and for any value with bounds of
            its own, the prior is centred on the value that the component was built with.
        constraint: From ``torch.distributions.constraints``: the real line, a half line or an interval, which holds
            for each entry. The default is ``real`` for a location and ``positive`` for anything else.
        per_column: Whether ``ard=True`` gives every input column a value of its own.
        size: The name of an integer setting that holds this vector's length.
    """

    def __init__(
        self,
        default: Any = 1.0,
        unit: Unit | None = None,
        *,
        constraint: constraints.Constraint | None = None,
        per_column: bool = False,
        size: str | None = None,
    ) -> None:
        if unit is not None and unit not in get_args(Unit):
            raise unknown("unit", unit, get_args(Unit))
        self.constraint = _entrywise(constraint or (constraints.real if unit == "location" else constraints.positive))
        self.low, self.high = (float(getattr(self.constraint, *end)) for end in _ENDS)
        #: Whether its unconstrained value is its log, and whether it has no bound at all.
        self.is_positive, self.is_real = (self.low, self.high) == (0, np.inf), self.high == -self.low == np.inf
        self._bijection = biject_to(self.constraint)
        #: A real hyperparameter is its unconstrained value times this scale, plus this centre.
        self.centre: Any = 0.0
        self.scale: Any = 1.0
        self.unit = unit if (self.is_real if unit == "location" else self.is_positive) else None
        self.default, self.per_column, self.size = self.checked(default, "A Hyper's default"), per_column, size
        self.shape = shape_of(self.default)
        if len(self.shape) > 1 and (per_column or size):
            raise InputError("A matrix Hyper takes its shape from its default, and so has no per_column or size")

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, component: Any, owner: type | None = None) -> Any:
        if component is None:
            return self
        given = component._tensors.get(self.name)
        return component._values[self.name] if given is None else given.value

    def __set__(self, component: Any, value: Any) -> None:
        raise AttributeError(f"{self.name} is read-only; give it to the constructor or use set_params")

    def checked(self, value: Any, what: str) -> Value:
        """A private, read-only copy of a number or an array that lies strictly within the constraint."""
        if isinstance(value, float) and self.low < value < self.high:
            return float(value)
        try:
            array = np.array(value.tolist() if isinstance(value, Tensor) else value)
        except ValueError:  # Ragged.
            array = np.array(None)
        if not (array.dtype.kind in "iuf" and array.size and self.allows(array.ravel().tolist())):
            raise InputError(f"{what} must be {self.describe_range()}, got {value!r:.80}")
        array = array.astype(float)
        array.flags.writeable = False
        return array if array.ndim else float(array)

    def allows(self, numbers: Sequence[float]) -> bool:
        """Whether all of them lie strictly within the constraint."""
        low, high = self.low, self.high
        return all(low < number < high for number in numbers)

    def describe_range(self) -> str:
        if self.is_positive or self.is_real:
            return "positive and finite" if self.is_positive else "finite"
        return f"strictly between {self.low:g} and {self.high:g}"

    def constrain(self, free: Any) -> Any:
        """The hyperparameter, from its unconstrained value in an array or a tensor."""
        if self.is_positive:
            return free.exp() if isinstance(free, Tensor) else np.exp(free)
        if self.is_real:
            return _like(self.centre, free) + _like(self.scale, free) * free
        return _through(self._bijection, free)

    def unconstrain(self, value: Any) -> Any:
        if self.is_positive:
            return value.log() if isinstance(value, Tensor) else np.log(value)
        if self.is_real:
            return (value - _like(self.centre, value)) / _like(self.scale, value)
        return _through(self._bijection.inv, value)

    def log_jacobian(self, free: Tensor) -> Tensor:
        """The log of :meth:`constrain`'s absolute derivative, entry by entry."""
        if self.is_real:
            return free.new_tensor(np.log(self.scale)).expand_as(free)
        return free if self.is_positive else self._bijection.log_abs_det_jacobian(free, self.constrain(free))

    def standardized(self, centre: Any, scale: Any) -> Self:
        twin = copy.copy(self)
        twin.centre, twin.scale = np.array(centre), np.array(scale)
        return twin


def shape_of(value: Value | Tensor) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _like(numbers: Any, other: Any) -> Any:
    return other.new_tensor(numbers) if isinstance(other, Tensor) else numbers


def _through(transform: Transform, values: Any) -> Any:
    return (
        transform(values)
        if isinstance(values, Tensor)
        else transform(torch.from_numpy(np.array(values, float))).numpy()
    )


def _entrywise(constraint: Any) -> constraints.Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    continuous = isinstance(constraint, constraints.Constraint) and not (constraint.is_discrete or constraint.event_dim)
    if not (continuous and all(np.ndim(getattr(constraint, *end)) == 0 for end in _ENDS)):
        raise InputError(
            f"A Hyper's constraint must be the real line, a half line or an interval; got {constraint!r:.80}. "
            "For a simplex or a Cholesky factor, declare real values and transform them in the formula"
        )
    return constraint


class Part:
    """Another component of the same kind that this one is built from, such as the kernel inside a wrapper.

    The constructor takes the parts first, in the order of their declaration, and their hyperparameters are learnt too.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, component: Any, owner: type | None = None) -> Any:
        return self if component is None else component.parts[component.part_names.index(self.name)]._as_part()

    def __set__(self, component: Any, value: Any) -> None:
        raise AttributeError(f"{self.name} is read-only; give it to the constructor")


class Settings(pydantic.BaseModel):
    """A component's fixed options. Subclass it inside the component, as ``class Settings(gp.Settings)``."""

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
