"""A Gaussian process's own values as a site, for a likelihood that cannot integrate them out."""

from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from gpframe.kernels.base import Kernel
from gpframe.scripting.conditional import JITTER, Conditional
from gpframe.scripting.marginal import Marginal
from gpframe.scripting.means import SampledMean
from gpframe.scripting.process import each_member
from gpframe.scripting.sites import SampledKernel

#: The key under which a latent site's ``infer`` dictionary holds its prior.
PRIOR = "gpframe_prior"


def sample_latent(name: str, kernel: SampledKernel | Kernel | str, X: Any) -> Tensor:
    """Sample the function's values at X's rows inside a Pyro model, shaped (..., n). It takes O(n³) time.

    They are non-centred: the site ``name + "_white"`` holds standard normals z, and the deterministic site ``name``
    holds Lz, where L is the Cholesky factor of the kernel's matrix. So z is independent of the hyperparameters in the
    prior, which samplers and guides find easier.
    """
    return sample_non_centred(name, latent_prior(kernel, X))


def condition_latent(kernel: SampledKernel | Kernel | str, X: Any, f: Any) -> Conditional:
    """The function given its values ``f`` from :func:`sample_latent`, from which to predict at new rows."""
    return latent_prior(kernel, X).condition(f)


def latent_prior(kernel: SampledKernel | Kernel | str, X: Any, mean: str | SampledMean = "zero") -> Marginal:
    """The distribution of the values, with jitter in place of noise."""
    sampled, X = SampledKernel.read(kernel, X)
    sampled.kernel.check(X)
    variances = each_member(lambda params: sampled.kernel.bind(params).diag(X), sampled.logs)
    # The average, since a row may have no variance at all, as at the origin of a linear kernel.
    return Marginal(sampled, X, 0.0, y_var=JITTER * variances.mean(-1, keepdim=True), mean=mean)


def sample_non_centred(name: str, prior: Marginal) -> Tensor:
    white = pyro.sample(f"{name}_white", dist.Normal(prior.X.new_zeros(prior.event_shape), 1.0).to_event(1))
    f = prior.from_standard_normal(white)
    # This is pyro.deterministic, except that the trace also records the prior, for predict_from_draws.
    return pyro.sample(
        name, dist.Delta(f, event_dim=1).mask(False), obs=f, infer={"_deterministic": True, PRIOR: prior}
    )
