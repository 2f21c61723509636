"""The BoTorch model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors.posterior import Posterior
from botorch.sampling.base import MCSampler
from torch import Tensor

from gpframe.devices import without_autocast
from gpframe.errors import InputError, InputTypeError
from gpframe.estimators.botorch.posterior import MixturePosterior
from gpframe.model import joint
from gpframe.posterior.batched.groups import Group, Prediction
from gpframe.posterior.batched.outputs import Position, grouped, with_flags
from gpframe.posterior.ensemble import Ensemble


class GPFrameModel(Model, FantasizeMixin):
    """A fitted :class:`~gpframe.GPRegressor`, for BoTorch's acquisition functions. It never changes.

    Points and values are in the user's own units. The arithmetic is in float64 on the fit's device, and the results
    have the dtype and the device of the points.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        outputs: Sequence[Sequence[Position]],
        read: Callable[[Tensor], Tensor],
        X: Tensor,
        batch_shape: Sequence[int] = (),
    ) -> None:
        """``outputs`` is as :func:`grouped` gives it. ``read`` checks points, and ``X`` is those that were seen."""
        super().__init__()
        self._groups, self._outputs, self._read, self._batch_shape = groups, outputs, read, torch.Size(batch_shape)
        self.train_inputs, self.likelihood = (X,), None
        self.eval()

    @classmethod
    @torch.inference_mode(False)
    @without_autocast
    def of(cls, views: Sequence[Sequence[Ensemble]], X: Tensor) -> Self:
        """From each output's ensembles, and the training rows without any flags."""
        if views[0][0].model.data.layout.keys:
            raise InputError("BoTorch's points are rows of numbers, but this model's X holds sequences. Use sample()")
        return cls(*grouped(views), functools.partial(_read, [own[0].model for own in views]), X.clone())

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape

    def subset_output(self, idcs: list[int]) -> Self:
        """The model of these outputs alone. What was observed of the others still informs it."""
        count = self.num_outputs
        if not 0 < len(idcs) == len({index % count for index in idcs if -count <= index < count}):
            raise InputError(f"The outputs {idcs} must be distinct, and from 0 to {count - 1}")
        outputs = [self._outputs[index] for index in idcs]
        return type(self)(self._groups, outputs, self._read, self.train_inputs[0], self.batch_shape)

    def _by_group(self, informed: bool = False) -> list[tuple[int, Group, list[int]]]:
        """Each group's number, the group with only the outputs that it predicts, and their places in the model.

        With ``informed``, it keeps those too that only inform it. A fantasy of one of them does not, since it is drawn
        independently of the group.
        """
        found = []
        for number, group in enumerate(self._groups):
            outputs = {
                place: group.outputs[index]
                for place, positions in enumerate(self._outputs)
                for owner, index in (positions if informed else positions[:1])
                if owner == number
            }
            if outputs:
                found.append((number, replace(group, outputs=[*outputs.values()]), [*outputs]))
        return found

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior of each set of q points in X, which is shaped (..., q, d).

        Args:
            output_indices: The outputs to predict. The default is all.
            observation_noise: Whether to describe new observations and not their mean. A tensor, shaped like the
                predictions, is their noise variance, in place of the learnt one.
            posterior_transform: Applied to the result.
        """
        model, noise = self if output_indices is None else self.subset_output(output_indices), observation_noise
        if isinstance(noise, Tensor) and output_indices is not None and noise.shape[-1:] == (self.num_outputs,):
            noise = noise[..., output_indices]
        found = model._posterior(X, noise)
        return found if posterior_transform is None else posterior_transform(posterior=found, X=X)

    def _posterior(self, X: Tensor, noise: bool | Tensor, is_latent: bool = False) -> MixturePosterior:
        points, groups = self._read(X), self._by_group()
        given = self._values(noise, "observation_noise", points, 0.0) if isinstance(noise, Tensor) else None
        parts = [
            Prediction(group, points, bool(noise) if given is None else given[..., places], is_latent)
            for _, group, places in groups
        ]
        return MixturePosterior(parts, [places for *_, places in groups], X, self._batch_with(X, given))

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any) -> Self:
        """A new model that has also seen Y at X, with the same hyperparameters. It is differentiable in both.

        Args:
            X: Points, shaped (..., n, d).
            Y: Observations, shaped (..., n, outputs). Further leading axes make a batch of models.
            noise: Their noise variance, in place of the learnt one.
        """
        return self._conditioned(X, Y, noise, False)

    def fantasize(self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, **kwargs: Any) -> Self:
        """A batch of models, each conditioned on one of the sampler's draws of observations at X."""
        if not X.shape[-2]:
            return self._conditioned(X, X.new_empty(*sampler.sample_shape, *self._batch_with(X), 0, 1), None, True)
        # The draws stay in float64, since rounding them would be a surprise to a model without noise.
        posterior = self._posterior(X.double(), True if observation_noise is None else observation_noise, True)
        return self._conditioned(X, sampler(posterior), observation_noise, True)

    @without_autocast
    def _conditioned(self, X: Tensor, Y: Tensor, noise: Tensor | None, is_latent: bool) -> Self:
        groups, seen = list(self._groups), self.train_inputs[0]
        if isinstance(X, Tensor) and X.shape[-2:-1] == (0,):
            return type(self)(groups, self._outputs, self._read, seen, self._batch_with(X, Y))
        points = self._read(X)
        if not isinstance(Y, Tensor) or Y.shape[-2:] != (points.shape[-2], self.num_outputs):
            wanted = f"(..., {points.shape[-2]}, {self.num_outputs})"
            raise InputError(f"Y must be a tensor shaped {wanted}, but its shape is {getattr(Y, 'shape', None)}")
        Y, noise = self._values(Y, "Y", points), None if noise is None else self._values(noise, "noise", points, 0.0)
        batch_shape = self._batch_with(X, Y, noise)
        for number, group, places in self._by_group(informed=not is_latent):
            found = group.conditioned(points, Y[..., places], None if noise is None else noise[..., places], is_latent)
            groups[number] = replace(groups[number], process=found, latest=[])
        both = [own.to(seen).expand(*batch_shape, -1, -1) for own in (seen, X.detach())]
        return type(self)(groups, self._outputs, self._read, torch.cat(both, -2), batch_shape)

    def _values(self, values: Tensor, what: str, points: Tensor, least: float = -torch.inf) -> Tensor:
        """With an entry for each point and output."""
        shape = points.shape[-2], self.num_outputs
        if any(size not in (1, wanted) for size, wanted in zip(values.shape[::-1], shape[::-1], strict=False)):
            raise InputError(f"{what} must be shaped (..., {shape[0]}, {shape[1]}), but is {tuple(values.shape)}")
        if (bad := ~values.isfinite() | (values < least)).any():
            raise InputError(f"{what} has {values[bad][0].item():g} at {tuple(bad.nonzero()[0].tolist())}")
        return values.to(points).expand(*values.shape[:-2], *shape)

    def _batch_with(self, *others: Tensor | None) -> torch.Size:
        shapes = [self.batch_shape, *(other.shape[:-2] for other in others if other is not None)]
        try:
            return torch.broadcast_shapes(*shapes)
        except RuntimeError:
            listed = ", ".join(str(tuple(shape)) for shape in shapes)
            raise InputError(f"The batch shapes of the model and its arguments do not broadcast: {listed}") from None


def _read(models: Sequence[joint.Model], X: Tensor) -> Tensor:
    """Check a batch of points as ``predict`` does a tensor of rows, and bring it to the fit's dtype and device."""
    if not (isinstance(X, Tensor) and X.is_floating_point()):
        raise InputTypeError(f"X must be a floating-point tensor, not {getattr(X, 'dtype', type(X).__name__)}")
    if X.ndim < 2:
        raise InputError(f"X must be shaped (..., points, columns), but its shape is {tuple(X.shape)}")
    rows = models[0].data.layout.unflagged.read(X.flatten(0, -2), "X", "the model").to(models[0].space.device)
    for model in models:
        model.kernel.check(seen := with_flags(model.data.layout, rows.detach()))
        model.mean_function.check(seen)
    return rows.unflatten(0, X.shape[:-1]).clone()  # It is used later, when X may have changed.
