"""The Cox latency: proportional hazards among the uncured, with a nonparametric baseline."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats, Ints, floats, ints
from curetree.solver import risksets
from curetree.solver.followup import FollowUp, entry_times
from curetree.solver.parts import Entrants, Profiled

# The cumulative hazard added after the last event, for a patient with the events' mean covariates.
TAILS = {"zero": np.inf, "soft": 1.0, "light": 0.25}

_HALVINGS = 20
LARGEST_EXPONENT = 150.0  # products of a few relative risks must stay finite


class CoxData(NamedTuple):
    """What stays fixed while a Cox latency is fitted."""

    x: Floats  # centred on the events' mean, so that the events' linear predictors sum to 0
    centre: Floats
    event: Floats
    steps: risksets.Steps
    tail: float
    row_tail: Floats  # `tail` for rows censored after their stratum's last event, else 0
    entry: tuple[Ints, Floats] | None = None  # each row's last step and tail, as of its entry

    def relative_risk(self, params: Floats) -> Floats:
        return bounded_exp(self.x @ params)

    def hazards(self, jumps: Floats) -> Floats:
        steps = self.steps
        total = risksets.cumulate(jumps, steps.mass)
        return risksets.row_hazards(total, steps.parts, steps.last, self.event, self.row_tail)

    def sums(self, columns: Floats, scale: Floats) -> Floats:
        return risksets.step_sums(columns, scale, self.steps.parts, self.steps.last, self.event)

    def until_entry(self) -> Self:
        """The same rows, censored as they enter."""
        assert self.entry is not None
        last, tail = self.entry
        steps = self.steps._replace(last=last)
        return self._replace(event=np.zeros(len(last)), steps=steps, row_tail=tail, entry=None)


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
    sums, tails = data.sums(data.x, risk), data.row_tail
    before = None if data.entry is None else data.until_entry()
    if before:
        sums -= before.sums(data.x, risk)
    loglik = risksets.breslow_jumps(sums, data.steps.mass, jumps, information)
    if data.tail < np.inf:
        loglik -= float(risk @ (tails - before.row_tail if before else tails))
    exposure = hazard = data.hazards(jumps)
    if before:
        exposure = hazard - np.where(risk > 0, before.hazards(jumps), 0.0)
    direction = risksets.cox_direction(data.x, risk, exposure, information)
    return Partial(loglik, jumps, hazard, direction, information)


class Cox(NamedTuple):
    """A Cox latency at given coefficients and baseline."""

    data: CoxData
    params: Floats
    jumps: Floats
    relative_risk: Floats
    cumhaz: Floats

    @property
    def entry_cumhaz(self) -> Floats:
        return self.data.until_entry().hazards(self.jumps) * self.relative_risk

    @property
    def log_hazard(self) -> float:
        mass = self.data.steps.mass
        return float(mass @ np.log(np.where(mass > 0, self.jumps, 1.0)))

    def with_tail(self, added: float) -> Self:
        """The same coefficients and jumps, with `added` as the cumulative hazard of the tail."""
        data = self.data
        entry = data.entry and (data.entry[0], np.where(data.entry[1] > 0, added, 0.0))
        data = data._replace(
            tail=added, row_tail=np.where(data.row_tail > 0, added, 0.0), entry=entry
        )
        return self._replace(data=data).at(self.params)

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the weighted partial likelihood, then the baseline."""
        data = self.data
        weight = rows.weight * uncured * (data.row_tail < np.inf)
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
        self,
        rows: FollowUp,
        uncured: Floats,
        variance: Floats,
        jacobian: Floats,
        entrants: Entrants | None = None,
    ) -> Profiled | None:
        data, split = self.data, jacobian.shape[1]
        terms = self._terms(rows.weight * uncured, variance, jacobian)
        if entrants:
            before = self._replace(data=data.until_entry(), cumhaz=self.entry_cumhaz)
            for total, part in zip(terms, before._terms(*entrants, jacobian), strict=True):
                total -= part
        score, information, at_risk, missing, cross = terms
        pivots = np.zeros((3, len(self.jumps)))
        if not risksets.eliminate_baseline(
            self.jumps, data.steps.mass, at_risk, missing, cross, pivots
        ):
            return None
        pivot, baseline_score = pivots[:2]
        reduced = cross.T / pivot

        def move(step: Floats, fraction: float) -> Cox:
            jumps = risksets.move_baseline(self.jumps, pivots, cross @ step, fraction)
            return self._placed(self.params + fraction * step[split:], jumps)

        return Profiled(
            score - reduced @ baseline_score,
            information - reduced @ cross,
            float(baseline_score**2 @ (1 / pivot)),
            move,
            partial(self._baseline_covariance, pivots),
        )

    def _terms(self, weight: Floats, variance: Floats, jacobian: Floats) -> tuple[Floats, ...]:
        """The parameters' score and information, then the sums that `eliminate_baseline` takes."""
        data, risk, split = self.data, self.relative_risk, jacobian.shape[1]
        cumhaz = np.where(weight > 0, self.cumhaz, 0.0)  # infinite under the zero tail

        # Not knowing who is cured costs variance · ∇(ζ − cumhaz)² of the information.
        gradient = np.concatenate((jacobian, data.x * -cumhaz[:, None], risk[:, None]), axis=1)
        missing = data.sums(gradient, variance * risk)
        complete = data.sums(data.x, weight * risk)
        cross = missing[:, 1:-1].copy()
        cross[:, split:] += complete[:, 1:]
        gradient, expected = gradient[:, :-1], weight * cumhaz
        information = (gradient.T * -variance) @ gradient
        information[split:, split:] += (data.x.T * expected) @ data.x
        score = np.concatenate((np.zeros(split), -expected @ data.x))
        return score, information, complete[:, 0].copy(), missing[:, -1].copy(), cross

    def _baseline_covariance(
        self, pivots: Floats, x: Floats, early: Floats, late: Floats
    ) -> Floats:
        """A tridiagonal information makes the cumulative hazards a Markov chain."""
        steps, (risk, stratum) = self.data.steps, self._read(x)
        carried = np.exp(risksets.cumulate(np.log1p(-pivots[2] / pivots[0]), steps.mass))
        scaled = carried * risksets.cumulate(1 / (pivots[0] * carried**2), steps.mass)
        return risk**2 * scaled[steps.locate(early, stratum)] * carried[steps.locate(late, stratum)]

    def _read(self, x: Floats) -> tuple[Floats, Ints | int]:
        """New rows' relative risks and strata, each as a column."""
        size = len(self.params)
        risk = bounded_exp((x[:, :size] - self.data.centre) @ self.params)
        return risk[:, None], ints(x[:, -1:]) if len(self.data.steps.end) > 1 else 0

    def predict(self, x: Floats, times: Floats) -> Floats:
        steps, (risk, stratum) = self.data.steps, self._read(x)
        baseline = risksets.cumulate(self.jumps, steps.mass)[steps.locate(times, stratum)]
        return risk * (baseline + np.where(times > steps.end[stratum], self.data.tail, 0.0))

    def without_rows(self) -> Self:
        data, empty = self.data, np.empty(0)
        steps = data.steps._replace(last=ints(empty))
        x = np.empty((0, len(self.params)))
        data = data._replace(x=x, event=empty, steps=steps, row_tail=empty, entry=None)
        return self._replace(data=data, relative_risk=empty, cumhaz=empty)


