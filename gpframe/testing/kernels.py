"""Check that a kernel is a valid covariance, and that it will work with every solver.

In a plugin's tests::

    test_conformance = gpframe.testing.kernel_tests(MyKernel(), MyKernel(ard=True))
"""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import warn
from gpframe.kernels.base import Kernel
from gpframe.kernels.distances import Pairs
from gpframe.kernels.radial import Radial
from gpframe.plugins.expressions import get_kernel
from gpframe.plugins.registry import registry
from gpframe.solvers.fourier import Fourier, feature_counts

_ROWS = 40
# Features whose dot products are within about 0.5% of a kernel, and how far off they may be.
_FEATURES, _SPECTRUM_ERROR = 40_000, 0.03
# An invalid kernel may show a negative eigenvalue only on many rows, packed at the right density.
_MANY_ROWS = 500
# So their spread is multiplied by each of these.
_SPREADS = tuple(2.0**power for power in range(-5, 8))
# Rows on a sphere cannot spread out, so the kernel's lengths are varied too, up to the Earth's size in kilometres.
_LENGTHS = tuple(4.0**power for power in range(-2, 8))
# Many profiles are valid only up to 1, 2 or 3 dimensions.
_PSD_COLUMNS = (1, 2, 3, 5)
# In many more dimensions than this, the Bessel functions of a radial Fourier transform overflow.
_MOST_HANKEL_COLUMNS = 64
_FEWER_COLUMNS = "If it is valid in fewer columns, refuse the others in check_inputs"


@dataclass(frozen=True)
class _Case:
    """A kernel that is resolved for some rows, of which the first two are equal."""

    kernel: Kernel
    X: Tensor

    @property
    def logs(self) -> Tensor:
        return self.X.new_tensor(self.kernel.get_params())

    @property
    def where(self) -> str:
        return f"in {self.X.shape[1]} column{'s' * (self.X.shape[1] > 1)}"

    def variants(self) -> Iterator[Kernel]:
        """Bound at its own values, and at others that a fit might try."""
        rng = np.random.default_rng(0)
        for spread in (0, 0.7, 0.7, 0.7):
            yield self.kernel.bind(self.logs + self.X.new_tensor(rng.normal(0, spread, len(self.logs))))


def _rows(kernel: Kernel, count: int, spread: float) -> Tensor:
    """Rows that a resolved kernel accepts, or a ValueError."""
    d = kernel.input_layout.count
    X = torch.from_numpy(spread * np.random.default_rng(d).normal(size=(count, d)))
    for leaf in (node for node in kernel.walk() if not node.parts):
        X = leaf.example_inputs(X)
    X[1] = X[0]
    kernel.check(X)
    return X


def _cases(kernel: Kernel, usual: tuple[int, ...], spreads: tuple[float, ...]) -> list[_Case]:
    """The usual numbers of columns, or else the fewest that the kernel takes."""
    cases, refusal = list[_Case](), None
    for d in dict.fromkeys((*usual, *range(2, 65), 128, 256, 512, 1024, 2048)):
        if cases and d not in usual:
            break
        try:
            resolved = kernel.resolved(Layout.parse(np.zeros((1, d)))[0])
            for spread in spreads:
                cases.append(_Case(resolved, _rows(resolved, _ROWS, spread)))
        except (ValueError, IndexError) as error:  # example_inputs may index a column that is not there.
            refusal = refusal or error
    _require(bool(cases), f"it accepts none of the test inputs ({refusal}). Define example_inputs")
    return cases


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _close(a: Tensor, b: Tensor, tolerance: float = 1e-9) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())


def _symmetry(case: _Case) -> None:
    for kernel in case.variants():
        K = kernel(case.X, case.X)
        _require(K.shape == (_ROWS, _ROWS), f"its matrix for {_ROWS} rows has shape {tuple(K.shape)}")
        _require(K.isfinite().all(), f"its matrix is not finite {case.where}. Look at zero distance")
        _require(_close(K, K.mT), f"its matrix is not symmetric {case.where}")
        _require(
            _close(kernel(case.X[:7], case.X[3:]), K[:7, 3:]),
            "a covariance depends on which other rows are given",
        )


