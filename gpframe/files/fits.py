"""One fit as facts for a model file's header and as tensors, and back."""

import functools
import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpframe import devices
from gpframe.data.dataset import PER_ROW, Data
from gpframe.data.layout import Layout
from gpframe.data.streams import Stream
from gpframe.errors import InputError
from gpframe.inference.base import Result
from gpframe.kernels.sequences import roughly
from gpframe.likelihoods.flexible import Flexible
from gpframe.means import MeanBasis
from gpframe.model.joint import Model
from gpframe.model.latent.classes import shared_posteriors
from gpframe.parameters.component import Component
from gpframe.parameters.naming import joint_slots
from gpframe.parameters.priors import read_priors
from gpframe.parameters.space import Space
from gpframe.posterior.ensemble import Ensemble, Member
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Targets
from gpframe.solvers.exact import ExactPosterior


def facts_of(fit: Fitted) -> dict[str, Any]:
    model, space, result, mean = fit.model, fit.model.space, fit.result, fit.model.mean
    return {
        "kernel": model.kernel,
        "kernel_scales": model.kernel.real_scales(),
        "mean_function": model.mean_function,
        "mean_function_scales": model.mean_function.real_scales(),
        "likelihood": model.likelihood,
        "likelihood_scales": model.likelihood.real_scales(),
        "noise": model.likelihood.noise if isinstance(model.likelihood, Flexible) else None,
        "reasons": fit.reasons,
        "solver": model.solver,
        "method": fit.method,
        "columns": model.data.layout.columns,
        "streamed_rows": model.data.stream and model.data.stream.total,
        "mean": {"intercept": mean.intercept, "variance": mean.variance, "flat": mean.flat},
        "priors": {"log_" * (not prior.natural) + name: prior.base for name, prior in space.own_priors.items()},
        "widths": space.widths,
        "fixed": sorted(space.fixed),
        "chosen": sorted(model.chosen),
        "dtype": model.dtype,
        "seed": model.seed,
        "rounding_margin": model.rounding_margin,
        "result": {"converged": result.converged, "elbo": result.elbo, "concerns": result.concerns},
    }


def _probes(model: Model, stored: Container[str] = ()) -> dict[str, tuple[Component, Tensor]]:
    """A few values of each formula, which show if a plugin has changed since the file was written."""
    X, mean, likelihood = model.data.X, model.mean_function, model.likelihood
    kernel = model.problem.bound_kernel()
    kernel = roughly(kernel) if model.solver.for_trials(model.problem) else kernel  # Its formula may be out of reach.
    found: dict[str, tuple[Component, Tensor]] = {"probe": (model.kernel, kernel.matrix(X[:4], X[-4:]))}
    if _has_plugin(mean):
        found["mean_probe"] = mean, model.mean.function.evaluate(X[:: math.ceil(len(X) / 8)])
    if _has_plugin(likelihood) or "likelihood_probe" in stored:  # A built-in may since have taken a plugin's name.
        bound, y = likelihood.bind(X.new_tensor(likelihood.get_params())), likelihood.outputs(model.data.y[:4])[0]
        found["likelihood_probe"] = likelihood, bound.log_prob(y, X.new_tensor([[-0.5], [1.0]])).nan_to_num(0, 0, 0)
    return found


def _has_plugin(component: Component) -> bool:
    return any(not type(node).__module__.startswith("gpframe.") for node in component.walk())


