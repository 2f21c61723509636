"""Run the checks that belong to a kernel, likelihood, mean or solver, directly or under pytest."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gpframe.errors import InputTypeError, unknown
from gpframe.parameters.component import Component
from gpframe.plugins.expressions import resolve
from gpframe.plugins.hookspecs import KINDS
from gpframe.plugins.registry import NotRegisteredError, kind_of, registry
from gpframe.testing import kernels, likelihoods, means, solvers

#: Each kind's checks, by name. A check takes an instance and any options, and raises AssertionError at a fault.
_CHECKS: dict[str, Mapping[str, Callable[..., None]]] = {
    "kernel": kernels.CHECKS,
    "likelihood": likelihoods.CHECKS,
    "mean": means.CHECKS,
    "solver": solvers.CHECKS,
}


@dataclass(frozen=True)
class Subject:
    """The instance to check."""

    kind: str
    built: Any

    @property
    def checks(self) -> Mapping[str, Callable[..., None]]:
        return _CHECKS[self.kind]

    @property
    def title(self) -> str:
        return self.built.name() if isinstance(self.built, Component) else repr(self.built)

    @torch.inference_mode(False)
    def run(self, names: Iterable[str], **options: Any) -> None:
        nodes = self.built.walk() if isinstance(self.built, Component) else [self.built]
        classes = [type(node) for node in nodes]
        for name in names:
            if name not in self.checks:
                raise unknown(f"{self.kind} check", name, self.checks)
            try:
                with registry.knowing(classes):  # So that it can be saved and loaded without being registered.
                    self.checks[name](self.built, **options)
            except AssertionError as error:
                raise AssertionError(f"{self.title}: {error}") from None
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise AssertionError(f"{self.title}: the {name} check raised {cause}") from error


def read_subject(given: Any, kind: str | None = None) -> Subject:
    """From an instance, a class, a name or an expression. A class or a name stands for its ``example()``."""
    if kind is not None and kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    if isinstance(given, str):
        given = _from_text(given.strip(), [kind] if kind else list(KINDS))
    actual = kind_of(given if inspect.isclass(given) else type(given))
    if kind not in (None, actual):
        raise InputTypeError(f"Expected a {kind}, but {given!r:.80} is a {actual}")
    return Subject(actual, getattr(given, "example", given)() if inspect.isclass(given) else given)


def _from_text(text: str, kinds: list[str]) -> Any:
    """What the text stands for in the first of these kinds that has its names."""
    errors = []
    for kind in kinds:
        try:
            return registry.find(kind, text) if text.replace(".", "_").isidentifier() else resolve(kind, text)
        except NotRegisteredError as error:
            errors.append(str(error))
    raise NotRegisteredError(". ".join(errors))


def check(plugin: Any, checks: Iterable[str] | None = None, *, kind: str | None = None, **options: Any) -> None:
    """Raise AssertionError, with the reason, if a kernel, likelihood, mean or solver fails a check.

    Args:
        plugin: An instance, a class, a registered name or an expression.
        checks: The names of the checks to run. The default is all of its kind.
        kind: ``"kernel"``, ``"likelihood"``, ``"mean"`` or ``"solver"``. A name is otherwise looked up in that order.
        options: What the checks of that kind take, such as those of :func:`check_solver`.
    """
    subject = read_subject(plugin, kind)
    subject.run(subject.checks if checks is None else [checks] if isinstance(checks, str) else checks, **options)


def plugin_tests(*plugins: Any, kind: str | None = None, **options: Any) -> Callable[..., None]:
    """A pytest test with one case for each plugin and check. Assign it to a name that starts with ``test_``."""
    import pytest

    subjects = [read_subject(plugin, kind) for plugin in plugins]

    @pytest.mark.parametrize(
        ("subject", "name"), [pytest.param(s, name, id=f"{s.title}-{name}") for s in subjects for name in s.checks]
    )
    def test(subject: Subject, name: str) -> None:
        subject.run([name], **options)

    return test


def check_kernel(kernel: Any, checks: Iterable[str] | None = None) -> None:
    """:func:`check`, for a kernel."""
    check(kernel, checks, kind="kernel")


def kernel_tests(*kernels: Any) -> Callable[..., None]:
    """:func:`plugin_tests`, for kernels."""
    return plugin_tests(*kernels, kind="kernel")


def check_likelihood(likelihood: Any, checks: Iterable[str] | None = None) -> None:
    """:func:`check`, for a likelihood."""
    check(likelihood, checks, kind="likelihood")


def check_mean(mean: Any, checks: Iterable[str] | None = None) -> None:
    """:func:`check`, for a mean."""
    check(mean, checks, kind="mean")


def check_solver(solver: Any, checks: Iterable[str] | None = None, **options: Any) -> None:
    """:func:`check`, for a solver. These are its options.

    Args:
        kernel: The kernel to check with. The default is a sum of two Matérns.
        columns: How many columns the rows have. The default is 1.
        tolerance: The relative error allowed against the exact solver. The default is 1e-6 if the solver's
            ``quality`` is ``"exact"``, and otherwise 0.08.
        gradient_tolerance: The relative error allowed against finite differences of the solver's own value. The
            default is 1e-4.
    """
    check(solver, checks, kind="solver", **options)


def solver_tests(*solvers: Any, **options: Any) -> Callable[..., None]:
    """:func:`plugin_tests`, for solvers."""
    return plugin_tests(*solvers, kind="solver", **options)