def _crowded_matrices(case: _Case) -> Iterator[Tensor]:
    """Matrices of many rows, from closely packed to far apart."""
    accepted = {}
    for spread in _SPREADS:
        with contextlib.suppress(ValueError):  # The kernel may refuse rows at this spread.
            X = accepted[spread] = _rows(case.kernel, _MANY_ROWS, spread)
            yield case.kernel.bind(case.logs).matrix(X, X)
    # Which rows cover a sphere depends on whether example_inputs takes the draws for degrees, or maps them onto it.
    rng, chosen = np.random.default_rng(0), [X for spread, X in accepted.items() if spread in (1, max(accepted))]
    for X, factor in itertools.product(chosen, _LENGTHS):
        logs = case.logs
        for slot in case.kernel.slots():
            logs[slot.span] += np.log(factor) if slot.hyper.unit == "length" else rng.normal(0, 0.7)
        yield case.kernel.bind(logs).matrix(X, X)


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
        _require(
            fine.min() >= -error,
            f"it is not positive semi-definite in {d} column{'s' * (d > 1)}: its spectral density is negative "
            f"at the frequency {fine.argmin() / width:.3g}. {_FEWER_COLUMNS}",
        )


def _positive_semidefinite(case: _Case) -> None:
    few = (kernel(case.X, case.X) for kernel in case.variants())
    # A formula may overflow at the widest spreads, which says nothing about its validity.
    for K in itertools.chain(few, (K for K in _crowded_matrices(case) if K.sum().isfinite() and K.any())):
        # The largest sum of a row bounds the eigenvalues. Factorising is ten times as quick as finding them.
        rounding = 1e-9 * K.abs().sum(1).max()
        if torch.linalg.cholesky_ex(K + torch.diag(rounding.expand(len(K)))).info:
            lowest = torch.linalg.eigvalsh(K)[0]
            _require(
                lowest >= -rounding,
                f"it is not positive semi-definite {case.where}: it has the eigenvalue {lowest:.3g} on {len(K)} rows. "
                + _FEWER_COLUMNS,
            )
    for node in (node for kernel in case.variants() for node in kernel.walk()):
        is_radial = isinstance(node, Radial) and type(node).covariance is Radial.covariance
        if is_radial and node.layout.count <= _MOST_HANKEL_COLUMNS:
            _spectral_density(cast(Radial, node), node.layout.count)


def _diagonal(case: _Case) -> None:
    for kernel in case.variants():
        agrees = _close(kernel.diag(case.X), kernel(case.X, case.X).diagonal())
        _require(agrees, f"diagonal(X) differs from the diagonal of covariance(X, X) {case.where}")


def _gradient_agrees(function: Callable[[Tensor], Tensor], logs: Tensor) -> bool:
    return not len(logs) or torch.autograd.gradcheck(function, logs.requires_grad_(), rtol=1e-4, raise_exception=False)


def _gradients(case: _Case) -> None:
    X, logs = case.X[:5].clone().requires_grad_(), case.logs.requires_grad_()
    total = case.kernel.bind(logs)(X, X).sum() + 0 * (logs.sum() + X.sum())
    by_logs, by_rows = torch.autograd.grad(total, [logs, X])
    finite = by_logs.isfinite().all() and by_rows.isfinite().all()
    _require(
        finite,
        "its gradient is NaN or infinite at repeated rows (zero distance). Subclass gp.Radial, or mask the root",
    )
    agrees = _gradient_agrees(lambda t: case.kernel.bind(t)(X.detach(), X.detach()), case.logs)
    _require(agrees, "its gradient disagrees with finite differences. Keep the hyperparameters as tensors")


def _second_derivative(case: _Case) -> None:
    """Such a kernel still fits and predicts rightly, so this is only a warning."""
    kernel, x = next(case.variants()), case.X[:1]

    def curvature(step: float) -> Tensor:
        pair = torch.cat([x + step, x - step])
        K = kernel(pair, pair)
        return (K[0, 0] - K[0, 1] - K[1, 0] + K[1, 1]) / (2 * step) ** 2

    try:
        kernel.check(torch.cat([x + 1e-3, x - 1e-3]))
    except ValueError:  # Its inputs are not continuous here.
        return
    coarse, fine = curvature(1e-3), curvature(1e-4)
    # A rough kernel has no second derivative, and one that is lost in rounding cannot be compared.
    if not (_close(coarse, fine, 0.01) and fine > 1e-4 * kernel(x, x).abs().max()):
        return
    shifts = x.new_zeros(2, requires_grad=True)
    try:
        first = torch.autograd.grad(kernel(x + shifts[0], x + shifts[1]).sum(), shifts, create_graph=True)[0]
        found = torch.autograd.grad(first[0], shifts)[0][1]
    except RuntimeError:  # Whoever asks for a second derivative gets this error too, and no wrong number.
        return
    if not _close(found, fine, 0.01):
        warn(
            f"{case.kernel.name()}: at zero distance, autograd gives {found:.3g} for ∂²k/∂x∂x', which is {fine:.3g}. "
            "Hessians of predictions will be wrong at the training rows. Subclass gp.Radial, and do not mask the root"
        )


