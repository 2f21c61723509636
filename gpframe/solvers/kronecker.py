"""The exact solver for outputs that share all their rows, at the cost of one output's eigendecomposition.

With n rows and T outputs, the covariance is K ⊗ B + I ⊗ Σ. Let K = Q diag(λ) Qᵀ, and let V make VᵀΣV the identity and
VᵀBV = diag(s). Then an n×T table Z of values becomes QᵀZV, whose entries are independent with variances λᵢsⱼ + 1
(Rakitsch, Lippert, Borgwardt and Stegle, 2013). Names that end in ``_turned`` are in those coordinates.
"""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.kernels.base import Kernel
from gpframe.kernels.coupled import stacked, terms_of
from gpframe.kernels.distances import Pairs
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Problem, Solver, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution, pick
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.numerics import left_out_together, rounding_floor

# The peak memory, in units of n² numbers and of the mean's basis.
_PEAK = 8.0


def grid_of(X: Tensor) -> Tensor:
    """For each of the user's rows and each output, the index of its stacked row, or -1."""
    numbers, rows = X[:, -2].unique(return_inverse=True)
    grid = torch.full((len(numbers), int(X[:, -1].max()) + 1), -1, device=X.device)
    grid[rows, X[:, -1].long()] = torch.arange(len(X), device=X.device)
    return grid


class Kronecker(Solver):
    """For one coupled term and perhaps one of noise, where each output has the same noise in every row."""

    quality = "exact"

    def check(self, problem: Problem) -> None:
        n, count = grid_of(problem.X).shape
        size, job = 8 * _PEAK * n * (n + count * problem.mean.size), f"An exact fit of {count} outputs on {n:,} rows"
        devices.require_memory(size, problem.X.device, job, "Use solver='neighbors' or 'sparse'")

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        self.check(problem)
        return KroneckerPlan(problem)


class KroneckerPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.grid = grid_of(problem.X)
        self.rows = problem.X[self.grid[:, 0]]
        self.floor = rounding_floor(len(problem.X), torch.float64, problem.rounding_margin)

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "KroneckerEvaluation":
        return KroneckerEvaluation(self, kernel, y, noise, need)


