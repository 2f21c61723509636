"""One safetensors file with a JSON header and a checksum, written whole or not at all."""

import contextlib
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gpframe.errors import ModelFileError
from gpframe.files import migrations
from gpframe.solvers.exact import FACTOR

FORMAT = 4


def is_bulk(name: str) -> bool:
    """Whether a tensor is a piece of a Cholesky factor, beside which the rest of a file is tiny."""
    return f"/{FACTOR}" in name


def _margins(matrix: np.ndarray) -> np.ndarray:
    """The sums of each row's and each column's bit patterns, which take a fraction of the time of SHA-256.

    Damage escapes them only if it cancels in every row and in every column that it touches.
    """
    words = matrix.view(f"<u{matrix.itemsize}")
    return np.concatenate([words.sum(axis, dtype=words.dtype) for axis in (0, 1)])


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        values = tensor.numpy()
        digest.update((_margins(values) if is_bulk(name) and values.ndim == 2 else values).ravel().data)
    return digest.hexdigest()


def write(path: str | os.PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(header)
    owned = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {"gpframe_format": str(FORMAT), "header": text, "sha256": _checksum(text, owned)}
    try:
        _replace(Path(path), safetensors.torch.save(owned, metadata))
    except OSError as error:
        raise ModelFileError(error.strerror or str(error)) from error


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():
        raise ModelFileError("it is not a regular file, but a folder, a pipe or a device")
    target = path.resolve()
    _remove_leftovers(target.parent)
    scratch = target.with_name(f".gpframe-{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("xb") as file:
            with contextlib.suppress(OSError):  # Where files cannot be locked, nobody removes this one either.
                _lock(file)
            if target.exists():
                scratch.chmod(target.stat().st_mode)  # A private file stays private: it holds the data.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Windows cannot rename an open file.
            scratch.replace(target)
    finally:
        if scratch.exists():
            scratch.unlink()


def _lock(file: IO[bytes]) -> None:
    """Raise OSError if a running save holds the file. Windows needs no lock, as it never deletes an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of saves that were killed, since they hold training data."""
    for leftover in folder.glob(f".gpframe-{'[0-9a-f]' * 32}.tmp"):
        with contextlib.suppress(OSError):
            # An empty one may belong to a save that is about to lock it.
            if leftover.is_file() and leftover.stat().st_size:
                with leftover.open("rb") as file:
                    _lock(file)
                leftover.unlink()


def _contents(path: str | os.PathLike) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Bulk tensors may be views of the file, so whoever keeps one has to copy it."""
    with open(path, "rb") as file:
        # safetensors maps only files whose names are UTF-8. Through the descriptor it maps the very file that is open,
        # even if a save replaces it meanwhile.
        if sys.platform == "linux" and os.path.exists(opened := f"/proc/self/fd/{file.fileno()}"):
            tensors = safetensors.torch.load_file(opened)
        else:
            tensors = safetensors.torch.load(file.read())
            file.seek(0)
        # A safetensors file starts with eight bytes that give the length of its JSON.
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__") or {}
    return metadata, {name: tensor if is_bulk(name) else tensor.clone() for name, tensor in tensors.items()}


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header, in the current format whichever the file has, and the tensors."""
    if not os.path.isfile(path):
        raise ModelFileError("it is not a regular file" if os.path.exists(path) else "there is no such file")
    try:
        metadata, tensors = _contents(path)
    except OSError as error:
        raise ModelFileError(error.strerror or str(error)) from error
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ModelFileError(f"it is damaged, or is not a gpframe model ({error})") from None
    version = metadata.get("gpframe_format", "")
    if not version.isdecimal():
        raise ModelFileError("it is damaged, or is not a gpframe model (it has no format number)")
    if int(version) > FORMAT:
        raise ModelFileError(f"its format, {version}, is newer than this gpframe's, {FORMAT}. Upgrade gpframe")
    if int(version) < 1 or metadata.get("sha256") != _checksum(metadata.get("header", ""), tensors):
        raise ModelFileError("it is damaged: its contents do not match their checksum")
    return migrations.upgraded(json.loads(metadata["header"]), int(version)), tensors
