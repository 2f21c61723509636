"""One safetensors file with a JSON header and a checksum, written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from gpframe.errors import ModelFileError

FORMAT = 1


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().ravel().data)
    return digest.hexdigest()


def write(path: str | os.PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(header)
    owned = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {"gpframe_format": str(FORMAT), "header": text, "sha256": _checksum(text, owned)}
    target = Path(path).resolve()
    scratch = target.with_name(f".gpframe-{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("xb") as file:
            if target.exists():
                scratch.chmod(target.stat().st_mode)  # A private file stays private: it holds the data.
            file.write(safetensors.torch.save(owned, metadata))
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise ModelFileError(error.strerror or str(error)) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not os.path.isfile(path):
        raise ModelFileError("there is no such file")
    try:
        with safetensors.safe_open(os.fspath(path), "pt", device="cpu") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise ModelFileError(f"it is damaged, or is not a gpframe model ({error})") from None
    version = metadata.get("gpframe_format", "")
    if not version.isdecimal():
        raise ModelFileError("it is damaged, or is not a gpframe model (it has no format number)")
    if int(version) > FORMAT:
        raise ModelFileError(f"its format, {version}, is newer than this gpframe's, {FORMAT}. Upgrade gpframe")
    if int(version) < 1 or metadata.get("sha256") != _checksum(metadata.get("header", ""), tensors):
        raise ModelFileError("it is damaged: its contents do not match their checksum")
    return json.loads(metadata["header"]), tensors
