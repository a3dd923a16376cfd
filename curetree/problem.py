"""A model as matrices: where every fit and every resample starts."""

import copy
from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats
from _modelkit.frame import Frame
from _modelkit.interrupts import plain_interrupts
from curetree.incidences import Method
from curetree.latencies import LatencyMethod
from curetree.outcome import Outcome, refuse_instant_events
from curetree.selection import select, sparsities
from curetree.solver.em import Estimate
from curetree.solver.followup import FollowUp, sort_rows
from curetree.solver.parts import Latency
from curetree.tails import gentler_tail
from curetree.tree import Tree


class Problem(NamedTuple):
    """`z` and `x` are on the solver's scale, in the order of `frame`."""

    frame: Frame
    outcome: Outcome
    rows: FollowUp
    incidence: Method
    latency: LatencyMethod
    z: Floats
    x: Floats
    event_times: Floats  # distinct and in order

    @classmethod
    def of(cls, frame: Frame, outcome: Outcome, incidence: Method, latency: LatencyMethod) -> Self:
        if latency.logs_time:
            refuse_instant_events(outcome, frame.index)
        if strata := latency.columns.strata:
            outcome = outcome._replace(notes=[*outcome.notes, *strata.notes(outcome.event)])
        rows = sort_rows(outcome.time, outcome.event, frame.freq_weights, outcome.entry)
        z, x = incidence.prepare(incidence.columns.matrix), latency.prepare(latency.columns.coded)
        event_times = np.unique(rows.time[rows.event > 0])
        problem = cls(frame, outcome, rows, incidence, latency, z, x, event_times)
        if not latency.has_likelihood and (rows.entry is not None or any(sparsities(problem))):
            raise ValueError(
                "aft() has no likelihood, so it takes neither delayed entry nor a penalized "
                "incidence. Use cox(), weibull(), lognormal() or loglogistic()."
            )
        return problem

    @plain_interrupts()
    def solve(self, rows: FollowUp, resampled: bool = False, seed: int = 0) -> Estimate:
        """Fit from scratch to `rows`, which are this problem's under any weights."""
        if self.latency.tail == "auto":
            estimate = self.with_tail("zero").solve(rows, resampled, seed)
            while tail := gentler_tail(rows, estimate.fit):
                estimate = self.with_tail(tail).solve(rows, resampled, seed)
            return estimate
        if any(sparsities(self)):
            return select(self, rows, resampled, seed)

        def fit_beside(latency: Latency) -> Estimate:
            return self.incidence.fit(rows, self.z[rows.source], latency, resampled, seed)

        regrow = not self.incidence.is_regression
        return self.latency.fit(rows, self.x[rows.source], fit_beside, regrow)

    def with_tail(self, tail: str, scale: float = 1.0) -> Self:
        """The same problem under another rule for the tail, whose hazard is times `scale`."""
        latency = copy.copy(self.latency)
        latency.tail, latency.tail_scale = tail, scale
        return self._replace(latency=latency)

    def rival(self) -> Estimate | None:
        """Fit from a distant start, if the incidence has one and likelihoods can be compared."""
        if any(sparsities(self)) or not self.latency.has_likelihood:
            return None
        rows = self.rows
        latency = self.latency.start(rows, self.x[rows.source])
        return self.incidence.rival(rows, self.z[rows.source], latency)


class Solution(NamedTuple):
    """An estimate, and what is needed to report it."""

    estimate: Estimate
    names: list[str]
    to_data_units: Floats  # takes the solver's parameters to the reported ones
    tree: Tree | None
