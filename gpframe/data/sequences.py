"""Strings and arrays of any length, which a float matrix refers to by keys.

A key is 53 bits of a hash of the contents, so it is a whole number that float64 holds exactly, and is the same in every
process. One index finds a sequence by its key, and holds it only weakly. A model's layout owns its training sequences,
and a query owns its own, so predicting adds nothing to a model.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe.errors import InputError

# float64 holds whole numbers of this many bits.
_KEY_BITS = 53

_index: "weakref.WeakValueDictionary[float, Entry]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Entry:
    """One string, or one read-only array shaped (length, channels). Equal contents share one entry."""

    __slots__ = ("__weakref__", "derived", "digest", "key", "value")

    def __init__(self, value: str | np.ndarray, digest: bytes, key: float) -> None:
        self.value, self.digest, self.key = value, digest, key
        #: What kernels have worked out from it. It is neither saved nor copied.
        self.derived: dict[Hashable, Any] = {}

    @property
    def channels(self) -> int:
        return 0 if isinstance(self.value, str) else self.value.shape[1]

    def __reduce__(self) -> tuple:
        return entry_of, (self.value,)  # For joblib, whose workers have an index of their own.

    def __repr__(self) -> str:
        return repr(self.value) if isinstance(self.value, str) else f"an array shaped {self.value.shape}"


def entry_of(value: str | np.ndarray) -> Entry:
    """The entry with these contents. An array is copied if it is new."""
    if isinstance(value, str):
        digest = hashlib.sha256(b"text " + value.encode("utf-8", "surrogatepass")).digest()
    else:
        hasher = hashlib.sha256(f"{value.shape} ".encode())
        hasher.update(np.ascontiguousarray(value, "<f8").ravel().data)
        digest = hasher.digest()
    key = float(int.from_bytes(digest[:8]) >> (64 - _KEY_BITS))
    with _lock:
        if (entry := _index.get(key)) is None:
            if not isinstance(value, str):
                value = np.array(value, float, order="C")
                value.flags.writeable = False
            entry = _index[key] = Entry(value, digest, key)
    if entry.digest != digest:  # Among a million sequences, the chance of this is 1 in 18,000.
        raise InputError(f"By a rare chance, {value!r:.60} has the same hash as {entry!r:.60}. Leave one of them out")
    return entry


def entries_at(keys: Tensor) -> list[Entry]:
    """The entry of each key."""
    try:
        return [_index[key] for key in keys.flatten().tolist()]
    except KeyError as error:
        raise InputError(f"X has the number {error.args[0]:g} where a string or an array is expected") from None


class Sequences(Sequence):
    """What a :class:`SequenceKernel` is given: a read-only list of strings, or of arrays shaped (length, channels).

    Attributes:
        channels: The arrays' number of channels, or 0 for strings.
        device: The device that results must be on.
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        self._entries, self.device, self.channels = entries, device, entries[0].channels if entries else 0

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        found = self._entries[index]
        return Sequences(found, self.device) if isinstance(index, slice) else found.value

    def __iter__(self) -> Iterator[Any]:
        return (entry.value for entry in self._entries)

    def cached(self, name: Hashable, function: Callable[["Sequences"], Iterable[Any]]) -> list[Any]:
        """``function``'s result for each sequence, which is worked out once and kept as long as the sequence is.

        Args:
            name: It must identify the function and all that it depends on, so no hyperparameter may enter.
            function: From some of the sequences to one result for each.
        """
        if new := [entry for entry in self._entries if name not in entry.derived]:
            with torch.inference_mode(False):
                for entry, result in zip(new, function(Sequences(new, self.device)), strict=True):
                    entry.derived[name] = result
        return [entry.derived[name] for entry in self._entries]


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """By key, which is as good as a shuffle, and is the same in every process."""
    return sorted(entries, key=lambda entry: entry.key)


def packed(entries: Iterable[Entry]) -> tuple[Tensor, Tensor]:
    """Distinct sequences of one kind as two tensors: all their UTF-8 bytes or positions, and where each ends."""
    values = [entry.value for entry in in_order(entries)]
    arrays = [np.frombuffer(v.encode("utf-8", "surrogatepass"), np.uint8) if isinstance(v, str) else v for v in values]
    joined = np.concatenate(arrays)
    if joined.ndim == 2 and np.isin(joined, (0, 1)).all() and not np.signbit(joined).any():
        joined = joined.astype(np.uint8)  # One-hot arrays take an eighth of the space.
    return torch.from_numpy(joined), torch.from_numpy(np.cumsum([len(array) for array in arrays]))


def unpacked(values: Tensor, ends: Tensor) -> frozenset[Entry]:
    pieces = np.split(values.cpu().numpy(), ends[:-1].tolist())
    return frozenset(entry_of(p if p.ndim == 2 else p.tobytes().decode("utf-8", "surrogatepass")) for p in pieces)
