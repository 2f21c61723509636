"""Choose the transform of y and the shape of the noise."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.choice import transforms
from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure
from gpframe.choice.kernels import CLEAR, K, nats
from gpframe.choice.residuals import NoiseFit, Residuals, Shape, fit_noise
from gpframe.data.dataset import Data
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import PREDICTION, Noise
from gpframe.likelihoods.transforms import Transform
from gpframe.model.points import GaussianPoint
from gpframe.moments import Moments

# A logit or a Yeo-Johnson transform is picked from more options than a power is, and must gain this many nats more.
_FAMILY_COST = 2.0
# A transform is tried if its quick score gains this many nats. That score favours the transform that was fitted.
_WORTH_A_FIT = K("TS", 0.0)
# The rows' weights have settled once a round changes the residuals' log density by less than this many nats a row.
_SETTLED = 0.02
# They are given at most this many rounds.
_MOST_ROUNDS = 6


def flexible(structure: Structure) -> Flexible:
    assert isinstance(structure.likelihood, Flexible)
    return structure.likelihood


@dataclass(frozen=True)
class Observations:
    """What the user's likelihood leaves open, for a y between ``ends``."""

    given: Flexible
    ends: tuple[float, float]

    def transformed(self, structure: Structure, transform: Transform | None) -> Structure:
        likelihood = self.given.decided(transform, Noise())
        return replace(structure, likelihood=likelihood, data=likelihood.normalized(structure.data, None))

    def first_transform(self, y: torch.Tensor) -> Transform | None:
        """The one that the user gave or named, and otherwise none but for any bounds that the rows pile up on."""
        if (given := self.given.transform) or (name := self.given.settings.transform) == "none":
            return given and transforms.reaching(given, self.ends)
        bounds = transforms.bounded(y, self.ends)
        return bounds if name == "auto" else transforms.named(name, y, self.ends, bounds)

    def fit_noise(self, structure: Structure, held_out: Moments, noise_var: float, start: Shape | None = None) -> NoiseFit:
        """From these rows' predictions given the other rows."""
        likelihood, data = flexible(structure), structure.data
        y, sides = data.given_y, likelihood.sides(data.given_y)
        z = likelihood.transform(y) if likelihood.transform else y
        tensors = data.X, held_out.mean, held_out.variance.relu() + data.known_noise, z - held_out.mean
        X, mean, variance, values = (tensor.cpu().numpy() for tensor in tensors)
        rows = Residuals(X, mean, variance, values, noise_var, None if sides is None else sides.cpu().numpy())
        wanted = self.given.settings.varying_noise, self.given.settings.heavy_tails
        varying, heavy = (False if setting == "auto" and structure.noise_free else setting for setting in wanted)
        return fit_noise(rows, varying, heavy, start)

    def noise_of(self, candidate: Candidate, start: Shape | None = None) -> NoiseFit:
        return self.fit_noise(candidate.structure, candidate.held_out, candidate.noise_var, start)

    def with_best_transform(
        self, fitter: Fitter, plain: Candidate, refit: Callable[[Candidate], Candidate]
    ) -> tuple[Candidate, NoiseFit]:
        """The transform is judged with the noise's shape fitted too, since either could explain an uneven spread.

        ``refit`` may improve a transformed candidate's kernel.
        """
        y, own, noise = plain.structure.data.given_y, flexible(plain.structure).transform, self.noise_of(plain)
        options = transforms.candidates(y, self.ends, "auto", own) if self.given.settings.transform == "auto" else []
        if not options:
            return plain, noise
        costs = np.array([_FAMILY_COST * (option.family != "power") for option in options])
        first, *others = _quick_scores(plain, [own, *options])
        if not (others - costs).max() > first + _WORTH_A_FIT:
            return plain, noise
        index = int((others - costs).argmax())
        if not (rival := self._under(fitter, plain, options[index])):
            return plain, noise
        rival = refit(rival)
        if (again := int((_quick_scores(rival, [*options]) - costs).argmax())) != index:
            rival, index = (better, again) if (better := self._under(fitter, rival, options[again])) else (rival, index)
        rival_noise = self.noise_of(rival)
        gain = _score(rival, rival_noise) - _score(plain, noise)
        if os.environ.get("V"): print("   ", options[index].describe(), round(gain, 1))
        if not gain > CLEAR + costs[index]:
            return plain, noise
        reason = f"The GP models {options[index].describe()}, which predicts rows that are left out better by {nats(gain)}"
        return rival.because(transform=reason), rival_noise

    def _under(self, fitter: Fitter, before: Candidate, transform: Transform) -> Candidate | None:
        structure = self.transformed(before.structure, transform)
        shift = math.log(float(structure.data.y.var() / before.structure.data.y.var()))
        if (gap_var := structure.data.gap_var) is not None:
            structure = replace(structure, data=replace(structure.data, gap_var=gap_var * math.exp(shift)))
        variances = [slot.name for slot in before.model.space.slots if slot.hyper.unit in ("variance", "noise")]
        return fitter.climb(structure, before, {name: before.logs[name] + shift for name in variances})

    def weighted(self, structure: Structure, noise: NoiseFit, held_out: Moments | None) -> tuple[Structure, Logs]:
        """With this noise, and with each row's share of it, given its prediction from the others."""
        likelihood, logs = self.given.decided(flexible(structure).transform, noise.noise), np.log([noise.noise_var])
        data = likelihood.bind(structure.data.y.new_tensor(logs)).normalized(structure.data, held_out)
        return replace(structure, likelihood=likelihood, data=data), {"noise_var": logs}

    def with_noise(self, structure: Structure, noise: NoiseFit, noise_var: float) -> tuple[Structure, Logs]:
        """With this noise for new rows, and with the rows' own weights as they are at ``noise_var``."""
        data, likelihood = structure.data, self.given.decided(flexible(structure).transform, noise.noise)
        scale = torch.ones_like(data.y) if data.noise_scale is None else data.noise_scale
        data = replace(data, noise_scale=scale * (noise_var / noise.noise_var))
        return replace(structure, likelihood=likelihood, data=data), {"noise_var": np.log([noise.noise_var])}

    def settled(self, fitter: Fitter, candidate: Candidate, noise: NoiseFit, rounds: int = _MOST_ROUNDS) -> tuple[Candidate, NoiseFit]:
        """Weight the rows, fit the GP again and learn the noise again, in turn, while left-out rows gain by it."""
        latest = noise
        for _ in range(rounds if needs_weights(candidate.structure, noise) else 0):
            structure, moved = self.weighted(candidate.structure, latest, candidate.held_out)
            if not (better := fitter.climb(structure, candidate, moved)):
                break
            after = self.noise_of(better, latest.shape)
            gain = after.score - latest.score
            if os.environ.get("V"): print("    round", round(gain, 1))
            if gain < -CLEAR:
                break
            candidate, latest = better, after
            if gain < _SETTLED * len(structure.data):
                break
        return candidate, latest


