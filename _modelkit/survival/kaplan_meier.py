"""The Kaplan–Meier curve, against which a fit is judged."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.risksets import baseline_steps


class KaplanMeier(NamedTuple):
    """Survival at each event time, with limits by Greenwood's formula on the log-log scale."""

    time: Floats
    survival: Floats
    lower: Floats
    upper: Floats


def kaplan_meier(rows: FollowUp, alpha: float = 0.05) -> KaplanMeier:
    """Estimate from `rows`, which may hold no events."""
    if not rows.event.any():
        return KaplanMeier(*np.empty((4, 0)))
    steps = baseline_steps(rows, "breslow")
    events, at_risk = steps.mass[1:], steps.at_risk(rows, rows.weight, rows.weight)[:, 0]
    survival = floats(np.cumprod((1 - events / at_risk).clip(min=0.0)))
    effective = at_risk
    if rows.case is not None:  # the number at risk that unequal weights are worth (Xie and Liu)
        effective = at_risk**2 / steps.at_risk(rows, *[rows.weight * rows.case] * 2)[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):  # a curve at 0 has no limits
        error = np.sqrt(np.cumsum(events / (effective * (at_risk - events)))) / -np.log(survival)
    power = np.exp(ndtri(1 - alpha / 2) * error)
    return KaplanMeier(steps.time[1:], survival, survival**power, survival ** (1 / power))
