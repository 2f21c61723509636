"""The names of a component's hyperparameters, and where each lies in the flat vector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpframe.parameters.hyperparameters import Hyper

if TYPE_CHECKING:
    from gpframe.parameters.component import Component


@dataclass(frozen=True)
class Slot:
    """One named hyperparameter, of any shape, within the flat vector of unconstrained values."""

    name: str
    hyper: Hyper
    start: int
    shape: tuple[int, ...]
    owner: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def take(self, flat: Any) -> Any:
        """This hyperparameter's part of an array or tensor whose last axis is the flat vector."""
        return flat[..., self.span].reshape(*flat.shape[:-1], *self.shape) if self.shape else flat[..., self.start]

    def value(self, flat: Any) -> Any:
        """The same, as the hyperparameter itself."""
        return self.hyper.constrain(self.take(flat))

    def entry_names(self) -> list[str]:
        return [f"{self.name}{list(index)}" for index in np.ndindex(*self.shape)] if self.shape else [self.name]


def slots(root: Component) -> list[Slot]:
    found: list[Slot] = []
    for node, label in labels(root).items():
        for name, hyper in node.hypers.items():
            start = found[-1].span.stop if found else 0
            shape = tuple(node._shape(name))
            found.append(Slot(f"{label}.{name}" if label else name, hyper, start, shape, node))
    return found


def joint_slots(components: Sequence[Component]) -> list[Slot]:
    """Several components' hyperparameters in one vector. A name that is taken gets its component's kind in front."""
    found: list[Slot] = []
    for component in components:
        start, taken = found[-1].span.stop if found else 0, {slot.name for slot in found}
        for slot in slots(component):
            name = f"{component.kind}.{slot.name}" if slot.name in taken else slot.name
            found.append(replace(slot, name=name, start=start + slot.start))
    return found


def labels(root: Component) -> dict[Component, str]:
    """Each part's label, parents first.

    A leaf is labelled by its kind, and a repeat gets ``_2``. A wrapper such as ``Scale`` shares the label
    of a single leaf inside it. The label of a sum or product goes in front of those of its parts. The empty label
    leaves a part's names plain.
    """
    if not root.parts:
        return {root: root.label or ""}
    if root.keeps_names:
        return {root: root.label or "", **labels(root.parts[0])}
    found: dict[Component, str] = {}
    reserved = {node.label for node in root.walk()}

    def visit(node: Component, prefix: str) -> None:
        chain = [node]
        while len(chain[-1].parts) == 1 and not chain[-1].parts[0].hypers.keys() & node.hypers.keys():
            chain.append(chain[-1].parts[0])
        last = chain[-1]
        chosen = next((link.label for link in chain if link.label is not None), None)
        stem = (node if last.parts else last).registry_name().lower() if chosen is None else chosen
        options = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(2)))
        label = next(
            prefix + option
            for option in options
            if prefix + option not in found.values() and (option == chosen or option not in reserved)
        )
        found.update(dict.fromkeys(chain, label))
        for part in last.parts:
            visit(part, f"{label}." if chosen else prefix)

    visit(root, "")
    return found


def summand_labels(root: Any) -> list[str]:
    """A label for each of ``root.summands()``. An unlabelled product is named by its leaves."""
    known = labels(root)

    def visit(node: Any) -> list[str]:
        if len(summands := node.summands()) > 1:
            if node.parts:
                return [label for part in node.parts for label in visit(part)]
            # A kernel that splits itself labels its summands. Its own label tells them from those of another like it.
            prefix = f"{known[node]}." * (known[node] not in ("", node.registry_name().lower()))
            return [prefix + summand.label for summand in summands]
        leaves = [known[leaf] or leaf.registry_name().lower() for leaf in node.walk() if not leaf.parts]
        chosen = next((link for link in node.walk() if link.label or len(link.parts) != 1), node)
        return [known[chosen] if chosen.label else "*".join(leaves)]

    return visit(root)
