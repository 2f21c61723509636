"""The gradient of the log marginal likelihood, and its average information.

Nothing differentiates through the filter. The smoother gives the gradient in each row's h, A and Q in closed form
(Koopman and Shephard, 1992), and autograd carries that through the kernels' own forms. The symbols are those of
:mod:`.kalman` and :mod:`.factors`, and x = m + Pr is the smoothed state.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gpframe import linalg
from gpframe.solvers.base import Gradient
from gpframe.solvers.state_space import stacks
from gpframe.solvers.state_space.factors import Factors
from gpframe.solvers.state_space.kalman import Smoothed, prior_times
from gpframe.solvers.state_space.scans import Chain
from gpframe.solvers.state_space.stacks import times
from gpframe.solvers.state_space.system import following, terms_of

# Curvature holds d + 1 numbers for each row and parameter. Beyond this many in all, the optimiser does without it.
_CURVATURE_NUMBERS = 2**26


def gradient(factors: Factors, curvature: bool, in_X: bool, shift: Tensor | None = None) -> Gradient:
    """In time order. With ``shift``, the kernel's gradient includes that of shiftᵀKα."""
    system, X, total = factors.system, factors.X, factors.total
    m, params = system.feature_count, system.kernel.bound_params().clone().requires_grad_()
    with torch.enable_grad():
        kernel = factors.problem.kernel.bind(params)
        terms = terms_of(kernel)
    columns, starts = factors.mixed()
    # The gradient in K is (C⁻¹ columns · pairing · columnsᵀ C⁻¹ - C⁻¹)/2.
    count, of_features = columns.shape[1], -factors.mixing[:m].mT
    pairing = None
    if shift is not None:
        moved = (prior_times(system, X, shift) + total * shift)[:, None]
        columns, starts = torch.cat([columns, moved], 1), torch.cat([starts, factors.filter.whiten(moved).starts], 2)
        pairing = torch.diag(X.new_tensor([1.0] * count + [0.0]))
        pairing[-1, -2] = pairing[-2, -1] = 1
        of_features = pairing @ torch.cat([of_features, shift[None] @ system.features(X)])

    fits = len(X) * (system.size + 1) * len(params) <= _CURVATURE_NUMBERS
    information = _Information(factors, len(params)) if curvature and fits else None
    by_params, by_X = torch.zeros_like(params), torch.zeros_like(X) if in_X else None
    U, by_noise = X.new_empty(len(X), count - m), torch.empty_like(total)
    for smoothed in factors.filter.smooth(columns, starts):
        rows, solved = smoothed.segment.rows, smoothed.solved[:, 0]
        U[rows] = solved[:, m:count]
        by_total = (linalg.outer(solved[:, :count]) - smoothed.precisions()) / (2 * total[rows])
        by_noise[rows] = by_total * factors.noise[rows]
        near = X[rows.start : rows.stop + 1].detach().requires_grad_(in_X)
        leaves, own = [params, near][: 1 + in_X], slice(0, rows.stop - rows.start)
        x = times(smoothed.segment.P, smoothed.r[:-1], smoothed.m[:-1])
        by_h, by_A, by_Q, by_start = _state_gradients(smoothed, x, pairing)
        by_features = solved @ of_features
        if information:
            information.begin(smoothed, x, count - 1)
        with torch.enable_grad():
            here, after = near[own], following(near, own)
            variances = kernel.diag(here)
            # The floor under the noise moves with the prior variances.
            found = [_Pullback([variances], [by_total * factors.floor**2 * variances.detach()], leaves).gradients]
            for index, term in enumerate(terms):
                block = term.at(here, after)
                if motion := block.motion:
                    s = system.states[index]
                    outputs = [block.h, motion.A, motion.Q, motion.P[:1]]
                    weights = [by_h[..., s], by_A[:, s, s], by_Q[:, s, s], by_start[:, s, s]]
                else:
                    outputs, weights = [block.h], [by_features[:, None, system.weights[index]]]
                pullback = _Pullback(outputs, weights, leaves, again=information is not None)
                found.append(pullback.gradients)
                if information:
                    information.add(index, pullback.tangents(term.entries))
        by_params += sum(gradients[0].detach() for gradients in found)
        if by_X is not None:
            by_X[rows.start : rows.stop + 1] += sum(gradients[1].detach() for gradients in found)
        if information:
            information.end()
    del columns
    return Gradient(by_params, by_noise, U, information.matrix(U[:, -1]) if information else None, X=by_X)


