"""Turn an estimator's constructor arguments into the objects that they stand for."""

import numbers
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from gpframe.errors import InputError, InputTypeError
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.logistic import Logistic
from gpframe.plugins.expressions import as_kernel, get_kernel, resolve


def read_kernel(kernel: Any, choice: Any, settings: Any) -> Kernel:
    if kernel is not None and choice is not None:
        raise InputError("Give either kernel or kernel_choice, not both")
    given = choice if kernel is None else kernel
    if given is None:
        if not isinstance(settings, Mapping | None):
            raise InputTypeError(f"kernel_settings must be a dict; got {settings!r:.80}")
        return get_kernel("Matern", {"ard": True, **(settings or {})})
    return as_kernel(given, settings)


def read_likelihood(given: Any) -> Likelihood:
    """A regressor's likelihood."""
    if isinstance(given, str) and given.strip().lower() == "auto":
        return Flexible()
    if isinstance(likelihood := resolve("likelihood", given), Logistic):
        raise InputError("The logistic likelihood is the classifier's. Use gp.GPClassifier, or --likelihood classes")
    return likelihood


def is_empty(names: Any) -> bool:
    return names is None or (isinstance(names, Sized) and not len(names))


def read_generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    is_seed = isinstance(random_state, numbers.Integral) and int(random_state) >= 0
    if not (is_seed or isinstance(random_state, np.random.Generator | None)):
        raise InputError(f"random_state must be an integer from 0, a numpy generator or None; got {random_state!r}")
    return np.random.default_rng(random_state)
