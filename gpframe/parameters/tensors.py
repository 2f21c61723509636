"""Hyperparameters that are given as tensors, as in a Pyro model, where they carry gradients and plates' axes."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError
from gpframe.parameters.hyperparameters import Hyper
from gpframe.parameters.naming import Slot


class HyperOverflowError(InputError):
    """A tensor was rounded to the very end of its hyperparameter's range, as exp(800) is. A sampler can go on."""


@dataclass(frozen=True)
class GivenTensor:
    """A tensor whose first ``batch_axes`` axes run over the members of Pyro's plates."""

    value: Tensor
    batch_axes: int = 0
    #: Whether its last axis was taken for a plate's, though with ``ard=True`` it would be the columns'.
    may_be_ard: bool = False

    @classmethod
    def read(cls, value: Tensor, hyper: Hyper, ard: bool | None, owner: str) -> "GivenTensor":
        """``ard`` is None if the constructor was not given it."""
        numbers = value.flatten().tolist() if value.ndim else [value.item()]
        if not hyper.allows(numbers):
            outside = any(number < hyper.low or number > hyper.high for number in numbers)
            error = InputError if outside else HyperOverflowError
            raise error(f"{owner}: {hyper.name} must be {hyper.describe_range()}, got {value!r:.80}")
        if not value.ndim:
            return cls(value)
        own_axes = max(len(hyper.shape), hyper.size is not None, bool(hyper.per_column and ard))
        could_be_vector = hyper.per_column and not own_axes
        for axes in (own_axes, own_axes + could_be_vector):
            if (batch := value.shape[: max(value.ndim - axes, 0)]) and fits_plates(batch):
                if batch.numel() == 1:
                    return cls(value.reshape(value.shape[len(batch) :]))
                return cls(value, len(batch), could_be_vector and not axes and ard is None)
        return cls(value)

    def first(self) -> Any:
        """The numbers of the first member of the batch."""
        member = self.value[(0,) * self.batch_axes] if self.batch_axes else self.value
        return member.item() if member.shape == (1,) else member.tolist()

    def matters(self) -> bool:
        """Whether it says more than the numbers of :meth:`first` do."""
        return self.value.requires_grad or self.batch_axes > 0


def fits_plates(shape: Sequence[int]) -> bool:
    """Whether each axis has one entry, or as many as the open plate that owns it."""
    if math.prod(shape) == 1:
        return True
    plates = sys.modules["pyro"].poutine.runtime.get_plates() if "pyro" in sys.modules else ()
    sizes = {plate.dim: plate.size for plate in plates}
    return all(size in (1, sizes.get(axis)) for axis, size in enumerate(shape, -len(shape)))


def flat_params(slots: Sequence[Slot], device: torch.device) -> Tensor:
    """The flat vector, with the given tensors in their places and with their batch axes."""
    pieces = []
    for slot in slots:
        if (given := slot.owner._tensors.get(slot.hyper.name)) is None:
            numbers = slot.hyper.unconstrain(slot.owner._values[slot.hyper.name])
            pieces.append(torch.tensor(np.ravel(numbers), dtype=torch.float64, device=device))
            continue
        free = slot.hyper.unconstrain(given.value.to(device, torch.float64))
        batch, entries = free.shape[: given.batch_axes], free.shape[given.batch_axes :]
        if entries.numel() != slot.size:
            free = free.reshape(batch + (1,) * (len(slot.shape) - len(entries)) + entries).expand(batch + slot.shape)
        pieces.append(free if free.ndim == len(batch) + 1 else free.reshape(*batch, slot.size))
    return joined(pieces)


def batch_shape(*tensors: Tensor) -> tuple[int, ...]:
    """All the axes but the last, broadcast."""
    shapes = [tuple(map(int, tensor.shape[:-1])) for tensor in tensors if tensor.ndim > 1]
    return np.broadcast_shapes(*shapes) if shapes else ()


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """Stretches of a flat vector, end to end, with their batch axes broadcast."""
    batch = batch_shape(*pieces)
    return torch.cat([piece.expand(*batch, -1) for piece in pieces] if batch else list(pieces), -1)
