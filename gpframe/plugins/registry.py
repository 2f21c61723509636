"""Find kernel, likelihood, mean and solver classes by name, among the built-ins and the installed plugins."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from gpframe.errors import InputError, PluginError, unknown, warn
from gpframe.plugins import builtin, hookspecs
from gpframe.plugins.hookspecs import KINDS
from gpframe.solvers.base import Solver

Class = TypeVar("Class", bound=type)

#: The provider of the built-ins.
BUILT_IN = "gpframe"
#: If set, only the plugins that it lists are loaded, by entry-point or module name, between commas.
LIMIT_VARIABLE = "GPFRAME_PLUGINS"


class NotRegisteredError(InputError):
    """No class of the kind that was asked for has this name."""


@dataclass(frozen=True)
class Entry:
    """A class, the module that offered it, and whether the user registered it by hand."""

    cls: Any
    provider: str
    by_hand: bool = False


def kind_of(cls: Any) -> str:
    for kind, base in KINDS.items():
        if isinstance(cls, type) and issubclass(cls, base):
            return kind
    raise PluginError(
        f"Expected a subclass of gp.Kernel, gp.Likelihood, gp.Mean or gp.Solver, and not an instance; got {cls!r:.80}"
    )


def name_of(cls: Any) -> str:
    """The name under which a class is listed and saved."""
    return cls.name if issubclass(cls, Solver) else cls.registry_name()


def _folded(name: str) -> str:
    """Neither letter case nor underscores tell names apart, so ``student_t`` is ``StudentT``."""
    return name.lower().replace("_", "")


class Registry:
    """The built-ins load at once. Installed plugins load when a name first needs them.

    Each kind has names of its own. A class that is listed under another name is also found by the class's name.
    """

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        #: By kind and folded name, and then by provider.
        self._entries: dict[tuple[str, str], dict[str, Entry]] = {}
        self._built_in: dict[tuple[str, str], Any] = {}
        self._failures: dict[str, str] = {}
        self._discovered = False
        self._lock = threading.RLock()  # Re-entrant, since a plugin may look a name up as it is imported.
        self._load(builtin, BUILT_IN)
        self._built_in = {
            (kind, _folded(name)): offers[BUILT_IN].cls
            for (kind, listed), offers in self._entries.items()
            for name in (listed, offers[BUILT_IN].cls.__name__)
            if offers[BUILT_IN].cls in builtin.RESERVED
        }
        #: The built-ins that give way to a plugin of the same name, by their classes' names.
        self.unreserved = {
            cls.__name__: cls
            for offers in self._entries.values()
            if (cls := offers[BUILT_IN].cls) not in builtin.RESERVED
        } | {cls.__name__: cls for cls in builtin.IN_FILES_ONLY}

    def add(self, cls: Any, provider: str, by_hand: bool = False) -> None:
        kind, name = kind_of(cls), name_of(cls)
        if not name.isidentifier():
            raise PluginError(f"A {kind}'s name must be a Python identifier; got {name!r}")
        if (key := (kind, _folded(name))) in self._built_in:
            raise PluginError(f"{name!r} is the name of a built-in {kind}; choose another")
        with self._lock:
            offers = self._entries.setdefault(key, {})
            if by_hand:  # The latest choice holds, whichever module an earlier one came from.
                offers |= {who: Entry(entry.cls, who) for who, entry in offers.items()}
            if by_hand or all(entry.cls is not cls for entry in offers.values()):
                offers[provider] = Entry(cls, provider, by_hand)

    @contextlib.contextmanager
    def knowing(self, classes: Iterable[type]) -> Iterator[None]:
        """For a while, let each of these classes own its name, unless it is reserved."""
        with self._lock:
            self._discover()
            before = self._entries
            self._entries = before | {(kind_of(cls), _folded(name_of(cls))): {"": Entry(cls, "")} for cls in classes}
            try:
                yield
            finally:
                self._entries = before

    def entries(self, kind: str) -> list[Entry]:
        with self._lock:
            self._discover()
            return [entry for key in sorted(self._entries) if key[0] == kind for entry in self._entries[key].values()]

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(name_of(entry.cls) for entry in self.entries(kind)))

    def find(self, kind: str, name: str) -> Any:
        """The class of this kind that is called ``name`` or ``provider.name``, in any letter case."""
        provider, _, short = name.lower().rpartition(".")
        short = _folded(short)
        if provider in ("", BUILT_IN) and (kind, short) in self._built_in:
            return self._built_in[kind, short]
        offered = [entry for entry in self.entries(kind) if provider in ("", entry.provider.lower())]
        found = [entry for entry in offered if _folded(name_of(entry.cls)) == short]
        found = found or [entry for entry in offered if _folded(entry.cls.__name__) == short]
        found = [entry for entry in found if entry.by_hand] or found
        found = [entry for entry in found if entry.provider != BUILT_IN] or found
        if len(found) > 1:
            choices = " or ".join(repr(f"{entry.provider}.{name_of(entry.cls)}") for entry in found)
            raise PluginError(
                f"More than one plugin offers the {kind} {name!r}. Choose by writing {choices}, by passing its class "
                f"to gp.register, or with {LIMIT_VARIABLE}"
            )
        if not found:
            broken = "".join(f". The plugin {who} did not load: {why}" for who, why in self._failures.items())
            raise NotRegisteredError(f"{unknown(kind, name, self.names(kind))}{broken}")
        return found[0].cls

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
        self._failures = failures
        for who, why in failures.items():
            warn(f"The plugin {who} did not load. {why}")

    def _load(self, plugin: object, provider: str) -> None:
        if self._manager.is_registered(plugin):
            return
        others = self._manager.get_plugins()
        self._manager.register(plugin, f"{provider}-{len(others)}")
        hooks = {kind: self._manager.subset_hook_caller(f"gpframe_{kind}s", others) for kind in KINDS}
        offers = [(kind, cls) for kind, hook in hooks.items() for classes in hook() for cls in classes]
        if not offers:
            raise PluginError(
                "It offers no kernel, likelihood, mean or solver. Return the classes from a function that is marked "
                f"with @gp.hookimpl and called {' or '.join(hook.name for hook in hooks.values())}"
            )
        for kind, cls in offers:
            if (actual := kind_of(cls)) != kind:
                raise PluginError(f"{cls.__name__} is a {actual}, so it belongs in {hooks[actual].name}")
            self.add(cls, provider)


registry = Registry()


def register(cls: Class) -> Class:
    """Make a kernel, likelihood, mean or solver class known by name without packaging it, as in a notebook.

    It also works as a class decorator. Registering a name again replaces the class.
    A class that is registered here takes precedence over an installed plugin's of the same name.
    """
    registry.add(cls, getattr(cls, "__module__", ""), by_hand=True)
    return cls


def list_kernels() -> list[str]:
    """The names of all kernels, built-in and third-party alike, apart from the three that ``+`` and ``*`` build."""
    return [name for name in registry.names("kernel") if name not in map(name_of, builtin.OPERATORS)]


def list_likelihoods() -> list[str]:
    """The names of all likelihoods."""
    return registry.names("likelihood")


def list_means() -> list[str]:
    """The names of all mean functions."""
    return registry.names("mean")


def list_solvers() -> list[str]:
    """The names of all solvers."""
    return registry.names("solver")
