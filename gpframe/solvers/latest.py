"""Keep the work on the latest query rows, since classes and outputs are each asked about the same rows in turn."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Latest(Generic[T]):
    def __init__(self) -> None:
        self._kept: tuple[Tensor, object, T] | None = None

    def get(self, X: Tensor, work: Callable[[], T], key: object = None) -> T:
        """The result of ``work``, which is run unless the latest call had equal rows and the same key.

        Rows that require a gradient must not come here, since a graph cannot be used again.
        """
        kept = self._kept
        if not (kept and kept[1] is key and kept[0].equal(X)):
            self._kept = kept = X.clone(), key, work()
        return kept[2]
