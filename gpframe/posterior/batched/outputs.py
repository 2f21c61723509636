"""Sort a model's outputs into independent groups, each with the process of the fit that really lies behind it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.slopes import indexed
from gpframe.kernels.coupled import stacked, terms_of
from gpframe.posterior.batched.groups import Group, Output
from gpframe.posterior.batched.process import process_of
from gpframe.posterior.batched.response import Response
from gpframe.posterior.coupled import OutputEnsemble
from gpframe.posterior.ensemble import Ensemble
from gpframe.posterior.outputs import Outputs
from gpframe.posterior.values import Values

#: The number of a group, and that of one of its outputs.
Position = tuple[int, int]


def views_of(fit: Outputs) -> list[list[Ensemble]]:
    """For each output, the ensemble that predicts it, and then any that it only informs about other outputs."""
    found = [[fit.view(output).ensemble] for output in range(len(fit))]
    for group in fit.groups:
        for place, output in enumerate(group.outputs):
            if output in fit.separate:
                found[output].append(group.view(place).ensemble)
    return found


def grouped(views: Sequence[Sequence[Ensemble]]) -> tuple[list[Group], list[list[Position]]]:
    """The groups behind each output's ensembles, and where each of those lies among them."""
    groups, numbers = list[Group](), dict[int, int]()

    def placed(view: Ensemble) -> Position:
        ensemble, output = _behind(view)
        if (number := numbers.setdefault(id(ensemble), len(groups))) == len(groups):
            groups.append(Group(process_of(ensemble), [], _shared_noise(ensemble)))
        groups[number] = replace(groups[number], outputs=[*groups[number].outputs, output])
        return number, len(groups[number].outputs) - 1

    return groups, [[placed(view) for view in own] for own in views]


def _behind(view: Ensemble) -> tuple[Ensemble, Output]:
    if isinstance(view, OutputEnsemble):
        place = view.alone.place
        return view.joint, Output(Response(view, view.alone.scale), functools.partial(stacked, output=place), place)
    if isinstance(view, Values):
        return view.whole, Output(Response(view), lambda X: indexed(X, 0))
    return view, Output(Response(view), functools.partial(with_flags, view.model.data.layout))


def with_flags(layout: Layout, X: Tensor) -> Tensor:
    return layout.with_flags(X.flatten(0, -2)).unflatten(0, X.shape[:-1]) if layout.flags else X


def _shared_noise(ensemble: Ensemble) -> Tensor | None:
    model = ensemble.model
    if not any(term.is_noise for term in terms_of(model.kernel)):
        return None
    kernels = [model.kernel.bind(model.kernel_logs(member.x)) for member in ensemble.members]
    return torch.stack([terms_of(kernel)[-1].coupling.between().fill_diagonal_(0) for kernel in kernels])
