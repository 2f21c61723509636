"""The checks that a kernel is a valid covariance, and that it will work with every solver."""

from collections.abc import Callable

from gpframe.kernels.base import Kernel
from gpframe.testing.kernels import derivatives, shortcuts, state_space, usage, validity
from gpframe.testing.kernels.cases import Case, cases

Check = Callable[[Kernel], None]


def _on_cases(
    check: Callable[[Case], None], widths: tuple[int, ...] = (1, 5), spreads: tuple[float, ...] = (0.3, 1.5)
) -> Check:
    def run(kernel: Kernel) -> None:
        for case in cases(kernel, widths, spreads):
            check(case)

    return run


CHECKS: dict[str, Check] = {
    "symmetry": _on_cases(validity.symmetry),
    # Many profiles are valid only up to 1, 2 or 3 dimensions. This check varies the spread for itself.
    "positive semi-definiteness": _on_cases(validity.positive_semidefinite, (1, 2, 3, 5), (0.3,)),
    "diagonal": _on_cases(shortcuts.diagonal),
    "gradients": _on_cases(derivatives.gradients),
    "second derivative": _on_cases(derivatives.second_derivative),
    "fast paths": _on_cases(shortcuts.fast_paths),
    "batches": _on_cases(usage.batches),
    "dtype and device": _on_cases(usage.dtype_and_device),
    "parameters": _on_cases(usage.parameters),
    "saving": _on_cases(usage.saving),
    "spectrum": _on_cases(shortcuts.spectrum),
    "state space": _on_cases(state_space.form),
}