def _state_gradients(smoothed: Smoothed, x: Tensor, pairing: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In each row's h, A and Q, and in the covariance of the very first state."""
    segment, r, N = smoothed.segment, smoothed.r, smoothed.N
    paired_x, paired_r = (M if pairing is None else stacks.arranged(M @ pairing, segment.size) for M in (x, r))
    by_h = times(times(smoothed.KN, segment.F, -segment.h / segment.S), segment.P, times(smoothed.solved, paired_x.mT))
    by_A = times(r[1:], paired_x.mT).sub_(times(times(N[1:], segment.F), segment.P))
    by_covariance = times(r, paired_r.mT).sub_(N).mul_(0.5)
    return by_h, by_A, by_covariance[1:], by_covariance[:1] * (segment.rows.start == 0)


class _Pullback:
    """The gradients of Σ weights ∘ outputs in the leaves, of which the first is the kernel's parameters.

    That is linear in the weights, so differentiating it ``again`` gives the outputs' own derivatives. Finite
    differences would not do: a tiny change of a period turns a season's phase right round at a raw timestamp.
    """

    def __init__(self, outputs: list[Tensor], weights: list[Tensor], leaves: list[Tensor], again: bool = False) -> None:
        self._weights = {
            place: weight.sum_to_size(output.shape).detach().requires_grad_(again)
            for place, (output, weight) in enumerate(zip(outputs, weights, strict=True))
            if output.requires_grad
        }
        self.gradients = [torch.zeros_like(leaf) for leaf in leaves]
        if self._weights:
            total = sum(linalg.seeded(outputs[place], weight) for place, weight in self._weights.items())
            self.gradients = list(
                torch.autograd.grad(total, leaves, retain_graph=True, create_graph=again, materialize_grads=True)  # type: ignore[arg-type]
            )

    def tangents(self, entries: Sequence[int]) -> Iterator[tuple[int, list[Tensor | None]]]:
        """For each of these parameters, the derivatives of h, A, Q and P, or None for those that have none."""
        for entry in entries if self.gradients[0].requires_grad else ():
            weights = list(self._weights.values())
            with torch.enable_grad():
                slope = self.gradients[0][entry]
            found = torch.autograd.grad(slope, weights, retain_graph=True, allow_unused=True)
            yield entry, list(map(dict(zip(self._weights, found, strict=True)).get, range(4)))


class _Information:
    """½ (∂ᵢK α)ᵀ P (∂ⱼK α), from the innovations of the columns ∂ᵢK α, which are never formed.

    With δ for a derivative, such a column is the sum of three parts: e = δh x in each row, the readout of a state that
    is pushed by f = δA x + δQ r at each step, and the rows' covariance with Σ gᵀx for g = δAᵀr + δhᵀα. Its innovations
    are e + h(μ + Pρ), where ρ = g + Aᵀρ runs backwards with the smoother, and μ ← F(μ + Pg) + f - Ke runs forwards.
    """

    def __init__(self, factors: Factors, count: int) -> None:
        self.factors, self.count, system, X = factors, count, factors.system, factors.X
        self._rho, self._mu = (X.new_zeros(1, system.size, count) for _ in range(2))
        self._pushes: list[Tensor] = []
        # The last column is for the noise.
        self._innovations = X.new_empty(count + 1, len(X)).mT
        self._by_weights = X.new_zeros(system.feature_count, count)

    def begin(self, smoothed: Smoothed, x: Tensor, column: int) -> None:
        """Start on the next segment back. α is this column of its solution."""
        self._segment, d = smoothed.segment, smoothed.segment.size
        self._x, self._r, self._alpha = (M[..., column : column + 1] for M in (x, smoothed.r, smoothed.solved))
        self._e, self._f, self._g = (stacks.empty(x, (len(x), size, self.count), d).zero_() for size in (1, d, d))

    @torch.no_grad()
    def add(self, index: int, tangents: Iterator[tuple[int, list[Tensor | None]]]) -> None:
        """One term's derivatives on that segment."""
        system, n = self.factors.system, len(self._x)
        for entry, (dh, dA, dQ, dP) in tangents:
            own = slice(entry, entry + 1)
            if index in system.weights:
                assert dh is not None
                span = system.weights[index]
                self._e[..., own] -= dh @ self.factors.mixing[span, -1:]
                self._by_weights[span, own] += dh[:, 0].mT @ self._alpha[:, 0]
                continue
            span = system.states[index]
            x, r, f, g = self._x[:, span], self._r[1:, span], self._f[:, span, own], self._g[:, span, own]
            if dh is not None:
                self._e[..., own] += times(dh, x)
                g += dh.mT * self._alpha
            if dA is not None:
                f += times(dA.expand(n, -1, -1), x)
                g += times(dA.expand(n, -1, -1).mT, r)
            if dQ is not None:
                f += times(dQ.expand(n, -1, -1), r)
            if dP is not None and self._segment.rows.start == 0:
                self._mu[:, span, own] += dP @ self._r[:1, span]

    def end(self) -> None:
        segment = self._segment
        rho = Chain(times(segment.K, segment.h, segment.F)).backward(self._g, self._rho)
        self._rho = rho[:1].clone()
        self._innovations[segment.rows, :-1] = times(times(segment.h, segment.P), rho[:-1], self._e)[:, 0]
        self._pushes.append(times(segment.F, times(segment.P, self._g), times(-segment.K, self._e, self._f)))

    def matrix(self, alpha: Tensor) -> Tensor:
        factors, whitened = self.factors, self._innovations
        whitened[:, -1] = alpha * factors.noise / factors.total
        mu = torch.nn.functional.pad(self._mu, (0, 1))
        for segment in map(factors.filter.segment, range(len(factors.filter.spans))):
            own, push = segment.own(whitened), self._pushes.pop()
            pushes = stacks.empty(own, (len(own), segment.size, self.count + 1), segment.size)
            pushes[..., :-1], pushes[..., -1:] = push, -segment.K * own[..., -1:]
            states = segment.chain.forward(pushes, mu)
            whitened[segment.rows], mu = (times(segment.h, states[:-1], own) * segment.S.rsqrt())[:, 0], states[-1:]
        if factors.system.weights:
            whitened[:, :-1] += factors.whitened_features @ self._by_weights
        residuals, weights = factors.project(whitened)
        of_mean = (
            mine.mT @ theirs[:, :-1] for mine, theirs in zip((residuals, weights), factors.whitened_U(), strict=True)
        )
        return 0.5 * (factors.gram(residuals, weights) - linalg.outer(torch.add(*of_mean), joint=True))
