"""The Cox latency: proportional hazards among the uncured, with a nonparametric baseline."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints, kernel
from _modelkit.survival import risksets
from _modelkit.survival.followup import FollowUp, entry_times
from curetree.latency.tail import Late, Tail
from curetree.likelihood.parts import Entrants, Profiled

_HALVINGS = 20
# In log relative risk. So far ahead of all others, a row fills its risk set to every digit.
_LEAD = 50.0
_LARGEST_EXPONENT = 340.0  # the square of a relative risk must stay finite


class CoxData(NamedTuple):
    """What stays fixed while a Cox latency is fitted."""

    x: Floats  # less `centre`
    centre: Floats
    event: Floats
    events: Floats  # the weight of each row's event
    steps: risksets.Steps
    tail: Tail
    late: Late  # what the tail means for each row
    entry: tuple[Ints, Late] | None = None  # each row's last step and tail, as of its entry
    logged: bool = False  # whether the times are logarithms already

    def linear(self, params: Floats) -> tuple[Floats, Floats]:
        """Each row's log relative risk, and its derivatives.

        A stratum's first event may lead the others so far, or its last lag so far, that going
        further changes only its own jump. It is held there, which keeps the likelihood exact and
        finite. Any other event is left to overflow, and so to be rejected.
        """
        linear = self.x @ params
        if not np.abs(linear).max(initial=0.0) > _LEAD:
            return linear, self.x
        last, mass, is_event = self.steps.last, np.append(self.steps.mass, 0.0), self.event > 0
        alone = is_event & (np.bincount(last, self.event)[last] == 1)
        first = alone & (mass[last - self.steps.parts[last]] == 0)
        final = alone & (mass[last + 1] == 0)
        others = linear[is_event & ~first & ~final]
        highest = np.where(first, others.max(initial=0.0) + _LEAD, np.inf)
        lowest = np.where(final, others.min(initial=0.0) - _LEAD, -np.inf)
        held = linear.clip(lowest, np.where(is_event, highest, _LARGEST_EXPONENT))
        return held, self.x * (held == linear)[:, None]

    def hazards(self, jumps: Floats) -> Floats:
        steps = self.steps
        total = risksets.cumulate(jumps, steps.mass)
        return self.late.hazard(risksets.row_hazards(total, steps.parts, steps.last, self.event))

    def sums(self, columns: Floats, scale: Floats) -> Floats:
        steps, scale = self.steps, scale * self.late.stretch
        return risksets.step_sums(columns, scale, steps.parts, steps.last, self.event)

    def until_entry(self) -> Self:
        """The same rows, censored as they enter."""
        assert self.entry is not None
        (last, late), none = self.entry, np.zeros(len(self.event))
        steps = self.steps._replace(last=last)
        return self._replace(event=none, events=none, steps=steps, late=late, entry=None)

    def beyond(self, times: Floats, stratum: Ints | int) -> Floats:
        """How far `times` lie past their stratum's last event, in log time; 0 if they do not."""
        end = self.steps.end[stratum]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(times > end, times - end if self.logged else np.log(times / end), 0.0)

    def has_events(self) -> Bools:
        """For each stratum."""
        return np.bincount(self.steps.stratum, self.steps.mass) > 0


class Partial(NamedTuple):
    """Cox's partial likelihood at one β, with the baseline that goes with it."""

    loglik: float
    jumps: Floats
    direction: Floats  # Newton's step for β
    factor: Floats  # the information's Cholesky factor, in the lower triangle


def partial_likelihood(data: CoxData, weight: Floats, params: Floats) -> Partial:
    """Evaluate with each row's risk times `weight`, which is its own weight times w."""
    (linear, x), size = data.linear(params), len(params)
    risk = weight * np.exp(linear)
    jumps, information = np.zeros(len(data.steps.mass)), np.zeros((size, size))
    sums = data.sums(x, risk)
    before = None if data.entry is None else data.until_entry()
    if before:
        sums -= before.sums(x, risk)
    loglik = data.events @ linear
    loglik += risksets.breslow_jumps(sums, data.steps.mass, jumps, information)
    exposure = data.hazards(jumps)
    if before:
        exposure -= np.where(risk > 0, before.hazards(jumps), 0.0)
    direction = risksets.cox_direction(x, data.events @ x, risk, exposure, information)
    return Partial(float(loglik), jumps, direction, information)


