"""Check that a kernel is a valid covariance, and that it will work with every solver.

In a plugin's tests::

    test_conformance = gpframe.testing.kernel_tests(MyKernel(), MyKernel(ard=True))
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.expressions import get_kernel
from gpframe.kernels.base import Kernel
from gpframe.layout import Layout
from gpframe.registry import registry
from gpframe.solvers.fourier import Fourier

_ROWS = 40
# Features whose dot products are within about 0.5% of a kernel, and how far off they may be.
_FEATURES, _SPECTRUM_ERROR = 40_000, 0.03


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


def _cases(kernel: Kernel) -> list[_Case]:
    """1 and 5 columns, or else the fewest that the kernel takes."""
    cases, refusal = list[_Case](), None
    for d in (1, 5, *range(2, 5), *range(6, 65), 128, 256, 512, 1024, 2048):
        if cases and d != 5:
            break
        try:
            resolved = kernel.resolved(Layout.parse(np.zeros((1, d)))[0])
            for spread in (0.3, 1.5):
                rng = np.random.default_rng(d)
                X = torch.from_numpy(spread * rng.normal(size=(_ROWS, d)))
                for leaf in (node for node in resolved.walk() if not node.parts):
                    X = leaf.example_inputs(X)
                X[1] = X[0]
                resolved.check(X)
                cases.append(_Case(resolved, X))
        except ValueError as error:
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


def _positive_semidefinite(case: _Case) -> None:
    for kernel in case.variants():
        values = torch.linalg.eigvalsh(kernel(case.X, case.X))
        _require(
            values[0] >= -1e-9 * values.abs().max(),
            f"it is not positive semi-definite {case.where}: it has the eigenvalue {values[0]:.3g}",
        )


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
    if not all(node.has_features() for node in case.kernel.walk() if not node.parts):
        return
    for kernel in list(case.variants())[:2]:
        Phi, K = Fourier(kernel, X[:1], _FEATURES, 0)(X), kernel(X, X)
        error = float((Phi @ Phi.mT - K).abs().max() / K.abs().max())
        _require(
            error < _SPECTRUM_ERROR,
            f"its spectrum does not match it {case.where}: features are {error:.0%} off",
        )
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
        kernel = registry.find(kernel) if kernel.replace(".", "_").isidentifier() else get_kernel(kernel)
    built = kernel.example() if isinstance(kernel, type) else kernel
    for name in checks:
        try:
            for case in _cases(built):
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
