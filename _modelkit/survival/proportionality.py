"""A score test of proportional hazards among the uncured.

Each coefficient β may drift as β + θ g(t), where g is the rank of t among the events. The score
for θ is a sum of Schoenfeld residuals, with each row's risk weighted by its chance of being
uncured. Its variance comes from the hazard that is actually observed, w(t) λ(t), so it allows for
not knowing who is cured, and for a drift that the incidence could mimic.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, exprel

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.scoring import mid_ranks

# The baseline is a nuisance in a few pieces. Centring x on the risk sets takes care of the rest.
_MOST_PIECES = 10
_EVENTS_A_PIECE = 25
_NODES = 100  # times at which the information is summed over the risk set


class Stratum(NamedTuple):
    """Rows that share a baseline, with what the fit says of each."""

    rows: FollowUp
    x: Floats
    risk: Floats  # relative to the baseline
    log_odds: Floats
    jacobian: Floats  # of the log-odds, in the incidence's parameters
    uncured: Floats  # given the follow-up
    times: Floats  # the distinct event times
    baseline: Floats  # the cumulative hazard at those


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def drift_score(strata: list[Stratum]) -> tuple[Floats, Floats] | None:
    """The score for θ and its variance, with every other parameter projected out.

    None if the relative risks overflow, as they can where β has no finite estimate.
    """
    scores, informations = [], []
    for stratum in strata:
        clock = _Clock.of(stratum)
        scores.append(_score(stratum, clock))
        information = _information(stratum, clock)
        if not np.isfinite(information).all():
            return None
        informations.append(_eliminate(information, len(scores[0]))[0])
    score, size = np.sum(scores, axis=0), strata[0].x.shape[1]
    variance, projection = _eliminate(np.sum(informations, axis=0), size)
    return score[:size] - score[size:] @ projection, variance


class _Clock(NamedTuple):
    """A stratum, step by step. Steps are its event times."""

    entered: Ints  # the steps before each row's entry
    left: Ints  # the steps up to each row's exit
    at_entry: Floats  # each row's chance of being uncured when it entered
    events: Floats
    rank: Floats
    mean: Floats  # of x over the uncured at risk

    @classmethod
    def of(cls, stratum: Stratum) -> "_Clock":
        rows, x, risk, log_odds, _, uncured, times, baseline = stratum
        entered = times.searchsorted(entry_times(rows), "right")
        left = times.searchsorted(rows.time, "right")
        at_entry = expit(log_odds - risk * np.append(0.0, baseline)[entered])
        terms = np.column_stack((np.ones(len(x)), x)) * (rows.weight * risk)[:, None]
        ends = np.zeros((len(times) + 1, terms.shape[1]))
        np.add.at(ends, left, terms * uncured[:, None])
        np.subtract.at(ends, entered, terms * at_entry[:, None])
        sums = ends[:0:-1].cumsum(axis=0)[::-1]
        events = floats(np.bincount(left, rows.weight * rows.event)[1:])
        rank = mid_ranks(times, events)[:, None]
        return cls(entered, left, at_entry, events, rank, sums[:, 1:] / sums[:, :1])


def _score(stratum: Stratum, clock: _Clock) -> Floats:
    """In θ, β and the incidence's parameters. The baseline's is 0."""
    rows, step = stratum.rows, clock.left - 1
    # Tied events happened somewhere within their step. Its hazard λ then counts as in the grouped
    # likelihood, by λ / (1 − exp(−λ)); otherwise heavy ties would look like a drift.
    jumps = np.diff(stratum.baseline, prepend=0.0) * (1 - 1 / np.maximum(clock.events, 1.0))
    weight = rows.weight * rows.event / exprel(-rows.event * stratum.risk * jumps[step])
    residual = weight[:, None] * (stratum.x - clock.mean[step])
    incidence = (rows.weight * (stratum.uncured - clock.at_entry)) @ stratum.jacobian
    return np.concatenate(((clock.rank[step, 0] - 0.5) @ residual, residual.sum(axis=0), incidence))


def _information(stratum: Stratum, clock: _Clock) -> Floats:
    """The expected square of the log hazard's gradient, with the baseline's pieces last."""
    count = int(np.clip(clock.events.sum() // _EVENTS_A_PIECE, 1, _MOST_PIECES))
    piece = (clock.rank * count).astype(int) == np.arange(count)
    shape = np.column_stack((clock.rank - 0.5, np.ones(len(piece))))
    # A direction moves the log hazard of the uncured by slope(t) · x + level(t).
    slope = np.column_stack((shape.repeat(stratum.x.shape[1], axis=1), np.zeros(piece.shape)))
    level = np.column_stack((-shape[:, :1] * clock.mean, -clock.mean, piece))
    x = np.column_stack((stratum.x, stratum.x, np.zeros((len(stratum.x), count))))
    jumps = np.diff(stratum.baseline, prepend=0.0)[:, None]
    slope_so_far, level_so_far = (
        (values * jumps).cumsum(axis=0) - values * jumps / 2 for values in (slope, level)
    )
    nodes = clock.events.cumsum().searchsorted(
        (np.arange(_NODES) + 0.5) / _NODES * clock.events.sum()
    )
    information: Any = 0.0
    for step, share in zip(*np.unique(nodes, return_counts=True), strict=True):
        among = (clock.entered <= step) & (step < clock.left)
        risk, own = stratum.risk[among, None], x[among]
        log_odds = stratum.log_odds[among, None] - risk * (stratum.baseline[step] - jumps[step] / 2)
        cured = expit(-log_odds)
        spent = risk * (own * slope_so_far[step] + level_so_far[step])
        latency = own * slope[step] + level[step] - cured * spent
        gradient = np.hstack(
            (latency[:, :-count], cured * stratum.jacobian[among], latency[:, -count:])
        )
        hazard = stratum.rows.weight[among] * (risk * expit(log_odds))[:, 0]
        information += (gradient.T * (share * hazard / hazard.sum())) @ gradient
    return information * clock.events.sum() / _NODES


def _eliminate(information: Floats, size: int) -> tuple[Floats, Floats]:
    """What is left for the first `size` parameters, and their regression on the others."""
    cross = information[size:, :size]
    projection = floats(np.linalg.lstsq(information[size:, size:], cross, rcond=1e-10)[0])
    return information[:size, :size] - cross.T @ projection, projection
