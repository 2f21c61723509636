"""Linear algebra on stacks of small matrices, shaped (n, rows, columns).

BLAS and LAPACK spend longer on the call than on a 2×2 matrix. So a long stack of such matrices is stored entry by
entry, with n as its fastest axis, and each operation runs along whole vectors of entries.
"""

import torch
from torch import Tensor

# Up to this size of state, operations on whole vectors of entries are quicker than batched products.
_SMALL_STATE = 7
# On a stack shorter than this, one batched call is quicker than the several that those operations take.
_LONG_STACK = 256
# A column with a squared norm below this has all but underflowed, and counts as zero.
_VANISHED = 1e-280


def empty(like: Tensor, shape: tuple[int, int, int], d: int) -> Tensor:
    """A stack that is laid out for a state of size d."""
    n, _, columns = shape
    return like.new_empty_strided(shape, (1, columns * n, n)) if d <= _SMALL_STATE else like.new_empty(shape)


def arranged(M: Tensor, d: int) -> Tensor:
    """The same stack, laid out for a state of size d."""
    if d > _SMALL_STATE:
        return M.contiguous()
    return M if M.stride(0) == 1 else empty(M, (M.shape[0], M.shape[1], M.shape[2]), d).copy_(M)


def _by_entries(M: Tensor) -> bool:
    return M.shape[0] >= _LONG_STACK and M.stride(0) <= 2


def halves(M: Tensor) -> tuple[Tensor, Tensor]:
    """The even and the odd members. Vector instructions need their entries next to each other."""
    even, odd = M[::2], M[1::2]
    return (even.clone(), odd.clone()) if _by_entries(odd) else (even, odd)


def interleaved(even: Tensor, odd: Tensor, last: Tensor | None = None) -> Tensor:
    """The two stacks' members in turn, and then any last one. Their matrices have a row for each entry of the state."""
    (count, d, columns), n = even.shape, even.shape[0] + odd.shape[0]
    whole = empty(even, (n + (last is not None), d, columns), d)
    whole[: 2 * count : 2], whole[1:n:2] = even, odd
    if last is not None:
        whole[n:] = last
    return whole


def times(A: Tensor, B: Tensor, plus: Tensor | None = None) -> Tensor:
    """AB, or AB + ``plus``."""
    if A.shape[2] == 1:
        return A * B if plus is None else torch.addcmul(plus, A, B)
    if not (_by_entries(A) and _by_entries(B)):
        return torch.bmm(A, B) if plus is None else torch.baddbmm(plus, A, B)
    (a, b), *others = zip(A.unsqueeze(3).unbind(2), B.unsqueeze(1).unbind(2), strict=True)
    total = a * b if plus is None else torch.addcmul(plus, a, b)
    for a, b in others:
        total.addcmul_(a, b)
    return total


def inverse_root(M: Tensor) -> Tensor:
    """L⁻¹, where LLᵀ = I + M and M is positive semi-definite."""
    n, size, _ = M.shape
    if size == 1:
        return (M.clamp_min(0) + 1).rsqrt()
    identity = torch.eye(size, dtype=M.dtype, device=M.device)
    if not _by_entries(M):
        L, failed = torch.linalg.cholesky_ex(M + identity)
        if not failed.any():
            return torch.linalg.solve_triangular(L, identity, upper=False)
    # Gaussian elimination on [I + M, I]. No pivot is below 1, unless through rounding in a huge M.
    rows = empty(M, (n, size, 2 * size), size)
    rows[..., :size], rows[..., size:] = M + identity, identity
    for j in range(size):
        row = rows[:, j : j + 1]
        row.mul_(row[..., j : j + 1].clamp_min(1).rsqrt_())
        rows[:, j + 1 :].addcmul_(row[..., j + 1 : size].mT, row, value=-1)
    return rows[..., size:]


def joined_roots(top: Tensor, bottom: Tensor) -> Tensor:
    """Z with ZᵀZ = topᵀtop + bottomᵀbottom, and with no more rows than columns."""
    n, count, d = top.shape
    Z = empty(top, (n, 2 * count, d), d)
    Z[:, :count], Z[:, count:] = top, bottom
    if 2 * count <= d:
        return Z
    if not _by_entries(Z):
        return torch.linalg.qr(Z, mode="r").R
    # Modified Gram-Schmidt, whose triangular factor is as accurate as Householder's.
    R = empty(top, (n, d, d), d).zero_()
    for j in range(d):
        column, rest = Z[..., j : j + 1], Z[..., j:]
        products = times(column.mT, rest)
        inverse = torch.where(products[..., :1] > _VANISHED, products[..., :1].rsqrt(), 0)
        R[:, j : j + 1, j:] = products.mul_(inverse)
        rest[..., 1:].addcmul_(column * inverse, products[..., 1:], value=-1)
    return R
