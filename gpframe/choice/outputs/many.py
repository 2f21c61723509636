"""Many outputs that share all their rows. They are fitted together first, at little more than the cost of one.

Only an output that this serves badly gets a fit of its own.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpframe.choice.kernels import CLEAR
from gpframe.choice.outputs import links
from gpframe.choice.outputs.coupling import Coupling, Start
from gpframe.choice.outputs.joint import JointFit, Trial, left_out_scores, observed_view, promised
from gpframe.choice.outputs.links import first_rows
from gpframe.choice.request import Request
from gpframe.data.outputs import Table
from gpframe.errors import FactorizationError
from gpframe.fitting.climb import Climber
from gpframe.likelihoods.flexible import Flexible
from gpframe.model import scales
from gpframe.posterior import loo
from gpframe.posterior.coupled import Group
from gpframe.posterior.fitted import Fitted
from gpframe.solvers.auto import EXACT_ROWS, Auto
from gpframe.solvers.base import ROUNDING_MARGIN, Need
from gpframe.solvers.exact import Exact

#: With fewer outputs than this, a separate fit of each costs little and says more.
MANY = 5
# The outputs are smoothed on this many rows, to guess their correlations and their noise.
_ROWS = 300
# Outputs differ in their hyperparameters if chance would gain as much less often than this.
_CHANCE = 0.01
# Residuals call for a separate fit if a z score is this large. Chance gives it in one output of 10,000.
_SIGNIFICANT = 3.7
# That is looked for in this many rows.
_CHECKED_ROWS = 1500


def candidates(request: Request, table: Table) -> list[int]:
    """The outputs to try together, with the most typical first. There are none if this way does not apply."""
    plain = request.likelihood.conjugate and not (table.y_var.any() or table.X.isnan().any())
    named = isinstance(request.likelihood, Flexible) and request.likelihood.settings != Flexible().settings
    exact = isinstance(request.solver, Exact) or (isinstance(request.solver, Auto) and len(table.X) <= EXACT_ROWS)
    rows = table.measured.any(1)
    if not (plain and exact and not named and table.measured[rows].all() and rows.sum() > 2):
        return []
    if len(outputs := (table.Y[rows].std(0) > 0).nonzero()[:, 0].tolist()) < MANY:
        return []
    closeness = table.Y[rows][:, outputs].mT.corrcoef().square().sum(0)
    return [outputs[index] for index in closeness.argsort(descending=True, stable=True).tolist()]


def on_sample(
    request: Request, table: Table, lead: Fitted, outputs: Sequence[int], ranks: Tensor, related: bool
) -> tuple[JointFit, Trial]:
    """The lead's fit smooths every output, which shows how they go together."""
    places, x = first_rows(rows := table.rows_of(outputs[0]), ranks, _ROWS), lead.result.x
    found = links.evaluated(lead.model.on(places, Exact()), x)
    Y = table.Y[rows[places]][:, list(outputs)]
    Y = (Y - Y.mean(0)) / Y.std(0).clamp_min(1e-300)
    identity = torch.eye(len(Y), dtype=Y.dtype, device=Y.device)
    remover = found.noise[:, None] * links.precision_of(found)
    residuals = remover @ Y
    noise = residuals.square().sum(0) / remover.square().sum()
    # Some noise passes the smoother, and would look like a part of each output's own.
    covariance = (Y - residuals).mT.cov()
    variances = (covariance.diagonal() - noise * (identity - remover).square().sum() / len(Y)).maximum(
        covariance.diagonal() / 2
    )
    correlation = (covariance / torch.outer(*[variances.sqrt()] * 2)).nan_to_num(0).fill_diagonal_(1).numpy(force=True)
    shares = np.maximum(noise.numpy(force=True), np.finfo(float).eps ** 2)
    start = Start.of(outputs, correlation, shares, shares**0) if related else Start.independent(outputs, shares)
    fits = [lead, *[None] * (len(outputs) - 1)]
    joint = JointFit(Coupling.of(request, table, fits, start, [None] * len(outputs)), ranks)
    return joint, joint.completed(joint.on_sample())


