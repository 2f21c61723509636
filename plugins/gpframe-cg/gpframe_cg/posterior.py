"""Predictions. Means, covariances and components come from solves, and variances from cells.py."""

import functools
import math
import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import gpframe as gp
from gpframe_cg.cells import Cells

if TYPE_CHECKING:
    from gpframe_cg.evaluation import CGEvaluation

# Cells of these sizes are tried in turn, until the checked rows' standard deviations are on average within the share
# beside it. The worst of thousands of queries is about four times as far off. A size's cost grows with its square, so
# only a plain error is worth a large one. The last one's factor takes 0.5 GiB.
_CELL_SIZES = {1024: 0.015, 2048: 0.025, 3072: 0.06, 4608: 0.08, 8192: math.inf}
# If no size is enough, the user is warned of an error beyond this share.
_DOUBTFUL = 0.15
# A latent variance below this share of the noise is lost in the check's own error, and matters to no interval.
_NEGLIGIBLE = 1e-4
# A row's precision is solved for if the features and the mean take more than this share of it. Its estimate would be a
# small difference of large terms.
_MOST_LEVERAGE = 0.5
# This many queries, or columns of a solve, are worked on at once. Products then run at full speed.
_AT_ONCE = 128
# A solve holds about this many copies of its columns.
_COPIES = 12
# Callers then send 32,768 queries at once, whose lists of nearest rows take 25 MB.
_ROW_COST = 32


class CGPosterior(gp.Posterior):
    """It holds O(n) numbers. The few jobs that need further solves have the plan build the preconditioner again."""

    evaluation: "CGEvaluation"

    def __init__(self, evaluation: "CGEvaluation") -> None:
        super().__init__(evaluation)
        self.K = evaluation.K
        self.jitter = float((self.K.noise - evaluation.noise).max())

    def state(self) -> dict[str, Tensor]:
        return self.evaluation.known

    def row_cost(self) -> int:
        """Callers should send many queries at once, since those in a cell share its factorisation."""
        return _ROW_COST

    def predict(self, X: Tensor, uncertainty: gp.Uncertainty, part: gp.Contribution | None = None) -> gp.Moments:
        K, part, spread = self.K, part or gp.Contribution(), None
        kriged, explained = [], []
        for queries in X.split(_AT_ONCE):
            cross = part.cross(K.kernel, queries, K.X, K.kernel)
            kriged.append(cross @ self.evaluation.U)
            # It takes all the rows to tell one term of a sum from the others, so a cell would not do.
            if uncertainty is gp.Uncertainty.VARIANCE and not part.whole:
                explained.append(self._explained(cross).diagonal())
        if explained:
            spread = part.variance(K.kernel, X) - torch.cat(explained)
        elif uncertainty is gp.Uncertainty.VARIANCE:
            spread = self._checked[0].variances(X)
        elif uncertainty is gp.Uncertainty.COVARIANCE:
            size = 8 * len(K.X) * (4 * len(X) + _COPIES * _AT_ONCE)
            self.problem.require_memory(size, f"The covariance of {len(X):,} rows", "Ask for fewer rows at once")
            spread = K.kernel.matrix(X, X) - self._explained(K.kernel.matrix(X, K.X))
        return self.with_mean(X, part, torch.cat(kriged), spread)

    def _explained(self, cross: Tensor) -> Tensor:
        """cross K⁻¹ crossᵀ, in a form that errs only by the square of the solve's error, and then on the safe side."""
        with torch.no_grad():
            found = [self.evaluation.solve_for_variance(rows.mT) for rows in cross.detach().split(_AT_ONCE)]
        weights, residual = torch.cat([one.x for one in found], 1), torch.cat([one.residual for one in found], 1)
        half = cross @ weights
        return half + half.mT - weights.mT @ (cross.detach().mT - residual)

    def leave_one_out(self) -> gp.Moments:
        return self._all_held_out

    @functools.cached_property
    def _all_held_out(self) -> gp.Moments:
        return self.held_out(torch.arange(len(self.K.X), device=self.K.X.device))

    def held_out(self, rows: Tensor) -> gp.Moments:
        """A row's error is α times its variance, so the variances are corrected by the check's average."""
        (cells, excess), fit, noise = self._checked, self.evaluation, self.K.noise[rows]
        local, precision = cells.precisions(rows)
        of_mean = fit.U[rows, :-1].square().sum(1)
        (unsure,) = (precision - of_mean < (1 - _MOST_LEVERAGE) * local).nonzero(as_tuple=True)
        precision = 1 / (noise + (1 / precision - noise) / excess)
        for places in unsure.split(_AT_ONCE) if len(unsure) else ():
            precision[places] = fit.precisions(rows[places])
        variance = 1 / (precision - of_mean)
        return gp.Moments(fit.y[rows] - fit.U[rows, -1] * variance, variance - noise)

    @functools.cached_property
    def _checked(self) -> tuple[Cells, float]:
        """The smallest cells that give the checked rows' variances, and the factor by which they overstate those."""
        fit, n = self.evaluation, len(self.K.X)
        rows, asked = fit.plan.checked_rows, fit.plan.options.num_predict
        known = 1 / fit.known["checked_precisions"], self.K.noise[rows] * (1 - _NEGLIGIBLE)
        with torch.inference_mode(False), torch.no_grad():
            for size, enough in ({asked: math.inf} if asked else _CELL_SIZES).items():
                size, ratios = min(size, n), []
                self.problem.require_memory(16 * size**2, f"Conditioning on {size:,} rows", "Lower CG's num_predict")
                cells = Cells(self.K, fit.known["weight_root"], size)
                for row, exact, noise in zip(rows[:, None], *known, strict=True):
                    ratios.append(float((1 / cells.precisions(row)[1] - noise) / (exact - noise)))
                    if (error := sum(map(_error, ratios)) / len(rows)) > enough and size < n:
                        break
                else:
                    break
        if error > _DOUBTFUL:
            message = (
                f"The cg solver's standard deviations are off by {error:.0%} on the rows that it checked. "
                f"Use gpframe_cg.CG with a num_predict above {size:,}, or return_cov=True, which solves for them"
            )
            warnings.warn(message, gp.GPFrameWarning, stacklevel=2)
        return cells, max(sum(ratios) / len(ratios), 1.0)


def _error(ratio: float) -> float:
    """The relative error of a standard deviation, from the ratio of its variance to the true one."""
    return abs(max(ratio, 0.0) ** 0.5 - 1)
