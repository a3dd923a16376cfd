"""When simulated patients would have been lost from view."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.kaplan_meier import KaplanMeier, kaplan_meier


def censoring_curve(rows: FollowUp) -> KaplanMeier:
    """The chance of being followed for so long."""
    is_seen = True if rows.entry is None else rows.entry < rows.time
    return kaplan_meier(rows._replace(event=(1 - rows.event) * (is_seen | (rows.time == 0))))


def end_of_follow_up(
    rows: FollowUp, patients: Ints, censoring: KaplanMeier, rng: np.random.Generator
) -> Floats:
    """A censored patient's own time. For the others, a censoring time from their event onwards."""
    time = rows.time[patients]
    followed = np.append(1.0, censoring.survival)[censoring.time.searchsorted(time)]
    drawn = np.searchsorted(-censoring.survival, -followed * rng.random(len(time)), "right")
    later = np.append(censoring.time, rows.time.max())[drawn]
    return np.where(rows.event[patients] > 0, later, time)
