"""A score test of proportional hazards, given an unseen frailty that multiplies each hazard.

Each coefficient β may drift as β + θ g(t), where g is the rank of t among the events. The score
for θ is a sum of Schoenfeld residuals, with each row's risk weighted by its expected frailty. Its
variance comes from the hazard that is actually observed, so it allows for not knowing the frailty,
and for a drift that the frailty's own parameters could mimic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import exprel

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.risksets import baseline_steps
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
    # From the natural parameter of a frailty's law to its mean, and its variance over that mean.
    # Survival lowers that parameter by the cumulative hazard.
    moments: Callable[[Floats], tuple[Floats, Floats]]
    natural: Floats  # at time 0
    jacobian: Floats  # of `natural`, in the parameters that it has
    frailty: Floats  # expected, given the follow-up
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
    size = strata[0].x.shape[1]
    return efficient_score(np.sum(scores, axis=0), np.sum(informations, axis=0), size)


def efficient_score(score: Floats, information: Floats, size: int) -> tuple[Floats, Floats]:
    """Of the first `size` parameters, with its variance."""
    variance, projection = _eliminate(information, size)
    return score[:size] - score[size:] @ projection, variance


class _Clock(NamedTuple):
    """A stratum, step by step. Steps are its event times."""

    entered: Ints  # the steps before each row's entry
    left: Ints  # the steps up to each row's exit
    at_entry: Floats  # each row's expected frailty when it entered
    events: Floats
    rank: Floats
    mean: Floats  # of x over the risk set

    @classmethod
    def of(cls, stratum: Stratum) -> "_Clock":
        rows, x, risk, moments, natural, _, frailty, times, baseline = stratum
        steps, weight = baseline_steps(rows, "breslow"), rows.weight * risk
        entered, events = steps.locate(entry_times(rows), 0), steps.mass[1:]
        at_entry, _ = moments(natural - risk * np.append(0.0, baseline)[entered])
        sums = steps.at_risk(rows, weight * frailty, weight * at_entry, x)
        rank = mid_ranks(times, events)[:, None]
        return cls(entered, steps.last, at_entry, events, rank, sums[:, 1:] / sums[:, :1])


def _score(stratum: Stratum, clock: _Clock) -> Floats:
    """In θ, β and the frailty's parameters. The baseline's is 0."""
    rows, step = stratum.rows, clock.left - 1
    # Tied events happened somewhere within their step. Its hazard λ then counts as in the grouped
    # likelihood, by λ / (1 − exp(−λ)); otherwise heavy ties would look like a drift.
    jumps = np.diff(stratum.baseline, prepend=0.0) * (1 - 1 / np.maximum(clock.events, 1.0))
    weight = rows.weight * rows.event / exprel(-rows.event * stratum.risk * jumps[step])
    residual = weight[:, None] * (stratum.x - clock.mean[step])
    frailty = (rows.weight * (stratum.frailty - clock.at_entry)) @ stratum.jacobian
    return np.concatenate(((clock.rank[step, 0] - 0.5) @ residual, residual.sum(axis=0), frailty))


def _information(stratum: Stratum, clock: _Clock) -> Floats:
    """The expected square of the log hazard's gradient, with the baseline's pieces last."""
    count = int(np.clip(clock.events.sum() // _EVENTS_A_PIECE, 1, _MOST_PIECES))
    piece = (clock.rank * count).astype(int) == np.arange(count)
    shape = np.column_stack((clock.rank - 0.5, np.ones(len(piece))))
    # A direction moves the log hazard, given the frailty, by slope(t) · x + level(t).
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
        cumhaz = risk * (stratum.baseline[step] - jumps[step] / 2)
        frailty, dispersion = stratum.moments(stratum.natural[among, None] - cumhaz)
        spent = risk * (own * slope_so_far[step] + level_so_far[step])
        direct = own * slope[step] + level[step] - dispersion * spent
        gradient = np.hstack(
            (direct[:, :-count], dispersion * stratum.jacobian[among], direct[:, -count:])
        )
        hazard = stratum.rows.weight[among] * (risk * frailty)[:, 0]
        information += (gradient.T * (share * hazard / hazard.sum())) @ gradient
    return information * clock.events.sum() / _NODES


def _eliminate(information: Floats, size: int) -> tuple[Floats, Floats]:
    """What is left for the first `size` parameters, and their regression on the others."""
    cross = information[size:, :size]
    projection = floats(np.linalg.lstsq(information[size:, size:], cross, rcond=1e-10)[0])
    return information[:size, :size] - cross.T @ projection, projection
