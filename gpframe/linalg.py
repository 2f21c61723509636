"""Dense linear algebra on one n×n buffer, in pieces that fit in cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpframe.errors import FactorizationError

# A float64 tile of 1.5 MiB: a kernel's temporaries stay in cache, and Python's share of the time is small.
_TILE_ROWS, _TILE_COLUMNS = 256, 768
TILE_AREA = _TILE_ROWS * _TILE_COLUMNS
# Rows go through in chunks of about this many numbers, but never so few that products run slowly.
_CHUNK_NUMBERS = 2**20
# A GPU wants fewer and larger launches.
_GPU_FACTOR = 4
# Wide enough for matrix products to run at full rate.
_PANEL = 128
# Up to this many rows, the work that wide panels waste on their own triangles outweighs their higher rate.
_MOST_ROWS_IN_NARROW_PANELS, _NARROW_PANEL = 1000, 48
# Matrix products are a tenth quicker on sizes that are multiples of this.
_ALIGNMENT = 16
# Rows of these lengths all fall on the same cache sets, which makes LAPACK twice as slow.
_ALIASED_SIZES = range(512, 4097, 512)
_CPU = torch.device("cpu")

# glibc hands large blocks back to the system until it has seen a larger one freed, so each tile's
# temporaries would fault their pages in anew, at up to three times the cost of the arithmetic.
# Freeing one untouched block of just under its 32 MiB limit ends that.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def device_factor(device: torch.device) -> int:
    return 1 if device == _CPU else _GPU_FACTOR


def spans(stop: int, most: int) -> Iterator[slice]:
    """Split ``range(stop)`` into as few slices as keep each within ``most``, of about one size."""
    size = math.ceil(stop / max(math.ceil(stop / most), 1))
    size = max(min(-(-size // _ALIGNMENT) * _ALIGNMENT, most), 1)
    return (slice(start, min(start + size, stop)) for start in range(0, stop, size))


def chunk_rows(width: int, device: torch.device, fewest: int = 256) -> int:
    """How many rows of this width to work on at once."""
    return max(fewest, _CHUNK_NUMBERS * device_factor(device) ** 2 // max(width, 1))


def tiles(height: int, width: int, device: torch.device) -> list[tuple[slice, slice]]:
    """Rows and columns of tiles that cover a matrix."""
    area = TILE_AREA * device_factor(device) ** 2
    if height * width <= area:
        return [(slice(0, height), slice(0, width))]
    wide = min(width, max(_TILE_COLUMNS * device_factor(device), area // height))
    return [(rows, columns) for rows in spans(height, area // wide) for columns in spans(width, wide)]


def lower_tiles(n: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Tiles that cover the lower triangle. Each band's last tile ends with its whole diagonal block."""
    for rows in spans(n, _TILE_ROWS * device_factor(device)):
        starts = [c.start for c in spans(rows.stop, _TILE_COLUMNS * device_factor(device)) if c.start <= rows.start]
        for start, stop in itertools.pairwise([*starts, rows.stop]):
            yield rows, slice(start, stop)


