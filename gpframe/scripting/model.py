"""The estimator's own model, as a plain Pyro model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpframe import devices
from gpframe.data.dataset import Data
from gpframe.errors import InputError
from gpframe.fitting import checks
from gpframe.kernels.base import Kernel
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.means import Mean
from gpframe.model import exposure as exposures
from gpframe.model.joint import Model
from gpframe.parameters.naming import Slot
from gpframe.parameters.priors import Prior
from gpframe.parameters.space import Space
from gpframe.parameters.tensors import batch_shape
from gpframe.plugins.expressions import as_kernel, resolve
from gpframe.scripting.latent import latent_prior, sample_non_centred
from gpframe.scripting.marginal import Marginal
from gpframe.scripting.means import SampledMean
from gpframe.scripting.process import each_member
from gpframe.scripting.sites import SampledKernel, sample_params
from gpframe.solvers.base import Solver


def pyro_model(
    kernel: Kernel | str,
    X: Any,
    y: Any,
    priors: Mapping[str, Distribution] | None = None,
    mean: str | Mean = "constant",
    *,
    likelihood: str | Likelihood = "gaussian",
    solver: str | Solver = "exact",
    anchor: Kernel | None = None,
    y_var: Any = None,
    exposure: Any = None,
    fixed: Iterable[str] = (),
    noise_var: float | None = None,
    device: str | torch.device = "cpu",
) -> Callable[..., Tensor]:
    """The model that :class:`GPRegressor` fits, as a plain Pyro model that is called with no arguments.

    Its hyperparameters' sites are named as in :func:`sample_kernel`, and its observed site is ``"y"``. A likelihood
    other than the Gaussian adds the sites of ``sample_latent("f", ...)``, and needs the exact solver. If the model is
    called with new rows, it also draws the function's values there at ``"f_new"``, and observations at ``"y_new"``.
    Their exposure may follow as a second argument, and is otherwise 1.

    ``solver`` and ``anchor`` are as for :class:`Marginal`, and the other arguments as for the estimator.
    """
    if likelihood == "auto" or isinstance(resolve("likelihood", likelihood), Flexible):
        raise InputError(
            "A transform of y and the noise's shape are chosen by GPRegressor, and have no sites in a Pyro model. "
            "Transform y yourself, or use likelihood='student_t' for heavy tails"
        )
    data = Data.read(as_kernel(kernel).read_sequences(X), y, y_var, devices.as_device(device))
    solver, likelihood = resolve("solver", solver), resolve("likelihood", likelihood)
    data = exposures.attached(data, exposure, likelihood)
    if not (likelihood.conjugate or solver.quality == "exact" or solver == "auto"):
        raise InputError(
            f"In a Pyro model, the {likelihood.name()} likelihood's latent values are sampled by the full covariance "
            f"matrix, so the {solver} solver cannot be used. Use solver='exact', or fit with GPRegressor"
        )
    options: dict[str, Any] = {"mean": mean, "priors": priors, "fixed": fixed, "noise_var": noise_var}
    built = checks.checked(
        lambda rows: Model.build(as_kernel(kernel), rows, solver, likelihood=likelihood, **options), data
    ).model
    space, data = built.space, built.data
    chosen = {slot.name: _prior(space, slot) for slot in space.free_slots}
    given = data.y.new_tensor(space.given)

    def model(X_new: Any = None, exposure_new: Any = None) -> Tensor:
        params = sample_params(space.slots, chosen, given, None)
        sampled, own = (
            SampledKernel(built.kernel, params[..., : built.mean_span.start]),
            params[..., built.likelihood_span],
        )
        trend = SampledMean(built.mean, params[..., built.mean_span], built.guess)
        if likelihood.conjugate:
            noise = own[..., -1].exp()
            prior = Marginal(sampled, data.X, noise, y_var=data.y_var, mean=trend, solver=solver, anchor=anchor)
            y = known = pyro.sample("y", prior, obs=data.y)
        else:
            known = sample_non_centred("f", prior := latent_prior(sampled, data.X, trend))
            y = pyro.sample("y", _Observations(built.likelihood, own, data.exposed(known)), obs=data.y)
        if X_new is not None:
            f = pyro.sample("f_new", prior.condition(known).distribution(X_new))
            if likelihood.conjugate:
                own = (own.exp() + data.usual_y_var).log()
            if (offset := exposures.read(exposure_new, f.shape[-1], likelihood, f.device)) is not None:
                f = f + offset
            pyro.sample("y_new", _Observations(built.likelihood, own, f))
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


class _Observations(dist.TorchDistribution):
    """A likelihood's distribution of a vector y, for a batch of hyperparameters and of latent values."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.dependent

    def __init__(self, likelihood: Likelihood, params: Tensor, f: Tensor) -> None:
        self.likelihood, self.params, self.f = likelihood, params, f
        super().__init__(torch.Size(batch_shape(params, f)), f.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        def density(params: Tensor, y: Tensor, f: Tensor) -> Tensor:
            return self.likelihood.bind(params).log_prob(y, f).sum()

        return each_member(density, self.params, value, self.f)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        f = self.f.expand(self.shape(torch.Size(sample_shape)))
        return each_member(lambda params, f: self.likelihood.bind(params).at(f).sample(), self.params, f)
