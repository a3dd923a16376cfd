"""A score test of proportional hazards among the uncured.

Each coefficient β may drift as β + θ g(t), where g is the rank of t among the events. The score
for θ is a sum of Schoenfeld residuals, with each row's risk weighted by its chance of being
uncured. Its variance comes from the hazard that is actually observed, w(t) λ(t), so it allows for
not knowing who is cured, and for a drift that the incidence could mimic.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from _modelkit.compiled import Floats
from curetree.solver.followup import FollowUp
from curetree.solver.scoring import entry_times, mid_ranks

# The baseline is a nuisance in a few pieces. Centring x on the risk sets takes care of the rest.
_MOST_PIECES = 10
_EVENTS_A_PIECE = 25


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


def drift_score(strata: list[Stratum]) -> tuple[Floats, Floats]:
    """The score for θ and its variance, with every other parameter projected out."""
    score, shared, pieces, weight = zip(*map(_expand, strata), strict=True)
    root = np.sqrt(np.concatenate(weight))[:, None]
    gradient = root * np.hstack((np.vstack(shared), block_diag(*pieces)))
    total = np.pad(np.sum(score, axis=0), (0, sum(part.shape[1] for part in pieces)))
    size = strata[0].x.shape[1]
    drift, nuisance = gradient[:, :size], gradient[:, size:]
    projection = np.linalg.lstsq(nuisance, drift, rcond=1e-5)[0]
    residual = drift - nuisance @ projection
    return total[:size] - total[size:] @ projection, residual.T @ residual


def _expand(stratum: Stratum) -> tuple[Floats, Floats, Floats, Floats]:
    """The score in θ, β and the incidence; and at each event, the log hazard's gradient in those,
    its gradient in the pieces of the baseline, and the event's weight."""
    rows, x, risk, log_odds, jacobian, uncured, times, baseline = stratum
    cumhaz, jumps = np.append(0.0, baseline), np.diff(baseline, prepend=0.0)[:, None]
    entered = times.searchsorted(entry_times(rows), "right")
    left = times.searchsorted(rows.time, "right")
    at_entry = expit(log_odds - risk * cumhaz[entered])
    terms = np.column_stack((np.ones(len(x)), x)) * (rows.weight * risk)[:, None]
    ends = np.zeros((len(cumhaz), terms.shape[1]))
    np.add.at(ends, left, terms * uncured[:, None])
    np.subtract.at(ends, entered, terms * at_entry[:, None])
    sums = ends[:0:-1].cumsum(axis=0)[::-1]
    mean = sums[:, 1:] / sums[:, :1]

    events = rows.event > 0
    step, weight, x, risk = left[events] - 1, rows.weight[events], x[events], risk[events, None]
    rank = np.zeros((len(times), 1))
    rank[step, 0] = mid_ranks(step, weight)
    count = int(np.clip(weight.sum() // _EVENTS_A_PIECE, 1, _MOST_PIECES))
    piece = (rank * count).astype(int) == np.arange(count)

    def so_far(values: Floats) -> Floats:
        """The integral of `values` over each event's own hazard, to the middle of its step."""
        increments = values * jumps
        return risk * (increments.cumsum(axis=0) - increments / 2)[step]

    shapes = rank - 0.5, np.ones_like(rank)
    direct = np.hstack([shape[step] * (x - mean[step]) for shape in shapes])
    spent = np.hstack([x * so_far(shape) - so_far(shape * mean) for shape in shapes])
    cured = expit(so_far(shapes[1]) - log_odds[events, None])
    score = np.append(weight @ direct, (rows.weight * (uncured - at_entry)) @ jacobian)
    shared = np.hstack((direct - cured * spent, cured * jacobian[events]))
    return score, shared, piece[step] - cured * so_far(piece), weight
