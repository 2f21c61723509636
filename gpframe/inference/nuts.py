"""Pyro's No-U-Turn sampler, in coordinates where the posterior is nearly a standard normal.

The variational fit gives the first coordinates, and the chains pool their warm-up draws to improve them.

A trajectory takes a dozen gradients at O(n³) each. So most run on a surrogate that the warm-up fits,
and the true density then accepts or rejects where they end (Liu's surrogate transitions). The chains'
law is the exact posterior whatever the surrogate: a poor one only gets rejected, and is then dropped.
"""

import math
from dataclasses import dataclass

import numpy as np
import pyro.infer
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from gpframe.inference import chains, laplace
from gpframe.inference.base import Inference, Mode, Result, Tick
from gpframe.inference.laplace import Normal
from gpframe.inference.surrogate import Surrogate
from gpframe.inference.svi import SVI
from gpframe.inference.target import Density, Known, Target, private_pyro
from gpframe.inputs import require_count, require_share
from gpframe.solvers.base import Need

# The shares of the warm-up at which the coordinates and the surrogate are fitted again.
_WINDOWS = (0, 0.15, 0.35, 0.6, 0.85, 1)
# Before each fit, this many points a parameter are drawn from this much wider a normal.
_SCOUTS, _SCOUTING = 15, 1.2
# Some trajectories follow the true gradient, with a shorter step. They go where the surrogate will not,
# and they show divergences. The less often the surrogate is accepted, the greater their share.
_AGREEMENTS, _EXACT_SHARES, _CAUTION = (0.3, 0.45, 0.7, 0.9), (1.0, 0.2, 0.06, 0.02), 0.7
_WORST_R_HAT, _FEWEST_EFFECTIVE, _MOST_DIVERGENT = 1.05, 100, 0.01


