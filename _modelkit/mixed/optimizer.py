"""How the search for a maximum climbs the sparse likelihood."""

import contextlib
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from _modelkit.mixed.conditioning import Conditioned, diagonal_params
from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.cox.profiled import laplace_point
from _modelkit.mixed.grouped.next_order import Expansion, Slopes
from _modelkit.mixed.optimum import SAME_HEIGHT, TOLERANCE, Optimizer, Optimum
from _modelkit.mixed.sparse.curvature import difference_steps, differenced_hessian
from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.elimination import scatter, solve
from _modelkit.mixed.sparse.guess import (
    Guess,
    add_side_information,
    average_information,
    corrected_hessian,
    first_guess,
)
from _modelkit.mixed.sparse.linear_hessian import is_quicker, linear_hessian
from _modelkit.mixed.sparse.pattern import number_effects
from _modelkit.mixed.workspace import Workspace, workspace
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.interrupts import interruptibly
from _modelkit.numerics.trust_region import maximize

_GUESSED_STEPS = 30
_EXACT_STEPS = 8
# A change in the log-likelihood that takes a climb away from where the guesses had arrived.
_CLEARLY = 1e-2
# Zero is a stationary point, so no variance starts below this share of the response's.
_LEAST_START = 0.003
# The noise of a differenced Hessian must not make a flat ridge look like a saddle.
_NOISE = 1e-5


