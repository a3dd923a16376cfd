"""Weibull, log-normal and log-logistic latencies.

Each has the cumulative hazard g(u), where u is linear in log time:

    proportional hazards:  u = shape · log t + intercept + xᵀβ
    accelerated time:      u = (log t − intercept − xᵀβ) / scale

The parameters are the intercept, β, and the log of the shape or scale.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import NO_ROWS, FollowUp
from curetree.likelihood.information import FLAT, ascent_direction
from curetree.likelihood.parts import Entrants, Profiled

_HALVINGS = 20
# No maximum has an event at such a hazard, and a censored row there is cured to every digit.
_LARGEST_EXPONENT = 150.0


class Shape(NamedTuple):
    """g(u), and q(u) = log g′(u) with its two derivatives."""

    cumhaz: Floats
    log_hazard: Floats
    slope: Floats | float
    curvature: Floats | float


def _extreme_value(u: Floats) -> Shape:
    return Shape(_bounded_exp(u), u.clip(max=_LARGEST_EXPONENT), 1.0, 0.0)


def _normal(u: Floats) -> Shape:
    cumhaz = -special.log_ndtr(-u)
    log_hazard = cumhaz - 0.5 * (u**2 + np.log(2 * np.pi))
    hazard = _bounded_exp(log_hazard)
    return Shape(cumhaz, log_hazard, hazard - u, hazard * (hazard - u) - 1)


def _logistic(u: Floats) -> Shape:
    hazard = special.expit(u)
    return Shape(np.logaddexp(0.0, u), special.log_expit(u), 1 - hazard, hazard * (hazard - 1))


class Family(NamedTuple):
    shape: Callable[[Floats], Shape]
    proportional: bool


WEIBULL = Family(_extreme_value, True)
LOGNORMAL = Family(_normal, False)
LOGLOGISTIC = Family(_logistic, False)


class Parametric(NamedTuple):
    """A parametric latency at given parameters. `x` leads with a column of ones."""

    family: Family
    rows: FollowUp
    x: Floats
    centre: float  # the events' mean log time
    params: Floats
    cumhaz: Floats
    log_hazard: float

    @property
    def entry_cumhaz(self) -> Floats:
        assert self.rows.entry is not None
        return self.predict(self.x, self.rows.entry[:, None])[:, 0]

    def _line(self, x: Floats) -> tuple[float, Floats]:
        """The slope of u in log time, and each row's u at time 1."""
        linear = x @ self.params[:-1]
        slope = float(_bounded_exp(self.params[-1] * (1 if self.family.proportional else -1)))
        return slope, linear if self.family.proportional else -slope * linear

    def at(self, params: Floats) -> Self:
        moved, rows = self._replace(params=params), self.rows
        (slope, level), log_time = moved._line(self.x), _log(rows.time)
        shape = self.family.shape(slope * log_time + level)
        log_hazard = (rows.weight * rows.event) @ (shape.log_hazard + np.log(slope) - log_time)
        return moved._replace(cumhaz=shape.cumhaz * (rows.time > 0), log_hazard=float(log_hazard))

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the likelihood with each row's exposure weighted."""
        weight, none = rows.weight * uncured, np.zeros(len(uncured))
        entrants = None if rows.entry is None else Entrants(weight, none)
        profiled = self.profile(rows, uncured, none, np.empty((len(none), 0)), entrants)
        # A level whose rows all have weight 0 has no information, and must stay where it is.
        ridge = FLAT * np.eye(len(self.params))
        step, _ = ascent_direction(profiled.information + ridge, profiled.score)
        start = self._expected_loglik(weight)
        for halvings in range(_HALVINGS):
            trial = self._moved(step * 0.5**halvings)
            if trial._expected_loglik(weight) >= start:
                return trial
        return self

    def _expected_loglik(self, weight: Floats) -> float:
        exposure = self.cumhaz if self.rows.entry is None else self.cumhaz - self.entry_cumhaz
        return self.log_hazard - float(weight @ exposure)

    def _moved(self, step: Floats) -> Self:
        """Straight in the hazard at a typical time, so that the unit of time does not matter."""
        params = self.params + step
        if self.family.proportional:
            shape, change = self._line(self.x[:0])[0], step[-1]
            params[0] -= self.centre * shape * (_bounded_exp(change) - 1 - change)
        return self.at(params)

    def profile(
        self,
        rows: FollowUp,
        uncured: Floats,
        variance: Floats,
        jacobian: Floats,
        entrants: Entrants | None = None,
    ) -> Profiled:
        events, split = rows.weight * rows.event, jacobian.shape[1]
        score, information, _ = self.terms(
            rows.time, events, rows.weight * uncured, variance, jacobian
        )
        if entrants and rows.entry is not None:
            before = self.terms(rows.entry, 0 * events, *entrants, jacobian)
            score, information = score - before[0], information - before[1]
        bend = np.zeros_like(information)
        if self.family.proportional:
            bend[-1, -1] = -score[split] * self._line(self.x[:0])[0] * self.centre

        def move(step: Floats, fraction: float) -> Parametric:
            return self._moved(fraction * step[split:])

        return Profiled(score, information - bend, 0.0, move, bend=bend)

    def terms(
        self, time: Floats, events: Floats, weight: Floats, variance: Floats, jacobian: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The score and information from following the rows until `time`, and each ∇(ζ − Λ)."""
        (slope, level), log_time, split = self._line(self.x), _log(time), jacobian.shape[1]
        u = slope * log_time + level
        shape = self.family.shape(u)
        hazard = np.exp(shape.log_hazard) * (time > 0)
        first = events * shape.slope - weight * hazard
        second = events * shape.curvature - weight * hazard * shape.slope
        if self.family.proportional:
            inner = np.column_stack((self.x, slope * log_time))
        else:
            inner = -np.column_stack((slope * self.x, u))
        # ∂²u / ∂parameter ∂last is ± ∂u / ∂parameter, or 0 for β under proportional hazards.
        score = np.concatenate((np.zeros(split), first @ inner))
        gradient = np.column_stack((jacobian, inner * -hazard[:, None]))
        information = (gradient.T * -variance) @ gradient
        information[split:, split:] -= (inner.T * second) @ inner
        if self.family.proportional:
            information[-1, -1] -= score[-1]
            score[-1] += events.sum()
        else:
            information[-1] += score
            information[:-1, -1] += score[:-1]
            score[-1] -= events.sum()
        return score, information, gradient

    def predict(self, x: Floats, times: Floats) -> Floats:
        slope, level = self._line(x)
        return self.family.shape(slope * _log(times) + level[:, None]).cumhaz * (times > 0)

    def without_rows(self) -> Self:
        return self._replace(rows=NO_ROWS, x=np.empty((0, self.x.shape[1])), cumhaz=np.empty(0))


def start_parametric(rows: FollowUp, x: Floats, family: Family) -> Parametric:
    """β = 0, with the mean and spread of the events' log times. `x` leads with ones."""
    events, log_time = rows.weight * rows.event, _log(rows.time)
    centre = float(np.average(log_time, weights=events))
    spread = max(np.sqrt(np.average((log_time - centre) ** 2, weights=events)), 0.05)
    params = np.zeros(x.shape[1] + 1)
    params[[0, -1]] = centre, np.log(spread)
    if family.proportional:
        params[[0, -1]] = -centre / spread, -np.log(spread)
    return Parametric(family, rows, x, centre, params, np.empty(0), np.nan).at(params)


def _bounded_exp(linear: Floats) -> Floats:
    return np.exp(np.minimum(linear, _LARGEST_EXPONENT))


def _log(times: Floats) -> Floats:
    """With a stand-in at time 0, where callers set the hazard to 0."""
    return np.log(np.where(times > 0, times, times.max(initial=0.0) or 1.0))
