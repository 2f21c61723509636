"""Markov chains that cross between a posterior's modes.

A mixture of normals splits the posterior into parts that add up to it, one around each mode (see
:meth:`Target.parts`). A chain's state is a point and a part, and each part has a sampler that is tuned to it.
The chain changes parts by Gibbs and Metropolis–Hastings steps, so its law is the exact posterior whatever the
mixture (Pompe, Holmes and Łatuszyński, 2020).
"""

import math
from collections.abc import Sequence

import numpy as np

from gpframe.inference.normals import Mixture
from gpframe.inference.nuts.sampler import Sampler
from gpframe.inference.target import Density
from gpframe.solvers.base import Need


class Jumps:
    """``samplers`` has one for each of the mixture's normals, and ``masses`` a guess at each part's mass."""

    def __init__(
        self, mixture: Mixture, samplers: Sequence[Sampler], masses: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.mixture, self.samplers, self.rng = mixture, samplers, rng
        # Jumps aimed by the true masses would be accepted most often. The root allows for a guess that is too low.
        roots = np.sqrt(masses) + np.finfo(float).eps  # A mass may have underflowed, and a chain may still be there.
        self.aim = roots / roots.sum()

    def move(self, part: int, state: Density) -> tuple[int, Density]:
        """The next part, and the next point with that part's density."""
        return self._jump(*self._reassign(part, state)) if len(self.samplers) > 1 else (part, state)

    def _reassign(self, part: int, state: Density) -> tuple[int, Density]:
        """Draw the part given the point, which changes it where modes overlap."""
        logs = self.mixture.log_responsibilities(state.u)
        other = self.rng.choice(len(logs), p=np.exp(logs))
        return other, Density(state.u, state.value - logs[part] + logs[other])

    def _jump(self, part: int, state: Density) -> tuple[int, Density]:
        """Propose the point that has the same standardised coordinates in another part."""
        other = self.rng.choice(len(self.aim), p=self.aim)
        if other == part:
            return part, state
        here, there = self.samplers[part].whitening, self.samplers[other].whitening
        z = here.standardize(state.u)
        proposal = self.samplers[other].target.at(there.unstandardize(z), Need.VALUE)
        log_ratio = proposal.value + there.log_jacobian(z) - state.value - here.log_jacobian(z)
        log_ratio += math.log(self.aim[part] / self.aim[other])
        return (other, proposal) if self.rng.random() < math.exp(min(log_ratio, 0)) else (part, state)