class SparseOptimizer(Optimizer):
    """Climbs on a corrected average information, then confirms the maximum with the Hessian.

    A linear model's β is profiled out.
    """

    _beta: Floats
    _gradient: Floats
    _hessian: Floats

    def __init__(self, levels: Levels, reml: bool, frame: Conditioned) -> None:
        super().__init__(levels, frame)
        self._numbering = number_effects(self._levels)
        # The restricted likelihood integrates over β in the data's own units.
        self._shift = np.linalg.slogdet(frame.fixed_map)[1] if reml else 0.0
        # The search reads a workspace, though none of its buffers for single groups.
        rowless = frame.data._replace(starts=np.zeros(2, dtype=np.int64))
        self._blank = workspace(rowless, frame.layout, hessian=False)
        profile = frame.data.family.is_linear
        self.point = laplace_point(
            frame.data, frame.layout, self._levels, profile=profile, reml=reml
        )
        self._cost = len(self.point.H.factor) ** 1.5 + 100 * self.point.state.U.size
        self.move_to(frame)

    def move_to(self, frame: Conditioned) -> None:
        """Start afresh on this frame's axes."""
        self.point.move_to(frame.data)
        self._last: tuple[bytes | None, float, Floats] = None, 0.0, np.zeros(0)
        self._exact: tuple[Floats, float, Workspace] | None = None

    def workspace(self, frame: Conditioned) -> Workspace:
        """The modes of all factors share one table, as in `Numbering.places`."""
        size, modes = len(self.point.state.gradient), np.zeros(self._numbering.places.shape)
        eta, gradient, hessian = np.zeros(len(frame.data.y)), np.zeros(size), np.zeros((size, size))
        return self._blank._replace(modes=modes, eta=eta, gradient=gradient, hessian=hessian)

    def start(self, frame: Conditioned) -> Floats:
        """For a linear model, each column's variance from its own one-way analysis of variance."""
        data, params = frame.data, super().start(frame)
        if not data.family.is_linear:
            return params
        moments = np.zeros((3, len(data.Zt)))
        for c, (z, levels) in enumerate(zip(data.Zt, self.point.H.pattern.unknowns.T, strict=True)):
            sizes, sums = (np.bincount(levels, data.weights * z * other) for other in (z, data.y))
            seen = sizes > 0.0
            moments[:, c] = sums[seen] @ (sums[seen] / sizes[seen]), seen.sum(), sizes.sum()
        noise = 1.0  # The response has unit variance.
        for _ in range(3):
            variances = np.maximum((moments[0] - noise * moments[1]) / moments[2], _LEAST_START)
            noise = max(1.0 - variances.sum(), 0.1)
        params[-1] = 0.5 * math.log(noise)
        return diagonal_params(frame, params, np.sqrt(variances))

    def maximize(
        self, frame: Conditioned, params: Floats, work: Workspace, known: float
    ) -> tuple[float, bool, int]:
        self.move_to(frame)
        constant, total = frame.data.constant, 0

        def climb(
            objective: Callable[[Floats], float], tolerance: float, steps: int
        ) -> tuple[float, bool]:
            nonlocal total
            value, arrived, used = maximize(objective, params, work, tolerance, steps, constant)
            total += used
            return value, arrived

        guess = partial(self._guess, first_guess(len(params), frame.layout.rank), work)
        confirm = partial(self._confirm, frame, work)

        def leave(level: float, point: Floats) -> float:
            """Only the Hessian sees the way off a saddle, but the guesses can do the rest."""
            value = self.slope(point)[0]
            if value < level - _CLEARLY:
                return value  # The step will be rejected.
            return guess(point) if value > level + _CLEARLY else confirm(point)

        for tolerance in [SAME_HEIGHT] * math.isfinite(known) + [0.1 * TOLERANCE]:
            loglik, arrived = climb(guess, tolerance, _GUESSED_STEPS)
            if arrived and abs(loglik - known) < SAME_HEIGHT:
                return loglik, True, total
        level = loglik
        if arrived:
            loglik, arrived = climb(partial(leave, level), TOLERANCE, 2 * _EXACT_STEPS)
            if arrived and abs(loglik - known) < SAME_HEIGHT:
                return loglik, True, total
        if not arrived or loglik > level + _CLEARLY:
            loglik, arrived = climb(confirm, TOLERANCE, _EXACT_STEPS)
        if math.isfinite(loglik):
            self.height(frame, work, params)
            params[: len(self._beta)] = self._beta
        return loglik, arrived, total

    def value(self, frame: Conditioned, work: Workspace, params: Floats) -> float:
        if frame.data is not self.point.data:
            self.move_to(frame)
        return self.slope(params)[0]

    def height(self, frame: Conditioned, work: Workspace, params: Floats) -> float:
        if frame.data is not self.point.data:
            self.move_to(frame)
        p = len(frame.origin) * self.point.state.profile
        if self._exact and self._exact[2] is work and np.array_equal(self._exact[0], params[p:]):
            work.gradient[:], work.hessian[:] = self._gradient, self._hessian
            return self._exact[1]
        value, gradient = self.slope(params)
        self._exact, state = None, self.point.state
        if not math.isfinite(value):
            return value
        work.gradient[:], work.eta[:], self._beta = gradient, state.eta, state.beta.copy()
        work.modes[:] = np.append(state.effects[0], 0.0)[self._numbering.places]
        fixed_information = state.fixed_information.copy()
        self._hessian = self._curvature(params, gradient)
        if state.profile:
            self._hessian[-1, -1] = self._scale_curvature(params, gradient)
        if not np.isfinite(self._hessian).all():
            return -np.inf
        self._gradient, self._hessian[:p, :p] = gradient, -fixed_information
        work.hessian[:], self._exact = self._hessian, (params[p:].copy(), value, work)
        return value

    def error_slope(self, optimum: Optimum) -> Floats:
        """The sum of each factor's own term, with their interplay through the rows' variances."""
        frame, params, work = optimum[:3]
        self.value(frame, work, params)
        levels, H, state = self._levels, self.point.H, self.point.state
        expansion, index = Expansion(frame.data, frame.layout, params, work.eta), H.pattern.unknowns
        factors = [
            (slice(own[0], own[-1] + 1), *levels.runs(f))
            for f in range(len(levels.counts))
            if (own := np.flatnonzero(levels.owners == f)).size
        ]
        parts = expansion.slopes(factors)
        terms, a = (
            sum(part.terms for part in parts[1:]) + parts[0].terms,
            np.zeros(len(state.effects[0])),
        )
        scatter(state.U, index, terms[3], a)
        solve(H, a)
        slopes = Slopes(terms, np.vstack([part.U for part in parts]), a[index].T)
        return expansion.gradient(slopes, state.effects[0][index].T)

    def slope(self, params: Floats, is_rough: bool = False) -> tuple[float, Floats]:
        """The value and gradient, on the scale of the search."""
        if params.tobytes() != self._last[0] or self.point.is_rough > is_rough:
            self.point.is_rough = is_rough and self.point.can_be_rough
            chain = self.point.data.family.from_searched(params)
            value = interruptibly(self._cost, self.point, chain.params)
            gradient = self.point.state.gradient.copy()
            chain.pull_back(gradient)
            self._last = params.tobytes(), float(value + self._shift), gradient
        return self._last[1:]

    def _curvature(self, params: Floats, gradient: Floats) -> Floats:
        """The Hessian at the last point, but for a linear model's β and its last entry."""
        point, is_linear = self.point, self.point.state.profile
        p = len(self._beta) * is_linear
        if is_quicker(point, self._numbering):
            with contextlib.suppress(np.linalg.LinAlgError):  # as vast variances may cause
                gamma = unpack_gamma(point.layout, params)
                return np.pad(linear_hessian(point, self._numbering, gamma), (p, 0))
        steps = difference_steps(point)
        if is_linear:
            steps[:p] = steps[-1] = 0.0
        return differenced_hessian(self.slope, params, gradient, steps, is_linear)

    def _scale_curvature(self, params: Floats, gradient: Floats) -> float:
        """The last entry of a linear model's Hessian, from the others while it is still zero.

        With σ and Γ both times t, the log-likelihood is −ν log t − ½ Q/t² and a constant.
        """
        p, state = len(self._beta), self.point.state
        ray = np.append(params[p:-1], 1.0)
        squares = gradient[p:] @ ray + self.point.data.nobs - p * state.reml
        return -2.0 * squares - gradient[p:-1] @ ray[:-1] - ray @ self._hessian[p:, p:] @ ray

    def _confirm(self, frame: Conditioned, work: Workspace, params: Floats) -> float:
        value = self.height(frame, work, params)
        diagonal = work.hessian.diagonal()
        np.fill_diagonal(work.hessian, diagonal - _NOISE * (np.abs(diagonal) + 1.0))
        return value

    def _guess(self, guess: Guess, work: Workspace, params: Floats) -> float:
        """The value and gradient, with a stand-in for the Hessian."""
        (value, gradient), point = self.slope(params, is_rough=True), self.point
        if math.isfinite(value) and len(params):
            average_information(point.guide, point.layout, point.H, point.state, params, guess)
            if len(point.data.Wt):
                add_side_information(point, params, guess.information)
            corrected_hessian(guess, params, gradient, work.hessian)
            work.gradient[:] = gradient
        return value
