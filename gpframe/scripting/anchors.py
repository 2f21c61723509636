"""Let an approximate solver choose its neighbours or inducing points once, and remember the choice.

A Pyro model builds its distributions anew at every step. If the solver chose again at each step's hyperparameters,
the density would be slow and would jump. So it chooses at fixed values, called the anchor, which depend only on X and
on the form of the kernel. Forgetting a choice therefore costs time, but never changes a result.
"""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.model import scales
from gpframe.solvers.base import Plan, Problem, Solver

# The most memory that remembered choices hold, the newest aside. Half a million rows' neighbours fit in it.
_MOST_BYTES = 2**27
# What one choice costs besides its tensors, counted generously so that tiny ones cannot pile up.
_BYTES_EACH = 2**15
# An unknown period is set to this many standard deviations of X, so that the most correlated rows are the nearest.
_LONG_PERIOD = 16.0
# Each try shortens the length scales by this factor. Larger steps would spread the points less evenly.
_SHORTER = 3.0


@dataclass(frozen=True)
class Choice:
    """A solver, the kernel's flat vector at which it was prepared, and the plan's state."""

    solver: Solver
    anchor: np.ndarray
    state: Mapping[str, Tensor]

    @classmethod
    def at(cls, anchor: np.ndarray, solver: Solver, problem: Problem) -> "Choice":
        problem = _moved(problem, anchor)
        # The noise is unknown too. Without any, an automatic choice is the one that suits the most detail.
        solver = solver.choose(problem, 0.0).on_all_rows(problem)
        solver.check(problem)
        return cls(solver, anchor, solver.plan(problem).state())

    def plan(self, problem: Problem, params: Tensor | None = None) -> Plan:
        """The same choices for a problem with the same rows. Any others are made at ``params``, or at the anchor."""
        values = self.anchor if params is None else params.numpy(force=True)
        return self.solver.plan(_moved(problem, values), self.state or None)

    def points(self) -> int:
        """How many numbers in the state are coordinates, and not the indices of rows."""
        return sum(tensor.numel() for tensor in self.state.values() if tensor.is_floating_point())

    def nbytes(self) -> int:
        return _BYTES_EACH + sum(tensor.nbytes for tensor in self.state.values())


_remembered: OrderedDict[Hashable, Choice] = OrderedDict()
_lock = threading.Lock()


def choice_for(solver: Solver, problem: Problem, anchor: Kernel | None) -> Choice:
    """The solver's choices for these rows, which are known by their contents, so X may change in place."""
    given = None if anchor is None else _read_anchor(anchor, problem.kernel)
    X = problem.X.detach()
    rows = X.shape, X.device, hashlib.sha256(X.numpy(force=True).tobytes()).digest()
    form = _form(problem.kernel), problem.mean.intercept, problem.mean.size
    key = type(solver), repr(solver), form, rows, None if given is None else given.tobytes()
    with _lock:
        if key in _remembered:
            _remembered.move_to_end(key)
            return _remembered[key]
    problem = replace(problem, X=X.clone())  # A state may be a view of X.
    choice = _for_any_values(solver, problem) if given is None else Choice.at(given, solver, problem)
    with _lock:
        _remembered[key] = choice
        held = sum(each.nbytes() for each in _remembered.values()) - choice.nbytes()
        while held > _MOST_BYTES:
            held -= _remembered.popitem(last=False)[1].nbytes()
    return choice


def _form(kernel: Kernel) -> tuple:
    """Everything about a resolved kernel but its hyperparameters' values."""
    nodes = tuple((type(node), repr(node.settings), node.columns, node.groups, node.layout) for node in kernel.walk())
    return nodes, tuple(slot.shape for slot in kernel.slots()), repr(kernel.real_scales())


def _moved(problem: Problem, params: np.ndarray) -> Problem:
    kernel = problem.kernel.copy()
    kernel.set_params(params)
    return replace(problem, kernel=kernel)


def _read_anchor(anchor: Kernel, kernel: Kernel) -> np.ndarray:
    """The values of a user's anchor, laid out as the kernel's flat vector."""
    if isinstance(anchor, Kernel):
        anchor = anchor.resolved(kernel.input_layout)
        if anchor.has_tensors():
            raise InputError("anchor must stay the same from step to step, so build it from numbers, not tensors")
        if [(s.hyper.name, s.shape) for s in anchor.slots()] == [(s.hyper.name, s.shape) for s in kernel.slots()]:
            pairs = zip(anchor.slots(), kernel.slots(), strict=True)
            values = np.array(anchor.get_params())
            return np.concatenate([[], *(np.ravel(own.hyper.unconstrain(s.value(values))) for s, own in pairs)])
    raise InputError(f"anchor must be a kernel with the hyperparameters {kernel.param_names()}; got {anchor!r:.80}")


def _for_any_values(solver: Solver, problem: Problem) -> Choice:
    """A choice that serves whatever is sampled.

    A solver stops adding points once they explain the kernel, and sampled length scales may be far shorter than the
    data's spread. So the anchor's are shortened until the solver takes no more points.
    """
    anchor, slots = _typical(problem.kernel, problem.X), problem.kernel.slots()
    step = np.zeros(len(anchor))
    for slot in slots:
        is_length = slot.hyper.unit == "length" or (slot.hyper.per_column and slot.hyper.unit is None)
        step[slot.span] = math.log(_SHORTER) * (is_length and slot.hyper.is_positive)
    choice = Choice.at(anchor, solver, problem)
    while choice.points() and (finer := Choice.at(choice.anchor - step, solver, problem)).points() > choice.points():
        choice = finer
    return choice


def _typical(kernel: Kernel, X: Tensor) -> np.ndarray:
    """The flat vector at the data's own scales, and at the defaults where the data have no say."""
    plain = kernel.copy()
    defaults = (np.ravel(s.hyper.unconstrain(np.resize(s.hyper.default, s.shape))) for s in plain.slots())
    plain.set_params(np.concatenate([[], *defaults]))
    plain = scales.standardized(plain, X)
    params = scales.typical_logs(plain, X, 1.0, {})
    for slot in plain.slots():
        params[slot.span] += math.log(_LONG_PERIOD) * (slot.hyper.unit == "period")
    plain.set_params(params)
    return _read_anchor(plain, kernel)
