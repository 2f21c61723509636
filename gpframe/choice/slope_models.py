"""From the user's kernel, mean and likelihood to a model of values and slopes."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from gpframe.choice import transforms
from gpframe.choice.candidates import Fitter, Structure
from gpframe.choice.forms import Form
from gpframe.choice.kernels import with_own_priors
from gpframe.choice.request import Request
from gpframe.choice.slope_starts import Screening
from gpframe.data.runs import Runs
from gpframe.errors import InputError
from gpframe.fitting.networks import network_weights, with_trained_networks
from gpframe.kernels.base import Kernel
from gpframe.kernels.derivatives import WithDerivatives
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.likelihoods.transforms import Transform
from gpframe.means import Mean, MeanWithDerivatives
from gpframe.model.defaults import TYPICAL_NOISE
from gpframe.model.joint import Model
from gpframe.solvers.base import Solver
from gpframe.solvers.exact import Exact

# The prior width of each column's log noise. They also share a shift, which is as wide as the prior on y's.
_SLOPE_NOISE_WIDTH = 2.0
# The log of a negative y is a Yeo-Johnson transform, whose straight part is this share of the y nearest to zero.
_STRAIGHT = 1e-3


@dataclass(frozen=True)
class SlopeBuilder:
    """Makes the models of one set of runs. ``mean`` is the function's own, as the structures' kernels are."""

    request: Request
    mean: Mean
    runs: Runs

    def transforms(self) -> list[Transform | None]:
        """Those to choose among. The first stands unless another is clearly better."""
        given, y = self.request.likelihood, self.runs.y
        if type(given) is Gaussian:
            return [None]
        if not isinstance(given, Flexible) or True in (given.settings.varying_noise, given.settings.heavy_tails):
            raise InputError(f"Slopes need normal noise of a constant size, so dy cannot be used with {given!r:.80}")
        name, possible = given.settings.transform, not (y.isnan().any() or self.runs.y_var.any())
        if name == "none" or (name == "auto" and not (possible and self.request.method)):
            return [None]
        if not possible:
            raise InputError("A transform of y changes its slopes, so it needs y in every row, and takes no y_var")
        ends = float(y.min()), float(y.max())
        if name != "auto":
            return [given.transform or transforms.named(name, y, ends, None)]
        if ends[1] < 0 and len(y.unique()) >= transforms.FEWEST_VALUES:
            mirrored = (Transform(family="yeo_johnson", power=p, unit=_STRAIGHT * ends[1], high=0.0) for p in (0, 0.5))
            return [None, *(transforms.reaching(transform, ends) for transform in mirrored)]
        found = transforms.candidates(y, ends, "auto", None)
        return [None, *(one for one in found if one.family == "power" and one.power in (0, 0.5))]

    def structure(self, kernel: Kernel, transform: Transform | None, rows: Runs) -> Structure:
        given = self.request.likelihood
        values = {name: getattr(given, name) for name in given.given}
        likelihood = SlopeNoise(transform or "none", steps=SlopeNoise.steps_for(self.runs, transform), **values)
        return Structure(kernel, likelihood, likelihood.rows(rows), self.request.chooses_kernel, Form(math.inf))

    def build(self, structure: Structure, solver: Solver) -> Model:
        data, steps = structure.data, structure.likelihood.settings.steps
        constant = self.mean.intercept and all(
            node.settings.intercept for root in (structure.kernel, self.mean) for node in root.walk()
        )
        mean = MeanWithDerivatives(self.mean, steps=steps, origin=self.runs.X[0].tolist() if constant else None)
        kernel = structure.kernel
        if constant:  # As in any fit, the constant makes up for a linear term's origin.
            kernel = kernel.resolved(self.runs.layout)
            kernel.recentre(kernel.select(self.runs.X.mean(0, keepdim=True)))
        model = self.request.build(
            WithDerivatives(kernel, steps=steps), data, solver=solver, likelihood=structure.likelihood, mean=mean
        )
        model = with_own_priors(model, True) if structure.noise_free else model
        model = _with_noise_priors(model)
        return with_trained_networks(model) if network_weights(model) else model

    @functools.cached_property
    def fitter(self) -> Fitter:
        return Screening(functools.partial(self.build, solver=Exact()), self.request.tick)


def _with_noise_priors(model: Model) -> Model:
    """Expect slopes to have the usual share of noise. Held fixed without a value, they are as noisy as y is."""
    space, per_step = model.space, -2 * np.log(model.likelihood.settings.steps)
    (slopes, values), known = space.slots[-2:], model.data.y_var[model.data.y_var > 0]
    given, typical, from_data = space.given.copy(), space.typical.copy(), space.from_data.copy()
    if slopes.name not in model.chosen:
        given[slopes.span] = given[-1] + per_step
    usual = math.log(TYPICAL_NOISE * model.signal_variance) + per_step
    from_data[slopes.span] = given[slopes.span] if slopes.name in space.fixed else usual
    if slopes.name not in space.own_priors:
        typical[slopes.span] = from_data[slopes.span]
    if len(known) and values.name not in {*space.fixed, *space.own_priors}:  # Known noise leaves y little of its own.
        typical[-1] = from_data[-1] = min(typical[-1], math.log(TYPICAL_NOISE * float(known.median())))
    widths = {**space.widths, slopes.name: (_SLOPE_NOISE_WIDTH, space.widths[values.name][0])}
    return replace(model, space=space.changed(given=given, typical=typical, from_data=from_data, widths=widths))
