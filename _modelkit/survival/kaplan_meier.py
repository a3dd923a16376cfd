"""The Kaplan–Meier curve, against which a fit is judged."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.risksets import baseline_steps

_Z_95 = 1.959963984540054


class KaplanMeier(NamedTuple):
    """Survival at each event time, with 95% limits by Greenwood's formula on the log-log scale."""

    time: Floats
    survival: Floats
    lower: Floats
    upper: Floats


def kaplan_meier(rows: FollowUp) -> KaplanMeier:
    """Estimate from `rows`, which may hold no events."""
    if not rows.event.any():
        return KaplanMeier(*np.empty((4, 0)))
    steps = baseline_steps(rows, "breslow")
    events = steps.mass[1:]
    at_risk = rows.weight[::-1].cumsum()[::-1][rows.time.searchsorted(steps.time[1:])]
    if rows.entry is not None:
        entry = entry_times(rows)
        order = entry.argsort()
        waiting = np.append(rows.weight[order][::-1].cumsum()[::-1], 0.0)
        at_risk = at_risk - waiting[entry[order].searchsorted(steps.time[1:])]
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):  # a curve at 0 has no limits
        error = np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / -np.log(survival)
    power = np.exp(_Z_95 * error)
    return KaplanMeier(steps.time[1:], survival, survival**power, survival ** (1 / power))
