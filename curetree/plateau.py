"""Whether follow-up is long enough to tell cure from a late event."""

from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.kaplan_meier import kaplan_meier

_LAST_EVENTS = 10
_MARGIN = 0.05  # the share of the event-free who may have a late event without it mattering
_LEVEL = 0.05


class FollowUpTest(NamedTuple):
    """A test of the hypothesis that events were still coming, at a rate that matters, at the end.

    Attributes
    ----------
    pvalue : float
        A small value is evidence of sufficient follow-up. It is twice the smaller of the next two.
    gap_pvalue : float
        The chance of so long a time without events, had the hazard of the last ten held.
    rate_pvalue : float
        The chance of so few events in the second half of follow-up, at a hazard that would take 5%
        of the event-free in as long again (less, if events are rare throughout).
    sufficient : bool
        Whether `pvalue` is under 0.05.
    last_event, last_time : float
        Where the plateau starts and ends.
    maller_zhou : float
        Maller and Zhou's αₙ, for comparison with the literature. It finds plateaus that are not
        there far more often than its level says.
    """

    pvalue: float
    gap_pvalue: float
    rate_pvalue: float
    sufficient: bool
    last_event: float
    last_time: float
    maller_zhou: float

    @property
    def verdict(self) -> str:
        """The outcome in plain words."""
        if doubt := insufficiency_note(self.pvalue):
            return doubt
        pvalue = _shown(self.pvalue)
        if self.gap_pvalue < self.rate_pvalue:
            return f"Follow-up looks sufficient ({pvalue}): the plateau is too long to be chance."
        return f"Follow-up looks sufficient ({pvalue}): late events are too rare to matter much."

    def __str__(self) -> str:
        span = f"The last event is at {self.last_event:g}, and follow-up ends at {self.last_time:g}"
        return f"{span}.\n{self.verdict}"


def followup_test(rows: FollowUp) -> FollowUpTest:
    """Both parts count person-time, so that neither depends on the pattern of censoring."""
    events = rows.weight * rows.event
    last, end = float(rows.time[events > 0][-1]), float(rows.time[-1])
    gap, rate = (_gap_pvalue(rows), _rate_pvalue(rows)) if last < end else (1.0, 1.0)
    pvalue = min(2 * gap, 2 * rate, 1.0)
    total = rows.weight.sum()
    maller_zhou = float((1 - events[rows.time > 2 * last - end].sum() / total) ** total)
    return FollowUpTest(pvalue, gap, rate, pvalue < _LEVEL, last, end, maller_zhou)


def insufficiency_note(pvalue: float) -> str | None:
    """What to say if the test does not show that follow-up suffices."""
    if pvalue < _LEVEL:
        return None
    return (
        f"Follow-up is not shown to be sufficient ({_shown(pvalue)}): events may still have been "
        "coming when it ended, so some who count as cured may have a late event."
    )


def _shown(pvalue: float) -> str:
    return "P < 0.001" if pvalue < 0.001 else f"P = {pvalue:.3f}"


def _person_time(rows: FollowUp, start: float, stop: float) -> float:
    return rows.weight @ (rows.time.clip(start, stop) - entry_times(rows).clip(start, stop))


def _gap_pvalue(rows: FollowUp) -> float:
    """Under a steady hazard, a gap A after k events in person-time B has chance (1 + A/B)^−k."""
    times, counts = rows.time[rows.event > 0], rows.weight[rows.event > 0]
    # Tied events enter the window together, and it opens at the event time before them.
    reached = times[counts[::-1].cumsum()[::-1] >= _LAST_EVENTS].max(initial=0.0)
    start = times[times < reached].max(initial=0.0)
    before, after = _person_time(rows, start, times[-1]), _person_time(rows, times[-1], np.inf)
    return float((before / (before + after)) ** counts[times > start].sum())


def _rate_pvalue(rows: FollowUp) -> float:
    """Poisson's test. A falling hazard is lower at the end than over the window, which is safe."""
    end = rows.time[-1]
    # Where events are rare throughout, a steady hazard must not pass for a plateau.
    margin = min(_MARGIN, (1 - kaplan_meier(rows).survival[-1]) / 2)
    expected = -np.log1p(-margin) * _person_time(rows, end / 2, end) / end
    return float(special.pdtr((rows.weight * rows.event)[rows.time > end / 2].sum(), expected))
