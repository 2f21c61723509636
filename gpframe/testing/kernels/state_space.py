"""Check a kernel's state-space form against its formula."""

import torch
from torch import Tensor

from gpframe.errors import FactorizationError, InputError, PluginError
from gpframe.kernels.base import Kernel
from gpframe.solvers.state_space.system import System
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import Case
from gpframe.testing.kernels.derivatives import gradient_agrees

# Every pair of this many rows is compared. Two of them are equal, which gives a step of zero.
_ROWS = 8


def form(case: Case) -> None:
    X = case.X[:_ROWS]
    for kernel in case.variants:
        try:
            system = System(kernel, X[:1])
        except (InputError, FactorizationError):
            return  # It has none on these columns, and the solver says so.
        except PluginError as error:
            raise AssertionError(str(error)) from error
        if not system.uses_time:
            return
        rows = X[X[:, system.column].argsort()]
        first, second = torch.triu_indices(len(rows), len(rows))
        expected = kernel(rows, rows)[first, second]
        require(
            close(_covariances(system, rows[first], rows[second]), expected),
            f"its state_space does not match it {case.where}: k(t + step, t) must be h(t + step)ᵀ A P h(t)",
        )
        _require_consistent(system, rows, case.where)
    require(
        gradient_agrees(lambda kernel: _ingredients(kernel, rows), case.variants[1]),
        "its state_space's gradient is wrong. Write it in torch, from the hyperparameters as they are",
    )


def _covariances(system: System, earlier: Tensor, later: Tensor) -> Tensor:
    (h, motion), later_h = system.at(earlier, later), system.at(later, later)[0]
    return (later_h @ motion.A @ motion.P @ h.mT)[:, 0, 0] + (system.features(earlier) * system.features(later)).sum(1)


def _require_consistent(system: System, rows: Tensor, where: str) -> None:
    """The solver takes only steps between neighbours, so those must add up to the longer ones."""
    first, second = system.at(rows[:-2], rows[1:-1])[1], system.at(rows[1:-1], rows[2:])[1]
    both = system.at(rows[:-2], rows[2:])[1]
    require(
        close(first.A @ first.P @ first.A.mT + first.Q, second.P),
        f"its state_space's noise is wrong {where}: it must be P(t + step) - A P(t) Aᵀ",
    )
    require(
        close(second.A @ first.A @ first.P, both.A @ both.P),
        f"its state_space's transitions over two steps differ from one over their sum {where}",
    )


def _ingredients(kernel: Kernel, rows: Tensor) -> Tensor:
    """The covariances of neighbouring rows, and the variances that the noise adds between them."""
    system = System(kernel, rows[:1])
    h, motion = system.at(rows[1:], rows[1:])[0], system.at(rows[:-1], rows[1:])[1]
    return torch.cat([_covariances(system, rows[:-1], rows[1:]), (h @ motion.Q @ h.mT)[:, 0, 0], motion.Q.sum((1, 2))])
