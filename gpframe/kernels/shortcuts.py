"""Decide whether a shortcut that a kernel class inherits still agrees with the class's formula.

A shortcut is a method that gives quickly what could be worked out from ``covariance``, such as the diagonal.
It was written for one formula, so it cannot be trusted in a subclass that changes any part of that formula.
"""

import inspect
from collections.abc import Collection

from gpframe.parameters.hyperparameters import Hyper, Part

#: Shortcuts for which ``Kernel`` has a slower version that is right for any formula.
WITH_FALLBACK = (
    "diagonal",
    "coordinates",
    "recentre",
    "summands",
    "linearization_cost",
    "_linearize",
    "_terms",
    "_markov_terms",
)
#: Shortcuts that a kernel either has or goes without.
OPTIONAL = ("spectrum", "features", "state_space", "scale_mixture", "profile_and_slope", "variances", "random_features")
# Attributes that are made anew for each class, by gpframe and by Python's abc module.
_PER_CLASS = ("_signature", "_abc_impl")


def author(cls: type, name: str) -> type:
    """The class whose body defines the attribute that ``cls`` has under this name."""
    return next(parent for parent in cls.__mro__ if name in vars(parent))


def trusted(cls: type, base: type) -> frozenset[str]:
    """The shortcuts of ``cls`` that were written for the formula that it has. ``base`` is the class ``Kernel``."""
    # The formula is covariance, and any helper or constant that a subclass has added and so might use in it.
    unrelated = {*dir(base), *WITH_FALLBACK, *OPTIONAL, *_PER_CLASS} - {"covariance"}
    found = set()
    for name in (*WITH_FALLBACK, *OPTIONAL):
        if not hasattr(cls, name) or author(cls, name) is base:
            continue
        # A mixin has no formula of its own, so its shortcuts are for the first formula that it was mixed into.
        heirs = [parent for parent in reversed(cls.__mro__) if issubclass(parent, author(cls, name))]
        kernels = [heir for heir in heirs if issubclass(heir, base) and author(heir, "covariance") is not base]
        written_for = kernels[0] if kernels else cls
        if not _changes_formula(cls, written_for, unrelated | set(vars(written_for).get("_left_open", ()))):
            found.add(name)
    return frozenset(found)


def _changes_formula(cls: type, parent: type, unrelated: Collection[str]) -> bool:
    for name in dir(parent):
        if name in unrelated or name.startswith("__"):
            continue
        old, new = inspect.getattr_static(parent, name), inspect.getattr_static(cls, name)
        # A hyperparameter that is declared again has a new default, which every shortcut reads too.
        if new is not old and not (isinstance(old, Hyper | Part) and type(new) is type(old)):
            return True
    return False
