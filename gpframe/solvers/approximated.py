"""Exact algebra on a kernel in which random features stand in for the sequence kernels.

A sequence kernel's formula takes time in the square of the sequences' length, and its features only in the length. So
the features solver uses this wherever it would otherwise make an exact fit of a few rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from gpframe.kernels.distances import Pairs
from gpframe.kernels.sequences import approximated
from gpframe.solvers.base import Plan, Problem, Solver
from gpframe.solvers.exact import Exact, ExactPlan
from gpframe.solvers.tiles import Tile


@dataclass(frozen=True, eq=False, repr=False)
class Approximated(Exact):
    name = "features"
    quality = "approximation"
    num_rffs: int = 1024

    def for_trials(self, problem: Problem) -> Solver:
        return self

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        self.check(problem)
        return _OneTile(replace(problem, kernel=approximated(problem.kernel, self.num_rffs, problem.seed)))


class _OneTile(ExactPlan):
    """Each tile would make its rows' features again."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.keeps = True

    def tiles(self) -> Iterable[Tile]:
        X, rows = self.problem.X.detach(), slice(0, len(self.problem.X))
        return [Tile(rows, rows, Pairs(X, X), mirrored=0, whole=True)]
