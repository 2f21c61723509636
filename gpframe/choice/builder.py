"""From a structure to its model, and to the finished fit."""

from collections.abc import Mapping
from dataclasses import replace

from gpframe.choice.candidates import Fitter, Logs, Structure, start_from
from gpframe.choice.kernels import with_own_priors
from gpframe.choice.observations import Observations
from gpframe.choice.request import Request
from gpframe.fitting import checks
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.model.joint import Model
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.base import Solver


class Builder:
    """Makes the models of one table.

    ``plain`` is the one that is fitted if nothing is chosen, with the priors that trial fits gave it.
    """

    def __init__(self, request: Request, plain: Model) -> None:
        self.request, self.plain, data = request, plain, plain.data
        self.exact = Fitter(lambda structure: self.build(structure, plain.trial_solver), request.tick)
        self.order = self.exact.climber(plain).order
        self.observations: Observations | None = None
        if isinstance(likelihood := request.likelihood, Flexible):
            space = plain.space
            pinned = [slot.hyper.unit for slot in space.slots if slot.name in {*space.fixed, *space.own_priors}]
            if likelihood.settings.transform == "auto" and {"variance", "noise"} & {*pinned}:
                # The user's variances are in y's own units.
                likelihood = likelihood.with_settings(transform="none")
            ends = data.stream.y_range if data.stream else (float(data.y.min()), float(data.y.max()))
            self.observations = Observations(likelihood, ends)

    def build(self, structure: Structure, solver: Solver) -> Model:
        """With the priors and the trained weights that trial fits gave the plain model."""
        model = self.request.build(structure.kernel, structure.data, solver=solver, likelihood=structure.likelihood)
        model = checks.like(model, self.plain)
        return with_own_priors(model, structure.noise_free) if self.request.chooses_kernel else model

    def finished(
        self,
        structure: Structure,
        logs: Logs | None,
        reasons: Mapping[str, str],
        seen_rows: int | None = None,
        request: Request | None = None,
    ) -> Fitted:
        """With the plain Gaussian likelihood, if no part of the flexible one is in use."""
        if isinstance(likelihood := structure.likelihood, Flexible) and likelihood.is_plain:
            plain = Gaussian(*(likelihood.noise_var for _ in likelihood.given))
            data = replace(structure.data, observed=None, log_jacobian=None)
            structure = replace(structure, likelihood=plain, data=data)
        model = self.build(structure, self.request.solver)
        if (
            logs
            and isinstance(likelihood, Flexible)
            and not likelihood.noise.is_normal
            and "noise_var" not in model.space.fixed
        ):
            # The rows' weights stand in for the mixture only near this value, and say little about it themselves.
            model = replace(model, space=model.space.holding({"noise_var": logs["noise_var"]}))
        found = (request or self.request).learnt(model, None if logs is None else start_from(model, logs), seen_rows)
        return replace(found, reasons=sentences(reasons))


def sentences(reasons: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(reason for reason in reasons.values() if reason)
