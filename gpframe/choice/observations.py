"""Choose the transform of y and the shape of the noise."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.choice import transforms
from gpframe.choice.candidates import Candidate, Fitter, Logs, Structure
from gpframe.choice.kernels import CLEAR, nats
from gpframe.choice.residuals import NoiseFit, Residuals, Shape, fit_noise
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import PREDICTION, Noise
from gpframe.likelihoods.transforms import Transform
from gpframe.model.points import GaussianPoint
from gpframe.moments import Moments

# A logit or a Yeo-Johnson transform is picked from more options than a power is, and must gain this many nats more.
_FAMILY_COST = 2.0
# The rows' weights have settled once a round changes the residuals' log density by less than this many nats a row.
_SETTLED = 0.02
# They are given at most this many rounds.
_MOST_ROUNDS = 6


def flexible(structure: Structure) -> Flexible:
    assert isinstance(structure.likelihood, Flexible)
    return structure.likelihood


@dataclass(frozen=True)
class Observations:
    """What the user's likelihood leaves open, for a y between ``ends``. A transform must gain ``doubt`` nats more."""

    given: Flexible
    ends: tuple[float, float]
    doubt: float = 0.0

    def transformed(self, structure: Structure, transform: Transform | None) -> Structure:
        likelihood = self.given.decided(transform, Noise())
        return replace(structure, likelihood=likelihood, data=likelihood.normalized(structure.data, None))

    def first_transform(self, y: torch.Tensor) -> Transform | None:
        """The one that the user gave or named, and otherwise none but for any bounds that the rows pile up on."""
        if (given := self.given.transform) or (name := self.given.settings.transform) == "none":
            return given and transforms.reaching(given, self.ends)
        bounds = transforms.bounded(y, self.ends)
        return bounds if name == "auto" else transforms.named(name, y, self.ends, bounds)

    def fit_noise(
        self, structure: Structure, held_out: Moments, noise_var: float, start: Shape | None = None
    ) -> NoiseFit:
        """From these rows' predictions given the other rows."""
        likelihood, data, settings = flexible(structure), structure.data, self.given.settings
        y, sides = data.given_y, likelihood.sides(data.given_y)
        z = likelihood.transform(y) if likelihood.transform else y
        tensors = data.X, held_out.mean, held_out.variance.relu() + data.known_noise, z - held_out.mean
        X, mean, variance, values = (tensor.cpu().numpy() for tensor in tensors)
        rows = Residuals(X, mean, variance, values, noise_var, None if sides is None else sides.cpu().numpy())
        wanted = settings.varying_noise, settings.heavy_tails
        shapeless = structure.noise_free or len(y.unique()) < transforms.FEWEST_VALUES
        varying, heavy = (False if setting == "auto" and shapeless else setting for setting in wanted)
        found = fit_noise(rows, varying, heavy, start)
        if found.has_outliers and found.noise.curves and varying == "auto" and data.noise_scale is None:
            # Until outliers are weighted down they drag the fit near them, which looks like noise that varies.
            return replace(fit_noise(rows, False, heavy), score=found.score)
        return found

    def noise_of(self, candidate: Candidate, start: Shape | None = None) -> NoiseFit:
        return self.fit_noise(candidate.structure, candidate.held_out, candidate.noise_var, start)

    def best(
        self, fitter: Fitter, plain: Candidate, refit: Callable[[Candidate], Candidate]
    ) -> tuple[Candidate, NoiseFit]:
        """With the best transform and its noise. ``refit`` may improve a transformed candidate's kernel.

        A transform is judged with the noise's shape fitted too, since either could explain an uneven spread.
        """
        own = plain, self.noise_of(plain)
        if not (found := self._transformed_rival(fitter, plain, refit)):
            return self.settled(fitter, *own)
        rival = found, self.noise_of(found)
        # Outliers that no transform removes, and censored rows, mislead a fit until they have their weights.
        if misled := is_censored(plain.structure) or (own[1].has_outliers and rival[1].has_outliers):
            own, rival = self.settled(fitter, *own), self.settled(fitter, *rival)
        transform, gain = flexible(found.structure).transform, _score(*rival) - _score(*own)
        assert transform is not None
        if gain > CLEAR + _cost(transform) + self.doubt:
            reason = f"The GP models {transform.describe()}, which predicts left-out rows better by {nats(gain)}"
            own = rival[0].because(transform=reason), rival[1]
        return own if misled else self.settled(fitter, *own)

    def _transformed_rival(
        self, fitter: Fitter, plain: Candidate, refit: Callable[[Candidate], Candidate]
    ) -> Candidate | None:
        """The fit under the most promising transform, if any promises a gain."""
        y, bounds = plain.structure.data.given_y, flexible(plain.structure).transform
        if self.given.settings.transform != "auto" or not (
            options := transforms.candidates(y, self.ends, "auto", bounds)
        ):
            return None
        costs = np.array([_cost(option) for option in options])
        first, *others = _quick_scores(plain, [bounds, *options])
        index = int((others - costs).argmax())
        if not others[index] - costs[index] > first or not (rival := self._under(fitter, plain, options[index])):
            return None
        rival = refit(rival)
        again = int((_quick_scores(rival, [*options]) - costs).argmax())
        return (again != index and self._under(fitter, rival, options[again])) or rival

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

    def settled(
        self, fitter: Fitter, candidate: Candidate, noise: NoiseFit, rounds: int = _MOST_ROUNDS
    ) -> tuple[Candidate, NoiseFit]:
        """Weight the rows, fit the GP again and learn the noise again, in turn, while left-out rows gain by it."""
        latest = noise
        for _ in range(rounds if needs_weights(candidate.structure, noise) else 0):
            structure, moved = self.weighted(candidate.structure, latest, candidate.held_out)
            if not (better := fitter.climb(structure, candidate, moved)):
                break
            after = self.noise_of(better, latest.shape)
            gain = after.score - latest.score
            if gain < -CLEAR:
                break
            candidate, latest = better, after
            if gain < _SETTLED * len(structure.data):
                break
        return candidate, latest

    def explained(self, reasons: Mapping[str, str], structure: Structure, noise: NoiseFit) -> dict[str, str]:
        """The reasons so far, with those for the noise, and with what was left open but found no support."""
        found, settings = {**reasons, **_reasons(structure, noise)}, self.given.settings
        options = [
            ("transform", settings.transform, "a transform of y"),
            ("noise", settings.varying_noise, "noise that varies"),
            ("tails", settings.heavy_tails, "heavy tails"),
        ]
        if unused := [
            words for topic, setting, words in options if setting == "auto" and not {topic, "warm"} & {*found}
        ]:
            found["unused"] = f"The data give no clear support for {' or '.join(unused)}"
        return found


