"""From the maximum of Laplace's approximation on to that of the likelihood itself."""

import math

import numpy as np

from _modelkit.mixed.conditioning import Conditioned, diagonal_params, principal_axes
from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.integrals import NEAR, Integral, Slope
from _modelkit.mixed.optimum import SMALL_SD, Optimizer, Optimum, bounded_extras, residual_sd
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.trust_region import maximize

# In standard errors. With this error of integration a 95% interval still covers 92%, and a fit
# that keeps more has not converged.
LARGEST_ERROR = 0.5
_ARRIVING = 1e-3  # the least distance from the maximum at which the Hessian is measured
_ATTEMPTS, _ROUNDS, _STEPS = 4, 20, 8
# A search gives up once so many of its points have had no likelihood, or been astray.
_FAILURES = 4
# No direction counts as flatter than this, in parameters of order one.
_LEAST_CURVATURE = 1e-2
# A rough gradient that has led this far down the value is corrected at once.
_ASTRAY = 0.2
# Its miss is the one sign of the value's own error, which is typically this much smaller.
_ROUGHER = 4.0
_PROBE = 2.0 * SMALL_SD


def refine(
    start: Optimum, laplace: Optimizer, integral: Integral, origin: Conditioned, chooses: bool
) -> Optimum:
    """Climb `integral`, which is on the axes of `origin`. If the fit `chooses`, its rule grows."""
    search, params, arrived = _Ascent(laplace, integral, origin), start.params.copy(), False
    search.turn_to(start.frame, params)
    for _ in range(_ATTEMPTS):
        if search.approach(params, chooses):
            search.reach_boundary(params)
            if arrived := search.confirm(params):
                break
        elif not search.is_lost(params):
            search.turn_to_principal_axes(params)
    loglik = search.finish(params, arrived)
    converged = arrived and math.isfinite(loglik) and integral.error <= LARGEST_ERROR
    evaluations = start.evaluations + search.evaluations
    return Optimum(search.frame, params, search.work, loglik, converged, evaluations)


