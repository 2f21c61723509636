"""White noise."""

import math

import torch
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.kernels.markov import StateSpaceForm
from gpframe.parameters.hyperparameters import Hyper


class White(Kernel):
    """k = σ² if x = x', and otherwise 0: an independent effect for each distinct input.

    Rows with equal inputs share their effect, and so does a prediction at those inputs. Noise that differs between
    repeated measurements is the likelihood's ``noise_var``.

    >>> White(0.5).compute([1.0, 2.0, 1.0])
    array([[0.5, 0. , 0.5],
           [0. , 0.5, 0. ],
           [0.5, 0. , 0.5]])
    """

    takes_sequences = True
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        # The largest difference is exactly zero for equal rows, and needs no array of all the differences.
        return self.signal_var * (torch.cdist(X1.detach(), X2.detach(), math.inf) == 0)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var.expand(X.shape[:-1])

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        same = (step == 0).to(step.dtype)
        return StateSpaceForm([1.0], [[self.signal_var]], [[same]], [[self.signal_var * (1 - same)]])

    def coordinates(self, X: Tensor) -> Tensor:
        return X
