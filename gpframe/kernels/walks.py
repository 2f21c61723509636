"""Functions of time that wander off and do not come back: a random walk, and a trend whose slope is damped."""

from pydantic import Field
from torch import Tensor

from gpframe.errors import InputError
from gpframe.kernels.base import Kernel
from gpframe.kernels.markov import StateSpaceForm
from gpframe.parameters import hyperparameters
from gpframe.parameters.hyperparameters import Hyper


class OfTime(Kernel):
    """A kernel of one column."""

    def check_inputs(self, X: Tensor) -> None:
        if X.shape[-1] != 1:
            raise InputError(f"{self.name()} takes one column, not {X.shape[-1]}. Choose it with columns=[...]")


def origin_before(first: float, last: float) -> float:
    """As long before these times as they last, so that predictions can go that far back."""
    return first - ((last - first) or 1.0)


class _FromOrigin(OfTime):
    """A function that is zero until its origin. A model with a constant term does not depend on where that is."""

    class Settings(hyperparameters.Settings):
        origin: float = Field(
            default=0.0, description="When it leaves zero. A fit with a constant term moves it before the rows."
        )

    def elapsed(self, X: Tensor) -> Tensor:
        return (X - self.settings.origin).clamp_min(0)

    def passing(self, time: Tensor, step: Tensor) -> Tensor:
        """The part of each step that lies after the origin."""
        return (step + (time - self.settings.origin).clamp_max(0)).clamp_min(0)

    def recentre(self, X: Tensor) -> None:
        self.settings = self.settings.model_copy(update={"origin": origin_before(float(X.min()), float(X.max()))})

    def example_inputs(self, X: Tensor) -> Tensor:
        return X[..., :1].abs()


class RandomWalk(_FromOrigin):
    """k = σ² min(t, t'), with t counted from the origin: a level that gains the variance σ² in each unit of time.

    >>> RandomWalk(0.5).compute([1.0, 4.0])
    array([[0.5, 0.5],
           [0.5, 2. ]])
    """

    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        return self.signal_var * self.elapsed(X1).minimum(self.elapsed(X2).mT)

    def diagonal(self, X: Tensor) -> Tensor:
        return self.signal_var * self.elapsed(X)[..., 0]

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        grown, growth = self.signal_var * self.elapsed(time), self.signal_var * self.passing(time, step)
        return StateSpaceForm([1.0], [[grown]], [[1.0]], [[growth]])


class DampedTrend(_FromOrigin):
    """k = σ² (g(t) + g(t') - g(|t - t'|)) for g(t) = t/ℓ - 1 + exp(-t/ℓ), with t counted from the origin.

    It is the integral of a slope that has the variance σ²/ℓ², and that fades over the time ℓ as new slopes replace it.
    """

    length_scale = Hyper(1.0, "length")
    signal_var = Hyper(1.0, "variance")

    def covariance(self, X1: Tensor, X2: Tensor) -> Tensor:
        t1, t2 = self.elapsed(X1) / self.length_scale, self.elapsed(X2).mT / self.length_scale
        lag = (t1 - t2).where(t1 >= t2, t2 - t1)  # Unlike abs, this keeps the second derivative at zero.
        return self.signal_var * (_growth(t1) + _growth(t2) - _growth(lag))

    def diagonal(self, X: Tensor) -> Tensor:
        return 2 * self.signal_var * _growth(self.elapsed(X)[..., 0] / self.length_scale)

    def state_space(self, time: Tensor, step: Tensor) -> StateSpaceForm:
        """The state is the function and ℓ times its slope."""
        t, u = self.elapsed(time) / self.length_scale, self.passing(time, step) / self.length_scale
        faded, fading, variance = -(-t).expm1(), -(-u).expm1(), self.signal_var
        P = [[2 * variance * _growth(t), variance * faded], [variance * faded, variance]]
        cross = variance * fading**2
        Q = [[(2 * variance * _growth(u) - cross).clamp_min(0), cross], [cross, variance * fading * (2 - fading)]]
        return StateSpaceForm([1.0, 0.0], P, [[1.0, fading], [0.0, 1 - fading]], Q)


def _growth(t: Tensor) -> Tensor:
    return t + (-t).expm1()
