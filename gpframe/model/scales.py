"""Typical values of hyperparameters, from their units and the data. Default priors centre on them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.means import Mean
from gpframe.parameters.naming import Slot

# Enough rows to measure a kernel's average variance.
_PROBE_ROWS = 128
# The log of an amplitude that is switched off.
_OFF = -230.0


def spreads(X: Tensor) -> np.ndarray:
    """Each column's standard deviation, and exactly 0 for a constant one."""
    return (X - X[0]).std(0, correction=0).cpu().numpy()


def signal_variance(X: Tensor, y: Tensor, mean: Mean) -> float:
    """The mean square that is left for the kernel and the noise to explain. It is never zero."""
    size = float(y.square().mean())
    for left in (float((y - mean.offset(X)).square().mean()), float(spreads(y[:, None])[0]) ** 2):
        if left > 1e-28 * size:  # Anything less is rounding.
            return left
    return size or 1.0


def typical_logs(kernel: Kernel, X: Tensor, variance: float, pinned: Mapping[str, np.ndarray]) -> np.ndarray:
    """Logs that give the kernel the data's length scales and this variance.

    ``pinned`` holds the logs that the user has decided, by fixing them or by giving them a prior.
    """
    logs = np.zeros(kernel.num_params())
    seen = dict(kernel.visit(X))
    amplitudes: dict[Kernel, list[Slot]] = {node: [] for node in seen}
    for slot in kernel.slots():
        assert slot.owner is not None
        if slot.name in pinned:
            logs[slot.span] = pinned[slot.name]
        elif slot.hyper.unit == "variance":
            amplitudes[slot.owner].append(slot)
        elif slot.hyper.unit is None:
            logs[slot.span] = np.log(getattr(slot.owner, slot.hyper.name))
        else:
            logs[slot.span] = np.log(_distances(slot, slot.owner, seen[slot.owner]))
    _Amplitudes(kernel, X[:: math.ceil(len(X) / _PROBE_ROWS)], logs, amplitudes).share(kernel, variance)
    return logs


def _distances(slot: Slot, node: Kernel, X: Tensor) -> np.ndarray:
    """Lengths at which two random rows are about √2 length scales apart."""
    spread = spreads(X)
    groups = np.zeros(len(spread), int)
    if slot.hyper.per_column and slot.shape:
        groups = np.array(node.groups or range(len(spread)))
    squares = np.bincount(groups, spread**2)
    level = np.sqrt(np.bincount(groups, X[0].square().cpu().numpy()))
    return np.where(squares > 0, np.sqrt(squares * np.count_nonzero(squares)), np.where(level > 0, level, 1.0))


class _Amplitudes:
    """Shares a variance out over a kernel's free amplitudes, by measuring its diagonal.

    Summands split their share. In a product, the first free factor carries the units and the others
    are pure numbers near 1, so ``Scale(RBF())`` does not count y's variance twice.
    """

    def __init__(self, root: Kernel, X: Tensor, logs: np.ndarray, free: Mapping[Kernel, list[Slot]]) -> None:
        self.root, self.X, self.logs, self.free = root, X, logs, free

    def share(self, node: Kernel, target: float) -> None:
        entries = [i for slot in self.free[node] for i in range(slot.start, slot.span.stop)]
        if node.multiplies:
            for part in node.parts:
                self.share(part, 1.0)
            carrier = next((p for p in node.parts if any(self.free[inner] for inner in p.walk())), None)
            if entries:
                self.logs[entries[0]] += math.log(target / self.variance(node))
            elif carrier is not None:
                self.share(carrier, target * self.variance(carrier) / self.variance(node))
        elif node.parts:
            for part in node.parts:
                self.share(part, target * len(part.summands()) / len(node.summands()))
        else:
            alone = []
            for entry in entries:
                self.logs[entries] = _OFF
                self.logs[entry] = 0.0
                alone.append(self.variance(node))
            self.logs[entries] = np.log(target / max(len(entries), 1)) - np.log(alone)

    def variance(self, node: Kernel) -> float:
        bound = self.root.bind(self.X.new_tensor(self.logs))
        pairs = zip(self.root.walk(), bound.visit(self.X), strict=True)
        twin, X = next(visited for original, visited in pairs if original is node)
        with torch.no_grad():
            value = float(twin.diagonal(X).mean())
        return value if math.exp(_OFF + 20) < value < math.inf else 1.0


def amplitude_entries(node: Kernel, free: Sequence[Slot]) -> list[int] | None:
    """Free logs which, raised together, multiply the kernel. None if there are none that do."""
    own = [slot for slot in free if slot.owner is node and slot.hyper.unit == "variance"]
    declared = sum(hyper.unit == "variance" for hyper in node.hypers.values())
    if own and len(own) == declared:
        return [i for slot in own for i in range(slot.start, slot.span.stop)]
    inner = [entries for part in node.parts if (entries := amplitude_entries(part, free)) is not None]
    if not inner or (len(inner) < len(node.parts) and not node.multiplies):
        return None
    return inner[0] if node.multiplies else [i for entries in inner for i in entries]


def nearest_rows(X: Tensor, row: int, count: int) -> Tensor:
    """The rows nearest to one row, in standardised columns."""
    spread = X.new_tensor(spreads(X))
    return ((X - X[row]) / torch.where(spread > 0, spread, 1.0)).square().sum(1).argsort(stable=True)[:count]