def needs_weights(structure: Structure, noise: NoiseFit) -> bool:
    return not noise.shape.is_plain or flexible(structure).sides(structure.data.given_y[:1]) is not None


def _quick_scores(candidate: Candidate, options: list[Transform | None]) -> np.ndarray:
    point, held_out = candidate.point, candidate.held_out
    assert isinstance(point, GaussianPoint)
    return transforms.scores(options, candidate.structure.data.given_y, point.evaluation, held_out.variance).cpu().numpy()


def _score(candidate: Candidate, noise: NoiseFit) -> float:
    """The log density of y itself, each row given the others."""
    jacobians = candidate.structure.data.log_jacobian
    assert jacobians is not None
    return noise.score + float(jacobians.sum())


def reasons(structure: Structure, noise: NoiseFit) -> dict[str, str]:
    """What was chosen about the bounds and the noise, and why."""
    data, transform, found = structure.data, flexible(structure).transform, {}
    if (sides := flexible(structure).sides(data.given_y)) is not None and transform:
        piles = [
            f"{float((sides == side).double().mean()):.0%} of the rows are at {bound:g}, the {word} value"
            for side, bound, word in [(-1, transform.low, "least"), (1, transform.high, "greatest")]
            if (sides == side).any()
        ]
        found["bounds"] = " and ".join(piles) + ", so y is taken to be cut off there"
    if curves := noise.noise.curves:
        columns = [None if c.column == PREDICTION else data.layout.sources[c.column] for c in curves]
        names = ["the prediction" if i is None else str(data.layout.columns[i].name or f"column {i}") for i in columns]
        found["noise"] = (
            f"The noise's size varies with {', '.join(dict.fromkeys(names))}, about {noise.ratio:.2g}-fold, "
            f"which fits the residuals better by {nats(noise.shape.gains[0])}. noise_var is its average"
        )
    if not noise.noise.is_normal:
        found["tails"] = (
            "The noise has heavy tails, so outliers count for less in the fit and widen the far quantiles. That fits "
            f"the residuals better by {nats(noise.shape.gains[1])}"
        )
    return found
