"""The hooks through which every kernel, likelihood, mean and solver is offered, built-in or third-party."""

from collections.abc import Iterable

import pluggy

from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.means import Mean
from gpframe.solvers.base import Solver

PROJECT = "gpframe"
#: Each kind of plugin and its base class. The hook of a kind is called ``gpframe_<kind>s``.
KINDS: dict[str, type] = {"kernel": Kernel, "likelihood": Likelihood, "mean": Mean, "solver": Solver}

hookspec = pluggy.HookspecMarker(PROJECT)
#: Marks a plugin's ``gpframe_kernels``, ``gpframe_likelihoods``, ``gpframe_means`` or ``gpframe_solvers`` function.
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def gpframe_kernels() -> Iterable[type[Kernel]]:
    """Return subclasses of ``gp.Kernel``."""
    raise NotImplementedError


@hookspec
def gpframe_likelihoods() -> Iterable[type[Likelihood]]:
    """Return subclasses of ``gp.Likelihood``."""
    raise NotImplementedError


@hookspec
def gpframe_means() -> Iterable[type[Mean]]:
    """Return subclasses of ``gp.Mean``."""
    raise NotImplementedError


@hookspec
def gpframe_solvers() -> Iterable[type[Solver]]:
    """Return subclasses of ``gp.Solver``."""
    raise NotImplementedError
