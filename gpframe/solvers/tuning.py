"""What a solver's own tuning is given. gpframe.fitting.tuning implements it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

if TYPE_CHECKING:
    from gpframe.solvers.base import Evaluation, Problem, Solver


class Fit(Protocol):
    """Hyperparameters, with the solver and the rows that they were last tried on."""

    @property
    def value(self) -> float:
        """The log likelihood of those rows plus the log prior, or -inf if it could not be evaluated."""

    @property
    def rows(self) -> int:
        """How many rows that is."""

    @property
    def problem(self) -> Problem:
        """The problem of those rows."""

    @property
    def noise_var(self) -> float:
        """The noise variance that all rows share."""

    def evaluation(self) -> Evaluation:
        """The solver's evaluation at these hyperparameters. It needs the Gaussian likelihood."""


class Tuner(Protocol):
    """Fits hyperparameters on random subsets of the rows, of which a smaller is always part of a larger."""

    #: The problem of all the rows.
    problem: Problem

    def climb(
        self,
        solver: Solver,
        rows: int | torch.Tensor,
        start: Fit,
        *,
        rounds: int = 1,
        tolerance: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> Fit:
        """Prepare a solver at ``start`` on at most this many rows, and climb to the nearest mode.

        Args:
            rows: How many rows, or else the indices of rows that the solver has chosen itself.
            rounds: How many times it may prepare and climb, while the length scales keep moving.
            tolerance: Stop when a step promises less than this many nats. The default is half a nat. On all the
                rows of a small problem, the climb is always precise.
            dtype: The precision for this climb, in place of the problem's.
        """

    def evaluate(self, solver: Solver, rows: int | torch.Tensor, start: Fit) -> Fit:
        """The same without climbing."""

    def choose(self, fit: Fit) -> Solver:
        """What :meth:`Solver.choose` gives at this fit. The latest such choice is conditioned on all the rows."""

    def look_closer(self, fit: Fit, order: torch.Tensor) -> Fit:
        """The fit or, if its residuals are correlated along this order of its rows, any higher mode that they show."""

    def with_lengths_times(self, fit: Fit, factor: float) -> Fit:
        """A last fit, whose length scales are multiplied by this factor once inference has run."""


@dataclass(frozen=True)
class Calibration:
    """Factors on the learnt noise variance and on the kernel's variance."""

    noise: float
    signal: float = 1.0
