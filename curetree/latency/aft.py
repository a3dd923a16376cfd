"""The semiparametric accelerated failure time latency: log T = xᵀβ + an error of any law.

Given β, the residual times T · exp(−xᵀβ) follow a Cox model with no covariates, which the EM loop
fits. β minimises Gehan's rank loss with each row weighted by its chance of being uncured (Zhang
and Peng, 2007). That loss is no likelihood, so `settle` alternates between the two.
"""

from typing import NamedTuple, Self, cast

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import NO_ROWS, FollowUp
from _modelkit.survival.tail import Tail
from curetree.incidence.learned import with_verdict_of
from curetree.latency.cox import Cox, start_cox
from curetree.latency.gehan import minimize_gehan
from curetree.likelihood.em import Estimate, evaluate, maximize
from curetree.likelihood.parts import Profiled
from curetree.likelihood.row import Exposure

# The minimiser sits where some residuals tie, so rounding error would decide their order. They are
# ordered as for a slightly smaller β instead, and rounded so that true ties stay ties.
_SHRINK = 1 - 1e-4
_DECIMALS = 6
_ROUNDS = 60
_TOLERANCE = 1e-5  # of a move in β, in rough standard errors
_LARGEST_GAP = 0.25  # between β and the minimiser that it implies, in the same units


class Aft(NamedTuple):
    """An accelerated failure time latency at given coefficients and law of the residuals."""

    rows: FollowUp
    x: Floats
    centre: float  # the events' mean log time
    params: Floats
    errors: Cox

    @property
    def residuals(self) -> Floats:
        """Each row's log time on its own accelerated clock."""
        return _residuals(self.rows.time, self.x @ self.params, self.centre)

    @property
    def cumhaz(self) -> Floats:
        return self.errors.cumhaz

    @property
    def entry_cumhaz(self) -> Floats:
        return np.zeros(len(self.x))

    @property
    def log_hazard(self) -> Floats:
        return self.errors.log_hazard

    def with_tail(self, tail: Tail) -> Self:
        return self._replace(errors=self.errors.with_tail(tail))

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """Refit the law of the residuals, with β held."""
        return self._replace(errors=self.errors.update(rows, uncured))

    def at(self, params: Floats) -> Self:
        """The residuals change order, so their law starts afresh. Without rows, it stays."""
        if not len(self.rows.time):
            return self._replace(params=params)
        residuals = _residuals(self.rows.time, self.x @ params, self.centre)
        errors = _errors(self.rows, residuals, self.errors.data.tail)
        return self._replace(params=params, errors=errors)

    def profile(
        self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None
    ) -> Profiled | None:
        """β has no score. Its information only tells in which directions the events vary."""
        inner = self.errors.profile(jacobian, at_exit, None)
        if inner is None:
            return None
        split, size = len(inner.score), len(inner.score) + len(self.params)

        def move(step: Floats, fraction: float) -> Aft:
            return self._replace(errors=cast(Cox, inner.move(step[:split], fraction)))

        information = np.zeros((size, size))
        information[:split, :split] = inner.information
        information[split:, split:] = self.scatter()
        score = np.concatenate((inner.score, np.zeros(len(self.params))))
        return Profiled(score, information, inner.baseline_decrement, move)

    def scatter(self) -> Floats:
        """The sums of squares and products of the events' covariates about their mean."""
        events = self.rows.weight * self.rows.event
        centred = self.x - events @ self.x / events.sum()
        return (centred.T * events) @ centred

    def predict(self, x: Floats, times: Floats) -> Floats:
        residuals = _residuals(times, (x @ self.params)[:, None], self.centre)
        return self.errors.predict(x[:, :0], residuals)

    def without_rows(self) -> Self:
        return self._replace(rows=NO_ROWS, x=np.empty((0, 0)), errors=self.errors.without_rows())


def start_aft(rows: FollowUp, x: Floats, tail: Tail) -> Aft:
    """The rank estimate from the events alone."""
    events = rows.event > 0
    centre = float(np.average(np.log(rows.time[events]), weights=rows.weight[events]))
    params = minimize_gehan(rows, x, rows.event, np.zeros(x.shape[1]))
    errors = _errors(rows, _residuals(rows.time, x @ params, centre), tail)
    return Aft(rows, x, centre, params, errors)


def settle(rows: FollowUp, estimate: Estimate) -> Estimate:
    """Move β to the rank estimate and rerun the EM loop, until neither changes the other.

    The weights jump when two residuals change places, so the rank estimate can leap over β without
    ever meeting it. Each reversal halves the moves, which closes in on the place of the leap.
    """
    latency = estimate.fit.latency
    assert isinstance(latency, Aft)
    residuals, events = latency.residuals, rows.event > 0
    variance = np.cov(residuals[events], aweights=rows.weight[events], bias=True)
    metric = latency.scatter() / max(float(variance), 1e-6)
    start = estimate
    share, previous, objectives = 1.0, np.zeros(len(latency.params)), estimate.objectives
    for _ in range(_ROUNDS):
        fit = estimate.fit
        params, uncured = fit.latency.params, fit.posterior.uncured
        step = minimize_gehan(rows, latency.x, uncured, params) - params
        share /= 2 if step @ metric @ previous < 0 else 1
        gap, previous = np.sqrt(abs(step @ metric @ step)), step
        if share * gap < _TOLERANCE:
            converged = bool(estimate.converged and gap < _LARGEST_GAP)
            estimate = estimate._replace(converged=converged, objectives=objectives)
            return with_verdict_of(start, estimate)
        moved = latency.at(params + share * step).update(rows, uncured)
        estimate = maximize(rows, evaluate(rows, fit.incidence, moved))
        objectives = objectives + estimate.objectives[1:]
    return estimate._replace(converged=False, objectives=objectives)


def held_by_ties(latency: Aft) -> float:
    """The share of the pairs of events that differ in covariates, and yet tie in their residuals.

    The loss has a corner for each such pair, and many of them hold β at one value.
    """
    rows, is_event = latency.rows, latency.rows.event > 0
    weight, x = rows.weight[is_event], latency.x[is_event]
    residuals = (np.log(rows.time[is_event]) - x @ latency.params).round(4)[:, None]
    tied, alike = (
        np.sum(np.bincount(np.unique(key, axis=0, return_inverse=True)[1], weight) ** 2)
        for key in (residuals, np.hstack((residuals, x)))
    )
    return float((tied - alike) / weight.sum() ** 2)


def _residuals(times: Floats, linear: Floats, centre: float) -> Floats:
    with np.errstate(divide="ignore"):
        return np.round(np.log(times) - centre - _SHRINK * linear, _DECIMALS)


def _errors(rows: FollowUp, residuals: Floats, tail: Tail) -> Cox:
    none = np.empty((len(residuals), 0))
    return start_cox(rows._replace(time=residuals), none, tail, "breslow", logged=True)
