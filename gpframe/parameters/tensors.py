"""Hyperparameters that are given as tensors, as in a Pyro model, where they carry gradients and plates' axes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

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
        numbers = value.detach().double().numpy(force=True)
        if not ((hyper.low < numbers) & (numbers < hyper.high)).all():
            outside = (numbers < hyper.low) | (numbers > hyper.high)
            error = InputError if outside.any() else HyperOverflowError
            raise error(f"{owner}: {hyper.name} must be {hyper.describe_range()}, got {value!r:.80}")
        if not value.ndim:
            return cls(value)
        own_axes = max(np.ndim(hyper.default), hyper.size is not None, bool(hyper.per_column and ard))
        could_be_vector = hyper.per_column and not own_axes
        for axes in (own_axes, own_axes + could_be_vector):
            if fits_plates(batch := value.shape[: max(value.ndim - axes, 0)]):
                if batch.numel() == 1:
                    return cls(value.reshape(value.shape[len(batch) :]))
                return cls(value, len(batch), could_be_vector and not axes and ard is None)
        return cls(value)

    def first(self) -> Tensor:
        """The value of the first member of the batch."""
        member = self.value[(0,) * self.batch_axes]
        return member[0] if member.shape == (1,) else member

    def matters(self) -> bool:
        """Whether it says more than the numbers of :meth:`first` do."""
        return self.value.requires_grad or self.batch_axes > 0


def fits_plates(shape: Sequence[int]) -> bool:
    """Whether each axis has one entry, or as many as the open plate that owns it."""
    plates = sys.modules["pyro"].poutine.runtime.get_plates() if "pyro" in sys.modules else ()
    sizes = {plate.dim: plate.size for plate in plates}
    return all(size in (1, sizes.get(axis)) for axis, size in enumerate(shape, -len(shape)))


def flat_params(numbers: Tensor, slots: Sequence[Slot]) -> Tensor:
    """The flat vector of these numbers, with the given tensors in their places and with their batch axes."""
    pieces = []
    for slot in slots:
        if (given := slot.owner._tensors.get(slot.hyper.name)) is None:
            pieces.append(numbers[slot.span])
            continue
        free = slot.hyper.unconstrain(given.value.to(numbers))
        batch, entries = free.shape[: given.batch_axes], free.shape[given.batch_axes :]
        free = free.reshape(batch + (1,) * (len(slot.shape) - len(entries)) + entries)
        pieces.append(free.expand(batch + slot.shape).reshape(*batch, slot.size))
    return joined(pieces)


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """Stretches of a flat vector, end to end, with their batch axes broadcast."""
    batch = np.broadcast_shapes(*(tuple(map(int, piece.shape[:-1])) for piece in pieces))
    return torch.cat([piece.expand(*batch, -1) for piece in pieces] if batch else list(pieces), -1)