@dataclass(frozen=True)
class NUTS(Inference):
    """Markov chains over the log-hyperparameters.

    Args:
        draws: Draws kept from each chain.
        warmup: Draws that each chain spends on tuning first.
        chains: How many chains.
        target_accept: The acceptance rate that the step size is tuned to. Raise it against divergences.
        max_tree_depth: A trajectory has at most 2 to this power steps.
        surrogate: Let most trajectories follow a fitted stand-in for the density, and correct for it.
    """

    name = "nuts"
    draws: int = 500
    warmup: int = 100
    chains: int = 4
    target_accept: float = 0.8
    max_tree_depth: int = 8
    surrogate: bool = True

    def __post_init__(self) -> None:
        for name, least in {"draws": 4, "warmup": 0, "chains": 1, "max_tree_depth": 1}.items():
            require_count(getattr(self, name), name, least)
        require_share(self.target_accept, "target_accept")

    def run(self, mode: Mode, rng: np.random.Generator, tick: Tick) -> Result:
        target = Target(mode.model, tick, "NUTS warm-up")
        normal = SVI(max_steps=2).optimize(target, laplace.approximate(target, mode)[0], rng)[0].normal
        states = [_feasible(target, normal, rng) for _ in range(self.chains)]
        sampler = self._warm_up(target, normal, states, rng)

        draws = np.empty((self.chains, self.draws, len(normal.loc)))
        diverging = np.empty(draws.shape[:2], bool)
        for chain, state in enumerate(states):
            target.stage = f"NUTS chain {chain + 1} of {self.chains}"
            for index in range(self.draws):
                move = sampler.move(state, exact=rng.random() < sampler.exact_share)
                state, draws[chain, index], diverging[chain, index] = move.state, move.state.u, move.diverged
        draws = target.constrain(draws)
        return Result(np.median(draws, axis=(0, 1)), True, draws, diverging, concerns=_concerns(draws, diverging))

    def _warm_up(self, target: Target, normal: Normal, states: list[Density], rng: np.random.Generator) -> "_Sampler":
        """Move the chains in turn, in place, and return a sampler that is tuned to what they saw."""
        p = len(normal.loc)
        step, assisted = 1.2 * p**-0.25, self.surrogate  # The step is about right for a standard normal.
        visited: list[np.ndarray] = []
        for window, length in enumerate(np.diff([round(share * self.warmup) for share in _WINDOWS])):
            normal = _refitted(normal, np.array(visited)) if visited else normal
            if assisted:
                # The surrogate must know the tails too, or the chains would be slow to enter them.
                for u in normal.place(_SCOUTING * rng.standard_normal((min(_SCOUTS * p, 200), p))):
                    target.at(u)
            sampler = _Sampler(target, normal, Surrogate.fit(normal, target.seen, rng) if assisted else None, self, rng)
            steps, agreed = [step], []
            for index in range(length * self.chains):
                sampler.step = steps[-1]
                move = sampler.move(states[index % self.chains], need=Need.GRADIENT)
                states[index % self.chains] = move.state
                visited.append(move.state.u)
                agreed.append(move.agreement)
                # Robbins and Monro's rule. Dual averaging swings widely, which a good first guess does not need.
                steps.append(steps[-1] * math.exp((move.acceptance - self.target_accept) / math.sqrt(index + 4)))
            step = sampler.step = math.exp(np.mean(np.log(steps[len(steps) // 3 :])))
            sampler.exact_share = float(np.interp(np.mean(agreed or [0]), _AGREEMENTS, _EXACT_SHARES))
            if window >= 3 and sampler.exact_share == 1:
                assisted, sampler.surrogate = False, None
        return sampler


@dataclass(frozen=True)
class _Move:
    """``acceptance`` is NUTS's own statistic, and ``agreement`` the chance that the true density accepted."""

    state: Density
    acceptance: float
    agreement: float
    diverged: bool


class _Sampler(Messenger):
    """Takes Pyro's NUTS one transition at a time, and answers its random choices from our own generator."""

    def __init__(
        self,
        target: Target,
        normal: Normal,
        surrogate: Surrogate | None,
        options: NUTS,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.target, self.normal, self.surrogate, self.rng = target, normal, surrogate, rng
        self.step, self.exact_share, self._guide = 1.0, 1.0, surrogate
        self.kernel = pyro.infer.NUTS(
            potential_fn=self._potential,
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=options.max_tree_depth,
        )
        with private_pyro():
            self.kernel.initial_params = {"z": torch.zeros(len(normal.loc), dtype=torch.float64)}
            self.kernel.setup(0)

    def _potential(self, state: dict[str, Tensor]) -> Tensor:
        z = state["z"].detach().numpy()
        if self._guide is None:
            found = self.target.at(self.normal.place(z))
            value, gradient = found.value, found.gradient @ self.normal.root
        else:
            value, gradient = self._guide.at(z)
        return Known.apply(state["z"], np.array(-value), -gradient)

    def _pyro_sample(self, site: dict) -> None:
        choice = site["fn"]
        if isinstance(choice, torch.distributions.Bernoulli):
            value = float(self.rng.random() < float(choice.probs))
        elif isinstance(choice, torch.distributions.Uniform):
            value = float(choice.low) + float(choice.high - choice.low) * self.rng.random()
        else:
            value = choice.loc.numpy() + choice.scale.numpy() * self.rng.standard_normal(choice.loc.shape)
        site.update(value=torch.tensor(value, dtype=torch.float64), done=True, stop=True)

    def move(self, state: Density, exact: bool = False, need: Need = Need.VALUE) -> _Move:
        kernel, guide = self.kernel, None if exact else self.surrogate
        start, self._guide = np.linalg.solve(self.normal.root, state.u - self.normal.loc), guide
        # Its counters are reset, so that its running figures describe this transition alone.
        kernel._t, kernel._divergences = 0, []
        kernel._adapter.step_size = self.step * (_CAUTION if guide is not self.surrogate else 1)
        kernel.clear_cache()
        with private_pyro(), self:
            end = kernel.sample({"z": torch.from_numpy(start)})["z"].detach().numpy()
        proposal = self.target.at(self.normal.place(end), need)
        if guide is None:
            return _Move(proposal, kernel._mean_accept_prob, 1.0, bool(kernel._divergences))
        agreement = math.exp(min(proposal.value - guide.at(end)[0] - state.value + guide.at(start)[0], 0))
        chosen = proposal if self.rng.random() < agreement else state
        return _Move(chosen, kernel._mean_accept_prob, agreement, not math.isfinite(proposal.value))


def _feasible(target: Target, normal: Normal, rng: np.random.Generator) -> Density:
    """A start drawn from the approximation, pulled in if the model fails there."""
    standard = rng.standard_normal(len(normal.loc))
    starts = (target.at(normal.place(standard * shrink)) for shrink in (1, 0.5, 0.25, 0.1, 0))
    return next(start for start in starts if math.isfinite(start.value))


def _refitted(normal: Normal, draws: np.ndarray) -> Normal:
    """The draws' covariance, shrunk towards the current one, which counts as five draws a parameter."""
    p = len(normal.loc)
    z = np.linalg.solve(normal.root, (draws - draws.mean(0)).T)
    covariance = (z @ z.T + 5 * p * np.eye(p)) / (len(draws) + 5 * p)
    return Normal(draws.mean(0), normal.root @ np.linalg.cholesky(covariance))


def _concerns(draws: np.ndarray, diverging: np.ndarray) -> tuple[str, ...]:
    concerns = []
    r_hat, size = chains.r_hat(draws).max(), chains.effective_size(draws).min()
    if not (r_hat <= _WORST_R_HAT and size >= _FEWEST_EFFECTIVE):
        concerns.append(
            f"The chains mixed poorly (R-hat {r_hat:.2f}, {size:.0f} effective draws). Try more warmup and draws "
            "in gp.NUTS, firmer priors, or fixing a hyperparameter that the data cannot tell from another"
        )
    if diverging.mean() > _MOST_DIVERGENT:
        concerns.append(
            f"{diverging.sum()} of {diverging.size} draws diverged. Try gp.NUTS(target_accept=0.95), or firmer priors"
        )
    return tuple(concerns)
