"""Keep the choice of kernel to those that the user's solver takes."""

import math
from dataclasses import dataclass, replace

from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure
from gpframe.errors import FactorizationError, InputError
from gpframe.solvers.base import Problem, Solver


@dataclass(frozen=True, kw_only=True)
class Permitted(Fitter):
    """A fitter for which a kernel that ``solver`` refuses on this problem's rows is one more that cannot be fitted."""

    solver: Solver
    problem: Problem

    @classmethod
    def of(cls, fitter: Fitter, solver: Solver, problem: Problem) -> "Permitted":
        return cls(fitter.build, fitter.tick, fitter.pilot, solver=solver, problem=problem)

    def _takes(self, structure: Structure) -> bool:
        try:
            self.solver.check(replace(self.problem, kernel=structure.kernel.resolved(structure.data.layout)))
        except InputError:
            return False
        return True

    def search(self, structure: Structure, near: Logs | None = None) -> Candidate:
        if not self._takes(structure):
            raise FactorizationError(f"The {self.solver} solver does not take {structure.kernel.name()}")
        return super().search(structure, near)

    def climb(
        self, structure: Structure, before: Candidate, moved: Logs | None = None, to_beat: float = -math.inf
    ) -> Candidate | None:
        return super().climb(structure, before, moved, to_beat) if self._takes(structure) else None
