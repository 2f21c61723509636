"""The conformance kit for plugins."""

from gpframe.testing.kernels import CHECKS, check_kernel, kernel_tests

__all__ = ["CHECKS", "check_kernel", "kernel_tests"]
