"""Rows and hyperparameter values to check a kernel on."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.sequences import entries_at
from gpframe.kernels.base import Kernel
from gpframe.kernels.sequences import sequence_parts
from gpframe.testing.assertions import require

# Enough rows for most faults to show, and few enough to keep every check quick.
ROWS = 40
# The standard deviation of a random move in an unconstrained hyperparameter. A positive one about doubles or halves.
MOVE = 0.7
# If a kernel refuses the usual numbers of columns, these are tried. The large ones are those of fingerprints.
_OTHER_WIDTHS = (*range(2, 65), 128, 256, 512, 1024, 2048)
# Covariances above this are close to overflowing in float32.
_LARGEST = 1e30


@dataclass(frozen=True)
class Case:
    """A kernel that is resolved for some rows, of which the first two are equal."""

    kernel: Kernel
    X: Tensor

    @property
    def params(self) -> Tensor:
        return self.X.new_tensor(self.kernel.get_params())

    @property
    def table(self) -> Any:
        """The rows as a user would give them."""
        if not (keys := self.kernel.input_layout.keys):
            return self.X
        table = pd.DataFrame(self.X.numpy())
        for place in keys:
            table[place] = pd.Series([entry.value for entry in entries_at(self.X[:, place])], dtype=object)
        return table

    @property
    def where(self) -> str:
        return f"in {self.X.shape[1]} column{'s' * (self.X.shape[1] > 1)}"

    @functools.cached_property
    def variants(self) -> list[Kernel]:
        """The kernel bound at its own values, and then at three others that a fit might try."""
        rng = np.random.default_rng(0)
        return [self.kernel.bind(self.params), *(self._moved(rng) for _ in range(3))]

    def is_usable(self, kernels: list[Kernel]) -> bool:
        """Whether each of these bound kernels accepts the rows, and stays clear of overflow on them."""
        return all(accepts(k, self.X) and k(self.X, self.X).abs().max() < _LARGEST for k in kernels)

    def _moved(self, rng: np.random.Generator) -> Kernel:
        move = self.X.new_tensor(rng.normal(0, MOVE, len(self.params)))
        for slot in self.kernel.slots():
            if slot.hyper.unit == "location":  # Far from the rows it would have no effect, and so would not be checked.
                move[slot.span] = self.X[:, 0].mean() + self.X[:, 0].std() * move[slot.span] - self.params[slot.span]
        for share in (1, 0.1, 0.01):  # A warp such as log(x + shift) refuses the rows after too long a move.
            if accepts(moved := self.kernel.bind(self.params + share * move), self.X):
                return moved
        return self.kernel.bind(self.params)


def accepts(kernel: Kernel, X: Tensor) -> bool:
    try:
        kernel.check(X)
    except ValueError:
        return False
    return True


def rows(kernel: Kernel, count: int, spread: float) -> Tensor:
    """Rows that a resolved kernel accepts, or a ValueError."""
    d = kernel.input_layout.count
    draws = torch.from_numpy(spread * np.random.default_rng(d).normal(size=(count, d)))
    if not accepts(kernel, X := _with_keys(kernel, example_rows(kernel, draws))):
        # As for a log that lies behind a projection.
        X = _with_keys(kernel, example_rows(kernel, draws.abs() + 0.1 * spread))
    X[1] = X[0]
    kernel.check(X)
    return X


def _layout(kernel: Kernel, d: int) -> Layout:
    """Of d columns. Those that a sequence kernel sees hold its examples."""
    if not (parts := sequence_parts(kernel)):
        return Layout.parse(np.zeros((1, d)))[0]
    table = pd.DataFrame(np.zeros((ROWS, d)))
    for place in kernel.sequence_columns([None] * d):
        table[place] = pd.Series(list(parts[0].example_sequences(np.random.default_rng(place), ROWS)), dtype=object)
    return Layout.parse(kernel.read_sequences(table))[0]


def _with_keys(kernel: Kernel, X: Tensor) -> Tensor:
    """With the example sequences in their columns, again and again if the rows are many."""
    for place in kernel.input_layout.keys:
        keys = sorted(entry.key for entry in kernel.input_layout.columns[place].entries)
        X[:, place] = X.new_tensor(np.resize(keys, len(X)))
    return X


def example_rows(kernel: Kernel, X: Tensor) -> Tensor:
    """Let the kernel and its parts each shape the columns that they see."""
    columns = kernel.select(torch.arange(X.shape[1]))
    seen = X[:, columns]
    # Behind a warp that changes the number of columns, the parts can say nothing about these rows.
    for part in kernel.parts:
        if part.input_layout.count == len(columns):
            seen = example_rows(part, seen)
    return X.index_copy(1, columns, kernel.example_inputs(seen).to(X))


def cases(kernel: Kernel, widths: tuple[int, ...], spreads: tuple[float, ...]) -> list[Case]:
    """A case for each of these numbers of columns and spreads, or else for the fewest columns that the kernel takes."""
    kernel = _by_position(kernel)
    # An array of hyperparameters may fix the number of columns, as a projection does.
    sizes = [size for slot in kernel.slots() if not slot.hyper.per_column for size in slot.shape]
    listed = [abs(c) + 1 for node in kernel.walk() for c in node.columns or () if isinstance(c, int)]
    found, refusal = list[Case](), None
    for d in dict.fromkeys((*widths, *sorted({*_OTHER_WIDTHS, *sizes, *listed}))):
        if found and d not in widths:
            break
        try:
            resolved = kernel.resolved(_layout(kernel, d))
            for spread in spreads:
                case = Case(resolved, rows(resolved, ROWS, spread))
                if sizes:
                    case.variants[0](case.X, case.X)
                found.append(_without_overflow(case, spread))
        except (ValueError, IndexError, RuntimeError) as error:  # Code may index a column that is not there.
            refusal = refusal or error
    require(found, f"it accepts none of the test inputs ({refusal}). Define example_inputs")
    return found


def _without_overflow(case: Case, spread: float) -> Case:
    """The case itself or, if a formula such as exp(rate · x) overflows on its rows, one with rows nearer zero."""
    with contextlib.suppress(Exception):  # The checks meet the same error, and report it.
        for factor in (1, 1e-2, 1e-4, 1e-6):
            trial = case if factor == 1 else Case(case.kernel, rows(case.kernel, ROWS, factor * spread))
            if trial.is_usable(trial.variants):
                return trial
    return case


def _by_position(kernel: Kernel) -> Kernel:
    """A copy that chooses its columns by index, since the test rows have no names."""

    def rename(node: Kernel, names: list) -> None:
        if chosen := node.columns:
            node.columns = tuple(names.index(c) if isinstance(c, str) and c in names else c for c in chosen)
        for part in node.parts:
            rename(part, list(chosen or names))

    kernel = kernel.copy()
    rename(kernel, list(dict.fromkeys(c for node in kernel.walk() for c in node.columns or () if isinstance(c, str))))
    return kernel
