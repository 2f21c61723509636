"""What the built-in solvers share: the noise floor against rounding, random probes, and leaving rows out."""

import math

import numpy as np
import torch
from torch import Tensor

from gpframe.moments import Moments
from gpframe.solvers.base import ROUNDING_MARGIN, Problem

# A trace estimate uses at least this many probes, since fewer would hardly be quicker.
_FEWEST_PROBES = 32
# Solving for the probes beats a full inverse once the matrix has this many rows for each probe.
_SIZE_PER_PROBE = 12


def rounding_floor(n: float, dtype: torch.dtype, margin: float = ROUNDING_MARGIN) -> float:
    """The share of the prior variance below which noise is lost in the rounding of n rows.

    ``margin`` is for float64. float32 cannot afford one.
    """
    return (margin if dtype == torch.float64 else 4) * torch.finfo(dtype).eps * math.sqrt(n)


def random_signs(problem: Problem, size: int) -> Tensor | None:
    """Rows ε with Σ εᵀε ≈ I, the same at every step, or None where an inverse of this size would be as quick.

    With k of them and p parameters, the estimated gradient's zero is about p/2k nats off the optimum.
    """
    count = max(_FEWEST_PROBES, 4 * problem.kernel.num_params())
    if size < _SIZE_PER_PROBE * count:
        return None
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (count, size)) / math.sqrt(count)
    return torch.from_numpy(signs).to(problem.X.device, problem.dtype)


def left_out_together(inverse: Tensor, sets: Tensor, U: Tensor, y: Tensor, noise: Tensor) -> Moments:
    """The latent function at each row, given the rows outside its set.

    ``sets`` holds each set's rows, padded with -1, and ``inverse`` holds the block of K⁻¹ among them.
    """
    present, own = sets >= 0, U[sets]
    precision = (inverse - own[..., :-1] @ own[..., :-1].mT) * (present[..., None] & present[:, None])
    covariance = torch.linalg.inv(precision + torch.diag_embed((~present).to(precision.dtype)))
    errors, order = (covariance @ (own[..., -1:] * present[..., None]))[..., 0], sets[present].argsort()
    return Moments(y - errors[present][order], covariance.diagonal(0, 1, 2)[present][order] - noise)
