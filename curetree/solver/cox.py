"""The Cox latency: proportional hazards among the uncured, with a nonparametric baseline."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats, floats
from curetree.solver import risksets
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Profiled

# The cumulative hazard added after the last event, for a patient with the events' mean covariates.
TAILS = {"zero": np.inf, "soft": 1.0}

_HALVINGS = 20
_LARGEST_EXPONENT = 150.0  # products of a few relative risks must stay finite


class CoxData(NamedTuple):
    """What stays fixed while a Cox latency is fitted."""

    x: Floats  # centred on the events' mean, so that the events' linear predictors sum to 0
    centre: Floats
    event: Floats
    steps: risksets.Steps
    tail: float
    row_tail: Floats  # `tail` for rows censored after the last event, else 0
    first_late: int  # the first such row

    def relative_risk(self, params: Floats) -> Floats:
        return _bounded_exp(self.x @ params)

    def hazards(self, jumps: Floats) -> Floats:
        steps = self.steps
        return risksets.row_hazards(jumps, steps.parts, steps.last, self.event, self.row_tail)

    def sums(self, columns: Floats, scale: Floats) -> Floats:
        return risksets.step_sums(columns, scale, self.steps.parts, self.steps.last, self.event)


class Partial(NamedTuple):
    """Cox's partial likelihood at one β, with the baseline that goes with it."""

    loglik: float
    jumps: Floats
    hazard: Floats  # each row's cumulative baseline hazard
    direction: Floats  # Newton's step for β
    factor: Floats  # the information's Cholesky factor, in the lower triangle


def partial_likelihood(data: CoxData, risk: Floats) -> Partial:
    """Evaluate with `risk` = weight · w · exp(xᵀβ) for each row."""
    size = data.x.shape[1]
    jumps, information = np.zeros(len(data.steps.mass)), np.zeros((size, size))
    loglik = risksets.breslow_jumps(data.sums(data.x, risk), data.steps.mass, jumps, information)
    if data.tail < np.inf:
        loglik -= data.tail * risk[data.first_late :].sum()
    hazard = data.hazards(jumps)
    direction = risksets.cox_direction(data.x, risk, hazard, information)
    return Partial(loglik, jumps, hazard, direction, information)


class Cox(NamedTuple):
    """A Cox latency at given coefficients and baseline."""

    data: CoxData
    params: Floats
    jumps: Floats
    relative_risk: Floats
    cumhaz: Floats

    @property
    def log_hazard(self) -> float:
        return float(self.data.steps.mass[1:] @ np.log(self.jumps[1:]))

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the weighted partial likelihood, then the baseline."""
        data, weight = self.data, rows.weight * uncured
        start = partial_likelihood(data, weight * self.relative_risk)
        step = start.direction
        for _ in range(_HALVINGS):
            params = self.params + step
            risk = data.relative_risk(params)
            trial = partial_likelihood(data, weight * risk)
            if trial.loglik >= start.loglik - 1e-13 * abs(start.loglik):
                return type(self)(data, params, trial.jumps, risk, trial.hazard * risk)
            step = step / 2
        return self._replace(jumps=start.jumps, cumhaz=start.hazard * self.relative_risk)

    def at(self, params: Floats) -> Self:
        return self._placed(params, self.jumps)

    def _placed(self, params: Floats, jumps: Floats) -> Self:
        risk = self.data.relative_risk(params)
        return type(self)(self.data, params, jumps, risk, self.data.hazards(jumps) * risk)

    def profile(
        self, rows: FollowUp, uncured: Floats, variance: Floats, jacobian: Floats
    ) -> Profiled | None:
        data, risk, split = self.data, self.relative_risk, jacobian.shape[1]
        weight = rows.weight * uncured
        cumhaz = np.where(uncured > 0, self.cumhaz, 0.0)  # infinite under the zero tail

        # Not knowing who is cured costs variance · ∇(ζ − cumhaz)² of the information.
        gradient = np.concatenate((jacobian, data.x * -cumhaz[:, None], risk[:, None]), axis=1)
        missing = data.sums(gradient, variance * risk)
        complete = data.sums(data.x, weight * risk)
        cross = missing[:, 1:-1].copy()
        cross[:, split:] += complete[:, 1:]
        pivots = np.zeros((3, len(self.jumps)))
        if not risksets.eliminate_baseline(
            self.jumps, data.steps.mass, complete[:, 0].copy(), missing[:, -1].copy(), cross, pivots
        ):
            return None

        gradient, expected = gradient[:, :-1], weight * cumhaz
        pivot, baseline_score = pivots[0, 1:], pivots[1, 1:]
        reduced = cross[1:].T / pivot
        information = (gradient.T * -variance) @ gradient - reduced @ cross[1:]
        information[split:, split:] += (data.x.T * expected) @ data.x
        score = -(reduced @ baseline_score)
        score[split:] -= expected @ data.x

        def move(step: Floats, fraction: float) -> Cox:
            jumps = risksets.move_baseline(self.jumps, pivots, cross @ step, fraction)
            return self._placed(self.params + fraction * step[split:], jumps)

        return Profiled(score, information, float(baseline_score**2 @ (1 / pivot)), move)

    def predict(self, x: Floats, times: Floats) -> Floats:
        step_times = self.data.steps.time
        baseline = self.jumps.cumsum()[step_times.searchsorted(times, "right") - 1]
        baseline = baseline + np.where(times > step_times[-1], self.data.tail, 0.0)
        return _bounded_exp((x - self.data.centre) @ self.params)[:, None] * baseline


def start_cox(rows: FollowUp, x: Floats, tail: str, ties: str = "breslow") -> Cox:
    """A Cox latency with β = 0, whose baseline takes every censored row to be cured.

    `x` is in the order of `rows` and has no intercept.
    """
    events = rows.weight * rows.event
    centre = events @ x / events.sum()
    steps = risksets.baseline_steps(rows, ties)
    first_late = int(rows.time.searchsorted(steps.time[-1], "right"))
    row_tail = np.zeros(len(x))
    row_tail[first_late:] = TAILS[tail]
    data = CoxData(floats(x - centre), centre, rows.event, steps, TAILS[tail], row_tail, first_late)
    jumps = steps.mass / steps.mass[::-1].cumsum()[::-1]
    return Cox(data, np.zeros(x.shape[1]), jumps, np.ones(len(x)), data.hazards(jumps))


def _bounded_exp(linear: Floats) -> Floats:
    return np.exp(np.maximum(np.minimum(linear, _LARGEST_EXPONENT), -_LARGEST_EXPONENT))
