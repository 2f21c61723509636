"""The posterior of a batch of points, in the shapes that BoTorch's samplers and acquisition functions expect."""

import functools
from collections.abc import Sequence

import torch
from botorch.posteriors.gpytorch import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from gpframe.devices import without_autocast
from gpframe.errors import InputError
from gpframe.posterior.batched.groups import Prediction


class MixturePosterior(GPyTorchPosterior):
    """An equal mixture over the hyperparameters' draws, in y's units. It has no axis for those draws.

    ``mean`` and ``variance`` are the mixture's own, and so are the samples. ``distribution`` is the normal distribution
    with the same mean and covariance, on which BoTorch's posterior transforms work.

    Args:
        parts: The predictions of independent groups of outputs.
        places: For each group, where its outputs lie among those of this posterior.
        X: The points, as the caller gave them.
    """

    def __init__(
        self, parts: Sequence[Prediction], places: Sequence[list[int]], X: Tensor, batch_shape: torch.Size
    ) -> None:
        self._parts, self._places, self._X, self.batch_shape = parts, places, X, batch_shape
        listed = [place for own in places for place in own]
        self._order = None if listed == sorted(listed) else sorted(range(len(listed)), key=listed.__getitem__)
        self._shape, self._is_mt = torch.Size([*batch_shape, X.shape[-2], len(listed)]), len(listed) > 1

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or hasattr(type(self), name):  # Otherwise a property's own error would be hidden.
            return object.__getattribute__(self, name)
        return getattr(self.distribution, name)

    def __getstate__(self) -> dict:
        """The parent's would keep only the distribution."""
        return self.__dict__

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)

    @property
    def device(self) -> torch.device:
        return self._X.device

    @property
    def dtype(self) -> torch.dtype:
        return self._X.dtype

    @property
    def base_sample_shape(self) -> torch.Size:
        return self._shape if self._is_mt else self._shape[:-1]

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> torch.Size:
        return torch.Size(sample_shape) + self._shape

    def _joined(self, values: Sequence[Tensor], *draws: int) -> Tensor:
        values = [own.to(self.device, self.dtype).expand(*draws, *self._shape[:-1], -1) for own in values]
        found = values[0].contiguous() if len(values) == 1 else torch.cat(values, -1)
        return found if self._order is None else found[..., self._order]

    @functools.cached_property
    @without_autocast
    def mean(self) -> Tensor:
        return self._joined([part.mean() for part in self._parts])

    @functools.cached_property
    @without_autocast
    def variance(self) -> Tensor:
        return self._joined([part.variance() for part in self._parts])

    @functools.cached_property
    @without_autocast
    def distribution(self) -> MultivariateNormal:
        points, outputs = self._shape[-2:]
        covariance = self._X.new_zeros(*self.batch_shape, points * outputs, points * outputs)
        for part, places in zip(self._parts, self._places, strict=True):
            rows = torch.arange(points * outputs, device=self.device).reshape(points, outputs)[:, places].flatten()
            covariance[..., rows[:, None], rows] = part.covariance().to(covariance)
        if self._is_mt:
            return MultitaskMultivariateNormal(self.mean, DenseLinearOperator(covariance))
        return MultivariateNormal(self.mean.squeeze(-1), DenseLinearOperator(covariance))

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        sample_shape = torch.Size([1] if sample_shape is None else sample_shape)
        normals = torch.randn(sample_shape + self.base_sample_shape, dtype=self.dtype, device=self.device)
        return self.rsample_from_base_samples(sample_shape, normals)

    @without_autocast
    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        sample_shape = torch.Size(sample_shape)
        if base_samples.shape[: len(sample_shape)] != sample_shape:
            raise InputError(
                f"base_samples has the shape {tuple(base_samples.shape)}, for {tuple(sample_shape)} samples"
            )
        if not self._is_mt and base_samples.ndim < len(sample_shape + self._shape):
            base_samples = base_samples.unsqueeze(-1)
        normals = base_samples.reshape(sample_shape.numel(), *base_samples.shape[len(sample_shape) :])
        for axis in range(1, normals.ndim - 2):  # A sampler repeats its normals throughout the batch.
            normals = normals if normals.stride(axis) else normals.narrow(axis, 0, 1)
        shared = _shared_points(self._X)
        draws = [
            part.draws(normals[..., places].to(part.X), shared)
            for part, places in zip(self._parts, self._places, strict=True)
        ]
        return self._joined(draws, len(normals)).reshape(sample_shape + self._shape)


def _shared_points(X: Tensor) -> int:
    """How many leading points are the same throughout the batch, and need no gradient.

    The noisy acquisition functions put all their baseline points in front of every set of candidates.
    """
    if X.ndim < 3:
        return 0
    most = X.shape[-2] if X.shape[:-2].numel() > 1 else 0
    if X.requires_grad:
        # Only the graph can tell a constant from a variable that happens to have the same value.
        node = X.grad_fn
        if node is None or node.name() != "CatBackward0" or node.next_functions[0][0] is not None:
            return 0
        piece = node(X.detach())[0]  # type: ignore[operator]
        most = 0 if piece is None or piece.shape != (*X.shape[:-2], piece.shape[-2], X.shape[-1]) else piece.shape[-2]
    sets = X.detach().flatten(0, -3)[:, : min(most, X.shape[-2] - 1)]
    return int((sets == sets[0]).all(2).all(0).cumprod(0).sum())
