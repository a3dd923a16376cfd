"""Cox's partial likelihood, with strata, delayed entry, and Breslow's or Efron's ties."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints
from _modelkit.numerics.newton import backtrack, less_rounding
from _modelkit.survival import risksets
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.tail import Late, Tail

# In log relative risk. So far ahead of all others, a row fills its risk set to every digit.
_LEAD = 50.0
LARGEST_EXPONENT = 340.0  # the square of a relative risk must stay finite


class CoxData(NamedTuple):
    """What stays fixed while a Cox model is fitted."""

    x: Floats  # less `centre`
    centre: Floats
    event: Floats
    events: Floats  # the weight of each row's event
    steps: risksets.Steps
    tail: Tail
    late: Late  # what the tail means for each row
    entry: tuple[Ints, Late] | None = None  # each row's last step and tail, as of its entry
    logged: bool = False  # whether the times are logarithms already

    @classmethod
    def of(
        cls,
        rows: FollowUp,
        x: Floats,
        tail: Tail,
        ties: str,
        n_strata: int = 0,
        logged: bool = False,
    ) -> Self:
        """`x` is in the order of `rows`, has no intercept, and is near 0 for a typical row.

        With strata, its last column is their code.
        """
        stratum: Ints | int = 0
        if n_strata:
            x, stratum = x[:, :-1], ints(x[:, -1])
        events, origin = rows.weight * rows.event, np.zeros(x.shape[1])
        # A saved file's finite addition is that of a patient with the events' mean covariates.
        centre = events @ x / events.sum() if 0 < tail.added < np.inf else origin
        steps = risksets.baseline_steps(rows, ties, stratum, max(n_strata, 1))
        x = floats(x - centre)
        data = cls(x, centre, rows.event, events, steps, tail, tail.at(origin), None, logged)

        def late(times: Floats) -> Late:
            # In a stratum without events, everyone has outlasted them all.
            outlasted = ~data.has_events()[stratum] & (times > -np.inf)
            return tail.at(np.where(outlasted, np.inf, data.beyond(times, stratum)))

        if rows.entry is None:
            return data._replace(late=late(rows.time))
        entry = entry_times(rows)
        return data._replace(
            late=late(rows.time), entry=(steps.locate(entry, stratum), late(entry))
        )

    def with_tail(self, tail: Tail) -> Self:
        entry = self.entry and (self.entry[0], tail.at(self.entry[1].beyond))
        return self._replace(tail=tail, late=tail.at(self.late.beyond), entry=entry)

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
        held = linear.clip(lowest, np.where(is_event, highest, LARGEST_EXPONENT))
        return held, self.x * (held == linear)[:, None]

    def hazards(self, jumps: Floats) -> Floats:
        return self.late.hazard(self.by_row(risksets.cumulate(jumps, self.steps.mass)))

    def by_row(self, values: Floats) -> Floats:
        """The value at each row's last step; for tied events, the mean over their steps."""
        steps, work = self.steps, (np.zeros(len(values)), np.empty(len(self.event)))
        return risksets.row_hazards(values, steps.parts, steps.last, self.event, *work)

    def sums(self, columns: Floats, scale: Floats) -> Floats:
        steps, scale = self.steps, scale * self.late.stretch
        sums = np.zeros((len(steps.parts), columns.shape[1] + 1))
        return risksets.step_sums(columns, scale, steps.parts, steps.last, self.event, sums)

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


class PartialLikelihood(NamedTuple):
    """Cox's partial likelihood at one β, with the baseline that goes with it."""

    params: Floats
    loglik: float
    jumps: Floats
    direction: Floats  # Newton's step for β
    factor: Floats  # the information's Cholesky factor, in the lower triangle


def partial_likelihood(data: CoxData, weight: Floats, params: Floats) -> PartialLikelihood:
    """Evaluate with each row's risk times `weight`: its own, times any frailty or exp(offset)."""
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
    direction = data.events @ x
    if not risksets.cox_direction(x, direction, risk, exposure, information):
        direction[:] = 0.0
    return PartialLikelihood(params, float(loglik), jumps, direction, information)


def newton_step(data: CoxData, weight: Floats, params: Floats) -> PartialLikelihood:
    """One step from `params` that does not lower the partial likelihood."""
    with np.errstate(over="ignore", invalid="ignore"):
        start = partial_likelihood(data, weight, params)

    def move(fraction: float) -> PartialLikelihood:
        return partial_likelihood(data, weight, params + fraction * start.direction)

    return backtrack(move, lambda trial: trial.loglik, less_rounding(start.loglik)) or start
