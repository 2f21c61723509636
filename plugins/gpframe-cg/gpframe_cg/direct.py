"""A Cholesky factorisation, for so few rows that the preconditioner would be one.

gp.Exact's own plan would do, but its ``update`` grows the factor however many rows arrive.
"""

import torch
from torch import Tensor

import gpframe as gp


class DirectPlan(gp.Plan):
    def evaluate(self, kernel: gp.Kernel, y: Tensor, noise: Tensor, need: gp.Need) -> "Direct":
        return Direct(self, kernel, y, noise)


class Direct(gp.Factorization):
    def __init__(self, plan: gp.Plan, kernel: gp.Kernel, y: Tensor, noise: Tensor) -> None:
        super().__init__(plan, kernel, y, noise)
        self.L = torch.linalg.cholesky(kernel.matrix(self.problem.X, self.problem.X) + self.stable_noise.diag())

    def solve(self, B: Tensor) -> Tensor:
        return torch.cholesky_solve(B, self.L)

    def log_det(self) -> Tensor:
        return 2 * self.L.diagonal().log().sum()

    def gradient(self) -> gp.Gradient:
        W = (self.U @ self.U.mT - torch.cholesky_inverse(self.L)) / 2
        return gp.Gradient(self.kernel_gradient(W), W.diagonal(), self.U)