def is_censored(structure: Structure) -> bool:
    return flexible(structure).sides(structure.data.y[:1]) is not None


def needs_weights(structure: Structure, noise: NoiseFit) -> bool:
    return not noise.shape.is_plain or is_censored(structure)


def _cost(transform: Transform) -> float:
    return _FAMILY_COST * (transform.family != "power")


def _quick_scores(candidate: Candidate, options: list[Transform | None]) -> np.ndarray:
    point, held_out = candidate.point, candidate.held_out
    assert isinstance(point, GaussianPoint)
    return (
        transforms.scores(options, candidate.structure.data.given_y, point.evaluation, held_out.variance).cpu().numpy()
    )


def _score(candidate: Candidate, noise: NoiseFit) -> float:
    """The log density of y itself, each row given the others."""
    transform, y = flexible(candidate.structure).transform, candidate.structure.data.given_y
    return noise.score + (float(transform.log_jacobian(y).sum()) if transform else 0.0)


def _reasons(structure: Structure, noise: NoiseFit) -> dict[str, str]:
    """What was chosen about the bounds and the noise, and why."""
    data, transform, found = structure.data, flexible(structure).transform, {}
    if (sides := flexible(structure).sides(data.given_y)) is not None and sides.any() and transform:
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
            f"which fits the residuals better by {nats(noise.shape.gains[0])}"
        )
    if not noise.noise.is_normal:
        found["tails"] = (
            "The noise has heavy or uneven tails, so outliers count for less in the fit and widen the far "
            f"quantiles. That fits the residuals better by {nats(noise.shape.gains[1])}"
        )
    return found
