"""A kernel that is not stationary, and that restricts its inputs."""

import torch
from torch import Tensor

import gpframe as gp


class Tanimoto(gp.Kernel):
    """k = σ² x·x' / (|x|² + |x'|² - x·x'): for bit vectors, the shared share of the bits that either has set.

    Counts work too. Two empty fingerprints are alike, and unlike any other.
    """

    signal_var = gp.Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        shared = X1 @ X2.mT
        either = (X1 * X1).sum(-1)[..., :, None] + (X2 * X2).sum(-1)[..., None, :] - shared
        empty = either == 0
        return self.signal_var * (shared + empty) / (either + empty)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def check_inputs(self, X: Tensor) -> None:
        if (negative := X < 0).any():
            row, column = negative.nonzero()[0].tolist()
            raise gp.InputError(
                f"Tanimoto takes fingerprints of bits or counts, but X has {X[row, column]:g} in row {row}, "
                f"column {column}. Do not centre or standardise them"
            )

    def example_inputs(self, X: Tensor) -> Tensor:
        return torch.floor(3 * X.abs())


@gp.hookimpl
def gpframe_kernels() -> list[type[gp.Kernel]]:
    return [Tanimoto]
