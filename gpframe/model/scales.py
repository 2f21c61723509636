"""Typical values of hyperparameters, from their units and the data. Default priors centre on them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import Composite
from gpframe.kernels.sequences import SequenceKernel, roughly
from gpframe.means import MeanBasis
from gpframe.parameters.component import Component
from gpframe.parameters.naming import Slot

C = TypeVar("C", bound=Component)

# Enough rows to measure a kernel's average variance.
_PROBE_ROWS = 128
# The log of an amplitude that is switched off.
_OFF = -230.0


def spreads(X: Tensor) -> np.ndarray:
    """Each column's standard deviation, and exactly 0 for a constant one."""
    return (X - X[0]).std(0, correction=0).cpu().numpy()


def signal_variance(X: Tensor, y: Tensor, mean: MeanBasis) -> float:
    """The mean square that is left for the kernel and the noise to explain. It is never zero."""
    size = float(y.square().mean())
    for left in (float((y - mean.offset(X)).square().mean()), float(spreads(y[:, None])[0]) ** 2):
        if left > 1e-28 * size:  # Anything less is rounding.
            return left
    return size or 1.0


def standardized(component: C, X: Tensor) -> C:
    """A copy whose real hyperparameters count from their column's centre if they are locations, and else from zero."""
    if not (real := [slot for slot in component.slots() if slot.hyper.is_real]):
        return component
    seen, found = dict(component.visit(X)), dict[str, Any]()
    for slot in real:
        if slot.hyper.unit == "location":
            columns = _own_columns(slot, seen[slot.owner])
            centre, scale = columns.mean(0).cpu().numpy(), spreads(columns)
            found[slot.name] = [np.resize(value, slot.shape) for value in (centre, np.where(scale > 0, scale, 1.0))]
        else:
            found[slot.name] = 0.0, max(1.0, math.sqrt(np.mean(np.square(slot.take(np.array(component.get_params()))))))
    return component.standardized(found)


def _own_columns(slot: Slot, X: Tensor) -> Tensor:
    """The column of each entry of a per-column hyperparameter, and otherwise the first column."""
    if not (slot.hyper.per_column and slot.shape):
        return X[:, :1]
    return X[:, np.unique(slot.owner.groups or range(X.shape[1]), return_index=True)[1].tolist()]


def typical_logs(component: Component, X: Tensor, variance: float, pinned: Mapping[str, np.ndarray]) -> np.ndarray:
    """Unconstrained values that give a standardized component the data's length scales and this variance.

    ``pinned`` holds those that the user has decided, by fixing them or by giving them a prior.
    """
    component = roughly(component) if isinstance(component, Kernel) else component.copy()
    logs, slots, amplitudes = np.array(component.get_params()), component.slots(), dict[Any, list[Slot]]()
    for node, seen in component.visit(X):
        amplitudes[node] = []
        for slot in (slot for slot in slots if slot.owner is node):
            if slot.name in pinned:
                logs[slot.span] = pinned[slot.name]
            elif slot.hyper.unit == "variance":
                logs[slot.span] = 0.0 if isinstance(node, Kernel) else math.log(variance)
                amplitudes[node].append(slot)
            elif slot.hyper.unit == "location":
                logs[slot.span] = 0.0
            elif slot.hyper.unit in ("length", "period"):
                logs[slot.span] = np.log(_distances(slot, node, seen))
        if node.parts and node.hypers:  # What a warp hands to its parts depends on these values.
            component.set_params(logs)
    if isinstance(component, Kernel):
        _Amplitudes(component, X[:: math.ceil(len(X) / _PROBE_ROWS)], logs, amplitudes).share(component, variance)
    return logs


def _distances(slot: Slot, node: Component, X: Tensor) -> np.ndarray:
    """Lengths at which two random rows are about √2 length scales apart."""
    if isinstance(node, SequenceKernel):
        return np.array(node.typical_length(node.sequences(X)))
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
    are pure numbers near 1, so ``Scale(RBF())`` does not count y's variance twice. So it is with a wrapper that has
    a variance of its own.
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
        elif node.parts and not entries:
            for part in node.parts:
                self.share(part, target * len(part.summands()) / len(node.summands()) if _adds(node) else target)
        else:
            for part in node.parts:
                self.share(part, 1.0)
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


def _adds(node: Kernel) -> bool:
    """Whether it is known to be the sum of its parts. Any other wrapper may show each part at its full strength."""
    return type(node).summands is Composite.summands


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
