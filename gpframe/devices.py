"""Where a model runs, in what precision, and whether a job fits there."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import psutil
import torch

from gpframe import limits
from gpframe.errors import DeviceError, TooLargeError, unknown

P = ParamSpec("P")
T = TypeVar("T")

_DTYPES = {"float64": torch.float64, "float32": torch.float32}
# Smaller jobs are not worth the system calls.
_ALWAYS_FITS = 2**26


def as_device(device: Any) -> torch.device:
    kind, _, index = str(device).lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index.isdecimal() or not index):
        raise unknown("device", device, ["cpu", "cuda", "cuda:0"])
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        cause = f"torch finds {count or 'no'} GPU{'s' * (count > 1)}"
        if torch.version.cuda is None:
            cause = "no GPU is available: this build of torch has no CUDA support"
        raise DeviceError(f"device={str(device)!r} was asked for, but {cause}. Use device='cpu'")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def as_dtype(dtype: Any) -> torch.dtype:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    return _DTYPES[name]


def on_host() -> contextlib.AbstractContextManager:
    """Make new tensors on the CPU. That slows every operation, so it is done only if they would not be."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(min([psutil.virtual_memory().available, *limits.memory_left()]), 0)


def require_memory(size: float, device: torch.device, job: str, way_out: str) -> None:
    """Refuse a job of ``size`` bytes before it allocates."""
    if size > _ALWAYS_FITS and size > (free := free_memory(device)):
        raise TooLargeError(
            f"{job} needs {size / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is free on {device}. {way_out}"
        )


def without_autocast(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a caller's ``torch.autocast`` from rounding float32 products to 16 bits, which no factorisation survives."""

    @functools.wraps(function)
    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return plain