def unlinked(group: Group) -> list[int]:
    """The outputs that no other explains. Loadings for those would only fit chance, and so add error."""
    views = map(group.view, range(len(group.outputs)))
    tests = [links.Replacing(links.evaluated(view.model, view.result.x)) for view in views]
    smooth, found = torch.stack([test.smooth for test in tests], 1), []
    for place, (output, test) in enumerate(zip(group.outputs, tests, strict=True)):
        others = torch.cat([smooth[:, :place], smooth[:, place + 1 :]], 1)
        # Any one of the others may explain it, or all of them together.
        singly = test.gains(others.mT[..., None]).max() - math.log(len(tests))
        if max(singly, test.gains(others[None])[0]) < links.LINKED:
            found.append(output)
    return found


def better_apart(request: Request, group: Group) -> list[int]:
    """The outputs that would do better with hyperparameters of their own.

    One output's left-out rows can show only a large loss. So those that clearly gain nothing from the others are also
    tested together: if the shared values suited them, their own would gain half a nat for each hyperparameter.
    """
    found, unhelped = [], {}
    for place, output in enumerate(group.outputs):
        view = group.view(place)
        together = left_out_scores(observed_view(group, place) if group.shares_noise else view)
        model, x = view.model, view.result.x
        optimism = len(x)  # Akaike's allowance for fitting the hyperparameters to the rows that are then left out.
        try:
            point = model.at(x, Need.CURVATURE)
            gains = loo.at_one_setting(model, x, point.posteriors()).log_density.numpy(force=True) - together
            # Left-out rows gain about as much from other hyperparameters as the likelihood does.
            if gains.sum() + promised(point.slope()) - optimism < -CLEAR:
                continue
            best = Climber(model, np.random.default_rng(request.seed), request.tick).climb(model, x)
            posteriors = (best.point or model.at(best.x)).posteriors()
        except FactorizationError:
            continue
        gains = loo.at_one_setting(model, best.x, posteriors).log_density.numpy(force=True) - together
        if gains.sum() - optimism > max(CLEAR, 2 * math.sqrt(len(gains)) * gains.std()):
            found.append(output)
        if gains.sum() - optimism > -CLEAR:
            unhelped[output] = best.value - point.value
    freedom = len(unhelped) * len(x)
    return list(unhelped) if unhelped and special.chdtrc(freedom, 2 * sum(unhelped.values())) < _CHANCE else found


def suspects(request: Request, group: Group, ranks: Tensor) -> list[int]:
    """The outputs whose residuals show what a separate fit could mend.

    Neighbours that err alike show finer detail. Skew or long tails call for a transform, or for other noise.
    """
    data, grid = group.fit.model.data, group.grid
    grid = grid[first_rows(data.X[grid[:, 0], -2].long() - 1, ranks, _CHECKED_ROWS)]
    member = group.fit.ensemble.members[0]
    held = group.left_out(member, 0)
    assert held is not None
    z = ((data.y - held.mean) / (held.variance.relu() + member.targets[0].noise).sqrt())[grid]
    z, n = (z - z.mean(0)) / z.std(0), len(grid)
    X = data.X[grid[:, 0], :-2]
    X = X / X.new_tensor(scales.spreads(X)).clamp_min(1e-300)
    nearest = torch.cdist(X, X).fill_diagonal_(math.inf).argmin(1)
    # Many pairs are each other's nearest, and so count twice.
    scores = [(z * z[nearest]).sum(0) / math.sqrt(2 * n)]
    if isinstance(request.likelihood, Flexible) and group.fit.model.rounding_margin == ROUNDING_MARGIN:
        scores += [z.pow(3).mean(0).abs() / math.sqrt(6 / n), (z.pow(4).mean(0) - 3) / math.sqrt(24 / n)]
    flagged = (torch.stack(scores) > _SIGNIFICANT).any(0).tolist()
    return [output for output, suspect in zip(group.outputs, flagged, strict=True) if suspect]