class KroneckerEvaluation(Factorization):
    plan: KroneckerPlan

    def __init__(self, plan: KroneckerPlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        (self.term, *self.noise_terms), self.need = terms_of(kernel), need
        self.linear = self.term.shape.linearize(Pairs(plan.rows, plan.rows))
        K, self.B = self.linear.value, self.term.coupling.between()
        linalg.require_factor(not (K.sum() + self.B.sum()).isfinite())
        self.floor = plan.floor * K.diagonal().mean() * self.B.diagonal()
        self.total = torch.hypot(noise[plan.grid[0]], self.floor)
        root = linalg.cholesky(sum((term.coupling.between() for term in self.noise_terms), self.total.diag()))
        whiten = torch.linalg.inv(root)
        (lam, self.Q), (s, axes) = torch.linalg.eigh(K), torch.linalg.eigh(whiten @ self.B @ whiten.mT)
        self.lam, self.s, self.V = lam.relu(), s.relu(), whiten.mT @ axes
        #: The precision of each turned entry.
        self.D = 1 / (self.lam[:, None] * self.s + 1)
        self._log_det = 2 * len(K) * root.diagonal().log().sum() - self.D.log().sum()

    def _turned(self, Z: Tensor) -> Tensor:
        """From (n, T, c) values."""
        return self.V.mT @ (self.Q.mT @ Z.flatten(1)).view_as(Z)

    def _stacked(self, table: Tensor) -> Tensor:
        return table.flatten(0, 1)[self.plan.grid.flatten().argsort()]

    def _solved(self, turned: Tensor) -> Tensor:
        return self._stacked((self.Q @ (self.V @ turned).flatten(1)).view_as(turned))

    def solve(self, B: Tensor) -> Tensor:
        return self._solved(self.D[..., None] * self._turned(B[self.plan.grid]))

    def log_det(self) -> Tensor:
        return self._log_det

    @functools.cached_property
    def _columns_turned(self) -> Tensor:
        return self._turned(self.problem.mean.columns(self.problem.X, self.y)[self.plan.grid])

    @functools.cached_property
    def regression(self) -> Regression:  # type: ignore[override]
        whitened = (self.D.sqrt()[..., None] * self._columns_turned).flatten(0, 1)
        return Regression(self.problem.mean, whitened.mT @ whitened)

    @functools.cached_property
    def _U_turned(self) -> Tensor:
        return self.D[..., None] * (self._columns_turned @ self.regression.transform)

    @functools.cached_property
    def U(self) -> Tensor:
        with torch.inference_mode(False):
            return self._solved(self._U_turned)

    def inverse_diagonal(self) -> Tensor:
        return self._stacked(self.Q.square() @ self.D @ self.V.square().mT)

    def gradient(self) -> Gradient:
        Q, V, D, turned, grid = self.Q, self.V, self.D, self._U_turned, self.plan.grid

        def between_outputs(weights: Tensor) -> Tensor:
            """The gradient in M of a term A ⊗ M of the covariance, where A has these eigenvalues."""
            weighted = (weights.sqrt()[:, None, None] * turned).transpose(0, 1).flatten(1)
            return 0.5 * V @ (weighted @ weighted.mT - (weights @ D).diag()) @ V.mT

        by_total = 0.5 * (self.U.square().sum(1) - self.inverse_diagonal())
        # The floor moves with the kernel's variance, and counts where the noise is no larger.
        by_log_floor = by_total[grid].sum(0) * self.floor.square() / self.total
        spread = Q @ (self.s.sqrt()[:, None] * turned).flatten(1)
        W = torch.addmm(spread @ spread.mT, Q * (D @ self.s), Q.mT, beta=0.5, alpha=-0.5)
        W.diagonal().add_(by_log_floor.sum() / self.linear.value.trace())
        by_B = between_outputs(self.lam) + (by_log_floor / self.B.diagonal()).diag()
        slopes = [term.coupling.derivatives() for term in (self.term, *self.noise_terms)]
        weights = [by_B, *(between_outputs(torch.ones_like(self.lam)) for _ in self.noise_terms)]
        by_couplings = [each.flatten(1) @ weight.flatten() for each, weight in zip(slopes, weights, strict=True)]
        information = self._average_information(slopes) if self.need is Need.CURVATURE else None
        share = self.noise / self.total[self.problem.X[:, -1].long()]
        return Gradient(torch.cat([self.linear.pull(W), *by_couplings]), by_total * share, self.U, information)

    def _average_information(self, slopes: list[Tensor]) -> Tensor:
        """½ (∂ᵢK α)ᵀ P (∂ⱼK α), from those columns in turned coordinates."""
        alpha, V, tangents = self._U_turned[..., -1], self.V, self.linear.tangents()
        # Only the directions between outputs that hold signal move with the shape's parameters.
        carried = (self.Q @ (alpha * self.s)).mT[..., None]
        by_shape = [torch.stack([tangent.apply(column) for column in carried], 1) for tangent in tangents]
        parts = [(self.Q.mT @ part.flatten(1)).view_as(part) for part in by_shape]
        last = (self.noise[self.plan.grid[0]] / self.total).diag()[None]
        for weighted, each in zip([self.lam[:, None] * alpha, alpha, alpha], [*slopes, last], strict=False):
            parts.append((weighted @ (V.mT @ each @ V).permute(1, 2, 0).flatten(1)).unflatten(1, (len(V), -1)))
        columns = torch.cat(parts, 2)
        absorbed = columns.flatten(0, 1).mT @ self._U_turned[..., :-1].flatten(0, 1)
        whitened = columns.mul_(self.D.sqrt()[..., None]).flatten(0, 1)
        return torch.addmm(whitened.mT @ whitened, absorbed, absorbed.mT, beta=0.5, alpha=-0.5)

    def posterior(self) -> Posterior:
        return KroneckerPosterior(self)


class KroneckerPosterior(Posterior):
    """A query shares no noise with the training rows, since those have every output already."""

    evaluation: KroneckerEvaluation

    def __init__(self, evaluation: KroneckerEvaluation) -> None:
        super().__init__(evaluation)
        own, grid = evaluation, evaluation.plan.grid
        del own.linear
        with torch.inference_mode(False):
            #: For each output, the weights of a query's covariances with the rows.
            self._weights, self._gains = (own.B @ own.U[grid]).transpose(0, 1).contiguous(), own.B @ own.V
        self.jitter = float((own.total - own.noise[grid[0]]).max())
        # Each output is asked about the same rows in turn, and the work on those is nearly all of the cost.
        self._latest: tuple[Tensor, dict[str, Tensor]] | None = None

    def row_cost(self) -> int:
        return len(self.evaluation.Q)

    def _known(self, X: Tensor, part: Contribution) -> dict[str, Tensor]:
        """Holds the rows' covariances with the training rows, and whatever else has been found of them."""
        own, inputs, latest = self.evaluation, X[:, :-2], self._latest
        reusable = part.whole and not X.requires_grad
        if reusable and latest and latest[0].shape == inputs.shape and latest[0].equal(inputs):
            return latest[1]
        cross = part.combine(lambda summand, rows: pick(own.term.shape, summand).matrix(rows, own.plan.rows), X)
        known = {"cross": cross}
        self._latest = (inputs.clone(), known) if reusable else None
        return known

    def predict(self, X: Tensor, uncertainty: Uncertainty, part: Contribution = WHOLE) -> Moments:
        own, outputs, known, spread = self.evaluation, X[:, -1].detach().long(), self._known(X, part), None
        cross, gains, present = known["cross"], self._gains[outputs], outputs.unique().tolist()
        kriged = functools.reduce(torch.add, ((outputs == t)[:, None] * (cross @ self._weights[t]) for t in present))
        if uncertainty is Uncertainty.VARIANCE:
            if "explained" not in known:
                known["explained"] = (cross @ own.Q).square() @ own.D
            spread = part.variance(own.kernel, X) - torch.linalg.vecdot(known["explained"], gains.square())
        elif uncertainty is Uncertainty.COVARIANCE:
            turned, spread = cross @ own.Q, own.kernel.matrix(X, X)
            for t in present:
                spread = spread - (outputs == t)[:, None] * (
                    turned @ (turned * ((gains * self._gains[t]) @ own.D.mT)).mT
                )
        return self.with_mean(X, part, kriged, spread)

    def sample_all(self, X: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        """Joint draws of every output at the user's rows X, shaped (count, T, len(X)), by T small covariances."""
        own, rows = self.evaluation, [stacked(X, t) for t in range(len(self._weights))]
        job, way_out = f"The covariance of {len(X):,} rows", "Ask for fewer rows at once"
        devices.require_memory(8 * _PEAK * len(X) * (len(X) + len(own.Q)), X.device, job, way_out)
        cross, prior = self._known(rows[0], WHOLE)["cross"], own.term.shape.matrix(rows[0], rows[0])
        turned, draws = cross @ own.Q, []
        for s, precisions in zip(own.s, own.D.mT, strict=True):
            root = s.sqrt() * linalg.jittered_root(prior - (turned * (s * precisions)) @ turned.mT)
            draws.append(X.new_tensor(rng.standard_normal((count, len(X)))) @ root.mT)
        basis = self.problem.mean.basis(torch.stack(rows)).flatten(0, 1)
        mean, root = self.regression.predict(basis, (cross @ self._weights).flatten(0, 1))
        levels = mean + X.new_tensor(rng.standard_normal((count, root.shape[1]))) @ root.mT
        return levels.view(count, len(rows), -1) + torch.linalg.solve(own.V.mT, torch.stack(draws, 1))

    def _noise(self) -> Tensor:
        return self.evaluation.total[self.problem.X[:, -1].long()]

    def leave_one_out(self) -> Moments:
        own = self.evaluation
        precision = own.inverse_diagonal() - linalg.outer(own.U[:, :-1])
        return Moments(own.y - own.U[:, -1] / precision, 1 / precision - self._noise())

    def leave_sets_out(self, sets: Tensor) -> Moments:
        """The same without the rest of each user's row. Those are the only sets that it takes."""
        own = self.evaluation
        blocks = (own.V * (own.Q.square() @ own.D)[:, None]) @ own.V.mT
        return left_out_together(blocks, sets, own.U, own.y, self._noise())
