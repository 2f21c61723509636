"""What a model file holds. docs/files.rst describes the format."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpframe import devices
from gpframe.errors import GPFrameError, ModelFileError
from gpframe.files import codec, container, fits, outputs
from gpframe.plugins.registry import NotRegisteredError
from gpframe.posterior import values
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.outputs import Outputs
from gpframe.solvers.exact import FACTOR

#: The attribute that holds the name and state of a class with another library's calls.
FRONT = "front"
# An exact model's Cholesky factor is saved up to this size, which is that of about 16,000 rows in float64.
_ONE_FACTOR_BYTES = 2**30
# Draws, classes and outputs have a factor each. A table of a thousand rows should not make a file of a gigabyte.
_SEVERAL_FACTORS_BYTES = 2**27
# Several factors that are each smaller than this, as those of 400 rows are, are quickly found again.
_LEAST_BYTES_OF_EACH = 2**20
# At its peak, saving holds about this many copies of what it writes.
_COPIES_IN_SAVING = 4


@dataclass(frozen=True)
class Stored:
    kind: str
    arguments: dict[str, Any]
    attributes: dict[str, Any]
    fit: Fitted | Outputs


def write(
    path: str | os.PathLike,
    kind: str,
    arguments: Mapping[str, Any],
    attributes: Mapping[str, Any],
    fit: Fitted | Outputs,
    compact: bool = False,
) -> None:
    fit = fit if isinstance(fit, Outputs) else values.whole(fit)
    try:
        facts, tensors = (
            outputs.parts_of(fit) if isinstance(fit, Outputs) else (fits.facts_of(fit), fits.tensors_of(fit))
        )
        header = {"estimator": kind, "arguments": arguments, "attributes": attributes, **facts}
        within = [value for own in facts.get("fits", ()) for value in own.values()]
        header["built_in"] = codec.unreserved_in([*header.values(), *arguments.values(), *within])
        if compact or not _factors_fit(tensors):
            tensors = {name: tensor for name, tensor in tensors.items() if not container.is_bulk(name)}
        container.write(path, {key: codec.encode(value) for key, value in header.items()}, tensors)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot save to {os.fspath(path)!r}: {error}") from None


def _factors_fit(tensors: Mapping[str, Tensor]) -> bool:
    panels = {name: tensor.nbytes for name, tensor in tensors.items() if container.is_bulk(name)}
    owners = {name.partition(FACTOR)[0] for name in panels}
    size, most = sum(panels.values()), _ONE_FACTOR_BYTES if len(owners) == 1 else _SEVERAL_FACTORS_BYTES
    if len(owners) > 1 and size < _LEAST_BYTES_OF_EACH * len(owners):
        return False
    return not size or size <= min(most, devices.free_memory(torch.device("cpu")) / _COPIES_IN_SAVING)


def read(path: str | os.PathLike, device: Any) -> Stored:
    place = devices.as_device(device)
    try:
        encoded, tensors = container.read(path)
        with codec.reading(codec.decode(encoded["built_in"])):
            header = {key: codec.decode(value) for key, value in encoded.items()}
        restore = outputs.restore if "outputs" in header else fits.restore
        fit = restore(header, {name: tensor.to(place) for name, tensor in tensors.items()}, place)
        fit = fit if isinstance(fit, Outputs) else values.shown(fit)
        return Stored(header["estimator"], header["arguments"], header["attributes"], fit)
    except GPFrameError as error:
        missing = isinstance(error, NotRegisteredError)
        advice = ". Install the plugin that provides it, or gp.register its class" * missing
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: {error}{advice}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}: it is damaged ({error!r})") from error
