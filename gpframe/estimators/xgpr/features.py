"""xGPR's feature generators, as thin fronts on :class:`RandomFeatures` and on the two-layer sequence kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpframe import devices
from gpframe.data.inputs import require_count
from gpframe.data.layout import Layout
from gpframe.estimators.transformer import RandomFeatures
from gpframe.estimators.xgpr.datasets import unpadded, zero_row
from gpframe.estimators.xgpr.hyperparams import Hyperparams, length_entries, named_kernel, read_logs
from gpframe.kernels.sequences import sequence_parts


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
        values = Hyperparams(named_kernel(kernel_choice, kernel_settings))
        values.resolve(example := zero_row((1, num_features) if sequence_parts(values.kernel) else (num_features,)))
        if count := len(length_entries(values.kernel)):
            values.set(np.append(0.0, read_logs(hyperparams, (count,), "hyperparams", "a σ for each length scale")))
        self._features, self._example = RandomFeatures(values.kernel, num_rffs, random_state=random_seed), example
        self.device = device

    @property
    def device(self) -> str:
        """Where a table's features are computed. Those of sequences are computed on the CPU."""
        return self._device

    @device.setter
    def device(self, device: str) -> None:
        place = devices.as_device(device)
        # RandomFeatures computes where its first rows were, and a sequence is never a tensor.
        is_table = self._example.dtype != object
        self._features.fit(torch.as_tensor(self._example, device=place) if is_table else self._example)
        self._device = device

    def predict(self, input_x: Any, sequence_lengths: Any = None, chunk_size: int = 2000) -> Any:
        """The features, one row for each of ``input_x``'s. Chunks are sized automatically."""
        require_count(chunk_size, "chunk_size")
        return self._features.transform(unpadded(input_x, sequence_lengths))


class FastConv1d:
    """The first layer of ``Conv1dTwoLayer``: the maxima, over positions, of random filters after a ReLU.

    Its features go to a kernel on vectors, perhaps beside other columns. It needs the gpframe-sequences plugin.

    Args:
        seq_width: The number of channels.
        num_features: The number of filters.
    """

    def __init__(
        self, seq_width: int, device: str = "cpu", random_seed: int = 123, conv_width: int = 9, num_features: int = 512
    ) -> None:
        require_count(seq_width, "seq_width")
        require_count(num_features, "num_features")
        settings = {"conv_width": conv_width, "init_rffs": num_features, "filter_seed": random_seed}
        self._kernel: Any = named_kernel("Conv1dTwoLayer", settings)
        self._layout, self.device = Layout.parse(zero_row((1, seq_width)))[0], device

    def predict(self, x_array: Any, sequence_lengths: Any, chunk_size: int = 2000) -> np.ndarray:
        """The features in float32, one row for each sequence."""
        require_count(chunk_size, "chunk_size")
        rows = self._layout.read(unpadded(x_array, sequence_lengths), "x_array", "FastConv1d")
        sequences = self._kernel.sequences(rows.to(devices.as_device(self.device)))
        return self._kernel.pooled(sequences).float().cpu().numpy()
