"""Find kernel classes by name, among the built-ins and the installed plugins."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from gpframe.errors import PluginError, unknown, warn
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel, Scale, SumKernel
from gpframe.plugins import builtin, hookspecs

KernelClass = TypeVar("KernelClass", bound=type[Kernel])

BUILT_IN = "gpframe"
#: If set, only the plugins that it lists are loaded, by entry-point or module name, between commas.
LIMIT_VARIABLE = "GPFRAME_PLUGINS"
#: What expressions may call besides the registered kernels.
COMBINERS: dict[str, type[Kernel]] = {cls.__name__.lower(): cls for cls in (Scale, SumKernel, ProductKernel)}


@dataclass(frozen=True)
class Entry:
    """A kernel class, the module that offered it, and whether the user registered it by hand."""

    kernel: type[Kernel]
    provider: str
    by_hand: bool = False


class Registry:
    """The built-ins load at once. Installed plugins load when a name first needs them."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self._entries: dict[str, dict[str, Entry]] = {}
        self.failures: dict[str, str] = {}
        self._discovered = False
        self._lock = threading.RLock()  # Re-entrant, since a plugin may look a kernel up as it is imported.
        self._load(builtin, BUILT_IN)

    def add(self, kernel: Any, provider: str, by_hand: bool = False) -> None:
        if not (isinstance(kernel, type) and issubclass(kernel, Kernel)):
            raise PluginError(f"A kernel must be a subclass of gp.Kernel, not an instance; got {kernel!r:.80}")
        name = kernel.registry_name()
        if not name.isidentifier():
            raise PluginError(f"A kernel's name must be a Python identifier; got {name!r}")
        with self._lock:
            if name.lower() in COMBINERS or self._is_built_in(name):
                raise PluginError(f"{name!r} is the name of a built-in kernel; choose another")
            offers = self._entries.setdefault(name.lower(), {})
            if by_hand or all(entry.kernel is not kernel for entry in offers.values()):
                offers[provider] = Entry(kernel, provider, by_hand)

    @contextlib.contextmanager
    def knowing(self, kernels: Iterable[type[Kernel]]) -> Iterator[None]:
        """For a while, let each of these classes own its name, unless a built-in does."""
        with self._lock:
            self._discover()
            before = self._entries
            names = {kernel.registry_name().lower(): kernel for kernel in kernels}
            lent = {n: {"": Entry(k, "")} for n, k in names.items() if n not in COMBINERS and not self._is_built_in(n)}
            self._entries = before | lent
            try:
                yield
            finally:
                self._entries = before

    def entries(self) -> list[Entry]:
        with self._lock:
            self._discover()
            return [entry for name in sorted(self._entries) for entry in self._entries[name].values()]

    def find(self, name: str) -> type[Kernel]:
        """The class called ``name`` or ``provider.name``, in any letter case."""
        provider, _, short = name.lower().rpartition(".")
        pool = self._entries[short].values() if self._is_built_in(short) else self.entries()
        found = [
            entry
            for entry in pool
            if entry.kernel.registry_name().lower() == short and provider in ("", entry.provider.lower())
        ]
        found = [entry for entry in found if entry.by_hand] or found
        if len(found) > 1:
            choices = " or ".join(repr(f"{e.provider}.{e.kernel.registry_name()}") for e in found)
            raise PluginError(
                f"More than one plugin offers {name!r}. Choose by writing {choices}, or with {LIMIT_VARIABLE}"
            )
        if not found:
            error = unknown("kernel", name, self.names())
            broken = "".join(f". The plugin {who} did not load: {why}" for who, why in self.failures.items())
            raise type(error)(f"{error}{broken}")
        return found[0].kernel

    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.kernel.registry_name() for entry in self.entries()))

    def _is_built_in(self, name: str) -> bool:
        return BUILT_IN in self._entries.get(name.lower(), ())

    def _discover(self) -> None:
        # pluggy's own loader stops at the first bad plugin, and skips a repeated entry-point name.
        if self._discovered:
            return
        self._discovered = True
        failures, listed = {}, os.environ.get(LIMIT_VARIABLE)
        allowed = None if listed is None else {name.strip() for name in listed.split(",")}
        for point in entry_points(group=hookspecs.PROJECT):
            if allowed is not None and not allowed & {point.name, point.module}:
                continue
            try:
                self._load(point.load(), point.module)
            except (Exception, SystemExit) as error:
                failures[f"{point.name!r} ({point.module})"] = f"{type(error).__name__}: {error}"
        self.failures = failures
        for who, why in failures.items():
            warn(f"The kernel plugin {who} did not load. {why}")

    def _load(self, plugin: object, provider: str) -> None:
        if self._manager.is_registered(plugin):
            return
        others = self._manager.get_plugins()
        self._manager.register(plugin, f"{provider}-{len(others)}")
        offers = self._manager.subset_hook_caller("gpframe_kernels", others)()
        kernels = [kernel for offer in offers for kernel in offer]
        if not kernels:
            raise PluginError("It offers no kernel. Return the classes from a @gp.hookimpl gpframe_kernels()")
        for kernel in kernels:
            self.add(kernel, provider)


registry = Registry()


def register(kernel: KernelClass) -> KernelClass:
    """Make a kernel class known by name without packaging it, as in a notebook.

    It also works as a class decorator. Registering a name again from the same module replaces the class.
    A class that is registered here takes precedence over an installed plugin's of the same name.
    """
    registry.add(kernel, getattr(kernel, "__module__", ""), by_hand=True)
    return kernel


def list_kernels() -> list[str]:
    """The names of all kernels, built-in and third-party alike."""
    return registry.names()
