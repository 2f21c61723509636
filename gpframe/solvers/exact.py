"""The exact solver: one Cholesky factorisation, in one n×n buffer.

Nothing differentiates through the factorisation. With P the precision of y and α = Py, the gradient of
the log marginal likelihood is Σ W ∘ ∂K for W = (ααᵀ - P)/2, which the kernel works out a tile at a time.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from gpframe import devices, linalg
from gpframe.data.inputs import require_count
from gpframe.kernels.base import Kernel
from gpframe.kernels.tangents import Linearization
from gpframe.means import Regression
from gpframe.moments import Moments
from gpframe.solvers.base import (
    Gradient,
    Need,
    Plan,
    Posterior,
    Problem,
    Solver,
    Targets,
    climb_doubling,
)
from gpframe.solvers.dense import DensePosterior
from gpframe.solvers.factorization import Factorization
from gpframe.solvers.numerics import left_out_together, random_signs, rounding_floor
from gpframe.solvers.tiles import Tile, lower_triangle
from gpframe.solvers.triangle import Triangle
from gpframe.solvers.tuning import Fit, Tuner

# The peak memory of the buffer, the tiles and the panels together, in units of n² numbers.
_PEAK = 1.25
# Tiles are kept from the value for the derivatives while they hold no more numbers than this. Beyond it,
# the memory traffic costs more than building them again.
_KEPT_NUMBERS = 2**22
# A non-Gaussian likelihood factorises the same tiles many times, so keeping them pays up to this many numbers.
_KEPT_NUMBERS_LATENT = 2**25
# Rows are left out this many at a time: enough for a solve to run at full speed, and little memory beside the factor.
_HELD_OUT_AT_ONCE = 256
# With fewer rows, factorising again takes a fraction of the time that reading the rest of the file does.
_FEWEST_ROWS_SAVED = 200
# Two kernels of one formula that agree among this many rows are taken to be the same.
_PROBED_ROWS = 8
#: How the names of the factor's pieces begin in a posterior's state. It can be restored without them.
FACTOR = "factor/"


@dataclass(frozen=True, eq=False, repr=False)
class Exact(Solver):
    """Exact inference, in O(n³) time and n² numbers of memory.

    Args:
        tuning_rows: Learn the hyperparameters from a random subset of this size. Predictions use all the rows.
    """

    quality = "exact"
    tuning_rows: int | None = None

    def __post_init__(self) -> None:
        if self.tuning_rows is not None:
            require_count(self.tuning_rows, "tuning_rows", 2)

    def pilot_rows(self, problem: Problem) -> int:
        rows = self.tuning_rows or problem.rows
        return problem.rows if rows >= problem.rows else min(rows, super().pilot_rows(problem))

    def tune(self, tuner: Tuner, start: Fit) -> Fit:
        return climb_doubling(tuner, Exact(), self.tuning_rows or tuner.problem.rows, start)

    def score(self, tuner: Tuner, start: Fit) -> Fit:
        return tuner.climb(Exact(), max((self.tuning_rows or tuner.problem.rows) // 2, start.rows), start)

    def check(self, problem: Problem) -> None:
        n = len(problem.X)
        way_out = "Use solver='auto', 'neighbors' or 'sparse'" + ", or halve it with dtype='float32'" * (
            problem.dtype == torch.float64
        )
        size = _PEAK * n * n * problem.dtype.itemsize
        devices.require_memory(size, problem.X.device, f"An exact fit of {n:,} rows", way_out)

    def prepare(self, problem: Problem, state: Mapping[str, Tensor] | None = None) -> Plan:
        self.check(problem)
        return ExactPlan(problem)


class ExactPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        matrices = sum(1 for _ in problem.kernel.walk()) + problem.kernel.linearization_cost()
        self.keeps = len(problem.X) ** 2 * matrices / 2 <= (_KEPT_NUMBERS_LATENT if problem.latent else _KEPT_NUMBERS)
        self.floor = rounding_floor(len(problem.X), problem.dtype, problem.rounding_margin)
        self.clear_cache()

    def clear_cache(self) -> None:
        # A used-up evaluation leaves its buffer here. Fresh pages can cost as much as the factorisation.
        self.cache: dict[str, Tensor] = {}
        self._tiles: list[Tile] = []
        self._columns: tuple[Tensor, Tensor] | None = None
        self._latest: tuple[list[float], list[Linearization]] | None = None

    def known_tiles(self, kernel: Kernel) -> list[Linearization]:
        """The kernel's tiles, if they are kept for a latent function's next factorisation."""
        if not (self.problem.latent and self.keeps):
            return []
        key = kernel.bound_params().tolist()
        if not (latest := self._latest) or latest[0] != key:
            latest = self._latest = None  # So that two sets are never held at once.
            self._latest = latest = key, [kernel.linearize(tile.pairs) for tile in self.tiles()]
        return latest[1]

    @functools.cached_property
    def probes(self) -> Tensor | None:
        return random_signs(self.problem, len(self.problem.X))

    def tiles(self) -> Iterable[Tile]:
        if self._tiles:
            return self._tiles
        tiles = lower_triangle(self.problem.X.detach())
        self._tiles = list(tiles) if self.keeps else []
        return self._tiles or tiles

    def columns(self, y: Tensor) -> Tensor:
        if (known := self._columns) is None or known[0] is not y:
            known = self._columns = y, self.problem.mean.columns(self.problem.X.detach(), y)
        return known[1]

    def evaluate(self, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> "ExactEvaluation":
        return ExactEvaluation(self, kernel, y, noise, need)

    def restore(self, params: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> Posterior:
        # A latent function's predictions all need the factor, so there is nothing to gain by putting it off.
        if not state or (self.problem.latent and not _panels(state)):
            return super().restore(params, targets, state)
        factors = _SavedFactors(self, params, targets, state)
        return ExactPosterior(self.problem, factors.kernel, factors, state["noise"], float(state["jitter"]))


def noisy_covariance(problem: Problem, params: Tensor, noise: Tensor) -> Tensor:
    K = problem.kernel.bind(params).matrix(problem.X, problem.X)
    return K + torch.diag(torch.hypot(noise, rounding_floor(len(K), K.dtype, problem.rounding_margin) * K.diagonal()))


def log_density(problem: Problem, params: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """The same value by ordinary autograd, for callers who need second derivatives."""
    L = Triangle((linalg.cholesky(noisy_covariance(problem, params, noise)),))
    return _Factors(problem, L, y, problem.mean.columns(problem.X, y)).value


class _Factors:
    def __init__(self, problem: Problem, L: Triangle, y: Tensor, columns: Tensor) -> None:
        self.L, self.y = L, y
        self.whitened = L.solve(columns)
        half_log_det = L.half_log_det()
        self.gram = self.whitened.mT @ self.whitened
        self.regression = Regression(problem.mean, self.gram)
        constant = 0.5 * y.shape[0] * math.log(2 * math.pi)
        self.value = (
            self.regression.value - (half_log_det if half_log_det.requires_grad else half_log_det.item()) - constant
        )

    @functools.cached_property
    def U(self) -> Tensor:
        """P is K⁻¹ less the outer products of all its columns but the last, which is α."""
        with torch.inference_mode(False):
            # It lies column by column however many bands there are, and so does a model file's.
            return self.L.solve_transposed(self.whitened @ self.regression.transform).mT.contiguous().mT


def _panels(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(FACTOR): panel for name, panel in state.items() if name.startswith(FACTOR)}


class _SavedFactors(_Factors):
    """From :meth:`ExactPosterior.state`. If the file left the factor out, it is found when a variance needs it."""

    def __init__(self, plan: ExactPlan, params: Tensor, targets: Targets, state: Mapping[str, Tensor]) -> None:
        self._source, self.kernel = (plan, params, targets), plan.problem.kernel.bind(params)
        self.y, self.U, self.gram, self.value = targets.y, state["U"].mT, state["gram"], float(state["value"])
        self.regression = Regression(plan.problem.mean, self.gram)
        if panels := _panels(state):
            self.L = Triangle.unpacked(panels)

    @functools.cached_property
    @devices.without_autocast
    def L(self) -> Triangle:  # type: ignore[override]
        plan, params, targets = self._source
        with torch.inference_mode(False):
            posterior = cast(ExactPosterior, plan.at(params, targets).posterior())
        plan.clear_cache()
        return posterior.factors.L


class ExactEvaluation(Factorization):
    plan: ExactPlan

    def __init__(self, plan: ExactPlan, kernel: Kernel, y: Tensor, noise: Tensor, need: Need) -> None:
        super().__init__(plan, kernel, y, noise)
        self.need, known = need, plan.known_tiles(kernel)
        self._kept: list[Linearization] = []
        if (K := plan.cache.pop("buffer", None)) is None:
            K = y.new_empty(y.shape * 2, dtype=self.problem.dtype)
        for index, tile in enumerate(plan.tiles()):
            linear = known[index] if known else self.kernel.linearize(tile.pairs)
            tile.of(K).copy_(linear.value)
            if plan.keeps and need is not Need.VALUE:
                self._kept.append(linear)
        # hypot is a smooth maximum: noise well above the floor is left as it is, to the last digit.
        diagonal = K.diagonal()
        self._floor = diagonal.double() * plan.floor
        self._total = torch.hypot(self.noise, self._floor)
        diagonal.add_(self._total)
        L, code = linalg.try_cholesky(K)
        self._factors = _Factors(self.problem, Triangle((L,)), y, plan.columns(y))
        linalg.require_factor(code.item() or not math.isfinite(self._factors.value))
        self._inverse: Tensor | None = None
        self.value, self.regression = float(self._factors.value), self._factors.regression

    @property
    def U(self) -> Tensor:
        return self._factors.U

    def posterior(self) -> Posterior:
        assert self._inverse is None, "the factor has been overwritten"
        jitter = float((self._total - self.noise).max())
        return ExactPosterior(self.problem, self.kernel, self._factors, self._total, jitter)

    def _invert(self) -> Tensor:
        if self._inverse is None:
            _ = self._factors.U  # While there is still a factor to solve with.
            self._inverse = linalg.invert_(self._factors.L.bands[0])
        return self._inverse

    def solve(self, B: Tensor) -> Tensor:
        L = self._factors.L
        return L.solve_transposed(L.solve(B)) if self._inverse is None else self._inverse @ B

    def variances(self) -> Tensor:
        precision = self._invert().diagonal() - linalg.outer(self._factors.U[:, :-1])
        return self._total * (1 - self._total * precision)

    def rough_gradient(self) -> Gradient:
        return self.gradient(rough=True)

    def shifted_gradient(self, shift: Tensor) -> Gradient:
        return self.gradient(shift=shift)

    def gradient(self, rough: bool = False, shift: Tensor | None = None) -> Gradient:
        L, U = self._factors.L.bands[0], self._factors.U
        alpha, left = U[:, -1:], U.to(L.dtype)
        probes = self.plan.probes if rough and self._inverse is None else None
        if probes is None:
            inverse, right = self._invert(), left
            twice_diagonal = torch.linalg.vecdot(U, U) - inverse.diagonal()
        else:
            # For random signs ε and v = L⁻ᵀε, the mean of vvᵀ is K⁻¹: O(n²) a probe, against the inverse's O(n³).
            inverse, V = None, torch.linalg.solve_triangular(L, probes, upper=False, left=False).mT
            left, right = torch.cat([left, V], 1), torch.cat([left, -V], 1)
            twice_diagonal = torch.linalg.vecdot(left, right).double()
        if shift is not None:
            left, right = torch.column_stack([left, shift, alpha]), torch.column_stack([right, alpha, shift])
        del self._factors, self._inverse
        by_total = twice_diagonal / self._total

        X, by_tile = self.problem.X, []
        by_X = torch.zeros_like(X) if X.requires_grad else None
        dK_alpha = alpha.new_zeros(alpha.shape[0], self.kernel.num_params()) if self.need is Need.CURVATURE else None
        for tile in self.plan.tiles():
            linear = self._kept.pop(0) if self._kept else self.kernel.linearize(tile.pairs)
            W = tile.weights(left, right, inverse)
            if tile.columns.stop == tile.rows.stop:
                # The floor moves with K's diagonal, which therefore weighs a little more.
                W.diagonal(tile.mirrored).addcmul_(
                    by_total[tile.rows], self._floor[tile.rows], value=self.plan.floor / 2
                )
            if by_X is not None:
                with torch.enable_grad():
                    by_X += linalg.pullback(self.kernel(*tile.sides(X, X)), W, [X])[0]
            if dK_alpha is not None and (tangents := linear.tangents()):
                tile.add_products_(dK_alpha, tangents, alpha)
            by_tile.append(linear.pull(W))

        information = None
        if dK_alpha is not None:
            dK_alpha = torch.cat([dK_alpha, alpha * (self.noise / self._total).unsqueeze(1)], 1)
            information = _average_information(dK_alpha, U, L, inverse)
        self.plan.cache["buffer"] = L
        by_noise = by_total.mul_(self.noise).mul_(0.5)
        return Gradient(sum(by_tile[1:], by_tile[0]), by_noise, U, information, probes is not None, by_X)


def _average_information(dK_alpha: Tensor, U: Tensor, L: Tensor, inverse: Tensor | None) -> Tensor:
    """½ (∂ᵢK α)ᵀ P (∂ⱼK α), from the columns ∂ᵢK α. It costs only O(n²) a parameter."""
    if inverse is None:
        whitened = torch.linalg.solve_triangular(L, dK_alpha.to(L.dtype), upper=False).double()
        whole = whitened.mT @ whitened
    else:
        whole = (dK_alpha.mT.to(L.dtype) @ inverse).double() @ dK_alpha
    absorbed = dK_alpha.mT @ U[:, :-1]
    return torch.addmm(whole, absorbed, absorbed.mT, beta=0.5, alpha=-0.5)


class ExactPosterior(DensePosterior):
    kernel: Kernel
    factors: _Factors

    def __init__(self, problem: Problem, kernel: Kernel, factors: _Factors, noise: Tensor, jitter: float) -> None:
        self.problem, self.kernel, self.factors, self.noise, self.jitter = problem, kernel, factors, noise, jitter
        self.regression = factors.regression

    def log_marginal_likelihood(self) -> float:
        return float(self.factors.value)

    def nbytes(self) -> int:
        return len(self.noise) ** 2 * self.problem.dtype.itemsize

    def state(self) -> dict[str, Tensor]:
        factors, number, X = self.factors, self.noise.new_tensor, self.problem.X[:_PROBED_ROWS]
        # An update moves the origin of a linear term, which a loaded model would use, but not that of this kernel.
        if not torch.equal(self.kernel.matrix(X, X), self.problem.kernel.bind(self.kernel.bound_params()).matrix(X, X)):
            return {}
        found = {"U": factors.U.mT, "gram": factors.gram, "noise": self.noise}
        found |= {"value": number(float(factors.value)), "jitter": number(self.jitter)}
        if len(self.noise) >= _FEWEST_ROWS_SAVED and "L" in vars(factors):
            found |= {FACTOR + name: panel for name, panel in factors.L.packed().items()}
        return found

    def _inverse(self) -> Tensor:
        way_out = "Use solver='neighbors'"
        devices.require_memory(_PEAK * self.nbytes(), self.noise.device, "Leaving each row out", way_out)
        return linalg.invert_(self.factors.L.dense())

    @functools.cached_property
    def _precisions(self) -> Tensor:
        """The diagonal of P."""
        L = self.factors.L
        with torch.inference_mode(False):
            diagonal = linalg.inverse_diagonal(L.bands[0] if len(L.bands) == 1 else L.dense())
            return diagonal - linalg.outer(self.factors.U[:, :-1])

    def leave_one_out(self) -> Moments:
        precision = self._precisions
        return Moments(self.factors.y - self.factors.U[:, -1] / precision, 1 / precision - self.noise)

    def leave_sets_out(self, sets: Tensor) -> Moments:
        blocks = self._inverse()[sets[:, :, None], sets[:, None]].double()
        return left_out_together(blocks, sets, self.factors.U, self.factors.y, self.noise)

    def held_out(self, rows: Tensor) -> Moments:
        U, n = self.factors.U[rows], len(self.noise)
        columns = (torch.nn.functional.one_hot(some, n).mT.double() for some in rows.split(_HELD_OUT_AT_ONCE))
        precision = torch.cat([self.factors.L.solve(unit).square().sum(0) for unit in columns])
        precision = precision - linalg.outer(U[:, :-1])
        return Moments(self.factors.y[rows] - U[:, -1] / precision, 1 / precision - self.noise[rows])

    @torch.no_grad()
    def extended(
        self, problem: Problem, targets: Targets, X: Tensor, added: Targets, plan: Plan | None = None
    ) -> Posterior:
        Exact().check(replace(problem, X=X))
        below = self.factors.L.solve(self.kernel.matrix(X, self.problem.X).mT).mT
        corner = self.kernel.matrix(X, X)
        noise = torch.hypot(
            added.noise, rounding_floor(len(problem.X), problem.dtype, problem.rounding_margin) * corner.diagonal()
        )
        corner = linalg.cholesky(torch.addmm(corner + torch.diag(noise), below, below.mT, alpha=-1))
        L = self.factors.L.with_band(torch.cat([below, corner], 1).to(problem.dtype))
        factors = _Factors(problem, L, targets.y, problem.mean.columns(problem.X, targets.y))
        return ExactPosterior(problem, self.kernel, factors, torch.cat([self.noise, noise]), self.jitter)