def start_cox(
    rows: FollowUp, x: Floats, tail: str, ties: str = "breslow", n_strata: int = 0
) -> Cox:
    """A Cox latency with β = 0, whose baseline takes every censored row to be cured.

    `x` is in the order of `rows` and has no intercept. With strata, its last column is their code.
    """
    stratum: Ints | int = 0
    if n_strata:
        x, stratum = x[:, :-1], ints(x[:, -1])
    events = rows.weight * rows.event
    centre = events @ x / events.sum()
    steps = risksets.baseline_steps(rows, ties, stratum, max(n_strata, 1))

    def tails(times: Floats) -> Floats:
        return np.where(times > steps.end[stratum], TAILS[tail], 0.0)

    data = CoxData(floats(x - centre), centre, rows.event, steps, TAILS[tail], tails(rows.time))
    jumps = np.zeros(len(steps.mass))
    sums = data.sums(np.empty((len(x), 0)), events)
    risksets.breslow_jumps(sums, steps.mass, jumps, np.empty((0, 0)))
    if rows.entry is not None:
        entry = entry_times(rows)
        data = data._replace(entry=(steps.locate(entry, stratum), tails(entry)))
    return Cox(data, np.zeros(x.shape[1]), jumps, np.ones(len(x)), data.hazards(jumps))


def bounded_exp(linear: Floats) -> Floats:
    """A relative risk that cannot overflow."""
    return np.exp(np.maximum(np.minimum(linear, LARGEST_EXPONENT), -LARGEST_EXPONENT))
