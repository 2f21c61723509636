"""How observations scatter around the latent function f."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from gpframe import linalg
from gpframe.errors import InputError, PluginError
from gpframe.likelihoods import distributions, guesses, predictive
from gpframe.moments import Moments
from gpframe.parameters.component import Component

# Gauss-Hermite nodes for a log likelihood's average over a posterior, which is narrow where the likelihood is.
_HERMITE = np.polynomial.hermite_e.hermegauss(16)
# An averaged curvature that is negative, or nearly so, is raised to this share of its averaged stand-in.
_LEAST_SHARE = 0.1
# A negative curvature is replaced by this share of its size, so that an outlier has almost no weight.
_OUTLIER_SHARE = 0.05
#: The average of exp(f) holds exp(variance / 2), which is still moderate at this variance of f.
SAFE_LOG_VARIANCE = 6.0
# What a class may write for speed. Each describes one distribution, so a subclass with another does not inherit it.
_CLOSED_FORMS = (
    *("conjugate", "additive", "log_link", "log_prob", "expansion", "positive_curvature", "safe_variance"),
    *("check_targets", "proxy", "outputs", "draw", "observe", "cdf", "quantiles", "log_predictive"),
)


@dataclass(frozen=True)
class Expansion:
    """Each row's log likelihood, its slope in f, minus its second derivative, and a positive stand-in for that."""

    log_prob: Tensor
    slope: Tensor
    curvature: Tensor
    precision: Tensor


