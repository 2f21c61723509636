"""What the checks of every kind use to compare values and to fail."""

from typing import Any

from torch import Tensor


def require(holds: Any, message: str) -> None:
    """Unlike ``assert``, this also runs under ``python -O``."""
    if not holds:
        raise AssertionError(message)


def close(a: Tensor, b: Tensor, tolerance: float = 1e-9) -> bool:
    """Whether the shapes agree, and no entries differ by more than this share of b's largest."""
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())
