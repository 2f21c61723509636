"""Learn the noise's shape from leave-one-out residuals.

A residual is the latent function's error, whose variance the GP gives, plus the noise. The noise's log variance is a
sum of smooth curves, each along one column or along the prediction, and its distribution is a mixture of normals.
Curves and normals are added one at a time, while each raises the evidence clearly.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from gpframe.fitting import newton
from gpframe.likelihoods.noise import PREDICTION, Noise, NoiseCurve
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
_CURVE_COST = 2.0
# A further normal has three parameters. On normal noise it gains this many nats about once in a hundred fits.
_NORMAL_COST = 5.0
# The priors of a further normal's log odds, log width and mean, all against the first: rare, wide and near it. A mean
# that is held near zero makes gross errors on one side count as errors, and not as part of the average of y.
_NORMAL_CENTRE, _NORMAL_WIDTH = np.array([-2.0, 1.0, 0.0]), 1.5
# The prior standard deviation of the log noise variance, around the GP's own.
_LEVEL_WIDTH = 3.0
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

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """One input in each row: the columns of X, and then the prediction."""
        return np.vstack([self.X.T, self.mean])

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
        self.shape, self.design, self.precision = shape, design, prior[1]
        self.weights, means, variances = (part[:, None] for part in shape.mixture())
        self.std = np.exp(0.5 * np.clip(design @ shape.coefficients, -600, 600))
        noise, self.shift = variances * self.std**2, means * self.std
        total = rows.variance + noise
        gap = rows.values - self.shift
        self.share, self.pull, self.squares = noise / total, gap / total, gap * gap / total
        joint = np.log(self.weights) - 0.5 * (self.squares + np.log(2 * math.pi * total))
        top = joint.max(0)
        density = (odds := np.exp(joint - top)).sum(0)
        self.responsibilities, self.log_likelihood = odds / density, float((top + np.log(density)).sum())
        self.departure = np.append(shape.coefficients, shape.normals) - prior[0]
        self.value = self.log_likelihood - 0.5 * self.precision @ self.departure**2

    @functools.cached_property
    def _by_log_width(self) -> np.ndarray:
        return self.responsibilities * self.share * (self.squares - 1)

    def in_log_variance(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slope in its log noise variance, and that slope's variance.

        The variances are scaled to the slopes' own, as in Koenker's test, so that heavy tails do not pass for a curve.
        """
        slopes = 0.5 * (self._by_log_width + self.responsibilities * self.pull * self.shift).sum(0)
        weights = (self.weights * self.share**2).sum(0) + 1e-300
        return slopes, weights * (slopes @ slopes / weights.sum())

    def slope(self, rough: bool) -> Slope:
        """The information is the sum of the rows' outer products of slopes, as in Berndt, Hall, Hall and Hausman."""
        slopes, weights = self.in_log_variance()
        scores = self.design * slopes[:, None]
        if len(self.weights) == 1:
            information = self.design.T @ (self.design * (0.5 * self.share.T**2))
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


def _curve_evidence(rows: Residuals, fit: _Density) -> np.ndarray:
    """Laplace's evidence for a curve against none, one Newton step from the fit. It is shaped (input, amplitude)."""
    slopes, weights = fit.in_log_variance()
    basis = rows.cosines - (weights @ rows.cosines)[:, None] / weights.sum()
    curvature, pull = basis.transpose(0, 2, 1) @ (basis * weights[:, None]), slopes @ basis
    for index, own in zip(fit.shape.amplitudes, fit.shape.coefficients[1:].reshape(-1, len(_COSINES)), strict=True):
        pull[index] += curvature[index] @ own
    values, axes = np.linalg.eigh(curvature)
    along, stiffness = np.einsum("ik,ikj->ij", pull, axes)[..., None], 1 + values.clip(0)[..., None] * _AMPLITUDES
    return 0.5 * (along**2 * _AMPLITUDES / stiffness - np.log(stiffness)).sum(1)


