"""xGPR's feature generators, as thin fronts on :class:`RandomFeatures`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpframe import devices
from gpframe.data.inputs import require_count
from gpframe.estimators.transformer import RandomFeatures
from gpframe.estimators.xgpr.datasets import unpadded
from gpframe.estimators.xgpr.hyperparams import Hyperparams, length_entries, named_kernel, read_logs


class KernelFGen:
    """Random features whose dot products approximate a kernel of amplitude 1. There is no constant feature.

    The same arguments always give the same features, so there is nothing to fit or to save.

    Args:
        hyperparams: log[σ₁, …], which is a model's ``get_hyperparams()`` without its first value.
        num_features: The number of columns, or of a sequence's channels.
    """

    def __init__(
        self,
        num_rffs: int,
        hyperparams: Any,
        num_features: int,
        kernel_choice: str = "RBF",
        device: str = "cpu",
        kernel_settings: Mapping[str, Any] | None = None,
        random_seed: int = 123,
        verbose: bool = True,
    ) -> None:
        require_count(num_features, "num_features")
        values, example = Hyperparams(named_kernel(kernel_choice, kernel_settings)), np.zeros((1, num_features))
        values.resolve(example)
        if count := len(length_entries(values.kernel)):
            values.set(np.append(0.0, read_logs(hyperparams, (count,), "hyperparams", "a σ for each length scale")))
        self._features, self._example = RandomFeatures(values.kernel, num_rffs, random_state=random_seed), example
        self.device = device

    @property
    def device(self) -> str:
        """Where the features are computed. It may be set."""
        return self._device

    @device.setter
    def device(self, device: str) -> None:
        self._features.fit(torch.as_tensor(self._example, device=devices.as_device(device)))
        self._device = device

    def predict(self, input_x: Any, sequence_lengths: Any = None, chunk_size: int = 2000) -> Any:
        """The features, one row for each of ``input_x``'s. Chunks are sized automatically."""
        require_count(chunk_size, "chunk_size")
        return self._features.transform(unpadded(input_x, sequence_lengths))
