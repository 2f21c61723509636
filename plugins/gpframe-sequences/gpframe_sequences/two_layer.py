"""A kernel on which patterns a sequence has, wherever and however often they occur."""

import functools
import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import gpframe as gp
from gpframe import Sequences
from gpframe_sequences.convolution import WidthSetting, squared_distances
from gpframe_sequences.windows import Windows, spread

# This many filters are applied at a time, so that a block of their responses stays in the processor's cache.
_FILTERS = 256
# Enough sequences to measure their spread.
_SAMPLE = 500


class Conv1dTwoLayer(gp.SequenceKernel):
    """k = σ² exp(-|p - p'|² / 2ℓ²), where p holds the maxima over positions of random filters after a ReLU.

    The filters are standard normal, and are fixed by ``filter_seed``.
    """

    length_scale = gp.Hyper(1.0, "length")
    signal_var = gp.Hyper(1.0, "variance")

    class Settings(WidthSetting):
        init_rffs: int = Field(default=1024, ge=1, le=2**16, description="How many random filters there are.")
        filter_seed: int = Field(default=0, ge=0, description="Seeds the filters.")

    def pooled(self, A: Sequences) -> Tensor:
        """p, with a row for each sequence. No hyperparameter enters it, so each sequence's is worked out once."""
        return torch.from_numpy(np.stack(A.cached((self._pool.__qualname__, self.settings), self._pool))).to(A.device)

    def _pool(self, A: Sequences) -> list[np.ndarray]:
        windows, settings = Windows(A, self.settings.conv_width), self.settings
        pooled = torch.zeros(len(A), settings.init_rffs, dtype=torch.float64, device=A.device)
        for columns, project in windows.projections(settings.filter_seed, torch.ones_like(pooled[0]), _FILTERS):
            for block in windows.blocks:
                pooled[block.owners, columns] = block.maxima(project(block.span)).maximum(pooled[block.owners, columns])
        return [row.copy() for row in pooled.cpu().numpy()]  # A view would keep all the other rows in memory.

    def compare(self, A: Sequences, B: Sequences) -> Tensor:
        return self.signal_var * (squared_distances(self.pooled(A), self.pooled(B)) / (-2 * self.length_scale**2)).exp()

    def variances(self, A: Sequences) -> Tensor:
        return self.signal_var.expand(len(A))

    def random_features(self, A: Sequences, rng: np.random.Generator, count: int) -> Tensor:
        directions = _directions(int(rng.integers(2**62)), self.settings.init_rffs, math.ceil(count / 2))
        phase = self.pooled(A) @ self.signal_var.new_tensor(directions) / self.length_scale + math.pi / 4
        return torch.cat([phase.cos(), phase.sin()], 1)[:, :count] * (2 * self.signal_var).sqrt()

    def typical_length(self, A: Sequences) -> float:
        return spread(self.pooled(A[:: len(A) // _SAMPLE + 1]))


@functools.lru_cache(maxsize=2)
def _directions(seed: int, size: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((size, count))
