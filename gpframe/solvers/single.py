"""Matrix products in single precision, and sums of squares from them whose rounding is measured."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpframe import linalg

# oneDNN copies its operands into its own layout, which pays only if each has this many rows.
_FEWEST_ROWS = 32
# The height of the bands in which a lower triangle is multiplied out. Taller ones waste more above the diagonal.
_BAND = 256
# Rounding may change the weights' posterior precision by this share of their prior's.
_TOLERANCE = 0.02
# How many directions are split off where plain sums would round too coarsely. Long length scales put nearly all the
# variance in a constant and in one direction for each column.
_LEADING = 64


def row_products(A: Tensor, B: Tensor) -> Tensor:
    """ABᵀ. In float32 on AMD's processors, oneDNN's product is twice as quick as the one that ``@`` calls."""
    suits = A.dtype == torch.float32 and A.is_cpu and min(len(A), len(B)) >= _FEWEST_ROWS
    if not (suits and torch.backends.mkldnn.is_available()) or A.requires_grad or B.requires_grad:
        return A @ B.mT
    return torch.nn.functional.linear(A.contiguous().to_mkldnn(), B).to_dense()


def lower_gram(chunks: Iterator[tuple[Tensor, Tensor]], count: int) -> Tensor | None:
    """The lower triangle of [Φ C]ᵀ[Φ C] in float64, from ``count`` chunks of Φ in float32 and of a few columns C.

    Φ is in units of the noise, so that the weights' precision is I + ΦᵀΦ. The chunks must be alike, since the rounding
    is measured on the first. If it is too coarse, the result is None.
    """
    Phi, C = next(chunks)
    random = C.new_tensor(np.random.default_rng(0).standard_normal((Phi.shape[1], min(_LEADING, *Phi.shape))))
    for split in (False, True):
        leading = torch.linalg.qr(Phi.mT @ (Phi @ random.float())).Q if split else Phi.new_zeros(Phi.shape[1], 0)
        gram = _Gram(leading, C.shape[1])
        # The errors of chunks add in squares.
        if math.sqrt(count) * gram.rounding(gram.add(Phi, C), random[:, 0]) < _TOLERANCE:
            for chunk in chunks:
                gram.add(*chunk)
            return gram.result()
    return None


class _Gram:
    """Rounding Φ is harmless. Rounding ΦᵀΦ is not, since the error in its largest directions swamps the smallest.

    So Φ is split as BVᵀ + R, where V holds any ``leading`` directions, and only the remainder R is squared in float32.
    """

    def __init__(self, leading: Tensor, columns: int) -> None:
        self.leading, (self.size, rank) = leading, leading.shape
        #: The lower triangle of the sums for [R B C].
        self.total = leading.new_zeros([self.size + rank + columns] * 2, dtype=torch.float64)

    def add(self, Phi: Tensor, C: Tensor) -> Tensor:
        """Also gives the chunk's remainder."""
        m, B = self.size, row_products(Phi, self.leading.mT)
        R = Phi - row_products(B, self.leading) if B.numel() else Phi
        wide, thin = R.mT.contiguous(), torch.cat([B, C.float()], 1).mT.contiguous()
        for band in linalg.spans(m, _BAND * linalg.device_factor(R.device)):
            self.total[band, : band.stop] += row_products(wide[band], wide[: band.stop])
        self.total[m:, :m] += row_products(thin, wide)
        self.total[m:, m:] += linalg.outer(thin.double(), joint=True)
        return R

    def rounding(self, R: Tensor, v: Tensor) -> float:
        """About the largest eigenvalue of the error, once R alone has been added. It takes two power steps from v."""
        lower, R = self.total[: self.size, : self.size].tril(), R.double()
        for _ in range(2):
            v = torch.nn.functional.normalize(v, dim=0)
            v = lower @ v + v @ lower - lower.diagonal() * v - R @ v @ R
        return math.sqrt(2) * float(v.norm())  # For a random matrix, two steps fall short by this factor.

    def result(self) -> Tensor:
        V, m, rank = self.leading.double(), self.size, self.leading.shape[1]
        if not rank:
            return self.total
        BR, BB, _ = self.total[m : m + rank].split([m, rank, len(self.total) - m - rank], 1)
        CR, CB, CC = self.total[m + rank :].split([m, rank, len(self.total) - m - rank], 1)
        # ΦᵀΦ = RᵀR + VH + (VH)ᵀ.
        H, whole = BR + 0.5 * BB @ V.mT, self.total.new_zeros([m + len(CC)] * 2)
        whole[:m, :m] = torch.addmm(self.total[:m, :m], torch.cat([V, H.mT], 1), torch.cat([H, V.mT]))
        whole[m:] = torch.cat([CR + CB @ V.mT, CC], 1)
        return whole
