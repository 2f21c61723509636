"""Pyro's No-U-Turn sampler, with several chains that start from the variational fit and share a warm-up."""

import math
from dataclasses import dataclass

import numpy as np

from gpframe.data.inputs import require_count, require_share
from gpframe.fitting.climb import Tick
from gpframe.inference import laplace
from gpframe.inference.base import Inference, Mode, Result
from gpframe.inference.normals import Normal
from gpframe.inference.nuts import chains, divergences
from gpframe.inference.nuts.jumps import Jumps
from gpframe.inference.nuts.sampler import Sampler
from gpframe.inference.svi import SVI
from gpframe.inference.target import Density, Target

# Chains with a higher R-hat than this disagree, and the fit warns.
_WORST_R_HAT = 1.05
# With fewer effective draws than this, a mean's error exceeds a tenth of a standard deviation, and the fit warns.
_FEWEST_EFFECTIVE = 100
# The fit warns if a larger share of the draws diverge. It is low because, with a surrogate, few draws are tried.
_MOST_DIVERGENT = 0.004


@dataclass(frozen=True)
class NUTS(Inference):
    """Markov chains over the log-hyperparameters.

    If the search meets several modes, the chains also jump between them.

    Args:
        draws: Draws kept from each chain.
        warmup: Draws that each chain spends on tuning first.
        chains: How many chains.
        target_accept: The acceptance rate that the step size is tuned to. Raise it against divergences.
        max_tree_depth: A trajectory has at most 2 to this power leaves.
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
        mixture, _ = laplace.approximate(target, mode)
        samplers, starts, elbos = [], [], []
        for part, normal in zip(target.parts(mixture), mixture.normals, strict=True):
            normal, elbo, _ = SVI(max_steps=2).optimize(part, normal, rng)
            states = [_feasible(part, normal, rng) for _ in range(self.chains)]
            samplers.append(Sampler(part, normal, self.target_accept, self.max_tree_depth, rng))
            samplers[-1].warm_up(states, self.warmup, self.surrogate)
            starts.append(states)
            elbos.append(elbo)
        jumps = Jumps(mixture, samplers, np.exp(np.subtract(elbos, max(elbos))), rng)

        moves, movers = [], []
        for chain in range(self.chains):
            for sampler in samplers:
                sampler.target.stage = f"NUTS chain {chain + 1} of {self.chains}"
            # Chains start in different modes, so that R-hat shows it if they fail to cross between them.
            index = chain % len(samplers)
            state = starts[index][chain]
            for _ in range(self.draws):
                index, state = jumps.move(index, state)
                movers.append(samplers[index])
                moves.append(samplers[index].move(state))
                state = moves[-1].state

        shape = self.chains, self.draws
        u = np.reshape([move.state.u for move in moves], (*shape, -1))
        energy = np.reshape([move.energy for move in moves], shape)
        diverging = divergences.find(moves, movers).reshape(shape)
        draws, labels = target.constrain(u), mixture.log_responsibilities(u).argmax(-1)
        return Result.of_draws(draws, labels, diverging=diverging, energy=energy, concerns=_concerns(draws, diverging))


def _feasible(target: Target, normal: Normal, rng: np.random.Generator) -> Density:
    """A start drawn from the approximation, pulled in if the model fails there."""
    standard = rng.standard_normal(len(normal.loc))
    starts = (target.at(normal.unstandardize(standard * shrink)) for shrink in (1, 0.5, 0.25, 0.1, 0))
    return next(start for start in starts if math.isfinite(start.value))


def _concerns(draws: np.ndarray, diverging: np.ndarray) -> tuple[str, ...]:
    concerns = []
    r_hat = chains.r_hat(draws).max()
    size = np.minimum(chains.effective_size(draws), chains.tail_effective_size(draws)).min()
    if not (r_hat <= _WORST_R_HAT and size >= _FEWEST_EFFECTIVE):
        concerns.append(
            f"The chains mixed poorly (R-hat {r_hat:.2f}, {size:.0f} effective draws). Try more warmup and draws "
            "in gp.NUTS, firmer priors, or fixing a hyperparameter that the data cannot tell from another"
        )
    if diverging.mean() > _MOST_DIVERGENT:
        concerns.append(
            f"{diverging.sum()} of {diverging.size} draws diverged. Try gp.NUTS(target_accept=0.95, surrogate=False), "
            "or firmer priors"
        )
    return tuple(concerns)
