"""Predict from a Pyro model's posterior draws."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from gpframe import moments
from gpframe.data.inputs import require_count
from gpframe.errors import InputError, unknown
from gpframe.moments import Moments
from gpframe.scripting.conditional import Conditional
from gpframe.scripting.latent import PRIOR
from gpframe.scripting.marginal import Marginal


@torch.no_grad()
def predict_from_draws(
    model: Callable[..., Any],
    posterior: Mapping[str, Tensor] | Callable[..., Any],
    X: Any,
    *,
    site: str | None = None,
    num_samples: int = 100,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """The function's mean and standard deviation at X's rows, averaged over the posterior.

    The model is run at each draw, and its Gaussian process is conditioned on its site's value. The result
    is the function alone, without ``loc`` or noise.

    Args:
        posterior: Draws by site with the draws along the first axis, as from ``mcmc.get_samples()``, or a guide.
        site: The site of a :class:`Marginal` or of :func:`sample_latent`, if the model has more than one.
        num_samples: How many draws to take from a guide, and the most to use of those given.
        model_args: The arguments to call the model and the guide with. So are ``model_kwargs``.
    """
    require_count(num_samples, "num_samples")

    def run(function: Callable[..., Any]) -> poutine.Trace:
        with poutine.block():
            return poutine.trace(function).get_trace(*model_args, **(model_kwargs or {}))

    def predictions() -> Iterator[Moments]:
        for draw in (_latent(run(posterior)) for _ in range(num_samples)) if callable(posterior) else given:
            trace = run(poutine.condition(model, draw))
            if missing := list(_latent(trace)):
                raise InputError(f"The posterior has no draws of the sites {missing}")
            mean, std = _conditional(trace, site).predict(X)
            yield Moments(mean, std.square())

    given = [] if callable(posterior) else _spread_evenly(posterior, num_samples)
    mixed = moments.mix(predictions())
    return mixed.mean, mixed.std


def _spread_evenly(samples: Mapping[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    tensors = {name: torch.as_tensor(values) for name, values in samples.items()}
    counts = {len(values) if values.ndim else 0 for values in tensors.values()}
    if len(counts) != 1 or 0 in counts:
        shapes = {name: tuple(values.shape) for name, values in tensors.items()}
        raise InputError(f"Each site must have the same number of draws along its first axis; got the shapes {shapes}")
    used = min(total := counts.pop(), most)
    return [{name: values[i * total // used] for name, values in tensors.items()} for i in range(used)]


def _latent(trace: poutine.Trace) -> dict[str, Tensor]:
    return {name: node["value"] for name, node in poutine.util.prune_subsample_sites(trace).iter_stochastic_nodes()}


def _conditional(trace: poutine.Trace, site: str | None) -> Conditional:
    nodes = {name: trace.nodes[name] for name in trace.observation_nodes}
    priors = {name: node["infer"].get(PRIOR, node["fn"]) for name, node in nodes.items()}
    if not (found := [name for name, prior in priors.items() if isinstance(prior, Marginal)]):
        raise InputError("The model neither observes a gp.Marginal nor calls gp.sample_latent")
    if site is None and len(found) > 1:
        raise InputError(f"The model has several Gaussian processes. Name one of {found} as site")
    if (site := site or found[0]) not in found:
        raise unknown("site", site, found)
    return priors[site].condition(nodes[site]["value"])
