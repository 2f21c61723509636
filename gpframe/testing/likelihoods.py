"""The checks that a likelihood is a proper distribution of y, and that any closed forms agree with it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.errors import PluginError
from gpframe.estimators.classifier import GPClassifier
from gpframe.estimators.regressor import GPRegressor
from gpframe.kernels.stationary import RBF
from gpframe.likelihoods import distributions
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.logistic import Logistic
from gpframe.moments import Moments
from gpframe.testing import components
from gpframe.testing.assertions import close, require

# With this many draws, a share of them is within 0.035 of its probability at over four standard errors.
_DRAWS, _SHARE_ERROR = 4000, 0.035
# Closed forms may themselves be quadratures, so what is integrated over f may differ by this share.
_QUADRATURE_ERROR = 0.01


def _latent(count: int = 12) -> Tensor:
    return torch.linspace(-1.5, 2.0, count, dtype=torch.float64)


def _cases(likelihood: Likelihood) -> list[tuple[Likelihood, Tensor, Tensor]]:
    """The likelihood at several hyperparameters, with values of f and of y that is drawn there."""
    f, resolved = _latent(), likelihood.resolved(Layout.parse(np.zeros((1, 1)))[0])
    try:
        for bound in (found := components.variants(resolved)):
            bound.check_formula(f)
    except PluginError as error:
        raise AssertionError(str(error)) from None
    return [(bound, f, distributions.draw(bound.at(f), (), 0, f)) for bound in found]


def _distribution(likelihood: Likelihood) -> None:
    for bound, f, y in _cases(likelihood):
        found = bound.at(f).log_prob(y)
        require(found.isfinite().all(), "its own draws have no finite log density")
        require(found.dtype == torch.float64, f"float64 values of f give the dtype {found.dtype}")
        alone = torch.cat([bound.at(f[i : i + 1]).log_prob(y[i : i + 1]) for i in range(len(f))])
        require(close(alone, found), "the distribution of one row depends on the other rows' f")
        components.require_own_device(lambda bound=bound, f=f, y=y: bound.log_prob(y, f))  # type: ignore[misc]


def _density(likelihood: Likelihood) -> None:
    for bound, f, _ in _cases(likelihood):
        distribution = bound.at(f := f[::4])
        table, draws = distributions.Table(distribution, f), distributions.draw(distribution, (_DRAWS,), 1, f)
        # Under a hurdle, a continuous y is exactly zero with some probability.
        total = table.mass.sum(0) + (draws == 0).double().mean(0) * (not bound.is_discrete(f))
        worst = total[(total - 1).abs().argmax()]
        require(abs(worst - 1) < _SHARE_ERROR, f"its density integrates to {worst:.3g}, and not to 1")
        points = draws.sort(0).values[_DRAWS // 10 :: _DRAWS // 5]
        shares = (draws[:, None] <= points).double().mean(0)
        require((table.cdf(points) - shares).abs().max() < _SHARE_ERROR, "its draws do not follow its log_prob")
        require((bound.cdf(f)(points) - shares).abs().max() < _SHARE_ERROR, "its cdf does not match its draws")
        mean, variance = distributions.moments_of(distribution, f)
        error = (mean - draws.mean(0)).abs()
        require((error < 6 * (variance / _DRAWS).sqrt() + 1e-9).all(), "its mean does not match its draws")


def _gradients(likelihood: Likelihood) -> None:
    bound, f, y = _cases(likelihood)[1]
    params = bound.bound_params()
    components.require_gradients(lambda trial, at: bound.bind(trial).log_prob(y, at), params, f, "f")
    f = _latent(200)  # Enough for each category of an ordinal y to be drawn.
    y = distributions.draw(bound.at(f), (), 0, f)
    for name, step in zip(likelihood.param_names(), torch.eye(len(params), dtype=f.dtype), strict=True):
        moved = bound.bind(params + 0.1 * step)
        require(not close(moved.log_prob(y, f), bound.log_prob(y, f), 1e-13), f"its {name} has no effect")


def _derived(likelihood: Likelihood) -> Likelihood:
    """The same likelihood without its closed forms, which a subclass that writes ``distribution`` does not inherit."""
    twin, cls = likelihood.copy(), type(likelihood)
    twin.__class__ = type(cls.__name__, (cls,), {"distribution": cls.distribution})
    return twin


def _closed_forms(likelihood: Likelihood) -> None:
    for bound, f, y in _cases(likelihood)[:2]:
        variance, correlation = torch.full_like(f, 0.2), torch.exp(-((f - f[:, None]) ** 2))
        mixture, levels = Moments(torch.stack([f, f + 0.5]), variance.expand(2, -1)), [0.11, 0.52, 0.93]
        found: list[dict[str, Tensor]] = []
        for one in (bound, _derived(bound)):
            local, averaged = one.expansion(y, f), one.expansion(y, f, variance / 4)
            require((local.precision >= 0).all(), "its stand-in for the curvature is negative")
            require(one.proxy(y).isfinite().all(), "its proxy for f is not finite")
            observed = one.observe(Moments(f, 0.2 * correlation))
            found.append(
                {
                    "log_prob": one.log_prob(y, f),
                    "expansion": torch.stack([local.log_prob, local.slope, local.curvature]),
                    "expansion with a variance": torch.stack([averaged.log_prob, averaged.slope, averaged.curvature]),
                    "mean from observe": observed.mean + 1,  # A mean of zero has no relative error.
                    "covariance from observe": observed.variance.nan_to_num(0, 0, 0),
                    "quantiles": one.quantiles([one, one], mixture, levels),
                    "log_predictive": one.log_predictive(y, Moments(f, variance)),
                }
            )
        for name, expected in found[1].items():
            tolerance = 1e-7 if name in ("log_prob", "expansion") else _QUADRATURE_ERROR
            require(close(found[0][name], expected, tolerance), f"its {name} disagrees with its distribution")
        if bound.additive:
            require(close(observed.mean, f, _QUADRATURE_ERROR), "it says that it is additive, but y's mean is not f")
        if bound.log_link:
            doubled = bound.observe(Moments(f + np.log(2), variance)).mean
            message = "it says that it has a log link, but y's mean is not proportional to exp(f)"
            require(close(doubled, 2 * observed.mean, _QUADRATURE_ERROR), message)
        if bound.conjugate:
            require(bound.has_noise, "it says that it is conjugate, but has no noise_var of the unit 'noise'")
            normal = torch.distributions.Normal(f, bound.noise_var.sqrt())  # type: ignore[attr-defined]
            require(close(bound.log_prob(y, f), normal.log_prob(y)), "it says that it is conjugate, but is not normal")


def _fitting(likelihood: Likelihood) -> None:
    X, bound = _latent(60)[:, None], _cases(likelihood)[0][0]
    y = distributions.draw(bound.at(torch.sin(2 * X[:, 0])), (), 0, X)
    model = GPClassifier(RBF()) if isinstance(likelihood, Logistic) else GPRegressor(RBF(), likelihood=likelihood)
    components.require_reloading(model.fit(X, y), likelihood, X)


CHECKS: dict[str, Callable[[Likelihood], None]] = {
    "distribution": _distribution,
    "density": _density,
    "gradients": _gradients,
    "closed forms": _closed_forms,
    "fitting and saving": _fitting,
}
