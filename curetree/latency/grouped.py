"""A parametric latency for times on a coarse grid, which only say in which step each event fell."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.latency.parametric import Parametric
from curetree.likelihood.parts import Profiled
from curetree.likelihood.row import Exposure


def step_starts(rows: FollowUp) -> Floats | None:
    """When each event's step began, or None unless most events are tied.

    A time with tied events is a visit, whose step began at the visit before. An event alone at its
    time has a step as long as the latest visit's. A censored row keeps its own time.
    """
    times, place = np.unique(rows.time[rows.event > 0], return_inverse=True)
    counts = np.bincount(place, rows.patients[rows.event > 0])
    if 2 * len(times) > counts.sum():
        return None
    visits = times[counts > 1]
    visits = visits[np.diff(visits, append=np.inf) > 1e-8 * visits]  # the last of those that round
    widths = np.diff(visits, prepend=0.0)
    latest = (visits.searchsorted(rows.time * (1 + 1e-8), "right") - 1).clip(min=0)
    starts = rows.time - widths[latest] * rows.event
    starts[starts < 1e-8 * rows.time] = 0.0
    return starts if rows.entry is None else np.maximum(starts, rows.entry)


class Grouped(NamedTuple):
    """An event at t has the probability Sᵤ(start) − Sᵤ(t), where its step starts."""

    law: Parametric
    starts: Floats  # a censored row's is its own time
    cumhaz: Floats  # at `starts`
    log_hazard: Floats

    @classmethod
    def of(cls, law: Parametric, starts: Floats) -> Self:
        cumhaz = law.predict(law.x, starts[:, None])[:, 0]
        chance = np.where(law.rows.event > 0, -np.expm1(cumhaz - law.cumhaz), 1.0)
        return cls(law, starts, cumhaz, np.log(chance))

    @property
    def params(self) -> Floats:
        return self.law.params

    @property
    def penalty(self) -> float:
        return self.law.penalty

    @property
    def entry_cumhaz(self) -> Floats:
        return self.law.entry_cumhaz

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        return self

    def at(self, params: Floats) -> Self:
        return self.of(self.law.at(params), self.starts)

    def profile(self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None) -> Profiled:
        """The rows are censored at their starts, and each event adds log(1 − exp(−its hazard))."""
        law, rows, split = self.law, self.law.rows, jacobian.shape[1]
        censored = rows._replace(time=self.starts, event=0 * rows.event)
        whole = law.on(censored, law.x).profile(jacobian, at_exit, at_entry)
        odds = rows.event / np.expm1(np.where(rows.event > 0, law.cumhaz - self.cumhaz, 1.0))
        pull, none = rows.weight * odds, 0 * odds
        (up, bend_up, to_end), (down, bend_down, to_start) = (
            law.terms(time, none, Exposure(pull, none), jacobian[:, :0])
            for time in (rows.time, self.starts)
        )
        slopes = to_end - to_start
        whole.score[split:] += down - up
        whole.information[split:, split:] += (
            bend_down - bend_up + (slopes.T * (pull * (1 + odds))) @ slopes
        )

        def move(step: Floats, fraction: float) -> Grouped:
            return self.at(law.params + fraction * step[split:])

        return Profiled(whole.score, whole.information + whole.bend, 0.0, move)

    def predict(self, x: Floats, times: Floats) -> Floats:
        return self.law.predict(x, times)

    def without_rows(self) -> Self:
        return self
