"""Turn an estimator's constructor arguments into the objects that they stand for."""

import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from gpframe.errors import InputError, InputTypeError, unknown
from gpframe.inference.base import Inference
from gpframe.inference.laplace import LaplaceApproximation
from gpframe.inference.map import MAP
from gpframe.inference.nuts.method import NUTS
from gpframe.inference.svi import SVI
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.poisson import Poisson
from gpframe.likelihoods.student_t import StudentT
from gpframe.plugins.expressions import as_kernel, get_kernel
from gpframe.solvers.auto import Auto
from gpframe.solvers.base import Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.features import Features
from gpframe.solvers.neighbors import Neighbors
from gpframe.solvers.sparse import Sparse

T = TypeVar("T")

SOLVERS: dict[str, type[Solver]] = {solver.name: solver for solver in (Auto, Exact, Features, Sparse, Neighbors)}
LIKELIHOODS: dict[str, type[Likelihood]] = {"gaussian": Gaussian, "student_t": StudentT, "poisson": Poisson}
METHODS: dict[str, type[Inference]] = {method.name: method for method in (MAP, LaplaceApproximation, SVI, NUTS)}


def read_kernel(kernel: Any, choice: Any, settings: Any) -> Kernel:
    if kernel is not None and choice is not None:
        raise InputError("Give either kernel or kernel_choice, not both")
    given = choice if kernel is None else kernel
    if given is None:
        if not isinstance(settings, Mapping | None):
            raise InputTypeError(f"kernel_settings must be a dict; got {settings!r:.80}")
        return get_kernel("Matern", {"ard": True, **(settings or {})})
    return as_kernel(given, settings)


def read_choice(what: str, given: Any, kind: type, table: Mapping[str, type[T]]) -> T:
    """An object of this kind, from itself or from its name in any letter case."""
    if isinstance(given, kind):
        return given  # type: ignore[return-value]
    if not isinstance(given, str) or given.lower() not in table:
        raise unknown(what, given, table)
    return table[given.lower()]()


def read_generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    is_seed = isinstance(random_state, numbers.Integral) and int(random_state) >= 0
    if not (is_seed or isinstance(random_state, np.random.Generator | None)):
        raise InputError(f"random_state must be an integer from 0, a numpy generator or None; got {random_state!r}")
    return np.random.default_rng(random_state)
