"""The estimator's own model, as a plain Pyro model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from gpframe import devices
from gpframe.data.dataset import Data
from gpframe.fitting import checks
from gpframe.kernels.base import Kernel
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.parameters.priors import Prior
from gpframe.parameters.space import Space
from gpframe.plugins.expressions import as_kernel, resolve
from gpframe.scripting.marginal import Marginal
from gpframe.scripting.sites import SampledKernel, sample_params
from gpframe.solvers.base import Solver


def pyro_model(
    kernel: Kernel | str,
    X: Any,
    y: Any,
    priors: Mapping[str, Distribution] | None = None,
    mean: str = "constant",
    *,
    solver: str | Solver = "exact",
    anchor: Kernel | None = None,
    y_var: Any = None,
    fixed: Iterable[str] = (),
    noise_var: float | None = None,
    device: str | torch.device = "cpu",
) -> Callable[..., Tensor]:
    """The model that :class:`GPRegressor` fits, as a plain Pyro model that is called with no arguments.

    Its hyperparameters' sites are named as in :func:`sample_kernel`, and its observed site is ``"y"``. If it is called
    with new rows, it also draws the function's values there at the site ``"f_new"``, and observations at ``"y_new"``.
    ``solver`` and ``anchor`` are as for :class:`Marginal`, and the other arguments as for the estimator.
    """
    data, solver = Data.read(X, y, y_var, devices.as_device(device)), resolve("solver", solver)
    options: dict[str, Any] = {"mean": mean, "priors": priors, "fixed": fixed, "noise_var": noise_var}
    built = checks.checked(lambda rows: Model.build(as_kernel(kernel), rows, solver, **options), data)
    space, data = built.space, built.data
    chosen = {slot.name: _prior(space, slot) for slot in space.free_slots}
    given = data.y.new_tensor(space.given)

    def model(X_new: Any = None) -> Tensor:
        params = sample_params(space.slots, chosen, given, None)
        sampled, noise = SampledKernel(built.kernel, params[..., :-1]), params[..., -1].exp()
        marginal = Marginal(sampled, data.X, noise, y_var=data.y_var, mean=built.mean, solver=solver, anchor=anchor)
        y = pyro.sample("y", marginal, obs=data.y)
        if X_new is not None:
            f = pyro.sample("f_new", marginal.condition(y).distribution(X_new))
            std = (noise[..., None] + data.usual_y_var).sqrt()
            pyro.sample("y_new", dist.Normal(f, std, validate_args=False).to_event(1))
        return y

    return model


def _prior(space: Space, slot: Slot) -> Prior:
    """A slot's prior, with any shift that its entries share, as many length scales on few rows do."""
    own, shared = space.widths[slot.name]
    if slot.name in space.own_priors or not shared:
        return space.prior(slot)
    centre = torch.tensor(space.typical[slot.span], device=space.device)
    covariance = own**2 * torch.diag(torch.ones_like(centre)) + shared**2
    return Prior(dist.MultivariateNormal(centre, covariance), False, slot)
