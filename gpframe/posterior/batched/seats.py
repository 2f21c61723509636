"""Which member of an ensemble makes each draw."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Seats:
    """Each of the S members has as many seats as any other. Seat i belongs to member i mod S.

    Attributes:
        of_draws: The seat of each draw.
        occupants: The draw in each seat. A spare seat repeats the first draw.
    """

    members: int
    of_draws: Tensor | slice
    occupants: Tensor | slice

    @classmethod
    def in_order(cls, members: int) -> Self:
        return cls(members, slice(None), slice(None))

    @classmethod
    def shuffled(cls, members: int, normals: Tensor) -> Self:
        """In a random order that is seeded by the first normal.

        The order therefore stays the same when further points are drawn with the same normals. It differs between
        independent models, whose members must not be paired.
        """
        if members == 1:
            return cls.in_order(1)
        first, count = np.float64(normals[(0,) * normals.ndim].item()), len(normals)
        rng = np.random.default_rng(first.view(np.uint64))
        occupants = np.zeros(members * math.ceil(count / members), dtype=np.int64)
        of_draws = rng.permutation((np.arange(count) + rng.integers(members)) % len(occupants))
        occupants[of_draws] = np.arange(count)
        return cls(members, *(torch.as_tensor(seats, device=normals.device) for seats in (of_draws, occupants)))

    def dealt(self, normals: Tensor) -> Tensor:
        """From (draws, ..., rows) to (..., S, draws of each member, rows)."""
        return normals[self.occupants].unflatten(0, (-1, self.members)).movedim((0, 1), (-2, -3))

    def collected(self, values: Tensor) -> Tensor:
        """From (draws of each member, ..., S, rows) back to (draws, ..., rows)."""
        return values.movedim(-2, 1).flatten(0, 1)[self.of_draws]