def _with_curve(rows: Residuals, fit: _Density, forced: bool) -> _Density | None:
    """With the best further curve if it is worth its cost, and with each curve's best amplitude."""
    shape, evidence = fit.shape, _curve_evidence(rows, fit)
    gains, amplitudes = evidence.max(1), _AMPLITUDES[evidence.argmax(1)]
    gains[[*shape.amplitudes, *(index for index, own in enumerate(rows.knots) if len(own[0]) < 2)]] = -math.inf
    best = int(gains.argmax())
    if len(shape.amplitudes) < _MOST_CURVES and gains[best] > (-math.inf if forced else _curve_cost(rows)):
        coefficients = np.append(shape.coefficients, np.zeros(len(_COSINES)))
        shape = replace(shape, coefficients=coefficients, gains=(shape.gains[0] + gains[best], shape.gains[1]))
        return _climb(rows, replace(shape, amplitudes={i: amplitudes[i] for i in (*shape.amplitudes, best)}))
    if any(amplitudes[index] > own for index, own in shape.amplitudes.items()):
        return _climb(rows, replace(shape, amplitudes={i: max(amplitudes[i], a) for i, a in shape.amplitudes.items()}))
    return None


def _curve_cost(rows: Residuals) -> float:
    return _CURVE_COST + math.log(len(rows.inputs))


def _with_normal(rows: Residuals, fit: _Density, forced: bool) -> _Density | None:
    """With a further normal, which starts out wide enough for the worst residual, if it is worth its cost."""
    shape, (weights, _, _) = fit.shape, fit.shape.mixture()
    if len(weights) == _MOST_NORMALS:
        return None
    narrower = 0.7 if len(weights) == 1 else 0.0
    width = math.log(max(np.abs(rows.values / fit.std).max() / 2, 2)) + narrower / 2
    normals = np.append(shape.normals if len(shape.normals) else 0.0, [_NORMAL_CENTRE[0] - len(weights), width, 0.0])
    coefficients = np.append(shape.coefficients[0] - narrower, shape.coefficients[1:])
    found = _climb(rows, replace(shape, coefficients=coefficients, normals=normals))
    if not forced and (found.value - fit.value) < _NORMAL_COST:
        return None
    found.shape = replace(found.shape, gains=(shape.gains[0], shape.gains[1] + found.value - fit.value))
    return found


@dataclass(frozen=True)
class NoiseFit:
    """The noise, its average variance, and the residuals' log density less the cost of what was added."""

    shape: Shape
    noise: Noise
    noise_var: float
    score: float


def fit_noise(rows: Residuals, varying: bool | str, heavy: bool | str, start: Shape | None = None) -> NoiseFit:
    """``varying`` and ``heavy`` are each True, False or ``"auto"``. What ``start`` has is kept."""
    fit = _climb(rows, start or Shape({}, np.log([rows.noise_var]), np.empty(0)))
    while True:
        shape = fit.shape
        better = varying and _with_curve(rows, fit, varying is True and not shape.amplitudes)
        if not (better := better or (heavy and _with_normal(rows, fit, heavy is True and not len(shape.normals)))):
            break
        assert isinstance(better, _Density)
        fit = better
    size = len(shape.coefficients)
    information = fit.slope(False).information
    assert information is not None
    occam = 0.5 * (np.linalg.slogdet(information[1:size, 1:size])[1] - np.log(fit.precision[1:size]).sum())
    cost = occam + len(shape.amplitudes) * _curve_cost(rows) + len(shape.normals) // 3 * _NORMAL_COST
    return NoiseFit(shape, *_as_noise(rows, fit), fit.value - cost)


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
    if len(weights) == 1:
        return Noise(tuple(curves)), level
    draws = (rows.values / fit.std - centre) / math.sqrt(spread)
    parts = weights, (means - centre) / math.sqrt(spread), variances / spread
    weights_, means_, variances_ = (tuple(part.tolist()) for part in parts)
    return Noise(tuple(curves), weights_, means_, variances_, (float(draws.min()), float(draws.max()))), level * spread
