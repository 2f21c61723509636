"""Normal noise on a function's values and on its slopes."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from gpframe.data.dataset import Data
from gpframe.data.runs import Runs
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.grouped import GroupedGaussian
from gpframe.likelihoods.transforms import Transform
from gpframe.moments import Moments
from gpframe.parameters.hyperparameters import Hyper


class SlopeNoise(GroupedGaussian, Flexible):
    """y's noise has the variance ``noise_var``, and that of its slope along column j has ``slope_noise_var[j]``.

    ``fit(X, y, dy=G)`` builds one. To give ``slope_noise_var`` a value, pass your own as ``likelihood``.
    """

    noise_factor = None
    slope_noise_var = Hyper(1.0, "variance", per_column=True)

    class Settings(Flexible.Settings):
        transform: Literal["auto", "none", "log", "sqrt", "logit"] | Transform = Field(
            default="none", description="The transform of y. The noise is that of the transform and its slopes."
        )
        varying_noise: Literal[False] = Field(default=False, description="The noise's size is constant.")
        heavy_tails: Literal[False] = Field(default=False, description="The noise is normal.")
        steps: tuple[PositiveFloat, ...] = Field(default=(), description="Those of the kernel. A fit sets them.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ard = False  # The steps say how many values there are, and the index column gets none.

    def vector_size(self, hyper: Hyper) -> int | None:
        return len(self.settings.steps) or None if hyper.per_column else None

    def exponents(self) -> np.ndarray:
        return np.roll(np.eye(self.num_params()), 1, 0)

    def variances(self) -> Tensor:
        steps = self.slope_noise_var.new_tensor(self.settings.steps)
        return torch.cat([self.noise_var[None], self.slope_noise_var * steps**2])

    def at_rows(self, X: Tensor, mean: Tensor) -> Self:
        """Only values are predicted as observations."""
        return self

    @staticmethod
    def steps_for(runs: Runs, transform: Transform | None) -> tuple[float, ...]:
        return replace(runs, table=_transformed(runs.table, transform)[0]).steps()

    def allows(self, runs: Runs) -> bool:
        """Whether its transform can be applied to these runs, which needs y in each."""
        return not self.transform or bool(self.transform.allows(runs.y).all())

    def rows(self, runs: Runs) -> Data:
        """The runs as the solver is to see them: transformed, and with each slope multiplied by its step."""
        table, log_slope = _transformed(runs.table, self.transform)
        steps = table.new_tensor([1.0, *self.settings.steps])
        runs = replace(runs, y_var=runs.y_var * (2 * log_slope).exp())
        return runs.stacked(table * steps, log_slope[:, None] + steps.log())

    def normalized(self, data: Data, held_out: Moments | None) -> Data:
        """:meth:`rows` has done this already, since a slope's transform needs its run's value."""
        return data


def _transformed(table: Tensor, transform: Transform | None) -> tuple[Tensor, Tensor]:
    """The transform of y and its slopes, and the log of the transform's own slope."""
    if transform is None:
        return table, torch.zeros_like(table[:, 0])
    transform.check(y := table[:, 0])
    log_slope = transform.log_slope(y)
    return torch.cat([transform(y)[:, None], table[:, 1:] * log_slope.exp()[:, None]], 1), log_slope
