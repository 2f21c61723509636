"""``solver="cg"``: the exact solver's predictions, without its n×n matrix."""

import gpframe as gp
from gpframe_cg.iteration import ConvergenceError
from gpframe_cg.solver import CG

__all__ = ["CG", "ConvergenceError"]


@gp.hookimpl
def gpframe_solvers() -> list[type[gp.Solver]]:
    return [CG]