def tensors_of(fit: Fitted) -> dict[str, Tensor]:
    model, members = fit.model, fit.ensemble.members
    found: dict[str, Any] = {
        "anchor": model.anchor,
        "mean_anchor": model.mean.function.bound_params(),
        **{name: values for name, (_, values) in _probes(model).items()},
        **model.data.layout.stored(),
        "members": np.array([m.x for m in members]),
    }
    for prefix, owner, names in [
        ("data", model.data, (*PER_ROW, "kept_as")),
        ("mean", model.mean, ("centre", "level", "directions", "coefficients")),
        ("space", model.space, ("given", "typical")),
        ("result", fit.result, ("x", "draws", "diverging", "modes", "energy")),
    ]:
        found |= {f"{prefix}/{name}": getattr(owner, name) for name in names}
    found |= {f"plan/{name}": tensor for name, tensor in model.plan.state().items()}
    for index, member in enumerate(members):
        if not model.likelihood.conjugate:
            found[f"pseudo/{index}"] = torch.stack([torch.stack([t.y, t.known]) for t in member.targets])
        for output, posterior in enumerate(member.posteriors):
            if model.data.stream or len(members) == 1 or isinstance(posterior, ExactPosterior):
                found |= {f"posterior/{index}/{output}/{name}": tensor for name, tensor in posterior.state().items()}
    return {
        name: value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        for name, value in found.items()
        if value is not None
    }


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def restore(header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device) -> Fitted:
    group = functools.partial(under, tensors=tensors)

    def arrays(prefix: str) -> dict[str, Any]:
        return {name: tensor.cpu().numpy() for name, tensor in group(prefix).items()}

    layout = Layout(header["columns"]).restored(tensors)
    stream = header["streamed_rows"] and Stream((), header["streamed_rows"], device)
    kernel, function, likelihood = components = [
        header[name].resolved(layout).standardized(header.get(f"{name}_scales", {}))
        for name in ("kernel", "mean_function", "likelihood")
    ]
    if header["noise"] is not None:
        likelihood.noise = header["noise"]
    slots = joint_slots(components)
    # Format 1 has no mean with hyperparameters, and its only columns are those of X.
    bound = function.bind(tensors.get("mean_anchor", tensors["anchor"][:0]))
    mean = MeanBasis(bound, **{"level": tensors["mean/centre"], **header["mean"], **group("mean/")})
    priors = read_priors({name: p for name, p in header["priors"].items() if not isinstance(p, str)}, slots, device)
    model = Model(
        kernel,
        function,
        likelihood,
        mean,
        Data(**group("data/"), layout=layout, stream=stream),
        Space(
            slots,
            **arrays("space/"),
            widths=header["widths"],
            priors=priors,
            fixed=frozenset(header["fixed"]),
            device=device,
        ),
        header["solver"],
        tensors["anchor"].cpu().numpy(),
        frozenset(header["chosen"]),
        devices.as_dtype(header["dtype"]),
        header["seed"],
        group("plan/") or None,
        header["rounding_margin"],
    )
    for name, (component, now) in _probes(model, tensors).items():
        before = tensors.get(name, now)
        if now.shape != before.shape or (now.numel() and not (now - before).abs().max() <= 1e-6 * before.abs().max()):
            raise InputError(
                f"{component.name()} no longer gives the values that it did. Install the plugin version that saved it"
            )
    members, first_has_state = list[Member](), bool(group("posterior/0/"))
    for index, x in enumerate(tensors["members"].cpu().numpy()):
        pseudo = tensors.get(f"pseudo/{index}")
        targets = [model.targets(x)] if pseudo is None else [Targets(y, known) for y, known in pseudo]
        plan, states = model.with_mean_at(x).plan, group(f"posterior/{index}/")
        # If the first member has a state and this one has none, the saved model did not keep its posteriors either.
        kept = not members or (members[-1].posteriors and (states or not first_has_state))
        logs, wanted = model.kernel_logs(x), targets if kept else []
        posteriors = shared_posteriors(plan, logs, wanted) or [
            plan.restore(logs, one, under(f"{output}/", states)) for output, one in enumerate(wanted)
        ]
        members.append(Ensemble.member(model, index, x, targets, posteriors))
    model.plan.clear_cache()
    result = Result(**header["result"], **arrays("result/"))
    return Fitted(header["method"], result, Ensemble(model, members), header["reasons"])