def try_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, from the lower triangle, and LAPACK's code for :func:`require_factor`.

    It overwrites a matrix that needs no gradient, and does not wait for a GPU.
    """
    if matrix.requires_grad:
        return torch.linalg.cholesky_ex(matrix)
    if (n := matrix.shape[-1]) in _ALIASED_SIZES and matrix.ndim == 2 and matrix.is_cpu:
        padded = torch.nn.functional.pad(matrix, (0, _ALIGNMENT, 0, _ALIGNMENT))
        padded.diagonal()[n:] = 1
        factor, code = try_cholesky(padded)
        return matrix.copy_(factor[:n, :n]), code
    # To LAPACK our rows are columns, so the transposed view is factorised where it lies.
    view, code = matrix.mT, matrix.new_empty(matrix.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(view, upper=True, out=(view, code))
    return matrix, code


def require_factor(failed: Any) -> None:
    if failed:
        raise FactorizationError(
            "The covariance matrix is not finite and positive definite. Check the kernel's formula "
            "and its hyperparameters, or raise noise_var"
        )


def failures(factor: Tensor, code: Tensor) -> Tensor:
    """Whether any of these factorisations failed. LAPACK lets infinities through."""
    return code.any() | ~factor.detach().diagonal(0, -2, -1).sum().isfinite()


def cholesky(matrix: Tensor) -> Tensor:
    """The same factor, or FactorizationError."""
    factor, code = try_cholesky(matrix)
    require_factor(failures(factor, code))
    return factor


def invert_(L: Tensor) -> Tensor:
    """Overwrite a lower Cholesky factor with (L Lᵀ)⁻¹.

    Takahashi's recurrence, from the last panel to the first. It has LAPACK's operation count, but
    nearly all of it in large matrix products, and needs no second matrix.
    """
    n, factor = L.shape[0], device_factor(L.device)
    width = (_PANEL if n > _MOST_ROWS_IN_NARROW_PANELS else _NARROW_PANEL) * factor
    starts = range(0, n - _PANEL * factor, width)
    last = L[len(starts) * width :, len(starts) * width :]
    last.copy_(torch.cholesky_inverse(last.mT, upper=True).mT)
    identity = torch.eye(width if starts else 0, dtype=L.dtype, device=L.device)
    for start in reversed(starts):
        sizes = [width, n - start - width]
        (block, beside), (below, rest) = (
            rows.split_with_sizes(sizes, 1) for rows in L[start:, start:].split_with_sizes(sizes)
        )
        corner = torch.linalg.solve_triangular(block, identity, upper=False)
        U = corner.mT.mm(below.mT).neg_()
        mirrored = torch.mm(U, rest, out=beside).mT
        torch.mm(corner.mT, corner, out=block).addmm_(U, mirrored)
        below.copy_(mirrored)
    return L


def inverse_diagonal(L: Tensor) -> Tensor:
    """The diagonal of (L Lᵀ)⁻¹, as the squared lengths of L⁻¹'s columns. It is half the work of :func:`invert_`."""
    n, found = len(L), []
    width = _NARROW_PANEL * (4 if n > _MOST_ROWS_IN_NARROW_PANELS else 2) * device_factor(L.device)
    panels = [slice(start, min(start + width, n)) for start in range(0, n, width)]
    corners = [
        torch.linalg.solve_triangular(L[p, p], torch.eye(p.stop - p.start, dtype=L.dtype, device=L.device), upper=False)
        for p in panels
    ]
    for first, columns in enumerate(panels):
        inverse = L.new_empty(n - columns.start, len(corners[first]))
        inverse[: len(corners[first])] = corners[first]
        for rows, corner in zip(panels[first + 1 :], corners[first + 1 :], strict=True):
            done = rows.start - columns.start
            known = (L[rows, columns.start : rows.start] @ inverse[:done]).neg_()
            torch.mm(corner, known, out=inverse[done : done + len(corner)])
        found.append(inverse.square_().sum(0))
    return torch.cat(found)


def add_lower_gram_(total: Tensor, A: Tensor) -> None:
    """Add AᵀA to the lower triangle of ``total``, at little over half the cost of the full product."""
    for panel in spans(A.shape[1], 2 * _PANEL * device_factor(A.device)):
        if A.dtype == total.dtype:
            total[panel, : panel.stop].addmm_(A[:, panel].mT, A[:, : panel.stop])
        else:
            total[panel, : panel.stop] += A[:, panel].mT @ A[:, : panel.stop]


def outer(root: Tensor, joint: bool = False) -> Tensor:
    """root rootᵀ, or only its diagonal."""
    return root @ root.mT if joint else torch.linalg.vecdot(root, root)


def pullback(output: Tensor, weights: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of Σ weights ∘ output in each input."""
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    with torch.enable_grad():
        seed = seeded(output, weights)
    return list(torch.autograd.grad(seed, inputs, retain_graph=True, materialize_grads=True))


def seeded(output: Tensor, weights: Tensor) -> Tensor:
    """A number whose gradient in ``output`` is ``weights``, for a backward pass to start from. Its value is 0."""
    return _Seed.apply(output, weights)


class _Seed(torch.autograd.Function):
    """Starts a backward pass from given weights. torch's own ``grad_outputs`` spends 0.3 s importing sympy."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, weights: Tensor) -> Tensor:
        ctx.weights = weights
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.weights, None


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Linear between the knots, which must increase, and constant beyond them."""
    if len(knots) == 1:
        return values.expand(x.shape)
    right = torch.searchsorted(knots, x.detach().contiguous()).clamp(1, len(knots) - 1)
    share = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    return torch.lerp(values[right - 1], values[right], share.clamp(0, 1))


def jittered_root(covariance: Tensor) -> Tensor:
    """Nearby queries make a covariance singular, so it gets the least jitter that lets it be factorised."""
    identity, scale = (
        torch.eye(len(covariance), device=covariance.device),
        covariance.detach().diagonal().max() + 1e-300,
    )
    for power in range(-12, 1, 2):
        factor, failed = torch.linalg.cholesky_ex(covariance + identity.double() * (scale * 10.0**power))
        if not failed:
            return factor
    return torch.diag(covariance.diagonal().sqrt())  # All that is left of it is rounding.
