"""The function of a Pyro model's Gaussian process, given its observations."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.moments import Moments
from gpframe.parameters.tensors import batch_shape
from gpframe.scripting.process import Process, each_member
from gpframe.solvers import exact
from gpframe.solvers.base import Posterior, Uncertainty

#: The share of the prior variance that is added before values without noise are drawn. Rounding may leave their
#: covariance a little short of positive definite. It moves a draw by a ten-thousandth of a standard deviation.
JITTER = 1e-8


class Conditional:
    """The function given its observations, from :meth:`Marginal.condition` or :func:`condition_latent`.

    Results are float64 tensors, with the batch axes first. They describe the function alone, without ``loc`` or noise.
    They are differentiable in the new rows, and under an exact solver in everything.
    """

    def __init__(self, process: Process, params: Tensor, noise: Tensor, y: Tensor) -> None:
        self._process, self._tensors = process, (params, noise, y)

    def predict(self, X: Any, return_cov: bool = False) -> tuple[Tensor, Tensor]:
        """The mean at X's rows, and the standard deviation or, with ``return_cov``, the covariance matrix."""
        found = self._moments(self._read(X), Uncertainty.COVARIANCE if return_cov else Uncertainty.VARIANCE)
        return found.mean, found.variance if return_cov else found.std

    def distribution(self, X: Any) -> dist.MultivariateNormal:
        """The joint distribution of the values at X's rows, for ``pyro.sample``."""
        mean, covariance = self.predict(X := self._read(X), return_cov=True)

        def variances(params: Tensor) -> Tensor:
            problem, of_kernel = self._process.problem(params)
            return problem.kernel.bind(of_kernel).diag(X)

        prior = each_member(variances, self._tensors[0])
        jitter = JITTER * prior.maximum(covariance.diagonal(0, -2, -1)) + torch.finfo(mean.dtype).tiny
        factor = linalg.cholesky(covariance + torch.diag_embed(jitter)).tril()
        return dist.MultivariateNormal(mean, scale_tril=factor, validate_args=False)

    def sample(self, X: Any, sample_shape: int | Sequence[int] = ()) -> Tensor:
        """Joint draws at X's rows, shaped ``sample_shape``, then the batch axes, then the rows."""
        return self.distribution(X).rsample((sample_shape,) if isinstance(sample_shape, int) else sample_shape)

    def _read(self, X: Any) -> Tensor:
        kernel = self._process.kernel
        kernel.check(X := kernel.input_layout.read(X, "X", "the kernel").to(self._process.X.device))
        return X

    @functools.cached_property
    def _only_posterior(self) -> Posterior | None:
        """A batch's posteriors are made one at a time and not kept, since each may hold an n×n matrix."""
        return None if batch_shape(*self._tensors) else self._process.posterior(*self._tensors)

    def _moments(self, X: Tensor, uncertainty: Uncertainty) -> Moments:
        process, joint = self._process, uncertainty is Uncertainty.COVARIANCE
        if joint:
            size = 32.0 * len(X) ** 2 * torch.Size(batch_shape(*self._tensors)).numel()
            devices.require_memory(size, X.device, f"The covariance of {len(X):,} rows", "Ask for fewer")
        learnt = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*self._tensors, process.X))

        def stacked(params: Tensor, noise: Tensor, y: Tensor) -> Tensor:
            posterior = self._only_posterior or process.posterior(params, noise, y)
            chunks = [X] if joint else X.split(linalg.chunk_rows(posterior.row_cost(), X.device))
            found = torch.cat([_stack(posterior.predict(rows, uncertainty)) for rows in chunks])
            if not learnt:
                return found
            if process.is_exact:
                return found.detach() + _Gradient.apply(found.detach(), params, noise, y, process.X, X, process, joint)
            return found + _Gradient.apply(found.detach(), params, noise, y, process.X, X.detach(), process, joint)

        found = each_member(stacked, *self._tensors)
        return Moments(found[..., 0], found[..., 1:] if joint else found[..., 1])


def _stack(moments: Moments) -> Tensor:
    return torch.column_stack([moments.mean, moments.variance])


class _Gradient(torch.autograd.Function):
    """Zeros that carry a prediction's gradient, which is worked out, or refused, only if it is asked for."""

    @staticmethod
    def forward(ctx: Any, found: Tensor, *inputs: Any) -> Tensor:
        *tensors, ctx.process, ctx.joint = inputs
        ctx.save_for_backward(*tensors)
        return torch.zeros_like(found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.process.is_exact:
            raise ctx.process.refusal("the gradient of a prediction in the hyperparameters, the noise or the data")
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in ctx.saved_tensors]
            total = _stack(_dense_moments(ctx.process, ctx.joint, *inputs))
            parts = torch.autograd.grad(total, inputs, grad, create_graph=second_order, allow_unused=True)
        return None, *parts, None, None


def _dense_moments(
    process: Process, joint: bool, params: Tensor, noise: Tensor, y: Tensor, X: Tensor, new: Tensor
) -> Moments:
    """The same prediction by ordinary autograd. The symbols are Rasmussen and Williams' (section 2.7)."""
    problem, params = process.dense_problem(params, y)
    problem = replace(problem, X=X)
    kernel, mean = problem.kernel.bind(params), problem.mean
    L = linalg.cholesky(exact.noisy_covariance(problem, params, noise))
    whitened = torch.linalg.solve_triangular(L, torch.cat([kernel.matrix(X, new), mean.columns(X, y)], 1), upper=False)
    cross, H, residual = whitened.split([len(new), mean.size, 1], 1)
    precision = H.mT @ H + torch.diag(H.new_full([mean.size], 0 if mean.flat else 1 / mean.variance))
    R = mean.basis(new) - cross.mT @ H
    root = torch.cat([R, residual.mT @ H]) @ torch.linalg.inv(torch.linalg.cholesky(precision)).mT
    centre = mean.offset(new) + (cross.mT @ residual)[:, 0] + root[:-1] @ root[-1]
    prior = kernel.matrix(new, new) if joint else kernel.diag(new)
    return Moments(centre, prior - linalg.outer(cross.mT, joint) + linalg.outer(root[:-1], joint))
