"""The exact solver for outputs that share all their rows, at the cost of one output's eigendecomposition.

With n rows and T outputs, the covariance is K ⊗ B + I ⊗ Σ. Let K = Q diag(λ) Qᵀ, and let V make VᵀΣV the identity and
VᵀBV = diag(s). Then an n×T table Z of values becomes QᵀZV, whose entries are independent with variances λᵢsⱼ + 1
(Rakitsch, Lippert, Borgwardt and Stegle, 2013). Names that end in ``_turned`` are in those coordinates.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.kernels.base import Kernel
from gpframe.kernels.coupled import stacked, terms_of
from gpframe.kernels.distances import Pairs
from gpframe.kernels.tangents import Linearization, Tangent
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import Gradient, Need, Plan, Posterior, Problem, Solver, Uncertainty
from gpframe.solvers.contributions import WHOLE, Contribution, pick
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.latest import Latest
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


@dataclass(frozen=True)
class _Spectrum:
    """K at some values of its hyperparameters, and its eigendecomposition."""

    params: list[float]
    linear: Linearization
    variance: Tensor
    lam: Tensor
    Q: Tensor


class KroneckerPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.grid = grid_of(problem.X)
        self.order, self.rows = self.grid.flatten().argsort(), problem.X[self.grid[:, 0]]
        self.floor = rounding_floor(len(problem.X), torch.float64, problem.rounding_margin)
        #: While this is set, K's hyperparameters get no derivatives, and a step needs no product of n×n matrices.
        self.holds_shape = False
        # Every output's mean has the same few columns, so the basis is those times a small array of weights.
        H = problem.mean.basis(problem.X)[self.grid]
        self.columns = torch.linalg.svd(H[:, 0], full_matrices=False).U[:, : H.shape[2] // H.shape[1]]
        self.weights = (self.columns.mT @ H.flatten(1)).view(self.columns.shape[1], *H.shape[1:])
        self.offset = H @ problem.mean.coefficients
        self.clear_cache()

    def clear_cache(self) -> None:
        self._latest: _Spectrum | None = None

    def spectrum(self, shape: Kernel) -> _Spectrum:
        if not (latest := self._latest) or latest.params != shape.bound_params().tolist():
            linear = shape.linearize(Pairs(self.rows, self.rows))
            linalg.require_factor(not linear.value.sum().isfinite())
            lam, Q = torch.linalg.eigh(linear.value)
            variance = linear.value.diagonal().mean()
            latest = _Spectrum(shape.bound_params().tolist(), linear, variance, lam.relu(), Q)
            self._latest = latest if self.holds_shape else None
        return latest

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "KroneckerEvaluation":
        return KroneckerEvaluation(self, kernel, y, noise, need)


class KroneckerEvaluation(Factorization):
    plan: KroneckerPlan

    def __init__(self, plan: KroneckerPlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        (self.term, *self.noise_terms), self.need = terms_of(kernel), need
        spectrum, self.B = plan.spectrum(self.term.shape), self.term.coupling.between()
        self._linear: Linearization | None = spectrum.linear
        self.lam, self.Q, self.floor = spectrum.lam, spectrum.Q, plan.floor * spectrum.variance * self.B.diagonal()
        self.total = torch.hypot(noise[plan.grid[0]], self.floor)
        root = linalg.cholesky(sum((term.coupling.between() for term in self.noise_terms), self.total.diag()))
        whiten = torch.linalg.inv(root)
        linalg.require_factor(not (whitened := whiten @ self.B @ whiten.mT).sum().isfinite())
        s, axes = torch.linalg.eigh(whitened)
        self.s, self.V = s.relu(), whiten.mT @ axes
        #: The precision of each turned entry.
        self.D = 1 / (self.lam[:, None] * self.s + 1)
        self._log_det = 2 * len(self.Q) * root.diagonal().log().sum() - self.D.log().sum()

    def _turned(self, Z: Tensor) -> Tensor:
        """From (n, T, c) values."""
        return self.V.mT @ (self.Q.mT @ Z.flatten(1)).view_as(Z)

    def _stacked(self, table: Tensor) -> Tensor:
        return table.flatten(0, 1)[self.plan.order]

    def _solved(self, turned: Tensor) -> Tensor:
        return self._stacked((self.Q @ (self.V @ turned).flatten(1)).view_as(turned))

    def solve(self, B: Tensor) -> Tensor:
        return self._solved(self.D[..., None] * self._turned(B[self.plan.grid]))

    def log_det(self) -> Tensor:
        return self._log_det

    @functools.cached_property
    def _columns_turned(self) -> Tensor:
        plan = self.plan
        basis = torch.tensordot(self.Q.mT @ plan.columns, self.V.mT @ plan.weights, 1)
        return torch.cat([basis, self._turned((self.y[plan.grid] - plan.offset)[..., None])], 2)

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

    def inverse_blocks(self) -> Tensor:
        """The block of K⁻¹ among each row's outputs."""
        return (self.V * (self.Q.square() @ self.D)[:, None]) @ self.V.mT

    def gradient(self) -> Gradient:
        """While the plan holds the shape, each row gets its output's average gradient in the noise."""
        V, turned, grid, held = self.V, self._U_turned, self.plan.grid, self.plan.holds_shape

        def between_outputs(weights: Tensor) -> Tensor:
            """The gradient in M of a term A ⊗ M of the covariance, where A has these eigenvalues."""
            weighted = (weights.sqrt()[:, None, None] * turned).transpose(0, 1).flatten(1)
            return 0.5 * V @ (weighted @ weighted.mT - (weights @ self.D).diag()) @ V.mT

        by_noise_matrix = between_outputs(torch.ones_like(self.lam))
        # The floor moves with the kernel's variance, and counts where the noise is no larger.
        by_log_floor = by_noise_matrix.diagonal() * self.floor.square() / self.total
        by_B = between_outputs(self.lam) + (by_log_floor / self.B.diagonal()).diag()
        slopes = [term.coupling.derivatives() for term in (self.term, *self.noise_terms)]
        by_couplings = [each.flatten(1) @ W.flatten() for each, W in zip(slopes, (by_B, by_noise_matrix), strict=False)]
        tangents: list[Tangent] = []
        if held:
            by_shape, U = torch.zeros_like(self.term.shape.bound_params()), self._solved(turned[..., -1:])
            by_total = self._stacked(by_noise_matrix.diagonal().expand(grid.shape) / len(grid))
        else:
            (by_shape, tangents), U = self._shape_gradient(by_log_floor.sum()), self.U
            by_total = 0.5 * (U.square().sum(1) - self._stacked(self.inverse_blocks().diagonal(0, 1, 2)))
        information = self._average_information(tangents, slopes) if self.need is Need.CURVATURE else None
        share = self.noise / self.total[self.problem.X[:, -1].long()]
        return Gradient(torch.cat([by_shape, *by_couplings]), by_total * share, U, information)

    def _shape_gradient(self, by_log_floor: Tensor) -> tuple[Tensor, list[Tangent]]:
        Q, linear = self.Q, self._linear or self.term.shape.linearize(Pairs(self.plan.rows, self.plan.rows))
        spread = (self.U[self.plan.grid].mT @ (torch.linalg.inv(self.V).mT * self.s.sqrt())).flatten(1)
        W = torch.addmm(spread @ spread.mT, Q * (self.D @ self.s), Q.mT, beta=0.5, alpha=-0.5)
        W.diagonal().add_(by_log_floor / linear.value.trace())
        tangents = linear.tangents() if self.need is Need.CURVATURE else []
        return linear.pull(W), tangents

    def _average_information(self, tangents: list[Tangent], slopes: list[Tensor]) -> Tensor:
        """½ (∂ᵢK α)ᵀ P (∂ⱼK α).

        In turned coordinates, column j of every ∂ᵢK α is a weighted sum of the same few vectors, whose products are
        found once. Those are α's columns, λ times them, and column j for each hyperparameter of K.
        """
        alpha, V, count = self._U_turned[..., -1], self.V, len(self.V)
        size = len(self.term.shape.bound_params())
        by_shape = alpha.new_zeros(len(alpha), count, size)
        if tangents:
            columns = (self.Q @ (alpha * self.s)).mT[..., None]
            by_shape = torch.stack([torch.cat([t.apply(v) for t in tangents], 1) for v in columns], 1)
            by_shape = (self.Q.mT @ by_shape.flatten(1)).view_as(by_shape)
        common = torch.cat([self.lam[:, None] * alpha, alpha], 1)
        vectors = torch.cat([by_shape.transpose(0, 1), common.expand(count, -1, -1)], 2)
        by_B, *by_terms = [(V.mT @ each @ V).permute(2, 1, 0) for each in slopes]
        added = (V.mT * (self.noise[self.plan.grid[0]] / self.total) @ V)[..., None]
        by_noise = torch.cat([*by_terms, added], 2)
        weights = alpha.new_zeros(count, size + 2 * count, size + by_B.shape[2] + by_noise.shape[2])
        weights[:, :size, :size] = torch.eye(size, dtype=V.dtype, device=V.device)
        weights[:, size:-count, size : size + by_B.shape[2]], weights[:, -count:, -by_noise.shape[2] :] = by_B, by_noise
        whole = weights.flatten(0, 1).mT @ ((vectors * self.D.mT[..., None]).mT @ vectors @ weights).flatten(0, 1)
        absorbed = weights.flatten(0, 1).mT @ (vectors.mT @ self._U_turned[..., :-1].transpose(0, 1)).flatten(0, 1)
        return torch.addmm(whole, absorbed, absorbed.mT, beta=0.5, alpha=-0.5)

    def posterior(self) -> Posterior:
        self._linear = None
        return KroneckerPosterior(self)


