"""A latency with any `Distribution`.

Its parameters are the intercept, β, the ancillary ones, and any slopes of the first of those.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.newton import ascent_direction, backtrack
from _modelkit.survival.followup import NO_ROWS, FollowUp
from curetree.latency.distribution import Distribution, Hazards, Predictors, RowDerivatives
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import Profiled
from curetree.likelihood.row import Exposure

# The weight of a barrier that keeps a spline rising. Unless that binds, no digit shown moves.
_BARRIER = 1e-5
_EMPTY = np.empty(0)


class Fixed(NamedTuple):
    """What no parameter changes."""

    log_time: Floats
    columns: Floats  # what each parameter multiplies: parameters by rows
    owner: tuple[int, ...]  # the predictor of each parameter
    bounds: Floats | None  # combinations of the parameters that must be over 0


class Parametric(NamedTuple):
    """A parametric latency at given parameters.

    `x` leads with a column of ones, and its last `n_shape` columns are the shape's.
    """

    distribution: Distribution
    centre: float  # the events' mean log time
    params: Floats
    n_shape: int = 0
    is_mixture: bool = True  # if not, it is the law F in survival = cure ** F(t)
    rows: FollowUp = NO_ROWS
    x: Floats = _EMPTY
    fixed: Fixed | None = None
    cumhaz: Floats = _EMPTY
    log_hazard: Floats = _EMPTY
    derivatives: Callable[[Floats, Floats], RowDerivatives] | None = None

    @property
    def entry_cumhaz(self) -> Floats:
        assert self.rows.entry is not None
        return self.predict(self.x, self.rows.entry[:, None])[:, 0]

    @property
    def ancillary(self) -> slice:
        """Their place in `params`."""
        end = len(self.params) - self.n_shape
        return slice(end - len(self.distribution.ancillary), end)

    @property
    def penalty(self) -> float:
        if self.fixed is None or self.fixed.bounds is None:
            return 0.0
        slack = self.fixed.bounds @ self.params
        return float(-_BARRIER * np.log(slack).mean()) if slack.min() > 0 else np.inf

    @property
    def is_held(self) -> bool:
        """Whether only the barrier keeps some slope over 0."""
        bounds = None if self.fixed is None else self.fixed.bounds
        return bounds is not None and bool((bounds @ self.params).min() < 10 * _BARRIER)

    def _predictors(self, x: Floats) -> Predictors:
        """Of rows that run along the last axis but one of `x`."""
        own = self.ancillary
        found = [x[..., : own.start] @ self.params[: own.start], *self.params[own]]
        if self.n_shape:
            found[1] = found[1] + x[..., own.start :] @ self.params[own.stop :]
        return found

    def on(self, rows: FollowUp, x: Floats) -> Self:
        own, count = self.ancillary, len(self.distribution.ancillary)
        columns = np.vstack((x.T[: own.start], np.ones((count, len(x))), x.T[own.start :]))
        owner = (0,) * own.start + tuple(range(1, count + 1)) + (1,) * self.n_shape
        if (bounds := self.distribution.positive) is not None:
            shapes = np.unique(x[:, own.start :], axis=0) if self.n_shape else x[:1, :0]
            shifts = (shapes[:, None] * bounds[:, :1]).reshape(len(shapes) * len(bounds), -1)
            bounds = np.hstack((np.tile(bounds, (len(shapes), 1)), shifts))
            bounds = np.pad(bounds, ((0, 0), (own.start, 0)))
        fixed = Fixed(_log(rows.time), np.ascontiguousarray(columns), owner, bounds)
        return self._replace(rows=rows, x=x, fixed=fixed).at(self.params)

    def at(self, params: Floats) -> Self:
        moved = self._replace(params=params)
        if self.fixed is None:
            return moved
        log_time = self.fixed.log_time
        cumhaz, log_rate, derivatives = self.distribution.hazards(
            log_time, moved._predictors(self.x)
        )
        cumhaz = cumhaz if self.rows.time.min() > 0 else cumhaz * (self.rows.time > 0)
        return moved._replace(
            cumhaz=cumhaz, log_hazard=log_rate - log_time, derivatives=derivatives
        )

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the likelihood with each row's exposure weighted."""
        known = Exposure(rows.weight * uncured, np.zeros(len(uncured)))
        profiled = self.profile(np.empty((len(uncured), 0)), known, known)
        # A level whose rows all have weight 0 has no information, and must stay where it is.
        ridge = FLAT * np.eye(len(self.params))
        step, _ = ascent_direction(profiled.information + ridge, profiled.score)

        def expected(one: Parametric) -> float:
            exposure = one.cumhaz if rows.entry is None else one.cumhaz - one.entry_cumhaz
            loglik = (rows.weight * rows.event) @ one.log_hazard - known.uncured @ exposure
            return float(loglik) - one.penalty

        return backtrack(lambda share: self._moved(share * step), expected, expected(self)) or self

    def _moved(self, step: Floats) -> Self:
        params, own = self.params + step, self.ancillary
        if curve := self.distribution.curve:
            params[0] -= curve(self.centre, self.params[own], step[own])[0]
        return self.at(params)

    def profile(self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None) -> Profiled:
        rows, split = self.rows, jacobian.shape[1]
        events = rows.weight * rows.event if at_exit.events is None else at_exit.events
        score, information, _ = self.terms(rows.time, events, at_exit, jacobian)
        if at_entry and rows.entry is not None:
            before = self.terms(rows.entry, 0 * events, at_entry, jacobian)
            score, information = score - before[0], information - before[1]
        if self.fixed is not None and (bounds := self.fixed.bounds) is not None:
            pushes = bounds.T / (bounds @ self.params)
            score[split:] += _BARRIER * pushes.mean(axis=1)
            information[split:, split:] += _BARRIER / len(bounds) * pushes @ pushes.T
        bend, own = np.zeros(information.shape), self.ancillary
        if curve := self.distribution.curve:
            level = curve(self.centre, self.params[own], 0 * self.params[own])[1]
            bend[split:, split:][own, own] = -score[split] * level

        def move(step: Floats, fraction: float) -> Parametric:
            return self._moved(fraction * step[split:])

        return Profiled(score, information - bend, 0.0, move, bend=bend)

    def terms(
        self, time: Floats, events: Floats, exposure: Exposure, jacobian: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The score and information from following the rows until `time`, and each ∇H."""
        assert self.fixed is not None and self.derivatives is not None
        (_, columns, owner, _), split = self.fixed, jacobian.shape[1]
        derivatives = (
            self.derivatives if time is self.rows.time else self._hazards(time).derivatives
        )
        begun = None if time.min() > 0 else time > 0
        at_risk = exposure.uncured if begun is None else exposure.uncured * begun
        of_cumhaz, of_log_rate, second = derivatives(events, at_risk)

        both = np.empty((2, split + len(owner), len(time)))  # ∇(H − ζ), and ∇ of the log hazard
        both[0, :split] = -exposure.tilted(jacobian).T
        rises, rates = both[:, split:]
        for predictor, run in _runs(owner):
            np.multiply(columns[run], of_cumhaz[predictor], rises[run])
            np.multiply(columns[run], of_log_rate[predictor], rates[run])
        if begun is not None:
            rises *= begun
        score = np.append(np.zeros(split), rates @ events - rises @ at_risk)
        information = (both[0] * -exposure.variance) @ both[0].T
        if (cause := exposure.cause) is not None:
            both[1, :split] = jacobian.T * cause.in_log_odds
            rates -= rises * cause.in_cumhaz
            information -= (both[1] * cause.variance) @ both[1].T
        own = information[split:, split:]
        for (j, rows), (k, others) in itertools.combinations_with_replacement(_runs(owner), 2):
            products = (columns[rows] * second[max(j, k)][min(j, k)]) @ columns[others].T
            own[rows, others] -= products
            if rows != others:
                own[others, rows] -= products.T
        return score, information, rises.T

    def _hazards(self, time: Floats) -> Hazards:
        return self.distribution.hazards(_log(time), self._predictors(self.x))

    def predict(self, x: Floats, times: Floats) -> Floats:
        hazards = self.distribution.hazards(_log(times), self._predictors(x[:, None]))
        return hazards.cumhaz * (times > 0)

    def without_rows(self) -> "Parametric":
        return Parametric(
            self.distribution, self.centre, self.params, self.n_shape, self.is_mixture
        )


@functools.lru_cache(64)
def _runs(owner: tuple[int, ...]) -> list[tuple[int, slice]]:
    """Each stretch of parameters that belong to one predictor, with that predictor."""
    edges = [0, *(np.flatnonzero(np.diff(owner)) + 1).tolist(), len(owner)]
    return [(owner[start], slice(start, stop)) for start, stop in itertools.pairwise(edges)]


def log_time_moments(rows: FollowUp) -> tuple[float, float]:
    """The mean and the spread of the events' log times."""
    events, log_time = rows.weight * rows.event, _log(rows.time)
    shares = events / events.sum()
    centre = float(shares @ log_time)
    return centre, max(float(shares @ (log_time - centre) ** 2) ** 0.5, 0.05)


def start_parametric(
    rows: FollowUp, x: Floats, distribution: Distribution, n_shape: int = 0
) -> Parametric:
    """No slopes, with the mean and spread of the events' log times. `x` leads with ones."""
    centre, spread = log_time_moments(rows)
    intercept, *ancillary = distribution.start(centre, spread)
    slopes = np.zeros(x.shape[1] - 1 - n_shape)
    params = np.concatenate(([intercept], slopes, ancillary, np.zeros(n_shape)))
    return Parametric(distribution, centre, params, n_shape).on(rows, x)


def _log(times: Floats) -> Floats:
    """With a stand-in at time 0, where callers set the hazard to 0."""
    if times.min(initial=1.0) > 0:
        return np.log(times)
    return np.log(np.where(times > 0, times, times.max(initial=0.0) or 1.0))
