"""The Cox latency: proportional hazards among the uncured, with a nonparametric baseline."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, ints, lean_kernel
from _modelkit.survival import risksets
from _modelkit.survival.cox import LARGEST_EXPONENT, CoxData, newton_step
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import Tail
from curetree.likelihood.parts import Profiled
from curetree.likelihood.row import Exposure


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
        risk = np.exp(linear.clip(min=-2 * LARGEST_EXPONENT))  # never 0: the tail may be infinite
        return cls(data, params, jumps, linear, slopes, risk, data.hazards(jumps) * risk)

    @property
    def entry_cumhaz(self) -> Floats:
        return self.data.until_entry().hazards(self.jumps) * self.relative_risk

    @property
    def log_hazard(self) -> Floats:
        logs = np.log(np.where(self.data.steps.mass > 0, self.jumps, 1.0))
        return self.data.by_row(logs) + self.linear

    def with_tail(self, tail: Tail) -> Self:
        """The same coefficients and jumps under another tail."""
        data = self.data.with_tail(tail)
        return self._replace(data=data, cumhaz=data.hazards(self.jumps) * self.relative_risk)

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the weighted partial likelihood, then the baseline."""
        weight = rows.weight * uncured * (self.data.late.added < np.inf)
        better = newton_step(self.data, weight, self.params)
        return self.of(self.data, better.params, better.jumps)

    def at(self, params: Floats) -> Self:
        return self.of(self.data, params, self.jumps)

    def profile(
        self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None
    ) -> Profiled | None:
        data, split = self.data, jacobian.shape[1]
        terms = self._terms(at_exit, jacobian)
        if at_entry:
            before = self._replace(data=data.until_entry(), cumhaz=self.entry_cumhaz)
            for total, part in zip(terms, before._terms(at_entry, jacobian), strict=True):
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
            jumps = self.jumps.copy()
            risksets.move_baseline(jumps, pivots, cross @ step, fraction)
            return self.of(self.data, self.params + fraction * step[split:], jumps)

        return Profiled(
            score - reduced @ baseline_score,
            information - reduced @ cross,
            float(baseline_score**2 @ (1 / pivot)),
            move,
            partial(self._baseline_covariance, pivots),
            pivots=pivots,
        )

    def _terms(self, at: Exposure, jacobian: Floats) -> tuple[Floats, ...]:
        """The parameters' score and information, then the sums that `eliminate_baseline` takes."""
        data, x, split = self.data, self.slopes, jacobian.shape[1]
        weight, variance, jacobian = at.uncured, at.variance, at.tilted(jacobian)
        exposure = weight, self.relative_risk * data.late.stretch, self.cumhaz
        # Not knowing who is cured costs variance · ∇(ζ − cumhaz)² of the information.
        n, size = len(x), split + x.shape[1]
        gradient, weighted, expected = np.zeros((n, size + 1)), np.zeros((n, size)), np.zeros(n)
        _gradients(floats(jacobian), x, variance, *exposure, gradient, weighted, expected)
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
        steps, (risk, stratum) = self.data.steps, self.read(x)
        carried = np.exp(risksets.cumulate(np.log1p(-pivots[2] / pivots[0]), steps.mass))
        scaled = carried * risksets.cumulate(1 / (pivots[0] * carried**2), steps.mass)
        tail = self.data.tail
        at_early, at_late = (tail.at(self.data.beyond(t, stratum)).stretch for t in (early, late))
        covariance = scaled[steps.locate(early, stratum)] * carried[steps.locate(late, stratum)]
        return risk**2 * at_early * at_late * covariance

    def read(self, x: Floats) -> tuple[Floats, Ints | int]:
        """New rows' relative risks and strata, each as a column."""
        linear = (x[:, : len(self.params)] - self.data.centre) @ self.params
        risk = np.exp(linear.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT))
        return risk[:, None], ints(x[:, -1:]) if len(self.data.steps.end) > 1 else 0

    def predict(self, x: Floats, times: Floats) -> Floats:
        data, (risk, stratum) = self.data, self.read(x)
        baseline = risksets.cumulate(self.jumps, data.steps.mass)[data.steps.locate(times, stratum)]
        beyond = data.beyond(times, stratum)
        # A stratum without events has no hazard to carry on.
        beyond = np.where((beyond > 0) & (baseline == 0), np.inf, beyond)
        with np.errstate(over="ignore"):
            return risk * data.tail.at(beyond).hazard(baseline)

    def first_hazard(self, x: Floats) -> Floats:
        """Each new row's cumulative hazard at its stratum's first event; infinite with none."""
        steps, (risk, stratum) = self.data.steps, self.read(x)
        ends = (steps.parts > 0) & (steps.mass > 0)
        first = np.full(len(steps.end), np.inf)
        np.minimum.at(first, steps.stratum[ends], risksets.cumulate(self.jumps, steps.mass)[ends])
        return risk * first[stratum]

    def without_rows(self) -> "Cox":
        data = self.data
        return rowless_cox(data.steps, self.jumps, self.params, data.centre, data.tail, data.logged)


@lean_kernel
def _gradients(
    jacobian: Floats, x: Floats, variance: Floats, weight: Floats, risk: Floats, cumhaz: Floats,
    gradient: Floats, weighted: Floats, expected: Floats,
) -> None:  # fmt: skip
    """Write each row's ∇(ζ − cumhaz) and its `risk`, what that multiplies in the information, and
    its expected events. A row that is surely cured has none of them: its hazard may be infinite.
    """
    (n, split), size = jacobian.shape, x.shape[1]
    for i in range(n):
        if weight[i] > 0.0:
            expected[i], gradient[i, split + size] = weight[i] * cumhaz[i], risk[i]
            for j in range(split):
                gradient[i, j], weighted[i, j] = jacobian[i, j], -variance[i] * jacobian[i, j]
            for j in range(size):
                gradient[i, split + j] = -cumhaz[i] * x[i, j]
                weighted[i, split + j] = variance[i] * cumhaz[i] * x[i, j]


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
    """A Cox latency with β = 0, whose baseline takes every censored row to be cured."""
    data = CoxData.of(rows, x, tail, ties, n_strata, logged)
    jumps, sums = np.zeros(len(data.steps.mass)), data.sums(np.empty((len(x), 0)), data.events)
    risksets.breslow_jumps(sums, data.steps.mass, jumps, np.empty((0, 0)))
    return Cox.of(data, np.zeros(len(data.centre)), jumps)
