"""Learn the noise's shape from leave-one-out residuals.

A residual is the latent function's error, whose variance the GP gives, plus the noise. The noise's log variance is a
sum of smooth curves, each along one column or along the prediction, and its distribution is a mixture of normals.
Curves and normals are added one at a time, while each raises the evidence clearly.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpframe.fitting import newton
from gpframe.likelihoods.noise import PREDICTION, Noise, NoiseCurve, normal_terms
from gpframe.model.points import Slope

# A curve is a sum of this many cosines of its input's rank, so it can follow a change over a twelfth of the rows.
_COSINES = np.arange(1, 13)
# Its prior is a random walk's, whose k-th cosine has a variance in 1/k². The evidence picks one of these factors.
_AMPLITUDES = np.geomspace(0.02, 20, 7)
# A curve is stored at this many knots, which resolve the quickest cosine.
_KNOTS = 41
# More curves than this would say more about the sample than about the noise.
_MOST_CURVES = 5
# The bulk, the shoulders and the outliers need a normal each.
_MOST_NORMALS = 3
# A curve must gain this many nats, besides the log of the number of inputs that it was picked from.
_CURVE_COST = 3.0
# A further normal has three parameters. On normal noise it gains this many nats about once in a hundred fits.
_NORMAL_COST = 5.0
# Both costs rise by at most this factor, so that a strong effect is found even where there is little noise.
_MOST_CAUTION = 3.0
# The priors of a further normal's log odds, log width and mean, all against the first: rare, wide and near it. A mean
# that is held near zero makes gross errors on one side count as errors, and not as part of the average of y.
_NORMAL_CENTRE, _NORMAL_WIDTH = np.array([-2.0, 1.0, 0.0]), 1.5
# The prior standard deviation of the log noise variance, around the GP's own.
_LEVEL_WIDTH = 3.0
# A curve gets a climb if one step promises this many nats. Koenker's test understates a strong effect, so it is low.
_PROMISING = 1.0
# A further normal gets a climb if the residuals' skewness or kurtosis is this many standard errors above the normal's.
_SUSPECT = 1.5
# A shape is refused if it implies this many times the residuals' own mean square. Outliers among quiet rows do that,
# since the same multiple of the noisy rows' spread is enormous.
_MOST_OVERSTATED = 2.0
# A normal stands for outliers if it is this many times as wide as another.
_OUTLYING = 4.0
# A climb stops this many nats from the top.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Residuals:
    """Some rows' inputs, their predictions from the other rows, those predictions' variances, and the residuals."""

    X: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    values: np.ndarray
    noise_var: float
    #: Which rows are censored and on which side, if any are.
    sides: np.ndarray | None = None

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """One input in each row: the columns of X, and then the prediction.

        Leaving a row out moves its prediction against its own residual. Among rows with equal inputs, ranks would
        magnify that tiny shift and give the residual away. A draw from the prediction's own error hides it.
        """
        errors = np.random.default_rng(0).standard_normal(len(self.mean)) * np.sqrt(self.variance)
        return np.vstack([self.X.T, self.mean + errors])

    @property
    def share(self) -> float:
        """The noise's share of a typical residual's variance."""
        return self.noise_var / (self.noise_var + float(np.median(self.variance)))

    @functools.cached_property
    def costs(self) -> tuple[float, float]:
        """The nats that a curve and a further normal must gain.

        Where the function's own error is much of a residual, its misfit passes for noise, and weights that follow from
        that flatter the very rows that they were learnt from. So the costs rise as the noise's share falls.
        """
        caution = 1 / max(self.share**2, 1 / _MOST_CAUTION)
        return caution * (_CURVE_COST + math.log(len(self.inputs))), caution * _NORMAL_COST

    @functools.cached_property
    def knots(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each input, distinct values that span it, and their ranks between 0 and 1."""
        found, n = [], len(self.mean)
        for ordered in np.sort(self.inputs):
            knots = np.unique(ordered[np.linspace(0, n - 1, _KNOTS).round().astype(int)])
            found.append((knots, (ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / (2 * n)))
        return found

    @functools.cached_property
    def cosines(self) -> np.ndarray:
        """Shaped (input, row, cosine), and scaled so that each one's coefficient has the same prior variance."""
        ranks = np.array([np.interp(values, *own) for values, own in zip(self.inputs, self.knots, strict=True)])
        return _cosines(ranks.astype(np.float32))


def _cosines(ranks: np.ndarray) -> np.ndarray:
    frequencies = _COSINES.astype(ranks.dtype)
    return (np.cos(np.pi * ranks[..., None] * frequencies) / frequencies).astype(float)


@dataclass(frozen=True)
class Shape:
    """A model of the noise.

    Attributes:
        amplitudes: For each input that has a curve, the prior variance of its coefficients.
        coefficients: The log variance of the first normal, and then each curve's coefficients.
        normals: For a mixture, the first normal's mean, and then each further one's log odds, log width and mean.
        gains: The nats that the curves and the further normals gained when they were added.
    """

    amplitudes: dict[int, float]
    coefficients: np.ndarray
    normals: np.ndarray
    gains: tuple[float, float] = (0.0, 0.0)

    @property
    def is_plain(self) -> bool:
        return not (self.amplitudes or len(self.normals))

    def mixture(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights, means and variances, in units of the first normal's width."""
        log_odds, log_widths, means = np.vstack([np.zeros(3), self.normals[1:].reshape(-1, 3)]).T
        odds = np.exp(log_odds)
        return odds / odds.sum(), means + self.normals[:1].sum(), np.exp(2 * log_widths)


class _Density:
    """The log density of the residuals and of the prior, at one shape."""

    def __init__(self, rows: Residuals, shape: Shape, design: np.ndarray, prior: tuple[np.ndarray, np.ndarray]) -> None:
        self.rows, self.shape, self.design, self.precision = rows, shape, design, prior[1]
        self.weights, means, variances = (part[:, None] for part in shape.mixture())
        self.std = np.exp(0.5 * np.clip(design @ shape.coefficients, -600, 600))
        noise, self.shift = variances * self.std**2, means * self.std
        total = rows.variance + noise
        arrays = (None if a is None else torch.from_numpy(a) for a in (rows.values - self.shift, total, rows.sides))
        log_densities, self.pull, curvatures = (term.numpy() for term in normal_terms(*arrays))  # type: ignore[arg-type]
        self.share, self.informative = noise / total, curvatures * total
        self.excess = self.pull**2 * total - self.informative
        joint = np.log(self.weights) + log_densities
        top = joint.max(0)
        density = (odds := np.exp(joint - top)).sum(0)
        self.responsibilities, self.log_likelihood = odds / density, float((top + np.log(density)).sum())
        self.departure = np.append(shape.coefficients, shape.normals) - prior[0]
        self.value = self.log_likelihood - 0.5 * self.precision @ self.departure**2

    @functools.cached_property
    def _by_log_width(self) -> np.ndarray:
        return self.responsibilities * self.share * self.excess

    def in_log_variance(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slope in its log noise variance, and that slope's variance.

        The variances are scaled to the slopes' own, as in Koenker's test, so that heavy tails do not pass for a curve.
        """
        slopes = 0.5 * (self._by_log_width + self.responsibilities * self.pull * self.shift).sum(0)
        weights = (self.weights * self.share**2 * self.informative).sum(0) + 1e-300
        return slopes, weights * (slopes @ slopes / weights.sum())

    @functools.cached_property
    def information(self) -> np.ndarray:
        found = self.slope(False).information
        assert found is not None
        return found

    @functools.cached_property
    def score(self) -> float:
        """The value, with the curves' coefficients integrated out and less the cost of each curve and normal."""
        shape, own, rows = self.shape, slice(1, len(self.shape.coefficients)), self.rows
        if len(shape.normals) and rows.sides is None:
            weights, means, variances = shape.mixture()
            if weights @ (variances + means**2) * np.mean(self.std**2) > _MOST_OVERSTATED * np.mean(rows.values**2):
                return -math.inf
        cost = len(shape.amplitudes) * rows.costs[0]
        if shape.amplitudes:
            cost += 0.5 * (np.linalg.slogdet(self.information[own, own])[1] - np.log(self.precision[own]).sum())
        return self.value - cost - len(shape.normals) // 3 * rows.costs[1]

    def slope(self, rough: bool) -> Slope:
        """The information is the sum of the rows' outer products of slopes, as in Berndt, Hall, Hall and Hausman."""
        slopes, _ = self.in_log_variance()
        scores = self.design * slopes[:, None]
        if len(self.weights) == 1:
            information = self.design.T @ (self.design * (0.5 * self.share**2 * self.informative).T)
        else:
            by_mean = self.responsibilities * self.pull * self.std
            further = np.stack([self.responsibilities - self.weights, self._by_log_width, by_mean], 1)[1:]
            scores = np.column_stack([scores, by_mean.sum(0), further.reshape(-1, len(slopes)).T])
            information = scores.T @ scores
        return Slope(scores.sum(0) - self.precision * self.departure, information + np.diag(self.precision))


def _climb(rows: Residuals, shape: Shape) -> _Density:
    design = np.column_stack([np.ones(len(rows.mean)), *(rows.cosines[index] for index in shape.amplitudes)])
    size, further = design.shape[1], len(shape.normals) // 3
    centre = [math.log(rows.noise_var), *np.zeros(size - 1 + bool(further)), *np.tile(_NORMAL_CENTRE, further)]
    variances = [_LEVEL_WIDTH**2, *np.repeat([*shape.amplitudes.values()], len(_COSINES))]
    prior = np.array(centre), 1 / np.append(variances, np.full(len(shape.normals), _NORMAL_WIDTH**2))

    def at(x: np.ndarray, *_: object) -> _Density:
        return _Density(rows, replace(shape, coefficients=x[:size], normals=x[size:]), design, prior)

    box = prior[0] - 30, prior[0] + 30
    found = newton.maximize(at, np.append(shape.coefficients, shape.normals), box, _TOLERANCE, max_steps=30)
    return found.point or at(found.x)


def _curve_evidence(rows: Residuals, fit: _Density, inputs: list[int] | None = None) -> np.ndarray:
    """Laplace's evidence for a curve against none, one Newton step from the fit. It is shaped (input, amplitude).

    It is for further curves, or else for the fit's own, whose ``inputs`` are given.
    """
    slopes, weights = fit.in_log_variance()
    basis = rows.cosines if inputs is None else rows.cosines[inputs]
    basis = basis - (weights @ basis)[:, None] / weights.sum()
    curvature, pulls = basis.transpose(0, 2, 1) @ (basis * weights[:, None]), (slopes @ basis)[:, None]
    if inputs is None:
        # No slope is below -1/2, so they hardly show a quiet stretch. Their ranks do, as in Siegel and Tukey's test.
        ranks = ((slopes / np.sqrt(weights)).astype(np.float32).argsort(kind="stable").argsort() + 0.5) / len(slopes)
        pulls = np.stack([slopes, (ranks - 0.5) * np.sqrt(12 * weights)]) @ basis
    else:
        pulls += fit.shape.coefficients[1:].reshape(len(inputs), 1, -1) @ curvature
    values, axes = np.linalg.eigh(curvature)
    along, stiffness = (pulls @ axes)[..., None], 1 + values.clip(0)[:, None, :, None] * _AMPLITUDES
    return 0.5 * (along**2 * _AMPLITUDES / stiffness - np.log(stiffness)).sum(2).max(1)


def _with_curve(fit: _Density, forced: bool) -> _Density | None:
    """With the most promising further curve, if any is."""
    rows, shape = fit.rows, fit.shape
    gains = (evidence := _curve_evidence(rows, fit)).max(1)
    gains[[*shape.amplitudes, *(index for index, own in enumerate(rows.knots) if len(own[0]) < 2)]] = -math.inf
    best = int(gains.argmax())
    least = -math.inf if forced else _PROMISING + 0.5 * math.log(len(gains))
    if len(shape.amplitudes) == _MOST_CURVES or not gains[best] > least:
        return None
    amplitudes = shape.amplitudes | {best: _AMPLITUDES[evidence[best].argmax()]}
    coefficients = np.append(shape.coefficients, np.zeros(len(_COSINES)))
    return _with_best_amplitudes(_climb(rows, replace(shape, amplitudes=amplitudes, coefficients=coefficients)))


def _with_best_amplitudes(fit: _Density) -> _Density:
    """One step from no curve understates a steep one, so the amplitudes are chosen again while they rise."""
    while True:
        own = [*fit.shape.amplitudes]
        best = _AMPLITUDES[_curve_evidence(fit.rows, fit, own).argmax(1)]
        if (best <= (now := np.array([*fit.shape.amplitudes.values()]))).all():
            return fit
        fit = _climb(fit.rows, replace(fit.shape, amplitudes=dict(zip(own, np.maximum(best, now), strict=True))))


def _with_normal(fit: _Density, forced: bool) -> _Density | None:
    """With a further normal, which starts out wide enough for the worst residual, if one may help."""
    rows, shape, count = fit.rows, fit.shape, len(fit.weights)
    z = (rows.values / np.sqrt(rows.variance + fit.std**2))[slice(None) if rows.sides is None else rows.sides == 0]
    z = (z - z.mean()) / (z.std() or 1)
    suspect = max(abs(np.mean(z**3)) / math.sqrt(6), (np.mean(z**4) - 3) / math.sqrt(24)) * math.sqrt(len(z)) > _SUSPECT
    if count == _MOST_NORMALS or not (forced or suspect):
        return None
    narrower = math.log(2) * (count == 1)
    width = math.log(max(np.abs(rows.values / fit.std).max() / 2, 2)) + narrower / 2
    normals = np.append(shape.normals if count > 1 else 0.0, [_NORMAL_CENTRE[0] - count, width, 0.0])
    coefficients = np.append(shape.coefficients[0] - narrower, shape.coefficients[1:])
    return _climb(rows, replace(shape, coefficients=coefficients, normals=normals))


@dataclass(frozen=True)
class NoiseFit:
    """The noise, its average variance, and the residuals' log density less the cost of what was added."""

    shape: Shape
    noise: Noise
    noise_var: float
    score: float
    #: The noise's standard deviation in the noisiest twentieth of the rows, over that in the quietest.
    ratio: float
    #: Its share of a typical residual's variance, by the GP's own account.
    share: float

    @property
    def has_outliers(self) -> bool:
        return max(self.noise.variances) > _OUTLYING**2 * min(self.noise.variances)


def fit_noise(rows: Residuals, varying: bool | str, heavy: bool | str, start: Shape | None = None) -> NoiseFit:
    """``varying`` and ``heavy`` are each True, False or ``"auto"``. What ``start`` has is kept."""
    fit = _climb(rows, start or Shape({}, np.log([rows.noise_var]), np.empty(0)))
    if fit.score == -math.inf and start:
        return fit_noise(rows, varying, heavy)
    steps = [(_with_curve, varying), (_with_normal, heavy)]
    while True:
        lacking = not fit.shape.amplitudes, not len(fit.shape.normals)
        trials = []
        for kind, (step, wanted) in enumerate(steps):
            forced = wanted is True and lacking[kind]
            if wanted and (trial := step(fit, forced)) and (forced or trial.score > fit.score):
                trials.append((trial.score, kind, trial))
        if not trials:
            quiet, noisy = np.quantile(fit.std, [0.025, 0.975])
            return NoiseFit(fit.shape, *_as_noise(rows, fit), fit.score, noisy / quiet, rows.share)
        score, kind, better = max(trials, key=lambda trial: trial[0])
        gains = np.add(fit.shape.gains, (score - fit.score + rows.costs[kind]) * np.eye(2)[kind])
        fit, better.shape = better, replace(better.shape, gains=(gains[0], gains[1]))


def _as_noise(rows: Residuals, fit: _Density) -> tuple[Noise, float]:
    shape, (weights, means, variances) = fit.shape, fit.shape.mixture()
    centre = weights @ means
    spread, level = weights @ (variances + (means - centre) ** 2), float(np.mean(fit.std**2))
    curves = []
    for index, own in zip(shape.amplitudes, shape.coefficients[1:].reshape(-1, len(_COSINES)), strict=True):
        knots, ranks = rows.knots[index]
        values = _cosines(ranks) @ own + (shape.coefficients[0] - math.log(level)) / len(shape.amplitudes)
        column = index if index < rows.X.shape[1] else PREDICTION
        curves.append(NoiseCurve(column, tuple(knots.tolist()), tuple(values.tolist())))
    # By Akaike's argument, squared residuals on new rows are larger by 2/n for each parameter that is determined.
    determined = np.sum((1 - np.linalg.inv(fit.information).diagonal() * fit.precision)[1:])
    noise = Noise(tuple(curves), margin=math.exp(2 * determined / len(rows.mean)))
    if len(weights) == 1:
        return noise, level
    draws = (rows.values / fit.std - centre) / math.sqrt(spread)
    parts = {"weights": weights, "means": (means - centre) / math.sqrt(spread), "variances": variances / spread}
    mixture: dict[str, Any] = {name: tuple(part.tolist()) for name, part in parts.items()}
    return replace(noise, reach=(float(draws.min()), float(draws.max())), **mixture), level * spread
