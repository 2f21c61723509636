"""Check that each quicker way to a kernel's values agrees with its formula."""

import functools

import numpy as np
import torch
from torch import Tensor

from gpframe.data.sequences import Sequences
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.radial import Radial
from gpframe.kernels.sequences import SequenceKernel
from gpframe.kernels.spectra import Sampled, Wave
from gpframe.kernels.warp import InputWarp
from gpframe.solvers.fourier import Fourier, feature_counts
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import ROWS, Case, rows
from gpframe.testing.kernels.derivatives import differences, gradient_agrees

# The dot products of this many random features are within about 0.5% of the kernel.
_FEATURES = 40_000
# Six times that, so that a correct spectrum never fails by chance.
_SPECTRUM_ERROR = 0.03
# Distances between this many rows are computed in another way than those between a few.
_MANY_ROWS = 250


def diagonal(case: Case) -> None:
    for kernel in case.variants:
        agrees = close(kernel.diag(case.X), kernel(case.X, case.X).diagonal())
        require(agrees, f"diagonal(X) differs from the diagonal of covariance(X, X) {case.where}")


def fast_paths(case: Case) -> None:
    many = _many_rows(case)
    for X in (case.X, many):
        for kernel in case.variants[:2]:
            _derivatives_agree(kernel, X, X[: 3 * len(X) // 4], case.where)
    kernel, X = case.variants[1], many
    K = kernel(X, X)
    total = torch.stack([summand(X, X) for summand in kernel.summands()]).sum(0)
    require(close(total, K), f"its summands do not add up to its formula {case.where}")

    # A fitted constant hides any term that depends on one row alone, and centring the matrix removes those.
    moved, centring = kernel.copy(), torch.eye(len(X), dtype=X.dtype) - 1 / len(X)
    moved.recentre(moved.select(X.mean(0, keepdim=True)))
    change = centring @ (moved(X, X) - K) @ centring
    require(change.abs().max() <= 1e-9 * K.abs().max(), f"recentre changes its formula {case.where}")
    for node, seen in kernel.visit(X):
        # Distance is the usual guide for a radial kernel, even for one whose profile oscillates.
        if not node.parts and type(node).coordinates is not Radial.coordinates:
            _coordinates_agree(node, seen, case.where)


def _many_rows(case: Case) -> Tensor:
    """Fresh rows if the kernel takes them, and otherwise the case's own again and again."""
    repeated = case.X.repeat(_MANY_ROWS // ROWS, 1)
    try:
        X = rows(case.kernel, _MANY_ROWS, 1.0)
    except ValueError:
        return repeated
    return X if Case(case.kernel, X).is_usable(case.variants[:2]) else repeated


def _derivatives_agree(kernel: Kernel, X1: Tensor, X2: Tensor, where: str) -> None:
    """Compare what a fit uses with central differences of the formula."""
    rng = np.random.default_rng(0)
    W, v = (X1.new_tensor(rng.normal(size=shape)) for shape in [(len(X1), len(X2)), (len(X2), 1)])
    linear, K = kernel.linearize(Pairs(X1, X2)), kernel(X1, X2)
    advice = f"{where}. Look at any shortcut that it defines, such as profile_and_slope"
    require(close(linear.value, K, 1e-7), f"the covariances that a fit uses differ from its formula {advice}")
    if not kernel.num_params():
        return
    directions, slopes, errors = map(torch.stack, zip(*differences(lambda k: k(X1, X2), kernel), strict=True))
    tangents = torch.cat([tangent.apply(v) for tangent in linear.tangents()], 1)
    message = f"the derivatives that a fit uses differ from its formula's {advice}"
    require(tangents.shape[1] == kernel.num_params(), message)
    # Tangents only steer Newton's method, and may be rough. A network's weights are trained without it, and have none.
    steered = torch.ones(len(directions), dtype=torch.bool)
    for slot in kernel.slots():
        if isinstance(slot.owner, InputWarp) and slot.owner.weight_count:
            steered &= ~directions[:, slot.span].any(1)
    for found, expected, error, share in [
        (directions[steered] @ tangents.mT, slopes[steered] @ v[:, 0], errors[steered] @ v[:, 0].abs(), 0.1),
        (directions @ linear.pull(W), (slopes * W).sum((1, 2)), (errors * W.abs()).sum((1, 2)), 1e-3),
    ]:
        # The last term allows for rounding, where the derivatives are nearly zero.
        allowed = share * expected.abs().max() + error + 1e-6 * K.norm() if len(found) else 0
        require(((found - expected).abs() <= allowed).all(), message)


def _coordinates_agree(kernel: Kernel, X: Tensor, where: str) -> None:
    """Each row's nearest tenth must be closer in correlation to its best tenth than to a random tenth."""
    if (points := kernel.coordinates(X)) is None:
        return
    K, count = kernel.covariance(X, X), len(X) // 10
    correlation = K.abs() / torch.outer(K.diagonal(), K.diagonal()).sqrt().clamp_min(1e-290)
    nearest = correlation.gather(1, torch.cdist(points, points).topk(count, largest=False).indices).mean()
    require(
        points.isfinite().all() and nearest >= (correlation.topk(count).values.mean() + correlation.mean()) / 2 - 1e-9,
        f"rows that are near in its coordinates are not those that its formula correlates {where}",
    )


def spectrum(case: Case) -> None:
    X = case.X[:12]
    if not all(node.has_features() for node in case.kernel.walk()):
        return
    for kernel in case.variants[:2]:
        for node, seen in kernel.visit(X):
            if isinstance(node, SequenceKernel):
                _random_features_agree(node, node.sequences(seen))
        Phi, K = Fourier(kernel, X[:1], _FEATURES, 0)(X), kernel(X, X)
        error = float((Phi @ Phi.mT - K).abs().max() / K.abs().max())
        if any(feature_counts(kernel, X[:1], _FEATURES)):
            require(
                error < _SPECTRUM_ERROR, f"its spectrum does not match it {case.where}: features are {error:.0%} off"
            )
        else:
            require(close(Phi @ Phi.mT, K), f"its features do not match it {case.where}: they are {error:.2%} off")
    require(
        gradient_agrees(functools.partial(_ingredients, X=X[2:4]), case.variants[1]),
        "its spectrum's gradient is wrong. Draw with gp.gamma_draws, or transform fixed draws in torch",
    )


def _random_features_agree(kernel: SequenceKernel, A: Sequences) -> None:
    """Without any landmarks, which would hide their errors."""
    Phi, alone = (kernel.random_features(rows, np.random.default_rng(0), _FEATURES) for rows in (A, A[-1:]))
    require(close(Phi[-1:], alone), "a sequence's random features depend on which other sequences are given")
    K = kernel.compare(A, A)
    error = float((Phi @ Phi.mT / _FEATURES - K).abs().max() / K.abs().max())
    require(error < _SPECTRUM_ERROR, f"its random features do not match it: their mean product is {error:.0%} off")


def _ingredients(kernel: Kernel, X: Tensor) -> Tensor:
    """All that the features are computed from, in one vector.

    The features themselves oscillate too fast for finite differences if the spectrum has heavy tails.
    """
    found = []
    for factor in (factor for term in kernel.terms() for factor in term):
        seen = factor.select(X)
        if isinstance(factor, Wave):
            drawn = factor.draw(np.random.default_rng(0), 16, seen.shape[1])
            found += [drawn.frequencies, drawn.variance, drawn.warp(seen) if drawn.warp else seen]
        elif isinstance(factor, Sampled):
            found.append(factor.features(seen, np.random.default_rng(0), 16))
        else:
            found.append(factor.features(seen))
    return torch.cat([torch.as_tensor(values).flatten() for values in found]).asinh()  # asinh tames the tails.