class KroneckerPosterior(Posterior):
    """A query shares no noise with the training rows, since those have every output already."""

    evaluation: KroneckerEvaluation

    def __init__(self, evaluation: KroneckerEvaluation) -> None:
        super().__init__(evaluation)
        own, grid = evaluation, evaluation.plan.grid
        with torch.inference_mode(False):
            #: For each output, the weights of a query's covariances with the rows.
            self._weights, self._gains = (own.B @ own.U[grid]).transpose(0, 1).contiguous(), own.B @ own.V
        self.jitter = float((own.total - own.noise[grid[0]]).max())
        self._latest = Latest[dict[str, Tensor]]()

    def row_cost(self) -> int:
        return len(self.evaluation.Q)

    def _known(self, X: Tensor, part: Contribution) -> dict[str, Tensor]:
        """Holds the rows' covariances with the training rows, and whatever else has been found of them."""
        shape, others = self.evaluation.term.shape, self.evaluation.plan.rows

        def work() -> dict[str, Tensor]:
            return {"cross": part.combine(lambda summand, rows: pick(shape, summand).matrix(rows, others), X)}

        return self._latest.get(X[:, :-2], work) if part.whole and not X.requires_grad else work()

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
        """By T small covariances."""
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
        precision = own.inverse_blocks().diagonal(0, 1, 2).flatten()[own.plan.order] - linalg.outer(own.U[:, :-1])
        return Moments(own.y - own.U[:, -1] / precision, 1 / precision - self._noise())

    def leave_sets_out(self, sets: Tensor) -> Moments:
        """The only sets that it takes are the user's rows."""
        own = self.evaluation
        return left_out_together(own.inverse_blocks(), sets, own.U, own.y, self._noise())
