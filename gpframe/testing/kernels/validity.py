"""Check that a kernel's formula is a covariance: symmetric and positive semi-definite."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.radial import Radial
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import MOVE, ROWS, Case, rows

# An invalid kernel may show a negative eigenvalue only on many rows, packed at the right density.
_MANY_ROWS = 500
# So their spread is multiplied by each of these.
_SPREADS = tuple(2.0**power for power in range(-5, 8))
# Rows on a sphere cannot spread out, so the kernel's lengths are varied too, up to the Earth's size in kilometres.
_LENGTHS = tuple(4.0**power for power in range(-2, 8))
# In many more dimensions than this, the Bessel functions of a radial Fourier transform overflow.
_MOST_HANKEL_COLUMNS = 64
# A matrix whose largest entry lies outside this range has underflowed or overflowed, which says nothing of validity.
_USABLE = 1e-250, 1e250
_FEWER_COLUMNS = "If it is valid in fewer columns, refuse the others in check_inputs"


def symmetry(case: Case) -> None:
    for kernel in case.variants:
        K = kernel(case.X, case.X)
        require(K.shape == (ROWS, ROWS), f"its matrix for {ROWS} rows has shape {tuple(K.shape)}")
        require(K.isfinite().all(), f"its matrix is not finite {case.where}. Look at zero distance")
        require(close(K, K.mT), f"its matrix is not symmetric {case.where}")
        require(
            close(kernel(case.X[:7], case.X[3:]), K[:7, 3:]),
            "a covariance depends on which other rows are given",
        )


def _crowded_matrices(case: Case) -> Iterator[Tensor]:
    """Matrices of many rows, from closely packed to far apart."""
    accepted = {}
    for spread in _SPREADS:
        with contextlib.suppress(ValueError):  # The kernel may refuse rows at this spread.
            X = accepted[spread] = rows(case.kernel, _MANY_ROWS, spread)
            yield case.kernel.bind(case.params).matrix(X, X)
    # Which rows cover a sphere depends on whether example_inputs takes the draws for degrees, or maps them onto it.
    rng, chosen = np.random.default_rng(0), [X for spread, X in accepted.items() if spread in (1, max(accepted))]
    for X, factor in itertools.product(chosen, _LENGTHS):
        params = case.params
        for slot in case.kernel.slots():
            params[slot.span] += np.log(factor) if slot.hyper.unit == "length" else rng.normal(0, MOVE)
        yield case.kernel.bind(params).matrix(X, X)


@functools.cache
def _hankel_rule(d: int, count: int) -> tuple[Tensor, Tensor]:
    """Radii, and the midpoint rule's weights for the Fourier transform in d dimensions under a Gaussian window.

    There is one row of weights for each frequency. The window's width is 1, and it has vanished by the last radius.
    """
    from scipy.special import hyp0f1

    step = (8 + d**0.5) / count
    radii, frequencies = step * (np.arange(count) + 0.5), np.arange(0, 100.0)
    window = np.exp((d - 1) * np.log(radii / d**0.5) + (d - radii**2) / 2)
    waves = hyp0f1(d / 2, -((frequencies[:, None] * radii / 2) ** 2))
    return torch.from_numpy(radii), torch.from_numpy(step * window * waves)


def _spectral_density(kernel: Radial, d: int) -> None:
    """Bochner's theorem finds what no sample of rows does: a valid profile's Fourier transform is never negative.

    A valid profile times a Gaussian is valid too, so a window of any width may be used to make it converge.
    """
    for width in _SPREADS:
        rules = [_hankel_rule(d, count) for count in (1500, 4000)]
        coarse, fine = (weights @ kernel._correlation((width * radii) ** 2) for radii, weights in rules)
        error = 10 * (fine - coarse).abs().max() + 1e-9 * fine.abs().max()
        require(
            fine.min() >= -error,
            f"it is not positive semi-definite in {d} column{'s' * (d > 1)}: its spectral density is negative "
            f"at the frequency {fine.argmin() / width:.3g}. {_FEWER_COLUMNS}",
        )


def positive_semidefinite(case: Case) -> None:
    few = (kernel(case.X, case.X) for kernel in case.variants)
    many = (K for K in _crowded_matrices(case) if _USABLE[0] < K.abs().max() < _USABLE[1])
    for K in itertools.chain(few, many):
        # The largest sum of a row bounds the eigenvalues. Factorising is ten times as quick as finding them.
        rounding = 1e-9 * K.abs().sum(1).max()
        if torch.linalg.cholesky_ex(K + torch.diag(rounding.expand(len(K)))).info:
            lowest = torch.linalg.eigvalsh(K)[0]
            require(
                lowest >= -rounding,
                f"it is not positive semi-definite {case.where}: it has the eigenvalue {lowest:.3g} on {len(K)} rows. "
                + _FEWER_COLUMNS,
            )
    for node in (node for kernel in case.variants for node in kernel.walk()):
        is_radial = isinstance(node, Radial) and type(node).covariance is Radial.covariance
        if is_radial and node.layout.count <= _MOST_HANKEL_COLUMNS:
            _spectral_density(cast(Radial, node), node.layout.count)
