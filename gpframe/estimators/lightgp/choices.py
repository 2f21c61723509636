"""LightGP's ``Solver`` and ``Backend``, and the solver and device that each stands for."""

import enum
from typing import Any

import torch

from gpframe.errors import InputTypeError, warn
from gpframe.plugins.expressions import resolve
from gpframe.plugins.registry import list_solvers
from gpframe.solvers import base

# Backend.Auto takes a GPU from this many rows, as LightGP's does. With fewer, the transfers outweigh the work.
_GPU_ROWS = 1024


class _Choice(enum.Enum):
    def __int__(self) -> int:
        return self.value


class Solver(_Choice):
    """How :class:`GPExact` solves its equations."""

    #: The exact solver.
    Cholesky = 0
    #: ``solver="cg"`` if the gpframe-cg plugin is installed, and otherwise the exact solver.
    CG = 1
    #: ``solver="auto"``: exact on a few thousand rows, and an approximation that suits the data on more.
    SKI = 2


class Backend(_Choice):
    """Where a :class:`GPExact` or a :class:`GPSparse` computes. One that is not there gives the CPU and a warning."""

    CPU = 0
    Metal = 1
    CUDA = 2
    Auto = 3


def read_solver(given: Any) -> base.Solver:
    """From one of LightGP's three, or from any of gpframe's."""
    if isinstance(given, Solver):
        iterative = "cg" if given is Solver.CG and "cg" in list_solvers() else "exact"
        given = "auto" if given is Solver.SKI else iterative
    return resolve("solver", given)


def read_backend(given: Any) -> Backend:
    """The backend that will really be used."""
    if not isinstance(given, Backend):
        raise InputTypeError(f"backend must be one of {', '.join(map(str, Backend))}; got {given!r:.80}")
    if given is Backend.Metal or (given is Backend.CUDA and not torch.cuda.is_available()):
        warn(f"{given} is not available, so the CPU is used")
        return Backend.CPU
    return given


def device_for(backend: Backend, rows: int) -> str:
    worthwhile = backend is Backend.Auto and rows >= _GPU_ROWS and torch.cuda.is_available()
    return "cuda" if backend is Backend.CUDA or worthwhile else "cpu"
