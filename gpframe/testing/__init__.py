"""The conformance kit for kernels, likelihoods, means and solvers.

In a plugin's tests::

    test_conformance = gpframe.testing.plugin_tests(MyKernel(ard=True), MyLikelihood, MySolver)
"""

from gpframe.testing.kernels import CHECKS
from gpframe.testing.runner import (
    check,
    check_kernel,
    check_likelihood,
    check_mean,
    check_solver,
    kernel_tests,
    plugin_tests,
    solver_tests,
)

__all__ = [
    "CHECKS",
    "check",
    "check_kernel",
    "check_likelihood",
    "check_mean",
    "check_solver",
    "kernel_tests",
    "plugin_tests",
    "solver_tests",
]