class Likelihood(Component, ABC):
    """A subclass writes :meth:`distribution`, and may declare :class:`Hyper` attributes, which are learnt.

    Everything else is derived from the distribution numerically, and may be overridden with a closed form.
    """

    kind = "likelihood"
    _options = ()
    #: Whether y ~ Normal(f, noise_var), so that the latent values can be integrated out exactly.
    conjugate: ClassVar[bool] = False
    #: Whether the mean of y is f itself, so that predicting it needs no latent variance.
    additive: ClassVar[bool] = False
    #: Whether the mean of y is proportional to exp(f), so that an exposure can be given.
    log_link: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        def writer(name: str) -> int:
            return next(depth for depth, base in enumerate(cls.__mro__) if name in vars(base))

        for name in _CLOSED_FORMS:
            if writer(name) > writer("distribution"):
                setattr(cls, name, vars(Likelihood)[name])

    @abstractmethod
    def distribution(self, f: Tensor) -> Distribution:
        """The distribution of y at each entry of f, which has any shape and may be any real number."""

    def at(self, f: Tensor) -> Distribution:
        """:meth:`distribution`, with tensors for hyperparameters and without torch's validation."""
        with distributions.validation(False):
            return self._like(f).distribution(f)

    def _like(self, f: Tensor) -> Self:
        return self if self._bound or not (self.hypers or self.parts) else self.bind(self.flat_params(f.device))

    @property
    def has_noise(self) -> bool:
        """Whether its flat vector ends with a ``noise_var`` of the unit ``"noise"``."""
        last = next(reversed(self.hypers.values()), None)
        return last is not None and (last.name, last.unit) == ("noise_var", "noise") and not self.parts

    @property
    def transforms_y(self) -> bool:
        """Whether the latent function describes a transform of y, so that :meth:`curve` is not f itself."""
        return False

    def is_discrete(self, like: Tensor) -> bool:
        if "_discrete" not in vars(self):  # Bound copies inherit the answer.
            self._discrete: bool = distributions.support(self.at(like.new_zeros(1))).is_discrete
        return self._discrete

    # Fitting.

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        """The log density of each y at its f. The two broadcast."""
        with distributions.validation(False):
            return self.at(f).log_prob(y)

    def expansion(self, y: Tensor, f: Tensor, variance: Tensor | None = None) -> Expansion:
        """The log likelihood around f or, given a ``variance``, its average over a normal around f.

        If f requires a gradient, the result is differentiable in f and in the hyperparameters.
        """
        if variance is not None:
            nodes, weights = map(f.new_tensor, _HERMITE)
            each = self.expansion(y, f + nodes[:, None] * variance.sqrt())
            log_prob, slope, curvature, precision = (weights @ part / weights.sum() for part in vars(each).values())
            return Expansion(log_prob, slope, curvature, curvature.maximum(_LEAST_SHARE * precision))
        with torch.enable_grad():
            at = f if f.requires_grad else f.detach().requires_grad_()
            log_prob = self.log_prob(y, at)
            slope = _derivative(log_prob, at, keep_graph=True)
            curvature = _derivative(-slope, at, keep_graph=f.requires_grad)
        parts = log_prob, slope, curvature, self.positive_curvature(y, f, curvature)
        return Expansion(*(part if f.requires_grad else part.detach() for part in parts))

    def positive_curvature(self, y: Tensor, f: Tensor, curvature: Tensor) -> Tensor:
        """A stand-in for minus the second derivative in f, which must not be negative."""
        return curvature.maximum(-_OUTLIER_SHARE * curvature)

    def safe_variance(self, y: Tensor) -> float:
        """The log likelihood is at first averaged over normals of at most this variance, which then widen by steps."""
        with torch.enable_grad():
            curvature = self.expansion(y, f := self.proxy(y).clone().requires_grad_()).curvature
        # The distance in f over which the curvature changes by a factor of e. It is 1 for a log link.
        distance = (curvature.detach() / linalg.pullback(curvature, torch.ones_like(f), [f])[0]).abs()
        return SAFE_LOG_VARIANCE * float(distance.nan_to_num(math.inf, math.inf).median().square()) or math.inf

    def check_targets(self, y: Tensor) -> None:
        """Raise ``ValueError`` for values that cannot be observed."""
        if (row := guesses.first_impossible(self, y)) is not None:
            raise InputError(
                f"y has {y[row]:g} in row {row}, where the {self.name()} likelihood has no finite density. Its support "
                f"is {distributions.support(self.at(y[:1] * 0))}. Drop such rows, or choose another likelihood"
            )

    def proxy(self, y: Tensor) -> Tensor:
        """A crude guess at f in each row, from which the fit starts and the priors take their scale."""
        return guesses.without_outliers(guesses.likeliest(self, y))

    def outputs(self, y: Tensor) -> list[Tensor]:
        """The observations of each latent function. Only a classifier has more than one."""
        return [y]

    def check_formula(self, like: Tensor) -> None:
        """Raise ``PluginError`` for a :meth:`distribution` that no fit could use."""
        f, name = like.new_tensor([[-2.0, -0.3, 0.0], [0.4, 1.0, 3.0]]), type(self).__name__
        try:
            with distributions.validation(True):
                found = self._like(f).distribution(f)
        except ValueError as error:
            raise PluginError(
                f"{name}.distribution must accept any real f. Use a link such as f.exp() or f.sigmoid() ({error})"
            ) from error
        if not (isinstance(found, Distribution) and found.batch_shape == f.shape and not found.event_shape):
            raise PluginError(
                f"{name}.distribution must return a torch distribution of one number for each entry of f. "
                f"For f of shape {tuple(f.shape)} it returned {found!r:.120}"
            )
        rows = f.flatten()
        if not self._like(f).expansion(distributions.draw(self.at(rows), (), 0, f), rows).curvature.any():
            raise PluginError(
                f"The log density of {name} has no curvature in f, which the fit needs. Keep f a tensor, and round "
                "off any corner. For a robust fit, use likelihood='student_t' in place of a Laplace distribution"
            )

    # Prediction.

    def at_rows(self, X: Tensor, mean: Tensor) -> Self:
        """The likelihood of these rows, whose latent function has this mean. It is the same for all, by default."""
        return self

    def on_latent_scale(self, y_var: Tensor, f: Tensor) -> Tensor:
        """A known noise variance of y, in the units of the latent function near f."""
        return y_var

    def curve(self, f: Tensor) -> Tensor:
        """What users are shown as the latent function, which rises with f. By default it is f itself."""
        return f

    def curve_moments(self, latent: Moments) -> Moments:
        """The moments of :meth:`curve`."""
        return latent

    def draw(self, f: Tensor, seed: int) -> Tensor:
        """Random observations. The latent functions lie along f's first axis."""
        return distributions.draw(self.at(f[0]), (), seed, f)

    def observe(self, latent: Moments) -> Moments:
        """The mean of a new observation, and its variance or covariance, from those of f."""
        return predictive.moments(self, latent)

    def cdf(self, f: Tensor) -> Callable[[Tensor], Tensor]:
        """The distribution function of y at each f. Its argument has one more leading axis, and any real value."""
        return distributions.cdf_of(self.at(f), f)

    @classmethod
    def quantiles(cls, members: Sequence[Self], latent: Moments, levels: Sequence[float]) -> Tensor:
        """A new observation's quantiles under an equal mixture, one row for each level.

        Each member has its own hyperparameters, and its own row of ``latent``.
        """
        return predictive.quantiles(members, latent, levels)

    def log_predictive(self, y: Tensor, latent: Moments) -> Tensor:
        """The log density of each y, averaged over its normal f."""
        z, log_weights = predictive.nodes(y)
        each = self.log_prob(y, latent.mean + z * latent.std)
        return (each.masked_fill(each.isnan(), -math.inf) + log_weights).logsumexp(0)


def _derivative(values: Tensor, f: Tensor, keep_graph: bool) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(f)
    return torch.autograd.grad(values.sum(), f, create_graph=keep_graph, materialize_grads=True)[0]
