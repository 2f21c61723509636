"""Variational inference on Pyro's ELBO, with no learning rate.

The ELBO is averaged over one fixed set of draws, which makes it a smooth, deterministic function. So a
natural-gradient step can be checked and shortened, and convergence can be seen (Giordano, Ingram and
Broderick's deterministic ADVI).
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.poutine import Trace
from torch import Tensor

from gpframe.data.inputs import require_count
from gpframe.devices import on_host
from gpframe.errors import FactorizationError, unknown
from gpframe.fitting.climb import Tick
from gpframe.inference import laplace
from gpframe.inference.base import Inference, Mode, Result
from gpframe.inference.normals import Mixture, Normal, normal_draws
from gpframe.inference.target import Target

GUIDES = ("full_rank", "mean_field")
# A step is the last if it promises fewer nats than this for each parameter, which is about the particles' own error.
_TOLERANCE = 0.03
# Nothing checks the last step, so it is at most this share of a full natural-gradient step.
_LAST_RATE = 0.7
# A mean-field guide this much narrower than the Laplace fit earns a warning.
_TOO_NARROW = 0.5


@dataclass(frozen=True)
class SVI(Inference):
    """A normal guide over the log-hyperparameters, started from the Laplace fit.

    If the search meets several modes, the guide is a mixture with a normal for each.

    Args:
        guide: ``"full_rank"``, or ``"mean_field"`` for independent logs.
        draws: How many draws ``samples_`` holds.
        particles: The draws that the ELBO is averaged over. The default is about three a parameter.
        max_steps: The most evaluations of the ELBO.
    """

    name = "svi"
    guide: str = "full_rank"
    draws: int = 2000
    particles: int | None = None
    max_steps: int = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "guide", str(self.guide).lower().replace("-", "_"))
        if self.guide not in GUIDES:
            raise unknown("guide", self.guide, GUIDES)
        require_count(self.draws, "draws", 4)
        require_count(self.max_steps, "max_steps")
        if self.particles is not None:
            require_count(self.particles, "particles", 2)

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        target = Target(mode.model, tick, "SVI")
        start, _ = laplace.approximate(target, mode)
        parts = zip(target.parts(start), start.normals, strict=True)
        normals, elbos, settled = zip(*(self.optimize(part, normal, rng) for part, normal in parts), strict=True)
        mixture, elbo = Mixture.of(normals, elbos, laplace.LEAST_SHARE), float(np.logaddexp.reduce(elbos))
        full = self.guide == "full_rank"
        instead = "inference='nuts'" if full else "the full-rank guide"
        result = laplace.sample(target, mixture, self.draws, rng, all(settled), instead)
        concerns = result.concerns
        narrow = (normals[0].std() / start.normals[0].std()).min()
        if not full and not concerns and narrow < _TOO_NARROW:
            concerns = (
                f"The mean-field guide is only {narrow:.0%} as wide as the posterior, whose hyperparameters "
                f"are correlated. Try {instead}",
            )
        # Fresh draws give the fairer ELBO, unless the model fails at one of them.
        return replace(result, elbo=elbo if result.elbo == -math.inf else result.elbo, concerns=concerns)

    def optimize(self, target: Target, start: Normal, rng: np.random.Generator) -> tuple[Normal, float, bool]:
        """The guide, the last ELBO that was evaluated, and whether it has converged."""
        p, full = len(start.loc), self.guide == "full_rank"
        # With their first two moments made exact, the draws get a normal posterior exactly right.
        pairs = max(math.ceil((self.particles or max(3 * p, 24)) / 2), p)
        standard = normal_draws(2 * pairs, p, rng)
        left, _, right = np.linalg.svd(standard, full_matrices=False)
        standard = left @ right * math.sqrt(len(standard))

        normal = start if full else Normal(start.loc, np.diag((np.linalg.inv(start.root) ** 2).sum(0) ** -0.5))
        metric, rate = None if full else start.root, 1.0
        current = _feasible_start(target, normal, standard, metric)
        for _ in range(self.max_steps):
            if 0.5 * current.ascent * min(1, 4 * rate) < _TOLERANCE * p:
                return current.moved(min(rate, _LAST_RATE, 1 / current.size)), current.elbo, True
            rate = min(rate, 1 / current.size)
            trial = _Iterate.at(target, current.moved(rate), standard, metric)
            if trial.elbo > current.elbo:
                # The peak of the parabola through the last step suggests the next rate.
                shortfall = 1 - (trial.elbo - current.elbo) / (rate * current.ascent)
                current, rate = trial, min(rate / max(2 * shortfall, 0.4), 1.5)
            else:
                rate /= 3
        return current.normal, current.elbo, False


def _feasible_start(target: Target, normal: Normal, standard: np.ndarray, metric: np.ndarray | None) -> "_Iterate":
    """Where some draws cannot be evaluated, the guide narrows and moves towards those that can."""
    for _ in range(30):
        if math.isfinite((found := _Iterate.at(target, normal, standard, metric)).elbo):
            return found
        usable = [u for u in normal.unstandardize(standard) if math.isfinite(target.value(u))]
        normal = Normal(np.mean(usable or [normal.loc], 0), 0.6 * normal.root)
    raise FactorizationError("The model cannot be evaluated around its mode. Try firmer priors, or inference='map'")


@dataclass(frozen=True)
class _Iterate:
    """A guide, its ELBO, and the natural gradient: a shift of the centre and a log-stretch of the axes."""

    normal: Normal
    elbo: float
    shift: np.ndarray
    stretch: np.ndarray
    ascent: float
    size: float

    @classmethod
    def at(cls, target: Target, normal: Normal, standard: np.ndarray, metric: np.ndarray | None) -> "_Iterate":
        """``metric`` marks a mean-field guide, whose own shape is a poor one to move its centre in."""
        elbo, by_loc, by_root = _elbo(target, normal, standard)
        axes = normal.root if metric is None else metric
        whitened, stretch = axes.T @ by_loc, normal.root.T @ by_root
        stretch = (stretch + stretch.T) / 4 if metric is None else np.diag(stretch.diagonal() / 2)
        ascent = whitened @ whitened + 2 * (stretch**2).sum()
        size = max(np.abs(whitened).max(), 2 * np.linalg.norm(stretch, 2), 1e-12)
        return cls(normal, elbo, axes @ whitened, stretch, ascent, size)

    def moved(self, rate: float) -> Normal:
        logs, axes = np.linalg.eigh(self.stretch)
        return Normal(self.normal.loc + rate * self.shift, self.normal.root @ (axes * np.exp(rate * logs)) @ axes.T)


def _elbo(target: Target, normal: Normal, standard: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Pyro's ELBO on these standard normal draws, and its gradients in the guide's ``loc`` and ``root``."""
    found = [target.at(u) for u in normal.unstandardize(standard)]
    values, gradients = np.array([point.value for point in found]), np.array([point.gradient for point in found])
    if not np.isfinite(values).all():
        return -math.inf, np.zeros_like(normal.loc), np.zeros_like(normal.root)
    with on_host(), torch.enable_grad():
        loc, root = (torch.tensor(a, requires_grad=True) for a in (normal.loc, normal.root))
        epsilon = torch.from_numpy(standard)
        u = loc + epsilon @ root.mT
        # The model has been differentiated already. This tangent passes its values and gradients on to autograd.
        log_p = torch.from_numpy(values) + ((u - u.detach()) * torch.from_numpy(gradients)).sum(1)
        log_q = -0.5 * (epsilon.square().sum(1) + len(loc) * math.log(2 * math.pi)) - root.slogdet().logabsdet
        elbo = -_ELBOOfTraces().differentiable_loss(_trace(u, log_p), _trace(u, log_q)) / len(standard)
        by_loc, by_root = torch.autograd.grad(elbo, [loc, root])
    return elbo.item(), by_loc.numpy(), by_root.numpy()


class _ELBOOfTraces(Trace_ELBO):
    """Takes the model's and the guide's traces ready-made.

    Recording them would use Pyro's stack of effect handlers, which all the threads of a process share.
    """

    def _get_trace(self, model: Trace, guide: Trace, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        model.compute_log_prob()
        guide.compute_score_parts()
        return model, guide


def _trace(u: Tensor, log_density: Tensor) -> Trace:
    """One sample site, with a row of ``u`` for each particle."""
    trace, site = Trace(), dist.Delta(u, log_density, event_dim=1)
    trace.add_node("u", type="sample", fn=site, value=u, args=(), kwargs={}, scale=1.0, mask=None)
    return trace