class Cox(NamedTuple):
    """A Cox latency at given coefficients and baseline."""

    data: CoxData
    params: Floats
    jumps: Floats
    linear: Floats
    slopes: Floats  # of `linear`, in `params`
    relative_risk: Floats
    cumhaz: Floats

    @classmethod
    def of(cls, data: CoxData, params: Floats, jumps: Floats) -> Self:
        linear, slopes = data.linear(params)
        risk = np.exp(linear.clip(min=-2 * _LARGEST_EXPONENT))  # never 0: the tail may be infinite
        return cls(data, params, jumps, linear, slopes, risk, data.hazards(jumps) * risk)

    @property
    def entry_cumhaz(self) -> Floats:
        return self.data.until_entry().hazards(self.jumps) * self.relative_risk

    @property
    def log_hazard(self) -> float:
        mass = self.data.steps.mass
        jumps = mass @ np.log(np.where(mass > 0, self.jumps, 1.0))
        return float(jumps + self.data.events @ self.linear)

    def with_tail(self, tail: Tail) -> Self:
        """The same coefficients and jumps under another tail."""
        data = self.data
        entry = data.entry and (data.entry[0], tail.at(data.entry[1].beyond))
        data = data._replace(tail=tail, late=tail.at(data.late.beyond), entry=entry)
        return self._replace(data=data, cumhaz=data.hazards(self.jumps) * self.relative_risk)

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the weighted partial likelihood, then the baseline."""
        data = self.data
        weight = rows.weight * uncured * (data.late.added < np.inf)
        with np.errstate(over="ignore", invalid="ignore"):  # a wild step loses
            start = partial_likelihood(data, weight, self.params)
            for halvings in range(_HALVINGS):
                params = self.params + start.direction * 0.5**halvings
                trial = partial_likelihood(data, weight, params)
                if start.loglik - 1e-13 * abs(start.loglik) <= trial.loglik < np.inf:
                    return self.of(data, params, trial.jumps)
        return self.of(data, self.params, start.jumps)

    def at(self, params: Floats) -> Self:
        return self.of(self.data, params, self.jumps)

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
            return self.of(self.data, self.params + fraction * step[split:], jumps)

        return Profiled(
            score - reduced @ baseline_score,
            information - reduced @ cross,
            float(baseline_score**2 @ (1 / pivot)),
            move,
            partial(self._baseline_covariance, pivots),
        )

    def _terms(self, weight: Floats, variance: Floats, jacobian: Floats) -> tuple[Floats, ...]:
        """The parameters' score and information, then the sums that `eliminate_baseline` takes."""
        data, x, split = self.data, self.slopes, jacobian.shape[1]
        exposure = weight, self.relative_risk * data.late.stretch, self.cumhaz
        # Not knowing who is cured costs variance · ∇(ζ − cumhaz)² of the information.
        gradient, weighted, expected = _gradients(floats(jacobian), x, variance, *exposure)
        missing = data.sums(gradient, variance * self.relative_risk)
        complete = data.sums(x, weight * self.relative_risk)
        cross = missing[:, 1:-1].copy()
        cross[:, split:] += complete[:, 1:]
        information = weighted.T @ gradient[:, :-1]
        information[split:, split:] += (x.T * expected) @ x
        score = np.concatenate((np.zeros(split), (data.events - expected) @ x))
        return score, information, complete[:, 0].copy(), missing[:, -1].copy(), cross

    def _baseline_covariance(
        self, pivots: Floats, x: Floats, early: Floats, late: Floats
    ) -> Floats:
        """A tridiagonal information makes the cumulative hazards a Markov chain."""
        steps, (risk, stratum) = self.data.steps, self._read(x)
        carried = np.exp(risksets.cumulate(np.log1p(-pivots[2] / pivots[0]), steps.mass))
        scaled = carried * risksets.cumulate(1 / (pivots[0] * carried**2), steps.mass)
        tail = self.data.tail
        at_early, at_late = (tail.at(self.data.beyond(t, stratum)).stretch for t in (early, late))
        covariance = scaled[steps.locate(early, stratum)] * carried[steps.locate(late, stratum)]
        return risk**2 * at_early * at_late * covariance

    def _read(self, x: Floats) -> tuple[Floats, Ints | int]:
        """New rows' relative risks and strata, each as a column."""
        linear = (x[:, : len(self.params)] - self.data.centre) @ self.params
        risk = np.exp(linear.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        return risk[:, None], ints(x[:, -1:]) if len(self.data.steps.end) > 1 else 0

    def predict(self, x: Floats, times: Floats) -> Floats:
        data, (risk, stratum) = self.data, self._read(x)
        baseline = risksets.cumulate(self.jumps, data.steps.mass)[data.steps.locate(times, stratum)]
        beyond = data.beyond(times, stratum)
        # A stratum without events has no hazard to carry on.
        beyond = np.where((beyond > 0) & (baseline == 0), np.inf, beyond)
        with np.errstate(over="ignore"):
            return risk * data.tail.at(beyond).hazard(baseline)

    def first_hazard(self, x: Floats) -> Floats:
        """Each new row's cumulative hazard at its stratum's first event; infinite with none."""
        steps, (risk, stratum) = self.data.steps, self._read(x)
        ends = (steps.parts > 0) & (steps.mass > 0)
        first = np.full(len(steps.end), np.inf)
        np.minimum.at(first, steps.stratum[ends], risksets.cumulate(self.jumps, steps.mass)[ends])
        return risk * first[stratum]

    def without_rows(self) -> "Cox":
        data = self.data
        return rowless_cox(data.steps, self.jumps, self.params, data.centre, data.tail, data.logged)


@kernel
def _gradients(
    jacobian: Floats, x: Floats, variance: Floats, weight: Floats, risk: Floats, cumhaz: Floats
) -> tuple[Floats, Floats, Floats]:
    """Each row's ∇(ζ − cumhaz) and its `risk`, what that multiplies in the information, and its
    expected events. A row that is surely cured has none of them: its hazard may be infinite.
    """
    (n, split), size = jacobian.shape, x.shape[1]
    gradient, weighted = np.zeros((n, split + size + 1)), np.zeros((n, split + size))
    expected = np.zeros(n)
    for i in range(n):
        if weight[i] > 0.0:
            expected[i], gradient[i, split + size] = weight[i] * cumhaz[i], risk[i]
            for j in range(split):
                gradient[i, j], weighted[i, j] = jacobian[i, j], -variance[i] * jacobian[i, j]
            for j in range(size):
                gradient[i, split + j] = -cumhaz[i] * x[i, j]
                weighted[i, split + j] = variance[i] * cumhaz[i] * x[i, j]
    return gradient, weighted, expected


def rowless_cox(
    steps: risksets.Steps, jumps: Floats, params: Floats, centre: Floats, tail: Tail, logged: bool
) -> Cox:
    """A Cox latency that can only predict."""
    empty, x = np.empty(0), np.empty((0, len(params)))
    steps = steps._replace(last=ints(empty))
    data = CoxData(x, centre, empty, empty, steps, tail, tail.at(empty), logged=logged)
    return Cox(data, params, jumps, empty, x, empty, empty)


def start_cox(
    rows: FollowUp, x: Floats, tail: Tail, ties: str, n_strata: int = 0, logged: bool = False
) -> Cox:
    """A Cox latency with β = 0, whose baseline takes every censored row to be cured.

    `x` is in the order of `rows`, has no intercept, and is near 0 for a typical row. With strata,
    its last column is their code.
    """
    stratum: Ints | int = 0
    if n_strata:
        x, stratum = x[:, :-1], ints(x[:, -1])
    events, origin = rows.weight * rows.event, np.zeros(x.shape[1])
    # A saved file's finite addition is that of a patient with the events' mean covariates.
    centre = events @ x / events.sum() if 0 < tail.added < np.inf else origin
    steps = risksets.baseline_steps(rows, ties, stratum, max(n_strata, 1))
    x = floats(x - centre)
    data = CoxData(x, centre, rows.event, events, steps, tail, tail.at(origin), None, logged)

    def late(times: Floats) -> Late:
        # In a stratum without events, everyone has outlasted them all.
        outlasted = ~data.has_events()[stratum] & (times > -np.inf)
        return tail.at(np.where(outlasted, np.inf, data.beyond(times, stratum)))

    data = data._replace(late=late(rows.time))
    jumps = np.zeros(len(steps.mass))
    sums = data.sums(np.empty((len(x), 0)), events)
    risksets.breslow_jumps(sums, steps.mass, jumps, np.empty((0, 0)))
    if rows.entry is not None:
        entry = entry_times(rows)
        data = data._replace(entry=(steps.locate(entry, stratum), late(entry)))
    return Cox.of(data, origin, jumps)
