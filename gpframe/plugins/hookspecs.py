"""The hook through which every kernel, built-in or third-party, is offered."""

from collections.abc import Iterable

import pluggy

from gpframe.kernels.base import Kernel

PROJECT = "gpframe"

hookspec = pluggy.HookspecMarker(PROJECT)
#: Marks a plugin's ``gpframe_kernels`` function.
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def gpframe_kernels() -> Iterable[type[Kernel]]:
    """Return kernel classes. Each carries its name, its settings schema and its torch code."""
    raise NotImplementedError