class _Ascent:
    """Climbs by BFGS from Laplace's Hessian, then confirms the maximum by differences.

    Its methods move `params` in place.
    """

    _best: tuple[float, Floats | None]  # the highest level so far, and its point

    def __init__(self, laplace: Optimizer, integral: Integral, origin: Conditioned) -> None:
        self._laplace, self._integral, self.evaluations, self._failures = laplace, integral, 0, 0
        self.frame, self._to_origin = origin, np.linalg.inv(origin.random_map)
        self.work = laplace.workspace(origin)
        self._information = np.eye(len(self.work.gradient))
        self._step = 30.0 * math.sqrt(integral.tolerance)
        self._close = max(_ARRIVING, self._step)
        # How far from where it was measured the Hessian holds, with any correction of the gradient.
        self._reach = self._close * (5.0 if integral.has_own_gradient else 20.0)
        self._forget()

    def turn_to(self, frame: Conditioned, params: Floats) -> None:
        """Start afresh on these axes."""
        self.frame, self._integral.to_own_axes = frame, self._to_origin @ frame.random_map
        self._forget()
        self.work.modes[:] = 0.0
        if math.isfinite(self._laplace.height(frame, self.work, params)):
            self._information = _positive(-self.work.hessian)

    def turn_to_principal_axes(self, params: Floats) -> None:
        """A triangular factor describes a nearly singular covariance well only on those."""
        frame, sds = principal_axes(self.frame, unpack_gamma(self.frame.layout, params))
        params[:] = diagonal_params(frame, params, sds)
        self.turn_to(frame, params)

    def is_lost(self, params: Floats) -> bool:
        return self._failures > _FAILURES or not math.isfinite(self._slope(params)[0])

    def approach(self, params: Floats, chooses: bool) -> bool:
        """Climb to the top of a rule that is accurate there."""
        is_chosen = not chooses
        for _ in range(_ROUNDS):
            if self.is_lost(params):
                break
            if self._is_astray(params):
                params[:] = np.frombuffer(max(self._seen, key=lambda point: self._seen[point][0]))
                self._measure(params)
                self._failures += 1
            distance = self._distance(self._slope(params)[1])
            if not is_chosen:
                self._improve(params)
                distance, before = self._distance(self._slope(params)[1]), distance
                is_chosen = max(distance, before) < NEAR
            aim = self._close if is_chosen else max(0.1 * distance, 0.2 * NEAR)
            if self._climb(params, aim**2, _STEPS, measures=False) and is_chosen:
                return True
        return False

    def reach_boundary(self, params: Floats) -> None:
        """Set to zero each principal SD and extra that the likelihood cannot tell from it."""
        gamma = unpack_gamma(self.frame.layout, params)
        frame, sds = principal_axes(self.frame, gamma)
        is_small = sds < SMALL_SD * residual_sd(frame, params)
        if len(frame.blocks) < len(sds) and (is_small & gamma.any(axis=0)).any():
            self.turn_to_principal_axes(params)
        places = diagonal_params(frame, np.zeros(len(params)), is_small.astype(float))
        places[bounded_extras(frame)] = np.abs(params[bounded_extras(frame)]) < SMALL_SD
        for place in np.flatnonzero(places * params):
            trial = np.where(np.arange(len(params)) == place, 0.0, params)
            if self._level(params)[0] - self._close**2 < self._level(trial)[0]:
                params[place] = 0.0

    def confirm(self, params: Floats) -> bool:
        """Measure the Hessian, and go on to its maximum. False if that is beyond its reach."""
        start, zeros = params.copy(), params == 0.0
        self._measure(params)
        arrived = self._climb(params, self._integral.tolerance, 4 * _STEPS, measures=True)
        is_level = self._distance(self._slope(start)[1]) < self._close
        if not arrived and is_level and self._best[0] < self._slope(start)[0] + self._close**2:
            params[:], arrived = start, True  # a saddle so flat that leaving it gains nothing
        params[zeros & (np.abs(params) < self._close)] = 0.0
        return arrived

    def finish(self, params: Floats, arrived: bool) -> float:
        """The log-likelihood, with its derivatives and Laplace's modes left in `work`."""
        has_modes = math.isfinite(self._laplace.height(self.frame, self.work, params))
        value, gradient = self._slope(params)
        if math.isfinite(value):
            self.work.gradient[:] = gradient
            self.work.hessian[:] = self._measured[1] if arrived else -self._information
        return value if has_modes else -np.inf

    def _climb(self, params: Floats, tolerance: float, steps: int, measures: bool) -> bool:
        work = self.work._replace(gradient=0.0 * params, hessian=0.0 * self._information)

        def objective(point: Floats) -> float:
            at, is_new = self._best[1], point.tobytes() not in self._seen
            if at is not None and self._is_astray(at):
                return -np.inf  # which ends the climb at no further cost
            level, work.gradient[:] = self._level(point)
            if not math.isfinite(level):
                return level
            if measures and self._length(point - self._measured[0]) < self._reach:
                # The noise of differences must not make a flat ridge look like a saddle.
                hessian = self._measured[1]
                noise = math.sqrt(self._integral.tolerance) * np.abs(hessian.diagonal())
                work.hessian[:] = hessian - np.diag(noise + self._close)
                return level
            if is_new and at is not None:
                self._learn(point - at, self._slope(at)[1] - work.gradient)
            work.hessian[:] = -self._information
            return level

        self._best = -np.inf, None
        arrived = maximize(objective, params, work, tolerance, steps, 0.0)[1]
        is_measured = not measures or self._length(params - self._measured[0]) < self._reach
        return arrived and is_measured and not self._is_astray(params)

    def _is_astray(self, params: Floats) -> bool:
        """Whether a rough gradient has led down the value."""
        top = max(value for value, _ in self._seen.values())
        return not self._integral.has_own_gradient and top > self._slope(params)[0] + _ASTRAY

    def _slope(self, params: Floats) -> Slope:
        if params.tobytes() not in self._seen:
            if self._failures > _FAILURES:
                return -np.inf, np.full(len(params), np.nan)
            natural, chain = self._natural(params)
            value, gradient = self._integral(natural)
            self._seen[params.tobytes()] = value, chain * gradient
            self.evaluations += 1
            self._failures += not math.isfinite(value)
        value, gradient = self._seen[params.tobytes()]
        return value, gradient + self._shift + self._bend * params

    def _natural(self, params: Floats) -> tuple[Floats, Floats]:
        """The integral's parameters, and their slopes in those of the search."""
        chain = self.frame.data.family.from_searched(params.copy())
        return chain.params, chain.slopes

    def _forget(self) -> None:
        self._seen: dict[bytes, Slope] = {}
        self._best = -np.inf, None
        self._measured = np.zeros(0), np.zeros((0, 0))  # a point, and the Hessian there
        self._shift, self._bend = np.zeros((2, len(self._information)))  # of a rough gradient

    def _improve(self, params: Floats) -> None:
        natural, chain = self._natural(params)
        covariance = np.linalg.inv(self._information) * np.outer(chain, chain)
        value, gradient = self._slope(params)
        known = value, np.divide(gradient, chain, out=0.0 * gradient, where=chain != 0.0)
        if better := self._integral.improve(natural, known, covariance):
            self._forget()
            self._seen[params.tobytes()] = better[0], chain * better[1]

    def _distance(self, gradient: Floats) -> float:
        """To the maximum, in standard errors."""
        return math.sqrt(abs(gradient @ np.linalg.solve(self._information, gradient)))

    def _length(self, step: Floats) -> float:
        """In standard errors, none of which counts as more than one."""
        return math.sqrt(abs(step @ self._information @ step) + step @ step)

    def _level(self, params: Floats) -> Slope:
        """The height above a constant, and the gradient.

        The gain of a short step is read from the gradients at its ends. Where nodes are placed by
        iteration, that is far more precise than the difference of two values.
        """
        (level, gradient), (best, at) = self._slope(params), self._best
        if at is not None and math.isfinite(level):
            (value, slope), step = self._slope(at), params - at
            is_short = self._length(step) < NEAR
            level = best + (0.5 * float((gradient + slope) @ step) if is_short else level - value)
        if level > best:
            self._best = level, params.copy()
        return level, gradient

    def _learn(self, step: Floats, fall: Floats) -> None:
        """BFGS with Powell's damping, from the fall of the gradient over a step."""
        expected = self._information @ step
        bend, found = expected @ step, fall @ step
        if found < 0.2 * bend:
            fall = expected + 0.8 * bend / (bend - found) * (fall - expected)
        change = np.outer(fall, fall) / (fall @ step) - np.outer(expected, expected) / bend
        self._information = _positive(self._information + change)

    def _measure(self, params: Floats) -> None:
        """The Hessian by forward differences, along directions whose errors are about independent.

        The same points show by how much a rough gradient misses the slope of the value.
        """
        if not self._integral.has_own_gradient:
            self._correct_at_zero(params)
        values, vectors = np.linalg.eigh(self._information)
        steps = self._step * (vectors / np.sqrt(values + 1.0)).T
        value, gradient = self._slope(params)
        nearby = np.array([np.append(*self._slope(params + step)) for step in steps])
        gains, changes = np.split(np.nan_to_num(nearby - np.append(value, gradient)), [1], axis=1)
        hessian = np.linalg.solve(steps, changes)
        hessian = 0.5 * (hessian + hessian.T)
        if not self._integral.has_own_gradient and np.isfinite(nearby).all():
            misses = gains[:, 0] - ((gradient + 0.5 * changes) * steps).sum(axis=1)
            hessian += np.diag(self._correct(params, np.linalg.solve(steps, misses)))
        self._measured, self._information = (params.copy(), hessian), _positive(-hessian)
        if not self._integral.has_own_gradient:
            miss = self._distance(self._shift + self._bend * params)
            self._integral.error = math.hypot(miss / _ROUGHER, self._integral.rule_error)

    def _correct(self, params: Floats, miss: Floats) -> Floats:
        """Add `miss` to the gradient here, and return the change in its curvature."""
        is_even = self._is_even()
        bend = np.divide(miss, params, out=0.0 * miss, where=is_even & (np.abs(params) > SMALL_SD))
        self._shift += miss * (~is_even & (params != 0.0))
        self._bend += bend
        return bend

    def _correct_at_zero(self, params: Floats) -> None:
        """There the miss is all in the curvature, which a longer step shows."""
        for place in np.flatnonzero(self._is_even() & (np.abs(params) <= SMALL_SD)):
            is_it = np.arange(len(params)) == place
            (low, _), (high, slope) = (self._slope(np.where(is_it, x, params)) for x in (0, _PROBE))
            if math.isfinite(high - low):
                self._bend[place] += (2.0 * (high - low) / _PROBE - slope[place]) / _PROBE

    def _is_even(self) -> Bools:
        """The likelihood is even in each SD and bounded extra, so a miss there grows with them."""
        blank = np.zeros(len(self._bend))
        is_even = diagonal_params(self.frame, blank, np.ones(self.frame.layout.rank)) > 0.0
        is_even[bounded_extras(self.frame)] = True
        return is_even


def _positive(symmetric: Floats) -> Floats:
    values, vectors = np.linalg.eigh(symmetric)
    return (vectors * np.abs(values).clip(min=_LEAST_CURVATURE)) @ vectors.T
