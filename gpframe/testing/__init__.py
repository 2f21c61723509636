"""The conformance kit for plugins."""

from gpframe.testing.kernels import CHECKS, check_kernel, kernel_tests
from gpframe.testing.solvers import check_solver, solver_tests

__all__ = ["CHECKS", "check_kernel", "check_solver", "kernel_tests", "solver_tests"]
