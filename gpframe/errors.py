"""Everything that gpframe raises or warns with."""

import difflib
import importlib
import sys
import warnings
from collections.abc import Collection
from typing import Any


class GPFrameError(Exception):
    """The base of gpframe's own errors."""


class InputError(GPFrameError, ValueError):
    """An argument or a data value cannot be used. The message says which, and why."""


class InputTypeError(InputError, TypeError):
    """An argument is the wrong kind of object."""


class PluginError(GPFrameError, ValueError):
    """A third-party class cannot be registered or told apart from another."""


class DeviceError(InputError, RuntimeError):
    """The device that was asked for is not there."""


class TooLargeError(InputError, MemoryError):
    """The job would not fit in memory, so it was not started."""


class FactorizationError(GPFrameError, ValueError):
    """A covariance matrix is not finite and positive definite."""


class ModelFileError(GPFrameError, ValueError):
    """A model cannot be written to a file, or read from one."""


class MissingExtraError(GPFrameError, ImportError):
    """An optional dependency is not installed."""


class GPFrameWarning(UserWarning):
    """The result stands, but deserves a second look."""


def unknown(what: str, given: object, valid: Collection[str]) -> InputError:
    """The error for a name that is not among the valid ones, with the nearest of them first."""
    folded = {name.lower(): name for name in valid}
    near = [repr(folded[name]) for name in difflib.get_close_matches(str(given)[:80].lower(), folded)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return InputError(f"Unknown {what} {given!r:.80}.{hint} Valid: {', '.join(valid)}")


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside gpframe."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("gpframe", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GPFrameWarning, stacklevel=level)


def require_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(f"This needs {package}, from the '{extra}' extra: pip install {package}") from error
