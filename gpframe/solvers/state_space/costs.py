"""Whether the state-space solver is the quicker, for ``solver="auto"``.

Costs are microseconds for a value with its gradient and curvature, as measured on one core. Only their ratios matter.
"""

import torch

from gpframe.errors import FactorizationError, InputError
from gpframe.solvers.base import Problem
from gpframe.solvers.state_space.factors import require_memory
from gpframe.solvers.state_space.system import System

# Up to this many rows, an exact fit costs little more than the exact pilot with which this solver starts.
_FEWEST_ROWS = 1000
# A row costs this much for each entry of a d×d matrix of the state, and for each feature.
_PER_ENTRY = 0.13
# It costs this much more for each pair of features.
_PER_FEATURE_PAIR = 0.001
# The exact solver costs this much times n³. It is half the measured figure, since that solver takes fewer steps.
_EXACT = 1.3e-5
# An approximation is tuned for about the cost of the largest exact fit, and then costs this much a row.
_APPROXIMATE = 10.0


def is_quicker(problem: Problem, exact_rows: int) -> bool:
    """Whether it takes the problem, and beats the exact solver or, above ``exact_rows``, an approximation."""
    n = problem.rows
    if problem.stream or n <= _FEWEST_ROWS or (system := _system(problem)) is None or not system.uses_time:
        return False
    d, m = system.size, system.feature_count
    rival = _EXACT * min(n, exact_rows) ** 3 + _APPROXIMATE * max(n - exact_rows, 0)
    return n * (_PER_ENTRY * (d * d + m) + _PER_FEATURE_PAIR * m * m) < rival


def has_fixed_size(problem: Problem) -> bool:
    """Whether its cost is known before the hyperparameters are. Periodic's harmonics depend on its length scale."""
    here, nearby = (_system(problem, shift) for shift in (0.0, -0.5))
    return bool(here and nearby and (here.states, here.weights) == (nearby.states, nearby.weights))


@torch.no_grad()
def _system(problem: Problem, shift: float = 0.0) -> System | None:
    try:
        system = System(problem.kernel.bind(problem.X.new_tensor(problem.kernel.get_params()) + shift), problem.X[:1])
        require_memory(problem, system)
    except (InputError, FactorizationError):
        return None
    return system