def _fast_paths(case: _Case) -> None:
    try:
        many = _rows(case.kernel, _MANY_ROWS // 2, 1.0)
    except ValueError:
        many = case.X.repeat(_MANY_ROWS // 2 // _ROWS, 1)
    # Many rows take another route to their distances than few.
    for X in (case.X, many):
        for kernel in list(case.variants())[:2]:
            _derivatives_agree(kernel, X, X[: 3 * len(X) // 4], case.where)
    kernel, X = list(case.variants())[1], many
    K = kernel(X, X)
    total = torch.stack([summand(X, X) for summand in kernel.summands()]).sum(0)
    _require(_close(total, K), f"its summands do not add up to its formula {case.where}")

    # A fitted constant hides any term that depends on one row alone, and centring the matrix removes those.
    moved, centring = kernel.copy(), torch.eye(len(X), dtype=X.dtype) - 1 / len(X)
    moved.recentre(moved.select(X.mean(0, keepdim=True)))
    change = centring @ (moved(X, X) - K) @ centring
    _require(change.abs().max() <= 1e-9 * K.abs().max(), f"recentre changes its formula {case.where}")
    for node, seen in kernel.visit(X):
        # Distance is the usual guide for a radial kernel, even for one whose profile oscillates.
        if not node.parts and type(node).coordinates is not Radial.coordinates:
            _coordinates_agree(node, seen, case.where)


def _derivatives_agree(kernel: Kernel, X1: Tensor, X2: Tensor, where: str) -> None:
    """What a fit uses, against central differences of the formula."""
    rng, logs, step = np.random.default_rng(0), kernel.bound_params(), 1e-6
    W, v = (X1.new_tensor(rng.normal(size=shape)) for shape in [(len(X1), len(X2)), (len(X2), 1)])
    linear, K = kernel.linearize(Pairs(X1, X2)), kernel(X1, X2)
    advice = f"{where}. Look at any shortcut that it defines, such as profile_and_slope"
    _require(_close(linear.value, K, 1e-7), f"the covariances that a fit uses differ from its formula {advice}")
    if not len(logs):
        return
    products, sums = [], []
    for shift in step * torch.eye(len(logs), dtype=logs.dtype):
        slope = (kernel.bind(logs + shift)(X1, X2) - kernel.bind(logs - shift)(X1, X2)) / (2 * step)
        products.append(slope @ v)
        sums.append((slope * W).sum())
    tangents = torch.cat([tangent.apply(v) for tangent in linear.tangents()], 1)
    # Tangents only steer the optimiser and may be rough. The gradient decides where it stops.
    for found, expected, share in [(tangents, torch.cat(products, 1), 0.1), (linear.pull(W), torch.stack(sums), 1e-3)]:
        # The second term allows for rounding, where the derivatives are nearly zero.
        allowed = share * expected.abs().max() + 1e-6 * K.norm()
        agrees = found.shape == expected.shape and (found - expected).abs().max() <= allowed
        _require(agrees, f"the derivatives that a fit uses differ from its formula's {advice}")


def _coordinates_agree(kernel: Kernel, X: Tensor, where: str) -> None:
    """Each row's nearest tenth must be closer in correlation to its best tenth than to a random tenth."""
    if (points := kernel.coordinates(X)) is None:
        return
    K, count = kernel.covariance(X, X), len(X) // 10
    correlation = K.abs() / torch.outer(K.diagonal(), K.diagonal()).sqrt().clamp_min(1e-290)
    nearest = correlation.gather(1, torch.cdist(points, points).topk(count, largest=False).indices).mean()
    _require(
        points.isfinite().all() and nearest >= (correlation.topk(count).values.mean() + correlation.mean()) / 2 - 1e-9,
        f"rows that are near in its coordinates are not those that its formula correlates {where}",
    )


def _batches(case: _Case) -> None:
    kernel, X = next(case.variants()), case.X[:30].reshape(3, 10, -1)
    message = "it does not take a leading batch axis, which the neighbors solver needs. Use .mT and negative axes"
    try:
        together = kernel(X[:, :4], X)
    except (RuntimeError, IndexError, ValueError) as error:
        raise AssertionError(f"{message} ({error})") from error
    _require(_close(together, torch.stack([kernel(rows[:4], rows) for rows in X])), message)


def _dtype_and_device(case: _Case) -> None:
    expected = next(case.variants())(case.X, case.X)
    _require(expected.dtype == torch.float64, f"float64 rows give the dtype {expected.dtype}")
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        X = case.X.to(device, torch.float32)
        try:
            # A tensor that is made without naming a device lands on this one, and so shows up without a GPU.
            with torch.device("meta"):
                K, diagonal = case.kernel.compute(X), case.kernel.compute_diag(X)
        except (RuntimeError, NotImplementedError) as error:
            raise AssertionError(
                f"it makes tensors off the rows' device. Use X.new_tensor and its kin ({error})"
            ) from error
        _require(
            K.device == diagonal.device == X.device,
            "it makes tensors off the rows' device. Use X.new_tensor and its kin",
        )
        _require(
            K.dtype == torch.float32 and _close(K.cpu().double(), expected, 1e-3),
            "it is wrong for the dtype float32",
        )


def _parameters(case: _Case) -> None:
    kernel, logs = case.kernel.copy(), case.logs + 0.25
    kernel.set_params(logs)
    _require(np.allclose(kernel.get_params(), logs), "get_params does not return what set_params was given")
    same = _close(kernel.compute(case.X), case.kernel.bind(logs)(case.X, case.X))
    _require(same, "set_params does not reach its formula")


def _saving(case: _Case) -> None:
    from gpframe.estimators.loading import load
    from gpframe.estimators.regressor import GPRegressor

    kernel, y = case.kernel.copy(), np.sin(np.arange(_ROWS))
    kernel.set_params(case.logs + 0.25)
    with registry.knowing(type(node) for node in kernel.walk()), tempfile.TemporaryDirectory() as folder:
        _require(
            _close(get_kernel(repr(kernel)).compute(case.X), kernel.compute(case.X)),
            "its repr does not rebuild it",
        )
        model = GPRegressor(kernel, inference=None, noise_var=0.1).fit(case.X, y)
        model.save(path := Path(folder, "model.gpf"))
        _require(
            _close(load(path).predict(case.X), model.predict(case.X)),
            "it predicts otherwise after saving and loading",
        )


def _spectrum(case: _Case) -> None:
    X = case.X[:12]
    if not all(node.has_features() for node in case.kernel.walk()):
        return
    for kernel in list(case.variants())[:2]:
        Phi, K = Fourier(kernel, X[:1], _FEATURES, 0)(X), kernel(X, X)
        error = float((Phi @ Phi.mT - K).abs().max() / K.abs().max())
        if any(feature_counts(kernel, X[:1], _FEATURES)):
            _require(
                error < _SPECTRUM_ERROR, f"its spectrum does not match it {case.where}: features are {error:.0%} off"
            )
        else:
            _require(_close(Phi @ Phi.mT, K), f"its features do not match it {case.where}: they are {error:.2%} off")
    budget = 4 * X.shape[1] + 16 * case.kernel.num_params()
    smooth = _gradient_agrees(lambda t: Fourier(case.kernel.bind(t), X[:1], budget, 0)(X[2:3]).sum(), case.logs)
    _require(
        smooth,
        "its spectrum's gradient is wrong. Draw with gp.gamma_draws, or transform fixed draws in torch",
    )


CHECKS: dict[str, Callable[[_Case], None]] = {
    "symmetry": _symmetry,
    "positive semi-definiteness": _positive_semidefinite,
    "diagonal": _diagonal,
    "gradients": _gradients,
    "second derivative": _second_derivative,
    "fast paths": _fast_paths,
    "batches": _batches,
    "dtype and device": _dtype_and_device,
    "parameters": _parameters,
    "saving": _saving,
    "spectrum": _spectrum,
}


@torch.inference_mode(False)
def check_kernel(kernel: Kernel | type[Kernel] | str, checks: Any = tuple(CHECKS)) -> None:
    """Raise AssertionError, with the reason, if the kernel fails any of the checks in :data:`CHECKS`."""
    if isinstance(kernel, str):
        kernel = registry.find("kernel", kernel) if kernel.replace(".", "_").isidentifier() else get_kernel(kernel)
    built = kernel.example() if isinstance(kernel, type) else kernel
    for name in checks:
        try:
            # That check varies the spread for itself.
            wide = CHECKS[name] is _positive_semidefinite
            for case in _cases(built, *((_PSD_COLUMNS, (0.3,)) if wide else ((1, 5), (0.3, 1.5)))):
                CHECKS[name](case)
        except AssertionError as error:
            raise AssertionError(f"{built.name()}: {error}") from None
        except Exception as error:
            raise AssertionError(f"{built.name()}: the {name} check raised {type(error).__name__}: {error}") from error


def kernel_tests(*kernels: Kernel | type[Kernel] | str) -> Callable[..., None]:
    """A pytest test with one case for each kernel and check. Assign it to a name that starts with ``test_``."""
    import pytest

    @pytest.mark.parametrize("check", CHECKS)
    @pytest.mark.parametrize("kernel", kernels, ids=str)
    def test(kernel: Kernel, check: str) -> None:
        check_kernel(kernel, [check])

    return test
